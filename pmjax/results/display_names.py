"""The names of cases in figures and tables: the names that papers use, or the user's labels."""

import math
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from pmjax.games.catalogue import CATALOGUE
from pmjax.results.cases import ROLES, Case, CaseSpec, ComponentSpec, group_by
from pmjax.util.display import format_cell

_PAPER_NAMES = {
    "learner": {
        "bobw": "BOBW",
        "bobwlocal": "BOBW-local",
        "bobwglobal": "BOBW-global",
        "expbyopt": "ExpByOpt",
        "feedexp3": "FeedExp3",
        "tsallisinf": "Tsallis-INF",
        "tspm": "TSPM",
        "bpmts": "BPM-TS",
        "cbp": "CBP",
        "randcbp": "RandCBP",
        "neighborhoodwatch2": "NeighbourhoodWatch2",
        "pmdmed": "PM-DMED",
        "uniform": "Uniform",
        "ids": "IDS",
        "rex3": "REX3",
        "cbpside": "CBPside",
        "randcbpside": "RandCBPside",
        "e2dpmside": "E2D.PMSide",
    },
    "environment": {
        name: name.capitalize()
        for name in (
            "stochastic",
            "corrupted",
            "switching",
            "replay",
            "adaptive",
            "bernoulli",
            "linear",
            "contextual",
            "delayed",
        )
    },
}
_MAX_DIGITS = 17  # enough to distinguish any two floats
_MAX_ARRAY_CHARACTERS = 20  # longer arrays are shown as numbers, such as "#2"
_MAX_TEXT_CHARACTERS = 60  # longer text, such as the `repr` of a network, is treated as an array

type _Scopes = dict[Hashable, dict[str, Mapping[str, Any]]]
"""For each scope within which names must differ, the fields of the components by their names."""


class DisplayName(NamedTuple):
    """A case's coordinates as figures and tables show them.

    Attributes:
        names: of the game, the learner and the environment.
        details: by role, the items in parentheses after the name, such as "c2=0.5".
        values: of the other coordinates, rounded.
        roles: for each of those coordinates in any of the cases, the role that it describes.
    """

    names: dict[str, str]
    details: dict[str, list[str]]
    values: dict[str, str]
    roles: dict[str, str]

    def format_component(self, role: str) -> str:
        """Return the game, the learner or the environment with its grid parameters: "BOBW-global (c2=0.5)"."""
        return self.format_coordinates(self.get_coordinate_names(role))

    def format_value(self, coordinate: str) -> str:
        """Return the value of `coordinate` without its name, for a tick. It is empty if the case has none."""
        return self.values.get(coordinate) or self.format_coordinates([coordinate])

    def get_coordinate_names(self, role: str) -> list[str]:
        """Return `role` and the names of the case's coordinates that describe it."""
        return [role, *(name for name in self.values if self.roles[name] == role)]

    def format_coordinates(self, coordinates: Collection[str]) -> str:
        """Return those of `coordinates` that the case has, as text."""
        parts = []
        for role in "learner", "game", "environment":
            selected = [name for name in self.get_coordinate_names(role)[1:] if name in coordinates]
            parameters = [f"{name.removeprefix(f'{role}_')}={self.values[name]}" for name in selected]
            if role in coordinates:
                details = ", ".join(self.details[role] + parameters)
                parts.append(f"{self.names[role]} ({details})" if details else self.names[role])
            else:
                parts += parameters
        return ", ".join(parts)


def format_display_names(cases: Sequence[Case], across_games: bool = False) -> list[DisplayName]:
    """Return the display name of each of `cases`, from `collect_cases`. Different coordinates give different names.

    A learner shows the constants that differ from its defaults. An environment shows only what distinguishes it from
    others of its class in the same game, so that "Stochastic" is one column across games.

    Args:
        across_games: match environments between games even if each game has several of one class. An array that
            differs by game is then shown as its number within the game.
    """
    specs = [case.spec for case in cases]
    roles = {name: "learner" for spec in specs for name in spec.qualifiers}
    roles |= {name: role for spec in specs for role, x in spec.components.items() for name in x.parameters}
    display_names = [DisplayName({}, {}, {}, roles) for _ in specs]
    for name in dict.fromkeys(name for spec in specs for name in spec.coordinates if name not in ROLES):
        indices = [i for i, spec in enumerate(specs) if name in spec.coordinates]
        for i, text in zip(indices, _format_values([specs[i].coordinates[name] for i in indices]), strict=True):
            display_names[i].values[name] = text
    for role in ROLES:
        names = [_format_base_name(spec.components[role]) for spec in specs]
        for indices in group_by(range(len(specs)), names.__getitem__):
            all_details = _format_details([specs[i] for i in indices], role, across_games)
            for i, details in zip(indices, all_details, strict=True):
                display_names[i].names[role] = names[i]
                display_names[i].details[role] = details
    return display_names


def get_paper_name(role: str, name: str) -> str:
    """Return the name that papers use for a built-in class or a catalogue game. Other names are unchanged."""
    if role == "game":
        return name.replace("_", " ").capitalize() if name in CATALOGUE else name
    return _PAPER_NAMES[role].get(name.replace("_", ""), name)


def _format_base_name(component: ComponentSpec) -> str:
    if component.base_name == component.type_name:
        return get_paper_name(component.role, component.type_name)
    if component.role == "environment":  # the label "stochastic" reads alike on a Bernoulli and on a Stochastic
        return _PAPER_NAMES["environment"].get(component.name, component.name)
    return component.name


