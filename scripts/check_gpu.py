"""Check a GPU's results against the CPU's, and measure its rates.

    python scripts/check_gpu.py [cpu] [NAME ...]

It runs from a checkout, and exits with an error if a check fails. A name is a learner, a regime, a large game, `sweep`,
`sensitivity` or `gradient`. With `cpu` the kernels are built for the host instead, and the rates only show that the
script works.
"""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import jax
import numpy as np
from benchmarks import gpu
from benchmarks.cases import DISTRIBUTION, DYNAMIC_PRICING, STOCHASTIC, make_decreasing_distribution, make_learner_case
from benchmarks.timing import time_call
from markdown_table import print_row, print_table

import pmjax as pm
from pmjax.learners import LEARNERS

SEEDS = 128
EARLY_ROUND = 30
HORIZON = 1000
SWEEP_HORIZONS = {"cpu": 20_000, "gpu": 2_000_000}  # long enough for the kill to interrupt the sweep
TIMED_CASES = "bobw_global", "bobw", "bandit_60", "prices_100"


def make_regime_case(environment):
    return DYNAMIC_PRICING, pm.BOBWGlobal(), environment


def make_pricing_case(price_count, learner):
    game = pm.games.dynamic_pricing(price_count, 0.4 * price_count)
    return game, learner, pm.Stochastic(make_decreasing_distribution(price_count))


def make_arms_case(game):
    return game, pm.BOBW(), pm.Bernoulli(np.linspace(0.1, 0.9, game.n_actions))


def make_cases():
    """Return {name: (game, learner, environment)}. The large games cover each execution scope of the kernel engine."""
    generator = np.random.default_rng(0)
    weights = generator.normal(size=(5, 3))
    switching_contexts = pm.Switching([pm.Contextual(weights), pm.Contextual(-weights)], 100)
    return {name: make_learner_case(name) for name in LEARNERS} | {
        "corrupted": make_regime_case(pm.Corrupted(DISTRIBUTION, budget=100)),
        "switching": make_regime_case(pm.Switching([DISTRIBUTION, DISTRIBUTION[::-1]], 100)),
        "wrappers": make_regime_case(pm.Corrupted(switching_contexts, 100, "spread")),
        "replay": make_regime_case(pm.Replay(generator.integers(5, size=(SEEDS, HORIZON)))),
        "adaptive": make_regime_case(pm.Adaptive(temperature=0.1)),
        "delayed": make_regime_case(pm.Delayed(STOCHASTIC, delay=10)),
        "per_run": make_regime_case(pm.Stochastic(pm.per_run(generator.dirichlet(np.ones(5), SEEDS)))),
        "linear": (pm.games.linear_bandit([[1, 0], [0, 1], [-0.6, 0.8]]), pm.IDS(), pm.Linear([0.3, -0.5])),
        "graph": make_arms_case(pm.games.feedback_graph(np.tri(13, dtype=bool)[::-1])),
        "bandit_60": make_arms_case(pm.games.bandit(60)),
        "projected_gradient": make_pricing_case(5, pm.BOBW(solver="projected_gradient")),
        "log_barrier": (DYNAMIC_PRICING, pm.BOBWGlobal(regularizer="log_barrier"), STOCHASTIC),
        "local_20": (pm.games.easy_pricing(20), pm.BOBWLocal(), pm.Stochastic(make_decreasing_distribution(20))),
        "global_60": make_pricing_case(60, pm.BOBWGlobal()),
        "prices_8": make_pricing_case(8, pm.BOBW()),
        "prices_100": make_pricing_case(100, pm.BOBW()),
    }


CASES = make_cases()


def check_simulation(name, platform):
    """Compare the kernel engine with the lanes engine on the CPU. Return whether they agree, and a description.

    The same random bits drive both engines. They round differently, so single runs may diverge, but few may do so by
    `EARLY_ROUND`, and the mean regret must not drift.
    """
    simulate_case = partial(pm.simulate, *CASES[name], HORIZON, SEEDS, checkpoints=[EARLY_ROUND], progress=False)
    actual = simulate_case(engine="kernel", devices=platform)
    expected = simulate_case(engine="lanes", devices="cpu")
    early_fraction, final_fraction = np.isclose(actual.regret, expected.regret, rtol=1e-4, atol=1e-6).mean(axis=0)
    differences = actual.regret[:, -1] - expected.regret[:, -1]
    max_drift = 4 * differences.std() / np.sqrt(SEEDS) + 1e-4 * abs(expected.mean[-1])
    is_consistent = CASES[name][2] is not STOCHASTIC or has_consistent_regret(actual)
    description = (
        f"{early_fraction:.0%} of runs equal at round {EARLY_ROUND}, {final_fraction:.0%} at {HORIZON}; "
        f"regret {actual.mean[-1]:.1f}, on the CPU {expected.mean[-1]:.1f}"
    )
    return early_fraction >= 0.9 and abs(differences.mean()) <= max_drift and is_consistent, description


def has_consistent_regret(result):
    """Return whether the regret in `STOCHASTIC` equals the action counts times the gaps."""
    losses = result.game.loss_matrix @ DISTRIBUTION
    return np.allclose(result.regret[:, -1], result.action_counts @ (losses - losses.min()), rtol=1e-4)


