import jax
import jax.numpy as jnp
import numpy as np
import pytest
from confidence_cases import HOPELESS_GAME, LABEL_EFFICIENT, REDUNDANT_GAME, run_recorded
from scipy.optimize import linprog, minimize
from scipy.special import rel_entr

import pmjax as pm
from pmjax.learners.confidence import allocation


def estimate_by_expectation_maximization(game, counts):
    """Return the most likely distribution, with one pseudo-observation spread evenly."""
    signals = game.signal_matrix[counts > 0]
    d = game.n_outcomes
    nu = np.full(d, 1 / d)
    for _ in range(100_000):
        old = nu
        nu = (nu * (counts[counts > 0] / (signals @ nu) @ signals) + 1 / d) / (counts.sum() + 1)
        if np.abs(nu - old).max() < 1e-10:
            break
    return nu


def find_closest_alternatives(game, nu, rates):
    """Yield KL [k] at the closest ν under which a competitor is best and the best action's feedback is unchanged."""
    loss = game.unit_loss
    signals = game.signal_matrix
    gaps = compute_gaps(game, nu)
    best = gaps.argmin()
    same = np.linalg.svd(np.vstack(signals[gaps == 0]))
    same = same[2][: (same[1] > 1e-9).sum()]
    weights = np.where(gaps > 0, rates, 0)

    def compute_divergences(x):
        return rel_entr(signals @ nu, signals @ x).sum(axis=1)

    for competitor in pm.analyze(game).pareto:
        extreme = linprog(loss[competitor] - loss[best], A_eq=same, b_eq=same @ nu)
        if extreme.fun < -1e-9:
            constraints = [
                {"type": "eq", "fun": lambda x: same @ (x - nu)},
                {"type": "ineq", "fun": lambda x, competitor=competitor: (loss[best] - loss[competitor]) @ x},
            ]
            start = 0.9 * extreme.x + 0.1 * nu
            bounds = [(1e-12, 1)] * len(nu)
            found = minimize(
                lambda x: weights @ compute_divergences(x) / weights.sum(),
                start,
                bounds=bounds,
                constraints=constraints,
                tol=1e-12,
            )
            yield compute_divergences(found.x) * (gaps > 0)


def compute_gaps(game, nu):
    return game.unit_loss @ nu - (game.unit_loss @ nu).min()


def solve_rates_by_cutting_planes(game, nu):
    """Return r/log t, with 0 for the best actions."""
    rates = np.ones(game.n_actions)
    cuts = []
    while True:
        found = list(find_closest_alternatives(game, nu, rates + 1e-6))
        if not found or (cuts and min(cut @ rates for cut in found) > 0.998):
            return rates * bool(found)
        cuts += found
        rates = linprog(compute_gaps(game, nu), -np.array(cuts), -np.ones(len(cuts))).x


@pytest.mark.slow
@pytest.mark.parametrize("game", [pm.games.dynamic_pricing(4), pm.games.dueling_bandit(3), REDUNDANT_GAME], ids=repr)
def test_allocation_programs_match_reference_solvers(game):
    @jax.jit
    def make_plan(counts):
        model = jax.tree.map(jnp.asarray, allocation.AllocationModel.from_game(game))
        nu, found = allocation.estimate_distribution(model, counts, 1.0, jnp.ones(game.n_outcomes) / game.n_outcomes)
        return nu, found, *allocation.solve_exploration_rates(model, nu, (model.pareto_loss @ nu).argmin(), 0.01)

    rng = np.random.default_rng(0)
    for _ in range(3):
        truth = game.signal_matrix @ rng.dirichlet(np.ones(game.n_outcomes))
        counts = np.array([rng.multinomial(rng.integers(5, 60), row / row.sum()) for row in truth], float)
        with jax.enable_x64(True):
            nu, found, rates, certified = map(np.asarray, make_plan(counts))
        assert found and certified
        np.testing.assert_allclose(nu, estimate_by_expectation_maximization(game, counts), rtol=1e-4)
        gaps = compute_gaps(game, nu)
        assert np.isinf(rates).tolist() == (gaps == 0).tolist()
        rates = np.where(gaps > 0, rates, 0)
        assert all(cut @ rates > 0.999 for cut in find_closest_alternatives(game, nu, rates))
        assert rates @ gaps == pytest.approx(solve_rates_by_cutting_planes(game, nu) @ gaps, rel=0.013, abs=0.01)


def run_reference_lists(game, outcomes, actions, make_plan):
    """Yield p in each round. `make_plan(t, counts)` returns the target play count of each action."""
    k = game.n_actions
    counts = np.zeros((k, game.n_symbols))
    current = set(range(k))
    next_list = set()
    for t, (outcome, action) in enumerate(zip(outcomes, actions, strict=True), 1):
        yield [(a in current) / len(current) for a in range(k)]
        counts[action, game.signal[action, outcome]] += 1
        current.remove(action)
        n = counts.sum(axis=1)
        next_list |= (
            set(np.flatnonzero((n <= (make_plan(t, counts) if t >= k else 0)) | (n < np.sqrt(np.log(t))))) - current
        )
        if not current:
            current = next_list
            next_list = set()


@pytest.mark.slow
@pytest.mark.parametrize("replan", [0, 0.3])
def test_pm_dmed_matches_reference_implementation(replan):
    game = LABEL_EFFICIENT
    plans = [(0, None, None)]
    outcomes = np.random.default_rng(5).choice(2, p=[0.7, 0.3], size=500)
    result, actions = run_recorded(game, pm.PMDMED(replan=replan, tolerance=1e-4), outcomes, ["rates"])

    def make_plan(t, counts):
        if t >= plans[-1][0]:
            nu = (counts[0] + 0.5) / (counts[0].sum() + 1)
            best = np.isinf(result.rates[0, t])  # a tie is broken at random
            assert compute_gaps(game, nu)[best] == 0
            rates = np.where(best, np.inf, [1 / max(rel_entr(nu, 0.5).sum(), 1e-9), 0, 0])
            plans.append((t + max(1, int(replan * t)), rates, np.where(best, np.inf, 1.25 * counts.sum(axis=1))))
        return np.minimum(plans[-1][1] * np.log(t), plans[-1][2])

    np.testing.assert_allclose(
        result.p[0, :-1], list(run_reference_lists(game, outcomes[:-1], actions[:-1], make_plan))
    )
    assert 20 < result.action_counts[0, 0] < 200


@pytest.mark.slow
def test_pm_dmed_counts_rounds_with_uncertified_plan():
    outcomes = np.arange(500) % 2  # full of exact ties
    default, impossible = (
        run_recorded(LABEL_EFFICIENT, pm.PMDMED(tolerance=x), outcomes, ["rates"])[0] for x in (0.01, 1e-20)
    )
    assert default.inexact_rounds[0] == 0 < impossible.inexact_rounds[0]
    assert not impossible.failed.any()


def test_pm_dmed_rejects_hopeless_and_oversized_games():
    with pytest.raises(ValueError, match="PMDMED needs a globally observable game.*Actions 0 and 1"):
        pm.PMDMED().for_game(HOPELESS_GAME)
    with pytest.raises(ValueError, match="too large for PMDMED"):
        pm.PMDMED().setup(pm.games.full_information(7), 10)


@pytest.mark.parametrize(("name", "value"), [("replan", -1), ("prior", 0), ("tolerance", float("nan"))])
def test_pm_dmed_rejects_invalid_fields(name, value):
    with pytest.raises(ValueError, match=f"{name} is"):
        pm.PMDMED(**{name: value})
