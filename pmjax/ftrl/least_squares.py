"""The explorer for large games. It minimises the quadratic part of the program at predicted symbol frequencies."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from pmjax.core.action_groups import ActionSubset, expand_to_actions
from pmjax.core.padding import PaddedAxis, Padding, pad_array
from pmjax.core.pytree_dataclass import Float64Data
from pmjax.core.types import ActionVector, HostOrDeviceArray, Index, ParetoVector, Report, Scalar
from pmjax.ftrl.components import Explorer, Leader, Play, ScaledGame
from pmjax.ftrl.ragged import RaggedLayout
from pmjax.ftrl.solver_statistics import SolverStatistics
from pmjax.games.estimators import compute_unbiasedness_constraints
from pmjax.util.validation import check_number

_GAP_COST_WEIGHT = 0.4
_WORST_CASE_COST_WEIGHT = 0.015  # limits the regret against an adversary who equalises the gaps
_RATE_COST_FACTOR = 0.8  # the cost that the learning rate receives, as a fraction of the objective value
_MAX_EXPLORATION_MASS = 2  # before p is normalised
_FIT_UNIFORM_MASS = 0.005  # times 1 - max p: the uniform mass that a fit adds to p
_MAX_SYMBOL_COUNT = 512  # the effective number of symbols behind each action's prediction
_MIN_PERIOD = 8  # rounds between plans, and between fits
_PLAN_ENTRIES_PER_ROUND = 2**12  # the amortised budget of plans, in entries of the estimator
_FIT_OPERATIONS_PER_ROUND = 2**18  # the amortised budget of fits
_MAX_FIT_ENTRIES = 2**21  # rows × rank, which each run holds in memory during a fit
_EPSILON = 1e-20


type RaggedTable = tuple[HostOrDeviceArray, ...]  # an array [k, m, ...], as the blocks of a `RaggedLayout`


class UnbiasednessEquations(NamedTuple):
    """W is unbiased if UᵀW = T."""

    basis: RaggedTable  # [k, m, rank]: U
    target: HostOrDeviceArray  # [rank, K]: T


class LeastSquaresData(NamedTuple):
    pareto: HostOrDeviceArray  # [k, K]
    uniform: HostOrDeviceArray  # [k, m]: the uniform distribution on each action's symbols
    loss_distance: HostOrDeviceArray  # [k, K]: the max-norm distance between an action's losses and a leader's
    query_weights: HostOrDeviceArray | None  # [k]: 1/√n at each of the n non-Pareto actions; None if n = 0
    layout: RaggedLayout
    estimator: RaggedTable  # [k, m, K]: the unbiased W of minimum 2-norm
    equations: Float64Data | None  # `UnbiasednessEquations`; None if W is never refitted

    @property
    def is_action(self) -> HostOrDeviceArray:
        """bool [k]: false for a padded action, which has no symbols."""
        return self.uniform[:, 0] > 0

    def pad_shapes(self, padding: Padding) -> LeastSquaresData:
        actions = padding.actions
        leaders = padding.leaders

        def pad_table(table: RaggedTable, last_axis: PaddedAxis | int) -> RaggedTable:
            return (pad_array(self.layout.merge_table(table), actions, padding.symbol_count, last_axis),)

        equations = None
        if self.equations is not None:
            basis, target = self.equations.value
            rank = padding.max_signal_rank
            equations = Float64Data(UnbiasednessEquations(pad_table(basis, rank), pad_array(target, rank, leaders)))
        query_weights = np.zeros(len(self.pareto)) if self.query_weights is None else self.query_weights
        return LeastSquaresData(
            pad_array(self.pareto, actions, leaders),
            uniform=pad_array(self.uniform, actions, padding.symbol_count),
            loss_distance=pad_array(self.loss_distance, actions, leaders),
            query_weights=pad_array(query_weights, actions),
            layout=RaggedLayout.make_dense(actions.size, padding.symbol_count),
            estimator=pad_table(self.estimator, leaders),
            equations=equations,
        )


class ExplorationPlan(NamedTuple):
    """The quantities that need a pass over W, and are therefore recomputed only periodically."""

    frequencies: Array  # [k, m]: the predicted symbol frequencies f
    losses: ParetoVector  # Σ_a f_a·W(a)
    variance: ActionVector  # s
    floor: ActionVector  # t times the lower bound on p that `watch` and `query` impose
    cost: ActionVector


class LeastSquaresState(NamedTuple):
    symbol_counts: tuple[Array, ...]  # [k, m] as a `RaggedTable`, discounted
    estimator: RaggedTable | None  # this run's refitted W
    plan: ExplorationPlan
    p: ActionVector
    leader_weights: ParetoVector  # w, normalised
    min_estimate: ParetoVector  # the lower clip bound on ŷ = G/p
    statistics: SolverStatistics

    def read_version_1(self, leaves: Iterator[np.ndarray]) -> LeastSquaresState:
        """Read a version 1 state, which stores the counts and W as dense arrays."""
        layout = RaggedLayout.from_symbol_counts(np.count_nonzero(self.plan.frequencies, axis=1))
        symbol_counts = layout.split_table(next(leaves))
        estimator = None if self.estimator is None else layout.split_table(next(leaves))
        other_fields = jax.tree.map(lambda _: next(leaves), self[2:])
        return LeastSquaresState(symbol_counts, estimator, *other_fields)  # type: ignore[arg-type]


class LeastSquares(Explorer):
    """A least-squares estimator, centred on a running prediction, with p in closed form. A round costs about k + m K.

    Let f_a be the frequencies of action a's recent symbols, and W an unbiased estimator. Then G is unbiased too:

        G(a, σ) = W(a, σ) - f_a·W(a) + p_a Σ_c f_c·W(c)

    The stability term is about Σ s_a/p_a, where s_a is the variance of W(a, ·) under f_a, summed over the leaders
    with weights w_b = q_b h''(0)/2. Each p_a minimises s_a/p_a + β cost_a p_a, subject to its lower bounds. The cost
    combines a's estimated gap and its worst-case gap. Any remaining probability is distributed in proportion to q², and
    if none remains, p is scaled down. If W is not unique, it is refitted to p four times each time t doubles.

    A symbol from round s has weight s²/t² in f, so the prediction of a rarely played action also follows a change.
    There is no certificate, so no `gap` is reported, and `value` is the value of this objective.

    >>> LeastSquares(watch=10)
    LeastSquares(watch=10)

    Args:
        smoothing: the weight of the uniform distribution in the frequencies under which s is computed.
        follow: p_a is at least `follow` × q_a, before any scaling.
        watch: p_a is also at least `watch`/t times the magnitude of a's estimates, so that a change is detected.
        query: each of the n non-Pareto actions gets at least `query`/(t √n) times the magnitude of its estimate of any
            leader's gap, divided by that gap. Otherwise clipping would remove its observations.
        fall: the maximum relative decrease of an action's lag under `Tsallis` in one round.

    Source: this library. Its performance is measured, not proved.
    """

    smoothing: float = 0.15
    follow: float = 0.45
    watch: float = 7.0
    query: float = 8.0
    fall: float = 0.7

    is_builtin = True
    continuous = True

    def validate(self) -> None:
        check_number("smoothing", self.smoothing, maximum=1, strict=True)
        check_number("follow", self.follow, maximum=1, strict=True)
        check_number("watch", self.watch)
        check_number("query", self.query)
        check_number("fall", self.fall, strict=True)

    def actions(self) -> ActionSubset:
        return "useful"

    def setup(self, scaled: ScaledGame) -> LeastSquaresData:
        from scipy.spatial.distance import cdist

        pareto = scaled.pareto
        loss = scaled.loss
        leader_loss = pareto.T @ loss
        is_possible = scaled.game.signal_matrix.max(axis=2)
        basis, target = compute_unbiasedness_constraints(scaled.game, leader_loss)
        # Each action's signal rows sum to the all-ones row. If the rows are otherwise independent, G is unique.
        is_unique = (is_possible.sum(axis=1) - 1).sum() + 1 <= len(target)
        is_refitted = not is_unique and basis.size <= _MAX_FIT_ENTRIES
        layout = RaggedLayout.from_symbol_counts(np.count_nonzero(is_possible, axis=1))
        query_action_count = len(pareto) - pareto.shape[1]
        return LeastSquaresData(
            pareto,
            uniform=is_possible / is_possible.sum(axis=1, keepdims=True),
            loss_distance=cdist(loss, leader_loss, "chebyshev"),
            query_weights=~pareto.any(axis=1) / np.sqrt(query_action_count) if query_action_count else None,
            layout=layout,
            estimator=layout.split_table(basis @ target),
            equations=Float64Data(UnbiasednessEquations(layout.split_table(basis), target)) if is_refitted else None,
        )

    def init(self, data: LeastSquaresData) -> LeastSquaresState:
        action_zeros, leader_zeros = map(jnp.zeros, data.pareto.shape)
        return LeastSquaresState(
            symbol_counts=data.layout.split_table(jnp.zeros_like(data.uniform)),
            estimator=None if data.equations is None else tuple(map(jnp.asarray, data.estimator)),
            plan=ExplorationPlan(jnp.asarray(data.uniform), leader_zeros, action_zeros, action_zeros, action_zeros),
            p=action_zeros + 1 / len(action_zeros),
            leader_weights=leader_zeros,
            min_estimate=leader_zeros,
            statistics=SolverStatistics.make_empty(),
        )

    def plan(self, data: LeastSquaresData, state: LeastSquaresState, leader: Leader) -> tuple[LeastSquaresState, Play]:
        q = leader.weights.q
        beta = leader.beta
        t = leader.now.t
        lag = 2 * leader.regularizer.conjugate(jnp.maximum(q, _EPSILON), jnp.zeros_like(q)).slope  # Tsallis: 1/√q
        weights = q / lag
        period = _round_period(data.uniform.size * len(q) / _PLAN_ENTRIES_PER_ROUND)
        if data.equations is not None:
            state = state._replace(estimator=self._refit_estimator(data, state, t, period))

        def recompute_plan() -> tuple[tuple[Array, ...], ExplorationPlan]:
            counts = data.layout.merge_table(state.symbol_counts)
            memory_discount = _MAX_SYMBOL_COUNT / (counts.sum(axis=1, keepdims=True) + 1)
            counts = counts * jnp.minimum((t / (t + period)) ** 2, memory_discount)
            estimated_gaps = beta * lag / (t + 1)
            plan = self._compute_plan(data, _get_estimator(data, state), counts, q, weights, estimated_gaps)
            return data.layout.split_table(counts), plan

        counts, plan = lax.cond(t % period == 0, recompute_plan, lambda: (state.symbol_counts, state.plan))
        p = self._compute_probabilities(data, plan, leader)
        exploration = jnp.maximum(p - expand_to_actions(data.pareto, q), 0)
        value = (plan.variance / jnp.maximum(p, _EPSILON) + (beta / 2) * plan.cost * exploration).sum()
        state = LeastSquaresState(
            counts,
            state.estimator,
            plan,
            p,
            leader_weights=weights / weights.sum(),
            min_estimate=-self.fall * beta * lag,
            statistics=state.statistics.add_round(value),
        )
        report = {"value": value, "estimator": _tabulate_estimator(data, state)}
        return state, Play(p, _RATE_COST_FACTOR * value, report)

    def apply_propensity(
        self, data: LeastSquaresData, state: LeastSquaresState, action: Index, propensity: Scalar
    ) -> LeastSquaresState:
        return state._replace(min_estimate=state.min_estimate * jnp.maximum(propensity / state.p[action], 1))

    def estimate(self, data: LeastSquaresData, state: LeastSquaresState, action: Index, symbol: Index) -> ParetoVector:
        return jnp.maximum(_compute_estimate(data, state, action, symbol), state.p[action] * state.min_estimate)

    def observe(
        self, data: LeastSquaresData, state: LeastSquaresState, action: Index, symbol: Index
    ) -> LeastSquaresState:
        return state._replace(symbol_counts=data.layout.increment_entry(state.symbol_counts, action, symbol))

    def totals(self, data: LeastSquaresData, state: LeastSquaresState) -> Report:
        return state.statistics.summarize_values()

    def _compute_probabilities(self, data: LeastSquaresData, plan: ExplorationPlan, leader: Leader) -> ActionVector:
        q = leader.weights.q
        unconstrained_p = jnp.sqrt(plan.variance / (leader.beta * plan.cost))  # minimises s/p + β cost p
        target_p = jnp.maximum(unconstrained_p, plan.floor * (1 / (leader.now.t + 12 * leader.beta)))
        min_p = self.follow * expand_to_actions(data.pareto, q)
        exploration = jnp.maximum(target_p - min_p, 0)
        p = min_p + exploration * (_MAX_EXPLORATION_MASS / jnp.maximum(exploration.sum(), _MAX_EXPLORATION_MASS))
        remaining_mass = jnp.maximum(1 - p.sum(), 0)
        p += remaining_mass / (q @ q) * expand_to_actions(data.pareto, q * q)
        return p * (1 / p.sum())

    def _estimate_frequencies(self, data: LeastSquaresData, counts: Array) -> tuple[Array, Array]:
        """Return the predicted symbol frequencies, and the smoothed ones for the variances. Both are [k, m]."""
        totals = counts.sum(axis=1, keepdims=True)
        frequencies = (counts + data.uniform) / (totals + 1)
        uniform_weight = (self.smoothing * totals + 2) / (totals + 2)
        return frequencies, frequencies + uniform_weight * (data.uniform - frequencies)

    def _compute_plan(
        self,
        data: LeastSquaresData,
        estimator: RaggedTable,
        counts: Array,
        q: ParetoVector,
        weights: ParetoVector,
        gaps: ParetoVector,
    ) -> ExplorationPlan:
        """Return the plan for `estimator` W, the symbol `counts`, and the leaders' `weights` w and estimated `gaps`."""
        frequencies, smoothed = self._estimate_frequencies(data, counts)
        distributions = map(data.layout.split_table, (frequencies, smoothed, jnp.asarray(data.uniform)))
        block_results = map(
            partial(_compute_moments, weights=weights, gaps=gaps), estimator, *distributions, strict=True
        )
        block_losses, block_moments = zip(*block_results, strict=True)
        variance, mean_max_square, max_relative_square = jax.tree.map(
            lambda *parts: data.layout.merge_actions(parts), *block_moments
        )

        floor = self.watch * jnp.sqrt(jnp.clip(mean_max_square, _EPSILON, 0.25))
        membership = jnp.where(data.pareto > 0, 1.0, 0.0)
        is_pareto = membership.max(axis=1)
        if data.query_weights is not None:
            floor = jnp.maximum(floor, self.query * data.query_weights * jnp.sqrt(max_relative_square + _EPSILON))

        worst_case_gaps = data.loss_distance @ q
        action_gaps = jnp.where(is_pareto > 0, jnp.minimum(membership @ gaps, worst_case_gaps), worst_case_gaps)
        cost = _WORST_CASE_COST_WEIGHT * worst_case_gaps + _GAP_COST_WEIGHT * action_gaps + 1e-9
        variance = jnp.where(data.is_action, variance + _EPSILON, 0)
        floor = jnp.where(data.is_action, floor, 0)
        return ExplorationPlan(frequencies, reduce(jnp.add, block_losses), variance, floor, cost)

    def _refit_estimator(
        self, data: LeastSquaresData, state: LeastSquaresState, t: Index, plan_period: int
    ) -> RaggedTable:
        """Return the W of minimum variance under the previous p if a fit is due in round `t`, else the current W."""
        assert data.equations is not None
        equations = data.equations.value

        def fit_estimator() -> RaggedTable:
            # The uniform mass keeps an action in the estimator after p has dropped it, so that it can return.
            p = state.p + (_FIT_UNIFORM_MASS * (1 - state.p.max()) + 1e-6) / data.is_action.sum()
            _, smoothed = self._estimate_frequencies(data, data.layout.merge_table(state.symbol_counts))
            precisions = p[:, None] / jnp.where(data.uniform > 0, smoothed, 1)
            with jax.enable_x64(True):
                return _solve_weighted_equations(equations, data.layout.split_table(jnp.float64(precisions)))

        operation_count = data.uniform.size * len(equations.target) * sum(equations.target.shape)
        min_period = max(plan_period, _round_period(operation_count / _FIT_OPERATIONS_PER_ROUND))
        highest_bit = 1 << (31 - lax.clz(t | 1))
        period = jnp.maximum(min_period, highest_bit >> 2)
        is_due = (t > 0) & (t & (period - 1) == 0)
        return lax.cond(is_due, fit_estimator, lambda: state.estimator)


