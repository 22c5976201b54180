"""Explorers that mix q with the uniform distribution, and use a fixed estimator.

TIH23 is Tsuchiya, Ito and Honda (ALT 2023).
"""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from pmjax.core.action_groups import expand_to_actions
from pmjax.core.padding import Padding, pad_array, pad_tree
from pmjax.core.summation import RunningSum
from pmjax.core.types import ActionVector, Constant, HostOrDeviceArray, Index, ParetoVector, Scalar
from pmjax.ftrl.components import Explorer, Leader, Play, ScaledGame, Sizes
from pmjax.ftrl.estimators import AffineEstimator, FixedEstimator
from pmjax.ftrl.online_normalizer import OnlineNormalizer
from pmjax.games.base import AnyGame
from pmjax.util.validation import check_number

_MIN_WEIGHT_NORM = 1e-6  # of an estimator whose unit is learnt, so that its squares do not underflow in float32


class MixingData(NamedTuple):
    pareto: HostOrDeviceArray  # [k, K]
    estimator: FixedEstimator
    c_g: Constant
    feed_exp3_c: Constant  # (max(1, max|G|) sqrt(e - 2))^(2/3)
    sizes: Sizes
    uniform: HostOrDeviceArray  # [k]: the uniform distribution on the actions

    @classmethod
    def from_game(cls, scaled: ScaledGame) -> Self:
        """Return the data. An affine estimator without `magnitudes` is scaled up to a norm of `_MIN_WEIGHT_NORM`."""
        estimator = scaled.fixed
        if isinstance(estimator, AffineEstimator) and estimator.magnitudes is None:
            magnification = max(1, _MIN_WEIGHT_NORM / np.abs(estimator.weights).max())
            estimator = estimator._replace(weights=magnification * estimator.weights)
        feed_exp3_c = (max(1, estimator.max_norm) * math.sqrt(math.e - 2)) ** (2 / 3)
        k = scaled.game.n_actions
        return cls(scaled.pareto, estimator, scaled.c_g, feed_exp3_c, scaled.sizes, np.full(k, 1 / k))

    def pad_shapes(self, padding: Padding) -> Self:
        return self._replace(
            pareto=pad_array(self.pareto, padding.actions, padding.leaders),
            estimator=pad_tree(self.estimator, padding),
            uniform=pad_array(self.uniform, padding.actions),
        )

    def mix_with_uniform(self, q: ParetoVector, gamma: Scalar) -> ActionVector:
        """Return (1 - γ) q + γ/k."""
        return (1 - gamma) * expand_to_actions(self.pareto, q) + gamma * self.uniform

    def resolve_c1(self, c1: Constant | str) -> Constant:
        """Return `c1`, or for "theory" the value in the theorem for Algorithm 2 of TIH23."""
        if not isinstance(c1, str):
            return c1
        log_horizon = jnp.log(self.sizes.horizon)
        log_leaders = jnp.log(self.sizes.n_leaders)
        theory_c1 = jnp.cbrt(self.c_g**2 * log_horizon * (log_leaders + log_horizon))
        return jnp.maximum(theory_c1, jnp.maximum(1, log_leaders))


class MixingState(NamedTuple):
    normalizer: OnlineNormalizer | None  # None unless θ is unbounded
    b_sum: Any = None  # in `Mixing`, the RunningSum of b = 1 - max q


class UniformMixingExplorer(Explorer):
    """Base class of the explorers in this module. A subclass implements `plan`, which chooses γ."""

    def plays(self, game: AnyGame) -> bool:
        return True

    def setup(self, scaled: ScaledGame) -> MixingData:
        return MixingData.from_game(scaled)

    def init(self, data: MixingData) -> MixingState:
        if isinstance(data.estimator, AffineEstimator) and data.estimator.magnitudes is None:
            return MixingState(OnlineNormalizer.make_empty(data.estimator))
        return MixingState(None)

    def estimate(self, data: MixingData, state: MixingState, action: Index, symbol: Index) -> ParetoVector:
        if state.normalizer is None:
            return data.estimator(action, symbol)
        return state.normalizer.estimate_losses(data.estimator, action, symbol)

    def observe(self, data: MixingData, state: MixingState, action: Index, symbol: Index) -> MixingState:
        if state.normalizer is None:
            return state
        return state._replace(normalizer=state.normalizer.add_observation(data.estimator, action, symbol))

    def unit(self, data: MixingData, state: MixingState) -> Scalar | float:
        return 1.0 if state.normalizer is None else state.normalizer.unit


