"""Placeholders with which `RunModel.run_round` traces a learner or an environment in isolation, for graph analysis.

A placeholder's outputs are its inputs, so the graph holds only the other component's computation.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.bound_learner import BoundLearner, SampledAction
from pmjax.core.environment import Environment, Turn
from pmjax.core.learner import Learner
from pmjax.core.randomness import Now
from pmjax.core.round import RoundRecord, RunInputs, RunModel, RunState
from pmjax.core.rules import Rules
from pmjax.core.types import ActionVector, Index, PyTree


class LastRound:
    """An accumulator that keeps the latest `RoundRecord`."""

    def init(self, model: RunModel, state: RunState) -> None:
        return None

    def update(self, model: RunModel, accumulated: PyTree, record: RoundRecord) -> RoundRecord:
        return record


class _PlaceholderLearner(Learner):
    """Plays its `data`, [k], as `p`."""

    is_builtin = True

    def probabilities(self, data: ActionVector, state: PyTree, now: Now) -> ActionVector:
        return data


class _PlaceholderEnvironment(Environment):
    """Has a constant mean, and the given `fixed_context`, [D] or None."""

    is_builtin = True

    fixed_context: Any

    def setup(self, rules: Rules, horizon: Index) -> Array:
        return jnp.full(rules.n_outcomes, horizon, float)

    def context(self, data: Array, state: PyTree, now: Now, cue: PyTree) -> Array | None:
        return self.fixed_context

    def probabilities(self, data: Array, state: PyTree, turn: Turn) -> Array:
        return data


class _UnsampledLearner(BoundLearner):
    """Takes the action and the outcome's bits from the run index and the key, so that neither depends on `p`."""

    def sample_action(self, p: ActionVector, now: Now) -> SampledAction:
        return SampledAction(now.run, jnp.bool(True), now.key[0])


def remove_learner(inputs: RunInputs) -> RunInputs:
    return inputs._replace(learner=_PlaceholderLearner(), data=np.ones(inputs.rules.n_actions, np.float32))


def remove_environment(inputs: RunInputs) -> RunInputs:
    context = np.zeros(inputs.rules.n_features, np.float32) if inputs.rules.n_features else None
    return inputs._replace(environment=_PlaceholderEnvironment(context))


def make_probe_model(inputs: RunInputs) -> RunModel:
    """Return a `RunModel` whose actions do not depend on `p`. It is for tracing only, and needs x64."""
    model = RunModel.from_inputs(inputs)
    return model._replace(learner=_UnsampledLearner(*model.learner))
