"""Match a study with what its output directory already holds, and prepare the directory for the remaining work."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pmjax.core.pytree_dataclass import is_fully_builtin
from pmjax.results.cases import ROLES, CaseSpec
from pmjax.results.skipped import SKIPPED_FILENAME
from pmjax.results.sweep_directory import (
    UNITS_DIRECTORY,
    encode_manifest,
    format_unit_name,
    index_first_runs,
    list_manifest_cases,
    list_unit_files,
    read_manifest,
    read_unit,
)
from pmjax.sweeps.identity import is_reusable
from pmjax.sweeps.study import Study
from pmjax.sweeps.units import Job, Unit
from pmjax.util import archives
from pmjax.util.digest import compute_digest
from pmjax.util.errors import InputError
from pmjax.util.output_files import (
    FIGURE_FILENAME,
    MANIFEST_FILENAME,
    RESULT_FILENAME,
    SUMMARY_FILENAME,
    is_unmodified_output,
    remove_temporary_files,
    write_atomically,
)

INPUTS_FILENAME = "inputs.npz"

_MAX_LISTED_CHANGES = 4
_MAX_EXAMINED_CASES = 20


def match_directory(study: Study, directory: Path | None, overwrite: bool) -> tuple[list[Unit], list[Path]]:
    """Give the jobs of `study` the inputs with which they started in `directory`, and find their stored progress.

    Returns:
        Units that cover every run of `study` once, and the obsolete unit files. With no `directory`, all are new.

    Raises:
        InputError: if the directory holds results that are no part of `study`, unless `overwrite` is true.
    """
    if directory is None:
        return [Unit(job, range(job.simulation.seeds)) for job in _list_distinct_jobs(study)], []
    if (directory / RESULT_FILENAME).exists():
        raise InputError(
            f"{directory} holds the results of a run, in {RESULT_FILENAME}. Choose another output directory."
        )
    try:
        manifest = read_manifest(directory)
    except InputError as error:
        raise InputError(f"{directory} {error}") from None
    if manifest:
        _restore_inputs(study, directory, manifest["storage"])
    unit_files = list_unit_files(directory)
    first_runs = index_first_runs(unit_files)
    jobs = _list_distinct_jobs(study)
    units = [unit for job in jobs for unit in _find_units(job, directory, first_runs.get(job.key, []))]
    unit_names = {unit.name for unit in units}
    obsolete_files = [path for path in unit_files if path.name not in unit_names]
    if obsolete_files and not overwrite:
        raise InputError(
            f"{directory} holds {len(obsolete_files):,} units of results that are not part of this study. "
            + _explain_mismatch(study, manifest, obsolete_files)
        )
    if not (overwrite or (directory / UNITS_DIRECTORY).is_dir()):
        for path in directory / SUMMARY_FILENAME, directory / FIGURE_FILENAME:
            if path.exists():
                raise InputError(
                    f"{path} was not written by a sweep in this directory. Choose another output directory."
                )
    return units, obsolete_files


def _list_distinct_jobs(study: Study) -> list[Job]:
    """Return one job for all the cases that compute the same numbers."""
    return list({job.key: job for _, job in study.cases}.values())


def _find_units(job: Job, directory: Path, first_runs: Sequence[int]) -> Iterator[Unit]:
    """Yield the job's stored units, after verifying their checksums, and a new unit for each gap between them.

    Args:
        first_runs: those of the job's files, sorted. A new unit starts at each corrupt file, and so replaces it.
    """
    seeds = job.simulation.seeds
    start = 0
    while start < seeds:
        checkpoint = read_unit(directory, format_unit_name(job.key, start)) if first_runs else None
        if checkpoint is not None and checkpoint.run_count:
            unit = Unit(job, range(start, start + checkpoint.run_count), checkpoint.t)
        else:
            next_index = bisect_right(first_runs, start)
            unit = Unit(job, range(start, min([seeds, *first_runs[next_index : next_index + 1]])))
        yield unit
        start = unit.runs.stop


def prepare_directory(study: Study, directory: Path, obsolete_files: Sequence[Path]) -> None:
    """Delete `obsolete_files`, and write the inputs and the manifest of `study`. The caller holds the lock.

    A summary that the user has edited is renamed, because the sweep will write a new one.
    """
    (directory / UNITS_DIRECTORY).mkdir(exist_ok=True)
    remove_temporary_files(directory)
    remove_temporary_files(directory / UNITS_DIRECTORY)
    for path in obsolete_files:
        path.unlink()
    inputs = {
        digest: array
        for _, job in study.cases
        for digest, array in zip(job.array_digests, job.simulation.inputs, strict=True)
    }
    stored_inputs = archives.unpack_archive(directory / INPUTS_FILENAME)
    if stored_inputs is None or stored_inputs[1].keys() != inputs.keys():
        write_atomically(directory / INPUTS_FILENAME, archives.pack_archive({}, inputs))
    summary_path = directory / SUMMARY_FILENAME
    if summary_path.is_file() and not is_unmodified_output(summary_path):
        summary_path.rename(summary_path.with_stem(f"summary-edited-{compute_digest([summary_path.read_bytes()])}"))
    content = encode_manifest(
        [(spec, job.describe_storage()) for spec, job in study.cases], study.versions, study.skipped
    )
    if not (directory / MANIFEST_FILENAME).exists() or (directory / MANIFEST_FILENAME).read_bytes() != content:
        for stale_path in filter(
            is_unmodified_output, [summary_path, directory / FIGURE_FILENAME, directory / SKIPPED_FILENAME]
        ):
            stale_path.unlink()
        write_atomically(directory / MANIFEST_FILENAME, content)


def _restore_inputs(study: Study, directory: Path, storage: list[dict[str, Any]]) -> None:
    """Replace each job's input arrays by the stored ones from which they differ only because of the machine.

    Another BLAS kernel changes the bits of a learner's `setup`, and may choose another basis. A saved state is valid
    only with the arrays that produced it.
    """
    stored_digests: dict[str, list[list[str]]] = {}
    for entry in storage:
        stored_digests.setdefault(repr(entry.get("digests")), []).append(entry.get("inputs", []))
    stored_arrays = None
    for index, (spec, job) in enumerate(study.cases):
        candidates = stored_digests.get(repr(job.digests), [])
        if not candidates or job.array_digests in candidates:
            continue
        if stored_arrays is None:
            _, stored_arrays = archives.unpack_archive(directory / INPUTS_FILENAME) or ({}, {})
        for digests in candidates:
            arrays = [stored_arrays[digest] for digest in digests if digest in stored_arrays]
            if len(arrays) == len(job.array_digests) and _are_equivalent_inputs(job, arrays):
                # A .npy file loses dtypes such as bfloat16.
                job.simulation.inputs = [x.view(y.dtype) for x, y in zip(arrays, job.simulation.inputs, strict=True)]
                study.cases[index] = spec, replace(job, array_digests=digests)
                break


def _are_equivalent_inputs(job: Job, stored_arrays: list[np.ndarray]) -> bool:
    """Return whether `stored_arrays`, of a job with the same digests, differ from the job's only by the machine.

    A built-in `setup` reads only what the digests cover. A user's may have been edited, so its output is compared.
    """
    if is_fully_builtin(job.simulation.setup.learner):
        return True
    for stored, array in zip(stored_arrays, job.simulation.inputs, strict=True):
        if array.dtype.kind == "f" and stored.shape == array.shape:
            scale = np.abs(array[np.isfinite(array)]).max(initial=0)
            absolute_tolerance = np.finfo(array.dtype).eps ** 0.75 * scale
            if not np.allclose(stored, array, rtol=1e-8, atol=absolute_tolerance, equal_nan=True):
                return False
        elif stored.tobytes() != array.tobytes():
            return False
    return True


def _explain_mismatch(study: Study, manifest: dict[str, Any] | None, obsolete_files: list[Path]) -> str:
    """Return what changed since `obsolete_files` were computed, and how to continue without losing them."""
    if manifest is None:
        return f"{MANIFEST_FILENAME} is missing or damaged. Rerun the study to repair it, or use another directory."
    versions = manifest["versions"]
    is_older_format = any("digests" not in entry for entry in manifest["storage"])
    if is_older_format or any(versions[name] != study.versions[name] for name in ("pmjax", "jax")):
        return (
            f"They were computed by another release, pmjax {versions['pmjax']} with JAX {versions['jax']}, whose "
            "numbers may differ from this one's. load_results still opens them, with partial=True if the sweep is "
            "unfinished. Finish the sweep with that release, or choose another output directory."
        )
    obsolete_keys = {path.name.partition("-")[0] for path in obsolete_files}
    stored_cases = list_manifest_cases(manifest)
    stored_keys = {storage["key"] for _, storage in stored_cases}
    obsolete_cases = [(spec, storage) for spec, storage in stored_cases if storage["key"] in obsolete_keys]
    changes: dict[str, None] = {}
    for spec, storage in obsolete_cases[:_MAX_EXAMINED_CASES]:
        changes |= dict.fromkeys(_describe_changes(study, spec, storage, stored_keys))
    listed = list(changes)[:_MAX_LISTED_CHANGES] or ["they belong to no case of the last study that ran here"]
    if len(changes) > _MAX_LISTED_CHANGES:
        listed.append("and more")
    return (
        f"What changed: {'; '.join(listed)}. To keep them, undo the change (a study may add cases and seeds) or choose "
        "another output directory. Only if they are no longer needed, overwrite=True (--overwrite) deletes them."
    )


def _describe_changes(study: Study, stored: CaseSpec, storage: dict[str, Any], stored_keys: set[str]) -> Iterator[str]:
    """Yield the differences between a stored case and the most similar case of `study` that could have replaced it."""
    for spec, job in study.cases:
        if job.key == storage["key"]:
            yield f"seeds was reduced from {stored.seeds:,} to {spec.seeds:,}"
            return

    def measure_similarity(case: tuple[CaseSpec, Job]) -> tuple[int, int]:
        equal_digests = case[1].digests.items() & storage["digests"].items()
        return len(case[0].coordinates.items() & stored.coordinates.items()), len(equal_digests)

    new_cases = [(spec, job) for spec, job in study.cases if job.key not in stored_keys]
    if not new_cases:
        yield f"the case {stored.title} was removed"
        return
    spec, job = max(new_cases, key=measure_similarity)
    changes = [
        f"{name} changed from {old!r:.60} to {new!r:.60}"
        for name, old, new in [
            *((name, getattr(stored, name), getattr(spec, name)) for name in ("horizon", "seed", "record", "engine")),
            ("block", storage["block"], job.block_size),
        ]
        if old != new
    ]
    if stored.horizon == spec.horizon and not np.array_equal(storage["rounds"], job.simulation.rounds):
        changes.append("the checkpoints changed")
    for role in ROLES:
        old = stored.components[role]
        new = spec.components[role]
        keys = [key for key in {**old.settings, **new.settings} if old.settings.get(key) != new.settings.get(key)]
        if old.type_name != new.type_name and job.digests != storage["digests"]:
            changes.append(f"the {role} {old.type_name} was replaced by {new.type_name}")
        elif keys:
            changes += [
                f"the {role}'s {key} changed from {old.settings.get(key)!r:.60} to {new.settings.get(key)!r:.60}"
                for key in keys
            ]
        elif old.code and new.code and old.code.context == new.code.context and old.code.behavior != new.code.behavior:
            changes.append(f"the code of the {role} {old.name} changed, or a value that it reads")
    if not (changes or is_reusable(job.simulation)):
        changes.append(f"{spec.title} calls back into Python, which cannot be fingerprinted, so it is never reused")
    if not changes:
        parts = [name for name, digest in job.digests.items() if digest != storage["digests"].get(name)]
        changes.append(f"the {' and the '.join(parts) or 'setup data'} of {stored.title} changed")
    yield from changes
