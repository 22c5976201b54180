"""A case is one learner on one game in one environment: its specification, and a view of its fresh or stored arrays."""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np

from pmjax.results.code_identity import CodeIdentity, compute_source_digest
from pmjax.results.result import Result
from pmjax.util.digest import compute_digest

if TYPE_CHECKING:
    import xarray

type Results = Result | xarray.Dataset | Sequence[Result | xarray.Dataset]
type Coordinates = Mapping[str, Any]
"""Text and numbers by name."""

ROLES = ("game", "learner", "environment")

_LONG_ARRAY = re.compile(r"\[[-+\d.e,\s\[\]]{48,}\]")
_MAX_VALUE_CHARACTERS = 160


@dataclass(frozen=True, eq=False)
class ComponentSpec:
    """The game, the learner or the environment of a case, as plain data.

    Attributes:
        settings: the component's `to_dict()`.
        settings_digest: the digest of `settings`, which is computed once because a game's tables can be large.
        code: the digests of its user-defined code. None if it has none, or if pmjax 0.2 or earlier stored it.
        label: the name that the user gave it, in place of `type_name`.
        arguments: those that its name shows in parentheses.
        number: the suffix that distinguishes it from other components with the same label and arguments.
        parameters: its grid point, by coordinate name.
        varied_fields: the keys of `settings` that its grid varies.
        definitions: for each of `settings` whose numbers depend on the game, the study's text, such as "uniform".
    """

    role: str
    settings: Mapping[str, Any]
    settings_digest: str
    code: CodeIdentity | None = None
    label: str | None = None
    arguments: Coordinates = field(default_factory=dict)
    number: int | None = None
    parameters: Coordinates = field(default_factory=dict)
    varied_fields: Sequence[str] = ()
    definitions: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_settings(cls, role: str, settings: Mapping[str, Any]) -> Self:
        return cls(role, settings, compute_digest([json.dumps(settings)]))

    @property
    def type_name(self) -> str:
        """The name of the game, or of the learner's or the environment's class in snake case."""
        return self.settings.get("name") or self.role

    @property
    def base_name(self) -> str:
        return self.type_name if self.label is None else self.label

    @cached_property
    def name(self) -> str:
        """The value of the case's coordinate `role`, such as "bobw_global(c2=0.5)" or "game #2"."""
        name = self.base_name
        if self.arguments:
            name += f"({format_arguments(self.arguments)})"
        return name if self.number is None else f"{name} #{self.number}"

    @property
    def fixed_settings(self) -> dict[str, Any]:
        """The settings that all the points of its grid share, with `definitions` in place of their numbers."""
        settings = {**self.settings, **self.definitions}
        return {key: value for key, value in settings.items() if key not in self.varied_fields}

    @cached_property
    def definition_key(self) -> str:
        """Equal for components with equal settings, and for those with equal `definitions` in different games."""
        return json.dumps({**self.settings, **self.definitions}) if self.definitions else self.settings_digest

    def add_definitions(self, definitions: Mapping[str, str]) -> Self:
        """Return a copy that has `definitions`, and shows them among its arguments."""
        shown = {key: abbreviate_value(repr(text)) for key, text in definitions.items() if key in self.arguments}
        return replace(self, definitions=definitions, arguments={**self.arguments, **shown})


