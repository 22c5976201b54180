"""The expected loss estimate under a logging policy, by exact enumeration of actions and outcomes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pmjax as pm
from pmjax import ftrl
from pmjax.core.learner import Observation
from pmjax.core.pytree_dataclass import cast_to_32_bit
from pmjax.core.randomness import Now
from pmjax.core.summation import RunningSum

RNG = np.random.default_rng(0)
PRICING = pm.games.dynamic_pricing(3)
WITH_EXCLUDED_AND_DUPLICATE = pm.Game([[9, 9], [1, 0], [0, 1], [0, 1]], [[0, 0], [0, 0], [0, 1], [0, 1]])
LINEAR = pm.LinearGame(RNG.normal(size=(4, 3)), RNG.normal(size=(4, 2, 3)))
BETA = 50


def make_graph_game(adjacency):
    return pm.games.feedback_graph(adjacency, table=False)


CASES = {
    "mixing": (PRICING, ftrl.Capped(ftrl.Mixing())),
    "subgame": (WITH_EXCLUDED_AND_DUPLICATE, ftrl.ScheduledMixing(0.01)),
    "least squares": (PRICING, ftrl.Capped(ftrl.LeastSquares())),
    "solver": (pm.games.apple_tasting(), ftrl.Capped(ftrl.Optimizing())),
    "linear": (LINEAR, ftrl.Mixing()),
    "mixing on a graph": (make_graph_game(~np.eye(3, dtype=bool)), ftrl.Mixing()),
    "bandit": (make_graph_game(np.eye(3, dtype=bool)), ftrl.Arms()),
    "full information": (make_graph_game(np.ones((3, 3), bool)), ftrl.Arms()),
    "graph": (make_graph_game(~np.eye(3, dtype=bool)), ftrl.Arms()),
    "duel": (pm.games.dueling_bandit(3, table=False), ftrl.Arms()),
}


@pytest.mark.slow
@pytest.mark.parametrize(("game", "explorer"), CASES.values(), ids=CASES)
def test_loss_estimate_is_unbiased_under_logging_policy(game, explorer):
    learner = ftrl.Composed(ftrl.Tsallis(), ftrl.FixedRate(1 / BETA), explorer).for_game(game)
    with jax.enable_x64(True):
        learner, data = cast_to_32_bit(jax.tree.map(jnp.asarray, (learner, learner.setup(game, 100))))
    analysis = pm.analyze(game)
    leaders = [group[0] for group in analysis.leaders]
    # In a linear game, the outcomes are the unit vectors.
    actions, outcome_indices = np.transpose(list(itertools.product(range(game.n_actions), range(game.dimension))))
    symbols = (
        game.signal[actions, outcome_indices] if game.is_finite else game.observations[actions, :, outcome_indices]
    )
    propensities = np.arange(2.0, game.n_actions + 2) / np.arange(2, game.n_actions + 2).sum()
    now = Now(jnp.int32(0), jnp.int32(0), np.zeros(2, np.uint32))

    def update_from_log(decision, action, symbol):
        logged_p = jnp.full(game.n_actions, jnp.asarray(propensities)[action])
        return learner.update(data, decision.state, Observation(action, symbol, logged_p, now, decision.p))

    def play_logged_round(state, row):
        # The last leader trails, so the learner's own p differs greatly from the propensities.
        lags = 30.0 * BETA * (jnp.arange(len(leaders)) == len(leaders) - 1)
        decision = learner.decide(data, state._replace(estimates=RunningSum.of(lags)), now)
        decision = decision._replace(state=decision.state._replace(estimates=RunningSum.of(0 * lags)))
        updates = jax.vmap(update_from_log, (None, 0, 0))(decision, actions, symbols)
        return update_from_log(decision, *row), updates.estimates.total

    _, estimates = jax.lax.scan(play_logged_round, learner.init(data), (actions, symbols))
    actual = np.einsum("a,axb->xb", propensities, estimates[-1].reshape(game.n_actions, game.dimension, -1))
    expected = game.loss_matrix[leaders].T / analysis.scale
    if game.arms is not None and game.arms.pairs is not None:
        expected /= 2  # an arm's observed loss in a duel is (1 + its loss - the other's loss)/2
    np.testing.assert_allclose(actual - actual[:, :1], expected - expected[:, :1], atol=1e-4)
