"""Learners on games of arms and linear games, compared with NumPy references and with each other."""

import itertools

import jax
import numpy as np
import pytest
from oracles import solve_tsallis_weights
from scipy import special

import pmjax as pm
from pmjax import ftrl
from pmjax.ftrl.online_normalizer import OnlineNormalizer
from pmjax.games.arm_game import enumerate_loss_vectors

RNG = np.random.default_rng(0)
ARM_COUNT = 13
SELF_LOOPS = np.eye(ARM_COUNT, dtype=bool)
WEAK_GRAPH = ~SELF_LOOPS & (np.roll(SELF_LOOPS, 1, 1) | (RNG.random((ARM_COUNT, ARM_COUNT)) < 0.2))


def make_graph_game(adjacency):
    return pm.games.feedback_graph(adjacency, table=False)


def assert_matches_reference(game, learner, reference, rounds=120, rtol=2e-3):
    """The generator `reference` yields p, and is sent the action and the losses of all arms."""
    rng = np.random.default_rng(1)
    actions = []
    symbols = []
    expected = [next(reference)]
    for _ in range(rounds):
        actions.append(rng.choice(game.n_actions, p=expected[-1] / expected[-1].sum()))
        x = rng.random(game.n_parameters) * np.linspace(0.3, 1, game.n_parameters)
        symbols.append(game.observations[actions[-1]] @ x)
        expected.append(reference.send((actions[-1], x)))
    np.testing.assert_allclose(pm.history_probabilities(game, learner, actions, symbols), expected[:-1], rtol, 1e-7)


@pytest.mark.parametrize("k", [9, 60, 256])
def test_tsallis_weights_match_root_finding_for_many_arms(k):
    rng = np.random.default_rng(k)
    lags = np.exp(rng.uniform(-2, 8, (200, 1)) + rng.uniform(0, 2, (200, 1)) * rng.normal(size=(200, k)))
    lags *= np.where(np.arange(k) < k ** rng.random((200, 1)), rng.random((200, 1)) ** 6, 1) * (np.arange(k) > 0)
    actual = jax.jit(jax.vmap(ftrl.Tsallis().weights))(np.float32(lags))
    q = np.array([solve_tsallis_weights(x) for x in lags])
    np.testing.assert_allclose(actual.q, q, rtol=1e-4)
    np.testing.assert_allclose(actual.entropy, 2 * np.sqrt(q).sum(axis=1) - 2, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(actual.doubt, 1 - q.max(axis=1), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "rate", "adjacency"),
    [("importance_weighted", 2, SELF_LOOPS), ("reduced_variance", 4, SELF_LOOPS | WEAK_GRAPH)],
)
def test_tsallis_inf_matches_reference_on_arms(estimator, rate, adjacency):
    def run_reference(y):
        for t in itertools.count(1):
            p = solve_tsallis_weights(y * rate / (2 * np.sqrt(t)))
            a, x = yield p
            baseline = (p >= rate**2 / t) / 2 * (estimator == "reduced_variance")
            y = y + baseline + SELF_LOOPS[a] * (x - baseline) / p

    assert_matches_reference(make_graph_game(adjacency), pm.TsallisINF(estimator), run_reference(np.zeros(ARM_COUNT)))


