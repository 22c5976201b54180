"""Plots of a finite game's cell decomposition and neighbourhood graph."""

import itertools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba

from pmjax.games.analysis import Analysis, analyze
from pmjax.games.game import Game
from pmjax.plots.layout import (
    Width,
    add_legend_below,
    escape_text,
    estimate_axes_width,
    get_font_points,
    prepare_axes,
    wrap_legend_text,
    wrap_text,
)
from pmjax.plots.style import COLORS, get_indexed_style
from pmjax.results.display_names import get_paper_name
from pmjax.util.display import format_list
from pmjax.util.errors import InputError

_TRIANGLE = np.array([[0, 0], [1, 0], [0.5, np.sqrt(3) / 2]])
_BOUNDARY_TOLERANCE = 1e-7  # in units of the difference between two actions' losses


def cells(game: Game, ax: Axes | None = None, *, width: Width | None = None, height: float | None = None) -> Axes:
    """Show which action is best under each distribution of two or three outcomes.

    Two outcomes give each action's expected loss over the interval, three give the triangle of distributions.
    Pareto cells are shaded and named.

    >>> import pmjax as pm
    >>> cells(pm.games.apple_tasting()).get_title()
    'Apple tasting: local game'
    """
    _check_finite_game(game, "cells")
    if game.n_outcomes not in (2, 3):
        raise InputError(f"cells draws games with 2 or 3 outcomes; this one has {game.n_outcomes}. Use neighbor_graph.")
    analysis = analyze(game)
    with prepare_axes(ax, width, height, 2.3) as ax:
        draw = _draw_interval if game.n_outcomes == 2 else _draw_triangle
        draw(analysis, ax)
        ax.set_title(_format_title(analysis, ax))
    return ax


def neighbor_graph(
    game: Game, ax: Axes | None = None, *, width: Width | None = None, height: float | None = None
) -> Axes:
    """Draw the actions on a circle and join the neighbours, marking the pairs that are not observable.

    An edge is dashed if its pair is not locally observable, and dotted if it is not globally observable.

    >>> import pmjax as pm
    >>> neighbor_graph(pm.games.dynamic_pricing(5)).get_title()
    'Dynamic pricing: global game'
    """
    _check_finite_game(game, "neighbor_graph")
    analysis = analyze(game)
    with prepare_axes(ax, width, height, 2.3) as ax:
        _draw_graph(analysis, ax)
    return ax


def _check_finite_game(game: Game, function_name: str) -> None:
    if not getattr(game, "is_finite", False):
        raise InputError(
            f"{function_name} draws a Game, with a table of losses and one of feedback, but got {game!r:.60}. "
            "Make one with Game, load_game or the catalogue."
        )


def _draw_graph(analysis: Analysis, ax: Axes) -> None:
    game = analysis.game
    k = game.n_actions
    angles = np.pi / 2 + np.pi / k - 2 * np.pi * np.arange(k) / k
    node_positions = np.column_stack([np.cos(angles), np.sin(angles)])
    not_local = set(analysis.not_locally_observable)
    not_global = set(analysis.not_globally_observable)
    scale = min(1.0, (12 / k) ** 0.7)
    for label, pairs, color, dashes, width in (
        ("locally observable", set(analysis.neighbors) - not_local, COLORS[0], "-", 1.1),
        ("not locally observable", not_local - not_global, COLORS[1], "--", 1.1),
        ("not globally observable", not_global, "black", ":", 1.8),
    ):
        if pairs:
            segments = [node_positions[list(pair)] for pair in sorted(pairs)]
            ax.add_collection(LineCollection(segments, color=color, linestyle=dashes, lw=width * scale, label=label))
    for label, actions, marker, fill in (
        ("Pareto", analysis.pareto, "o", "black"),
        ("degenerate", analysis.degenerate, "D", "white"),
        ("dominated", analysis.dominated, "X", "0.7"),
    ):
        if actions:
            x, y = node_positions[actions].T
            ax.scatter(x, y, 36 * scale**2, fill, marker=marker, edgecolors="black", label=label, zorder=3)
    for name, (x, y) in zip(game.actions, node_positions, strict=True):
        alignment = "left" if x > 0.3 else "right" if x < -0.3 else "center"
        ax.text(
            1.15 * x,
            1.19 * y,
            escape_text(name),
            ha=alignment,
            va="center",
            fontsize=get_font_points("font.size") * scale**0.5,
        )
    ax.set(xlim=(-1.6, 1.6), ylim=(-1.3, 1.3), aspect="equal", title=_format_title(analysis, ax))
    ax.set_axis_off()
    add_legend_below(ax)


def _format_title(analysis: Analysis, ax: Axes) -> str:
    name = get_paper_name("game", analysis.game.name or "")
    prefix = f"{name}: " if name else ""
    return wrap_text(f"{prefix}{analysis.game_class} game", estimate_axes_width(ax))


