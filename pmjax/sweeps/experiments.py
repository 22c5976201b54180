"""Expand the experiments of a study into the combinations of their games, learners, environments and horizons."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pmjax.results.cases import ROLES
from pmjax.run.problem import MAX_HORIZON, SimulationSize
from pmjax.sweeps.entries import GridPoint, check_case_count, expand_entry, prefix_errors
from pmjax.util.errors import InputError
from pmjax.util.names import check_names
from pmjax.util.validation import check_boolean, validate_integer

_STUDY_KEYS = ("seeds", "seed", "checkpoints", "record", "block", "engine", "experiment")
_INHERITED_KEYS = ("horizon", "skip_unsupported")  # an experiment's value overrides the study's
_ENTRY_KEYS = [key for role in ROLES for key in (role, f"{role}s")]


class Combination(NamedTuple):
    """One case of the experiment with the number `experiment`. `points` are its game, learner and environment."""

    experiment: int
    points: tuple[GridPoint, ...]
    size: SimulationSize
    skip_unsupported: bool

    @property
    def location(self) -> str:
        """The entries of the case, for error messages."""
        return ", ".join([f"experiment {self.experiment}", *(point.location for point in self.points)])


def expand_experiments(document: Mapping[str, Any], base_directory: Path) -> list[Combination]:
    """Validate the keys of the study `document`, and return the combinations of all its experiments.

    Args:
        base_directory: that of relative paths.
    """
    check_names("top-level key", document, [*_INHERITED_KEYS, *_STUDY_KEYS])
    required_keys = ["seeds"] if "experiment" in document else ["horizon", "seeds", "experiment"]
    for key in required_keys:
        if key not in document:
            raise InputError(f"The key {key!r} is missing. Give horizon and seeds, and then each [[experiment]].")
    experiments = to_list(document["experiment"])
    if not experiments:
        raise InputError("The list 'experiment' is empty. Give at least one.")
    _read_sizes({"horizon": 1, **document})  # errors in the study's own values get no experiment's location

    combinations: list[Combination] = []
    for number, experiment in enumerate(experiments, 1):
        with prefix_errors(f"experiment {number}"):
            _check_experiment_keys(experiment)
            for combination in _expand_experiment(number, {**document, **experiment}, base_directory):
                combinations.append(combination)
                check_case_count(len(combinations))
    return combinations


def to_list(value: Any) -> list[Any]:
    """Return the items of a list, a tuple or a range, or else a list of `value` alone."""
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _check_experiment_keys(experiment: object) -> None:
    if not isinstance(experiment, Mapping):
        raise InputError(f"Got {experiment!r:.60}. Give a table of game, learners and environments.")
    misplaced = [key for key in experiment if key in _STUDY_KEYS]
    if misplaced:
        raise InputError(f"{misplaced[0]!r} applies to the whole study. Move it above the first [[experiment]].")
    check_names("key", experiment, [*_ENTRY_KEYS, *_INHERITED_KEYS])


def _expand_experiment(number: int, options: Mapping[str, Any], base_directory: Path) -> Iterator[Combination]:
    """Yield the combinations of one experiment. `options` has its keys and those of the study."""
    sizes = _read_sizes(options)
    skip_unsupported = options.get("skip_unsupported", False)
    check_boolean("skip_unsupported", skip_unsupported)

    def expand_role(role: str, game: Any = None) -> list[GridPoint]:
        entry_lists = [to_list(options[key]) for key in (role, f"{role}s") if key in options]
        if len(entry_lists) != 1 or not entry_lists[0]:
            raise InputError(f"Give either one {role!r} or a list of '{role}s'.")
        return [
            point
            for entry_number, entry in enumerate(entry_lists[0], 1)
            for point in expand_entry(role, entry, f"{role} {entry_number}", base_directory, game, sizes[0].seeds)
        ]

    games = expand_role("game")
    learners = expand_role("learner")
    for game in games:
        environments = expand_role("environment", game.component)
        check_case_count(len(games) * len(learners) * len(environments) * len(sizes))
        for learner, environment, size in itertools.product(learners, environments, sizes):
            yield Combination(number, (game, learner, environment), size, skip_unsupported)


def _read_sizes(options: Mapping[str, Any]) -> list[SimulationSize]:
    """Return the size of a simulation for each horizon in `options`."""
    if "horizon" not in options:
        raise InputError("The key 'horizon' is missing. Give it for the study or for each experiment.")
    values = options["horizon"].tolist() if hasattr(options["horizon"], "tolist") else options["horizon"]
    horizons = [validate_integer("horizon", value, 1, MAX_HORIZON) for value in to_list(values)]
    if not horizons or len(set(horizons)) < len(horizons):
        raise InputError(f"horizon is {horizons!r:.60}. Give one horizon, or a list of distinct horizons.")
    return [SimulationSize.from_arguments(x, options["seeds"], options.get("seed", 0)) for x in horizons]
