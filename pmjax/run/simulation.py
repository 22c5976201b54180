"""A validated simulation, and the execution of its batches of runs on a device."""

import math
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pmjax.core.accumulators import Recorder
from pmjax.core.environment import Environment
from pmjax.core.learner import Learner
from pmjax.core.padding import pad_learner
from pmjax.core.per_run import flatten_per_run
from pmjax.core.specialization import setup_learner
from pmjax.engines.choice import LOCAL_CPU, Target, choose_engine
from pmjax.engines.interface import Arrays, Block, Engine
from pmjax.engines.tracing import use_default_jax_config
from pmjax.games.base import AnyGame
from pmjax.results.result import PER_RUN_PREFIX, Result
from pmjax.run.problem import (
    SimulationProblem,
    SimulationSize,
    check_not_traced,
    check_result_size,
    compute_checkpoint_rounds,
)
from pmjax.run.programs import TracedSimulation, trace_simulation
from pmjax.run.user_code_digests import identify_user_code
from pmjax.util.errors import InputError

_MAX_UNPADDED_RUNS = 32
_MIN_UNPADDED_HORIZON_PER_RUN = 50_000
_TARGET_CALL_SECONDS = 0.1  # short enough for the progress bar and Ctrl-C, long enough to amortise a call's overhead
_MAX_CALL_GROWTH = 8  # the largest factor by which `rounds_per_call` increases at once


