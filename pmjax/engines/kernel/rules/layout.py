"""Rules for primitives that rearrange entries. They only change the index at which an operand is read."""

import itertools
from collections.abc import Sequence

from pmjax.engines.graph import Node
from pmjax.engines.kernel.expressions import (
    Coordinate,
    Index,
    Shape,
    add_coordinates,
    drop_axes,
    join_conditions,
    merge_axes,
    ravel_index,
    replace_coordinate,
    scale_coordinate,
    unravel_index,
)
from pmjax.engines.kernel.generator import CodeGenerator
from pmjax.engines.kernel.rules.elementwise import prepare_broadcast
from pmjax.engines.kernel.tensors import Tensor, get_shape_and_dtype
from pmjax.engines.rule import Rule


def transpose_axes(tensor: Tensor, permutation: Sequence[int]) -> Tensor:
    shape = tuple(tensor.shape[axis] for axis in permutation)
    return tensor.view(shape, lambda index: [index[permutation.index(axis)] for axis in range(tensor.ndim)])


def reverse_axes(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    def map_coordinate(axis: int, i: Coordinate) -> Coordinate:
        if axis not in axes:
            return i
        last = tensor.shape[axis] - 1
        return last - i if isinstance(i, int) else f"({last} - {i})"

    return tensor.view(tensor.shape, lambda index: [map_coordinate(axis, i) for axis, i in enumerate(index)])


def take_index(tensor: Tensor, i: Coordinate, axis: int = 0) -> Tensor:
    """Return the slice of `tensor` at index `i` along `axis`, without that axis."""
    return tensor.view(drop_axes(tensor.shape, [axis]), lambda index: merge_axes(tensor.ndim, [axis], [i], index))


def _get_output_shape(node: Node) -> Shape:
    return get_shape_and_dtype(node.outputs[0])[0]


def _emit_identity(generator: CodeGenerator, node: Node, *operands: Tensor) -> list[Tensor]:
    return list(operands)


def _emit_broadcast(generator: CodeGenerator, node: Node, operand: Tensor) -> Tensor:
    operand = prepare_broadcast(generator, operand, _get_output_shape(node))
    axes = list(zip(node.params["broadcast_dimensions"], operand.shape, strict=True))
    return operand.view(
        _get_output_shape(node), lambda index: [index[axis] if length > 1 else 0 for axis, length in axes]
    )


def _emit_reshape(generator: CodeGenerator, node: Node, operand: Tensor) -> Tensor:
    shape = _get_output_shape(node)
    if node.name == "reshape" and node.params["dimensions"] is not None:
        operand = transpose_axes(operand, node.params["dimensions"])
    old_axes = [axis for axis, length in enumerate(operand.shape) if length > 1]
    new_axes = [axis for axis, length in enumerate(shape) if length > 1]
    changes_only_unit_axes = [operand.shape[axis] for axis in old_axes] == [shape[axis] for axis in new_axes]

    def map_index(index: Index) -> Index:
        if changes_only_unit_axes:
            return merge_axes(operand.ndim, old_axes, [index[axis] for axis in new_axes], [0] * operand.ndim)
        return unravel_index(ravel_index(index, shape), operand.shape)

    return operand.view(shape, map_index)


def _emit_reverse(generator: CodeGenerator, node: Node, operand: Tensor) -> Tensor:
    return reverse_axes(operand, node.params["dimensions"])


def _emit_transpose(generator: CodeGenerator, node: Node, operand: Tensor) -> Tensor:
    return transpose_axes(operand, node.params["permutation"])


def _emit_slice(generator: CodeGenerator, node: Node, operand: Tensor) -> Tensor:
    starts = node.params["start_indices"]
    strides = node.params["strides"] or [1] * operand.ndim

    def map_coordinate(i: Coordinate, start: int, stride: int) -> Coordinate:
        return add_coordinates(int(start), scale_coordinate(i, int(stride)))

    return operand.view(
        _get_output_shape(node), lambda index: list(map(map_coordinate, index, starts, strides, strict=True))
    )


def _emit_split(generator: CodeGenerator, node: Node, operand: Tensor) -> list[Tensor]:
    axis = node.params["axis"]
    starts = itertools.accumulate(map(int, node.params["sizes"]), initial=0)

    def view_part(shape: Shape, start: int) -> Tensor:
        return operand.view(shape, lambda index: replace_coordinate(index, axis, add_coordinates(index[axis], start)))

    return [view_part(get_shape_and_dtype(value)[0], start) for value, start in zip(node.outputs, starts, strict=False)]


def _emit_unstack(generator: CodeGenerator, node: Node, operand: Tensor) -> list[Tensor]:
    return [take_index(operand, i, node.params["axis"]) for i in range(len(node.outputs))]


def _emit_tile(generator: CodeGenerator, node: Node, operand: Tensor) -> Tensor:
    def wrap_coordinate(i: Coordinate, length: int) -> Coordinate:
        return i % length if isinstance(i, int) else f"({i} % {length})"

    operand = generator.materialize(operand)
    return operand.view(
        _get_output_shape(node), lambda index: list(map(wrap_coordinate, index, operand.shape, strict=True))
    )


def _concatenate_parts(node: Node, axis: int, parts: Sequence[Tensor]) -> Tensor:
    parts = [part for part in parts if part.size]
    starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))

    def bisect_parts(first: int, stop: int, index: Index) -> str:
        """Return the entry from `parts[first:stop]`. C evaluates one side of `?:`, so no read is out of bounds."""
        i = index[axis]
        if stop - first == 1:
            i_in_part = 0 if parts[first].shape[axis] == 1 else add_coordinates(i, -starts[first])
            return parts[first].at(replace_coordinate(index, axis, i_in_part))
        middle = (first + stop) // 2
        if isinstance(i, int):
            return bisect_parts(first, middle, index) if i < starts[middle] else bisect_parts(middle, stop, index)
        return f"({i} < {starts[middle]} ? {bisect_parts(first, middle, index)} : {bisect_parts(middle, stop, index)})"

    cost = len(parts) - 1 + sum(part.cost for part in parts)
    return Tensor(*get_shape_and_dtype(node.outputs[0]), lambda index: bisect_parts(0, len(parts), index), cost)


