"""The layout of the labelled Dataset that holds the results of simulations and sweeps."""

import json
import math
import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from itertools import zip_longest

import numpy as np
import pandas as pd
import xarray as xr
from xarray.core import indexing

import pmjax
from pmjax.results.cases import ROLES, Case, RunArray
from pmjax.results.coordinates import VARIANT, add_horizon_coordinate, disambiguate_cases
from pmjax.results.selections import extract_cases
from pmjax.results.serialization import KEY, encode_specs, read_specs
from pmjax.util.errors import InputError

FORMAT_VERSION = 1
COMPOSITION = "case_composition"
RESERVED_NAMES = (*ROLES, "case", "case_id", KEY, COMPOSITION, VARIANT, "seed", "round", "action")

_PER_ACTION_VARIABLES = ("action_counts", "p", "q")


def get_library_versions() -> dict[str, str]:
    dependencies = {name: metadata.version(name) for name in ("jax", "jaxlib", "numpy", "scipy", "xarray")}
    return {"pmjax": pmjax.__version__, "python": platform.python_version(), **dependencies}


def check_format_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"is in format version {version}, but this pmjax reads up to version {FORMAT_VERSION}. Upgrade pmjax."
        )


def build_dataset(cases: Sequence[Case]) -> xr.Dataset:
    """Return `cases` as one lazy Dataset, which reads their arrays only when its own are read.

    With several horizons, "round" is the union of the checkpoints, and a case is NaN at those that it lacks.
    """
    cases = _label_horizons(cases)
    _check_same_axes(cases, cases[0].runs, cases[0].rounds)
    rounds = _merge_rounds(cases)
    action_count = max(len(case.spec.game.settings["actions"]) for case in cases)
    coordinate_names = {*RESERVED_NAMES, *(name for case in cases for name in case.coordinates)}

    def get_variable_name(name: str) -> str:
        return f"recorded_{name}" if name in coordinate_names else name

    cases = [case._replace(arrays={get_variable_name(name): x for name, x in case.arrays.items()}) for case in cases]
    per_round = {"regret", *(get_variable_name(name) for case in cases for name in case.spec.record)}
    per_round |= {name for case in cases for name, x in case.arrays.items() if "round" in getattr(x, "dims", ())}
    variables = {}
    for name in dict.fromkeys(["regret", *(name for case in cases for name in case.arrays)]):
        fill_value = 0 if name == "action_counts" else np.nan
        arrays = [_get_unpadded_array(case, name) for case in cases]
        if name in per_round:
            arrays = [_align_rounds(array, case.rounds, rounds) for array, case in zip(arrays, cases, strict=True)]
        stack = _PaddedStack(arrays, fill_value)
        dims = ["case", "seed", "round"] if name in per_round else ["case", "seed"]
        value_shape = stack.shape[len(dims) :]
        if name in _PER_ACTION_VARIABLES and value_shape == (action_count,):
            dims.append("action")
        else:
            dims += [f"{name}_{axis}" for axis in range(len(value_shape))]
        variables[name] = xr.Variable(dims, indexing.LazilyIndexedArray(stack))
    coords = {"seed": _make_unique(cases[0].runs), "round": rounds, "action": np.arange(action_count)}
    return add_case_index(_store_specs(xr.Dataset(variables, coords), cases))


