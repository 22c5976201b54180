"""The base class of learners, environments and their components: a frozen dataclass that is also a pytree."""

import abc
import dataclasses
import numbers
import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np

from pmjax.core.per_run import PerRun, get_per_run_values, is_per_run, select_run
from pmjax.core.types import PyTree
from pmjax.util.errors import InputError
from pmjax.util.signatures import allows_float
from pmjax.util.validation import is_traced


def static(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that is fixed at compile time. Strings, booleans and functions are static without it.

    >>> import pmjax as pm
    >>> class Windowed(pm.Uniform):
    ...     window: int = static(100)  # it could be an array's length
    ...     rate: float = 0.1
    >>> jax.tree.leaves(Windowed())
    [0.1]
    """
    return dataclasses.field(default=default, metadata={"static": True})


def runtime_abstractmethod[F: Callable[..., Any]](method: F) -> F:
    """Mark `method` as abstract at run time only, because a subclass may override an alternative method instead."""
    return abc.abstractmethod(method)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
class PyTreeDataclass(abc.ABC):  # noqa: B024
    """Subclasses become frozen dataclasses and pytrees. Changing a numeric field never causes a compilation."""

    is_builtin: ClassVar[bool] = False
    """True for pmjax's own classes, whose methods read only their arguments. Subclasses do not inherit it."""

    def __init_subclass__(cls) -> None:
        cls.is_builtin = vars(cls).get("is_builtin", False)
        dataclasses.dataclass(frozen=True, repr=False, eq=False)(cls)
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def __post_init__(self) -> None:
        fields = vars(self)
        fields.update({field.name: self._cast_field(field) for field in self._fields()})
        if not any(map(is_per_run, fields.values())):
            fields.update(self.normalize_fields())
            self.validate()
            return
        for run in self.select_runs_to_validate():
            try:
                single_run = select_run(self, run)
                single_run = single_run.replace_unchecked(**single_run.normalize_fields())
                single_run.validate()
            except ValueError as error:
                raise InputError(f"In run {run} of the per_run values: {error}") from None
        shared_names = [name for name, value in fields.items() if not get_per_run_values(value)]
        fields.update({name: getattr(single_run, name) for name in shared_names})

    def _cast_field(self, field: dataclasses.Field[Any]) -> Any:
        """Return the value of `field`, with integers cast to float if its annotation allows floats."""
        value = getattr(self, field.name)
        if _is_static(field, value):
            if is_per_run(value):
                raise InputError(
                    f"{type(self).__name__}'s {field.name} is static: all runs share it, so it cannot be per_run. "
                    "Make one call for each value, or list the values in the grid of a sweep."
                )
            return value
        if not isinstance(value, PerRun | numbers.Real) or not allows_float(field.type, type(self)):
            return value
        return PerRun(value.values * 1.0, value.labels) if isinstance(value, PerRun) else float(value)

    def select_runs_to_validate(self) -> Iterator[int]:
        """Return the indices of the runs whose per-run values must be validated.

        The checks of built-in classes are bounds on entries and on row sums, so the runs with the extremes suffice.
        """
        arrays = list(get_per_run_values(self).values())
        run_counts = [len(array) for array in arrays]
        if len(set(run_counts)) > 1:
            raise InputError(f"The per_run fields have {run_counts} values. Each must have one value for every run.")
        if not arrays or is_traced(arrays):
            return iter([0])
        if not is_fully_builtin(self):
            return iter(range(run_counts[0]))
        row_sums = [array.sum(axis=-1) for array in arrays if array.ndim > 1]
        extreme_runs = {
            int(np.unravel_index(flat_index, array.shape)[0])
            for array in arrays + row_sums
            for flat_index in (array.argmin(), array.argmax())
        }
        return iter(sorted(extreme_runs))

    def normalize_fields(self) -> dict[str, Any]:
        """Return the canonical value of each field that has one. Construction applies them before `validate`."""
        return {}

    def validate(self) -> None:  # noqa: B027
        """Raise a ValueError for an invalid field. Construction calls it; under `jit` or `grad`, fields are tracers."""

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with the fields in `changes` replaced."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def replace_unchecked(self, **changes: Any) -> Self:
        """Return a copy with the attributes in `changes` replaced, without normalising or validating it."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self) | changes)
        return copy

    @classmethod
    def get_snake_case_name(cls) -> str:
        """Return the class name in snake case, as used on the command line and in files."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()

    def to_dict(self) -> dict[str, Any]:
        """Return the name and every field as JSON-compatible data."""
        fields = {field.name: _to_json(getattr(self, field.name)) for field in self._fields()}
        return {"name": self.get_snake_case_name()} | fields

    @property
    def label(self) -> str:
        """The name, followed by the fields that differ from their defaults."""
        arguments = self._format_arguments()
        return f"{self.get_snake_case_name()}({arguments})" if arguments else self.get_snake_case_name()

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        if jax.tree.structure(self) != jax.tree.structure(other):  # type: ignore[operator]
            return False
        return all(map(np.array_equal, jax.tree.leaves(self), jax.tree.leaves(other), strict=True))

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._format_arguments()})"

    def format_changed_fields(self) -> dict[str, str]:
        """Return the text of each field of `to_dict` that differs from its default, by field name."""
        json_values = self.to_dict()

        def format_field(name: str) -> str:
            value = getattr(self, name)
            if is_per_run(value) or find_instances(value, PyTreeDataclass):
                return repr(value)
            return f"{json_values[name]:.10g}" if isinstance(json_values[name], float) else repr(json_values[name])

        return {
            field.name: format_field(field.name)
            for field in self._fields()
            if field.name in json_values and json_values[field.name] != _to_json(field.default)
        }

    def _format_arguments(self) -> str:
        return ", ".join(f"{name}={text}" for name, text in self.format_changed_fields().items())

    def _fields(self) -> tuple[dataclasses.Field[Any], ...]:
        return dataclasses.fields(self)  # type: ignore[arg-type]

    def _flatten(self) -> tuple[list[Any], Any]:
        dynamic_values: dict[str, Any] = {}
        static_values: dict[str, Any] = {}
        for field in self._fields():
            value = getattr(self, field.name)
            (static_values if _is_static(field, value) else dynamic_values)[field.name] = value
        children = [(jax.tree_util.GetAttrKey(name), value) for name, value in dynamic_values.items()]
        return children, (tuple(dynamic_values), tuple(static_values.items()))

    @classmethod
    def _unflatten(cls, structure: Any, children: Any) -> Self:
        dynamic_names, static_items = structure
        self = object.__new__(cls)  # JAX fills pytrees with placeholders, which `validate` must not see
        vars(self).update(zip(dynamic_names, children, strict=True), **dict(static_items))
        return self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Float64Data:
    """Data that reaches the round loop in float64. Compute with `value` inside `with jax.enable_x64(True):`."""

    value: PyTree


