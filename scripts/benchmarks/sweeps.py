"""Benchmarks of `sweep` against `simulate`, of many games against one, and of two Dask workers against one.

Except for the many games, everything is compiled before it is timed. A sweep's time covers checking the study,
and saving and loading results.
"""

import logging
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
from markdown_table import print_table

import pmjax as pm
from benchmarks.cases import DYNAMIC_PRICING, STOCHASTIC
from benchmarks.timing import measure_seconds, time_simulation

SEEDS = 256
GRID_POINT_COUNT = 200
HORIZONS = 10_000, 100_000
GAME_COUNT = 100
SEEDS_PER_GAME = 32
GAME_LEARNERS = "bobw_global", "bobw", "feed_exp3", "cbp", "rand_cbp", "bpmts", "tspm", "pmdmed", "ids", "uniform"


def time_sweep(point_count, horizon, client=None):
    learner = {"name": "bobw_global", "grid": {"c2": np.geomspace(0.1, 1, point_count)}}
    experiment = {"game": DYNAMIC_PRICING, "learner": learner, "environment": STOCHASTIC}
    study = {"horizon": horizon, "seeds": SEEDS, "experiment": experiment}
    with tempfile.TemporaryDirectory() as output_directory:
        return measure_seconds(pm.sweep, study, output_directory, client=client, progress=False, repeat_count=1)


def benchmark_grid():
    run_count = GRID_POINT_COUNT * SEEDS
    time_sweep(2, 10)
    rows = []
    for horizon in HORIZONS:
        simulate_rate = time_simulation(DYNAMIC_PRICING, pm.BOBWGlobal(), STOCHASTIC, horizon, run_count, 1).rate
        sweep_rate = run_count * horizon / time_sweep(GRID_POINT_COUNT, horizon)
        rows.append([horizon, simulate_rate / 1e6, sweep_rate / 1e6, sweep_rate / simulate_rate])
    header = ["horizon", "simulate, M rounds/s", "sweep, M rounds/s", "ratio"]
    print_table(f"{GRID_POINT_COUNT} grid points × {SEEDS} seeds", header, rows)


def time_cold_sweep(learner, game_seeds, seeds):
    """Return the seconds of a sweep over random 4×4 games, with nothing compiled in memory or on disk."""
    game = {"name": "sample_game", "n_actions": 4, "n_outcomes": 4, "n_symbols": 3, "grid": {"seed": game_seeds}}
    environment = {"name": "stochastic", "distribution": "uniform"}
    experiment = {"game": game, "learner": learner, "environment": environment}
    study = {"horizon": HORIZONS[0], "seeds": seeds, "experiment": experiment}
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, PMJAX_CACHE=f"{directory}/cache"):
        return measure_seconds(pm.sweep, study, f"{directory}/results", progress=False, repeat_count=1)


def benchmark_games():
    rows = []
    for learner in GAME_LEARNERS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
            many_games = executor.submit(time_cold_sweep, learner, range(GAME_COUNT), SEEDS_PER_GAME)
            one_game = executor.submit(time_cold_sweep, learner, [0], GAME_COUNT * SEEDS_PER_GAME)
        rows.append([learner, many_games.result(), one_game.result(), many_games.result() / one_game.result()])
    header = ["learner", f"{GAME_COUNT} games, s", "the same rounds on one game, s", "ratio"]
    print_table(
        f"{GAME_COUNT} games × {SEEDS_PER_GAME} seeds × {HORIZONS[0]:,} rounds, from an empty cache", header, rows
    )


def pin_threads(core):
    for thread_id in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread_id), {core})


def time_dask_sweeps(worker_count):
    """Return the seconds of a sweep at each of `HORIZONS`, on a local cluster with one core for each worker."""
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        silence_logs=logging.ERROR,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        # Pin each worker before JAX starts its threads, which inherit the core.
        for core, worker in zip(sorted(os.sched_getaffinity(0)), client.nthreads(), strict=False):
            client.run(pin_threads, core, workers=[worker])
        time_sweep(32, 1000, client)
        return np.array([time_sweep(GRID_POINT_COUNT, horizon, client) for horizon in HORIZONS])


def benchmark_dask():
    one_worker_seconds = time_dask_sweeps(1)
    two_worker_seconds = time_dask_sweeps(2)
    rows = zip(HORIZONS, one_worker_seconds, two_worker_seconds, one_worker_seconds / two_worker_seconds, strict=True)
    print_table("A sweep on Dask", ["horizon", "one worker, s", "two workers, s", "ratio"], rows)
