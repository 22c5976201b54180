"""Packs: the units, of one case or of several, that are computed together in one block."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from pmjax.engines.interface import Block
from pmjax.results.cases import group_by
from pmjax.results.result import find_failed_runs
from pmjax.results.sweep_directory import UnitCheckpoint, encode_unit
from pmjax.run.packing import SimulationRuns, create_packed_block
from pmjax.run.simulation import RunBatch
from pmjax.sweeps.units import Unit
from pmjax.util.errors import InputError

type Pack = list[Unit]
"""Units with one `packing_key` and one `t`, and at most `block_size` runs in all."""

_MAX_INTERLEAVED_PROGRAMS = 16  # fewer than the engines keep in memory
_STATE_PREFIX = ".state/"


def pack_units(units: Iterable[Unit]) -> list[Pack]:
    """Return the unfinished `units` in packs, in the order in which to start them.

    The first packs of several programs come before their other packs, so that the workers compile different programs
    at the same time rather than wait for one.
    """
    unfinished_units = [unit for unit in units if unit.remaining_rounds]
    groups = group_by(unfinished_units, lambda unit: (unit.job.packing_key, unit.t))
    packs = [pack for group in groups for pack in _fill_packs(group)]
    packs_by_program = group_by(packs, lambda pack: (pack[0].job.program_digest, pack[0].job.block_size))
    ordered_packs = []
    for window in itertools.batched(packs_by_program, _MAX_INTERLEAVED_PROGRAMS, strict=False):
        ordered_packs += [program_packs[0] for program_packs in window]
        ordered_packs += [pack for program_packs in window for pack in program_packs[1:]]
    return ordered_packs


def _fill_packs(units: Sequence[Unit]) -> Iterator[Pack]:
    """Yield packs of compatible `units`. A unit that has not started is split wherever a block is full."""
    block_size = units[0].job.block_size
    pack: Pack = []
    free_count = block_size
    for unit in units:
        runs = unit.runs
        while runs:
            required_count = len(runs) if unit.t else 1
            if free_count < required_count:
                yield pack
                pack = []
                free_count = block_size
            pack.append(unit._replace(runs=runs[:free_count]))
            runs = runs[free_count:]
            free_count -= len(pack[-1].runs)
    yield pack


@dataclass(kw_only=True)
class PackedBatch(RunBatch):
    """The execution of a pack. `simulation` is that of its first unit, and `arrays` has the rows of all its units."""

    pack: Pack

    @classmethod
    def from_checkpoints(cls, pack: Pack, checkpoints: Sequence[UnitCheckpoint | None]) -> PackedBatch:
        """Return the batch of `pack`, given each unit's stored checkpoint if the units have started."""
        simulation = pack[0].job.simulation
        runs = np.concatenate([np.array(unit.runs, np.int32) for unit in pack])
        batch = cls(simulation, runs, simulation.allocate_outputs(len(runs)), pack=pack)
        if not pack[0].t:
            return batch

        saved = [checkpoint for checkpoint in checkpoints if checkpoint is not None]
        if len(saved) < len(pack) or len({checkpoint.t for checkpoint in saved}) > 1:
            raise InputError("A unit's file changed while the sweep was running. Run the same sweep again to resume.")

        def concatenate_units(name: str) -> np.ndarray:
            return np.concatenate([checkpoint.arrays[name] for checkpoint in saved])

        state_names = [f"{_STATE_PREFIX}{index}" for index in range(len(simulation.traced.program.start.outputs))]
        batch.t = saved[0].t
        batch.arrays = {name: concatenate_units(name) for name in batch.arrays}
        batch.saved_state = list(map(concatenate_units, state_names))
        return batch

    def create_block(self, device: jax.Device) -> Block:
        job = self.pack[0].job
        parts = [SimulationRuns(unit.job.simulation, unit.runs) for unit in self.pack]
        return create_packed_block(parts, job.inputs_vary, device, self.saved_state, job.block_size)

    def encode_units(self) -> list[bytes]:
        """Return the content of each unit's file, with its rows of the results and of the state."""
        state = {f"{_STATE_PREFIX}{index}": array for index, array in enumerate(self.get_state())}
        contents = []
        first_row = 0
        for unit in self.pack:
            rows = slice(first_row, first_row + len(unit.runs))
            arrays = {name: array[rows] for name, array in (self.arrays | state).items()}
            arrays |= unit.job.simulation.select_per_run_fields(np.array(unit.runs))
            failed = np.flatnonzero(find_failed_runs(arrays["regret"])).tolist()
            contents.append(encode_unit(unit.name, UnitCheckpoint(self.t, len(unit.runs), failed, arrays)))
            first_row = rows.stop
        return contents
