"""The steps of a round that involve only the learner. They are traced with x64 off."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pmjax.core.draw_counter import call_with_draw_counter
from pmjax.core.learner import Decision, Learner, Observation
from pmjax.core.pytree_dataclass import PyTreeDataclass
from pmjax.core.randomness import Now, sample_categorical
from pmjax.core.types import ActionVector, BoolScalar, Index, PyTree, RandomBits, Report
from pmjax.util.errors import InputError


class SampledAction(NamedTuple):
    """An action, whether its `p` was a distribution, and the remaining random bits, for the outcome."""

    action: Index
    is_valid: BoolScalar
    outcome_bits: RandomBits


class BoundLearner(NamedTuple):
    """A learner with its 32-bit `data`: the steps of a round that need no environment."""

    learner: Learner
    data: PyTree

    @jax.enable_x64(False)
    def init(self) -> PyTree:
        return jax.tree.map(jnp.asarray, self.learner.init(self.data))

    @jax.enable_x64(False)
    def decide(self, state: PyTree, now: Now, n_actions: int) -> Decision:
        decision = call_with_draw_counter(self.learner, 0, self.learner.decide, self.data, state, now)
        p = jnp.asarray(decision.p, jnp.float32)
        if p.shape != (n_actions,):
            raise InputError(
                f"{type(self.learner).__name__} gave probabilities of shape {p.shape}. Give ({n_actions},)."
            )
        return decision._replace(p=p)

    @jax.enable_x64(False)
    def sample_action(self, p: ActionVector, now: Now) -> SampledAction:
        action_bits, outcome_bits = now.random_bits()
        return SampledAction(*sample_categorical(action_bits, p), outcome_bits)

    def choose_action(self, state: PyTree, now: Now, n_actions: int) -> tuple[Decision, SampledAction]:
        """Return the learner's decision and the action sampled from it: its steps before the feedback."""
        decision = self.decide(state, now, n_actions)
        return decision, self.sample_action(decision.p, now)

    @jax.enable_x64(False)
    def update(self, previous_state: PyTree, decision: Decision, observation: Observation) -> PyTree:
        """Return the state after the feedback, which must have the shapes and dtypes of `previous_state`."""
        state = call_with_draw_counter(self.learner, 1, self.learner.update, self.data, decision.state, observation)
        return validate_state(self.learner, state, previous_state)

    @jax.enable_x64(False)
    def totals(self, state: PyTree) -> Report:
        return self.learner.totals(self.data, state)


def validate_state(owner: PyTreeDataclass, state: PyTree, previous_state: PyTree) -> PyTree:
    """Return `state` as arrays. Raise an InputError if a shape or dtype differs, since a loop would coerce it."""
    state = jax.tree.map(jnp.asarray, state)
    expected, actual = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", (previous_state, state))
    if jax.tree.flatten(expected) != jax.tree.flatten(actual):
        raise InputError(
            f"{type(owner).__name__}.update returned {actual} for a state of {expected}. "
            "Keep the structure, shapes and types that init gives."
        )
    return state
