import jax
import numpy as np
import pytest
from oracles import (
    evaluate_program,
    load_reference,
    make_action_reporting_class,
    make_reference_case,
    solve_tsallis_weights,
    solve_with_cvxpy,
)

import pmjax as pm
from pmjax.ftrl.regularizers import Tsallis
from pmjax.util.errors import ConvergenceWarning


@pytest.mark.parametrize("k", [2, 8, 256])
def test_tsallis_weights_match_root_finding(k):
    rng = np.random.default_rng(k)
    lags = rng.exponential(size=(200, k)) * 10 ** rng.uniform(-3, 6, (200, 1))
    lags -= lags.min(axis=1, keepdims=True)
    actual = jax.jit(jax.vmap(Tsallis().weights))(lags)
    expected = np.array([solve_tsallis_weights(lag) for lag in lags])
    np.testing.assert_allclose(actual.q, expected, rtol=2e-5)
    np.testing.assert_allclose(actual.entropy, 2 * np.sqrt(expected).sum(axis=1) - 2, rtol=2e-5, atol=1e-6)


@pytest.mark.slow
def test_bobw_matches_its_formulas_in_every_round():
    base = pm.games.dynamic_pricing(3)
    horizon = 600
    game = base.with_loss(base.unit_loss)
    learner = make_action_reporting_class(pm.BOBW)(cap=0.8, beta1=2)
    outcomes = np.random.default_rng(0).choice(3, horizon, p=[0.7, 0.2, 0.1])
    names = ["previous_action", "p", "q", "beta", "value", "gap", "estimator"]
    result = pm.simulate(game, learner, pm.Replay(outcomes), horizon, 2, checkpoints=range(1, horizon), record=names)
    active_bounds = set()
    for run in range(2):
        estimates = np.zeros(3)
        beta = learner.beta1
        for t in range(horizon - 1):
            q = solve_tsallis_weights(estimates / beta)
            p = result.p[run, t]
            estimator = result.estimator[run, t]
            np.testing.assert_allclose([*result.q[run, t], result.beta[run, t]], [*q, beta], rtol=2e-3)
            value = evaluate_program(game, result.q[run, t], 1 / result.beta[run, t], p, estimator, tsallis=True)
            assert result.value[run, t] == pytest.approx(value, abs=1e-4)
            action = result.previous_action[run, t + 1]
            reach_bound = np.full(3, 4 * beta + learner.reach * t)
            estimate = estimator[action, game.signal[action, outcomes[t]]] / p[action]
            candidates = [estimate, learner.cap * beta / np.sqrt(q), reach_bound]
            active_bounds |= set(np.argmin(candidates, axis=0))
            estimates += np.min(candidates, axis=0)
            c = learner.c + learner.caution * min(1, 2 - 2 * q.max()) ** 2
            beta = np.sqrt(beta**2 + 2 * c * max(value, 0) / (2 * np.sqrt(q).sum() - 2))
    for t in 0, 1, 5, 20, 100, 300, 590:  # against an independent solver
        optimum = solve_with_cvxpy(
            game, np.float64(result.q[0, t]), 1 / np.float64(result.beta[0, t]), True, False, tsallis=True
        )
        assert -1e-4 <= result.value[0, t] - optimum <= result.gap[0, t] + 1e-4
        assert (
            result.value[0, t] - optimum
            <= 0.02 * max(abs(optimum), min(1, 2 * np.sqrt(result.q[0, t]).sum() - 2)) + 1e-4
        )
    assert active_bounds == {0, 1, 2}


@pytest.mark.slow
def test_bobw_leaves_previous_best_action_after_switch():
    game = pm.games.label_efficient(0.9, 1, 2)
    environment = pm.Switching([[0.2, 0.8], [0.6, 0.4]], [2500, 7500])
    result = pm.simulate(game, pm.BOBW(), environment, 10_000, 512, record="q", progress=False)
    assert result.q[:, -1, 1].max() < 0.5
    assert not result.totals["unconverged_rounds"].any()


