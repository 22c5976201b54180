"""Simulation of several similar problems as one batch, with common random numbers."""

import math
import os
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from pmjax.core.environment import Environment
from pmjax.core.types import HostOrDeviceArray
from pmjax.engines.choice import Target, check_engine_name
from pmjax.engines.interface import Block
from pmjax.gradients.baselines import compute_segment_ends, estimate_regret
from pmjax.gradients.parameters import Problem, find_distribution_owner, get_real_leaves, make_unit_directions
from pmjax.gradients.scores import SCORE_REPORTS, ScoredEnvironment
from pmjax.results.cases import group_by
from pmjax.results.result import find_failed_runs
from pmjax.run.packing import SimulationRuns, create_packed_block, should_pack
from pmjax.run.problem import SimulationProblem, SimulationSize
from pmjax.run.simulation import RunBatch, Simulation
from pmjax.run.workers import run_in_thread_pool
from pmjax.util.digest import compute_digest
from pmjax.util.errors import InputError
from pmjax.util.progress import ProgressBar

type RunSums = dict[str, np.ndarray]
"""The result arrays of some runs, [runs, ...], by name."""

_CONTROL_SEGMENT_COUNT = 6
_MIN_SCORE_SEGMENTS = 24
_MAX_SCORE_SUMS = 1024  # directions × segments, which bounds the memory of a run
_MAX_CONTROL_DIRECTIONS = 16
_MAX_SHORT_HORIZON = 2500


class SamplingScale(NamedTuple):
    """The run counts that suit a platform. They depend neither on the engine nor on the number of devices.

    Attributes:
        batch_runs: the default number of runs in a batch.
        short_batch_runs: the same, for a horizon of at most `_MAX_SHORT_HORIZON`.
        difference_pilot_runs: the runs at each point on which the step of a finite difference is selected.
        default_max_runs: the limit of `sensitivity` without `seeds`, `precision` or `seconds`.
        max_score_segments: more segments leave less variance, but each needs a regression on the host.
        score_chunk_count: how many chunks of the score's runs are simulated together.
    """

    batch_runs: int
    short_batch_runs: int
    difference_pilot_runs: int
    default_max_runs: int
    max_score_segments: int
    score_chunk_count: int


CPU_SCALE = SamplingScale(
    batch_runs=256,
    short_batch_runs=1024,
    difference_pilot_runs=128,
    default_max_runs=2**16,
    max_score_segments=96,
    score_chunk_count=1,
)
# A GPU executes about 4,096 runs in the time of one, and further runs cost it less than further regressions.
ACCELERATOR_SCALE = SamplingScale(
    batch_runs=4096,
    short_batch_runs=4096,
    difference_pilot_runs=1024,
    default_max_runs=2**20,
    max_score_segments=_MIN_SCORE_SEGMENTS,
    score_chunk_count=16,
)


def get_sampling_scale(workers: Sequence[jax.Device]) -> SamplingScale:
    return CPU_SCALE if workers[0].platform == "cpu" else ACCELERATOR_SCALE


def make_batch_size(horizon: int, seeds: int | None, seed: int, scale: SamplingScale) -> SimulationSize:
    """Return the validated size of one batch. If `seeds` is None, `scale` determines its number of runs."""
    size = SimulationSize.from_arguments(horizon, scale.batch_runs if seeds is None else seeds, seed)
    if size.seeds == 1:
        raise InputError("seeds is 1. A standard error needs at least 2.")
    if seeds is None and size.horizon <= _MAX_SHORT_HORIZON:
        return size._replace(seeds=scale.short_batch_runs)
    return size


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `function` of each item, computed on all cores. NumPy releases the GIL, so regressions overlap."""
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        return list(pool.map(function, items))


class FailedRunsError(InputError):
    """Some runs of the request at `request_index` failed numerically."""

    def __init__(self, message: str, request_index: int = 0) -> None:
        super().__init__(message)
        self.request_index = request_index


@dataclass(kw_only=True)
class _PackedRequests(RunBatch):
    """The execution of `parts` in one block. `simulation` is the first part's."""

    parts: list[SimulationRuns]

    def create_block(self, device: jax.Device) -> Block:
        return create_packed_block(self.parts, _choose_varying_inputs(self.simulation), device)


