"""`sweep` and `plan_sweep`: compute, or list, the part of a study that its output directory does not yet hold."""

from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import pandas as pd
import xarray as xr

from pmjax.engines.choice import Target
from pmjax.engines.tracing import use_default_jax_config
from pmjax.results.skipped import SKIPPED_FILENAME, SkippedCase, describe_skipped
from pmjax.results.storage import load_results
from pmjax.results.summaries import encode_csv, format_csv, save_summary
from pmjax.results.sweep_directory import read_unit, write_unit
from pmjax.run.simulate import warn_unconverged
from pmjax.run.workers import Devices, call_in_background, get_worker_devices, run_in_thread_pool
from pmjax.sweeps.cluster import WorkerTarget, connect_to_scheduler, request_worker_target, run_on_cluster
from pmjax.sweeps.packs import Pack, PackedBatch, pack_units
from pmjax.sweeps.resumption import match_directory, prepare_directory
from pmjax.sweeps.study import Study
from pmjax.util.display import format_html_table, format_text_table
from pmjax.util.errors import InputError
from pmjax.util.input_files import PathLike
from pmjax.util.output_files import SUMMARY_FILENAME, lock_directory, protect_output, write_atomically
from pmjax.util.progress import progress_bar, show_spinner
from pmjax.util.validation import check_number

_THREADS_PER_GPU = 4


