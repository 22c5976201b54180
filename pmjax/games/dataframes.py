"""Alignment by label of the pandas DataFrames that hold a game's matrices."""

import sys
from collections.abc import Sized
from typing import Any

from pmjax.util.display import format_list
from pmjax.util.errors import InputError
from pmjax.util.labels import Labels, find_label_indices, get_axis_labels, is_pandas


def align_dataframes(
    matrices: dict[str, Any], actions: Any, outcomes: Any, strict: bool = False
) -> tuple[list[Any], Any, Any]:
    """Return `(matrices, actions, outcomes)`, with each DataFrame as an object array ordered by the other two.

    Args:
        matrices: the matrices by argument name. Those that are not DataFrames or lists of Series pass through.
        actions, outcomes: the names of the rows and columns. If None, they come from the first labelled axis.
        strict: whether names that share nothing with the labels are an error. Otherwise they replace the labels.
    """
    converted = {argument: _to_dataframe(matrix) for argument, matrix in matrices.items()}
    frames = {argument: frame for argument, frame in converted.items() if frame is not None}
    first_argument = next(iter(matrices))
    names = [actions, outcomes]
    for axis, noun in enumerate(("action", "outcome")):
        labels = {argument: get_axis_labels(frame.axes[axis]) for argument, frame in frames.items()}
        leading_labels = next(filter(None, labels.values()), None)
        if not leading_labels:
            continue
        default_labels = tuple(map(str, range(len(leading_labels))))
        are_indices = set(leading_labels) == set(default_labels)
        if are_indices and not labels.get(first_argument):
            leading_labels = default_labels  # the first matrix is unlabelled, so its order is 0, 1, ...
        if names[axis] is None:
            names[axis] = leading_labels
        requested = tuple(map(str, names[axis])) if isinstance(names[axis], Sized) else ()
        # Requested names that share nothing with the labels only rename them, so the labels keep their order.
        order = requested if strict or are_indices or set(requested) & set(leading_labels) else leading_labels
        fallback_labels = default_labels if set(order) == set(default_labels) else None
        for argument, frame in frames.items():
            if frame_labels := labels[argument] or fallback_labels:
                frames[argument] = frame.take(
                    _compute_label_permutation(argument, frame_labels, order, noun), axis=axis
                )
    arrays = {
        argument: frame.astype(object).where(frame.notna(), None).to_numpy() for argument, frame in frames.items()
    }
    return list((matrices | arrays).values()), names[0], names[1]


def _to_dataframe(matrix: Any) -> Any:
    """Return `matrix` as a DataFrame if it is one or a list of Series, else None."""
    if isinstance(matrix, list | tuple) and matrix and all(is_pandas(row) and row.ndim == 1 for row in matrix):
        return sys.modules["pandas"].DataFrame(list(matrix)).reset_index(drop=True)
    return matrix if is_pandas(matrix) and matrix.ndim == 2 else None


def _compute_label_permutation(argument: str, labels: Labels, names: Labels, noun: str) -> list[int]:
    """Return the index in `labels` of each of `names`."""
    name_indices = find_label_indices(labels, names, noun)
    if missing := [name for index, name in enumerate(names) if index not in name_indices]:
        raise InputError(f"{argument} has no label for the {noun} {format_list(missing)}. Give it one for each {noun}.")
    return sorted(range(len(name_indices)), key=name_indices.__getitem__)
