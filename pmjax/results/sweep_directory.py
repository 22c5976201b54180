"""The format of a sweep's directory: a manifest, and a file for each unit of work.

A unit's file is named after a digest of all that determines its numbers, and holds that name and checksums. So a file
that can be read is valid whatever else the directory holds, and one that cannot is computed again. The name also has
the unit's first run. A case's first unit starts at run 0, and each further one where the previous one stops.

In format version 1 every unit had `block` runs, and all cases had the same checkpoints.
"""

import hashlib
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pmjax.results.cases import Case, CaseSpec, RunArray
from pmjax.results.layout import build_dataset
from pmjax.results.serialization import decode_specs, encode_specs
from pmjax.results.skipped import SkippedCase, attach_skipped
from pmjax.util import archives
from pmjax.util.errors import InputError
from pmjax.util.output_files import MANIFEST_FILENAME, write_atomically

MANIFEST_VERSION = 2
UNITS_DIRECTORY = "units"

_RERUN_ADVICE = "Run the same sweep again: it computes only what is missing or damaged."


class UnitCheckpoint(NamedTuple):
    """A unit's arrays after `t` rounds, with the rows that have `failed`. Format version 1 has no `run_count`."""

    t: int
    run_count: int | None
    failed: list[int]
    arrays: dict[str, np.ndarray]


def format_unit_name(key: str, first_run: int) -> str:
    return f"{key}-{first_run}.npz"


def list_unit_files(directory: Path) -> list[Path]:
    return list((directory / UNITS_DIRECTORY).glob("[0-9a-f]" * 32 + "-*.npz"))


def index_first_runs(unit_files: Iterable[Path]) -> dict[str, list[int]]:
    """Return, for each key, the sorted first runs in the names of `unit_files`."""
    first_runs: dict[str, list[int]] = {}
    for path in unit_files:
        key, _, first_run = path.stem.partition("-")
        if first_run.isdecimal():
            first_runs.setdefault(key, []).append(int(first_run))
    return {key: sorted(runs) for key, runs in first_runs.items()}


def encode_unit(name: str, checkpoint: UnitCheckpoint) -> bytes:
    header = {"name": name, "t": checkpoint.t, "run_count": checkpoint.run_count, "failed": checkpoint.failed}
    return archives.pack_archive(header, checkpoint.arrays)


def decode_unit(
    name: str, source: Path | io.BytesIO, array_names: Iterable[str] | None = None
) -> UnitCheckpoint | None:
    """Return the unit `name` with `array_names` (default: all), or None if `source` is missing, corrupt or another."""
    header, arrays = archives.unpack_archive(source, array_names) or ({}, {})
    if header.get("name") != name:
        return None
    return UnitCheckpoint(header["t"], header.get("run_count"), header["failed"], arrays)


def read_unit(directory: Path, name: str, array_names: Iterable[str] | None = None) -> UnitCheckpoint | None:
    return decode_unit(name, directory / UNITS_DIRECTORY / name, array_names)


def write_unit(directory: Path, name: str, content: bytes) -> None:
    write_atomically(directory / UNITS_DIRECTORY / name, content, durable=False)


def encode_manifest(
    cases: Sequence[tuple[CaseSpec, dict[str, Any]]], versions: Mapping[str, str], skipped: Sequence[SkippedCase]
) -> bytes:
    """Return the manifest of `cases`, which are as in `list_manifest_cases`. Equal checkpoints are stored once."""
    round_indices: dict[tuple[int, ...], int] = {}
    storage = []
    for _, entry in cases:
        index = round_indices.setdefault(tuple(entry["rounds"].tolist()), len(round_indices))
        storage.append(entry | {"rounds": index})
    settings = encode_specs([spec for spec, _ in cases], versions)
    study = {
        "versions": versions,
        "rounds": list(round_indices),
        "settings": settings,
        "storage": storage,
        "skipped": skipped,
    }
    return json.dumps({"format_version": MANIFEST_VERSION, "sha256": _compute_checksum(study), "study": study}).encode()


