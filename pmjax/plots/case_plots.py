"""Box plots and heat maps of final regret, and action probabilities over time."""

import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes

from pmjax.plots.layout import (
    Width,
    add_legend_below,
    escape_text,
    estimate_axes_width,
    get_font_points,
    prepare_axes,
    set_category_ticks,
    to_inches,
    wrap_legend_text,
    wrap_text,
)
from pmjax.plots.plotted_cases import AGGREGATION_ADVICE, collect_plotted_cases, read_quantity
from pmjax.plots.scales import set_scale
from pmjax.plots.series import (
    build_series,
    find_varying_coordinates,
    format_failure_count,
    format_shared_title,
    select_legend_coordinates,
)
from pmjax.plots.style import get_indexed_style
from pmjax.results.aggregation import format_quantity
from pmjax.results.bootstrap import resample_mean
from pmjax.results.cases import Case, Results
from pmjax.results.result import has_failed
from pmjax.util.display import format_list
from pmjax.util.errors import InputError
from pmjax.util.names import check_names

_MAX_LABELS = 12  # the most curves or ticks that stay legible
_MAX_BOX_PLOT_HEIGHT = 11  # in inches, unless the user gives a height
_STATISTICS: dict[str, Callable[[np.ndarray], float]] = {"mean": np.mean, "median": np.median, "worst": np.max}


def final_regret(
    results: Results,
    ax: Axes | None = None,
    *,
    quantity: str = "regret",
    log: bool = False,
    labels: Sequence[str] | None = None,
    width: Width | None = None,
    height: float | None = None,
    aggregate_over: str | None = None,
) -> Axes:
    """Draw a box plot of final regret over runs: quartiles, whiskers at 5% and 95%, outliers, and the mean.

    With an automatic height the boxes take at most 11 inches, and only some are named if not all names fit.

    >>> import pmjax as pm
    >>> result = pm.simulate(pm.games.apple_tasting(), pm.Uniform(), pm.Stochastic([0.4, 0.6]), 100, 8)
    >>> final_regret(result).get_xlabel()
    'regret after 100 rounds'

    The arguments are those of `regret_against`.
    """
    items = collect_plotted_cases(results, labels, aggregate_over=aggregate_over, quantity=quantity)
    legend_names = select_legend_coordinates([items], [])
    final_values = [read_quantity(item.case, quantity, over_time=False) for item in items]
    colors = {id(item): series.style["color"] for series in build_series(items, legend_names) for item in series.items}
    names = [item.format_label(legend_names) + format_failure_count([item.case]) for item in items]
    line_count = math.ceil(max(map(len, names)) / (7 * to_inches("column" if width is None else width)))
    box_height = 0.08 + 0.12 * min(line_count, 8)
    has_automatic_height = ax is None and height is None
    label_stride = math.ceil(len(items) * box_height / _MAX_BOX_PLOT_HEIGHT) if has_automatic_height else 1
    if label_stride > 1:
        warnings.warn(
            f"Only one in {label_stride} of {len(items):,} boxes is named. {AGGREGATION_ADVICE}", stacklevel=2
        )
    with prepare_axes(ax, width, height, 0.5 + min(len(items) * box_height, _MAX_BOX_PLOT_HEIGHT)) as ax:
        for i, (item, final) in enumerate(zip(items, final_values, strict=True)):
            color = colors[id(item)]
            ax.boxplot(
                final[~has_failed(final)],
                positions=[i],
                widths=0.55,
                whis=(5, 95),
                orientation="horizontal",
                patch_artist=True,
                manage_ticks=False,
                showmeans=not has_failed(final).any(),
                boxprops={"facecolor": (color, 0.35)},
                medianprops={"color": "black"},
                meanprops={"marker": "D", "markerfacecolor": "white", "markeredgecolor": "black", "markersize": 3},
                flierprops={"marker": "|", "markeredgecolor": color, "alpha": 0.6, "markersize": 4},
            )
        axes_width = estimate_axes_width(ax)
        tick_labels = [wrap_text(name, axes_width / 2, "ytick.labelsize") for name in names[::label_stride]]
        ax.set_yticks(range(0, len(items), label_stride), tick_labels)
        horizons = {item.case.rounds[-1] for item in items}
        name = escape_text(format_quantity(quantity, aggregate_over is not None))
        separator = " " if aggregate_over is None else "\n"
        ax.set_xlabel(f"{name}{separator}after {min(horizons):,} rounds" if len(horizons) == 1 else f"final {name}")
        ax.set_title(wrap_text(format_shared_title(items, legend_names), 0.65 * axes_width))
        ax.set_ylim(len(items) - 0.5, -0.5)
        ax.locator_params("x", nbins=4)
        set_scale(ax, "x", log, np.concatenate(final_values))
    return ax


