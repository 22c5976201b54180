"""A grid of panels with one legend."""

import itertools
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from pmjax.plots.curves import ROUND, RegretChart
from pmjax.plots.layout import (
    STYLE,
    Width,
    add_fitted_legend,
    apply_tick_style,
    check_size_is_unset,
    extend_figure_height,
    to_inches,
    wrap_text,
)
from pmjax.plots.layout import figure as new_figure
from pmjax.plots.plotted_cases import AGGREGATION_ADVICE, PlottedCase, collect_plotted_cases
from pmjax.plots.references import REFERENCE_ZORDER
from pmjax.plots.scales import Log
from pmjax.plots.series import (
    MAX_LEGEND_ENTRIES,
    Series,
    Styles,
    build_series,
    find_varying_coordinates,
    format_shared_title,
    select_legend_coordinates,
)
from pmjax.results.cases import ROLES, Results, group_by
from pmjax.util.errors import InputError
from pmjax.util.validation import check_boolean, check_limit

MAX_PANELS = 64

_MAX_DEFAULT_PANELS = 30  # without explicit rows and columns
_MIN_PANEL_WIDTH = 1.3  # in inches, including ticks, in a figure with more than three columns
_MAX_EMPTY_FRACTION = 0.25  # of the cells of a default grid
_MAX_ROWS = 13  # of a figure whose height is automatic
_MAX_GRID_HEIGHT = 11  # in inches, without titles and the legend

type _GridIndex = tuple[int, int]


class Panel(NamedTuple):
    """The cases of one panel, with the titles of its row and its column."""

    items: list[PlottedCase]
    row: str
    column: str


def comparison(
    results: Results,
    figure: Figure | None = None,
    *,
    rows: str | None = None,
    columns: str | None = None,
    x: str = ROUND,
    quantity: str = "regret",
    log: Log = None,
    slopes: float | Sequence[float] | None = None,
    lower_bound: bool = False,
    confidence: float = 0.95,
    quantiles: tuple[float, float] | None = None,
    labels: Sequence[str] | None = None,
    styles: Styles | None = None,
    share_y: bool = False,
    title: str | None = None,
    width: Width | None = None,
    height: float | None = None,
    aggregate_over: str | None = None,
) -> Figure:
    """Draw a grid of `regret` panels with one legend. By default rows are games and columns are environments.

    Each horizon also has a column. If only the games or only the environments vary, or over a quarter of the grid would
    be empty, the panels are placed side by side. Beyond 30 panels, grid points and then games share a panel. Explicit
    `rows` and `columns` can make up to 64 panels. With an automatic height, over 13 rows of panels are rearranged.

    >>> import pmjax as pm
    >>> environments = pm.Stochastic([0.4, 0.6]), pm.Corrupted([0.4, 0.6], 10)
    >>> results = [pm.simulate(pm.games.apple_tasting(), pm.Uniform(), x, 100, 8) for x in environments]
    >>> [ax.get_title() for ax in comparison(results).axes]
    ['Stochastic', 'Corrupted']

    Args:
        figure: an empty one to draw in, which keeps its size.
        rows, columns: "game", "learner", "environment", "horizon", a grid parameter, or a numeric field of the learners
            or environments. A learner without that parameter appears in every panel.
        x: "round", or a parameter for panels like `regret_against`'s.
        slopes: by default 1/2 and 2/3 if both axes are logarithmic and x is "round".
        share_y: give the panels of a row one y axis.
        title: by default, the game or the environment if all panels share it.
        width, height: of a new figure. By default one column for one panel, and otherwise the page.

    The other arguments are those of `regret`.
    """
    check_boolean("share_y", share_y)
    items = collect_plotted_cases(
        results, labels, [rows, columns], x=None if x == ROUND else x, aggregate_over=aggregate_over, quantity=quantity
    )
    if slopes is None:
        slopes = (1 / 2, 2 / 3) if log is True and x == ROUND else ()
    chart = RegretChart(items, x, quantity, log, slopes, lower_bound, confidence, quantiles)
    return draw_panels(chart, figure, rows, columns, styles, share_y, title, width, height)


