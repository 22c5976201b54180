"""Online ridge regression of each action's symbols on the context. Call the methods with x64 enabled.

P_a, the inverse of action a's regularised Gram matrix, is stored as a square root in float64 (Potter's update). It
therefore stays positive definite, and loses half as many digits to collinear columns as P_a itself would.

Shapes: A actions that emit more than one symbol, m symbols and F features.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.learner import DelayedObservation, Observation
from pmjax.core.padding import PaddedAxis, Padding, pad_array
from pmjax.core.randomness import Now
from pmjax.core.types import Constant, HostOrDeviceArray
from pmjax.games.game import Game
from pmjax.learners.context_normalizer import OUTLIER_WEIGHT, ContextNormalizer
from pmjax.util.validation import check_limit

MAX_STATE_SIZE = 2**20  # numbers in the regressions of one run

_MAX_LEVERAGE_CAP = 1e12  # one round then costs a square root at most six digits
_LEVERAGE_CAP_GROWTH = 4


class Forecast(NamedTuple):
    """The regressions' output for one feature vector x."""

    symbol_probabilities: Array  # [A, m]: f_a
    whitened_features: Array  # [A, F]: R_aᵀ x
    variances: Array  # [A]: xᵀ P_a x


class RidgeState(NamedTuple):
    """The regressions. Without a `normalizer`, the features are the raw context and every round has weight 1."""

    roots: HostOrDeviceArray  # [A, F, F]: R_a, where P_a = R_a R_aᵀ
    weights: HostOrDeviceArray  # [A, m, F]
    normalizer: ContextNormalizer | None = None
    leverage_caps: HostOrDeviceArray | None = None  # [A]: c_a, with a normalizer

    def compute_forecast(self, now: Now) -> tuple[RidgeState, Forecast]:
        """Return the state whose normalizer has observed the context of `now`, and the forecast for that context."""
        state = self if self.normalizer is None else self._replace(normalizer=self.normalizer.observe_context(now))
        return state, state.evaluate_regressions(now)

    def evaluate_regressions(self, now: Now) -> Forecast:
        """Return the forecast for the context of `now`, which the normalizer has already observed."""
        features = jnp.asarray(now.context, float) if self.normalizer is None else self.normalizer.compute_features(now)
        whitened = (self.roots * features[:, None]).sum(axis=1)  # `@` would transpose the state
        probabilities = (self.weights * features).sum(axis=2)
        return Forecast(probabilities, whitened, (whitened**2).sum(axis=1))

    def read_version_1(self, leaves: Iterator[np.ndarray]) -> RidgeState:
        """Read a version 1 state, whose origin was the median of the first three contexts and whose unit was fixed."""
        roots = next(leaves)
        weights = next(leaves)
        if self.normalizer is None:
            return RidgeState(roots, weights)
        origin = np.median(next(leaves).astype(float), axis=0)
        unit = next(leaves)
        inverse_roots = np.linalg.inv(roots)
        gram = np.einsum("aij,aik->jk", inverse_roots, inverse_roots)
        return RidgeState(roots, weights, ContextNormalizer.from_gram_matrix(gram, origin, unit), next(leaves))


