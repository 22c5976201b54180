"""Padding of a built-in learner's data to shapes that depend only on the size of the game.

Games of one size differ in their Pareto actions, in the actions that a learner plays, and in ranks and symbol counts.
Each set of shapes is compiled separately. After padding, the games of a sweep share a few compiled programs.

Each action and each leader of the learner's subgame moves to its index in the full game, so no `OnSubgame` is needed.
A data class supports padding with `pad_shapes(self, padding)`. The padded entries must not change any result.
"""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from pmjax.core.action_groups import select_action_groups
from pmjax.core.learner import Learner
from pmjax.core.pytree_dataclass import Float64Data, is_fully_builtin
from pmjax.core.types import PyTree
from pmjax.core.wrappers import OnSubgame
from pmjax.games.analysis import analyze

_MAX_GAME_SIZE = 32  # actions, and outcomes
# Data above `_SMALL_ENTRY_COUNT` entries may grow by at most this factor, which bounds the added cost of a round.
_MAX_GROWTH = 4
_SMALL_ENTRY_COUNT = 2**12
_SUBGAME_REPORTS = frozenset({"estimator", "gaps", "information"})  # their shapes or entries depend on the subgame


class PaddedAxis(NamedTuple):
    """An axis of length `size`, on which the original entries are at `indices`."""

    indices: np.ndarray
    size: int

    @classmethod
    def for_random_draws(cls, count: int, size: int) -> Self:
        """Return the axis on which `Now.uniform((size,))` has the draws of `Now.uniform((count,))` at `indices`."""
        # `Now.uniform` concatenates the first words and the second words of ceil(count/2) random blocks.
        word_indices, block_indices = np.divmod(np.arange(count), (count + 1) // 2)
        size = max(size, count)
        return cls(word_indices * ((size + 1) // 2) + block_indices, size)

    @property
    def mask(self) -> np.ndarray:
        """bool [size]: true at the original entries."""
        return np.isin(np.arange(self.size), self.indices)


class Padding(NamedTuple):
    """The size of a finite game, and the indices in it of the learner's actions and leaders. Both axes have size k."""

    actions: PaddedAxis
    leaders: PaddedAxis
    symbol_count: int  # m
    outcome_count: int  # d

    @property
    def max_pair_count(self) -> int:
        """The number of pairs of actions."""
        return self.actions.size * (self.actions.size - 1) // 2

    @property
    def max_signal_rank(self) -> int:
        """An upper bound on the rank of the signal matrices of all actions. Each action's rows sum to the same row."""
        return min(self.outcome_count, self.actions.size * (self.symbol_count - 1) + 1)


def pad_array(array: Any, *axes: PaddedAxis | int, fill: Any = 0) -> np.ndarray:
    """Return `array` with its leading axes padded with `fill`, which is broadcast to the result.

    >>> pad_array([[1], [2]], PaddedAxis(np.array([0, 2]), 3), 2).tolist()
    [[1, 0], [0, 0], [2, 0]]

    Args:
        axes: one for each leading axis. An integer is a minimum length, which is reached by appending entries.
    """
    array = np.asarray(array)
    padded_axes = [
        axis if isinstance(axis, PaddedAxis) else PaddedAxis(np.arange(length), max(axis, length))
        for axis, length in zip(axes, array.shape, strict=False)
    ]
    padded = np.full((*(axis.size for axis in padded_axes), *array.shape[len(axes) :]), fill, array.dtype)
    padded[np.ix_(*(axis.indices for axis in padded_axes))] = array
    return padded


def pad_tree(data: PyTree, padding: Padding) -> PyTree:
    """Return `data` with each outermost node that has `pad_shapes` padded. Other leaves are unchanged."""
    return jax.tree.map(
        lambda node: node.pad_shapes(padding) if _is_paddable_node(node) else node, data, is_leaf=_is_paddable_node
    )


def pad_learner(learner: Learner, data: PyTree, game: Any, record: Collection[str] = ()) -> tuple[Learner, PyTree]:
    """Return a learner and data that give the same results up to rounding, with shapes set by the size of `game`.

    The arguments are returned unchanged for user code, for a game that is not finite, is large, or has arms or
    duplicate actions, and if `record` names a report that padding would change.

    Args:
        learner: a learner that is specialised to `game`.
        data: the result of its `setup`.
        record: the names of the quantities that the simulation records.
    """
    if not (is_fully_builtin(learner) and _is_paddable_game(game) and _SUBGAME_REPORTS.isdisjoint(record)):
        return learner, data
    inner_learner = learner
    inner_data = data
    actions = np.arange(game.n_actions)
    if isinstance(learner, OnSubgame):
        inner_learner = learner.learner
        inner_data = data.inner
        actions = np.concatenate(select_action_groups(game, learner.actions))
    if not _is_paddable_node(inner_data.value if isinstance(inner_data, Float64Data) else inner_data):
        return learner, data

    leaders = PaddedAxis(np.array(analyze(game).pareto), game.n_actions)
    padding = Padding(PaddedAxis(actions, game.n_actions), leaders, game.n_symbols, game.n_outcomes)
    padded_data = pad_tree(inner_data, padding)
    if _count_entries(padded_data) > max(_SMALL_ENTRY_COUNT, _MAX_GROWTH * _count_entries(data)):
        return learner, data
    return inner_learner, padded_data


def _is_paddable_game(game: Any) -> bool:
    if not game.is_finite or max(game.n_actions, game.n_outcomes) > _MAX_GAME_SIZE:
        return False
    return game.arms is None and not analyze(game).duplicates


def _is_paddable_node(node: object) -> bool:
    return hasattr(node, "pad_shapes")


def _count_entries(data: PyTree) -> int:
    return sum(map(np.size, jax.tree.leaves(data)))
