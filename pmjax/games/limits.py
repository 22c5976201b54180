"""The size limits of games. They are checked before any input is copied."""

import itertools
import math
from typing import Any

from pmjax.games.base import is_list
from pmjax.util.validation import check_limit

MAX_ACTIONS = 256
MAX_OUTCOMES = 4096  # also the limit on the parameters of a linear game
MAX_LOSS_ENTRIES = MAX_ACTIONS * MAX_OUTCOMES
MAX_SIGNAL_ENTRIES = 2**25  # k × m × d

_MAX_AXES = 64  # NumPy's limit; it ends the descent into a list that contains itself
_REMEDY = "Use a smaller game."


def check_table_size(action_count: int, outcome_count: int, symbol_count: int) -> None:
    """Raise a SizeLimitError if a finite game of these dimensions exceeds a limit."""
    check_limit(action_count, MAX_ACTIONS, "actions", _REMEDY)
    check_limit(outcome_count, MAX_OUTCOMES, "outcomes", _REMEDY)
    entry_count = action_count * symbol_count * outcome_count
    check_limit(entry_count, MAX_SIGNAL_ENTRIES, "signal entries (actions × symbols × outcomes)", _REMEDY)


def check_matrix_size(name: str, matrix: Any, columns: str, max_entries: int = MAX_LOSS_ENTRIES) -> None:
    """Raise a SizeLimitError if a user's matrix, with one row for each action, exceeds a limit. Nothing is copied.

    Args:
        name: the argument's name, for the message.
        matrix: an array, a DataFrame or nested lists, possibly ragged. A malformed one is left to the caller.
        columns: what the last axis counts, "outcomes" or "parameters", for the message.
        max_entries: the limit on the product of all axes.
    """
    if not is_list(matrix):
        return
    check_limit(len(matrix), MAX_ACTIONS, "actions", _REMEDY)
    row_shapes = [matrix.shape[1:]] if getattr(matrix, "ndim", 1) > 1 else map(get_nested_shape, matrix)
    row_shape = [max(sizes) for sizes in itertools.zip_longest(*row_shapes, fillvalue=1)]
    check_limit(row_shape[-1] if row_shape else 0, MAX_OUTCOMES, columns, _REMEDY)
    check_limit(len(matrix) * math.prod(row_shape), max_entries, f"entries in the {name}", _REMEDY)


def get_nested_shape(value: Any) -> tuple[int, ...]:
    """Return the shape of an array, or that of nested lists as given by their first elements."""
    shape: list[int] = []
    while is_list(value) and len(shape) < _MAX_AXES:
        if getattr(value, "ndim", 1) > 1:
            return *shape, *value.shape
        shape.append(len(value))
        value = next(iter(value), None)
    return tuple(shape)
