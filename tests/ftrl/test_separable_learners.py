"""Learners whose regulariser is derived from a potential."""

import jax
import numpy as np
import pytest
from potential_references import AnyTsallis
from scipy import optimize

import pmjax as pm
from pmjax import ftrl

pytestmark = pytest.mark.slow

PRICING = pm.games.easy_pricing(3)
VALUATIONS = pm.Stochastic([0.5, 0.3, 0.2])  # uniform play has a regret of 0.6 a round


def simulate(learner, horizon, game=PRICING, environment=VALUATIONS, **options):
    return pm.simulate(game, learner, environment, horizon, 4, checkpoints=1, progress=False, **options)


@pytest.mark.parametrize("solver", ["interior_point", "projected_gradient"])
def test_log_barrier_program_matches_cvxpy(solver):
    import cvxpy as cp

    game = pm.games.matching_pennies(0.3)
    q = np.array([0.7, 0.25, 0.05])
    eta = 0.3
    p = cp.Variable(3)
    estimators = [cp.Variable((2, 3)) for _ in range(3)]
    common_shift = cp.Variable(2)
    constraints = [cp.sum(p) == 1, p >= q / 6]
    values = []
    for x in range(2):
        rows = [estimators[a][game.signal[a, x]] for a in range(3)]
        constraints.append(sum(rows) == game.loss[:, x] + common_shift[x])
        # p (s/p - log(1 + s/p)) with s = η q G
        shifts = [eta * cp.multiply(q, row) for row in rows]
        stability = sum(cp.sum(shifts[a] + cp.rel_entr(p[a] * np.ones(3), p[a] + shifts[a])) for a in range(3))
        values.append((p - q) @ game.loss[:, x] / eta + stability / eta**2)
    expected = cp.Problem(cp.Minimize(cp.maximum(*values)), constraints).solve()

    solution = pm.solve_exo(game, q, eta, regularizer=ftrl.LogBarrier(), solver=solver, tolerance=1e-3)
    assert solution.lower_bound - 1e-6 <= expected <= solution.value + 1e-6
    assert solution.value - solution.lower_bound <= 1e-3


def test_shannon_hybrid_with_optimizing_certifies_every_round():
    learner = ftrl.Composed(ftrl.ShannonHybrid(), ftrl.ValueRate(), ftrl.Optimizing())
    result = pm.simulate(PRICING, learner, VALUATIONS, 20_000, 64, record="q", progress=False)
    assert not result.totals["unconverged_rounds"].any()
    assert result.q.max() == 1  # the leader's weight has rounded to the singularity
    assert result.mean[-1] < 500


@pytest.mark.parametrize(
    ("explorer", "game", "environment"),
    [
        (ftrl.Capped(ftrl.LeastSquares()), PRICING, VALUATIONS),
        (ftrl.Arms(), pm.games.bandit(3), pm.Bernoulli([0.3, 0.5, 0.7])),
    ],
    ids=["least squares", "arms"],
)
def test_derived_tsallis_plays_like_closed_form(explorer, game, environment):
    actual, expected = (
        simulate(ftrl.Composed(regularizer, ftrl.MatchingRate(), explorer), 100, game, environment, record="p").p
        for regularizer in (AnyTsallis(0.5), ftrl.Tsallis())
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_engines_agree_on_per_run_potential():
    learner = pm.BOBWGlobal(regularizer=AnyTsallis(pm.per_run([0.1, 0.5, 0.75, 0.9])))
    lanes, kernel = (simulate(learner, 100, engine=engine, record="p").p for engine in ("lanes", "kernel"))
    np.testing.assert_allclose(kernel, lanes, rtol=1e-3)


def test_expected_regret_gradient_in_potential_matches_finite_difference():
    def compute_regret(order):
        learner = ftrl.Composed(AnyTsallis(order), ftrl.FixedRate(0.5), ftrl.ScheduledMixing(0.3))
        return pm.expected_regret(PRICING, learner, VALUATIONS, 2, 2**15)

    def enumerate_regret(order):
        """Return the expected loss in round 2, summed over the action and the outcome of round 1."""
        analysis = pm.analyze(PRICING)
        distribution = np.array([0.5, 0.3, 0.2])
        loss = 0
        for action, outcome in np.ndindex(3, 3):
            estimate = 3 * analysis.estimator[action, PRICING.signal[action, outcome]] / analysis.scale
            lag = (estimate - estimate.min()) * 0.5
            shift = optimize.brentq(lambda x, lag=lag: ((lag + x) ** (1 / (order - 1))).sum() - 1, 0.99, 3)
            p = 0.7 * (lag + shift) ** (1 / (order - 1)) + 0.1
            loss += distribution[outcome] / 3 * (p @ PRICING.loss @ distribution)
        return loss

    expected = (enumerate_regret(0.62) - enumerate_regret(0.58)) / 0.04
    np.testing.assert_allclose(jax.grad(compute_regret)(0.6), expected, rtol=0.05)


def test_agent_with_potential_survives_save_and_load(tmp_path):
    agent = pm.Agent(PRICING, pm.BOBWGlobal(regularizer=AnyTsallis(0.75)))
    for _ in range(5):
        agent.observe(PRICING.feedback[agent.act()][1])
    agent.save(tmp_path / "saved.agent")
    loaded = pm.Agent.load(tmp_path / "saved.agent")
    assert loaded.act() == agent.act()
    np.testing.assert_array_equal(loaded.probabilities, agent.probabilities)


def test_padded_sweep_with_log_barrier_matches_simulate(tmp_path):
    experiment = {
        "game": {
            "name": "sample_game",
            "n_actions": 4,
            "n_outcomes": 3,
            "n_symbols": 2,
            "grid": {"seed": {"range": 6}},
        },
        "learner": {"name": "bobw_global", "regularizer": "log_barrier"},
        "environment": VALUATIONS,
    }
    results = pm.sweep({"horizon": 100, "seeds": 4, "experiment": experiment}, tmp_path / "output", progress=False)
    games = [pm.games.sample_game(4, 3, 2, seed=seed) for seed in range(6)]
    leader_counts = [len(pm.analyze(game).leaders) for game in games]
    assert min(leader_counts) < max(leader_counts)
    index = np.argmin(leader_counts)
    expected = simulate(pm.BOBWGlobal(regularizer="log_barrier"), 100, games[index]).regret[:, -1]
    np.testing.assert_allclose(results.regret.sel(round=100).values.reshape(6, 4)[index], expected, rtol=1e-4)
