"""The explorer for games of arms: bandits, full information, feedback graphs and duels."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pmjax.core.types import ActionVector, Index, ParetoVector, Report, Scalar
from pmjax.ftrl.components import Explorer, Leader, Play, ScaledGame
from pmjax.ftrl.feedback_models import BanditFeedback, FeedbackModel, GraphFeedback, make_feedback_model
from pmjax.ftrl.solver_statistics import SolverStatistics
from pmjax.games.base import AnyGame
from pmjax.util.validation import check_number

_INITIAL_STEP_SIZE = 0.7
_MIN_STEP_SIZE = 1 / 64
_GAP_COST_WEIGHT = 0.4
_MIN_EXPLORATION_COST = 0.006  # limits the regret against an adversary who equalises the gaps
_MAX_EXPLORATION_MASS = 0.5
_EPSILON = 1e-18


class ArmsState(NamedTuple):
    mean: ParetoVector  # m
    step_size: ParetoVector  # the weight of an arm's latest loss in m: about 2/n for the n-th
    exploration: ParetoVector | None  # e; None unless the feedback is a general graph
    statistics: SolverStatistics


class ArmsRoundState(NamedTuple):
    """The state between `plan` and `observe`."""

    persistent: ArmsState
    p: ActionVector
    observation_rates: ParetoVector  # P
    baseline: ParetoVector  # B
    clip_bound: ParetoVector  # cap R


class Arms(Explorer):
    """Importance weighting around a running mean m of each arm's losses. A round costs k, or k² in a general graph.

    P_b is the probability of observing arm b. R_b = β P_b/√q_b is the error that would double b's lag under `Tsallis`.

        ŷ_b = B_b + 1[b is observed] clip(x_b - B_b, ±cap R_b)/P_b,   B_b = min(m_b, cap R_b)
        V = β Σ_b q_b (1 - q_b) (m_b (1 - m_b) + smoothing + (m_b - B_b)²)/R_b

    The clip underestimates the losses of a rarely observed arm, so that it is played again. p equals q, and a duel is
    two draws from q. In a graph, p = (1 - Σ e) q + e, and each round moves e one step towards the minimiser of
    V + β × the estimated cost of e. There the leader can be rarely observed, and its losses are overestimated instead.

    >>> Arms(cap=1)
    Arms(cap=1)

    Args:
        cap: the maximum relative change of an arm's lag in one round.
        smoothing: the variance that is added to the one that m implies.

    Source: this library. Its performance is measured, not proved.
    """

    cap: float = 0.35
    smoothing: float = 0.04

    is_builtin = True
    continuous = True

    def validate(self) -> None:
        check_number("cap", self.cap, strict=True)
        check_number("smoothing", self.smoothing, strict=True)

    def plays(self, game: AnyGame) -> bool:
        return not game.is_finite and game.arms is not None

    def setup(self, scaled: ScaledGame) -> FeedbackModel:
        return make_feedback_model(scaled.game)

    def init(self, data: FeedbackModel) -> ArmsState:
        ones = jnp.ones(len(data.arms))
        exploration = ones / (2 * len(ones)) if isinstance(data, GraphFeedback) else None
        return ArmsState(ones / 2, _INITIAL_STEP_SIZE * ones, exploration, SolverStatistics.make_empty())

    def plan(self, data: FeedbackModel, state: ArmsState, leader: Leader) -> tuple[ArmsRoundState, Play]:
        q = leader.weights.q
        mean = state.mean
        exploration = state.exploration
        arm_p = q if exploration is None else (1 - exploration.sum()) * q + exploration
        curvature_weight = q if exploration is None else jnp.minimum(q, jnp.abs(1 - q))

        observation_rates = data.get_observation_rates(arm_p) + _EPSILON
        precision = observation_rates / leader.regularizer.curvature(curvature_weight + _EPSILON)  # R/β
        clip_bound = (self.cap * leader.beta) * precision
        baseline = jnp.minimum(mean, clip_bound)
        if exploration is not None:
            baseline += q * (jnp.maximum(mean, 1 - clip_bound) - baseline)

        second_moment = mean * (1 - mean) + self.smoothing + (mean - baseline) ** 2
        stability_terms = q * (1 - q) * second_moment / precision
        value = stability_terms.sum()
        if isinstance(data, GraphFeedback):
            exploration, cost = _update_exploration(data, leader, arm_p, stability_terms / observation_rates)
            value += cost

        p = data.get_action_probabilities(arm_p)
        state = state._replace(exploration=exploration, statistics=state.statistics.add_round(value))
        return ArmsRoundState(state, p, observation_rates, baseline, clip_bound), Play(p, value, {"value": value})

    def apply_propensity(
        self, data: FeedbackModel, state: ArmsRoundState, action: Index, propensity: Scalar
    ) -> ArmsRoundState:
        widening = jnp.maximum(propensity / (state.p[action] + _EPSILON), 1)
        return state._replace(clip_bound=state.clip_bound * widening)

    def estimate(self, data: FeedbackModel, state: ArmsRoundState, action: Index, symbol: Array) -> ParetoVector:
        multiplicity, loss = data.read_observation(action, symbol)
        residual = jnp.minimum(multiplicity * (loss - state.baseline), state.clip_bound)
        if isinstance(data, GraphFeedback):  # in the other models, baseline ≤ clip_bound implies this bound
            residual = jnp.maximum(residual, -state.clip_bound)
        probability = state.p[action]
        if not isinstance(data, BanditFeedback):  # in a bandit this factor is 1
            residual = residual / state.observation_rates * probability
        return state.baseline * probability + residual

    def observe(self, data: FeedbackModel, state: ArmsRoundState, action: Index, symbol: Array) -> ArmsState:
        multiplicity, loss = data.read_observation(action, symbol)
        mean, step_size, *_ = state.persistent
        step_size = step_size - (multiplicity / 2) * step_size * (step_size - _MIN_STEP_SIZE)
        return state.persistent._replace(mean=mean + multiplicity * step_size * (loss - mean), step_size=step_size)

    def totals(self, data: FeedbackModel, state: ArmsState) -> Report:
        return state.statistics.summarize_values()


def _update_exploration(
    graph: GraphFeedback, leader: Leader, p: ActionVector, marginal_values: ParetoVector
) -> tuple[ActionVector, Scalar]:
    """Return the next exploration vector e, and the contribution of the current one to V.

    `marginal_values` is -dV/dP. If only arm a observes its out-neighbours, its gain -dV/dp_a is proportional to
    1/p_a². The update chooses the p_a at which that gain equals the arm's cost.
    """
    q = leader.weights.q
    estimated_gaps = leader.beta / ((leader.now.t + 1) * leader.regularizer.curvature(q + _EPSILON))
    costs = leader.beta * (_GAP_COST_WEIGHT * jnp.minimum(estimated_gaps, 1) + _MIN_EXPLORATION_COST)
    target_p = p * jnp.sqrt(graph.adjacency @ marginal_values / costs + _EPSILON)
    exploration = jnp.maximum(target_p - q, _EPSILON)
    exploration *= _MAX_EXPLORATION_MASS / jnp.maximum(exploration.sum(), _MAX_EXPLORATION_MASS)
    return exploration, (costs * jnp.maximum(p - q, 0)).sum() / 2
