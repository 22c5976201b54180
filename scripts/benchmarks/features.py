"""Benchmark of each feature through Python and the command line, on a small and a large random input.

Each `prepare_` function writes its input files to the working directory and returns the call to time. The call is made
twice in a new process, starting from an empty cache, so the second time excludes compilation.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from markdown_table import print_table

import pmjax as pm
from benchmarks.timing import time_call

GENERATOR = np.random.default_rng(2027)


def sample_instance(action_count):
    """Return a random game and distribution. The first action reveals the outcome, and the others one bit of it."""
    outcome_count = min(action_count, 12)
    feedback = GENERATOR.integers(2, size=(action_count, outcome_count))
    feedback[0] = np.arange(outcome_count)
    return pm.Game(GENERATOR.normal(size=feedback.shape), feedback), GENERATOR.dirichlet(np.ones(outcome_count))


def write_study(case_count, seeds):
    game, distribution = sample_instance(6)
    Path("game.json").write_text(json.dumps(game.to_dict()))
    learner = {"name": "bobw_global", "grid": {"c2": np.geomspace(0.1, 1, case_count // 2).round(4).tolist()}}
    environment = {"name": "corrupted", "distribution": distribution.tolist(), "grid": {"budget": [0, 100]}}
    experiment = {"game": {"file": "game.json"}, "learner": learner, "environment": environment}
    Path("study.json").write_text(json.dumps({"horizon": 1000, "seeds": seeds, "experiment": experiment}))


def run_study(case_count, seeds):
    write_study(case_count, seeds)
    return pm.sweep("study.json", "out", progress=False)


def write_log(round_count, arm_count):
    np.savetxt("log.csv", GENERATOR.random((round_count, arm_count)), "%.4f", ",")


def prepare_analyze(action_count):
    return lambda: pm.analyze(sample_instance(action_count)[0]).game_class


def prepare_lower_bound(action_count):
    return partial(pm.lower_bound, *sample_instance(action_count))


def prepare_simulate(learner, action_count, horizon, seeds, engine=None):
    game, distribution = sample_instance(action_count)
    environment = pm.Stochastic(distribution)
    return partial(pm.simulate, game, learner, environment, horizon, seeds, engine=engine, progress=False)


def prepare_per_run(seeds):
    environment = pm.Stochastic(pm.per_run(GENERATOR.dirichlet(np.ones(6), seeds)))
    return partial(pm.simulate, sample_instance(6)[0], pm.BOBWGlobal(), environment, 1000, seeds, progress=False)


def prepare_agent(action_count, round_count):
    game, distribution = sample_instance(action_count)

    def play_agent():
        agent = pm.Agent(game, pm.BOBW())
        for outcome in GENERATOR.choice(len(distribution), round_count, p=distribution):
            agent.observe(game.feedback[agent.act()][outcome])

    return play_agent


def prepare_history(round_count):
    game, _ = sample_instance(6)
    actions = np.zeros(round_count, int)
    symbols = GENERATOR.integers(6, size=round_count)
    return partial(pm.history_probabilities, game, pm.FeedExp3(), actions, symbols, progress=False)


def prepare_sensitivity(action_count, horizon):
    game, distribution = sample_instance(action_count)
    return partial(pm.sensitivity, game, pm.BOBWGlobal(), pm.Stochastic(distribution), horizon, 2048, progress=False)


def prepare_sweep(case_count, seeds):
    write_study(case_count, seeds)
    return lambda: pm.sweep("study.json", tempfile.mkdtemp(dir="."), progress=False)


def prepare_storage(case_count, seeds):
    results = run_study(case_count, seeds)

    def save_and_load():
        pm.save_results(results, "copy.nc", overwrite=True)
        return pm.load_results("copy.nc")

    return save_and_load


def prepare_table(case_count, seeds):
    results = run_study(case_count, seeds)
    return lambda: pm.table(results).to_latex()


def prepare_plot(case_count, seeds):
    results = run_study(case_count, seeds)
    return lambda: pm.plots.comparison(results).savefig("regret.pdf")


def prepare_load_outcomes(round_count, arm_count):
    write_log(round_count, arm_count)
    return partial(pm.load_outcomes, "log.csv", pm.games.bandit(arm_count))


def prepare_command(template, write_input, *size):
    """Return a call of the `pmjax` command whose arguments are `template`, formatted with `size`."""
    if write_input:
        write_input(*size)
    command = [sys.executable, "-m", "pmjax", *template.format(*size).split()]
    return partial(subprocess.run, command, check=True, capture_output=True)


SIMULATION_UNITS = "actions, rounds, seeds"
SMALL_SIMULATION = 6, 1000, 64
STUDY_SIZES = "cases, seeds", (4, 64), (100, 2048)
LOG_SIZES = "rounds, arms", (1000, 15), (50_000, 60)

# name: (prepare function, units of a size, small size, large size)
FEATURES = {
    "`analyze`": (prepare_analyze, "actions", (6,), (200,)),
    "`lower_bound`": (prepare_lower_bound, "actions", (6,), (60,)),
    "`simulate`, `BOBW`": (partial(prepare_simulate, pm.BOBW()), SIMULATION_UNITS, SMALL_SIMULATION, (150, 10**4, 512)),
    "`simulate`, `BOBWGlobal`": (
        partial(prepare_simulate, pm.BOBWGlobal()),
        SIMULATION_UNITS,
        SMALL_SIMULATION,
        (150, 10**4, 4096),
    ),
    "the kernel engine on the CPU": (
        partial(prepare_simulate, pm.BOBWGlobal(), engine="kernel"),
        SIMULATION_UNITS,
        SMALL_SIMULATION,
        (150, 10**4, 512),
    ),
    "`per_run`": (prepare_per_run, "instances", (64,), (10**5,)),
    "`Agent`, `BOBW`": (prepare_agent, "actions, rounds", (6, 1000), (150, 10**4)),
    "`history_probabilities`": (prepare_history, "rounds", (1000,), (10**6,)),
    "`sensitivity`": (prepare_sensitivity, "actions, rounds", (4, 300), (12, 10**4)),
    "`sweep`": (prepare_sweep, *STUDY_SIZES),
    "`save_results` and `load_results`": (prepare_storage, *STUDY_SIZES),
    "`table`": (prepare_table, *STUDY_SIZES),
    "`plots.comparison`": (prepare_plot, *STUDY_SIZES),
    "`load_outcomes`": (prepare_load_outcomes, *LOG_SIZES),
    "`pmjax analyze`": (
        partial(prepare_command, "analyze dynamic_pricing:k={},cost=3.5", None),
        "actions",
        (6,),
        (150,),
    ),
    "`pmjax run`": (
        partial(prepare_command, "run easy_pricing:k={} --distribution uniform --horizon {} --seeds {}", None),
        SIMULATION_UNITS,
        SMALL_SIMULATION,
        (70, 10**4, 512),
    ),
    "`pmjax run --outcomes`": (partial(prepare_command, "run bandit:k={1} --outcomes log.csv", write_log), *LOG_SIZES),
    "`pmjax sweep`": (partial(prepare_command, "sweep study.json --out out", write_study), *STUDY_SIZES),
    "`pmjax table`": (partial(prepare_command, "table out", run_study), *STUDY_SIZES),
    "`pmjax plot`": (partial(prepare_command, "plot out --out regret.pdf", run_study), *STUDY_SIZES),
}


def time_feature(prepare, size):
    """Return the seconds of the first and of the second call, made in a new directory with an empty cache."""
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["PMJAX_CACHE"] = str(Path(directory, "cache"))
        call = prepare(*size)
        return [time_call(call)[1] for _ in range(2)]


def benchmark_features():
    rows = []
    for name, (prepare, units, *sizes) in FEATURES.items():
        row = [name, units]
        for size in sizes:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                first_seconds, second_seconds = executor.submit(time_feature, prepare, size).result()
            row += [" × ".join(f"{count:,}" for count in size), f"{first_seconds:.2f}, {second_seconds:.2f}"]
        print(*row, sep=" | ", file=sys.stderr)
        rows.append(row)
    print_table(
        "Seconds of a first and a second call", ["Feature", "Size", "Small", "Seconds", "Large", "Seconds"], rows
    )
