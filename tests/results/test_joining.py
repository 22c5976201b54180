"""However results are joined, selected or transposed, each case keeps its own numbers and settings."""

import dataclasses
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from paths import DATA, ROOT
from result_fixtures import APPLES, RNG, UNIFORM, make_result

import pmjax as pm

pytestmark = pytest.mark.filterwarnings("ignore:In a future version of xarray:FutureWarning")


def to_datasets(results):
    return [result.to_dataset() for result in results]


def concat_outer(parts, dim="case"):
    return xr.concat(parts, dim, join="outer")


def read_settings(dataset):
    """Return each case's settings, by the documented steps."""
    stored = json.loads(dataset.attrs["settings"])
    cases = [stored["cases"][i] for i in dataset.case_id.values]
    return [case | {"game": stored["games"][case["game"]]} for case in cases]


JOINS = {
    "list": to_datasets,
    "mixed": lambda results: [r.to_dataset() if i % 2 else r for i, r in enumerate(results)],
    "concat": lambda results: concat_outer(to_datasets(results)),
    "pickled": lambda results: pickle.loads(
        pickle.dumps(concat_outer(pickle.loads(pickle.dumps(to_datasets(results)))))
    ),
    "single cases": lambda results: concat_outer([x.isel(case=0) for x in to_datasets(results)]),
    "new dimension": lambda results: concat_outer([x.isel(case=0, drop=True) for x in to_datasets(results)], "study"),
    "transposed": lambda results: concat_outer(to_datasets(results)).transpose("action", "round", "seed", "case"),
    "reordered": lambda results: concat_outer(to_datasets(results[::-1])).isel(
        case=slice(None, None, -1), round=[2, 0, 1]
    ),
    "list of transposed": lambda results: [
        x.transpose().sortby("action", ascending=False) for x in to_datasets(results)
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_join_preserves_each_case(join, tmp_path):
    results = [
        make_result(),
        make_result(pm.BOBWGlobal(c2=0.5)),
        make_result(environment=pm.Stochastic([0.5, 0.5])),
        make_result(game=pm.games.dynamic_pricing(3), environment=pm.Stochastic([0.2, 0.3, 0.5])),
    ]
    joined = join(results)
    pd.testing.assert_frame_equal(pm.summary(joined, every_round=True), pm.summary(results, every_round=True))
    assert pm.summary(joined)["mean"].tolist() == pytest.approx([r.regret[:, -1].mean() for r in results])
    ax = pm.plots.regret(joined, Figure().subplots())
    assert ["BOBW-global" in line.get_label() for line in ax.lines] == [False, True, False, False]
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], [r.mean for r in results])
    pm.save_results(joined, tmp_path / "r.nc")
    for dataset in pm.to_dataset(joined), pm.load_results(tmp_path / "r.nc"):
        dataset = dataset.sortby("round").drop_vars("study", errors="ignore")
        xr.testing.assert_identical(dataset, pm.to_dataset(results))
        assert dataset.action_counts.dtype == np.int32
        for case, r in zip(read_settings(dataset), results, strict=True):
            assert [case[x] for x in ("game", "learner", "environment")] == [
                x.to_dict() for x in (r.game, r.learner, r.environment)
            ]


def test_merge_and_unstack_preserve_names():
    results = [make_result(), make_result(pm.BOBWGlobal()), make_result(environment=pm.Corrupted([0.4, 0.6], budget=3))]
    expected = {(r.learner.label, r.environment.get_snake_case_name()): r.mean[-1] for r in results}
    merged = xr.merge(to_datasets(results), join="outer", compat="no_conflicts")
    for dataset in merged, pm.to_dataset(results).unstack("case"):
        for view in dataset, pm.to_dataset(dataset):
            assert pm.summary(view).set_index(["learner", "environment"])["mean"].to_dict() == pytest.approx(expected)


@pytest.mark.parametrize("join", [to_datasets, lambda results: concat_outer(to_datasets(results))])
def test_join_disambiguates_equal_names(join):
    games = [pm.Game([[0, x], [1, 0]], APPLES.feedback) for x in (1, 2, 1)]
    assert pm.summary(join([make_result(game=game) for game in games]))["game"].tolist() == [
        "game #1",
        "game #2",
        "game #1",
    ]
    assert pm.summary(join([make_result(seed=3), make_result(seed=4)]))["random_seed"].tolist() == [3, 4]
    assert pm.summary(join([make_result(), make_result(rounds=(1, 10))]))["horizon"].tolist() == [50, 10]
    one = make_result()
    table = pm.summary(join([one, make_result(), one]))  # as from two strategies that are both called <lambda>
    assert table["case_variant"].tolist() == [1, 2, 1]


