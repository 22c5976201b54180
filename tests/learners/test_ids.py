import jax
import numpy as np
import pytest
from scipy.linalg import null_space

import pmjax as pm
from pmjax.core.learner import Observation
from pmjax.core.randomness import Now

PRICING = pm.games.dynamic_pricing(3)
RNG = np.random.default_rng(0)
LINEAR = pm.LinearGame(RNG.normal(size=(6, 3)), RNG.normal(size=(6, 3, 3)) * (RNG.random((6, 3, 1)) < 0.5), sigma=0.7)


def compute_final_regret(game, learner, environment, horizon, seeds=32):
    return pm.simulate(game, learner, environment, horizon, seeds, checkpoints=1, progress=False).regret[:, -1]


def search_best_mixture(gaps, information, pairs):
    """Return the mixture of least information ratio by grid search, independently of the closed form."""
    share = np.linspace(0, 1, 20_001)
    k = len(gaps)
    ratios = [
        ((1 - share) * gaps[a] + share * gaps[b]) ** 2
        / ((1 - share) * information[a] + share * information[b] + 1e-300)
        for a, b in pairs
    ]
    pair, index = np.unravel_index(np.argmin(ratios), np.shape(ratios))
    return (1 - share[index]) * np.eye(k)[pairs[pair][0]] + share[index] * np.eye(k)[pairs[pair][1]]


def compute_reference_distribution(game, in_theory, actions, feedback, contexts):
    """Return the last round's p, from the normal equations of the whole history."""
    table = isinstance(game, pm.Game)
    t = len(actions)
    losses, matrices_by_action = (game.loss, game.signal_matrix) if table else (game.losses, game.observations)
    (k, n) = losses.shape
    pareto = pm.analyze(game).pareto
    basis, center = (null_space(np.ones((1, n))), np.full(n, 1 / n)) if table else (np.eye(n), np.zeros(n))
    inputs = np.ones((t, 1)) if contexts is None else np.column_stack([np.ones(t), contexts])
    norm, rho = (np.sqrt(1 - 1 / n), 2) if table else (1, game.sigma)
    ridge = np.linalg.norm(matrices_by_action @ basis, 2, axis=(1, 2)).max() ** 2
    if not in_theory:
        ridge = 0.5 / norm**2 if table and contexts is None else 1e-12
        rho = np.sqrt(0.5) if table else game.sigma
    past = matrices_by_action[actions[:-1]]
    design = np.einsum("tmr,tj->tmrj", past @ basis, inputs[:-1]).reshape(past[..., 0].size, -1)
    values = (feedback[: t - 1] - past @ center).ravel()
    inverse = np.linalg.inv(ridge * np.eye(design.shape[1]) + design.T @ design)
    features = np.kron(losses @ basis, inputs[-1])
    matrices = np.kron(matrices_by_action @ basis, inputs[-1])
    estimates = losses @ center + features @ inverse @ design.T @ values
    differences = features[:, None] - features
    widths = np.sqrt(np.einsum("abi,ij,abj->ab", differences, inverse, differences))
    if in_theory:
        radius = rho * np.sqrt(4 * np.log(t) - np.linalg.slogdet(ridge * inverse)[1])
        radius += np.sqrt(ridge * inputs.shape[1]) * norm
        gaps = (estimates[:, None] - estimates + radius * widths)[:, pareto].max(axis=1)
        information = [np.linalg.slogdet(np.eye(len(x)) + x @ inverse @ x.T)[1] / 2 for x in matrices]
        return search_best_mixture(gaps, information, [(a, b) for a in range(k) for b in range(a)])
    i = pareto[estimates[pareto].argmin()]
    max_advantages = (losses[i] - losses).max(axis=1) if table else np.inf
    advantages = np.minimum(estimates[i] - estimates + rho * np.sqrt(2 * np.log(t + 1)) * widths[i], max_advantages)
    b = pareto[advantages[pareto].argmax()]
    information = ((matrices @ inverse @ differences[i, b]) ** 2).sum(axis=1)
    gaps = advantages[b] + estimates - estimates[i]
    return np.eye(k)[i] if b == i else search_best_mixture(gaps, information, [(i, a) for a in range(k)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "features", "in_theory"),
    [(PRICING, 0, False), (PRICING, 0, True), (LINEAR, 0, False), (LINEAR, 2, True), (PRICING, 2, False)],
)
def test_ids_matches_reference_implementation(game, features, in_theory):
    rng = np.random.default_rng(1)
    rounds = 3000
    table = isinstance(game, pm.Game)
    weights = np.array([1, 12, 12 if in_theory else 3]) if table else np.arange(1, 7) ** -4.0
    actions = rng.choice(game.n_actions, rounds, p=weights / weights.sum())
    contexts = (rng.normal(size=(rounds, features)) + 1).astype(np.float32) if features else None
    if table:
        outcomes = rng.choice(3, rounds, p=[0.6, 0.2, 0.2] if in_theory else [0.42, 0.26, 0.32])
        feedback = game.signal_matrix[actions, :, outcomes]
        symbols = [game.feedback[a][x] for a, x in zip(actions, outcomes, strict=True)]
    else:
        feedback = symbols = np.float32(
            game.observations[actions] @ [0.1, -0.05, 0.1] + 0.7 * rng.normal(size=(rounds, 3))
        )
    learner = pm.IDS(as_in_theory=in_theory)
    p = pm.history_probabilities(game, learner, actions, symbols, contexts=contexts, progress=False)
    for t in (checked := np.arange(200, rounds, 100)):
        past = None if contexts is None else contexts[: t + 1]
        np.testing.assert_allclose(
            p[t], compute_reference_distribution(game, in_theory, actions[: t + 1], feedback, past), atol=2e-4
        )
    assert (p[checked].max(axis=1) < 0.99).any()


