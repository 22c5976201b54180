"""An explorer for games with a few very large losses, which it estimates separately from the others."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.padding import Padding, pad_array, pad_tree
from pmjax.core.randomness import Now
from pmjax.core.summation import RunningSum
from pmjax.core.types import ActionVector, HostOrDeviceArray, Index, ParetoVector, PyTree, Scalar
from pmjax.ftrl.components import ExplorerWrapper, Leader, Play, ScaledGame
from pmjax.ftrl.large_losses import find_large_losses
from pmjax.ftrl.solver_statistics import UnconvergedCounter
from pmjax.games.analysis import analyze
from pmjax.games.game import Game
from pmjax.util.errors import InputError
from pmjax.util.validation import check_number

_MAX_AMOUNT = 1e20  # in units of the clip level; keeps float32 finite
_MAX_PENALTY = 1e3  # per round, in units of the clip level
_PRIOR_VARIANCE = 2.0  # keeps the z-score small while the first few symbols are the only evidence
_LOWER_BOUND_ERRORS = 3.0  # standard errors between an estimate and its lower confidence bound
_MIN_PROBABILITY = 1e-30  # keeps 1/p finite for a padded action
_MAX_BOOST = 4.0
_DIRECT_RATE_FACTOR = 4.0


class EventEstimator(NamedTuple):
    """An unbiased estimator of the probability of one event: Σ_a E weights[a, σ] + offset. Events stack on axis -1."""

    weights: HostOrDeviceArray  # [k, m]
    offset: HostOrDeviceArray
    sampling: HostOrDeviceArray  # [k]: a distribution over the actions, proportional to the range of their weights
    is_direct: HostOrDeviceArray  # whether one action reveals the event, whose estimate is then 0 until it occurs


class ClippedLossesData(NamedTuple):
    inner: PyTree
    estimators: EventEstimator  # of J events
    amounts: HostOrDeviceArray  # [J, K]: what each leader pays above the clip level when each event occurs
    is_leader: HostOrDeviceArray | None = None  # bool [K], if the leaders are padded

    def pad_shapes(self, padding: Padding) -> ClippedLossesData:
        """Return the data with at least k events. A padded event repeats the first one's estimator, and costs 0."""
        events = pad_array(np.arange(len(self.amounts)), padding.actions.size)
        weights, offset, sampling, is_direct = (array[..., events] for array in self.estimators)
        estimators = EventEstimator(
            weights=pad_array(weights, padding.actions, padding.symbol_count),
            offset=offset,
            sampling=pad_array(sampling, padding.actions),
            is_direct=is_direct,
        )
        amounts = pad_array(self.amounts, len(events), padding.leaders)
        return ClippedLossesData(pad_tree(self.inner, padding), estimators, amounts, padding.leaders.mask)


class ClippedLossesState(NamedTuple):
    inner: PyTree
    q: ParetoVector
    p: ActionVector
    propensity_ratio: Scalar  # the probability with which the action was drawn, over p[action]
    play_counts: ActionVector
    mean_weights: Array  # [k, J]: the mean of each action's observed weights, a control variate
    sums: RunningSum  # [3, J]: of w, of w × the estimate, and of that product's squared noise

    def read_version_1(self, leaves: Iterator[np.ndarray]) -> Self:
        """Discard the stored state of the inner explorer, which belongs to the unclipped losses."""
        for node in jax.tree.leaves(self.inner, is_leaf=lambda node: isinstance(node, UnconvergedCounter)):
            if not isinstance(node, UnconvergedCounter):
                next(leaves)
        return self