class Simulation:
    """The validated arguments of `simulate`. Construction traces the round, but compiles and allocates nothing.

    Args:
        pad: whether to pad the learner's data, so that games of one size share a few programs.
        optional_record: quantities that are recorded if the run has them.
        run_count: the number of runs whose results must fit in memory. By default, all.

    Attributes:
        rounds: the checkpoints.
        inputs: the leaves of the round loop's `RunInputs`.
        is_per_run: for each of `inputs`, whether it has a leading run axis.
        composition, code: as in `Result`.
    """

    @use_default_jax_config()
    def __init__(
        self,
        game: AnyGame,
        learner: Learner,
        environment: Environment,
        size: SimulationSize,
        checkpoints: int | str | Sequence[int] | np.ndarray | None = None,
        record: str | Sequence[str] = (),
        engine: str | None = None,
        target: Target = LOCAL_CPU,
        pad: bool = False,
        optional_record: tuple[str, ...] = (),
        run_count: int | None = None,
    ) -> None:
        check_not_traced(game, learner, environment)
        self.setup = SimulationProblem.from_arguments(game, learner, environment, size)
        self.platform = target.platform
        self.horizon = size.horizon
        self.seeds = size.seeds
        run_count = run_count or size.seeds
        self.rounds = compute_checkpoint_rounds(checkpoints, size.horizon, run_count)
        names = {record} if isinstance(record, str) else set(record)
        if "symbol" in names:  # each action numbers its symbols separately
            names.add("action")
        self.record = tuple(sorted(names))
        self._recorder = Recorder(self.record, optional_record)
        data = setup_learner(self.setup.specialized_learner, self.setup.game, size.horizon)
        inputs = self.setup.build_inputs(data)
        if pad:
            padded_learner, padded_data = pad_learner(inputs.learner, data, self.setup.game, self.record)
            inputs = inputs._replace(learner=padded_learner, data=padded_data)
        leaves, self.is_per_run, self._input_structure = flatten_per_run(inputs)
        self.inputs = list(map(np.array, leaves))
        check_result_size(run_count * self.bytes_per_run)
        self.engine: Engine = choose_engine(engine, self.traced.program, target)
        self.rounds_per_call = 16
        self.code = identify_user_code(self.setup, data, self.traced.user_code)
        player_label = self.setup.specialized_learner.label
        self.composition = None if player_label == learner.label else player_label

    @cached_property
    @use_default_jax_config()
    def traced(self) -> TracedSimulation:
        inputs = jax.tree.unflatten(self._input_structure, self.select_inputs(0))
        script = self.setup.environment.script(0, 1, np.arange(1))
        return trace_simulation(inputs, self.is_per_run, self._recorder, script)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the traced program, which another process traces for itself."""
        return {name: value for name, value in vars(self).items() if name != "traced"}

    def select_inputs(self, runs: int | np.ndarray) -> list[np.ndarray]:
        """Return `inputs` with the per-run leaves indexed by `runs`. Indices that pad a block wrap around."""
        leaves = zip(self.inputs, self.is_per_run, strict=True)
        return [leaf[runs % len(leaf)] if is_per_run else leaf for leaf, is_per_run in leaves]

    def mark_case_inputs(self) -> tuple[bool, ...]:
        """Return, for each of `inputs`, whether it belongs to the game, the learner or the environment."""
        shared_flags = False, False  # the horizon and the key, which are the last leaves of `RunInputs`
        return (True,) * (len(self.inputs) - len(shared_flags)) + shared_flags

    def choose_block_size(self, run_count: int, worker_count: int) -> int:
        """Return the number of runs that the engine executes together."""
        return self.engine.choose_block_size(self.traced.program, run_count, worker_count, self.platform)

    def choose_block_width(self, run_count: int) -> int:
        """Return the width, including padding, of a block of `run_count` runs.

        An engine may pad blocks to one width, so that a new number of seeds needs no compilation. For a solver that
        makes a single run about eight times slower, so a few long runs get their own width.
        """
        if run_count <= _MAX_UNPADDED_RUNS and self.horizon >= run_count * _MIN_UNPADDED_HORIZON_PER_RUN:
            return run_count
        return self.engine.get_padded_width(self.traced.program, run_count, self.platform)

    def get_result_layout(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """Return the shape and dtype of each of one run's results. Raise an InputError if one cannot be stored."""
        layout = {PER_RUN_PREFIX + name: (x.shape[1:], x.dtype) for name, x in self.setup.get_per_run_fields().items()}
        outputs = {}
        for shapes, leading_shape in (self.traced.snapshot, self.rounds.shape), (self.traced.totals, ()):
            for name, output in shapes.items():
                if not isinstance(name, str) or not name or name in layout:
                    raise InputError(
                        f"A report or total is called {name!r}. Its name must be a non-empty string, other than "
                        f"{PER_RUN_PREFIX!r} followed by the name of a per_run field."
                    )
                outputs[name] = (*leading_shape, *output.shape), _get_storage_dtype(name, output.dtype)
        return outputs | layout

    @cached_property
    def bytes_per_run(self) -> int:
        """The size of one run's results."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.get_result_layout().values())

    def check_memory(self, run_count: int, remedy: str) -> None:
        """Raise an error that ends with `remedy` if the results of `run_count` runs exceed `MAX_RESULT_MIB`."""
        check_result_size(run_count * self.bytes_per_run, remedy)

    def allocate_results(self, runs: np.ndarray) -> dict[str, np.ndarray]:
        """Return the result arrays of the run indices `runs`: zeros, apart from the values of the per-run fields."""
        return self.allocate_outputs(len(runs)) | self.select_per_run_fields(runs)

    def allocate_outputs(self, run_count: int) -> dict[str, np.ndarray]:
        """Return zeros, [run_count, ...], for each result that the program computes."""
        layout = self.get_result_layout()
        names = [*self.traced.snapshot, *self.traced.totals]
        return {name: np.zeros((run_count, *layout[name][0]), layout[name][1]) for name in names}

    def select_per_run_fields(self, runs: np.ndarray) -> dict[str, np.ndarray]:
        """Return the values of the per-run fields at the run indices `runs`, under their names as results."""
        fields = self.setup.get_per_run_fields()
        return {PER_RUN_PREFIX + name: np.asarray(x)[runs % len(x)] for name, x in fields.items()}

    def build_result(self, arrays: dict[str, np.ndarray]) -> Result:
        """Return the `Result` of the filled `arrays` of all runs."""
        setup = self.setup
        return Result(
            game=setup.game,
            learner=setup.learner,
            environment=setup.environment,
            seed=setup.size.seed,
            rounds=self.rounds,
            regret=arrays["regret"],
            action_counts=arrays["action_counts"],
            recorded={name: arrays[name] for name in self.traced.snapshot if name != "regret"},
            totals={name: arrays[name] for name in self.traced.totals if name != "action_counts"},
            per_run={name: arrays[PER_RUN_PREFIX + name] for name in setup.get_per_run_fields()},
            engine=self.engine.name,
            composition=self.composition,
            code=self.code,
        )


def _get_storage_dtype(name: str, dtype: Any) -> np.dtype:
    """Return the dtype in which the result `name` is stored. Files have no floats narrower than float32."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32) if dtype.itemsize < 4 else dtype
    if getattr(dtype, "kind", None) not in ("b", "i", "u"):
        raise InputError(f"The result {name!r} has dtype {dtype}. Only real numbers and booleans can be stored.")
    return dtype


