import errno
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from paths import ROOT
from result_fixtures import APPLES, ENVIRONMENT

import pmjax as pm
from pmjax.engines.lanes import engine as compilation
from pmjax.results import sweep_directory
from pmjax.run.simulation import RunBatch
from pmjax.sweeps import runner
from pmjax.sweeps.packs import PackedBatch
from pmjax.sweeps.study import Study
from pmjax.sweeps.units import Unit
from pmjax.util.errors import ConvergenceWarning, FailedRunsWarning
from pmjax.util.output_files import lock_directory


def make_study(learners=None, environments=ENVIRONMENT, game=APPLES, c2=(0.1, 0.3), **options):
    learners = learners or ["uniform", {"name": "bobw_global", "grid": {"c2": c2}}]
    experiment = {"game": game, "learners": learners, "environments": environments}
    return {"horizon": 200, "seeds": 12, "block": 8, "experiment": [experiment]} | options


def run_sweep(*arguments, **options):
    return pm.sweep(*arguments, progress=False, **options)


def list_units(out):
    return sorted((out / "units").glob("*.npz"))


def make_biased_class(probability):
    """Return a user-defined learner class. Every such class has the same name and fields."""

    class Biased(pm.Learner):
        tilt: float = 0.0

        def probabilities(self, data, state, now):
            return jnp.array([probability + self.tilt, 1 - probability - self.tilt])

    return Biased


@pytest.fixture(scope="module")
def reference_sweep(tmp_path_factory):
    out = tmp_path_factory.mktemp("reference_sweep")
    return out, run_sweep(make_study(), out)


@pytest.fixture
def finished_directory(reference_sweep, tmp_path):
    return shutil.copytree(reference_sweep[0], tmp_path / "out")


@pytest.fixture
def played_rounds(monkeypatch):
    """The rounds that each call plays, over all the runs of its block."""
    calls = []
    advance = RunBatch.advance

    def count_rounds(self, device):
        rounds = advance(self, device)
        calls.append(rounds * len(self.runs))
        return rounds

    monkeypatch.setattr(RunBatch, "advance", count_rounds)
    return calls


def test_sweep_matches_simulate(reference_sweep):
    out, results = reference_sweep
    assert results.regret.shape[:2] == (3, 12) and (out / "summary.csv").read_text().count("\n") == 4
    for selection, learner in ({"learner": "uniform"}, pm.Uniform()), ({"c2": 0.1}, pm.BOBWGlobal(c2=0.1)):
        expected = pm.simulate(APPLES, learner, ENVIRONMENT, 200, 12, progress=False)
        np.testing.assert_allclose(results.sel(selection).regret[0], expected.regret, rtol=1e-6)
        np.testing.assert_array_equal(results.sel(selection).action_counts[0], expected.action_counts)
    assert results.sel(learner="bobw_global").c2.values.tolist() == [0.1, 0.3]


@pytest.mark.slow
def test_grids_share_one_compilation(tmp_path):
    game = {"name": lambda cost: pm.Game([[0, cost], [1, 0]], APPLES.feedback), "grid": {"cost": [0.1, 0.2]}}
    learner = {"name": make_biased_class(0.25), "grid": {"tilt": np.array([0, 0.5])}}
    environment = {"name": ENVIRONMENT, "grid": {"distribution": [[0.1, 0.9], [1, 0]]}}
    before = compilation._compile_program.cache_info().misses
    results = run_sweep(make_study(learner, environment, game, record="p"), tmp_path)
    assert compilation._compile_program.cache_info().misses == before + 1 and results.sizes["case"] == 8
    assert (results.sel(tilt=0.5).p.isel(action=0) == 0.75).all()
    chosen = results.sel(cost=0.2, tilt=0, distribution="[1, 0]", learner="biased")
    np.testing.assert_allclose(chosen.regret.isel(round=-1), chosen.action_counts.isel(action=1))


