"""Lookup by the names that users type, with a suggestion for a misspelled name."""

import difflib
from collections.abc import Callable, Iterable, Mapping

from pmjax.util.errors import InputError
from pmjax.util.signatures import get_parameters

_MAX_LISTED_CHOICES = 20


def format_suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Return sentences that give the closest match to `name`, if any, and list `valid_names`."""
    choices = list(valid_names)
    if not choices:
        return "There are none to choose from."
    by_lowercase = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=0.5)
    suggestion = f"Did you mean {by_lowercase[matches[0]]!r}? " if matches else ""
    ellipsis = ", ..." if len(choices) > _MAX_LISTED_CHOICES else ""
    return f"{suggestion}Choose from: {', '.join(choices[:_MAX_LISTED_CHOICES])}{ellipsis}."


def check_names(noun: str, names: Iterable[object], valid_names: Iterable[str]) -> None:
    """Raise an InputError for the first of `names` that is not in `valid_names`. `noun` is, for example, "game"."""
    choices = list(valid_names)
    for name in names:
        if name not in choices:
            raise InputError(f"Unknown {noun} {name!r}. {format_suggestion(name, choices)}")


def lookup_name[T](noun: str, name: str, registry: Mapping[str, T]) -> T:
    """Return `registry[name]`, or raise an InputError that suggests the closest valid name."""
    check_names(noun, [name], registry)
    return registry[name]


def build_from_registry[T](
    noun: str, name: str, registry: Mapping[str, Callable[..., T]], arguments: Mapping[str, object]
) -> T:
    """Return `registry[name](**arguments)`. An unknown name, or an unknown or missing argument, is an InputError."""
    constructor = lookup_name(noun, name, registry)
    parameters = get_parameters(constructor).values()
    keyword_parameters = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        check_names(f"{name} argument", arguments, [p.name for p in keyword_parameters])
    missing = [repr(p.name) for p in keyword_parameters if p.default is p.empty and p.name not in arguments]
    if missing:
        raise InputError(f"The {noun} {name!r} needs a value for {' and '.join(missing)}.")
    return constructor(**arguments)
