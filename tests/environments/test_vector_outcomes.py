"""The environments of games whose outcome is a vector, against NumPy."""

import itertools
import json
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from learner_fixtures import RoundRobinLearner

import pmjax as pm

GENERATOR = np.random.default_rng(0)
MEANS = GENERATOR.uniform(0.1, 0.9, 13)
FEATURES = np.array([[1, 0], [0, 1], [0.5, 0.6]])
PLAY_COUNT = 200  # of each action

APPLE_TASTING = pm.games.apple_tasting()
BANDIT = pm.games.bandit(13)
BERNOULLI_LINEAR_BANDIT = pm.games.linear_bandit(FEATURES, "bernoulli")


def run_round_robin(game, environment, **options):
    return pm.simulate(
        game, RoundRobinLearner(), environment, PLAY_COUNT * game.n_actions, 64, progress=False, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "make_environment", "theta"),
    [
        (BANDIT, pm.Bernoulli, MEANS),
        (pm.games.feedback_graph(GENERATOR.random((13, 13)) < 0.4), pm.Bernoulli, MEANS),
        (pm.games.dueling_bandit(3, table=False), pm.Bernoulli, MEANS[:3]),
        (pm.games.linear_bandit(FEATURES, sigma=0.5), pm.Linear, [-0.3, 2]),
        (BERNOULLI_LINEAR_BANDIT, pm.Linear, [0.3, 0.9]),
        (pm.LinearGame.of(pm.games.dynamic_pricing(3)), pm.Stochastic, [0.5, 0.3, 0.2]),
    ],
    ids=["bandit", "graph", "duel", "gaussian", "bernoulli", "categorical"],
)
def test_feedback_has_documented_mean_and_variance(game, make_environment, theta):
    result = run_round_robin(game, make_environment(theta))
    mean = result.symbol_sums.mean(axis=0) / PLAY_COUNT
    variance = result.squared_symbol_sums.mean(axis=0) / PLAY_COUNT - mean**2
    expected_mean = game.observations @ theta
    expected_variances = {"gaussian": 0.25, "coins": game.observations**2 @ np.multiply(theta, np.subtract(1, theta))}
    assert mean == pytest.approx(expected_mean, abs=0.025)
    assert variance == pytest.approx(expected_variances.get(game.noise, expected_mean * (1 - expected_mean)), abs=0.025)
    losses = game.losses @ theta
    assert result.regret[:, -1] == pytest.approx(PLAY_COUNT * (losses - losses.min()).sum(), rel=1e-5)
    for copy in pm.games.from_dict(json.loads(json.dumps(game.to_dict()))), pickle.loads(pickle.dumps(game)):
        assert (copy, hash(copy), type(copy)) == (game, hash(game), type(game))


def test_bernoulli_arms_are_independent_and_equal_under_any_feedback():
    bandit = run_round_robin(BANDIT, pm.Bernoulli(MEANS))
    full_information = run_round_robin(pm.games.full_information(13), pm.Bernoulli(MEANS))
    assert np.array_equal(bandit.symbol_sums[..., 0], np.diagonal(full_information.symbol_sums, axis1=1, axis2=2))
    assert np.abs(np.corrcoef(full_information.symbol_sums.reshape(-1, 13).T) - np.eye(13)).max() < 0.15


def test_small_games_of_arms_are_finite_and_keep_their_structure():
    for make_game, max_arms in (pm.games.bandit, 12), (pm.games.full_information, 10), (pm.games.dueling_bandit, 12):
        assert isinstance(make_game(max_arms + 1), pm.LinearGame)
        assert make_game(3).arms == make_game(3, table=False)
    assert pm.games.feedback_graph().arms.adjacency.tolist() == (1 - np.eye(3)).tolist()
    assert pm.games.bandit(3).with_loss(2 * pm.games.bandit(3).loss).arms is None
    assert APPLE_TASTING.arms is None


