"""Cases that share a block: which runs are computed and stored, and that no result depends on the others."""

import errno
import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from result_fixtures import APPLES

import pmjax as pm
from pmjax.engines.lanes import engine as lanes
from pmjax.results import sweep_directory
from pmjax.run.simulation import RunBatch
from pmjax.sweeps import runner
from pmjax.sweeps.packs import pack_units
from pmjax.sweeps.resumption import match_directory
from pmjax.sweeps.study import Study

HORIZON = 300
COSTS = [0.5, 1, 1.5, 2, 3]
DISTRIBUTIONS = [[0.4, 0.6], [0.7, 0.3]]


def make_game(cost):
    return pm.Game([[0, cost], [1, 0]], APPLES.feedback)


def make_study(costs=COSTS, seeds=37, learner="bobw_global", **options):
    experiment = {
        "game": {"name": make_game, "grid": {"cost": costs}},
        "learner": learner,
        "environment": {"name": "stochastic", "grid": {"distribution": DISTRIBUTIONS}},
    }
    return {"horizon": HORIZON, "seeds": seeds, "experiment": experiment} | options


def run_sweep(*arguments, **options):
    return pm.sweep(*arguments, progress=False, **options)


def list_packs(study):
    units, _ = match_directory(Study(study), None, overwrite=False)
    return pack_units(units)


def read_units(out):
    return [sweep_directory.read_unit(out, path.name) for path in sweep_directory.list_unit_files(out)]


@pytest.fixture(scope="module")
def reference_sweep(tmp_path_factory):
    out = tmp_path_factory.mktemp("reference_sweep")
    return out, run_sweep(make_study(), out)


@pytest.mark.parametrize("seeds", [1, 32, 100, 129])
def test_pack_units_fills_every_block_but_the_last(seeds):
    packs = list_packs(make_study(seeds=seeds))
    run_counts = [sum(len(unit.runs) for unit in pack) for pack in packs]
    assert sum(run_counts) == 10 * seeds
    assert set(run_counts[:-1]) <= {packs[0][0].job.block_size}


def test_pack_units_starts_distinct_programs_first():
    packs = list_packs(make_study(learner=["uniform", "bobw_global"]))
    assert [pack[0].job.simulation.setup.learner.label for pack in packs[:3]] == ["uniform", "bobw_global", "uniform"]


def test_pack_units_separates_cases_with_different_scripts():
    study = make_study(costs=[1, 2], seeds=4)
    study["experiment"]["environment"] = {"name": "replay", "grid": {"outcomes": [[0] * HORIZON, [1] * HORIZON]}}
    outcomes = [[unit.job.simulation.setup.environment.outcomes.max() for unit in pack] for pack in list_packs(study)]
    assert outcomes == [[0, 0], [1, 1]]


def test_packed_sweep_stores_only_requested_runs(reference_sweep):
    assert sum(len(unit.arrays["regret"]) for unit in read_units(reference_sweep[0])) == 10 * 37


@pytest.mark.slow
def test_packed_sweep_matches_simulate(reference_sweep):
    for index, (cost, distribution) in enumerate((cost, x) for cost in COSTS for x in DISTRIBUTIONS):
        expected = pm.simulate(
            make_game(cost), pm.BOBWGlobal(), pm.Stochastic(distribution), HORIZON, 37, progress=False
        )
        np.testing.assert_allclose(reference_sweep[1].regret[index], expected.regret, rtol=1e-6)


def test_packed_sweep_keeps_per_run_values_with_their_runs(tmp_path):
    values = np.resize([0.1, 3.0], 37)
    results = run_sweep(make_study(learner={"name": "bobw_global", "c2": {"per_run": values}}), tmp_path / "per_run")
    np.testing.assert_array_equal(results.per_run_c2, np.tile(values, (10, 1)))
    shared = run_sweep(make_study(learner={"name": "bobw_global", "c2": 3.0}), tmp_path / "shared")
    np.testing.assert_array_equal(results.regret[:, 1::2], shared.regret[:, 1::2])


