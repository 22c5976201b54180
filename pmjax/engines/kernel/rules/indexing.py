"""Rules for primitives that read or write at indices computed at run time. None accesses memory out of bounds.

A write is implemented as a read: each entry of the output searches for the updates that target it. No two lanes then
write the same entry, repeated indices apply in order, and a thread's arrays can stay in registers.
"""

import math
from collections.abc import Sequence
from functools import partial

from jax import lax

from pmjax.engines.graph import Graph, Node
from pmjax.engines.kernel.expressions import (
    INT32,
    Coordinate,
    Index,
    Shape,
    drop_axes,
    format_literal,
    join_conditions,
    make_unsupported_error,
    merge_axes,
    strip_parentheses,
    unravel_index,
)
from pmjax.engines.kernel.generator import CodeGenerator, DynamicOffset
from pmjax.engines.kernel.rules.elementwise import format_operation
from pmjax.engines.kernel.tensors import Tensor, get_shape_and_dtype
from pmjax.engines.rule import Rule

_Mode = lax.GatherScatterMode
_SCATTER_OPERATIONS = {f"scatter-{name}": name for name in ("add", "sub", "mul", "min", "max")}


def _clip_start(generator: CodeGenerator, start: str, max_start: int) -> Coordinate:
    """Return `start` clipped to 0..`max_start`."""
    return generator.define_scalar(INT32, f"clip({strip_parentheses(start)}, {max_start})") if max_start else 0


def _make_offset(generator: CodeGenerator, start: str, max_start: int) -> DynamicOffset:
    return DynamicOffset(_clip_start(generator, start, max_start), max_start + 1)


def _format_bounds_check(start: str, max_start: int) -> str:
    return f"in_range({strip_parentheses(start)}, {max_start})"


def _get_max_starts(shape: Shape, window_shape: Shape) -> list[int]:
    """Return, for each axis, the largest start at which the window fits in `shape`."""
    return [length - window_length for length, window_length in zip(shape, window_shape, strict=True)]


def _get_mode(node: Node) -> lax.GatherScatterMode:
    mode = node.params["mode"]
    if mode not in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS):
        raise make_unsupported_error(f"the primitive {node.name} with mode {mode}")
    return mode


def _emit_dynamic_slice(generator: CodeGenerator, node: Node, operand: Tensor, *starts: Tensor) -> Tensor:
    operand = generator.materialize(operand)
    shape, dtype = get_shape_and_dtype(node.outputs[0])
    offsets = {
        axis: _make_offset(generator, starts[axis].item, max_start)
        for axis, max_start in enumerate(_get_max_starts(operand.shape, shape))
        if max_start
    }
    return generator.compute_tensor(shape, dtype, lambda index: generator.read_dynamic(operand, offsets, index))


def _emit_gather(generator: CodeGenerator, node: Node, operand: Tensor, indices: Tensor) -> Tensor:
    """An output index consists of a row of `indices`, which holds a window's start, and an index in that window."""
    operand, indices = generator.materialize_all([operand, indices])
    dimensions = node.params["dimension_numbers"]
    max_starts = _get_max_starts(operand.shape, node.params["slice_sizes"])
    non_window_axes = [*dimensions.collapsed_slice_dims, *dimensions.operand_batching_dims]

    def get_entry(index: Index) -> str:
        row = drop_axes(index, dimensions.offset_dims)
        starts = {axis: indices.at([*row, column]) for column, axis in enumerate(dimensions.start_index_map)}
        offsets = {
            axis: _make_offset(generator, start, max_starts[axis]) for axis, start in starts.items() if max_starts[axis]
        }
        collapsed_index = [0] * len(dimensions.collapsed_slice_dims)
        batch_index = [row[axis] for axis in dimensions.start_indices_batching_dims]
        window_index = [index[axis] for axis in dimensions.offset_dims]
        base_index = merge_axes(operand.ndim, non_window_axes, collapsed_index + batch_index, window_index)
        entry = generator.read_dynamic(operand, offsets, base_index)
        if _get_mode(node) != _Mode.FILL_OR_DROP or not starts:
            return entry
        is_in_bounds = join_conditions(
            [_format_bounds_check(start, max_starts[axis]) for axis, start in starts.items()]
        )
        return f"where({is_in_bounds}, {entry}, {format_literal(node.params['fill_value'], operand.dtype)})"

    return generator.compute_tensor(*get_shape_and_dtype(node.outputs[0]), get_entry)


