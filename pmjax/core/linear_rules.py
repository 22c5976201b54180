"""The models of games whose outcome is a vector."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pmjax.core.pytree_dataclass import Float64Data, static
from pmjax.core.randomness import Now, sample_categorical
from pmjax.core.rules import Outcome, Rules
from pmjax.core.types import ActionVector, BoolScalar, Index, RandomBits, Scalar

# XORed into the key, to make these draws independent of all others.
_COIN_KEY = np.uint32(0x85EBCA6B)
_NOISE_KEY = np.uint32(0xC2B2AE35)

_DOMAIN_TOLERANCE = 1e-5
_SUM_TOLERANCE = 1e-3


class VectorOutcome(NamedTuple):
    """The outcome of a linear game.

    Attributes:
        mean: [d]. Without `coins` it is the outcome itself.
        coins: the random source of independent Bernoulli entries with that mean, which are sampled on demand.
        residual: [d], the float64 mean minus `mean`, if the game `needs_float64`.
    """

    mean: Array
    coins: Now | None = None
    residual: Array | None = None

    def sample_entries(self) -> Array:
        """Return the outcome, [d]."""
        if self.coins is None:
            return self.mean
        size = len(self.mean)
        bits = jnp.concatenate(self.coins.random_bits(0, np.arange((size + 1) // 2)))
        return _sample_bernoulli(bits[:size], self.mean)

    def sample_entry(self, index: Index) -> Array:
        """Return `entries()[index]` in constant time."""
        if self.coins is None:
            return self.mean[index]
        half_size = (len(self.mean) + 1) // 2
        is_first_half = index < half_size
        words = self.coins.random_bits(0, jnp.where(is_first_half, index, index - half_size))
        return _sample_bernoulli(jnp.where(is_first_half, *words), self.mean[index])

    def compute_joint_log_probability(self, other_mean: Array) -> Scalar:
        """Return log P of the entries that the same `coins` give under both `mean` and `other_mean`, [d].

        An entry is 1 if its uniform variate is below the mean, so the two entries confine the variate to an interval.
        """
        means = jnp.stack([self.mean, other_mean])
        is_one = jnp.stack([self.sample_entries(), self._replace(mean=other_mean).sample_entries()]) > 0
        upper_bound = jnp.where(is_one, means, 1).min(axis=0)
        lower_bound = jnp.where(is_one, 0, means).max(axis=0)
        return jnp.log(upper_bound - lower_bound).sum()


def _sample_bernoulli(bits: Array, probability: Array) -> Array:
    return ((bits >> 1).astype(jnp.float32) * (2.0**-31 - 2.0**-55) < probability).astype(jnp.float32)


def _compute_bernoulli_log_probability(values: Array, probability: Array) -> Array:
    return jnp.log(jnp.where(values > 0, probability, 1 - probability))


def _is_in_unit_interval(values: Array) -> BoolScalar:
    return (jnp.abs(values - 0.5) <= 0.5 + _DOMAIN_TOLERANCE).all()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class LinearRules(Rules):
    """The model of a `LinearGame`, with its `observations` [k, m, d], `sigma` and `noise`.

    Attributes:
        needs_float64: whether float32 would merge a feature's values, as it does those of Unix times. The products
            with θ then use `float64_rules`, and only their results are rounded to float32.
    """

    observations: Any = None
    sigma: Any = None
    float64_rules: Float64Data | None = None
    needs_float64: bool = static(False)
    noise: str = static("coins")
    domain: str = static("box")

    def scale_losses(self) -> Self:
        rules = super().scale_losses()
        return replace(rules, float64_rules=Float64Data(rules)) if self.needs_float64 else rules

    @property
    def has_noiseless_observations(self) -> bool:
        return self.noise == "gaussian" and self.sigma == 0

    def compute_residual(self, mean: Array) -> Array | None:
        if not self.needs_float64:
            return None
        mean = lax.stop_gradient(mean)
        return mean - lax.optimization_barrier(mean.astype(jnp.float32))  # else XLA may cancel the two casts

    def compute_expected_losses(self, mean: Array, residual: Array | None = None) -> ActionVector:
        def compute_losses(rules: LinearRules, theta: Array) -> ActionVector:
            losses = theta @ rules.excess_loss.T
            if not self.needs_float64:
                return losses
            return losses - lax.stop_gradient(losses.min(axis=-1, keepdims=True))

        return self._apply_to_theta(compute_losses, mean, residual)

    def sample_outcome(
        self, mean: Array, loss: ActionVector, now: Now, bits: RandomBits, residual: Array | None = None
    ) -> Outcome:
        if self.noise == "categorical":
            index, is_valid = sample_categorical(bits, mean)
            x = self.make_vector(jax.nn.one_hot(index, len(mean)))
            return Outcome(x, loss, mean, jnp.log(mean[index] / mean.sum()), mean, is_valid)
        x = self.make_vector(mean, residual)
        is_valid = jnp.isfinite(mean).all() if self.domain == "space" else _is_in_unit_interval(mean)
        if self.domain == "simplex":
            is_valid &= jnp.abs(mean.sum() - 1) < _SUM_TOLERANCE
        if self.noise == "coins":
            x = self.make_vector(mean)._replace(coins=Now(now.t, now.run, now.key ^ _COIN_KEY))
            log_probability = _compute_bernoulli_log_probability(x.sample_entries(), mean).sum()
            return Outcome(x, loss, mean, log_probability, jnp.append(mean, 1 - mean), is_valid)
        if self.noise == "bernoulli":
            means = self._apply_to_theta(lambda rules, theta: rules.observations @ theta, mean, residual)
            return Outcome(x, loss, mean, 0.0, jnp.append(means, 1 - means), is_valid & _is_in_unit_interval(means))
        return Outcome(x, loss, mean, is_valid=is_valid)

    def make_vector(self, mean: Array, residual: Array | None = None) -> VectorOutcome:
        """Return the deterministic outcome `mean`. It has a residual exactly if the game `needs_float64`."""
        if not self.needs_float64:
            return VectorOutcome(mean)
        return VectorOutcome(mean, residual=jnp.zeros_like(mean) if residual is None else residual)

    def replay_outcome(self, recorded: Array, residual: Array | None = None) -> Outcome:
        return Outcome(self.make_vector(recorded, residual), self.compute_expected_losses(recorded, residual), recorded)

    def sample_feedback(self, action: Index, x: VectorOutcome, now: Now) -> Array:
        # Gradients account for the symbol by its score, so it has no pathwise derivative.
        symbol_mean = lax.stop_gradient(self._compute_symbol_mean(action, x))
        if self.noise == "bernoulli":
            return VectorOutcome(symbol_mean, now._replace(key=now.key ^ _NOISE_KEY)).sample_entries()
        return self._add_gaussian_noise(symbol_mean, now)

    def compute_symbol_residual(self, action: Index, x: VectorOutcome, now: Now, symbol: Array) -> Array | None:
        if not self.needs_float64 or self.noise == "bernoulli":
            return None
        error = self._apply_to_theta(
            lambda rules, theta: rules.observations[action] @ theta - symbol, x.sample_entries(), x.residual
        )
        return self._add_gaussian_noise(lax.stop_gradient(error), now)

    def compute_realized_losses(self, x: VectorOutcome) -> ActionVector:
        return self.compute_expected_losses(x.sample_entries(), x.residual)

    def compute_action_loss(self, loss_matrix: Array, action: Index, outcome: Array) -> Scalar:
        return loss_matrix[action] @ outcome.astype(loss_matrix.dtype)

    def materialize_outcome(self, x: VectorOutcome) -> Array:
        return x.sample_entries()

    def get_outcome_residual(self, x: VectorOutcome) -> Array | None:
        return x.residual

    def select_x(self, condition: BoolScalar, on_true: VectorOutcome, on_false: VectorOutcome) -> VectorOutcome:
        options = [on_true, on_false]
        if (on_true.coins is None) != (on_false.coins is None):
            options = [x._replace(mean=x.sample_entries(), coins=None) for x in options]
        return super().select_x(condition, *options)

    def compute_replacement_cost(self, first: Array, second: Array, residual: Array | None = None) -> Array:
        """Return max_a |loss[a] @ (first - second + residual)| / scale, the cost of replacing an outcome by another."""

        def compute_cost(rules: LinearRules, difference: Array) -> Scalar:
            return jnp.abs(rules.loss @ difference).max() / rules.scale

        return self._apply_to_theta(compute_cost, first - second, residual)

    def compute_noise_log_probability(self, action: Index, x: VectorOutcome, symbol: Array) -> Scalar:
        symbol_mean = self._compute_symbol_mean(action, x)
        if self.noise == "gaussian":
            # Without noise the symbol has no density. Estimators reject a θ that moves it.
            return -0.5 * (((symbol - symbol_mean) / jnp.where(self.sigma > 0, self.sigma, 1)) ** 2).sum()
        if self.noise == "bernoulli":
            return _compute_bernoulli_log_probability(symbol, symbol_mean).sum()
        return jnp.float32(0)

    def compute_revealed_log_probability(self, action: Index, outcome: Outcome, symbol: Array) -> Scalar:
        observation_matrix = self.observations[action]
        if self.noise == "coins":
            is_read = (observation_matrix != 0).any(axis=0)
            return is_read @ self._compute_coin_log_probabilities(outcome)
        if self.noise == "categorical":
            sampled_column = observation_matrix[:, outcome.x.mean.argmax()]
            is_consistent = (sampled_column == observation_matrix.T).all(axis=1)
            return jnp.log(is_consistent @ outcome.mean / outcome.mean.sum())
        return self.compute_noise_log_probability(action, outcome.x, symbol)

    def _add_gaussian_noise(self, values: Array, now: Now) -> Array:
        if self.noise != "gaussian":
            return values
        return values + self.sigma * now._replace(key=now.key ^ _NOISE_KEY).normal(values.shape, stream=0)

    def _compute_coin_log_probabilities(self, outcome: Outcome) -> Array:
        """Return log P of each entry of the outcome, [d]. For a replayed outcome it is a finite constant."""
        return _compute_bernoulli_log_probability(outcome.x.sample_entries(), outcome.mean)

    def _compute_symbol_mean(self, action: Index, x: VectorOutcome) -> Array:
        return self._apply_to_theta(
            lambda rules, theta: rules.observations[action] @ theta, x.sample_entries(), x.residual
        )

    def _apply_to_theta(
        self, function: Callable[[LinearRules, Array], Array], theta: Array, residual: Array | None
    ) -> Array:
        """Return `function(rules, theta)` with the dtype of `theta`, computed in float64 if the game needs it."""
        if self.float64_rules is None:
            return function(self, theta)
        with jax.enable_x64(True):
            float64_theta = theta.astype(jnp.float64) + (0 if residual is None else residual)
            return function(self.float64_rules.value, float64_theta).astype(theta.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class GraphRules(LinearRules):
    """The model of a game of arms. `loss` is the identity, so no round multiplies by it.

    Attributes:
        adjacency: [k, k], 1 where playing the row's arm reveals the column's. None for a plain bandit.
    """

    adjacency: Any = None

    def compute_expected_losses(self, mean: Array, residual: Array | None = None) -> ActionVector:
        return mean

    def sample_feedback(self, action: Index, x: VectorOutcome, now: Now) -> Array:
        return x.sample_entry(action)[None] if self.adjacency is None else self.adjacency[action] * x.sample_entries()

    def compute_action_loss(self, loss_matrix: Array, action: Index, outcome: Array) -> Scalar:
        return outcome[action]

    def compute_replacement_cost(self, first: Array, second: Array, residual: Array | None = None) -> Array:
        return jnp.abs(first - second).max()

    def compute_noise_log_probability(self, action: Index, x: VectorOutcome, symbol: Array) -> Scalar:
        return jnp.float32(0)

    def compute_revealed_log_probability(self, action: Index, outcome: Outcome, symbol: Array) -> Scalar:
        if self.adjacency is None:
            return _compute_bernoulli_log_probability(symbol[0], outcome.mean[action])
        return self.adjacency[action] @ self._compute_coin_log_probabilities(outcome)
