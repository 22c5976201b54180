"""ExpByOpt, FeedExp3, TsallisINF, the hybrids, BPMTS and TSPM against NumPy reference implementations."""

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import pmjax as pm
from pmjax.ftrl.hybrid import ShannonHybrid, TsallisHybrid

PRICING = pm.games.dynamic_pricing(3)


def run_recorded(game, learner, horizon=200, seeds=2, record=(), outcomes=None):
    """Return the result, and each run's actions and symbols."""
    if outcomes is None:
        rng = np.random.default_rng(0)
        outcomes = rng.choice(game.n_outcomes, horizon, p=rng.dirichlet(np.ones(game.n_outcomes)))
    rounds = range(1, horizon + 1)
    record = ["p", "previous", *record]
    result = pm.simulate(
        game,
        RecordingLearner(learner),
        pm.Replay(outcomes),
        horizon,
        seeds,
        checkpoints=rounds,
        record=record,
        progress=False,
    )
    actions = result.previous[:, 1:]
    return result, actions, game.signal[actions, outcomes[: horizon - 1]]


class RecordingLearner(pm.Learner):
    """A learner that also reports its previous action, and what an adversary sees."""

    inner: pm.Learner

    def setup(self, game, horizon):
        return self.inner.setup(game, horizon)

    def init(self, data):
        return self.inner.init(data), np.int32(0)

    def decide(self, data, state, now):
        decision = self.inner.decide(data, state[0], now)
        report = decision.report | {"previous": state[1], "visible": decision.visible}
        return decision._replace(state=(decision.state, state[1]), report=report)

    def update(self, data, state, observation):
        return self.inner.update(data, state[0], observation), observation.action

    def totals(self, data, state):
        return self.inner.totals(data, state[0])


def get_unit_estimator(game):
    return pm.analyze(game).estimator / np.ptp(game.loss)


def compute_exponential_weights(game, scores):
    pareto = np.isin(range(game.n_actions), pm.analyze(game).pareto)
    return special.softmax(np.where(pareto, -scores, -np.inf))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"eta": 0.05, "gamma": 0.2}])
def test_feed_exp3_matches_reference_implementation(options):
    game = pm.games.label_efficient(3, 2, 5)
    result, actions, symbols = run_recorded(game, pm.FeedExp3(**options))
    estimator = get_unit_estimator(game)
    k = 3
    y = np.zeros(3)
    c = (max(1, np.abs(estimator).max()) * np.sqrt(np.e - 2)) ** (2 / 3)
    for t, (a, s) in enumerate(zip(actions[0], symbols[0], strict=True), 1):
        eta = options.get("eta", (np.log(k) / (k * t)) ** (2 / 3) / c)
        gamma = options.get("gamma", min(1, c * (k * k * np.log(k) / t) ** (1 / 3)))
        p = (1 - gamma) * compute_exponential_weights(game, eta * y) + gamma / k
        np.testing.assert_allclose(result.p[0, t - 1], p, rtol=1e-4)
        y += estimator[a, s] / p[a]


@pytest.mark.parametrize(("estimator", "rate"), [("importance_weighted", 2), ("reduced_variance", 4)])
def test_tsallis_inf_matches_reference_implementation(estimator, rate):
    game = pm.games.easy_pricing(3)
    result, actions, symbols = run_recorded(game, pm.TsallisINF(estimator))
    loss = (game.loss - game.loss.min()) / np.ptp(game.loss)
    y = np.zeros(3)
    for t, (a, s) in enumerate(zip(actions[0], symbols[0], strict=True), 1):
        eta = rate / np.sqrt(t)
        x = optimize.brentq(lambda x, e, y: (4 / (e * (y - x)) ** 2).sum() - 1, -1e4, y.min() - 1e-6, (eta, y))
        p = 4 / (eta * (y - x)) ** 2
        np.testing.assert_allclose(result.p[0, t - 1], p, rtol=1e-3)
        baseline = (p >= eta**2) / 2 * (estimator == "reduced_variance")
        y += baseline
        y[a] += (loss[a, game.signal[a] == s][0] - baseline[a]) / p[a]


def test_tsallis_inf_names_the_action_whose_loss_is_hidden():
    with pytest.raises(ValueError, match="action 'sell' shows 'nothing'"):
        pm.TsallisINF().for_game(pm.games.apple_tasting())


