"""Rules for control flow: `cond`, `scan` and `while`."""

from pmjax.engines.graph import Graph, Node
from pmjax.engines.kernel.expressions import make_unsupported_error, strip_parentheses
from pmjax.engines.kernel.generator import CodeGenerator
from pmjax.engines.kernel.rules.elementwise import emit_zeros
from pmjax.engines.kernel.rules.layout import take_index
from pmjax.engines.kernel.tensors import Tensor, get_shape_and_dtype
from pmjax.engines.rule import Rule

_MAX_UNROLLED_SCAN_ENTRIES = 2000  # computed over all iterations
_MAX_THREAD_RARE_LOOP_ENTRIES = 5000  # computed in one iteration; a larger rare loop uses the whole warp


def _count_entries(graph: Graph) -> int:
    """Return the number of array entries that `graph` computes, which estimates the length of its unrolled code."""
    output_entries = sum(value.aval.size for node in graph.nodes for value in node.outputs)
    return output_entries + sum(_count_entries(subgraph) for node in graph.nodes for subgraph in node.graphs)


def is_large_rare_loop(node: Node) -> bool:
    """Return whether `node` is a `while_rarely` loop that the thread scope executes with the whole warp."""
    return node.is_rare_loop and _count_entries(node.graphs[0]) > _MAX_THREAD_RARE_LOOP_ENTRIES


def _define_carry(generator: CodeGenerator, initial: Tensor) -> Tensor:
    return generator.emit_copy(generator.declare_variable(initial.shape, initial.dtype), initial)


def _emit_cond(generator: CodeGenerator, node: Node, branch_index: Tensor, *operands: Tensor) -> list[Tensor]:
    inputs = generator.materialize_all(operands)
    if platforms := node.params.get("branches_platforms"):  # `lax.platform_dependent`: take its default branch
        if None not in platforms:
            raise make_unsupported_error("the primitive platform_index with no default branch")
        return generator.evaluate(Graph(node.params["branches"][platforms.index(None)]), inputs)
    branch_index = generator.materialize(branch_index)
    outputs = [generator.declare_variable(*get_shape_and_dtype(value)) for value in node.outputs]
    last = len(node.graphs) - 1
    for i, branch in enumerate(node.graphs):
        if i < last:
            condition = f"{branch_index.item} == {i}"
        else:  # the last branch also takes an index that is out of range
            condition = f"!in_range({branch_index.item}, {last - 1})" if last else "true"
        with (
            generator.open_block(f"if ({condition})"),
            generator.override_attributes(is_divergent=not generator.is_warp_cooperative),
        ):
            for output, value in zip(outputs, generator.evaluate(branch, inputs), strict=True):
                generator.emit_copy(output, value)
    return outputs


def _emit_scan(generator: CodeGenerator, node: Node, *operands: Tensor) -> list[Tensor]:
    _, constants, initial_carry, xs = node.split_loop_inputs(operands)
    constants = generator.materialize_all(constants)
    xs = generator.materialize_all(xs)
    carry = [_define_carry(generator, initial) for initial in initial_carry]
    ys = [generator.declare_array(*get_shape_and_dtype(value)) for value in node.outputs[len(carry) :]]
    length = node.params["length"]
    (body,) = node.graphs
    is_unrolled = generator.scope == "Thread" and length * _count_entries(body) <= _MAX_UNROLLED_SCAN_ENTRIES
    if length:
        with generator.open_loop(length, "UNROLLED" if is_unrolled else "NO_UNROLL SERIAL") as iteration:
            row = f"({length - 1} - {iteration})" if node.params["reverse"] else iteration
            outputs = generator.evaluate(body, constants + carry + [take_index(x, row) for x in xs])
            for stacked, y in zip(ys, outputs[len(carry) :], strict=True):
                generator.emit_copy(take_index(stacked, row), y)
            generator.emit_assignments(carry, outputs[: len(carry)])
    return carry + ys


