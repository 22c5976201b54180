"""Extract the cases of a Dataset, however it has been selected, reordered, masked or joined with others."""

from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from pmjax.results.cases import ROLES, Case, CaseSpec
from pmjax.results.code_identity import is_same_code
from pmjax.results.serialization import KEY, read_specs
from pmjax.util.display import format_list
from pmjax.util.errors import InputError

type Indexers = dict[str, int]
"""The index of a case along `case`, or along the dimensions that selecting or unstacking has made of it."""
type Variables = dict[str, xr.Variable]
type AxisLabels = dict[str, np.ndarray]

_JOIN_ADVICE = "Join Datasets from load_results or to_dataset along 'case', or pass them as a list."
_WHOLE_RUN_VARIABLES = ("failed", "action_counts", "inexact_rounds", "unconverged_rounds")


def extract_cases(dataset: xr.Dataset) -> list[tuple[Indexers, Case]]:
    """Return each case that has any runs, without the runs and rounds that pad it. Rounds and actions are sorted."""
    if "regret" not in dataset:
        raise InputError("This Dataset lacks the variable 'regret'. Pass one from load_results, or a part of it.")
    sizes = dataset["regret"].sizes
    if not {"seed", "round"} <= set(sizes):
        raise InputError(
            f"regret has the dimensions {tuple(sizes)}, but needs 'seed' and 'round'. "
            "Select with lists, as in .sel(round=[100])."
        )
    for dim in "round", "action":
        if dim in dataset.indexes and not dataset.indexes[dim].is_monotonic_increasing:
            dataset = dataset.sortby(dim)
    case_dims = [str(dim) for dim in sizes if dim not in ("seed", "round")]
    specs = _get_run_specs(dataset)
    specs = specs.set_dims({dim: sizes[dim] for dim in (*case_dims, "seed", *specs.dims)})
    variables = {str(name): array.variable for name, array in dataset.items() if "seed" in array.dims}
    for name in _WHOLE_RUN_VARIABLES:  # `where` and `concat` broadcast them along the rounds
        if name in variables and "round" in variables[name].dims:
            variables[name] = variables[name].astype(float).max("round")
    labels = {dim: dataset[dim].values for dim in ("seed", "round", "action") if dim in dataset.dims}
    name_variables = _get_name_variables(dataset)

    cases = []
    for index in np.ndindex(*(sizes[dim] for dim in case_dims)):
        indexers = dict(zip(case_dims, index, strict=True))
        arrays = {name: _sort_dims(x.isel(indexers, missing_dims="ignore")) for name, x in variables.items()}
        case = _build_case(specs.values[index].reshape(sizes["seed"], -1), arrays, labels)
        if case is not None:
            _check_names_match(case, [x.isel(indexers, missing_dims="ignore") for x in name_variables])
            cases.append((indexers, case))
    return cases


def _get_run_specs(dataset: xr.Dataset) -> xr.Variable:
    """Return the `CaseSpec` of each run, or NaN where a join or `unstack` has left a gap."""
    if KEY in dataset.coords:
        specs = dataset[KEY].variable.compute()
        if set(map(type, specs.values.flat)) <= {CaseSpec, float}:
            return specs
    elif "case_id" in dataset.coords and "settings" in dataset.attrs:
        stored_specs = np.array(read_specs(dataset.attrs), object)
        ids = dataset["case_id"].variable
        if len(set(ids.values.flat) & set(range(len(stored_specs)))) == ids.size:
            return ids.copy(data=stored_specs[ids.values.astype(int), ...])
    raise InputError(f"This Dataset has lost the settings of its cases. {_JOIN_ADVICE}")


def _get_name_variables(dataset: xr.Dataset) -> list[xr.Variable]:
    """Return the coordinates that reveal whether a join kept the specifications of only one of its Datasets."""
    if KEY not in dataset.coords:
        return [dataset[role].variable for role in ROLES if role in dataset.coords]
    lacks_multi_index = "case" in dataset.coords and not isinstance(dataset.indexes.get("case"), pd.MultiIndex)
    if lacks_multi_index and isinstance(dataset["case"].values.flat[0], tuple):
        return [dataset["case"].variable]
    return []


def _check_names_match(case: Case, name_variables: list[xr.Variable]) -> None:
    for entry in (entry for variable in name_variables for entry in variable.values.flat):
        for name in entry if isinstance(entry, tuple) else [entry]:
            if pd.notna(name) and name not in case.coordinates.values():
                raise InputError(f"The case named {name!r} has the settings of {case.title}. {_JOIN_ADVICE}")