@pytest.mark.slow
def test_bernoulli_on_finite_game_equals_product_distribution():
    distribution = [np.prod(np.where(x, MEANS[:3], 1 - MEANS[:3])) for x in itertools.product((0, 1), repeat=3)]
    actual = run_round_robin(pm.games.bandit(3), pm.Bernoulli(pd.Series(MEANS[:3], list("012"))[::-1]))
    expected = run_round_robin(pm.games.bandit(3), pm.Stochastic(distribution))
    assert np.array_equal(actual.symbol_sums, expected.symbol_sums)
    assert actual.regret == pytest.approx(expected.regret)


@pytest.mark.slow
def test_switching_and_replay_count_regret_against_best_arm():
    phases = np.array([MEANS, MEANS[::-1]])
    log = GENERATOR.random((64, 2600, 13))
    switching = pm.Switching([pm.Bernoulli(means) for means in phases], [1000, 1600])
    for environment, losses in (switching, np.repeat(phases, [1000, 1600], 0)[None]), (pm.Replay(log), log):
        result = run_round_robin(BANDIT, environment)
        played_losses = losses[:, np.arange(2600), np.arange(2600) % 13]
        expected = np.resize(played_losses.sum(1) - losses.sum(1).min(1), 64)
        assert result.regret[:, -1] == pytest.approx(expected, abs=1e-3)
    assert result.symbol_sums[..., 0] == pytest.approx(played_losses.reshape(64, PLAY_COUNT, 13).sum(axis=1), rel=1e-4)


@pytest.mark.slow
def test_replay_takes_rows_of_losses_in_finite_game_of_arms():
    game = pm.games.bandit(3)
    log = GENERATOR.integers(2, size=(600, 3))
    frame = pd.DataFrame(log, columns=list("012"))[list("201")]
    rows, indices, halved = (run_round_robin(game, pm.Replay(x)) for x in (frame, log @ [4, 2, 1], log / 2))
    assert rows.game == game
    assert np.array_equal(rows.regret, indices.regret)
    assert halved.regret == pytest.approx(rows.regret / 2)


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["early", "spread"])
@pytest.mark.parametrize(
    ("game", "environment", "target"),
    [
        (BANDIT, pm.Bernoulli(MEANS), np.arange(13) == MEANS.argmin()),
        (pm.games.linear_bandit(FEATURES, sigma=0.5), pm.Linear([-0.3, 2]), [0.3, -2]),
    ],
    ids=["arms", "linear"],
)
def test_corrupted_spends_budget_on_default_target(game, environment, target, attack):
    result = run_round_robin(game, pm.Corrupted(environment, 400, attack), record="clean_regret")
    assert 375 < result.corruption.mean() <= result.corruption.max() <= 400.001
    theta = environment.rows
    cost = 1 if game.noise == "coins" else np.abs(game.losses @ (theta - target)).max()
    replaced_fraction = result.corruption.mean() / cost / result.rounds[-1]
    expected_mean = game.observations @ (theta + replaced_fraction * (target - theta))
    assert result.symbol_sums.mean(axis=0) / PLAY_COUNT == pytest.approx(expected_mean, abs=0.03)
    losses = game.losses @ theta
    assert result.clean_regret[:, -1] == pytest.approx(PLAY_COUNT * (losses - losses.min()).sum(), rel=1e-5)


def test_replay_regret_keeps_precision_under_offset():
    game = pm.games.linear_bandit(np.eye(2))
    rows = GENERATOR.random((400, 2))
    expected = rows[range(400), np.arange(400) % 2].sum() - rows.sum(axis=0).min()
    for log in rows + 1e9, [*rows, [1e12, 0]]:  # the large entry is after the horizon
        assert run_round_robin(game, pm.Replay(log)).mean[-1] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_adaptive_is_equal_on_finite_and_vector_forms_of_bandit():
    class FixedPolicyLearner(RoundRobinLearner):
        def probabilities(self, data, state, now):
            return jnp.array([0.5, 0.2, 0.3])

    finite, vector = (
        pm.simulate(pm.games.bandit(3, x), FixedPolicyLearner(), pm.Adaptive(), 50, 4) for x in (True, False)
    )
    assert np.array_equal(finite.regret, vector.regret)
    assert finite.mean[-1] > 30


