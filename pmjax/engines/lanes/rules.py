"""The lanes engine's rule table: each first-order primitive, with the runs on the last axis.

A rule is `apply(node, operands, run_count)`. It returns the output with a trailing axis of runs, or None to fall back
to `jax.vmap`. It receives only arrays of booleans, integers, float32 or float64, and a rule that reduces or indexes
receives no empty array.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pmjax.engines.graph import Node
from pmjax.engines.lanes import linalg
from pmjax.engines.rule import Rule

type BinaryOperation = Callable[[Array, Array], Array]

_MAX_UNROLLED_TERMS = 16  # the longest axis that is unrolled into one expression
_MAX_CUMSUM_TERMS = 1024  # the error of sequential summation grows with the number of terms
_SUPPORTED_DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()))  # noqa: SIM905
_NON_CLIPPING_MODES = lax.GatherScatterMode.FILL_OR_DROP, lax.GatherScatterMode.PROMISE_IN_BOUNDS
_ELEMENTWISE_PRIMITIVES = """abs add add_any and atan2 bitcast_convert_type cbrt ceil clamp convert_element_type copy
    cos div eq erf erf_inv exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne
    neg not or pow rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sqrt square
    stop_gradient sub tanh xor"""


class BatchedArray(NamedTuple):
    """A value that differs between runs: `array` has a trailing axis of runs, and `cost` operations recompute it."""

    array: Array
    cost: int = 0


def broadcast_runs(value: Any, run_count: int = 1) -> Array:
    """Return `value` with a trailing axis of runs. A value that all runs share is broadcast to `run_count`."""
    if isinstance(value, BatchedArray):
        return value.array
    return lax.broadcast_in_dim(value, (*np.shape(value), run_count), range(np.ndim(value)))


def bind_primitive(node: Node, *operands: Any) -> Any:
    """Apply the node's primitive to plain arrays. A product gets full precision, where a GPU would use TF32."""
    params = node.params
    if node.name in ("dot_general", "conv_general_dilated") and not _has_explicit_algorithm(node):
        params = params | {"precision": (lax.Precision.HIGHEST, lax.Precision.HIGHEST)}
    return node.primitive.bind(*operands, **params)


def apply_rule(node: Node, operands: list[Any], run_count: int) -> Any:
    """Return the node's output by its rule, or None if no rule supports its primitive, types and parameters."""
    rule = RULES.get(node.name)
    avals = [value.aval for value in node.inputs + node.outputs]
    if rule is None or rule.find_unsupported_parameter(node):
        return None
    if any(aval.dtype not in _SUPPORTED_DTYPES for aval in avals):
        return None
    if rule.kind == "general" and node.name != "concatenate" and not all(aval.size for aval in avals):
        return None
    return rule.apply(node, operands, run_count)


def apply_vmap(node: Node, operands: list[Any]) -> Any:
    """Return the node's output by `jax.vmap`. The runs go first: JAX's rule for a widening bitcast needs that."""
    axes = [0 if isinstance(operand, BatchedArray) else None for operand in operands]
    arrays = [jnp.moveaxis(x.array, -1, 0) if isinstance(x, BatchedArray) else x for x in operands]
    return jax.vmap(partial(bind_primitive, node), axes, -1)(*arrays)


def _has_explicit_algorithm(product: Node) -> bool:
    return isinstance(product.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)


def _apply_elementwise(node: Node, operands: list[Any], run_count: int) -> Any:
    shape = node.outputs[0].aval.shape
    if any(value.aval.ndim not in (0, len(shape)) for value in node.inputs):
        return None
    if node.name == "bitcast_convert_type" and node.inputs[0].aval.shape != shape:
        return None
    arrays = (jnp.broadcast_to(broadcast_runs(operand), (*shape, run_count)) for operand in operands)
    return node.primitive.bind(*arrays, **node.params)


def _apply_broadcast(node: Node, operands: list[Any], run_count: int) -> Array:
    shape = node.outputs[0].aval.shape
    axes = (*node.params["broadcast_dimensions"], len(shape))
    return lax.broadcast_in_dim(operands[0].array, (*shape, run_count), axes)


def _apply_reshape(node: Node, operands: list[Any], run_count: int) -> Array:
    return operands[0].array.reshape(*node.outputs[0].aval.shape, run_count)


def _apply_unchanged(node: Node, operands: list[Any], run_count: int) -> Any:
    """Apply a primitive whose parameters count axes from the front, so that a trailing axis does not affect them."""
    return node.primitive.bind(*(broadcast_runs(operand, run_count) for operand in operands), **node.params)


def _apply_transpose(node: Node, operands: list[Any], run_count: int) -> Array:
    permutation = node.params["permutation"]
    return operands[0].array.transpose(*permutation, len(permutation))