def solve_hybrid_weights(name, lag):
    """Return q and its entropy, by two nested bisections."""
    derivative = {"shannon_hybrid": lambda q: -np.log(q), "tsallis_hybrid": lambda q: 0.5 / np.sqrt(q)}[name]

    def solve_weights(x):
        low = np.full(len(lag), -100.0)
        high = np.full(len(lag), 100.0)
        for _ in range(40):
            z = (low + high) / 2
            small = derivative(special.expit(z)) + special.log_expit(-z) > lag + x
            low = np.where(small, z, low)
            high = np.where(small, high, z)
        return special.expit(z)

    q = solve_weights(optimize.brentq(lambda x: solve_weights(x).sum() - 1, -40, 40, xtol=1e-9))
    return q, special.entr(1 - q).sum() + (special.entr(q).sum() if name == "shannon_hybrid" else np.sqrt(q).sum() - 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shannon_hybrid", "tsallis_hybrid"])
def test_bobw_global_with_hybrid_matches_reference_implementation(name):
    c1 = 4
    c2 = 0.3
    k = 3
    result, actions, symbols = run_recorded(PRICING, pm.BOBWGlobal(c1, c2, name), horizon=60)
    estimator = get_unit_estimator(PRICING)
    y = np.zeros(k)
    c_g = max(1, k * np.abs(estimator).max())
    beta = max(c2, 2 * c_g)
    cumulative_error = 0
    penalty = c1
    cost = 0
    for t, (a, s) in enumerate(zip(actions[0], symbols[0], strict=True)):
        q, entropy = solve_hybrid_weights(name, (y - y.min()) / beta)
        cumulative_error += 1 - q.max()
        extra = c1 * (1 - q.max()) / (4 * (c1 + np.cbrt(cumulative_error)))
        gamma = extra + c_g / (2 * beta)
        p = (1 - gamma) * q + gamma / k
        np.testing.assert_allclose(result.p[0, t], p, rtol=1e-3)
        y += estimator[a, s] / p[a]
        penalty = penalty + cost * entropy
        cost = (1 - q.max()) / extra
        beta += c2 * cost / np.sqrt(penalty)


@pytest.mark.slow
@pytest.mark.parametrize("regularizer", [ShannonHybrid(), TsallisHybrid()], ids=repr)
def test_hybrids_converge_and_differentiate_far_from_uniform(regularizer):
    lags = np.outer([0, 0.1, 3, 20, 1e4], np.minimum(np.arange(32), 3)).astype(np.float32)

    def compute_entropy(lag):
        weights = regularizer.weights(lag)
        return weights.entropy, weights.q

    (entropies, weights), gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_entropy, has_aux=True)))(lags)
    assert np.isfinite(gradients).all() and 0 <= entropies[-1] < 1e-3
    for lag, q, h in zip(lags[:-1], weights, entropies, strict=False):
        expected = solve_hybrid_weights(regularizer.label, lag)
        np.testing.assert_allclose(q, expected[0], rtol=1e-3)
        np.testing.assert_allclose(h, expected[1], rtol=1e-3, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"B": 1.0}, {"eta": 0.2}])
def test_exp_by_opt_matches_reference_implementation(options):
    """The optimum is not unique, so the transcription takes the learner's (p, G) and checks its value by SLSQP."""
    game = pm.games.matching_pennies(0.3)
    result, actions, symbols = run_recorded(game, pm.ExpByOpt(**options), 100, record=["q", "estimator"])
    loss = game.loss
    observed = (np.arange(3)[:, None], game.signal)
    y = np.zeros(3)
    values = 0

    def compute_objective(p, estimator, q, eta):
        z = eta * estimator[observed] / p[:, None, None]
        return (p - q) @ loss / eta + np.einsum("a,b,axb->x", p, q, np.expm1(-z) + z) / eta**2

    def compute_bias(estimator):
        return np.diff(estimator[observed].sum(axis=0) - loss.T).ravel()

    def solve_optimum(q, eta):
        def unpack_variables(v):
            return v[1:4], v[4:].reshape(3, 2, 3)

        constraints = [
            {"type": "ineq", "fun": lambda v: v[0] - compute_objective(*unpack_variables(v), q, eta)},
            {"type": "eq", "fun": lambda v: np.append(compute_bias(unpack_variables(v)[1]), v[1:4].sum() - 1)},
        ]
        start = np.r_[1, [1 / 3] * 3, np.zeros(18)]
        bounds = [(None, None)] + [(1e-3, 1)] * 3 + [(-1, 1)] * 18
        return optimize.minimize(lambda v: v[0], start, bounds=bounds, constraints=constraints).fun

    for t, (a, s) in enumerate(zip(actions[0], symbols[0], strict=True)):
        eta = options.get("eta") or min(1 / options["B"], np.sqrt(np.log(3) / (1 + values)))
        q = compute_exponential_weights(game, eta * y)
        p = np.float64(result.p[0, t])
        estimator = result.estimator[0, t]
        np.testing.assert_allclose(result.q[0, t], q, rtol=2e-3, atol=1e-6)
        np.testing.assert_allclose(compute_bias(estimator), 0, atol=1e-5)
        value = compute_objective(p, estimator, q, eta).max()
        if t in (0, 3, 10):
            best = solve_optimum(q, eta)
            assert value == pytest.approx(best, abs=0.025 * max(1, abs(best)))
        values += max(value, 0)
        y += estimator[a, s] / p[a]


