"""A scaled projected-gradient method, in which all leaders share one metric.

A step minimises a quadratic model of the objective. With u = ΔG - (G/p) Δp, the model's Hessian in u is diagonal. A
metric of the form m_r c_b bounds that diagonal from above, so one Cholesky factorisation projects every leader's column
of G onto the unbiased estimators. Each inner iteration takes a gradient step in u, in that metric, and projects it.
Chebyshev momentum accelerates the iterations where the metric overestimates the curvature.

The term (p - q)·Lλ/η would limit explicit gradient steps in p and λ to a length of about η. Their steps are therefore
implicit: each inner iteration solves for them with one matrix of size k + e, which is inverted once in a step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from pmjax.ftrl.exo.certificate import CertifiedSolution
from pmjax.ftrl.exo.linear_systems import OutcomeReduction, solve_newton_system
from pmjax.ftrl.exo.method import BarrierState, ByConstraint, Method, Step
from pmjax.ftrl.exo.program import ProgramInstance, fill_padding
from pmjax.ftrl.exo.warm_start import Iterate, make_iterate

_FRACTION_TO_BOUNDARY = 0.9
_MAX_CURVATURE_GROWTH = 0.8  # bounds a decrease of z; for the Shannon entropy, h'' grows by at most e to this power
_MIN_MULTIPLIER_FRACTION = 0.1  # of a multiplier's value before a step
_MAX_POSTERIOR_MARGIN = 0.1  # the lower bound on π(b | row)/q_b for a leader of negligible weight
_BARRIER_DECREASE = 0.6  # the fraction that a full step removes
_MIN_BARRIER_PER_GAP = 0.003
_BIAS_PENALTY_WIDTH = 0.3  # times η and the barrier: the probability of an action whose curvature equals the penalty's
_MIN_INNER_ITERATIONS = 8
_MAX_INNER_ITERATIONS = 512


class RowTerms(NamedTuple):
    """Each row's term of the objective, p_r Σ_b q_b h(z_rb)/η² with z = η G/p, and the derivatives of h."""

    row_p: Array  # [R, 1]
    values: Array  # [R]
    p_derivatives: Array  # [R]: the derivative of `values` in p_r at constant z
    estimator_by_p: Array  # [R, K]: the derivative of G in p_r at constant z
    z: Array  # [R, K]
    first_derivative: Array  # [R, K]: h'(z)
    second_derivative: Array  # [R, K]: h''(z)
    base_curvature: Array  # [K]: h''(0)
    max_z_decrease: Array  # [R, K]: in one step


class SharedMetric(NamedTuple):
    """The metric q_b m_r c_b on changes of G, and the factorisation of basisᵀ diag(1/m) basis."""

    row_scale: Array  # [R, 1]: m
    leader_scale: Array  # [K]: c
    leader_weights: Array  # [K]: q c
    curvature_ratio: Array  # [R, K]: the model's curvature divided by the metric, in (0, 1]
    inverse_factor: Array  # [n, n]: of the Cholesky factor
    whitened_basis: Array  # [n, R]: `inverse_factor` @ basisᵀ

    def apply_inverse(self, gradient: Array) -> Array:
        """Return `gradient` [R, K] divided by m_r c_b."""
        return gradient * (1 / self.row_scale) * (1 / self.leader_scale)

    def center_columns(self, columns: Array) -> Array:
        """Return `columns` [..., K] minus their mean under `leader_weights`."""
        return columns - (columns @ self.leader_weights / self.leader_weights.sum())[:, None]

    def compute_multiplier(self, change: Array) -> Array:
        """Return [n, K]: the whitened multiplier of the projection of `change` [R, K] onto the unbiased changes."""
        return -self.center_columns(self.whitened_basis @ change) * self.leader_scale


class Direction(NamedTuple):
    """The change of each variable in a full step."""

    p: Array  # [k]
    outcome_dual: Array  # [d]
    estimator: Array  # [R, K]: u, the change of G at constant p
    whitened_joint_dual: Array  # [n, K]


