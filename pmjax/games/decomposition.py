"""The cached cell decomposition of a game. `Analysis` gives each caller copies of its results."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from pmjax.games.action_selection import select_actions
from pmjax.games.cells import ActionPair, Cells, FiniteCells
from pmjax.games.estimators import compute_min_max_norm_estimator
from pmjax.games.game import Game
from pmjax.games.linear_cells import make_linear_cells
from pmjax.util.progress import progress_bar, show_spinner

_MAX_SMALL_GAME_ENTRIES = 64  # of the loss matrix


class NeighborGraph(NamedTuple):
    """The results that take a linear program for each pair of actions, and so are computed on first use."""

    neighborhoods: dict[ActionPair, list[int]]
    not_locally_observable: list[ActionPair]
    not_globally_observable: list[ActionPair]


@dataclass(frozen=True, eq=False)
class CellDecomposition:
    """The shared state behind every `Analysis` of one game, which documents the attributes. Do not modify them."""

    game: Any
    pareto: list[int]
    degenerate: list[int]
    dominated: list[int]
    duplicates: list[list[int]]
    cells: Cells  # of the reference or parent game, if `game` has one

    @cached_property
    def graph(self) -> NeighborGraph:
        if self.game.reference_game is not None:
            return decompose_game(self.game.reference_game).graph
        if self.game.is_finite and self.game.parent_game is not None:
            return _restrict_graph(decompose_game(self.game.parent_game).graph, self.game)
        return _compute_graph(self.cells)

    def get_unobservable_pairs(self, locally: bool) -> list[ActionPair]:
        """Return all neighbours that are not locally, or else not globally, observable."""
        if locally:
            return [] if self.cells.is_certified_local else self.graph.not_locally_observable
        return [] if self.cells.is_certified_observable else self.graph.not_globally_observable

    def find_unobservable_pair(self, locally: bool) -> ActionPair | None:
        """Return one of `get_unobservable_pairs`, or None, without computing `graph` where that can be avoided."""
        return self.cells.probe_unobservable_pair(locally) or next(iter(self.get_unobservable_pairs(locally)), None)

    @cached_property
    def leaders(self) -> list[list[int]]:
        groups = {action: group for group in self.duplicates for action in group}
        return [group for action in self.pareto if (group := groups.get(action, [action]))[0] == action]

    @cached_property
    def scale(self) -> float:
        losses = self.game.loss_matrix[[group[0] for group in self.leaders]]
        return float(np.ptp(losses, axis=0).max()) or 1.0

    @cached_property
    def scaled_loss(self) -> np.ndarray:
        loss = self.game.loss_matrix.copy()
        for group in self.duplicates:
            loss[group] = loss[group[0]]
        return (loss - loss[self.pareto].min(axis=0)) / self.scale

    @cached_property
    def estimator(self) -> np.ndarray | None:
        return (
            None
            if self.get_unobservable_pairs(locally=False)
            else compute_min_max_norm_estimator(self.game, self.pareto)
        )

    @cached_property
    def needed_and_useful(self) -> tuple[list[list[int]], list[list[int]]]:
        if self.game.reference_game is not None:
            return decompose_game(self.game.reference_game).needed_and_useful
        return select_actions(
            self.game, self.scaled_loss, self.pareto, self.degenerate, lambda: self.graph.neighborhoods
        )


def decompose_game(game: Any) -> CellDecomposition:
    """Return the cached cell decomposition of a game. The cache holds all the small games of a large study."""
    is_small = game.is_finite and game.loss.size <= _MAX_SMALL_GAME_ENTRIES
    return _decompose_small_game(game) if is_small else _decompose_large_game(game)


@show_spinner("analyze")
def _compute_decomposition(game: Any) -> CellDecomposition:
    """Return the cell decomposition of a game. A game with a reference or parent game inherits that one's."""
    if game.reference_game is not None:
        return replace(decompose_game(game.reference_game), game=game)
    if game.is_finite and game.parent_game is not None:
        return _restrict_decomposition(decompose_game(game.parent_game), game)
    cells = FiniteCells(game) if game.is_finite else make_linear_cells(game)
    return CellDecomposition(
        game,
        pareto=cells.get_members(cells.pareto),
        degenerate=cells.get_members(cells.degenerate),
        dominated=cells.get_members(cells.groups.keys() - {*cells.pareto, *cells.degenerate}),
        duplicates=[group for group in cells.groups.values() if len(group) > 1],
        cells=cells,
    )


_decompose_small_game = lru_cache(maxsize=4096)(_compute_decomposition)
_decompose_large_game = lru_cache(maxsize=64)(_compute_decomposition)


@show_spinner("analyze")
def _compute_graph(cells: Cells) -> NeighborGraph:
    neighborhoods: dict[ActionPair, list[int]] = {}
    for a, b in cells.find_neighbors():
        neighborhood = cells.find_neighborhood(a, b)
        for pair in itertools.product(cells.groups[a], cells.groups[b]):
            neighborhoods[min(pair), max(pair)] = neighborhood
    neighborhoods = dict(sorted(neighborhoods.items()))
    not_local = []
    with progress_bar("observability", len(neighborhoods), None, unit="pairs") as bar:
        for pair, neighborhood in neighborhoods.items():
            if not cells.is_observable(pair, neighborhood):
                not_local.append(pair)
            bar.update()
    not_global = [] if cells.is_certified_observable else [pair for pair in not_local if not cells.is_observable(pair)]
    return NeighborGraph(neighborhoods, not_local, not_global)


class _SubgameIndex(dict[int, int]):
    """A map from the actions of a parent game to those of its subgame."""

    def __init__(self, subgame: Any) -> None:
        super().__init__({subgame.parent_game.actions.index(name): a for a, name in enumerate(subgame.actions)})

    def map_actions(self, actions: Iterable[int]) -> list[int]:
        return [self[action] for action in actions if action in self]

    def map_pairs(self, pairs: Iterable[ActionPair]) -> list[ActionPair]:
        return [(self[a], self[b]) for a, b in pairs if a in self and b in self]


def _restrict_decomposition(parent: CellDecomposition, subgame: Game) -> CellDecomposition:
    index = _SubgameIndex(subgame)
    return CellDecomposition(
        subgame,
        pareto=index.map_actions(parent.pareto),
        degenerate=index.map_actions(parent.degenerate),
        dominated=index.map_actions(parent.dominated),
        duplicates=[group for group in map(index.map_actions, parent.duplicates) if len(group) > 1],
        cells=parent.cells,
    )


def _restrict_graph(parent: NeighborGraph, subgame: Game) -> NeighborGraph:
    index = _SubgameIndex(subgame)
    neighborhoods = {
        (index[a], index[b]): index.map_actions(neighborhood)
        for (a, b), neighborhood in parent.neighborhoods.items()
        if a in index and b in index
    }
    return NeighborGraph(
        neighborhoods, index.map_pairs(parent.not_locally_observable), index.map_pairs(parent.not_globally_observable)
    )
