"""The lanes engine agrees with `jax.vmap` on any JAX code."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engines.differential import CASES, INDEX, TABLE, X, assert_trees_close
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from pmjax.engines.graph import Graph
from pmjax.engines.hints import leave_one_out_mean, while_rarely
from pmjax.engines.lanes import interpreter, rules
from pmjax.engines.lanes.mapping import map_runs
from pmjax.util.jax_compat import get_compiler_options


def jit_with_options(function):
    return jax.jit(function, compiler_options=get_compiler_options(jax.default_backend()))


def evaluate_with_lanes(function, *args):
    return jit_with_options(partial(map_runs, function))(*args)


def evaluate_sequentially(function, *args):
    return jax.tree.map(lambda *rows: np.stack(rows), *map(jax.jit(function), *args, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_map_runs_agrees_with_vmap(name):
    function, args = CASES[name]
    with jax.enable_x64(True):
        assert_trees_close(evaluate_with_lanes(function, *args), jit_with_options(jax.vmap(function))(*args))


def test_cases_cover_every_lanes_rule(monkeypatch):
    applied_names = set()

    def record_and_apply(node, operands, run_count):
        output = rules.apply_rule(node, operands, run_count)
        if output is not None:
            applied_names.add(node.name)
        return output

    monkeypatch.setattr(interpreter, "apply_rule", record_and_apply)
    with jax.enable_x64(True):
        for function, args in CASES.values():
            jax.eval_shape(partial(map_runs, function), *args)
    assert set(rules.RULES) - applied_names == {"leave_one_out_mean"}  # vmap does not compute it


def test_leave_one_out_mean_excludes_own_run():
    np.testing.assert_allclose(map_runs(leave_one_out_mean, jnp.array([1.0, 2.0, 6.0])), [4, 3.5, 1.5])


def test_apply_rule_declines_unknown_parameter():
    (node,) = Graph(jax.make_jaxpr(lax.cumsum)(X[0])).nodes
    operands = [rules.BatchedArray(jnp.asarray(X.T))]
    assert_trees_close(rules.apply_rule(node, operands, len(X)), X.T.cumsum(0))
    node.params = node.params | {"exclusive": True}
    assert rules.apply_rule(node, operands, len(X)) is None


@pytest.mark.parametrize("name", ["materialize", "leave_one_out_mean", "cumsum"])
def test_map_runs_does_not_apply_rule_to_primitive_with_colliding_name(name):
    double = Primitive(name)
    double.def_abstract_eval(lambda x: x)
    mlir.register_lowering(double, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))
    batching.defvectorized(double)
    assert_trees_close(evaluate_with_lanes(double.bind, X), 2 * X)


@pytest.mark.parametrize(
    "repeat",
    [
        lambda step, matrix: lax.fori_loop(0, 3, lambda _, x: step(x), matrix),
        lambda step, matrix: lax.while_loop(lambda x: x.sum() < 9, step, matrix),
        lambda step, matrix: lax.cond(matrix.sum() > 0, step, jnp.negative, matrix),
    ],
    ids=["scan", "while", "cond"],
)
def test_product_in_shared_control_flow_has_highest_precision(repeat):
    def scale_by_shared_product(x):
        return x * repeat(lambda matrix: matrix @ matrix, jnp.asarray(TABLE[0, :, :3])).sum()

    lines = jax.jit(partial(map_runs, scale_by_shared_product)).lower(X).as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_map_runs_writes_ref_only_in_runs_that_reach_the_write():
    def write_conditionally(x, i):
        ref = jax.new_ref(jnp.zeros(5))
        ref[i] = x[0]
        lax.cond(i > 1, lambda: ref.__setitem__(0, x[1]), lambda: None)

        def accumulate_entry(j):
            ref[4] += x[j]
            return j + 1

        lax.while_loop(lambda j: j < i, accumulate_entry, 0)
        while_rarely(lambda j: j < 2 * i - 3, accumulate_entry, 0)
        return ref[...]

    expected = evaluate_sequentially(write_conditionally, X, INDEX)
    assert_trees_close(evaluate_with_lanes(write_conditionally, X, INDEX), expected)


def test_map_runs_differentiates_through_refs():
    def compute_loss(x, i):
        ref = jax.new_ref(x)
        ref[i] = x[0] * x[1]
        return (ref[...] ** 2).sum()

    expected = evaluate_sequentially(jax.grad(lambda x, i: (x.at[i].set(x[0] * x[1]) ** 2).sum()), X, INDEX)
    assert_trees_close(evaluate_with_lanes(jax.grad(compute_loss), X, INDEX), expected)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lambda f: lambda x: lax.map(f, x)])
def test_map_runs_rejects_ref_shared_by_all_runs(transform):
    ref = jax.new_ref(jnp.zeros(()))

    def accumulate_sum(x):
        ref[...] += x.sum()
        return ref[...]

    with pytest.raises(ValueError, match="made outside it"):
        map_runs(transform(accumulate_sum), X)


def test_map_runs_executes_callbacks_with_unused_outputs():
    received = []

    def record_value(i):
        return io_callback(lambda i: received.append(int(i)) or i, jax.ShapeDtypeStruct((), i.dtype), i)

    def invoke_callbacks(i):
        record_value(i + 10)
        lax.scan(lambda carry, _: (carry + 100, record_value(carry)), i + 100, length=2)
        jax.debug.callback(lambda i: received.append(int(i)), i + 20)
        return i

    jax.block_until_ready(evaluate_with_lanes(invoke_callbacks, INDEX))
    jax.effects_barrier()
    assert sorted(received) == sorted(np.add.outer(INDEX, [10, 20, 100, 200]).flat)
    divergent_functions = [
        lambda i: lax.cond(i > 0, record_value, abs, i),
        lambda i: lax.while_loop(lambda j: j < 0, record_value, i),
    ]
    for function in divergent_functions:
        with pytest.raises(Exception, match="IO effect"):  # as under vmap: the runs that skip it would call it too
            evaluate_with_lanes(function, INDEX)


def count_body_evaluations(loop, iteration_counts):
    """Return how many times `loop` evaluates its body, summed over all runs."""
    batch_sizes = []

    def decrement_on_host(n):
        batch_sizes.append(n.size)
        return n - 1

    def decrement(n):
        return jax.pure_callback(decrement_on_host, jax.ShapeDtypeStruct((), n.dtype), n, vmap_method="expand_dims")

    final_counts = evaluate_with_lanes(lambda n: loop(lambda n: n > 0, decrement, n), iteration_counts)
    np.testing.assert_array_equal(final_counts, 0)
    return sum(batch_sizes)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the number of gathered runs is specific to the CPU")
def test_only_while_rarely_gathers_active_runs():
    iteration_counts = np.zeros(32, np.int32)
    iteration_counts[[3, 17, 30]] = 10, 2, 7

    def loop_with_colliding_name(cond, body, n):
        @jax.jit
        def rarely(n):
            return cond(n)

        return lax.while_loop(rarely, body, n)

    assert count_body_evaluations(while_rarely, iteration_counts) == 4 * 10
    assert count_body_evaluations(lax.while_loop, iteration_counts) == 32 * 10
    assert count_body_evaluations(loop_with_colliding_name, iteration_counts) == 32 * 10
