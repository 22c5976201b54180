"""A primal-dual interior-point method: Newton's step on the optimality conditions, with logarithmic barriers.

The step projects the unconstrained best response to the dual point onto the unbiased estimators, in the diagonal metric
of the Hessian. That takes one small Cholesky factorisation for each leader. The leaders are then coupled by one linear
system, whose unknowns are a common shift [n], the change of p [k] and the change of the reduced λ [e].
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from pmjax.core.types import HostOrDeviceArray
from pmjax.ftrl.exo.certificate import CertifiedSolution
from pmjax.ftrl.exo.linear_systems import OutcomeReduction, solve_newton_system
from pmjax.ftrl.exo.method import BarrierState, ByConstraint, Method, Step
from pmjax.ftrl.exo.program import ProgramInstance, fill_padding
from pmjax.ftrl.exo.warm_start import Iterate, make_iterate

_FRACTION_TO_BOUNDARY = 0.95
_MAX_UNROLLED_RANK = 8


class Linearization(NamedTuple):
    """The optimality conditions at an iterate. The Hessian terms are constant under differentiation."""

    # The residuals.
    best_response: Array  # [R, K]: the unconstrained G that minimises the Lagrangian
    bias: Array  # [n, K]: of `best_response`
    p_gradient: Array  # [k]
    outcome_gradient: Array  # [d]
    posterior_ratio: Array  # [R, K]: u = π(b | row)/q_b = 1 - η v

    # The Hessian terms.
    q: Array  # [K]
    row_probabilities: Array  # [R, 1], under λ
    shifts: Array  # [R, K]: v
    response_by_p: Array  # [R, K]: the derivative of `best_response` in the row's p
    response_by_shift: Array  # [R, K]: its derivative in v
    coupling: Array  # [k, e]: the mixed second derivative in p and λ
    p_hessian: Array  # [k], diagonal
    outcome_inverse_hessian: Array  # [d], diagonal


class NewtonDirection(NamedTuple):
    """The change of each variable in a full step."""

    p: Array
    outcome_dual: Array
    joint_dual: Array
    row_probabilities: Array
    shifts: Array


class InteriorPoint(Method):
    """The interior-point method. A step costs about K R n² operations, for K leaders, R rows and signals of rank n."""

    is_builtin = True
    max_warm_steps = 15
    max_steps = 150

    def compute_barrier_weights(self, instance: ProgramInstance, barrier: Array) -> ByConstraint:
        """Return the weight of each logarithmic barrier. `joint` [K] includes a factor η.

        The constant factors minimise the measured step count of warm starts. `joint` is relative to q_b, so that a
        leader of negligible weight still gets a well-scaled estimator.
        """
        program = instance.program
        k = program.action_count
        d = program.loss.shape[1]
        joint = 5 * barrier * instance.eta / (k * program.leader_count * (instance.q + instance.eta))
        return ByConstraint(outcome=0.1 * barrier / d, floor=barrier / k, joint=joint)

    def take_step(self, instance: ProgramInstance, iterate: Iterate, step_index: Array) -> Step:
        weights = self.compute_barrier_weights(instance, iterate.method_state.barrier)
        return _take_newton_step(instance, iterate, weights, is_differentiated=False)

    def take_differentiable_step(self, instance: ProgramInstance, iterate: Iterate) -> Iterate:
        """Return one step whose derivative in `instance`, at a solution, is the implicit derivative of the solution."""
        weights = self.compute_barrier_weights(instance, iterate.method_state.barrier)
        return _take_newton_step(instance, iterate, weights, is_differentiated=True).iterate

    def compute_next_barrier(self, barrier: Array, solution: CertifiedSolution, step_length: Array) -> Array:
        reduced = jnp.maximum(0.05 * (solution.value - solution.lower_bound), barrier * (1 - 0.97 * step_length))
        return jnp.minimum(barrier, reduced)


def _take_newton_step(
    instance: ProgramInstance, iterate: Iterate, weights: ByConstraint, is_differentiated: bool
) -> Step:
    """Return Newton's step for the barrier `weights`. The Hessian is constant under differentiation."""
    masks = instance.program.masks
    multipliers, barrier = iterate.method_state
    terms = _linearize_conditions(instance, iterate, weights)
    direction = _compute_direction(instance, iterate, terms, is_differentiated)

    # The step length keeps every constraint strictly satisfied.
    row_change = direction.row_probabilities / terms.row_probabilities
    relative_changes = ByConstraint(
        outcome=direction.outcome_dual / iterate.outcome_dual,
        floor=direction.p / iterate.slack,
        joint=row_change - instance.eta * direction.shifts / terms.posterior_ratio,
    )
    max_decrease = jnp.stack([-change.min() for change in relative_changes]).max()
    step_length = _FRACTION_TO_BOUNDARY / jnp.maximum(max_decrease, _FRACTION_TO_BOUNDARY)

    # The multipliers take a full step and are clipped individually, so they never limit the step length.
    target_multipliers = ByConstraint(
        outcome=weights.outcome / iterate.outcome_dual - multipliers.outcome * relative_changes.outcome,
        floor=weights.floor / iterate.slack - multipliers.floor * relative_changes.floor,
        joint=(weights.joint + multipliers.joint * instance.eta * direction.shifts) / terms.posterior_ratio,
    )
    multiplier_pairs = list(zip(target_multipliers, multipliers, strict=True))
    next_multipliers = [jnp.maximum(target, (1 - _FRACTION_TO_BOUNDARY) * old) for target, old in multiplier_pairs]
    multiplier_changes = [target / old - 1 for target, old in multiplier_pairs]
    constraint_masks = None, masks.actions, masks.entries
    all_changes = *relative_changes, *map(fill_padding, constraint_masks, multiplier_changes, strict=True)
    max_change = jnp.stack([jnp.abs(change).max() for change in all_changes]).max()

    row_p_change = (instance.program.row_actions @ direction.p)[:, None]
    projection = terms.best_response + terms.response_by_shift * direction.shifts + terms.response_by_p * row_p_change
    next_iterate = make_iterate(
        instance,
        slack=iterate.slack + step_length * direction.p,
        estimator=iterate.estimator + step_length * (projection - iterate.estimator),
        outcome_dual=iterate.outcome_dual + step_length * direction.outcome_dual,
        joint_dual=iterate.joint_dual + step_length * direction.joint_dual,
        method_state=BarrierState(ByConstraint(*next_multipliers), barrier),
    )
    return Step(next_iterate, step_length, max_change)