def _format_details(specs: list[CaseSpec], role: str, across_games: bool) -> list[list[str]]:
    """Return the details of the component `role` in each of `specs`, in all of which it has the same base name."""

    def get_scope(spec: CaseSpec) -> Hashable:
        return (spec.game.name, *spec.game.parameters.items()) if role == "environment" else None

    scopes: _Scopes = {}
    for spec in specs:
        component = spec.components[role]
        scopes.setdefault(get_scope(spec), {})[component.name] = _get_candidate_fields(component)
    differing_keys = {
        key
        for scope in scopes.values()
        for key in {key for fields in scope.values() for key in fields}
        if len({repr(fields.get(key)) for fields in scope.values()}) > 1
    }
    if across_games and role == "environment":
        scopes = _number_game_specific_arrays(scopes)
    details = {name: _format_fields(scope, role, differing_keys) for name, scope in scopes.items()}
    return [details[get_scope(spec)][spec.components[role].name] for spec in specs]


def _number_game_specific_arrays(scopes: _Scopes) -> _Scopes:
    """Replace each array that is not in every scope by its number among the values of that field in its own scope."""
    numbers: dict[Hashable, dict[str, dict[str, int]]] = {}  # by scope, field and value
    for scope, components in scopes.items():
        numbers[scope] = {}
        for fields in components.values():
            for key, value in fields.items():
                field_numbers = numbers[scope].setdefault(key, {})
                field_numbers.setdefault(_format_value(value, _MAX_DIGITS), len(field_numbers) + 1)

    def replace_array(scope: Hashable, key: str, value: object) -> object:
        """Return the number in a list, so that it is still shown only if no scalar distinguishes the components."""
        text = _format_value(value, _MAX_DIGITS)
        is_in_every_scope = all(text in scope_numbers.get(key, ()) for scope_numbers in numbers.values())
        return [f"#{numbers[scope][key][text]}"] if _is_array(value) and not is_in_every_scope else value

    return {
        scope: {
            name: {key: replace_array(scope, key, value) for key, value in fields.items()}
            for name, fields in components.items()
        }
        for scope, components in scopes.items()
    }


def _get_candidate_fields(component: ComponentSpec) -> Mapping[str, Any]:
    """Return the fields that may appear among the details of `component`."""
    if component.base_name != component.type_name:
        return {}
    if component.role == "game":
        return component.arguments or {"actions": len(component.settings["actions"])}
    if component.role == "learner":
        return {key: value for key, value in component.settings.items() if key in component.arguments}
    return {key: value for key, value in component.fixed_settings.items() if key != "name"}


def _format_fields(fields: dict[str, Mapping[str, Any]], role: str, differing_keys: set[str]) -> dict[str, list[str]]:
    """Return distinct details for each component name in `fields`: numbers first, then arrays, then "#1", "#2"."""
    details: dict[str, list[str]] = {name: [] for name in fields}
    keys = dict.fromkeys(key for x in fields.values() for key in x if role == "learner" or key in differing_keys)
    array_keys = {key for x in fields.values() for key, value in x.items() if _is_array(value)}
    for key in sorted(keys, key=array_keys.__contains__):
        are_distinct = len(set(map(tuple, details.values()))) == len(details)
        if role != "learner" and key in array_keys and are_distinct:
            break
        names = [name for name in fields if key in fields[name]]
        for name, text in zip(names, _format_values([fields[name][key] for name in names]), strict=True):
            omits_key = role == "environment" and (key == "distribution" or _is_array(fields[name][key]))
            details[name].append(text if omits_key else f"{key}={text}")
    for names in group_by(fields, lambda name: tuple(details[name])):
        if len(names) > 1:
            for number, name in enumerate(names, 1):
                details[name].append(f"#{number}")
    return details


def _is_array(value: object) -> bool:
    """Return whether `value` is or holds a list, a list as text, long text, or the digest of a log."""
    if isinstance(value, dict):
        return any(map(_is_array, value.values()))
    if isinstance(value, str):
        return "[" in value or "sha256" in value or len(value) > _MAX_TEXT_CHARACTERS
    return isinstance(value, list)


def _is_uniform(values: list[object]) -> bool:
    """Return whether `values` is a uniform distribution over several outcomes, up to the rounding of float32."""
    is_constant = len(values) > 1 and all(value == values[0] for value in values)
    return is_constant and isinstance(values[0], float) and math.isclose(values[0], 1 / len(values), rel_tol=1e-7)


def _format_values(values: list[object]) -> list[str]:
    """Return `values` as text with three significant digits, or as many as distinguish them."""
    distinct = {repr(value): value for value in values}
    for digits in range(3, _MAX_DIGITS + 1):
        texts = {key: _format_value(value, digits) for key, value in distinct.items()}
        if len(set(texts.values())) == len(texts):
            break
    if any(_is_array(distinct[key]) and len(text) > _MAX_ARRAY_CHARACTERS for key, text in texts.items()):
        texts = {key: f"#{i}" if _is_array(distinct[key]) else texts[key] for i, key in enumerate(texts, 1)}
    return [texts[repr(value)] for value in values]


def _format_value(value: object, digits: int) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 10**digits <= abs(value) + 0.5 < 1e7 else f"{value:.{digits}g}"
    if isinstance(value, dict):  # a nested component
        fields = ", ".join(f"{key}={_format_value(x, digits)}" for key, x in value.items() if key != "name")
        return f"{value['name']}({fields})" if fields else value["name"]
    if isinstance(value, list):
        return "uniform" if _is_uniform(value) else "[" + ", ".join(_format_value(x, digits) for x in value) + "]"
    if _is_array(value):
        return re.sub(r"\d+\.\d+(e-?\d+)?", lambda match: _format_value(float(match[0]), digits), format_cell(value))
    return format_cell(value)
