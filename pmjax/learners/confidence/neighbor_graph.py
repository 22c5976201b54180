"""The neighbour graph of a game without duplicate actions, for learners that compare actions in pairs."""

from typing import NamedTuple, Self

import numpy as np

from pmjax.games.analysis import analyze
from pmjax.games.cells import ActionPair
from pmjax.games.game import Game

SIZE_LIMIT_ADVICE = "Use a smaller game, or BOBW."


class NeighborGraph(NamedTuple):
    """K leaders, each the first of a group of Pareto actions with equal losses, and E pairs of neighbouring leaders."""

    leaders: list[int]
    pairs: list[ActionPair]  # of action indices
    members: np.ndarray  # bool [K, k]: each leader and its duplicates
    neighborhoods: np.ndarray  # bool [E, k]: N_ab

    @classmethod
    def from_game(cls, game: Game) -> Self:
        analysis = analyze(game)
        actions = np.arange(game.n_actions)
        leaders = [group[0] for group in analysis.leaders]
        pairs = [pair for pair in analysis.neighbors if set(pair) <= set(leaders)]
        members = np.array([np.isin(actions, group) for group in analysis.leaders])
        neighborhoods = analysis.neighborhoods
        return cls(leaders, pairs, members, np.array([np.isin(actions, neighborhoods[pair]) for pair in pairs]))

    @property
    def edges(self) -> np.ndarray:
        """[E, 2]: `pairs`, as indices into `leaders`."""
        return np.searchsorted(self.leaders, self.pairs)
