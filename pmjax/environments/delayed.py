"""Delayed and batched feedback. The round implements the schedule: see `core/delay.py`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array

from pmjax.core.delay import MAX_DELAY
from pmjax.core.environment import Environment, FeedbackSchedule, Played, Turn
from pmjax.core.pytree_dataclass import static
from pmjax.core.randomness import Now
from pmjax.core.rules import Outcome, Rules
from pmjax.core.types import Index, PyTree, Report
from pmjax.environments.stochastic import Stochastic
from pmjax.games.base import AnyGame
from pmjax.util.errors import InputError
from pmjax.util.labels import Labels
from pmjax.util.validation import validate_integer


class Delayed(Environment):
    """The outcomes and contexts of `environment`, whose symbols reach the learner late or in batches.

    Regret is counted as in `environment`. A symbol that is due after the horizon is never delivered. Contexts are not
    delayed, and the environment sees each action at once. With `delay=0` the runs are those of `environment` alone.

    It can be inside or outside a `Corrupted` or a `Switching`, but all phases of a `Switching` must have one schedule.
    In `sensitivity`, the parameters of `environment` keep their names. `delay` and `batch_size` have no derivative, and
    each value is compiled separately.

    A run stores `delay + batch_size` pending rounds, in at most 64 MiB. For `BOBW` and `BOBWGlobal` a pending round is
    typically one loss estimate, with 4 bytes for each Pareto action.

    >>> Delayed([0.4, 0.6], delay=50)
    Delayed(environment=Stochastic(distribution=[0.4, 0.6]), delay=50)

    Args:
        environment: any environment, or a distribution [d].
        delay: round t's symbol is delivered after round t + `delay`. At most 100,000.
        batch_size: the symbols of this many consecutive rounds are delivered together, in order, `delay` rounds after
            the last of them. At most 100,000.
    """

    is_builtin = True

    environment: Any
    delay: int = static(0)
    batch_size: int = static(1)

    def __post_init__(self) -> None:
        if not isinstance(self.environment, Environment):
            vars(self).update(environment=Stochastic(self.environment))
        super().__post_init__()

    def normalize_fields(self) -> dict[str, Any]:
        return {
            "delay": validate_integer("delay", self.delay, 0, MAX_DELAY),
            "batch_size": validate_integer("batch_size", self.batch_size, 1, MAX_DELAY),
        }

    def validate(self) -> None:
        inner_schedule = self.environment.feedback_schedule
        if self.batch_size > 1 and not inner_schedule.is_immediate:
            raise InputError("Delayed cannot batch the symbols of another Delayed. Give delay and batch_size to one.")
        validate_integer("The sum of the nested delays", self.delay + inner_schedule.delay, 0, MAX_DELAY)

    @property
    def feedback_schedule(self) -> FeedbackSchedule:
        inner_schedule = self.environment.feedback_schedule
        return FeedbackSchedule(self.delay + inner_schedule.delay, max(self.batch_size, inner_schedule.batch_size))

    @property
    def n_features(self) -> int:
        return self.environment.n_features

    def get_context_names(self) -> Labels | None:
        return self.environment.get_context_names()

    def get_logged_contexts(self, horizon: int) -> np.ndarray | None:
        return self.environment.get_logged_contexts(horizon)

    def select_runs_to_validate(self) -> Iterator[int]:
        return self.environment.select_runs_to_validate()

    def for_game(self, game: AnyGame) -> Environment:
        return self.replace_unchecked(environment=self.environment.for_game(game))

    def resolve_game(self, game: AnyGame, horizon: int) -> tuple[AnyGame, Environment]:
        game, environment = self.environment.resolve_game(game, horizon)
        return game, self.replace_unchecked(environment=environment)

    def check(self, game: AnyGame, horizon: int, seeds: int) -> None:
        self.environment.check(game, horizon, seeds)

    def check_smooth(self, game: AnyGame, moving: set[str]) -> None:
        self.environment.check_smooth(game, {name.removeprefix("environment.") for name in moving})

    def compute_gaps(self, rules: Rules) -> Array | None:
        return self.environment.compute_gaps(rules)

    def script(self, start: int, stop: int, runs: np.ndarray) -> PyTree:
        return self.environment.script(start, stop, runs)

    def setup(self, rules: Rules, horizon: Index) -> PyTree:
        return self.environment.setup(rules, horizon)

    def init(self, data: PyTree) -> PyTree:
        return self.environment.init(data)

    def context(self, data: PyTree, state: PyTree, now: Now, cue: PyTree) -> Array | None:
        return self.environment.context(data, state, now, cue)

    def context_residual(self, data: PyTree, state: PyTree, now: Now, cue: PyTree) -> Array | None:
        return self.environment.context_residual(data, state, now, cue)

    def respond(self, data: PyTree, state: PyTree, turn: Turn) -> tuple[PyTree, Outcome]:
        return self.environment.respond(data, state, turn)

    def update(self, data: PyTree, state: PyTree, played: Played) -> PyTree:
        return self.environment.update(data, state, played)

    def report(self, data: PyTree, state: PyTree) -> Report:
        return self.environment.report(data, state)

    def totals(self, data: PyTree, state: PyTree) -> Report:
        return self.environment.totals(data, state)
