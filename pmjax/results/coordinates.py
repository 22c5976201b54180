"""Assign coordinates to cases, so that different components have different names and equal ones have the same name."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pmjax.results.cases import ROLES, Case, CaseSpec, ComponentSpec, abbreviate_value, group_by
from pmjax.results.code_identity import is_same_code
from pmjax.util.errors import InputError
from pmjax.util.names import format_suggestion
from pmjax.util.validation import is_finite_number

VARIANT = "case_variant"
QUALIFIERS = ("horizon", "random_seed", VARIANT)  # the coordinates that distinguish cases with equal names

# For each role, the roles within which a label must denote one component: "Tuned" may differ from game to game.
_LABEL_SCOPES = {"game": (), "environment": ("game",), "learner": ("game", "environment")}

type Renaming = Callable[[list[ComponentSpec]], list[ComponentSpec]]


def name_new_cases(specs: Sequence[CaseSpec]) -> list[CaseSpec]:
    """Return `specs` with the shortest names that distinguish their components. A learner keeps its arguments."""
    for role in _LABEL_SCOPES:
        if role != "learner":
            specs = _rename_components(specs, role, lambda x: x.base_name, _drop_shared_arguments)
        specs = _rename_components(specs, role, lambda x: x.name, _assign_numbers)
    return list(specs)


def disambiguate_cases(cases: Sequence[Case]) -> list[Case]:
    """Return `cases` with coordinates that are equal only where both the inputs and the final regrets are."""
    if not cases:
        raise InputError("There are no results. Pass at least one case.")
    specs = [case.spec for case in cases]
    if len({spec.source for spec in specs}) > 1:  # each source has named only its own cases
        for renaming in _share_definitions, _share_arguments:
            specs = _rename_components(specs, "environment", lambda x: x.base_name, renaming)
        for role in _LABEL_SCOPES:
            if role != "game":
                specs = _rename_components(specs, role, _get_unnumbered_name, _append_differing_fields)
            specs = _rename_components(specs, role, _get_unnumbered_name, _assign_numbers)

    if any("horizon" in spec.qualifiers for spec in specs):
        specs = add_horizon_coordinate(specs)
    for name, attribute in ("horizon", "horizon"), ("random_seed", "seed"):
        for indices in _find_collisions(specs):
            values = [getattr(specs[i], attribute) for i in indices]
            if len(set(map(str, values))) > 1 and name not in specs[indices[0]].coordinates:
                for i, value in zip(indices, values, strict=True):
                    fits_float64 = isinstance(value, int) and value < 2**53
                    specs[i] = specs[i].add_qualifier(name, value if fits_float64 else str(value))

    def get_contents(i: int) -> tuple[str, bytes]:
        qualifiers = {name: value for name, value in specs[i].qualifiers.items() if name != VARIANT}
        return replace(specs[i], qualifiers=qualifiers).id, cases[i].get_final_regret().tobytes()

    for indices in _find_collisions(specs):
        variants = group_by(indices, get_contents)
        if len(variants) > 1:
            for number, variant in enumerate(variants, 1):
                for i in variant:
                    specs[i] = specs[i].add_qualifier(VARIANT, number)
    return [case._replace(spec=spec) for case, spec in zip(cases, specs, strict=True)]


def add_horizon_coordinate(specs: Sequence[CaseSpec]) -> list[CaseSpec]:
    """Return `specs`, each with the coordinate "horizon" if they have several horizons or any has that qualifier."""
    if len({spec.horizon for spec in specs}) == 1 and not any("horizon" in spec.qualifiers for spec in specs):
        return list(specs)
    return [spec if "horizon" in spec.coordinates else spec.add_qualifier("horizon", spec.horizon) for spec in specs]


def add_coordinate(cases: Sequence[Case], name: str, values: Sequence[object] | None = None) -> list[Case]:
    """Return `cases` with the coordinate `name`, for a figure's axis or a selection.

    Args:
        values: one for each case. They replace the arguments and numbers in the names of games and environments. By
            default the values are those of the numeric setting or game argument `name`, in the cases that have one.
    """
    specs = [case.spec for case in cases]
    specs = [_promote_setting(spec, name) for spec in specs] if values is None else _assign_values(specs, name, values)
    if not any(name in spec.coordinates for spec in specs):
        names = [key for spec in specs for key in (*spec.coordinates, *_get_numeric_settings(spec))]
        raise InputError(f"Unknown coordinate {name!r}. {format_suggestion(name, dict.fromkeys(names))}")
    return [case._replace(spec=spec) for case, spec in zip(cases, specs, strict=True)]


def assign_qualifier_to_component(specs: Sequence[CaseSpec], name: str) -> list[CaseSpec]:
    """Turn the qualifier `name` into a parameter of the component whose settings change with it, or that has it."""
    qualified = [spec for spec in specs if name in spec.qualifiers]
    series = group_by(qualified, lambda spec: frozenset(_omit_key(spec.coordinates, name).items()))
    changing_roles = [
        role
        for role in _LABEL_SCOPES
        if any(len({spec.components[role].settings_digest for spec in line}) > 1 for line in series)
    ]
    declaring_roles = [x for x in ROLES[1:] if name.removeprefix(f"{x}_") in qualified[0].components[x].settings]
    role = [*changing_roles, *declaring_roles, "game"][0]
    return [
        _set_parameter(spec, role, name, spec.qualifiers[name]) if name in spec.qualifiers else spec for spec in specs
    ]


def _rename_components(
    specs: Sequence[CaseSpec], role: str, get_name: Callable[[ComponentSpec], str], renaming: Renaming
) -> list[CaseSpec]:
    """Apply `renaming` to each group of components of `role` that share a name and, for a label, its scope."""
    components = [spec.components[role] for spec in specs]
    names = list(map(get_name, components))
    labels = {name for name, component in zip(names, components, strict=True) if component.label is not None}

    def get_scoped_name(i: int) -> tuple[object, ...]:
        scope = [specs[i].components[other] for other in _LABEL_SCOPES[role] if names[i] in labels]
        return names[i], *((x.name, *x.parameters.items()) for x in scope)

    renamed = list(specs)
    for indices in group_by(range(len(specs)), get_scoped_name):
        distinct = list(dict.fromkeys(components[i] for i in indices))  # by identity: many cases share one object
        replacements = dict(zip(distinct, renaming(distinct), strict=True))
        for i in indices:
            replacement: dict[str, Any] = {role: replacements[components[i]]}
            if replacement[role] is not components[i]:
                renamed[i] = replace(specs[i], **replacement)
    return renamed


def _get_unnumbered_name(component: ComponentSpec) -> str:
    return replace(component, number=None).name


def _drop_shared_arguments(components: list[ComponentSpec]) -> list[ComponentSpec]:
    if len({component.name for component in components}) > 1:
        return components
    return [replace(component, arguments={}) for component in components]


def _share_definitions(components: list[ComponentSpec]) -> list[ComponentSpec]:
    """Give a component the definitions, such as "uniform", under which another source has the same settings."""
    definitions = {x.settings_digest: x.definitions for x in components if x.definitions}
    return [x.add_definitions(x.definitions or definitions.get(x.settings_digest, {})) for x in components]


def _share_arguments(components: list[ComponentSpec]) -> list[ComponentSpec]:
    """Give components with equal settings the longest list of arguments that any of them shows.

    One that shows none gets the fields in which `components` differ.
    """

    def get_key(component: ComponentSpec) -> tuple[object, ...]:
        return component.definition_key, *component.parameters.items()

    longest = {get_key(x): x.arguments for x in sorted(components, key=lambda x: len(x.arguments))}
    expanded = _append_differing_fields(components)
    return [replace(component, arguments=longest[get_key(component)] or component.arguments) for component in expanded]


def _append_differing_fields(components: list[ComponentSpec]) -> list[ComponentSpec]:
    all_settings = [component.fixed_settings for component in components]
    keys = _find_differing_keys(all_settings)
    renamed = []
    for component, settings in zip(components, all_settings, strict=True):
        fields = {key: abbreviate_value(repr(settings[key])) for key in keys if key in settings}
        renamed.append(replace(component, arguments={**component.arguments, **fields}))
    return renamed


def _find_differing_keys(all_settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys with several values. A missing key is no difference: a release may add a field."""
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    return [key for key in keys if len({repr(settings[key]) for settings in all_settings if key in settings}) > 1]


