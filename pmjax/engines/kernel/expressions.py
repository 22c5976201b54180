"""C types, literals and index arithmetic, as source text."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pmjax.util.errors import InputError

type Shape = tuple[int, ...]
type Coordinate = int | str
"""An index along one axis: a number, or a C expression that binds as tightly as an identifier."""
type Index = Sequence[Coordinate]

INT32 = np.dtype(np.int32)
KEY_DTYPE_NAME = "key<fry>"

_C_TYPES = {"bool": "bool", "float32": "float", "float64": "double"} | {
    f"{prefix}{bits}": f"{prefix[0]}{bits}" for prefix in ("int", "uint") for bits in (8, 16, 32, 64)
}
_LITERAL_SUFFIXES = {"float32": "f", "float64": "", "int32": "", "uint32": "u", "int64": "ll", "uint64": "ull"}


class UnsupportedPrimitiveError(InputError):
    """The kernel engine cannot generate C for a primitive, a parameter or a dtype of the program."""


def make_unsupported_error(description: str) -> UnsupportedPrimitiveError:
    return UnsupportedPrimitiveError(f"The kernel engine does not support {description}.")


def is_supported_dtype(dtype: Any) -> bool:
    return dtype.name in _C_TYPES or dtype.name == KEY_DTYPE_NAME


def get_storage_dtype(dtype: Any) -> np.dtype:
    """Return the NumPy dtype in which the kernel stores `dtype`. A PRNG key is a uint64."""
    if not is_supported_dtype(dtype):
        raise make_unsupported_error(f"the dtype {dtype.name}")
    return np.dtype(np.uint64 if dtype.name == KEY_DTYPE_NAME else dtype)


def get_c_type(dtype: np.dtype) -> str:
    return _C_TYPES[dtype.name]


def format_literal(value: Any, dtype: np.dtype) -> str:
    """Return a C expression with exactly the type `dtype` and the value `value`."""
    scalar = np.asarray(value).astype(dtype)[()]
    if dtype.kind == "b":
        return "true" if scalar else "false"
    if not np.isfinite(scalar):
        sign = "-" if np.signbit(scalar) else ""
        macro = "NAN" if np.isnan(scalar) else "INFINITY"
        return f"{get_c_type(dtype)}({sign}{macro})"
    if dtype.name not in _LITERAL_SUFFIXES:
        return f"{get_c_type(dtype)}({scalar})"
    suffix = _LITERAL_SUFFIXES[dtype.name]
    if dtype.kind == "i" and scalar == np.iinfo(dtype).min:  # C parses the digits before the sign, and they overflow
        return f"({scalar + 1}{suffix} - 1)"
    text = str(scalar) + suffix
    return f"({text})" if text.startswith("-") else text


def strip_parentheses(expression: Coordinate) -> str:
    """Return `expression` without the pair of parentheses, if any, that encloses all of it."""
    text = str(expression)
    depth = 0
    for character in text[:-1]:
        if character == "(":
            depth += 1
        elif character == ")":
            depth -= 1
        if depth == 0:
            return text
    return text[1:-1] if depth else text


def join_conditions(conditions: Sequence[str]) -> str:
    """Return the conjunction of `conditions`, without enclosing parentheses."""
    return " && ".join(conditions) or "true"


def add_coordinates(*terms: Coordinate) -> Coordinate:
    """Return the sum of `terms`, with the numbers among them folded into one."""
    constant = sum(term for term in terms if not isinstance(term, str))
    expressions = [term for term in terms if isinstance(term, str)]
    if not expressions:
        return constant
    text = " + ".join(expressions)
    if constant:
        operator = "+" if constant > 0 else "-"
        return f"({text} {operator} {abs(constant)})"
    return expressions[0] if len(expressions) == 1 else f"({text})"


def scale_coordinate(coordinate: Coordinate, factor: int) -> Coordinate:
    if isinstance(coordinate, int):
        return coordinate * factor
    return coordinate if factor == 1 else f"({coordinate} * {factor})"


class _UnraveledCoordinate(str):
    """A coordinate that records how `unravel_index` computed it, so that `ravel_index` can cancel the arithmetic."""

    origin: tuple[str, int, int, int]  # the flat index, the array's size, and the axis's stride and length


def _get_strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def unravel_index(flat_index: Coordinate, shape: Shape) -> list[Coordinate]:
    """Return the coordinates of the entry at `flat_index`, in row-major order: `flat_index / stride % length`."""
    size = math.prod(shape)

    def get_coordinate(stride: int, length: int) -> Coordinate:
        if isinstance(flat_index, int):
            return flat_index // stride % length
        if length == 1:
            return 0
        if length == size:
            return flat_index
        text = flat_index
        if stride > 1:
            text += f" / {stride}"
        if stride * length < size:
            text += f" % {length}"
        coordinate = _UnraveledCoordinate(f"({text})")
        coordinate.origin = flat_index, size, stride, length
        return coordinate

    return list(map(get_coordinate, _get_strides(shape), shape, strict=True))


def ravel_index(index: Index, shape: Shape) -> Coordinate:
    """Return the flat index of `index`, in row-major order. This is the inverse of `unravel_index`."""
    all_axes = zip(index, _get_strides(shape), shape, strict=True)
    axes = [(coordinate, stride, length) for coordinate, stride, length in all_axes if length > 1]
    first = axes[0][0] if axes else None
    if isinstance(first, _UnraveledCoordinate):
        flat_index = first.origin[0]
        origins = [getattr(coordinate, "origin", None) for coordinate, _, _ in axes]
        if origins == [(flat_index, math.prod(shape), stride, length) for _, stride, length in axes]:
            return flat_index
    return add_coordinates(*(scale_coordinate(coordinate, stride) for coordinate, stride, _ in axes))


def merge_axes(rank: int, axes: Sequence[int], on_axes: Index, on_other_axes: Index) -> list[Coordinate]:
    """Return an index of length `rank` that has `on_axes` at `axes`, and `on_other_axes` in order at the rest."""
    by_axis = dict(zip(axes, on_axes, strict=True))
    remaining = iter(on_other_axes)
    return [by_axis[axis] if axis in by_axis else next(remaining) for axis in range(rank)]


def drop_axes(items: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    """Return a shape or an index without its entries at `axes`."""
    return tuple(item for axis, item in enumerate(items) if axis not in axes)


def replace_coordinate(index: Index, axis: int, coordinate: Coordinate) -> list[Coordinate]:
    return [*index[:axis], coordinate, *index[axis + 1 :]]
