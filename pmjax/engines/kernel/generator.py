"""Generation of C from graphs. A rule defines each entry's value; the generator decides who computes and stores it.

Warp code is free of data races by construction. Every lane holds every scalar, so all take the same branches. Lanes
write to memory only inside `synchronize_writes` or `emit_for_each`, between two barriers, where no rule reads what
another lane writes.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from pmjax.engines.graph import Graph, Node, Value
from pmjax.engines.kernel.expressions import (
    KEY_DTYPE_NAME,
    Coordinate,
    Index,
    Shape,
    add_coordinates,
    format_literal,
    get_c_type,
    is_supported_dtype,
    make_unsupported_error,
    ravel_index,
    strip_parentheses,
    unravel_index,
)
from pmjax.engines.kernel.hoisting import HoistedConstants
from pmjax.engines.kernel.lane_arrays import MAX_LANE_ARRAY_BYTES, WARP_SIZE
from pmjax.engines.kernel.statements import BARRIER, CodeBlock, LaneLoop, Loop, ScratchArray, find_variable_names
from pmjax.engines.kernel.tensors import Tensor, get_shape_and_dtype
from pmjax.engines.rule import Rule

type ExecutionScope = Literal["Thread", "Warp"]

_MAX_EXPRESSION_COST = 10  # operations
_BUTTERFLY_COST = 6  # of a warp-wide reduction, in terms of a sum
_READS_PER_STATEMENT = 8  # a statement with more array reads counts as several

# See `prepare_reads` and `prefers_lazy_reduction`.
_MAX_STORED_THREAD_ENTRIES = 32
_MAX_STORED_WARP_BYTES = 2**12
_MAX_LARGE_THREAD_EXPRESSION_COST = 60
_MAX_WARP_EXPRESSION_COST = 20
_MAX_LAZY_READS = 4
_MAX_LAZY_TERMS = 8


class Monoid(NamedTuple):
    """An associative and commutative operation on C expressions, and its identity element."""

    combine: Callable[[str, str], str]
    identity: str


class DynamicOffset(NamedTuple):
    """An offset along one axis that is computed at run time, and lies in `range(limit)`."""

    value: Coordinate
    limit: int


class CodeGenerator:
    """Appends C statements to `code`.

    Attributes:
        scope: what computes the run at the current point of the code.
        is_divergent: whether a lane executes the current code independently: in a lane-strided loop, or in a branch
            that depends on its own run.
        unrolled_statement_count: the number of statements after the thread scope's loops are unrolled.
        max_local_array_size: the number of entries in the largest thread-local array.
        has_warp_loop: whether the thread scope has emitted a loop that the whole warp executes for one run.
        in_place_outputs: the outputs of such loops that overwrite their initial value in the run's `State` struct.
        stale_values: the values that must be stored at once, because such a loop overwrites what they read.
    """

    def __init__(self, rules: Mapping[str, Rule], hoisted: HoistedConstants, scope: ExecutionScope) -> None:
        self.rules = rules
        self.hoisted = hoisted
        self.scope = scope
        self.code = CodeBlock()
        self.is_divergent = False
        self.unrolled_statement_count = 0
        self.max_local_array_size = 0
        self.has_warp_loop = False
        self.in_place_outputs: dict[Value, Tensor] = {}
        self.stale_values: set[Value] = set()
        self._lane_counter: str | None = None  # of the enclosing lane-strided loop
        self._variable_ids = itertools.count(1)
        self._variable_prefix = "state"
        self._unroll_factor = 1
        self._loop_depth = 0
        self._last_fold_variable: str | None = None  # it is never assigned again, so it needs no constant copy

    # ---- Statements ----

    @property
    def is_warp_cooperative(self) -> bool:
        """Whether all lanes of the warp execute the current code together, for one run."""
        return self.scope == "Warp" and not self.is_divergent

    @contextmanager
    def override_attributes(self, **attributes: Any) -> Iterator[None]:
        previous = {name: getattr(self, name) for name in attributes}
        vars(self).update(attributes)
        yield
        vars(self).update(previous)

    def emit(self, statement: str) -> None:
        self.code.statements.append(statement)
        if self.scope == "Thread":
            self.unrolled_statement_count += self._unroll_factor * max(1, statement.count("[") // _READS_PER_STATEMENT)

    def emit_assignment(self, target: str, expression: str) -> None:
        self.emit(f"{target} = {strip_parentheses(expression)};")

    def emit_barrier(self) -> None:
        self.emit(BARRIER)

    @contextmanager
    def open_block(self, header: str | CodeBlock) -> Iterator[CodeBlock]:
        """Emit `header { ... }`, or the empty block `header`, around the statements of the `with` body."""
        block = CodeBlock(header) if isinstance(header, str) else header
        self.code.statements.append(block)
        with self.override_attributes(code=block):
            yield block

    @contextmanager
    def synchronize_writes(self) -> Iterator[None]:
        """In warp-cooperative code, emit a barrier before and after the `with` body, which may then write to arrays."""
        needs_barriers = self.is_warp_cooperative
        if needs_barriers:
            self.emit_barrier()
        yield
        if needs_barriers:
            self.emit_barrier()

    @contextmanager
    def open_loop(self, count: int, macro: str | None = None) -> Iterator[Coordinate]:
        """Emit a loop with a `macro` of `platform.h`, and yield its counter. By default a lane runs every iteration."""
        macro = macro or ("UNROLLED" if self.scope == "Thread" else "SERIAL")
        counter = self._get_counter_name()
        unroll_factor = self._unroll_factor * (count if macro == "UNROLLED" else 1)
        with (
            self.open_block(Loop(f"{macro}({counter}, {count})", counter=counter, count=count)),
            self.override_attributes(_loop_depth=self._loop_depth + 1, _unroll_factor=unroll_factor),
        ):
            yield counter

    @contextmanager
    def _open_lane_loop(self, count: int, writes_array: bool, target: str | None = None) -> Iterator[Coordinate]:
        """Emit a `LaneLoop`, and yield its counter."""
        counter = self._get_counter_name()
        header = f"LANE_STRIDED({counter}, {count})"
        with (
            self.open_block(LaneLoop(header, counter=counter, count=count, writes_array=writes_array, target=target)),
            self.override_attributes(_loop_depth=self._loop_depth + 1, _lane_counter=counter),
        ):
            yield counter

    def _get_counter_name(self) -> str:
        repeat_count, letter_index = divmod(self._loop_depth, 4)
        return "ijkl"[letter_index] * (1 + repeat_count)

    def emit_for_each(self, shape: Shape, emit_entry: Callable[[Index], None], target: str | None = None) -> None:
        """Emit code in which the scope executes `emit_entry(index)` once for each index of `shape`.

        `target` is the name of an array, if `emit_entry` writes that array's entry at `index` and nothing else.
        """
        size = math.prod(shape)
        if size == 1 and not self.is_warp_cooperative:
            emit_entry([0] * len(shape))
        elif size:
            is_strided = self.is_warp_cooperative
            loop = self._open_lane_loop(size, writes_array=True, target=target) if is_strided else self.open_loop(size)
            with loop as flat_index, self.override_attributes(is_divergent=True):
                emit_entry(unravel_index(flat_index, shape))

    # ---- Variables ----

    def _make_variable_name(self) -> str:
        """Return a unique name that starts with the name of the current primitive."""
        return f"{self._variable_prefix}_{next(self._variable_ids)}"

    def define_scalar(self, dtype: np.dtype, expression: str, mutable: bool = False) -> str:
        """Emit the definition of a scalar variable with the value `expression`, and return its name."""
        name = self._make_variable_name()
        qualifier = "" if mutable else "const "
        self.emit_assignment(f"{qualifier}{get_c_type(dtype)} {name}", expression)
        return name

    def declare_array(self, shape: Shape, dtype: np.dtype) -> Tensor:
        """Declare an uninitialised array: in scratch memory in warp-cooperative code, and thread-local otherwise."""
        name = self._make_variable_name()
        size = max(1, math.prod(shape))
        if self.is_warp_cooperative:
            aligned_bytes = 8 * math.ceil(size * dtype.itemsize / 8)
            self.code.statements.append(ScratchArray(name, get_c_type(dtype), size, aligned_bytes))
        else:
            self.emit(f"{get_c_type(dtype)} {name}[{size}];")
            self.max_local_array_size = max(self.max_local_array_size, size)
        return Tensor.from_array(shape, dtype, name)

    def declare_variable(self, shape: Shape, dtype: np.dtype) -> Tensor:
        """Like `declare_array`, except that a tensor with one entry is a scalar, of which each lane has a copy."""
        if math.prod(shape) != 1:
            return self.declare_array(shape, dtype)
        name = self._make_variable_name()
        self.emit(f"{get_c_type(dtype)} {name};")
        return Tensor.from_scalar(shape, dtype, name)

    def emit_copy(self, target: Tensor, source: Tensor) -> Tensor:
        """Copy `source` into `target`, and return `target`. `source` may read only the entry that it replaces."""

        def copy_entry(index: Index) -> None:
            self.emit_assignment(target.at(index), source.at(index))

        if target.size == 1 and target.item == target.name:
            self.emit_assignment(target.item, source.item)
        else:
            self.emit_for_each(source.shape, copy_entry, target.name)
        return target

    def compute_tensor(self, shape: Shape, dtype: np.dtype, get_entry: Callable[[Index], str]) -> Tensor:
        """Store `get_entry(index)` in a new variable, and return it. Unlike `Tensor.at`, `get_entry` may emit code."""
        tensor = Tensor(shape, dtype, get_entry)
        if tensor.size != 1:
            return self.emit_copy(self.declare_array(shape, dtype), tensor)
        with self.override_attributes(is_divergent=True):
            expression = tensor.item
        name = expression if expression == self._last_fold_variable else self.define_scalar(dtype, expression)
        return Tensor.from_scalar(shape, dtype, name)

    def materialize(self, tensor: Tensor) -> Tensor:
        """Return an equal tensor whose entries cost no operations to read."""
        if not tensor.cost:
            return tensor
        if tensor.hoisted_value and self.scope == "Warp":
            return self.read_hoisted(tensor.hoisted_value)
        return replace(self.compute_tensor(tensor.shape, tensor.dtype, tensor.at), hoisted_value=tensor.hoisted_value)

    def prepare_reads(self, tensor: Tensor, read_count: int) -> Tensor:
        """Return `tensor`, materialised if that is worthwhile for `read_count` reads of each entry.

        A large array stays lazy for several reads. A warp then needs no memory for it. In a thread, the C compiler
        merges the repeated expressions, and each entry occupies a register only from its first read.
        """
        if self.scope == "Thread":
            is_large = tensor.size > _MAX_STORED_THREAD_ENTRIES
            max_cost = _MAX_LARGE_THREAD_EXPRESSION_COST if is_large else _MAX_EXPRESSION_COST
        else:
            is_large = tensor.size * tensor.dtype.itemsize > _MAX_STORED_WARP_BYTES
            max_cost = _MAX_WARP_EXPRESSION_COST
        max_read_count = _MAX_LAZY_READS if is_large and not tensor.hoisted_value else 1
        return tensor if read_count <= max_read_count and tensor.cost <= max_cost else self.materialize(tensor)

    def prefers_lazy_reduction(self, shape: Shape, dtype: np.dtype, term_count: int) -> bool:
        """Return whether each entry of a reduction with this output should be one expression instead of a loop."""
        max_size = _MAX_STORED_THREAD_ENTRIES if self.scope == "Thread" else MAX_LANE_ARRAY_BYTES // dtype.itemsize
        return math.prod(shape) > max_size and 0 < term_count <= _MAX_LAZY_TERMS

    def materialize_all(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self.materialize(tensor) for tensor in tensors]

    def emit_assignments(self, variables: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        """Assign `values` to `variables` simultaneously: the values may read the variables' old contents."""
        changes = [(old, new) for old, new in zip(variables, values, strict=True) if new is not old and new.size]
        assigned_names = {variable.name for variable, _ in changes}

        def copy_if_overwritten(variable: Tensor, value: Tensor) -> Tensor:
            index = unravel_index("i", value.shape)
            other_reads = re.sub(rf"\b{re.escape(variable.at(index))}(?!\w)", "", value.at(index))
            if assigned_names.isdisjoint(find_variable_names(other_reads)):
                return value
            return self.compute_tensor(value.shape, value.dtype, value.at)

        changes = [(variable, copy_if_overwritten(variable, value)) for variable, value in changes]
        for variable, value in changes:
            self.emit_copy(variable, value)

    def read_dynamic(self, tensor: Tensor, offsets: Mapping[int, DynamicOffset], index: Index) -> str:
        """Return the entry of `tensor` at `index`, shifted by a run-time offset along each axis in `offsets`.

        Registers cannot be indexed dynamically, so the thread scope selects among all the possible offsets.
        """
        values = [offset.value for offset in offsets.values()]
        counts = tuple(offset.limit for offset in offsets.values())

        def shift_index(shifts: Index) -> Index:
            shift_by_axis = dict(zip(offsets, shifts, strict=True))
            return [add_coordinates(coordinate, shift_by_axis.get(axis, 0)) for axis, coordinate in enumerate(index)]

        def select_candidate(selected: str, candidate: Coordinate) -> str:
            entry = tensor.at(shift_index(unravel_index(candidate, counts)))
            return f"where({ravel_index(values, counts)} == {candidate}, {entry}, {selected})"

        if tensor.hoisted_value and offsets:
            return self.hoisted.get_member(tensor.hoisted_value, is_uniform_access=False).at(shift_index(values))
        if self.scope == "Warp" or not offsets:
            return tensor.at(shift_index(values))
        return self.emit_fold(tensor.dtype, tensor.at(index), math.prod(counts), select_candidate)

    # ---- Reductions ----

    def emit_fold(self, dtype: np.dtype, initial: str, count: int, step: Callable[[str, Coordinate], str]) -> str:
        """Emit `x = initial`, then `x = step(x, j)` for each j < `count`, in one lane. Return the name of x."""
        accumulator = self.define_scalar(dtype, initial, mutable=True)
        if count == 1:
            self.emit_assignment(accumulator, step(accumulator, 0))
        elif count:
            with self.open_loop(count) as j:
                self.emit_assignment(accumulator, step(accumulator, j))
        self._last_fold_variable = accumulator
        return accumulator

    def prefers_warp_reduction(self, output_count: int, term_count: int) -> bool:
        """Return whether reducing each output with the whole warp is cheaper than giving each output one lane."""
        warp_cost = output_count * (math.ceil(term_count / WARP_SIZE) + _BUTTERFLY_COST)
        lane_cost = math.ceil(output_count / WARP_SIZE) * term_count
        return self.is_warp_cooperative and warp_cost < lane_cost

    def emit_reduction(
        self,
        shape: Shape,
        dtype: np.dtype,
        monoid: Monoid,
        term_count: int,
        get_term: Callable[[Index, Coordinate], str],
    ) -> Tensor:
        """Return the tensor whose entry at `index` combines `get_term(index, j)` over j < `term_count`."""

        def reduce_in_lane(index: Index) -> str:
            # The thread scope starts from the first term, which saves an operation in its unrolled code.
            first = 1 if self.scope == "Thread" and term_count else 0
            initial = get_term(index, 0) if first else monoid.identity

            def add_term(total: str, j: Coordinate) -> str:
                return monoid.combine(total, get_term(index, add_coordinates(j, first)))

            return self.emit_fold(dtype, initial, term_count - first, add_term)

        def reduce_in_warp(index: Index) -> str:
            total = self.define_scalar(dtype, monoid.identity, mutable=True)
            with self._open_lane_loop(term_count, writes_array=False) as j:
                self.emit_assignment(total, monoid.combine(total, get_term(index, j)))
            combined = monoid.combine(total, f"read_lane({total}, LANE ^ d)")
            self.emit_assignment(f"BUTTERFLY(d, {term_count}) {total}", combined)
            return f"read_lane({total}, 0)"

        size = math.prod(shape)
        if not self.prefers_warp_reduction(size, term_count):
            return self.compute_tensor(shape, dtype, reduce_in_lane)
        if size == 1:
            return self.compute_tensor(shape, dtype, reduce_in_warp)
        output = self.declare_array(shape, dtype)
        with self.synchronize_writes(), self.open_loop(size, "NO_UNROLL SERIAL") as flat_index:
            index = unravel_index(flat_index, shape)
            total = self.define_scalar(dtype, reduce_in_warp(index))
            self.emit(f"if (LANE == 0) {output.at(index)} = {total};")
        return output

    # ---- Graphs ----

    def read_hoisted(self, value: Value) -> Tensor:
        """Return the tensor that reads a hoisted value. It is added to a struct only when an entry is read."""

        def get_entry(index: Index) -> str:
            is_uniform_access = self.scope == "Thread" or value.aval.size == 1
            # The axes along which the lanes differ come last in memory, so that the warp's loads are coalesced.
            differs_by_lane = [self._lane_counter in re.findall(r"\w+", str(coordinate)) for coordinate in index]
            axes = tuple(sorted(range(len(index)), key=differs_by_lane.__getitem__))
            return self.hoisted.get_member(value, is_uniform_access, axes).at([index[axis] for axis in axes])

        aval = value.aval
        shape, dtype = get_shape_and_dtype(value) if is_supported_dtype(aval.dtype) else (aval.shape, aval.dtype)
        return Tensor(shape, dtype, get_entry, hoisted_value=value, reads_table=True)

    def evaluate(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Emit the code for `graph`, and return its outputs. Reused values and long expressions are materialised."""
        use_counts = Counter(itertools.chain(graph.outputs, *(node.inputs for node in graph.nodes)))

        def prepare_output(value: Value, tensor: Tensor) -> Tensor:
            if value in self.stale_values:
                return self.compute_tensor(tensor.shape, tensor.dtype, tensor.at)
            return self.prepare_reads(tensor, use_counts[value])

        def apply_node(node: Node, operands: list[Tensor]) -> list[Tensor]:
            with self.override_attributes(_variable_prefix=node.name.replace("-", "_")):
                return list(map(prepare_output, node.outputs, self._hoist_or_emit_node(node, operands), strict=True))

        return graph.evaluate(inputs, self._load_constant, apply_node)

    def _load_constant(self, value: Value, array: Any) -> Tensor:
        """Return a scalar constant as a C literal, and any other constant as hoisted data."""
        self.hoisted.add_constant(value, array)
        aval = value.aval
        if aval.size != 1 or not is_supported_dtype(aval.dtype) or aval.dtype.name == KEY_DTYPE_NAME:
            return self.read_hoisted(value)
        shape, dtype = get_shape_and_dtype(value)
        return replace(Tensor.full(shape, dtype, format_literal(np.reshape(array, ()), dtype)), hoisted_value=value)

    def _hoist_or_emit_node(self, node: Node, operands: list[Tensor]) -> list[Tensor]:
        hoisted_inputs = [operand.hoisted_value for operand in operands if operand.hoisted_value]
        if len(hoisted_inputs) < len(operands) or not _is_hoistable(node):
            return self._emit_node(node, operands)
        hoisted_outputs = self.hoisted.hoist_node(node, hoisted_inputs)
        # Views, and formulas of literals, are left to the C compiler, so that no table holds a broadcast or an iota.
        kind = self.rules[node.name].kind if node.name in self.rules else "general"
        reads_table = any(operand.reads_table for operand in operands)
        is_free = kind == "layout" or (kind == "elementwise" and not reads_table)
        if not is_free or self._describe_unsupported(node):
            return [self.read_hoisted(value) for value in hoisted_outputs]
        outputs = zip(self._emit_node(node, operands), hoisted_outputs, strict=True)
        return [replace(tensor, hoisted_value=value) for tensor, value in outputs]

    def _describe_unsupported(self, node: Node) -> str | None:
        """Return what no rule supports in `node`, as a noun phrase, or None if a rule supports it."""
        if node.name not in self.rules:
            return f"the primitive {node.name}"
        for value in (*node.inputs, *node.outputs):
            if not is_supported_dtype(value.aval.dtype):
                return f"the primitive {node.name} on {value.aval.dtype.name}"
        parameter = self.rules[node.name].find_unsupported_parameter(node)
        return f"the primitive {node.name} with the parameter {parameter}" if parameter else None

    def _emit_node(self, node: Node, operands: list[Tensor]) -> list[Tensor]:
        if description := self._describe_unsupported(node):
            raise make_unsupported_error(description)
        if not node.has_effects and not any(value.aval.size for value in node.outputs):
            return [Tensor.zeros(*get_shape_and_dtype(value)) for value in node.outputs]
        outputs = self.rules[node.name].apply(self, node, *operands)
        return [outputs] if isinstance(outputs, Tensor) else outputs


def _is_hoistable(node: Node) -> bool:
    """Return whether `node` can run unconditionally. A `while` may terminate only on the branch that leads to it."""
    if node.name == "while" or node.has_effects:
        return False
    return all(_is_hoistable(inner_node) for graph in node.graphs for inner_node in graph.nodes)