def _compute_cell_vertices(analysis: Analysis, action: int) -> np.ndarray:
    """Return the ordered vertices [n, d] of the cell of `action`, by Sutherland-Hodgman clipping of the simplex."""
    game = analysis.game
    vertices = list(np.eye(game.n_outcomes))
    duplicates = next((group for group in analysis.duplicates if action in group), [action])
    for competitor in set(analysis.pareto) - set(duplicates):
        normal = game.loss[competitor] - game.loss[action]
        normal = normal / np.abs(normal).max() + _BOUNDARY_TOLERANCE
        clipped = []
        for start, end in itertools.pairwise(vertices + vertices[:1]):
            start_margin = normal @ start
            end_margin = normal @ end
            if start_margin >= 0:
                clipped.append(start)
            if start_margin * end_margin < 0:
                clipped.append(start + (end - start) * start_margin / (start_margin - end_margin))
        vertices = clipped
    return np.reshape(vertices, (-1, game.n_outcomes))


def _list_pareto_cells(analysis: Analysis) -> list[tuple[int, str, np.ndarray]]:
    """Return the first action, the label and the vertices of each Pareto cell. Duplicate actions share a cell."""
    groups = {action: [action] for action in analysis.pareto}
    groups |= {action: group for group in analysis.duplicates for action in group if action in groups}
    return [
        (
            action,
            escape_text(" = ".join(analysis.game.actions[member] for member in group)),
            _compute_cell_vertices(analysis, action),
        )
        for action, group in sorted(groups.items())
        if action == group[0]
    ]


def _draw_interval(analysis: Analysis, ax: Axes) -> None:
    game = analysis.game
    for a, name in enumerate(game.actions):
        status = " (degenerate)" if a in analysis.degenerate else " (dominated)" if a in analysis.dominated else ""
        ax.plot(
            [0, 1], game.loss[a], label=wrap_legend_text(name + status, estimate_axes_width(ax)), **get_indexed_style(a)
        )
    for a, label, vertices in _list_pareto_cells(analysis):
        left = vertices[:, 1].min()
        right = vertices[:, 1].max()
        ax.axvspan(left, right, facecolor=to_rgba(get_indexed_style(a)["color"], 0.13), edgecolor="0.6", lw=0.6)
        ax.text((left + right) / 2, 0.95, label, transform=ax.get_xaxis_transform(), ha="center", va="center")
    ax.margins(y=0.13)
    ax.set(xlim=(0, 1), xlabel=f"probability of outcome {escape_text(game.outcomes[1])}", ylabel="expected loss")
    add_legend_below(ax, "action")


def _draw_triangle(analysis: Analysis, ax: Axes) -> None:
    game = analysis.game
    for a, label, vertices in _list_pareto_cells(analysis):
        x, y = (vertices @ _TRIANGLE).T
        ax.fill(x, y, facecolor=to_rgba(COLORS[a % len(COLORS)], 0.3), edgecolor="black", lw=0.8)
        ax.text(*_compute_centroid(vertices @ _TRIANGLE), label, ha="center", va="center")
    for a in analysis.degenerate:
        style: dict[str, Any] = get_indexed_style(a) | {"linestyle": "--", "lw": 2.5, "marker": "D", "clip_on": False}
        ax.plot(
            *_find_endpoints(_compute_cell_vertices(analysis, a) @ _TRIANGLE).T,
            label=f"{escape_text(game.actions[a])} (degenerate)",
            **style,
        )
    if analysis.dominated:
        ax.plot(
            [],
            [],
            " ",
            label="dominated: " + format_list([escape_text(game.actions[a]) for a in analysis.dominated], 3),
        )
    for name, (x, y) in zip(game.outcomes, _TRIANGLE, strict=True):
        ax.text(x, y + (0.05 if y else -0.06), f"outcome {escape_text(name)}", ha="center", va="center")
    ax.set(xlim=(-0.15, 1.15), ylim=(-0.1, 0.97), aspect="equal")
    ax.set_axis_off()
    add_legend_below(ax)


def _compute_centroid(polygon: np.ndarray) -> tuple[float, float]:
    """Return the centre of area of a polygon with vertices [n, 2], by the shoelace formula."""
    next_vertices = np.roll(polygon, -1, axis=0)
    cross_products = polygon[:, 0] * next_vertices[:, 1] - polygon[:, 1] * next_vertices[:, 0]
    x, y = cross_products @ (polygon + next_vertices) / (3 * cross_products.sum())
    return x, y


def _find_endpoints(vertices: np.ndarray) -> np.ndarray:
    """Return the two endpoints of a cell that is a segment or a point."""
    if not len(vertices):
        return vertices
    coordinate = vertices[:, np.ptp(vertices, axis=0).argmax()]
    return vertices[[coordinate.argmin(), coordinate.argmax()]]