def find_instances[T](value: object, cls: type[T]) -> list[T]:
    """Return the outermost instances of `cls` in `value`, searching tuples, lists and dictionaries."""
    if isinstance(value, cls):
        return [value]
    if not isinstance(value, tuple | list | dict):
        return []
    items = value.values() if isinstance(value, dict) else value
    return [instance for item in items for instance in find_instances(item, cls)]


def iterate_subclasses(cls: type[PyTreeDataclass]) -> Iterator[type[PyTreeDataclass]]:
    """Yield every subclass of `cls` that has been defined, each before its own subclasses."""
    for subclass in cls.__subclasses__():
        yield subclass
        yield from iterate_subclasses(subclass)


def is_fully_builtin(value: object) -> bool:
    """Return whether `value` contains only data and classes that declare `is_builtin`, and so no user code."""
    if isinstance(value, PyTreeDataclass):
        return value.is_builtin and all(map(is_fully_builtin, vars(value).values()))
    if isinstance(value, list | tuple):
        return all(map(is_fully_builtin, value))
    data_types = str | numbers.Number | np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct | PerRun
    return value is None or isinstance(value, data_types)


def cast_to_32_bit(tree: PyTree) -> PyTree:
    """Return `tree` with floats cast to float32 and signed integers to int32, except inside `Float64Data` nodes."""

    def cast_leaf(leaf: Any) -> Any:
        dtype = None if isinstance(leaf, Float64Data) else {"f": np.float32, "i": np.int32}.get(leaf.dtype.kind)
        return leaf if dtype is None else leaf.astype(dtype)

    return jax.tree.map(cast_leaf, tree, is_leaf=lambda node: isinstance(node, Float64Data))


def _is_static(field: dataclasses.Field[Any], value: Any) -> bool:
    return field.metadata.get("static", False) or isinstance(value, str | bool) or callable(value)


def _to_json(value: Any) -> Any:
    """Return `value` as JSON-compatible data. Functions become their names, and other objects their `repr`."""
    if isinstance(value, PyTreeDataclass):
        return value.to_dict()
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | jax.Array) and not isinstance(value, jax.core.Tracer):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(value, "__qualname__", None) or repr(value)