@pytest.mark.slow
def test_bobw_beats_reference_regrets():
    ratios = []
    for case in load_reference("regret.json"):
        game, environment = make_reference_case(case)
        result = pm.simulate(game, pm.BOBW(), environment, 10_000, 64, progress=False)
        assert result.max_gap.max() <= 0.02 + 1e-6
        if len(case["phases"]) == 1:
            ratios.append(result.mean[-1] / case["regret"]["value"]["mean"])
        else:
            assert result.mean[-1] < case["regret"]["slides"]["mean"]
            assert (
                result.action_counts.argmax(axis=1) == np.argmin(game.loss @ environment.distributions[1])
            ).mean() > 0.9
    assert max(ratios) <= 1.1
    assert np.exp(np.log(ratios).mean()) <= 0.75


@pytest.mark.slow
def test_shannon_bobw_matches_reference_regret():
    case = load_reference("regret.json")[0]
    game, environment = make_reference_case(case)
    result = pm.simulate(game, pm.BOBW.shannon(), environment, 10_000, 64, progress=False)
    assert result.mean[-1] == pytest.approx(case["regret"]["value"]["mean"], abs=4 * np.hypot(result.stderr[-1], 2.8))


@pytest.mark.parametrize("options", [{"program": "full"}, {"allow_bias": True}])
def test_full_program_size_error_names_alternative(options):
    rng = np.random.default_rng(0)
    game = pm.Game(1 - np.eye(64), rng.integers(0, 12, (64, 64)))
    with pytest.raises(ValueError, match="too large for the projected-gradient solver.*limit is 512.*BOBWGlobal"):
        pm.simulate(game, pm.BOBW(**options), pm.Stochastic(np.full(64, 1 / 64)), 10)


@pytest.mark.parametrize(
    ("game", "expected"),
    [
        (pm.games.apple_tasting(), "MatchingRate(), Capped(explorer=Optimizing(per_entropy=True))"),
        (pm.games.dynamic_pricing(12, 4), "MatchingRate(), Capped(explorer=LeastSquares())"),
        (pm.games.bandit(13), "MatchingRate(caution=0.25), Arms()"),
    ],
)
def test_for_game_resolves_bobw_to_components_once(game, expected):
    resolved = pm.BOBW().for_game(game)
    assert resolved.label == f"bobw(Tsallis(), {expected})"
    assert resolved.for_game(game) == resolved


@pytest.mark.parametrize(
    ("game", "learner", "option"),
    [
        (pm.games.dynamic_pricing(12, 4), pm.BOBW(tolerance=0.001), "tolerance"),
        (pm.games.bandit(13), pm.BOBW(allow_bias=True), "allow_bias"),
        (pm.games.bandit(13), pm.BOBW(cap=pm.per_run([1, 2]), reach=pm.per_run([0.1, 0.2])), "reach"),
        (pm.games.apple_tasting(), pm.BOBW.shannon().replace(cap=2), "cap"),
    ],
)
def test_bobw_warns_about_unused_option(game, learner, option):
    with pytest.warns(UserWarning, match=f"^{option}=.* has no effect") as caught:
        learner.for_game(game)
    assert len(caught) == 1


@pytest.mark.slow
def test_unconverged_rounds_counts_rounds_above_tolerance():
    class InconsistentShannon(pm.ftrl.Shannon):
        """The stability term exceeds its dual bound by a constant, so the gap cannot close."""

        def stability(self, q, z):
            return super().stability(q, z) + 1

        def check_consistency(self, leader_count=3):
            """Skip the check that would reject this regulariser."""

    learner = pm.ftrl.Composed(InconsistentShannon(), pm.ftrl.FixedRate(0.1), pm.ftrl.Optimizing())
    with pytest.warns(ConvergenceWarning):
        result = pm.simulate(pm.games.apple_tasting(), learner, pm.Stochastic([0.3, 0.7]), 5, 1, progress=False)
    assert result.totals["unconverged_rounds"].tolist() == [5]