@pytest.mark.slow
@pytest.mark.parametrize(("rho", "expected", "error"), [(None, 1086, 12), (0.5**0.5, 305, 9)])
def test_ids_theory_matches_regret_of_independent_simulation(rho, expected, error):
    learner = pm.IDS.theory(rho=rho or 2)
    regret = compute_final_regret(
        PRICING.with_loss(PRICING.unit_loss), learner, pm.Stochastic([0.5, 0.3, 0.2]), 10_000, 64
    )
    assert abs(regret.mean() - expected) < 3 * np.hypot(error, regret.std() / 8)


@pytest.mark.slow
def test_ids_plays_graphs_and_finite_games_as_their_linear_forms():
    graph = pm.games.GraphGame([[1, 1, 0], [0, 0, 1], [1, 0, 1]])
    environment = pm.Bernoulli([0.5, 0.4, 0.45])
    reference = pm.LinearGame(graph.losses, graph.observations, "coins")
    np.testing.assert_allclose(
        compute_final_regret(graph, pm.IDS(), environment, 2000),
        compute_final_regret(reference, pm.IDS(), environment, 2000),
        rtol=1e-4,
    )
    nu = [0.5, 0.3, 0.2]
    actual = compute_final_regret(pm.LinearGame.of(PRICING), pm.IDS(), pm.Linear(nu), 2000)
    np.testing.assert_allclose(actual, compute_final_regret(PRICING, pm.IDS(), pm.Stochastic(nu), 2000), rtol=1e-4)


@pytest.mark.slow
def test_ids_is_invariant_to_units_of_features_losses_and_noise():
    features = np.random.default_rng(2).normal(size=(8, 3))
    theta = np.array([0.3, -0.2, 0.1])
    reference = compute_final_regret(pm.games.linear_bandit(features), pm.IDS(), pm.Linear(theta), 2000)
    units = np.array([1e-3, 1, 1e4])
    game = pm.LinearGame(1e-6 * (features + [5e3, -70, 1]) * units, 1e5 * features * units, sigma=1e5)
    assert (
        np.isclose(
            1e6 * compute_final_regret(game, pm.IDS(), pm.Linear(theta / units), 2000), reference, rtol=1e-3
        ).mean()
        > 0.8
    )
    assert reference.max() < 0.15 * 2000 * (features @ theta - min(features @ theta)).mean()


