"""Calls that compute in float64 even inside a user's `jit` or `vmap` that has x64 off.

`jax.enable_x64` covers tracing only. JAX batches and lowers the outer function later, outside that context, and some of
its rules then narrow float64 to float32. Each call is therefore one primitive, whose own rules restore the context.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from pmjax.core.types import PyTree
from pmjax.engines.executables import compile_jaxpr
from pmjax.engines.tracing import bypass_trace_cache, trace_jaxpr, use_default_jax_config
from pmjax.util.errors import InputError
from pmjax.util.jax_compat import copy_numpy_arrays, lower_high_level

_float64_p = Primitive("pmjax_float64")
_float64_p.multiple_results = True


@jax.enable_x64(True)
@use_default_jax_config()
def call_in_float64(
    function: Callable[..., Any], *args: PyTree, static: tuple[object, ...] = (), code: object = None
) -> PyTree:
    """Return `function(*static, *args)`, compiled with x64 on. The call has no derivative; give it a custom rule.

    Args:
        function: a function that closes over no traced value.
        args: pytrees of arrays.
        static: hashable leading arguments.
        code: a fingerprint of any user code that `function` calls. A new value causes a new trace.
    """
    leaves, structure = jax.tree.flatten(jax.tree.map(_to_strong_type, copy_numpy_arrays(args)))
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    program, output_structure = _trace_call(function, static, structure, shapes, code)
    return output_structure.unflatten(_float64_p.bind(*leaves, program=program))


def _to_strong_type(leaf: Any) -> jax.Array:
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if array.weak_type else array


@lru_cache(maxsize=128)
def _trace_call(
    function: Callable[..., PyTree], static: tuple[object, ...], structure: Any, shapes: Any, code: object
) -> tuple[Jaxpr, Any]:
    with bypass_trace_cache(code is not None):
        program, outputs = trace_jaxpr(lambda *args: function(*static, *args), *structure.unflatten(shapes))
    # High-level primitives are expanded now, with x64 on. JAX would expand them later, in the caller's x64 mode.
    return lower_high_level(program), jax.tree.structure(outputs)


@lru_cache(maxsize=16)  # small, because each executable holds many memory mappings; see the lanes engine
def _compile_program(program: Jaxpr, device: jax.Device) -> jax.stages.Compiled:
    return compile_jaxpr(program, device)


@_float64_p.def_impl
@jax.enable_x64(True)
@use_default_jax_config()
def _execute_call(*args: Any, program: Jaxpr) -> Any:
    """Run `program` where `jit` would: on the device of a committed argument, or else on the default device."""
    arrays = [jnp.asarray(arg, aval.dtype) for arg, aval in zip(args, program.in_avals, strict=True)]
    committed_devices = [device for array in arrays if array.committed for device in array.devices()]
    if not committed_devices:
        return _compile_program(program, jax.device_put(0).device)(*arrays)
    return _compile_program(program, committed_devices[0])(*jax.device_put(arrays, committed_devices[0]))


@_float64_p.def_abstract_eval
def _get_output_types(*args: Any, program: Jaxpr) -> Any:
    return program.out_avals


@jax.enable_x64(True)
@use_default_jax_config()
def _lower_call(context: Any, *args: Any, program: Jaxpr) -> Any:
    return mlir.lower_fun(jaxpr_as_fun(program), multiple_results=True)(context, *args)


def _map_sequentially(program: Jaxpr, axes: tuple[int | None, ...], *args: Any) -> Any:
    """Apply `program` to one batch element at a time: each fills the SIMD lanes, or has its own loop count."""
    # A tracer of dtype float32 can hold the float64 NumPy array that the user passed to vmap.
    args = tuple(arg.astype(aval.dtype) for arg, aval in zip(args, program.in_avals, strict=True))
    batched_args = {index: jnp.moveaxis(args[index], axis, 0) for index, axis in enumerate(axes) if axis is not None}

    def apply_to_element(element: dict[int, jax.Array]) -> Any:
        return jaxpr_as_fun(program)(*(element.get(index, arg) for index, arg in enumerate(args)))

    return jax.lax.map(apply_to_element, batched_args)


def _batch_call(args: Any, axes: Any, program: Jaxpr) -> Any:
    outputs = call_in_float64(_map_sequentially, *args, static=(program, tuple(axes)))
    return outputs, [0] * len(outputs)


def _reject_derivative(*args: Any, program: Jaxpr) -> Any:
    raise InputError("pmjax gives first derivatives only. Take finite differences of the gradient for second ones.")


mlir.register_lowering(_float64_p, _lower_call)
batching.primitive_batchers[_float64_p] = _batch_call
ad.primitive_jvps[_float64_p] = _reject_derivative
