"""The step sequence of one round of one run: context, decide, draw, respond, feedback, update, accumulate.

Simulations, gradient estimators and code fingerprints all run `RunModel.run_round`, each with its own `Accumulator`.
Learners and environments are traced with x64 off, so that JAX's global setting cannot change a result.
"""

from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from pmjax.core.bound_learner import BoundLearner, validate_state
from pmjax.core.delay import deliver_feedback, make_feedback_buffer
from pmjax.core.draw_counter import call_with_draw_counter
from pmjax.core.environment import Environment, Played, Turn
from pmjax.core.learner import Decision, Learner, Observation
from pmjax.core.pytree_dataclass import Float64Data, cast_to_32_bit
from pmjax.core.randomness import Now
from pmjax.core.rules import Outcome, Rules
from pmjax.core.types import BoolScalar, Index, Key, PyTree, Report, Scalar
from pmjax.util.errors import InputError

_ENVIRONMENT_KEY = np.uint32(0x9E3779B9)  # XORed into the key, to make the environment's draws independent


class BoundEnvironment(NamedTuple):
    """An environment with its 32-bit `data`."""

    environment: Environment
    data: PyTree

    @jax.enable_x64(False)
    def init(self) -> PyTree:
        return jax.tree.map(jnp.asarray, self.environment.init(self.data))

    @jax.enable_x64(False)
    def add_context(self, state: PyTree, now: Now, cue: PyTree, n_features: int) -> Now:
        """Return `now` with this round's context, which must have length `n_features`."""
        environment = self.environment
        context = call_with_draw_counter(environment, 0, environment.context, self.data, state, now, cue)
        shape = None if context is None else jnp.shape(context)
        if shape != ((n_features,) if n_features else None):
            raise InputError(
                f"{type(environment).__name__} gave a context of shape {shape}, but its n_features is "
                f"{n_features}. Set n_features to the length of a context."
            )
        if context is None:
            return now
        residual = call_with_draw_counter(environment, 0, environment.context_residual, self.data, state, now, cue)
        return now._replace(context=jnp.asarray(context, jnp.float32), context_residual=residual)

    @jax.enable_x64(False)
    def respond(self, state: PyTree, turn: Turn) -> tuple[PyTree, Outcome]:
        step = 1 if turn.rules.n_features else 0
        state, outcome = call_with_draw_counter(
            self.environment, step, self.environment.respond, self.data, state, turn
        )
        if jnp.shape(outcome.loss) != turn.p.shape:
            raise InputError(
                f"{type(self.environment).__name__}.respond gave losses of shape {jnp.shape(outcome.loss)}. "
                f"Give {turn.p.shape}, one for each action."
            )
        return state, outcome

    @jax.enable_x64(False)
    def update(self, previous_state: PyTree, state: PyTree, played: Played) -> PyTree:
        """Return the state after the round, which must have the shapes and dtypes of `previous_state`."""
        return validate_state(self.environment, self.environment.update(self.data, state, played), previous_state)

    @jax.enable_x64(False)
    def report(self, state: PyTree) -> Report:
        return self.environment.report(self.data, state)

    @jax.enable_x64(False)
    def totals(self, state: PyTree) -> Report:
        return self.environment.totals(self.data, state)


class RoundRecord(NamedTuple):
    """Everything that happened in one round."""

    decision: Decision
    observation: Observation
    outcome: Outcome
    is_p_valid: BoolScalar

    @property
    def is_valid(self) -> BoolScalar:
        """Whether `p`, the outcome's mean and the context were all valid."""
        context = self.observation.now.context
        return self.is_p_valid & self.outcome.is_valid & (context is None or jnp.isfinite(context).all())


class RunState(NamedTuple):
    learner: PyTree
    environment: PyTree
    accumulated: PyTree
    pending: PyTree = None  # the buffer of undelivered feedback, or None if feedback is immediate


class Accumulator(Protocol):
    """A reduction over the rounds of a run. Its state is `RunState.accumulated`."""

    def init(self, model: RunModel, state: RunState) -> PyTree:
        """Return the initial value, given the initial states of the learner and the environment."""

    def update(self, model: RunModel, accumulated: PyTree, record: RoundRecord) -> PyTree:
        """Return the value after the round that `record` describes."""


