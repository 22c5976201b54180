"""REX3, exponential weights for dueling bandits."""

import math

import jax.numpy as jnp
from jax import Array

from pmjax.core.types import Index, ParetoVector, Scalar
from pmjax.ftrl import FTRL, Explorer, FixedRate, Leader, Parts, Play, ScaledGame, Shannon
from pmjax.ftrl.feedback_models import FeedbackModel, make_feedback_model
from pmjax.games.base import AnyGame
from pmjax.util.validation import check_number

type _RoundState = tuple[ParetoVector, Scalar]  # the arms' distribution and γ, kept from `plan` until `observe`


class _REX3Explorer(Explorer):
    gamma: float | None
    gain: float

    is_builtin = True
    continuous = True

    def plays(self, game: AnyGame) -> bool:
        return not game.is_finite and REX3.plays(game)

    def setup(self, scaled: ScaledGame) -> FeedbackModel:
        return make_feedback_model(scaled.game)

    def plan(self, data: FeedbackModel, state: tuple[()], leader: Leader) -> tuple[_RoundState, Play]:
        arm_count = len(data.arms)
        t = leader.now.t.astype(jnp.float32) + 1
        scheduled_gamma = jnp.minimum(0.5, jnp.sqrt(arm_count * math.log(arm_count) / (math.e * self.gain * t)))
        gamma = scheduled_gamma if self.gamma is None else jnp.asarray(self.gamma)
        p = (1 - gamma) * leader.weights.q + gamma / arm_count
        return (p, gamma), Play(data.get_action_probabilities(p), gamma, {"gamma": gamma})

    def estimate(self, data: FeedbackModel, state: _RoundState, action: Index, symbol: Array) -> ParetoVector:
        p, gamma = state
        multiplicity, loss = data.read_observation(action, symbol)
        # FTRL divides by the probability with which the pair was drawn. On the learner's own draws, that cancels this.
        pair_probability = data.get_action_probabilities(p)[action]
        return (gamma / len(p) * pair_probability) * multiplicity * (loss - 0.5) / p

    def observe(self, data: FeedbackModel, state: _RoundState, action: Index, symbol: Array) -> tuple[()]:
        return ()


class REX3(FTRL):
    """Exponential weights for `dueling_bandit` at any size: it draws both arms of a duel from one p over n arms.

        p = (1 - γ_t) softmax(s) + γ_t/n,   γ_t = min(1/2, sqrt(n log n/(e gain t)))
        with f = loss_b - loss_a:   s_a += γ_t f/(2 n p_a),   s_b -= γ_t f/(2 n p_b)

    An action is an unordered pair, so it has the probability 2 p_a p_b, or p_a² for an arm against itself.

    >>> REX3(), REX3(gamma=0.05)
    (REX3(), REX3(gamma=0.05))

    Args:
        gamma: a fixed share of uniform play in place of γ_t, above 0 and at most 1. The theorem is for a fixed one.
        gain: an estimate of the best arm's reward in a round. The worst arm's is taken to be 0.

    Source: Gajane, Urvoy and Clérot (ICML 2015), Algorithm 1, with γ recomputed in each round for the rounds
    so far, as in their experiments.
    """

    gamma: float | None = None
    gain: float = 0.5

    is_builtin = True

    def validate(self) -> None:
        check_number("gamma", self.gamma, maximum=1, strict=True, allowed_values=(None,))
        check_number("gain", self.gain, maximum=1, strict=True)

    @classmethod
    def plays(cls, game: AnyGame) -> bool:
        return game.arms is not None and game.arms.pairs is not None

    def parts(self) -> Parts:
        return Shannon(), FixedRate(1), _REX3Explorer(self.gamma, self.gain)
