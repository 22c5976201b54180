import csv
import dataclasses
import json
import shutil
import subprocess
import sys

import h5netcdf
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from paths import DATA
from result_fixtures import APPLES, ENVIRONMENT, make_result

import pmjax as pm
from pmjax.util.errors import FailedRunsWarning

STORED_FINAL_REGRET = [8.0, 8.0, 5.0, 4.0, 8.0, 1.0]  # the final regret of uniform play in the stored results


def run_simulation(learner, game=APPLES, environment=ENVIRONMENT, **options):
    return pm.simulate(game, learner, environment, **({"horizon": 50, "seeds": 8} | options), progress=False)


class FailingLearner(pm.Learner):
    """Fails in round 20 of the odd runs."""

    def probabilities(self, data, state, now):
        return jnp.where((now.t == 20) & (now.run % 2 == 1), jnp.nan, jnp.full(2, 0.5))

    def totals(self, data, state):
        return {"inexact_rounds": jnp.int32(3)}


@pytest.fixture(scope="module")
def results():
    attacked = pm.Corrupted([0.2, 0.3, 0.5], budget=4)
    return [
        run_simulation(pm.Uniform()),
        run_simulation(pm.Uniform(), pm.games.dynamic_pricing(3), attacked, record="p", seed=2**63),
    ]


@pytest.fixture(scope="module")
def failed_result():
    with pytest.warns(RuntimeWarning):
        return run_simulation(FailingLearner())


def test_save_and_load_preserve_all_arrays_and_settings(results, tmp_path):
    pm.save_results(results, tmp_path / "r.nc")
    loaded = pm.load_results(tmp_path / "r.nc")
    xr.testing.assert_identical(loaded, pm.to_dataset(results))
    assert loaded.regret.dims == ("case", "seed", "round") and loaded.failed.dtype == bool
    np.testing.assert_array_equal(loaded.regret, [r.regret for r in results])
    np.testing.assert_array_equal(loaded["round"], results[0].rounds)
    np.testing.assert_array_equal(loaded.action_counts[0], np.pad(results[0].action_counts, [(0, 0), (0, 1)]))
    np.testing.assert_array_equal(loaded.p[1], results[1].p)
    np.testing.assert_array_equal(loaded.corruption[1], results[1].corruption)
    assert loaded.p[0].isnull().all() and loaded.corruption[0].isnull().all()
    settings = json.loads(loaded.attrs["settings"])
    case = settings["cases"][1]
    assert pm.Game(**settings["games"][case["game"]]) == results[1].game
    assert (case["seed"], case["horizon"], case["environment"]["budget"]) == (2**63, 50, 4)
    assert json.loads(loaded.attrs["versions"])["pmjax"] == pm.__version__ and loaded.attrs["format_version"] == 1


@pytest.mark.parametrize("lazy", [False, True])
def test_selection_can_be_summarized_and_saved(results, tmp_path, lazy):
    pm.save_results(results, tmp_path / "all.nc")
    with pm.load_results(tmp_path / "all.nc", lazy=lazy) as whole:
        one = {"game": "dynamic_pricing"}
        two = one | {"learner": "uniform"}
        for part in whole.sel(one), whole.sel(two), whole.sel(two, drop=False).isel(environment=0), whole.isel(case=1):
            pm.save_results(part, tmp_path / "part.nc", overwrite=True)
            reloaded = pm.load_results(tmp_path / "part.nc")
            np.testing.assert_array_equal(reloaded.sel(one).regret, [results[1].regret])
            assert pm.summary(part)["mean"].tolist() == [results[1].mean[-1]]


def test_summary_disambiguates_equal_names(results):
    other = run_simulation(pm.Uniform(), environment=pm.Stochastic([0.5, 0.5]))
    names = pm.summary([results[0], other])["environment"].tolist()
    assert names == ["stochastic(distribution=[0.4, 0.6])", "stochastic(distribution=[0.5, 0.5])"]
    games = [pm.Game([[0, x], [1, 0]], APPLES.feedback) for x in (1, 2)]
    assert pm.summary([run_simulation(pm.Uniform(), game) for game in games])["game"].tolist() == ["game #1", "game #2"]


