"""The figure of one run: its actions, distributions, β and regret against the round."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import ListedColormap, PowerNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pmjax.plots.layout import (
    Width,
    add_fitted_legend,
    apply_tick_style,
    escape_text,
    figure,
    to_inches,
    use_paper_style,
    wrap_legend_text,
    wrap_text,
)
from pmjax.plots.scales import set_scale
from pmjax.plots.style import COLORS, Style, get_indexed_style
from pmjax.results.result import PHASE_COLUMN
from pmjax.util.errors import InputError
from pmjax.util.validation import check_boolean, validate_real_array

_MAX_BINS = 600  # about two pixels each in a figure of a page's width
_MAX_ACTION_CURVES = len(COLORS)  # a distribution over more actions is drawn as a heat map
_MAX_ACTION_TICKS = 10
_MAX_TICK_CHARACTERS = 16
_MAX_SWITCH_LINES = 40  # more switches are drawn as ticks above the first panel
_HEAT_MAP_COLORS = ListedColormap(matplotlib.colormaps["Blues"](np.linspace(0.12, 1, 256)))  # a rare action is visible
_SWITCH_STYLE: Style = {"color": "0.35", "linestyle": ":", "linewidth": 0.8}
_FAILURE_STYLE: Style = {"color": "#E41A1C", "linestyle": "-.", "linewidth": 0.8}


class _RoundBins(NamedTuple):
    """A partition of a table's rows into bins of about equal width on the axis of rounds.

    Attributes:
        starts, sizes: [bins], the first row and the number of rows of each bin.
        edges: [bins + 1], the boundaries of the bins on the axis.
        centers: [bins], the mean round of each bin.
    """

    starts: np.ndarray
    sizes: np.ndarray
    edges: np.ndarray
    centers: np.ndarray

    @classmethod
    def from_rounds(cls, rounds: np.ndarray, log: bool) -> Self:
        if log:
            limits = np.geomspace(rounds[0], rounds[-1], _MAX_BINS, endpoint=False)
        else:
            limits = np.linspace(rounds[0], rounds[-1], _MAX_BINS, endpoint=False)
        starts = np.arange(len(rounds)) if len(rounds) <= _MAX_BINS else np.unique(np.searchsorted(rounds, limits))
        sizes = np.diff(starts, append=len(rounds))
        inner_edges = (rounds[starts[1:] - 1] + rounds[starts[1:]]) / 2
        edges = np.concatenate([[rounds[0] - 0.5], inner_edges, [rounds[-1] + 0.5]])
        return cls(starts, sizes, edges, np.add.reduceat(rounds, starts) / sizes)

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of `values`, [rows], in each bin."""
        return np.add.reduceat(values, self.starts, dtype=float) / self.sizes


