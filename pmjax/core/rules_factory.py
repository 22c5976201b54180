"""Construction of the `Rules` of each class of game. A new class of game registers its model here."""

from functools import singledispatch

import numpy as np

from pmjax.core.linear_rules import GraphRules, LinearRules
from pmjax.core.rules import FiniteRules, Rules
from pmjax.games.arms import GraphGame
from pmjax.games.base import AnyGame
from pmjax.games.game import Game
from pmjax.games.linear import LinearGame
from pmjax.util.errors import UnsupportedGameError

_MIN_RELATIVE_SPACING = 2.0**-14  # float32 then keeps 10 bits of the difference between two values


@singledispatch
def make_rules(game: AnyGame) -> Rules:
    """Return the model of `game`, with host arrays and before `scale_losses`."""
    raise UnsupportedGameError(f"pmjax cannot simulate a {type(game).__name__}. Use a Game or a LinearGame.")


@make_rules.register
def _make_table_rules(game: Game) -> Rules:
    return FiniteRules(loss=game.loss, signal=game.signal, n_features=game.n_features)


@make_rules.register
def _make_graph_rules(game: GraphGame) -> Rules:
    adjacency = None if game.is_bandit else game.adjacency.astype(float)
    return GraphRules(loss=game.losses, adjacency=adjacency, n_features=game.n_features)


@make_rules.register
def _make_linear_rules(game: LinearGame) -> Rules:
    return LinearRules(
        loss=game.losses,
        observations=game.observations,
        sigma=np.float64(game.sigma),
        needs_float64=_has_clustered_column(game.losses) or _has_clustered_column(game.observations),
        noise=game.noise,
        domain=game.domain,
        n_features=game.n_features,
    )


def _has_clustered_column(features: np.ndarray) -> bool:
    """Return whether most distinct values in some column of `features` [..., d] are too close for float32."""
    values = np.sort(features.reshape(-1, features.shape[-1]), axis=0)
    spacings = np.diff(values, axis=0)
    is_distinct = spacings > 0
    close_counts = (is_distinct & (spacings < _MIN_RELATIVE_SPACING * np.abs(values[1:]))).sum(axis=0)
    return bool(((close_counts > 0) & (2 * close_counts >= is_distinct.sum(axis=0))).any())
