"""The cases of a figure: with its parameters as coordinates, split by per-run values, or pooled across games."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from pmjax.results.aggregation import check_aggregate_over, compute_scales, get_game_key, select_shared_games
from pmjax.results.captions import format_count_range
from pmjax.results.cases import Case, CaseSpec, Results, RunArray, group_by
from pmjax.results.coordinates import add_coordinate
from pmjax.results.display_names import DisplayName, format_display_names
from pmjax.results.joining import collect_cases
from pmjax.results.result import PER_RUN_PREFIX, has_failed
from pmjax.results.samples import list_scalar_quantities
from pmjax.util.errors import InputError
from pmjax.util.names import format_suggestion

AGGREGATION_ADVICE = "Pass aggregate_over='game' (--aggregate-over game) for one summary, or select cases (--where)."

_MAX_BINS = 20  # of the values of a per-run field


class PlottedCase(NamedTuple):
    """A case with its display name.

    Attributes:
        label: its entry of the `labels` argument, if there is one.
        run_counts: the number of runs of each game, if the case pools several games.
        binned_values: each run's value of the x axis, [seeds], if the case is a bin of a per-run field.
    """

    case: Case
    display_name: DisplayName
    label: str | None
    run_counts: Sequence[int] | None = None
    binned_values: np.ndarray | None = None

    def format_coordinates(self, names: Collection[str]) -> str:
        return self.display_name.format_coordinates(names)

    def format_label(self, names: Collection[str]) -> str:
        """Return `label` if there is one, and otherwise the text of the coordinates `names`."""
        return self.format_coordinates(names) if self.label is None else self.label


def collect_plotted_cases(
    results: Results,
    labels: Sequence[str] | None = None,
    parameters: Iterable[str | None] = (),
    values: Sequence[object] | None = None,
    *,
    x: str | None = None,
    aggregate_over: str | None = None,
    quantity: str = "regret",
) -> list[PlottedCase]:
    """Return the cases of `results`, with `x` and each of `parameters` as a coordinate.

    Args:
        labels: one for each case.
        values: those of `x`, one for each case.
        x: the parameter on the x axis. It may be a per-run field, which splits a case into one for each value or bin.
        aggregate_over: "game" to pool the games, apart from their parameters among `x` and `parameters`.
        quantity: the one that pooled cases hold.
    """
    check_aggregate_over(aggregate_over)
    cases = collect_cases(results)
    names = [name for name in (x, *parameters) if name is not None]
    for argument_name, argument in ("labels", labels), ("values", values):
        if argument is not None and (np.ndim(argument) != 1 or len(argument) != len(cases)):  # type: ignore[arg-type]
            raise InputError(f"{argument_name} is {argument!r:.60}. Give a list of {len(cases)}, one for each case.")
    if aggregate_over in names:
        raise InputError("aggregate_over='game' pools the games, so 'game' cannot be an axis, a row or a column.")

    texts = [None] * len(cases) if labels is None else list(map(str, labels))
    binned_values: list[np.ndarray | None] = [None] * len(cases)
    if x is not None and values is not None:
        cases = add_coordinate(cases, x, np.asarray(values).tolist())
    elif x is not None:
        parts = [(*part, text) for case, text in zip(cases, texts, strict=True) for part in _split_runs(case, x)]
        cases, binned_values, texts = map(list, zip(*parts, strict=True))
    if aggregate_over is not None and len({case.spec.horizon for case in cases}) > 1:
        names.append("horizon")
    for name in names:
        cases = add_coordinate(cases, name)

    across_games = aggregate_over is not None or any(x in case.spec.game.parameters for case in cases)
    fields = zip(cases, format_display_names(cases, across_games), texts, binned_values, strict=True)
    items = [PlottedCase(case, name, text, binned_values=run_values) for case, name, text, run_values in fields]
    return items if aggregate_over is None else _pool_games(items, names, quantity)


def read_quantity(case: Case, quantity: str, over_time: bool) -> np.ndarray:
    """Return `quantity` as [seeds, checkpoints] if `over_time`, else its final value, [seeds]. Failed runs are NaN."""
    minimum_ndim = 2 if over_time else 1
    available = [name for name in list_scalar_quantities(case) if len(case.arrays[name].shape) >= minimum_ndim]
    if quantity in available:
        array = case.arrays[quantity]
        checkpoints = slice(None) if over_time else -1
        values = np.asarray(array[:, checkpoints] if len(array.shape) > 1 else array, float)
        failed = has_failed(values if quantity == "regret" else np.asarray(case.arrays["regret"][:, checkpoints]))
        if not np.isnan(values).all() or failed.all():  # otherwise the NaNs are a Dataset's fill values
            return np.where(failed, np.nan, values)
    raise InputError(
        f"The results of {case.title} hold no number {quantity!r} to draw. Record it, or leave that case out. "
        + format_suggestion(quantity, [name for name in available if name != quantity])
    )


def _split_runs(case: Case, x: str) -> list[tuple[Case, np.ndarray | None]]:
    """Return a case for each value of the per-run field `x`, or `case` itself if it has no such field.

    If there are over `_MAX_BINS` values and some has only one run, each case is a bin of about equally many runs, at
    their mean value. The runs' own values are then returned with it.
    """
    run_values = _read_per_run_values(case, x)
    if run_values is None:
        return [(case, None)]
    distinct_values, counts = np.unique(run_values, return_counts=True)
    is_binned = len(distinct_values) > _MAX_BINS and counts.min() == 1
    edges = distinct_values
    if is_binned:
        bin_count = min(_MAX_BINS, math.isqrt(len(run_values)))
        edges = np.unique(np.sort(run_values)[np.arange(bin_count) * len(run_values) // bin_count])
    bin_indices = np.searchsorted(edges, run_values, "right") - 1
    parts: list[tuple[Case, np.ndarray | None]] = []
    for bin_index, edge in enumerate(edges):
        runs = np.flatnonzero(bin_indices == bin_index)
        spec = _set_per_run_parameter(case.spec, x, float(run_values[runs].mean() if is_binned else edge))
        arrays = {name: array[runs] for name, array in case.arrays.items()}
        part = case._replace(spec=spec, arrays=arrays, runs=case.runs[runs])
        parts.append((part, run_values[runs] if is_binned else None))
    return parts


def _read_per_run_values(case: Case, x: str) -> np.ndarray | None:
    """Return the values [seeds] of a per-run field such as "c2" or "distribution[0]", or None if `case` has none."""
    name = x.partition("[")[0]
    if x in case.coordinates or PER_RUN_PREFIX + name not in case.arrays:
        return None
    values = np.asarray(case.arrays[PER_RUN_PREFIX + name], float)
    if np.isnan(values).all():  # a Dataset's fill values
        return None
    shape = values.shape[1:]
    columns = {f"{name}{list(index) or ''}".replace(" ", ""): i for i, index in enumerate(np.ndindex(shape))}
    column = columns.get(x.replace(" ", ""))
    values = values.reshape(len(values), -1)
    if column is None or np.isnan(values[:, column]).any():
        raise InputError(
            f"{x!r} is not one number of the per-run field {name!r} of {case.title}, whose shape in each run is "
            f"{shape}. Write, for example, {next(iter(columns))!r}."
        )
    return values[:, column]


def _set_per_run_parameter(spec: CaseSpec, x: str, value: float) -> CaseSpec:
    """Return `spec` with the coordinate `x`, in place of the per-run field in its component's name."""
    name = x.partition("[")[0]
    is_learner_field = name.removeprefix("learner_") in spec.learner.settings or name.startswith("learner_")
    component = spec.learner if is_learner_field else spec.environment
    field = name.removeprefix(f"{component.role}_")
    return spec.replace_component(
        component.role,
        arguments={key: text for key, text in component.arguments.items() if key != field},
        parameters={**component.parameters, x: value},
        varied_fields=[*component.varied_fields, field],
    )


