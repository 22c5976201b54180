"""FeedExp3, the first learner for every globally observable game."""

import math

import jax.numpy as jnp

from pmjax.core.randomness import Now
from pmjax.core.types import Constant, Scalar
from pmjax.ftrl import FTRL, FixedRate, Parts, Rate, ScaledGame, ScheduledMixing, Shannon
from pmjax.ftrl.mixing import MixingData


class FeedExp3Rate(Rate):
    """β_t = C (k t/log k)^(2/3)."""

    is_builtin = True
    continuous = True

    def setup(self, scaled: ScaledGame) -> Constant:
        k = scaled.game.n_actions
        return MixingData.from_game(scaled).feed_exp3_c * (k / math.log(k)) ** (2 / 3)

    def beta(self, data: Constant, state: tuple[()], now: Now) -> Scalar:
        return data * (now.t.astype(jnp.float32) + 1) ** (2 / 3)


class FeedExp3(FTRL):
    """Exponential weights with a fixed estimator, mixed with uniform play on a data-independent schedule.

        p_t = (1 - γ_t) q_t + γ_t/k,   C = (max(1, max|G|) sqrt(e - 2))^(2/3)
        η_t = (log k/(k t))^(2/3)/C,   γ_t = min(1, C (k² log k/t)^(1/3))

    k counts the actions in `analyze(game).needed`.

    The source's T^(2/3) bound is for constants that are set for the horizon, and losses of all played actions within
    one `analyze(game).scale`.

    >>> FeedExp3(), FeedExp3(eta=0.01, gamma=0.1)
    (FeedExp3(), FeedExp3(eta=0.01, gamma=0.1))

    Args:
        eta: a fixed learning rate in place of η_t, for losses in units of `analyze(game).scale`.
        gamma: a fixed share of uniform play in place of γ_t, above 0 and at most 1.

    Source: Piccolboni and Schindelhauer's algorithm, with the schedules of Urvoy's pmlib. That needs numeric feedback
    and a link matrix; here G is `analyze(game).estimator`, which exists for any symbols, and q is on Pareto actions.
    """

    eta: float | None = None
    gamma: float | None = None

    is_builtin = True

    def validate(self) -> None:
        self.parts()

    def parts(self) -> Parts:
        return Shannon(), FeedExp3Rate() if self.eta is None else FixedRate(self.eta), ScheduledMixing(self.gamma)
