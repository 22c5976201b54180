"""A surrogate objective for one run, whose gradient is an unbiased estimate of the gradient of expected regret.

With R_t the regret after round t and R'_t its mean over the other runs, the surrogate is

    R_T + Σ_t log P(A_t, x_t | past) × stop_gradient((R_T - R_t) - (R'_T - R'_t)).

The first term is pathwise. The second is the score function with regret-to-go and a leave-one-out baseline. Neither R_t
nor R' depends on the draws of round t, so they add no bias.

Source: Schulman, Heess, Weber and Abbeel, Gradient Estimation Using Stochastic Computation Graphs, NeurIPS 2015.
"""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pmjax.core.accumulators import RegretSums, compute_comparator_losses
from pmjax.core.round import RoundRecord, RunModel, RunState
from pmjax.core.types import BoolScalar, Index, Scalar
from pmjax.engines.hints import leave_one_out_mean
from pmjax.gradients.differentiable_run import DifferentiableRun, RunConstants, StaticConfig, map_differentiable_runs
from pmjax.gradients.setup_derivatives import bitcast_to_float64


class RunGradients(NamedTuple):
    """Results for each run, along axis 0.

    Attributes:
        regret: NaN if the run failed.
        gradients: one array for each differentiated parameter.
        min_probabilities: [runs, 2], the smallest positive probability of an action, and the smallest of an event in
            the environment.
    """

    regret: Array
    gradients: list[Array]
    min_probabilities: Array


class _SurrogateSums(NamedTuple):
    sampled: RegretSums  # as in `simulate`
    smoothed: RegretSums  # R_t, with p_t·loss in place of the sampled action's loss
    log_probability: Scalar  # Σ_t log P_t
    baseline_term: Scalar  # Σ_t log P_t × (R_t - R'_t)
    min_probabilities: Array
    has_failed: BoolScalar


class _SurrogateAccumulator(NamedTuple):
    """Accumulates `_SurrogateSums`. Rounds past the horizon are padding, and add nothing."""

    config: StaticConfig
    use_baselines: bool

    def init(self, model: RunModel, state: RunState) -> _SurrogateSums:
        sums = RegretSums.init(model.rules.n_actions, model.rules.n_features)
        return _SurrogateSums(sums, sums, jnp.float32(0), jnp.float32(0), jnp.ones(2, jnp.float32), jnp.bool(False))

    def update(self, model: RunModel, accumulated: _SurrogateSums, record: RoundRecord) -> _SurrogateSums:
        action, symbol, p, now, *_ = record.observation
        outcome = record.outcome
        is_counted = now.t < self.config.horizon
        losses = jnp.where(is_counted, outcome.loss, 0)
        comparator_losses = jnp.where(is_counted, compute_comparator_losses(model.rules, outcome), 0)
        smoothed = accumulated.smoothed.add((p * losses).sum(), comparator_losses)

        outcome_term = model.rules.compute_log_probability(action, outcome, symbol, self.config.marginalize)
        log_probability = jnp.log(jnp.where(is_counted, p[action], 1)) + jnp.where(is_counted, outcome_term, 0)
        baseline_term = log_probability * self.compute_score_weight(smoothed) if self.use_baselines else 0

        min_action_probability = jnp.where(p > 0, p, 1).min()
        min_event_probability = jnp.float32(outcome.event_probabilities).min()
        min_probabilities = lax.stop_gradient(jnp.stack([min_action_probability, min_event_probability]))
        return _SurrogateSums(
            accumulated.sampled.add(losses[action], comparator_losses),
            smoothed,
            accumulated.log_probability + log_probability,
            accumulated.baseline_term + baseline_term,
            jnp.minimum(accumulated.min_probabilities, min_probabilities),
            accumulated.has_failed | (is_counted & ~record.is_valid),
        )

    def compute_score_weight(self, sums: RegretSums) -> Scalar:
        """Return stop_gradient(R_t - R'_t), or stop_gradient(R_t) without baselines."""
        regret = lax.stop_gradient(sums.float32_regret)
        return regret - leave_one_out_mean(regret) if self.use_baselines else regret


def _compute_surrogate(
    config: StaticConfig, run: DifferentiableRun, use_baselines: bool
) -> tuple[Scalar, tuple[Scalar, Array]]:
    """Return the surrogate and, as auxiliary outputs, the run's `regret` and `min_probabilities`.

    Rounds are rematerialized in segments of √T, so the memory of the backward pass grows as √T.
    """
    model = run.make_model(config)
    accumulator = _SurrogateAccumulator(config, use_baselines)
    segment_length = math.isqrt(config.horizon - 1) + 1

    @jax.checkpoint
    def run_round(state: RunState, t: Index) -> tuple[RunState, None]:
        return model.run_round(accumulator, state, t, run.run_index, run.get_cue(t)), None

    @jax.checkpoint
    def run_segment(state: RunState, first_round: Index) -> tuple[RunState, None]:
        return lax.scan(run_round, state, first_round + jnp.arange(segment_length, dtype=jnp.int32))

    segment_starts = jnp.arange(0, config.horizon, segment_length, dtype=jnp.int32)
    sums = lax.scan(run_segment, model.init(accumulator), segment_starts)[0].accumulated
    score_term = sums.log_probability * accumulator.compute_score_weight(sums.smoothed) - sums.baseline_term
    regret = jnp.where(sums.has_failed, jnp.nan, sums.sampled.regret * model.scale)
    return (sums.smoothed.regret + score_term) * model.scale, (regret, sums.min_probabilities)


def compute_regrets(config: StaticConfig, constants: RunConstants, parameters: list[Array], loss_data: Array) -> Array:
    """Return each run's regret, [runs]. `loss_data` is bitcast to uint32."""

    def compute_regret(run: DifferentiableRun) -> Scalar:
        return _compute_surrogate(config, run, use_baselines=True)[1][0]

    return map_differentiable_runs(compute_regret, config, constants, parameters, bitcast_to_float64(loss_data))


def compute_gradients(
    config: StaticConfig,
    mask: tuple[bool, ...],
    use_baselines: bool,
    constants: RunConstants,
    parameters: list[Array],
    loss_data: Array,
    jacobian: Array | None,
) -> RunGradients:
    """Return each run's estimate of the gradient in the parameters that `mask` selects.

    Args:
        loss_data: the loss-dependent entries of the learner's data, bitcast to uint32.
        jacobian: their Jacobian in the loss matrix, which is the last parameter, also bitcast. None if not needed.
    """

    def differentiate_run(run: DifferentiableRun) -> tuple[tuple[Array, ...], tuple[Scalar, Array]]:
        def compute_objective(values: list[Array], loss_data: Array) -> tuple[Scalar, tuple[Scalar, Array]]:
            return _compute_surrogate(config, run.substitute_parameters(mask, values, loss_data), use_baselines)

        values = list(itertools.compress(run.parameters, mask))
        argnums = (0,) if jacobian is None else (0, 1)
        return jax.grad(compute_objective, argnums, has_aux=True)(values, run.loss_data)

    all_gradients, (regret, min_probabilities) = map_differentiable_runs(
        differentiate_run, config, constants, parameters, bitcast_to_float64(loss_data)
    )
    gradients = all_gradients[0]
    if jacobian is not None:  # the chain rule through the learner's `setup`
        gradients[-1] += jnp.tensordot(all_gradients[1], bitcast_to_float64(jacobian), 1, precision="highest")
    gradients = [jnp.where(jnp.isnan(regret), jnp.nan, gradient.T).T.astype(jnp.float64) for gradient in gradients]
    return RunGradients(regret, gradients, min_probabilities)
