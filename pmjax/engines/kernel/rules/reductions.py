"""Rules for primitives that combine or compare the entries along an axis: reductions, products, scans and sorts."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from pmjax.engines.graph import Node
from pmjax.engines.kernel.expressions import (
    INT32,
    Coordinate,
    Index,
    Shape,
    drop_axes,
    format_literal,
    get_c_type,
    merge_axes,
    replace_coordinate,
    strip_parentheses,
    unravel_index,
)
from pmjax.engines.kernel.generator import CodeGenerator, DynamicOffset, Monoid
from pmjax.engines.kernel.rules.elementwise import format_conversion, format_operation
from pmjax.engines.kernel.rules.layout import reverse_axes
from pmjax.engines.kernel.tensors import Tensor, get_shape_and_dtype
from pmjax.engines.rule import Rule

_MAX_FLOAT32_SUM_TERMS = 1024


def _get_limits(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (-np.inf, np.inf) if dtype.kind == "f" else (False, True)


def _get_monoid(operation: str, dtype: np.dtype) -> Monoid:
    lowest, highest = _get_limits(dtype)
    if operation == "logaddexp":
        return Monoid("logaddexp({}, {})".format, format_literal(lowest, dtype))
    identity = {"add": 0, "or": 0, "xor": 0, "mul": 1, "and": -1, "max": lowest, "min": highest}[operation]
    return Monoid(partial(format_operation, operation, dtype), format_literal(identity, dtype))


def _get_accumulator_dtype(operation: str, dtype: np.dtype, term_count: int) -> np.dtype:
    """Return float64 for a long floating-point sum, whose rounding error grows with `term_count`, else `dtype`."""
    is_long_sum = operation == "add" and dtype.kind == "f" and term_count > _MAX_FLOAT32_SUM_TERMS
    return np.dtype(np.float64) if is_long_sum else dtype


def _convert_tensor(tensor: Tensor, dtype: np.dtype) -> Tensor:
    return Tensor(
        tensor.shape, dtype, lambda index: format_conversion(tensor.at(index), tensor.dtype, dtype), tensor.cost
    )


def _reduce_terms(
    generator: CodeGenerator,
    operation: str,
    shape: Shape,
    dtype: np.dtype,
    term_count: int,
    get_term: Callable[[Index, Coordinate], str],
    term_cost: int | None = None,
) -> Tensor:
    """Return the tensor whose entry at `index` combines `get_term(index, j)` by `operation`, over j < `term_count`.

    Given `term_cost`, the operations in one term, a large array of short reductions is lazy.
    """
    accumulator_dtype = _get_accumulator_dtype(operation, dtype, term_count)

    def get_converted_term(index: Index, j: Coordinate) -> str:
        return format_conversion(get_term(index, j), dtype, accumulator_dtype)

    monoid = _get_monoid(operation, accumulator_dtype)
    if term_cost is not None and generator.prefers_lazy_reduction(shape, dtype, term_count):

        def get_entry(index: Index) -> str:
            return reduce(monoid.combine, (get_term(index, j) for j in range(term_count)))

        return Tensor(shape, dtype, get_entry, term_count * (term_cost + 1) - 1)
    totals = generator.emit_reduction(shape, accumulator_dtype, monoid, term_count, get_converted_term)
    return totals if accumulator_dtype == dtype else _convert_tensor(totals, dtype)


def _reduce_axes(generator: CodeGenerator, operation: str, operand: Tensor, axes: Sequence[int]) -> Tensor:
    reduced_shape = tuple(operand.shape[axis] for axis in axes)

    def get_term(index: Index, j: Coordinate) -> str:
        return operand.at(merge_axes(operand.ndim, axes, unravel_index(j, reduced_shape), index))

    shape = drop_axes(operand.shape, axes)
    return _reduce_terms(generator, operation, shape, operand.dtype, math.prod(reduced_shape), get_term, operand.cost)


def _emit_reduction(operation: str, generator: CodeGenerator, node: Node, operand: Tensor) -> Tensor:
    return _reduce_axes(generator, operation, operand, sorted(node.params["axes"]))


def _emit_arg_extremum(operation: str, generator: CodeGenerator, node: Node, operand: Tensor) -> Tensor:
    """Return the first index whose entry equals the extremum or is NaN."""
    operand = generator.prepare_reads(operand, 2)
    (axis,) = node.params["axes"]
    extremum = generator.materialize(_reduce_axes(generator, operation, operand, [axis]))

    def get_candidate(index: Index) -> str:
        entry = operand.at(index)
        is_extremum = f"{entry} == {extremum.at(drop_axes(index, [axis]))}"
        if operand.dtype.kind == "f":
            is_extremum += f" || {entry} != {entry}"
        return f"where({is_extremum}, {strip_parentheses(index[axis])}, {operand.shape[axis]})"

    first_index = _reduce_axes(
        generator, "min", Tensor(operand.shape, INT32, get_candidate, cost=4 + operand.cost), [axis]
    )
    return _convert_tensor(first_index, get_shape_and_dtype(node.outputs[0])[1])


def _emit_dot(generator: CodeGenerator, node: Node, left: Tensor, right: Tensor) -> Tensor:
    """Compute the product at the full precision of the output's dtype, whatever the `precision` parameter allows."""
    shape, dtype = get_shape_and_dtype(node.outputs[0])
    contracted_axes, batch_axes = node.params["dimension_numbers"]
    contracted_shape = tuple(left.shape[axis] for axis in contracted_axes[0])
    # The output's axes are the batch axes, then the left operand's free axes, then the right operand's.
    left_start = len(batch_axes[0])
    right_start = left.ndim - len(contracted_shape)
    read_count = math.prod(shape + contracted_shape)
    operands = [generator.materialize(operand) if read_count > operand.size else operand for operand in (left, right)]

    def read_factor(side: int, common_index: Index, free_index: Index) -> str:
        operand = operands[side]
        index = merge_axes(operand.ndim, [*batch_axes[side], *contracted_axes[side]], common_index, free_index)
        return format_conversion(operand.at(index), operand.dtype, dtype)

    def get_term(index: Index, j: Coordinate) -> str:
        common_index = [*index[:left_start], *unravel_index(j, contracted_shape)]
        left_factor = read_factor(0, common_index, index[left_start:right_start])
        right_factor = read_factor(1, common_index, index[right_start:])
        return format_operation("mul", dtype, left_factor, right_factor)

    term_cost = 1 + sum(operand.cost for operand in operands)
    return _reduce_terms(generator, "add", shape, dtype, math.prod(contracted_shape), get_term, term_cost)


