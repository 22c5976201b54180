"""Evaluation of one run's graph for many runs: control flow, and the choice of which values to materialise."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pmjax.engines.graph import Flags, Graph, Node, Value, propagate_flags
from pmjax.engines.lanes.rules import RULES, BatchedArray, apply_rule, apply_vmap, bind_primitive, broadcast_runs

_MIN_MATERIALIZED_COST = 4  # operations; each consumer recomputes a cheaper value
_COST_BY_KIND = {"layout": 0, "elementwise": 1, "general": _MIN_MATERIALIZED_COST}
_MIN_GATHERED_RUNS = 4  # for one iteration of `while_rarely`; on a CPU it is also the maximum


@dataclass(frozen=True)
class LanesInterpreter:
    """Evaluates graphs for `run_count` runs at once. A value is a `BatchedArray`, or an array that all runs share.

    XLA's CPU backend gives each fused kernel one output, and recomputes every cheap operation that two kernels share,
    however long the chain. With `is_cpu`, such values are materialised behind an optimisation barrier.

    Attributes:
        is_used: bool [runs], or None if all runs are. The others pad the block, and skip every divergent loop.
    """

    run_count: int
    is_cpu: bool = True
    is_used: Array | None = None

    def evaluate(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        consumers = _find_consumer_kernels(graph)

        def apply_node(node: Node, operands: list[Any]) -> list[Any]:
            outputs = zip(node.outputs, self._apply_node(node, operands), strict=True)
            return [self._materialize(output) if len(consumers[value]) > 1 else output for value, output in outputs]

        return graph.evaluate(inputs, _load_constant, apply_node)

    def unwrap_batched(self, values: Sequence[Any], flags: Sequence[bool]) -> list[Array]:
        """Return `values` as plain arrays. The flagged ones have a trailing axis of runs."""
        flagged_values = zip(values, flags, strict=True)
        return [broadcast_runs(value, self.run_count) if flag else value for value, flag in flagged_values]

    def _materialize(self, value: Any) -> Any:
        if self.is_cpu and isinstance(value, BatchedArray) and value.cost >= _MIN_MATERIALIZED_COST:
            return BatchedArray(lax.optimization_barrier(value.array))
        return value

    def _apply_node(self, node: Node, operands: list[Any]) -> list[Any]:
        flags = _get_batched_flags(operands)
        # Control flow is interpreted even if all runs share it, so that its products get full precision too.
        # Effects under divergent control flow go to `jax.vmap`, which knows which of them can be masked.
        if node.graphs and not (node.has_effects and _is_divergent(node, flags)):
            output_flags = propagate_flags(node, flags)
            apply = {"cond": self._apply_cond, "scan": self._apply_scan, "while": self._apply_while}[node.name]
            return wrap_batched(apply(node, operands, output_flags), output_flags)
        if not any(flags):
            return _to_output_list(node, bind_primitive(node, *operands))
        outputs = apply_rule(node, operands, self.run_count)
        if outputs is None:
            outputs = apply_vmap(node, operands)
        kind = RULES[node.name].kind if node.name in RULES else "general"
        cost = _COST_BY_KIND[kind] + sum(operand.cost for operand in operands if isinstance(operand, BatchedArray))
        return [BatchedArray(array, cost) for array in _to_output_list(node, outputs)]

    def _evaluate_to_arrays(self, graph: Graph, inputs: Sequence[Any], output_flags: Flags) -> list[Array]:
        return self.unwrap_batched(self.evaluate(graph, inputs), output_flags)

    def _apply_cond(self, node: Node, operands: list[Any], output_flags: Flags) -> list[Array]:
        index, *inputs = operands
        branches = [lambda graph=graph: self._evaluate_to_arrays(graph, inputs, output_flags) for graph in node.graphs]
        if not isinstance(index, BatchedArray):
            return lax.switch(index, branches)
        cases_by_output = zip(*(branch() for branch in branches), strict=True)
        return [lax.select_n(jnp.broadcast_to(index.array, cases[0].shape), *cases) for cases in cases_by_output]

    def _apply_scan(self, node: Node, operands: list[Any], output_flags: Flags) -> list[Array]:
        _, constants, carry, xs = node.split_loop_inputs(operands)
        carry_count = len(carry)
        carry_flags = output_flags[:carry_count]
        xs_flags = _get_batched_flags(xs)

        def step(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
            inputs = constants + wrap_batched(carry, carry_flags) + wrap_batched(x, xs_flags)
            outputs = self._evaluate_to_arrays(node.graphs[0], inputs, output_flags)
            return outputs[:carry_count], outputs[carry_count:]

        options = {name: node.params[name] for name in ("length", "reverse", "unroll")}
        carry, ys = lax.scan(
            step, self.unwrap_batched(carry, carry_flags), self.unwrap_batched(xs, xs_flags), **options
        )
        return carry + ys

    def _apply_while(self, node: Node, operands: list[Any], carry_flags: Flags) -> list[Array]:
        condition_constants, body_constants, carry, _ = node.split_loop_inputs(operands)
        carry = self.unwrap_batched(carry, carry_flags)
        if _is_divergent(node, _get_batched_flags(operands)):
            return self._apply_divergent_while(node, condition_constants, body_constants, carry)
        body, condition = node.graphs
        return lax.while_loop(
            lambda carry: self.evaluate(condition, condition_constants + wrap_batched(carry, carry_flags))[0],
            lambda carry: self._evaluate_to_arrays(
                body, body_constants + wrap_batched(carry, carry_flags), carry_flags
            ),
            carry,
        )

    def _apply_divergent_while(
        self, node: Node, condition_constants: list[Any], body_constants: list[Any], carry: list[Array]
    ) -> list[Array]:
        """Run a loop whose iteration count differs between runs. Every array of `carry` is batched.

        The loop state is `(active, carry)`, where `active` is bool [runs]. An iteration of a rare loop gathers a few
        active runs, steps them and scatters them back. Any other loop steps all runs and masks the inactive ones.
        """
        body, condition = node.graphs
        width = self.run_count
        if node.is_rare_loop:
            width = min(width, _MIN_GATHERED_RUNS if self.is_cpu else max(_MIN_GATHERED_RUNS, width // 16))
        subset = LanesInterpreter(width, self.is_cpu)
        flags = [True] * len(carry)

        def step_masked(
            active: Array, carry: list[Array], condition_inputs: list[Any], body_inputs: list[Any]
        ) -> tuple[Array, list[Array]]:
            stepped = subset._evaluate_to_arrays(body, body_inputs + wrap_batched(carry, flags), flags)
            carry = [jnp.where(active, new, old) for new, old in zip(stepped, carry, strict=True)]
            (continues,) = subset._evaluate_to_arrays(condition, condition_inputs + wrap_batched(carry, flags), [True])
            return active & continues, carry

        def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            if width == self.run_count:
                return step_masked(*state, condition_constants, body_constants)
            _, indices = lax.top_k(state[0].astype(jnp.float32), width)

            def gather(array: Array) -> Array:
                gathered = array.at[..., indices].get(mode="promise_in_bounds", unique_indices=True)
                return lax.optimization_barrier(gathered)

            def gather_batched(values: list[Any]) -> list[Any]:
                return [BatchedArray(gather(x.array)) if isinstance(x, BatchedArray) else x for x in values]

            def scatter(array: Array, update: Array) -> Array:
                return array.at[..., indices].set(update, mode="promise_in_bounds", unique_indices=True)

            constants = gather_batched(condition_constants), gather_batched(body_constants)
            active, carry = jax.tree.map(gather, state)
            return jax.tree.map(scatter, state, step_masked(active, carry, *constants))

        (active,) = self._evaluate_to_arrays(condition, condition_constants + wrap_batched(carry, flags), [True])
        if self.is_used is not None:
            active &= self.is_used
        return lax.while_loop(lambda state: state[0].any(), step, (active, carry))[1]


def wrap_batched(arrays: Sequence[Array], flags: Sequence[bool]) -> list[Any]:
    """Return `arrays` with each flagged one, which has a trailing axis of runs, as a `BatchedArray`."""
    return [BatchedArray(array) if flag else array for array, flag in zip(arrays, flags, strict=True)]


def _load_constant(value: Value, array: Any) -> Array:
    return array if isinstance(array, Array) else jnp.asarray(array, value.aval.dtype)


def _to_output_list(node: Node, outputs: Any) -> list[Any]:
    return outputs if node.primitive.multiple_results else [outputs]


def _get_batched_flags(values: Sequence[Any]) -> Flags:
    return [isinstance(value, BatchedArray) for value in values]


def _is_divergent(node: Node, flags: Flags) -> bool:
    """Return whether runs that differ in the flagged inputs can take different branches or iteration counts."""
    if node.name == "while":
        condition_flags = node.split_loop_inputs(flags).condition_constants + propagate_flags(node, flags)
        return node.graphs[1].find_dependent_outputs(condition_flags)[0]
    return node.name == "cond" and flags[0]


def _find_consumer_kernels(graph: Graph) -> dict[Value, set[Any]]:
    """Return, for each value, the fused XLA kernels that would read it if nothing were computed twice."""
    consumers: dict[Value, set[Any]] = defaultdict(set)
    for value in graph.outputs:
        consumers[value].add(value)
    for node in reversed(graph.nodes):
        kernels = set().union(*(consumers[value] for value in node.outputs))
        if len(kernels) != 1 or node.name not in RULES:  # the node cannot fuse into one consumer, so it is a kernel
            kernels = {id(node)}
        output_size = max((value.aval.size for value in node.outputs), default=0)
        for value in node.inputs:
            consumers[value] |= kernels
            if value.aval.size < output_size or node.name in ("dot_general", "dynamic_slice"):
                consumers[value].add(None)  # each entry is read many times, which counts as a second consumer
    return consumers