def check_sweep(platform):
    """Kill a packed sweep of two programs after its first save. The resumed sweep must equal an uninterrupted one."""
    learners = [{"name": "bobw_global", "grid": {"c2": [0.1, 0.2, 0.3]}}, "feed_exp3"]
    experiment = {"game": DYNAMIC_PRICING, "learners": learners, "environment": STOCHASTIC}
    study = {"horizon": SWEEP_HORIZONS[platform], "seeds": 50, "engine": "kernel", "experiment": experiment}
    run_sweep = partial(pm.sweep, study, devices=platform, progress=False)
    with tempfile.TemporaryDirectory() as directory:
        killed_directory = Path(directory, "killed")
        expected = run_sweep(Path(directory, "uninterrupted"))
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=partial(run_sweep, killed_directory, save_every=0))
        process.start()
        while process.is_alive() and not any(killed_directory.glob("units/*.npz")):
            time.sleep(0.01)
        process.kill()
        process.join()
        total_rounds = pm.plan_sweep(study, devices=platform).rounds_left
        remaining_rounds = pm.plan_sweep(study, killed_directory, devices=platform).rounds_left
        is_identical = run_sweep(killed_directory).identical(expected)
    description = f"killed with {remaining_rounds:,} of {total_rounds:,} rounds left; identical: {is_identical}"
    return is_identical and 0 < remaining_rounds < total_rounds, description


def check_sensitivity(platform):
    """Compare the score and the differences with the lanes engine's on the CPU, which uses the same random bits.

    A GPU selects the step of a difference on more pilot runs, so the differences agree only statistically.
    """
    arguments = DYNAMIC_PRICING, pm.BOBWGlobal(), STOCHASTIC, 300, 1024
    errors = {}
    for parameter, method in ("distribution", "score"), ("c2", "differences"):
        estimate_derivative = partial(pm.sensitivity, *arguments, wrt=parameter, method=method, progress=False)
        actual = estimate_derivative(engine="kernel", devices=platform)[parameter]
        expected = estimate_derivative(engine="lanes", devices="cpu")[parameter]
        errors[method] = np.max(abs(actual.value - expected.value) / expected.stderr)
    description = f"score within {errors['score']:.2g} standard errors, differences within {errors['differences']:.2g}"
    return errors["score"] <= 0.5 and errors["differences"] <= 4, description


def check_gradient(platform):
    """Compare the gradient of `expected_regret` in a constant, the distribution and the losses with the CPU's."""

    def compute_regret(learner, environment, loss):
        return pm.expected_regret(DYNAMIC_PRICING.with_loss(loss), learner, environment, EARLY_ROUND, 1024)

    def compute_gradient(platform):
        with jax.default_device(jax.local_devices(backend=platform)[0]):
            gradient = jax.grad(compute_regret, (0, 1, 2))(pm.BOBWGlobal(), STOCHASTIC, DYNAMIC_PRICING.loss)
        return np.concatenate(list(map(np.ravel, jax.tree.leaves(gradient))))

    expected = compute_gradient("cpu")
    relative_error = np.linalg.norm(compute_gradient(platform) - expected) / np.linalg.norm(expected)
    return relative_error <= 0.01, f"relative error {relative_error:.1e}"


CHECKS = {"sweep": check_sweep, "sensitivity": check_sensitivity, "gradient": check_gradient}
CHECKS |= {name: partial(check_simulation, name) for name in CASES}


def run_check(platform, name):
    """Print and return the row of one check. An exception fails this check only."""
    try:
        (has_passed, description), seconds = time_call(CHECKS[name], platform)
        row = [name, seconds, description, "ok" if has_passed else "FAILED"]
    except Exception as error:
        traceback.print_exc()
        row = [name, "", f"{error!r:.100}", "FAILED"]
    print_row(row)
    return row


def run_checks(platform, names):
    """Print the table of checks, which run in parallel, and return the names of those that failed."""
    if len(names) == 1:
        rows = [run_check(platform, names[0])]
    else:
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as executor:
            rows = list(executor.map(partial(run_check, platform), names))
    print_table("Agreement with the CPU", ["check", "seconds", "result", ""], rows)
    return [row[0] for row in rows if row[-1] != "ok"]


def print_rates(platform, names):
    gpu.print_rates({name: CASES[name] for name in TIMED_CASES if name in names}, platform)
    if platform == "gpu" and "sweep" in names:
        gpu.print_sweep_rate()
    if platform == "gpu" and "sensitivity" in names:
        gpu.print_sensitivity_study()


def main(arguments):
    platform = "cpu" if "cpu" in arguments else "gpu"
    names = [name for name in arguments if name != "cpu"] or list(CHECKS)
    if unknown_names := set(names) - set(CHECKS):
        sys.exit(f"There is no check {min(unknown_names)}. Choose from {', '.join(CHECKS)}.")
    if platform == "gpu" and jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU. Install the cuda extra: pip install '.[cuda]'")
    failed_names = run_checks(platform, names)
    print_rates(platform, [name for name in names if name not in failed_names])
    if failed_names:
        sys.exit(f"The engines disagree on {', '.join(failed_names)}.")


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the worker processes share the device
    with tempfile.TemporaryDirectory() as cache_directory:  # so that a first call compiles
        os.environ["PMJAX_CACHE"] = cache_directory
        main(sys.argv[1:])
