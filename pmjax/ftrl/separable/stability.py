"""The stability term of a separable regulariser, and its conjugate.

With the Bregman divergence D of the potential φ, and q' = q (1 - w):

    divergence(w) = D(q', q)/q,     z(w) = φ'(q) - φ'(q'),     h(z) = max_w z w - divergence(w).

The conjugate is explicit. h needs the root of z(w) = z, which is found in the coordinate t of `Derivatives`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pmjax.core.types import PyTree
from pmjax.ftrl.regularizers import Conjugate
from pmjax.ftrl.separable.increments import compute_exp_remainder
from pmjax.ftrl.separable.potential import Derivatives, Point, Potential

_MIN_COMPLEMENT = 1e-12  # limits the curvature of a potential that is singular at 1
_MAX_STEPS = 80
_MAX_STEPS_WITHOUT_BISECTION = 8


class Candidate(NamedTuple):
    """The evaluation of one change of t."""

    stability: Array  # h(z), up to the cube of the error in t
    is_too_large: Array
    next_t_change: Array
    is_converged: Array


class BracketState(NamedTuple):
    """The state of the root-finder. The root is between `low` and `high`, and `stability` is that of `t_change`."""

    t_change: Array
    stability: Array
    low: Array
    high: Array
    is_converged: Array  # whether every entry is
    step_count: Array


def make_point(q: Array) -> Point:
    """Return q with its complement. If the last axis of q sums to 1, the other entries give 1 - q more accurately."""
    eps = jnp.finfo(q.dtype).eps
    is_large = q > 0.5
    small_sum = jnp.where(is_large, 0, q).sum(axis=-1, keepdims=True) if q.ndim else 1 - q
    complement = jnp.where(is_large & (jnp.abs(small_sum - (1 - q)) <= 4 * eps), small_sum, 1 - q)
    return Point(jnp.minimum(q, 1 - eps / 2), jnp.maximum(complement, _MIN_COMPLEMENT))


def compute_conjugate(potential: Potential, q: Array, w: Array) -> Conjugate:
    """Return the conjugate at u = 1 - `w`."""
    start = make_point(q)
    start_derivatives = potential.compute_derivatives(start)
    end = Point(start.q * (1 - w), start.complement + start.q * w)
    end_derivatives = potential.compute_derivatives(end)
    slope = end_derivatives.second / ((1 - w) * end_derivatives.log_q_rate)

    is_tiny, t_change = _linearize_tiny_change(start_derivatives, w)
    series = -t_change * (start_derivatives.second + t_change * (start_derivatives.third / 2))
    z = jnp.where(is_tiny, series, -potential.compute_gradient_change(start, end, -start.q * w))
    return Conjugate(z, slope, _compute_divergence(potential, start, start_derivatives, end, w))


def _linearize_tiny_change(derivatives: Derivatives, w: Array) -> tuple[Array, Array]:
    """Return where `w` is so small that q w² might underflow, and there the first-order change of t."""
    t_change = -w * (1 / derivatives.log_q_rate)
    is_tiny = jnp.abs(t_change) < 3 * jnp.finfo(w.dtype).eps ** 0.5
    return is_tiny, jnp.where(is_tiny, t_change, 0)


def _compute_divergence(potential: Potential, start: Point, derivatives: Derivatives, end: Point, w: Array) -> Array:
    is_tiny, t_change = _linearize_tiny_change(derivatives, w)
    series = -w * (t_change * (derivatives.second / 2 + t_change * (derivatives.third / 6)))
    return jnp.where(is_tiny, series, potential.compute_bregman_divergence(start, end, -start.q * w) * (1 / start.q))


@jax.custom_jvp
def compute_stability(potential: Potential, q: Array, z: Array) -> Array:
    """Return h(`z`), which is infinite outside its domain. It has two derivatives in z, and one in the others."""
    return _find_root(potential, q, z).stability


@compute_stability.defjvp
def _differentiate_stability(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    t_change = _find_root(*lax.stop_gradient(primals)).t_change

    def evaluate_at_root(potential: Potential, q: Array, z: Array) -> Array:
        return _evaluate_candidate(potential, q, z, t_change).stability

    return jax.jvp(evaluate_at_root, primals, tangents)


def _get_t_change_limits(potential: Potential, start: Point) -> tuple[Array, Array]:
    """Return the range of changes of t within which q', 1 - q' and q'/q can be represented."""
    max_change = 80 if potential.dtype == jnp.float32 else 200
    log_min_weight = -max_change - (2 if potential.dtype == jnp.float32 else 100)
    lower_limit = jnp.maximum(log_min_weight - jnp.log(start.q), -max_change)
    upper_limit = jnp.log(start.complement) - log_min_weight if potential.is_bounded else max_change
    return lax.stop_gradient((jnp.minimum(lower_limit, -1), jnp.minimum(upper_limit, max_change)))