def _emit_cumulative(operation: str, generator: CodeGenerator, node: Node, operand: Tensor) -> Tensor:
    axis = node.params["axis"]
    output = generator.declare_array(operand.shape, operand.dtype)
    reversed_axes = [axis] if node.params["reverse"] else []
    source = reverse_axes(operand, reversed_axes)
    target = reverse_axes(output, reversed_axes)
    length = operand.shape[axis]
    outer_shape = drop_axes(operand.shape, [axis])
    dtype = _get_accumulator_dtype(operation, operand.dtype, length)
    combine, identity = _get_monoid(operation, dtype)

    def format_read(index: Index, j: Coordinate) -> str:
        return format_conversion(source.at(merge_axes(operand.ndim, [axis], [j], index)), operand.dtype, dtype)

    def format_write(index: Index, j: Coordinate, total: str) -> str:
        return f"{target.at(merge_axes(operand.ndim, [axis], [j], index))} = {total};"

    def scan_in_lane(index: Index) -> None:
        def add_term(total: str, j: Coordinate) -> str:
            next_total = generator.define_scalar(dtype, combine(total, format_read(index, j)))
            generator.emit(format_write(index, j, next_total))
            return next_total

        generator.emit_fold(dtype, identity, length, add_term)

    if not generator.prefers_warp_reduction(math.prod(outer_shape), length):
        generator.emit_for_each(outer_shape, scan_in_lane)
        return output
    with generator.synchronize_writes(), generator.open_loop(math.prod(outer_shape), "NO_UNROLL SERIAL") as flat_index:
        index = unravel_index(flat_index, outer_shape)
        c_type = get_c_type(dtype)
        generator.emit(f"scan_in_warp<{length}>({identity},")
        generator.emit(f"    [&](int at) {{ return {format_read(index, 'at')}; }},")
        generator.emit(f"    [&](int at, {c_type} total) {{ {format_write(index, 'at', 'total')} }},")
        generator.emit(f"    []({c_type} a, {c_type} b) {{ return {combine('a', 'b')}; }});")
    return output