class ProjectedGradient(Method):
    """The projected-gradient method. A step costs about R² (K + n + k + e) operations, for R rows and K leaders.

    Its `joint` multipliers are the posterior ratios π(b | row)/q_b of the bias rows. The other rows' are unused.
    """

    is_builtin = True
    max_warm_steps = 30
    max_steps = 180

    def compute_barrier_weights(self, instance: ProgramInstance, barrier: Array) -> ByConstraint:
        """Return the weights of the barriers of λ and p. `joint` is the weight that the model adds to each q_b.

        Without that weight, nothing in the model limits the estimates of a negligible leader, and they shorten every
        step. It adds at most about `barrier` to the value.
        """
        program = instance.program
        added_weight = barrier * instance.eta / program.leader_count
        return ByConstraint(barrier / program.loss.shape[1], barrier / program.action_count, added_weight)

    def initialize_iterate(self, instance: ProgramInstance) -> Iterate:
        iterate = super().initialize_iterate(instance)
        multipliers, barrier = iterate.method_state
        multipliers = multipliers._replace(joint=jnp.ones_like(iterate.estimator))
        return iterate._replace(method_state=BarrierState(multipliers, barrier))

    def take_step(self, instance: ProgramInstance, iterate: Iterate, step_index: Array) -> Step:
        weights = self.compute_barrier_weights(instance, iterate.method_state.barrier)
        # Many steps indicate a curvature far below the metric's. N iterations compensate for a ratio of about N².
        iteration_count = _MIN_INNER_ITERATIONS + step_index + step_index**2 // 10
        return _take_step(instance, iterate, weights, jnp.minimum(iteration_count, _MAX_INNER_ITERATIONS))

    def compute_next_barrier(self, barrier: Array, solution: CertifiedSolution, step_length: Array) -> Array:
        # With bias, the gap can be many times the barrier, so a barrier that followed the gap closely would stall.
        min_barrier = _MIN_BARRIER_PER_GAP * (solution.value - solution.lower_bound)
        return jnp.minimum(barrier, jnp.maximum(barrier * (1 - _BARRIER_DECREASE * step_length), min_barrier))


def _take_step(instance: ProgramInstance, iterate: Iterate, weights: ByConstraint, iteration_count: Array) -> Step:
    """Return the step that `iteration_count` inner iterations give, shortened so that the model remains accurate."""
    program = instance.program
    masks = program.masks
    eta = instance.eta
    multipliers, barrier = iterate.method_state
    model_q = instance.q + fill_padding(masks.leaders, weights.joint)
    model_q = model_q / model_q.sum()
    # π(b | row)/q_b stays above this bound, which costs little of the lower bound if q_b or the ratio is small.
    min_posterior_ratio = _MAX_POSTERIOR_MARGIN * weights.joint / (_MAX_POSTERIOR_MARGIN * instance.q + weights.joint)

    terms = _evaluate_row_terms(instance, iterate, model_q)
    if program.is_bias_row is not None:
        terms = _insert_bias_terms(instance, iterate, model_q, terms)
    metric = _factorize_metric(instance, iterate, model_q, terms, min_posterior_ratio)
    direction = _compute_direction(instance, iterate, weights, model_q, terms, metric, iteration_count)

    # A step of length α changes z by α Δz/(1 + α Δp/p), where Δz = η u/p.
    row_p_change = (program.row_actions @ direction.p)[:, None]
    z_change = direction.estimator * (eta / terms.row_p)
    z_fraction = fill_padding(masks.entries, z_change / terms.max_z_decrease)
    p_change = direction.p / iterate.slack
    outcome_change = direction.outcome_dual / iterate.outcome_dual
    simplex_fraction = jnp.minimum(p_change.min(), outcome_change.min()) / _FRACTION_TO_BOUNDARY
    estimator_fraction = (z_fraction + row_p_change / terms.row_p).min()
    step_length = 1 / jnp.maximum(1, -jnp.minimum(simplex_fraction, estimator_fraction))

    # The multipliers of λ and p take a full step, as in the interior-point method.
    posterior_ratio = 1 - terms.first_derivative - terms.second_derivative * z_change
    bias_multipliers = multipliers.joint + step_length * (posterior_ratio - multipliers.joint)
    target_multipliers = ByConstraint(
        outcome=weights.outcome / iterate.outcome_dual - multipliers.outcome * outcome_change,
        floor=weights.floor / iterate.slack - multipliers.floor * p_change,
        joint=multipliers.joint if program.is_bias_row is None else jnp.maximum(bias_multipliers, min_posterior_ratio),
    )
    next_multipliers = jax.tree.map(
        lambda target, old: jnp.maximum(target, _MIN_MULTIPLIER_FRACTION * old), target_multipliers, multipliers
    )

    outcome_dual = iterate.outcome_dual + step_length * direction.outcome_dual
    joint_dual = iterate.joint_dual + step_length * (metric.inverse_factor.T @ direction.whitened_joint_dual)
    outcome_dual, joint_dual = _make_dual_feasible(instance, outcome_dual, joint_dual, min_posterior_ratio)
    estimator_change = direction.estimator + terms.estimator_by_p * row_p_change
    next_iterate = make_iterate(
        instance,
        slack=iterate.slack + step_length * direction.p,
        estimator=fill_padding(masks.entries, iterate.estimator + step_length * estimator_change),
        outcome_dual=outcome_dual,
        joint_dual=joint_dual,
        method_state=BarrierState(next_multipliers, barrier),
    )
    changes = p_change, outcome_change, z_fraction * _compute_importance(instance.q, eta)
    return Step(next_iterate, step_length, jnp.stack([jnp.abs(change).max() for change in changes]).max())