def action_probabilities(
    results: Results,
    ax: Axes | None = None,
    *,
    of: str = "p",
    seed: int | None = None,
    width: Width | None = None,
    height: float | None = None,
) -> Axes:
    """Plot each action's probability over time, for one case that was run with `record="p"`.

    >>> import pmjax as pm
    >>> result = pm.simulate(pm.games.apple_tasting(), pm.Uniform(), pm.Stochastic([0.4, 0.6]), 100, 8, record="p")
    >>> action_probabilities(result).get_legend_handles_labels()[1]
    ['sell', 'taste']

    Args:
        of: the recorded distribution, such as "p" or "q".
        seed: the index of one run to show. By default, the mean over runs.
    """
    items = collect_plotted_cases(results)
    if len(items) > 1:
        raise InputError(f"Got {len(items)} cases, but action_probabilities draws one. Select it with .sel or .isel.")
    case = items[0].case
    runs, actions = _read_distributions(case, of)
    if seed is not None and seed not in range(len(runs)):
        raise InputError(f"seed is {seed!r}. It must be a run index, from 0 to {len(runs) - 1}.")
    curves = (runs.mean(axis=0) if seed is None else runs[seed]).T
    labelled_actions = np.sort(np.argsort(-curves.max(axis=1))[:_MAX_LABELS])
    with prepare_axes(ax, width, height, 2.1) as ax:
        axes_width = estimate_axes_width(ax)
        ax.plot(case.rounds, np.delete(curves, labelled_actions, axis=0).T, color="0.8", lw=0.6)
        for index, action in enumerate(labelled_actions):
            label = wrap_legend_text(actions[action], axes_width)
            ax.plot(case.rounds, curves[action], label=label, **get_indexed_style(index))
        ylabel = (
            f"mean of {escape_text(of)} over runs" if seed is None else f"{escape_text(of)} in run {case.runs[seed]}"
        )
        title = wrap_text(items[0].format_coordinates(case.coordinates) + format_failure_count([case]), axes_width)
        ax.set(xscale="log", xlabel="round", ylabel=ylabel, ylim=(-0.02, 1.02), title=title)
        add_legend_below(ax, "action")
    return ax


def _read_distributions(case: Case, name: str) -> tuple[np.ndarray, list[str]]:
    """Return the recorded distribution `name`, [seeds, checkpoints, actions], and the names of its actions."""
    if name not in case.spec.record or name not in case.arrays or len(case.arrays[name].shape) != 3:
        raise InputError(f"These results hold no distribution {name!r}. Run them with record='p' or record='q'.")
    runs = np.asarray(case.arrays[name])
    actions = case.spec.game.settings["actions"]
    if case.actions is not None and "action" in getattr(case.arrays[name], "dims", ()):
        is_in_game = case.actions < len(actions)  # the others belong to larger games in the same Dataset
        return runs[..., is_in_game], [actions[action] for action in case.actions[is_in_game]]
    if runs.shape[-1] < len(actions) or not np.isnan(runs[..., len(actions) :]).all():
        raise InputError(f"{name!r} does not have one entry for each of the {len(actions)} actions. Give 'p' or 'q'.")
    return runs[..., : len(actions)], actions