def draw_panels(
    chart: RegretChart,
    figure: Figure | None,
    rows: str | None,
    columns: str | None,
    styles: Styles | None,
    share_y: bool,
    title: str | None,
    width: Width | None,
    height: float | None,
) -> Figure:
    """Draw `chart` in a grid of panels with one legend. The other arguments are those of `comparison`."""
    check_size_is_unset(figure, width, height)
    x = chart.x
    panels, title_names = _build_panels(chart.items, rows, columns, x)
    _warn_of_overlaid_games(panels, x)
    legend_names = select_legend_coordinates([panel.items for panel in panels], [*title_names, x])
    unique_items = {id(item): item for panel in panels for item in panel.items}
    all_series = build_series(list(unique_items.values()), legend_names, styles)

    default_width = "page" if len(panels) > 1 else "column"
    figure_width = figure.bbox.width / figure.dpi if figure else to_inches(default_width if width is None else width)
    has_automatic_height = figure is None and height is None
    grid = _arrange_panels(panels, figure_width)
    row_count, column_count = _get_grid_shape(grid)
    empty_fraction = 1 - len(panels) / (row_count * column_count)
    is_sparse = empty_fraction > _MAX_EMPTY_FRACTION and not (rows or columns)
    if is_sparse or (has_automatic_height and row_count > _MAX_ROWS):
        titled_panels = [Panel(items, "", ", ".join(filter(None, titles))) for items, *titles in panels]
        grid = _arrange_panels(titled_panels, figure_width)
        row_count, column_count = _get_grid_shape(grid)
    panel_width = (figure_width - 0.35) / column_count
    panel_height = min(1.9, max(1.15, 0.75 * panel_width), _MAX_GRID_HEIGHT / min(row_count, _MAX_ROWS))
    if figure is None:
        figure = new_figure(figure_width, 0.25 + row_count * panel_height if height is None else height)
    root = figure.get_figure(root=True)
    if root and not root.get_constrained_layout():
        root.set_layout_engine("constrained")  # the only engine that reserves space for a figure's legend
    if not has_automatic_height:
        panel_height = figure.bbox.height / figure.dpi / (row_count + 0.5)

    with matplotlib.rc_context(STYLE | ({"lines.markersize": 2.6} if panel_width < _MIN_PANEL_WIDTH else {})):
        gridspec = figure.add_gridspec(row_count, column_count)
        axes: dict[_GridIndex, Axes] = {}
        for index, panel in grid.items():
            shared_ax = next((ax for (row, _), ax in axes.items() if share_y and row == index[0]), None)
            axes[index] = apply_tick_style(figure.add_subplot(gridspec[index], sharey=shared_ax))
            chart.draw(axes[index], _restrict_series(all_series, panel), figure_width - 0.1)
        row_titles = _label_outer_panels(grid, axes, chart, panel_width - 0.25, panel_height - 0.2)
        if title is None:
            title = format_shared_title(panels[0].items, [*legend_names, *title_names, x])
        text = wrap_text(title, figure_width - 0.2)
        suptitle = figure.suptitle(text) if text else None
        lines = {line.get_label(): line for ax in axes.values() for line in ax.get_legend_handles_labels()[0]}
        handles = sorted(lines.values(), key=lambda line: line.get_zorder() == REFERENCE_ZORDER)
        legend = add_fitted_legend(figure, handles, figure_width - 0.1, loc="outside lower center") if handles else None
        if has_automatic_height:
            extend_figure_height(figure, legend, suptitle, *row_titles)
    return figure


def _warn_of_overlaid_games(panels: list[Panel], x: str) -> None:
    """Point to `aggregate_over` if some panel has a curve for each of more games than a legend can name."""

    def format_game(item: PlottedCase) -> str:
        return item.format_coordinates(set(item.display_name.get_coordinate_names("game")) - {x})

    game_count = max(len(set(map(format_game, panel.items))) for panel in panels)
    if game_count > MAX_LEGEND_ENTRIES:
        warnings.warn(f"One panel overlays {game_count:,} games. {AGGREGATION_ADVICE}", stacklevel=4)


def _get_grid_shape(grid: dict[_GridIndex, Panel]) -> tuple[int, int]:
    return max(row for row, _ in grid) + 1, max(column for _, column in grid) + 1


def _restrict_series(all_series: list[Series], panel: Panel) -> list[Series]:
    """Return the series that have items in `panel`, with those items only."""
    item_ids = set(map(id, panel.items))
    restricted = [series._replace(items=[x for x in series.items if id(x) in item_ids]) for series in all_series]
    return [series for series in restricted if series.items]


def _build_panels(
    items: list[PlottedCase], rows: str | None, columns: str | None, x: str
) -> tuple[list[Panel], list[str]]:
    """Return the panels in row order, and the coordinates that their titles show."""
    requested = [name for name in (rows, columns, x) if name is not None]
    if len(set(requested)) < len(requested):
        raise InputError(f"rows, columns and x are {rows!r}, {columns!r} and {x!r}. Use each coordinate once.")
    varying = set(find_varying_coordinates([items]))

    def expand_coordinate(name: str | None) -> list[str]:
        """Return `name` and, if it is a role, those of its grid parameters that no other argument requests."""
        if name not in ROLES:
            return [] if name is None else [name]
        names = dict.fromkeys(key for item in items for key in item.display_name.get_coordinate_names(name))
        return [key for key in names if key == name or key not in requested]

    def get_default_names(role: str) -> list[str]:
        names = [name for name in expand_coordinate(role) if name not in requested]
        return names if varying.intersection(names) else []

    games = get_default_names("game")
    environments = get_default_names("environment")
    if "horizon" in varying.difference(requested) and all("horizon" in item.case.coordinates for item in items):
        environments.append("horizon")
    # Split by ever fewer coordinates until there are few enough panels. A role precedes its parameters.
    for game_names, environment_names in (
        (games, environments),
        (games, environments[:1]),
        (games[:1], environments[:1]),
        (games[:1], []),
        ([], environments[:1]),
        ([], []),
    ):
        problem_names = game_names + environment_names
        default_row_names = game_names if environment_names else []
        row_names = expand_coordinate(rows) or (problem_names if columns else default_row_names)
        column_names = expand_coordinate(columns) or [name for name in problem_names if name not in row_names]
        panels = _split_into_panels(items, row_names, column_names, x)
        if len(panels) <= _MAX_DEFAULT_PANELS:
            break
    has_one_panel_per_row = len({panel.row for panel in panels}) == len(panels)
    if row_names and has_one_panel_per_row and not (rows or columns):
        panels = _split_into_panels(items, [], row_names + column_names, x)
    check_limit(len(panels), MAX_PANELS, "panels", "Select fewer cases, or other rows and columns.")
    return panels, row_names + column_names