@pytest.mark.slow
@pytest.mark.parametrize(("sigma", "size"), [(0, 1), (1e-9, 1), (1, 1e12)])
def test_ids_tries_each_direction_once_without_noise(sigma, size):
    theta = -size * np.array([1, 30, 2])
    regret = compute_final_regret(pm.games.linear_bandit(np.eye(3), sigma=sigma), pm.IDS(), pm.Linear(theta), 2000)
    np.testing.assert_allclose(regret, 57 * size, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "domain"),
    [
        ("gaussian", "box"),
        ("bernoulli", "space"),
        ("categorical", "simplex"),
    ],
)
def test_ids_plays_informative_actions_under_every_noise_model(noise, domain):
    """Only the last two actions see anything. One is a duplicate, and the other is never best."""
    matrices_by_action = np.zeros((5, 3))
    matrices_by_action[3:] = [0.9, 0.1, 0.1], [0.1, 0.9, 0.1]
    matrices_by_action = np.stack([matrices_by_action, np.roll(matrices_by_action, 1, axis=1)], axis=1)
    losses = np.vstack([1 - np.eye(3), [0, 1, 1], [2 / 3] * 3])
    regret = compute_final_regret(
        pm.LinearGame(losses, matrices_by_action, noise, domain=domain), pm.IDS(), pm.Linear([0.1, 0.2, 0.7]), 5000
    )
    assert regret.max() < (300 if noise == "gaussian" else 100)


@pytest.mark.slow
def test_ids_needs_no_intercept_or_units_in_contexts():
    rng = np.random.default_rng(3)
    x = rng.random((3000, 2))
    outcomes = (rng.random(3000) < 0.1 + 0.8 * x[:, 0]).astype(int)
    environments = [pm.Replay(outcomes, contexts=rows) for rows in (x, x * [1e9, 1e-9], x + 1000, x[:, [0, 0]])]
    regrets = [
        compute_final_regret(pm.games.apple_tasting(), pm.IDS(), environment, 3000).mean()
        for environment in environments
    ]
    best = (outcomes != (x[:, 0] > 0.5)).sum()
    assert max(regrets) < best + 100 and np.ptp(regrets[:3]) < 5


def test_ids_estimate_matches_least_squares_after_two_million_rounds():
    game = pm.games.linear_bandit([[1, 0], [0.999, 0.01], [0, 1]])
    rounds = 2_000_000
    rng = np.random.default_rng(4)
    actions = rng.choice(3, rounds, p=[0.9, 0.0999, 0.0001])
    feedback = np.float32(game.losses[actions] @ [100, 10] + rng.normal(size=rounds))
    learner = pm.IDS()
    with jax.enable_x64(True):
        data = jax.tree.map(jax.numpy.asarray, learner.setup(game, rounds))

    def step(state, round_data):
        return learner.update(data, state, Observation(*round_data, None, Now(0, 0, None))), None

    state = jax.lax.scan(step, learner.init(data), (actions, feedback[:, None]))[0]
    gradients = np.asarray(data.value.loss_gradients)
    design = game.losses[actions]
    differences = game.losses - game.losses[0]
    expected = differences @ np.linalg.lstsq(design, feedback.astype(float))[0]
    widths = np.sqrt(np.diag(differences @ np.linalg.inv(design.T @ design) @ differences.T))
    actual = np.linalg.norm(gradients @ np.asarray(state.root), axis=1)
    unit = widths[2] / actual[2]
    np.testing.assert_allclose(unit * actual, widths, rtol=1e-6)
    np.testing.assert_allclose(unit * gradients @ np.asarray(state.mean), expected, atol=1e-3 * widths[1])


