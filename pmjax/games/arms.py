"""The games of arms: feedback graphs, which include bandits and full information, and dueling bandits."""

import itertools
import math
from functools import cached_property
from typing import Any, Self

import numpy as np

from pmjax.games.arm_game import ArmGame, enumerate_loss_vectors, to_outcome_indices
from pmjax.games.base import make_read_only
from pmjax.games.game import Game
from pmjax.games.limits import (
    MAX_ACTIONS,
    MAX_OUTCOMES,
    MAX_SIGNAL_ENTRIES,
    check_matrix_size,
    check_table_size,
    get_nested_shape,
)
from pmjax.util.errors import InputError
from pmjax.util.validation import validate_integer

MAX_DUELING_ARMS = (math.isqrt(8 * MAX_ACTIONS + 1) - 1) // 2  # n arms make n (n + 1) / 2 actions

_DUEL_SYMBOLS = ("first", "tie", "second")  # for the differences -1, 0 and 1


class GraphGame(ArmGame):
    """Arm a loses x[a] and shows x[b] wherever `adjacency[a, b]`. `bandit` and its relatives make it past table size.

    A learner sees k numbers, with 0 for the arms that are hidden. In a plain bandit it sees one, its own arm's loss.

    >>> GraphGame([[1, 1], [0, 1]]).read_feedback(1, [0.5])
    array([0. , 0.5])
    """

    kind = "feedback graph"

    adjacency: np.ndarray

    def __init__(self, adjacency: Any, actions: Any = None, name: str | None = None) -> None:
        check_adjacency_size(adjacency)
        graph = np.asarray(adjacency, dtype=None if hasattr(adjacency, "shape") else object)
        if graph.ndim != 2 or len(graph) != len(graph.T) or not all(edge in (0, 1) for edge in graph.flat):
            raise InputError(f"adjacency must be a square matrix of 0s and 1s, not {adjacency!r:.80}.")
        super().__init__(np.eye(len(graph)), actions, actions, name, adjacency=make_read_only(graph.astype(bool)))

    @cached_property
    def is_bandit(self) -> bool:
        """Whether each arm shows its own loss and no other."""
        return np.array_equal(self.adjacency, self.losses)

    @property
    def n_observations(self) -> int:
        return 1 if self.is_bandit else self.n_actions

    @cached_property
    def observations(self) -> np.ndarray:  # type: ignore[override]
        return make_read_only(self.losses[:, None] if self.is_bandit else self.adjacency[:, :, None] * self.losses)

    @property
    def fits_in_table(self) -> bool:
        """Whether `table` is within the size limits of a finite game."""
        _, outcome_count, _ = self._table_size
        return outcome_count <= MAX_OUTCOMES and math.prod(self._table_size) <= MAX_SIGNAL_ENTRIES

    @property
    def _table_size(self) -> tuple[int, int, int]:
        """The numbers of actions, outcomes and symbols."""
        return self.n_actions, 2**self.n_actions, 2 ** int(self.adjacency.sum(axis=1).max())

    def read_feedback(self, action: int, feedback: Any) -> np.ndarray:
        """Return the numbers that a learner receives when `action` gives `feedback`.

        `feedback` has the losses of the arms that the action shows, in order; or those of all arms, of which the
        hidden ones are ignored; or it is a symbol of the table, such as "1?0".
        """
        is_visible = self.adjacency[action]
        if isinstance(feedback, str):
            feedback = self._parse_symbol(action, feedback)
        values = np.atleast_1d(np.asarray(feedback, object))
        if values.shape not in (is_visible.shape, (is_visible.sum(),)):
            raise InputError(
                f"The feedback has shape {values.shape}, but arm {self.actions[action]!r} shows {is_visible.sum()} of "
                f"the {len(is_visible)} arms. Give a loss for each of those, or for every arm."
            )
        losses = np.zeros(len(is_visible), object)
        losses[is_visible] = values[is_visible] if values.shape == is_visible.shape else values
        observation = super().read_feedback(action, (losses[is_visible] if self.is_bandit else losses).tolist())
        self.check_parameters("The feedback", losses.astype(float))
        return observation

    def table(self) -> Game:
        """Return the `Game` whose outcomes are the 2^k vectors of 0s and 1s."""
        check_table_size(*self._table_size)
        losses, outcomes = enumerate_loss_vectors(self.n_actions)
        feedback = [[_mask_outcome(outcome, row) for outcome in outcomes] for row in self.adjacency.tolist()]
        return Game(losses.T, feedback, self.actions, outcomes, self.name)._replace(_tabulated_arms=self)

    def _parse_symbol(self, action: int, symbol: str) -> list[int]:
        """Return the losses of all arms, with 0 for the hidden ones, from a symbol of the table."""
        outcome = symbol.replace("?", "0")
        is_outcome = len(outcome) == self.n_actions and set(outcome) <= {"0", "1"}
        if not is_outcome or _mask_outcome(outcome, self.adjacency[action]) != symbol:
            example = _mask_outcome("1" * self.n_actions, self.adjacency[action])
            raise InputError(
                f"Action {self.actions[action]!r} cannot give {symbol!r:.60}. Give the losses that it shows as "
                f"numbers, or a symbol such as {example!r}."
            )
        return list(map(int, outcome))

    @classmethod
    def _guess_from_table(cls, table: Game, arm_count: int) -> Self | None:
        if table.n_actions != arm_count:
            return None
        # Arm a shows arm b if its symbol changes between the outcome 0 and the outcome in which only b loses.
        adjacency = table.signal[:, to_outcome_indices(np.eye(arm_count))] != table.signal[:, :1]
        return cls(adjacency, table.actions, table.name)

    def _to_arm_losses(self, action: int, observation: np.ndarray) -> np.ndarray:
        return observation * self.adjacency[action]

    def _get_arguments(self) -> dict[str, Any]:
        return {"adjacency": self.adjacency.astype(int), "actions": self.actions, "name": self.name}


