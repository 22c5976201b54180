"""The interface between a round and an environment, whose methods are written for one run."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.pytree_dataclass import PyTreeDataclass, find_instances, runtime_abstractmethod
from pmjax.core.randomness import Now
from pmjax.core.rules import Outcome, Rules
from pmjax.core.types import ActionVector, Index, OutcomeVector, PyTree, RandomBits, Report
from pmjax.games.base import AnyGame
from pmjax.util.errors import InputError
from pmjax.util.labels import Labels


class Turn(NamedTuple):
    """The information from which an environment chooses a round's outcome.

    Attributes:
        now: the round `t`, its `context`, and random numbers that are independent of the learner's.
        p: [k], the distribution from which the learner's action is drawn.
        cue: this round's entry of the environment's `script`.
        rules: the game's sampling model.
        bits: the random bits from which the outcome is sampled.
    """

    now: Now
    p: ActionVector
    cue: PyTree
    rules: Rules
    bits: RandomBits

    def draw(self, mean: OutcomeVector, loss: ActionVector | None = None, residual: Array | None = None) -> Outcome:
        """Sample an outcome from ν_t, or with mean θ_t in a linear game.

        Args:
            mean: [d], ν_t or θ_t.
            loss: [k], `rules.expected_losses(mean)`, if it is precomputed.
            residual: [d], `rules.compute_residual` of the mean, if that is known in float64.
        """
        mean = jnp.asarray(mean, jnp.float32)
        if mean.shape != (self.rules.n_outcomes,):
            raise InputError(
                f"The environment gave probabilities of shape {mean.shape}. It must return "
                f"{self.rules.n_outcomes} probabilities, one for each outcome (or parameter, in a linear game)."
            )
        if loss is None:
            loss = self.rules.compute_expected_losses(mean)
        return self.rules.sample_outcome(mean, loss, self.now, self.bits, residual)


class Played(NamedTuple):
    """The action, outcome and symbol of a round. `p` is the distribution from which the action was drawn."""

    action: Index
    outcome: Array  # an index, or [n] in a linear game
    symbol: Array
    p: ActionVector


class FeedbackSchedule(NamedTuple):
    """When symbols reach the learner: in batches of consecutive rounds, `delay` rounds after each batch's last."""

    delay: int = 0
    batch_size: int = 1

    @property
    def max_pending(self) -> int:
        """The largest number of symbols that are undelivered at once, including the current round's."""
        return self.delay + self.batch_size

    @property
    def is_immediate(self) -> bool:
        return self.max_pending == 1