def _apply_slice(node: Node, operands: list[Any], run_count: int) -> Array:
    starts = (*node.params["start_indices"], 0)
    limits = (*node.params["limit_indices"], run_count)
    strides = (*node.params["strides"], 1) if node.params["strides"] else None
    return lax.slice(operands[0].array, starts, limits, strides)


def _apply_pad(node: Node, operands: list[Any], run_count: int) -> Array | None:
    operand, fill_value = operands
    if isinstance(fill_value, BatchedArray):
        return None
    return lax.pad(operand.array, fill_value, (*node.params["padding_config"], (0, 0, 0)))


def _split_axis(array: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(array, index, axis, keepdims=False) for index in range(array.shape[axis])]


def _reduce_axis(combine: BinaryOperation, array: Array, axis: int) -> Array:
    """Reduce `axis` by elementwise operations. A long axis is cut into 8 chunks, which are combined recursively."""
    length = array.shape[axis]
    if length <= _MAX_UNROLLED_TERMS:
        return reduce(combine, _split_axis(array, axis))
    chunk_length = length // 8
    chunks = [lax.slice_in_dim(array, i * chunk_length, (i + 1) * chunk_length, axis=axis) for i in range(8)]
    combined_chunk = reduce(combine, chunks)
    remainder = _split_axis(lax.slice_in_dim(array, 8 * chunk_length, length, axis=axis), axis)
    return reduce(combine, remainder, _reduce_axis(combine, lax.optimization_barrier(combined_chunk), axis))


def _apply_reduction(combine: BinaryOperation, node: Node, operands: list[Any], run_count: int) -> Array:
    return reduce(partial(_reduce_axis, combine), sorted(node.params["axes"], reverse=True), operands[0].array)


def _apply_arg_extremum(combine: BinaryOperation, node: Node, operands: list[Any], run_count: int) -> Array | None:
    """Return the first index whose entry equals the extremum or is NaN."""
    array = operands[0].array
    (axis,) = node.params["axes"]
    if array.shape[axis] > jnp.iinfo(node.params["index_dtype"]).max:
        return None
    extremum = jnp.expand_dims(lax.optimization_barrier(_reduce_axis(combine, array, axis)), axis)
    indices = lax.broadcasted_iota(node.params["index_dtype"], array.shape, axis)
    is_extremum = (array == extremum) | (array != array)
    return _reduce_axis(lax.min, jnp.where(is_extremum, indices, array.shape[axis]), axis)


def _apply_cumsum(node: Node, operands: list[Any], run_count: int) -> Array | None:
    axis = node.params["axis"]
    if node.inputs[0].aval.shape[axis] > _MAX_CUMSUM_TERMS:
        return None

    def add_term(total: Array, term: Array) -> tuple[Array, Array]:
        total = total + term
        return total, total

    terms = jnp.moveaxis(operands[0].array, axis, 0)
    _, sums = lax.scan(add_term, jnp.zeros_like(terms[0]), terms, reverse=node.params["reverse"])
    return jnp.moveaxis(sums, 0, axis)


def _apply_dot(node: Node, operands: list[Any], run_count: int) -> Array | None:
    contracted_axes, batch_axes = node.params["dimension_numbers"]
    output = node.outputs[0].aval
    if output.dtype == bool or any(x.aval.dtype != output.dtype for x in node.inputs) or _has_explicit_algorithm(node):
        return None
    term_count = math.prod(node.inputs[0].aval.shape[axis] for axis in contracted_axes[0])
    is_long = term_count > _MAX_UNROLLED_TERMS
    are_both_batched = all(isinstance(operand, BatchedArray) for operand in operands)
    if is_long and are_both_batched and term_count * output.size > 2 * _MAX_UNROLLED_TERMS**3:
        return None

    def arrange_operand(side: int) -> Array:
        """Return an operand as [terms, batch, free, runs]."""
        aval = node.inputs[side].aval
        leading_axes = (*contracted_axes[side], *batch_axes[side])
        free_axes = [axis for axis in range(aval.ndim) if axis not in leading_axes]
        array = broadcast_runs(operands[side]).transpose(*leading_axes, *free_axes, aval.ndim)
        batch_size = math.prod(aval.shape[axis] for axis in batch_axes[side])
        return array.reshape(term_count, batch_size, -1, array.shape[-1])

    left = arrange_operand(0)
    right = arrange_operand(1)
    if is_long and not batch_axes[0] and not are_both_batched:
        product = jnp.einsum("tpin,tpjn->pijn", left, right, precision=lax.Precision.HIGHEST)
    elif is_long:
        product = _reduce_axis(lax.add, left[:, :, :, None] * right[:, :, None], 0)
    else:
        product = reduce(lax.add, (a[:, :, None] * b[:, None] for a, b in zip(left, right, strict=True)))
    return product.reshape(*output.shape, run_count)


