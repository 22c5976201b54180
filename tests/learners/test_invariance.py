"""Changes to a game that cannot affect regret do not affect a learner's actions. The games share their shapes."""

import jax
import numpy as np
import pytest
from learner_fixtures import FINITE_GAME_LEARNERS

import pmjax as pm

LEARNER_CLASSES = [learner_class for learner_class in FINITE_GAME_LEARNERS.values() if learner_class is not pm.Uniform]
THRESHOLDS = [[0, 0, 0], [0, 1, 1], [0, 0, 1]]


def sample_instance(rng):
    """Return losses and a distribution. Each symbol determines its action's loss, so every learner supports it."""
    while True:
        loss = np.take_along_axis(rng.integers(0, 16, (3, 2)) / 8, np.array(THRESHOLDS), axis=1)
        if len(pm.analyze(pm.Game(loss, THRESHOLDS)).leaders) == 3:
            return loss, rng.dirichlet([2, 2, 2])


def simulate_game(learner, loss, feedback, distribution, horizon=300, **options):
    environment = pm.Stochastic(distribution)
    return pm.simulate(
        pm.Game(loss, feedback), learner, environment, horizon, 16, checkpoints=1, progress=False, **options
    )


@pytest.mark.parametrize("learner_class", LEARNER_CLASSES)
@pytest.mark.slow
def test_learner_is_invariant_to_offsets_expensive_actions_and_duplicates(learner_class):
    rng = np.random.default_rng(0)
    for cost in 2.5, 1e3, 1e12:
        loss, distribution = sample_instance(rng)
        rows = [0, 1, 2, 2]  # the last action is a duplicate, so that the runs use identical random draws

        def simulate_counts(
            extra_loss, extra_feedback, offsets=0.0, perturbation=0.0, loss=loss, distribution=distribution, rows=rows
        ):
            losses = np.vstack([loss[rows] + np.outer([0, 0, 0, perturbation], [1, -1, 1]), extra_loss]) + offsets
            return simulate_game(
                learner_class(), losses, [*np.array(THRESHOLDS)[rows], extra_feedback], distribution
            ).action_counts

        expected = simulate_counts(loss[0] + 1, [0, 0, 0])
        assert not expected[:, 4].any() and expected[:, 2:4].sum() > 0
        for extra_feedback in [0, 0, 0], [0, 1, 1], [0, 1, 2]:
            expensive_loss = np.full(
                3, cost + 100 * (extra_feedback[2] == 2)
            )  # a cheap, fully informative action would be played
            np.testing.assert_array_equal(
                simulate_counts(expensive_loss, extra_feedback, offsets=rng.integers(-(2**40), 2**40, 3)), expected
            )
        np.testing.assert_array_equal(simulate_counts(loss[0] + 1, [0, 0, 0], perturbation=1e-11), expected)


@pytest.mark.parametrize("learner_class", LEARNER_CLASSES)
def test_regret_is_invariant_to_action_order_and_near_ties(learner_class):
    rng = np.random.default_rng(1)
    loss, distribution = sample_instance(rng)
    rows = np.array([0, 1, 2, 2, 2])
    results = []
    for _ in range(3):
        order = rng.permutation(rows)
        perturbed = loss[order] + 1e-12 * rng.normal(size=(5, 3))
        results.append(simulate_game(learner_class(), perturbed, np.array(THRESHOLDS)[order], distribution))
    for other in results[1:]:
        assert abs(other.mean[-1] - results[0].mean[-1]) <= 4 * np.hypot(other.stderr[-1], results[0].stderr[-1]) + 1


@pytest.mark.slow
@pytest.mark.parametrize("learner_class", [pm.CBP, pm.NeighborhoodWatch2, pm.PMDMED])
def test_learner_handles_thin_cells_and_near_duplicates(learner_class):
    for epsilon in 3e-8, 1e-7, 1e-5:
        for third_loss in [-epsilon, 1 + 2 * epsilon], [0.5 - epsilon, 0.5 - epsilon]:
            for distribution in [0.2, 0.8], [0.8, 0.2]:
                result = simulate_game(learner_class(), [[1, 0], [0, 1], third_loss], [[0, 1]] * 3, distribution, 2000)
                assert result.mean[-1] < (20 if learner_class is not pm.NeighborhoodWatch2 else 300), (
                    epsilon,
                    third_loss,
                )


