import jax
import numpy as np
import pandas as pd
import pytest
from oracles import compute_max_bias, evaluate_program, load_reference, solve_with_cvxpy

import pmjax as pm
from pmjax.ftrl import ScaledGame, Shannon, Tsallis
from pmjax.ftrl.exo.program import ProgramInstance, make_program

REFERENCE = load_reference("exo.json")
PRICING = pm.games.easy_pricing(3)


def solve_and_verify(game, q, eta, restricted=True, allow_bias=False, regularizer="shannon"):
    """Solve a batch, verify each solution from its p and G alone, and return it."""
    solution = pm.solve_exo(game, q, eta, restricted, allow_bias, regularizer=regularizer)
    assert (solution.p > restricted * q / (2 * game.n_actions) * (1 - 1e-12)).all()
    np.testing.assert_allclose(solution.p.sum(axis=1), 1, atol=1e-12)
    for i in range(len(q)):
        value = evaluate_program(
            game, q[i], eta[i], solution.p[i], solution.estimator[i], allow_bias, regularizer == "tsallis"
        )
        assert value == pytest.approx(solution.value[i], rel=1e-5, abs=1e-5)
        assert -1e-6 <= value - solution.lower_bound[i] <= 2e-4 * max(1, abs(value))
        assert allow_bias or compute_max_bias(game, solution.estimator[i]) < 1e-10 * max(
            1, np.abs(solution.estimator[i]).max()
        )
    return solution


@pytest.mark.slow
@pytest.mark.parametrize("entry", REFERENCE, ids=lambda entry: entry["name"])
def test_solve_exo_matches_reference_values(entry):
    game = pm.Game(entry["loss"], entry["feedback"])
    for restricted in (True, False):
        cases = [case for case in entry["cases"] if case["restricted"] == restricted]
        q, eta, expected = (
            np.resize([c[key] for c in cases], (20, *np.shape(cases[0][key]))) for key in ("q", "eta", "value")
        )
        solution = solve_and_verify(game, q, eta, restricted)
        scale = np.maximum(1, np.abs(expected))
        assert (solution.lower_bound <= expected + 2e-5 * scale).all()
        assert (solution.value <= expected + 1e-3 * scale).all()
        # Two stored values of the random game are not optimal: `check` has just verified feasible points below them.
        assert (solution.value < expected - 1e-3 * scale)[: len(cases)].sum() == (entry["name"] == "random 4x4")


@pytest.mark.slow
@pytest.mark.parametrize("entry", [REFERENCE[i] for i in (1, 3, 5, 7)], ids=lambda entry: entry["name"])
def test_solve_exo_matches_reference_values_with_bias(entry):
    cases = [case for case in entry["cases"] if case["restricted"]]
    q, eta = (np.array([case[key] for case in cases]) for key in ("q", "eta"))
    solution = solve_and_verify(pm.Game(entry["loss"], entry["feedback"]), q, eta, allow_bias=True)
    for case, value in zip(cases, solution.value, strict=True):
        assert value <= case["value"] + 2e-4 * max(1, abs(value))
        if "value_with_bias" in case:
            assert value == pytest.approx(case["value_with_bias"], rel=1e-3, abs=1e-3)


@pytest.mark.slow
def test_solve_exo_matches_published_values():
    """Lattimore and Szepesvári (2020), Fig. 3."""
    local_values = {0.1: 0.023, 0.2: 0.040, 0.3: 0.052, 0.4: 0.060, 0.48: 0.062}
    global_values = {0.52: 1.000, 0.6: 2.236, 0.7: 3.161, 0.8: 3.871, 0.9: 4.469, 1: 4.996}
    for cost, value in (local_values | global_values).items():
        q = [0.5, 0, 0.5] if cost < 0.5 else [0.5, 0.5, 0]
        solution = pm.solve_exo(pm.games.matching_pennies(cost), [q] * 20, 0.01, restricted=False)
        assert solution.value[0] == pytest.approx(value, abs=2e-3)


def test_solve_exo_enforces_probability_floor_if_restricted():
    game = pm.games.matching_pennies(0.3)
    q = np.full((20, 3), 1 / 3)
    unrestricted, restricted = (pm.solve_exo(game, q, 0.01, restricted=flag) for flag in (False, True))
    assert (unrestricted.value[0], restricted.value[0]) == pytest.approx((-13.246, -11.013), abs=2e-3)
    np.testing.assert_allclose([unrestricted.p[0], restricted.p[0]], [[0, 0, 1], [1 / 18, 1 / 18, 8 / 9]], atol=1e-3)