def host_field(default: Any = dataclasses.MISSING, *, static: bool = False, kw_only: bool = False) -> Any:
    """Declare a field that only host code reads, such as `check` and `script`. It never causes a compilation."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"host": True, "static": static})


class Environment(PyTreeDataclass):
    """A source of outcomes. Annotate its numbers as fields, and write `probabilities` in JAX.

    Fields, precision and speed are as in `Learner`. A run whose ν_t is not a distribution gets NaN regret and a
    warning.

    `Switching` and `Corrupted` accept any environment. A wrapped environment sees the round of the whole run, and the
    random numbers that it would see alone. Its reports and totals keep their names, and a name that occurs twice gets
    the prefix "inner0_", "inner1_" and so on. If wrapped logs have repeated contexts, regret is against the best action
    for each context under the changed outcomes, which needs a table of at most 2¹⁸ repeated contexts × actions.

    >>> class Seasons(Environment):
    ...     period: float = 365.0
    ...
    ...     def probabilities(self, data, state, turn):
    ...         good = 0.5 + 0.3 * jnp.sin(2 * jnp.pi * turn.now.t / self.period)
    ...         return jnp.array([1 - good, good])
    """

    distribution_field: ClassVar[str | None] = None
    """The name of the field whose array has outcome distributions as its rows, if there is one."""

    is_oblivious: ClassVar[bool] = True
    """False if the outcome's mean is a function of the learner's distribution `p`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "respond" in vars(cls) and cls.probabilities is Environment.probabilities:
            # A class that defines `respond` is not abstract.
            cls.probabilities = lambda *arguments: Environment.probabilities(*arguments)  # type: ignore[assignment]

    @property
    def n_features(self) -> int:
        """D, the length of a context. It is 0 if there are no contexts."""
        return 0

    @property
    def feedback_schedule(self) -> FeedbackSchedule:
        """The schedule that the environments in this one's fields share. Without any, feedback is immediate."""
        return find_feedback_schedule(self)

    def get_context_names(self) -> Labels | None:
        """Return the labels of a context's entries, if they were given."""
        return None

    def get_logged_contexts(self, horizon: int) -> np.ndarray | None:
        """Return the contexts that come from a log, [1 or seeds, horizon, D], with NaN in rounds that sample theirs."""
        return None

    def for_game(self, game: AnyGame) -> Environment:
        """Return this environment specialized to `game`, such as with its labels matched to the outcomes."""
        return self

    def resolve_game(self, game: AnyGame, horizon: int) -> tuple[AnyGame, Environment]:
        """Return the form of `game` that this environment's outcomes need, and the environment specialized to it."""
        return game, self.for_game(game)

    def check(self, game: AnyGame, horizon: int, seeds: int) -> None:
        """Raise a ValueError unless this environment supports `game`, `horizon` and `seeds`."""

    def check_smooth(self, game: AnyGame, moving: set[str]) -> None:
        """Raise a ValueError unless expected regret is differentiable in `moving`: fields, "loss" and "learner"."""

    def compute_gaps(self, rules: Rules) -> Array | None:
        """Return the actions' gaps [..., k] under each fixed mean that outcomes are sampled with, if there are any."""
        return None

    def script(self, start: int, stop: int, runs: np.ndarray) -> PyTree:
        """Return host data for rounds start..stop-1, which arrives one round at a time as `turn.cue`.

        It is a pytree of NumPy arrays [rounds, ...] and of `PerRun`s [runs, rounds, ...].
        """
        return None

    def setup(self, rules: Rules, horizon: Index) -> PyTree:
        """Return the `data` of the other methods. It is computed once with JAX in float64, and cast to float32.

        `rules` has the game's `loss` [k, d] in its own units, `n_actions` and `n_outcomes`.
        """
        return ()

    def init(self, data: PyTree) -> PyTree:
        """Return the state before the first round."""
        return ()

    def context(self, data: PyTree, state: PyTree, now: Now, cue: PyTree) -> Array | None:
        """Return the context [D] that the learner sees before it acts. Later steps read it as `now.context`."""
        return None

    def context_residual(self, data: PyTree, state: PyTree, now: Now, cue: PyTree) -> Array | None:
        """Return the float64 context minus its float32 value, [D]. None means 0."""
        return None

    @runtime_abstractmethod
    def probabilities(self, data: PyTree, state: PyTree, turn: Turn) -> OutcomeVector:
        """Return ν_t, the distribution [d] of this round's outcome. In a linear game, return θ_t.

        `turn.p` [k] is the distribution of the learner's action, or its `Decision.visible`. `turn.now` has the round
        `t` and draws that are independent of the learner's. `turn.cue` is this round's entry of `script`.
        """
        raise NotImplementedError(f"{type(self).__name__} samples its outcomes in respond, and has no probabilities.")

    def respond(self, data: PyTree, state: PyTree, turn: Turn) -> tuple[PyTree, Outcome]:
        """Return the state for `update`, and `turn.draw(ν_t)`. A subclass may define it in place of `probabilities`."""
        return state, turn.draw(self.probabilities(data, state, turn))

    def update(self, data: PyTree, state: PyTree, played: Played) -> PyTree:
        """Return the state after a round. `played` has that round's `action`, `outcome`, `symbol` and `p`."""
        return state

    def report(self, data: PyTree, state: PyTree) -> Report:
        """Return the named quantities that `simulate(record=...)` can store at each checkpoint."""
        return {}

    def totals(self, data: PyTree, state: PyTree) -> Report:
        """Return named numbers about the whole run, for `Result.totals`."""
        return {}

    def drop_host_fields(self) -> Self:
        """Return a copy with None in each `host_field`, also in nested environments."""

        def is_environment(node: object) -> bool:
            return isinstance(node, Environment)

        def convert_node(node: Any) -> Any:
            return node.drop_host_fields() if is_environment(node) else node

        fields = {
            field.name: None
            if field.metadata.get("host")
            else jax.tree.map(convert_node, getattr(self, field.name), is_leaf=is_environment)
            for field in self._fields()
        }
        return self.replace_unchecked(**fields)


def find_feedback_schedule(outer: Environment) -> FeedbackSchedule:
    """Return the schedule of the environments in the fields of `outer`. Raise an InputError if they have several."""
    schedules = {environment.feedback_schedule for environment in find_instances(vars(outer), Environment)}
    if len(schedules) > 1:
        name = type(outer).__name__
        raise InputError(
            f"The environments in {name} differ in their delay or batch_size, but a run has one schedule. "
            f"Put one Delayed around the {name} instead."
        )
    return schedules.pop() if schedules else FeedbackSchedule()
