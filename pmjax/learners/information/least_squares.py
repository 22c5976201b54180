"""Online least squares for θ. It is in float64, because one round changes the estimate by a fraction of about 1/t."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pmjax.core.learner import Observation
from pmjax.core.randomness import Now
from pmjax.core.types import ActionVector, HostOrDeviceArray, Index, Scalar
from pmjax.learners.context_normalizer import OUTLIER_WEIGHT, ContextNormalizer, read_context
from pmjax.learners.information.large_losses import LargeLossMonitor
from pmjax.learners.information.model import FLAT_PRIOR_STD, RegressionModel
from pmjax.learners.kalman import apply_measurement

_MAX_UNROLLED_READINGS = 2
_UNOBSERVED_NORM_FACTOR = 100  # bounds θ in an unobserved direction, as a multiple of the estimate's largest entry


class ConfidenceEllipsoid(NamedTuple):
    """The estimate of this round's θ, in the model's r coordinates."""

    model: RegressionModel
    mean: Array  # [r]
    root: Array  # [r, N]: root @ root.T is V⁻¹

    @property
    def losses(self) -> ActionVector:
        return jnp.dot(self.model.loss_gradients, self.mean) + self.model.center_losses

    @property
    def is_pareto(self) -> HostOrDeviceArray:
        return self.model.is_pareto

    @property
    def prior_bias(self) -> Scalar | float:
        """The radius that covers the bias λ V⁻¹ θ of a flat prior. It matters only if the noise is tiny."""
        if self.model.max_gaps is not None and not len(self.model.context_zeros):
            return 0.0
        norm_bound = _UNOBSERVED_NORM_FACTOR * jnp.abs(self.mean).max()
        unobserved_fraction = jnp.minimum(jnp.abs(self.root).max() / FLAT_PRIOR_STD * len(self.mean), 1)
        return norm_bound / FLAT_PRIOR_STD * unobserved_fraction

    def get_max_gaps(self, leader: Index) -> Array:
        """Return the most by which the loss of `leader` can exceed each action's, over the whole domain."""
        return jnp.array(jnp.inf) if self.model.max_gaps is None else self.model.max_gaps[leader]

    def compute_widths(self, leader: Index) -> ActionVector:
        """Return ‖L_a - L_leader‖ under V⁻¹, in float32."""
        whitened = self.model.loss_gradients @ self.root - self.model.loss_gradients[leader] @ self.root
        return jnp.sqrt(jnp.float32((whitened**2).sum(axis=1)))

    def compute_directed_information(self, leader: Index, challenger: Index) -> ActionVector:
        """Return ‖M_a V⁻¹ (L_challenger - L_leader)‖²."""
        difference = self.model.loss_gradients[challenger] - self.model.loss_gradients[leader]
        direction = self.root @ (difference @ self.root)
        return ((self.model.rows @ direction) ** 2).sum(axis=1)

    def compute_pairwise_widths(self) -> Array:
        """Return ‖L_a - L_b‖ under V⁻¹, [k, k]."""
        whitened = self.model.loss_gradients @ self.root
        products = whitened @ whitened.T
        squared_norms = jnp.where(jnp.eye(len(products), dtype=bool), products, 0).sum(axis=1)
        return jnp.sqrt(jnp.maximum(squared_norms[:, None] + squared_norms - 2 * products, 0))

    def compute_information_gain(self) -> ActionVector:
        """Return log det(I + M_a V⁻¹ M_aᵀ)/2."""
        whitened = self.model.rows @ self.root
        identity = jnp.eye(self.model.rows.shape[1])
        factor = lax.linalg.cholesky(identity + jnp.einsum("aiN,ajN->aij", whitened, whitened))
        return jnp.log((factor * identity).sum(axis=2)).sum(axis=1)