def _linearize_conditions(instance: ProgramInstance, iterate: Iterate, weights: ByConstraint) -> Linearization:
    """Return the gradient and the Hessian of the Lagrangian, after G is replaced by its best response."""
    program = instance.program
    q = instance.q
    eta = instance.eta
    multipliers = iterate.method_state.multipliers
    p = instance.min_p + iterate.slack
    row_p = (program.row_actions @ p)[:, None]
    row_probabilities, shifts = instance.compute_posterior_shifts(iterate.outcome_dual, iterate.joint_dual)
    posterior_ratio = 1 - eta * shifts

    # G = p z(u)/η + the barrier's term, where z inverts the derivative of the stability term.
    conjugate = instance.regularizer.conjugate(q, eta * shifts)
    response_by_p = conjugate.z / eta
    divergence = conjugate.divergence / eta**2
    best_response = row_p * response_by_p + weights.joint / posterior_ratio
    bias = program.target - program.basis.T @ best_response

    # The gradient in λ is F_x at the best response. The gradient in p is L_a·λ/η - I_a/η². Both include their barriers.
    row_values = (shifts * best_response - row_p * divergence + weights.joint / eta * jnp.log(posterior_ratio)) @ q
    outcome_gradient = instance.sum_by_outcome(p, row_values) + weights.outcome / iterate.outcome_dual
    information = (row_probabilities * (divergence @ q)) @ program.row_actions
    p_gradient = program.loss @ iterate.outcome_dual / eta - information - weights.floor / iterate.slack

    row_couplings = ((shifts * response_by_p - divergence) @ q)[:, None]
    stability_coupling = _compute_weighted_products(program.row_actions, row_couplings, program.reduced_signals)[0]
    hessian_terms = {
        "q": q,
        "row_probabilities": row_probabilities[:, None],
        "shifts": shifts,
        "response_by_p": response_by_p,
        "response_by_shift": row_p * conjugate.slope + eta * multipliers.joint / posterior_ratio,
        "coupling": program.reduced_loss / eta + stability_coupling,
        "p_hessian": multipliers.floor / iterate.slack,
        "outcome_inverse_hessian": iterate.outcome_dual / multipliers.outcome,
    }
    # A constant in any residual is absorbed by an equality constraint. Removing it limits rounding error.
    return Linearization(
        best_response,
        bias=bias - (bias @ q)[:, None],
        p_gradient=p_gradient - p_gradient @ iterate.slack / iterate.slack.sum(),
        outcome_gradient=outcome_gradient - outcome_gradient @ iterate.outcome_dual,
        posterior_ratio=posterior_ratio,
        **lax.stop_gradient(hessian_terms),
    )