def _locate_in_window(
    index: Index, starts: Sequence[Coordinate], shape: Shape, window_shape: Shape
) -> tuple[list[str], Index]:
    """Return the conditions for `index` to be in the window at `starts`, and its index there, clipped to the window."""
    conditions: list[str] = []
    window_index: list[Coordinate] = []
    for i, start, length, window_length in zip(index, starts, shape, window_shape, strict=True):
        if window_length == length:
            window_index.append(i)
        elif window_length == 1:
            conditions.append(f"{i} == {start}")
            window_index.append(0)
        else:
            conditions.append(f"in_range({i} - {start}, {window_length - 1})")
            window_index.append(f"clip({i} - {start}, {window_length - 1})")
    return conditions, window_index


def _emit_dynamic_update_slice(
    generator: CodeGenerator, node: Node, operand: Tensor, update: Tensor, *starts: Tensor
) -> Tensor:
    if not update.size:
        return operand
    update = generator.materialize(update)
    max_starts = _get_max_starts(operand.shape, update.shape)
    clipped_starts = [
        _clip_start(generator, start.item, limit) for start, limit in zip(starts, max_starts, strict=True)
    ]

    def get_entry(index: Index) -> str:
        conditions, window_index = _locate_in_window(index, clipped_starts, operand.shape, update.shape)
        new_entry = update.at(window_index)
        return f"where({join_conditions(conditions)}, {new_entry}, {strip_parentheses(operand.at(index))})"

    return Tensor(operand.shape, operand.dtype, get_entry, operand.cost + 1)


def _emit_scatter(generator: CodeGenerator, node: Node, operand: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Each row of `indices` holds the start of one window of `updates`. An entry tests every row of its own batch."""
    if not updates.size:
        return operand
    indices, updates = generator.materialize_all([indices, updates])
    dimensions = node.params["dimension_numbers"]
    non_window_axes = [*dimensions.inserted_window_dims, *dimensions.operand_batching_dims]
    window_lengths = [updates.shape[axis] for axis in dimensions.update_window_dims]
    window_shape = tuple(
        map(int, merge_axes(operand.ndim, non_window_axes, [1] * len(non_window_axes), window_lengths))
    )
    max_starts = _get_max_starts(operand.shape, window_shape)
    rows_shape = drop_axes(indices.shape[:-1], dimensions.scatter_indices_batching_dims)

    def combine(old: str, new: str) -> str:
        if node.name in _SCATTER_OPERATIONS:
            return format_operation(_SCATTER_OPERATIONS[node.name], operand.dtype, old, new)
        if node.params["update_jaxpr"] is None:
            return new
        if node.params["update_consts"]:
            raise make_unsupported_error(f"the primitive {node.name} with a function that closes over arrays")
        arguments = [Tensor.full((), operand.dtype, old), Tensor.full((), operand.dtype, new)]
        return generator.evaluate(Graph(node.params["update_jaxpr"]), arguments)[0].item

    def apply_row(index: Index, old: str, flat_row: Coordinate) -> str:
        """Return the entry at `index`, whose value is `old`, after the update of one row."""
        batch_index = [index[axis] for axis in dimensions.operand_batching_dims]
        row_in_batch = unravel_index(flat_row, rows_shape)
        row = merge_axes(indices.ndim - 1, dimensions.scatter_indices_batching_dims, batch_index, row_in_batch)
        starts = merge_axes(operand.ndim, dimensions.operand_batching_dims, batch_index, [0] * operand.ndim)
        bounds_checks = []
        for column, axis in enumerate(dimensions.scatter_dims_to_operand_dims):
            start = indices.at([*row, column])
            starts[axis] = _clip_start(generator, start, max_starts[axis])
            if _get_mode(node) != _Mode.CLIP:
                bounds_checks.append(_format_bounds_check(start, max_starts[axis]))
        conditions, window_index = _locate_in_window(index, starts, operand.shape, window_shape)
        window_index = drop_axes(window_index, non_window_axes)
        update = updates.at(merge_axes(updates.ndim, dimensions.update_window_dims, window_index, row))
        combined = strip_parentheses(combine(old, update))
        return f"where({join_conditions(bounds_checks + conditions)}, {combined}, {old})"

    def get_entry(index: Index) -> str:
        return generator.emit_fold(operand.dtype, operand.at(index), math.prod(rows_shape), partial(apply_row, index))

    return generator.compute_tensor(operand.shape, operand.dtype, get_entry)


_COMMON_PARAMETERS = "dimension_numbers indices_are_sorted mode unique_indices"
_SCATTER_RULE = Rule(_emit_scatter, f"{_COMMON_PARAMETERS} update_consts update_jaxpr")

RULES = {
    "dynamic_slice": Rule(_emit_dynamic_slice, "slice_sizes"),
    "dynamic_update_slice": Rule(_emit_dynamic_update_slice),
    "gather": Rule(_emit_gather, f"{_COMMON_PARAMETERS} fill_value slice_sizes"),
    **dict.fromkeys(("scatter", *_SCATTER_OPERATIONS), _SCATTER_RULE),
}