def heat_map(
    results: Results,
    x: str | None = None,
    y: str | None = None,
    ax: Axes | None = None,
    *,
    quantity: str = "regret",
    statistic: str = "mean",
    width: Width | None = None,
    height: float | None = None,
    aggregate_over: str | None = None,
) -> Axes:
    """Draw final regret over a grid. Cases without both coordinates are omitted, and failed cells are marked.

    >>> import pmjax as pm
    >>> environments = [pm.Corrupted([0.4, 0.6], budget) for budget in (0, 10)]
    >>> results = [pm.simulate(pm.games.apple_tasting(), pm.Uniform(), x, 100, 8) for x in environments]
    >>> heat_map(results, "budget", "learner").images[0].get_array().shape
    (1, 2)

    Args:
        x, y: parameters, or "game", "learner" or "environment". By default, the two that vary.
        quantity: a recorded number or a total, in place of the regret.
        statistic: "mean", "median" or "worst", over runs.
        aggregate_over: "game" to pool the normalised regret of all games, as in `regret`.
    """
    check_names("statistic", [statistic], _STATISTICS)
    requested = [name for name in (x, y) if name is not None]
    items = collect_plotted_cases(results, None, requested, aggregate_over=aggregate_over, quantity=quantity)
    items = [item for item in items if set(requested) <= set(item.case.coordinates)]
    if not items:
        raise InputError(f"No case has both {x!r} and {y!r}. Give two parameters of one grid.")
    varying = find_varying_coordinates([items])
    unassigned = [name for name in varying if name not in requested]
    x = x or (unassigned.pop() if unassigned else "learner")
    default_y = "game" if x == "learner" else "learner"
    y = y or (unassigned.pop() if unassigned else default_y)
    cell_labels = [tuple(item.display_name.format_value(name) or "none" for name in (y, x)) for item in items]
    if len(set(cell_labels)) < len(cell_labels):
        raise InputError(
            f"Besides {x} and {y}, the cases differ in {format_list(unassigned)}. Select one value of each first."
        )
    rows, columns = (list(dict.fromkeys(labels)) for labels in zip(*cell_labels, strict=True))
    cells = [(rows.index(row), columns.index(column)) for row, column in cell_labels]
    values = np.full((len(rows), len(columns)), np.nan)
    for cell, item in zip(cells, items, strict=True):
        runs = read_quantity(item.case, quantity, over_time=False)
        if statistic == "mean" and item.run_counts is not None:
            values[cell] = resample_mean(runs, item.run_counts)[0]  # every game has the same weight
        else:
            values[cell] = _STATISTICS[statistic](runs)
    with prepare_axes(ax, width, height, min(3.2, 1.4 + 0.2 * len(rows))) as ax:
        image_width = 0.65 * estimate_axes_width(ax)
        font_size = get_font_points("xtick.labelsize")
        image = ax.imshow(values, cmap="viridis", origin="lower", aspect="auto")
        quantity_name = format_quantity(quantity, aggregate_over is not None)
        ax.figure.colorbar(image, ax=ax, label=escape_text(f"{statistic} final {quantity_name}"))
        fits_text = len(rows) <= _MAX_LABELS and 72 * image_width / len(columns) >= 3 * font_size
        for row, column in cells:
            value = values[row, column]
            if np.isnan(value):
                ax.text(column, row, "failed" if fits_text else "×", ha="center", va="center", size=font_size)
            elif fits_text:
                color = "black" if np.asarray(image.norm(value)) > 0.55 else "white"
                text = f"{value:.0f}" if 999.5 <= abs(value) < 1e6 else f"{value:.3g}"
                ax.text(column, row, text, ha="center", va="center", color=color, size=font_size)
        set_category_ticks(ax, columns, image_width)
        stride = math.ceil(len(rows) / _MAX_LABELS)
        row_labels = [wrap_text(label, image_width / 1.8, "ytick.labelsize") for label in rows[::stride]]
        ax.set_yticks(range(0, len(rows), stride), row_labels)
        title = wrap_text(format_shared_title(items, [*varying, x, y]), image_width)
        ax.set(xlabel=escape_text(x), ylabel=escape_text(y), title=title)
    return ax