def _emit_concatenate(generator: CodeGenerator, node: Node, *parts: Tensor) -> Tensor:
    return _concatenate_parts(node, node.params["dimension"], parts)


def _emit_stack(generator: CodeGenerator, node: Node, *parts: Tensor) -> Tensor:
    axis = node.params["axis"]
    shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
    return _concatenate_parts(node, axis, [part.view(shape, lambda index: drop_axes(index, [axis])) for part in parts])


def _emit_pad(generator: CodeGenerator, node: Node, operand: Tensor, fill_value: Tensor) -> Tensor:
    fill_value = generator.materialize(fill_value)

    def get_entry(index: Index) -> str:
        if not operand.size:
            return fill_value.item
        operand_index = []
        conditions = []
        for i, length, (low, high, interior) in zip(index, operand.shape, node.params["padding_config"], strict=True):
            # Along an axis, the operand's entry j is at low + j * stride.
            offset = add_coordinates(i, -int(low))
            stride = int(interior) + 1
            if low > 0 or high > 0:
                conditions.append(f"in_range({offset}, {(length - 1) * stride})")
            if stride > 1:
                conditions.append(f"{offset} % {stride} == 0")
            operand_index.append(offset if stride == 1 else f"({offset} / {stride})")
        return f"({join_conditions(conditions)} ? {operand.at(operand_index)} : {fill_value.item})"

    return Tensor(*get_shape_and_dtype(node.outputs[0]), get_entry, operand.cost + 1)


_IDENTITIES = "copy", "materialize", "optimization_barrier", "rarely", "stop_gradient"

RULES = {
    **dict.fromkeys(_IDENTITIES, Rule(_emit_identity, "", "layout")),
    "device_put": Rule(_emit_identity, None, "layout"),
    "broadcast_in_dim": Rule(_emit_broadcast, "broadcast_dimensions shape", "layout"),
    "concatenate": Rule(_emit_concatenate, "dimension"),
    "pad": Rule(_emit_pad, "padding_config"),
    "reshape": Rule(_emit_reshape, "dimensions new_sizes", "layout"),
    "rev": Rule(_emit_reverse, "dimensions", "layout"),
    "slice": Rule(_emit_slice, "limit_indices start_indices strides", "layout"),
    "split": Rule(_emit_split, "axis sizes", "layout"),
    "squeeze": Rule(_emit_reshape, "dimensions", "layout"),
    "stack": Rule(_emit_stack, "axis"),
    "tile": Rule(_emit_tile, "reps", "layout"),
    "transpose": Rule(_emit_transpose, "permutation", "layout"),
    "unstack": Rule(_emit_unstack, "axis", "layout"),
}