def test_plan_sweep_disambiguates_names(tmp_path):
    first = {
        "games": [{"name": "dynamic_pricing", "k": 2}, {"name": "dynamic_pricing", "k": 2, "cost": 1}],
        "learners": ["uniform", {"name": "uniform"}, {"name": "bobw_global", "c1": 2, "label": "mine"}],
        "environment": ENVIRONMENT,
    }
    plan = pm.plan_sweep(make_study() | {"experiment": first})
    games = ["dynamic_pricing(k=2)", "dynamic_pricing(k=2, cost=1)"]
    assert [row[:2] for row in plan.rows] == [[game, learner] for game in games for learner in ("uniform", "mine")]

    class Priced(make_biased_class(0.5)):
        cost: float = 0.0

    game = {"name": "dynamic_pricing", "k": 2, "grid": {"cost": [1]}}
    learner = {"name": Priced, "grid": {"cost": [1]}}
    assert pm.plan_sweep(make_study(learner, game=game)).header[3:5] == ["game_cost", "learner_cost"]


def test_plan_sweep_accepts_nested_environment():
    environment = {"name": "corrupted", "budget": 100, "distribution": {"name": "contextual", "weights": [1, -2]}}
    plan = pm.plan_sweep(make_study(["uniform"], environment))
    assert [row[:3] for row in plan.rows] == [["apple_tasting", "uniform", "corrupted"]]


def test_study_paths_are_relative_to_study_file(tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps({"loss": [[1, 0], [0, 1]], "feedback": APPLES.feedback}))
    (tmp_path / "log.csv").write_text("a,b\n" + "1,2\n" * 200)
    environment = {"name": "replay", "file": "log.csv", "first_index": 1, "grid": {"column": ["a", "b"]}}
    (tmp_path / "study.json").write_text(json.dumps(make_study(["uniform"], [environment], {"file": "mine.json"})))
    results = run_sweep(tmp_path / "study.json", tmp_path / "out")
    for column, worse in ("a", 0), ("b", 1):
        case = results.sel(game="mine", column=column)
        np.testing.assert_array_equal(case.regret.isel(round=-1), case.action_counts.isel(action=worse))


def test_extended_sweep_computes_only_new_units(finished_directory, played_rounds, tmp_path):
    run_sweep(make_study(), finished_directory)
    assert not played_rounds
    extended_study = make_study(c2=[0.2, 0.1, 0.3], seeds=20)
    missing_runs = 4 * 20 - 3 * 12
    assert pm.plan_sweep(extended_study, finished_directory).rounds_left == missing_runs * 200
    results = run_sweep(extended_study, finished_directory)
    assert sum(played_rounds) == missing_runs * 200
    xr.testing.assert_identical(results, run_sweep(extended_study, tmp_path / "fresh"))


def flip_one_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda out: list_units(out)[0].unlink(),
        lambda out: list_units(out)[0].write_bytes(list_units(out)[0].read_bytes()[:-30]),
        lambda out: flip_one_bit(list_units(out)[0]),
        lambda out: shutil.copy(list_units(out)[1], list_units(out)[0]),
        lambda out: flip_one_bit(out / "pmjax-sweep.json"),
        lambda out: (out / "pmjax-sweep.json").write_bytes(b""),
    ],
)
def test_sweep_recomputes_corrupt_files(reference_sweep, finished_directory, played_rounds, corrupt):
    corrupt(finished_directory)
    with pytest.raises(ValueError, match="damaged.*same sweep again"):
        pm.load_results(finished_directory)
    xr.testing.assert_identical(run_sweep(make_study(), finished_directory), reference_sweep[1])
    assert sum(played_rounds) <= 8 * 200


def test_partial_load_returns_finished_cases(finished_directory):
    list_units(finished_directory)[0].unlink()
    assert pm.load_results(finished_directory, partial=True).sizes["case"] == 2


def test_sweep_resumes_after_full_disk(reference_sweep, tmp_path, monkeypatch, played_rounds):
    written = []
    write = runner.write_unit

    def write_until_disk_full(*arguments):
        if written:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(write(*arguments))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(runner, "write_unit", write_until_disk_full)
        run_sweep(make_study(), tmp_path, save_every=0)
    saved = [sweep_directory.read_unit(tmp_path, file.name) for file in list_units(tmp_path)]
    assert saved and all(0 < unit.t < 200 for unit in saved)
    played_rounds.clear()
    xr.testing.assert_identical(run_sweep(make_study(), tmp_path), reference_sweep[1])
    assert sum(played_rounds) == 3 * 12 * 200 - sum(unit.t * unit.run_count for unit in saved)


