"""Construction of games, learners and environments from the names and arguments of a study or a command line.

Learners and environments are imported inside functions, so that making a game does not load JAX.
"""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pmjax.files.arrays import read_matrix, read_mean_losses, read_per_run
from pmjax.files.columns import align_contexts, read_contexts
from pmjax.files.games import load_game
from pmjax.files.headers import AmbiguousHeaderError
from pmjax.files.outcomes import load_outcomes
from pmjax.files.tables import TEXT_SUFFIXES, WORKBOOK_SUFFIXES
from pmjax.files.user_code import load_object
from pmjax.files.values import parse_distributions, parse_ratio, parse_vectors
from pmjax.games.base import AnyGame
from pmjax.games.catalogue import CATALOGUE, from_dict
from pmjax.sweeps.study_file import DISTRIBUTION_KEYS
from pmjax.util.errors import InputError
from pmjax.util.names import build_from_registry, check_names, lookup_name
from pmjax.util.signatures import allows_float, get_parameters

if TYPE_CHECKING:
    from pmjax.core.environment import Environment
    from pmjax.core.learner import Learner

type Arguments = dict[str, Any]  # not validated until they reach a constructor

VECTOR_ENVIRONMENTS = {"means": "bernoulli", "theta": "linear"}  # a vector argument, and the environment that has it

_PRESETS = ("theory", "shannon", "heuillet")  # the class methods that a learner's `preset` may name
_MATRIX_KEYS = ("features", "adjacency", "weights")
_ARRAY_SUFFIXES = (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, ".npy")
_OUTCOME_OPTIONS = ("column", "first_index", "columns", "header", "rewards")
_REPLAY_KEYS = ("file", *_OUTCOME_OPTIONS, "contexts", "contexts_file", "contexts_header", "outcomes")
_NESTED_FIELDS = {
    "corrupted": "distribution",
    "switching": "distributions",
    "adaptive": "distributions",
    "delayed": "environment",
}


def make_game(name: str | None, arguments: Arguments, base_directory: Path = Path()) -> AnyGame:
    """Return a game from the catalogue or from `module:function`, or from `arguments["file"]` if `name` is None."""
    if name is not None:
        source = _find_source("game", name, CATALOGUE, base_directory)
        return make_component("game", AnyGame, name, source, arguments)  # type: ignore[type-abstract]
    check_names("key", arguments, ["name", "file", "feedback", "table_labels"])
    if "file" not in arguments:
        raise InputError("A game needs a 'name' from the catalogue, or a 'file'.")
    path = _resolve_path("file", arguments["file"], base_directory)
    feedback = arguments.get("feedback")
    feedback_path = None if feedback is None else _resolve_path("feedback", feedback, base_directory)
    game = load_game(path, feedback_path, table_labels=arguments.get("table_labels"))
    return from_dict(game.to_dict() | {"name": game.name or path.stem})


def make_learner(name: str, arguments: Arguments, base_directory: Path = Path()) -> Learner:
    """Return a built-in learner, or the user's `module:Class`."""
    from pmjax.core.learner import Learner
    from pmjax.learners import LEARNERS

    source = _find_source("learner", name, LEARNERS, base_directory)
    return make_component("learner", Learner, name, source, arguments)  # type: ignore[type-abstract]


def make_environment(name: str, arguments: Arguments, game: AnyGame, base_directory: Path = Path()) -> Environment:
    """Return a built-in environment, or the user's `module:Class`.

    "replay" accepts a `file` instead of `outcomes`, and `means` or `theta` may replace the distributions.
    "delayed" accepts a `distribution` as its environment.
    """
    from pmjax.core.environment import Environment
    from pmjax.environments import ENVIRONMENTS

    arguments = dict(arguments)
    if name == "replay" and "outcomes" not in arguments:
        arguments = _read_replay_files(arguments, game, base_directory)
    if name == "delayed" and "distribution" in arguments and "environment" not in arguments:
        arguments["environment"] = arguments.pop("distribution")
    for key in arguments.keys() & VECTOR_ENVIRONMENTS.keys():
        if name == "stochastic":
            name = VECTOR_ENVIRONMENTS[key]
        elif name in _NESTED_FIELDS:
            field = _NESTED_FIELDS[name]
            if field in arguments:
                raise InputError(f"{key} replaces the {field}, which is given too. Keep one.")
            arguments[field] = make_environment(VECTOR_ENVIRONMENTS[key], {key: arguments.pop(key)}, game)
    source = _find_source("environment", name, ENVIRONMENTS, base_directory)
    return make_component("environment", Environment, name, source, arguments)


