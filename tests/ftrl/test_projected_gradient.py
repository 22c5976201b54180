from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import compute_max_bias, evaluate_program, load_reference, solve_with_cvxpy

import pmjax as pm
from pmjax.core.padding import PaddedAxis, Padding
from pmjax.ftrl import ScaledGame
from pmjax.ftrl.exo.interior_point import InteriorPoint
from pmjax.ftrl.exo.program import MIN_WEIGHT, ProgramInstance, make_program
from pmjax.ftrl.exo.projected_gradient import ProjectedGradient
from pmjax.ftrl.exo.selection import select_method
from pmjax.ftrl.exo.solver import solve_to_tolerance

SOLVER = "projected_gradient"
TOLERANCE = 0.02
REFERENCE = load_reference("exo.json")
PRICING = pm.games.easy_pricing(3)
ENVIRONMENT = pm.Switching([[0.6, 0.3, 0.1], [0.1, 0.3, 0.6]], 700)
PADDED_SIZE = 8


@jax.jit
def solve_instance(instance):
    return solve_to_tolerance(ProjectedGradient(), instance, None, TOLERANCE)[0]


def make_padded_program(game, allow_bias):
    """Return the program of `game` at scale 1, in shapes that all games share, so that one compilation serves them."""
    game = pm.Game(*(table[:, np.arange(PADDED_SIZE) % game.n_outcomes] for table in (game.loss, game.signal)))
    pareto = np.array(pm.analyze(game).pareto)
    program = make_program(ScaledGame(game, 1.0, 1), np.eye(game.n_actions)[:, pareto], allow_bias)
    program = program._replace(reduced_loss=program.loss, reduced_signals=program.signals, combinations=None)
    actions = PaddedAxis(np.arange(game.n_actions), PADDED_SIZE)
    return program.pad_shapes(Padding(actions, PaddedAxis(pareto, PADDED_SIZE), 3, PADDED_SIZE))


@jax.enable_x64(True)
def solve_padded(program, regularizer, q, eta, restricted):
    weights = np.maximum(np.pad(q, (0, PADDED_SIZE - len(q))), MIN_WEIGHT)
    instance = ProgramInstance(program, regularizer, weights, np.float64(eta), np.float64(restricted / (2 * len(q))))
    solution = jax.tree.map(np.asarray, solve_instance(instance))
    return solution, bool(solution.meets_tolerance(TOLERANCE, 1.0))


@pytest.mark.slow
@pytest.mark.parametrize("allow_bias", [False, True])
@pytest.mark.parametrize("regularizer", [pm.ftrl.Shannon(), pm.ftrl.Tsallis(), pm.ftrl.LogBarrier()], ids=repr)
def test_projected_gradient_certifies_reference_cases(regularizer, allow_bias):
    is_shannon = regularizer == pm.ftrl.Shannon()
    convergence_flags = []
    for entry in REFERENCE:
        game = pm.Game(entry["loss"], entry["feedback"])
        k = game.n_actions
        program = make_padded_program(game, allow_bias)
        for case in entry["cases"]:
            solution, is_converged = solve_padded(program, regularizer, case["q"], case["eta"], case["restricted"])
            convergence_flags.append(is_converged)
            expected = case.get("value_with_bias", case["value"]) if allow_bias else case["value"]
            if is_shannon:
                assert solution.lower_bound <= expected + 1e-3 * max(1, abs(expected))
                assert solution.value <= expected + 1.05 * TOLERANCE * max(1, abs(expected)) or not is_converged
            if regularizer != pm.ftrl.LogBarrier():
                estimator = solution.estimator[program.row_index][:k, : game.n_symbols, :k]
                value = evaluate_program(
                    game, case["q"], case["eta"], solution.p[:k], estimator, allow_bias, not is_shannon
                )
                assert value == pytest.approx(solution.value, rel=1e-4, abs=1e-4)
                assert allow_bias or compute_max_bias(game, estimator) < 1e-10 * max(1, np.abs(estimator).max())
    assert np.mean(convergence_flags) >= 0.99


@pytest.mark.slow
@pytest.mark.parametrize("allow_bias", [False, True])
def test_projected_gradient_brackets_cvxpy_on_random_games(allow_bias):
    """Each game has a duplicate action, a degenerate one and an outlying loss."""
    rng = np.random.default_rng(0)
    for trial in range(6):
        loss = rng.random((4, 3))
        loss[3, 0] = 20
        loss = np.vstack([loss, loss[0], (loss[0] + loss[1]) / 2])
        game = pm.Game(loss, [[0, 1, 1], [0, 0, 1], *rng.integers(0, 2, (4, 3))])
        pareto = pm.analyze(game).pareto
        q = np.zeros(game.n_actions)
        q[pareto] = rng.dirichlet(np.ones(len(pareto)))
        restricted = trial % 2 == 0
        solution, is_converged = solve_padded(
            make_padded_program(game, allow_bias), pm.ftrl.Shannon(), q, 0.05, restricted
        )
        expected = solve_with_cvxpy(game, q, 0.05, restricted, allow_bias)
        assert is_converged and solution.lower_bound - 1e-3 <= expected <= solution.value + 1e-3