def single_run(
    table: pd.DataFrame,
    *,
    log: bool = False,
    switches: Sequence[int] | None = None,
    width: Width = "page",
    height: float | None = None,
) -> Figure:
    """Plot one run against the round, with a panel for each of its actions, p, q, β and regret that `table` has.

    >>> import pmjax as pm
    >>> result = pm.simulate(pm.games.apple_tasting(), pm.Uniform(), pm.Stochastic([0.4, 0.6]), 1000, 8)
    >>> [ax.get_ylabel() for ax in single_run(result.replay_run("worst")).axes[:3]]
    ['action', 'p', 'regret']

    A long run is divided into 600 bins of rounds. The first panel shades each action by the fraction of a bin's rounds
    in which it was played. A curve is the mean in each bin, and its band reaches from the minimum to the maximum. With
    more than seven actions, p and q are shaded like the actions.

    Args:
        table: from `replay_run` or `select_run`. To zoom in, pass a range of rounds, such as `table.loc[400:600]`.
        log: logarithmic axes for the round, β and the regret. Near 0, the axis of the regret is linear.
        switches: the rounds after which to mark a switch. By default, the last row of each phase of a `Switching`.
        width, height: as in `figure`. By default the height is fitted to the panels.
    """
    if not (isinstance(table, pd.DataFrame) and table.index.name == "round" and "regret" in table):
        raise InputError(f"table is a {type(table).__name__}. Pass a DataFrame from replay_run or select_run.")
    if table.empty or not table.index.is_monotonic_increasing:
        raise InputError("table must have at least one row, and its rounds must be in increasing order.")
    check_boolean("log", log)
    rounds = table.index.to_numpy()
    bins = _RoundBins.from_rounds(rounds, log)
    distributions = {name: _select_entries(table, name) for name in ("p", "q")}
    panel_heights = {}
    if "action" in table and table["action"].dtype == "category":
        panel_heights["action"] = _get_heat_map_height(len(table["action"].cat.categories))
    for name, entries in distributions.items():
        if entries:
            panel_heights[name] = 0.9 if len(entries) <= _MAX_ACTION_CURVES else _get_heat_map_height(len(entries))
    if "beta" in table:
        panel_heights["beta"] = 0.7
    panel_heights["regret"] = 1.0

    target = figure(width, sum(panel_heights.values()) + 1 if height is None else height)
    with use_paper_style(target):
        grid = target.subplots(len(panel_heights), sharex=True, squeeze=False, height_ratios=[*panel_heights.values()])
        axes: dict[str, Axes] = dict(zip(panel_heights, grid[:, 0], strict=True))
        meshes = [_draw_actions(axes["action"], bins, table["action"])] if "action" in axes else []
        legend: dict[str, Artist] = {}
        for name, entries in distributions.items():
            if len(entries) > _MAX_ACTION_CURVES:
                means = np.array([bins.compute_means(values) for values in entries.values()])
                meshes.append(_draw_heat_map(axes[name], bins, means, list(entries)))
            elif entries:
                for index, (action, values) in enumerate(entries.items()):
                    legend[f"action {action}"] = _draw_curve(axes[name], bins, values, get_indexed_style(index))
                axes[name].set_ylim(-0.04, 1.04)
        if "beta" in axes:
            beta = table["beta"].to_numpy()
            _draw_curve(axes["beta"], bins, beta, {"color": "black"})
            set_scale(axes["beta"], "y", log, beta)
        legend |= _draw_regrets(axes["regret"], bins, table, log)
        switch_rounds = _find_switches(table) if switches is None else validate_real_array("switches", switches)
        legend |= _mark_switches(list(axes.values()), bins, np.ravel(switch_rounds) + 0.5)
        failed_rounds = rounds[table["regret"].isna()]
        for ax in axes.values() if len(failed_rounds) else ():
            legend["failure"] = ax.axvline(failed_rounds[0], **_FAILURE_STYLE)

        for name, ax in axes.items():
            ax.set_ylabel("β" if name == "beta" else name)
            if ax.get_yscale() == "log":  # whole decades, since a panel has no space for the labels of minor ticks
                lower, upper = np.log10(ax.get_ylim())
                ax.set_ylim(10 ** np.floor(lower), 10 ** np.ceil(upper))
                ax.tick_params(axis="y", which="minor", labelleft=False)
        set_scale(axes["regret"], "x", log, rounds)
        axes["regret"].set(xlabel="round", xlim=(bins.edges[0], bins.edges[-1]))
        target.align_ylabels()
        if meshes:
            label = "probability" if "action" not in axes else "frequency"
            shaded_axes = [ax for ax in axes.values() if any(mesh.axes is ax for mesh in meshes)]
            colorbar = target.colorbar(meshes[0], ax=shaded_axes, pad=0.01, aspect=8 * len(meshes))
            colorbar.set_ticks([0, 0.1, 0.5, 1], labels=["0", "0.1", "0.5", "1"])
            apply_tick_style(colorbar.ax).set_ylabel("frequency or probability" if len(meshes) > 1 else label)
        for label, handle in legend.items():
            handle.set_label(wrap_legend_text(label, to_inches(width)))
        add_fitted_legend(target, list(legend.values()), to_inches(width), loc="outside lower center")
        target.suptitle(wrap_text(_format_title(table), 0.95 * to_inches(width)))
    return target


def _select_entries(table: pd.DataFrame, name: str) -> dict[str, np.ndarray]:
    """Return the values of each column "name[entry]", by entry."""
    prefix = f"{name}["
    return {label[len(prefix) : -1]: table[label].to_numpy() for label in table if str(label).startswith(prefix)}


def _get_heat_map_height(action_count: int) -> float:
    return min(1.5, 0.3 + 0.11 * action_count)


def _format_title(table: pd.DataFrame) -> str:
    title = table.attrs.get("title", "")
    diverged_round = table.attrs.get("diverged_by_round")
    return title if diverged_round is None else f"{title} (diverged from the stored run by round {diverged_round:,})"


