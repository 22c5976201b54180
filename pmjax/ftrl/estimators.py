"""A game's fixed unbiased loss estimator G(action, symbol), with one representation for each kind of feedback."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.padding import Padding, pad_array
from pmjax.core.types import HostOrDeviceArray, Index, ParetoVector
from pmjax.games.analysis import analyze
from pmjax.games.conditioning import compute_parameter_basis
from pmjax.games.linear import LinearGame

# c_G in the unit that `OnlineNormalizer` learns. It is typical of the finite games on which the rates were tuned.
NORMALIZED_C_G = 4.0


class TableEstimator(NamedTuple):
    """The estimator of a finite game."""

    table: HostOrDeviceArray  # [k, m, K]

    def __call__(self, action: Index, symbol: Index) -> ParetoVector:
        return jnp.asarray(self.table)[action, symbol]

    @property
    def max_norm(self) -> float:
        return float(np.abs(self.table).max())

    def pad_shapes(self, padding: Padding) -> TableEstimator:
        return TableEstimator(pad_array(self.table, padding.actions, padding.symbol_count, padding.leaders))


class GraphEstimator(NamedTuple):
    """The estimator of a feedback graph: an arm's loss minus 1/2, divided by the number of arms that observe it."""

    shares: HostOrDeviceArray  # [k, k]

    def __call__(self, action: Index, symbol: Array) -> ParetoVector:
        return jnp.asarray(self.shares)[action] * (symbol - 0.5)

    @property
    def max_norm(self) -> float:
        return float(self.shares.max() / 2)


class AffineEstimator(NamedTuple):
    """The estimator of a linear game: affine in the observed numbers, with weights of minimum 2-norm."""

    weights: HostOrDeviceArray  # [k, m, K]
    offset: HostOrDeviceArray  # [K]
    magnitudes: (
        HostOrDeviceArray | None
    )  # [k, m]: of the observations, plus one standard deviation; None if θ is unbounded

    def __call__(self, action: Index, symbol: Array) -> ParetoVector:
        return symbol @ jnp.asarray(self.weights)[action] + self.offset

    @property
    def max_norm(self) -> float:
        if self.magnitudes is None:
            return NORMALIZED_C_G / len(self.weights)
        return float((np.einsum("am,amb->ab", self.magnitudes, np.abs(self.weights)) + np.abs(self.offset)).max())


type FixedEstimator = TableEstimator | GraphEstimator | AffineEstimator


def make_fixed_estimator(game: Any, scale: float) -> FixedEstimator:
    """Return a G for which Σ_a E G(a, ·) is the leaders' losses over `scale`, plus a constant.

    `game` must be observable.
    """
    analysis = analyze(game)
    leaders = [group[0] for group in analysis.leaders]
    if game.is_finite:
        return TableEstimator(np.asarray(analysis.estimator)[..., leaders] / scale)
    if game.arms is not None and game.arms.adjacency is not None:
        return GraphEstimator(game.adjacency / (scale * game.adjacency.sum(axis=0)))
    return _make_affine_estimator(game, leaders, scale)


def _make_affine_estimator(game: LinearGame, leaders: list[int], scale: float) -> AffineEstimator:
    observations = game.observations.reshape(-1, game.dimension)
    losses = game.losses[leaders] - game.losses[leaders[0]]
    losses = (losses - losses.mean(axis=0)) / scale

    # `observations @ basis` has orthonormal columns, whatever the offsets and the units of the features.
    basis = compute_parameter_basis(game)
    weights = (observations @ basis) @ (losses @ basis).T
    offset = np.zeros(len(leaders))
    if game.domain == "simplex":  # the remainder is a multiple of Σ θ = 1
        offset = (losses - weights.T @ observations).mean(axis=1) / game.n_actions

    if game.domain == "space":
        magnitudes = None
    elif game.noise == "bernoulli":
        magnitudes = np.ones(game.observations.shape[:2])
    else:
        magnitudes = np.abs(game.observations).max(axis=2) + (game.sigma if game.noise == "gaussian" else 0)
    return AffineEstimator(weights.reshape(game.n_actions, -1, len(leaders)), offset, magnitudes)