def make_component[T](role: str, cls: type[T], name: str, source: object, arguments: Arguments) -> T:
    """Return an instance of `cls`.

    Args:
        role: "game", "learner" or "environment", for error messages, like `name`.
        source: a class or a function to call with `arguments`, or an instance whose fields they replace. For a
            learner's class, `arguments["preset"]` names a class method that returns such an instance.
    """
    is_learner_class = role == "learner" and isinstance(source, type) and issubclass(source, cls)
    if is_learner_class and "preset" in arguments:
        source, arguments = _apply_preset(name, source, arguments)
    component = source
    if isinstance(source, cls):
        fields = dataclasses.fields(source) if dataclasses.is_dataclass(source) else ()
        check_names(f"{type(source).__name__} argument", arguments, [field.name for field in fields])
        component = source.replace(**arguments) if arguments else source  # type: ignore[attr-defined]
    elif callable(source) and (not isinstance(source, type) or issubclass(source, cls)):
        missing_methods = sorted(getattr(source, "__abstractmethods__", ()))
        if missing_methods:
            raise InputError(f"The {role} {name!r} lacks the method {' and '.join(missing_methods)}. Define it.")
        component = build_from_registry(role, name, {name: source}, _parse_ratio_arguments(source, arguments))
    if not isinstance(component, cls):
        raise InputError(
            f"Got {component!r:.60} in place of the {role}. Give a name, or a pmjax.{role.title()} or a subclass of it."
        )
    return component


def resolve_arguments(arguments: Arguments, game: AnyGame | None, base_directory: Path = Path()) -> Arguments:
    """Return `arguments` with files read, tables as `per_run` values or nested environments, and text as numbers.

    The keys `header` and `rewards` describe the files, and are removed if a file uses them.

    Args:
        game: the game, if the arguments are an environment's. Distributions and vectors are parsed only then.
    """
    used_options = set()

    def use_option(name: str) -> Any:
        used_options.add(name)
        return arguments.get(name)

    def read_array(key: str, path: Path) -> np.ndarray:
        if key in VECTOR_ENVIRONMENTS and game is not None and game.vector_form is not None:
            return read_mean_losses(path, game.vector_form, use_option("header"), use_option("rewards"))
        matrix = read_matrix(path, use_option("header"), is_square=key == "adjacency")
        return matrix.ravel() if 1 in matrix.shape and key not in ("features", "adjacency") else matrix

    def resolve_value(key: str, value: object) -> object:
        is_array_file = isinstance(value, str | Path) and Path(value).suffix.lower() in _ARRAY_SUFFIXES
        if is_array_file and key in (*VECTOR_ENVIRONMENTS, *_MATRIX_KEYS):
            return read_array(key, _resolve_path(key, value, base_directory))
        if game is not None and key == "environment" and isinstance(value, Mapping) and "name" in value:
            return _make_nested_environments(value, game, base_directory)
        if game is not None and key in DISTRIBUTION_KEYS:
            return parse_distributions(key, _make_nested_environments(value, game, base_directory), game.dimension)
        if game is not None and key in VECTOR_ENVIRONMENTS:
            return parse_vectors(key, value)
        return value

    def resolve_per_run(key: str, table: Mapping[str, object]) -> object:
        from pmjax.core.per_run import per_run

        check_names(f"key of {key}:", table, ["per_run"])
        values = table["per_run"]
        labels = None
        if isinstance(values, str | Path) and key not in VECTOR_ENVIRONMENTS:
            as_text = game is not None and key in DISTRIBUTION_KEYS
            values, labels = read_per_run(_resolve_path(key, values, base_directory), use_option("header"), as_text)
        try:
            run_values = per_run(resolve_value(key, values))
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
        return dataclasses.replace(run_values, labels=labels) if labels else run_values

    resolved = {}
    for key, value in arguments.items():
        is_per_run = isinstance(value, Mapping) and "per_run" in value
        resolved[key] = resolve_per_run(key, value) if is_per_run else resolve_value(key, value)
    return {key: value for key, value in resolved.items() if key not in used_options}


