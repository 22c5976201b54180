"""The interface of games of arms, whose outcome is a loss in [0, 1] for each arm, and the outcomes of their tables."""

import itertools
from abc import abstractmethod
from typing import Any, Self

import numpy as np

from pmjax.games.base import AnyGame, make_read_only, validate_game_name, validate_names
from pmjax.games.linear import LinearGame
from pmjax.util.errors import InputError


class ArmGame(LinearGame):
    """A linear game whose parameters are the mean losses of n arms. With few arms it also has a finite form.

    Attributes:
        adjacency: bool [k, k] in a feedback graph, else None.
        pairs: int [k, 2] in a dueling bandit, else None.
    """

    domain = "box"
    noise = "coins"
    sigma = 1.0

    adjacency: np.ndarray | None = None
    pairs: np.ndarray | None = None

    def __init__(self, losses: np.ndarray, actions: Any, arm_names: Any, name: str | None, **attributes: Any) -> None:
        self._initialize(
            losses=make_read_only(losses),
            actions=validate_names("actions", actions, len(losses)),
            parameters=validate_names("arms", arm_names, losses.shape[1]),
            name=validate_game_name(name),
            **attributes,
        )

    @property
    def arms(self) -> Self:
        return self

    @property
    def is_bandit(self) -> bool:
        """Whether each arm shows its own loss and no other."""
        return False

    @property
    @abstractmethod
    def fits_in_table(self) -> bool:
        """Whether `table` is within the size limits of a finite game."""

    @abstractmethod
    def table(self) -> Any:
        """Return the `Game` whose outcomes are the 2^n vectors of 0s and 1s. Its `arms` is this game."""

    @classmethod
    @abstractmethod
    def _guess_from_table(cls, table: Any, arm_count: int) -> Self | None:
        """Return the only game of this class that could have the `Game` as its table, or None."""

    @abstractmethod
    def _to_arm_losses(self, action: int, observation: np.ndarray) -> np.ndarray:
        """Return losses of all arms, [n], under which `action` shows `observation`, [m]."""

    @staticmethod
    def find_equivalent(table: Any, arm_count: int) -> ArmGame | None:
        """Return the game of `arm_count` arms whose table has the losses and signals of the `Game`, or None."""
        for subclass in ArmGame.__subclasses__():
            arms = subclass._guess_from_table(table, arm_count)
            if arms is not None and arms.fits_in_table:
                expected = arms.table()
                if np.array_equal(expected.loss, table.loss) and np.array_equal(expected.signal, table.signal):
                    return arms
        return None

    def find_outcome(self, action: int, feedback: Any) -> int:
        """Return the index of an outcome of `table` under which `action` gives the numeric `feedback`."""
        index = to_outcome_indices(self._to_arm_losses(action, self.read_feedback(action, feedback)))
        if index is None:
            raise InputError(
                f"Action {self.actions[action]!r} cannot give {feedback!r:.60} in this game, which is a table in which "
                "each arm's loss is 0 or 1. For losses between 0 and 1, build the game with table=False."
            )
        return int(index)


def enumerate_loss_vectors(arm_count: int) -> tuple[np.ndarray, list[str]]:
    """Return the [2^n, n] losses of n binary arms in the order of a table's outcomes, and those outcomes' names."""
    vectors = list(itertools.product((0, 1), repeat=arm_count))
    return np.array(vectors), ["".join(map(str, vector)) for vector in vectors]


def to_outcome_indices(losses: np.ndarray) -> np.ndarray | None:
    """Return the table's outcome index for each row of arm losses, [..., n]. None unless all losses are 0 or 1."""
    if not ((losses == 0) | (losses == 1)).all():
        return None
    return losses.astype(int) @ 2 ** np.arange(losses.shape[-1])[::-1]


def count_arms(game: AnyGame) -> int | None:
    """Return n if the outcomes of a finite game are named as the loss vectors of n binary arms, else None."""
    arm_count = game.dimension.bit_length() - 1
    return arm_count if arm_count and list(game.coordinate_names) == enumerate_loss_vectors(arm_count)[1] else None
