"""`replay_run`: one run of stored results, simulated again alone and recorded in every round."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from pmjax.core.environment import Environment
from pmjax.core.learner import Learner
from pmjax.engines.choice import Target
from pmjax.engines.interface import Block
from pmjax.engines.tracing import use_default_jax_config
from pmjax.results.cases import Case, Results
from pmjax.results.result import Result
from pmjax.results.run_tables import find_run, restore_game, tabulate_run
from pmjax.run.packing import SimulationRuns, create_packed_block, make_block_program, should_pack
from pmjax.run.problem import SimulationSize, compute_checkpoint_rounds
from pmjax.run.restoration import restore_component
from pmjax.run.simulation import RunBatch, Simulation
from pmjax.run.workers import Devices, get_worker_devices
from pmjax.util.errors import DivergedReplayWarning, InputError
from pmjax.util.progress import progress_bar, show_spinner

_DEFAULT_RECORD = ("action", "outcome", "symbol", "loss", "context", "p", "q", "beta", "dynamic_regret")
# Up to this size of the snapshots of all its lanes, a block of the original width takes about a second.
_MAX_WIDE_REPLAY_BYTES = 2**30
_REGRET_TOLERANCE = 1e-6  # relative to the run's largest regret


class _BlockLayout(NamedTuple):
    """The properties of a block that can change a run's rounding: its width, and the inputs that have a run axis."""

    width: int
    inputs_vary: tuple[bool, ...]


@dataclass(kw_only=True)
class _ReplayBatch(RunBatch):
    """The execution of one run in a block with a given `layout`."""

    layout: _BlockLayout

    def create_block(self, device: jax.Device) -> Block:
        part = SimulationRuns(self.simulation, range(self.runs[0], self.runs[0] + 1))
        return create_packed_block([part], self.layout.inputs_vary, device, width=self.layout.width)


