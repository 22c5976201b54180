import numpy as np
import pytest
from oracles import (
    Algorithm2,
    compute_entropy,
    compute_max_bias,
    evaluate_program,
    load_reference,
    make_action_reporting_class,
    make_reference_case,
    make_unscaled_class,
)

import pmjax as pm

ReportingBOBWGlobal = make_action_reporting_class(pm.BOBWGlobal)


@pytest.mark.slow
@pytest.mark.parametrize("game", [pm.games.dynamic_pricing(), pm.games.label_efficient()], ids=lambda game: game.name)
@pytest.mark.parametrize("theory", [False, True])
def test_bobw_global_matches_algorithm_2_in_every_round(game, theory):
    horizon = 300
    outcomes = np.random.default_rng(0).integers(game.n_outcomes, size=horizon)
    learner = ReportingBOBWGlobal.theory() if theory else ReportingBOBWGlobal()
    names = ["previous_action", "p", "q", "beta", "entropy"]
    result = pm.simulate(game, learner, pm.Replay(outcomes), horizon, 2, checkpoints=range(1, horizon), record=names)
    reference = Algorithm2(game, 4, 0.3)
    if theory:
        log_t = np.log(horizon)
        log_kt = np.log(reference.pareto.sum() * horizon)
        reference = Algorithm2(game, (reference.c_g**2 * log_t * log_kt) ** (1 / 3), reference.c_g * np.sqrt(log_t))
    state = reference.start()
    for t in range(horizon - 1):
        q, p, _ = reference.plan(state)
        actual = [*result.p[1, t], *result.q[1, t], result.beta[1, t], result.entropy[1, t]]
        np.testing.assert_allclose(actual, [*p, *q, state[1], compute_entropy(q)], rtol=3e-4, atol=1e-6)
        state = reference.update(state, result.previous_action[1, t + 1], outcomes[t])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "distribution", "uniform_regret"),
    [
        (pm.games.dynamic_pricing(3), [0.5, 0.3, 0.2], 2333),
        (pm.games.dynamic_pricing(5), [0.2, 0.3, 0.3, 0.1, 0.1], 800),
        (pm.games.matching_pennies(1), [0.4, 0.6], 2667),
    ],
)
def test_bobw_global_beats_uniform_play(game, distribution, uniform_regret):
    result = pm.simulate(game, pm.BOBWGlobal(), pm.Stochastic(distribution), 10_000, 256)
    assert result.mean[-1] / game.loss_range < 0.3 * uniform_regret


@pytest.mark.parametrize(
    "case", [c for c in load_reference("regret.json") if "slides" in c["regret"]], ids=lambda c: c["name"]
)
@pytest.mark.slow
def test_bobw_local_matches_reference_regret(case):
    game, environment = make_reference_case(case)
    learner_class = make_unscaled_class(pm.BOBWLocal)
    for name, learner in {"slides": learner_class(), "theory": learner_class.theory()}.items():
        expected = case["regret"].get(name)
        if expected:
            result = pm.simulate(game, learner, environment, 10_000, 64, progress=False)
            noise = 3 * np.hypot(result.stderr[-1], expected["stderr"])
            assert abs(result.mean[-1] - expected["mean"]) <= 0.1 * abs(expected["mean"]) + noise
            assert result.max_gap.max() <= 0.02 + 1e-6
            assert result.max_value.max() <= 3 * game.n_symbols**2 * game.n_actions**3


