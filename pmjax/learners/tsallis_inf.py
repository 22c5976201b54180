"""Tsallis-INF, the best-of-both-worlds learner for bandit feedback."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.action_groups import ActionSubset, expand_to_actions, select_action_groups
from pmjax.core.learner import Learner
from pmjax.core.types import HostOrDeviceArray, Index, ParetoVector, PyTree, Scalar
from pmjax.ftrl import FTRL, Explorer, Leader, Parts, Play, PowerRate, ScaledGame, Tsallis
from pmjax.games.analysis import analyze
from pmjax.games.base import AnyGame
from pmjax.games.game import Game
from pmjax.util.errors import UnsupportedGameError
from pmjax.util.names import check_names
from pmjax.util.validation import check_number

_DEFAULT_RATES = {"importance_weighted": 2.0, "reduced_variance": 4.0}


class _BanditTables(NamedTuple):
    pareto: HostOrDeviceArray  # [k, K]
    symbol_losses: HostOrDeviceArray | None  # in a finite game, [k, m]: the loss in [0, 1] that each symbol implies

    def read_loss(self, action: Index, symbol: Array) -> Scalar:
        if self.symbol_losses is None:
            return symbol[action if len(symbol) > 1 else 0]
        return self.symbol_losses[action, symbol]

    def get_arm_shares(self, action: Index) -> ParetoVector:
        """Return row `action` of `pareto`."""
        action_count, arm_count = self.pareto.shape
        if action_count == arm_count:
            return jnp.where(jnp.arange(action_count) == action, 1.0, 0.0)
        return jnp.asarray(self.pareto)[action]


class _BanditExplorer(Explorer):
    """Plays p = q. With `has_baselines`, its state is p and the baselines B."""

    has_baselines: bool

    is_builtin = True

    @property
    def continuous(self) -> bool:  # type: ignore[override]
        """False with baselines, which jump where p crosses η²."""
        return not self.has_baselines

    def plays(self, game: AnyGame) -> bool:
        return TsallisINF.plays(game)

    def actions(self) -> ActionSubset:
        return "pareto"

    def setup(self, scaled: ScaledGame) -> _BanditTables:
        if not scaled.game.is_finite:
            return _BanditTables(scaled.pareto, None)
        symbol_losses, _ = _fit_symbol_losses(scaled.game)
        return _BanditTables(scaled.pareto, symbol_losses / symbol_losses.max())

    def init(self, data: _BanditTables) -> PyTree:
        return tuple(map(jnp.zeros, data.pareto.shape)) if self.has_baselines else ()

    def plan(self, data: _BanditTables, state: PyTree, leader: Leader) -> tuple[PyTree, Play]:
        p = expand_to_actions(data.pareto, leader.weights.q)
        if self.has_baselines:
            eta = 2 / leader.beta
            state = p, jnp.where(leader.weights.q >= eta**2, 0.5, 0)
        return state, Play(p, jnp.zeros(()))

    def estimate(self, data: _BanditTables, state: PyTree, action: Index, symbol: Index) -> ParetoVector:
        shares = data.get_arm_shares(action)
        loss = data.read_loss(action, symbol)
        if not self.has_baselines:
            return shares * loss
        p, baselines = state
        return shares * (loss - baselines) + baselines * p[action]


class TsallisINF(FTRL):
    """A bandit learner, for games whose feedback determines the loss of the action played. It uses nothing else.

    The arms are the Pareto actions. In a table, a cost that all of them share under an outcome is taken out of the
    losses, if that does not widen their range. It also plays feedback graphs in which every arm has a self-loop.

        p_i = 4/(η_t (Y_i - x))², with x < min Y such that p sums to 1,   η_t = rate/√t
        ŷ_i = 1[A = i] (loss - B_i)/p_i + B_i

    The losses are scaled into [0, 1]. The source proves √T regret against an adversary, and log T regret under
    stochastic outcomes if the best arm is unique.

    >>> TsallisINF("reduced_variance")
    TsallisINF(estimator='reduced_variance')

    Args:
        estimator: "importance_weighted" for B_i = 0, or "reduced_variance" for B_i = 1[p_i ≥ η_t²]/2.
        rate: by default 2 for the first estimator and 4 for the second.

    Source: Zimmert and Seldin's algorithm, with the constants of its public implementations.
    """

    estimator: str = "importance_weighted"
    rate: float | None = None

    is_builtin = True

    def validate(self) -> None:
        check_names("estimator", [self.estimator], _DEFAULT_RATES)
        check_number("rate", self.rate, strict=True, allowed_values=(None,))

    @classmethod
    def plays(cls, game: AnyGame) -> bool:
        if game.is_finite:
            return True
        return game.arms is not None and game.arms.adjacency is not None and bool(game.arms.adjacency.diagonal().all())

    def for_game(self, game: Any) -> Learner:
        if game.is_finite and analyze(game).game_class != "trivial":
            _check_bandit_feedback(game.subgame([group[0] for group in select_action_groups(game, "pareto")]))
        return super().for_game(game)

    def parts(self) -> Parts:
        rate = _DEFAULT_RATES[self.estimator] if self.rate is None else self.rate
        return Tsallis(), PowerRate(2 / rate, 0.5), _BanditExplorer(self.estimator == "reduced_variance")


def _fit_symbol_losses(game: Game) -> tuple[np.ndarray, float]:
    """Return the f [k, m] that solves L[a, x] = f[a, Φ[a, x]] + c[x] for the scaled losses, and the largest residual.

    The unknowns c and f are the nodes of a bipartite graph with an edge for each (a, x). The equations are solved along
    a spanning tree of each connected component, in which the least f is then set to 0.
    """
    from scipy import sparse
    from scipy.sparse.csgraph import breadth_first_order, connected_components

    k, m, d = game.signal_matrix.shape
    loss = analyze(game).scaled_loss
    node_count = d + k * m
    symbol_nodes = d + m * np.arange(k)[:, None] + game.signal  # the first d nodes are the outcomes
    edges = np.tile(np.arange(d), k), symbol_nodes.ravel()
    graph = sparse.coo_array((np.ones(k * d), edges), (node_count, node_count)).tocsr()
    _, components = connected_components(graph, directed=False)
    values = np.zeros(node_count)
    for root in np.unique(components[:d], return_index=True)[1]:
        order, parents = breadth_first_order(graph, root, directed=False)
        for child in order[1:]:
            outcome, symbol_node = sorted((child, parents[child]))
            values[child] = loss[(symbol_node - d) // m, outcome] - values[parents[child]]
        minimum = values[order[order >= d]].min()
        values[order] += np.where(order < d, minimum, -minimum)
    return values[d:].reshape(k, m), float(np.abs(values[symbol_nodes] + values[:d] - loss).max())


def _check_bandit_feedback(game: Game) -> None:
    """Raise an `UnsupportedGameError` unless each action's symbol determines its loss, up to a cost that all share."""
    symbol_losses, residual = _fit_symbol_losses(game)
    scale = analyze(game).scale
    tolerance = 1e-6 + 8 * game.rounding.max() / scale
    if residual <= tolerance and symbol_losses.max() <= game.loss_range / scale + tolerance:
        return
    loss_by_symbol = np.zeros(symbol_losses.shape)
    np.put_along_axis(loss_by_symbol, game.signal, game.loss, axis=1)
    conflicts = np.abs(np.take_along_axis(loss_by_symbol, game.signal, 1) - game.loss)
    action, outcome = np.unravel_index(conflicts.argmax(), conflicts.shape)
    raise UnsupportedGameError(
        f"TsallisINF needs feedback that determines the loss of the played action, but action {game.actions[action]!r} "
        f"shows {game.feedback[action][outcome]!r} for a loss of {game.loss[action, outcome]:g} and for other losses. "
        "Use a partial monitoring learner, such as BOBW."
    )
