"""Performance profiles: the distribution of normalised regret over games and runs."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pmjax.plots.curves import ROUND, RegretChart
from pmjax.plots.layout import Width, wrap_text
from pmjax.plots.panels import draw_panels
from pmjax.plots.plotted_cases import PlottedCase, collect_plotted_cases, read_quantity
from pmjax.plots.scales import Log, is_log_axis, set_scale
from pmjax.plots.series import Styles
from pmjax.results.aggregation import format_quantity
from pmjax.results.bootstrap import resample_mean, summarize_replicates
from pmjax.results.cases import Results
from pmjax.util.errors import InputError

_THRESHOLD_COUNT = 101  # the most steps of a curve


def performance_profile(
    results: Results,
    figure: Figure | None = None,
    *,
    aggregate_over: str = "game",
    rows: str | None = None,
    columns: str | None = None,
    quantity: str = "regret",
    log: Log = "x",
    confidence: float = 0.95,
    labels: Sequence[str] | None = None,
    styles: Styles | None = None,
    title: str | None = None,
    width: Width | None = None,
    height: float | None = None,
) -> Figure:
    """Plot the fraction of all games' runs whose final normalised regret is at most τ, against τ. Higher is better.

    Each environment has a panel. The bands are pointwise bootstrap intervals over games and runs. A failed run is
    above every threshold, so its learner's curve ends below 1. Each curve is exact at the percentiles of its runs.

    >>> import pmjax as pm
    >>> games = pm.games.apple_tasting(), pm.games.matching_pennies()
    >>> results = [pm.simulate(game, pm.Uniform(), pm.Stochastic([0.4, 0.6]), 100, 8) for game in games]
    >>> performance_profile(results).get_suptitle()
    '2 games, Stochastic'

    Args:
        log: by default the axis of τ is logarithmic, and linear near 0 if some regret is not positive.

    The other arguments are those of `comparison`.
    """
    if aggregate_over is None:
        raise InputError("aggregate_over is None, but a performance profile pools the games. Omit it.")
    items = collect_plotted_cases(results, labels, [rows, columns], aggregate_over=aggregate_over, quantity=quantity)
    chart = _ProfileChart(items, ROUND, quantity, log, (), False, confidence, None)
    return draw_panels(chart, figure, rows, columns, styles, True, title, width, height)


class _ProfileChart(RegretChart):
    """A chart whose curves run over thresholds instead of rounds."""

    def format_xlabel(self, max_width: float) -> str:
        return wrap_text(f"final {format_quantity(self.quantity, True)} τ", max_width, "axes.labelsize")

    def format_ylabel(self, max_width: float = 1.9) -> str:
        band = f"\n({100 * self.confidence:g}% CI)" if self.has_drawn_band else ""
        return f"fraction of runs ≤ τ{band}"

    def _compute_curve(self, item: PlottedCase) -> tuple[np.ndarray, np.ndarray]:
        """Return the corners of the staircase through the percentiles of `item`, and the band [3, corners] there."""
        assert item.run_counts is not None
        final_values = read_quantity(item.case, self.quantity, over_time=False)
        finite_values = np.sort(final_values[np.isfinite(final_values)])
        ranks = np.linspace(0, len(finite_values) - 1, min(len(finite_values), _THRESHOLD_COUNT)).round().astype(int)
        thresholds = np.unique([*finite_values[ranks], self._max_value])
        replicates = resample_mean(final_values[:, None] <= thresholds, item.run_counts)
        fraction = summarize_replicates(replicates, item.run_counts, self.confidence, (0, 1))
        band = np.array([fraction.value, fraction.low, fraction.high])
        band_before_step = np.pad(band[:, :-1], [(0, 0), (1, 0)])
        return np.repeat(thresholds, 2), np.stack([band_before_step, band], axis=2).reshape(3, -1)

    @cached_property
    def _max_value(self) -> float:
        """The largest final value in the figure, up to which every curve extends. It is 1 if all runs have failed."""
        values = np.concatenate([read_quantity(item.case, self.quantity, over_time=False) for item in self.items])
        return max(values[np.isfinite(values)].tolist(), default=1.0)

    def _set_scales(self, ax: Axes, x_values: np.ndarray, y_curves: list[np.ndarray]) -> None:
        thresholds = np.concatenate([np.asarray(line.get_xdata(), float) for line in ax.lines])
        set_scale(ax, "x", is_log_axis(self.log, "x"), thresholds, decades=3)
        if ax.get_xscale() == "symlog":  # its negative tick labels are wide
            ax.locator_params("x", numticks=4)
        ax.autoscale_view()
        ax.set_ylim(-0.02, 1.02)
        ax.spines[["top", "right"]].set_visible(False)
