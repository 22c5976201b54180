"""Where the generated code stores its arrays: in registers, in shared memory, or in the run's `State` struct."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engines.differential import assert_trees_close
from engines.kernel.fake_gpu import make_fake_gpu
from engines.kernel.function_programs import HOST, load_without_validation, make_program

from pmjax.engines.graph import Graph
from pmjax.engines.hints import while_rarely
from pmjax.engines.interface import Program
from pmjax.engines.kernel.engine import KernelBlock
from pmjax.engines.kernel.resident_state import find_resident_state
from pmjax.engines.kernel.source import Kernel


def test_warp_keeps_elementwise_arrays_in_registers():
    def normalize(x):
        weights = jnp.exp(x - x.max())
        return weights / weights.sum()

    x = np.zeros((1, 100), "f4")
    assert Kernel(make_program(normalize, [x]), "Warp").scratch_bytes == 0
    assert Kernel(make_program(lambda x: normalize(x)[::-1], [x]), "Warp").scratch_bytes == x.nbytes


def test_warp_does_not_store_large_cheap_arrays():
    def compute_variances(x):
        deviations = x[:, None] - x
        return ((deviations - deviations.mean(1, keepdims=True)) ** 2).mean(1)

    x = np.zeros((1, 100), "f4")
    assert Kernel(make_program(compute_variances, [x]), "Warp").scratch_bytes <= 3 * x.nbytes


def advance_state(constant, warm_start, overwritten, previous, lagged, count):
    """Return the next state. Only `warm_start` can stay in memory: the old `overwritten` is read after the loop."""

    def step(carry):
        n, x, y = carry
        return n + 1, jnp.tanh(jnp.sin(x[:, None] * y).mean(0) + jnp.cos(x[:, None] - y).mean(1)), y[::-1] + constant

    old_view = warm_start[::-1]
    old_expression = 2 * warm_start
    _, new_warm_start, new = while_rarely(lambda carry: carry[0] < count % 3, step, (0, warm_start, overwritten))
    return new_warm_start, new, old_view, old_expression + overwritten + previous - lagged, count + 1


@pytest.mark.slow
@pytest.mark.parametrize("is_emulated_warp", [False, True])
def test_rare_loop_updates_resident_state_in_place(is_emulated_warp, monkeypatch):
    inputs = [*np.random.default_rng(0).normal(size=(4, 3, 40)).astype("f4"), np.arange(3, dtype="i4")]
    row = [array[0] for array in inputs]
    input_rows = np.array([2, 0, 1, 2])

    def trace_graph(function, *arguments):
        return Graph(jax.make_jaxpr(function)(*arguments))

    program = Program(
        prepare=trace_graph(lambda inputs: inputs, row),
        start=trace_graph(lambda constants: constants, row),
        round=trace_graph(lambda constants, state, t, run: advance_state(constants[2], *state), row, row, 0, 0),
        snapshot=trace_graph(lambda constants, state: (), row, row),
        totals=trace_graph(lambda constants, state: state, row, row),
        inputs_vary=(True,) * len(inputs),
        script_varies=(),
    )
    assert list(find_resident_state(program).indices.values()) == [0]

    backend = make_fake_gpu(monkeypatch) if is_emulated_warp else HOST
    kernel = Kernel(program, "Thread")
    block = KernelBlock(kernel, backend, inputs, np.arange(4), jax.devices("cpu")[0], input_rows=input_rows)
    load_without_validation(block, kernel, backend)
    for t in 0, 2:
        block.advance(np.array([t, t + 2]), [])
    advance_runs = jax.jit(jax.vmap(advance_state))
    state = [array[input_rows] for array in inputs]
    for _ in range(4):
        state = advance_runs(inputs[2][input_rows], *state)
    assert_trees_close(block.get_totals(), list(state))
    assert_trees_close(block.get_state(), list(state))