def test_extended_packed_sweep_computes_missing_runs_with_same_bits(reference_sweep, tmp_path):
    run_sweep(make_study(costs=[3, 1], seeds=5), tmp_path)
    assert pm.plan_sweep(make_study(), tmp_path).rounds_left == (10 * 37 - 4 * 5) * HORIZON
    xr.testing.assert_identical(run_sweep(make_study(), tmp_path), reference_sweep[1])


def test_packed_sweep_resumes_units_saved_at_different_rounds(reference_sweep, tmp_path, monkeypatch):
    """The disk fills in the middle of a block's second save, which leaves its units at two different rounds."""
    written = []
    write = runner.write_unit

    def write_until_disk_full(*arguments):
        if len(written) == 6:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(write(*arguments))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(runner, "write_unit", write_until_disk_full)
        patch.setattr(os, "process_cpu_count", lambda: 1)
        run_sweep(make_study(), tmp_path, save_every=0)
    assert len({unit.t for unit in read_units(tmp_path)}) == 2
    xr.testing.assert_identical(run_sweep(make_study(), tmp_path), reference_sweep[1])


@pytest.mark.slow
def test_kernel_sweep_has_no_padding_and_same_bits_when_extended(tmp_path, monkeypatch):
    expected = run_sweep(make_study(seeds=7, engine="kernel"), tmp_path / "fresh")
    run_sweep(make_study(costs=[2], seeds=3, engine="kernel"), tmp_path / "extended")
    run_counts = []
    advance = RunBatch.advance

    def count_runs(self, device):
        round_count = advance(self, device)
        run_counts.append(round_count * self.block._run_count / HORIZON)
        return round_count

    monkeypatch.setattr(RunBatch, "advance", count_runs)
    xr.testing.assert_identical(run_sweep(make_study(seeds=7, engine="kernel"), tmp_path / "extended"), expected)
    assert sum(run_counts) == pytest.approx(10 * 7 - 2 * 3)


def test_sweep_compiles_distinct_programs_concurrently(tmp_path, monkeypatch):
    both_compiling = threading.Barrier(2, timeout=60)

    def wait_for_other_program(*arguments):
        both_compiling.wait()
        raise NotImplementedError

    monkeypatch.setattr(lanes, "_compile_program", wait_for_other_program)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    with pytest.raises(NotImplementedError):
        run_sweep(make_study(learner=["uniform", "bobw_global"]), tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_sweep_stops_on_sigint_during_compilation(tmp_path, monkeypatch):
    sweep_ended = threading.Event()

    def interrupt_and_block(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        sweep_ended.wait(60)
        raise NotImplementedError

    monkeypatch.setattr(lanes, "_compile_program", interrupt_and_block)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    start_time = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            run_sweep(make_study(costs=[1]), tmp_path)
    finally:
        sweep_ended.set()
        signal.signal(signal.SIGINT, previous_handler)
    assert time.monotonic() - start_time < 30


def test_job_is_not_packed_if_a_shared_branch_would_diverge():
    class Periodic(pm.Learner):
        period: float = 10.0

        def probabilities(self, data, state, now):
            return jax.lax.cond(now.t % self.period == 0, lambda: jnp.array([1.0, 0]), lambda: jnp.array([0, 1.0]))

    packs = list_packs(make_study(learner=Periodic(), seeds=4))
    assert [len(pack) for pack in packs] == [1] * 10


def test_solver_program_has_one_width_for_all_seeds(monkeypatch):
    widths = set()

    def record_width(program, width, *arguments):
        widths.add(width)
        raise NotImplementedError

    monkeypatch.setattr(lanes, "_compile_program", record_width)
    for seeds in 1, 7, 100, 1000:
        with pytest.raises(NotImplementedError):
            pm.simulate(APPLES, pm.BOBW(), pm.Stochastic(DISTRIBUTIONS[0]), 10, seeds, progress=False)
    assert len(widths) == 1
