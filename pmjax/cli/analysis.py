"""`pmjax analyze`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pmjax
from pmjax.files.values import parse_distributions

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def print_analysis(game: Any, distribution: str | None, as_json: bool, plot_path: Path | None, overwrite: bool) -> None:
    """Print the analysis of `game`, with the lower bound under `distribution`, and plot its geometry to `plot_path`."""
    analysis = pmjax.analyze(game)
    bound = None
    if distribution is not None:
        bound = pmjax.lower_bound(game, parse_distributions("distribution", distribution, game.dimension))
    if plot_path is not None:
        from pmjax.cli.figures import save_figure

        save_figure(plot_path, lambda: _plot_geometry(game), overwrite)
    if as_json:
        coordinate_key = "outcomes" if game.is_finite else "parameters"
        report = analysis.to_dict() | {"actions": game.actions, coordinate_key: game.coordinate_names}
        if bound is not None:
            report["lower_bound"] = bound.to_dict()
        print(json.dumps(report))
    else:
        print(analysis if bound is None else f"{analysis}\n\n{bound}")


def _plot_geometry(game: Any) -> Figure:
    """Return a figure of the neighbour graph, and of the cells if `game` has two or three outcomes."""
    has_cell_plot = game.is_finite and game.dimension in (2, 3)
    figure = pmjax.plots.figure("page" if has_cell_plot else "column", 3)
    panel_count = 2 if has_cell_plot else 1
    if has_cell_plot:
        pmjax.plots.cells(game, figure.add_subplot(1, panel_count, 1))
    pmjax.plots.neighbor_graph(game, figure.add_subplot(1, panel_count, panel_count))
    return figure