class RidgeModel(NamedTuple):
    """The constant part of the regressions for one game."""

    actions: HostOrDeviceArray  # int [A]
    prior_weights: HostOrDeviceArray  # [A, m, F]

    @classmethod
    def from_game(cls, game: Game, is_normalized: bool, learner_name: str) -> Self:
        """Return the model. With normalisation, the intercept starts at the uniform distribution on the symbols."""
        actions = np.flatnonzero(game.signal.any(axis=1))
        feature_count = game.n_features + int(is_normalized)
        check_limit(
            len(actions) * feature_count * (feature_count + game.n_symbols),
            MAX_STATE_SIZE,
            "informative actions × features × (features + symbols)",
            "Use fewer features, or a smaller game.",
            learner_name,
        )
        has_symbol = game.signal_matrix[actions].any(axis=2)
        prior_weights = np.zeros((*has_symbol.shape, feature_count))
        if is_normalized:
            prior_weights[..., 0] = has_symbol / has_symbol.sum(axis=1, keepdims=True)
        return cls(actions.astype(np.int32), prior_weights)

    def get_regression_axis(self, padding: Padding) -> PaddedAxis:
        return PaddedAxis.for_random_draws(len(self.actions), padding.actions.size)

    def pad_shapes(self, padding: Padding) -> RidgeModel:
        """Return the model with k regressions. A padded one belongs to no action, so it is never updated."""
        regressions = self.get_regression_axis(padding)
        actions = pad_array(padding.actions.indices[self.actions].astype(np.int32), regressions, fill=-1)
        return RidgeModel(actions, pad_array(self.prior_weights, regressions, padding.symbol_count))

    def create_state(self, prior_variance: Constant, is_normalized: bool) -> RidgeState:
        """Return the state before any round, in which P_a = `prior_variance` × I."""
        action_count, _, feature_count = self.prior_weights.shape
        root = jnp.sqrt(jnp.asarray(prior_variance, float)) * jnp.eye(feature_count)
        state = RidgeState(jnp.tile(root, (action_count, 1, 1)), jnp.asarray(self.prior_weights))
        if not is_normalized:
            return state
        return state._replace(
            normalizer=ContextNormalizer.create(feature_count - 1), leverage_caps=jnp.ones(action_count)
        )

    def update_state(
        self, state: RidgeState, forecast: Forecast, observation: Observation, prior: RidgeState
    ) -> RidgeState:
        """Return the state after `observation`, or the regressions of `prior` if the normalizer asks for a reset.

        With a normalizer, a round has the weight min(1, c_a/xᵀ P_a x), which bounds its leverage. c_a then moves to
        xᵀ P_a x, but stays at least 1 and at most quadruples. A round is skipped if its symbol was forecast with a
        probability above 1 + sqrt(xᵀ P_a x), because it would only flatten the fitted line.
        """
        if isinstance(observation, DelayedObservation):  # the regressions have changed since `forecast` was computed
            forecast = state.evaluate_regressions(observation.now)
        probabilities, _, variances = forecast
        is_updated = self.actions == observation.action
        is_observed = jnp.arange(probabilities.shape[1]) == observation.symbol
        residuals = is_observed - probabilities
        if state.normalizer is None or state.leverage_caps is None:
            return RidgeState(*_apply_potter_update(state, forecast, residuals, is_updated, jnp.ones(())))

        is_updated &= jnp.where(is_observed, probabilities, 0).sum(axis=1) <= 1 + jnp.sqrt(variances)
        min_noise = jnp.where(state.normalizer.has_outlier(observation.now), 1 / OUTLIER_WEIGHT, 1)
        noise = jnp.maximum(min_noise, variances / state.leverage_caps)
        roots, weights = _apply_potter_update(state, forecast, residuals, is_updated, noise)
        max_caps = jnp.minimum(_LEVERAGE_CAP_GROWTH * state.leverage_caps, _MAX_LEVERAGE_CAP)
        caps = jnp.where(is_updated, jnp.clip(variances, 1, max_caps), state.leverage_caps)
        needs_reset = state.normalizer.needs_reset
        return RidgeState(
            jnp.where(needs_reset, prior.roots, roots),
            jnp.where(needs_reset, prior.weights, weights),
            state.normalizer,
            jnp.where(needs_reset, 1, caps),
        )


def _apply_potter_update(
    state: RidgeState, forecast: Forecast, residuals: Array, is_updated: Array, noise: Array
) -> tuple[HostOrDeviceArray, HostOrDeviceArray]:
    """Return the roots and weights after one measurement of variance `noise`, for the actions in `is_updated` [A]."""
    # With s = Rᵀx and v = noise + sᵀs:  w += R s · residual/v,  R -= R s sᵀ/(v + sqrt(v · noise)).
    whitened = forecast.whitened_features
    total_variance = noise + forecast.variances
    gain = (state.roots * whitened[:, None]).sum(axis=2)
    weight_steps = jnp.where(is_updated, 1 / total_variance, 0)[:, None] * residuals
    root_step = 1 / (total_variance + jnp.sqrt(total_variance) * jnp.sqrt(noise))
    root_steps = jnp.where(is_updated, root_step, 0)[:, None] * whitened
    roots = state.roots - gain[:, :, None] * root_steps[:, None]
    return roots, state.weights + weight_steps[:, :, None] * gain[:, None]
