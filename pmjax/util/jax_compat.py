"""Every use of a private or release-specific part of JAX and XLA.

tests/util/test_jax_compat.py has a test for each assumption, so a JAX upgrade that breaks one fails there first.
"""

import copyreg
import os
from contextlib import suppress
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax._src import xla_bridge
from jax._src.state.discharge import discharge_state
from jax.experimental.layout import Layout
from jax.extend.backend import get_compile_options
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters.partial_eval import lower_jaxpr2
from jaxlib import xla_client

_CALL_PRIMITIVES = {"jit", "remat2", "checkpoint"}
_CPU_OPTIONS: dict[str, str | int] = {
    "xla_cpu_experimental_ynn_fusion_type": "",  # these fusions have miscomputed and crashed (jax issues 39103, 40412)
    "xla_cpu_prefer_vector_width": 512,
}

# JAX compares this singleton by identity, but pickles it by value. The outputs of a deserialised executable would then
# have types that equal no other array's, which `custom_jvp` rejects. This pickles it by reference.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


@cache
def get_compiler_options(platform: str) -> dict[str, Any]:
    """Return pmjax's XLA options for `platform`, without those that the installed XLA rejects as unknown."""
    if platform != "cpu":
        return {}
    sharding = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
    identity = jax.jit(lambda x: x).lower(jax.ShapeDtypeStruct((), np.int32, sharding=sharding))

    def is_accepted(options: dict[str, Any]) -> bool:
        try:
            identity.compile(options)
        except jax.errors.JaxRuntimeError:
            return False
        return True

    if is_accepted(_CPU_OPTIONS):
        return _CPU_OPTIONS
    return {name: value for name, value in _CPU_OPTIONS.items() if is_accepted({name: value})}


def get_compile_settings() -> tuple[bytes, str | None]:
    """Return the serialised options that JAX's configuration passes to XLA, and `$XLA_FLAGS`."""
    options = get_compile_options(num_replicas=1, num_partitions=1)
    return options.SerializeAsString(), os.environ.get("XLA_FLAGS")


def describe_device(device: jax.Device) -> object:
    """Return what XLA generates code for: for a CPU, LLVM's target triple, model name and every feature flag."""
    if device.platform == "cpu":
        return xla_client.get_topology_for_devices([device]).serialize()
    return device.device_kind, device.client.platform_version


def has_started_backend() -> bool:
    """Return whether JAX has initialised a backend. Every public query would initialise one."""
    return bool(xla_bridge._backends)


def load_lapack() -> None:
    """Register the LAPACK routines that a deserialised executable calls. JAX does so only when it lowers one."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(1, dtype=np.float32))


def copy_numpy_arrays(tree: Any) -> Any:
    """Return `tree` with its NumPy arrays copied, because JAX caches an array's 32-bit conversion by identity."""
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def get_concrete_value(array: Any) -> Any:
    """Return the value behind a tracer if it is known, as it is under `grad` outside `jit`, and otherwise None."""
    return array.to_concrete_value()


def get_called_jaxpr(equation: JaxprEqn) -> Jaxpr | None:
    """Return the jaxpr that a call primitive (`jit`, `checkpoint`, `custom_jvp`, ...) calls, or None for any other."""
    if equation.primitive.name in _CALL_PRIMITIVES:
        return equation.params["jaxpr"]
    return equation.params.get("call_jaxpr")


def lower_high_level(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr` with all high-level primitives and types expanded, at every depth, under the current x64 mode."""
    return lower_jaxpr2(jaxpr) if jaxpr.is_high else jaxpr


def discharge_refs(jaxpr: Jaxpr) -> Jaxpr:
    """Return an equivalent jaxpr in which each `jax.new_ref` is replaced by functional updates of a value."""
    return discharge_state(jaxpr, should_discharge=False)


def lower_to_arrays(jaxpr: Jaxpr) -> Jaxpr:
    """Return an equivalent jaxpr whose values are all arrays: no `jax.new_ref` and no high-level type remains."""
    has_refs = any(type(effect).__name__ == "InternalMutableArrayEffect" for effect in jaxpr.effects)
    if has_refs:
        return discharge_refs(lower_high_level(jaxpr))
    if jaxpr.is_high and any(var.aval.is_high for eqn in jaxpr.eqns for var in (*eqn.invars, *eqn.outvars)):
        return lower_high_level(jaxpr)
    return jaxpr


def expand_high_level(equation: JaxprEqn) -> Jaxpr | None:
    """Return the expansion of a high-level primitive, such as `searchsorted`, or None for an ordinary primitive.

    An equation does not record its x64 mode. If the current mode does not reproduce its output types, it was traced
    with x64 off, as a user's learner is.
    """
    input_types = [var.aval for var in equation.invars]
    if not equation.primitive.is_high(*input_types, **equation.params):
        return None
    trace_expansion = jax.make_jaxpr(partial(equation.primitive.to_lojax, **equation.params))
    with suppress(TypeError):  # raised for operands of mixed width
        expansion = trace_expansion(*input_types)
        if [aval.dtype for aval in expansion.out_avals] == [var.aval.dtype for var in equation.outvars]:  # type: ignore[attr-defined]
            return expansion
    with jax.enable_x64(False):
        return trace_expansion(*input_types)