def test_second_join_keeps_names_distinct():
    games = [pm.Game([[0, x], [1, 0]], APPLES.feedback) for x in (1, 2, 3)]
    pairs = [pm.to_dataset([make_result(game=game) for game in pair]) for pair in (games[:2], games[1:])]
    assert pm.summary(pairs)["game"].tolist() == ["game #1", "game #2", "game #2", "game #3"]
    pairs = [pm.to_dataset([make_result(), make_result()]) for _ in range(2)]
    assert pm.summary(pairs)["case_variant"].tolist() == [1, 2, 3, 4]


def test_join_of_sweep_and_results_without_its_grid(tmp_path):
    sweep = pm.load_results(DATA / "sweep-v1", lazy=True)
    file = pm.load_results(DATA / "result-v1.nc")
    fresh = make_result(pm.BOBWGlobal(c1=4, c2=0.1))
    pm.save_results([sweep, file.sel(learner="bobw_global"), fresh], tmp_path / "all.nc")
    joined = pm.load_results(tmp_path / "all.nc")
    np.testing.assert_array_equal(joined.regret, [*sweep.regret.values, file.regret[1], fresh.regret])
    np.testing.assert_array_equal(joined.sel(learner="bobw_global", c1=4, c2=0.1).regret, sweep.regret[3:4])
    assert joined.indexes["case"].is_unique
    case_settings = read_settings(joined)
    for actual, expected in zip(case_settings[:5], read_settings(sweep), strict=True):
        assert {key: actual[key] for key in expected} == expected
    assert case_settings[6]["engine"] == "lanes"
    assert (
        json.loads(joined.attrs["versions"])["pmjax"] == "0.1.0"
        and case_settings[6]["versions"]["pmjax"] == pm.__version__
    )


def test_to_dataset_preserves_case_ids_and_user_variables():
    part = pm.load_results(DATA / "sweep-v1").isel(case=[4, 2], seed=[5, 1])
    part = part.assign(best=part.regret.min(["seed", "round"])).assign_attrs(note="mine")
    xr.testing.assert_identical(pm.to_dataset(part.transpose()), part)
    with pytest.raises(ValueError, match="'best'.* would be lost"):
        pm.to_dataset([part, part])


def test_summary_distinguishes_padding_from_failed_runs():
    failing = make_result(pm.FeedExp3(), rounds=(5, 10, 20))
    failing.regret[0, 1:] = np.nan
    results = [make_result(seeds=4), make_result(pm.BOBWGlobal(), rounds=(2, 10, 99)), failing]
    joined = concat_outer(to_datasets(results))
    pd.testing.assert_frame_equal(pm.summary(joined, every_round=True), pm.summary(results, every_round=True))
    assert pm.summary(joined)[["round", "seeds", "failed"]].values.tolist() == [[50, 4, 0], [99, 6, 0], [20, 6, 1]]
    with pytest.raises(ValueError, match="same seeds, and the same checkpoints"):
        pm.to_dataset(joined)


def test_summary_omits_masked_cases_and_rounds():
    results = [make_result(), make_result(pm.BOBWGlobal())]
    both = pm.to_dataset(results)
    pd.testing.assert_frame_equal(pm.summary(both.where(both.learner == "uniform")), pm.summary(results[0]))
    early = pm.summary(both.where(both["round"] < 50))
    assert early[["round", "failed", "inexact_rounds"]].values.tolist() == [[10, 0, 15]] * 2
    assert early["mean"].tolist() == pytest.approx([r.mean[1] for r in results])
    with pytest.raises(ValueError, match="not failed have a regret of NaN"):
        pm.summary(both.assign(regret=both.regret.where(both.seed > 0)))


def test_concat_along_seed_pools_runs(tmp_path):
    results = [make_result(seed=1), make_result(seed=2, seeds=4)]
    pooled = concat_outer(to_datasets(results), "seed")
    pm.save_results(pooled, tmp_path / "r.nc")
    loaded = pm.load_results(tmp_path / "r.nc")
    final = np.concatenate([r.regret[:, -1] for r in results])
    for view in pooled, loaded:
        assert pm.summary(view)[["seeds", "mean"]].values.tolist() == [[10, pytest.approx(final.mean())]]
    assert (read_settings(loaded)[0]["seed"], read_settings(loaded)[0]["seeds"]) == ([1, 2], 10)