def _pool_games(items: list[PlottedCase], kept_names: Collection[str], quantity: str) -> list[PlottedCase]:
    """Return one case for each learner, environment, horizon and value of the games' parameters in `kept_names`."""

    def get_scenario(item: PlottedCase) -> tuple[object, ...]:
        game_values = [item.display_name.values[name] for name in kept_names if name in item.case.spec.game.parameters]
        return item.display_name.format_component("environment"), item.case.rounds[-1], *game_values

    def get_learner(item: PlottedCase) -> str:
        learner = item.display_name.format_component("learner")
        return learner if item.label is None else f"{item.label} ({learner})"

    scales = dict(zip(map(id, items), compute_scales([item.case for item in items], quantity), strict=True))
    scenarios = [
        select_shared_games(group, get_learner, lambda item: get_game_key(item.case, item.display_name))
        for group in group_by(items, get_scenario)
    ]
    title = format_count_range([games.shared_count for games in scenarios], "game")
    if any(games.shared_count < games.total_count for games in scenarios):
        title += f" of {max(games.total_count for games in scenarios):,} that every learner played"
    return [
        _merge_items(group, [scales[id(item)] for item in group], title, kept_names, quantity)
        for games in scenarios
        for group in games.items.values()
    ]


def _merge_items(
    items: list[PlottedCase], scales: list[float], game_name: str, kept_names: Collection[str], quantity: str
) -> PlottedCase:
    """Return the runs of `items`, divided by `scales`, as one case of `game_name` with their shared checkpoints."""
    first = items[0]
    rounds = reduce(np.intersect1d, (item.case.rounds for item in items))
    arrays: dict[str, RunArray] = {}
    for name in dict.fromkeys(["regret", quantity]):
        is_per_round = name in first.case.arrays and len(first.case.arrays[name].shape) > 1
        parts = []
        for item, scale in zip(items, scales, strict=True):
            values = read_quantity(item.case, name, is_per_round) / scale
            parts.append(values[:, np.searchsorted(item.case.rounds, rounds)] if is_per_round else values)
        arrays[name] = np.concatenate(parts)

    game_parameters = first.case.spec.game.parameters
    kept_parameters = {name: value for name, value in game_parameters.items() if name in kept_names}
    spec = first.case.spec.replace_component(
        "game", label=game_name, arguments={}, number=None, parameters=kept_parameters
    )
    spec = replace(spec, record=[name for name, array in arrays.items() if len(array.shape) > 1])
    display_name = first.display_name._replace(
        names=first.display_name.names | {"game": game_name},
        details=first.display_name.details | {"game": []},
        values={name: text for name, text in first.display_name.values.items() if name in spec.coordinates},
    )
    run_counts = [len(item.case.runs) for item in items]
    return PlottedCase(Case(spec, rounds, arrays, np.arange(sum(run_counts))), display_name, first.label, run_counts)