def _split_into_panels(items: list[PlottedCase], row_names: list[str], column_names: list[str], x: str) -> list[Panel]:
    """Group `items` by their coordinates. A learner without one of them joins every panel that matches the others."""
    names = set(row_names + column_names)
    roles = items[0].display_name.roles
    optional_names = frozenset(() if "learner" in names else (name for name in names if roles.get(name) == "learner"))

    def get_missing_names(item: PlottedCase) -> frozenset[str]:
        return optional_names.difference(item.case.coordinates)

    def format_titles(item: PlottedCase) -> tuple[str, str]:
        return item.format_coordinates(row_names), item.format_coordinates(column_names)

    groups = group_by(items, lambda item: (format_titles(item), get_missing_names(item)))
    panels: list[Panel] = []
    for group in sorted(groups, key=lambda group: len(get_missing_names(group[0]))):
        present_names = names - get_missing_names(group[0])
        text = group[0].format_coordinates(present_names)
        candidates = panels if present_names != names else []
        matches = [panel for panel in candidates if panel.items[0].format_coordinates(present_names) == text]
        for panel in matches:
            panel.items.extend(group)
        if not matches:
            panels.append(Panel(group, *format_titles(group[0])))
    panels = [panel for panel in panels if x == ROUND or any(x in item.case.coordinates for item in panel.items)]
    return [panel for row in group_by(panels, lambda panel: panel.row) for panel in row]


def _arrange_panels(panels: list[Panel], figure_width: float) -> dict[_GridIndex, Panel]:
    """Return the panels by (row, column). Columns are aligned if they fit in `figure_width`; otherwise rows wrap."""
    rows = group_by(panels, lambda panel: panel.row)
    columns = list(dict.fromkeys(panel.column for panel in panels))
    longest_row = max(map(len, rows))
    max_aligned_columns = max(3, int(figure_width / _MIN_PANEL_WIDTH))
    if len(rows) > 1 and len(columns) <= min(max_aligned_columns, longest_row + 1):
        return {(index, columns.index(panel.column)): panel for index, row in enumerate(rows) for panel in row}
    max_columns = max(1, int(figure_width / 1.5))
    if longest_row > max_columns * _MAX_ROWS:
        max_columns = max_aligned_columns
    lines_per_row = math.ceil(longest_row / max_columns)
    column_count = math.ceil(longest_row / lines_per_row)
    lines = [line for row in rows for line in itertools.batched(row, column_count, strict=False)]
    return {(row, column): panel for row, line in enumerate(lines) for column, panel in enumerate(line)}


def _label_outer_panels(
    grid: dict[_GridIndex, Panel], axes: dict[_GridIndex, Axes], chart: RegretChart, width: float, height: float
) -> list[Text]:
    """Add titles and axis labels that fit panels of `width` by `height` inches. Return each row's tallest title."""
    for (row, column), panel in grid.items():
        ax = axes[row, column]
        panel_above = grid.get((row - 1, column))
        occupied_columns = [j for i, j in grid if i == row]
        if panel_above is None or panel_above.column != panel.column:
            ax.set_title(wrap_text(panel.column, width))
        if (row + 1, column) not in grid:
            ax.set_xlabel(chart.format_xlabel(width))
        if column == min(occupied_columns):
            ax.set_ylabel(chart.format_ylabel(height))
        if column == max(occupied_columns) and panel.row:
            ax.annotate(
                wrap_text(panel.row, height),
                (1, 0.5),
                (3, 0),
                "axes fraction",
                "offset points",
                rotation=-90,
                ha="center",
                va="bottom",
                rotation_mode="anchor",
            )
    titles_by_row = [[axes[index].title for index in row] for row in group_by(axes, lambda index: index[0])]
    return [max(titles, key=lambda title: title.get_text().count("\n")) for titles in titles_by_row]