def _emit_argsort(
    generator: CodeGenerator,
    shape: Shape,
    axis: int,
    output_shape: Shape,
    format_precedes: Callable[[Index, Index, str], str],
) -> Tensor:
    """Return the first `output_shape[axis]` indices of a stable argsort along `axis`.

    An entry's rank is the number of entries that precede it. This is quadratic, but it has no data races and needs no
    dynamic indexing. `format_precedes(a, b, tie)` returns whether the entry at `a` precedes the entry at `b`, with the
    result `tie` if they are equal.
    """

    def count_predecessor(index: Index, j: Coordinate) -> str:
        precedes = format_precedes(replace_coordinate(index, axis, j), index, f"{j} < {index[axis]}")
        return f"i32({precedes})"

    ranks = _reduce_terms(generator, "add", shape, INT32, shape[axis], count_predecessor)

    def select_by_rank(index: Index, j: Coordinate) -> str:
        return f"where({ranks.at(replace_coordinate(index, axis, j))} == {index[axis]}, {j}, 0)"

    return _reduce_terms(generator, "or", output_shape, INT32, shape[axis], select_by_rank)


def _take_along_axis(generator: CodeGenerator, operand: Tensor, axis: int, indices: Tensor) -> Tensor:
    def get_entry(index: Index) -> str:
        offset = DynamicOffset(indices.at(index), operand.shape[axis])
        return generator.read_dynamic(operand, {axis: offset}, replace_coordinate(index, axis, 0))

    return generator.compute_tensor(indices.shape, operand.dtype, get_entry)


def _emit_sort(generator: CodeGenerator, node: Node, *operands: Tensor) -> list[Tensor]:
    arrays = generator.materialize_all(operands)
    axis = node.params["dimension"]

    def compare_lexicographically(a: Index, b: Index, tie: str) -> str:
        precedes = tie
        for key in reversed(arrays[: node.params["num_keys"]]):
            is_less = f"sorts_before({key.at(a)}, {key.at(b)})"
            is_greater = f"sorts_before({key.at(b)}, {key.at(a)})"
            precedes = f"{is_less} || (!{is_greater} && ({precedes}))"
        return precedes

    indices = _emit_argsort(generator, arrays[0].shape, axis, arrays[0].shape, compare_lexicographically)
    return [_take_along_axis(generator, array, axis, indices) for array in arrays]


def _emit_top_k(generator: CodeGenerator, node: Node, operand: Tensor) -> list[Tensor]:
    operand = generator.materialize(operand)
    axis = node.params.get("axis", -1) % operand.ndim

    def compare_descending(a: Index, b: Index, tie: str) -> str:
        entries = operand.at(a), operand.at(b)
        is_greater = format_operation("gt_to", operand.dtype, *entries)
        is_equal = format_operation("eq_to", operand.dtype, *entries)
        return f"{is_greater} || ({is_equal} && {tie})"

    output_shape, _ = get_shape_and_dtype(node.outputs[0])
    indices = _emit_argsort(generator, operand.shape, axis, output_shape, compare_descending)
    return [_take_along_axis(generator, operand, axis, indices), indices]


# The operation of each primitive, by the suffix of its name.
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor"}
_CUMULATIVE = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "logsumexp": "logaddexp"}

RULES = {
    **{f"reduce_{suffix}": Rule(partial(_emit_reduction, name), "axes") for suffix, name in _REDUCTIONS.items()},
    **{f"cum{suffix}": Rule(partial(_emit_cumulative, name), "axis reverse") for suffix, name in _CUMULATIVE.items()},
    **{f"arg{name}": Rule(partial(_emit_arg_extremum, name), "axes index_dtype") for name in ("max", "min")},
    "dot_general": Rule(_emit_dot, "dimension_numbers precision preferred_element_type"),
    "sort": Rule(_emit_sort, "dimension is_stable num_keys"),
    "top_k": Rule(_emit_top_k, "axis is_stable k"),
}