@pytest.mark.slow
def test_killed_sweep_resumes_bit_for_bit(tmp_path):
    environment = {"name": "corrupted", "distribution": [0.4, 0.6], "budget": 500, "attack": "spread"}
    long_study = make_study(
        ["bobw_global"], [environment], "apple_tasting", horizon=30_000, seeds=8, record=["q", "realized_regret"]
    )
    (tmp_path / "study.json").write_text(json.dumps(long_study))
    out = tmp_path / "out"
    # The process stops itself after a save, so that it is killed with an unfinished unit on any machine.
    code = """
import sys, time
sys.modules.update(dask=None, distributed=None)
import pmjax.sweeps.runner as runner
write = runner.write_unit
runner.write_unit = lambda *arguments: (write(*arguments), time.sleep(600))
runner.sweep(*sys.argv[1:], save_every=0)
"""
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "study.json", out]) as process:
        try:
            while not list_units(out) and process.poll() is None:
                time.sleep(0.05)
            with pytest.raises(ValueError, match="Another command"):
                run_sweep(long_study, out)
        finally:
            process.kill()
    assert 0 < pm.plan_sweep(long_study, out).rounds_left < 8 * 30_000
    xr.testing.assert_identical(run_sweep(long_study, out), run_sweep(long_study, tmp_path / "reference_sweep"))


@pytest.mark.slow
def test_unit_checkpoint_preserves_any_state_dtype():
    class Keyed(pm.Learner):
        def init(self, data):
            return jax.random.key(0), jnp.bfloat16(1)

        def probabilities(self, data, state, now):
            return jax.nn.softmax(state[1] * jax.random.normal(state[0], (2,)))

        def update(self, data, state, observation):
            return jax.random.fold_in(state[0], observation.action), -state[1]

    ((_, job),) = Study(make_study([Keyed()], seeds=6)).cases

    def run_unit(pause):
        batch = PackedBatch.from_checkpoints([Unit(job, range(6))], [])
        while batch.t < 200:
            batch.advance(jax.devices()[0])
            if pause and batch.t < 200:
                unit = Unit(job, range(6), batch.t)
                (content,) = batch.encode_units()
                batch = PackedBatch.from_checkpoints(
                    [unit], [sweep_directory.decode_unit(unit.name, io.BytesIO(content))]
                )
        return batch.arrays["regret"]

    np.testing.assert_array_equal(run_unit(pause=True), run_unit(pause=False))


def make_setup_learner(probability):
    """Return a learner whose closure acts only through its `setup`, on the host."""

    class FromSetup(pm.Learner):
        def setup(self, game, horizon):
            return np.array([probability, 1 - probability])

        def probabilities(self, data, state, now):
            return data

    return FromSetup()


def make_adversary(probability):
    return pm.Adaptive(lambda p, t: jnp.array([probability, 1 - probability]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_variant", "change"),
    [
        (lambda x: make_study(["uniform"], horizon=200 + x), "horizon changed from 200 to 201"),
        (lambda x: make_study(["uniform"], seed=x), "seed changed from 0 to 1"),
        (lambda x: make_study(["uniform"], seeds=12 - 4 * x), "seeds was reduced from 12 to 8"),
        (lambda x: make_study(["uniform"], checkpoints=[10 + x]), "the checkpoints changed"),
        (lambda x: make_study(["uniform"], game=pm.Game([[1 + x, 0], [0, 1]], APPLES.feedback)), "the game's loss"),
        (lambda x: make_study(c2=[0.1, 0.3 + x]), "the learner's c2 changed from 0.3 to 1.3"),
        (lambda x: make_study(c2=[0.1, 0.3][x:]), "c2=0.1 was removed"),
        (lambda x: make_study([make_biased_class(0.25 + x / 4)()]), "the code of the learner"),
        (lambda x: make_study([make_setup_learner(0.25 + x / 1000)]), "the code of the learner"),
        (lambda x: make_study(["uniform"], make_adversary(0.25 + x / 4)), "the code of the environment"),
        (lambda x: make_study(["uniform"], pm.Replay([0] * 199 + [x])), "the environment's outcomes"),
        (lambda x: make_study(["uniform"], pm.Switching([[0, 1], [1, 0]], 10 + x)), "the environment's lengths"),
    ],
)
def test_sweep_rejects_and_names_change(tmp_path, make_variant, change):
    run_sweep(make_variant(0), tmp_path)
    assert pm.plan_sweep(make_variant(0), tmp_path).units_left == 0
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match=f"not part of this study.*{change}.*undo the change"):
        run_sweep(make_variant(1), tmp_path)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.slow
