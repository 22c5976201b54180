"""Every rule agrees with JAX in both execution scopes: on the host, on an emulated warp, and as input to NVRTC."""

import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engines.differential import X, assert_trees_close
from engines.kernel.cases import CASES
from engines.kernel.fake_gpu import make_fake_gpu
from engines.kernel.function_programs import HOST, evaluate_with_kernel, make_program
from jax import lax
from jax.extend.core import Primitive

from pmjax.engines.kernel.compilers import Nvrtc
from pmjax.engines.kernel.expressions import UnsupportedPrimitiveError
from pmjax.engines.kernel.rules import RULES
from pmjax.engines.kernel.source import Kernel, generate_kernel
from pmjax.engines.kernel.statements import CodeBlock, ScratchArray
from pmjax.util.jax_compat import get_compiler_options

UNSUPPORTED_CASES = {f"low_precision_{dtype}": dtype for dtype in ("bfloat16", "float16", "complex64")}
SUPPORTED_CASES = [name for name in CASES if name not in UNSUPPORTED_CASES]
CASES_WITH_BARRIERS = """reductions products updates control_flow special_functions sorting gathers_and_scatters
    linear_algebra lane_arrays large_arrays"""
CASES_UNDEFINED_IN_C = """integer_edges float_edges indexing_i1 indexing_i4 indexing_u8 unusual_layouts
    gathers_and_scatters"""


@cache
@jax.enable_x64(True)
def compute_expected(name):
    function, args = CASES[name]
    return jax.jit(jax.vmap(function), compiler_options=get_compiler_options("cpu"))(*args)


def combine_cases(names):
    """Return the function and the arguments of several cases as one, so that they share a compilation."""
    cases = [CASES[name] for name in names]

    def evaluate_cases(*args):
        remaining = iter(args)
        return [case.function(*(next(remaining) for _ in case.args)) for case in cases]

    return evaluate_cases, [arg for case in cases for arg in case.args]


