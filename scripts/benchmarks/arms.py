"""Benchmark of the learners on many arms, beside a NumPy loop."""

import numpy as np
from markdown_table import print_table

import pmjax as pm
from benchmarks.timing import measure_seconds, time_simulation


def run_numpy_tsallis_inf(means, horizon):
    """Return the regret of one run of Tsallis-INF. Newton's method starts from the previous round's root."""
    generator = np.random.default_rng(0)
    estimates = np.zeros(len(means))
    root = -1.0
    regret = 0.0
    for t in range(1, horizon + 1):
        beta = np.sqrt(t)
        root = min(root, estimates.min() - beta)
        while True:
            p = (beta / (estimates - root)) ** 2
            excess_mass = p.sum() - 1
            if abs(excess_mass) <= 1e-6:
                break
            root -= beta * excess_mass / (2 * p @ np.sqrt(p))
        arm = min(np.searchsorted(np.cumsum(p), generator.random()), len(p) - 1)
        estimates[arm] += (generator.random() < means[arm]) / p[arm]
        regret += means[arm] - means.min()
    return regret


def benchmark_arms():
    rows = []
    for k in 13, 60, 256:
        means = np.linspace(0.3, 0.7, k)
        numpy_rate = 10_000 / measure_seconds(run_numpy_tsallis_inf, means, 10_000)
        cases = {
            "TsallisINF, bandit": (pm.games.bandit(k), pm.TsallisINF()),
            "BOBW, bandit": (pm.games.bandit(k), pm.BOBW()),
            "BOBW, full information": (pm.games.full_information(k), pm.BOBW()),
            "BOBW, loopless clique": (pm.games.feedback_graph(1 - np.eye(k)), pm.BOBW()),
        }
        for name, (game, learner) in cases.items():
            rate, first_call_seconds = time_simulation(game, learner, pm.Bernoulli(means), 600_000 // k, 512)
            rows.append([name, k, rate / 1e6, 1e9 / (rate * k), numpy_rate, rate / numpy_rate, first_call_seconds])
    header = ["", "arms", "M rounds/s", "ns an arm", "NumPy Tsallis-INF, rounds/s", "ratio", "first call, s"]
    print_table("Many arms, 512 seeds", header, sorted(rows, key=lambda row: row[0]))
