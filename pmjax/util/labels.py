"""Matching of pandas objects by label. This module never imports pandas, which is slow to load."""

import re
import sys
from collections.abc import Sequence
from typing import Any

from pmjax.util.display import format_list
from pmjax.util.errors import InputError
from pmjax.util.names import format_suggestion

type Labels = tuple[str, ...]


def get_axis_labels(index: Any) -> Labels | None:
    """Return the labels of a pandas axis as strings, or None for the default `RangeIndex`."""
    if isinstance(index, sys.modules["pandas"].RangeIndex) and (index.start, index.step) == (0, 1):
        return None
    return tuple(str(label[0] if isinstance(label, tuple) and len(label) == 1 else label) for label in index)


def is_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)


def split_labels(value: Any) -> tuple[Any, Labels | None]:
    """Return the values of a Series, a DataFrame or a list of Series, and the labels of the last axis.

    Rows in a list are aligned to the union of their labels and padded with 0. Other values have the labels None.
    """
    if is_pandas(value):
        return value.to_numpy(), get_axis_labels(value.axes[-1])
    if not (isinstance(value, list | tuple) and any(map(is_pandas, value))):
        return value, None
    rows = [split_labels(row) for row in value]
    if all(labels is None for _, labels in rows):
        return [row for row, _ in rows], None
    if not all(map(is_pandas, value)):
        raise InputError("Some rows are labelled pandas objects and some are not. Label all of them, or none.")
    labelled_rows = [(row, labels or tuple(map(str, range(len(row))))) for row, labels in rows]
    all_labels = tuple(dict.fromkeys(label for _, labels in labelled_rows for label in labels))
    return [reindex_last_axis(row, labels, all_labels, "label") for row, labels in labelled_rows], all_labels


def align_rows(reference: Any, other: Any, argument_names: str) -> Any:
    """Return `other` with its rows in the order of `reference` if both are pandas objects, and else unchanged."""
    if not (is_pandas(reference) and is_pandas(other)) or reference.index.equals(other.index):
        return other
    if not reference.index.is_unique or set(reference.index) != set(other.index):
        raise InputError(f"{argument_names} have different labels. Give both one entry for each round.")
    return other.loc[reference.index]


def argsort_numbered_labels(labels: Sequence[str]) -> list[int]:
    """Return the indices that sort `labels` by their number, if they differ only in a number. Else keep the order.

    >>> argsort_numbered_labels(["arm10", "arm9"]), argsort_numbered_labels(["b", "a"])
    ([1, 0], [0, 1])
    """
    splits = [re.split(r"([0-9]+)", label, maxsplit=1) for label in labels]
    if any(len(split) != 3 for split in splits) or len({(prefix, suffix) for prefix, _, suffix in splits}) > 1:
        return list(range(len(labels)))
    return sorted(range(len(labels)), key=lambda index: int(splits[index][1]))


def find_label_indices(labels: Sequence[str], names: Sequence[str], noun: str) -> list[int]:
    """Return the index in `names` of each label. The labels may instead all be indices. `noun` is for messages."""
    if len(set(labels)) < len(labels):
        raise InputError(f"The label {max(labels, key=labels.count)!r} appears twice. Give each {noun} once.")
    indices = [str(index) for index in range(len(names))]
    for candidates in names, indices, [f"{index}.0" for index in indices]:
        if set(labels) <= set(candidates):
            return [candidates.index(label) for label in labels]
    unknown = next(label for label in labels if label not in names)
    raise InputError(
        f"The labels are {format_list(labels)}, but no {noun} is called {unknown!r}. "
        f"{format_suggestion(unknown, names)} "
        "To match by position, use .to_numpy()."
    )


def reindex_last_axis(values: Any, labels: Sequence[str], names: Sequence[str], noun: str) -> Any:
    """Reindex `values` from [..., labels] to [..., names], with 0 for names without a label. It may be traced."""
    source_indices = {target: source for source, target in enumerate(find_label_indices(labels, names, noun))}
    xp = values.__array_namespace__()
    padded = xp.concat([values, xp.zeros_like(values[..., :1])], axis=-1)
    return padded[..., xp.asarray([source_indices.get(index, len(labels)) for index in range(len(names))])]