def _make_dual_feasible(
    instance: ProgramInstance, outcome_dual: Array, joint_dual: Array, min_posterior_ratio: Array
) -> tuple[Array, Array]:
    """Return a nearby (λ, joint dual) with π > 0, which the multiplier of an inexact step need not have."""
    # Scaling down only the columns that violate the bound costs little of the lower bound.
    boundary_fraction = instance.eta * instance.compute_max_shifts(outcome_dual, joint_dual) / (1 - min_posterior_ratio)
    joint_dual = instance.center_joint_dual(joint_dual / jnp.maximum(boundary_fraction, 1))

    # Centring moves the other columns slightly. In a row of tiny probability, a larger λ is the cheaper correction.
    required_probabilities = (instance.program.basis @ joint_dual / (1 - 0.5 * min_posterior_ratio)).max(axis=1)
    deficits = instance.eta * required_probabilities - instance.compute_row_probabilities(outcome_dual)
    outcome_dual += jnp.maximum(deficits, 0) @ instance.program.signals
    total = outcome_dual.sum()
    return outcome_dual / total, joint_dual / total


def _compute_importance(q: Array, eta: Array) -> Array:
    """Return [K]: min(1, q/η). A leader's effect on the value decreases with q_b once q_b is below η."""
    return jnp.minimum(1, q / eta)


def _evaluate_row_terms(instance: ProgramInstance, iterate: Iterate, model_q: Array) -> RowTerms:
    """Return the stability terms at the weights `model_q`, from one nested derivative of `Regularizer.stability`."""
    program = instance.program
    row_p = fill_padding(program.masks.rows, program.row_actions @ (instance.min_p + iterate.slack), 1)[:, None]
    estimator = iterate.estimator
    if program.is_bias_row is not None:
        row_p = jnp.where(program.is_bias_row[:, None], 1, row_p)
        estimator = jnp.where(program.is_bias_row[:, None], 0, estimator)
    estimator_by_p = estimator * (1 / row_p)
    z = instance.eta * estimator_by_p
    ones = jnp.ones_like(z)

    def differentiate_stability(z: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda z: instance.regularizer.stability(model_q, z), (z,), (ones,))

    (stability, first_derivative), (_, second_derivative) = jax.jvp(differentiate_stability, (z,), (ones,))
    base_curvature = 2 * instance.regularizer.curvature(model_q)
    p_derivatives = stability @ model_q / instance.eta**2

    # A positive z can decrease to nearly 0. Below 0, the limit is a multiple of (1 - h')/h''.
    curvature_length = jnp.maximum(1 - first_derivative, 1) / jnp.maximum(second_derivative, base_curvature)
    max_z_decrease = _FRACTION_TO_BOUNDARY * jnp.maximum(z, 0) + _MAX_CURVATURE_GROWTH * curvature_length
    values = row_p[:, 0] * p_derivatives
    return RowTerms(
        row_p,
        values,
        p_derivatives,
        estimator_by_p,
        z,
        first_derivative,
        second_derivative,
        base_curvature,
        max_z_decrease,
    )