def _assign_numbers(components: list[ComponentSpec]) -> list[ComponentSpec]:
    """Number the distinct components of one name, unless their present numbers already distinguish exactly those."""
    families: list[dict[object, list[ComponentSpec]]] = []  # for each distinct component, its members by grid point
    known_numbers: dict[object, int] = {}
    family_counts: Counter[object] = Counter()  # by grid point
    numbers = []
    for component in components:
        point = frozenset(component.parameters.items())
        code = component.code
        identity = point, component.definition_key, code and (code.context, code.behavior or code.source)
        if identity not in known_numbers:
            # Only code and a learner's settings can match without an equal identity. Others need a free grid point.
            is_new = code is None and component.role != "learner" and family_counts[point] == len(families)
            candidates = [] if is_new else families
            matches = (i for i, family in enumerate(candidates) if _is_in_family(component, point, family))
            index = next(matches, len(families))
            if index == len(families):
                families.append({})
            family_counts[point] += point not in families[index]
            families[index].setdefault(point, []).append(component)
            known_numbers[identity] = index + 1
        numbers.append(known_numbers[identity])

    present_numbers = [component.number for component in components]
    if len(set(zip(numbers, present_numbers, strict=True))) == len(families) == len(set(present_numbers)):
        return components
    return [
        replace(x, number=number if len(families) > 1 else None) for x, number in zip(components, numbers, strict=True)
    ]


