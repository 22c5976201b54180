import os
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pmjax as pm
from pmjax.run.problem import compute_checkpoint_rounds
from pmjax.util.errors import ConvergenceWarning, FailedRunsWarning

PRICING = pm.games.dynamic_pricing()
DISTRIBUTION = np.array([0.2, 0.3, 0.3, 0.1, 0.1])
ENVIRONMENT = pm.Stochastic(DISTRIBUTION)
APPLE = pm.games.apple_tasting()
COIN = pm.Stochastic([0.4, 0.6])


class FixedDistribution(pm.Learner):
    p: tuple

    def probabilities(self, data, state, now):
        return jnp.stack(self.p)


def test_simulate_regret_equals_sum_of_played_gaps():
    result = pm.simulate(PRICING, pm.BOBWGlobal(), ENVIRONMENT, 3000, 64)
    loss = PRICING.loss @ DISTRIBUTION
    np.testing.assert_allclose(result.regret[:, -1], result.action_counts @ (loss - loss.min()), rtol=1e-6)
    assert (np.diff(result.regret, prepend=0) >= -1e-9).all()
    assert (result.action_counts.sum(axis=1) == 3000).all()
    assert (result.rounds[0], result.rounds[-1]) == (1, 3000)


@pytest.mark.slow
def test_simulate_run_depends_only_on_seed_and_run_index():
    def run_simulation(seeds, **options):
        return pm.simulate(APPLE, FixedDistribution((0.3, 0.7)), COIN, 500, seeds, record="realized_regret", **options)

    reference = run_simulation(1100, checkpoints=[100])
    for other in (run_simulation(1), run_simulation(24, checkpoints=range(1, 501))):
        np.testing.assert_array_equal(other.realized_regret[:, -1], reference.realized_regret[: len(other.regret), -1])
    paths = np.concatenate([run_simulation(24, seed=s, checkpoints=range(1, 501)).regret for s in (0, 1, 2**32 + 1)])
    assert len(np.unique(paths, axis=0)) == len(paths)


def test_simulate_gives_all_learners_equal_outcomes():
    class Counter(FixedDistribution):
        def init(self, data):
            return jnp.int32(0)

        def update(self, data, state, observation):
            return state + observation.symbol * observation.now.t

        def totals(self, data, state):
            return {"weighted_symbols": state}

    game = pm.Game(APPLE.loss, [[0, 1], [0, 1]])
    a, b = (pm.simulate(game, Counter(p), COIN, 200, 16).weighted_symbols for p in ((1.0, 0.0), (0.5, 0.5)))
    np.testing.assert_array_equal(a, b)
    assert a.mean() == pytest.approx(0.6 * 200 * 199 / 2, rel=0.05)


def test_simulate_is_independent_of_x64_setting():
    class Retraced(pm.BOBWGlobal):
        pass

    expected = pm.simulate(PRICING, pm.BOBWGlobal(), ENVIRONMENT, 300, 64)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(pm.simulate(PRICING, Retraced(), ENVIRONMENT, 300, 64).regret, expected.regret)


def test_simulate_counts_exactly_beyond_2_to_the_24_rounds():
    horizon = 2**24 + 1001
    result = pm.simulate(APPLE, FixedDistribution((0.0, 1.0)), COIN, horizon, 1, progress=False)
    assert result.action_counts.tolist() == [[0, horizon]]
    assert result.regret[0, -1] == pytest.approx(0.2 * horizon, rel=1e-7)


@pytest.mark.slow
def test_simulate_is_correct_with_40001_seeds():
    """XLA's library fusions have miscomputed a sum of a small product over that reference rows (jax issue 39103)."""
    matrix = np.float32([[1, 2, 3], [0, 1, 5], [2, 2, 1]])

    class Product(FixedDistribution):
        def decide(self, data, state, now):
            v = now.uniform((3,))
            return pm.Decision(jnp.stack(self.p), state, {"v": v, "sum": (matrix @ v).sum()})

    result = pm.simulate(APPLE, Product((0.5, 0.5)), COIN, 2, 40_001, record=["v", "sum"])
    np.testing.assert_allclose(result.sum, result.v @ matrix.sum(axis=0), rtol=1e-5)
    result = pm.simulate(pm.games.dynamic_pricing(3), pm.BOBWGlobal(), pm.Stochastic([0.5, 0.3, 0.2]), 30, 40_001)
    np.testing.assert_allclose(result.regret[:, -1], result.action_counts @ [0, 0.5, 0.9], rtol=1e-5)


@pytest.mark.slow
def test_simulate_does_not_recompile_for_new_numeric_values():
    compile_events = []

    class Counting(pm.BOBWGlobal):
        def totals(self, data, state):
            return {"unique_total": 0}

    def run_simulation(n):
        distribution = np.roll(DISTRIBUTION, n)
        environments = (
            pm.Stochastic(distribution),
            pm.Switching([distribution, DISTRIBUTION], 5 + n, 1 + n),
            pm.Replay(np.arange(50 + 5000 * n) % 5),
        )
        for environment in environments:
            pm.simulate(pm.games.dynamic_pricing(cost=2 + n), Counting(c2=1 + n), environment, 50 + 5000 * n, 2, seed=n)

    def record_event(event, duration, **kwargs):
        if "backend_compile" in event:
            compile_events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    run_simulation(0)
    before = len(compile_events)
    run_simulation(1)
    jax.monitoring.unregister_event_duration_listener(record_event)
    assert len(compile_events) == before > 0