def sweep(
    study: PathLike | Mapping[str, Any],
    out: PathLike,
    *,
    client: Any = None,
    scheduler: str | None = None,
    devices: Devices = None,
    overwrite: bool = False,
    save_every: float = 30,
    progress: bool = True,
) -> xr.Dataset:
    """Run games × learners × environments × grids × seeds into the directory `out`, and return `load_results(out)`.

    The whole study is validated first. Calling again, after a crash or with more seeds or grid points, computes only
    what is missing, and gives exactly the results of an uninterrupted run, with any number of workers that have the
    same kind of processor. Other hardware, another `block` and `simulate` use the same random bits but may round
    differently. A study has at most 100,000 cases and 2²⁰ units.

    Besides "name", "grid", "preset", "label" and its arguments, an entry of a study may have these keys and values:

    - A game has `file` in place of a name, with `feedback` and `table_labels` as in `load_game`.
    - The environment "replay" has `file`, with `column`, `columns`, `first_index`, `header` and `rewards` as in
      `load_outcomes`. `contexts` names the columns of contexts. `contexts_file` reads them from another file, for which
      `contexts_header` replaces `header`.
    - `means` or `theta`, as numbers or a file, replaces an environment's distribution by `Bernoulli` or `Linear`.
      `header` and `rewards` describe that file.
    - The `distribution` of "corrupted", and each of the `distributions` of "switching", may be another environment's
      entry, such as `{ name = "contextual", weights = [1, -2] }`.
    - A distribution may be "uniform", and a fraction may be text, as in `["1/3", "2/3"]`.
    - In a finite game, a distribution may be `{ draw = "per_game" }` or `{ draw = "per_run" }`. That table also takes
      the `concentration` of the symmetric Dirichlet distribution (default 1) and a `seed` (default 0). A draw depends
      only on the table, the game's losses and feedback, and its index in `distributions`, and not on the study's seed.
    - A numeric field of a learner or an environment may be `{ per_run = ... }`, with a list, a .npy file or a table
      that has a row for each run. The header of a table of distributions may name the outcomes in any order.
    - A list in a `grid` may be `{ range = stop }` or `{ range = [start, stop, step] }`. A grid parameter whose name is
      already in use gets its role as a prefix in the results, as in "game_seed".
    - Arguments override the constants of a `preset`. An environment's `label` may be reused in another game, and a
      learner's in another game or environment. A game's name may be `module:function`.

    If `checkpoints` is a list, each horizon takes the rounds that it reaches. `skip_unsupported` also covers a game
    beyond a learner's size limit, and a ValueError from a user's `for_game`.

    The sweep stops, without modifying the directory, if anything that could alter a stored number has changed: the
    losses, a constant, the horizon, the checkpoints, a replayed log, user-defined code, a value in a closure, the
    engine, or the version of pmjax or JAX. Names and labels may change. The output of a user's `setup` may differ by a
    relative 1e-8 in float64, or by about 1e-5 of an array's largest entry in float32. Adding runs to a case with
    `per_run` values is a change. Code that calls back into Python has no fingerprint, so its units are never reused.
    `load_results` opens a directory that another release started, but only that release can finish it.

    A *block* is the runs that one core or GPU computes together, and a *unit* is the consecutive runs of one case in a
    block. Cases with the same compiled program, horizon and checkpoints share blocks, which on a CPU have 128 runs, or
    fewer for a large state. Learners' data is padded so that games of one size share a few programs. A block holds only
    runs with equal inputs if the game has about 10 actions or more, if the round has a `lax.cond` on a constant, or if
    the code calls back into Python; it then has 64 runs unless the learner has a solver. Cases that replay different
    logs never share a block. The study's key `block` gives each block that many runs of one case.

    The directory holds these files, which are replaced atomically:

    - `pmjax-sweep.json` has the format version, the library versions, the cases with their settings, and a checksum.
    - `units/KEY-FIRST.npz` has one case's runs from FIRST up to those of its next file, with checksums, and the loop's
      state while they are unfinished. KEY is a digest of the traced program, its inputs and the engine. A corrupt unit
      is computed again.
    - `inputs.npz` has the arrays that `setup` computed, so that another machine resumes with the same ones.
    - `summary.csv` is `summary` of the finished sweep. An edited one is first renamed to `summary-edited-DIGEST.csv`.
    - `skipped.csv` lists the cases that `skip_unsupported` left out, with the reasons. It is never replaced if edited.
    - `.pmjax.lock` excludes a second writer until the process ends. On a network disk it needs a working `flock`.

    On a Dask cluster, each task runs one block for `save_every` seconds and returns it, so a worker that dies loses
    only its current tasks. A learner is sent to the workers if it is defined in a script or a notebook, or is named as
    `module:Class` and found next to the study or in the working directory. Any other module must be installed on the
    workers.

    Ctrl-C saves the progress and stops the sweep, but a Python program exits only when a running compilation has ended.

    >>> environment = {"name": "stochastic", "distribution": [0.4, 0.6]}
    >>> experiment = {"game": "apple_tasting", "learner": "uniform", "environment": environment}
    >>> study = {"horizon": 1000, "seeds": 8, "experiment": [experiment]}
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     sweep(study, directory).regret.sel(round=1000).shape
    (1, 8)

    Args:
        study: a TOML or JSON file, or a dictionary such as
            `{"horizon": 1000, "seeds": 256, "experiment": [{"game": ..., "learners": [...], "environments": [...]}]}`.
            Each entry is a name, an object, or a dictionary of "name" (a name, a class, a function or an object),
            arguments, and optionally "grid" and "label". Paths are relative to the study file.
        client, scheduler: a Dask client, or the address of a Dask scheduler, to do the work. The engine and the block
            size are chosen for the device of one worker, so the workers should be alike.
        devices: for work in this process, as in `simulate`. By default all local GPUs are used.
        overwrite: delete the directory's results that are no part of this study. Without it they are an error.
        save_every: the seconds between saves of an unfinished unit of work.

    Warns:
        FailedRunsWarning: if some runs failed numerically. The sweep still finishes, and marks them.
        ConvergenceWarning: for each case in which a solver missed its tolerance.
    """
    check_number("save_every", save_every)
    with (
        _open_study(study, client, scheduler, devices, progress) as (validated, cluster),
        lock_directory(out) as directory,
    ):
        with show_spinner("reading the output directory", progress):
            units, obsolete_files = match_directory(validated, directory, overwrite)
            prepare_directory(validated, directory, obsolete_files)
        packs = pack_units(units)
        total_rounds = sum(unit.job.simulation.horizon * len(unit.runs) for unit in units)
        remaining_rounds = sum(unit.remaining_rounds for unit in units)
        with progress_bar("sweep", total_rounds, progress, total_rounds - remaining_rounds) as bar:
            if cluster is None:
                workers = _get_pack_workers(devices)
                run_in_thread_pool(packs, partial(_run_pack, directory, save_every), workers, bar, wait=True)
            else:
                run_on_cluster(cluster, packs, directory, save_every, bar)
        with show_spinner("summarising results", progress):
            results = load_results(directory)
            with protect_output(directory / SUMMARY_FILENAME, overwrite=True) as summary_path:
                save_summary(results, summary_path, overwrite=True)
            if validated.skipped and not (directory / SKIPPED_FILENAME).exists():
                with protect_output(directory / SKIPPED_FILENAME, overwrite=False) as skipped_path:
                    write_atomically(skipped_path, encode_csv(format_csv(pd.DataFrame(validated.skipped))))
    if "unconverged_rounds" in results:
        for (spec, _), counts in zip(validated.cases, results["unconverged_rounds"].values, strict=True):
            warn_unconverged(f"{spec.learner.name} (case {spec.title})", {"unconverged_rounds": counts}, spec.horizon)
    return results