def test_exp_by_opt_takes_b_from_the_class_of_the_game():
    assert pm.ExpByOpt().setup(pm.games.apple_tasting(), 10).rate.default_min_beta == 2 * 2 * 2**2
    assert pm.ExpByOpt().setup(PRICING, 10).rate.default_min_beta == pytest.approx(
        (6 * np.abs(get_unit_estimator(PRICING)).max()) ** 2
    )


@pytest.mark.slow
def test_bpmts_draws_from_reference_posterior():
    """Whitened by the transcription's posterior, the draws of all rounds are independent standard normals."""
    result, actions, symbols = run_recorded(PRICING, pm.BPMTS(variance=0.5), 300, 16, ["sample", "visible"])
    whitened = []
    for run in range(16):
        precision = np.eye(3) / 0.5
        shift = np.full(3, 1 / 3) / 0.5
        for sample, a, s in zip(result.sample[run], actions[run], symbols[run], strict=False):
            assert a == np.argmin(PRICING.loss @ sample)
            whitened.append((sample - np.linalg.solve(precision, shift)) @ np.linalg.cholesky(precision))
            signal = 1.0 * (PRICING.signal[a] == np.unique(PRICING.signal[a])[:, None])
            gain = signal.T @ np.linalg.inv(signal @ signal.T)
            precision = precision + gain @ signal
            shift = shift + gain[:, s]
    np.testing.assert_allclose(np.cov(np.transpose(whitened)), np.eye(3), atol=0.07)
    assert stats.kstest(whitened, "norm").pvalue.min() > 1e-3
    np.testing.assert_array_equal(result.visible[:, 1:], result.p[:, :-1])


def draw_reference_samples(game, counts, gaussian, precision, size, rng):
    """Return draws of the published sampler: a Gaussian on Σν = 1, truncated to the simplex and thinned."""
    signals = game.signal_matrix
    d = game.n_outcomes
    n = counts.sum(axis=1, keepdims=True)
    matrix = precision * np.eye(d) + np.einsum("am,amx,amy->xy", n * np.ones_like(counts), signals, signals)
    plane = np.vstack([np.eye(d - 1), -np.ones(d - 1)])
    corner = np.eye(d)[-1]
    covariance = np.linalg.inv(plane.T @ matrix @ plane)
    mean = covariance @ plane.T @ (np.einsum("am,amx->x", counts, signals) - matrix @ corner)
    kept = np.zeros((0, d))
    f = counts / n
    while len(kept) < size:
        nu = corner + rng.multivariate_normal(mean, covariance, 50_000) @ plane.T
        nu = nu[(nu > 0).all(axis=1)]
        observation = np.einsum("amx,ix->iam", signals, nu)
        ratio = np.exp((n * ((f - observation) ** 2 / 2 - special.rel_entr(f, observation))).sum(axis=(1, 2)))
        kept = np.vstack([kept, nu[gaussian | (rng.random(len(nu)) < ratio)]])
    return kept[:size]


def draw_learner_samples(game, learner, counts, runs=4000, rounds=12):
    """Return the learner's draws and inexact rounds for the fixed symbol `counts`, [k, m]."""
    data = learner.setup(game, 1)
    is_informative = data.side_indices >= 0
    hits = np.bincount(data.side_indices[is_informative], counts[is_informative], data.ridges.is_singleton.size)
    fixed_counts = FixedCountsLearner(
        learner, hits.reshape(2, -1).astype(int), np.tensordot(counts.sum(axis=1), data.action_sides, 1)
    )
    environment = pm.Stochastic(np.eye(game.n_outcomes)[0])
    result = pm.simulate(game, fixed_counts, environment, rounds, runs, checkpoints=1, record="sample", progress=False)
    return result.sample[:, -1], result.inexact_rounds


class FixedCountsLearner(RecordingLearner):
    """TSPM with fixed counts."""

    hits: np.ndarray
    trials: np.ndarray

    def init(self, data):
        state, previous = super().init(data)
        return state._replace(
            posterior=state.posterior._replace(side_counts=self.hits, trial_counts=self.trials)
        ), previous

    def update(self, data, state, observation):
        return state


