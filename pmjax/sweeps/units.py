"""A case's job, and its units: the ranges of runs that are stored in one file each."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from pmjax.results.sweep_directory import format_unit_name
from pmjax.run.packing import make_block_program, should_pack
from pmjax.run.simulation import Simulation
from pmjax.run.user_code_digests import compute_script_digest
from pmjax.sweeps.identity import compute_input_digests, compute_program_digest
from pmjax.util.digest import compute_digest

_MAX_BLOCK_BYTES = 2**27  # of results, which are written again whenever the block is saved
_MAX_DIGESTED_RUNS = 256


@dataclass(frozen=True, eq=False)
class Job:
    """A case's simulation, with the layout of the blocks that compute it.

    `block_size` and `inputs_vary` can change rounding, so they depend only on the case's program: not on the workers,
    the number of seeds or the other cases.

    Attributes:
        inputs_vary: for each of `simulation.inputs`, whether a block has a copy for each run. Cases that differ only
            in such inputs can share a block.
        digests: those of `compute_input_digests`, which are the same on every machine.
        array_digests: one for each array in `simulation.inputs`.
    """

    simulation: Simulation
    block_size: int
    inputs_vary: tuple[bool, ...]
    digests: dict[str, str]
    array_digests: list[str]
    program_digest: str
    script_digest: str

    @classmethod
    def from_simulation(cls, simulation: Simulation, block_size: int | None, script_digests: dict[Any, str]) -> Self:
        """Return the job of `simulation`.

        Args:
            block_size: the study's `block`. If it is given, a block holds the runs of one case only.
            script_digests: a cache for the environments that cases share.
        """
        program = simulation.traced.program
        is_packed = block_size is None and should_pack(simulation)
        inputs_vary = simulation.mark_case_inputs() if is_packed else simulation.is_per_run
        if block_size is None:
            block_program = make_block_program(program, inputs_vary)
            default_size = simulation.engine.choose_sweep_block_size(block_program, is_packed, simulation.platform)
            block_size = min(default_size, max(1, _MAX_BLOCK_BYTES // simulation.bytes_per_run))
        simulation.check_memory(block_size, "Set a smaller 'block'.")

        environment = simulation.setup.environment
        run_count = min(block_size, _MAX_DIGESTED_RUNS)
        cache_key = id(environment), simulation.horizon, run_count
        if cache_key not in script_digests:
            script_digests[cache_key] = compute_script_digest(environment, simulation.horizon, run_count)
        script_digest = script_digests[cache_key]
        digests = compute_input_digests(simulation, block_size, inputs_vary, script_digest)
        array_digests = [compute_digest([array]) for array in simulation.inputs]
        program_digest = compute_program_digest(simulation)
        return cls(simulation, block_size, inputs_vary, digests, array_digests, program_digest, script_digest)

    @cached_property
    def key(self) -> str:
        """A digest of all that determines the numbers of the job's units."""
        return compute_digest([self.digests, self.array_digests])

    @cached_property
    def packing_key(self) -> str:
        """A digest of all that the runs of a block have in common. Jobs with equal ones can share a block."""
        flagged_digests = zip(self.array_digests, self.inputs_vary, strict=True)
        shared_inputs = [digest for digest, varies in flagged_digests if not varies]
        # `script_digest` covers only the first runs of a script that differs between runs.
        has_per_run_script = any(self.simulation.traced.program.script_varies)
        script = self.digests["environment"] if has_per_run_script else self.script_digest
        return compute_digest([self.digests["program"], self.digests["schedule"], shared_inputs, script])

    def describe_storage(self) -> dict[str, Any]:
        """Return the job's entry in the manifest."""
        arrays = {
            name: [list(shape), dtype.str] for name, (shape, dtype) in self.simulation.get_result_layout().items()
        }
        layout = {"key": self.key, "block": self.block_size, "rounds": self.simulation.rounds, "arrays": arrays}
        return layout | {"digests": self.digests, "inputs": self.array_digests}


class Unit(NamedTuple):
    """The consecutive `runs` of a job, of which `t` rounds are stored."""

    job: Job
    runs: range
    t: int = 0

    @property
    def name(self) -> str:
        return format_unit_name(self.job.key, self.runs.start)

    @property
    def remaining_rounds(self) -> int:
        """The rounds that are not stored yet, summed over the runs."""
        return (self.job.simulation.horizon - self.t) * len(self.runs)