def _is_in_family(component: ComponentSpec, point: object, family: dict[object, list[ComponentSpec]]) -> bool:
    """Return whether `component` equals the members of `family` at its grid `point`, or else extends their grid."""
    if point in family:
        members = family[point]
        return _has_same_settings(component, members[0]) and is_same_code(component.code, [x.code for x in members])
    first = next(iter(family.values()))[0]
    if component.number != first.number:
        return False
    # Any of a game's settings may change along its grid.
    return component.role == "game" or not _find_differing_keys([component.fixed_settings, first.fixed_settings])


def _has_same_settings(component: ComponentSpec, other: ComponentSpec) -> bool:
    if component.role == "learner":  # a field that only one release has is in the name unless it has its default
        return not _find_differing_keys([component.settings, other.settings])
    return component.definition_key == other.definition_key


def _find_collisions(specs: Sequence[CaseSpec]) -> list[list[int]]:
    """Return the groups of indices of `specs` whose coordinates, apart from `VARIANT`, are equal."""
    groups = group_by(range(len(specs)), lambda i: frozenset(_omit_key(specs[i].coordinates, VARIANT).items()))
    return [indices for indices in groups if len(indices) > 1]


def _get_numeric_settings(spec: CaseSpec) -> dict[str, tuple[str | None, Any]]:
    """Return the role (None for the case itself) and the value of each numeric setting. Later roles take priority."""
    sources: Iterable[tuple[str | None, Mapping[str, Any]]] = [
        ("game", spec.game.arguments),
        ("learner", spec.learner.settings),
        ("environment", spec.environment.settings),
        (None, {"horizon": spec.horizon, "seeds": spec.seeds, "seed": spec.seed}),
    ]
    return {key: (role, x) for role, settings in sources for key, x in settings.items() if is_finite_number(x)}


def _promote_setting(spec: CaseSpec, name: str) -> CaseSpec:
    settings = _get_numeric_settings(spec)
    if name in spec.coordinates or name not in settings:
        return spec
    role, value = settings[name]
    if role is None:
        return spec.add_qualifier(name, value)
    spec = spec.replace_component(role, arguments=_omit_key(spec.components[role].arguments, name))
    return _set_parameter(spec, role, name, value)


def _assign_values(specs: Sequence[CaseSpec], name: str, values: Sequence[object]) -> list[CaseSpec]:
    qualified = []
    for spec, value in zip(specs, values, strict=True):
        for role, component in spec.components.items():
            spec = spec.replace_component(role, parameters=_omit_key(component.parameters, name))
            if role != "learner" and component.label is None:
                spec = spec.replace_component(role, arguments={}, number=None)
        qualified.append(spec.add_qualifier(name, value))
    return qualified if name in QUALIFIERS else assign_qualifier_to_component(qualified, name)


def _set_parameter(spec: CaseSpec, role: str, name: str, value: object) -> CaseSpec:
    component = spec.components[role]
    varied_fields = [*component.varied_fields, name.removeprefix(f"{role}_")]
    spec = spec.replace_component(role, parameters={**component.parameters, name: value}, varied_fields=varied_fields)
    return replace(spec, qualifiers=_omit_key(spec.qualifiers, name))


def _omit_key(mapping: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key != name}
