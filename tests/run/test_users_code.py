"""User code runs with the current values of its globals, regardless of earlier traces and of JAX's settings."""

import contextlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pmjax as pm
from pmjax.engines.lanes import engine

APPLE = pm.games.apple_tasting()
COIN = pm.Stochastic([0.4, 0.6])
NUMBER = 0.0
MAPPING = {}
ARRAY = np.zeros(2)
JIT_ARRAY = np.zeros(2)


def set_globals(x):
    global NUMBER
    NUMBER = MAPPING["x"] = x
    ARRAY[:] = JIT_ARRAY[:] = x, 1 - x


def make_distribution(x):
    return jnp.stack([x, 1 - x])


def read_global():
    return make_distribution(NUMBER)


def read_through_callback(t):
    value = NUMBER
    shape = jax.ShapeDtypeStruct((), np.float32)
    return make_distribution(jax.pure_callback(lambda: np.float32(value), shape, vmap_method="sequential"))


read_under_jit = jax.jit(lambda t: JIT_ARRAY + 0.0 * t)
READERS = {
    "global": lambda t: make_distribution(NUMBER),
    "dictionary": lambda t: make_distribution(MAPPING["x"]),
    "array written in place": lambda t: jnp.asarray(ARRAY),
    "function that lax has traced before": lambda t: lax.cond(t < 0, read_global, read_global),
    "array under jit": read_under_jit,
    "callback": read_through_callback,
}


class GlobalReader(pm.Learner):
    reader_name: str

    def probabilities(self, data, state, now):
        return READERS[self.reader_name](now.t)


def read_selected(p, t):
    return READERS[MAPPING["reader_name"]](t)


@pytest.mark.slow
@pytest.mark.parametrize("reader_name", READERS)
def test_simulate_rereads_globals(reader_name):
    MAPPING["reader_name"] = reader_name
    environment = pm.Adaptive(read_selected)
    for x in 0.0, 1.0:
        set_globals(x)
        assert (
            pm.simulate(APPLE, GlobalReader(reader_name), COIN, 10, 2).action_counts.tolist()
            == [[10 * x, 10 - 10 * x]] * 2
        )
        result = pm.simulate(APPLE, pm.Uniform(), environment, 10, 2)
        assert (result.regret[:, -1] == result.action_counts[:, 1 - int(x)]).all()


@pytest.mark.slow
@pytest.mark.parametrize("reader_name", ["global", "array written in place"])
def test_gradients_and_agent_reread_globals(reader_name):
    for x in 0.0, 1.0:
        set_globals(x)
        assert pm.Agent(APPLE, GlobalReader(reader_name)).act() == 1 - x
        assert pm.expected_regret(APPLE, GlobalReader(reader_name), COIN, 10, 2) == pytest.approx(2 - 2 * x)
        derivative = pm.sensitivity(APPLE, GlobalReader(reader_name), COIN, 10, 2)["distribution"].value
        assert derivative @ [1, -1] == pytest.approx(20 * x - 20, abs=1e-3)


def test_simulate_reuses_compilation_for_equal_code():
    def count_compilations():
        pm.simulate(APPLE, pm.Uniform(), pm.Adaptive(lambda p, t: p[::-1] ** 1), 10, 2)
        return engine._compile_program.cache_info().misses

    assert count_compilations() == count_compilations()


def make_study(learners="uniform", environments=COIN):
    return {"horizon": 10, "seeds": 2, "block": 2, "experiment": dict(locals(), game=APPLE)}


def test_sweep_detects_changed_global(tmp_path):
    set_globals(0.0)
    pm.sweep(make_study(GlobalReader("global")), tmp_path)
    set_globals(1.0)
    with pytest.raises(ValueError, match="not part of this study"):
        pm.sweep(make_study(GlobalReader("global")), tmp_path)
    assert (
        pm.sweep(make_study(GlobalReader("global")), tmp_path, overwrite=True).action_counts.isel(action=0) == 10
    ).all()


def test_sweep_does_not_resume_with_python_callback(tmp_path):
    def make_adversary(x):
        shape = jax.ShapeDtypeStruct((2,), np.float32)
        return pm.Adaptive(lambda p, t: jax.pure_callback(lambda: np.float32([x, 1 - x]), shape))

    study = make_study(environments=[make_adversary(0), make_adversary(1)])
    results = pm.sweep(study, tmp_path)
    np.testing.assert_array_equal(results.regret[..., -1].T, results.action_counts[0, :, ::-1])
    with pytest.raises(ValueError, match="calls back into Python"):
        pm.sweep(study, tmp_path)


@contextlib.contextmanager
def strict_jax_settings():
    settings = {
        "jax_numpy_dtype_promotion": "strict",
        "jax_numpy_rank_promotion": "raise",
        "jax_default_matmul_precision": "bfloat16",
        "jax_transfer_guard": "disallow",
        "jax_debug_nans": True,
        "jax_debug_infs": True,
        "jax_disable_jit": True,
        "jax_enable_x64": True,
    }
    previous_settings = {name: jax.config.values[name] for name in settings}
    try:
        for item in settings.items():
            jax.config.update(*item)
        yield
    finally:
        for item in previous_settings.items():
            jax.config.update(*item)


@pytest.mark.slow
def test_results_are_independent_of_jax_settings():
    class Retraced(pm.RandCBP):
        pass

    def compute_outputs():
        environment = pm.Corrupted([0.4, 0.6], 5, strict=False)
        agent = pm.Agent(APPLE, Retraced())
        agent.observe(APPLE.feedback[agent.act()][0])
        derivative = pm.sensitivity(APPLE, GlobalReader("global"), environment, 30, 8, wrt="budget")["budget"].value
        return pm.simulate(APPLE, Retraced(), environment, 30, 8).regret, agent.probabilities, derivative

    set_globals(0.25)
    with strict_jax_settings():
        strict = compute_outputs()
    for a, b in zip(strict, compute_outputs(), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_simulate_in_forked_process_recommends_spawn():
    code = """
import multiprocessing, pmjax as pm
def count_runs():
    return len(pm.simulate(pm.games.apple_tasting(), pm.Uniform(), pm.Stochastic([0.4, 0.6]), 10, 2).regret)
for _ in range(2):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply_async(count_runs).get(100), flush=True)
    count_runs()
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout == "2\n" and "get_context('spawn')" in process.stderr


@pytest.mark.parametrize(
    ("report", "total", "record"),
    [("regret", "x", "regret"), ("p", "x", "p"), ("x", "failed", ()), ("x", "corruption", ()), ("x", "x", "x")],
)
def test_simulate_rejects_duplicate_result_names(report, total, record):
    class NameCollision(pm.Learner):
        def decide(self, data, state, now):
            return pm.Decision(jnp.full(2, 0.5), state, {report: jnp.zeros(())})

        def totals(self, data, state):
            return {total: jnp.zeros(())}

    with pytest.raises(ValueError, match=f"both be called '{record or total}'"):
        pm.simulate(APPLE, NameCollision(), pm.Corrupted([0.4, 0.6], 1), 10, record=record)