def make_degenerate_game(rng):
    """Return a game of 3 random actions, a duplicate, a mixture and a dominated one, with signals of rank 3."""
    while True:
        loss = rng.integers(0, 5, (3, 3))[:, [0, 1, 2, 2]] + rng.integers(0, 3, 4)
        loss = np.vstack([loss, loss[0], (loss[0] + loss[1]) / 2, loss[2] + rng.integers(1, 3, 4)]) / 8
        feedback = [rng.permutation([0, 0, 1])[[0, 1, 2, 2]] for _ in loss]
        game = pm.Game(loss, feedback)
        analysis = pm.analyze(game)
        if analysis.game_class in ("local", "global") and len(analysis.pareto) == 4 and analysis.degenerate:
            return game


def sample_weights(rng, game, spread):
    q = np.zeros((len(spread), game.n_actions))
    pareto = pm.analyze(game).pareto
    q[:, pareto] = np.exp(rng.normal(size=(len(spread), len(pareto))) * spread[:, None])
    return q / q.sum(axis=1, keepdims=True)


@pytest.mark.slow
@pytest.mark.parametrize("allow_bias", [False, True])
def test_solve_exo_matches_cvxpy_on_random_games(allow_bias):
    rng = np.random.default_rng(1)
    for trial in range(6):
        game = make_degenerate_game(rng)
        restricted = trial % 2 == 0
        q = sample_weights(rng, game, np.repeat([1, 3, 10], 8))
        eta = np.concatenate([[0.3, 0.05], 10 ** rng.uniform(-6, 0, 22)])
        solution = solve_and_verify(game, q, eta, restricted, allow_bias)
        for i in range(2):
            expected = solve_with_cvxpy(game, q[i], eta[i], restricted, allow_bias)
            assert solution.value[i] == pytest.approx(expected, rel=5e-4, abs=5e-4)


@pytest.mark.slow
def test_solve_exo_matches_cvxpy_with_tsallis_entropy():
    rng = np.random.default_rng(2)
    for _ in range(4):
        game = make_degenerate_game(rng)
        q = sample_weights(rng, game, np.repeat([1, 3, 6], 8))
        eta = np.r_[0.3, 0.05, 10 ** rng.uniform(-5, 0, 22)]
        solution = solve_and_verify(game, q, eta, regularizer="tsallis")
        for i in range(2):
            assert solution.value[i] == pytest.approx(
                solve_with_cvxpy(game, q[i], eta[i], True, False, True), rel=5e-4, abs=5e-4
            )


@pytest.mark.slow
@pytest.mark.parametrize("regularizer", ["shannon", "tsallis"])
def test_solve_exo_is_invariant_to_offsets_and_expensive_actions(regularizer):
    rng = np.random.default_rng(4)
    base = pm.games.label_efficient()
    q = np.c_[rng.dirichlet([1, 1], 12), np.zeros((12, 2))]
    eta = 10 ** rng.uniform(-5, 0, 12)

    def solve_variant(extra, offsets=0.0, query=1):
        loss = np.vstack([base.loss * [[1], [1], [query]], [extra, extra]]) + offsets
        return pm.solve_exo(pm.Game(loss, [*base.signal, [0, 1]]), q, eta, regularizer=regularizer)

    for solution in solve_variant(1e6), solve_variant(1e12), solve_variant(2, [1e9, -3e12]):
        np.testing.assert_allclose(solution.value, solve_variant(2).value, rtol=3e-4, atol=3e-4)
    for query in 1e3, 1e6, 1e12:  # an expensive action that observability requires
        solution = solve_variant(2 * query, query=query)
        assert (solution.p[:, 2] > 0).all() and (solution.p[:, 2] * query < 2).all()


