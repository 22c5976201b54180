"""The interface of every engine: it takes the graphs of one run, and advances blocks of runs.

Arrays cross this interface as NumPy arrays, with the runs on the first axis if they differ between runs. The size and
the memory layout of a block are private to the engine.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import jax
import numpy as np

from pmjax.engines.fingerprint import Fingerprint
from pmjax.engines.graph import Flags, Graph, Value

type Arrays = Sequence[np.ndarray]

_MAX_PACKED_ENTRIES = 2**12


@dataclass(frozen=True)
class Program:
    """One run, as graphs over flat lists of arrays, traced with x64 on. Programs that compute the same are equal.

        constants = prepare(*inputs)
        state = start(*constants)
        state = round(*constants, *state, t, run, *script_row)    # for t = 0, 1, ...; t and run are int32
        snapshot(*constants, *state)                              # at each checkpoint
        totals(*constants, *state)                                # at the end

    The *script* is the arrays that stream in from the host with a row for each round, such as a replayed log.
    """

    prepare: Graph = field(compare=False)
    start: Graph = field(compare=False)
    round: Graph = field(compare=False)
    snapshot: Graph = field(compare=False)
    totals: Graph = field(compare=False)
    inputs_vary: tuple[bool, ...]  # for each input, whether it differs between runs
    script_varies: tuple[bool, ...]  # the same for each array of the script
    fingerprint: Fingerprint = field(init=False)

    def __post_init__(self) -> None:
        graphs = self.prepare, self.start, self.round, self.snapshot, self.totals
        object.__setattr__(self, "fingerprint", Fingerprint.from_graphs(*graphs))

    @property
    def script_inputs(self) -> list[Value]:
        """The inputs of `round` that hold the script's row."""
        return self.round.inputs[len(self.round.inputs) - len(self.script_varies) :]

    @property
    def input_entry_count(self) -> int:
        """The number of entries in one run's inputs."""
        return sum(value.aval.size for value in self.prepare.inputs)

    @cached_property
    def divergent_branch_count(self) -> int:
        """The number of `cond` nodes in the round whose branch can differ between runs."""
        constant_flags = self.prepare.find_dependent_outputs(self.inputs_vary)
        return self.round.count_dependent_branches(
            [*constant_flags, *self.state_varies, False, True, *self.script_varies]
        )

    @cached_property
    def state_varies(self) -> Flags:
        """For each array of the state, whether it differs between runs in some round."""
        constant_flags = self.prepare.find_dependent_outputs(self.inputs_vary)
        state_flags = self.start.find_dependent_outputs(constant_flags)
        while True:
            round_flags = self.round.find_dependent_outputs(
                [*constant_flags, *state_flags, False, True, *self.script_varies]
            )
            next_flags = [old or new for old, new in zip(state_flags, round_flags, strict=True)]
            if next_flags == state_flags:
                return state_flags
            state_flags = next_flags


class Block(ABC):
    """The state of some runs of a program on one device. A block is not thread-safe."""

    max_segments: int
    """The maximum number of segments in one call of `advance`."""

    max_rounds: int
    """The maximum number of rounds in one call of `advance`."""

    @abstractmethod
    def advance(self, boundaries: np.ndarray, script: Arrays) -> Arrays:
        """Run rounds `boundaries[0]` to `boundaries[-1] - 1`, blocking. The split into calls changes no result.

        Args:
            boundaries: increasing round numbers. A segment is the rounds from one boundary to the next.
            script: the rows for those rounds: [rounds, ...] each, or [runs, rounds, ...] if it differs between runs.

        Returns:
            The snapshot after each segment: [runs, segments, ...] for each output of the program's `snapshot`.
        """

    @abstractmethod
    def get_totals(self) -> Arrays:
        """Return [runs, ...] for each output of the program's `totals`. Call `advance` at least once first."""

    @abstractmethod
    def get_state(self) -> Arrays:
        """Return [runs, ...] for each array of the state. Any selection of its rows can resume in another block."""


class Engine(ABC):
    """Executes many runs of a program on a device. Equal programs share their compilations."""

    name: ClassVar[str]

    @abstractmethod
    def choose_block_size(self, program: Program, run_count: int, worker_count: int, platform: str) -> int:
        """Return the runs per block that spread `run_count` runs evenly over the workers."""

    def get_padded_width(self, program: Program, run_count: int, platform: str) -> int:
        """Return the width that `create_block` gives a block of `run_count` runs by default."""
        return run_count

    def should_pack(self, program: Program, packed_program: Program, platform: str) -> bool:
        """Return whether `packed_program`, whose inputs differ between runs, is about as fast as `program`."""
        return program.input_entry_count <= _MAX_PACKED_ENTRIES

    @abstractmethod
    def choose_sweep_block_size(self, program: Program, is_packed: bool, platform: str) -> int:
        """Return the runs per block for any number of runs. With `is_packed`, several cases can fill a block."""

    @abstractmethod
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
        """Return a block of runs on `device`.

        Args:
            program: what each run computes.
            inputs: the program's inputs. One that differs between runs has the rows that `input_rows` indexes.
            runs: int32 [runs], the run numbers.
            device: where the block is kept and advanced.
            state: rows of `Block.get_state`, all of one round, to resume from, or None to start at round 0.
            width: at least `len(runs)`. A run has the same bits in all blocks of one `width`, whatever their other
                runs. With None, the engine chooses.
            input_rows: [runs], the row of the inputs that each run reads. With None, each run has its own row.
        """


def select_rows(arrays: Arrays, flags: Sequence[bool], rows: np.ndarray) -> Arrays:
    """Return `arrays`, with each one that `flags` marks as differing between runs indexed by `rows`."""
    return [array[rows] if varies else array for array, varies in zip(arrays, flags, strict=True)]


def balance_block_size(run_count: int, worker_count: int, max_size: int) -> int:
    """Return the block size, at most `max_size`, that gives each worker the same, smallest number of blocks."""
    blocks_per_worker = math.ceil(run_count / (worker_count * max_size))
    return math.ceil(run_count / (worker_count * blocks_per_worker))