@pytest.mark.slow
@pytest.mark.parametrize("adjacency", [SELF_LOOPS, SELF_LOOPS | True, WEAK_GRAPH], ids=["bandit", "full", "weak"])
def test_bobw_matches_reference_on_arms(adjacency):
    learner = pm.BOBW()
    has_self_loops = adjacency.diagonal().all()

    def run_reference(y, mean, step, exploration, beta):
        for t in itertools.count(1):
            q = solve_tsallis_weights(y / beta)
            p = (1 - exploration.sum()) * q + exploration
            observation_rates = p @ adjacency
            lag = beta * observation_rates / np.sqrt(q if has_self_loops else np.minimum(q, 1 - q))
            clip_bound = 0.35 * learner.cap * lag
            low = np.minimum(mean, clip_bound)
            high = np.maximum(mean, 1 - clip_bound)
            baseline = low if has_self_loops else (1 - q) * low + q * high
            stability_terms = beta * q * (1 - q) * (mean * (1 - mean) + 0.04 + (mean - baseline) ** 2) / lag
            costs = beta * (0.4 * np.minimum(beta / (t * np.sqrt(q)), 1) + 0.006)
            value = stability_terms.sum() + costs @ np.maximum(p - q, 0) / 2
            exploration = np.maximum(p * np.sqrt(adjacency @ (stability_terms / observation_rates) / costs) - q, 0) * (
                not has_self_loops
            )
            exploration /= max(1, 2 * exploration.sum())
            c = learner.c + learner.caution / 10 * min(1, 2 - 2 * q.max()) ** 2
            beta = np.sqrt(beta**2 + c * value / (np.sqrt(q).sum() - 1))
            a, x = yield p
            y = y + baseline + adjacency[a] * np.clip(x - baseline, -clip_bound, clip_bound) / observation_rates
            step = step - adjacency[a] * step * (step - 1 / 64) / 2
            mean = mean + adjacency[a] * step * (x - mean)

    ones = np.ones(ARM_COUNT)
    initial_state = 0 * ones, ones / 2, 0.7 * ones, (not has_self_loops) * ones / (2 * ARM_COUNT), learner.beta1
    assert_matches_reference(make_graph_game(adjacency), learner, run_reference(*initial_state))


@pytest.mark.parametrize("gamma", [None, 0.2])
def test_rex3_matches_reference(gamma):
    n = 4
    game = pm.games.dueling_bandit(n, table=False)

    def run_reference(scores):
        for t in itertools.count(1):
            rate = gamma or min(0.5, np.sqrt(n * np.log(n) / (np.e * t / 2)))
            p = (1 - rate) * special.softmax(scores) + rate / n
            action, x = yield np.array([p[a] * p[b] * len({a, b}) for a, b in game.pairs])
            a, b = game.pairs[action]
            scores[a] += rate * (x[b] - x[a]) / (2 * n * p[a])
            scores[b] -= rate * (x[b] - x[a]) / (2 * n * p[b])

    assert_matches_reference(game, pm.REX3(gamma), run_reference(np.zeros(n)), rtol=1e-4)


@pytest.mark.parametrize(
    "game",
    [
        make_graph_game(WEAK_GRAPH),
        pm.games.bandit(ARM_COUNT),
        pm.games.dueling_bandit(4, table=False),
        pm.LinearGame(1e3 * RNG.normal(size=(5, 3)), RNG.normal(size=(5, 2, 3))),
        pm.LinearGame([[1, 0], [0, 3]], [[0, 0], [1, 0]], domain="simplex"),
    ],
    ids=["graph", "bandit", "duel", "space", "simplex"],
)
def test_fixed_estimator_is_unbiased(game):
    scaled = ftrl.ScaledGame(game, 2.0, 10)
    theta = RNG.dirichlet(np.ones(game.n_parameters))
    total = sum(np.asarray(scaled.fixed(a, observations @ theta)) for a, observations in enumerate(game.observations))
    losses = scaled.pareto.T @ game.losses @ theta / 2
    assert total - total.mean() == pytest.approx(losses - losses.mean(), abs=1e-5 * np.abs(game.losses).max())


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [pm.BOBWGlobal(), ftrl.Composed(ftrl.Shannon(), ftrl.MixingRate(), ftrl.Capped(ftrl.Mixing()))],
    ids=["bobw_global", "capped"],
)
def test_mixing_regret_is_invariant_to_units_of_linear_game(learner):
    features = np.array([[1, 0], [0, 1], [-0.6, 0.8], [0, -1]])
    theta = np.array([0.3, -0.5])

    def simulate_regret(feature_unit, loss_unit):
        game = pm.LinearGame(features * feature_unit, features * feature_unit, sigma=loss_unit)
        environment = pm.Linear(theta * loss_unit / feature_unit)
        return pm.simulate(game, learner, environment, 4000, 32, progress=False).regret[:, -1] / loss_unit

    baseline_regret = simulate_regret(1, 1)
    uniform = 4000 * (features @ theta - min(features @ theta)).mean()
    assert baseline_regret.mean() < 0.25 * uniform
    for units in (1e4, 1), (np.array([1e-3, 50]), 1), (1, 1e-4), (1e-2, 1e5), (np.array([1e-12, 1e20]), 1):
        assert np.isclose(simulate_regret(*units), baseline_regret, rtol=1e-3).mean() > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("learner", [pm.BOBWGlobal(), pm.FeedExp3()], ids=repr)
