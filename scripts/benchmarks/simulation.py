"""Benchmarks of `simulate`, `Agent` and `pmjax run` on finite games."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
from markdown_table import print_table

import pmjax as pm
from benchmarks.baselines import measure_conic_rate, measure_plain_jax_rate, run_numpy_bobw_global
from benchmarks.cases import (
    DISTRIBUTION,
    DYNAMIC_PRICING,
    EASY_PRICING,
    STOCHASTIC,
    make_decreasing_distribution,
    make_learner_case,
)
from benchmarks.timing import get_peak_megabytes, measure_seconds, time_simulation
from pmjax.learners import LEARNERS

# Rounds a second of public implementations on one core, on pricing 5×5 or a 5-armed bandit.
PUBLIC_RATES = {
    "feed_exp3": 31_000,
    "cbp": 3100,
    "bpmts": 3000,
    "rand_cbp": 930,
    "tspm": 520,
    "pmdmed": 470,
    "tsallis_inf": 4400,
}
ITERATIVE_LEARNERS = {"bobw", "bobw_local", "exp_by_opt", "tspm", "pmdmed"}


def benchmark_closed_form():
    rows = []
    sizes = [(k, 4096) for k in (5, 2, 3, 10, 20, 50)] + [(5, seeds) for seeds in (1, 16, 256)]
    for k, seeds in sizes:
        game = pm.games.dynamic_pricing(k)
        distribution = DISTRIBUTION if k == 5 else make_decreasing_distribution(k)
        horizon = min(200_000, 200_000_000 // (k * seeds))
        timing = time_simulation(game, pm.BOBWGlobal(), pm.Stochastic(distribution), horizon, seeds)
        plain_rate = measure_plain_jax_rate(game, distribution, horizon // (2 * k), seeds)
        rows.append(
            [k, seeds, timing.rate / 1e6, plain_rate / 1e6, timing.rate / plain_rate, timing.first_call_seconds]
        )
    print_table("BOBWGlobal on pricing", ["k = d", "seeds", "M rounds/s", "plain JAX", "ratio", "first call, s"], rows)
    numpy_rate = 20_000 / measure_seconds(run_numpy_bobw_global, DYNAMIC_PRICING, DISTRIBUTION, 20_000)
    print(f"\nThe NumPy loop plays {numpy_rate:,.0f} rounds a second at k = 5.")


def benchmark_environments():
    generator = np.random.default_rng(0)
    horizon = 10_000
    seeds = 4096
    environments = {
        "stochastic": STOCHASTIC,
        "corrupted, early": pm.Corrupted(DISTRIBUTION, 400),
        "corrupted, spread": pm.Corrupted(DISTRIBUTION, 400, "spread"),
        "switching": pm.Switching([DISTRIBUTION, DISTRIBUTION[::-1]], 10, growth=2),
        "replay, shared": pm.Replay(generator.choice(5, horizon, p=DISTRIBUTION)),
        "replay, one row a seed": pm.Replay(generator.choice(5, (seeds, horizon), p=DISTRIBUTION)),
        "adaptive": pm.Adaptive(),
    }
    rates = {
        name: time_simulation(DYNAMIC_PRICING, pm.BOBWGlobal(), environment, horizon, seeds).rate
        for name, environment in environments.items()
    }
    rows = [[name, rates["stochastic"] / rate] for name, rate in rates.items()]
    print_table("Environments", ["environment", "time / stochastic"], rows)


def benchmark_scaling():
    rows = []
    for horizon, seeds, repeat_count in (10_000, 4096, 2), (100_000, 4096, 2), (1000, 10**6, 1):
        rate = time_simulation(DYNAMIC_PRICING, pm.BOBWGlobal(), STOCHASTIC, horizon, seeds, repeat_count).rate
        rows.append([horizon, seeds, horizon * seeds / rate, get_peak_megabytes()])
    print_table("Growth of time and memory", ["horizon", "seeds", "seconds", "peak MB"], rows)
    plain_rate = measure_plain_jax_rate(DYNAMIC_PRICING, DISTRIBUTION, 10, 10**6)
    print(f"\nWith 10⁶ seeds that is {rate / plain_rate:.1f} times plain JAX's rate.")


def benchmark_conic():
    game = EASY_PRICING.with_loss(EASY_PRICING.unit_loss)
    checkpoints = np.linspace(1, 10_000, 300).astype(int)
    run = pm.simulate(game, pm.BOBWLocal(), STOCHASTIC, 10_000, 1, checkpoints=checkpoints, record=["q", "beta"])
    conic_rate = measure_conic_rate(game, run.q[0].astype(float), 1 / run.beta[0].astype(float))
    rows = [["cvxpy with Clarabel", conic_rate, 1, ""]]
    for learner in (cls(solver=solver) for cls in (pm.BOBWLocal, pm.BOBW) for solver in ("auto", "projected_gradient")):
        timing = time_simulation(EASY_PRICING, learner, STOCHASTIC, 10_000, 1024, repeat_count=1)
        rows.append([repr(learner), timing.rate, timing.rate / conic_rate, timing.first_call_seconds])
    print_table("Easy pricing 5×5, 1024 seeds, 10,000 rounds", ["", "rounds/s", "ratio", "first call, s"], rows)


def make_published_case(name):
    """Return `(game, learner, environment)` with the game of `PUBLIC_RATES`, where the learner supports it."""
    game, learner, environment = make_learner_case(name)
    if name == "tsallis_inf":
        return pm.games.bandit(5), learner, pm.Stochastic(make_decreasing_distribution(32))
    if environment is not STOCHASTIC or name in ("bobw_local", "neighborhood_watch2"):
        return game, learner, environment
    return DYNAMIC_PRICING, learner, environment


def benchmark_learners():
    rows = []
    for name in LEARNERS:
        timing = time_simulation(*make_published_case(name), 10_000, 512, repeat_count=1)
        comparison = [PUBLIC_RATES[name], timing.rate / PUBLIC_RATES[name]] if name in PUBLIC_RATES else ["", ""]
        rows.append([name, timing.rate / 1e6, *comparison, timing.first_call_seconds])
    header = ["learner", "M rounds/s", "public rounds/s", "ratio", "first call, s"]
    print_table("Learners, 512 seeds, 10,000 rounds", header, rows)


def measure_learner_rate(name):
    horizon = 2000 if name in ITERATIVE_LEARNERS else 100_000
    return time_simulation(*make_published_case(name), horizon, 1024, repeat_count=2).rate


def measure_rates_on_cores(cores):
    """Return every learner's rate in a new process, whose thread pools are sized for `cores`."""
    os.sched_setaffinity(0, cores)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return np.array(list(executor.map(measure_learner_rate, LEARNERS)))