@pytest.mark.slow
def test_solve_exo_with_projected_gradient_reduces_outcomes_under_vmap():
    game = pm.games.bandit(4)
    q = np.random.default_rng(1).dirichlet(np.ones(4), 6)
    solution = jax.vmap(lambda q: pm.solve_exo(game, q, 0.03125, solver=SOLVER))(q)
    assert np.all(solution.converged)
    for row_q, value in zip(q, np.asarray(solution.value), strict=True):
        assert value == pytest.approx(solve_with_cvxpy(game, row_q, 0.03125, True, False), abs=5e-4)


@pytest.mark.slow
def test_solve_exo_certifies_100_prices():
    game = pm.games.easy_pricing(100)
    q = np.exp(-30 * (np.linspace(0, 1, 100) - 0.4) ** 2)
    q /= q.sum()
    solution = pm.solve_exo(game, q, 1e-4, tolerance=TOLERANCE)
    value = evaluate_program(game, q, 1e-4, solution.p, solution.estimator)
    assert value == pytest.approx(solution.value, rel=1e-5)
    assert 0 <= value - solution.lower_bound <= TOLERANCE * max(1, value)
    assert compute_max_bias(game, solution.estimator) < 1e-9 * np.abs(solution.estimator).max()


@pytest.mark.slow
def test_solve_exo_derivatives_with_projected_gradient_match_finite_differences():
    def solve_variant(x, **options):
        solution = pm.solve_exo(PRICING, x[:3] / x[:3].sum(), x[3], solver=SOLVER, **options)
        return solution.value, solution.p

    for x in np.array([[0.2, 0.3, 0.5, 0.02], [0.85, 0.1, 0.05, 0.3]]):
        value, p = jax.jacfwd(solve_variant)(x)
        for index, step in enumerate(1e-3 * np.eye(4)):
            upper = solve_variant(x + step, tolerance=1e-7)
            lower = solve_variant(x - step, tolerance=1e-7)
            assert np.asarray(value)[index] == pytest.approx((upper[0] - lower[0]) / 2e-3, rel=2e-3)
            np.testing.assert_allclose(np.asarray(p)[:, index], (upper[1] - lower[1]) / 2e-3, rtol=5e-3, atol=3e-3)


@pytest.mark.slow
def test_projected_gradient_certifies_every_round_with_the_regret_of_interior_point():
    result = pm.simulate(PRICING, pm.BOBW(solver=SOLVER), ENVIRONMENT, 2000, 256, progress=False)
    expected = pm.simulate(PRICING, pm.BOBW(), ENVIRONMENT, 2000, 256, progress=False)
    assert not result.totals["unconverged_rounds"].any() and result.totals["max_gap"].max() <= TOLERANCE + 1e-6
    assert result.mean[-1] == pytest.approx(expected.mean[-1], rel=0.05)


def test_select_method_chooses_by_size_and_precision():
    def select_default(k, allow_bias=False, tolerance=TOLERANCE):
        return select_method("auto", pm.games.easy_pricing(k), k, allow_bias, tolerance)

    assert select_default(11) == InteriorPoint()
    assert select_default(12) == select_default(60, tolerance=1e-4) == ProjectedGradient()
    assert select_default(40, allow_bias=True) == select_default(40, tolerance=1e-4) == InteriorPoint()


@pytest.mark.slow
def test_derivative_of_small_log_probability_matches_finite_differences():
    def compute_log_p(log_q, **options):
        solution = pm.solve_exo(PRICING, jax.nn.softmax(log_q), 0.01, **options)
        return jnp.log(solution.p)

    with jax.enable_x64(True):
        log_q = np.log([1, 3e-2, 1e-3])
        actual = jax.jacfwd(partial(compute_log_p, solver=SOLVER, tolerance=1e-6))(log_q)
        compute_exactly = partial(compute_log_p, solver="interior_point", tolerance=1e-7)
        differences = [compute_exactly(log_q + step) - compute_exactly(log_q - step) for step in 1e-3 * np.eye(3)]
    np.testing.assert_allclose(actual, np.transpose(differences) / 2e-3, rtol=0.02, atol=0.01)


def test_derivative_is_rejected_above_limit_of_interior_point():
    game = pm.games.easy_pricing(60)
    with pytest.raises(ValueError, match="too large for derivatives of the solver.*differences"):
        jax.grad(lambda eta: pm.solve_exo(game, np.full(60, 1 / 60), eta).value)(0.01)
    with pytest.raises(ValueError, match="too large for derivatives of the solver"):
        pm.simulate(game, pm.BOBWLocal(smooth=True), pm.Stochastic(np.full(60, 1 / 60)), 10, 1)


def test_named_solver_rejects_game_above_its_limit():
    with pytest.raises(ValueError, match='too large for the interior-point solver.*solver="auto"'):
        pm.solve_exo(pm.games.easy_pricing(60), np.full(60, 1 / 60), 0.01, solver="interior_point")
    with pytest.raises(ValueError, match="too large for the projected-gradient solver: 2,048 .*limit is 512"):
        pm.solve_exo(pm.games.full_information(8), np.full(8, 1 / 8), 0.01, solver=SOLVER)


@pytest.mark.parametrize("cls", [pm.BOBW, pm.BOBWLocal, pm.ExpByOpt, pm.ftrl.Optimizing])
def test_solver_field_is_validated_and_stored_only_if_chosen(cls):
    assert "solver" not in cls().to_dict()
    assert cls(solver=SOLVER).to_dict()["solver"] == SOLVER
    with pytest.raises(ValueError, match="projected_gradient"):
        cls(solver="projected gradient")
