"""Conversion of the contexts that users pass to `Agent.act`, matched by label."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pmjax.environments.logs import match_context_labels, split_context, to_finite_array
from pmjax.util.errors import InputError
from pmjax.util.labels import Labels, is_pandas, split_labels


def parse_context(context: Any, expected_labels: Labels | None) -> tuple[np.ndarray, Labels | None]:
    """Return one context as float64 [D], and the labels that later contexts are matched to.

    Args:
        context: a number, a sequence, a mapping, a Series, or a DataFrame with one row.
        expected_labels: those of earlier contexts. A labelled `context` is put in their order.
    """
    values, labels = _split_context(context)
    array = np.atleast_1d(to_finite_array("context", values, float))
    if array.ndim != 1 or not array.size:
        raise InputError(
            f"context has shape {array.shape}. It must be one row of numbers, or a table if max_pending is above 1."
        )
    if labels is None:
        return array, expected_labels
    if expected_labels is None:
        indices = tuple(map(str, range(len(labels))))
        expected_labels = indices if set(labels) == set(indices) else labels
    return array[match_context_labels("context", labels, expected_labels)], expected_labels


def is_context_table(context: Any) -> bool:
    """Return whether `context` is a DataFrame, a matrix or a list of contexts."""
    if isinstance(context, list | tuple):
        return bool(context) and (isinstance(context[0], Mapping) or np.ndim(context[0]) > 0)
    return getattr(context, "ndim", None) == 2


def parse_context_table(table: Any, expected_labels: Labels | None) -> tuple[list[np.ndarray], Labels | None]:
    """Return the result of `parse_context` for each row of `table`, and the labels after the last."""
    rows = [row for _, row in table.iterrows()] if is_pandas(table) else table
    contexts: list[np.ndarray] = []
    for index, row in enumerate(rows):
        try:
            context, expected_labels = parse_context(row, expected_labels)
        except InputError as error:
            raise InputError(f"In row {index} of the contexts, counted from 0: {error}") from None
        if contexts and len(context) != len(contexts[0]):
            raise InputError(
                f"Row {index} of the contexts has {len(context)} numbers, but row 0 has {len(contexts[0])}."
            )
        contexts.append(context)
    return contexts, expected_labels


def _split_context(context: Any) -> tuple[Any, Labels | None]:
    if isinstance(context, Mapping):
        return split_context(context)
    if not is_pandas(context):
        return context, None
    return split_labels(context.iloc[0] if context.ndim == 2 and len(context) == 1 else context)