def _apply_cholesky(node: Node, operands: list[Any], run_count: int) -> Array | None:
    if node.inputs[0].aval.shape[-1] > linalg.MAX_UNROLLED_ROWS:
        return None
    return linalg.compute_cholesky(operands[0].array)


def _apply_triangular_solve(node: Node, operands: list[Any], run_count: int) -> Array | None:
    matrix, right_side = node.inputs
    if matrix.aval.shape[-1] > linalg.MAX_UNROLLED_ROWS or matrix.aval.ndim != right_side.aval.ndim:
        return None
    a, b = (broadcast_runs(operand, run_count) for operand in operands)
    return linalg.solve_triangular(a, b, node.params)


def _select_by_index(index: Array, options: list[Array]) -> Array:
    """Return `options[index]` in each run, by a binary tree of selects on the bits of `index`."""
    bit = 1
    while len(options) > 1:
        is_set = (index & bit) != 0
        pairs = itertools.batched(options, 2, strict=False)
        options = [jnp.where(is_set, pair[1], pair[0]) if len(pair) == 2 else pair[0] for pair in pairs]
        bit *= 2
    return options[0]


def _widen_index(index: Array) -> Array:
    """Return `index` in a dtype of at least 32 bits, which can hold the length of any axis."""
    return index.astype(jnp.int32) if index.dtype.itemsize < 4 else index


def _apply_dynamic_slice(node: Node, operands: list[Any], run_count: int) -> Array | None:
    """Look up one row of a table in each run: by selects in a short table, and by a gather in a long one."""
    operand, *starts = operands
    shape = node.inputs[0].aval.shape
    sizes = node.params["slice_sizes"]
    batched_axes = [axis for axis, start in enumerate(starts) if isinstance(start, BatchedArray)]
    if any(sizes[axis] != 1 for axis in batched_axes):
        return None

    table = broadcast_runs(operand)
    for axis, start in enumerate(starts):
        if axis not in batched_axes:
            table = lax.dynamic_slice_in_dim(table, start, sizes[axis], axis, allow_negative_indices=False)
    row_index = jnp.zeros(run_count, jnp.int32)
    for axis in batched_axes:
        row_index *= shape[axis]
        row_index += jnp.clip(_widen_index(starts[axis].array), 0, shape[axis] - 1).astype(jnp.int32)
    row_count = math.prod(shape[axis] for axis in batched_axes)
    row_size = math.prod(sizes)
    table = jnp.moveaxis(table, batched_axes, range(len(batched_axes))).reshape(row_count, *sizes, table.shape[-1])

    # Selects read the whole table, which costs more if the table is per run and its rows are long.
    max_selected_rows = _MAX_UNROLLED_TERMS if row_size > _MAX_UNROLLED_TERMS else 2 * _MAX_UNROLLED_TERMS
    if isinstance(operand, BatchedArray) and row_count > max_selected_rows:
        entry_index = jnp.arange(row_size, dtype=jnp.int32)[:, None]
        run_index = jnp.arange(run_count, dtype=jnp.int32)
        entries = table.reshape(row_count, row_size, run_count).at[row_index, entry_index, run_index]
        return entries.get(mode="promise_in_bounds", wrap_negative_indices=False).reshape(*sizes, run_count)
    if row_count > 2 * _MAX_UNROLLED_TERMS:
        return jnp.moveaxis(table[..., 0].at[row_index].get(mode="promise_in_bounds"), 0, -1)
    return jnp.broadcast_to(_select_by_index(row_index, list(table)), (*sizes, run_count))


def _make_index_mask(shape: tuple[int, ...], index_by_axis: dict[int, Array]) -> Array:
    """Return a mask, broadcastable to [*shape, runs], that is true at each run's index along each given axis."""
    matches = (lax.broadcasted_iota(index.dtype, (*shape, 1), axis) == index for axis, index in index_by_axis.items())
    return reduce(jnp.logical_and, matches, jnp.array(True))


def _apply_dynamic_update_slice(node: Node, operands: list[Any], run_count: int) -> Array | None:
    operand, update, *starts = operands
    if starts and not any(isinstance(start, BatchedArray) for start in starts):
        starts.append(jnp.zeros_like(starts[0]))
        operand, update = (broadcast_runs(value, run_count) for value in (operand, update))
        return lax.dynamic_update_slice(operand, update, starts, allow_negative_indices=False)
    shape = node.inputs[0].aval.shape
    update_shape = node.inputs[1].aval.shape
    indexed_axes = [axis for axis, length in enumerate(shape) if update_shape[axis] != length]
    if any(update_shape[axis] != 1 for axis in indexed_axes):
        return None
    indices = {axis: jnp.clip(_widen_index(broadcast_runs(starts[axis])), 0, shape[axis] - 1) for axis in indexed_axes}
    return jnp.where(_make_index_mask(shape, indices), broadcast_runs(update), broadcast_runs(operand, run_count))


