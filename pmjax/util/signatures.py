"""Inspection of the parameters and type annotations of user-defined functions and classes."""

import inspect
from annotationlib import Format, ForwardRef, call_evaluate_function
from collections.abc import Callable, Mapping
from typing import TypeAliasType, get_args


def get_parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `function`. Annotations that cannot be resolved become forward references."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def allows_float(annotation: object, owner: object = None) -> bool:
    """Return whether `annotation` contains a floating-point type, directly or through unions and `type` aliases.

    Args:
        owner: the class or function in whose module a string annotation is resolved.
    """
    if isinstance(annotation, str):
        annotation = ForwardRef(annotation, owner=owner).evaluate(format=Format.FORWARDREF)
    if isinstance(annotation, TypeAliasType):
        return allows_float(call_evaluate_function(annotation.evaluate_value, Format.FORWARDREF))
    member_types = [argument for argument in get_args(annotation) if not isinstance(argument, str)]
    if member_types:
        return any(map(allows_float, member_types))
    return "float" in str(annotation)  # also NumPy's and JAX's types, and unresolved forward references
