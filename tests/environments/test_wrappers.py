"""`Switching` and `Corrupted` around contextual, replayed and user-defined environments, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from environment_probe import DISTRIBUTION, LOSS, compute_regret, run_probe
from learner_fixtures import RoundRobinLearner
from scipy.special import softmax

import pmjax as pm

GENERATOR = np.random.default_rng(0)
WEIGHTS = GENERATOR.normal(size=(3, 2))
LOGS = GENERATOR.integers(3, size=(2, 201))
HOURS = GENERATOR.integers(4, size=(2, 201))
PHASES = np.arange(200) // 30 % 2
EACH_ROUND = np.arange(200)
SEEDS = 16


class CyclingEnvironment(pm.Environment):
    """Gives the outcomes 0, 1, 2, 0, ... in the rounds in which it is used."""

    def init(self, data):
        return 0

    def probabilities(self, data, state, turn):
        return jax.nn.one_hot(state % 3, 3)

    def update(self, data, state, played):
        return state + 1

    def totals(self, data, state):
        return {"round_count": state}


def compute_costs(first_outcomes, second_outcomes):
    return np.abs(LOSS.T[first_outcomes] - LOSS.T[second_outcomes]).max(axis=-1)


@pytest.mark.slow
def test_switching_equals_each_contextual_environment_in_its_phases():
    environments = [pm.Contextual(WEIGHTS), pm.Contextual(-WEIGHTS)]
    runs = run_probe(pm.Switching(environments, 30), seeds=SEEDS)
    first, second = (run_probe(environment, seeds=SEEDS) for environment in environments)
    np.testing.assert_array_equal(runs.outcomes, np.where(PHASES, second.outcomes, first.outcomes))
    means = softmax(runs.contexts @ WEIGHTS.T * (1 - 2 * PHASES)[:, None], axis=-1)
    np.testing.assert_allclose(runs.regret, compute_regret(runs.actions, means, EACH_ROUND), atol=1e-3)


@pytest.mark.slow
def test_switching_advances_state_only_in_own_phases():
    environment = pm.Switching([CyclingEnvironment(), pm.Replay(LOGS[0]), [0, 0, 1], CyclingEnvironment()], 7)
    runs = run_probe(environment, seeds=SEEDS)
    phases = np.arange(201) // 7 % 4
    cycles = [(np.cumsum(phases == phase) - 1) % 3 for phase in (0, 3)]
    expected = np.choose(phases, [cycles[0], LOGS[0], 2, cycles[1]])[:-1]
    assert (runs.outcomes == expected).all()
    assert (runs.result.inner0_round_count == (phases == 0).sum()).all()
    np.testing.assert_allclose(runs.regret, compute_regret(runs.actions, np.eye(3)[expected]), atol=1e-3)


def test_switching_groups_logged_contexts_across_phases_by_label():
    frames = [pd.DataFrame({"hour": hours, "bias": 1.0}) for hours in HOURS]
    environment = pm.Switching([pm.Replay(LOGS[0], frames[0]), pm.Replay(LOGS[1], frames[1][["bias", "hour"]])], 30)
    runs = run_probe(environment, seeds=SEEDS)
    hours = HOURS[PHASES, EACH_ROUND]
    assert (runs.contexts[..., 0] == hours).all()
    expected = compute_regret(runs.actions, np.eye(3)[LOGS[PHASES, EACH_ROUND]], hours)
    np.testing.assert_allclose(runs.regret, expected, atol=1e-3)


@pytest.mark.slow
def test_corrupted_replay_counts_regret_on_corrupted_and_clean_logs():
    runs = run_probe(pm.Corrupted(pm.Replay(LOGS[0], HOURS[0]), 300), seeds=SEEDS)
    log = LOGS[0, :-1]
    targets = (LOSS - LOSS.min(axis=0))[LOSS.argmin(axis=0)].argmax(axis=1)
    affordable = compute_costs(log, targets[log]).cumsum() <= 300
    assert (runs.outcomes[:, affordable] == targets[log][affordable]).all()
    assert 290 < runs.result.corruption.min() <= runs.result.corruption.max() <= 300
    expected = compute_regret(runs.actions, np.eye(3)[runs.outcomes], HOURS[0, :-1])
    np.testing.assert_allclose(runs.regret, expected, atol=1e-3)
    expected_clean = compute_regret(runs.actions, np.eye(3)[log], HOURS[0, :-1])
    np.testing.assert_allclose(runs.result.clean_regret[:, :-1], expected_clean, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("attack", "strict"), [("early", False), ("spread", True), ("spread", False)])
def test_corrupted_contextual_spends_budget_and_keeps_clean_regret(attack, strict):
    environment = pm.Contextual(WEIGHTS)
    clean = run_probe(environment)
    for budget in 0, 150:
        runs = run_probe(pm.Corrupted(environment, budget, attack, strict=strict))
        corruption = runs.result.corruption
        costs = compute_costs(clean.outcomes, runs.outcomes)
        assert np.all((costs.sum(axis=1) - 1e-3 <= corruption) & (corruption <= costs.sum(axis=1) + np.ptp(LOSS)))
        assert corruption.mean() == pytest.approx(budget, rel=0.05)
        assert not strict or corruption.max() <= budget + 1e-3
        assert costs[:, :100].sum() == pytest.approx(costs.sum() * (1 if attack == "early" else 0.5), rel=0.1)
        np.testing.assert_allclose(runs.result.clean_regret, clean.result.regret, atol=1e-3)
    # Regret is computed from the corrupted means, so on average it equals the regret on the sampled outcomes.
    differences = runs.result.realized_regret[:, -1] - runs.result.regret[:, -1]
    assert abs(differences.mean()) < 4 * differences.std() / np.sqrt(len(differences))


@pytest.mark.slow
def test_nested_wrappers_on_arms_agree_between_engines():
    means = np.linspace(0.2, 0.8, 13)
    phases = [pm.Corrupted(pm.Bernoulli(means), 5), pm.Replay(GENERATOR.random((130, 13)))]
    environment = pm.Corrupted(pm.Switching(phases, 10), pm.per_run(np.arange(SEEDS) * 2), "spread")
    arguments = pm.games.bandit(13), RoundRobinLearner(), environment, 130, SEEDS
    lanes, kernel = (pm.simulate(*arguments, engine=engine, devices="cpu") for engine in ("lanes", "kernel"))
    np.testing.assert_allclose(kernel.regret, lanes.regret, atol=1e-3)
    assert (lanes.corruption <= np.arange(SEEDS) * 2 + 1e-4).all()
    assert lanes.corruption.sum() > 0.8 * (np.arange(SEEDS) * 2).sum()
    assert (lanes.inner0_corruption == 5).all()


@pytest.mark.parametrize(
    ("make_environment", "message"),
    [
        (lambda: pm.Switching([pm.Contextual(WEIGHTS), DISTRIBUTION], 5), r"lengths \[2, 0\]"),
        (lambda: pm.Switching(pm.Contextual(WEIGHTS), 5), "Give a list"),
        (lambda: pm.Switching([pm.Replay([0] * 3), DISTRIBUTION], 5), "3 rounds, but horizon is 10"),
        (lambda: pm.Corrupted([pm.Replay([0] * 10)], 5), "Give one environment"),
        (lambda: pm.Corrupted(pm.Adaptive(lambda p, t: jnp.ones(2)), 5), "shape"),
        (lambda: pm.Switching([pm.Replay([0] * 10, [{name: 1}] * 10) for name in "ab"], 5), "same labels"),
    ],
)
def test_invalid_wrapper_raises_error_with_cause(make_environment, message):
    with pytest.raises(ValueError, match=message):
        run_probe(make_environment(), 10, 2)