def _evaluate_candidate(potential: Potential, q: Array, z: Array, t_change: Array) -> Candidate:
    eps = jnp.finfo(q.dtype).eps
    start = make_point(q)
    start_derivatives = potential.compute_derivatives(start)

    ratio = jnp.exp(t_change)
    ratio_minus_one = t_change + compute_exp_remainder(t_change, ratio)
    if potential.is_bounded:  # `ratio` multiplies the odds
        normalizer = 1 / (start.complement + start.q * ratio)
        u = ratio * normalizer
        w = -ratio_minus_one * (start.complement * normalizer)
        end = Point(start.q * u, start.complement * normalizer)
    else:
        u = ratio
        w = -ratio_minus_one
        end = Point(start.q * u, start.complement + start.q * w)
    end_derivatives = potential.compute_derivatives(end)
    objective = z * w - _compute_divergence(potential, start, start_derivatives, end, w)

    # Where rounding error dominates the residual, only its derivative is kept.
    residual = (start_derivatives.gradient - end_derivatives.gradient) - z
    tolerance = 0.01 if q.dtype == jnp.float32 else 1e-4
    is_z_small = jnp.abs(z) <= tolerance * start_derivatives.second  # then the first prediction is accurate
    is_noise = is_z_small | (jnp.abs(residual) <= 4 * eps * jnp.abs(start_derivatives.gradient))
    residual = jnp.where(is_noise, residual - lax.stop_gradient(residual), residual)

    # The root may lie beyond a limit. Below the lower one, q' is negligible. Above the upper one, the objective is
    # unbounded, unless q' has reached 1.
    lower_limit, upper_limit = _get_t_change_limits(potential, start)
    is_below_range = (t_change <= lower_limit) & (residual <= 0)
    is_above_range = (t_change >= upper_limit) & (residual >= 0)
    is_finite = potential.is_bounded & (end.complement < eps * start.complement)
    is_out_of_range = is_below_range | is_above_range

    # Newton's step predicts the remaining increase of the objective.
    has_no_step = is_out_of_range | (end_derivatives.second == 0)
    newton_step = jnp.where(has_no_step, 0, residual) / jnp.where(has_no_step, 1, end_derivatives.second)
    stability = objective + u * end_derivatives.log_q_rate * newton_step * residual / 2
    stability = jnp.where(is_above_range & ~is_finite, jnp.inf, stability)

    is_in_domain = end_derivatives.second >= 0  # false for NaN
    is_accurate = jnp.abs(newton_step) ** 3 <= tolerance**3 * jnp.minimum(t_change**2, 1)
    return Candidate(
        stability,
        is_too_large=jnp.where(is_in_domain, residual < 0, t_change > 0),
        next_t_change=t_change + end_derivatives.predict_step(residual),
        is_converged=(is_in_domain & is_accurate) | jnp.isnan(z),
    )


def _find_root(potential: Potential, q: Array, z: Array) -> BracketState:
    """Iterate `predict_step` for every entry of `z`, and bisect where it leaves the bracket or converges slowly."""
    start = make_point(q)
    lower_limit, upper_limit = _get_t_change_limits(potential, start)

    def make_state(t_change: Array, low: Array, high: Array, step_count: Array) -> BracketState:
        candidate = _evaluate_candidate(potential, q, z, t_change)
        return BracketState(t_change, candidate.stability, low, high, candidate.is_converged.all(), step_count)

    def take_step(state: BracketState) -> BracketState:
        candidate = _evaluate_candidate(potential, q, z, state.t_change)  # not stored, because few calls take a step
        low = jnp.where(candidate.is_too_large, state.low, state.t_change)
        high = jnp.where(candidate.is_too_large, state.t_change, state.high)
        prediction = jnp.clip(candidate.next_t_change, lower_limit, upper_limit)
        is_bisection_due = (state.step_count >= _MAX_STEPS_WITHOUT_BISECTION) & (state.step_count % 2 == 0)
        is_accepted = (low < prediction) & (prediction < high) & ~is_bisection_due
        t_change = jnp.where(is_accepted, prediction, jnp.clip((low + high) / 2, lower_limit, upper_limit))
        t_change = jnp.where(candidate.is_converged, state.t_change, t_change)
        return make_state(t_change, low, high, state.step_count + 1)

    def should_continue(state: BracketState) -> Array:
        return ~state.is_converged & (state.step_count < _MAX_STEPS)

    # The root has the sign of -z. The other end of the bracket is beyond the limit, so that the limit is tried.
    t_change = jnp.clip(potential.compute_derivatives(start).predict_step(-z), lower_limit, upper_limit)
    zero = jnp.zeros_like(t_change)
    low = jnp.where(z > 0, lower_limit - 1, zero)
    high = jnp.where(z > 0, zero, upper_limit + 1)
    return lax.while_loop(should_continue, take_step, make_state(t_change, low, high, jnp.int32(0)))