def normalize_dataset(dataset: xr.Dataset) -> xr.Dataset:
    """Return a selected, transposed or joined `dataset` in the standard layout, with all that its user has added."""
    located_cases = extract_cases(dataset)
    cases = _label_horizons(disambiguate_cases([case for _, case in located_cases]))
    _check_same_axes(cases, dataset["seed"].values, np.sort(dataset["round"].values))
    is_checkpoint = np.isin(dataset["round"], _merge_rounds(cases))
    if not is_checkpoint.all():  # a selection has removed the cases of some horizons
        dataset = dataset.isel(round=is_checkpoint)
    stored_specs = read_specs(dataset.attrs)
    names = {name for spec in (*stored_specs, *(case.spec for case in cases)) for name in spec.coordinates}
    dataset = dataset.drop_vars([*names, "case", "case_id", KEY, COMPOSITION], errors="ignore")

    # Gather the cases along the single dimension "case".
    indices = {dim: [indexers[dim] for indexers, _ in located_cases] for dim in located_cases[0][0]}
    if indices:
        dataset = dataset.drop_indexes([name for name in dataset.xindexes if set(dataset[name].dims) & set(indices)])
        dataset = dataset.isel({dim: xr.Variable("case", values) for dim, values in indices.items()})
    else:
        dataset = dataset.expand_dims("case")
    value_dims = sorted({*map(str, dataset.dims)} - {"case", "seed", "round"})
    dataset = dataset.transpose("case", "seed", "round", *value_dims)
    for name, dtype in ("action_counts", np.int32), ("failed", bool):  # a join pads them with NaN
        if name in dataset and dataset[name].dtype.kind not in "ib":
            dataset[name] = dataset[name].fillna(0).astype(dtype)
    dataset = dataset.assign_coords(seed=_make_unique(cases[0].runs))

    # A selection keeps the attributes and the `case_id`s of the Dataset that it came from.
    stored_ids = {(spec, spec.source): i for i, spec in enumerate(stored_specs)}
    ids = [stored_ids.get((case.spec, case.spec.source)) for case in cases]
    if None in ids or len({json.dumps(case.spec.versions) for case in cases}) > 1:
        return add_case_index(_store_specs(dataset, cases))
    return add_case_index(dataset.assign_coords(case_id=("case", ids)))


def add_case_index(dataset: xr.Dataset) -> xr.Dataset:
    """Add the coordinates that the specifications define, with a MultiIndex by which `.sel` takes any of them."""
    table = _tabulate_coordinates(dataset)
    index = pd.MultiIndex.from_arrays([table[name] for name in table])
    # Levels of objects give every missing parameter the same NaN object, without which no two Datasets are equal.
    index = index.set_levels([level.astype(object) for level in index.levels])
    dtypes = {name: column.to_numpy().dtype for name, column in table.items()}
    coordinates = xr.Coordinates.from_xindex(xr.indexes.PandasMultiIndex(index, "case", dtypes))
    specs = np.array(read_specs(dataset.attrs), object)[dataset["case_id"].values]
    run_specs = np.broadcast_to(specs[:, None], (len(specs), dataset.sizes["seed"]))
    compositions = np.array([spec.composition or "" for spec in specs], object)
    dataset = dataset.drop_vars(list(table), errors="ignore").assign_coords(coordinates)
    return dataset.assign_coords(
        {KEY: xr.Variable(("case", "seed"), run_specs, fastpath=True), COMPOSITION: ("case", compositions)}
    )


def drop_case_index(dataset: xr.Dataset) -> xr.Dataset:
    """Replace the MultiIndex and the specifications of `add_case_index` by plain coordinates, which netCDF can hold."""
    table = _tabulate_coordinates(dataset)
    dataset = dataset.drop_vars([*table, "case", KEY])
    for name, column in table.items():
        is_numeric = column.dtype.kind in "fi"
        values = column.to_numpy() if is_numeric else np.array(list(map(str, column.fillna(""))), object)
        dataset = dataset.assign_coords({name: ("case", values)})
    return dataset


def _tabulate_coordinates(dataset: xr.Dataset) -> pd.DataFrame:
    return pd.DataFrame([spec.coordinates for spec in read_specs(dataset.attrs)]).iloc[dataset["case_id"].values]


def _store_specs(dataset: xr.Dataset, cases: Sequence[Case]) -> xr.Dataset:
    """Return `dataset` with the attributes and the `case_id`s of `cases`."""
    specs = [case.spec for case in cases]
    if any(spec.versions is None for spec in specs):
        current_versions = get_library_versions()
        specs = [replace(spec, versions=current_versions) if spec.versions is None else spec for spec in specs]
    versions = specs[0].versions or {}
    settings = json.dumps(encode_specs(specs, versions))
    dataset = dataset.assign_attrs(format_version=FORMAT_VERSION, settings=settings, versions=json.dumps(versions))
    return dataset.assign_coords(case_id=("case", np.arange(len(cases))))


def _label_horizons(cases: Sequence[Case]) -> list[Case]:
    specs = add_horizon_coordinate([case.spec for case in cases])
    return [case._replace(spec=spec) for case, spec in zip(cases, specs, strict=True)]


def _merge_rounds(cases: Sequence[Case]) -> np.ndarray:
    return np.unique(np.concatenate([case.rounds for case in cases]))