def test_simulate_warns_about_failed_runs():
    class FailsInRun3(pm.Learner):
        def probabilities(self, data, state, now):
            return jnp.full(2, jnp.where((now.run == 3) & (now.t == 50), jnp.nan, 0.5))

    with pytest.warns(FailedRunsWarning, match="1 of 8 runs of fails_in_run3 failed"):
        result = pm.simulate(APPLE, FailsInRun3(), COIN, 100, 8, checkpoints=[50, 51])
    assert np.flatnonzero(result.failed).tolist() == [3]
    assert np.isnan(result.mean).tolist() == [False, True, True]


class ReportsTotal(pm.Uniform):
    name: object = pm.static("unconverged_rounds")
    dtype: str = "int32"

    def totals(self, data, state):
        return {self.name: jnp.asarray(3, self.dtype)}


def test_simulate_warns_about_unconverged_rounds():
    with pytest.warns(ConvergenceWarning, match="in 24 of 80 rounds") as caught:
        pm.simulate(APPLE, ReportsTotal(), COIN, 10, 8)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_simulate_stores_16_bit_total_with_slash_in_name(dtype, tmp_path):
    pm.simulate(APPLE, ReportsTotal("loss/round", dtype), COIN, 10, 8).save(tmp_path / "result.nc")
    assert (pm.load_results(tmp_path / "result.nc")["loss/round"] == 3).all()


def test_simulate_records_composition_and_accepts_jax_key():
    game = pm.Game([[1, 0], [0, 1], [9, 9]], [[0, 0], [0, 1], [0, 0]])
    result = pm.simulate(game, pm.BOBWGlobal(), COIN, 200, 4, jax.random.key(7))
    assert result.seed == 7
    assert result.composition == pm.BOBWGlobal().for_game(game).label


class ChangesStateShape(pm.Uniform):
    def init(self, data):
        return jnp.zeros(2)

    def update(self, data, state, observation):
        return state.sum()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"horizon": 0}, "horizon is 0"),
        ({"horizon": 2.5}, "horizon is 2.5"),
        ({"horizon": 2**31}, "limit"),
        ({"seeds": 10**9}, "limit"),
        ({"seeds": 2**24, "horizon": 10**9}, "MiB of results"),
        ({"seed": -1}, "seed is -1"),
        ({"checkpoints": [5, 11]}, "checkpoint is 11"),
        ({"record": "betta"}, "Did you mean 'beta'"),
        ({"learner": pm.BOBWGlobal}, "in place of the learner"),
        ({"learner": FixedDistribution((1.0,))}, r"shape \(1,\)"),
        ({"learner": ChangesStateShape()}, "Keep the structure"),
        ({"environment": ENVIRONMENT}, "5 probabilities in a row, but the game has 2"),
        ({"learner": ReportsTotal("")}, "non-empty string"),
        ({"learner": ReportsTotal("z", "complex64")}, "'z' has dtype complex64"),
        ({"devices": "abacus"}, "abacus"),
    ],
)
def test_simulate_rejects_invalid_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        pm.simulate(**{"game": APPLE, "learner": pm.BOBWGlobal(), "environment": COIN, "horizon": 10} | change)


def run_python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, timeout=120)


@pytest.mark.slow
def test_simulate_uses_several_devices_without_optional_imports():
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["xarray", "matplotlib", "typer", "filelock"]))
        import jax, pmjax as pm
        from pmjax.run.simulation import RunBatch
        assert not jax.config.jax_enable_x64 and not jax.live_arrays()
        used_devices = set()
        advance = RunBatch.advance

        def record_device(self, device):
            round_count = advance(self, device)
            used_devices.update(self.block._state[0].devices())
            return round_count

        RunBatch.advance = record_device
        args = pm.games.apple_tasting(), pm.BOBWGlobal(), pm.Stochastic([0.4, 0.6]), 2000, 1536
        one, three = (pm.simulate(*args, devices=d) for d in (jax.devices()[1], None))
        print((one.regret == three.regret).all(), len(used_devices))
    """
    assert run_python(code, JAX_NUM_CPU_DEVICES="3", JAX_PLATFORMS="cpu").stdout.split() == ["True", "3"]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
@pytest.mark.parametrize("thread", ["main_thread", "current_thread"])
def test_simulate_stops_on_sigint_in_any_thread(thread):
    code = f"""
        import itertools, signal, threading, pmjax as pm
        from pmjax.run.simulation import RunBatch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        advance = RunBatch.advance
        calls = itertools.count()

        def advance_or_interrupt(*args):
            if next(calls) == 10:  # by now the main thread is waiting
                signal.pthread_kill(threading.{thread}().ident, signal.SIGINT)
            return advance(*args)

        RunBatch.advance = advance_or_interrupt
        try:
            pm.simulate(pm.games.apple_tasting(), pm.Uniform(), pm.Stochastic([0.4, 0.6]), 2 * 10**9, 4096)
        except KeyboardInterrupt:
            raise SystemExit(7)
    """
    assert run_python(code).returncode == 7  # the whole simulation would take hours


@pytest.mark.parametrize("horizon", [1, 7, 150, 10_000, 123_457, 2**31 - 1])
def test_default_checkpoint_rounds_are_dense_on_linear_and_log_axes(horizon):
    rounds = compute_checkpoint_rounds(None, horizon)
    steps = np.diff(rounds)
    assert (rounds[0], rounds[-1]) == (1, horizon) and len(rounds) < 200
    assert (steps < horizon / 100 + 1).all() and (steps <= 0.27 * rounds[:-1] + 1).all()