def assert_same_distribution(actual, expected):
    directions = np.vstack([np.eye(actual.shape[1]), np.random.default_rng(1).normal(size=(4, actual.shape[1]))]).T
    assert stats.ks_2samp(actual @ directions, expected @ directions).pvalue.min() > 1e-4


# Three actions that each split four outcomes in two, so that the ridges are dependent, and one with three symbols.
CROSSED = pm.Game(np.eye(4), [[0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 1, 0], [0, 1, 2, 2]])
COUNTS = {
    "few": [[1, 0, 0], [0, 1, 0], [1, 0, 0], [0, 0, 1]],
    "uneven": [[300, 500, 0], [3, 4, 0], [20, 9, 0], [5, 2, 9]],
    "boundary": [[25, 0, 0], [10, 2, 0], [5, 0, 0], [7, 1, 0]],
    "inconsistent": [[6, 1, 0], [1, 5, 0], [4, 0, 0], [1, 1, 4]],
}


@pytest.mark.slow
@pytest.mark.parametrize("gaussian", [False, True])
@pytest.mark.parametrize("counts", COUNTS)
def test_tspm_matches_distribution_of_published_sampler(counts, gaussian):
    precision = 5.0 if counts == "few" else 0.001
    counts = np.array(COUNTS[counts])
    actual, inexact = draw_learner_samples(CROSSED, pm.TSPM(gaussian, precision), counts)
    assert not inexact.any()
    assert_same_distribution(
        actual, draw_reference_samples(CROSSED, counts, gaussian, precision, 4000, np.random.default_rng(0))
    )


@pytest.mark.slow
def test_tspm_resolves_a_narrow_posterior_on_the_boundary():
    counts = np.zeros((4, 3), int)
    counts[3] = 30_000_000, 0, 10_000_000
    actual, inexact = draw_learner_samples(CROSSED, pm.TSPM(), counts, rounds=24)
    expected = np.random.default_rng(0).dirichlet([30_000_001, 1, 10_000_002], 4000)
    assert inexact.max() < 16  # the counts arrive at once, so the center needs some rounds to converge
    assert_same_distribution(np.column_stack([actual[:, :2], actual[:, 2:].sum(axis=1)]), expected)


@pytest.mark.slow
def test_tspm_markov_chain_is_counted_and_preserves_posterior():
    counts = np.array(COUNTS["uneven"])
    actual, inexact = draw_learner_samples(CROSSED, pm.TSPM(attempts=0), counts)
    assert (inexact == 12 - 4).all()
    assert_same_distribution(
        actual, draw_reference_samples(CROSSED, counts, False, 0.001, 4000, np.random.default_rng(0))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gaussian", "published"),
    [(False, [(15.937, 5.948), (51.674, 39.834)]), (True, [(31.763, 7.003), (96.139, 52.108)])],
)
def test_tspm_agrees_with_the_published_figures(gaussian, published):
    """Heuillet's script has two rules for the distributions. These figures fit only the one-sided rule."""
    game = pm.games.apple_tasting()
    horizon = 20_000
    for limits, (mean, deviation) in zip([(0, 0.2), (0.4, 0.5)], published, strict=True):
        nu = np.array([[p, 1 - p] for p in np.random.RandomState(1).uniform(*limits, 96)])
        outcomes = [np.random.RandomState(j).choice(2, p=row, size=horizon) for j, row in enumerate(nu)]
        result = pm.simulate(game, pm.TSPM(gaussian), pm.Replay(np.array(outcomes)), horizon, 96, progress=False)
        losses = nu @ game.loss.T
        regret = (result.action_counts * (losses - losses.min(axis=1, keepdims=True))).sum(axis=1)
        assert regret.mean() == pytest.approx(mean, abs=3 * deviation * np.sqrt(2 / 96))
        assert not result.inexact_rounds.any()


@pytest.mark.parametrize(
    ("learner", "game", "message"),
    [(pm.TSPM(), pm.games.bandit(6), "64 outcomes"), (pm.BPMTS(), pm.games.full_information(7), "too large")],
    ids=["tspm", "bpmts"],
)
def test_thompson_samplers_reject_oversized_games(learner, game, message):
    with pytest.raises(ValueError, match=message):
        learner.setup(game, 10)


def test_learners_reject_conflicting_fields():
    with pytest.raises(ValueError, match="both eta and B"):
        pm.ExpByOpt(eta=0.1, B=2)
    with pytest.raises(ValueError, match="at most 1"):
        pm.FeedExp3(gamma=1.5)
