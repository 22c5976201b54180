"""PM-DMED: exploration at the rates that the asymptotic lower bound on regret requires."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pmjax.core.learner import Decision, Learner, Observation
from pmjax.core.pytree_dataclass import Float64Data
from pmjax.core.randomness import Now
from pmjax.core.types import Report
from pmjax.core.wrappers import player_for
from pmjax.games.game import Game
from pmjax.learners.confidence.allocation import AllocationModel, estimate_distribution, solve_exploration_rates
from pmjax.learners.confidence.neighbor_graph import SIZE_LIMIT_ADVICE
from pmjax.util.validation import check_limit, check_number

MAX_OPERATIONS = 2**20  # in one solver step, approximately

_MAX_COUNT_GROWTH = 1.25  # of a suboptimal action's count under one plan, so that a brief near-tie costs few rounds


class ExplorationPlan(NamedTuple):
    distribution: Array  # [d]: ν̂
    rates: Array  # [k]: r/log t
    max_counts: Array  # [k]: the play counts beyond which this plan schedules no action
    is_exact: Array
    expiry_round: Array


class PMDMEDState(NamedTuple):
    symbol_counts: Array  # int32 [k, m]
    current_list: Array  # bool [k]: the actions that remain on the current list
    next_list: Array  # bool [k]
    plan: ExplorationPlan
    inexact_rounds: Array


class PMDMED(Learner):
    """Estimates the outcome distribution, and explores just enough to reject every one with another best action.

    ν̂ is the most likely distribution, i* its best action and Δ its gaps.

        r = argmin Σ_a r_a Δ_a  such that  Σ_{a ≠ i*} r_a KL(S_a ν̂ ‖ S_a ν) ≥ log t
            for every ν with S_i* ν = S_i* ν̂ under which i* is not best

    It plays through a list, in random order, while it builds the next from i*, each a with n_a ≤ r_a and each a with
    n_a < sqrt(log t). The first list has every action. It is for stochastic outcomes in any observable game.

    An interior-point method solves the finite dual of that program in at most 60 steps, of at most about 2²⁰
    operations each, which admits 20 prices. Between two solutions, a suboptimal action's count grows by at most a
    quarter. Gaps below 0.0003 `analyze(game).scale` count as that, and a large weight enforces S_i* ν = S_i* ν̂.
    Duplicates of i* count as best, and ties are broken at random. `record=["distribution", "rates"]` stores ν̂ and
    r/log t.

    >>> PMDMED(replan=0)
    PMDMED(replan=0)

    Args:
        replan: ν̂ and r/log t are computed again when t has grown by this fraction. 0 does so in every round.
        prior: above 0. This many pseudo-observations, spread evenly, make ν̂ unique and keep it positive.
        tolerance: above 0. r costs at most this fraction more than the optimum, except in
            `totals["inexact_rounds"]`. At an exact tie, 0.0001 may be unattainable.

    Source: Komiyama, Honda and Nakagawa (NeurIPS 2015), with the lists of Heuillet's partial-monitoring-algos. The
    solver, the schedule and the prior are this library's.
    """

    replan: float = 0.05
    prior: float = 1.0
    tolerance: float = 0.01

    is_builtin = True

    def validate(self) -> None:
        check_number("replan", self.replan)
        check_number("prior", self.prior, strict=True)
        check_number("tolerance", self.tolerance, strict=True)

    def for_game(self, game: Game) -> Learner:
        return player_for(self, game, "useful")

    def setup(self, game: Game, horizon: int) -> Float64Data:
        model = AllocationModel.from_game(game)
        k, m, rank = model.signals.matrices.shape
        competitor_count = len(model.pareto_loss) - 1
        operation_count = competitor_count * rank * (rank * (rank + k * m + game.n_outcomes) + k * k) + k**3
        quantity = "operations in a step of the solver"
        check_limit(operation_count, MAX_OPERATIONS, quantity, SIZE_LIMIT_ADVICE, type(self).__name__)
        return Float64Data(model)

    def init(self, data: Float64Data) -> PMDMEDState:
        k, m, d = data.value.signals.indicators.shape
        is_action = jnp.asarray(data.value.signals.is_action)
        expiry_round = is_action.sum(dtype=jnp.int32) - 1
        plan = ExplorationPlan(jnp.full(d, 1 / d), jnp.zeros(k), jnp.zeros(k), jnp.array(True), expiry_round)
        return PMDMEDState(jnp.zeros((k, m), jnp.int32), is_action, jnp.zeros(k, bool), plan, jnp.int32(0))

    def decide(self, data: Float64Data, state: PMDMEDState, now: Now) -> Decision:
        report = {"distribution": state.plan.distribution, "rates": state.plan.rates}
        return Decision(state.current_list * (1 / state.current_list.sum()), state, report)

    def _make_plan(self, model: AllocationModel, counts: Array, previous: ExplorationPlan, now: Now) -> ExplorationPlan:
        with jax.enable_x64(True):
            initial = previous.distribution.astype(float)
            nu, is_converged = estimate_distribution(model, counts.astype(float), jnp.float64(self.prior), initial)
            losses = model.pareto_loss @ nu
            best = jnp.where(losses <= losses.min() + 1e-6, now.uniform(losses.shape, stream=0), 0).argmax()
            rates, is_certified = solve_exploration_rates(model, nu, best, jnp.float64(self.tolerance))
        duration = jnp.clip(self.replan * (now.t + 1.0), 1, 2**30).astype(jnp.int32)
        is_best = model.members[best.astype(jnp.int32)]
        return ExplorationPlan(
            distribution=nu.astype(jnp.float32),
            rates=rates.astype(jnp.float32),
            max_counts=jnp.where(is_best, jnp.inf, _MAX_COUNT_GROWTH * counts.sum(axis=1)),
            is_exact=is_converged & is_certified,
            expiry_round=now.t + jnp.minimum(duration, 2**31 - 1 - now.t),
        )

    def update(self, data: Float64Data, state: PMDMEDState, observation: Observation) -> PMDMEDState:
        now = observation.now
        counts = state.symbol_counts.at[observation.action, observation.symbol].add(1)
        is_expired = now.t >= state.plan.expiry_round  # equal in all runs, so the other rounds skip the solver
        plan = lax.cond(is_expired, lambda: self._make_plan(data.value, counts, state.plan, now), lambda: state.plan)
        play_counts = counts.sum(axis=1)
        log_t = jnp.log(now.t + 1.0)
        is_planned = play_counts <= jnp.minimum(plan.rates * log_t, plan.max_counts)
        is_underplayed = (is_planned | (play_counts < jnp.sqrt(log_t))) & data.value.signals.is_action
        current_list = state.current_list & (jnp.arange(len(play_counts)) != observation.action)
        next_list = state.next_list | (is_underplayed & ~current_list)
        is_finished = ~current_list.any()
        return PMDMEDState(
            symbol_counts=counts,
            current_list=jnp.where(is_finished, next_list, current_list),
            next_list=next_list & ~is_finished,
            plan=plan,
            inexact_rounds=state.inexact_rounds + ~plan.is_exact,
        )

    def totals(self, data: Float64Data, state: PMDMEDState) -> Report:
        return {"inexact_rounds": state.inexact_rounds}
