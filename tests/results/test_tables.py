import csv
import dataclasses
import html
import io
import re
import shutil
import subprocess
import warnings

import numpy as np
import pytest
import xarray as xr
from markdown_it import MarkdownIt
from result_fixtures import APPLES, ENVIRONMENT
from scipy import stats

import pmjax as pm
from pmjax.results.comparisons import adjust_holm
from pmjax.results.table_cells import Estimate

SPECIAL_NAMES = [r"\input{x} 50% & $a_b^c$ #1 ~", "[1pt] <b>|**x**| `y` --", '*"ν ≤ Δ" naïve', "=1+1", "two\nlines"]
RNG = np.random.default_rng(0)
SHARED_NOISE = RNG.normal(size=40) * 30
NOISE = RNG.normal(size=(5, 40))


def make_final_result(learner, final, game=APPLES, environment=ENVIRONMENT, seed=0, horizon=100, **recorded):
    """Return a Result whose regret ends at `final`, and is a tenth of that at the first of its two checkpoints."""
    regret = np.outer(final, [0.1, 1])
    counts = np.zeros((len(final), game.n_actions), np.int32)
    recorded = {name: np.outer(x, [0.1, 1]) for name, x in recorded.items()}
    rounds = np.array([horizon // 10, horizon])
    return pm.Result(game, learner, environment, seed, rounds, regret, counts, recorded, {}, {}, "lanes")


RUNS = [
    make_final_result(pm.BOBW(), 100 + SHARED_NOISE + NOISE[0]),
    make_final_result(pm.CBP(), 100.4 + SHARED_NOISE + NOISE[1]),
    make_final_result(pm.Uniform(), 103 + SHARED_NOISE + NOISE[2]),
]


def get_marks(table):
    return [cell.mark for (cell,) in table.cells]


@pytest.mark.parametrize("view", [list, pm.to_dataset, lambda runs: pm.to_dataset(runs).transpose()])
def test_compare_matches_scipy_paired_test(view):
    actual = pm.compare(view(RUNS), "bobw", confidence=0.9)
    tests = [stats.ttest_rel(x.regret[:, -1], RUNS[0].regret[:, -1]) for x in RUNS[1:]]
    assert actual.learner.tolist() == ["cbp", "uniform"] and actual.paired.all()
    np.testing.assert_allclose(actual[["low", "high"]], [x.confidence_interval(0.9) for x in tests])
    np.testing.assert_allclose(actual.p_value, [x.pvalue for x in tests])
    np.testing.assert_allclose(actual.p_holm, [tests[0].pvalue, 2 * tests[1].pvalue])
    np.testing.assert_allclose(pm.compare(view(RUNS), "BOBW", round=10).difference, actual.difference / 10)


def test_adjust_holm_matches_worked_example():
    np.testing.assert_allclose(adjust_holm([0.04, np.nan, 0.01, 0.03, 0.005]), [0.06, np.nan, 0.03, 0.06, 0.02])
    assert adjust_holm([0.6, 0.7]).tolist() == [1, 1]


def test_compare_pairs_runs_by_label_or_uses_welch():
    stored = pm.to_dataset(RUNS)
    overlap = pm.compare([stored.isel(case=[0]), stored.isel(case=[2], seed=slice(30, 9, -1))], "bobw").iloc[0]
    assert overlap.paired and overlap.seeds == 21
    assert overlap.p_value == pytest.approx(stats.ttest_rel(RUNS[2].regret[10:31, 1], RUNS[0].regret[10:31, 1]).pvalue)

    other = make_final_result(pm.Uniform(), 110 + 9 * NOISE[3, :25], seed=1)
    with pytest.warns(UserWarning, match="Uniform are not paired"):
        actual = pm.compare([RUNS[0], other], "bobw").iloc[0]
    welch = stats.ttest_ind(other.regret[:, -1], RUNS[0].regret[:, -1], equal_var=False)
    assert not actual.paired
    np.testing.assert_allclose([actual.p_value, actual.low, actual.high], [welch.pvalue, *welch.confidence_interval()])

    reseeded = [dataclasses.replace(x, seed=1, regret=x.regret[::-1] * 2) for x in RUNS]
    assert pm.compare(RUNS + reseeded, "bobw").paired.tolist() == [True] * 4
    pooled = pm.compare(xr.concat([stored, pm.to_dataset(reseeded)], "seed"), "bobw")
    assert pooled.paired.all() and pooled.seeds.tolist() == [80, 80]


def test_compare_stays_within_scenario():
    other_scenarios = [
        make_final_result(pm.CBP(), SHARED_NOISE, environment=pm.Stochastic([0.1, 0.9])),
        make_final_result(pm.CBP(), SHARED_NOISE, horizon=200),
    ]
    with pytest.warns(UserWarning, match="no runs in these.*0.9.*round 200"):
        assert len(pm.compare(RUNS + other_scenarios, "bobw")) == 2
    with pytest.raises(ValueError, match="No other learner"):
        pm.compare(RUNS[:1] + other_scenarios, "bobw")
    assert pm.table(RUNS + other_scenarios[1:]).rows == [("BOBW",), ("CBP",), ("Uniform",)]


def test_compare_resolves_baseline_spellings():
    runs = [make_final_result(pm.BOBWGlobal(c2=c2), SHARED_NOISE + c2) for c2 in (0.5, 2.0)] + RUNS[2:]
    for name in "bobw_global(c2=2.0)", "bobw_global:c2=2", "BOBW-global (c2=2)":
        assert pm.compare(runs, name).difference[0] == pytest.approx(-1.5)
    with pytest.raises(ValueError, match=r"could be 'BOBW-global \(c2=0.5\)', 'BOBW"):
        pm.compare(runs, "bobw_global")
    with pytest.raises(ValueError, match="not among the learners.*'Uniform'"):
        pm.compare(runs, "cbp")


def test_table_marks_use_paired_test():
    assert get_marks(pm.table(RUNS)) == ["best", "tied", ""]
    final = RUNS[2].regret[:, -1]
    assert pm.table(RUNS).cells[2][0][:2] == pytest.approx((final.mean(), stats.sem(final)))
    assert stats.sem(final) > 3  # so the error bars overlap
    widths = {"std": final.std(ddof=1), "interval": stats.t.ppf(0.975, 39) * stats.sem(final)}
    for error, width in widths.items():
        assert pm.table(RUNS, error=error).cells[2][0].error == pytest.approx(width)


def test_table_handles_failed_identical_and_single_runs():
    runs = [
        RUNS[0],
        make_final_result(pm.CBP(), RUNS[0].regret[:, -1]),
        make_final_result(pm.Uniform(), [np.nan, *NOISE[0, 1:]]),
    ]
    assert get_marks(pm.table(runs)) == ["best", "best", ""]
    np.testing.assert_equal(pm.compare(runs, "bobw").p_holm.values, [1, np.nan])
    single = [make_final_result(pm.BOBW(), [1.23456]), make_final_result(pm.CBP(), [3])]
    for format_name in "latex", "markdown", "csv", "text":
        for baseline in None, "bobw":
            assert "failed" in getattr(pm.table(runs, baseline=baseline), f"to_{format_name}")()
            assert "nan" not in getattr(pm.table(single, baseline=baseline), f"to_{format_name}")().lower()


@pytest.mark.parametrize("view", [list, pm.to_dataset])
def test_table_and_compare_accept_other_quantities(view):
    runs = view(
        [
            make_final_result(x, SHARED_NOISE, realized_regret=SHARED_NOISE + i, beta=SHARED_NOISE)
            for i, x in enumerate([pm.BOBW(), pm.CBP()])
        ]
        + RUNS[2:]
    )
    assert pm.compare(runs, "bobw", "realized_regret").difference.tolist() == pytest.approx([1])
    assert get_marks(pm.table(runs, "realized_regret")) == ["best", ""]
    assert get_marks(pm.table(runs, "beta")) == ["", ""]
    for options, message in [
        ({"quantity": "action_counts"}, "Choose from: regret, realized_regret, beta"),
        ({"round": 50}, "no checkpoint.*10, 100"),
        ({"confidence": 95}, "confidence is 95"),
    ]:
        with pytest.raises(ValueError, match=message):
            pm.table(runs, **options)


@pytest.mark.parametrize(
    ("mean", "error", "text"),
    [
        (2663.27, 12.3, "2663 ± 12"),
        (2663.27, 41.3, "2660 ± 40"),
        (2663.27, 0.0996, "2663.27 ± 0.10"),
        (-0.004, 0.5, "0.0 ± 0.5"),
        (12.34567, 0, "12.35 ± 0"),
        (199_952.3, 0, "199952 ± 0"),
        (0, 0, "0 ± 0"),
        (100, 1e-14, "100.0000 ± 0.0000"),
        (1.2345e12, 4e10, "(1.23 ± 0.04)e12"),
        (-1.2345e-9, 4e-11, "(-1.23 ± 0.04)e-9"),
    ],
)
def test_table_rounds_to_error(mean, error, text):
    assert f"| {text} |" in pm.Table(("",), [("a",)], [("b",)], [[Estimate(mean, error)]], "").to_markdown()


def make_special_names_table(**options):
    games = [pm.Game(APPLES.loss * 1e9**i, APPLES.feedback, name=name) for i, name in enumerate(SPECIAL_NAMES)]
    runs = [
        make_final_result(x.learner, x.regret[:, -1] * 1e9 ** (i % 2), game)
        for i, game in enumerate(games)
        for x in RUNS
    ]
    return pm.table(runs, **options)


def test_table_escapes_names():
    table = make_special_names_table()
    names = [name.replace("\n", r"\n") for name in SPECIAL_NAMES]
    for page in MarkdownIt().enable("table").render(table.to_markdown()), table._repr_html_():
        rows = re.findall(r"<tr>\s*<td[^>]*>(.*?)</td>", re.sub("</?span>", "", page))
        assert not re.search("[<>]", "".join(rows)) and list(map(html.unescape, rows)) == names
    rows = list(csv.DictReader(io.StringIO(table.to_csv())))
    assert [row["Game"] for row in rows] == [*SPECIAL_NAMES[:3], "'=1+1", SPECIAL_NAMES[4]]
    assert float(rows[0]["BOBW: mean"]) == round(RUNS[0].mean[-1]) and rows[0]["CBP: mark"] == "tied"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="TeX is not installed")
def test_latex_table_compiles(tmp_path):
    for i, options in enumerate([{}, {"learners": "rows"}, {"baseline": "cbp"}]):
        make_special_names_table(**options).save(tmp_path / f"{i}.tex")
    body = "\n\n".join(rf"\input{{{i}}}" for i in range(3))
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"], cwd=tmp_path, capture_output=True
    )
    assert process.returncode == 0, process.stdout
    if shutil.which("pdftotext"):
        text = subprocess.run(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, capture_output=True).stdout.decode()
        assert all(part in text for part in ["input{x} 50% & $a", "[1pt] <b>|**x**|", "--", "ν ≤"])


@pytest.mark.parametrize(("run_count", "seed"), [(1, 0), (1, 1), (40, 1)])
def test_table_marks_no_tie_without_a_test(run_count, seed):
    results = [make_final_result(pm.BOBW(), NOISE[0, :run_count]), make_final_result(pm.CBP(), [1000], seed=seed)]
    assert get_marks(pm.table(results)) == ["best", ""]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        assert pm.compare(results, "bobw")[["low", "high", "p_value", "p_holm"]].isna().all(axis=None)


def test_csv_table_keeps_negative_numbers_numeric():
    rows = list(csv.DictReader(io.StringIO(pm.table(RUNS, baseline="uniform").to_csv())))
    assert float(rows[0]["Difference: mean"]) == pytest.approx(RUNS[0].mean[-1] - RUNS[2].mean[-1], abs=0.01)