def _draw_actions(ax: Axes, bins: _RoundBins, actions: pd.Series) -> QuadMesh:
    """Shade each action by the fraction of each bin's rows in which it was played."""
    counts = np.zeros((len(actions.cat.categories), len(bins.sizes)))
    np.add.at(counts, (actions.cat.codes.to_numpy(), np.repeat(np.arange(len(bins.sizes)), bins.sizes)), 1)
    return _draw_heat_map(ax, bins, counts / bins.sizes, list(actions.cat.categories))


def _draw_heat_map(ax: Axes, bins: _RoundBins, fractions: np.ndarray, actions: Sequence[str]) -> QuadMesh:
    """Draw `fractions`, [actions, bins], on a square-root scale. An entry of 0 stays white."""
    row_edges = np.arange(len(actions) + 1) - 0.5
    shown_fractions = np.ma.masked_where(~(fractions > 0), fractions)
    norm = PowerNorm(0.5, 0, 1)
    mesh = ax.pcolormesh(bins.edges, row_edges, shown_fractions, cmap=_HEAT_MAP_COLORS, norm=norm, rasterized=True)
    ticks = range(0, len(actions), -(-len(actions) // _MAX_ACTION_TICKS))
    ax.set_yticks(ticks, [escape_text(_shorten_name(actions[action])) for action in ticks])
    margin = len(actions) / 100  # keeps the frame from covering a thin first or last row
    ax.set_ylim(row_edges[-1] + margin, row_edges[0] - margin)
    return mesh


def _shorten_name(name: str) -> str:
    """Return `name`, without its middle if it is too long for a tick."""
    half = _MAX_TICK_CHARACTERS // 2
    return name if len(name) <= _MAX_TICK_CHARACTERS else f"{name[:half]}…{name[1 - half :]}"


def _draw_curve(ax: Axes, bins: _RoundBins, values: np.ndarray, style: Style) -> Line2D:
    """Draw the mean of `values`, [rows], in each bin, with a band from their minimum to their maximum."""
    if len(bins.sizes) < len(values):
        minima = np.minimum.reduceat(values, bins.starts)
        maxima = np.maximum.reduceat(values, bins.starts)
        ax.fill_between(bins.centers, minima, maxima, color=style["color"], alpha=0.2, linewidth=0)
    return ax.plot(bins.centers, bins.compute_means(values), marker="o" if len(values) == 1 else "", **style)[0]


def _draw_regrets(ax: Axes, bins: _RoundBins, table: pd.DataFrame, log: bool) -> dict[str, Line2D]:
    """Draw each kind of regret in `table`, and return the curves by their legend labels."""
    names = [name for name in table if str(name).endswith("regret")]
    curves = {}
    for index, name in enumerate(names):
        style = get_indexed_style(index) | {"color": "0.5" if index else "black"}
        curves[name.replace("_", " ")] = _draw_curve(ax, bins, table[name].to_numpy(), style)
    set_scale(ax, "y", log, table[names].to_numpy(), decades=3)
    return curves


def _find_switches(table: pd.DataFrame) -> np.ndarray:
    """Return the rounds of the rows of `table` after which the environment's phase differs."""
    phases = table[[name for name in table if str(name).startswith(PHASE_COLUMN)]].to_numpy()
    return table.index.to_numpy()[:-1][(phases[1:] != phases[:-1]).any(axis=1)]


def _mark_switches(axes: Sequence[Axes], bins: _RoundBins, positions: np.ndarray) -> dict[str, Line2D]:
    """Mark the switches at `positions` on the axis of rounds, and return the mark by its legend label, if any."""
    positions = positions[(bins.edges[0] < positions) & (positions < bins.edges[-1])]
    if len(positions) <= _MAX_SWITCH_LINES:
        lines = [ax.axvline(position, **_SWITCH_STYLE) for ax in axes for position in positions]
        return {"switch": lines[0]} if lines else {}
    _, first_in_bin = np.unique(np.searchsorted(bins.edges, positions), return_index=True)
    shown_positions = positions[first_in_bin]
    (ticks,) = axes[0].plot(
        shown_positions,
        np.ones(len(shown_positions)),
        color=_SWITCH_STYLE["color"],
        linestyle="",
        marker=2,  # a tick upwards
        transform=axes[0].get_xaxis_transform(),
        clip_on=False,
    )
    return {f"{len(positions):,} switches": ticks}
