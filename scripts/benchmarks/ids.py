"""Benchmarks of `IDS` beside a NumPy loop, and its regret on catalogue and random games."""

import numpy as np
from instances import make_sphere_bandit, make_sphere_theta
from markdown_table import print_table
from scipy.linalg import null_space

import pmjax as pm
from benchmarks.cases import DISTRIBUTION, DYNAMIC_PRICING, STOCHASTIC, make_decreasing_distribution
from benchmarks.timing import measure_seconds, time_simulation

HORIZON = 10_000
FINITE_GAMES = {
    "apple tasting": (pm.games.apple_tasting(), [0.4, 0.6]),
    "matching pennies, cost 1": (pm.games.matching_pennies(1), [0.4, 0.6]),
    "dynamic pricing 3": (pm.games.dynamic_pricing(3), [0.5, 0.3, 0.2]),
    "dynamic pricing 5": (DYNAMIC_PRICING, DISTRIBUTION),
}


def run_numpy_ids(game, distribution, horizon, seed=0):
    """Return the regret of one run of `IDS()` on a finite game whose actions are all Pareto, in a Python loop."""
    generator = np.random.default_rng(seed)
    d = game.n_outcomes
    basis = null_space(np.ones((1, d)))
    uniform_losses = game.loss.mean(axis=1)
    loss_vectors = game.loss @ basis
    observation_rows = np.sqrt(2) * game.signal_matrix @ basis
    observations = np.sqrt(2) * (game.signal_matrix - game.signal_matrix.mean(axis=2, keepdims=True))
    max_differences = (game.loss[:, None] - game.loss).max(axis=2)
    true_losses = game.loss @ distribution
    precision = np.eye(d - 1) / (1 - 1 / d)
    moment = np.zeros(d - 1)
    regret = -horizon * true_losses.min()
    for t, outcome in enumerate(generator.choice(d, size=horizon, p=distribution)):
        covariance = np.linalg.inv(precision)
        losses = uniform_losses + loss_vectors @ (covariance @ moment)
        action = leader = losses.argmin()
        gaps = losses - losses[leader]
        differences = loss_vectors - loss_vectors[leader]
        directions = differences @ covariance
        widths = np.sqrt(2 * np.log(t + 2) * (directions * differences).sum(axis=1))
        optimistic_gains = np.minimum(widths - gaps, max_differences[leader])
        leader_gap = optimistic_gains.max()
        if leader_gap > 0:
            information = ((observation_rows @ directions[optimistic_gains.argmax()]) ** 2).sum(axis=1)
            gain = information - information[leader]
            weights = leader_gap / (gaps + 1e-12) - 2 * information[leader] / np.maximum(gain, 1e-100)
            weights = np.clip(weights, 0, 1) * (gain > 0)
            ratios = (leader_gap + weights * gaps) ** 2 / (information[leader] + weights * gain + 1e-100)
            challenger = ratios.argmin()
            action = challenger if generator.random() < weights[challenger] else leader
        precision += observation_rows[action].T @ observation_rows[action]
        moment += observations[action, :, outcome] @ observation_rows[action]
        regret += true_losses[action]
    return regret


def compute_final_regret(game, learner, environment, seeds):
    return pm.simulate(game, learner, environment, HORIZON, seeds, checkpoints=1, progress=False).regret[:, -1]


def benchmark_rate():
    numpy_rate = HORIZON / measure_seconds(run_numpy_ids, DYNAMIC_PRICING, DISTRIBUTION, HORIZON)
    numpy_regret = np.mean([run_numpy_ids(DYNAMIC_PRICING, DISTRIBUTION, HORIZON, seed) for seed in range(16)])
    rows = [["NumPy loop", numpy_rate, 1, "", numpy_regret]]
    for name, learner in ("IDS()", pm.IDS()), ("IDS.theory()", pm.IDS.theory()):
        rate, first_call_seconds = time_simulation(DYNAMIC_PRICING, learner, STOCHASTIC, HORIZON, 1024)
        regret = compute_final_regret(DYNAMIC_PRICING, learner, STOCHASTIC, 1024)
        rows.append([name, rate, rate / numpy_rate, first_call_seconds, regret.mean()])
    print_table("Dynamic pricing 5×5, 1024 seeds", ["", "rounds/s", "ratio", "first call, s", "regret"], rows)


