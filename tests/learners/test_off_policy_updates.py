"""The learners on the log of another policy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pmjax as pm
from pmjax.core.learner import Observation
from pmjax.core.randomness import Now, make_key

PRICING = pm.games.easy_pricing(3)


@pytest.mark.parametrize(
    ("game", "learner", "symbols"),
    [
        (PRICING, pm.TsallisINF(), PRICING.signal[:, 1]),
        (PRICING, pm.TsallisINF("reduced_variance", rate=0.1), PRICING.signal[:, 1]),
        (PRICING, pm.NeighborhoodWatch2(eta=0.02), PRICING.signal[:, 1]),
        (pm.games.dueling_bandit(3, table=False), pm.REX3(), None),
    ],
    ids=["tsallis_inf", "reduced_variance", "neighborhood_watch2", "rex3"],
)
def test_expected_update_is_the_same_under_a_logging_policy(game, learner, symbols):
    symbols = np.float32(game.observations @ [1, 0, 0]) if symbols is None else symbols
    now = Now(jnp.int32(0), jnp.int32(0), make_key(0))
    data = jax.tree.map(jnp.asarray, learner.setup(game, 100))
    decision = jax.jit(learner.decide)(data, learner.init(data), now)
    logging_p = np.random.default_rng(0).dirichlet(np.ones(game.n_actions))

    @jax.jit
    def compute_estimates(action, symbol, p, target_p):
        return learner.update(data, decision.state, Observation(action, symbol, p, now, target_p)).estimates.total

    expected = sum(p * compute_estimates(a, symbols[a], decision.p, None) for a, p in enumerate(decision.p))
    actual = sum(
        p * compute_estimates(a, symbols[a], jnp.full(game.n_actions, p), decision.p) for a, p in enumerate(logging_p)
    )
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("learner", [pm.CBP(), pm.IDS(), pm.BPMTS()], ids=repr)
def test_count_based_learner_finds_best_action_on_skewed_log(learner):
    generator = np.random.default_rng(0)
    logging_p = np.array([0.2, 0.2, 0.6])
    distribution = np.array([0.1, 0.8, 0.1])
    actions = generator.choice(3, 4000, p=logging_p)
    outcomes = generator.choice(3, 4000, p=distribution)
    symbols = [PRICING.feedback[action][outcome] for action, outcome in zip(actions, outcomes, strict=True)]
    p = pm.history_probabilities(PRICING, learner, actions, symbols, propensities=logging_p[actions], progress=False)
    assert p[-500:, (PRICING.loss @ distribution).argmin()].mean() > 0.9