def _check_same_axes(cases: Sequence[Case], runs: np.ndarray, rounds: np.ndarray) -> None:
    """Raise an InputError unless all `cases` have `runs` and, if they have no coordinate "horizon", `rounds`."""
    has_several_horizons = any("horizon" in case.spec.qualifiers for case in cases)
    for case in cases:
        if not (np.array_equal(case.runs, runs) and (has_several_horizons or np.array_equal(case.rounds, rounds))):
            raise InputError(
                f"The results of {case.title} differ from the others in their checkpoints or their runs, or some are "
                "masked. Give all the same seeds, and the same checkpoints for one horizon, or store them separately."
            )


def _make_unique(run_labels: np.ndarray) -> np.ndarray:
    """Return `run_labels`, or new labels if they repeat because runs of several seeds were pooled."""
    return run_labels if len(set(run_labels)) == len(run_labels) else np.arange(len(run_labels))


def _get_unpadded_array(case: Case, name: str) -> RunArray | None:
    """Return the array `name` of `case`, without the actions that only the other games of its Dataset have."""
    array = case.arrays.get(name)
    if not isinstance(array, xr.Variable) or array.dims[-1] == f"{name}_0":
        return array
    if name not in _PER_ACTION_VARIABLES and "action" not in array.dims:
        return array
    action_count = len(case.spec.game.settings["actions"])
    if case.actions is None or not np.array_equal(case.actions[:action_count], np.arange(action_count)):
        raise InputError(f"The results of {case.title} lack some of the game's actions. Join them first, then select.")
    array = array.isel(action=slice(action_count))
    return array.astype(np.int32) if name == "action_counts" and array.dtype.kind == "f" else array


def _align_rounds(array: RunArray | None, case_rounds: np.ndarray, rounds: np.ndarray) -> RunArray | None:
    """Return `array`, [seeds, case_rounds, ...], as [seeds, rounds, ...]. `rounds` includes all of `case_rounds`."""
    if array is None or len(case_rounds) == len(rounds):
        return array
    shape = (array.shape[0], len(rounds), *array.shape[2:])
    return _AlignedArray(array, np.searchsorted(rounds, case_rounds), shape, np.result_type(array.dtype, np.nan))


@dataclass(frozen=True)
class _AlignedArray:
    """A lazy array [seeds, rounds, ...] that holds the checkpoints of `array` at `round_indices`, and else NaN."""

    array: RunArray
    round_indices: np.ndarray
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, runs: np.ndarray) -> np.ndarray:
        values = np.full((len(runs), *self.shape[1:]), np.nan, self.dtype)
        values[:, self.round_indices] = self.array[runs]
        return values


class _PaddedStack(xr.backends.BackendArray):
    """A lazy stack of one array [seeds, ...] for each case, padded with `fill_value` where one is smaller or None.

    An array with fewer axes than another, such as a finite game's outcomes beside a linear game's, gets axes of size 1.
    """

    def __init__(self, arrays: list[RunArray | None], fill_value: float) -> None:
        present = [array for array in arrays if array is not None]
        self.arrays = arrays
        self.shape = (len(arrays), *map(max, zip_longest(*(array.shape for array in present), fillvalue=1)))
        is_padded = sum(math.prod(array.shape) for array in present) < math.prod(self.shape)
        self.fill_value = fill_value if is_padded else False
        self.dtype = np.result_type(*{array.dtype for array in present}, self.fill_value)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read_outer)

    def _read_outer(self, key: tuple[int | slice | np.ndarray, ...]) -> np.ndarray:
        indices = [np.arange(size)[selection] for size, selection in zip(self.shape, key, strict=True)]
        cases, seeds, *value_indices = map(np.atleast_1d, indices)
        output = np.full([len(cases), len(seeds), *map(len, value_indices)], self.fill_value, self.dtype)
        for row, case in zip(output, cases, strict=True):
            array = self.arrays[case]
            if array is not None and row.size:
                value_shape = array.shape[1:] + (1,) * (row.ndim - len(array.shape))
                in_bounds = [index < size for index, size in zip(value_indices, value_shape, strict=True)]
                source = np.ix_(*(index[mask] for index, mask in zip(value_indices, in_bounds, strict=True)))
                row[:, *np.ix_(*in_bounds)] = np.asarray(array[seeds]).reshape(len(seeds), *value_shape)[:, *source]
        return output.reshape([len(index) for index in indices if index.ndim])