def test_mixing_regret_is_invariant_to_feature_offsets_and_units(learner):
    rng = np.random.default_rng(3)
    features = np.c_[rng.normal(size=(6, 2)), np.ones(6)]
    theta = np.array([0.8, -0.5, 0])

    def simulate_regret(units, offsets, intercept):
        game = pm.games.linear_bandit(features * [*units, 1] + [*offsets, 0])
        environment = pm.Linear([*theta[:2] / units, intercept - theta[:2] / units @ offsets])
        return pm.simulate(game, learner, environment, 4000, 32, progress=False).mean[-1]

    expected = simulate_regret(np.ones(2), np.zeros(2), 0)
    assert simulate_regret(np.array([3e6, 1]), np.array([1.7e9, 1e5]), 0) == pytest.approx(expected, rel=0.02)
    assert simulate_regret(np.ones(2), np.array([1e5, 0]), 8e4) == pytest.approx(expected, rel=0.1)
    for _ in range(3):
        units = 10 ** rng.uniform(-9, 9, 2)
        offsets = units * 10 ** rng.uniform(0, 5, 2)
        assert simulate_regret(units, offsets, 0) == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
def test_bobw_global_follows_switch_at_any_offset_of_theta():
    game = pm.LinearGame(np.eye(3), np.eye(3))
    theta = np.array([0, 0.5, 1])
    environments = (pm.Switching(pm.Linear(np.array([theta, theta[::-1]]) + x), [1000, 9000]) for x in (0, 1000))
    baseline_regret, offset = (
        pm.simulate(game, pm.BOBWGlobal(), x, 10_000, 64, progress=False).regret[:, -1] for x in environments
    )
    assert baseline_regret.mean() < 1500  # 4000 for uniform play, and 8000 for the first phase's best action
    assert abs((offset - baseline_regret).mean()) < 3 * (offset - baseline_regret).std() / 8 + 1


def test_online_normalizer_keeps_estimates_unbiased():
    game = pm.LinearGame(RNG.normal(size=(5, 3)), RNG.normal(size=(5, 2, 3)))
    theta = RNG.normal(size=3)
    scaled = ftrl.ScaledGame(game, 2.0, 10)
    fixed = scaled.fixed
    normalizer = OnlineNormalizer.make_empty(fixed)._replace(p=np.array([0.1, 0.2, 0.3, 0.15, 0.25]))
    for action in [0, 1, 2, 3, 4, 1, 1, 3]:
        normalizer = normalizer.add_observation(fixed, action, RNG.normal(size=2))
    total = sum(
        np.asarray(normalizer.estimate_losses(fixed, a, observations @ theta))
        for a, observations in enumerate(game.observations)
    )
    losses = scaled.pareto.T @ game.losses @ theta / 2
    assert total - total.mean() == pytest.approx(losses - losses.mean(), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_game", "k", "learner"),
    [
        (pm.games.dueling_bandit, 3, pm.REX3()),
        (lambda k, **x: pm.games.feedback_graph(~SELF_LOOPS[:k, :k], **x), 9, pm.BOBW()),
    ],
    ids=["rex3", "bobw"],
)
def test_finite_and_vector_forms_of_arms_give_equal_probabilities(make_game, k, learner):
    outcomes = np.random.default_rng(2).integers(2**k, size=100)
    cases = (make_game(k), outcomes), (make_game(k, table=False), enumerate_loss_vectors(k)[0][outcomes])
    table, arms = (pm.simulate(x, learner, pm.Replay(y), 100, 4, record="p", progress=False) for x, y in cases)
    assert isinstance(table.game, pm.Game) and np.ptp(table.p[:, -1]) > 0.02
    np.testing.assert_allclose(table.p, arms.p, atol=1e-4)


def make_means(best, other_mean, best_index=7):
    return np.where(np.arange(60) == best_index, best, other_mean)


