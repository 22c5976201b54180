"""Digests that distinguish learners or environments whose settings are equal but whose user-defined code differs."""

import contextlib
import dataclasses
import dis
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from pmjax.util.digest import compute_digest

_LIBRARY_PACKAGES = sys.stdlib_module_names | {"pmjax", "jax", "jaxlib", "numpy", "scipy", "optax", "chex"}


class CodeIdentity(NamedTuple):
    """The digests of one component's user-defined code.

    Attributes:
        source: of its bytecode and the plain data that it references. It is independent of the game and the horizon,
            but omits values that are computed as it runs, such as the content of a file.
        behavior: of its traced program and the data that it computes on the host. It omits nothing, but is comparable
            only between simulations with an equal `context`.
        context: of all else that `behavior` depends on, such as the game and the horizon. Empty if nothing was traced.
    """

    source: str
    behavior: str = ""
    context: str = ""


def is_same_code(code: CodeIdentity | None, others: Sequence[CodeIdentity | None]) -> bool:
    """Return whether `code` is the code that all of `others` share. None stands for a built-in component."""
    if code is None or None in others:
        return code in others
    known = [other for other in others if other is not None]
    behaviors = {other.behavior for other in known if code.context and other.context == code.context}
    return code.behavior in behaviors if behaviors else any(other.source == code.source for other in known)


def compute_source_digest(component: object) -> str | None:
    """Return `CodeIdentity.source` of a learner or an environment, or None if it holds no user-defined code."""
    visited: dict[int, object] = {}
    parts = list(_iterate_source(component, visited))
    has_user_code = any(_is_user_defined(x) or isinstance(x, functools.partial) for x in visited.values())
    return compute_digest(parts) if has_user_code else None


def _get_package(value: Any) -> str:
    """Return the top-level package of a function, a class or a module."""
    return str(value.__name__ if isinstance(value, ModuleType) else value.__module__).partition(".")[0]


def _is_user_defined(value: object) -> bool:
    return isinstance(value, FunctionType | type | ModuleType) and _get_package(value) not in _LIBRARY_PACKAGES


def _iterate_source(value: Any, visited: dict[int, object], referrer: str | None = None) -> Iterator[object]:
    """Yield the bytecode and the plain data that are reachable from `value`, in the same order in every process.

    Args:
        referrer: the package whose code refers to `value`. Of other installed packages only names are yielded.
    """
    is_numeric_array = isinstance(value, np.ndarray) and value.dtype != object
    if value is None or is_numeric_array or isinstance(value, str | bytes | int | float | complex | np.generic):
        yield value
    elif isinstance(value, frozenset | set):
        yield sorted(map(repr, value))
    elif isinstance(value, tuple):
        for item in value:
            yield from _iterate_source(item, visited, referrer)
    elif id(value) not in visited:
        visited[id(value)] = value
        yield value.__name__ if isinstance(value, FunctionType | type) else type(value).__name__
        if _is_user_defined(value):
            package = _get_package(value)
            is_installed = "site-packages" in str(getattr(sys.modules.get(package), "__file__", ""))
            if is_installed and referrer not in (None, package):
                return
            referrer = package
        yield from _iterate_source(tuple(_get_references(value)), visited, referrer)


def _get_references(value: Any) -> Iterable[object]:
    """Return the objects that determine what `value` computes. Objects of unknown types have none."""
    match value:
        case list():
            return value
        case dict():
            return value.items()
        case CodeType():
            return value.co_code, value.co_names, value.co_consts
        case FunctionType() if _is_user_defined(value):
            return value.__code__, value.__defaults__, value.__kwdefaults__, *_list_free_values(value)
        case type() if _is_user_defined(value):
            members = [
                x for name, x in vars(value).items() if name == "__call__" or not name.startswith(("__", "_abc"))
            ]
            return *value.__bases__, *members
        case MethodType():
            return value.__func__, value.__self__
        case functools.partial():
            return value.func, value.args, value.keywords
        case property():
            return [value.fget]
        case _ if dataclasses.is_dataclass(type(value)):
            return type(value), *(getattr(value, field.name, None) for field in dataclasses.fields(value))
        case _ if callable(value) and _is_user_defined(type(value)):
            return type(value), getattr(value, "__dict__", None)
        case _ if callable(value):  # a decorator's wrapper, such as that of `jax.jit`
            return [getattr(value, "__wrapped__", None)]
        case _ if hasattr(type(value), "__dlpack__") and getattr(value.dtype, "kind", "O") in "biuf":  # a JAX array
            return [np.asarray(value)]
    return ()


def _list_free_values(function: FunctionType) -> list[object]:
    """Return the globals and closure variables that `function` reads, and those of their attributes that it names."""
    instructions = list(_iterate_instructions(function.__code__))
    values = [function.__globals__.get(x.argval) for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            values.append(cell.cell_contents)
    attribute_names = [x.argval for x in instructions if x.opname == "LOAD_ATTR"]
    owners = [x for x in values if _is_user_defined(x) or not (callable(x) or isinstance(x, ModuleType))]
    return values + [getattr(owner, "__dict__", {}).get(name) for owner in owners for name in attribute_names]


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code` and of its nested functions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)
