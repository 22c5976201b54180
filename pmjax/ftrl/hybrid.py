"""Regularisers that add the entropy of the complement, H(1 - q) = -Σ (1 - q) log(1 - q). q has no closed form.

They are potentials, from which `stability` and `conjugate` are derived. They have their own `weights`, because the
derived one makes a round of `BOBWGlobal` at least 50% slower.
"""

import abc

import jax.numpy as jnp
from jax import Array, lax

from pmjax.ftrl.regularizers import Tsallis, Weights
from pmjax.ftrl.separable.regularizer import SeparableRegularizer


class HybridRegularizer(SeparableRegularizer):
    """Σ f(q_b) + H(1 - q), maximised by Newton's method on log q. A subclass supplies f and the initial point."""

    @abc.abstractmethod
    def _evaluate_main_term(self, q: Array, log_q: Array) -> tuple[Array, Array, Array]:
        """Return f(q), f'(q) up to a constant, and -q f''(q)."""

    @abc.abstractmethod
    def _initialize_logits(self, lag: Array) -> tuple[Array, Array]:
        """Return `lag`, clipped so that q cannot underflow, and an approximation of log q up to a constant."""

    def weights(self, lag: Array) -> Weights:
        if type(self).compute_potential not in (ShannonHybrid.compute_potential, TsallisHybrid.compute_potential):
            return super().weights(lag)  # a subclass has changed the potential

        is_leader = jnp.arange(len(lag)) == jnp.argmin(lag)
        lag, logits = self._initialize_logits(lag)

        def normalize_logits(logits: Array) -> tuple[Array, Array, Array]:
            """Return q, log q and 1 - q. The last is accurate even if the leader's q rounds to 1."""
            exponentials = jnp.exp(logits)
            total = exponentials.sum()
            q = exponentials * (1 / total)
            complement = jnp.where(is_leader, jnp.where(is_leader, 0, q).sum(), 1 - q)
            return q, logits - jnp.log(total), complement

        for _ in range(4 if len(lag) <= 8 else 6):
            q, log_q, complement = normalize_logits(logits)
            _, derivative, curvature = self._evaluate_main_term(q, log_q)
            residual = derivative + jnp.log(complement) - lag
            inverse_hessian = complement / (curvature * complement + q)
            multiplier = (q * inverse_hessian * residual).sum() / (q * inverse_hessian).sum()  # of Σ q = 1
            logits = log_q + inverse_hessian * (residual - multiplier)

        q, log_q, complement = normalize_logits(logits)
        potential, _, _ = self._evaluate_main_term(q, log_q)
        entropy = (potential - complement * jnp.log(complement)).sum()
        return Weights(q, jnp.maximum(entropy, 0), complement.min())


class ShannonHybrid(HybridRegularizer):
    """The entropy H(q) + H(1 - q), which gives q_b = 1/(1 + exp(lag_b + x)).

    >>> ShannonHybrid().weights(jnp.array([0, 2 * jnp.log(3)])).q.round(4)
    Array([0.75, 0.25], dtype=float32)

    Source: Ito, Tsuchiya and Honda (2022), as cited in Tsuchiya, Ito and Honda's talk (ALT 2023).
    """

    is_builtin = True
    continuous = True
    is_accurate_in_float32 = True

    def compute_potential(self, q: Array) -> Array:
        return q * jnp.log(q) + (1 - q) * jnp.log(1 - q)

    def _evaluate_main_term(self, q: Array, log_q: Array) -> tuple[Array, Array, Array]:
        return -q * log_q, -log_q, jnp.ones_like(q)

    def _initialize_logits(self, lag: Array) -> tuple[Array, Array]:
        second_smallest = jnp.where(jnp.arange(len(lag)) == jnp.argmin(lag), jnp.inf, lag).min()
        lag = jnp.minimum(lag - jnp.where(lag > 0, jnp.maximum(second_smallest - 60, 0), 0), 100)
        return lag, jnp.minimum(lag, jnp.minimum(second_smallest, 60)) / 2 - lag


class TsallisHybrid(HybridRegularizer):
    """The entropy Σ √q - 1 + H(1 - q).

    >>> TsallisHybrid().weights(jnp.zeros(4)).q.round(4)
    Array([0.25, 0.25, 0.25, 0.25], dtype=float32)

    Source: Zimmert, Luo and Wei (2019), as cited in Tsuchiya, Ito and Honda's talk (ALT 2023).
    """

    is_builtin = True
    continuous = True
    is_accurate_in_float32 = True

    def compute_potential(self, q: Array) -> Array:
        return -jnp.sqrt(q) + (1 - q) * jnp.log(1 - q)

    def _evaluate_main_term(self, q: Array, log_q: Array) -> tuple[Array, Array, Array]:
        inverse_root = lax.rsqrt(q)
        return q * inverse_root - q, inverse_root / 2, inverse_root / 4

    def _initialize_logits(self, lag: Array) -> tuple[Array, Array]:
        lag = jnp.minimum(lag, 1e7)
        return lag, jnp.log(Tsallis().weights(1.5 * lag).q)