def benchmark_sizes():
    cases = {}
    for k in 5, 10, 20:
        cases[f"dynamic pricing {k}"] = pm.games.dynamic_pricing(k), pm.Stochastic(make_decreasing_distribution(k))
    for k, n in (16, 10), (64, 10), (256, 10), (256, 50):
        cases[f"linear bandit {k}×{n}"] = make_sphere_bandit(k, n), make_sphere_theta(k, n)
    for k in 16, 64, 256:
        cases[f"bandit {k}"] = pm.games.bandit(k), pm.Bernoulli(np.linspace(0.3, 0.7, k))
    cases["dueling bandit 22"] = pm.games.dueling_bandit(22), pm.Bernoulli(np.linspace(0.3, 0.7, 22))
    for feature_count in 10, 40:
        environment = pm.Contextual(np.linspace(0.05, 0.95, feature_count), "linear")
        cases[f"apple tasting, {feature_count} features"] = pm.games.apple_tasting(), environment
    rows = []
    for name, (game, environment) in cases.items():
        timing = time_simulation(game, pm.IDS(), environment, 500, 128)
        rows.append([name, 1e6 / timing.rate, timing.first_call_seconds])
    print_table("Sizes, 128 seeds", ["game", "µs a round", "first call, s"], rows)


def measure_published_form():
    learners = pm.IDS.theory(rho=2), pm.IDS.theory(rho=0.5**0.5), pm.IDS.theory().replace(beta=1)
    rows = []
    for name, (game, distribution) in FINITE_GAMES.items():
        unit_game = game.with_loss(game.unit_loss)
        regrets = [compute_final_regret(unit_game, learner, pm.Stochastic(distribution), 1024) for learner in learners]
        rows.append([name, *(f"{regret.mean():,.0f} ({regret.std() / 32:.1f})" for regret in regrets)])
    print_table("The paper's form: mean (standard error), 10,000 rounds", ["Game", "ρ² = 4", "ρ² = 1/2", "β = 1"], rows)


def measure_random_games():
    generator = np.random.default_rng(1)

    def sample_finite_game():
        return pm.Game(generator.random((5, 4)), generator.integers(0, 2, (5, 4))), generator.dirichlet(np.ones(4))

    def sample_linear_bandit():
        units = 10 ** generator.uniform(-3, 3, 4)
        return pm.games.linear_bandit(generator.normal(size=(12, 4)) * units), generator.normal(size=4) / units / 2

    def sample_gaussian_game():
        return pm.LinearGame(generator.normal(size=(12, 4)), generator.normal(size=(12, 4))), generator.random(4)

    def sample_bernoulli_game():
        game = pm.LinearGame(generator.normal(size=(12, 4)), generator.dirichlet(np.ones(4), 12), "bernoulli")
        return game, generator.random(4)

    def sample_graph_game():
        return pm.games.GraphGame(generator.random((20, 20)) < 0.2), generator.random(20)

    families = {
        "tables 5×4 with two symbols": (sample_finite_game, pm.Stochastic),
        "linear bandits 12×4, in random units": (sample_linear_bandit, pm.Linear),
        "Gaussian 12×4, feedback unrelated to losses": (sample_gaussian_game, pm.Linear),
        "Bernoulli 12×4, the same": (sample_bernoulli_game, pm.Linear),
        "feedback graphs, 20 arms": (sample_graph_game, pm.Linear),
    }
    rows = []
    for name, (sample_instance, make_environment) in families.items():
        percentages = []
        while len(percentages) < 30:
            game, mean = sample_instance()
            if pm.analyze(game).game_class in ("local", "global"):
                losses = game.loss_matrix @ mean
                uniform_regret = HORIZON * (losses - losses.min()).mean()
                regret = compute_final_regret(game, pm.IDS(), make_environment(mean), 32)
                percentages.append(100 * regret / uniform_regret)
        game_means = np.mean(percentages, axis=1)
        rows.append([name, np.median(game_means), game_means.max(), np.max(percentages)])
    header = ["30 games of each kind, 32 runs each", "median game", "worst game", "worst run"]
    print_table("Regret as a percentage of uniform play's, 10,000 rounds", header, rows)