def _compute_moments(
    estimator: Array, frequencies: Array, smoothed: Array, uniform: Array, weights: ParetoVector, gaps: ParetoVector
) -> tuple[ParetoVector, tuple[Array, Array, Array]]:
    """Return Σ_a f_a·W(a) over a block of g actions, and three second moments of each action's centred W, [g] each.

    The moments are s_a, the mean over symbols of the largest square, and the largest mean square relative to a gap.

    Args:
        estimator: [g, w, K], the block of W.
        frequencies, smoothed, uniform: [g, w], distributions of each action's symbol.
        weights, gaps: the leaders' w and estimated gaps.
    """
    means = (frequencies[..., None] * estimator).sum(axis=1)  # [g, K]: f_a·W(a)

    # s_a = Σ_σ smoothed[a, σ] Σ_b w_b (deviation[a, σ, b] - its w-weighted mean over b)²
    deviations = estimator - means[:, None]
    common_shift = (deviations * (weights / weights.sum())).sum(axis=2, keepdims=True)
    squares = (deviations - common_shift) ** 2
    variance = ((squares * weights).sum(axis=2) * smoothed).sum(axis=1)

    mean_max_square = (squares.max(axis=2) * uniform).sum(axis=1)
    max_relative_square = ((squares * uniform[..., None]).sum(axis=1) * gaps**-2).max(axis=1)
    return means.sum(axis=0), (variance, mean_max_square, max_relative_square)


