import numpy as np
import pytest
from confidence_cases import REDUNDANT_GAME, make_spherical_game, make_switching_outcomes, run_recorded
from scipy.optimize import minimize

import pmjax as pm
from pmjax.learners.neighborhood_watch import compute_stationary_distribution


def solve_observer_vector(game, difference, actions):
    """Return the v [k, m] on `actions`, of least max-norm and then least 2-norm, that estimates a loss difference."""
    rows = game.signal_matrix.any(axis=2) & np.isin(np.arange(game.n_actions), actions)[:, None]
    left, values, right = np.linalg.svd(game.signal_matrix[rows].T)
    rank = (values > 1e-9).sum()
    shortest = right[:rank].T @ (left.T[:rank] @ difference / values[:rank])
    free = right[rank:].T
    found = minimize(  # the last variable bounds |v|; an exact penalty puts it first
        lambda x: x[-1] + 1e-2 * x[:-1] @ x[:-1],
        np.append(np.zeros(free.shape[1]), np.abs(shortest).max()),
        constraints={"type": "ineq", "fun": lambda x: x[-1] + np.outer([1, -1], shortest + free @ x[:-1]).ravel()},
        tol=1e-15,
    )
    v = np.zeros(rows.shape)
    v[rows] = shortest + free @ found.x[:-1]
    return v


def run_reference_learner(game, outcomes, actions, eta):
    """Yield p in each round, by a literal transcription of Algorithm 1 of Lattimore and Szepesvári (2019)."""
    analysis = pm.analyze(game)
    loss = game.loss / np.ptp(game.loss[pm.analyze(game).pareto], axis=0).max()
    duplicates = {a for group in analysis.duplicates for a in group[1:]}
    pareto = [a for a in analysis.pareto if a not in duplicates]
    between = {pair: n for pair, n in analysis.neighborhoods.items() if not duplicates & set(pair)}
    between |= {pair[::-1]: n for pair, n in between.items()}
    used = sorted(set().union(*between.values()))
    v = {(a, b): solve_observer_vector(game, loss[a] - loss[b], n) for (a, b), n in between.items()}
    size = max(np.abs(x).max() for x in v.values())
    count = len(used)
    if eta == "theory":
        eta = np.sqrt(np.log(count / 0.05) / (len(outcomes) * count)) / size
    gamma = size * count * eta
    sums = np.zeros((game.n_actions,) * 2)
    for outcome, action in zip(outcomes, actions, strict=True):
        chain = np.array([[np.exp(-eta * sums[i, a]) * (a == i or (a, i) in v) for a in pareto] for i in pareto])
        values, vectors = np.linalg.eig((chain / chain.sum(axis=1, keepdims=True)).T)
        stationary = np.zeros(game.n_actions)
        stationary[pareto] = vectors[:, values.real.argmax()].real / vectors[:, values.real.argmax()].real.sum()
        q = stationary.copy()
        for d in sorted(set(used) - set(pareto)):
            a, b = next(pair for pair, n in between.items() if d in n)
            alpha = np.linalg.lstsq((loss[a] - loss[b])[:, None], loss[d] - loss[b])[0][0]
            c_a = alpha * q[b] / (alpha * q[b] + (1 - alpha) * q[a])
            rho = min(stationary[x] / (q[x] * c) for x, c in [(a, c_a), (b, 1 - c_a)] if c > 1e-12) / (2 * count)
            q[d] = rho * c_a * q[a] + rho * (1 - c_a) * q[b]
            q[a], q[b] = (1 - rho * c_a) * q[a], (1 - rho * (1 - c_a)) * q[b]
        p = (1 - gamma) * q + gamma / count * np.isin(np.arange(game.n_actions), used)
        yield p
        for (a, i), n in between.items():
            sums[i, a] += stationary[i] * v[a, i][action, game.signal[action, outcome]] / p[action]
            sums[i, a] -= eta * size**2 * stationary[i] ** 2 * (1 / p[n]).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "eta"),
    [
        (pm.games.easy_pricing(4), "theory"),
        (pm.games.matching_pennies(0.25), 0.05),  # actions 0 and 1 are not neighbours
        (pm.games.dueling_bandit(3), "theory"),
        (REDUNDANT_GAME, 0.05),
    ],
    ids=repr,
)
def test_neighborhood_watch_matches_reference_implementation(game, eta):
    outcomes = make_switching_outcomes(game, 400)
    result, actions = run_recorded(game, pm.NeighborhoodWatch2(eta=eta), outcomes)
    np.testing.assert_allclose(result.p[0], list(run_reference_learner(game, outcomes, actions, eta)), rtol=1e-3)
    assert np.ptp(result.p[0], axis=0).max() > 0.05


def test_stationary_distribution_preserves_tiny_probabilities():
    chain = np.float32([[1, 1e-12, 0], [0.5, 0.5, 1e-12], [0, 1, 0]])
    np.testing.assert_allclose(compute_stationary_distribution(chain), [1, 2e-12, 2e-24], rtol=1e-5)


def test_neighborhood_watch_stays_valid_with_huge_eta():
    game = pm.games.matching_pennies(0.25)
    result, _ = run_recorded(game, pm.NeighborhoodWatch2(eta=1e3), make_switching_outcomes(game, 400))
    assert not result.failed.any()
    assert result.p.min() == pytest.approx(0.5 / 3)


def test_neighborhood_watch_rejects_global_and_oversized_games():
    with pytest.raises(ValueError, match="NeighborhoodWatch2 needs a locally observable game.*Actions 0 and 2"):
        pm.NeighborhoodWatch2().for_game(pm.games.dynamic_pricing())
    with pytest.raises(ValueError, match="NeighborhoodWatch2: 33 distinct Pareto actions; the limit is 32"):
        pm.NeighborhoodWatch2().setup(make_spherical_game(33, 3, symbols=None), 10)


@pytest.mark.parametrize(("name", "value"), [("eta", 0), ("eta", "fast"), ("delta", 0), ("delta", 1)])
def test_neighborhood_watch_rejects_invalid_fields(name, value):
    with pytest.raises(ValueError, match=f"{name} is"):
        pm.NeighborhoodWatch2(**{name: value})
