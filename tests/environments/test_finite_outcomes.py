"""The environments of finite games, against NumPy."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from environment_probe import DISTRIBUTION, LOSS, POLICY, compute_regret, run_probe

import pmjax as pm

# Action 0 is best, and has its largest gap under outcome 2, which is therefore the default target.
REPLACEMENT_COSTS = np.abs(LOSS - LOSS[:, [2]]).max(axis=0)


def test_environments_with_equal_fields_are_equal():
    stochastic = [pm.Stochastic(x) for x in (DISTRIBUTION, list(DISTRIBUTION), POLICY)]
    assert len({*stochastic, pm.Corrupted(DISTRIBUTION, 0), pm.Corrupted(stochastic[0], 0)}) == 3


def test_stochastic_samples_outcomes_independently_of_actions():
    runs = run_probe(pm.Stochastic(DISTRIBUTION))
    frequencies = np.histogram2d(runs.actions.ravel(), runs.outcomes.ravel(), 3)[0] / runs.actions.size
    np.testing.assert_allclose(frequencies, np.outer(POLICY, DISTRIBUTION), atol=0.005)
    np.testing.assert_allclose(runs.regret, compute_regret(runs.actions, DISTRIBUTION), atol=1e-3)
    expected = compute_regret(runs.actions, np.eye(3)[runs.outcomes])
    np.testing.assert_allclose(runs.result.realized_regret[:, :-1], expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lengths", "growth", "phase_lengths"),
    [([30, 70], 1, [30, 70, 30, 70]), (10, 2, [10, 20, 40, 80, 50]), ([9, 999], 1, [9, 191])],
)
def test_switching_follows_lengths_and_growth(lengths, growth, phase_lengths):
    distributions = np.array([[0.7, 0.3, 0], [0, 0, 1]])
    runs = run_probe(pm.Switching(distributions, lengths, growth))
    phases = np.repeat(np.arange(len(phase_lengths)) % 2, phase_lengths)
    assert ((runs.outcomes == 2) == phases).all()
    np.testing.assert_allclose(runs.regret, compute_regret(runs.actions, distributions[phases]), atol=1e-3)


@pytest.mark.parametrize("shape", [(1300,), (9, 1300)])
def test_replay_gives_logged_outcomes(shape):
    log = np.random.default_rng(0).integers(3, size=shape)
    runs = run_probe(pm.Replay(log), 1300, 9)
    assert (runs.outcomes == log[..., :-1]).all()
    np.testing.assert_allclose(runs.regret, compute_regret(runs.actions, np.eye(3)[runs.outcomes]), atol=1e-3)


@pytest.mark.parametrize("convert", [list, np.array, pd.Series, pd.Categorical, lambda names: [names] * 4])
def test_replay_matches_outcome_names_to_the_game(convert):
    game = pm.games.apple_tasting()
    indices = [1, 1, 0, 1, 0, 1]
    names = [game.outcomes[index] for index in indices]
    actual, expected = (pm.simulate(game, pm.Uniform(), pm.Replay(log), 6, 4) for log in (convert(names), indices))
    np.testing.assert_array_equal(actual.regret, expected.regret)


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["early", "spread"])
def test_corrupted_spends_strict_budget_without_exceeding_it(attack):
    clean_outcomes = run_probe(pm.Stochastic(DISTRIBUTION)).outcomes
    runs = run_probe(pm.Corrupted(DISTRIBUTION, 200, attack))
    corruption = runs.result.corruption
    is_replaced = runs.outcomes != clean_outcomes
    assert (runs.outcomes[is_replaced] == 2).all()
    spent = np.where(is_replaced, REPLACEMENT_COSTS[clean_outcomes], 0).cumsum(axis=1)
    assert np.isin(np.round(corruption - spent[:, -1], 3), REPLACEMENT_COSTS).all()  # the unreported last round
    assert 175 < corruption.mean() <= corruption.max() <= 200
    is_active = np.pad(spent, [(0, 0), (1, 0)])[:, :-1] + REPLACEMENT_COSTS.max() <= 200
    rate = is_active[..., None] * (1 if attack == "early" else 200 / (REPLACEMENT_COSTS @ DISTRIBUTION) / 201)
    expected = compute_regret(runs.actions, DISTRIBUTION + rate * (np.eye(3)[2] - DISTRIBUTION))
    np.testing.assert_allclose(runs.regret, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["early", "spread"])
@pytest.mark.parametrize("budget", [0, 1, 4, 100])
def test_corrupted_meets_non_strict_budget_in_expectation(attack, budget):
    spent = run_probe(pm.Corrupted(DISTRIBUTION, budget, attack, strict=False)).result.corruption
    assert abs(spent.mean() - budget) <= 4 * spent.std() / np.sqrt(len(spent))


def test_adaptive_maximizes_regret_of_the_round():
    assert (run_probe(pm.Adaptive()).outcomes == np.argmax(POLICY @ LOSS - LOSS.min(axis=0))).all()


def test_adaptive_strategy_receives_p_and_t():
    runs = run_probe(pm.Adaptive(lambda p, t: jnp.where(t % 2, p, jnp.array([1, 0, 0]))))
    assert not runs.outcomes[:, ::2].any()
    expected = compute_regret(runs.actions, np.tile([[1, 0, 0], POLICY], (100, 1)))
    np.testing.assert_allclose(runs.regret, expected, atol=1e-3)


def test_adaptive_strategy_with_invalid_distribution_fails_runs():
    with pytest.warns(RuntimeWarning, match="failed"):
        assert run_probe(pm.Adaptive(lambda p, t: 2 * p), 5, 2).result.failed.all()


@pytest.mark.parametrize(
    ("make_environment", "message"),
    [
        (lambda: pm.Stochastic([0.5, 0.6, 0]), "sums to 1.1"),
        (lambda: pm.Stochastic([1.5, -0.5, 0]), "negative"),
        (lambda: pm.Stochastic([np.nan, 1, 0]), "finite"),
        (lambda: pm.Stochastic([DISTRIBUTION]), "shape"),
        (lambda: pm.Stochastic([1]), "1 probabilities"),
        (lambda: pm.Corrupted(DISTRIBUTION, -1), "budget is -1"),
        (lambda: pm.Corrupted(DISTRIBUTION, 1, "erly"), "Did you mean 'early'"),
        (lambda: pm.Corrupted(DISTRIBUTION, 1, target=3), "target is 3"),
        (lambda: pm.Switching(DISTRIBUTION, 5), "shape"),
        (lambda: pm.Switching([DISTRIBUTION] * 2, [5, 5, 5]), "lengths"),
        (lambda: pm.Switching([DISTRIBUTION] * 2, 0), "length is 0"),
        (lambda: pm.Replay([1, 2, 3] * 4), "counted from 1"),
        (lambda: pm.Replay([0.5] * 10), "0.5"),
        (lambda: pm.Replay([0] * 9), "9 rounds, but horizon is 10"),
        (lambda: pm.Replay([[0] * 10]), "1 runs, but seeds is 2"),
        (lambda: pm.Replay(["0", "one"] * 5), "Unknown outcome 'one'"),
        (lambda: pm.Adaptive(lambda p, t: 1.0), "shape"),
    ],
)
def test_invalid_environment_raises_error_with_cause(make_environment, message):
    with pytest.raises(ValueError, match=message):
        run_probe(make_environment(), 10, 2)