@dataclass(frozen=True, eq=False, repr=False)
class CaseSpec:
    """The inputs and the names of a case. Specifications are equal if their `id`s are.

    Attributes:
        seeds: the number of runs.
        seed: the random seed, or a list of them for runs that were pooled.
        engine: None in files of pmjax 0.1.
        composition: see `Result.composition`.
        qualifiers: the coordinates that belong to no component, such as "horizon" among cases of several horizons.
        experiments: the numbers, from 1, of the experiments of a study that contain the case. Not part of `id`.
        versions: those of the libraries that computed a stored case. Not part of `id`.
        source: equal for cases that were stored, and hence named, together. Not part of `id`.
    """

    game: ComponentSpec
    learner: ComponentSpec
    environment: ComponentSpec
    horizon: int
    seeds: int
    seed: int | list[int]
    record: Sequence[str]
    engine: str | None = None
    composition: str | None = None
    qualifiers: Coordinates = field(default_factory=dict)
    experiments: Sequence[int] = ()
    versions: Mapping[str, str] | None = None
    source: str = ""

    @property
    def components(self) -> dict[str, ComponentSpec]:
        return {role: getattr(self, role) for role in ROLES}

    @cached_property
    def coordinates(self) -> Coordinates:
        """The names of the components, then their grid parameters, then the qualifiers."""
        names = {role: component.name for role, component in self.components.items()}
        parameters = {**self.game.parameters, **self.learner.parameters, **self.environment.parameters}
        return {**names, **parameters, **self.qualifiers}

    @property
    def title(self) -> str:
        """The coordinates as text, for messages."""
        return ", ".join(value if name in ROLES else f"{name}={value}" for name, value in self.coordinates.items())

    @cached_property
    def id(self) -> str:
        """A digest of the inputs and the coordinates. It is the same in every process, and after saving and loading."""
        components = [(x.settings_digest, x.code) for x in self.components.values()]
        inputs = [components, self.horizon, self.seeds, self.seed, self.record, self.engine]
        return compute_digest([json.dumps([inputs, self.coordinates])])

    def replace_component(self, role: str, **changes: Any) -> Self:
        """Return a copy in which the component `role` has the given field values."""
        replacement: dict[str, Any] = {role: replace(self.components[role], **changes)}
        return replace(self, **replacement)

    def add_qualifier(self, name: str, value: object) -> Self:
        return replace(self, qualifiers={**self.qualifiers, name: value})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CaseSpec) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return self.id


class RunArray(Protocol):
    """An array [seeds, ...] that may be read from disk only when it is indexed."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, key: Any, /) -> Any: ...


class Case(NamedTuple):
    """A case's specification and arrays. `rounds`, `runs` and `actions` label their axes; None means all actions."""

    spec: CaseSpec
    rounds: np.ndarray
    arrays: Mapping[str, RunArray]
    runs: np.ndarray
    actions: np.ndarray | None = None

    @property
    def coordinates(self) -> Coordinates:
        return self.spec.coordinates

    @property
    def title(self) -> str:
        return self.spec.title

    def get_final_regret(self) -> np.ndarray:
        """Return the regret at the last checkpoint, [seeds]."""
        return np.asarray(self.arrays["regret"][:, -1])


def describe_component(role: str, component: Any, code: CodeIdentity | None = None) -> ComponentSpec:
    """Return the specification of a game, a learner or an environment, with its non-default fields as arguments.

    Args:
        code: the digests that were taken when the component ran. By default, only its present source is digested.
    """
    if role == "game":
        return ComponentSpec.from_settings(role, component.to_dict())
    if code is None and (source_digest := compute_source_digest(component)):
        code = CodeIdentity(source_digest)
    settings = json.loads(_strip_addresses(json.dumps(component.to_dict())))
    arguments = {name: _strip_addresses(text) for name, text in component.format_changed_fields().items()}
    spec = replace(ComponentSpec.from_settings(role, settings), code=code, arguments=arguments)
    overrides_label = role == "learner" and _strip_addresses(component.label) != spec.name
    if overrides_label:
        return replace(spec, label=component.label, arguments={})
    return replace(spec, arguments={name: abbreviate_value(text) for name, text in arguments.items()})


def abbreviate_value(text: str) -> str:
    """Return the text of a field's value, short enough for a name. A long array is rounded, or else digested.

    >>> abbreviate_value(str([1 / 3] * 3)), abbreviate_value(str(list(range(100)))).startswith("[array ")
    ('[0.3333, 0.3333, 0.3333]', True)
    """

    def abbreviate_array(array: re.Match[str]) -> str:
        rounded = re.sub(r"\d+\.\d{5,}(e[-+]\d+)?", lambda number: f"{float(number[0]):.4g}", array[0])
        return f"[array {compute_digest([array[0]])[:8]}]" if _LONG_ARRAY.fullmatch(rounded) else rounded

    shortened = _LONG_ARRAY.sub(abbreviate_array, text)
    return shortened if len(shortened) <= _MAX_VALUE_CHARACTERS else f"[value {compute_digest([text])[:8]}]"


def format_arguments(arguments: Coordinates) -> str:
    return ", ".join(f"{name}={value}" for name, value in arguments.items())


def group_by[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Return the groups of `items` with equal keys, in order of first appearance."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _strip_addresses(text: str) -> str:
    """Remove the memory addresses in default `repr`s, which differ between processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+>", ">", text)
