import json
import math

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog
from scipy.special import rel_entr

import pmjax as pm
from pmjax.games import regret_bound

APPLES = pm.games.apple_tasting()
PRICING = pm.games.dynamic_pricing(5, 2)
DEMAND = [0.2, 0.3, 0.3, 0.1, 0.1]


def compute_bernoulli_kl(p, q):
    return rel_entr(p, q) + rel_entr(1 - p, 1 - q)


def solve_by_cutting_planes(game, nu):
    """Solve the definition with cvxpy. Return the constant, and a function from rates to their minimum divergence."""
    signals = game.signal_matrix
    gaps = game.loss @ nu - (game.loss @ nu).min()
    best = gaps.argmin()
    others = np.flatnonzero(gaps > 1e-12)
    x = cp.Variable(len(nu), nonneg=True)
    weights = cp.Parameter(len(others), nonneg=True)
    indistinguishable = [signals[a] @ x == signals[a] @ nu for a in np.flatnonzero(gaps <= 1e-12)]
    observed_rows = {a: signals[a][signals[a] @ nu > 0] for a in others}
    divergences = cp.hstack([cp.sum(cp.rel_entr(rows @ nu, rows @ x)) for rows in observed_rows.values()])
    problems = []
    for difference in game.loss[others] - game.loss[best]:
        if cp.Problem(cp.Minimize(difference @ x), indistinguishable).solve(cp.HIGHS) < -1e-9:
            problems.append(cp.Problem(cp.Minimize(weights @ divergences), [*indistinguishable, difference @ x <= 0]))

    def generate_cuts(rates):
        weights.value = rates[others] / rates[others].sum() + 1e-7
        for problem in problems:
            problem.solve(cp.CLARABEL)
            yield np.array(
                [rel_entr(rows @ nu, np.maximum(rows @ x.value, 1e-12)).sum() for rows in observed_rows.values()]
            )

    def compute_min_divergence(rates):
        return min(cut @ rates[others] for cut in generate_cuts(rates))

    rates = np.ones(len(gaps))
    cuts = []
    if not problems or compute_min_divergence(rates) < 1e-7:
        return math.inf if problems else 0, compute_min_divergence
    while not cuts or compute_min_divergence(rates) < 0.9999:
        cuts += generate_cuts(rates)
        rates[others] = linprog(gaps[others], -np.array(cuts), -np.ones(len(cuts))).x
    return rates[others] @ gaps[others], compute_min_divergence


def sample_degenerate_instance(seed):
    """Return a game with a duplicate, a degenerate and a dominated action, and a ν that often has zeros."""
    rng = np.random.default_rng(seed)
    loss = rng.normal(size=(3, 5))
    loss = np.vstack([loss, loss[0], loss[1:].mean(axis=0), loss.max(axis=0) + 0.1])
    nu = rng.dirichlet(np.ones(5)) * (np.arange(5) >= seed % 3)
    return pm.Game(loss, rng.integers(0, 2, (6, 5)) * (np.arange(6) != seed % 7)[:, None]), nu / nu.sum()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_lower_bound_matches_cutting_planes_on_degenerate_games():
    categories = []
    for game, nu in map(sample_degenerate_instance, range(24)):
        actual = pm.lower_bound(game, nu)
        constant, compute_min_divergence = solve_by_cutting_planes(game, nu)
        assert actual.constant == pytest.approx(constant, rel=3e-4)
        categories.append(constant if constant in (0, math.inf) else 1)
        if categories[-1] == 1:
            assert compute_min_divergence(actual.allocation) == pytest.approx(1, rel=2e-4)
            assert actual.allocation @ (game.loss @ nu - (game.loss @ nu).min()) == pytest.approx(actual.constant)
    assert set(categories) == {0, 1, math.inf} and categories.count(1) > 8


@pytest.mark.parametrize("means", [[0.3, 0.5, 0.9], [0.7, 1, 0.7, 0.2, 0.201], np.linspace(0.95, 0.1, 10)], ids=len)
def test_lower_bound_matches_lai_robbins_constant_for_bernoulli_bandits(means):
    game = pm.games.bandit(len(means))
    means = np.array(means)
    actual = pm.lower_bound(game, np.where(game.loss.T > 0, means, 1 - means).prod(axis=1))
    rates = np.array([1 / compute_bernoulli_kl(x, means.min()) if x > means.min() else 0 for x in means])
    assert actual.constant == pytest.approx(rates @ (means - means.min()), rel=1e-7)
    np.testing.assert_allclose(actual.allocation, rates, rtol=1e-5)


@pytest.mark.parametrize("rotten", [0, 1e-12, 0.4, 0.4999])
def test_lower_bound_matches_closed_form_for_apple_tasting(rotten):
    actual = pm.lower_bound(APPLES, [1 - rotten, rotten][::-1])
    assert actual.constant == pytest.approx((1 - 2 * rotten) / compute_bernoulli_kl(rotten, 0.5), rel=1e-7)
    assert actual.error < 1e-7
    assert pm.lower_bound(APPLES, [1 - rotten, rotten]).constant == 0