@pytest.mark.slow
def test_bobw_beats_tsallis_inf_and_follows_switch_on_60_arms():
    stationary = [make_means(*x) for x in [(0.4, 0.5), (0, 1), (0.02, 0.5), (0.01, 0.05), (0.85, 0.95)]]
    phases = [*stationary, make_means(0.2, 0.5)], [*stationary, make_means(0.2, 0.5, best_index=8)]
    environment = pm.Switching([pm.Bernoulli(pm.per_run(np.repeat(x, 8, axis=0))) for x in phases], [4000, 16_000])
    bobw_regret, tsallis_regret = (
        pm.simulate(pm.games.bandit(60), x, environment, 20_000, 48, checkpoints=[18_000], progress=False).regret
        for x in (pm.BOBW(), pm.TsallisINF())
    )
    assert (bobw_regret[:, -1].reshape(6, 8).mean(axis=1) < tsallis_regret[:, -1].reshape(6, 8).mean(axis=1)).all()
    assert np.diff(bobw_regret[-8:]).max() < 0.3 * 2000 / 3


@pytest.mark.slow
def test_bobw_benefits_from_more_feedback_and_learns_from_weak_feedback():
    environment = pm.Bernoulli(np.where(np.arange(ARM_COUNT) == 3, 0.3, 0.5))
    hub = np.zeros((ARM_COUNT, ARM_COUNT), bool)
    hub[0] = True
    bandit, star, clique, revealing, cycle = (
        pm.simulate(make_graph_game(x), pm.BOBW(), environment, 5000, 16, progress=False).mean[-1]
        for x in (SELF_LOOPS, SELF_LOOPS | hub, ~SELF_LOOPS, hub, np.roll(SELF_LOOPS, 1, 1))
    )
    assert max(star, clique) < 0.6 * bandit and max(revealing, cycle) < 0.3 * 5000 * 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "learner", "environment"),
    [
        (pm.games.dueling_bandit(ARM_COUNT), pm.BOBW(), pm.Bernoulli(np.linspace(0.1, 0.9, ARM_COUNT))),
        (make_graph_game(WEAK_GRAPH), pm.BOBWGlobal(), pm.Bernoulli(np.linspace(0.1, 0.9, ARM_COUNT))),
        (
            pm.games.linear_bandit(),
            ftrl.Composed(ftrl.Tsallis(), ftrl.MixingRate(), ftrl.Capped(ftrl.Mixing())),
            pm.Linear([0.5, -0.5]),
        ),
    ],
    ids=["duel", "graph", "linear"],
)
def test_ftrl_learns_duels_graphs_and_linear_games(game, learner, environment):
    losses = game.losses @ environment.rows
    regret = pm.simulate(game, learner, environment, 8000, 8, checkpoints=[6000], progress=False).mean
    assert np.diff(regret) / 2000 < 0.35 * (losses.mean() - losses.min())


@pytest.mark.parametrize(
    ("game", "learner", "message"),
    [
        (
            make_graph_game(SELF_LOOPS & (np.arange(ARM_COUNT) > 0)),
            pm.BOBW(),
            "BOBW needs .* hopeless. Actions 0 and 1",
        ),
        (
            make_graph_game(SELF_LOOPS & (np.arange(ARM_COUNT) > 0)),
            pm.BOBWGlobal.theory(),
            "BOBWGlobal needs .* hopeless",
        ),
        (
            make_graph_game(WEAK_GRAPH),
            pm.TsallisINF(),
            r"TsallisINF cannot play this feedback graph \(feedback_graph\)\. These can: BOBW, BOBWGlobal",
        ),
        (make_graph_game(WEAK_GRAPH), pm.BOBWLocal(), "BOBWLocal cannot play"),
        (
            make_graph_game(WEAK_GRAPH),
            pm.BOBW(program="full"),
            "BOBW cannot play this feedback graph, because its explorer",
        ),
        (pm.games.apple_tasting(), pm.BOBW(program="arms"), "its explorer Arms"),
        (pm.games.linear_bandit(), pm.BOBW(), "BOBW cannot play this linear game"),
        (pm.games.bandit(3), pm.REX3(), "REX3 cannot play"),
    ],
)
def test_unsupported_game_error_names_learner(game, learner, message):
    with pytest.raises(ValueError, match=message):
        pm.Agent(game, learner, horizon=10)