class ClippedLosses(ExplorerWrapper):
    """Runs `explorer` on losses from which a few very large cells are clipped, and estimates the excess separately.

    The unit of loss becomes the clip level, so the large cells no longer slow down the learning rate. For each clipped
    cell, importance weighting gives an estimate ν̂ of the probability of its outcome, with a standard error s. The
    cumulative loss of the cell's action is increased by

        t × excess × ν̂,   if ν̂ > threshold × s.

    If one action's symbols reveal the outcome, the threshold is 0. Otherwise a rare outcome is hard to rule out, so
    the increase is at least t × excess × s, up to `premium` times the leaders' mean lag.

    While an action would lead under the lower bound ν̂ - 3s, the actions that determine ν̂ are played with probability
    `rate`/t^(1/3), or 4 `rate`/√t for a revealing action. A positive ν̂/s multiplies that by up to 4.

    Losses are measured from each outcome's minimum over the Pareto actions. Cells are large if they are at least 6
    times all others, or 50/n times if only n < 9 other cells are positive. They must be at most a third of the
    positive cells and at most 256, must leave out some action and some outcome, and the feedback must determine the
    probability of their outcomes. The recorded `estimator`, `value` and `beta` refer to the clipped losses. The
    threshold is discontinuous, so `expected_regret` rejects gradients in the learner's constants or the losses, and
    `sensitivity` uses finite differences.

    >>> from pmjax.ftrl import LeastSquares
    >>> ClippedLosses(LeastSquares(), rate=1)
    ClippedLosses(explorer=LeastSquares(), rate=1)

    Args:
        explorer: `Optimizing`, `LeastSquares`, or another explorer that reads the losses from `scaled.loss`.
        rate: larger values detect a rare outcome sooner, and cost more if it never occurs.
        threshold: in standard errors. Smaller values avoid the action more often on weak evidence.
        premium: the largest regret that is accepted to avoid an unverified risk, as a fraction of uniform play's.

    Source: this library. Its performance is measured, not proved.
    """

    rate: float = 0.5
    threshold: float = 1.0
    premium: float = 0.15

    is_builtin = True

    def validate(self) -> None:
        super().validate()
        check_number("rate", self.rate, strict=True)
        check_number("threshold", self.threshold)
        check_number("premium", self.premium)

    def setup(self, scaled: ScaledGame) -> ClippedLossesData:
        game = scaled.game
        large_losses = find_large_losses(game.reference_game or game)
        if large_losses is None:
            raise InputError("ClippedLosses found no large loss to clip in this game. Use its explorer directly.")
        amounts = np.eye(scaled.pareto.shape[1])[large_losses.leaders] * large_losses.amounts[:, None]
        excess = (scaled.pareto > 0) @ amounts.T @ large_losses.events
        scale = large_losses.scale * scaled.scale / analyze(game).scale
        inner_data = self.explorer.setup(scaled._replace(scale=scale, excess=excess))
        estimators = _make_event_estimators(game, large_losses.leaders, large_losses.events)
        return ClippedLossesData(inner_data, estimators, np.minimum(amounts / scale, _MAX_AMOUNT))

    def init(self, data: ClippedLossesData) -> ClippedLossesState:
        action_count, event_count = data.estimators.sampling.shape
        return ClippedLossesState(
            self.explorer.init(data.inner),
            q=jnp.zeros(data.amounts.shape[1]),
            p=jnp.zeros(action_count),
            propensity_ratio=jnp.ones(()),
            play_counts=jnp.zeros(action_count),
            mean_weights=jnp.zeros((action_count, event_count)),
            sums=RunningSum.of(jnp.zeros((3, event_count))),
        )

    def add_penalty(
        self, data: ClippedLossesData, state: ClippedLossesState, estimates: ParetoVector, now: Now
    ) -> ParetoVector:
        _, errors = _estimate_probabilities(state)
        penalty = _compute_penalty(data, self._select_significant(data, state), now)
        uncertainty = _compute_penalty(data, jnp.where(data.estimators.is_direct, 0, errors), now)
        mean_lag = estimates.mean(where=data.is_leader) - estimates.min()
        risk_premium = jnp.minimum(uncertainty, self.premium * mean_lag)
        return estimates + jnp.maximum(penalty, risk_premium)

    def plan(
        self, data: ClippedLossesData, state: ClippedLossesState, leader: Leader
    ) -> tuple[ClippedLossesState, Play]:
        inner_state, play = self.explorer.plan(data.inner, state.inner, leader)
        probabilities, errors = _estimate_probabilities(state)

        # The approximate weight that each leader would have under the lower confidence bounds: 1/(1 + lag)².
        lower_bounds = jnp.maximum(probabilities - _LOWER_BOUND_ERRORS * errors, 0)
        assert leader.lag is not None
        optimistic_lag = _compute_penalty(data, lower_bounds, leader.now) / leader.beta + leader.lag
        optimistic_q = (1 + jnp.maximum(optimistic_lag, 0)) ** -2

        boost = jnp.clip(1 + 2 * probabilities / errors, 1, _MAX_BOOST)
        t = leader.now.t + 1.0
        schedule = self.rate * jnp.where(data.estimators.is_direct, _DIRECT_RATE_FACTOR / jnp.sqrt(t), t ** (-1 / 3))
        event_rates = schedule * boost * (jnp.where(data.amounts > 0, 1.0, 0.0) @ optimistic_q)
        min_p = (data.estimators.sampling * event_rates).max(axis=1)
        p = jnp.maximum(play.p, min_p)
        p = p / p.sum()
        state = state._replace(inner=inner_state, q=leader.weights.q, p=p, propensity_ratio=jnp.ones(()))
        return state, play._replace(p=p)

    def apply_propensity(
        self, data: ClippedLossesData, state: ClippedLossesState, action: Index, propensity: Scalar
    ) -> ClippedLossesState:
        return state._replace(propensity_ratio=propensity / state.p[action])

    def estimate(
        self, data: ClippedLossesData, state: ClippedLossesState, action: Index, symbol: Index
    ) -> ParetoVector:
        propensity = state.propensity_ratio * state.p[action]
        inner_state = self.explorer.apply_propensity(data.inner, state.inner, action, propensity)
        estimate = self.explorer.estimate(data.inner, inner_state, action, symbol)

        # A leader whose excess is above the clip level cannot be optimal, and its q is negligible. Its estimates are
        # then so noisy that clipping them would cancel the penalty, so its lag is held constant instead.
        is_excluded = self._select_significant(data, state) @ data.amounts > 1
        return jnp.where(is_excluded, state.q @ estimate, estimate)

    def observe(
        self, data: ClippedLossesData, state: ClippedLossesState, action: Index, symbol: Index
    ) -> ClippedLossesState:
        estimators = data.estimators
        residual = jnp.asarray(estimators.weights)[action, symbol] - state.mean_weights[action]
        noise = residual / (state.propensity_ratio * state.p[action])
        estimate = noise + state.mean_weights.sum(axis=0) + estimators.offset

        # Each round is weighted by the inverse of its variance, up to a constant, so the terms stay bounded.
        weight = 1 / ((1 / jnp.maximum(state.p, _MIN_PROBABILITY)) @ estimators.sampling**2)
        sums = state.sums.add(jnp.stack([weight, weight * estimate, (weight * noise) ** 2]))

        is_played = jnp.where(jnp.arange(len(state.p)) == action, 1.0, 0.0)
        play_counts = state.play_counts + is_played
        mean_change = jnp.where(estimators.is_direct, 0, residual / play_counts[action])
        return state._replace(
            inner=self.explorer.observe(data.inner, state.inner, action, symbol),
            play_counts=play_counts,
            mean_weights=state.mean_weights + is_played[:, None] * mean_change,
            sums=sums,
        )

    def _select_significant(self, data: ClippedLossesData, state: ClippedLossesState) -> Array:
        """Return the estimated probability of each event if it exceeds its threshold, else 0."""
        probabilities, errors = _estimate_probabilities(state)
        thresholds = jnp.where(data.estimators.is_direct, 0, self.threshold * errors)
        return jnp.where(probabilities > thresholds, probabilities, 0)