def _solve_weighted_equations(equations: UnbiasednessEquations, precisions: RaggedTable) -> RaggedTable:
    """Return W = D U (Uᵀ D U)⁻¹ T in float32, for D = diag(`precisions`). It minimises Σ W²/D subject to UᵀW = T."""
    weighted_basis = [
        basis * precision[..., None] for basis, precision in zip(equations.basis, precisions, strict=True)
    ]
    pairs = zip(weighted_basis, equations.basis, strict=True)
    gram = reduce(jnp.add, (jnp.tensordot(weighted, basis, ((0, 1), (0, 1))) for weighted, basis in pairs))
    gram = jnp.where(gram == 0, jnp.eye(len(gram)), gram)  # only a padded column of U gives a 0 on the diagonal
    multipliers = cho_solve((jnp.linalg.cholesky(gram), True), equations.target)
    return tuple((weighted @ multipliers).astype(jnp.float32) for weighted in weighted_basis)


def _round_period(round_count: float) -> int:
    """Round down to a power of two of at least `_MIN_PERIOD`, so that every fit coincides with a plan."""
    return max(_MIN_PERIOD, 2 ** int(np.log2(max(round_count, 1))))


def _get_estimator(data: LeastSquaresData, state: LeastSquaresState) -> RaggedTable:
    return tuple(map(jnp.asarray, data.estimator)) if state.estimator is None else state.estimator


def _compute_estimate(data: LeastSquaresData, state: LeastSquaresState, action: Index, symbol: Index) -> ParetoVector:
    """Return the unclipped G(action, symbol), shifted so that its w-weighted mean is 0."""
    frequencies = state.plan.frequencies[action]
    residual = jnp.where(jnp.arange(len(frequencies)) == symbol, 1.0, 0.0) - frequencies
    deviation = data.layout.combine_rows(_get_estimator(data, state), action, residual)
    estimate = deviation + state.p[action] * state.plan.losses
    return estimate - estimate @ state.leader_weights


def _tabulate_estimator(data: LeastSquaresData, state: LeastSquaresState) -> Array:
    """Return the unclipped G as [k, m, k], with 0 for impossible symbols and for non-Pareto actions."""
    estimator = data.layout.merge_table(_get_estimator(data, state))
    means = (state.plan.frequencies[..., None] * estimator).sum(axis=1, keepdims=True)
    table = estimator - means + state.p[:, None, None] * state.plan.losses
    table -= (table @ state.leader_weights)[..., None]
    return jnp.where(data.uniform[..., None] > 0, table, 0) @ jnp.where(data.pareto > 0, 1.0, 0.0).T
