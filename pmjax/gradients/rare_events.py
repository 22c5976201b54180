"""Detection of derivatives that sampling would miss.

The score function registers a change in a probability only in the runs that sample its event. If the probability is 0
or too small to be sampled, and its derivative is not small, the estimate is wrong and its standard error hides that.
"""

import itertools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pmjax.core.probes import LastRound
from pmjax.core.round import RunState
from pmjax.core.types import HostOrDeviceArray, Index, PyTree
from pmjax.gradients.differentiable_run import DifferentiableRun, RunConstants, StaticConfig, map_differentiable_runs
from pmjax.gradients.setup_derivatives import bitcast_to_float64

MIN_EVENT_COUNT = 5  # expected occurrences of an event, over all runs

_STEEP_LOG_DERIVATIVE = 300  # |dp|/p, for a change in the parameter of max(|parameter|, 1)
_NEGLIGIBLE_DERIVATIVE = 1e-4  # Σ |dp|


class RareEventStatistics(NamedTuple):
    """For each event, sums over the rounds in which its probability p has a steep log-derivative."""

    derivative: Array  # Σ |dp|
    expected_count: Array  # Σ p
    derivative_at_zero: Array  # Σ |dp| where p is 0

    @classmethod
    def init(cls, shape: tuple[int, ...]) -> Self:
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(zeros, zeros, zeros)

    @classmethod
    def from_probabilities(cls, p: Array, dp: Array) -> Self:
        is_steep = jnp.abs(dp) > _STEEP_LOG_DERIVATIVE * p
        return cls(is_steep * jnp.abs(dp), is_steep * p, (p == 0) * jnp.abs(dp))

    @property
    def min_event_count(self) -> Array:
        """The minimum `expected_count` of the steep events on the last axis: ∞ without any, -∞ if one has p = 0."""
        counts = jnp.where(self.derivative > _NEGLIGIBLE_DERIVATIVE, self.expected_count, jnp.inf)
        return jnp.where(self.derivative_at_zero > 1e-20, -jnp.inf, counts).min(axis=-1)


def is_undersampled(min_event_counts: HostOrDeviceArray) -> HostOrDeviceArray:
    """Return whether the runs on axis 0 together expect fewer than `MIN_EVENT_COUNT` occurrences of a steep event."""
    has_steep_event = min_event_counts < np.inf
    total_count = min_event_counts.__array_namespace__().where(has_steep_event, min_event_counts, 0).sum(axis=0)
    return has_steep_event.any(axis=0) & (total_count < MIN_EVENT_COUNT)


def format_unsampled_error(name: str, run_count: int) -> str:
    return (
        f"The {name} moves a probability that is 0, or too small for {run_count:,} runs to sample its event, so the "
        "derivative in it cannot be estimated. Use a value that makes the event possible, or more seeds."
    )


def detect_unsampled_events(
    config: StaticConfig,
    mask: tuple[bool, ...],
    constants: RunConstants,
    parameters: list[Array],
    loss_data: Array,
    jacobian: Array | None,
) -> Array:
    """Return, for each parameter that `mask` selects, whether it changes the probability of an undersampled event.

    Each parameter is perturbed along one random direction. The arguments are those of `compute_gradients`.
    """
    generator = np.random.default_rng(0)
    loss_data = bitcast_to_float64(loss_data)

    def make_tangent(value: Array, is_perturbed: Array | bool) -> Array:
        direction = generator.uniform(0.5, 1.5, value.shape) * generator.choice([-1, 1], value.shape)
        return (is_perturbed * direction).astype(value.dtype) * jnp.maximum(jnp.abs(value).max(), 1)

    def check_parameter(parameter_index: Index) -> Array:
        def count_events(run: DifferentiableRun) -> Array:
            values = list(itertools.compress(run.parameters, mask))
            tangents = [make_tangent(value, index == parameter_index) for index, value in enumerate(values)]
            data_tangent = jnp.zeros_like(loss_data)
            if jacobian is not None:
                data_tangent = jnp.tensordot(bitcast_to_float64(jacobian), tangents[-1])
            return _accumulate_statistics(config, run, mask, (values, loss_data), (tangents, data_tangent))

        counts = map_differentiable_runs(count_events, config, constants, parameters, loss_data)
        return jnp.asarray(is_undersampled(counts))

    return lax.map(check_parameter, jnp.arange(sum(mask)))


def _accumulate_statistics(
    config: StaticConfig, run: DifferentiableRun, mask: tuple[bool, ...], primals: PyTree, tangents: PyTree
) -> Array:
    """Return a run's `min_event_count`, by forward-mode differentiation of (parameter values, loss data)."""

    def init_state(*primals: PyTree) -> RunState:
        return run.substitute_parameters(mask, *primals).make_model(config).init(LastRound())

    def run_round(t: Index, state: RunState, *primals: PyTree) -> tuple[RunState, Array]:
        model = run.substitute_parameters(mask, *primals).make_model(config)
        state = model.run_round(LastRound(), state, t, run.run_index, run.get_cue(t))
        record = state.accumulated
        probabilities = jnp.append(record.decision.p, jnp.float32(record.outcome.event_probabilities))
        return state._replace(accumulated=None), probabilities

    def step(t: Index, carry: tuple[RunState, RunState, RareEventStatistics]) -> PyTree:
        state, state_tangent, statistics = carry
        (state, p), (state_tangent, dp) = jax.jvp(
            lambda *arguments: run_round(t, *arguments), (state, *primals), (state_tangent, *tangents)
        )
        return state, state_tangent, jax.tree.map(jnp.add, statistics, RareEventStatistics.from_probabilities(p, dp))

    state, state_tangent = jax.jvp(init_state, primals, tangents)
    statistics = RareEventStatistics.init(jax.eval_shape(run_round, jnp.int32(0), state, *primals)[1].shape)
    carry = lax.fori_loop(jnp.int32(0), jnp.int32(config.horizon), step, (state, state_tangent, statistics))
    return carry[2].min_event_count
