"""FTRL's weights for a separable regulariser, and their entropy.

q is optimal if the *levels* φ'(q_b) + lag_b are equal, except that a level may be higher where q_b = 0. The common
level is the multiplier of Σ q = 1.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pmjax.core.types import Constant, ParetoVector, PyTree, Scalar
from pmjax.engines.hints import while_rarely
from pmjax.ftrl.regularizers import Weights
from pmjax.ftrl.separable.potential import Derivatives, Point, Potential

COMPARATOR_WEIGHT = 1e-9  # replaces 0 in a barrier's entropy; it is about 1 over the longest horizon
_MIN_WEIGHT = 1e-36  # a weight that would be smaller is returned as 0
_MAX_LEADERS_FOR_TWO_STEPS = 8
_MAX_EXTRA_STEPS = 20
_BISECTION_STEPS = 32


class Linearization(NamedTuple):
    """The linearised optimality conditions at a distribution q."""

    derivatives: Derivatives
    is_zero: Array  # bool [K]: q_b is at its minimum, and would decrease further
    inverse_hessian: ParetoVector  # 1/φ''; 0 where `is_zero`
    gradient_change: ParetoVector  # the multiplier minus each level; 0 where `is_zero`
    newton_step: ParetoVector  # the change of t that gives `gradient_change` to first order


class SearchState(NamedTuple):
    q: ParetoVector
    weights: Weights  # after one more step from `q`
    is_converged: Array
    step_count: Array


@jax.custom_jvp
def compute_weights(potential: Potential, lag: ParetoVector) -> Weights:
    """Return the q that minimises q·`lag` + Σ φ(q_b) over the simplex. It has first derivatives.

    A fixed number of cheap steps nearly always reaches the precision of the type. Otherwise the search continues with
    the steps of `Derivatives.predict_step`, and then with bisection.
    """
    is_leader = _find_leader(lag)
    end_values = _compute_end_values(potential)

    def make_state(q: ParetoVector, step_count: Array) -> SearchState:
        return SearchState(q, *_take_final_step(potential, q, lag, is_leader, end_values), step_count)

    def should_continue(state: SearchState) -> Array:
        return ~state.is_converged & (state.step_count <= _MAX_EXTRA_STEPS)

    def run_bisection(_: tuple[Array, ParetoVector]) -> tuple[Array, ParetoVector]:
        return jnp.array(False), bisect_levels(potential, lag, is_leader)

    def take_extra_step(state: SearchState) -> SearchState:
        is_last_step = ~state.is_converged & (state.step_count == _MAX_EXTRA_STEPS)
        q = _take_model_step(potential, state.q, lag, is_leader)
        _, q = while_rarely(lambda carry: carry[0], run_bisection, (is_last_step, q))
        return make_state(q, state.step_count + 1)

    # If φ is singular at 1, the leader's level depends on the other weights, so the first step can be very long.
    take_first_step = _take_model_step if potential.is_bounded else _take_halley_step
    q = take_first_step(potential, _guess_weights(potential, lag), lag, is_leader)
    for _ in range(1 if len(lag) <= _MAX_LEADERS_FOR_TWO_STEPS else 2):
        q = _take_halley_step(potential, q, lag, is_leader)
    return lax.while_loop(should_continue, take_extra_step, make_state(q, jnp.int32(0))).weights


@compute_weights.defjvp
def _differentiate_weights(primals: PyTree, tangents: PyTree) -> tuple[Weights, Weights]:
    """At the solution, a Newton step with a constant Hessian has the implicit derivative."""
    weights = compute_weights(*primals)
    root = jnp.maximum(lax.stop_gradient(weights.q), _MIN_WEIGHT)

    def refine_root(potential: Potential, lag: ParetoVector) -> Weights:
        return _take_final_step(potential, root, lag, _find_leader(lag), _compute_end_values(potential))[0]

    return weights, jax.jvp(refine_root, primals, tangents)[1]


def _find_leader(lag: ParetoVector) -> Array:
    return jnp.arange(len(lag)) == jnp.argmin(lag)


def _normalize_weights(q: ParetoVector) -> ParetoVector:
    return jnp.maximum(q * (1 / q.sum()), _MIN_WEIGHT)


def _differentiate_at(potential: Potential, q: Constant, complement: Constant) -> Derivatives:
    q = jnp.minimum(jnp.asarray(q, potential.dtype), 1 - jnp.finfo(potential.dtype).epsneg)
    return potential.compute_derivatives(Point(q, jnp.asarray(complement, potential.dtype)))


def _guess_weights(potential: Potential, lag: ParetoVector) -> ParetoVector:
    """Return the weights for a leader at t = 0, if φ were the power that it resembles at small q."""
    leader = _differentiate_at(potential, 0.5, 0.5) if potential.is_bounded else _differentiate_at(potential, 1, 1e-3)
    model = leader._replace(exponent=_differentiate_at(potential, 1e-4, 1 - 1e-4).exponent)
    return _normalize_weights(jnp.exp(model.predict_step(-lag)))


def _linearize_conditions(potential: Potential, q: ParetoVector, lag: ParetoVector, is_leader: Array) -> Linearization:
    complement = jnp.where(is_leader, jnp.where(is_leader, 0, q).sum(), 1 - q)
    derivatives = potential.compute_derivatives(Point(jnp.minimum(q, 1 - jnp.finfo(q.dtype).epsneg), complement))
    second, third = lax.stop_gradient((derivatives.second, derivatives.third))
    levels = derivatives.gradient + lag
    level_excess = levels - jnp.where(is_leader, levels, 0).sum()
    is_zero = (q <= _MIN_WEIGHT) & (level_excess > 0)

    # The multiplier keeps Σ q constant to first order. The minimum stops a distant entry from dominating it.
    inverse_second = jnp.where(is_zero, 0, 1 / second)
    inverse_hessian = q * derivatives.log_q_rate * inverse_second
    clipped_excess = jnp.where(is_zero, 0, jnp.minimum(level_excess, 2 * second))
    multiplier_excess = (inverse_hessian * clipped_excess).sum() / inverse_hessian.sum()
    gradient_change = jnp.where(is_zero, 0, multiplier_excess - level_excess)
    derivatives = derivatives._replace(second=second, third=jnp.where(is_zero, 0, third))
    return Linearization(derivatives, is_zero, inverse_hessian, gradient_change, gradient_change * inverse_second)


def _take_halley_step(potential: Potential, q: ParetoVector, lag: ParetoVector, is_leader: Array) -> ParetoVector:
    """Return the next q. The step needs no logarithm or exponential, and is limited where it is long."""
    derivatives, is_zero, _, gradient_change, _ = _linearize_conditions(potential, q, lag, is_leader)
    second = derivatives.second
    mean_second = jnp.maximum(second + gradient_change * (derivatives.third / second) / 2, 0.2 * second)
    growth = jnp.maximum(1 + derivatives.log_q_rate * gradient_change / mean_second, 0.1)
    return _normalize_weights(jnp.where(is_zero, 0, q * growth))


def _take_model_step(potential: Potential, q: ParetoVector, lag: ParetoVector, is_leader: Array) -> ParetoVector:
    """Return the next q. The step can cross many orders of magnitude."""
    derivatives, is_zero, _, gradient_change, _ = _linearize_conditions(potential, q, lag, is_leader)
    # Where φ' tends to -∞ like a power, the end of a long step is lost to cancellation. That step is shortened.
    is_power = derivatives.exponent < -1e-3
    max_change = jnp.where(is_power, -(1 - 1e-4) * derivatives.second / derivatives.exponent, jnp.inf)
    growth = jnp.exp(derivatives.log_q_rate * derivatives.predict_step(jnp.minimum(gradient_change, max_change)))
    return _normalize_weights(jnp.where(is_zero, 0, jnp.minimum(q * growth, 1)))


def _take_final_step(
    potential: Potential, q: ParetoVector, lag: ParetoVector, is_leader: Array, end_values: tuple[Scalar, Scalar]
) -> tuple[Weights, Array]:
    """Return the weights after a step that is exact to second order, and whether they are accurate."""
    eps = jnp.finfo(q.dtype).eps
    derivatives, is_zero, inverse_hessian, gradient_change, step = _linearize_conditions(potential, q, lag, is_leader)
    rounding_error = 4 * eps * (jnp.abs(derivatives.gradient) + lag)
    is_step_short = jnp.abs(step) <= 2 * eps ** (1 / 3)
    is_converged = (is_step_short | (jnp.abs(gradient_change) <= rounding_error)).all()

    # Each entry's change is 1/φ'' times the change of φ' minus its quadratic term. The multiplier absorbs their mean.
    quadratic_term = lax.stop_gradient(jnp.where(is_step_short, derivatives.third * step * step / 2, 0))
    multiplier_change = (inverse_hessian * quadratic_term).sum() / inverse_hessian.sum()
    q_change = inverse_hessian * (gradient_change + multiplier_change - quadratic_term)
    q = jnp.where(is_zero, 0, jnp.maximum(q + q_change, 0))

    # The entropy is the sum of the heights of the chord above φ.
    values = derivatives.value + (derivatives.gradient + gradient_change / 2) * q_change
    value_at_zero, value_at_one = end_values
    heights = jnp.maximum(value_at_zero - values + q * (value_at_one - value_at_zero), 0)
    weights = Weights(q, entropy=jnp.where(is_zero, 0, heights).sum(), doubt=jnp.where(is_leader, 0, q).sum())
    return weights, is_converged


def _compute_end_values(potential: Potential) -> tuple[Scalar, Scalar]:
    """Return the limit of φ at 0, or φ(`COMPARATOR_WEIGHT`) if that is infinite, and φ(1 - `COMPARATOR_WEIGHT`)."""
    # Near 0, φ(q) ≈ φ(0) + C q^order, and so φ(0) ≈ φ(q) - q φ'(q)/order. A barrier has no positive order.
    small_q = 1e-30
    near_zero = _differentiate_at(lax.stop_gradient(potential), small_q, 1)
    is_barrier = (near_zero.exponent < -0.999) | ~jnp.isfinite(near_zero.gradient)
    q = jnp.where(is_barrier, COMPARATOR_WEIGHT, small_q)
    derivatives = _differentiate_at(potential, q, 1)
    order = jnp.where(is_barrier, 1, derivatives.exponent + 1)
    value_at_zero = derivatives.value - jnp.where(is_barrier, 0, q * derivatives.gradient / order)
    return value_at_zero, _differentiate_at(potential, 1, COMPARATOR_WEIGHT).value


def bisect_levels(potential: Potential, lag: ParetoVector, is_leader: Array) -> ParetoVector:
    """Return q by nested bisection, which is slow but converges for every convex potential.

    The outer search is for the leader's log-odds, which determine the multiplier. The inner one is for each log q_b.
    """
    log_min_weight = math.log(_MIN_WEIGHT)

    def compute_other_weights(leader_log_odds: Scalar) -> tuple[ParetoVector, Point]:
        odds = jnp.exp(leader_log_odds)
        leader = Point(odds / (1 + odds), 1 / (1 + odds))
        target_gradient = _differentiate_at(potential, *leader).gradient - (lag - lag.min())

        def is_too_large(log_q: ParetoVector) -> Array:
            q = jnp.exp(log_q)
            return potential.compute_derivatives(Point(q, 1 - q)).gradient > target_gradient

        log_q = _find_threshold(is_too_large, jnp.full_like(lag, log_min_weight - 1), jnp.zeros_like(lag))
        return jnp.where(is_leader, 0, jnp.exp(log_q)), leader

    def is_leader_too_large(leader_log_odds: Scalar) -> Array:
        other_weights, leader = compute_other_weights(leader_log_odds)
        return other_weights.sum() > leader.complement

    bounds = jnp.array([-math.log(len(lag)), -log_min_weight], lag.dtype)
    other_weights, leader = compute_other_weights(_find_threshold(is_leader_too_large, *bounds))
    return _normalize_weights(jnp.where(is_leader, leader.q, other_weights))


def _find_threshold(is_too_large: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Return, for each entry, the point in [`low`, `high`] at which `is_too_large` changes from false to true."""

    def halve_bracket(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        is_above = is_too_large(middle)
        return jnp.where(is_above, low, middle), jnp.where(is_above, middle, high)

    return lax.fori_loop(0, _BISECTION_STEPS, halve_bracket, (low, high))[0]