class DuelingGame(ArmGame):
    """The pair i ≤ j loses (x[i] + x[j])/2 and shows x[i] - x[j]. `dueling_bandit` makes it past table size.

    >>> DuelingGame(2).actions
    ('0 vs 0', '0 vs 1', '1 vs 1')

    Attributes:
        pairs: int [k, 2], the arms of each action.
    """

    kind = "dueling bandit"

    pairs: np.ndarray

    def __init__(self, n_arms: int, actions: Any = None, name: str | None = None) -> None:
        n_arms = validate_integer("k", n_arms, 1, MAX_DUELING_ARMS)
        pairs = np.array(list(itertools.combinations_with_replacement(range(n_arms), 2)))
        if actions is None:
            actions = [f"{i} vs {j}" for i, j in pairs]
        first, second = np.eye(n_arms)[pairs.T]
        observations = make_read_only((first - second)[:, None])
        super().__init__(
            (first + second) / 2, actions, None, name, pairs=make_read_only(pairs), observations=observations
        )

    @property
    def fits_in_table(self) -> bool:
        """Whether `table` is within the size limits of a finite game."""
        return 2**self.n_parameters <= MAX_OUTCOMES

    def read_feedback(self, action: int, feedback: Any) -> np.ndarray:
        """Return [x[i] - x[j]] from that difference, or from a symbol of the table: "first", "tie" or "second"."""
        is_symbol = isinstance(feedback, str) and feedback in _DUEL_SYMBOLS
        difference = super().read_feedback(action, _DUEL_SYMBOLS.index(feedback) - 1 if is_symbol else feedback)
        first, second = self.pairs[action]
        if abs(difference[0]) > (0 if first == second else 1):
            raise InputError(
                f"Action {self.actions[action]!r} cannot give {feedback!r:.60}. A duel shows the first arm's loss "
                "minus the second's, which lies in [-1, 1] and is 0 for an arm against itself."
            )
        return difference

    def table(self) -> Game:
        """Return the `Game` whose outcomes are the 2^n vectors of 0s and 1s."""
        check_table_size(self.n_actions, 2**self.n_parameters, len(_DUEL_SYMBOLS))
        losses, outcomes = enumerate_loss_vectors(self.n_parameters)
        differences = (self.observations[:, 0] @ losses.T).astype(int)
        feedback = np.array(_DUEL_SYMBOLS)[differences + 1]
        return Game(self.losses @ losses.T, feedback, self.actions, outcomes, self.name)._replace(_tabulated_arms=self)

    @classmethod
    def _guess_from_table(cls, table: Game, arm_count: int) -> Self | None:
        is_pair_count = table.n_actions == arm_count * (arm_count + 1) // 2
        return cls(arm_count, table.actions, table.name) if is_pair_count else None

    def _to_arm_losses(self, action: int, observation: np.ndarray) -> np.ndarray:
        return np.maximum(observation * self.observations[action, 0], 0)

    def _get_arguments(self) -> dict[str, Any]:
        return {"n_arms": self.n_parameters, "actions": self.actions, "name": self.name}


def check_adjacency_size(adjacency: Any) -> None:
    """Raise an InputError if a user's adjacency matrix has no arms or too many. Nothing is copied."""
    shape = get_nested_shape(adjacency)
    if len(shape) == 2:
        validate_integer("The number of arms", shape[0], 1, MAX_ACTIONS)
    check_matrix_size("adjacency matrix", adjacency, "columns")


def _mask_outcome(outcome: str, is_visible: Any) -> str:
    """Return the name of an outcome with "?" for the loss of each hidden arm."""
    return "".join(loss if visible else "?" for loss, visible in zip(outcome, is_visible, strict=True))