def _insert_bias_terms(instance: ProgramInstance, iterate: Iterate, model_q: Array, terms: RowTerms) -> RowTerms:
    """Return `terms` with an augmented Lagrangian of the bias, (q·G - min_b G_b)/η, in each bias row.

    A row can be shifted by a constant, so the bias is q·G/η subject to G ≥ 0. A violation costs 1/η whatever q_b is,
    so the constraint has a margin, which is larger for a leader of less weight.
    """
    eta = instance.eta
    multipliers, barrier = iterate.method_state
    penalty_width = _BIAS_PENALTY_WIDTH * eta * barrier
    margin = barrier * eta / (instance.program.leader_count * (model_q + eta))
    z = iterate.estimator * (eta / penalty_width)

    # The penalty is quadratic where the constraint is violated, and logarithmic where it holds.
    scaled_slack = terms.base_curvature * (z - margin * (eta / penalty_width))
    decay = 1 / (1 + jnp.maximum(scaled_slack, 0))
    first_derivative = 1 - multipliers.joint * (decay + jnp.maximum(-scaled_slack, 0))
    is_bias_row = jnp.asarray(instance.program.is_bias_row)
    is_bias_entry = is_bias_row[:, None]
    second_derivative = multipliers.joint * decay**2 * terms.base_curvature
    return terms._replace(
        row_p=jnp.where(is_bias_entry, penalty_width, terms.row_p),
        values=jnp.where(is_bias_row, (first_derivative * iterate.estimator) @ model_q / eta, terms.values),
        z=jnp.where(is_bias_entry, z, terms.z),
        first_derivative=jnp.where(is_bias_entry, first_derivative, terms.first_derivative),
        second_derivative=jnp.where(is_bias_entry, second_derivative, terms.second_derivative),
        max_z_decrease=jnp.where(is_bias_entry, jnp.maximum(z, 0) + 1 / terms.base_curvature, terms.max_z_decrease),
    )


def _factorize_metric(
    instance: ProgramInstance, iterate: Iterate, model_q: Array, terms: RowTerms, min_posterior_ratio: Array
) -> SharedMetric:
    """Return a metric m_r c_b that is at least the model's curvature, and close to it for the important leaders."""
    program = instance.program
    row_probabilities, shifts = instance.compute_posterior_shifts(iterate.outcome_dual, iterate.joint_dual)
    relative_curvature = jnp.maximum(terms.second_derivative * (1 / terms.base_curvature), 1)
    row_curvature = jnp.maximum((relative_curvature * _compute_importance(model_q, instance.eta)).max(axis=1), 1)
    excess_curvature = fill_padding(program.masks.rows, relative_curvature.T * (1 / row_curvature)).max(axis=1)
    leader_scale = terms.base_curvature * excess_curvature
    row_scale = (row_probabilities * row_curvature)[:, None] / terms.row_p

    # Where h is nearly linear, this damping keeps the change of z below about |z|. It vanishes at a solution.
    residual = jnp.abs(instance.eta * shifts - terms.first_derivative) + 0.1 * min_posterior_ratio
    damping = residual / (jnp.abs(terms.z) + 1 / terms.base_curvature)
    curvature_ratio = jnp.minimum((terms.second_derivative + damping) / (row_curvature[:, None] * leader_scale), 1)

    identity = jnp.eye(program.basis.shape[1])
    gram = program.basis.T @ (program.basis / row_scale) * (1 + 1e-14 * identity)
    factor = jnp.linalg.cholesky(fill_padding(program.masks.basis, gram, identity), symmetrize_input=False)
    inverse_factor = solve_triangular(factor, identity, lower=True)
    whitened_basis = inverse_factor @ program.basis.T
    return SharedMetric(
        row_scale, leader_scale, model_q * leader_scale, curvature_ratio, inverse_factor, whitened_basis
    )


def _invert_coupling(
    instance: ProgramInstance, iterate: Iterate, terms: RowTerms, metric: SharedMetric, outcome_hessian: Array
) -> Array:
    """Return [k + e, k + e]: the map from the gradient in p and the reduced λ to their implicit step.

    It inverts the model's Hessian in (p, λ) after u is eliminated in `metric`. Every leader has the same projection
    matrix N, so a sum over the leaders, Σ_b w_b diag(x_b) N diag(y_b), is the elementwise product N ∘ (X diag(w) Yᵀ).
    """
    program = instance.program
    actions = program.row_actions
    signals = program.reduced_signals
    projection = metric.whitened_basis.T @ metric.whitened_basis

    def sum_over_leaders(left: Array, right: Array) -> Array:
        return projection * ((left * metric.leader_weights) @ right.T)

    descent = metric.apply_inverse(terms.first_derivative / instance.eta)  # -u for each unit of the row's probability
    by_p = metric.center_columns(terms.estimator_by_p)
    by_probability = metric.center_columns(descent)
    unprojected_curvature = metric.row_scale[:, 0] * (descent**2 @ metric.leader_weights)
    row_coupling = jnp.diag(terms.p_derivatives) - sum_over_leaders(by_p, by_probability)
    row_curvature = sum_over_leaders(by_probability, by_probability) - jnp.diag(unprojected_curvature)

    p_barrier = jnp.diag(iterate.method_state.multipliers.floor / iterate.slack)
    p_block = actions.T @ sum_over_leaders(by_p, by_p) @ actions + p_barrier
    coupling = program.reduced_loss / instance.eta + actions.T @ row_coupling @ signals
    outcome_block = signals.T @ row_curvature @ signals - outcome_hessian
    hessian = jnp.block([[p_block, coupling], [coupling.T, outcome_block]])
    return solve_newton_system(hessian, jnp.eye(len(hessian)), 0, len(p_block), is_differentiated=False)