def test_sweep_resumes_with_another_blas_kernel(tmp_path):
    """The second process must reuse the first's units and inputs, although its `setup` rounds differently."""
    generator = np.random.default_rng(0)
    game = pm.Game(generator.random((6, 6)), generator.integers(3, size=(6, 6)))
    study = make_study(["bobw_global"], pm.Stochastic(np.full(6, 1 / 6)), game)
    (tmp_path / "study.pickle").write_bytes(pickle.dumps(study))
    expected = run_sweep(study, tmp_path / "out")
    list_units(tmp_path / "out")[0].unlink()
    code = """
import pickle, pmjax as pm
study = pickle.load(open("study.pickle", "rb"))
assert pm.plan_sweep(study, "out").units_left == 1
pm.sweep(study, "out", progress=False)
"""
    variables = {"OPENBLAS_CORETYPE": "Nehalem", "OPENBLAS_NUM_THREADS": "2", "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | variables, check=True)
    np.testing.assert_array_equal(pm.load_results(tmp_path / "out").regret, expected.regret)


def test_sweep_tolerates_rounding_in_user_setup(tmp_path):
    run_sweep(make_study([make_setup_learner(0.25)]), tmp_path)
    assert pm.plan_sweep(make_study([make_setup_learner(0.25 + 1e-15)]), tmp_path).units_left == 0


def test_sweep_keeps_edited_summary_and_foreign_figure(finished_directory):
    for name in "summary.csv", "regret.png":
        (finished_directory / name).write_text("edited")
    run_sweep(make_study(seeds=16), finished_directory)
    (backup,) = finished_directory.glob("summary-edited-*.csv")
    assert backup.read_text() == (finished_directory / "regret.png").read_text() == "edited"
    assert (finished_directory / "summary.csv").read_text().count("\n") == 4


def test_sweep_warns_of_unconverged_rounds_and_stores_reports(tmp_path):
    class Solver(pm.Uniform):
        def totals(self, data, state):
            return {"unconverged_rounds": jnp.int32(3), "state/0": jnp.bfloat16(1.5), "done": jnp.bool(True)}

    class Resolving(pm.Uniform):
        def for_game(self, game):
            return Solver()

    with pytest.warns(ConvergenceWarning, match="resolving.* 36 of 2,400 rounds") as caught:
        results = run_sweep(make_study(["uniform", Resolving()]), tmp_path)
    assert sum(warning.category is ConvergenceWarning for warning in caught) == 1
    assert results.case_composition.values.tolist() == ["", "solver"]
    assert (results["state/0"][1] == 1.5).all() and (results["done"][1] == 1).all()


def test_sweeps_with_different_closures_get_separate_columns(tmp_path):
    probabilities = 0.25, 0.5, 0.25
    sweeps = [
        run_sweep(make_study(["uniform"], make_adversary(x)), tmp_path / str(i)) for i, x in enumerate(probabilities)
    ]
    assert pm.summary(sweeps)["environment"].tolist() == ["adaptive #1", "adaptive #2", "adaptive #1"]


def test_overwrite_deletes_only_obsolete_units(reference_sweep, finished_directory, played_rounds):
    results = run_sweep(make_study(c2=[0.3, 0.5]), finished_directory, overwrite=True)
    assert sum(played_rounds) == 12 * 200 and len(list_units(finished_directory)) == 6
    np.testing.assert_array_equal(results.sel(c2=0.3).regret, reference_sweep[1].sel(c2=0.3).regret)


@pytest.mark.parametrize("name", ["result.nc", "summary.csv"])
def test_sweep_preserves_foreign_files(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="Choose another output directory"):
        run_sweep(make_study(), tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_locked_directory_can_be_loaded(reference_sweep, finished_directory):
    with lock_directory(finished_directory):
        xr.testing.assert_identical(pm.load_results(finished_directory), reference_sweep[1])


def test_lazy_load_reads_only_selected_units(reference_sweep, monkeypatch):
    monkeypatch.setattr("pmjax.results.storage.LAZY_BYTES", 0)
    reads = []
    read = sweep_directory.read_unit
    monkeypatch.setattr(
        sweep_directory, "read_unit", lambda out, name, only: (reads.extend(only), read(out, name, only))[1]
    )
    lazy = pm.load_results(reference_sweep[0])
    part = lazy.sel(c2=0.3).regret.isel(seed=[11, 8], round=-1)
    assert not reads
    np.testing.assert_array_equal(part, reference_sweep[1].regret[2:, [11, 8], -1])
    assert reads == ["regret"]
    np.testing.assert_array_equal(lazy.regret[::-1, ::-5], reference_sweep[1].regret[::-1, ::-5])


def test_sweep_reports_failed_runs(tmp_path):
    with pytest.warns(FailedRunsWarning, match="12 of the 24 runs"):
        results = run_sweep(make_study([{"name": make_biased_class(0.5), "grid": {"tilt": [0, 2]}}]), tmp_path)
    assert results.failed.sum("seed").values.tolist() == pm.summary(results)["failed"].tolist() == [0, 12]


@pytest.mark.parametrize(
    "bad, message",
    [
        (make_study(horizn=3), "Unknown top-level key 'horizn'. Did you mean 'horizon'"),
        ({"seeds": 3}, "'horizon' is missing"),
        (make_study(seeds=2**40), "seeds is .* limit"),
        (make_study(experiment=[]), "empty"),
        (make_study(experiment=[{"learnrs": []}]), "experiment 1: Unknown key 'learnrs'. Did you mean 'learners'"),
        (make_study(experiment=[{"seeds": 3}]), "experiment 1: .*Move it above"),
        (make_study(experiment=[{"game": "bandit"}]), "experiment 1: .*'learners'"),
        (make_study(["uniform", "bobw_globl"]), "experiment 1: learner 2: .*Did you mean 'bobw_global'"),
        (make_study([{"nme": "uniform"}]), "learner 1: .*'name' is missing.*'nme'"),
        (make_study([{"name": "bobw_global", "gird": {"c2": [1]}}]), "learner 1: .*Did you mean 'grid'"),
        (make_study([{"name": "bobw_global", "grid": {"cc2": [1]}}]), "learner 1 .*Did you mean 'c2'"),
        (make_study([{"name": "bobw_global", "c2": 1, "grid": {"c2": [1]}}]), "both a value and a grid"),
        (make_study([ENVIRONMENT]), "in place of the learner"),
        (make_study(c2=[0.1, -1]), r"learner 2 \(c2=-1\): c2 is -1"),
        (make_study(c2=0.1), "list of at least one"),
        (make_study(c2=[1, 1.0]), "twice"),
        (make_study(c2=range(10**9)), "limit"),
        (make_study(game={"fil": "x.toml"}), "game 1: .*Did you mean 'file'"),
        (make_study(game={"file": "missing.toml"}), "game 1: missing.toml: cannot be read"),
        (make_study(game="bandit"), "experiment 1, game 1, learner 1, environment 1: distribution has 2"),
        (make_study(environments=[{"name": "stochastic"}]), "environment 1: .*needs a value for 'distribution'"),
        (make_study(record=["qq"]), "learner 1.*'qq'"),
    ],
)
def test_invalid_study_is_located_before_any_work(tmp_path, bad, message):
    with pytest.raises(ValueError, match=message):
        run_sweep(bad, tmp_path / "out")
    assert not (tmp_path / "out").exists()