@pytest.mark.parametrize(
    ("game", "learner", "message"),
    [
        (pm.LinearGame(np.eye(2), [[1, 1], [1, 1]]), pm.IDS(), "IDS needs a globally observable game.*Actions 0 and 1"),
        (pm.games.feedback_graph(np.tri(40, k=-1)), pm.IDS(), "IDS needs a globally observable game"),
        (pm.games.bandit(200), pm.IDS.theory(), "too large for IDS.*limit is 4,194,304"),
    ],
)
def test_ids_rejects_hopeless_and_oversized_games(game, learner, message):
    with pytest.raises(ValueError, match=message):
        compute_final_regret(game, learner, pm.Linear(np.full(game.n_parameters, 0.5)), 10)


def test_ids_rejects_rho_without_as_in_theory():
    with pytest.raises(ValueError, match=r"IDS.theory\(rho=...\)"):
        pm.IDS(rho=1)


@pytest.mark.parametrize(("offset", "unit"), [(1e5, 1), (1.8e9, 1), (1.7e9, 3e6), (0, 1e-12)])
def test_ids_is_invariant_to_feature_offset_and_unit_in_linear_bandit(offset, unit):
    features = np.c_[np.random.default_rng(2).normal(size=(8, 2)), np.ones(8)]
    expected = compute_final_regret(pm.games.linear_bandit(features), pm.IDS(), pm.Linear([0.3, -0.2, 0]), 2000)
    game = pm.games.linear_bandit(features * [unit, 1, 1] + [offset, 0, 0])
    for intercept in 0, -0.3 * offset / unit:
        actual = compute_final_regret(game, pm.IDS(), pm.Linear([0.3 / unit, -0.2, intercept]), 2000)
        assert actual.mean() == pytest.approx(expected.mean(), rel=0.1)


def simulate_with_large_loss(action, outcome, loss, probability):
    """Return IDS's result in 12-price pricing with one loss raised, the gaps, and uniform play's regret."""
    base = pm.games.dynamic_pricing(12, 4)
    losses = base.loss.copy()
    losses[action, outcome] = loss
    distribution = np.insert(np.linspace(2, 1, 11) / 16.5 * (1 - probability), outcome, probability)
    game = pm.Game(losses, base.feedback)
    result = pm.simulate(game, pm.IDS(), pm.Stochastic(distribution), 100_000, 4, checkpoints=1, progress=False)
    gaps = losses @ distribution - (losses @ distribution).min()
    return result, gaps, 100_000 * gaps.mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "outcome", "loss"), [(11, 0, 1e4), (11, 0, 1e12), (6, 0, 16), (6, 0, 1e4), (2, 5, 1e4), (7, 5, 100)]
)
def test_ids_tolerates_large_loss_of_impossible_outcome(action, outcome, loss):
    result, _, uniform_regret = simulate_with_large_loss(action, outcome, loss, probability=0)
    assert result.mean[-1] < min(3 * 2646, uniform_regret / 4)  # 2,646 is the regret in the unchanged game


@pytest.mark.parametrize(("action", "outcome", "probability"), [(11, 0, 0.01), (6, 0, 0.01), (7, 5, 0.08)])
def test_ids_avoids_large_loss_whose_outcome_occurs(action, outcome, probability):
    result, gaps, uniform_regret = simulate_with_large_loss(action, outcome, 1e4, probability)
    assert result.mean[-1] < uniform_regret / 10
    assert result.action_counts.mean(axis=0).argmax() == gaps.argmin()


@pytest.mark.slow
@pytest.mark.parametrize(("probability", "best_action"), [(0, 0), (0.02, 1)])
def test_ids_finds_best_of_two_actions_with_large_loss(probability, best_action):
    game = pm.Game([[1e4, 0], [0, 1]], [[0, 0], [0, 1]])
    result = pm.simulate(game, pm.IDS(), pm.Stochastic([probability, 1 - probability]), 100_000, 4, progress=False)
    assert (result.action_counts[:, best_action] > 90_000).all()