def _compute_direction(
    instance: ProgramInstance, iterate: Iterate, terms: Linearization, is_differentiated: bool
) -> NewtonDirection:
    """Solve the Newton system by block elimination of each leader's column of the joint dual."""
    program = instance.program
    basis = program.basis
    signals = program.reduced_signals
    n = basis.shape[1]
    k = len(iterate.slack)
    metric = terms.response_by_shift / terms.row_probabilities
    reduction = OutcomeReduction.from_combinations(program.combinations, terms.outcome_inverse_hessian)
    reduced_gradient = reduction.reduce_gradient(terms.outcome_gradient)

    # Whiten each leader's block with the Cholesky factor of basisᵀ diag(metric) basis.
    gram = _compute_weighted_products(basis, metric, basis) * (1 + 1e-14 * jnp.eye(n))
    gram = fill_padding(program.masks.basis, gram, jnp.eye(n))
    factor = jnp.linalg.cholesky(gram, symmetrize_input=False)
    shift_block = jnp.broadcast_to(jnp.eye(n), factor.shape)
    p_block = -_compute_weighted_products(basis, terms.response_by_p, program.row_actions)
    outcome_block = _compute_weighted_products(basis, metric * terms.shifts, signals)
    blocks = jnp.concatenate([shift_block, p_block, outcome_block], axis=2)
    whitened = solve_triangular(factor, blocks, lower=True)  # [K, n, n + k + e]
    inverse_factor = whitened[:, :, :n]
    whitened_bias = jnp.einsum("bij,jb->bi", inverse_factor, terms.bias)

    # The Schur complement is Σ_b q_b whitened_bᵀ whitened_b, plus the Hessian in (p, λ).
    slices = jnp.split(whitened, n if n <= _MAX_UNROLLED_RANK else 1, axis=1)  # XLA fuses an unrolled sum
    schur = reduce(jnp.add, (jnp.einsum("bij,bil->jl", rows * terms.q[:, None, None], rows) for rows in slices))
    row_curvatures = ((metric * terms.shifts * terms.shifts) @ terms.q)[:, None]
    outcome_curvature = -_compute_weighted_products(signals, row_curvatures, signals)[0] - reduction.hessian
    hessian = jnp.block([[jnp.diag(terms.p_hessian), terms.coupling], [terms.coupling.T, outcome_curvature]])
    gradient = jnp.einsum("bij,bi->j", whitened, whitened_bias * terms.q[:, None])
    gradient += jnp.concatenate([iterate.joint_dual @ instance.q, terms.p_gradient, reduced_gradient])
    solution = solve_newton_system(schur + jnp.pad(hessian, (n, 0)), gradient[:, None], n, k, is_differentiated)[:, 0]

    # Back-substitute for the joint dual, and for the outcomes that the reduction removed.
    joint_change = jnp.einsum("bij,bi->jb", inverse_factor, whitened_bias + whitened @ solution)
    joint_change = fill_padding(program.masks.leaders, joint_change)
    p_change = fill_padding(program.masks.actions, solution[n : n + k])
    reduced_change = solution[n + k :]
    outcome_change = reduction.expand_change(reduced_change, terms.outcome_gradient)
    row_change = (signals @ reduced_change)[:, None]
    shift_change = (basis @ joint_change - terms.shifts * row_change) / terms.row_probabilities
    return NewtonDirection(p_change, outcome_change, joint_change, row_change, shift_change)


def _compute_weighted_products(left: HostOrDeviceArray, weights: Array, right: HostOrDeviceArray) -> Array:
    """Return [B, i, j]: leftᵀ diag(weights[:, b]) right for each column b of `weights` [R, B]."""
    return jnp.einsum("rb,rij->bij", weights, left[:, :, None] * right[:, None, :])
