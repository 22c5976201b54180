"""Measure wall time, simulation rates and memory."""

import resource
import time
from typing import NamedTuple

import jax

import pmjax as pm


class SimulationTiming(NamedTuple):
    rate: float  # rounds a second, over all runs
    first_call_seconds: float  # a simulation of one round, which compiles


def time_call(function, *arguments, **options):
    """Return the result of one call and its duration in seconds."""
    start_time = time.perf_counter()
    result = jax.block_until_ready(function(*arguments, **options))
    return result, time.perf_counter() - start_time


def measure_seconds(function, *arguments, repeat_count=3, **options):
    """Return the shortest duration of `repeat_count` calls."""
    return min(time_call(function, *arguments, **options)[1] for _ in range(repeat_count))


def time_simulation(game, learner, environment, horizon, seeds, repeat_count=3):
    case = game, learner, environment
    first_call_seconds = measure_seconds(pm.simulate, *case, 1, seeds, progress=False, repeat_count=1)
    seconds = measure_seconds(pm.simulate, *case, horizon, seeds, progress=False, repeat_count=repeat_count)
    return SimulationTiming(horizon * seeds / seconds, first_call_seconds)


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