@pytest.mark.slow
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [2, 1, 0, 3]])
def test_pm_dmed_uses_feedback_of_every_duplicate(order):
    loss = [[0, 1, 1], [1, 1, 0], [0, 1, 1], [1, 1, 2]]
    feedback = [[1, 1, 0], [0, 0, 0], [1, 0, 1], [0, 0, 1]]
    result = simulate_game(pm.PMDMED(), np.array(loss)[order], np.array(feedback)[order], [0.6, 0.25, 0.15], 5000)
    assert result.mean[-1] < 30


def test_duplicates_with_different_feedback_are_one_leader():
    loss = [[0, 1, 1], [1, 0, 0], [0, 1, 1]]
    feedback = [[0, 1, 0], [0, 0, 0], [0, 0, 1]]
    result = simulate_game(pm.BOBWGlobal(), loss, feedback, [0.9, 0.05, 0.05], 10_000, record=["q", "entropy"])
    np.testing.assert_allclose(result.q[:, -1], [[0.5, 0, 0.5]] * 16, atol=0.02)
    assert result.entropy.max() < 0.1  # log 2, if they were two leaders


@pytest.mark.slow
def test_bobw_queries_less_as_query_cost_rises():
    query_counts = []
    for cost in 1, 10, 1e3, 1e12:
        game = pm.games.label_efficient(cost)
        result = simulate_game(pm.BOBW(), game.loss, game.signal, [0.1, 0.9], 2000)
        assert result.max_gap.max() <= 0.02 + 1e-6 and result.mean[-1] < 2000
        query_counts.append(result.action_counts[:, 2].mean())
    assert query_counts == sorted(query_counts, reverse=True) and query_counts[1] > 1


def test_theory_preset_plays_every_action_with_unit_losses():
    loss = [[1, 1e6], [0, 1e6 + 1], [8, 1e6 + 8]]
    feedback = [[0, 0], [0, 1], [0, 0]]
    result = simulate_game(pm.BOBWGlobal.theory(), loss, feedback, [0.4, 0.6], record=["p", "gamma"])
    np.testing.assert_allclose(result.p[..., 2], result.gamma / 3, rtol=1e-5)
    assert pm.BOBWGlobal.theory().scale(pm.Game(loss, feedback)) == 8 == pm.BOBWLocal.theory().scale(result.game)


@pytest.mark.slow
def test_subgame_reports_and_gradients_refer_to_full_game():
    apple = pm.games.apple_tasting()
    environment = pm.Stochastic([0.4, 0.6])
    game = pm.Game([[100, 100], *apple.loss], [[0, 0], *apple.signal])
    actual, expected = (
        pm.simulate(variant, pm.BOBW(), environment, 50, 16, record=["q", "estimator"]) for variant in (game, apple)
    )
    np.testing.assert_allclose(actual.q, np.pad(expected.q, [(0, 0), (0, 0), (1, 0)]), atol=1e-5)
    np.testing.assert_allclose(actual.estimator[:, :, 2, :, 1:], expected.estimator[:, :, 1], atol=1e-4)
    gradients = [
        jax.grad(lambda c, variant=variant: pm.expected_regret(variant, pm.BOBWGlobal(c2=c), environment, 50, 16))(0.3)
        for variant in (game, apple)
    ]
    assert float(gradients[0]) == pytest.approx(float(gradients[1]), rel=1e-3)


@pytest.mark.slow
def test_default_tolerance_adds_little_regret_on_badly_scaled_game():
    loss = [[0.3, 0.5, 0.6], [0.6, 0.2, 0.5], [10, 0.4, 0.1]]
    actual, precise = (simulate_game(pm.BOBW(tolerance=x), loss, THRESHOLDS, [0, 0.2, 0.8], 2000) for x in (0.02, 2e-3))
    assert actual.mean[-1] == pytest.approx(precise.mean[-1], rel=0.03)
