"""Expand one entry of a study, a game, a learner or an environment, into the points of its grid."""

import difflib
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pmjax.core.environment import Environment
from pmjax.core.learner import Learner
from pmjax.core.per_run import is_per_run
from pmjax.files.user_code import is_user_error
from pmjax.games.base import AnyGame
from pmjax.results.cases import ComponentSpec, abbreviate_value, describe_component, format_arguments, group_by
from pmjax.sweeps.distributions import depends_on_game, format_definition, sample_distributions
from pmjax.sweeps.factories import (
    Arguments,
    make_component,
    make_environment,
    make_game,
    make_learner,
    resolve_arguments,
)
from pmjax.sweeps.study_file import DISTRIBUTION_KEYS
from pmjax.util.errors import InputError
from pmjax.util.names import check_names
from pmjax.util.validation import check_limit, validate_integer

MAX_CASES = 100_000

type Coordinate = str | int | float

_OUTCOME_KEYS = (*DISTRIBUTION_KEYS, "environment")  # their values may be draws or nested environments
_BASE_CLASSES: dict[str, type] = {"game": AnyGame, "learner": Learner, "environment": Environment}


class GridPoint(NamedTuple):
    """One point of an entry's grid: the component, its specification, and its `location` for error messages."""

    component: Any
    spec: ComponentSpec
    location: str


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Put `location` before the message of an error in the user's input."""
    try:
        yield
    except ValueError as error:
        if not is_user_error(error):
            raise
        raise InputError(f"{location}: {error}") from error.__cause__ or error


def check_case_count(case_count: int) -> None:
    check_limit(case_count, MAX_CASES, "cases", "Use coarser grids.")


def expand_entry(
    role: str, entry: object, location: str, base_directory: Path, game: AnyGame | None = None, run_count: int = 1
) -> list[GridPoint]:
    """Return the points of the grid of `entry`, or a single point if it has none.

    Args:
        entry: a name, an object, or a table of `name`, arguments, `grid` and `label`.
        base_directory: that of relative paths.
        game: the game of the experiment, which only environments need.
        run_count: the number of values of a distribution that is drawn for each run.
    """
    with prefix_errors(location):
        arguments: Arguments = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
        source = arguments.pop("name", None)
        label = arguments.pop("label", None)
        axes = _read_grid(arguments.pop("grid", {}), arguments)
        _check_table_arguments(source, arguments)
        if not isinstance(label, str | None):
            raise InputError(f"label is {label!r:.60}. It must be text.")
    points = []
    for coordinates in itertools.product(*axes.values()):
        parameters = dict(zip(axes, coordinates, strict=True))
        point_location = f"{location} ({format_arguments(parameters)})" if parameters else location
        with prefix_errors(point_location):
            grid_arguments = {key: axes[key][coordinate] for key, coordinate in parameters.items()}
            point_arguments = arguments | grid_arguments
            keys = [key for key in _OUTCOME_KEYS if game is not None and depends_on_game(point_arguments.get(key))]
            samples = {key: sample_distributions(point_arguments[key], game, run_count) for key in keys}
            component = _instantiate_entry(role, source, point_arguments | samples, base_directory, game)
        spec = replace(describe_component(role, component), parameters=parameters)
        if _stores_arguments(source):
            fields = {key: "environment" if spec.type_name == "delayed" else key for key in keys}
            spec = spec.add_definitions({fields[key]: format_definition(point_arguments[key]) for key in keys})
        points.append(GridPoint(component, spec, point_location))

    # All the points share one name, which omits the fields that vary, because the grid's coordinates show those.
    first = points[0].spec
    varied_fields = list(axes)
    if role != "game":
        for key, value in first.settings.items():
            if key not in axes and any(point.spec.settings.get(key) != value for point in points):
                varied_fields.append(key)
    if label is not None:
        name_arguments = {}
    elif role == "game" or (first.type_name == "replay" and (axes or "file" in arguments)):
        name_arguments = {key: _to_name_argument(value) for key, value in arguments.items()}
    else:
        name_arguments = {key: text for key, text in first.arguments.items() if key not in varied_fields}
    if label is None and (first.label or any(point.spec.type_name != first.type_name for point in points)):
        label = first.base_name
    name: dict[str, Any] = {"label": label, "arguments": name_arguments, "varied_fields": varied_fields}
    return [point._replace(spec=replace(point.spec, **name)) for point in points]


def _stores_arguments(source: object) -> bool:
    """Return whether `source` keeps each argument as the field of that name. A user's function may not."""
    return ":" not in source if isinstance(source, str) else isinstance(source, type | Environment)