def _make_nested_environments(value: object, game: AnyGame, base_directory: Path) -> object:
    """Return `value` with each table `{name = ..., ...}` in it replaced by the environment that it describes."""
    if isinstance(value, list):
        return [_make_nested_environments(item, game, base_directory) for item in value]
    if not isinstance(value, Mapping):
        return value
    arguments = dict(value)
    name = arguments.pop("name", None)
    if not isinstance(name, str):
        raise InputError(f"The nested environment {value!r:.60} needs a 'name'. A random distribution needs 'draw'.")
    return make_environment(name, resolve_arguments(arguments, game, base_directory), game, base_directory)


def _read_replay_files(arguments: Arguments, game: AnyGame, base_directory: Path) -> Arguments:
    """Return the arguments of `Replay` from the files that `arguments` name."""
    check_names("replay argument", arguments, _REPLAY_KEYS)
    if "file" not in arguments:
        raise InputError("The environment 'replay' needs a 'file' (--outcomes FILE) or a list of 'outcomes'.")
    log_path = _resolve_path("file", arguments["file"], base_directory)
    options: Arguments = {key: arguments.get(key) for key in _OUTCOME_OPTIONS}
    context_columns = arguments.get("contexts")
    if "contexts_file" in arguments:
        contexts_path = _resolve_path("contexts_file", arguments["contexts_file"], base_directory)
        try:
            contexts = read_contexts(contexts_path, context_columns, arguments.get("contexts_header"))
        except AmbiguousHeaderError as error:
            raise InputError(
                f"{error} For contexts_file, the option is contexts_header (--contexts-header, --no-contexts-header)."
            ) from None
        outcomes = load_outcomes(log_path, game, **options)
        context_values = align_contexts(contexts, log_path)
    elif "contexts_header" in arguments:
        raise InputError("contexts_header describes contexts_file, which is not given. For the log, give header.")
    elif context_columns is None:
        return {"outcomes": load_outcomes(log_path, game, **options)}
    else:
        outcomes = load_outcomes(log_path, game, besides=context_columns, **options)
        contexts = read_contexts(log_path, context_columns, options["header"])
        context_values = contexts.values
    return {"outcomes": outcomes, "contexts": context_values, "context_names": contexts.names}


def _apply_preset(name: str, learner_class: Any, arguments: Arguments) -> tuple[object, Arguments]:
    """Return the learner that `arguments["preset"]` names, and the other arguments, which override its fields."""
    if "preset" in get_parameters(learner_class):  # a field of a user-defined learner
        return learner_class, arguments
    overrides = dict(arguments)
    preset = overrides.pop("preset")
    presets = [method for method in _PRESETS if callable(getattr(learner_class, method, None))]
    check_names(f"{name} preset", [preset], presets)
    return getattr(learner_class, preset)(), _parse_ratio_arguments(learner_class, overrides)


def _find_source(role: str, name: str, built_ins: Mapping[str, object], base_directory: Path) -> object:
    return load_object(name, base_directory) if ":" in name else lookup_name(role, name, built_ins)


def _parse_ratio_arguments(source: Callable[..., object], arguments: Arguments) -> Arguments:
    """Return `arguments` with text such as "1/3" or "20%" as a number, for the float parameters of `source`."""
    parsed = dict(arguments)
    for name, parameter in get_parameters(source).items():
        value = arguments.get(name)
        if isinstance(value, str) and (allows_float(parameter.annotation) or type(parameter.default) is float):
            ratio = parse_ratio(value)
            parsed[name] = value if ratio is None else ratio
    return parsed


def _resolve_path(key: str, value: object, base_directory: Path) -> Path:
    if not isinstance(value, str | Path):
        raise InputError(f"{key} is {value!r:.60}. It must be the path of a file.")
    return base_directory / Path(value).expanduser()