def read_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the study that `encode_manifest` stored, or None if the manifest is missing or corrupt."""
    try:
        manifest = json.loads((directory / MANIFEST_FILENAME).read_bytes())
        version = int(manifest["format_version"])
    except FileNotFoundError, ValueError, KeyError, TypeError:
        return None
    if version > MANIFEST_VERSION:
        raise InputError(
            f"is in format version {version}, but this pmjax reads up to version {MANIFEST_VERSION}. Upgrade pmjax."
        )
    study = manifest.get("study")
    if manifest.get("sha256") != _compute_checksum(study):
        return None
    if version == 1:
        return study | {"rounds": [study["rounds"]], "storage": [entry | {"rounds": 0} for entry in study["storage"]]}
    return study


def list_manifest_cases(study: dict[str, Any]) -> list[tuple[CaseSpec, dict[str, Any]]]:
    """Return each case's specification and its storage entry: the key, checkpoints and array layout of its units."""
    specs = decode_specs(json.dumps(study["settings"]), json.dumps(study["versions"]))
    rounds = list(map(np.array, study["rounds"]))
    storage = [entry | {"rounds": rounds[entry["rounds"]]} for entry in study["storage"]]
    return list(zip(specs, storage, strict=True))


def open_sweep(directory: Path, partial: bool) -> xr.Dataset:
    """Return the sweep's results as a lazy Dataset. With `partial`, omit the unfinished cases rather than raise."""
    study = read_manifest(directory)
    if study is None:
        raise InputError(f"{MANIFEST_FILENAME} is damaged. {_RERUN_ADVICE}")
    directory = directory.resolve()
    cases = [_open_case(directory, spec, storage) for spec, storage in list_manifest_cases(study)]
    finished = [case for case in cases if case is not None]
    if len(finished) < (1 if partial else len(cases)):
        message = f"{len(cases) - len(finished)} of {len(cases)} cases are unfinished or damaged. {_RERUN_ADVICE}"
        raise InputError(f"{message} partial=True (--partial) opens the others." if finished else message)
    return attach_skipped(build_dataset(finished), study.get("skipped", []))


def _open_case(directory: Path, spec: CaseSpec, storage: dict[str, Any]) -> Case | None:
    """Return the case with lazy arrays, or None unless all of its units are finished."""
    key = storage["key"]
    first_runs = []
    failed_runs = []
    next_run = 0
    while next_run < spec.seeds:
        checkpoint = read_unit(directory, format_unit_name(key, next_run), ())
        if checkpoint is None or checkpoint.t != storage["rounds"][-1]:
            return None
        first_runs.append(next_run)
        failed_runs += [next_run + row for row in checkpoint.failed]
        next_run += checkpoint.run_count or storage["block"]
    arrays: dict[str, RunArray] = {
        name: _UnitArray(directory, key, np.array(first_runs), name, (spec.seeds, *shape), np.dtype(dtype))
        for name, (shape, dtype) in storage["arrays"].items()
    }
    runs = np.arange(spec.seeds)
    arrays["failed"] = np.isin(runs, failed_runs)
    return Case(spec, storage["rounds"], arrays, runs)


@dataclass(frozen=True)
class _UnitArray:
    """The array `name` of one case, [seeds, ...]. Indexing it reads only the units that hold the requested runs."""

    directory: Path
    key: str
    first_runs: np.ndarray
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, runs: np.ndarray) -> np.ndarray:
        values = np.empty((len(runs), *self.shape[1:]), self.dtype)
        order = np.argsort(runs)
        unit_indices = np.searchsorted(self.first_runs, runs[order], side="right") - 1
        first_runs, starts = np.unique(self.first_runs[unit_indices], return_index=True)
        for first_run, rows in zip(first_runs, np.split(order, starts[1:]), strict=True):
            unit_name = format_unit_name(self.key, first_run)
            checkpoint = read_unit(self.directory, unit_name, [self.name])
            if checkpoint is None:
                raise InputError(f"{UNITS_DIRECTORY}/{unit_name} is missing or damaged. {_RERUN_ADVICE}")
            values[rows] = checkpoint.arrays[self.name][runs[rows] - first_run]
        return values


def _compute_checksum(study: object) -> str:
    return hashlib.sha256(json.dumps(study).encode()).hexdigest()
