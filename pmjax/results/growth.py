"""Fit the exponent with which regret grows, with a bootstrap confidence interval."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pmjax.results.cases import ROLES, Case, ComponentSpec, Results, group_by
from pmjax.results.joining import collect_cases, is_dataset
from pmjax.results.result import RUN_FAILURE_REASON, Result, find_failed_runs, has_failed
from pmjax.util.display import format_list
from pmjax.util.errors import InputError
from pmjax.util.names import check_names
from pmjax.util.validation import check_boolean, check_number, validate_real_array

if TYPE_CHECKING:
    import pandas

_RESAMPLE_COUNT = 2000
_MAX_WEIGHT_DECADES = 0.1


class Growth(NamedTuple):
    """Mean regret ≈ constant × x^exponent, with a confidence interval from `low` to `high` for the exponent."""

    exponent: float
    low: float
    high: float
    constant: float

    def __str__(self) -> str:
        return f"{self.exponent:.2f} [{self.low:.2f}, {self.high:.2f}]"


def fit_growth(
    results: "Results | ArrayLike",
    x: ArrayLike | None = None,
    *,
    start: float = 0,
    logarithmic: bool = False,
    confidence: float = 0.95,
    over: str | None = None,
) -> Any:
    """Fit a straight line to log(mean regret) against log(x), by least squares.

    The interval is a bootstrap over whole runs, so it allows for the correlation between a run's checkpoints. It
    measures sampling noise only, not whether a power law is the right model. Checkpoints that are less than a
    tenth of a decade apart share their weight, so that dense late checkpoints do not dominate.

    >>> rounds = np.array([10, 100, 1000])
    >>> print(fit_growth(np.outer([2, 3, 4], np.sqrt(rounds)), rounds))
    0.50 [0.50, 0.50]

    Args:
        results: one result, for growth over its checkpoints; several, for growth of their final regrets; regrets as
            an array [seeds, n]; or a Dataset, or a list with one in it, for a fit of each case or series.
        x: [n], the variable that the regret grows with. By default the checkpoints, or the horizons of several
            results, which must then share their game, learner and environment. Their constants may vary along `x`.
            For a series of horizons in a Dataset, it follows the horizons in ascending order.
        start: omit the points with a smaller x.
        logarithmic: fit a power of log(x) in place of x: 1 for log T, 2 for log² T.
        over: for Datasets. "round" fits each case over its checkpoints. "horizon" fits the final regrets of each series
            of cases that differ only in their horizon, and any other case over its checkpoints. By default "horizon"
            if a Dataset has that coordinate.

    Returns:
        A `Growth`. For Datasets, a pandas table with the coordinates and those four numbers. They are NaN, with
        a warning, for a case that has failed runs or whose regret is not clearly positive. If any row is a fit over
        horizons, the column "over" gives the kind of each row's fit.
    """
    check_number("start", start, -np.inf)
    check_boolean("logarithmic", logarithmic)
    if not 0 < confidence < 1:
        raise InputError(f"confidence is {confidence}. It must be a fraction, such as 0.95.")
    fit = partial(_fit_power_law, start=start, logarithmic=logarithmic, confidence=confidence)
    data: Any = results
    items = list(data) if isinstance(data, list | tuple) else []
    datasets = [item for item in items or [data] if is_dataset(item)]
    if datasets:
        if over is None:
            over = "horizon" if any("horizon" in dataset.coords for dataset in datasets) else "round"
        check_names("value of over", [over], ["round", "horizon"])
        return _fit_each_series(_group_series(collect_cases(data), over), x, fit)
    if over is not None:
        raise InputError(f"over={over!r} applies only to Datasets. Omit it, or pass to_dataset(results).")
    if isinstance(data, Result):
        return fit(data.regret, x, data.rounds)
    if items and all(isinstance(item, Result) for item in items):
        cases = collect_cases(items)
        _check_single_series(cases, x)
        return _fit_final_regrets(cases, x, fit)
    if "seed" in getattr(data, "dims", ()):  # a DataArray
        data = data.squeeze([dim for dim in data.dims if dim != "seed" and data.sizes[dim] == 1])
        return fit(data.transpose("seed", ...), x, data["round"] if "round" in data.dims else None)
    return fit(data, x)


class _UndefinedGrowthError(InputError):
    """The arguments are valid, but the regrets have no exponent."""


def _check_no_failures(is_failed: np.ndarray) -> None:
    if is_failed.any():
        raise _UndefinedGrowthError(f"Some runs have failed: {RUN_FAILURE_REASON}.")


def _check_single_series(cases: list[Case], x: ArrayLike | None) -> None:
    """Raise an InputError unless `cases` are one learner, game and environment, whose constants only `x` may vary."""
    points = np.zeros(len(cases)) if x is None else validate_real_array("x", x)
    if points.shape != (len(cases),):
        raise InputError(f"x has shape {points.shape}. It must have one value for each of the {len(cases)} results.")
    for role in ROLES:
        components = [case.spec.components[role] for case in cases]
        names = list(dict.fromkeys(component.name for component in components))
        names_by_point = group_by(set(zip(points, (x.name for x in components), strict=True)), lambda pair: pair[0])
        if len(set(map(_get_algorithm, components))) > 1 or any(len(pairs) > 1 for pairs in names_by_point):
            raise InputError(
                f"The results differ in their {role}: {format_list(names, 4)}. One exponent cannot describe them. Call "
                f"fit_growth for each {role}. If only its constants change, with the horizon or on purpose, pass x "
                "with a different value for each."
            )


def _get_algorithm(component: ComponentSpec) -> tuple[object, ...]:
    """Return what may not change along `x`: the class or the game's name, and a learner's options that are text."""
    options = component.settings.values() if component.role == "learner" else ()
    return component.type_name, *(value for value in options if isinstance(value, str | bool))


def _omit_horizon(case: Case) -> dict[str, Any]:
    return {name: value for name, value in case.coordinates.items() if name != "horizon"}


def _group_series(cases: list[Case], over: str) -> list[list[Case]]:
    """Return the cases of each fit: a single case, or several that differ only in their horizon, in ascending order."""
    if over == "round":
        return [[case] for case in cases]
    all_series = []
    for group in group_by(cases, lambda case: frozenset(_omit_horizon(case).items())):
        by_horizon = {case.spec.horizon: case for case in group}
        if len(by_horizon) == 1:
            all_series += [[case] for case in group]
        else:
            all_series.append([by_horizon[horizon] for horizon in sorted(by_horizon)])
    return all_series


def _fit_final_regrets(cases: list[Case], x: ArrayLike | None, fit: Callable[..., Growth]) -> Growth:
    """Fit the final regrets of `cases` against `x`, by default their horizons."""
    run_counts = {len(case.runs) for case in cases}
    if len(run_counts) > 1:
        raise InputError(f"The results have {sorted(run_counts)} runs. Give all the same number of seeds.")
    for case in cases:
        if case.rounds[-1] != case.spec.horizon:
            raise InputError(f"The results of {case.title} lack their last round. Keep it, or pass over='round'.")
    final_regrets = np.transpose([case.get_final_regret() for case in cases])
    _check_no_failures(has_failed(final_regrets))
    return fit(final_regrets, [case.spec.horizon for case in cases] if x is None else x)


def _fit_each_series(
    all_series: list[list[Case]], x: ArrayLike | None, fit: Callable[..., Growth]
) -> "pandas.DataFrame":
    """Return a row for each series. If any is fitted over horizons, the column "over" says which."""
    import pandas as pd

    has_horizon_fit = any(len(series) > 1 for series in all_series)
    rows = []
    fits = []
    problems = []
    for series in all_series:
        first = series[0]
        is_single = len(series) == 1
        row = dict(first.coordinates) if is_single else _omit_horizon(first)
        if has_horizon_fit:
            row["over"] = "round" if is_single else "horizon"
        rows.append(row)
        try:
            growth = fit(first.arrays["regret"], x, first.rounds) if is_single else _fit_final_regrets(series, x, fit)
        except _UndefinedGrowthError as error:
            growth = Growth(np.nan, np.nan, np.nan, np.nan)
            problems.append(f"{first.title}: {error}")
        fits.append(growth)
    if problems:
        message = f"{len(problems)} of {len(all_series)} cases have no fit. {format_list(problems, 3)}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return pd.concat([pd.DataFrame(rows), pd.DataFrame(fits)], axis=1)


def _fit_power_law(
    regrets: ArrayLike,
    points: ArrayLike | None,
    rounds: ArrayLike | None = None,
    *,
    start: float,
    logarithmic: bool,
    confidence: float,
) -> Growth:
    """Fit `regrets` [seeds, n] against `points` [n] or, if those are None, against the weighted `rounds` [n]."""
    if getattr(regrets, "ndim", None) == 2 and np.size(regrets):
        _check_no_failures(find_failed_runs(np.asarray(regrets, float)))
    regret = validate_real_array("The regret", regrets)
    x = validate_real_array("x", rounds if points is None else points)
    if regret.ndim != 2 or x.shape != regret.shape[1:] or len(regret) < 2:
        raise InputError(
            f"The regret has shape {regret.shape} and x {x.shape}. They must be [seeds, n] and [n], with seeds ≥ 2."
        )
    regret = regret[:, x >= start]
    x = x[x >= start]
    lower_limit = 1 if logarithmic else 0
    if len(set(x)) < 2 or x.min() <= lower_limit:
        raise InputError(f"x is {x.tolist()} from start={start} on. It needs two or more values above {lower_limit}.")

    # Row 0 of `means` is the sample's mean, and each other row that of a bootstrap resample of whole runs.
    generator = np.random.default_rng(0)
    run_count = len(regret)
    sums = [regret.sum(axis=0)]
    for _ in range(_RESAMPLE_COUNT):
        multiplicities = np.bincount(generator.integers(run_count, size=run_count), minlength=run_count)
        sums.append(multiplicities @ regret)
    means = np.array(sums) / run_count
    if means.min() <= 0:
        raise _UndefinedGrowthError(
            f"The mean regret at x = {x[means.min(axis=0) <= 0].max():g} is not clearly positive, so it has no "
            "logarithm. Raise start, or use more seeds."
        )

    # A checkpoint's squared error is weighted by the decades that it spans. `polyfit` squares its weights.
    decades = np.minimum(np.abs(np.gradient(np.log10(x))), _MAX_WEIGHT_DECADES)
    weights = np.sqrt(decades) if points is None else None
    log_x = np.log(np.log(x) if logarithmic else x)
    exponents, intercepts = np.polyfit(log_x, np.log(means).T, 1, w=weights)
    low, high = np.quantile(exponents[1:], [(1 - confidence) / 2, (1 + confidence) / 2])
    return Growth(float(exponents[0]), float(low), float(high), float(np.exp(intercepts[0])))