def test_summary_reports_failed_runs_as_nan(results, failed_result, tmp_path):
    pm.save_results([results[0], failed_result], tmp_path / "r.nc")
    with pytest.warns(FailedRunsWarning, match="4 of the 16 runs"):
        loaded = pm.load_results(tmp_path / "r.nc")
    good, bad = pm.summary(loaded).to_dict("records")
    final = results[0].regret[:, -1]
    assert [good[x] for x in ("mean", "median", "worst", "failed")] == [final.mean(), np.median(final), final.max(), 0]
    assert good["stderr"] == pytest.approx(results[0].stderr[-1])
    assert (bad["failed"], bad["inexact_rounds"]) == (4, 24)
    assert np.isnan([bad[x] for x in ("mean", "stderr", "q05", "worst")]).all()
    over_time = pm.summary(failed_result, every_round=True)
    assert over_time["failed"].tolist() == [4 * (t > 20) for t in failed_result.rounds]


@pytest.mark.parametrize("name, cell", [("=1+1", "'=1+1"), ("@x", "'@x"), ('$a$, "é" <b>', '$a$, "é" <b>')])
def test_save_summary_escapes_formulas(tmp_path, name, cell):
    result = run_simulation(pm.Uniform(), pm.Game(APPLES.loss, APPLES.feedback, name=name))
    pm.save_summary(result, tmp_path / "s.csv")
    (row,) = csv.DictReader((tmp_path / "s.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (row["game"], float(row["mean"])) == (cell, pytest.approx(result.mean[-1]))


def test_save_is_atomic_and_requires_overwrite(results, tmp_path, monkeypatch):
    file = tmp_path / "r.nc"
    results[0].save(file)
    before = file.read_bytes()
    with pytest.raises(ValueError, match="overwrite=True"):
        results[1].save(file)

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space left.*r.nc"):
        results[1].save(file, overwrite=True)
    assert file.read_bytes() == before and list(tmp_path.iterdir()) == [file]


def test_to_dataset_rejects_incompatible_results(results):
    for bad, message in (
        ([results[0], run_simulation(pm.Uniform(), checkpoints=[7])], "same checkpoints"),
        ([], "no results"),
        (3, "int"),
    ):
        with pytest.raises(ValueError, match=message):
            pm.to_dataset(bad)
    with pytest.raises(ValueError, match="Select with lists"):
        pm.summary(pm.to_dataset(results).isel(round=-1))


def test_load_results_reports_unreadable_files(results, tmp_path):
    file = tmp_path / "r.nc"
    results[0].save(file)
    content = file.read_bytes()
    offset = content.index(results[0].regret[0].tobytes()) + 20
    for corrupt in b"", content[: len(content) // 2], content[:offset] + b"\x55\xaa" + content[offset + 2 :]:
        (tmp_path / "bad.nc").write_bytes(corrupt)
        with pytest.raises(ValueError, match="bad.nc: is damaged"):
            pm.load_results(tmp_path / "bad.nc")
        (tmp_path / "bad.nc").unlink()
    with h5netcdf.File(file, "a") as stored:
        stored.attrs["format_version"] = 2
    for path, message in (file, "version 2.*Upgrade"), (tmp_path, "holds neither"), (tmp_path / "no", "cannot be read"):
        with pytest.raises(ValueError, match=message):
            pm.load_results(path)


@pytest.mark.parametrize("name", ["result-v1.nc", "sweep-v1"])
def test_load_results_opens_first_release(name):
    """The files are fixed: never make them reloaded. Both hold apple tasting with the outcomes 0, 1, 1, 0, 1, ..."""
    stored = pm.load_results(DATA / name)
    assert stored.regret.shape[1:] == (6, 3) and stored["round"].values.tolist() == [1, 10, 50]
    uniform = stored.sel(learner="uniform")
    assert uniform.regret.isel(round=-1).values.tolist() == [STORED_FINAL_REGRET]
    assert (uniform.p == 0.5).all() and (stored.action_counts.sum("action") == 50).all()
    assert pm.summary(stored)["mean"][0] == pytest.approx(np.mean(STORED_FINAL_REGRET))


def test_load_results_rejects_newer_sweep_format(tmp_path):
    directory = shutil.copytree(DATA / "sweep-v1", tmp_path / "sweep")
    (directory / "pmjax-sweep.json").write_text('{"format_version": 7}')
    with pytest.raises(ValueError, match="version 7.*Upgrade"):
        pm.load_results(directory)


@pytest.mark.slow
def test_simulate_imports_no_file_or_plot_library():
    code = """
import sys
sys.modules.update(dict.fromkeys("xarray pandas typer matplotlib filelock h5netcdf dask distributed".split()))
import pmjax as pm
print(pm.simulate(pm.games.apple_tasting(), pm.Uniform(), pm.Stochastic([0.4, 0.6]), 10, 2))
"""
    assert "2 of 10 rounds" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout


def test_summary_has_statistics_of_each_round(results):
    regret = np.outer(np.random.default_rng(0).permutation(101), results[0].rounds).astype(float)  # 0, t, ..., 100 t
    table = pm.summary(dataclasses.replace(results[0], regret=regret), every_round=True)
    per_round = {"mean": 50, "stderr": 8.5**0.5, "q05": 5, "q25": 25, "median": 50, "q75": 75, "q95": 95, "worst": 100}
    np.testing.assert_array_equal(table["round"], results[0].rounds)
    np.testing.assert_allclose(table[list(per_round)], np.outer(results[0].rounds, list(per_round.values())))
    assert set(table["seeds"]) == {101}


def test_join_preserves_quantity_named_like_coordinate(results):
    named = dataclasses.replace(results[0], recorded={"game": results[0].regret + 1})
    np.testing.assert_array_equal(pm.to_dataset([named.to_dataset(), named]).recorded_game, [named.regret + 1] * 2)


def test_load_results_reads_file_that_another_process_has_open(tmp_path):
    result = make_result()
    result.save(tmp_path / "r.nc")
    code = "import h5py, sys; file = h5py.File(sys.argv[1], 'a'); print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", code, tmp_path / "r.nc"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        for lazy in False, True:
            np.testing.assert_array_equal(pm.load_results(tmp_path / "r.nc", lazy=lazy).regret[0], result.regret)


@pytest.mark.parametrize("dtype", [bool, np.float16, jnp.bfloat16])
def test_save_preserves_unusual_names_and_dtypes(tmp_path, dtype):
    names = ["train/loss", "/root", ".", " padded ", "two\nlines", "nul\0", "50%2F", "β"]
    values = np.arange(36).reshape(6, 3, 2).astype(dtype)
    result = dataclasses.replace(make_result(), recorded=dict.fromkeys(names, values), totals={"a/b": values[:, 0, 0]})
    pm.save_results([result, make_result(pm.BOBWGlobal())], tmp_path / "padded.nc")
    result.save(tmp_path / "single.nc")
    for filename in "padded.nc", "single.nc":
        loaded = pm.load_results(tmp_path / filename)
        np.testing.assert_array_equal(loaded["a/b"][0], values[:, 0, 0].astype(float))
        for name in names:
            assert loaded[name].dims == ("case", "seed", "round", f"{name}_0")
            np.testing.assert_array_equal(loaded[name][0], values.astype(float))


def test_save_preserves_composition_and_case_id(tmp_path):
    results = [dataclasses.replace(make_result(pm.BOBW()), composition="bobw_local"), make_result()]
    pm.save_results(results, tmp_path / "r.nc")
    loaded = pm.load_results(tmp_path / "r.nc")
    assert loaded.case_composition.values.tolist() == ["bobw_local", ""]
    cases = json.loads(loaded.attrs["settings"])["cases"]
    assert [case.get("composition") for case in cases] == ["bobw_local", None]
    assert [case["id"] for case in cases] == list(map(str, loaded.case_key.values[:, 0]))


def test_save_results_round_trips_several_horizons(tmp_path):
    results = [make_result(rounds=(1, 10, 50)), make_result(rounds=(1, 20, 99)), make_result(pm.FeedExp3())]
    results[1].regret[2, 1:] = np.nan
    pm.save_results(results, tmp_path / "all.nc")
    with pytest.warns(FailedRunsWarning, match="1 of the 18 runs"):
        loaded = pm.load_results(tmp_path / "all.nc")
    assert loaded["round"].values.tolist() == [1, 10, 20, 50, 99] and loaded.horizon.values.tolist() == [50, 99, 50]
    for index, result in enumerate(results):
        case = loaded.isel(case=index)
        np.testing.assert_array_equal(case.regret.sel(round=result.rounds), result.regret)
        np.testing.assert_array_equal(case.p.sel(round=result.rounds), result.p)
        assert case.regret.drop_sel(round=result.rounds).isnull().all()
    columns = ["round", "mean", "failed"]
    np.testing.assert_array_equal(pm.summary(loaded, True)[columns], pm.summary(results, True)[columns])
    xr.testing.assert_identical(pm.to_dataset(loaded), loaded)
    assert pm.to_dataset(loaded.sel(horizon=50))["round"].values.tolist() == [1, 10, 50]
    extended = pm.to_dataset([loaded, make_result(rounds=(1, 7))])
    assert extended.horizon.values.tolist() == [50, 99, 50, 7]