def _sort_dims(variable: xr.Variable) -> xr.Variable:
    """Transpose to (seed, round, ...). Further dimensions are numbered in their names, and sort by those."""
    order = sorted(map(str, variable.dims), key=lambda dim: (dim != "seed", dim != "round", dim))
    return variable if tuple(order) == variable.dims else variable.transpose(*order)


def _build_case(specs: np.ndarray, arrays: Variables, labels: AxisLabels) -> Case | None:
    """Return the case without padding, or None if it is all padding.

    Args:
        specs: [seeds, 1], or [seeds, rounds] after a join along the rounds: a `CaseSpec` or NaN.
    """
    is_present = pd.notna(specs).any(axis=1)
    if "failed" in arrays:
        is_present &= pd.notna(arrays["failed"].values)
    if not (is_present.any() and len(labels["round"])):
        return None
    arrays, labels = _apply_mask(arrays, labels, "seed", is_present)
    distinct_entries = {id(entry): entry for entry in specs[is_present].flat}.values()
    spec = _pool_specs([entry for entry in dict.fromkeys(distinct_entries) if isinstance(entry, CaseSpec)])
    duplicate_count = is_present.sum() - len(set(zip(specs[is_present, 0], labels["seed"], strict=True)))
    if duplicate_count:
        raise InputError(
            f"{duplicate_count:,} runs of {spec.learner.name} are here twice, so they would be counted twice. Join "
            "runs with different seed=, or to resample on purpose, renumber them with .assign_coords(seed=...)."
        )
    if np.isnan(arrays["regret"][0].values).any():
        is_padding = _find_padded_rounds(arrays, labels["round"] > spec.horizon)
        arrays, labels = _apply_mask(arrays, labels, "round", ~is_padding)
    return Case(spec, labels["round"], arrays, labels["seed"], labels.get("action"))


def _apply_mask(arrays: Variables, labels: AxisLabels, dim: str, mask: np.ndarray) -> tuple[Variables, AxisLabels]:
    if mask.all():
        return arrays, labels
    selected = {name: x.isel({dim: np.flatnonzero(mask)}, missing_dims="ignore") for name, x in arrays.items()}
    return selected, labels | {dim: labels[dim][mask]}


def _pool_specs(specs: list[CaseSpec]) -> CaseSpec:
    """Return the specification of runs that were joined along `seed`. They must differ in nothing but their seeds."""
    first, *others = specs
    if not others:
        return first
    differences = [
        role
        for role, component in first.components.items()
        if any(
            other.settings_digest != component.settings_digest or not is_same_code(other.code, [component.code])
            for other in (spec.components[role] for spec in others)
        )
    ]
    differences += [
        x for x in ("horizon", "coordinates") if any(getattr(spec, x) != getattr(first, x) for spec in others)
    ]
    if differences:
        raise InputError(
            f"Runs that differ in their {format_list(differences)} were joined as one case. {_JOIN_ADVICE}"
        )
    seeds = [seed for spec in specs for seed in (spec.seed if isinstance(spec.seed, list) else [spec.seed])]
    if len(set(seeds)) < len(seeds):
        raise InputError(f"Runs with the seeds {seeds} were joined, so some are here twice. Give each its own seed=.")
    return replace(
        first,
        seed=seeds,
        seeds=sum(spec.seeds for spec in specs),
        record=[name for name in first.record if all(name in spec.record for spec in others)],
        source="".join(dict.fromkeys(spec.source for spec in specs)),
    )


def _find_padded_rounds(arrays: Variables, is_past_horizon: np.ndarray) -> np.ndarray:
    """Return the mask [rounds] where the regret is NaN because of a join or a mask, and not because a run failed."""
    is_nan = np.isnan(arrays["regret"].values)
    # A run has not failed by a round if it has a regret in that round or a later one.
    is_valid = np.logical_or.accumulate(~is_nan[:, ::-1], axis=1)[:, ::-1]
    if "failed" in arrays:
        is_valid = is_valid | (arrays["failed"].values == 0)[:, None]
    is_padding = (is_nan & is_valid).any(axis=0) | (is_past_horizon & is_nan.all(axis=0))
    if is_padding.all() or not is_nan[:, is_padding].all():
        raise InputError(
            "Runs that have not failed have a regret of NaN. Select whole runs, and rounds that every case has."
        )
    return is_padding
