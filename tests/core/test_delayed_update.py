"""The expected loss estimate of a late update, by exact enumeration of actions and outcomes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pmjax as pm
from pmjax import ftrl
from pmjax.core.bound_learner import BoundLearner
from pmjax.core.delayed_update import DelayedUpdate
from pmjax.core.learner import Observation
from pmjax.core.pytree_dataclass import cast_to_32_bit
from pmjax.core.randomness import Now
from pmjax.core.summation import RunningSum
from pmjax.ftrl.large_losses import find_large_losses

RNG = np.random.default_rng(0)
PRICING = pm.games.dynamic_pricing(3)
WITH_EXCLUDED_AND_DUPLICATE = pm.Game([[9, 9], [1, 0], [0, 1], [0, 1]], [[0, 0], [0, 0], [0, 1], [0, 1]])
WITH_LARGE_LOSS = pm.Game([[0, 1, 1000], [1, 0, 1], [1, 1, 0]], [[0, 1, 2]] * 3)
LINEAR = pm.LinearGame(RNG.normal(size=(4, 3)), RNG.normal(size=(4, 2, 3)))
BANDIT = pm.games.feedback_graph(np.eye(3, dtype=bool), table=False)
GRAPH = pm.games.feedback_graph(~np.eye(3, dtype=bool), table=False)
DUEL = pm.games.dueling_bandit(3, table=False)
BETA = 50

# Each case has a game, an explorer, and the factor by which its estimates exceed the scaled losses.
CASES = {
    "mixing": (PRICING, ftrl.Capped(ftrl.Mixing()), 1),
    "scheduled mixing on a subgame": (WITH_EXCLUDED_AND_DUPLICATE, ftrl.ScheduledMixing(0.01), 1),
    "mixing with a normalizer": (LINEAR, ftrl.Mixing(), 1),
    "optimizing": (pm.games.apple_tasting(), ftrl.Capped(ftrl.Optimizing()), 1),
    "least squares": (PRICING, ftrl.BySize(ftrl.LeastSquares(), ftrl.LeastSquares()), 1),
    "clipped losses": (WITH_LARGE_LOSS, ftrl.ClippedLosses(ftrl.LeastSquares()), 1),
    "arms": (GRAPH, ftrl.Arms(), 1),
    "tsallis_inf": (BANDIT, pm.TsallisINF("reduced_variance").parts()[2], 1),
    "rex3": (DUEL, pm.REX3(gamma=0.3).parts()[2], 0.3 / 3),  # γ/n
}


def compute_scaled_losses(game, leaders):
    """Return [d, K]: the losses that the explorer estimates."""
    if game is WITH_LARGE_LOSS:
        assert find_large_losses(game).scale == 1
        return np.minimum(game.loss, 1).T
    return game.loss_matrix[leaders].T / pm.analyze(game).scale


@pytest.mark.slow
@pytest.mark.parametrize(("game", "explorer", "factor"), CASES.values(), ids=CASES)
def test_late_update_gives_unbiased_loss_estimate(game, explorer, factor):
    composed = ftrl.Composed(ftrl.Tsallis(), ftrl.FixedRate(1 / BETA), explorer).for_game(game)
    with jax.enable_x64(True):
        learner = cast_to_32_bit(jax.tree.map(jnp.asarray, BoundLearner(composed, composed.setup(game, 100))))
    leaders = [group[0] for group in pm.analyze(game).leaders]
    # In a linear game, the outcomes are the unit vectors.
    actions, outcomes = np.transpose(list(itertools.product(range(game.n_actions), range(game.dimension))))
    symbols = game.signal[actions, outcomes] if game.is_finite else game.observations[actions, :, outcomes]
    actions, symbols = cast_to_32_bit((actions, symbols))
    now = Now(jnp.int32(0), jnp.int32(0), np.zeros(2, np.uint32))
    update = DelayedUpdate(learner, Observation(actions[0], symbols[0], jnp.zeros(game.n_actions), now))

    def play_round(state, t):
        """Decide with another trailing leader in each round, and apply one observation, so that all state changes."""
        lags = 2.0 * BETA * (jnp.arange(len(leaders)) == t % len(leaders))
        decision = learner.decide(state._replace(estimates=RunningSum.of(lags)), now._replace(t=t), game.n_actions)
        row = t - t % game.dimension + t % 2  # outcome 0 or 1: after its large loss, ClippedLosses excludes an action
        observation = Observation(jnp.asarray(actions)[row], jnp.asarray(symbols)[row], decision.p + 0.1, now)
        return learner.update(state, decision, observation), decision

    @jax.jit
    def enumerate_late_estimates():
        _, decisions = jax.lax.scan(play_round, learner.init(), jnp.arange(len(actions)))
        early = jax.tree.map(lambda leaf: leaf[-2], decisions)
        latest = jax.tree.map(lambda leaf: leaf[-1], decisions)
        latest_state = latest.state._replace(estimates=RunningSum.of(jnp.zeros(len(leaders))))

        def estimate_losses(action, symbol):
            observation = Observation(action, symbol, early.p, now)
            record = update.make_record(update.select_stored_leaves(early.state), observation)
            return update.apply_record(latest_state, record).estimates.total

        return early.p, latest.p, jax.vmap(estimate_losses)(actions, symbols)

    early_p, latest_p, estimates = map(np.asarray, enumerate_late_estimates())
    assert np.abs(early_p - latest_p).max() > 0.05
    estimates = estimates.reshape(game.n_actions, game.dimension, -1)
    actual = np.einsum("a,axb->xb", early_p[early_p > 0], estimates[early_p > 0])
    expected = factor * compute_scaled_losses(game, leaders)
    np.testing.assert_allclose(actual - actual[:, :1], expected - expected[:, :1], atol=1e-4)