def test_lower_bound_scales_with_losses_and_ignores_offsets_and_expensive_actions():
    baseline = pm.lower_bound(PRICING, DEMAND)
    assert baseline.constant == pytest.approx(57.5044, rel=1e-6)
    assert baseline.allocation.round(1).tolist() == [0, 0, 449, 15.3, 8.3] and not baseline.allocation[:2].any()
    for factor in 1e-9, 1e9:
        transformed = PRICING.with_loss((PRICING.loss + 1e6 * np.arange(5)) * factor)
        assert pm.lower_bound(transformed, DEMAND).constant == pytest.approx(baseline.constant * factor, rel=1e-6)
    extended = pm.Game([*PRICING.loss, [1e9, 9, 9, 9, 9]], [*PRICING.feedback, range(5)])
    np.testing.assert_allclose(pm.lower_bound(extended, DEMAND).allocation, [*baseline.allocation, 0], rtol=1e-4)


def test_lower_bound_returns_zero_and_infinite_constants():
    assert pm.lower_bound(pm.Game([[0, 0], [1, 2]], [[0, 0], [0, 1]]), [0.5, 0.5]).constant == 0
    only_ties = pm.Game([[1, 1, 0], [1, 2, 0], [0, 0, 1]], [[0, 0, 1], [0, 1, 2], [0, 0, 0]])
    assert pm.lower_bound(only_ties, [0.1, 0.1, 0.8]).constant == 0
    blind = pm.lower_bound(pm.Game([[1, 0], [0, 1]], [[0, 0], [0, 0]]), [0.4, 0.6])
    assert blind.constant == math.inf and blind.allocation.tolist() == [0, math.inf]
    assert json.loads(json.dumps(blind.to_dict(), allow_nan=False))["constant"] is None
    # The tie is hidden from both actions, and distributions that beat the first come as close to it as one likes.
    edge = pm.Game([[0, 0, 1], [2, 1, 0]], [[0, 0, 0], [0, 0, 1]])
    assert pm.lower_bound(edge, [0.25, 0.25, 0.5]).constant == math.inf
    assert pm.lower_bound(edge, [0.3, 0.3, 0.4]).constant == pytest.approx(
        0.5 / compute_bernoulli_kl(0.4, 0.5), rel=1e-7
    )


def test_lower_bound_handles_negligible_probabilities():
    game = pm.games.bandit(9)
    means = np.array([1e-30, 0.5, 0.7, *[0.9] * 6])
    rare = game.with_loss(game.loss + 0.25 * (np.arange(9) == 0)[:, None])
    actual = pm.lower_bound(rare, np.where(game.loss.T > 0, means, 1 - means).prod(axis=1))
    assert actual.constant == pytest.approx(
        ((means[1:] - 0.25) / compute_bernoulli_kl(means[1:], 0.25)).sum(), rel=1e-4
    )


def test_lower_bound_matches_series_by_label():
    assert pm.lower_bound(APPLES, pd.Series({"good": 0.6, "rotten": 0.4})).constant == pytest.approx(9.932699)
    assert pm.lower_bound(APPLES, pd.Series({"good": 1.0})).constant == pytest.approx(1 / math.log(2))


@pytest.mark.parametrize(
    ("game", "nu", "message"),
    [
        (APPLES, [0.5, 0.5], "'sell', 'taste' tie for the best"),
        (APPLES.with_loss(APPLES.loss * [0.2, 0.1] + 7), [1 / 3, 2 / 3], "tie for the best"),
        (APPLES, [0.5 - 1e-7, 0.5 + 1e-7], "nearly ties with 'sell'"),
        (APPLES, [0.2, 0.3, 0.5], "3 probabilities but the game has 2"),
        (APPLES, [0.5, 0.6], "sums to 1.1"),
        ("apple_tasting", [0.4, 0.6], "needs a Game"),
    ],
)
def test_lower_bound_rejects_ties_and_invalid_arguments(game, nu, message):
    with pytest.raises(ValueError, match=message):
        pm.lower_bound(game, nu)


def test_lower_bound_enforces_size_limit(monkeypatch):
    monkeypatch.setattr(regret_bound, "MAX_SYSTEM_ENTRIES", 10)
    with pytest.raises(ValueError, match="too large for lower_bound"):
        pm.lower_bound(PRICING, DEMAND)


@pytest.mark.parametrize("seed", range(8))
def test_threshold_solver_matches_dense_solver(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    pricing = (pm.games.dynamic_pricing, pm.games.easy_pricing)[seed % 2](12)
    actions = np.sort(rng.choice(12, 12 - seed % 3, replace=False))  # some cuts have no action
    game = pm.Game(pricing.loss[actions], pricing.signal[actions])
    if seed % 3:  # without those cuts, only losses that the remaining ones determine keep the constant finite
        game = game.with_loss(pm.games.easy_pricing(12).loss[actions])
    nu = rng.dirichlet(np.ones(12)) * (np.arange(12) % 5 >= seed // 4)
    expected = pm.lower_bound(game, nu / nu.sum())
    monkeypatch.setattr(regret_bound, "_MAX_UNREDUCED_WORK", 0)
    monkeypatch.setattr(regret_bound, "MAX_SYSTEM_ENTRIES", 0)  # the dense solver would raise
    actual = pm.lower_bound(game, nu / nu.sum())
    assert 0 < expected.constant < math.inf
    assert actual.constant == pytest.approx(expected.constant, rel=1e-6)
    assert actual.error < 1e-6


@pytest.mark.slow
def test_lower_bound_certifies_250_prices():
    nu = np.random.default_rng(0).dirichlet(np.ones(250))
    actual = pm.lower_bound(pm.games.dynamic_pricing(250), nu)
    assert 0 < actual.constant < math.inf
    assert actual.error < 1e-6