class BatchSampler:
    """Simulates requests on `workers`, so that problems of one shape share a compilation.

    The lanes engine compiles for each block width, so every block has the width of one batch. One kernel serves any
    number of runs, so the kernel engine packs the requests into as few launches as memory allows.
    """

    def __init__(self, size: SimulationSize, workers: list[jax.Device], engine: str | None, bar: ProgressBar) -> None:
        check_engine_name(engine)
        self.size = size
        self.workers = workers
        self.scale = get_sampling_scale(workers)
        self.bar = bar
        self._engine = engine

    def make_simulation(self, problem: Problem, directions: list[HostOrDeviceArray] | None = None) -> Simulation:
        """Return a simulation whose results serve `estimate_derivatives` along `directions`, else `estimate_regret`."""
        horizon = self.size.horizon
        target = Target(self.workers[0].platform)
        setup = SimulationProblem.from_arguments(*problem.components, self.size)
        if directions:
            # Further segments are worth the time of their regressions only if rounds are expensive.
            segment_count = math.sqrt(horizon) if problem.uses_solver() else 0
            segment_count = min(segment_count, _MAX_SCORE_SUMS / len(directions[0]), self.scale.max_score_segments)
            segment_count = max(segment_count, _MIN_SCORE_SEGMENTS)
        elif setup.game.is_finite and not setup.game.n_features:
            segment_count = _CONTROL_SEGMENT_COUNT
            directions = _make_control_directions(setup.environment)
        else:
            return Simulation(*problem.components, self.size, 1, engine=self._engine, target=target)
        environment = ScoredEnvironment.from_setup(setup, directions)
        checkpoints = compute_segment_ends(horizon, int(segment_count))
        return Simulation(
            setup.game, problem.learner, environment, self.size, checkpoints, SCORE_REPORTS, self._engine, target
        )

    def run_requests(self, requests: Sequence[SimulationRuns]) -> list[RunSums]:
        """Return the result arrays of each request. Raise a FailedRunsError if any run fails."""
        results: list[RunSums] = [{} for _ in requests]
        batches: list[RunBatch] = []
        for indices in group_by(range(len(requests)), lambda index: _compute_packing_key(requests[index])):
            pack = [requests[index] for index in indices]
            simulation = pack[0].simulation
            arrays = simulation.allocate_outputs(sum(len(request.runs) for request in pack))
            if simulation.engine.name == "kernel":
                batches += self._make_packed_batches(pack, arrays)
            else:
                batches += self._make_fixed_width_batches(pack[0], arrays)
            first_row = 0
            for index in indices:
                results[index] = _slice_rows(arrays, first_row, len(requests[index].runs))
                first_row += len(requests[index].runs)

        self.extend_progress(sum(len(request.runs) for request in requests))
        run_in_thread_pool(batches, _execute_batch, self.workers, self.bar, wait=False)
        for request_index, arrays in enumerate(results):
            validate_runs(arrays["regret"], request_index)
        return results

    def estimate_regrets(self, problems: Sequence[Problem], runs: range) -> np.ndarray:
        """Return unbiased estimates of the expected regrets, [problems, runs]."""
        results = self.run_requests([SimulationRuns(self.make_simulation(problem), runs) for problem in problems])
        return np.array(map_in_threads(estimate_regret, results))

    def extend_progress(self, run_count: int) -> None:
        """Raise the total of the progress bar, if necessary, to cover `run_count` further runs."""
        self.bar.total = max(self.bar.total, self.bar.n + run_count * self.size.horizon)

    def _make_fixed_width_batches(self, request: SimulationRuns, arrays: RunSums) -> list[RunBatch]:
        """Return the batches that write the results of `request` to `arrays`. The last one may be padded."""
        simulation, runs = request
        block_size = simulation.choose_block_size(self.size.seeds, len(self.workers))
        batches = []
        for first_row in range(0, len(runs), block_size):
            run_indices = runs[first_row] + runs.step * np.arange(block_size, dtype=np.int32)
            batches.append(RunBatch(simulation, run_indices, _slice_rows(arrays, first_row, block_size)))
        return batches

    def _make_packed_batches(self, pack: Sequence[SimulationRuns], arrays: RunSums) -> list[RunBatch]:
        """Return the batches that write the results of the requests in `pack` to consecutive rows of `arrays`."""
        runs = np.concatenate([request.runs for request in pack], dtype=np.int32)
        block_size = pack[0].simulation.choose_block_size(len(runs), len(self.workers))
        batches: list[RunBatch] = []
        for first_row in range(0, len(runs), block_size):
            parts = _slice_requests(pack, first_row, block_size)
            block_runs = runs[first_row : first_row + block_size]
            block_arrays = _slice_rows(arrays, first_row, block_size)
            batches.append(_PackedRequests(parts[0].simulation, block_runs, block_arrays, parts=parts))
        return batches