@dataclass
class RunBatch:
    """The execution of one block of runs.

    Attributes:
        runs: the run indices of the block, which may include padding at the end.
        arrays: the results, with one row for each run that is not padding.
        t: the number of rounds that have been executed.
        saved_state: the engine's state to resume from.
        block: the engine's object, once the runs are on a device.
    """

    simulation: Simulation
    runs: np.ndarray
    arrays: dict[str, np.ndarray]
    t: int = 0
    saved_state: Arrays | None = None
    block: Block | None = None

    @property
    def is_finished(self) -> bool:
        return self.t == self.simulation.horizon

    @use_default_jax_config()
    def get_state(self) -> Arrays:
        """Return the engine's state, from which the batch can resume. It is empty once the batch has finished."""
        if self.is_finished:
            return ()
        return self.block.get_state() if self.block else self.saved_state or ()

    def execute_rounds(self, device: jax.Device, seconds: float = math.inf) -> Generator[int]:
        """Execute for `seconds` or up to the horizon. After each call of the engine, yield its rounds times runs."""
        deadline = time.monotonic() + seconds
        while not self.is_finished:
            yield self.advance(device) * len(self.arrays["regret"])
            if time.monotonic() >= deadline:
                return

    def create_block(self, device: jax.Device) -> Block:
        simulation = self.simulation
        inputs = simulation.select_inputs(self.runs)
        width = simulation.choose_block_width(len(self.runs))
        program = simulation.traced.program
        return simulation.engine.create_block(program, inputs, self.runs, device, self.saved_state, width)

    @use_default_jax_config()
    def advance(self, device: jax.Device) -> int:
        """Call the engine once, for about `_TARGET_CALL_SECONDS`, and return the number of rounds executed."""
        simulation = self.simulation
        traced = simulation.traced
        if self.block is None:
            self.block = self.create_block(device)

        # The engine takes a snapshot at each segment boundary: the next checkpoints, clipped to the end of this call.
        requested_rounds = simulation.rounds_per_call
        first_index = int(np.searchsorted(simulation.rounds, self.t, side="right"))
        checkpoints = simulation.rounds[first_index : first_index + self.block.max_segments]
        last_round = self.t + min(requested_rounds, self.block.max_rounds)
        segment_count = np.searchsorted(checkpoints, last_round) + 1
        boundaries = np.append(self.t, np.minimum(checkpoints[:segment_count], last_round)).astype(np.int32)
        stop = int(boundaries[-1])
        script = simulation.setup.environment.script(self.t, stop, self.runs)

        start_time = time.perf_counter()
        snapshots = self.block.advance(boundaries, flatten_per_run(script)[0])
        seconds = time.perf_counter() - start_time
        round_count = stop - self.t
        if round_count == requested_rounds or seconds > _TARGET_CALL_SECONDS:
            growth = min(_MAX_CALL_GROWTH, _TARGET_CALL_SECONDS / seconds)
            simulation.rounds_per_call = max(1, int(round_count * growth))

        row_count = len(self.arrays["regret"])
        reached_count = int((checkpoints <= stop).sum())
        for name, values in zip(traced.snapshot, snapshots, strict=True):
            self.arrays[name][:, first_index : first_index + reached_count] = values[:row_count, :reached_count]
        self.t = stop
        if self.is_finished:
            for name, values in zip(traced.totals, self.block.get_totals(), strict=True):
                self.arrays[name][:] = values[:row_count]
        return round_count
