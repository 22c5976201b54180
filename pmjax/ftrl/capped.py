"""An explorer that clips the loss estimates of another from above."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from pmjax.core.padding import Padding, pad_array, pad_tree
from pmjax.core.randomness import Now
from pmjax.core.types import ActionVector, HostOrDeviceArray, Index, ParetoVector, PyTree, Scalar
from pmjax.ftrl.components import ExplorerWrapper, Leader, Play, ScaledGame
from pmjax.games.base import AnyGame
from pmjax.util.validation import check_number


class CappedData(NamedTuple):
    inner: PyTree
    pareto: HostOrDeviceArray

    def pad_shapes(self, padding: Padding) -> CappedData:
        return CappedData(pad_tree(self.inner, padding), pad_array(self.pareto, padding.actions, padding.leaders))


class CappedState(NamedTuple):
    inner: PyTree
    p: ActionVector
    clip_bound: ParetoVector  # on ŷ = G/p


class Capped(ExplorerWrapper):
    """Clips each estimate ŷ_b at `cap` β/√q_b, where β/√q_b is b's lag under `Tsallis`, and at 4β + `reach` t.

    Without the first bound, one draw of a rare action can suppress an action for the rest of the run. Without the
    second, a few consecutive draws can. Clipping can only underestimate a loss.

    >>> from pmjax.ftrl import Mixing
    >>> Capped(Mixing(), cap=0.5)
    Capped(explorer=Mixing(), cap=0.5)
    """

    cap: float = 1.0
    reach: float = 0.03

    is_builtin = True

    @property
    def continuous(self) -> bool:  # type: ignore[override]
        return self.explorer.continuous

    def validate(self) -> None:
        super().validate()
        check_number("cap", self.cap, strict=True)
        check_number("reach", self.reach, strict=True)

    def plays(self, game: AnyGame) -> bool:
        return self.explorer.plays(game)

    def setup(self, scaled: ScaledGame) -> CappedData:
        return CappedData(self.explorer.setup(scaled), scaled.pareto)

    def init(self, data: CappedData) -> CappedState:
        action_count, leader_count = data.pareto.shape
        return CappedState(self.explorer.init(data.inner), jnp.zeros(action_count), jnp.zeros(leader_count))

    def plan(self, data: CappedData, state: CappedState, leader: Leader) -> tuple[CappedState, Play]:
        inner_state, play = self.explorer.plan(data.inner, state.inner, leader)
        lag = leader.beta * lax.rsqrt(jnp.maximum(leader.weights.q, 1e-30))
        clip_bound = jnp.minimum(self.cap * lag, 4 * leader.beta + self.reach * leader.now.t)
        return CappedState(inner_state, play.p, clip_bound), play

    def apply_propensity(self, data: CappedData, state: CappedState, action: Index, propensity: Scalar) -> CappedState:
        inner_state = self.explorer.apply_propensity(data.inner, state.inner, action, propensity)
        return state._replace(inner=inner_state, p=jnp.maximum(state.p, propensity))

    def estimate(self, data: CappedData, state: CappedState, action: Index, symbol: Index) -> ParetoVector:
        estimate = self.explorer.estimate(data.inner, state.inner, action, symbol)
        return jnp.minimum(estimate, state.p[action] * state.clip_bound * self.unit(data, state))

    def observe(self, data: CappedData, state: CappedState, action: Index, symbol: Index) -> CappedState:
        return state._replace(inner=self.explorer.observe(data.inner, state.inner, action, symbol))

    def add_penalty(self, data: CappedData, state: CappedState, estimates: ParetoVector, now: Now) -> ParetoVector:
        return self.explorer.add_penalty(data.inner, state.inner, estimates, now)

    def unit(self, data: CappedData, state: CappedState) -> Scalar | float:
        return self.explorer.unit(data.inner, state.inner)