def _compute_direction(
    instance: ProgramInstance,
    iterate: Iterate,
    weights: ByConstraint,
    model_q: Array,
    terms: RowTerms,
    metric: SharedMetric,
    iteration_count: Array,
) -> Direction:
    """Minimise the quadratic model by `iteration_count` accelerated projected-gradient iterations."""
    program = instance.program
    k = len(iterate.slack)
    row_probabilities = instance.compute_row_probabilities(iterate.outcome_dual)
    row_duals = program.basis @ iterate.joint_dual
    gradient_step = metric.apply_inverse(
        row_duals - terms.first_derivative * (row_probabilities / instance.eta)[:, None]
    )
    row_gradients = row_probabilities * terms.p_derivatives - (terms.estimator_by_p * row_duals) @ model_q
    p_gradient = program.loss @ iterate.outcome_dual / instance.eta + row_gradients @ program.row_actions
    p_gradient -= weights.floor / iterate.slack
    outcome_gradient = instance.sum_by_outcome(instance.min_p + iterate.slack, terms.values)
    outcome_gradient += weights.outcome / iterate.outcome_dual

    # The part of the multiplier that restores unbiasedness and the constraint joint_dual @ q = 0.
    bias = metric.inverse_factor @ (program.target - program.basis.T @ iterate.estimator)
    dual_mean = solve_triangular(metric.inverse_factor.T, iterate.joint_dual @ model_q, lower=False)
    offset = (metric.center_columns(bias) - dual_mean[:, None] / metric.leader_weights.sum()) * metric.leader_scale

    inverse_hessian = iterate.outcome_dual / iterate.method_state.multipliers.outcome
    reduction = OutcomeReduction.from_combinations(program.combinations, inverse_hessian)
    coupling_inverse = _invert_coupling(instance, iterate, terms, metric, reduction.hessian)
    estimator_gradient = terms.first_derivative / instance.eta

    def project_step(point: Array) -> Direction:
        """Return the projected gradient step from u = `point`, with the implicit step of p and λ."""
        unprojected = gradient_step + (1 - metric.curvature_ratio) * point

        # The gradients in p and λ, after the projection at constant p and λ.
        row_multipliers = metric.whitened_basis.T @ (metric.compute_multiplier(unprojected) + offset)
        value_changes = (estimator_gradient * (unprojected + metric.apply_inverse(row_multipliers))) @ model_q
        in_p = p_gradient - ((terms.estimator_by_p * row_multipliers) @ model_q) @ program.row_actions
        in_outcomes = outcome_gradient + value_changes @ program.signals

        # A constant in either gradient is absorbed by an equality constraint. Removing it limits rounding error.
        in_p -= in_p @ iterate.slack / iterate.slack.sum()
        in_outcomes -= in_outcomes @ iterate.outcome_dual
        solution = coupling_inverse @ jnp.concatenate([in_p, reduction.reduce_gradient(in_outcomes)])
        p_change = fill_padding(program.masks.actions, solution[:k])

        unprojected -= metric.apply_inverse(estimator_gradient * (program.reduced_signals @ solution[k:])[:, None])
        change = unprojected + terms.estimator_by_p * (program.row_actions @ p_change)[:, None]
        multiplier = fill_padding(program.masks.leaders, metric.compute_multiplier(change) + offset)
        projected = unprojected + metric.apply_inverse(metric.whitened_basis.T @ multiplier)
        return Direction(p_change, reduction.expand_change(solution[k:], in_outcomes), projected, multiplier)

    def take_inner_iteration(index: Array, carry: tuple[Array, Array, Direction]) -> tuple[Array, Array, Direction]:
        # The recurrence of the Chebyshev polynomials of the fourth kind. It needs no bound on the smallest curvature
        # and, unlike conjugate gradients, never amplifies the error of a leader whose weight is negligible.
        point, momentum, _ = carry
        direction = project_step(point)
        momentum = ((2 * index - 1) * momentum + (8 * index + 4) * (direction.estimator - point)) / (2 * index + 3)
        return point + momentum, momentum, direction

    zeros = Direction(*map(jnp.zeros_like, (iterate.slack, iterate.outcome_dual, iterate.estimator, offset)))
    return lax.fori_loop(0, iteration_count, take_inner_iteration, (zeros.estimator, zeros.estimator, zeros))[2]
