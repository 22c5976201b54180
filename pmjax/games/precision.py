"""The floating-point precision to which the numbers of a game were rounded."""

from typing import Any

import numpy as np

from pmjax.games.base import is_list

EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}

_TEXT_ERROR = 2.0**-46  # relative error of a number that was written as text with 15 or more digits


def get_declared_precision(matrix: Any) -> str | None:
    """Return the coarsest floating-point dtype in an array, DataFrame or nested list. None if all are float64."""
    dtypes = _collect_dtypes(matrix) & (EPSILONS.keys() - {"float64"})
    return max(dtypes, key=EPSILONS.__getitem__, default=None)


def infer_precision(values: np.ndarray) -> str:
    """Return "float32" if the float64 `values` were widened from that type, else "float64"."""
    return "float32" if is_widened_float32(values) else "float64"


def is_widened_float32(values: np.ndarray) -> bool:
    """Return whether the float64 `values` were rounded to float32 at some point.

    Every value must be a float32, and one must look rounded rather than chosen: it has more than 16 significant bits,
    of which the last 16 are not a sum or difference of 3 powers of two, and it is neither a multiple of 1/16 up to
    2**26 nor a round decimal number above that.

    >>> is_widened_float32(np.float32([0.1, 2]).astype(float)), is_widened_float32(np.array([0.5 + 2**-22, 1e9]))
    (True, False)
    """
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32).astype(float)
    if (np.abs(rounded - values) > _TEXT_ERROR * np.abs(values)).any():
        return False
    magnitudes = np.abs(rounded)
    is_round_number = np.where(magnitudes <= 2**26, magnitudes % (1 / 16) == 0, magnitudes % 125 == 0)
    significands = np.ldexp(np.frexp(magnitudes[~is_round_number])[0], 24).astype(np.int64)
    # The bits of (3x XOR x) >> 1 are the nonzero digits of the shortest signed binary form of x.
    signed_digits = (3 * significands ^ significands) >> 1
    low_term_counts = np.bitwise_count(signed_digits % 2**16)
    return bool(((significands % 2**8 != 0) & (low_term_counts > 3)).any())


def is_exact_integer(values: np.ndarray, precision: str) -> np.ndarray:
    """Return a mask of the `values` that are integers in the range where `precision` represents every integer."""
    return (values == values.round()) & (np.abs(values) <= 2 / EPSILONS[precision])


def _collect_dtypes(value: Any) -> set[str]:
    """Return the dtype names of a matrix, or else those of its columns, rows or entries."""
    dtypes = [value.dtype] if hasattr(value, "dtype") else list(getattr(value, "dtypes", ()))
    if dtypes or not is_list(value):
        return {str(dtype).lower().removeprefix("torch.") for dtype in dtypes}
    return set().union(*(_collect_dtypes(item) for item in value if type(item) not in (int, float)))