@dataclass(frozen=True, repr=False)
class Plan:
    """The work of a study: a row under `header` for each case, and how many units and rounds remain to be computed."""

    header: list[str]
    rows: list[list[Any]]
    units: int
    units_left: int
    rounds_left: int
    files_replaced: int
    skipped: list[SkippedCase]

    def __repr__(self) -> str:
        return f"{format_text_table(self.header, self.rows)}\n\n{self._format_totals()}"

    def _repr_html_(self) -> str:
        return format_html_table(self.header, self.rows, self._format_totals())

    def _format_totals(self) -> str:
        totals = (
            f"{len(self.rows):,} cases. {self.units_left:,} of {self.units:,} units to do, {self.rounds_left:,} rounds."
        )
        if self.files_replaced:
            totals += f" {self.files_replaced:,} units of another study would be deleted."
        return f"{totals}\n{describe_skipped(self.skipped)}" if self.skipped else totals


def plan_sweep(
    study: PathLike | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    client: Any = None,
    scheduler: str | None = None,
    devices: Devices = None,
    overwrite: bool = False,
) -> Plan:
    """Validate a study as `sweep` would with the same arguments, and list its work. Nothing is simulated or written.

    A module that the study names as `module:Class` is imported, which runs its code.

    >>> learner = {"name": "bobw_global", "grid": {"c2": [0.1, 0.3]}}
    >>> environment = {"name": "stochastic", "distribution": [0.4, 0.6]}
    >>> experiment = {"game": "apple_tasting", "learner": learner, "environment": environment}
    >>> study = {"horizon": 1000, "seeds": 8, "experiment": [experiment]}
    >>> len(plan_sweep(study).rows)
    2
    """
    directory = None if out is None else Path(out).expanduser()
    with _open_study(study, client, scheduler, devices, progress=True) as (validated, _):
        units, obsolete_files = match_directory(validated, directory, overwrite)
    pending_counts = Counter(unit.job.key for pack in pack_units(units) for unit in pack)
    unit_counts = pending_counts + Counter(unit.job.key for unit in units if not unit.remaining_rounds)
    names = list(dict.fromkeys(name for spec, _ in validated.cases for name in spec.coordinates))
    rows = []
    for spec, job in validated.cases:
        coordinates = [spec.coordinates.get(name, "") for name in names]
        rows.append([*coordinates, unit_counts[job.key], pending_counts[job.key]])
    return Plan(
        header=[*names, "units", "to do"],
        rows=rows,
        units=unit_counts.total(),
        units_left=pending_counts.total(),
        rounds_left=sum(unit.remaining_rounds for unit in units),
        files_replaced=len(obsolete_files),
        skipped=validated.skipped,
    )


@contextmanager
def _open_study(
    study: PathLike | Mapping[str, Any], client: Any, scheduler: str | None, devices: Devices, progress: bool
) -> Iterator[tuple[Study, Any]]:
    """Yield `study`, validated for the devices that will compute it, and the Dask client, or None without one."""
    if sum(option is not None for option in (client, scheduler, devices)) > 1:
        raise InputError("Got more than one of client, scheduler and devices. Pass at most one.")
    if client is not None and not hasattr(client, "submit"):
        raise InputError(f"client is {client!r:.60}. Pass a distributed.Client, or an address as scheduler=.")

    def validate_study(target: Target) -> Study:
        with show_spinner("checking the study", progress):
            return Study(study, target)

    with nullcontext(client) if scheduler is None else connect_to_scheduler(scheduler) as cluster:
        if cluster is None:
            yield validate_study(Target(_get_pack_workers(devices)[0].platform)), None
            return
        if not cluster.nthreads():
            validate_study(WorkerTarget("cpu"))  # reports a mistake in the study before the wait, which can be long
        with show_spinner("waiting for a Dask worker", progress):
            target = request_worker_target(cluster)
        yield validate_study(target), cluster


@use_default_jax_config()
def _get_pack_workers(devices: Devices) -> list[jax.Device]:
    """Return the device of each thread. A GPU has several threads, so it computes while some compile or save."""
    workers = get_worker_devices(devices)
    return workers if workers[0].platform == "cpu" else workers * _THREADS_PER_GPU


def _run_pack(directory: Path, save_every: float, pack: Pack, device: jax.Device) -> Generator[int]:
    """Run `pack` to the horizon, yielding the rounds played. Save it periodically, and when it is interrupted."""
    batch = PackedBatch.from_checkpoints(pack, [read_unit(directory, unit.name) for unit in pack if unit.t])

    def save_units() -> None:
        for unit, content in zip(pack, batch.encode_units(), strict=True):
            write_unit(directory, unit.name, content)

    # The first call may compile, which cannot be interrupted. It leaves nothing worth saving, so it can be abandoned.
    round_count = yield from call_in_background(partial(batch.advance, device))
    yield round_count * len(batch.arrays["regret"])
    while True:
        try:
            yield from batch.execute_rounds(device, save_every)
        except GeneratorExit:
            save_units()
            raise
        save_units()
        if batch.is_finished:
            return