def _apply_scatter(combine: BinaryOperation, node: Node, operands: list[Any], run_count: int) -> Array | None:
    """Apply `x.at[i, j]` with scalar indices as a select."""
    operand, indices, update = operands
    operand_type, index_type, update_type = (value.aval for value in node.inputs)
    dimensions = node.params["dimension_numbers"]
    axes = dimensions.scatter_dims_to_operand_dims
    window_shape = tuple(length for axis, length in enumerate(operand_type.shape) if axis not in axes)
    has_scalar_indices = index_type.ndim == 1 and set(axes) == set(dimensions.inserted_window_dims)
    if not has_scalar_indices or update_type.shape != window_shape or node.params["mode"] not in _NON_CLIPPING_MODES:
        return None
    array = broadcast_runs(operand, run_count)
    mask = _make_index_mask(operand_type.shape, dict(zip(axes, _widen_index(broadcast_runs(indices)), strict=True)))
    return jnp.where(mask, combine(array, jnp.expand_dims(broadcast_runs(update), axes)), array)


def _apply_leave_one_out_mean(node: Node, operands: list[Any], run_count: int) -> Array:
    array = operands[0].array
    total = _reduce_axis(lax.add, array, array.ndim - 1)
    return (total[..., None] - array) / max(1, run_count - 1)


_ELEMENTWISE_PARAMETERS = "accuracy new_dtype out_dtype rounding_method weak_type y"
_SCATTER_PARAMETERS = "dimension_numbers indices_are_sorted unique_indices mode update_consts"

RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE_PRIMITIVES.split(), Rule(_apply_elementwise, _ELEMENTWISE_PARAMETERS, "elementwise")),
    **dict.fromkeys(("optimization_barrier", "rarely"), Rule(_apply_unchanged)),
    **dict.fromkeys(("unstack", "split"), Rule(_apply_unchanged, "axis sizes", "layout")),
    "stack": Rule(_apply_unchanged, "axis"),
    "concatenate": Rule(_apply_unchanged, "dimension"),
    "rev": Rule(_apply_unchanged, "dimensions", "layout"),
    "materialize": Rule(lambda node, operands, run_count: lax.optimization_barrier(operands[0].array)),
    "broadcast_in_dim": Rule(_apply_broadcast, "shape broadcast_dimensions", "layout"),
    "reshape": Rule(_apply_reshape, "new_sizes", "layout"),
    "squeeze": Rule(_apply_reshape, "dimensions", "layout"),
    "transpose": Rule(_apply_transpose, "permutation", "layout"),
    "slice": Rule(_apply_slice, "start_indices limit_indices strides", "layout"),
    "pad": Rule(_apply_pad, "padding_config"),
    "reduce_sum": Rule(partial(_apply_reduction, lax.add), "axes"),
    "reduce_prod": Rule(partial(_apply_reduction, lax.mul), "axes"),
    "reduce_max": Rule(partial(_apply_reduction, lax.max), "axes"),
    "reduce_min": Rule(partial(_apply_reduction, lax.min), "axes"),
    "reduce_and": Rule(partial(_apply_reduction, lax.bitwise_and), "axes"),
    "reduce_or": Rule(partial(_apply_reduction, lax.bitwise_or), "axes"),
    "argmax": Rule(partial(_apply_arg_extremum, lax.max), "axes index_dtype"),
    "argmin": Rule(partial(_apply_arg_extremum, lax.min), "axes index_dtype"),
    "cumsum": Rule(_apply_cumsum, "axis reverse"),
    "leave_one_out_mean": Rule(_apply_leave_one_out_mean),
    "dot_general": Rule(_apply_dot, "dimension_numbers precision preferred_element_type"),
    "cholesky": Rule(_apply_cholesky),
    "triangular_solve": Rule(_apply_triangular_solve, "left_side lower transpose_a conjugate_a unit_diagonal"),
    "dynamic_slice": Rule(_apply_dynamic_slice, "slice_sizes"),
    "dynamic_update_slice": Rule(_apply_dynamic_update_slice),
    # `x.at[i].apply(f)` is a scatter with an update_jaxpr, which this rule does not support.
    "scatter": Rule(partial(_apply_scatter, lambda old, new: new), _SCATTER_PARAMETERS),
    "scatter-add": Rule(partial(_apply_scatter, jnp.add), f"{_SCATTER_PARAMETERS} update_jaxpr"),
}
