"""Collect the cases of any mixture of Results and Datasets."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from pmjax.results.cases import ROLES, Case, CaseSpec, Results, describe_component
from pmjax.results.coordinates import disambiguate_cases, name_new_cases
from pmjax.results.result import PER_RUN_PREFIX, Result
from pmjax.util.errors import InputError

if TYPE_CHECKING:
    import xarray


def is_dataset(results: object) -> "TypeGuard[xarray.Dataset]":
    """Return whether `results` is an xarray Dataset, without importing xarray."""
    return hasattr(results, "data_vars")


def collect_cases(results: Results) -> list[Case]:
    """Return the cases of a Result, a Dataset or a list of those, in order, with coordinates that distinguish them."""
    items = list(results) if isinstance(results, list | tuple) else [results]
    new_cases = iter(_convert_results([item for item in items if isinstance(item, Result)]))
    cases = []
    for item in items:
        if isinstance(item, Result):
            cases.append(next(new_cases))
        elif is_dataset(item):
            from pmjax.results.selections import extract_cases

            cases += [case for _, case in extract_cases(item)]
        else:
            raise InputError(
                f"Got a {type(item).__name__} in place of results. "
                "Pass what simulate returns, a Dataset from load_results, or a list of those."
            )
    return disambiguate_cases(cases)


def _convert_results(results: Sequence[Result]) -> list[Case]:
    cases = []
    for result, spec in zip(results, name_new_cases(list(map(_describe_result, results))), strict=True):
        arrays = {"regret": result.regret, "action_counts": result.action_counts, "failed": result.failed}
        arrays |= result.recorded | result.totals
        arrays |= {PER_RUN_PREFIX + name: values for name, values in result.per_run.items()}
        cases.append(Case(spec, result.rounds, arrays, np.arange(spec.seeds)))
    return cases


def _describe_result(result: Result) -> CaseSpec:
    game, learner, environment = (describe_component(x, getattr(result, x), result.code.get(x)) for x in ROLES)
    return CaseSpec(
        game,
        learner,
        environment,
        horizon=int(result.rounds[-1]),
        seeds=len(result.regret),
        seed=result.seed,
        record=list(result.recorded),
        engine=result.engine,
        composition=result.composition,
    )
