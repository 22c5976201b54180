"""Record results for every learner, environment and engine and for the gradients, and compare two recordings.

    PYTHONPATH=OLD_CHECKOUT python scripts/compare_versions.py record old.npz
    python scripts/compare_versions.py record new.npz
    python scripts/compare_versions.py compare old.npz new.npz

A change that only reorganises the code leaves every run equal up to rounding.
"""

import argparse
from functools import partial

import jax
import numpy as np
from benchmarks.cases import DISTRIBUTION, DYNAMIC_PRICING, STOCHASTIC, make_learner_case
from markdown_table import print_table

import pmjax as pm
from pmjax.learners import LEARNERS

HORIZON = 300
SEEDS = 16


def make_cases():
    """Return {name: (game, learner, environment)}."""
    generator = np.random.default_rng(0)
    means = np.linspace(0.2, 0.8, 13)
    outcomes = generator.integers(5, size=HORIZON)
    linear_bandit = pm.games.linear_bandit([[1, 0], [0, 1], [-0.6, 0.8]])
    environments = {
        "corrupted early": pm.Corrupted(DISTRIBUTION, 40),
        "corrupted spread": pm.Corrupted(DISTRIBUTION, 40, "spread", strict=False),
        "switching": pm.Switching([DISTRIBUTION, DISTRIBUTION[::-1]], 30, growth=1.5),
        "replay": pm.Replay(outcomes),
        "replay with contexts": pm.Replay(outcomes, generator.integers(4, size=HORIZON)),
        "adaptive": pm.Adaptive(temperature=0.1),
        "contextual": pm.Contextual(generator.normal(size=(5, 3)), contexts=generator.normal(size=(20, 3))),
        "per_run": pm.Stochastic(pm.per_run(generator.dirichlet(np.ones(5), SEEDS))),
    }
    cases = {name: make_learner_case(name) for name in LEARNERS}
    cases |= {name: (DYNAMIC_PRICING, pm.BOBWGlobal(), environment) for name, environment in environments.items()}
    return cases | {
        "bobw, arms": (pm.games.bandit(13), pm.BOBW(), pm.Corrupted(pm.Bernoulli(means), 20, "spread")),
        "bobw, graph": (pm.games.feedback_graph(1 - np.eye(13)), pm.BOBW(), pm.Bernoulli(means)),
        "bobw, 13 prices": (pm.games.dynamic_pricing(13, 4), pm.BOBW(), pm.Stochastic(means / means.sum())),
        "bobw_global, linear": (linear_bandit, pm.BOBWGlobal(), pm.Corrupted(pm.Linear([0.3, -0.5]), 20)),
        "ids, linear": (linear_bandit, pm.IDS(), pm.Linear([0.3, -0.5])),
        "cbp_side.heuillet": (pm.games.apple_tasting(), pm.CBPside.heuillet(), pm.Contextual(np.linspace(-1, 1, 5))),
    }


def record_gradients():
    def compute_regret(learner, environment, loss):
        return pm.expected_regret(DYNAMIC_PRICING.with_loss(loss), learner, environment, 50, 64)

    gradient = jax.grad(compute_regret, (0, 1, 2))(pm.BOBWGlobal(), STOCHASTIC, DYNAMIC_PRICING.loss)
    values = {"jax.grad": np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradient)])}
    estimate = partial(pm.sensitivity, DYNAMIC_PRICING, pm.BOBWGlobal(), STOCHASTIC, 50, 256, progress=False)
    for method in "score", "differences":
        values[f"sensitivity, {method}"] = estimate(wrt="distribution", method=method)["distribution"].value
    return values


def record_results(path):
    values = record_gradients()
    for name, case in make_cases().items():
        for engine in "lanes", "kernel":
            result = pm.simulate(*case, HORIZON, SEEDS, checkpoints=1, engine=engine, devices="cpu", progress=False)
            values[f"{name}, {engine}"] = result.regret[:, -1]
    np.savez(path, **values)


def compare_recordings(old_path, new_path):
    old_values = np.load(old_path)
    new_values = np.load(new_path)
    rows = []
    for name, old in old_values.items():
        is_equal = np.isclose(new_values[name], old, rtol=1e-4, atol=1e-4)
        if not is_equal.all():
            rows.append([name, f"{is_equal.sum()} of {is_equal.size}", old.mean(), new_values[name].mean()])
    title = f"{len(rows)} of {len(old_values)} cases differ"
    print_table(title, ["case", "equal entries", "old mean", "new mean"], rows)


def main():
    commands = {"record": record_results, "compare": compare_recordings}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("paths", nargs="+")
    arguments = parser.parse_args()
    commands[arguments.command](*arguments.paths)


if __name__ == "__main__":
    main()
