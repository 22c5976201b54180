"""NeighborhoodWatch2: exponential weights among each action's neighbours, combined by a stationary distribution."""

import math
from functools import lru_cache
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.learner import Decision, Learner, Observation
from pmjax.core.padding import Padding, pad_array
from pmjax.core.randomness import Now
from pmjax.core.summation import RunningSum
from pmjax.core.types import Constant, HostOrDeviceArray
from pmjax.core.wrappers import player_for
from pmjax.games.analysis import analyze
from pmjax.games.estimators import compute_min_max_norm_estimator
from pmjax.games.game import Game
from pmjax.learners.confidence.neighbor_graph import SIZE_LIMIT_ADVICE, NeighborGraph
from pmjax.util.validation import check_limit, check_number

MAX_LEADERS = 32

_MAX_EXPONENT = 60.0  # keeps every transition probability positive in float32


class NeighborhoodTables(NamedTuple):
    """For K distinct Pareto actions, ordered so that each but the first has an earlier neighbour."""

    leader_indicators: HostOrDeviceArray  # [k, K]: one-hot columns
    is_adjacent: HostOrDeviceArray  # bool [K, K], true on the diagonal
    vectors: HostOrDeviceArray  # [k, m, K, K]: at [..., i, j], the v that estimates L_j - L_i
    neighborhoods: HostOrDeviceArray  # [K, K, k]: N_ij, empty on the diagonal
    mixtures: HostOrDeviceArray  # [J, K]: the losses of the J other played actions, as mixtures of the K
    transfers: (
        HostOrDeviceArray  # [k, J]: the change in p when one of those takes a unit of probability from its mixture
    )
    is_played: HostOrDeviceArray  # [k]: 1 for the actions in some N_ij
    max_entry: HostOrDeviceArray  # V
    horizon: Constant = 1.0

    def pad_shapes(self, padding: Padding) -> Self:
        """Return the tables with k leaders. A padded leader leads to the first one, and none leads to it."""
        actions = padding.actions
        k = actions.size
        is_padding_transition = np.outer(np.arange(k) >= len(self.is_adjacent), np.arange(k) == 0)
        return self._replace(
            leader_indicators=pad_array(self.leader_indicators, actions, k),
            is_adjacent=pad_array(self.is_adjacent, k, k) | is_padding_transition,
            vectors=pad_array(self.vectors, actions, padding.symbol_count, k, k),
            neighborhoods=pad_array(self.neighborhoods, k, k, actions),
            mixtures=pad_array(self.mixtures, len(self.mixtures), k),
            transfers=pad_array(self.transfers, actions),
            is_played=pad_array(self.is_played, actions),
        )


class NeighborhoodState(NamedTuple):
    estimates: RunningSum  # [K, K]: Σ Z̃
    stationary: Array  # [K]: this round's P̃


@lru_cache(maxsize=16)
def _make_tables(game: Game) -> NeighborhoodTables:
    from scipy.sparse.csgraph import breadth_first_order

    graph = NeighborGraph.from_game(game)
    leader_count = len(graph.leaders)
    check_limit(leader_count, MAX_LEADERS, "distinct Pareto actions", SIZE_LIMIT_ADVICE, "NeighborhoodWatch2")
    loss = analyze(game).scaled_loss
    is_adjacent = np.eye(leader_count, dtype=bool)
    is_adjacent[*graph.edges.T] = True
    is_adjacent = is_adjacent | is_adjacent.T
    order = breadth_first_order(is_adjacent, 0, return_predecessors=False)
    ordered_edges = np.argsort(order)[graph.edges]

    vectors = np.zeros((game.n_actions, game.n_symbols, leader_count, leader_count))
    neighborhoods = np.zeros((leader_count, leader_count, game.n_actions))
    mixtures = graph.members[order].T.astype(float)
    for (first, second), (i, j), is_member in zip(graph.pairs, ordered_edges, graph.neighborhoods, strict=True):
        # v is the estimator of a game on N_ij in which action 1 has the loss difference and the others have none.
        difference = loss[second] - loss[first]
        local_loss = np.outer(np.arange(is_member.sum()) == 1, difference)
        estimator = compute_min_max_norm_estimator(Game(local_loss, game.signal[is_member]), [0, 1])
        vectors[is_member, : estimator.shape[1], i, j] = estimator[..., 1] - estimator[..., 0]
        neighborhoods[i, j] = neighborhoods[j, i] = is_member
        is_between = is_member & ~mixtures.any(axis=1)
        share = np.clip((loss[is_between] - loss[first]) @ difference / (difference @ difference), 0, 1)
        mixtures[is_between, i] = 1 - share
        mixtures[is_between, j] = share

    identity = np.eye(game.n_actions)
    leader_indicators = identity[:, graph.leaders][:, order]
    is_played = graph.neighborhoods.any(axis=0)
    is_mixture = is_played & ~leader_indicators.any(axis=1)
    return NeighborhoodTables(
        leader_indicators=leader_indicators,
        is_adjacent=is_adjacent[order][:, order],
        vectors=vectors - vectors.swapaxes(2, 3),
        neighborhoods=neighborhoods,
        mixtures=mixtures[is_mixture],
        transfers=identity[:, is_mixture] - leader_indicators @ mixtures[is_mixture].T,
        is_played=is_played.astype(float),
        max_entry=np.asarray(np.abs(vectors).max()),
    )