def _check_table_arguments(source: object, arguments: Arguments) -> None:
    """Reject a table as an argument of a built-in component, or one that is probably a misspelt `grid`."""
    for key, value in arguments.items():
        is_table = isinstance(value, Mapping) and "per_run" not in value
        if isinstance(source, str) and is_table and key not in _OUTCOME_KEYS:
            is_user_defined = ":" in source
            if not is_user_defined or _is_typo_of(key, "grid"):
                raise InputError(f"{key!r} cannot be a table. Did you mean 'grid', or {key} = {{ per_run = [...] }}?")


def _is_typo_of(key: object, expected: str) -> bool:
    return bool(difflib.get_close_matches(str(key).lower(), [expected], cutoff=0.5))


def _read_grid(grid: object, fixed_arguments: Arguments) -> dict[str, dict[Coordinate, object]]:
    """Return each parameter's values, under the coordinates that represent them."""
    if not isinstance(grid, Mapping):
        raise InputError(f"grid is {grid!r:.60}. Give a list for each parameter, as in grid = {{ c2 = [0.1, 0.3] }}.")
    axes = {}
    for key, axis in grid.items():
        values = _read_range(key, axis) if isinstance(axis, Mapping) else axis
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple | range) or not values:
            raise InputError(f"The grid of {key} is {axis!r:.60}. Give a list of at least one value.")
        if key in fixed_arguments:
            raise InputError(f"{key} has both a value and a grid. Remove one.")
        check_case_count(len(values))
        coordinates = list(map(_to_coordinate, values))
        for indices in group_by(range(len(values)), coordinates.__getitem__):
            if len(indices) == 1:
                continue
            if len({id(values[i]) for i in indices if callable(values[i])}) < len(indices):
                raise InputError(f"The grid of {key} holds {coordinates[indices[0]]!r:.60} twice. Remove one.")
            for number, i in enumerate(indices, 1):  # different functions with one name, such as "<lambda>"
                coordinates[i] = f"{coordinates[i]} #{number}"
        axes[key] = dict(zip(coordinates, values, strict=True))
    check_case_count(math.prod(map(len, axes.values())))
    return axes


def _read_range(key: str, table: Mapping[str, Any]) -> range:
    """Return the values of `{ range = stop }` or `{ range = [start, stop, step] }`, as in Python."""
    check_names(f"key of the grid of {key}:", table, ["range"])
    bounds = table.get("range", [])
    bounds = bounds if isinstance(bounds, list | tuple) else [bounds]
    if not 1 <= len(bounds) <= 3 or list(bounds[2:]) == [0]:
        raise InputError(
            f"The range of {key} is {bounds!r:.60}. Give stop, [start, stop], or [start, stop, step] with step ≠ 0."
        )
    return range(*(validate_integer(f"A bound of the range of {key}", x, -(2**61), 2**61) for x in bounds))


def _to_name_argument(value: object) -> Coordinate:
    coordinate = _to_coordinate(value)
    return abbreviate_value(coordinate) if isinstance(coordinate, str) else coordinate


def _to_coordinate(value: object) -> Coordinate:
    """Return a number or text as it is, and a list or any other object as text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping) and depends_on_game(value):
        return format_definition(value)
    if isinstance(value, list | tuple):
        return json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    return getattr(value, "__name__", None) or str(value)


def _instantiate_entry(
    role: str, source: object, arguments: Arguments, base_directory: Path, game: AnyGame | None
) -> Any:
    arguments = resolve_arguments(arguments, game, base_directory)
    if role == "game":
        per_run_keys = [key for key, value in arguments.items() if is_per_run(value)]
        if per_run_keys:
            raise InputError(f"All runs share the game, so its {per_run_keys[0]} cannot be per_run. Use a grid.")
        if isinstance(source, str) and "file" in arguments:
            raise InputError(
                "Give a game's 'name' in the catalogue or its 'file', not both. 'label' names it in tables."
            )
        if isinstance(source, str | None):
            return make_game(source, arguments, base_directory)
    if source is None:
        hints = [f" Is {key!r} a typo for it?" for key in arguments if _is_typo_of(key, "name")]
        raise InputError(f"The key 'name' is missing.{''.join(hints)}")
    if not isinstance(source, str):
        return make_component(role, _BASE_CLASSES[role], str(_to_coordinate(source)), source, arguments)
    if game is None:
        return make_learner(source, arguments, base_directory)
    return make_environment(source, arguments, game, base_directory)