def _emit_while(generator: CodeGenerator, node: Node, *operands: Tensor) -> list[Tensor]:
    """Emit a while loop and return its carry. The whole warp executes a large loop that `while_rarely` marks."""
    constant_count = len(operands) - len(node.outputs)
    constants = generator.materialize_all(operands[:constant_count])
    carry = [
        generator.in_place_outputs.get(output) or _define_carry(generator, initial)
        for output, initial in zip(node.outputs, operands[constant_count:], strict=True)
    ]
    if generator.scope == "Thread" and not generator.is_divergent and is_large_rare_loop(node):
        _emit_warp_cooperative_loop(generator, node, constants + carry)
    else:
        _emit_loop(generator, node, constants + carry)
    return carry


def _emit_loop_condition(generator: CodeGenerator, node: Node, inputs: list[Tensor]) -> str:
    """Emit the condition of the loop `node`, and return its C expression."""
    condition_constants, _, carry, _ = node.split_loop_inputs(inputs)
    return generator.evaluate(node.graphs[1], condition_constants + carry)[0].item


def _emit_loop(generator: CodeGenerator, node: Node, inputs: list[Tensor]) -> None:
    """Emit the `while` loop, which updates the carry among `inputs` in place."""
    _, body_constants, carry, _ = node.split_loop_inputs(inputs)
    with (
        generator.open_block("NO_UNROLL for (;;)"),
        generator.override_attributes(is_divergent=not generator.is_warp_cooperative),
    ):
        generator.emit(f"if (!{_emit_loop_condition(generator, node, inputs)}) break;")
        generator.emit_assignments(carry, generator.evaluate(node.graphs[0], body_constants + carry))


def _emit_warp_cooperative_loop(generator: CodeGenerator, node: Node, inputs: list[Tensor]) -> None:
    """In the thread scope, emit a loop that the whole warp executes, in sequence, for each run that enters it."""
    generator.has_warp_loop = True
    resident_arrays = set(generator.in_place_outputs.values())
    enters_loop = _emit_loop_condition(generator, node, inputs)
    with generator.open_block(f"FOR_EACH_VOTING_LANE(owner_lane, is_leader && {enters_loop})"):
        generator.emit("const PerRunConstants* const per_run = all_per_run + input_rows[first_row + owner_lane];")
        generator.emit("State* const state = states + first_row + owner_lane;")
        with generator.override_attributes(scope="Warp"):
            warp_inputs = [
                generator.read_hoisted(x.hoisted_value)
                if x.hoisted_value
                else generator.declare_variable(x.shape, x.dtype)
                for x in inputs
            ]
        copies = [(local, shared) for local, shared in zip(inputs, warp_inputs, strict=True) if not local.hoisted_value]
        carry_copies = copies[-len(node.outputs) :]

        # The owner copies its arrays to scratch memory, and broadcasts its scalars.
        generator.emit_barrier()
        with generator.open_block("if (LANE == owner_lane)"):
            for local, shared in copies:
                if local.size != 1 and local not in resident_arrays:
                    generator.emit_copy(shared, local)
        generator.emit_barrier()
        for local, shared in copies:
            if local.size == 1:
                generator.emit(f"{shared.item} = read_lane({strip_parentheses(local.item)}, owner_lane);")

        # All lanes share the copies from and to the owner's `State` struct.
        with generator.override_attributes(scope="Warp"):
            for local, shared in copies:
                if local in resident_arrays:
                    generator.emit_copy(shared, local)
            _emit_loop(generator, node, warp_inputs)
            for local, shared in carry_copies:
                if local in resident_arrays:
                    generator.emit_copy(local, shared)

        # Every lane that holds the owner's run copies the rest of the carry back.
        with generator.open_block("if (run_slot == owner_lane)"):
            for local, shared in carry_copies:
                if local not in resident_arrays:
                    generator.emit_copy(local, shared)


RULES = {
    "cond": Rule(_emit_cond, None),
    "platform_index": Rule(emit_zeros, "platforms"),  # `_emit_cond` ignores its value
    "scan": Rule(_emit_scan, None),
    "while": Rule(_emit_while, None),
}
