"""Exact draws from TSPM's posterior, at a cost that does not grow with the number of observations.

Each round takes three steps, on the ridges of `density.py`:

1. The d - 1 independent ridges of greatest curvature become the coordinates.
2. A Newton step moves the center towards the mode of the density times Π ν_x^barrier, which is inside the simplex.
3. Each coordinate's term is bounded by three tangents, and every other ridge's by one. This bounds the density by a
   product of piecewise exponential densities, which is the proposal for rejection sampling.

The bound holds for any coordinates and any center: they affect only the acceptance rate. The construction is this
library's.
"""

import itertools
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from pmjax.core.randomness import Now
from pmjax.core.types import PyTree
from pmjax.engines.hints import materialize, while_rarely
from pmjax.learners.linear_solve import solve_positive_definite
from pmjax.learners.thompson.density import LogDensity, RidgeExpansion, Ridges

_SINGLE_PROPOSAL_COUNT = 12  # proposals that are drawn one at a time; they nearly always suffice
_BATCH_SIZE = 16  # of the proposals after those
_METROPOLIS_SWEEPS = 8
_MAX_RELATIVE_DECREASE = 0.7  # of an entry of the center in one Newton step


def _select_coordinates(ridges: Ridges, curvature: Array) -> tuple[Array, Array]:
    """Choose d - 1 independent ridges by Gauss-Jordan elimination, pivoting on the greatest `curvature` [R].

    Returns:
        The derivative of each ridge with respect to each coordinate, and each coordinate's ridge as a one-hot row.
        Both are [d - 1, R].
    """
    coordinate_count = ridges.sides.shape[2] - 1
    ridge_indices = jnp.arange(len(curvature))

    def eliminate_column(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        jacobian, pivots = carry
        is_free = (pivots < 0)[:, None]
        ridge = jnp.argmax(jnp.where((is_free & (jacobian != 0)).any(axis=0), curvature, -1))
        column = jnp.where(ridge_indices == ridge, jacobian, 0).sum(axis=1)
        is_pivot_row = jnp.arange(coordinate_count) == jnp.argmax(jnp.abs(column) * is_free[:, 0])
        pivot_value = jnp.where(is_pivot_row, column, 0).sum()
        pivot_row = jnp.where(is_pivot_row[:, None], jacobian, 0).sum(axis=0) / pivot_value
        jacobian = jnp.where(is_pivot_row[:, None], pivot_row, jacobian - column[:, None] * pivot_row)
        return jnp.where(jnp.abs(jacobian) < 1e-4, 0, jacobian), jnp.where(is_pivot_row, ridge, pivots)

    initial = ridges.sides[0, :, :coordinate_count].T, jnp.full(coordinate_count, -1)
    jacobian, pivots = lax.fori_loop(0, coordinate_count, eliminate_column, initial)
    return jacobian, (pivots[:, None] == ridge_indices).astype(jacobian.dtype)


def _intersect_tangents(left: tuple[Array, Array, Array], right: tuple[Array, Array, Array]) -> Array:
    """Return where two tangents of a concave function cross. Each is given as (point, value, derivative)."""
    left_point, left_value, left_derivative = left
    right_point, right_value, right_derivative = right
    gap = right_value - left_value - right_derivative * (right_point - left_point)
    crossing = left_point + gap / jnp.maximum(left_derivative - right_derivative, 1e-12)
    return jnp.clip(crossing, left_point, right_point)


class _ExponentialEnvelope(NamedTuple):
    """Three exponential pieces for each of n coordinates. Each array is [3, n]."""

    cumulative_mass: Array  # the probability of the earlier pieces
    mass_scale: Array  # converts a probability to a fraction of the piece's untruncated exponential
    peak: Array  # the end of the piece at which it is highest
    peak_value: Array  # the log-density there
    decay_length: Array  # the signed distance over which the log-density falls by 1

    @classmethod
    def create(cls, expansion: RidgeExpansion, gradient: Array) -> Self:
        """Return a bound on remainder(x) + `gradient` · x, from tangents at 0 and about ±√2 standard deviations."""
        mass, complement = expansion.mass
        odds = jnp.exp(jnp.minimum(lax.rsqrt(expansion.curvature / 2) / (mass * complement), 1.5))
        tangents = []
        for factor in 1 / odds, jnp.ones_like(odds), odds:
            x = mass * complement * (factor - 1) / (complement + mass * factor)  # multiplies the ridge's odds by factor
            tangents.append(
                (x, expansion.compute_remainder(x) + gradient * x, expansion.compute_derivative(x) + gradient)
            )
        crossings = list(itertools.starmap(_intersect_tangents, itertools.pairwise(tangents)))
        low = jnp.stack([-mass, *crossings])
        high = jnp.stack([*crossings, complement])
        point, value, derivative = (jnp.stack(parts) for parts in zip(*tangents, strict=True))
        peak = jnp.where(derivative > 0, high, low)
        peak_value = value + derivative * (peak - point)
        decay_rate = jnp.maximum(jnp.abs(derivative), 1e-6)
        untruncated_mass = jnp.exp(peak_value - peak_value.max(axis=0)) / decay_rate
        piece_mass = -untruncated_mass * jnp.expm1(decay_rate * (low - high))
        total = piece_mass.sum(axis=0)
        cumulative_mass = jnp.stack([jnp.zeros_like(total), piece_mass[0], piece_mass[0] + piece_mass[1]]) / total
        decay_length = jnp.where(derivative > 0, -1, 1) / decay_rate
        return cls(cumulative_mass, total / untruncated_mass, peak, peak_value, decay_length)

    def draw_points(self, uniform: Array) -> tuple[Array, Array]:
        """Return points [..., n] by inverse transform sampling, and the envelope's log-density at them."""
        is_first = uniform < self.cumulative_mass[1]
        is_second = uniform < self.cumulative_mass[2]
        cumulative_mass, mass_scale, peak, peak_value, decay_length = (
            jnp.where(is_first, pieces[0], jnp.where(is_second, pieces[1], pieces[2])) for pieces in self
        )
        log_ratio = jnp.log1p((cumulative_mass - uniform) * mass_scale)
        return peak - decay_length * log_ratio, peak_value + log_ratio


class PosteriorSampler(NamedTuple):
    """One round's posterior. A point is represented by its coordinates' displacement from the center."""

    center: Array  # [d]
    expansion: RidgeExpansion
    ridge_jacobian: Array  # [d - 1, R]
    outcome_jacobian: Array  # [d - 1, d]
    coordinate_sets: Array  # [d - 1, d]
    gradient: Array  # [d - 1]
    remainder_bound: Array  # on the sum over the ridges that are not coordinates
    envelope: _ExponentialEnvelope

    @classmethod
    def create(cls, ridges: Ridges, density: LogDensity, center: Array) -> Self:
        """Return the sampler whose center is one Newton step from the previous round's `center`."""
        expansion, derivatives = density.expand_around(ridges, center)
        jacobian, selection = _select_coordinates(ridges, expansion.curvature)
        singletons = ridges.sides * ridges.is_singleton[..., None]
        outcome_jacobian = jacobian @ (singletons[0] - singletons[1])
        hessian = (jacobian * expansion.curvature) @ jacobian.T
        step = solve_positive_definite(hessian, jacobian @ derivatives) @ outcome_jacobian
        center = center + step / jnp.maximum(1, (-step / center).max() / _MAX_RELATIVE_DECREASE)
        center = center / center.sum()

        expansion, derivatives = density.expand_around(ridges, center)
        gradient = jacobian @ derivatives
        remainder_bound = (1 - selection.sum(axis=0)) @ expansion.remainder_bound
        envelope = _ExponentialEnvelope.create(RidgeExpansion(*(array @ selection.T for array in expansion)), gradient)
        coordinate_sets = selection @ ridges.sides[0]
        return cls(center, expansion, jacobian, outcome_jacobian, coordinate_sets, gradient, remainder_bound, envelope)

    def _to_distribution(self, displacement: Array) -> Array:
        return self.center + displacement @ self.outcome_jacobian

    def _compute_log_density(self, displacement: Array) -> Array:
        """Return the log-density, up to a constant."""
        ridge_changes = materialize(displacement @ self.ridge_jacobian)
        is_inside = (ridge_changes > -self.expansion.mass[0]) & (ridge_changes < self.expansion.mass[1])
        remainders = materialize(jnp.where(is_inside, self.expansion.compute_remainder(ridge_changes), -jnp.inf))
        return remainders.sum(axis=-1) + displacement @ self.gradient

    def _draw_proposal(self, uniform: Array) -> tuple[Array, Array]:
        """Return a displacement and whether it is accepted, from uniform draws [..., d]."""
        displacement, log_envelope = self.envelope.draw_points(uniform[..., 1:])
        log_acceptance = self._compute_log_density(displacement) - log_envelope.sum(axis=-1) - self.remainder_bound
        return displacement, log_acceptance - jnp.log(uniform[..., 0]) > 0

    def draw_sample(self, now: Now, attempts: Array, previous: Array) -> tuple[Array, Array]:
        """Return ν and whether it is exact. If all `attempts` fail, a Markov chain continues from `previous` [d]."""
        outcome_count = len(self.center)

        # The carry is (proposal count, whether one was accepted, displacement). The count is also the random stream.
        def propose_one(carry: PyTree) -> PyTree:
            displacement, is_accepted = self._draw_proposal(now.uniform((outcome_count,), carry[0]))
            return carry[0] + 1, is_accepted, displacement

        def propose_batch(carry: PyTree) -> PyTree:
            displacements, is_accepted = self._draw_proposal(now.uniform((_BATCH_SIZE, outcome_count), carry[0]))
            is_first = jnp.arange(_BATCH_SIZE) == jnp.argmax(is_accepted)
            return carry[0] + _BATCH_SIZE, is_accepted.any(), jnp.where(is_first[:, None], displacements, 0).sum(axis=0)

        single_attempts = jnp.minimum(attempts, _SINGLE_PROPOSAL_COUNT)
        carry = jnp.int32(0), jnp.array(False), jnp.zeros(outcome_count - 1)
        carry = lax.while_loop(lambda carry: ~carry[1] & (carry[0] < single_attempts), propose_one, carry)
        _, is_exact, displacement = while_rarely(lambda carry: ~carry[1] & (carry[0] < attempts), propose_batch, carry)
        _, displacement = lax.while_loop(
            lambda carry: ~is_exact & (carry[0] < _METROPOLIS_SWEEPS),
            lambda carry: (carry[0] + 1, self._run_metropolis_sweep(now, *carry)),
            (jnp.int32(0), jnp.where(is_exact, displacement, self.coordinate_sets @ (previous - self.center))),
        )
        return self._to_distribution(displacement), is_exact

    def _run_metropolis_sweep(self, now: Now, sweep_index: Array, displacement: Array) -> Array:
        """Return the displacement after one Metropolis step along each coordinate."""
        uniform = now.uniform((2, len(displacement)), -1 - sweep_index)
        step_sizes = (6 * uniform[0] - 3) * lax.rsqrt(self.ridge_jacobian**2 @ self.expansion.curvature)

        def step(current: tuple[Array, Array, Array], inputs: PyTree) -> tuple[PyTree, Array]:
            ridge_changes, distribution, remainder = current
            step_size, log_uniform, ridge_direction, outcome_direction, derivative = inputs
            new_changes = ridge_changes + step_size * ridge_direction
            new_distribution = distribution + step_size * outcome_direction
            new_remainder = self.expansion.compute_remainder(new_changes).sum()
            log_ratio = new_remainder - remainder + step_size * derivative
            is_accepted = (new_distribution > 0).all() & (log_uniform < log_ratio)
            proposed = new_changes, new_distribution, new_remainder
            accepted = tuple(jnp.where(is_accepted, new, old) for new, old in zip(proposed, current, strict=True))
            return accepted, step_size * is_accepted

        # Rounding can put the previous round's sample outside the simplex.
        displacement = jnp.where((self._to_distribution(displacement) > 0).all(), displacement, 0)
        ridge_changes = displacement @ self.ridge_jacobian
        remainder = self.expansion.compute_remainder(ridge_changes).sum()
        initial = ridge_changes, self._to_distribution(displacement), remainder
        inputs = step_sizes, jnp.log(uniform[1]), self.ridge_jacobian, self.outcome_jacobian, self.gradient
        return displacement + lax.scan(step, initial, inputs)[1]