def assert_cases_pass_on_gpu(names, scope, gpu, run_count, constant_count=0):
    function, args = combine_cases(names)
    actual = evaluate_with_kernel(function, [arg[:run_count] for arg in args], scope, gpu, constant_count)
    assert_trees_close(actual, jax.tree.map(lambda x: x[:run_count], [compute_expected(name) for name in names]))


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["Thread", "Warp"])
@pytest.mark.parametrize("part", range(4))
def test_kernel_agrees_with_vmap(part, scope):
    names = SUPPORTED_CASES[part::4]
    outputs = iter(evaluate_with_kernel(*combine_cases(names), scope))
    for name in names:
        print(name)
        expected = compute_expected(name)
        assert_trees_close([next(outputs) for _ in jax.tree.leaves(expected)], expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lookups", "control_flow", "scatters", "random_draws"])
def test_kernel_with_hoisted_arguments_agrees_with_vmap(name):
    function, args = CASES[name]
    actual = evaluate_with_kernel(function, args, "Thread", constant_count=len(args) - 1)
    assert_trees_close(actual, compute_expected(name))


@pytest.mark.parametrize("name", UNSUPPORTED_CASES)
def test_kernel_generation_names_unsupported_dtype(name):
    with pytest.raises(UnsupportedPrimitiveError, match=UNSUPPORTED_CASES[name]):
        generate_kernel(make_program(*CASES[name]))


@pytest.mark.slow
def test_warp_scope_has_no_data_races(monkeypatch):
    assert_cases_pass_on_gpu(CASES_WITH_BARRIERS.split(), "Warp", make_fake_gpu(monkeypatch), 1)


def test_thread_scope_runs_large_rare_loop_on_whole_warp(monkeypatch):
    name = "warp_cooperative_rare_loop"
    assert "FOR_EACH_VOTING_LANE(owner_lane" in Kernel(make_program(*CASES[name]), "Thread").source
    assert_cases_pass_on_gpu([name], "Thread", make_fake_gpu(monkeypatch), 5, constant_count=1)


@pytest.mark.slow
def test_kernel_has_no_undefined_behavior_or_out_of_bounds_access(monkeypatch):
    gpu = make_fake_gpu(monkeypatch, "address,undefined,float-cast-overflow")
    assert_cases_pass_on_gpu(CASES_UNDEFINED_IN_C.split(), "Thread", gpu, len(X))


@pytest.mark.slow
def test_fake_gpu_detects_removed_barrier(monkeypatch):
    def add_reversed(x):
        y = jnp.exp(x)
        return y + y[::-1]

    gpu = make_fake_gpu(monkeypatch)
    assert_trees_close(evaluate_with_kernel(add_reversed, [X[:1]], "Warp", gpu), add_reversed(X[0])[None])
    assemble_source = Kernel._assemble_source

    def assemble_without_barrier(self, sections):
        source, removed_count = re.subn(r"(= exp\(.*\n) *SYNC;\n", r"\1", assemble_source(self, sections))
        assert removed_count == 1
        return source

    monkeypatch.setattr(Kernel, "_assemble_source", assemble_without_barrier)
    with pytest.raises(RuntimeError, match="ThreadSanitizer: data race"):
        evaluate_with_kernel(add_reversed, [X[:1]], "Warp", gpu)


@pytest.mark.slow
def test_nvrtc_compiles_every_rule():
    pytest.importorskip("cuda.bindings")
    for name in (name for name in SUPPORTED_CASES if not name.startswith("indexing_u")):
        source = Kernel(make_program(*CASES[name]), "Warp").source
        assert Nvrtc("80", (*Nvrtc.options, "-Ofc=max")).compile(source).startswith(b"\x7fELF")


def test_cases_cover_every_kernel_rule(monkeypatch):
    applied_names = set()

    def record_and_apply(name, rule, *arguments):
        applied_names.add(name)
        return rule.apply(*arguments)

    for name, rule in RULES.items():
        monkeypatch.setitem(RULES, name, rule._replace(apply=partial(record_and_apply, name, rule)))
    Kernel(make_program(*combine_cases(SUPPORTED_CASES)), "Warp")
    names_in_this_jax = {name for name in RULES if hasattr(lax, name.replace("-", "_") + "_p")}
    assert names_in_this_jax - applied_names == set()


def test_kernel_generation_names_unsupported_primitive():
    colliding_primitive = Primitive("cumsum")
    colliding_primitive.def_abstract_eval(lambda x: x)
    functions = {
        "custom cumsum": colliding_primitive.bind,
        "eigh": lambda x: jnp.linalg.eigvalsh(jnp.outer(x, x)),
        "debug_": lambda x: jax.debug.print("{}", 1) or x,
        "pure_callback": lambda x: jax.pure_callback(np.sin, x, x),
        "convert_element_type on float16": lambda x: x.astype("f2").astype("f4"),
        "exp with the parameter accuracy": lambda x: lax.exp(x, accuracy=lax.Tolerance(ulps=1)),
    }
    for name, function in functions.items():
        with pytest.raises(UnsupportedPrimitiveError, match=f"does not support the primitive {name}"):
            generate_kernel(make_program(function, [X]))


def load_loop(statement):
    """Return the launcher of a host kernel that executes the C `statement` for each i < n."""
    headers = generate_kernel(make_program(jnp.sin, [X])).source.partition("// ---- The program")[0]
    kernel = f"KERNEL play(const char&, float* estimates, float* a, float* b, int n) {{ SERIAL(i, n) {statement} }}"
    return HOST.load_kernel(HOST.get_compiler().compile(headers + kernel))


def test_refine_quotient_rounds_correctly_from_two_ulp_error():
    """PTX guarantees 2 ulp for its fast division, and IEEE 754 requires correct rounding."""
    rng = np.random.default_rng(0)
    special = [0, -0.0, np.inf, -np.inf, np.nan, 1, -3, 3e38]
    pairs = [rng.integers(1, 5000, (2, 10**5)), np.exp(rng.uniform(-30, 30, (2, 10**5))), np.meshgrid(special, special)]
    a, b = np.hstack([np.reshape(x, (2, -1)) for x in pairs]).astype("f4")
    with np.errstate(all="ignore"):
        expected = a / b
    launch = load_loop("estimates[i] = refine_quotient(estimates[i], a[i], b[i]);")
    is_normal = np.isfinite(expected) & (abs(expected) > 1e-37)
    for ulp_error in -2, -1, 0, 1, 2:
        quotients = (expected.view("i4") + np.int32(ulp_error) * is_normal).view("f4")
        launch(1, np.zeros(1), [quotients, a, b], [len(a)])
        np.testing.assert_array_equal(quotients, expected)
        assert (np.signbit(quotients) == np.signbit(expected))[expected == 0].all()


def test_refine_root_rounds_correctly_from_one_ulp_error():
    rng = np.random.default_rng(0)
    special = [0, -0.0, np.inf, -np.inf, np.nan, -3, 3e38]
    x = np.hstack([np.arange(4096) ** 2, np.arange(10**4), np.exp(rng.uniform(-60, 80, 10**4)), special]).astype("f4")
    with np.errstate(all="ignore"):
        expected = np.sqrt(x)
    launch = load_loop("estimates[i] = refine_root(estimates[i], a[i]);")
    for ulp_error in -1, 0, 1:
        roots = (expected.view("i4") + np.int32(ulp_error) * (np.isfinite(x) & (x > 0))).view("f4")
        launch(1, np.zeros(1), [roots, x, x], [len(x)])
        np.testing.assert_array_equal(roots, expected)
        assert (np.signbit(roots) == np.signbit(expected))[expected == 0].all()


def test_allocate_scratch_reuses_array_only_after_loop_that_reads_it():
    outer, inner, later = (ScratchArray(name, "float", 2, 8) for name in ("a_1", "b_2", "c_3"))
    loop = CodeBlock("loop", ["read(a_1);", inner, "write(b_2);"])
    assert CodeBlock("", [outer, loop, later]).allocate_scratch() == 16
    assert (outer.offset, inner.offset, later.offset) == (0, 8, 0)