def replay_run(
    results: Results,
    run: int | str,
    *,
    record: str | Sequence[str] | None = None,
    checkpoints: int | str | Sequence[int] = "all",
    learner: Learner | None = None,
    environment: Environment | None = None,
    devices: Devices = None,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Simulate one run of `results` again, and return the table of `select_run` with a row for every round.

    >>> import pmjax as pm
    >>> game, environment = pm.games.apple_tasting(), pm.Stochastic([0.4, 0.6])
    >>> result = pm.simulate(game, pm.Uniform(), environment, horizon=1000, seeds=8)
    >>> table = replay_run(result, "worst")
    >>> len(table), bool(table["regret"].iloc[-1] == result.regret[:, -1].max())
    (1000, True)

    The replay is compared with all that was stored of the run. Rounding depends on the width of the block in which a
    run executes, so if any bit differs, the run is repeated at its other possible width: alone, or that of the original
    simulation or sweep. If the regret still differs, as it may on another machine, engine or release, a
    `DivergedReplayWarning` gives the first such checkpoint. `attrs["diverged_by_round"]` holds that round, or None.

    Args:
        results: a Result, or a Dataset with one case, such as `dataset.sel(learner="bobw")`.
        run: the run's index, or "worst", "median" or "best" by final regret. A failed run counts as the worst.
        record: the quantities to record besides those of `results`, as in `simulate`. By default "action", "outcome",
            "symbol", "loss", "p" and "dynamic_regret", and "context", "q" and "beta" if the run has them.
        checkpoints: as in `simulate`, for a horizon at which every round does not fit in memory.
        learner, environment: the original objects. A Dataset needs them if they hold user-defined code or a log, of
            which it stores only a digest.
        devices: as in `simulate`.
        engine: by default, the one that computed `results`.
    """
    case, row = find_run(results, run)
    spec = case.spec
    if isinstance(spec.seed, list):
        raise InputError(f"These runs were pooled from the seeds {spec.seed}. Replay from the results of one seed.")
    components: dict[str, Any] = {"game": None, "learner": learner, "environment": environment}
    for role in [role for role, component in components.items() if component is None]:
        if isinstance(results, Result):
            components[role] = getattr(results, role)
        else:
            components[role] = restore_game(case) if role == "game" else restore_component(case, role, row)
    with use_default_jax_config():
        workers = get_worker_devices(devices)
    requested_rounds = compute_checkpoint_rounds(checkpoints, spec.horizon)
    missing_rounds = case.rounds[requested_rounds[np.searchsorted(requested_rounds, case.rounds)] != case.rounds]

    with show_spinner("replay", progress):
        simulation = Simulation(
            **components,
            size=SimulationSize(spec.horizon, spec.seeds, spec.seed),
            checkpoints=np.append(requested_rounds, missing_rounds) if len(missing_rounds) else checkpoints,
            record=[*spec.record, *([record] if isinstance(record, str) else record or ())],
            engine=engine or spec.engine,
            target=Target(workers[0].platform),
            pad=bool(spec.experiments),
            optional_record=_DEFAULT_RECORD if record is None else (),
            run_count=1,
        )
        stored_table = tabulate_run(case, row)
        attempts = []
        for layout in _list_layouts(simulation, len(workers), is_sweep=bool(spec.experiments)):
            table = _execute_run(simulation, layout, case, int(case.runs[row]), workers[0], progress)
            table.attrs["diverged_by_round"] = _find_divergence(table["regret"], stored_table["regret"])
            if _has_same_values(table, stored_table):
                break
            attempts.append(table)
        else:
            table = max(attempts, key=lambda attempt: attempt.attrs["diverged_by_round"] or np.inf)
    if table.attrs["diverged_by_round"] is not None:
        _warn_diverged(table, stored_table)
    return table.drop(index=missing_rounds) if len(missing_rounds) else table


def _list_layouts(simulation: Simulation, worker_count: int, is_sweep: bool) -> list[_BlockLayout]:
    """Return the layouts to try, in order. That of the original run is first, unless it is much slower."""
    is_packed = is_sweep and should_pack(simulation)
    inputs_vary = simulation.mark_case_inputs() if is_packed else simulation.is_per_run
    if is_sweep:
        program = make_block_program(simulation.traced.program, inputs_vary)
        width = simulation.engine.choose_sweep_block_size(program, is_packed, simulation.platform)
    else:
        width = simulation.choose_block_width(simulation.choose_block_size(simulation.seeds, worker_count))
    layouts = [_BlockLayout(width, inputs_vary), _BlockLayout(1, simulation.is_per_run)]
    bytes_per_round = simulation.bytes_per_run / len(simulation.rounds)
    if width * simulation.horizon * bytes_per_round > _MAX_WIDE_REPLAY_BYTES:
        layouts.reverse()
    return list(dict.fromkeys(layouts))


def _execute_run(
    simulation: Simulation, layout: _BlockLayout, case: Case, run: int, device: jax.Device, progress: bool
) -> pd.DataFrame:
    """Return the table of the run with index `run` of `simulation`, under the names of `case`."""
    runs = np.array([run], np.int32)
    batch = _ReplayBatch(simulation, runs, simulation.allocate_outputs(1), layout=layout)
    with progress_bar("replay", simulation.horizon, progress) as bar:
        for round_count in batch.execute_rounds(device):
            bar.update(round_count)
    spec = replace(case.spec, record=list(simulation.traced.snapshot))
    arrays = {name: batch.arrays[name] for name in spec.record}
    return tabulate_run(Case(spec, simulation.rounds, arrays, runs), 0)


def _has_same_values(table: pd.DataFrame, stored_table: pd.DataFrame) -> bool:
    """Return whether `table` equals `stored_table` exactly, in the rows and the columns that both have."""
    columns = stored_table.columns.intersection(table.columns)
    return table.loc[stored_table.index, columns].compare(stored_table[columns]).empty


def _find_divergence(regret: pd.Series, stored_regret: pd.Series) -> int | None:
    """Return the first checkpoint at which `regret` differs from `stored_regret` by more than rounding, or None."""
    tolerance = _REGRET_TOLERANCE * stored_regret.abs().fillna(0).max()
    is_close = np.isclose(regret.loc[stored_regret.index], stored_regret, rtol=0, atol=tolerance, equal_nan=True)
    return None if is_close.all() else int(stored_regret.index[np.argmin(is_close)])


def _warn_diverged(table: pd.DataFrame, stored_table: pd.DataFrame) -> None:
    t = table.attrs["diverged_by_round"]
    warnings.warn(
        f"The replay of run {table.attrs['run']} has diverged from the stored run by round {t:,}: its regret is "
        f"{table.loc[t, 'regret']:.8g}, and the stored regret is {stored_table.loc[t, 'regret']:.8g}. Either the "
        "learner or the environment differs from the original, or rounding changed a random draw, as it can on "
        "another machine, engine or release.",
        DivergedReplayWarning,
        skip_file_prefixes=(str(Path(__file__).parents[1]),),
    )
