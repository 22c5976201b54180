"""Learning rates. Each computes β_t = 1/η_t, for losses in units of the learner's scale.

H is the regulariser's entropy ψ(vertex) - ψ(q). A barrier is infinite at a vertex, so its H is measured from the
distribution that gives 1e-9 to every other action: see `SeparableRegularizer`.

TIH23 is Tsuchiya, Ito and Honda (ALT 2023).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from pmjax.core.pytree_dataclass import static
from pmjax.core.randomness import Now
from pmjax.core.summation import RunningSum
from pmjax.core.types import Constant, Scalar
from pmjax.ftrl.components import Rate, ScaledGame, Sizes
from pmjax.ftrl.mixing import MixingData
from pmjax.ftrl.regularizers import Weights
from pmjax.games.analysis import analyze
from pmjax.util.validation import check_number


class AdaptiveRateState(NamedTuple):
    """The state of a rate whose β increases by a term divided by sqrt(`penalty`) in each round."""

    beta: RunningSum
    penalty: RunningSum


class FixedRate(Rate):
    """β_t = 1/η.

    >>> FixedRate(0.01)
    FixedRate(eta=0.01)
    """

    eta: float

    is_builtin = True
    continuous = True

    def validate(self) -> None:
        check_number("eta", self.eta, strict=True)

    def beta(self, data: Sizes, state: tuple[()], now: Now) -> Scalar:
        return 1 / jnp.asarray(self.eta)


class PowerRate(Rate):
    """β_t = β_1 t^power, with t counted from 1.

    >>> PowerRate(10, power=2 / 3).beta1
    10.0
    """

    beta1: float = 1.0
    power: float = static(default=0.5)

    is_builtin = True
    continuous = True

    def validate(self) -> None:
        check_number("beta1", self.beta1, strict=True)
        check_number("power", self.power)

    def beta(self, data: Sizes, state: tuple[()], now: Now) -> Scalar:
        return self.beta1 * (now.t.astype(jnp.float32) + 1) ** self.power


class EntropyRate(Rate):
    """β'_1 = c1,  β'_{t+1} = β'_t + c1/sqrt(1 + Σ_{s≤t} H(q_s)/log K),  β_t = max(B, β'_t).  TIH23, Algorithm 1.

    `BOBWLocal` describes the constants. For a barrier, H is the finite penalty that `SeparableRegularizer` defines.

    >>> EntropyRate(c1=2, B=10)
    EntropyRate(c1=2, B=10)
    """

    c1: float | str = 1.0
    B: float | None = None

    is_builtin = True
    continuous = True

    def validate(self) -> None:
        check_number("c1", self.c1, 1, allowed_values=("theory",))
        check_number("B", self.B, strict=True, allowed_values=(None,))

    def _resolve_c1(self, data: Sizes) -> Constant:
        k, leader_count, m, horizon = data
        theory_c1 = jnp.maximum(1, m * k**1.5 * jnp.sqrt(jnp.log(horizon) / jnp.log(leader_count)))
        return theory_c1 if isinstance(self.c1, str) else self.c1

    def init(self, data: Sizes) -> AdaptiveRateState:
        return AdaptiveRateState(RunningSum.of(self._resolve_c1(data)), RunningSum.of(1))

    def beta(self, data: Sizes, state: AdaptiveRateState, now: Now) -> Scalar:
        return jnp.maximum(2 * data.n_symbols * data.n_actions**2 if self.B is None else self.B, state.beta.total)

    def update(self, data: Sizes, state: AdaptiveRateState, weights: Weights, cost: Scalar) -> AdaptiveRateState:
        penalty = state.penalty.add(weights.entropy * (1 / jnp.log(data.n_leaders)))
        return AdaptiveRateState(state.beta.add(self._resolve_c1(data) * lax.rsqrt(penalty.total)), penalty)


class MixingRate(Rate):
    """β_{t+1} = β_t + c2 w_t/sqrt(c1 + Σ_{s<t} w_s H(q_{s+1})), from β_1 = max(c2, 2 c_G).  TIH23, Algorithm 2.

    w_t is the explorer's cost, which is b_t/γ'_t for `Mixing`. `BOBWGlobal` describes the constants. For a barrier,
    H is the finite penalty that `SeparableRegularizer` defines.

    >>> MixingRate(c2=1)
    MixingRate(c2=1)
    """

    c1: float | str = 4.0
    c2: float | str = 0.3

    is_builtin = True
    continuous = True

    def validate(self) -> None:
        check_number("c1", self.c1, 1, allowed_values=("theory",))
        check_number("c2", self.c2, strict=True, allowed_values=("theory",))

    def setup(self, scaled: ScaledGame) -> MixingData:
        return MixingData.from_game(scaled)

    def _resolve_c2(self, data: MixingData) -> Constant:
        return data.c_g * jnp.sqrt(jnp.log(data.sizes.horizon)) if isinstance(self.c2, str) else self.c2

    def init(self, data: MixingData) -> tuple[AdaptiveRateState, Scalar]:
        beta1 = jnp.maximum(self._resolve_c2(data), 2 * data.c_g)
        return AdaptiveRateState(RunningSum.of(beta1), RunningSum.of(data.resolve_c1(self.c1))), jnp.zeros(())

    def beta(self, data: MixingData, state: tuple[AdaptiveRateState, Scalar], now: Now) -> Scalar:
        return state[0].beta.total

    def update(
        self, data: MixingData, state: tuple[AdaptiveRateState, Scalar], weights: Weights, cost: Scalar
    ) -> tuple[AdaptiveRateState, Scalar]:
        (beta, penalty), previous_cost = state
        penalty = penalty.add(previous_cost * weights.entropy)
        beta = beta.add(self._resolve_c2(data) * cost * lax.rsqrt(penalty.total))
        return AdaptiveRateState(beta, penalty), cost


class MatchingRate(Rate):
    """β_{t+1}² = β_t² + 2 c V_t/H(q_t), so that the penalty (β_{t+1} - β_t) H matches the stability term V_t/β_t.

    This follows the stability-penalty matching of Ito, Tsuchiya and Honda (COLT 2024). V_t is the explorer's cost.
    `caution` × min(1, 2 - 2 max q_t)² is added to c: an adversary gains most from a fast rate while no action leads.
    For a barrier, H is the finite penalty that `SeparableRegularizer` defines.

    >>> MatchingRate(c=1, caution=0)
    MatchingRate(c=1, caution=0)
    """

    c: float = 0.25
    caution: float = 2.5
    beta1: float = 3.0

    is_builtin = True
    continuous = True

    def validate(self) -> None:
        check_number("c", self.c, strict=True)
        check_number("caution", self.caution)
        check_number("beta1", self.beta1, strict=True)

    def init(self, data: Sizes) -> RunningSum:
        return RunningSum.of(self.beta1**2)

    def beta(self, data: Sizes, state: RunningSum, now: Now) -> Scalar:
        return jnp.sqrt(state.total)

    def update(self, data: Sizes, state: RunningSum, weights: Weights, cost: Scalar) -> RunningSum:
        c = self.c + self.caution * jnp.minimum(2 * weights.doubt, 1) ** 2
        return state.add(2 * c * cost / (weights.entropy + 1e-6))


class ValueRate(Rate):
    """β_{t+1} = β_t + c V_t/sqrt(log K + Σ_{s≤t} V_s H(q_s)), for Shannon's H, which is too small to divide by.

    For a barrier, H is the finite penalty that `SeparableRegularizer` defines.

    >>> ValueRate(c=2)
    ValueRate(c=2)
    """

    c: float = 1.0
    beta1: float = 2.0

    is_builtin = True
    continuous = True

    def validate(self) -> None:
        check_number("c", self.c, strict=True)
        check_number("beta1", self.beta1, strict=True)

    def init(self, data: Sizes) -> AdaptiveRateState:
        return AdaptiveRateState(RunningSum.of(self.beta1), RunningSum.of(jnp.log(data.n_leaders)))

    def beta(self, data: Sizes, state: AdaptiveRateState, now: Now) -> Scalar:
        return state.beta.total

    def update(self, data: Sizes, state: AdaptiveRateState, weights: Weights, cost: Scalar) -> AdaptiveRateState:
        penalty = state.penalty.add(cost * weights.entropy)
        return AdaptiveRateState(state.beta.add(self.c * cost * lax.rsqrt(penalty.total)), penalty)


class RootRateData(NamedTuple):
    default_min_beta: Constant  # the default B
    n_actions: Constant


class RootRate(Rate):
    """β_t = max(B, sqrt((1 + Σ_{s<t} V_s)/log k)).  LS20, Algorithm 2. `ExpByOpt` describes B.

    >>> RootRate(B=10)
    RootRate(B=10)
    """

    B: float | None = None

    is_builtin = True
    continuous = True

    def validate(self) -> None:
        check_number("B", self.B, strict=True, allowed_values=(None,))

    def setup(self, scaled: ScaledGame) -> RootRateData:
        k, _, m, _ = scaled.sizes
        if analyze(scaled.game).game_class == "local":
            return RootRateData(2 * m * k**2, k)
        return RootRateData(max(1.0, 2 * k * scaled.fixed.max_norm) ** 2, k)

    def init(self, data: RootRateData) -> RunningSum:
        return RunningSum.of(1)

    def beta(self, data: RootRateData, state: RunningSum, now: Now) -> Scalar:
        min_beta = data.default_min_beta if self.B is None else self.B
        return jnp.maximum(min_beta, jnp.sqrt(state.total / jnp.log(data.n_actions)))

    def update(self, data: RootRateData, state: RunningSum, weights: Weights, cost: Scalar) -> RunningSum:
        return state.add(cost)
