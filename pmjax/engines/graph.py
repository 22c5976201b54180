"""The engines' intermediate representation, a flattened jaxpr, and the passes over it that both engines share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive
from jax.ref import AbstractRef

from pmjax.engines import hints
from pmjax.util.errors import InputError
from pmjax.util.jax_compat import expand_high_level, get_called_jaxpr, lower_to_arrays

type Flags = list[bool]

_DISCONTINUOUS_PRIMITIVES = {"ceil", "floor", "rem", "round", "sign"}
_KNOWN_PRIMITIVES = {item for module in (lax, hints) for item in vars(module).values() if isinstance(item, Primitive)}
_KNOWN_NAMES = {primitive.name for primitive in _KNOWN_PRIMITIVES}


@dataclass(eq=False)
class Value:
    """An input, a constant or a node's output. `aval` has its shape and dtype."""

    aval: Any


class LoopInputs[T](NamedTuple):
    """The inputs of a `while` or `scan` node, by role. Only `while` has a condition, and only `scan` has `xs`."""

    condition_constants: list[T]
    body_constants: list[T]
    carry: list[T]
    xs: list[T]


@dataclass
class Node:
    """One application of a primitive.

    Attributes:
        graphs: the branches of a `cond`, the body of a `scan`, or the body and the condition of a `while`.
        has_effects: whether the node must run even if its outputs are unused, as a callback must.
    """

    primitive: Primitive
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    graphs: list[Graph] = field(default_factory=list)
    has_effects: bool = False

    @property
    def name(self) -> str:
        """The primitive's name, prefixed with "custom" if it collides with the name of a JAX primitive or a hint."""
        name = self.primitive.name
        return f"custom {name}" if name in _KNOWN_NAMES and self.primitive not in _KNOWN_PRIMITIVES else name

    @property
    def is_rare_loop(self) -> bool:
        """Whether `while_rarely` created this node."""
        return self.name == "while" and any(node.primitive is hints.rarely_p for node in self.graphs[1].nodes)

    def split_loop_inputs[T](self, items: Sequence[T]) -> LoopInputs[T]:
        """Split `items`, one for each input of this `while` or `scan` node, by role."""
        if self.name == "while":
            body_start = self.params["cond_nconsts"]
            xs_start = len(items)
            carry_count = len(self.outputs)
        else:
            # scan's parameters vary between JAX releases, but xs and ys always have one more axis than in the body.
            body = self.graphs[0]
            body_start = 0
            xs_start = _count_equal_ranks(self.inputs, body.inputs)
            carry_count = _count_equal_ranks(self.outputs, body.outputs)
        carry_start = xs_start - carry_count
        items = list(items)
        return LoopInputs(
            items[:body_start], items[body_start:carry_start], items[carry_start:xs_start], items[xs_start:]
        )


def _count_equal_ranks(outer: Sequence[Value], inner: Sequence[Value]) -> int:
    return sum(left.aval.ndim == right.aval.ndim for left, right in zip(outer, inner, strict=True))


type Propagation = Callable[[Node], bool]
"""Whether the outputs of a node that is not control flow depend on its flagged inputs."""


def _always_propagate(node: Node) -> bool:
    return True


