"""Linear and logarithmic axis scales that keep zero and negative values visible."""

from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from pmjax.util.errors import InputError

type Log = bool | Literal["x", "y"] | None


def is_log_axis(log: Log, axis: str) -> bool:
    """Return whether the option `log` makes `axis`, "x" or "y", logarithmic."""
    if log not in (None, True, False, "x", "y"):
        raise InputError(f"log is {log!r:.60}. Give True for both axes, 'x' or 'y' for one, or False.")
    return log in (True, axis)


def set_scale(ax: Axes, axis: str, log: bool, values: np.ndarray, decades: float = 2) -> None:
    """Set the scale of `axis`. If `log` and some of `values` are not positive, use symlog with at most `decades`."""
    set_axis_scale = getattr(ax, f"set_{axis}scale")
    values = values[np.isfinite(values)]
    magnitudes = np.abs(values[values != 0])
    if not log:
        if magnitudes.max(initial=0) >= 1e4:
            getattr(ax, f"{axis}axis").set_major_formatter(EngFormatter(sep=""))
    elif len(values) and values.min() > 0:
        set_axis_scale("log")
    else:
        threshold = max(magnitudes.min(), magnitudes.max() / 10**decades) if len(magnitudes) else 1
        set_axis_scale("symlog", linthresh=10 ** np.floor(np.log10(threshold)))


def is_log_spaced(values: np.ndarray) -> bool:
    """Return whether the largest relative gap between `values` is smaller on a log axis than on a linear one."""
    positive = np.unique(values[values > 0])
    if len(positive) < 3 or values.min() < 0 or positive[-1] < 10 * positive[0]:
        return False
    log_gap, linear_gap = (np.diff(positions).max() / np.ptp(positions) for positions in (np.log(positive), positive))
    return bool(log_gap < linear_gap)
