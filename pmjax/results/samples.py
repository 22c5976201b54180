"""One number for each run of each case, indexed by learner and scenario, for comparisons and tables."""

from typing import NamedTuple

import numpy as np

from pmjax.results.cases import Case, Results, group_by
from pmjax.results.display_names import DisplayName, format_display_names
from pmjax.results.joining import collect_cases
from pmjax.results.result import has_failed
from pmjax.util.display import format_list
from pmjax.util.errors import InputError
from pmjax.util.names import check_names
from pmjax.util.progress import show_spinner
from pmjax.util.validation import validate_integer


class Scenario(NamedTuple):
    """What learners must share to be compared. The display names include the grid parameters."""

    game: str
    environment: str
    round: int


class Sample(NamedTuple):
    """The `values` [seeds] of one quantity in one case. They are NaN for runs that have failed."""

    case: Case
    display_name: DisplayName
    learner: str
    scenario: Scenario
    values: np.ndarray


@show_spinner("reading results")
def collect_samples(results: Results, quantity: str, round: int | None, across_games: bool = False) -> list[Sample]:
    """Return a sample for each distinct case that has `quantity`, at the checkpoint `round` or else at its last.

    Args:
        across_games: see `format_display_names`.
    """
    cases = collect_cases(results)
    available = [list_scalar_quantities(case) for case in cases]
    check_names("quantity", [quantity], list(dict.fromkeys(name for names in available for name in names)))
    if round is not None:
        round = validate_integer("round", round, 1, 2**31 - 1)
    samples = {}
    for case, display_name, names in zip(cases, format_display_names(cases, across_games), available, strict=True):
        t = round or int(case.rounds[-1])
        values = _read_values(case, quantity, t) if quantity in names else None
        if values is None:
            continue
        coordinates = set(display_name.get_coordinate_names("learner"))
        if t == case.spec.horizon:  # the scenario shows the horizon
            coordinates.discard("horizon")
        learner = display_name.format_coordinates(coordinates)
        scenario = Scenario(display_name.format_component("game"), display_name.format_component("environment"), t)
        samples[learner, scenario] = Sample(case, display_name, learner, scenario, values)
    if not samples:
        raise InputError(f"None of these cases has {quantity!r}.")
    return list(samples.values())


def group_by_scenario(samples: list[Sample]) -> dict[Scenario, list[Sample]]:
    """Return the samples of each scenario, in order of appearance but with each game's scenarios adjacent."""
    games = group_by(samples, lambda sample: sample.scenario.game)
    return {group[0].scenario: group for game in games for group in group_by(game, lambda sample: sample.scenario)}


def list_scalar_quantities(case: Case) -> list[str]:
    """Return the names of the quantities that are one number for each run, or for each run and checkpoint."""
    names = []
    for name, array in case.arrays.items():
        is_per_round = name in ("regret", *case.spec.record) or "round" in getattr(array, "dims", ())
        if name != "failed" and len(array.shape) == (2 if is_per_round else 1):
            names.append(name)
    return names


def _read_values(case: Case, quantity: str, t: int) -> np.ndarray | None:
    """Return `quantity` at round `t`, [seeds], or None if it is only the NaN with which a Dataset pads the case."""
    if t not in case.rounds:
        nearest = np.sort(sorted(case.rounds, key=lambda checkpoint: abs(checkpoint - t))[:2]).tolist()
        raise InputError(f"Round {t:,} is no checkpoint of {case.title}. The nearest are {format_list(nearest)}.")
    array = case.arrays[quantity]
    is_total = len(array.shape) == 1
    if is_total and t != case.spec.horizon:
        raise InputError(f"{quantity!r} is a total over each whole run, so it has no value at round {t:,}.")
    column = case.rounds.tolist().index(t)
    values = np.asarray(array if is_total else array[:, column], float)
    if quantity == "regret":
        return values
    failed = has_failed(np.asarray(case.arrays["regret"][:, column]))
    if np.isnan(values).all() and not failed.all():
        return None
    return np.where(failed, np.nan, values)
