import dataclasses
import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from paths import DATA
from scipy import stats

import pmjax as pm

SWEEP = DATA / "sweep-v1"


@pytest.fixture
def ax():
    ax = Figure(layout="constrained").subplots()
    yield ax
    ax.figure.savefig(io.BytesIO(), format="pdf")  # text that is parsed as a formula fails here


@pytest.fixture(scope="module")
def result():
    game = pm.Game([[1, 0], [0, 1]], [[0, 0], [0, 1]], actions=[r"$\oops$", "_b"], name=r"from $\5 to $6")
    return pm.simulate(game, pm.Uniform(), pm.Stochastic([0.4, 0.6]), 50, 8, record="p", progress=False)


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def add_failed_run(result):
    regret = result.regret.copy()
    regret[0, -3:] = np.nan
    return dataclasses.replace(result, regret=regret)


def test_regret_draws_mean_and_student_t_band(result, ax):
    assert result.plot(ax, confidence=0.9) is ax
    np.testing.assert_allclose(ax.lines[0].get_ydata(), result.mean)
    x, y = ax.collections[0].get_paths()[0].vertices.T
    band = stats.t.interval(0.9, 7, result.mean[-1], result.stderr[-1])
    assert (y[x == 50].min(), y[x == 50].max()) == pytest.approx(band)


def test_regret_draws_power_laws_with_requested_exponents(result, ax):
    pm.plots.regret(result, ax, log=True, slopes=[1 / 2, 2 / 3])
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    slopes = [np.polyfit(*np.log(line.get_data()), 1)[0] for line in ax.lines[1:]]
    assert slopes == pytest.approx([1 / 2, 2 / 3])
    assert get_legend_texts(ax)[1:] == [r"$\propto t^{1/2}$", r"$\propto t^{2/3}$"]


def test_regret_gives_later_curves_distinct_styles(result, ax):
    short = dataclasses.replace(result, rounds=result.rounds[:5], regret=result.regret[:1, :5])
    pm.plots.regret([result, short], ax, labels=["long", "short"])
    result.plot(ax)
    assert get_legend_texts(ax) == ["long", "short", "Uniform"]
    assert len({(line.get_color(), line.get_linestyle()) for line in ax.lines}) == 3


def test_plots_report_failed_runs(result, ax):
    failed = add_failed_run(result)
    assert "1 of 8 runs failed" in get_legend_texts(pm.plots.regret(failed, ax))[0]
    assert np.isnan(ax.lines[0].get_ydata()[-3:]).all()
    assert "1 of 8 runs failed" in pm.plots.final_regret(failed, Figure().subplots()).get_yticklabels()[0].get_text()
    assert [text.get_text() for text in pm.plots.heat_map(failed, ax=Figure().subplots()).texts] == ["failed"]


def test_final_regret_draws_quartiles_and_whiskers(result, ax):
    result = dataclasses.replace(result, regret=np.random.default_rng(0).exponential(size=(200, len(result.rounds))))
    x = pm.plots.final_regret(result, ax).patches[0].get_path().vertices[:, 0]
    assert [x.min(), x.max()] == pytest.approx(np.quantile(result.regret[:, -1], [0.25, 0.75]))
    whiskers = [np.mean(result.regret[:, -1] <= line.get_xdata()[1]) for line in ax.lines[:2]]
    assert whiskers == pytest.approx([0.05, 0.95], abs=0.006)


def test_action_probabilities_escapes_action_names(result, ax):
    pm.plots.action_probabilities(result.to_dataset(), ax)
    assert get_legend_texts(ax) == [r"\$\oops\$", "\N{ZERO WIDTH SPACE}_b"]


def get_curves(ax):
    return {line.get_label(): line.get_ydata().tolist() for line in ax.lines if not line.get_label().startswith("_")}


def add_probabilities(result, k):
    """Return `result` with random p and q over k actions, named a0, a1, ..., in order of increasing probability."""
    game = pm.Game(np.eye(k), np.eye(k), actions=[f"a{a}" for a in range(k)])
    p, q = np.sort(np.random.default_rng(k).dirichlet(np.ones(k), (2, *result.regret.shape)))
    counts = np.zeros((len(p), k), np.int32)
    return dataclasses.replace(result, game=game, action_counts=counts, recorded={"p": p, "q": q})


