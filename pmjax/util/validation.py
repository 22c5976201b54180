"""Validation of users' numbers and sizes. A tracer has no value, so only its shape is checked.

This module does not import JAX, so that games can be built and analysed without it.
"""

import math
import numbers
import sys
from decimal import Decimal
from typing import Any

import numpy as np

from pmjax.util.errors import InputError, SizeLimitError


def is_traced(tree: object) -> bool:
    """Return whether any leaf of `tree` is a JAX tracer."""
    jax = sys.modules.get("jax")  # there are no tracers before JAX is imported
    return jax is not None and any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_finite_number(value: object) -> bool:
    """Return whether `value` is a real scalar that is finite in float64. Booleans do not count."""
    value = _unwrap_scalar(value)
    try:
        return isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:
        return False


def validate_integer(name: str, value: object, minimum: int, maximum: int) -> int:
    """Return `value` as an int in [minimum, maximum]. Integral floats such as 1e6 are accepted."""
    number = _unwrap_scalar(value)
    if not (is_finite_number(number) and minimum <= number <= maximum and number % 1 == 0):
        raise InputError(
            f"{name} is {value!r:.60}. It must be a whole number from {minimum:,} to the limit of {maximum:,}."
        )
    return int(number)


def check_number(
    name: str,
    value: object,
    minimum: float = 0,
    maximum: float = math.inf,
    *,
    strict: bool = False,
    allowed_values: tuple[str | None, ...] = (),
) -> None:
    """Raise an InputError unless `value` is a finite scalar in [minimum, maximum], or one of `allowed_values`.

    Args:
        strict: exclude `minimum` itself.
    """
    if (value is None or isinstance(value, str)) and value in allowed_values:
        return
    number = _unwrap_scalar(value)
    if is_finite_number(number) and (number > minimum if strict else number >= minimum) and number <= maximum:
        return
    if is_traced(number) and getattr(number, "ndim", None) == 0:
        return
    bounds = []
    if minimum > -math.inf:
        bounds.append(f"{'above' if strict else 'of at least'} {minimum:g}")
    if maximum < math.inf:
        bounds.append(f"at most {maximum:g}")
    requirement = " and ".join(bounds) or "that is finite"
    alternatives = "".join(f" or {option!r}" for option in allowed_values)
    raise InputError(f"{name} is {value!r:.60}. It must be one number {requirement}{alternatives}.")


def check_boolean(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} is {value!r:.60}. It must be True or False.")


def check_limit(count: int, limit: int, unit: str, remedy: str, component_name: str = "pmjax") -> None:
    """Raise a SizeLimitError if `count` exceeds `limit`. Call it before allocating.

    Args:
        unit: a plural noun, such as "actions".
        remedy: a sentence that tells the user what to do.
        component_name: the name of the component that has the limit.
    """
    if count > limit:
        raise SizeLimitError(
            f"That is too large for {component_name}: {count:,} {unit}; the limit is {limit:,}. {remedy}"
        )


def check_real_dtype(name: str, value: object) -> None:
    """Reject values that NumPy would silently convert to floats: masked entries, dates and complex numbers."""
    dtypes = np.ravel(getattr(value, "dtypes", getattr(value, "dtype", ())))
    invalid_dtypes = [dtype for dtype in dtypes if getattr(dtype, "kind", "f") in "mMc"]
    if invalid_dtypes:
        raise InputError(
            f"{name} holds {invalid_dtypes[0]}. It must hold finite numbers only: convert those to real numbers."
        )
    if np.ma.is_masked(value):
        raise InputError(f"{name} has masked entries. Fill in or drop the missing values.")


def validate_real_array(name: str, value: object) -> Any:
    """Return `value` as a float64 NumPy array of finite numbers, or as a JAX array if it is traced."""
    if is_traced(value):
        return sys.modules["jax"].numpy.asarray(value)
    check_real_dtype(name, value)
    try:
        array = np.array(value)
    except ValueError:
        raise InputError(f"{name} has rows of different lengths. Give every row the same length.") from None
    if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
        raise InputError(f"{name} is {value!r:.80}. It must hold finite numbers only.")
    return array.astype(float)


def validate_distributions(name: str, value: object, ndim: int | None) -> Any:
    """Return `value` as an array with `ndim` axes (None allows any) whose last axis holds distributions."""
    array = validate_real_array(name, value)
    if array.ndim != (ndim or max(array.ndim, 1)) or not array.size:
        expected = "a list of such lists, one distribution a row" if ndim == 2 else "a list of probabilities"
        raise InputError(f"{name} has shape {array.shape}. It must be {expected}.")
    if is_traced(array):
        return array
    if array.min() < 0:
        raise InputError(f"{name} holds {array.min():g}. Probabilities cannot be negative.")
    row_sums = array.sum(axis=-1).ravel()
    worst_sum = row_sums[np.abs(row_sums - 1).argmax()]
    if abs(worst_sum - 1) > 1e-5:
        raise InputError(f"{name} sums to {worst_sum:.8g}, not 1. Divide it by its sum if it holds weights.")
    return array


def _unwrap_scalar(value: Any) -> Any:
    """Return a concrete 0-dimensional array as a Python number, and any other value unchanged."""
    return value.item() if getattr(value, "ndim", None) == 0 and not is_traced(value) else value