@pytest.mark.parametrize("regularizer", [Shannon(), Tsallis()], ids=repr)
@jax.enable_x64(True)
def test_float32_certificate_is_rounded_outwards(regularizer):
    """The points range from near 0, where the terms cancel, to outside their domain."""
    rng = np.random.default_rng(5)
    point_count = 20_000
    program = make_program(ScaledGame(PRICING, 1.0, 1), np.eye(3), False)
    q = sample_weights(rng, PRICING, rng.uniform(0, 8, point_count))
    p, outcome_dual = rng.dirichlet([1, 1, 1], (2, point_count))
    eta = 10 ** rng.uniform(-4, 0.3, point_count)
    estimator = rng.normal(size=(point_count, 5, 3))
    joint_dual = rng.normal(size=(point_count, 3, 3)) / 8

    def compute_bounds(q, p, outcome_dual, eta, estimator, joint_dual):
        instance = ProgramInstance(program._replace(loss=0 * program.loss), regularizer, q, eta, 0.1)
        return [
            (
                instance.evaluate_objective(p, estimator, use_float32).max(),
                -instance.compute_lower_bound(outcome_dual, joint_dual, use_float32),
            )
            for use_float32 in (False, True)
        ]

    exact, rounded = np.array(jax.jit(jax.vmap(compute_bounds))(q, p, outcome_dual, eta, estimator, joint_dual))
    assert (rounded >= exact - 1e-14).all() and (rounded != exact).mean() > 0.5
    assert np.isclose(rounded, exact, rtol=1e-4, atol=1e-5).mean() > 0.95  # some overflow


@pytest.mark.slow
def test_solve_exo_matches_q_by_label():
    game = pm.games.matching_pennies(1)
    expected = pm.solve_exo(game, [[0.9, 0.1, 0]] * 20, 0.01, restricted=False).p
    frame = pd.DataFrame({"tails": [0.1] * 20, "heads": 0.9})
    np.testing.assert_array_equal(pm.solve_exo(game, frame, 0.01, restricted=False).p, expected)
    np.testing.assert_allclose(pm.solve_exo(game, frame.iloc[0], [0.01] * 20, restricted=False).p, expected)


@pytest.mark.slow
def test_solve_exo_converges_with_many_outcomes_at_any_loss_scale():
    rng = np.random.default_rng(3)
    base = pm.games.bandit(5)
    for scale in (1, 1e-3, 1e3):
        game = base.with_loss(scale * (base.loss - 7))
        solve_and_verify(game, sample_weights(rng, game, np.repeat([1, 5], 4)), 10 ** rng.uniform(-5, -1, 8) / scale)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_solve_exo_supports_jit_and_vmap(x64):
    q = np.array([[0.25, 0.25, 0.5], [0.125, 0.75, 0.125]])
    eta = 2.0**-20
    with jax.enable_x64(x64):
        solution = jax.vmap(jax.jit(lambda q: pm.solve_exo(PRICING, q, eta)))(q)
    for i in range(2):
        value = evaluate_program(PRICING, q[i], eta, np.asarray(solution.p)[i], np.asarray(solution.estimator)[i])
        assert 0 <= value - np.asarray(solution.lower_bound)[i] <= 2e-4 * value


@pytest.mark.slow
def test_solve_exo_derivatives_match_finite_differences():
    def solve_variant(x, **options):
        solution = pm.solve_exo(PRICING, x[:3] / x[:3].sum(), x[3], **options)
        return solution.value, solution.p

    x = np.array([0.2, 0.3, 0.5, 0.02])
    value, p = jax.jacfwd(solve_variant)(x)
    np.testing.assert_allclose(jax.grad(lambda x: solve_variant(x)[0])(x), value, rtol=1e-4)
    for i, step in enumerate(1e-3 * np.eye(4)):
        upper = solve_variant(x + step, tolerance=1e-7)
        lower = solve_variant(x - step, tolerance=1e-7)
        assert np.asarray(value)[i] == pytest.approx((upper[0] - lower[0]) / 2e-3, rel=2e-3)
        np.testing.assert_allclose(np.asarray(p)[:, i], (upper[1] - lower[1]) / 2e-3, atol=3e-3)


@pytest.mark.parametrize(
    ("game", "q", "eta", "message"),
    [
        (PRICING, [0.5, 0.5], 0.1, "2 entries"),
        (PRICING, [0.5, 0.5, 0.5], 0.1, "sums to 1.5"),
        (PRICING, [0.5, 0.5, np.nan], 0.1, "finite"),
        (PRICING, [0.5, 0.5, 0], 0, "positive"),
        (PRICING, [[0.5, 0.5, 0]] * 2, [0.1] * 3, "one for each q"),
        (pm.games.matching_pennies(1), [0.4, 0.4, 0.2], 0.1, "not Pareto"),
        (pm.Game([[0, 1], [1, 0]], [[0, 0], [0, 0]]), [0.5, 0.5], 0.1, "hopeless"),
        (pm.games.full_information(8), [1 / 8] * 8, 0.1, "too large"),
    ],
)
def test_solve_exo_rejects_invalid_input(game, q, eta, message):
    with pytest.raises(ValueError, match=message):
        pm.solve_exo(game, q, eta)
