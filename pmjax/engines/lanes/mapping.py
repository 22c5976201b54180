"""The lanes engine as a JAX transformation, for use under `jit`. Differentiate inside it, not through it."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from pmjax.core.types import PyTree
from pmjax.engines.graph import Graph
from pmjax.engines.lanes.interpreter import LanesInterpreter
from pmjax.engines.lanes.rules import BatchedArray, broadcast_runs

_MAX_BLOCK_RUNS = 256
_MAX_RARE_LOOP_BLOCK_RUNS = 32  # a top-level `while_rarely` processes only a few runs at a time anyway


def map_runs(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Return `jax.vmap(function)(*args)`, computed in blocks of runs on a CPU and in one block elsewhere."""
    leaves = jax.tree.leaves(args)
    run_count = len(leaves[0])
    run_types = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), args)
    jaxpr, output_types = jax.make_jaxpr(function, return_shape=True)(*run_types)
    graph = Graph(jaxpr)

    is_cpu = get_default_platform() == "cpu"
    max_size = _MAX_RARE_LOOP_BLOCK_RUNS if any(node.is_rare_loop for node in graph.nodes) else _MAX_BLOCK_RUNS
    block_count = math.ceil(run_count / max_size) if is_cpu else 1
    block_size = math.ceil(run_count / block_count)
    interpreter = LanesInterpreter(block_size, is_cpu)

    def evaluate_block(rows: Array) -> list[Array]:
        outputs = interpreter.evaluate(graph, [BatchedArray(jnp.moveaxis(leaf[rows], 0, -1)) for leaf in leaves])
        return [jnp.moveaxis(broadcast_runs(output, block_size), -1, 0) for output in outputs]

    # The last block is padded with runs of the first, so that no block holds a run twice.
    padded_count = block_count * block_size
    outputs = lax.map(evaluate_block, (jnp.arange(padded_count) % run_count).reshape(block_count, -1))
    outputs = [output.reshape(padded_count, *output.shape[2:])[:run_count] for output in outputs]
    return jax.tree.unflatten(jax.tree.structure(output_types), outputs)


def get_default_platform() -> str:
    """Return the platform on which JAX runs a computation whose arguments are not committed to a device."""
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()