class Graph:
    """A jaxpr as a list of nodes in topological order.

    Calls are inlined, high-level primitives are expanded, refs become values and dead code is removed. Custom
    derivative rules are dropped, so differentiate before building a graph.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        if any(isinstance(var.aval, AbstractRef) for var in jaxpr.constvars):
            raise InputError(
                "A function uses a jax.new_ref that was made outside it, which all runs would share. "
                "Create the ref inside the function, and keep its value in the state."
            )
        self.constants: dict[Value, Any] = {}
        self.nodes: list[Node] = []
        self.inputs = [Value(var.aval) for var in jaxpr.invars]
        self.outputs = self._inline_jaxpr(jaxpr, self.inputs)
        self._eliminate_dead_code()

    def evaluate[T](
        self,
        inputs: Sequence[T],
        load_constant: Callable[[Value, Any], T],
        apply_node: Callable[[Node, list[T]], Sequence[T]],
    ) -> list[T]:
        """Return the outputs, computed in an engine's own representation `T` of a value.

        Args:
            inputs: one item for each of `self.inputs`.
            load_constant: converts a constant, given its `Value` and its array.
            apply_node: returns a node's outputs, given the node and its operands.
        """
        results = {value: load_constant(value, array) for value, array in self.constants.items()}
        results.update(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            outputs = apply_node(node, [results[value] for value in node.inputs])
            results.update(zip(node.outputs, outputs, strict=True))
        return [results[value] for value in self.outputs]

    def find_dependent_outputs(self, flags: Sequence[bool], propagates: Propagation = _always_propagate) -> Flags:
        """Return, for each output, whether it depends on an input whose entry in `flags` is true."""
        return self.evaluate(
            flags, lambda value, array: False, lambda node, inputs: propagate_flags(node, inputs, propagates)
        )

    def count_dependent_branches(self, flags: Sequence[bool]) -> int:
        """Return how many `cond` nodes, at any depth, choose their branch by one of the flagged inputs."""
        counts = []

        def count_in_node(node: Node, input_flags: Flags) -> Flags:
            output_flags = propagate_flags(node, input_flags, _always_propagate)
            if node.graphs and node.name == "cond":
                is_dependent, *branch_flags = input_flags
                counts.append(is_dependent + sum(graph.count_dependent_branches(branch_flags) for graph in node.graphs))
            elif node.graphs:
                _, constants, carry, xs = node.split_loop_inputs(input_flags)
                counts.append(node.graphs[0].count_dependent_branches(constants + output_flags[: len(carry)] + xs))
            return output_flags

        self.evaluate(flags, lambda value, array: False, count_in_node)
        return sum(counts)

    def find_discontinuity(self, flags: Sequence[bool]) -> str | None:
        """Return the name of the first comparison, rounding or other discontinuous primitive of the flagged inputs."""
        names = []

        def record_discontinuity(node: Node) -> bool:
            has_float_output = any(jnp.issubdtype(value.aval.dtype, jnp.inexact) for value in node.outputs)
            is_discontinuous = node.name in _DISCONTINUOUS_PRIMITIVES or (node.outputs and not has_float_output)
            if is_discontinuous:
                names.append(node.name)
            return not is_discontinuous

        self.find_dependent_outputs(flags, record_discontinuity)
        return names[0] if names else None

    def _add_constant(self, aval: Any, array: Any) -> Value:
        value = Value(aval)
        self.constants[value] = np.array(array) if isinstance(array, np.ndarray) else array  # its owner may mutate it
        return value

    def _inline_jaxpr(self, jaxpr: Jaxpr, inputs: list[Value]) -> list[Value]:
        """Append the equations of `jaxpr`, applied to `inputs`, and return its outputs."""
        jaxpr = lower_to_arrays(jaxpr)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, array in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            values[var] = self._add_constant(var.aval, array)

        def get_value(var: Any) -> Value:
            return self._add_constant(var.aval, var.val) if isinstance(var, Literal) else values[var]

        for equation in jaxpr.eqns:
            outputs = self._add_equation(equation, [get_value(var) for var in equation.invars])
            values.update(zip(equation.outvars, outputs, strict=True))
        return [get_value(var) for var in jaxpr.outvars]

    def _add_equation(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        graphs = [Graph(jaxpr) for jaxpr in _get_control_flow_jaxprs(equation)]
        inner = None if graphs else get_called_jaxpr(equation) or expand_high_level(equation)
        if inner is not None:
            return self._inline_jaxpr(inner, operands)
        outputs = [Value(var.aval) for var in equation.outvars]
        self.nodes.append(Node(equation.primitive, equation.params, operands, outputs, graphs, bool(equation.effects)))
        return outputs

    def _eliminate_dead_code(self) -> None:
        """Remove the nodes and constants on which no output and no effect depends."""
        live_values = set(self.outputs)
        live_nodes = []
        for node in reversed(self.nodes):
            if node.has_effects or not live_values.isdisjoint(node.outputs):
                live_nodes.append(node)
                live_values.update(node.inputs)
        self.nodes = live_nodes[::-1]
        self.constants = {value: array for value, array in self.constants.items() if value in live_values}


def _get_control_flow_jaxprs(equation: JaxprEqn) -> Sequence[Jaxpr]:
    """Return the jaxprs for `Node.graphs`. A `cond` on the platform has none: it is resolved by the compiler."""
    params = equation.params
    match equation.primitive.name:
        case "while":
            return params["body_jaxpr"], params["cond_jaxpr"]
        case "scan":
            return (params["jaxpr"],)
        case "cond" if not params.get("branches_platforms"):
            return params["branches"]
    return ()


def propagate_flags(node: Node, flags: Flags, propagates: Propagation = _always_propagate) -> Flags:
    """Return, for each output of `node`, whether it depends on a flagged input. Loops are iterated to a fixed point."""
    if not any(flags):
        return [False] * len(node.outputs)
    if not node.graphs:
        return [propagates(node)] * len(node.outputs)
    if node.name == "cond":
        branch_flags = [branch.find_dependent_outputs(flags[1:], propagates) for branch in node.graphs]
        return [flags[0] or any(output_flags) for output_flags in zip(*branch_flags, strict=True)]
    condition_constants, body_constants, carry, xs = node.split_loop_inputs(flags)
    while True:
        body_flags = node.graphs[0].find_dependent_outputs(body_constants + carry + xs, propagates)
        is_length_flagged = (
            node.name == "while" and node.graphs[1].find_dependent_outputs(condition_constants + carry, propagates)[0]
        )
        next_carry = [old or new or is_length_flagged for old, new in zip(carry, body_flags, strict=False)]
        if next_carry == carry:
            return carry + body_flags[len(carry) :]
        carry = next_carry