def _estimate_probabilities(state: ClippedLossesState) -> tuple[Array, Array]:
    """Return the estimated probability of each event and its standard error, both [J]."""
    total_weight, weighted_sum, squared_noise = state.sums.total
    total_weight = total_weight + 1
    return weighted_sum / total_weight, jnp.sqrt(squared_noise + _PRIOR_VARIANCE) / total_weight


def _compute_penalty(data: ClippedLossesData, probabilities: Array, now: Now) -> ParetoVector:
    """Return each leader's cumulative excess loss, if the events have these `probabilities`."""
    return now.t * jnp.minimum(probabilities @ data.amounts, _MAX_PENALTY)


def _make_event_estimators(game: Game, leaders: np.ndarray, events: np.ndarray) -> EventEstimator:
    """Return an estimator for each of the `events` [J, d], whose large losses the `leaders` [J] pay.

    If some actions reveal an event, the estimator uses the one whose losses are nearest to the leader's. Otherwise it
    is the estimator of minimum 2-norm.
    """
    analysis = analyze(game)
    signals = game.signal_matrix
    is_possible = signals.any(axis=2)
    min_norm_weights = np.linalg.lstsq(np.concatenate(signals).T, events.T)[0].T.reshape(-1, *is_possible.shape)

    def make_estimator(leader: int, event: np.ndarray, weights: np.ndarray) -> EventEstimator:
        implies_event = is_possible & (signals @ ~event == 0)  # [k, m]
        reveals_event = (implies_event * (signals @ event)).sum(axis=1) == event.sum()
        if reveals_event.any():
            costs = (analysis.scaled_loss - analysis.scaled_loss[analysis.leaders[leader][0]])[:, ~event]
            action = np.where(reveals_event, np.abs(costs).mean(axis=1), np.inf).argmin()
            sampling = np.eye(game.n_actions)[action]
            return EventEstimator(sampling[:, None] * implies_event, np.zeros(()), sampling, np.array(True))
        maxima = weights.max(axis=1, where=is_possible, initial=-np.inf)
        minima = weights.min(axis=1, where=is_possible, initial=np.inf)
        midpoints = (maxima + minima) / 2
        sampling = (maxima - minima) / (maxima - minima).sum()
        return EventEstimator(weights - midpoints[:, None], midpoints.sum(), sampling, np.array(False))

    estimators = map(make_estimator, leaders, events, min_norm_weights, strict=True)
    return jax.tree.map(lambda *arrays: np.stack(arrays, axis=-1), *estimators)