def _execute_batch(batch: RunBatch, device: jax.Device) -> Generator[int]:
    """Execute `batch` as `RunBatch.execute_rounds` does, and then free its memory on `device`."""
    yield from batch.execute_rounds(device)
    batch.block = None


def _choose_varying_inputs(simulation: Simulation) -> tuple[bool, ...]:
    """Return, for each input of `simulation`, whether it may differ between the runs of a packed block.

    By default all inputs of the game, the learner and the environment may, so one kernel serves every perturbed
    problem. With per-run fields, every run would then need its own copy of all those inputs.
    """
    has_script = bool(simulation.traced.program.script_varies)
    if has_script or any(simulation.is_per_run) or not should_pack(simulation):
        return simulation.is_per_run
    return simulation.mark_case_inputs()


def _compute_packing_key(request: SimulationRuns) -> Hashable:
    """Return a key that is equal for the requests that can share a block."""
    simulation = request.simulation
    program = simulation.traced.program
    if simulation.engine.name != "kernel":
        return object()
    if program.script_varies:  # a block reads the script of one environment
        return simulation
    flagged_inputs = zip(simulation.inputs, _choose_varying_inputs(simulation), strict=True)
    shared_inputs = [array for array, varies in flagged_inputs if not varies]
    return program, compute_digest([simulation.rounds, *shared_inputs])


def _slice_rows(arrays: RunSums, first_row: int, row_count: int) -> RunSums:
    return {name: array[first_row : first_row + row_count] for name, array in arrays.items()}


def _slice_requests(requests: Sequence[SimulationRuns], first_row: int, row_count: int) -> list[SimulationRuns]:
    """Return the parts of `requests` that cover `row_count` of their concatenated runs, from `first_row` on."""
    parts = []
    start = first_row  # relative to the current request
    for simulation, runs in requests:
        if selected_runs := runs[max(start, 0) : max(start + row_count, 0)]:
            parts.append(SimulationRuns(simulation, selected_runs))
        start -= len(runs)
    return parts


def _make_control_directions(environment: Environment) -> list[HostOrDeviceArray]:
    """Return directions whose scores serve as control variates: the entries of a small distribution, or else zero."""
    leaves = get_real_leaves(environment)
    for name, leaf in leaves.items():
        owner = find_distribution_owner(environment, name)
        if owner is not None and owner.is_oblivious and leaf.size <= _MAX_CONTROL_DIRECTIONS:
            return make_unit_directions(environment, name)
    return [np.zeros((1, *leaf.shape)) for leaf in leaves.values()]


def validate_runs(regret: np.ndarray, request_index: int = 0) -> None:
    if failure_count := find_failed_runs(regret).sum():
        message = f"{failure_count} of {len(regret)} runs failed numerically. Run simulate to see which."
        raise FailedRunsError(message, request_index)
