"""Validation, digests and streaming of logged outcomes and contexts, on the host."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from pmjax.core.per_run import PerRun
from pmjax.util.display import format_list
from pmjax.util.errors import InputError
from pmjax.util.labels import Labels, get_axis_labels, is_pandas, split_labels
from pmjax.util.validation import check_real_dtype, is_traced

_MAX_FLOAT32 = 3e38
_MIN_RELATIVE_DIFFERENCE = 2.0**-17  # about 100 float32 values, between neighbours in a sorted sample
_MAX_CLOSE_FRACTION = 0.05
_SAMPLE_ROW_COUNT = 1024


def to_finite_array(name: str, value: Any, dtype: type = np.float32) -> np.ndarray:
    """Return a copy of `value` as an array. Raise an InputError unless each entry is finite in float32."""
    check_real_dtype(name, value)
    try:
        with np.errstate(over="ignore"):
            array: np.ndarray = np.array(value, dtype, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be rows of numbers, all of one length: {error}") from None
    if array.size and not -_MAX_FLOAT32 < array.min() <= array.max() < _MAX_FLOAT32:
        index = np.argwhere(~(np.abs(array) < _MAX_FLOAT32))[0].tolist()
        raise InputError(
            f"{name}{index} is {np.asarray(value)[tuple(index)]}. Each entry must be a finite number, below 3e38 in "
            "magnitude. Fill in or drop the missing entries."
        )
    return array


def convert_contexts(contexts: Any) -> tuple[np.ndarray, Labels | None]:
    """Return `contexts` as an array, and the labels of its last axis. Only float32 input stays in float32.

    A DataFrame is labelled by its columns. A list of Series, dictionaries or DataFrames is aligned with its first item.
    """
    names = get_axis_labels(contexts.columns) if is_pandas(contexts) and contexts.ndim == 2 else None
    if isinstance(contexts, list | tuple) and any(
        isinstance(item, Mapping) or is_pandas(item) for item in contexts[:1]
    ):
        names = split_context(contexts[0])[1]
        contexts = [_align_item(item, index, names) for index, item in enumerate(contexts)]
        if names == _list_indices(len(names)):
            names = None
    is_float32 = getattr(contexts, "dtype", None) == np.float32
    return to_finite_array("contexts", contexts, np.float32 if is_float32 else np.float64), names


def split_context(context: Any) -> tuple[Any, Labels]:
    """Return the values of a mapping, a Series or a DataFrame, and the labels of their last axis as strings."""
    if isinstance(context, Mapping):
        return list(context.values()), tuple(map(str, context))
    values, labels = split_labels(context)
    return values, labels or _list_indices(values.shape[-1])


def match_context_labels(name: str, labels: Labels, expected_labels: Labels) -> list[int]:
    """Return the index in `labels` of each of `expected_labels`. Errors refer to the context as `name`."""
    label_indices = {label: index for index, label in enumerate(labels)}
    if len(label_indices) < len(labels):
        raise InputError(f"{name} has the label {max(labels, key=labels.count)!r} twice. Labels must be unique.")
    if label_indices.keys() != set(expected_labels):
        missing = [label for label in expected_labels if label not in label_indices]
        unexpected = [label for label in labels if label not in expected_labels]
        raise InputError(
            f"{name} must have the labels {format_list(expected_labels)}, as earlier contexts do. "
            f"Missing: {format_list(missing)}. Unexpected: {format_list(unexpected)}."
        )
    return [label_indices[label] for label in expected_labels]


def _align_item(item: Any, index: int, expected_labels: Labels) -> Any:
    """Return the values of `contexts[index]`, with their last axis in the order of `expected_labels`."""
    if not (isinstance(item, Mapping) or is_pandas(item)):
        raise InputError(f"contexts[{index}] has no labels. Give every item the labels {format_list(expected_labels)}.")
    values, labels = split_context(item)
    order = match_context_labels(f"contexts[{index}]", labels, expected_labels)
    return [values[position] for position in order] if isinstance(values, list) else values[..., order]


def _list_indices(count: int) -> Labels:
    return tuple(map(str, range(count)))


def needs_float64(contexts: np.ndarray) -> bool:
    """Return whether float32 barely separates the values of a feature of `contexts`, [..., rows, D], in some run.

    That is the case for a large offset, such as a Unix time's. A sample of rows and the extremes are examined.
    """
    if contexts.dtype == np.float32:
        return False
    row_count = contexts.shape[-2]
    indices = np.random.default_rng(0).choice(row_count, min(row_count, _SAMPLE_ROW_COUNT), replace=False)
    extremes = [contexts.min(axis=-2, keepdims=True), contexts.max(axis=-2, keepdims=True)]
    values = np.sort(np.concatenate([contexts[..., indices, :], *extremes], axis=-2), axis=-2)
    differences = np.diff(values, axis=-2)
    is_distinct = differences > 0
    is_close = is_distinct & (differences < _MIN_RELATIVE_DIFFERENCE * np.abs(values[..., 1:, :]))
    return bool((is_close.sum(axis=-2) > _MAX_CLOSE_FRACTION * is_distinct.sum(axis=-2)).any())


def compute_float32_residual(array: np.ndarray) -> np.ndarray:
    """Return `array` minus its float32 value, in float32."""
    return (array - array.astype(np.float32)).astype(np.float32)


def format_digest(array: Any) -> str:
    """Return the shape and SHA-256 digest of `array`, which represent it in stored settings."""
    digest = "traced" if is_traced(array) else hashlib.sha256(np.ascontiguousarray(array)).hexdigest()
    return f"{'x'.join(map(str, array.shape))}, sha256 {digest[:16]}"


def format_context_digest(contexts: np.ndarray, uses_float64: bool) -> str:
    """Return `format_digest` of the contexts, at the precision at which a learner receives them."""
    return format_digest(contexts if uses_float64 else contexts.astype(np.float32, copy=False))


def slice_rounds(array: np.ndarray | None, start: int, stop: int, runs: np.ndarray) -> np.ndarray | PerRun | None:
    """Return rounds start..stop-1 of `array`, [1 or seeds, rounds, ...], as an entry of an environment's `script`."""
    if array is None:
        return None
    return array[0, start:stop] if len(array) == 1 else PerRun(array[:, start:stop][runs % len(array)])
