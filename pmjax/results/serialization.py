"""Case specifications as the JSON that Datasets, result files and sweep manifests store."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from pmjax.results.cases import ROLES, CaseSpec, ComponentSpec
from pmjax.results.code_identity import CodeIdentity
from pmjax.results.coordinates import QUALIFIERS, assign_qualifier_to_component
from pmjax.util.digest import compute_digest

KEY = "case_key"
"""The coordinate that holds each run's `CaseSpec`, because a Dataset's attributes do not survive a join."""

_COMPONENT_FIELDS = ("code", "label", "arguments", "number", "parameters", "varied_fields", "definitions")
_CASE_FIELDS = ("horizon", "seeds", "seed", "record", "engine", "composition")


def encode_specs(specs: Sequence[CaseSpec], versions: Mapping[str, str]) -> dict[str, Any]:
    """Return `specs` as plain data, with each game once. A case has its own versions if they differ from `versions`."""
    games = {spec.game.settings_digest: spec.game.settings for spec in specs}
    game_indices = {digest: index for index, digest in enumerate(games)}
    cases = []
    for spec in specs:
        case = {
            "id": spec.id,
            "coordinates": spec.coordinates,
            "game": game_indices[spec.game.settings_digest],
            "learner": spec.learner.settings,
            "environment": spec.environment.settings,
            **{name: getattr(spec, name) for name in _CASE_FIELDS if getattr(spec, name) is not None},
            "components": {role: _encode_component(component) for role, component in spec.components.items()},
        }
        if spec.experiments:
            case["experiments"] = spec.experiments
        if spec.versions not in (None, versions):
            case["versions"] = spec.versions
        cases.append(case)
    return {"games": list(games.values()), "cases": cases}


@lru_cache(maxsize=8)
def decode_specs(settings_json: str, versions_json: str) -> tuple[CaseSpec, ...]:
    """Return the specifications in the JSON of `encode_specs`, or in that of pmjax 0.1 and 0.2."""
    document = json.loads(settings_json)
    versions = json.loads(versions_json)
    source = compute_digest([settings_json])
    games = [ComponentSpec.from_settings("game", settings) for settings in document["games"]]
    specs = []
    for case in document["cases"]:
        coordinates = case["coordinates"]
        components = [games[case["game"]], *(ComponentSpec.from_settings(role, case[role]) for role in ROLES[1:])]
        if "components" in case:
            components = [_decode_component(x, case["components"][x.role]) for x in components]
        else:
            components = [_migrate_component(x, coordinates[x.role], source) for x in components]
        assigned = {*ROLES, *(name for component in components for name in component.parameters)}
        fields = {name: case[name] for name in (*_CASE_FIELDS, "experiments") if name in case}
        fields |= {component.role: component for component in components}
        fields["qualifiers"] = {name: value for name, value in coordinates.items() if name not in assigned}
        specs.append(CaseSpec(**fields, versions=case.get("versions", versions), source=source))

    # pmjax 0.1 and 0.2 did not store which component a grid parameter belongs to.
    for name in dict.fromkeys(name for spec in specs for name in spec.qualifiers if name not in QUALIFIERS):
        specs = assign_qualifier_to_component(specs, name)
    return tuple(specs)


def read_specs(attributes: Mapping[Any, Any]) -> tuple[CaseSpec, ...]:
    """Return the specifications in a Dataset's `attributes`, in the order of `case_id`."""
    return decode_specs(attributes["settings"], attributes.get("versions", "{}")) if "settings" in attributes else ()


def _encode_component(component: ComponentSpec) -> dict[str, Any]:
    fields = {name: getattr(component, name) for name in _COMPONENT_FIELDS}
    return {name: value for name, value in fields.items() if value or value == ""}


def _decode_component(component: ComponentSpec, fields: dict[str, Any]) -> ComponentSpec:
    code = CodeIdentity(*fields["code"]) if "code" in fields else None
    return replace(replace(component, **fields), code=code)


def _migrate_component(component: ComponentSpec, name: str, source: str) -> ComponentSpec:
    """Return `component` with the label, arguments and number of `name`, which pmjax 0.2 stored only as text."""
    numbered = re.fullmatch(r"(.*) #([1-9][0-9]*)", name, re.DOTALL)
    if numbered and name != component.type_name:
        name = numbered[1]
        # The number is the only record that this component's code differs from that of others.
        code = None if component.role == "game" else CodeIdentity(f"{source} #{numbered[2]}")
        component = replace(component, number=int(numbered[2]), code=code)
    call = re.fullmatch(rf"{re.escape(component.type_name)}(?:\((\w+=.*)\))?", name, re.DOTALL)
    if call is None:
        return replace(component, label=name)

    arguments: dict[str, Any] = {}
    key = ""
    for piece in re.split(r", (?=\w+=)", call[1]) if call[1] else ():
        next_key, _, text = piece.partition("=")
        is_nested = arguments and arguments[key].count("(") > arguments[key].count(")")
        if is_nested or next_key in arguments:
            arguments[key] += f", {piece}"
        else:
            key = next_key
            arguments[key] = text
    return replace(component, arguments={key: _migrate_number(text) for key, text in arguments.items()})


def _migrate_number(text: str) -> object:
    """Return the number that prints as `text`, or else `text`."""
    is_number = re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[-+][0-9]+)?", text) and str(json.loads(text)) == text
    return json.loads(text) if is_number else text