def compute_stationary_distribution(transitions: Array) -> Array:
    """Return the stationary distribution of a Markov chain in which each state but the first can reach an earlier one.

    States are eliminated from the last. There is no subtraction, so tiny probabilities keep their relative accuracy.
    """
    if len(transitions) == 1:
        return jnp.ones(1)
    entering = transitions[:-1, -1]
    leaving = transitions[-1, :-1]
    outflow = leaving.sum()
    reduced = compute_stationary_distribution(transitions[:-1, :-1] + entering[:, None] * (leaving * (1 / outflow)))
    inflow = reduced @ entering
    return jnp.append(reduced * (outflow / (outflow + inflow)), inflow / (outflow + inflow))


class NeighborhoodWatch2(Learner):
    """Each Pareto action runs exponential weights over its neighbours, and p is their stationary distribution.

        Q_ia ∝ exp(-η Σ_s Z̃_sia) for a = i and its neighbours,   P̃ = P̃ Q,   p = (1 - γ) redistribute(P̃) + γ/K
        Z̃_ia = P̃_i v_ai(A, σ)/p_A - η V² Σ_{b in N_ai} P̃_i²/p_b,   V = max|v|,   γ = V K η

    K counts the actions that lie in some N_ab; no other is played. `redistribute` moves probability to the degenerate
    and duplicate ones without changing the expected loss. It is for any outcomes in a locally observable game with
    at most 32 Pareto actions, counting duplicates once. The vectors v have the least max-norm. On another policy's log,
    the logged propensity replaces p_A, so the expected update is unchanged.

    >>> NeighborhoodWatch2(eta=0.01)
    NeighborhoodWatch2(eta=0.01)

    Args:
        eta: η for losses in units of `analyze(game).scale`, above 0, or "theory" for sqrt(log(K/δ)/(T K))/V.
        delta: δ, between 0 and 1: the probability with which the theorem's bound may fail.

    Source: Lattimore and Szepesvári, Cleaning up the Neighborhood (ALT 2019), Algorithm 1 and Theorem 4. γ is capped
    at 1/2, which their Lemma 12 assumes. No entry of Q_i falls below exp(-60) of the largest, so that the chain stays
    connected in float32.
    """

    eta: float | str = "theory"
    delta: float = 0.05

    is_builtin = True
    continuous = True

    def validate(self) -> None:
        check_number("eta", self.eta, strict=True, allowed_values=("theory",))
        check_number("delta", self.delta, maximum=math.nextafter(1, 0), strict=True)

    def for_game(self, game: Game) -> Learner:
        return player_for(self, game, locally=True)

    def setup(self, game: Game, horizon: int) -> NeighborhoodTables:
        return _make_tables(game)._replace(horizon=float(horizon))

    def init(self, data: NeighborhoodTables) -> NeighborhoodState:
        return NeighborhoodState(RunningSum.of(jnp.zeros(data.is_adjacent.shape)), jnp.zeros(len(data.is_adjacent)))

    def _compute_eta(self, data: NeighborhoodTables) -> Constant:
        if not isinstance(self.eta, str):
            return self.eta
        played_count = data.is_played.sum()
        return jnp.sqrt(jnp.log(played_count / self.delta) / (data.horizon * played_count)) / data.max_entry

    def decide(self, data: NeighborhoodTables, state: NeighborhoodState, now: Now) -> Decision:
        eta = self._compute_eta(data)
        played_count = data.is_played.sum()
        estimates = state.estimates.total  # 0 outside a neighbourhood, as on the diagonal
        lags = estimates - estimates.min(axis=1, keepdims=True)
        weights = jnp.exp(-jnp.minimum(eta * lags, _MAX_EXPONENT)) * data.is_adjacent
        stationary = compute_stationary_distribution(weights * (1 / weights.sum(axis=1, keepdims=True)))
        p = q = jnp.matmul(data.leader_indicators, stationary)
        if len(data.mixtures):  # the paper's sequential rule moves these amounts, in any order
            capacities = jnp.where(data.mixtures > 0, stationary * (1 / jnp.maximum(data.mixtures, 1e-30)), jnp.inf)
            p = q + data.transfers @ capacities.min(axis=1) * (0.5 / played_count)
        gamma = jnp.minimum(data.max_entry * played_count * eta, 0.5)
        p = (1 - gamma) * p + gamma / played_count * data.is_played
        return Decision(p, NeighborhoodState(state.estimates, stationary), {"q": q, "gamma": gamma})

    def update(self, data: NeighborhoodTables, state: NeighborhoodState, observation: Observation) -> NeighborhoodState:
        inverse_p = 1 / jnp.maximum(observation.p, 1e-30)
        estimate = data.vectors[observation.action, observation.symbol] * inverse_p[observation.action]
        # The bonus uses the learner's own distribution, so the expected update is the same on another policy's log.
        own_inverse_p = inverse_p if observation.target_p is None else 1 / jnp.maximum(observation.target_p, 1e-30)
        stationary = state.stationary[:, None]
        bonus = self._compute_eta(data) * data.max_entry**2 * stationary * (data.neighborhoods @ own_inverse_p)
        return state._replace(estimates=state.estimates.add(stationary * (estimate - bonus)))
