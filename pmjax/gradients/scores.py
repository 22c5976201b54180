"""Derivatives in the environment's parameters, accumulated along an ordinary run of any learner.

Given the history, a learner's choices do not depend on the environment's parameters θ. Therefore

    dE[R_T]/dθ = E[ ∂R_T/∂θ + Σ_t ∂log P(what round t revealed)/∂θ × (R_T - R_t) ]

needs no derivative of the learner. A round reveals only its symbol, unless the environment stores the outcome.

Source: Williams, Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement Learning, 1992.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pmjax.core.accumulators import RegretSums, compute_comparator_losses
from pmjax.core.environment import Environment, Played, Turn
from pmjax.core.pytree_dataclass import cast_to_32_bit, static
from pmjax.core.randomness import Now
from pmjax.core.rules import Outcome, Rules
from pmjax.core.summation import RunningSum
from pmjax.core.types import HostOrDeviceArray, Index, PyTree, Report, Scalar
from pmjax.gradients.dependencies import analyze_environment, is_real
from pmjax.gradients.differentiable_run import replace_masked
from pmjax.gradients.rare_events import RareEventStatistics
from pmjax.run.problem import SimulationProblem

SCORE_REPORTS = "score", "score_controls", "score_regret", "score_regret_rate"
MAX_CONTROL_WEIGHT = 16.0  # the weight 1/√p of a rare action in the control variates

type Tangents = list[Array]
"""For each real leaf of a pytree, its derivatives along n directions, [n, ...]."""


class _RoundDerivatives(NamedTuple):
    """The derivatives of one round along n directions, apart from the score."""

    losses: Array  # [k, n]
    comparator_losses: Array  # [comparators, n]
    rare_events: RareEventStatistics  # [n, events]


class _ScoreData(NamedTuple):
    inner: PyTree
    tangents: Tangents
    scale: Scalar
    derivatives: _RoundDerivatives | None = None  # if stationary. Its `rare_events` cover the whole horizon
    score_table: Array | None = None  # [k, symbols, n], if stationary in a finite game


class _ScoreSums(NamedTuple):
    regret: RegretSums  # with p_t·loss in place of the sampled action's loss
    regret_tangents: RegretSums  # [n] and [comparators, n]
    score: Array  # [n]
    controls: Array  # [n + k]: further sums of mean 0, with more weight on rare actions, as in a learner's estimates
    regret_rate: Scalar  # the latest round's expected regret
    rare_events: RareEventStatistics | None


class _ScoreState(NamedTuple):
    inner: PyTree
    tangents: Tangents
    sums: _ScoreSums


class _Response(NamedTuple):
    """The state between `respond` and `update`."""

    state: _ScoreState
    outcome: Outcome
    outcome_tangents: Tangents
    rules: Any


class ScoredEnvironment(Environment):
    """Plays as `inner`, and accumulates the terms of its derivatives along n directions in parameter space.

    Args:
        directions: [n, ...] for each real leaf of `inner`.
        symbol_count: the number of symbols of a finite game, else 0.
        can_marginalize, is_stationary, event_count: see `EnvironmentStructure`.
    """

    is_builtin = True

    inner: Environment
    directions: list[HostOrDeviceArray]
    action_count: int = static()
    symbol_count: int = static()
    can_marginalize: bool
    is_stationary: bool
    event_count: int = static()

    @classmethod
    def from_setup(cls, setup: SimulationProblem, directions: list[HostOrDeviceArray]) -> Self:
        game: Any = setup.game
        symbol_count = game.n_symbols if game.is_finite else 0
        return cls(setup.environment, directions, game.n_actions, symbol_count, *analyze_environment(setup))

    @property
    def n_features(self) -> int:
        return self.inner.n_features

    @property
    def direction_count(self) -> int:
        return self.directions[0].shape[0] if self.directions else 1

    def script(self, start: int, stop: int, runs: np.ndarray) -> PyTree:
        return self.inner.script(start, stop, runs)

    def drop_host_fields(self) -> Self:
        return self.replace_unchecked(inner=self.inner.drop_host_fields())

    def setup(self, rules: Rules, horizon: Index) -> _ScoreData:
        inner, tangents = self._compute_jvps(lambda inner: inner.setup(rules, horizon), self.inner, self.directions)
        data = _ScoreData(inner, tangents, rules.scale)
        if not self.is_stationary:
            return data
        derivatives, score_table = cast_to_32_bit(self)._precompute_round(*cast_to_32_bit((data, rules, horizon)))
        return data._replace(derivatives=derivatives, score_table=score_table)

    def init(self, data: _ScoreData) -> _ScoreState:
        inner, tangents = self._call_inner(lambda inner, inner_data: inner.init(inner_data), data)
        n = self.direction_count
        comparator_count = 1 if self.is_stationary or self.n_features else self.action_count
        sums = _ScoreSums(
            RegretSums(RunningSum.of(0), RunningSum.of(jnp.zeros(comparator_count))),
            RegretSums(RunningSum.of(jnp.zeros(n)), RunningSum.of(jnp.zeros((comparator_count, n)))),
            jnp.zeros(n),
            jnp.zeros(n + self.action_count),
            jnp.zeros(()),
            None if self.is_stationary else RareEventStatistics.init((n, self.event_count)),
        )
        return _ScoreState(inner, tangents, sums)

    def context(self, data: _ScoreData, state: _ScoreState, now: Now, cue: PyTree) -> Array | None:
        return self.inner.context(data.inner, state.inner, now, cue)

    def context_residual(self, data: _ScoreData, state: _ScoreState, now: Now, cue: PyTree) -> Array | None:
        return self.inner.context_residual(data.inner, state.inner, now, cue)

    def respond(self, data: _ScoreData, state: _ScoreState, turn: Turn) -> tuple[_Response, Outcome]:
        (inner, outcome), tangents = self._call_inner(lambda inner, *args: inner.respond(*args, turn), data, state)
        split_index = sum(map(is_real, jax.tree.leaves(inner)))
        state = state._replace(inner=inner, tangents=tangents[:split_index])
        return _Response(state, outcome, tangents[split_index:], turn.rules), outcome

    def update(self, data: _ScoreData, response: _Response, played: Played) -> _ScoreState:
        state, outcome, _, rules = response
        inner, tangents = self._call_inner(lambda inner, *args: inner.update(*args, played), data, state)
        derivatives = self._differentiate_round(response, 1) if data.derivatives is None else data.derivatives
        if data.score_table is None:
            score = self._compute_score(response, played.action, played.symbol)
        else:
            score = data.score_table[played.action, played.symbol]

        # Both controls have mean 0 given the past: the score for any action, and the action's indicator minus p.
        weights = lax.rsqrt(jnp.maximum(played.p, MAX_CONTROL_WEIGHT**-2))
        action_residual = (jnp.arange(self.action_count) == played.action) - played.p
        controls = jnp.append(score * weights[played.action], action_residual * weights)

        sums = state.sums
        learner_loss = played.p @ outcome.loss
        sums = _ScoreSums(
            sums.regret.add(learner_loss, self._compute_comparator_losses(rules, outcome)),
            sums.regret_tangents.add(derivatives.losses[played.action], derivatives.comparator_losses),
            sums.score + score,
            sums.controls + controls,
            learner_loss - outcome.loss.min(),
            None if self.is_stationary else jax.tree.map(jnp.add, sums.rare_events, derivatives.rare_events),
        )
        return _ScoreState(inner, tangents, sums)

    def report(self, data: _ScoreData, state: _ScoreState) -> Report:
        sums = state.sums
        values = sums.score, sums.controls, sums.regret.float32_regret * data.scale, sums.regret_rate * data.scale
        return dict(zip(SCORE_REPORTS, values, strict=True))

    def totals(self, data: _ScoreData, state: _ScoreState) -> Report:
        sums = state.sums
        comparator_losses = sums.regret.comparator_losses.total
        is_best = comparator_losses == comparator_losses.min()  # at a tie, average the one-sided derivatives
        learner_tangent, comparator_tangents = sums.regret_tangents
        pathwise_derivative = learner_tangent.total - is_best @ comparator_tangents.total / is_best.sum()
        rare_events: Any = sums.rare_events if data.derivatives is None else data.derivatives.rare_events
        return {"score_pathwise": pathwise_derivative * data.scale, "score_event_count": rare_events.min_event_count}

    @jax.enable_x64(False)
    def _precompute_round(self, data: _ScoreData, rules: Rules, horizon: Index) -> tuple[Any, Array | None]:
        """Return `derivatives` and `score_table` for a stationary environment, which ignores its `Turn`."""
        now = Now(jnp.int32(0), jnp.int32(0), jnp.zeros(2, jnp.uint32))
        turn = Turn(now, jnp.zeros(self.action_count), None, rules, jnp.uint32(0))
        response, _ = self.respond(data, self.init(data), turn)
        derivatives = self._differentiate_round(response, horizon)
        if not self.symbol_count:
            return derivatives, None
        compute_scores = jnp.vectorize(lambda *cell: self._compute_score(response, *cell), signature="(),()->(n)")
        return derivatives, compute_scores(jnp.arange(self.action_count)[:, None], jnp.arange(self.symbol_count))

    def _compute_comparator_losses(self, rules: Rules, outcome: Outcome) -> Array:
        """In a stationary environment one action is best throughout, so the others need no sums."""
        return outcome.loss.min()[None] if self.is_stationary else compute_comparator_losses(rules, outcome)

    def _compute_score(self, response: _Response, action: Index, symbol: Array) -> Array:
        """Return the derivatives, [n], of the log-probability of what the round revealed."""

        def compute_log_probability(outcome: Outcome) -> Scalar:
            return response.rules.compute_log_probability(action, outcome, symbol, self.can_marginalize)

        return self._compute_jvps(compute_log_probability, response.outcome, response.outcome_tangents)[1][0]

    def _differentiate_round(self, response: _Response, round_count: int | Index) -> _RoundDerivatives:
        def select_terms(outcome: Outcome) -> tuple[Array, Array, Array]:
            expected_counts = jnp.ravel(jnp.float32(outcome.event_probabilities)) * round_count
            return outcome.loss, self._compute_comparator_losses(response.rules, outcome), expected_counts

        terms, tangents = self._compute_jvps(select_terms, response.outcome, response.outcome_tangents)
        rare_events = RareEventStatistics.from_probabilities(terms[2], tangents[2])
        return _RoundDerivatives(tangents[0].T, tangents[1].T, rare_events)

    def _call_inner(self, method: Callable[..., PyTree], *nodes: _ScoreData | _ScoreState) -> tuple[PyTree, Tangents]:
        """Return `method(inner environment, its data[, its state])` and the derivatives of that result."""
        primals = self.inner, *(node.inner for node in nodes)
        tangents = [*self.directions, *(tangent for node in nodes for tangent in node.tangents)]
        return self._compute_jvps(lambda arguments: method(*arguments), primals, tangents)

    def _compute_jvps(
        self, function: Callable[[PyTree], PyTree], primal: PyTree, tangents: Sequence[HostOrDeviceArray]
    ) -> tuple[PyTree, Tangents]:
        """Return `function(primal)` and its derivatives, given those of `primal`."""
        leaves, structure = jax.tree.flatten(primal)
        is_real_leaf = [is_real(leaf) for leaf in leaves]

        def call_on_real_leaves(*real_leaves: Array) -> tuple[list[Array], PyTree]:
            value = function(jax.tree.unflatten(structure, replace_masked(leaves, is_real_leaf, real_leaves)))
            value = jax.tree.map(jnp.asarray, value)
            return list(filter(is_real, jax.tree.leaves(value))), value

        def compute_jvp(*direction: HostOrDeviceArray) -> tuple[PyTree, list[Array]]:
            _, derivatives, value = jax.jvp(
                call_on_real_leaves, tuple(filter(is_real, leaves)), direction, has_aux=True
            )
            return value, derivatives

        return jax.vmap(compute_jvp, out_axes=(None, 0), axis_size=self.direction_count)(*tangents)
