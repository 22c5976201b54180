"""One test for each assumption that pmjax makes about JAX's private or release-specific behaviour.

`load_lapack` matters only in a new process, so tests/util/test_cache.py covers it.
"""

import pickle
import platform
import subprocess
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.hijax import HiPrim, HiType, ShapedArray, register_hitype
from jax.extend.core import jaxpr_as_fun

from pmjax.util import jax_compat


def get_primitive_names(jaxpr):
    return [equation.primitive.name for equation in jaxpr.eqns]


def test_get_compiler_options_drops_unknown_options_and_applies_only_to_cpu(monkeypatch):
    known_options = jax_compat.get_compiler_options("cpu")
    monkeypatch.setattr(jax_compat, "_CPU_OPTIONS", jax_compat._CPU_OPTIONS | {"xla_cpu_removed_option": 1})
    assert jax_compat.get_compiler_options.__wrapped__("cpu") == known_options != {}
    assert jax_compat.get_compiler_options("gpu") == {}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the feature names are x86's")
def test_describe_device_lists_enabled_and_disabled_cpu_features():
    description = jax_compat.describe_device(jax.devices("cpu")[0])
    assert b"x86_64" in description
    assert b"+sse2" in description
    assert b"avx512vnni" in description  # with "+" or "-"


@pytest.mark.slow
def test_has_started_backend_is_false_until_first_use_and_settings_are_equal_across_processes():
    code = """
import jax
from pmjax.util import jax_compat
print(jax_compat.has_started_backend(), bool(jax.devices()), jax_compat.has_started_backend())
print(jax_compat.get_compile_settings(), jax_compat.describe_device(jax.devices("cpu")[0]))
"""
    started, settings = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert started == "False True True"
    assert settings == f"{jax_compat.get_compile_settings()} {jax_compat.describe_device(jax.devices('cpu')[0])}"


def test_copy_numpy_arrays_avoids_stale_32_bit_conversion():
    array = np.zeros(2)
    first_trace = jax.make_jaxpr(lambda: jnp.sin(array))()  # keeps the conversion of `array` alive
    array[:] = 1
    copied = jax_compat.copy_numpy_arrays(array)
    second_trace = jax.make_jaxpr(lambda: jnp.sin(copied))()
    np.testing.assert_allclose(jaxpr_as_fun(first_trace)()[0], 0)
    np.testing.assert_allclose(jaxpr_as_fun(second_trace)()[0], np.sin(1), rtol=1e-6)


def test_get_concrete_value_sees_through_grad_but_not_jit():
    values = []

    def record_value(x):
        values.append(jax_compat.get_concrete_value(x))
        return x

    jax.grad(record_value)(2.0)
    jax.jit(record_value)(2.0)
    assert values == [2, None]


def wrap_with_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda tangent, output, x: tangent)
    return wrapped


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint, wrap_with_custom_jvp])
def test_call_primitive_has_called_jaxpr_or_expansion(transform):
    (equation,) = jax.make_jaxpr(transform(lambda x: jax.lax.sin(x)))(1.0).eqns
    inner = jax_compat.get_called_jaxpr(equation) or jax_compat.expand_high_level(equation)
    np.testing.assert_allclose(jaxpr_as_fun(inner)(1.0), [np.sin(1)], rtol=1e-6)


def test_ordinary_primitive_has_no_called_jaxpr_and_no_expansion():
    (equation,) = jax.make_jaxpr(jax.lax.sin)(1.0).eqns
    assert jax_compat.get_called_jaxpr(equation) is None
    assert jax_compat.expand_high_level(equation) is None


def test_lower_high_level_expands_searchsorted():
    jaxpr = jax.make_jaxpr(lambda x: jnp.searchsorted(jnp.arange(3.0), x))(1.5)
    lowered = jax_compat.lower_high_level(jaxpr)
    assert jaxpr.is_high
    assert not lowered.is_high
    assert jaxpr_as_fun(lowered)(1.5) == [2]


def test_lower_to_arrays_discharges_refs():
    def double_first_entry(x):
        ref = jax.new_ref(x)
        ref[0] *= 2
        return ref[...]

    lowered = jax_compat.lower_to_arrays(jax.make_jaxpr(double_first_entry)(np.ones(2, np.float32)))
    assert not lowered.effects
    np.testing.assert_array_equal(jaxpr_as_fun(lowered)(np.ones(2, np.float32)), [[2, 1]])


@dataclass(frozen=True)
class Boxed:
    value: object


@dataclass(frozen=True)
class BoxedType(HiType):
    def lo_ty(self):
        return [ShapedArray((), np.dtype(np.float32))]

    def lower_val(self, boxed):
        return [boxed.value]

    def raise_val(self, value):
        return Boxed(value)


register_hitype(Boxed, lambda boxed: BoxedType())


class Convert(HiPrim):
    def __init__(self, input_type, output_type, function):
        self.in_avals = (input_type,)
        self.out_aval = output_type
        self.params = {"function": function}
        super().__init__()

    def expand(self, value):
        return self.function(value)


def test_lower_to_arrays_expands_high_level_type():
    def box_and_negate(x):
        boxed = Convert(jax.typeof(x), BoxedType(), Boxed)(x)
        return Convert(BoxedType(), jax.typeof(x), lambda boxed: jax.lax.neg(boxed.value))(boxed)

    assert get_primitive_names(jax_compat.lower_to_arrays(jax.make_jaxpr(box_and_negate)(np.float32(1)))) == ["neg"]


def test_array_type_is_equal_after_pickling():
    array_type = jax.typeof(np.zeros(3, np.float32))
    assert pickle.loads(pickle.dumps(array_type)) == array_type
