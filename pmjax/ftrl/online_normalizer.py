"""Online centring and scaling of the loss estimates in a linear game whose θ is unbounded."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from pmjax.core.types import ActionVector, Index, ParetoVector, Scalar
from pmjax.ftrl.estimators import NORMALIZED_C_G, AffineEstimator, FixedEstimator


class OnlineNormalizer(NamedTuple):
    """Centres a linear estimator G on m_a, the mean of action a's observations:

        G(a, σ) - G(a, m_a) + p_a Σ_c G(c, m_c)

    This is unbiased if G is, and its variance does not depend on an offset of θ.
    """

    play_counts: ActionVector
    mean_observations: Array  # [k, m]: m
    mean_losses: ParetoVector  # Σ_c G(c, m_c)
    mean_squares: ActionVector  # the mean of max_b (G(a, σ) - G(a, m_a))²
    p: ActionVector

    @classmethod
    def make_empty(cls, estimator: AffineEstimator) -> Self:
        k, m, leader_count = estimator.weights.shape
        return cls(jnp.zeros(k), jnp.zeros((k, m)), jnp.zeros(leader_count), jnp.zeros(k), jnp.zeros(k))

    def estimate_losses(self, estimator: FixedEstimator, action: Index, symbol: Array) -> ParetoVector:
        """Return the centred estimate, or 0 until every action has been played."""
        residual = estimator(action, symbol - self.mean_observations[action])
        return jnp.where(self.play_counts.min() > 0, residual + self.p[action] * self.mean_losses, 0)

    def add_observation(self, estimator: FixedEstimator, action: Index, symbol: Array) -> OnlineNormalizer:
        is_played = jnp.where(jnp.arange(len(self.p)) == action, 1.0, 0.0)
        count = self.play_counts[action]
        mean = self.mean_observations[action]
        # The change after rounding, so that `mean_losses` stays consistent with means that have a large offset.
        mean_change = (mean + (symbol - mean) / (count + 1)) - mean
        square = (estimator(action, symbol - mean) ** 2).max()
        square_weight = jnp.where(count > 0, 1 / jnp.maximum(count, 1), 0)  # the first observation has no mean yet
        return self._replace(
            play_counts=self.play_counts + is_played,
            mean_observations=self.mean_observations + is_played[:, None] * mean_change,
            mean_losses=self.mean_losses + estimator(action, mean_change),
            mean_squares=self.mean_squares + is_played * square_weight * (square - self.mean_squares),
        )

    @property
    def unit(self) -> Scalar:
        """The unit of loss in which the root mean square of ŷ under uniform play is about `NORMALIZED_C_G`."""
        second_moment = len(self.p) * self.mean_squares.sum() + (self.mean_losses**2).max()
        return jnp.sqrt(second_moment + 1e-36) * (1 / NORMALIZED_C_G)