def benchmark_cores():
    cores = sorted(os.sched_getaffinity(0))
    ratios = measure_rates_on_cores(cores) / measure_rates_on_cores(cores[:1])
    print_table("Two cores against one, 1024 seeds", ["learner", "ratio"], zip(LEARNERS, ratios, strict=True))


def time_command(arguments):
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "pmjax", *arguments.split()]
        return measure_seconds(subprocess.run, command, cwd=directory, check=True, capture_output=True, repeat_count=1)


def benchmark_command_line():
    run_pricing = "run dynamic_pricing --distribution 0.2,0.3,0.3,0.1,0.1"
    commands = [
        "--help",
        "analyze dynamic_pricing:k=20",
        f"{run_pricing} --learner bobw --horizon 1000 --seeds 64",
        f"{run_pricing} --learner bobw_global --horizon 100000 --seeds 4096 --out out",
    ]
    rows = [[f"`pmjax {command}`", time_command(command), time_command(command)] for command in commands]
    print_table("From process start, on one core", ["command", "first, s", "second, s"], rows)
    plain_rate = measure_plain_jax_rate(DYNAMIC_PRICING, DISTRIBUTION, 1000, 4096)
    print(f"\nPlain JAX would take {4096e5 / plain_rate:.0f} s over the 100,000 rounds.")


def benchmark_per_run():
    generator = np.random.default_rng(0)
    rows = []
    for learner, seeds, field in (pm.BOBWGlobal(), 4096, "c2"), (pm.BOBW(), 256, "c"):
        per_run_learner = learner.replace(**{field: pm.per_run(np.full(seeds, getattr(learner, field)))})
        per_run_environment = pm.Stochastic(pm.per_run(generator.dirichlet(1e4 * DISTRIBUTION, seeds)))
        shared = time_simulation(DYNAMIC_PRICING, learner, STOCHASTIC, 5000, seeds, repeat_count=2)
        per_run = time_simulation(DYNAMIC_PRICING, per_run_learner, per_run_environment, 5000, seeds, repeat_count=2)
        rows.append([learner.label, per_run.rate / shared.rate])
    print_table("A distribution and a constant for each run", ["learner", "rate / shared rate"], rows)


class RandomSoftmaxLearner(pm.Learner):
    def probabilities(self, data, state, now):
        return jax.nn.softmax(now.normal((5,)))


class BOBWSubclass(pm.BOBW):
    pass


def play_agent(agent, round_count):
    for outcome in np.random.default_rng(0).choice(5, round_count, p=DISTRIBUTION):
        agent.observe(DYNAMIC_PRICING.feedback[agent.act()][outcome])


def benchmark_small_calls():
    rows = []
    for learner in pm.BOBWGlobal(), pm.BOBW(), pm.CBP(), pm.TSPM():
        seconds = measure_seconds(play_agent, pm.Agent(DYNAMIC_PRICING, learner), 1000)
        rows.append([learner.label, 1e3 * seconds])
    print_table("Agent", ["learner", "µs a round"], rows)
    cases = {
        "built-in": (pm.BOBW(), STOCHASTIC),
        "a small user-defined learner": (RandomSoftmaxLearner(), STOCHASTIC),
        "a user-defined strategy": (pm.BOBW(), pm.Adaptive(lambda p, t: p)),
        "a subclass of BOBW": (BOBWSubclass(), STOCHASTIC),
    }
    rows = [[name, 1e3 / time_simulation(DYNAMIC_PRICING, *case, 1, 1).rate] for name, case in cases.items()]
    print_table("A repeated call of one round", ["code", "ms"], rows)
