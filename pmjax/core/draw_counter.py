"""Automatic random streams, which make calls of `Now.uniform` and `Now.normal` without a `stream` independent.

Each such call increments a counter that restarts in every step of a round. The counter is a JAX ref and not a Python
integer, so it also advances in each iteration of a `scan` and in each call of a jitted function.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun

from pmjax.core.pytree_dataclass import PyTreeDataclass, find_instances, is_fully_builtin
from pmjax.util.jax_compat import discharge_refs
from pmjax.util.trace_contexts import draw_counter_context

_STEP_COUNT = 2  # the steps of one component that can draw in a round
_STREAM_MULTIPLIER = np.uint32(0x2545F491)  # odd, so streams stay distinct; large, so they avoid small explicit ones


@dataclass
class _DrawCounter:
    step: int
    count: Any = None  # a uint32 ref
    is_used: bool = False


_active_counter: ContextVar[_DrawCounter] = ContextVar("active_counter")

# A cached trace of a function that draws closes over one counter, so each used counter invalidates JAX's trace cache.
_cache_generation = 1


def call_with_draw_counter[T](component: PyTreeDataclass, step: int, method: Callable[..., T], *arguments: Any) -> T:
    """Return `method(*arguments)`, assigning a new stream to each draw that it makes without one.

    Args:
        component: the learner or the environment that `method` belongs to.
        step: 0 for the first step of the component that can draw in a round, and 1 for the second.
    """
    global _cache_generation
    if is_fully_builtin(component):  # built-in classes pass every stream explicitly
        return method(*arguments)
    # The first draw uses stream 0, unless a nested or enclosing built-in component may use that stream.
    initial_count = int(_contains_builtin(component))
    counter = _DrawCounter(step)

    def call_method() -> T:
        counter.count = jax.new_ref(jnp.uint32(initial_count))
        with _active_counter.set(counter), draw_counter_context(_cache_generation):
            return method(*arguments)

    try:
        jaxpr, output_shapes = jax.make_jaxpr(call_method, return_shape=True)()
    finally:
        _cache_generation += counter.is_used
    if not counter.is_used:
        return method(*arguments)
    with jax.enable_x64(True):  # the jaxpr states every dtype. JAX cannot differentiate a `cond` that writes to a ref
        outputs = jaxpr_as_fun(discharge_refs(jaxpr))()
    return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)


def _contains_builtin(component: PyTreeDataclass) -> bool:
    return component.is_builtin or any(map(_contains_builtin, find_instances(vars(component), PyTreeDataclass)))


def allocate_stream() -> Array | int:
    """Return the uint32 stream of the next draw that has none. Outside `call_with_draw_counter` it is 0."""
    counter = _active_counter.get(None)
    if counter is None:
        return 0
    counter.is_used = True
    count = counter.count[...]
    counter.count[...] = count + 1
    return (count * _STEP_COUNT + counter.step) * _STREAM_MULTIPLIER