@pytest.mark.slow
@pytest.mark.parametrize("allow_bias", [False, True])
def test_bobw_local_matches_algorithm_1_in_every_round(allow_bias):
    """With a small B and sudden switches, q jumps. Each round's p and G must still be feasible and near-optimal."""
    base = pm.games.easy_pricing(3)
    game = base.with_loss(base.loss / 4)
    horizon = 400
    environment = pm.Switching(np.eye(3), 20, growth=2)
    names = ["p", "q", "beta", "value", "gap", "estimator"]
    learner = pm.BOBWLocal(B=2, allow_bias=allow_bias)
    result = pm.simulate(game, learner, environment, horizon, 4, checkpoints=range(1, horizon), record=names)
    increments = 1 / np.sqrt(1 + compute_entropy(result.q).cumsum(axis=1) / np.log(3))
    np.testing.assert_allclose(result.beta, np.maximum(2, 1 + increments.cumsum(axis=1) - increments), rtol=1e-4)
    assert np.abs(np.diff(np.log(result.q + 1e-30), axis=1)).max() > 0.5
    assert (result.p >= result.q / 6 * (1 - 1e-6)).all()
    np.testing.assert_allclose(result.p.sum(axis=2), 1, atol=1e-6)
    np.testing.assert_allclose(result.mean_gap, result.gap.mean(axis=1), rtol=1e-4)
    q = result.q.reshape(-1, 3)
    eta = 1 / result.beta.ravel()
    optimum = pm.solve_exo(game, q, eta, allow_bias=allow_bias).value
    for i, (p, estimator) in enumerate(
        zip(result.p.reshape(-1, 3), result.estimator.reshape(-1, 3, 2, 3), strict=True)
    ):
        value = evaluate_program(game, q[i], eta[i], p, estimator, allow_bias)
        assert value == pytest.approx(result.value.flat[i], abs=1e-4)
        assert value - optimum[i] <= result.gap.flat[i] + 1e-4 <= 0.0202
        assert allow_bias or compute_max_bias(game, estimator) < 1e-5


@pytest.mark.parametrize("learner", [pm.BOBWGlobal(), pm.BOBWLocal(), pm.BOBW()], ids=repr)
@pytest.mark.slow
def test_learner_respects_scale_symmetry_and_trivial_games(learner):
    apple = pm.games.apple_tasting()
    environment = pm.Switching([[0.4, 0.6]], 1000)
    regrets = [
        pm.simulate(apple.with_loss(factor * (apple.loss + 3)), learner, environment, 500, 64).regret / factor
        for factor in (1, 2.0**-140)
    ]
    np.testing.assert_allclose(*regrets)
    symmetric = pm.Game(apple.loss, [[0, 1], [0, 1]])
    share = pm.simulate(symmetric, learner, pm.Stochastic([0.5, 0.5]), 200, 1024).action_counts[:, 0] / 200
    assert abs(share.mean() - 0.5) < 4 * share.std() / 32
    trivial = pm.simulate(pm.Game([[1, 2], [0, 1], [0, 1]], [[0, 0]] * 3), learner, environment, 100, 64)
    assert not trivial.regret.any()
    np.testing.assert_allclose(trivial.action_counts.mean(axis=0), [0, 50, 50], atol=3)


def test_unobservable_game_error_names_action_pair():
    environment = pm.Stochastic([0.4, 0.6])
    hopeless = pm.Game([[0, 1], [1, 0]], [[0, 0], [0, 0]])
    for learner in (pm.BOBW(), pm.BOBWGlobal(), pm.BOBWLocal()):
        with pytest.raises(ValueError, match="hopeless. Actions 0 and 1"):
            pm.simulate(hopeless, learner, environment, 10)
    with pytest.raises(ValueError, match=r"global. Actions 0 \(.*\) and 1 .* BOBWGlobal"):
        pm.simulate(pm.games.label_efficient(), pm.BOBWLocal(), environment, 10)


def test_bobw_global_weights_do_not_overflow():
    learner = pm.BOBWGlobal(c2=1e-4)
    environment = pm.Stochastic([0, 0, 1])
    result = pm.simulate(pm.games.dynamic_pricing(3), learner, environment, 10**6, 2, record=["p", "q"], progress=False)
    assert result.q[:, -1].tolist() == [[0, 0, 1]] * 2
    np.testing.assert_allclose(result.p.sum(axis=2), 1, atol=1e-6)


@pytest.mark.parametrize(
    "construct",
    [
        lambda: pm.BOBWLocal(c1=0.5),
        lambda: pm.BOBWGlobal(c2=0),
        lambda: pm.BOBWGlobal(c1="theroy"),
        lambda: pm.BOBW(c=[1, 2]),
    ],
)
def test_invalid_constants_are_rejected(construct):
    with pytest.raises(ValueError, match="must be one number"):
        construct()
