"""The game and the environment that a command's options describe."""

from pathlib import Path
from typing import TYPE_CHECKING

from pmjax.cli.arguments import parse_component
from pmjax.games.base import AnyGame
from pmjax.games.catalogue import CATALOGUE
from pmjax.sweeps.factories import Arguments, make_environment, make_game, resolve_arguments
from pmjax.util.errors import InputError

if TYPE_CHECKING:
    from pmjax.core.environment import Environment

_MEAN_KEYS = {"distribution", "means", "theta"}
_FILE_FORMAT_KEYS = {"header", "rewards"}  # these also describe a file of means


def parse_game(text: str, feedback: Path | None, table_labels: str | None) -> AnyGame:
    """Return the game that the GAME argument names: a catalogue entry, `module:function` or a file."""
    has_table_options = feedback is not None or table_labels is not None
    is_in_catalogue = text.partition(":")[0] in CATALOGUE
    if is_in_catalogue and has_table_options:
        raise InputError(f"--feedback and --table-labels are for a table of losses, but {text!r} is in the catalogue.")
    is_path = has_table_options or Path(text).is_file() or Path(text.partition("=")[0]).suffix
    if is_path and not is_in_catalogue:
        return make_game(None, {"file": text, "feedback": feedback, "table_labels": table_labels})
    name, arguments = parse_component(text)
    return make_game(name, resolve_arguments(arguments, None))


def parse_environment(game: AnyGame, text: str | None, options: Arguments) -> Environment:
    """Return the environment of `pmjax run`.

    Args:
        text: the value of `--environment`.
        options: the values of the options that are arguments of the environment, by argument name; None if omitted.
    """
    options = {key: value for key, value in options.items() if value is not None}
    name, arguments = parse_component(text or ("replay" if "file" in options else "stochastic"))
    mean_keys = options.keys() & _MEAN_KEYS
    if "file" in options and (mean_keys or name != "replay"):
        conflicting_key = min(mean_keys, default="distribution")
        raise InputError(
            f"--outcomes replays a log, so it takes no --{conflicting_key} or --environment. Give one of them."
        )
    for key, value in options.items():
        if name != "replay" and key not in _MEAN_KEYS | _FILE_FORMAT_KEYS:
            raise InputError(f"--{key.replace('_', '-')} describes a log of outcomes. Give it with --outcomes FILE.")
        if key in arguments:
            raise InputError(f"{key} is given both in --environment and as a separate option. Keep one.")
        arguments[key] = value
    if name in ("stochastic", "corrupted") and not arguments.keys() & _MEAN_KEYS:
        raise InputError(
            f"No source of outcomes is given. Give {_describe_mean_option(game)} separated by commas, --outcomes FILE, "
            "or another --environment."
        )
    return make_environment(name, resolve_arguments(arguments, game), game)


def _describe_mean_option(game: AnyGame) -> str:
    if game.is_finite:
        return f"--distribution with {game.dimension} probabilities"
    return f"--{'theta' if game.arms is None else 'means'} with {game.dimension} numbers"