def test_action_probabilities_draws_one_curve_per_action(result):
    small = add_probabilities(result, 3)
    large = add_probabilities(result, 15)
    combined = pm.to_dataset([small, large])

    def draw_curves(results, **options):
        return get_curves(pm.plots.action_probabilities(results, Figure().subplots(), **options))

    def make_expected(values, actions):
        return {f"a{a}": pytest.approx(values[:, a].tolist()) for a in actions}

    assert (
        draw_curves(small)
        == draw_curves(combined.isel(case=0).transpose())
        == make_expected(small.p.mean(axis=0), range(3))
    )
    assert draw_curves(small, of="q", seed=5) == make_expected(small.q[5], range(3))
    assert draw_curves(large) == make_expected(large.p.mean(axis=0), range(3, 15))  # the likeliest twelve
    assert draw_curves(combined.isel(case=0, action=[9, 2, 1])) == make_expected(small.p.mean(axis=0), [1, 2])
    with pytest.raises(ValueError, match="one entry for each of the 3 actions"):
        draw_curves(dataclasses.replace(small, recorded={"some": small.p[..., 1:]}), of="some")


def test_regret_and_final_regret_label_each_case(ax):
    dataset = pm.load_results(SWEEP)
    dataset["regret"].values += 100 * np.arange(5)[:, None, None]
    names = ["Uniform"] + [f"BOBW-global (c1={c1}, c2={c2})" for c1 in (1, 4) for c2 in (0.1, "theory")]
    pm.plots.regret(dataset, ax)
    assert get_curves(ax) == dict(zip(names, dataset.regret.mean("seed").values.tolist(), strict=True))
    assert ax.get_title() == "Apple tasting, Replay" and ax.get_ylabel() == "regret (mean, 95% CI)"
    assert all(line.get_xdata().tolist() == [1, 10, 50] for line in ax.lines)
    boxes = pm.plots.final_regret(dataset, Figure().subplots())
    ticks = {text.get_position()[1]: text.get_text().replace("\n", " ") for text in boxes.get_yticklabels()}
    means = {ticks[line.get_ydata()[0]]: line.get_xdata()[0] for line in boxes.lines if line.get_marker() == "D"}
    assert means == pytest.approx(dict(zip(names, dataset.regret[..., -1].mean("seed").values, strict=True)))
    assert boxes.get_xlabel() == "regret after 50 rounds"


@pytest.mark.parametrize("statistic, function", [("mean", np.mean), ("median", np.median), ("worst", np.max)])
def test_heat_map_annotates_cells_with_statistic(ax, statistic, function):
    dataset = pm.load_results(SWEEP)
    dataset["regret"].values += 100 * np.arange(5)[:, None, None] + np.arange(6)[:, None] ** 2
    pm.plots.heat_map(dataset, "c2", "c1", ax, statistic=statistic)
    xs, ys = ([text.get_text() for text in side] for side in (ax.get_xticklabels(), ax.get_yticklabels()))
    annotations = {(ys[text.get_position()[1]], xs[text.get_position()[0]]): text.get_text() for text in ax.texts}
    assert annotations == {
        (str(c1), str(c2)): f"{function(dataset.sel(c1=c1, c2=c2).regret.values[0, :, -1]):.3g}"
        for c1 in (1, 4)
        for c2 in (0.1, "theory")
    }
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("c2", "c1")


def test_heat_map_assigns_each_case_to_its_cell(ax):
    dataset = pm.load_results(SWEEP)
    values = pm.plots.heat_map(dataset, "c2", "c1", ax).images[0].get_array()
    assert [text.get_text() for text in ax.get_xticklabels()] == ["0.1", "theory"]
    assert values[0, 1] == dataset.sel(c1=1, c2="theory").regret[0, :, -1].mean()
    assert values[1, 0] == dataset.sel(c1=4, c2=0.1).regret[0, :, -1].mean()


def test_plots_reject_invalid_arguments(result, ax):
    dataset = pm.load_results(SWEEP)
    for draw, message in [
        (lambda: pm.plots.regret(result, ax, confidence=95), "such as 0.95"),
        (lambda: pm.plots.regret(result, ax, labels=["a", "b"]), "list of 1"),
        (lambda: pm.plots.action_probabilities(result, ax, of="q"), "record="),
        (lambda: pm.plots.action_probabilities(result, ax, seed=8), "0 to 7"),
        (lambda: pm.plots.action_probabilities(dataset, ax), "draws one"),
        (lambda: pm.plots.heat_map(dataset, "c3", ax=ax), "Did you mean"),
        (lambda: pm.plots.heat_map(dataset, "c2", "game", ax), "differ in c1"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw()