def _make_play(
    data: MixingData, state: MixingState, q: ParetoVector, gamma: Scalar, cost: Scalar
) -> tuple[MixingState, Play]:
    """Return the result of `plan` for the mixing weight `gamma`."""
    p = data.mix_with_uniform(q, gamma)
    if state.normalizer is not None:
        state = state._replace(normalizer=state.normalizer._replace(p=p))
    return state, Play(p, cost, {"gamma": gamma})


class Mixing(UniformMixingExplorer):
    """p = (1 - γ) q + γ/k, with γ = min(1, γ' + c_G/(2β)) and γ' = c1 b/(4 (c1 + (Σ b)^(1/3))).  TIH23, Algorithm 2.

    b is 1 - max q. The cost b/γ' is computed in a form that is defined even if q rounds to a vertex.

    It plays every observable linear game, with all its actions. G is then the least-squares estimator or, in a
    feedback graph, an arm's loss minus 1/2, divided by the number of arms that observe it. If θ is unbounded, G is 0
    until each action has been played. It is then centred on each action's mean observation, and the unit of loss is
    learnt so that c_G is about 4. The regret thus does not depend on the offsets or the units of θ, the features or the
    noise. Observations are float32, so an offset that they share must be below about 10⁵ times the gaps. No theorem
    covers linear games.

    >>> Mixing(c1=2), Mixing(c1="theory")
    (Mixing(c1=2), Mixing(c1='theory'))
    """

    c1: float | str = 4.0

    is_builtin = True
    continuous = True

    def validate(self) -> None:
        check_number("c1", self.c1, 1, allowed_values=("theory",))

    def init(self, data: MixingData) -> MixingState:
        return super().init(data)._replace(b_sum=RunningSum.of(0))

    def plan(self, data: MixingData, state: MixingState, leader: Leader) -> tuple[MixingState, Play]:
        b_sum = state.b_sum.add(leader.weights.doubt)
        cube_root = jnp.exp(jnp.log(b_sum.total) * (1 / 3))  # XLA does not vectorise cbrt
        cost = 4 + (4 / data.resolve_c1(self.c1)) * cube_root
        gamma = jnp.minimum(1, leader.weights.doubt / cost + (data.c_g / 2) * (1 / leader.beta))
        return _make_play(data, state._replace(b_sum=b_sum), leader.weights.q, gamma, cost)


class ScheduledMixing(UniformMixingExplorer):
    """p = (1 - γ_t) q + γ_t/k, with a fixed `gamma` or FeedExp3's γ_t = min(1, C (k² log k/t)^(1/3)). The cost is γ_t.

    It plays linear games as `Mixing` does.

    >>> ScheduledMixing(gamma=0.1)
    ScheduledMixing(gamma=0.1)
    """

    gamma: float | None = None

    is_builtin = True
    continuous = True

    def validate(self) -> None:
        check_number("gamma", self.gamma, maximum=1, strict=True, allowed_values=(None,))

    def plan(self, data: MixingData, state: MixingState, leader: Leader) -> tuple[MixingState, Play]:
        k = data.sizes.n_actions
        t = leader.now.t.astype(jnp.float32) + 1
        scheduled_gamma = jnp.minimum(1, data.feed_exp3_c * (k**2 * jnp.log(k) / t) ** (1 / 3))
        gamma = scheduled_gamma if self.gamma is None else jnp.asarray(self.gamma)
        return _make_play(data, state, leader.weights.q, gamma, cost=gamma)
