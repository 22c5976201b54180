"""The rates of `simulate`, `sweep` and `sensitivity` on a GPU. scripts/check_gpu.py runs them."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import jax
from markdown_table import print_row, print_table

import pmjax as pm
from benchmarks import sensitivity, sweeps
from benchmarks.baselines import measure_plain_jax_rate
from benchmarks.cases import DISTRIBUTION, DYNAMIC_PRICING, STOCHASTIC
from benchmarks.timing import measure_seconds, time_call

SEED_COUNTS = {"cpu": [128], "gpu": [4096, 2**18]}
MIN_SECONDS = {"cpu": 0.02, "gpu": 1.0}
SWEEP_HORIZON = 10**6
SENSITIVITY_PRECISION = 0.02


def measure_rate(case, engine, platform, seeds, min_seconds):
    """Return rounds a second at the first horizon that takes `min_seconds`. A new horizon compiles nothing."""
    options = {"checkpoints": 1, "devices": jax.local_devices(backend=platform)[0], "engine": engine, "progress": False}
    horizon = 16
    pm.simulate(*case, horizon, seeds, **options)
    while True:
        _, seconds = time_call(pm.simulate, *case, horizon, seeds, **options)
        if seconds >= min_seconds:
            return horizon * seeds / seconds
        horizon = int(horizon * min(16, 2 * min_seconds / seconds))


def measure_core_rate(case, core, min_seconds):
    """Return the lanes engine's rate on the CPU core `core`. Call it in a process that has not started JAX."""
    os.sched_setaffinity(0, {core})
    return measure_rate(case, "lanes", "cpu", 128, min_seconds)


def print_rates(cases, platform):
    """Print the kernel engine's rate for each of `cases`, {name: (game, learner, environment)}, beside one core's."""
    min_seconds = MIN_SECONDS[platform]
    cores = sorted(os.sched_getaffinity(0))
    with ProcessPoolExecutor(len(cores), multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        futures = {
            name: executor.submit(measure_core_rate, case, cores[index % len(cores)], min_seconds)
            for index, (name, case) in enumerate(cases.items())
        }
    device = jax.local_devices(backend=platform)[0]
    rows = []
    for name, case in cases.items():
        for seeds in SEED_COUNTS[platform]:
            rate = measure_rate(case, "kernel", platform, seeds, min_seconds)
            row = [name, seeds, f"{rate:.2e}", rate / futures[name].result()]
            if name == "bobw_global":
                row.append(rate / measure_rate(case, "lanes", platform, seeds, min_seconds))
                with jax.default_device(device):
                    row.append(rate / measure_plain_jax_rate(DYNAMIC_PRICING, DISTRIBUTION, 2000, seeds))
            print_row(row)
            rows.append(row)
    header = ["case", "seeds", "rounds/s", "over one CPU core", "over the lanes engine", "over plain JAX"]
    print_table(f"The kernel engine on {device.device_kind}", header, rows)


def print_sweep_rate():
    """Print the time of a grid through `sweep`, beside that of as many runs through `simulate`."""
    run_count = sweeps.GRID_POINT_COUNT * sweeps.SEEDS
    sweeps.time_sweep(2, 10)
    sweep_seconds = sweeps.time_sweep(sweeps.GRID_POINT_COUNT, SWEEP_HORIZON)
    arguments = DYNAMIC_PRICING, pm.BOBWGlobal(), STOCHASTIC, SWEEP_HORIZON, run_count
    simulate_seconds = measure_seconds(pm.simulate, *arguments, progress=False, repeat_count=2)
    title = f"{sweeps.GRID_POINT_COUNT} grid points × {sweeps.SEEDS} seeds × {SWEEP_HORIZON:,} rounds"
    row = [sweep_seconds, simulate_seconds, simulate_seconds / sweep_seconds]
    print_table(title, ["sweep, s", "simulate, s", "ratio of rates"], [row])


def print_sensitivity_study():
    """Print the derivatives of the sensitivity benchmark's study, and its time with the first call."""
    arguments = sensitivity.GAME, pm.BOBW(), STOCHASTIC, sensitivity.HORIZON
    options = {"wrt": ["distribution", "cost"], "precision": SENSITIVITY_PRECISION, "seconds": 60, "progress": False}
    result, seconds = time_call(pm.sensitivity, *arguments, **options)
    frame = result.to_frame()
    title = f"Sensitivity of BOBW on pricing 5×5 at precision {SENSITIVITY_PRECISION}, in {seconds:.0f} s"
    print_table(title, list(frame), frame.itertuples(index=False))
