"""Execution of the runs of several simulations with one program in one block, for sweeps and for gradients."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import jax
import numpy as np

from pmjax.engines.interface import Arrays, Block, Program
from pmjax.run.simulation import Simulation


class SimulationRuns(NamedTuple):
    """Some run indices of a simulation."""

    simulation: Simulation
    runs: range


@lru_cache(maxsize=128)
def make_block_program(program: Program, inputs_vary: tuple[bool, ...]) -> Program:
    """Return `program` with a run axis on the inputs that `inputs_vary` flags."""
    return program if inputs_vary == program.inputs_vary else replace(program, inputs_vary=inputs_vary)


def should_pack(simulation: Simulation) -> bool:
    """Return whether the runs of `simulation` should share blocks with runs that have other inputs."""
    program = simulation.traced.program
    if program.fingerprint.opaque_parameters:  # a callback that receives shared values need not support a run axis
        return False
    packed_program = make_block_program(program, simulation.mark_case_inputs())
    return simulation.engine.should_pack(program, packed_program, simulation.platform)


def create_packed_block(
    parts: Sequence[SimulationRuns],
    inputs_vary: tuple[bool, ...],
    device: jax.Device,
    state: Arrays | None = None,
    width: int | None = None,
) -> Block:
    """Return a block with the runs of all `parts`, in order. `state` and `width` are as in `Engine.create_block`.

    The simulations must have equal programs, and equal values of the inputs that `inputs_vary` does not flag.
    """
    tables = []
    input_rows = []
    row_count = 0
    for simulation, runs in parts:
        # Without per-run fields, all runs of a simulation read one row of the inputs.
        row_runs = np.array(runs if any(simulation.is_per_run) else runs[:1])
        tables.append(_expand_inputs(simulation, row_runs))
        input_rows.append(row_count + np.arange(len(runs)) % len(row_runs))
        row_count += len(row_runs)

    first = parts[0].simulation
    columns = zip(first.inputs, zip(*tables, strict=True), inputs_vary, strict=True)
    inputs = [np.concatenate(column) if varies else shared for shared, column, varies in columns]
    all_runs = np.concatenate([part.runs for part in parts], dtype=np.int32)
    program = make_block_program(first.traced.program, inputs_vary)
    return first.engine.create_block(program, inputs, all_runs, device, state, width, np.concatenate(input_rows))


def _expand_inputs(simulation: Simulation, runs: np.ndarray) -> list[np.ndarray]:
    """Return each input with a row for each of `runs`, also if all runs share it."""
    leaves = zip(simulation.select_inputs(runs), simulation.is_per_run, strict=True)
    return [leaf if is_per_run else np.broadcast_to(leaf, (len(runs), *leaf.shape)) for leaf, is_per_run in leaves]