class RunInputs(NamedTuple):
    """Everything that determines a run, apart from its index and the environment's script, in 64 bits."""

    learner: Learner
    data: PyTree
    environment: Environment
    rules: Rules  # before `scale_losses`
    horizon: PyTree
    key: Key


class RunModel(NamedTuple):
    """A learner, an environment and a game's rules, in 32 bits.

    Attributes:
        scale: `rules.scale` in float64.
        loss_matrix: `rules.loss` in float64, if the accumulator reads it.
    """

    learner: BoundLearner
    environment: BoundEnvironment
    rules: Rules
    key: Key
    scale: Scalar
    loss_matrix: Float64Data | None = None

    @classmethod
    def from_inputs(cls, inputs: RunInputs) -> Self:
        """Run the `setup` of the environment and the rules. Call it with x64 enabled."""
        rules = inputs.rules.scale_losses()
        environment = BoundEnvironment(inputs.environment, inputs.environment.setup(rules, inputs.horizon))
        learner = BoundLearner(inputs.learner, inputs.data)
        return cls(cast_to_32_bit(learner), cast_to_32_bit(environment), cast_to_32_bit(rules), inputs.key, rules.scale)

    @jax.enable_x64(False)
    def init(self, accumulator: Accumulator) -> RunState:
        state = RunState(self.learner.init(), self.environment.init(), None)
        schedule = self.environment.environment.feedback_schedule
        if not schedule.is_immediate:
            observation, _ = self.make_placeholder_round()
            state = state._replace(pending=make_feedback_buffer(schedule, self.learner, observation))
        return state._replace(accumulated=accumulator.init(self, state))

    @jax.enable_x64(False)
    def run_round(self, accumulator: Accumulator, state: RunState, t: Index, run: Index, cue: PyTree) -> RunState:
        """Return the state of run `run` after round `t`. `cue` is this round's entry of the environment's script."""
        rules = self.rules
        environment_now = Now(t, run, self.key ^ _ENVIRONMENT_KEY)
        environment_now = self.environment.add_context(state.environment, environment_now, cue, rules.n_features)
        learner_now = environment_now._replace(key=self.key)
        decision, sampled = self.learner.choose_action(state.learner, learner_now, rules.n_actions)

        visible_p = decision.p if decision.visible is None else decision.visible
        turn = Turn(environment_now, visible_p, cue, rules, sampled.outcome_bits)
        environment_state, outcome = self.environment.respond(state.environment, turn)
        symbol = rules.sample_feedback(sampled.action, outcome.x, environment_now)
        symbol_residual = rules.compute_symbol_residual(sampled.action, outcome.x, environment_now, symbol)

        observation = Observation(sampled.action, symbol, decision.p, learner_now, symbol_residual=symbol_residual)
        played = Played(sampled.action, rules.materialize_outcome(outcome.x), symbol, decision.p)
        record = RoundRecord(decision, observation, outcome, sampled.is_valid)
        schedule = self.environment.environment.feedback_schedule
        if schedule.is_immediate:
            learner_state = self.learner.update(state.learner, decision, observation)
            pending = None
        else:
            learner_state, pending = deliver_feedback(
                schedule, self.learner, decision.state, observation, state.pending
            )
        return RunState(
            learner_state,
            self.environment.update(state.environment, environment_state, played),
            accumulator.update(self, state.accumulated, record),
            pending,
        )

    def make_placeholder_round(self) -> tuple[Observation, Outcome]:
        """Return an observation and an outcome that have the shapes and dtypes of this game's."""
        rules = self.rules
        now = Now(jnp.int32(0), jnp.int32(0), self.key, rules.make_zero_context())
        p = jnp.zeros(rules.n_actions)
        outcome = rules.sample_outcome(jnp.zeros(rules.n_outcomes), p, now, jnp.uint32(0))
        symbol = rules.sample_feedback(now.t, outcome.x, now)
        symbol_residual = rules.compute_symbol_residual(now.t, outcome.x, now, symbol)
        return Observation(now.t, symbol, p, now, symbol_residual=symbol_residual), outcome
