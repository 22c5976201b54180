"""The lanes engine: XLA compiles a program's loop over rounds for a block of runs on the last axis."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from pmjax.engines.executables import compile_cached
from pmjax.engines.fingerprint import from_raw_array, to_raw_array
from pmjax.engines.graph import Graph, Value
from pmjax.engines.interface import Arrays, Block, Engine, Program, balance_block_size, select_rows
from pmjax.engines.lanes.interpreter import LanesInterpreter, wrap_batched
from pmjax.engines.lanes.rules import BatchedArray, broadcast_runs
from pmjax.util.jax_compat import get_compile_settings
from pmjax.util.keyed_lock import KeyedLock

_MIN_SEGMENTS = 32  # the bounds on the number of snapshots that one call can return
_MAX_SEGMENTS = 2**12
_MAX_SNAPSHOT_BYTES = 2**18  # in one call
_MAX_CPU_BLOCK_RUNS = 512
_MAX_CPU_BLOCK_BYTES = 3 * 2**17  # a block's state stays in the core's cache
_MAX_GPU_BLOCK_BYTES = 2**27
_MAX_SHARED_SCRIPT_BYTES = 2**20  # in one call
_MAX_PER_RUN_SCRIPT_BYTES = 2**13  # in one call, for each run
_MAX_PACKED_CPU_ENTRIES = 2**10  # of one run's inputs; with more, a round without a solver is faster unpacked
_PACKED_CPU_RUNS = 128
_UNPACKED_CPU_RUNS = 64
_SWEEP_GPU_RUNS = 2**14
_MAX_SOLVER_WIDTH = 128
_MAX_BATCHED_SOLVER_BYTES = 2**17  # of a run's state; above it, one run's matrix products fill the vector lanes
_MIN_SOLVER_BLOCK_RUNS = 32  # with fewer, a block spends most of its time on padding

_COMPILE_LOCKS = KeyedLock()


class LanesEngine(Engine):
    name = "lanes"

    def choose_block_size(self, program: Program, run_count: int, worker_count: int, platform: str) -> int:
        solver_width = _get_solver_width(program, platform)
        if solver_width:
            useful_workers = max(1, run_count // min(_MIN_SOLVER_BLOCK_RUNS, solver_width))
            return balance_block_size(run_count, min(worker_count, useful_workers), solver_width)
        size = balance_block_size(run_count, worker_count, _get_max_block_size(program, platform))
        # Round up to a SIMD width: 1, 2, 4 or a multiple of 8.
        if size <= 2:
            return size
        return 4 if size <= 4 else 8 * math.ceil(size / 8)

    def get_padded_width(self, program: Program, run_count: int, platform: str) -> int:
        return max(run_count, _get_solver_width(program, platform) or 0)

    def should_pack(self, program: Program, packed_program: Program, platform: str) -> bool:
        if packed_program.divergent_branch_count > program.divergent_branch_count:
            return False  # both branches of such a `cond` run in every round, however rare one is
        if platform == "cpu" and not _get_solver_width(program, platform):
            return program.input_entry_count <= _MAX_PACKED_CPU_ENTRIES
        return super().should_pack(program, packed_program, platform)

    def choose_sweep_block_size(self, program: Program, is_packed: bool, platform: str) -> int:
        if platform != "cpu":
            return self.choose_block_size(program, _SWEEP_GPU_RUNS, 1, platform)
        run_count = _PACKED_CPU_RUNS if is_packed else _UNPACKED_CPU_RUNS
        return _get_solver_width(program, platform) or self.choose_block_size(program, run_count, 1, platform)

    def create_block(
        self,
        program: Program,
        inputs: Arrays,
        runs: np.ndarray,
        device: jax.Device,
        state: Arrays | None = None,
        width: int | None = None,
        input_rows: np.ndarray | None = None,
    ) -> Block:
        if input_rows is not None:
            inputs = select_rows(inputs, program.inputs_vary, input_rows)
        width = width or self.get_padded_width(program, len(runs), device.platform)
        return _LanesBlock(program, inputs, runs, width, device, state)


def _get_max_block_size(program: Program, platform: str) -> int:
    bytes_per_run = _count_bytes(program.start.outputs)
    if platform == "cpu":
        return max(8, min(_MAX_CPU_BLOCK_RUNS, _MAX_CPU_BLOCK_BYTES // bytes_per_run))
    bytes_per_run += _get_max_rounds(program) * _count_script_bytes(program, per_run=True)
    return max(8, _MAX_GPU_BLOCK_BYTES // bytes_per_run)


@lru_cache(maxsize=128)
def _get_solver_width(program: Program, platform: str) -> int | None:
    """Return the width of every CPU block of a program with a solver, or None for any other program or platform.

    A solver takes far longer to compile than padding takes to run, because padding skips the solver's steps.
    """
    if platform != "cpu" or not _has_solver(program.round):
        return None
    if _count_bytes(program.start.outputs) > _MAX_BATCHED_SOLVER_BYTES:
        return 1
    return min(_MAX_SOLVER_WIDTH, _get_max_block_size(program, platform) // 8 * 8)


def _has_solver(graph: Graph) -> bool:
    """Return whether `graph` has, at any depth, a `while_rarely` loop that iterates in float64."""
    for node in graph.nodes:
        if node.is_rare_loop and any(value.aval.dtype == np.float64 for value in node.outputs):
            return True
    return any(_has_solver(subgraph) for node in graph.nodes for subgraph in node.graphs)


class _LanesBlock(Block):
    """A block of `width` lanes. Those beyond the runs hold copies of them, which are never returned."""

    @jax.enable_x64(True)
    def __init__(
        self, program: Program, inputs: Arrays, runs: np.ndarray, width: int, device: jax.Device, state: Arrays | None
    ) -> None:
        with _COMPILE_LOCKS.acquire(program):  # threads that need the same program wait for one compilation
            self._executables = _compile_program(program, width, device, get_compile_settings())
        self.max_rounds = _get_max_rounds(program)
        self.max_segments = _get_max_segments(program, width)
        self._script_varies = program.script_varies
        self._state_varies = program.state_varies
        self._run_count = len(runs)
        self._rows = np.arange(width) % len(runs)
        self._inputs = jax.device_put(self._move_to_lanes(inputs, program.inputs_vary), device)
        self._runs = jax.device_put(runs[self._rows], device)
        self._is_used = jax.device_put(np.arange(width) < len(runs), device)
        if state is None:
            self._state = self._executables.start(self._inputs)
        else:
            arrays = []
            for array, value, varies in zip(state, program.start.outputs, program.state_varies, strict=True):
                raw = np.moveaxis(array[self._rows], 0, value.aval.ndim) if varies else array[0, ...]
                arrays.append(from_raw_array(raw, value.aval.dtype))
            self._state = jax.device_put(arrays, device)

    @jax.enable_x64(True)
    def advance(self, boundaries: np.ndarray, script: Arrays) -> Arrays:
        # The executable has fixed shapes, so the call is padded with empty segments and unused script rows.
        padded_boundaries = np.full(self.max_segments + 1, boundaries[-1], np.int32)
        padded_boundaries[: len(boundaries)] = boundaries
        padded_script = [
            np.pad(array, [(0, self.max_rounds - len(array))] + [(0, 0)] * (array.ndim - 1))
            for array in self._move_to_lanes(script, self._script_varies)
        ]
        self._state, snapshots, self._totals = self._executables.advance(
            self._inputs, self._state, self._runs, self._is_used, padded_boundaries, padded_script
        )
        return [self._move_to_rows(np.asarray(array)[: len(boundaries) - 1]) for array in snapshots]

    def get_totals(self) -> Arrays:
        return [self._move_to_rows(np.asarray(array)) for array in self._totals]

    def get_state(self) -> Arrays:
        arrays = []
        for array, varies in zip(self._state, self._state_varies, strict=True):
            raw = to_raw_array(array)  # the data of a PRNG key is on further trailing axes
            if varies:
                arrays.append(self._move_to_rows(raw, array.ndim - 1))
            else:
                arrays.append(np.broadcast_to(raw, (self._run_count, *raw.shape)))
        return arrays

    def _move_to_lanes(self, arrays: Arrays, flags: Sequence[bool]) -> list[np.ndarray]:
        """Return `arrays` with each flagged one, [runs, ...], as [..., lanes]."""
        flagged_arrays = zip(arrays, flags, strict=True)
        return [np.moveaxis(array[self._rows], 0, -1) if varies else array for array, varies in flagged_arrays]

    def _move_to_rows(self, array: np.ndarray, lane_axis: int = -1) -> np.ndarray:
        """Return `array` as [runs, ...], without the padding."""
        return np.moveaxis(array, lane_axis, 0)[: self._run_count]


def _get_max_rounds(program: Program) -> int:
    """Return the number of rounds whose script rows fit in one call of `advance`."""
    if not program.script_varies:  # the program has no per-round inputs
        return 2**31 - 1
    shared_bytes = _count_script_bytes(program, per_run=False)
    per_run_bytes = _count_script_bytes(program, per_run=True)
    max_rounds = min(
        2**10 if per_run_bytes else 2**14,
        _MAX_PER_RUN_SCRIPT_BYTES // max(per_run_bytes, 1),
        _MAX_SHARED_SCRIPT_BYTES // max(shared_bytes, 1),
    )
    return max(16, max_rounds)


def _get_max_segments(program: Program, width: int) -> int:
    """Return the number of snapshots that one call of `advance` can return for a block of `width` lanes."""
    snapshot_bytes = width * max(1, _count_bytes(program.snapshot.outputs))
    return min(_MAX_SEGMENTS, max(_MIN_SEGMENTS, _MAX_SNAPSHOT_BYTES // snapshot_bytes))


def _count_bytes(values: Sequence[Value]) -> int:
    return sum(value.aval.size * value.aval.dtype.itemsize for value in values)


def _count_script_bytes(program: Program, per_run: bool) -> int:
    """Return the bytes of one round's script row: one run's own arrays if `per_run`, else those that all runs share."""
    flagged_inputs = zip(program.script_inputs, program.script_varies, strict=True)
    return _count_bytes([value for value, varies in flagged_inputs if varies == per_run])


class _Executables(NamedTuple):
    start: jax.stages.Compiled
    advance: jax.stages.Compiled


# A compiled solver holds about 1,000 memory mappings, and XLA crashes at Linux's limit of 65,530.
@lru_cache(maxsize=32)
def _compile_program(program: Program, run_count: int, device: jax.Device, compile_settings: object) -> _Executables:
    """Compile `program` for blocks of `run_count` runs. `compile_settings` serves only as part of the cache key.

    The segment boundaries are an argument of the executable, so a new horizon or new checkpoints compile nothing.
    """
    interpreter = LanesInterpreter(run_count, device.platform == "cpu")
    state_varies = program.state_varies
    max_segments = _get_max_segments(program, run_count)

    def start(inputs: list[Array]) -> list[Array]:
        constants = interpreter.evaluate(program.prepare, wrap_batched(inputs, program.inputs_vary))
        return interpreter.unwrap_batched(interpreter.evaluate(program.start, constants), state_varies)

    def advance(
        inputs: list[Array], state: list[Array], runs: Array, is_used: Array, boundaries: Array, script: list[Array]
    ) -> tuple[list[Array], ...]:
        constants = interpreter.evaluate(program.prepare, wrap_batched(inputs, program.inputs_vary))

        def run_round(t: Array, state: list[Array]) -> list[Array]:
            script_row = wrap_batched([array[t - boundaries[0]] for array in script], program.script_varies)
            round_inputs = [*constants, *wrap_batched(state, state_varies), t, BatchedArray(runs), *script_row]
            next_state = replace(interpreter, is_used=is_used).evaluate(program.round, round_inputs)
            return interpreter.unwrap_batched(next_state, state_varies)

        def evaluate_on_state(graph: Graph, state: list[Array]) -> list[Array]:
            outputs = interpreter.evaluate(graph, constants + wrap_batched(state, state_varies))
            return [broadcast_runs(output, run_count) for output in outputs]

        def run_segment(index: Array, carry: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
            state, snapshots = carry
            state = lax.fori_loop(boundaries[index], boundaries[index + 1], run_round, state)
            pairs = zip(snapshots, evaluate_on_state(program.snapshot, state), strict=True)
            return state, [lax.dynamic_update_index_in_dim(rows, row, index, 0) for rows, row in pairs]

        snapshot_types = get_types(program.snapshot.outputs, [True] * len(program.snapshot.outputs), max_segments)
        snapshots = [lax.full(array_type.shape, 0, array_type.dtype) for array_type in snapshot_types]
        segment_count = (boundaries < boundaries[-1]).sum(dtype=np.int32)  # without the padding
        state, snapshots = lax.fori_loop(np.int32(0), segment_count, run_segment, (state, snapshots))
        return state, snapshots, evaluate_on_state(program.totals, state)

    sharding = jax.sharding.make_single_device_sharding(device)

    def get_types(values: Sequence[Value], flags: Sequence[bool], *leading_shape: int) -> list[jax.ShapeDtypeStruct]:
        types = []
        for value, varies in zip(values, flags, strict=True):
            run_shape = (run_count,) if varies else ()
            shape = leading_shape + value.aval.shape + run_shape
            types.append(jax.ShapeDtypeStruct(shape, value.aval.dtype, sharding=sharding))
        return types

    input_types = get_types(program.prepare.inputs, program.inputs_vary)
    advance_types = (
        input_types,
        get_types(program.start.outputs, state_varies),
        jax.ShapeDtypeStruct((run_count,), np.int32, sharding=sharding),
        jax.ShapeDtypeStruct((run_count,), np.bool, sharding=sharding),
        jax.ShapeDtypeStruct((max_segments + 1,), np.int32, sharding=sharding),
        get_types(program.script_inputs, program.script_varies, _get_max_rounds(program)),
    )

    def compile_function(function: Callable[..., Any], *types: Any, keep_unused: bool = False) -> jax.stages.Compiled:
        variant = function.__name__, run_count, program.inputs_vary, program.script_varies
        jitted = jax.jit(function, keep_unused=keep_unused)
        return compile_cached(lambda: jitted.lower(*types), program.fingerprint, variant, device)

    # `start` keeps its unused inputs, because they determine its device.
    return _Executables(
        compile_function(start, input_types, keep_unused=True), compile_function(advance, *advance_types)
    )
