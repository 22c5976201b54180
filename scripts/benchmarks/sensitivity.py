"""Benchmarks of the gradients, `sensitivity` and the searches, and the coverage of their confidence intervals."""

from functools import partial

import jax
import known_regret
import numpy as np
from markdown_table import print_table

import pmjax as pm
from benchmarks.cases import DISTRIBUTION, DYNAMIC_PRICING, STOCHASTIC
from benchmarks.timing import get_peak_megabytes, measure_seconds, time_call

HORIZON = 10_000
COST = 1.5
GAME = pm.games.dynamic_pricing(5, COST)


def compute_expected_regret(learner, environment, loss, game, horizon):
    return pm.expected_regret(game.with_loss(loss), learner, environment, horizon, 1024)


def benchmark_gradients():
    cases = [
        ("BOBWGlobal, pricing 5", DYNAMIC_PRICING, pm.BOBWGlobal(), STOCHASTIC, 10_000),
        ("BOBWGlobal, pricing 5", DYNAMIC_PRICING, pm.BOBWGlobal(), STOCHASTIC, 100_000),
        ("BOBW, easy pricing 3", pm.games.easy_pricing(3), pm.BOBW(), pm.Stochastic([0.5, 0.3, 0.2]), 100),
    ]
    compute_gradient = jax.grad(compute_expected_regret, (0, 1, 2))
    rows = []
    for name, game, learner, environment, horizon in cases:
        arguments = learner, environment, game.loss, game, horizon
        forward_seconds = measure_seconds(compute_expected_regret, *arguments, repeat_count=2)
        gradient_seconds = measure_seconds(compute_gradient, *arguments, repeat_count=2)
        ratio = gradient_seconds / forward_seconds
        rows.append([name, horizon, forward_seconds, gradient_seconds, ratio, get_peak_megabytes()])
    header = ["", "horizon", "forward, s", "gradient, s", "ratio", "peak MB"]
    print_table("The gradient in all parameters, 1024 seeds", header, rows)


def measure_plain_difference_errors(seconds):
    """Return the standard errors that central differences of `simulate` reach in `seconds`.

    The steps are ±0.02 towards each outcome and ±0.1 in the cost.
    """
    seeds = 256
    directions = np.eye(5) - DISTRIBUTION
    pairs = [[(GAME, pm.Stochastic(DISTRIBUTION + step * row)) for step in (0.02, -0.02)] for row in directions]
    pairs.append([(pm.games.dynamic_pricing(5, COST + step), STOCHASTIC) for step in (0.1, -0.1)])

    def compute_difference(pair):
        upper, lower = (pm.simulate(game, pm.BOBW(), x, HORIZON, seeds, progress=False) for game, x in pair)
        return upper.regret[:, -1] - lower.regret[:, -1]

    pm.simulate(GAME, pm.BOBW(), STOCHASTIC, 1, seeds, progress=False)
    differences, plain_seconds = time_call(lambda: [compute_difference(pair) for pair in pairs])
    affordable_seeds = seeds * seconds / plain_seconds
    return np.std(differences, axis=1) / np.sqrt(affordable_seeds) / ([0.04] * 5 + [0.2])


def benchmark_study():
    arguments = GAME, pm.BOBW(), STOCHASTIC, HORIZON
    result, seconds = time_call(pm.sensitivity, *arguments, wrt=["distribution", "cost"], progress=False)
    frame = result.to_frame()
    frame["plain differences' stderr"] = measure_plain_difference_errors(seconds)
    print_table(f"BOBW on pricing 5×5, in {seconds:.0f} s", list(frame), frame.itertuples(index=False))


def benchmark_score():
    estimate_score = partial(pm.sensitivity, wrt="distribution", method="score")
    rows = []
    for learner, seeds in (pm.BOBWGlobal(), 8192), (pm.CBP(), 4096), (pm.BOBW(), 512):
        arguments = GAME, learner, STOCHASTIC, HORIZON, seeds
        score_seconds = measure_seconds(estimate_score, *arguments, progress=False, repeat_count=5)
        simulate_seconds = measure_seconds(pm.simulate, *arguments, progress=False, repeat_count=5)
        rows.append([learner.label, score_seconds / simulate_seconds])
    print_table("The score", ["learner", "time / simulate's"], rows)


def benchmark_searches():
    for search, arguments in (pm.hardest_distribution, ()), (pm.tune, (STOCHASTIC,)):
        result, seconds = time_call(search, GAME, pm.BOBW(), *arguments, HORIZON, progress=False)
        print(f"\n{search.__name__}, in {seconds:.0f} s\n\n{result}", flush=True)


def count_covering_intervals(method, parameter, probability, seeds):
    """Return how many of 100 intervals of ±1.96 standard errors contain the exact derivative."""
    if parameter == "distribution":
        exact = 0.6 * known_regret.compute_exact_derivative("rotten", stop_probability=probability)
    else:
        exact = known_regret.compute_exact_derivative(parameter, stop_probability=probability)
    case = (
        pm.games.apple_tasting(),
        known_regret.StoppingLearner(probability),
        pm.Stochastic([0.4, 0.6]),
        known_regret.HORIZON,
    )
    count = 0
    for seed in range(100):
        estimate = pm.sensitivity(*case, seeds, seed, wrt=parameter, method=method, progress=False)[parameter]
        count += abs(np.ravel(estimate.value)[0] - exact) <= 1.96 * np.ravel(estimate.stderr)[0]
    return count


def measure_coverage():
    """The learner's regret has a closed form and a heavy tail: one run in 100 has four times the mean regret."""
    cases = [(method, "distribution", 0.1) for method in ("score", "differences", "gradient")]
    cases += [
        ("differences", "stop_probability", 0.1),
        ("gradient", "stop_probability", 0.1),
        ("differences", "stop_probability", 0),
    ]
    rows = [[*case, count_covering_intervals(*case, None), count_covering_intervals(*case, 256)] for case in cases]
    header = ["method", "parameter", "probability", "default runs", "256 runs"]
    print_table("Of 100 intervals, those that cover the exact derivative", header, rows)