@pytest.mark.parametrize(
    ("game", "make_environment", "message"),
    [
        (BANDIT, lambda: pm.Bernoulli(MEANS[:3]), "means has 3 numbers, but the game has 13"),
        (pm.games.bandit(3), lambda: pm.Bernoulli(MEANS), "the game has 3 arms"),
        (BANDIT, lambda: pm.Bernoulli(MEANS + 1), "A mean is"),
        (BANDIT, lambda: pm.Bernoulli([MEANS] * 2), "per_run"),
        (BANDIT, lambda: pm.Bernoulli(pd.Series(MEANS[:12], list(map(str, range(12))))), "no number for 12"),
        (APPLE_TASTING, lambda: pm.Bernoulli([0.5, 0.5]), "games of arms"),
        (APPLE_TASTING, lambda: pm.Linear([0.5, 0.5]), "for a LinearGame"),
        (BERNOULLI_LINEAR_BANDIT, lambda: pm.Linear([1, 1]), "mean 1.1"),
        (BANDIT, lambda: pm.Replay(np.full((20, 13), 2)), r"2, but .* \[0, 1\]"),
        (BANDIT, lambda: pm.Replay(np.full((20, 13), np.nan)), r"outcomes\[0, 0\] is nan"),
        (BANDIT, lambda: pm.Stochastic(MEANS), "For arms use Bernoulli"),
        (BANDIT, lambda: pm.Replay([0] * 20), "a row of 13"),
        (BANDIT, lambda: pm.Corrupted(pm.Bernoulli(MEANS), 5, target=3), "a vector of 13"),
        (APPLE_TASTING, lambda: pm.Replay([0] * 20, [[1, 2]] * 19 + [[1, None]]), r"contexts\[19, 1\] is None"),
        (APPLE_TASTING, lambda: pm.Replay([0] * 20, [[1, 2]] * 21), "20 outcomes but 21 contexts"),
        (APPLE_TASTING, lambda: pm.Replay([0] * 20, np.ones((3, 20, 2))), r"contexts has shape \(3, 20, 2\)"),
        (APPLE_TASTING, lambda: pm.Contextual([0.9, 0.9], "linear", "uniform"), "For some contexts"),
        (APPLE_TASTING, lambda: pm.Contextual(np.ones((3, 2))), "the game has 2 outcomes"),
        (APPLE_TASTING, lambda: pm.Contextual(link=jnp.exp), "one length of a context"),
    ],
)
def test_environment_that_does_not_fit_game_raises_error_with_cause(game, make_environment, message):
    with pytest.raises(ValueError, match=message):
        pm.simulate(game, pm.Uniform(), make_environment(), 20, 4)


def test_unsupported_game_error_lists_supporting_learners():
    with pytest.raises(ValueError, match=r"CBP cannot play this feedback graph \(bandit\)\. .*Uniform"):
        pm.simulate(BANDIT, pm.CBP(), pm.Bernoulli(MEANS), 20)


DATES = pd.DataFrame({"a": [1, 2], "day": pd.to_datetime(["2020-01-01", None])})


@pytest.mark.parametrize(
    ("make_environment", "message"),
    [
        (lambda: pm.Replay([0, 1], DATES), "datetime"),
        (lambda: pm.Replay([0, 1], np.array([[1j], [2]])), "complex"),
        (lambda: pm.Replay([0, 1], np.ma.masked_equal([[-999.0], [2]], -999)), "contexts has masked"),
        (lambda: pm.Replay(np.ma.masked_equal([0, 1, 1], 0)), "outcomes has masked"),
        (lambda: pm.Linear(np.ma.masked_equal([-999.0, 2], -999)), "theta has masked"),
    ],
)
def test_dates_complex_numbers_and_masked_entries_are_rejected(make_environment, message):
    with pytest.raises(ValueError, match=message):
        make_environment()
