"""Sweeps on a real scheduler and two worker processes, all on loopback."""

import json
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import jax.numpy as jnp
import pytest
import xarray as xr

import pmjax as pm
from pmjax.cli import main
from pmjax.sweeps import cluster as remote

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A client and the workers' processes. They run in their own directory, and must leave no results there."""
    worker_directory = tmp_path_factory.mktemp("cluster")
    address = ["--scheduler-file", "scheduler.json", "--host", "127.0.0.1"]
    web = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:

        def start_process(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, *address, *web]
            process = stack.enter_context(subprocess.Popen(command, cwd=worker_directory, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        start_process("scheduler", "--port", "0")
        workers = [start_process("worker", "--nthreads", "1", "--no-nanny", "--local-directory", ".") for _ in range(2)]
        client = distributed.Client(
            scheduler_file=worker_directory / "scheduler.json", timeout=120, set_as_default=False
        )
        stack.enter_context(client).wait_for_workers(2, timeout=120)
        yield client, workers
    assert not list(worker_directory.rglob("*.npz"))


def make_study(learner, **options):
    environment = {"name": "switching", "distributions": [[0.2, 0.8], [0.7, 0.3]], "lengths": 100}
    experiment = {"game": "apple_tasting", "learner": learner, "environment": environment}
    return {"horizon": 500, "seeds": 16, "block": 8, "experiment": experiment} | options


def test_sweep_command_uses_scheduler_address(cluster, tmp_path):
    file = tmp_path / "study.json"
    file.write_text(json.dumps(make_study("uniform")))
    with pytest.raises(SystemExit, match="0"):
        main(["sweep", str(file), "--out", str(tmp_path / "distributed"), "--scheduler", cluster[0].scheduler.address])
    xr.testing.assert_identical(pm.load_results(tmp_path / "distributed"), pm.sweep(file, tmp_path / "local"))


def test_sweep_sends_user_learner_to_workers(cluster, tmp_path):
    class Sticky(pm.Learner):
        stay: float = 0.5

        def init(self, data):
            return jnp.int32(0)

        def probabilities(self, data, state, now):
            return jnp.where(jnp.arange(2) == state, self.stay, 1 - self.stay)

        def update(self, data, state, seen):
            return seen.action

    study = make_study({"name": Sticky, "grid": {"stay": [0.1, 0.9]}})
    xr.testing.assert_identical(
        pm.sweep(study, tmp_path / "distributed", client=cluster[0]), pm.sweep(study, tmp_path / "local")
    )


def test_sweep_rejects_worker_with_different_code(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("pmjax.sweeps.units.compute_program_digest", lambda simulation: "another release")
    with pytest.raises(ValueError, match="same versions"):
        pm.sweep(make_study("uniform"), tmp_path, client=cluster[0])


def test_sweep_with_kernel_engine_needs_no_compiler_on_client(cluster, tmp_path, monkeypatch):
    study = make_study("uniform", engine="kernel")
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "absent++")
        with pytest.raises(ValueError, match=r"absent\+\+ was not found"):
            pm.sweep(study, tmp_path / "local")
        actual = pm.sweep(study, tmp_path / "distributed", client=cluster[0])
    xr.testing.assert_identical(actual, pm.sweep(study, tmp_path / "local"))


def test_plan_sweep_chooses_engine_and_block_size_for_workers(cluster, monkeypatch):
    study = make_study("uniform", seeds=2**15)
    del study["block"]
    assert pm.plan_sweep(study, client=cluster[0]).units == pm.plan_sweep(study).units == 256

    monkeypatch.setattr(remote, "inspect_worker", partial(remote.WorkerTarget, "gpu"))
    assert pm.plan_sweep(study, client=cluster[0]).units == 2

    monkeypatch.setattr(remote, "inspect_worker", partial(remote.WorkerTarget, "gpu", "The worker has no CuPy."))
    with pytest.warns(RuntimeWarning, match="The worker has no CuPy. Falling back to the lanes engine"):
        pm.plan_sweep(study, client=cluster[0])


def test_sweep_reports_invalid_study_before_waiting_for_workers(tmp_path):
    client_without_workers = SimpleNamespace(nthreads=dict, submit=pytest.fail)
    with pytest.raises(ValueError, match="unifrom"):
        pm.sweep(make_study("unifrom"), tmp_path, client=client_without_workers)


def test_sweep_survives_killed_worker(cluster, tmp_path, monkeypatch):
    client, workers = cluster
    grid = make_study({"name": "bobw_global", "grid": {"c2": [0.1, 0.3, 1]}}, horizon=2000)
    write = remote.write_unit
    writes = []

    def write_and_kill(*arguments):
        writes.append(write(*arguments))
        if len(writes) == 3:
            workers[0].kill()

    monkeypatch.setattr(remote, "write_unit", write_and_kill)
    distributed_results = pm.sweep(grid, tmp_path / "distributed", client=client, save_every=0)
    assert workers[0].wait(60) != 0 and len(writes) > 6  # unfinished units were resubmitted
    xr.testing.assert_identical(distributed_results, pm.sweep(grid, tmp_path / "local"))