class LeastSquaresState(NamedTuple):
    """For N = r (1 + D) coefficients: each coordinate's intercept, and its coefficient for each context feature."""

    mean: HostOrDeviceArray  # [N]
    root: HostOrDeviceArray  # [N, N]: root @ root.T is V⁻¹
    log_det: HostOrDeviceArray  # of V/λ; 0 unless `IDS.as_in_theory`
    normalizer: ContextNormalizer | None = None  # None without contexts, or to use them raw
    monitor: LargeLossMonitor | None = None  # None unless the model has clipped losses

    @classmethod
    def create(cls, model: RegressionModel, normalizes_contexts: bool) -> Self:
        feature_count = len(model.context_zeros)
        size = model.loss_gradients.shape[1] * (1 + feature_count)
        normalizer = ContextNormalizer.create(feature_count) if normalizes_contexts and feature_count else None
        monitor = None if model.large_losses is None else LargeLossMonitor.create(size)
        return cls(jnp.zeros(size), jnp.eye(size) * model.prior_std, jnp.zeros(()), normalizer, monitor)

    def observe_context(self, now: Now) -> LeastSquaresState:
        return self if self.normalizer is None else self._replace(normalizer=self.normalizer.observe_context(now))

    def _compute_features(self, now: Now) -> Array:
        if self.normalizer is None:
            return jnp.concatenate([jnp.ones(1), read_context(now)])
        return self.normalizer.compute_features(now)

    def compute_confidence_set(self, model: RegressionModel, now: Now) -> ConfidenceEllipsoid:
        """Return the estimate of θ at the context of `now`."""
        if now.context is None:
            return ConfidenceEllipsoid(model, jnp.asarray(self.mean), jnp.asarray(self.root))
        features = self._compute_features(now)
        shape = model.loss_gradients.shape[1], len(features)
        root = jnp.einsum("j,ijN->iN", features, self.root.reshape(*shape, -1))
        return ConfidenceEllipsoid(model, jnp.matmul(self.mean.reshape(shape), features), root)

    def add_observation(self, model: RegressionModel, observation: Observation) -> LeastSquaresState:
        """Return the state after `observation`, or the prior if the normalizer asks for a reset."""
        rows = model.rows[observation.action]
        readings = model.compute_readings(observation)
        if observation.now.context is not None:
            rows = (rows[:, :, None] * self._compute_features(observation.now)).reshape(len(rows), -1)
        if self.normalizer is not None:
            root_weight = jnp.where(self.normalizer.has_outlier(observation.now), OUTLIER_WEIGHT**0.5, 1)
            rows = root_weight * rows
            readings = root_weight * readings

        def add_reading(index: Index | int, estimate: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            mean, root, growth = apply_measurement(*estimate[:2], rows[index], readings[index])
            return mean, root, estimate[2] + jnp.log(growth)

        estimate = jnp.asarray(self.mean), jnp.asarray(self.root), jnp.asarray(self.log_det)
        if len(rows) > _MAX_UNROLLED_READINGS:
            estimate = lax.fori_loop(0, len(rows), add_reading, estimate)
        else:
            for index in range(len(rows)):
                estimate = add_reading(index, estimate)
        monitor = None if self.monitor is None else self.monitor.add_residuals(rows, readings - rows @ self.mean)
        state = LeastSquaresState(*estimate, None, monitor)
        if self.normalizer is not None:
            prior = LeastSquaresState.create(model, normalizes_contexts=False)
            needs_reset = self.normalizer.needs_reset
            state = jax.tree.map(lambda initial, new: jnp.where(needs_reset, initial, new), prior, state)
        return state._replace(normalizer=self.normalizer)

    def read_version_1(self, leaves: Iterator[np.ndarray]) -> LeastSquaresState:
        """Read a version 1 state, which divided each feature by its first nonzero magnitude (0 until there was one)."""
        mean, root, log_det, units = (next(leaves) for _ in range(4))
        state = self._replace(mean=mean, root=root, log_det=log_det)
        if self.normalizer is None and self.monitor is None:
            return state
        inverse_root = np.linalg.inv(root)
        gram = inverse_root.T @ inverse_root
        if self.monitor is not None:
            state = state._replace(monitor=self.monitor._replace(residual_gram=gram))  # assumes residuals of size 1
        if self.normalizer is None:
            return state
        coefficient_shape = mean.reshape(-1, 1 + len(units)).shape
        feature_gram = np.einsum("rirj->ij", gram.reshape(*coefficient_shape, *coefficient_shape))
        units = np.where(units > 0, units, np.inf)
        return state._replace(normalizer=ContextNormalizer.from_gram_matrix(feature_gram, np.zeros(len(units)), units))
