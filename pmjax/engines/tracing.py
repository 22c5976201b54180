"""Tracing that depends neither on the user's JAX configuration nor on JAX's trace caches."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal

from pmjax.core.types import PyTree
from pmjax.engines.graph import Graph
from pmjax.util.errors import InputError
from pmjax.util.forks import check_not_forked
from pmjax.util.trace_contexts import cache_bypass_context
from pmjax.util.validation import is_traced

_trace_context_ids = itertools.count(1)
_last_trace_constants: list[weakref.ref[np.ndarray]] = []


@contextmanager
def use_default_jax_config() -> Iterator[None]:
    """Restore, for the current thread, JAX's default for each option that could break pmjax or change its results."""
    check_not_forked()
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision(None),
        jax.threefry_partitionable(True),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.check_tracer_leaks(False),
    ):
        yield


@contextmanager
def bypass_trace_cache(enabled: bool = True) -> Iterator[None]:
    """Trace every function again, so that it reads the current values of its globals.

    JAX caches the trace of each function passed to `jit`, `scan`, `cond` and the like, by the function's identity and
    the trace context. If `enabled`, this enters a context that has never been used.
    """
    with cache_bypass_context(next(_trace_context_ids)) if enabled else nullcontext():
        yield


def trace_jaxpr(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[Jaxpr, PyTree]:
    """Return the jaxpr and the output shapes of `function`, which must not close over a traced value."""
    jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(*arguments)
    if is_traced(jaxpr.consts):
        raise InputError("A function closes over a traced value, which would be lost. Make it a field of a class.")
    return jaxpr, outputs


def trace_graph(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[Graph, PyTree]:
    """Return the graph and the output shapes of `function` on `arguments`."""
    jaxpr, outputs = trace_jaxpr(function, *arguments)
    return Graph(jaxpr), get_shapes(outputs)


def trace_user_graph(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[Graph, PyTree]:
    """Like `trace_graph`, but with the current globals of `function` and the current contents of its NumPy arrays.

    JAX reuses the 32-bit conversion of a 64-bit array while that conversion is alive, even if the array is mutated.
    Its caches keep a conversion alive if a function under `jit` or the like read the array; they are then cleared.
    """
    if any(reference() is not None for reference in _last_trace_constants):
        jax.clear_caches()
    with bypass_trace_cache():
        jaxpr, outputs = trace_jaxpr(function, *arguments)
    arrays = [constant for constant in _find_constants(jaxpr) if isinstance(constant, np.ndarray) and constant.ndim]
    _last_trace_constants[:] = map(weakref.ref, arrays)
    return Graph(jaxpr), get_shapes(outputs)


def _find_constants(jaxpr: Jaxpr) -> Iterator[Any]:
    """Yield the constants and literals of `jaxpr` and of the jaxprs nested in it."""
    yield from jaxpr.consts
    for equation in jaxpr.eqns:
        yield from (var.val for var in equation.invars if isinstance(var, Literal))
        for parameter in jax.tree.leaves(list(equation.params.values())):
            if isinstance(parameter, Jaxpr):
                yield from _find_constants(parameter)


def get_shapes(tree: PyTree) -> PyTree:
    """Return `tree` with each array replaced by a strongly typed `jax.ShapeDtypeStruct`."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)