def test_inconsistent_joins_are_rejected(tmp_path):
    a, b, c, d = to_datasets(
        [
            make_result(),
            make_result(pm.BOBWGlobal()),
            make_result(environment=pm.Stochastic([0.5, 0.5])),
            make_result(seeds=4),
        ]
    )
    for name, dataset in ("a", a), ("b", b):
        pm.save_results(dataset, tmp_path / name)
    raw = [xr.load_dataset(tmp_path / name, engine="h5netcdf") for name in "ab"]
    assert pm.summary(raw)["learner"].tolist() == ["uniform", "bobw_global"]
    for joined, message in [
        (concat_outer([a, c], "seed"), "differ in their environment"),
        (concat_outer([a.isel(case=0), b.isel(case=0)], "seed"), "differ in their learner"),
        (concat_outer([a, a], "seed"), "6 runs of uniform are here twice"),
        (concat_outer([a, d], "seed"), "some are here twice"),
        (xr.concat([a.isel(case=0), b.isel(case=0)], "case", coords="minimal", compat="override"), "has the settings"),
        (concat_outer(raw), "lost the settings"),
        (concat_outer(raw).isel(case=[1]), "has the settings of"),
    ]:
        for use in pm.summary, pm.to_dataset:
            with pytest.raises(ValueError, match=message):
                use(joined)
    for parts, message in ([a.isel(action=[1]), b], "lack some"), ([a.isel(seed=slice(None, None, -1)), b], "runs"):
        with pytest.raises(ValueError, match=message):
            pm.to_dataset(parts)


def test_per_run_values_are_stored_and_joined(tmp_path):
    two = RNG.dirichlet([1, 1], 6)
    three = RNG.dirichlet([1, 1, 1], 6)
    first = pm.simulate(APPLES, UNIFORM, pm.Stochastic(pm.per_run(two)), 50, 6, checkpoints=[1, 10, 50], progress=False)
    second = make_result(game=pm.games.dynamic_pricing(3), environment=pm.Stochastic(pm.per_run(three)))
    first.save(tmp_path / "first.nc")
    parts = [
        pm.load_results(tmp_path / "first.nc"),
        dataclasses.replace(second, per_run={"distribution": three}),
        make_result(),
    ]
    pm.save_results(parts, tmp_path / "all.nc")
    values = pm.load_results(tmp_path / "all.nc").per_run_distribution
    assert values.dims == ("case", "seed", "per_run_distribution_0")
    padded = np.pad(two, [(0, 0), (0, 1)], constant_values=np.nan)
    np.testing.assert_array_equal(values, [padded, three, np.full((6, 3), np.nan)])


@pytest.mark.slow
def test_load_results_imports_no_module_named_in_file(tmp_path):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    dataset = make_result().to_dataset().drop_vars("case_key").reset_index("case", drop=True)
    pm.save_results(
        dataset.assign_attrs(settings=dataset.settings.replace("uniform", "planted:Mine")), tmp_path / "r.nc"
    )
    code = f"""
import sys
sys.path[:0] = {[str(ROOT), str(tmp_path)]}
import pmjax as pm
results = pm.load_results({str(tmp_path / "r.nc")!r})
print(*pm.summary(pm.to_dataset([results]))["learner"], "jax" in sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout.split() == ["planted:Mine", "False"], process.stderr


@pytest.mark.parametrize(("name", "version"), [("sweep-v1", "0.1.0"), ("release-0.2.0/sweep", "0.2.0")])
def test_sweep_preserves_directory_of_earlier_release(tmp_path, name, version):
    directory = shutil.copytree(DATA / name, tmp_path / "sweep")
    experiment = {"game": "apple_tasting", "learner": "uniform", "environment": pm.Stochastic([0.4, 0.6])}
    with pytest.raises(ValueError, match=f"another release, pmjax {version}.*partial=True") as raised:
        pm.sweep({"horizon": 50, "seeds": 6, "experiment": [experiment]}, directory, progress=False)
    assert "overwrite" not in str(raised.value)
    expected = pm.load_results(DATA / name)
    xr.testing.assert_identical(pm.load_results(directory), expected)

    min((directory / "units").iterdir()).unlink()
    unfinished = pm.load_results(directory, partial=True)
    assert unfinished.sizes["case"] == expected.sizes["case"] - 1
    assert {x.tobytes() for x in unfinished.regret.values} <= {x.tobytes() for x in expected.regret.values}


def test_load_results_rejects_join_written_by_xarray(tmp_path):
    joined = concat_outer(to_datasets([make_result(), make_result(environment=pm.Stochastic([0.5, 0.5]))]))
    joined.reset_index("case").assign_coords(case_key=joined.case_key.variable.astype(str)).to_netcdf(
        tmp_path / "r.nc", engine="h5netcdf"
    )
    with pytest.raises(ValueError, match="Use save_results"):
        pm.load_results(tmp_path / "r.nc")
    with pytest.raises(ValueError, match="lost the settings"):
        pm.summary(xr.load_dataset(tmp_path / "r.nc", engine="h5netcdf"))
