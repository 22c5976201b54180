"""The size, fonts, styles, panels and axes of figures."""

import dataclasses
import io
import itertools

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from paths import ROOT
from result_fixtures import APPLES, make_result, make_sweep_dataset
from scipy import stats

import pmjax as pm
from pmjax.learners import LEARNERS
from pmjax.sweeps.experiments import expand_experiments
from pmjax.sweeps.study_file import read_study_file

PRICING = pm.games.dynamic_pricing(3)
LONG_LABEL = r"_a label with $5, $\oops and 100% that goes on for well over a line of one column"


@pytest.fixture(autouse=True)
def use_headless_backend():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def make_axes():
    return Figure().subplots()


def make_result_grid(learners=(pm.BOBW(), pm.RandCBP(), pm.NeighborhoodWatch2())):  # noqa: B008
    games = {APPLES: [0.4, 0.6], PRICING: [0.2, 0.3, 0.5]}
    environments = {
        game: (pm.Stochastic(distribution), pm.Corrupted(distribution, 5), pm.Adaptive())
        for game, distribution in games.items()
    }
    return [
        make_result(learner, game, environment)
        for game in games
        for environment in environments[game]
        for learner in learners
    ]


def get_line_styles(ax):
    return {x.get_label(): (to_hex(x.get_color()), x.get_linestyle(), x.get_marker(), x.get_mfc()) for x in ax.lines}


def get_legend_texts(legend):
    return [text.get_text().replace("\n", " ") for text in legend.get_texts()]


def test_savefig_embeds_truetype_and_preserves_rcparams():
    original_rcparams = matplotlib.rcParams.copy()
    file = io.BytesIO()
    figure = pm.plots.regret(make_result(), slopes=0.5).figure
    figure.savefig(file, format="pdf")
    assert b"/FontFile2" in file.getvalue() and b"/Type3" not in file.getvalue()
    assert dict.__eq__(matplotlib.rcParams, original_rcparams)
    with PdfPages(io.BytesIO()) as pdf:  # it embeds the global font type, so its pages must use that type
        font_types = []
        figure.canvas.mpl_connect("draw_event", lambda _: font_types.append(matplotlib.rcParams["pdf.fonttype"]))
        pdf.savefig(figure)
    assert set(font_types) == {original_rcparams["pdf.fonttype"]}


@pytest.mark.parametrize(
    ("draw", "width"),
    [
        (lambda: pm.plots.regret([make_result(cls()) for cls in LEARNERS.values()]), 3.25),
        (lambda: pm.plots.regret([make_result(), make_result(pm.BOBW())], labels=[LONG_LABEL, "b"], log=True), 3.25),
        (lambda: pm.plots.final_regret([make_result(), make_result(pm.BOBW())], labels=[LONG_LABEL, "b"]), 3.25),
        (lambda: pm.plots.comparison(make_result_grid(), width="column"), 3.25),
        (lambda: pm.plots.comparison(make_result_grid(), Figure(figsize=(3.3, 3))), 3.3),
        (lambda: pm.plots.comparison(make_result_grid(), x="environment"), 6.75),
    ],
)
def test_plots_fit_their_printed_size(draw, width):
    figure = draw().figure
    figure.draw_without_rendering()
    (left, bottom), (right, top) = figure.get_tightbbox().get_points()
    assert (
        figure.get_figwidth() == width and min(left, bottom) >= 0 and right <= width and top <= figure.get_figheight()
    )
    legends = [*figure.legends, *filter(None, (ax.get_legend() for ax in figure.axes))]
    for ax in figure.axes:
        assert {text.get_size() for text in [ax.xaxis.label, *ax.get_xticklabels(), *ax.get_yticklabels()]} == {7, 8}
        assert ax.bbox.height > 0.6 * figure.dpi
        assert not any(legend.get_window_extent().overlaps(ax.xaxis.get_tightbbox()) for legend in legends)


def test_plots_keep_size_of_existing_figure():
    figure = Figure(figsize=(5, 2.5))
    assert pm.plots.comparison(make_result_grid(), figure) is figure and figure.get_size_inches().tolist() == [5, 2.5]
    ax = pm.plots.figure("page", 2).subplots()
    assert pm.plots.regret(make_result_grid(), ax).figure.get_size_inches().tolist() == [6.75, 2]
    with pytest.raises(ValueError, match="keeps its size"):
        pm.plots.regret(make_result(), ax, width="page")


def test_learner_style_is_stable_and_unique():
    class UserDefined(pm.Uniform):
        pass

    results = [make_result(x) for x in (*(cls() for cls in LEARNERS.values()), pm.BOBWGlobal(c2=0.5), UserDefined())]
    all_styles = get_line_styles(pm.plots.regret(results, make_axes()))
    assert len({x[0] for x in all_styles.values()}) == len({x[1:] for x in all_styles.values()}) == len(results)
    assert get_line_styles(pm.plots.regret(pm.to_dataset(results[::-1]), make_axes())) == all_styles
    for subset in results[-2:], results[1::3]:
        assert get_line_styles(pm.plots.regret(subset, make_axes())).items() <= all_styles.items()
    labelled = make_sweep_dataset(
        [make_result(pm.TSPM()), make_result(pm.TSPM(precision=1))], {"learner": "Theirs #7"}, {"learner": "Tuned"}
    )
    labelled_styles = get_line_styles(pm.plots.regret(labelled, make_axes(), styles={"Tuned": {"color": "red"}}))
    assert labelled_styles["Theirs #7"] == all_styles["TSPM"] and labelled_styles["Tuned"][0] == "#ff0000"


def test_hollow_star_marker_is_not_confused_with_filled_star():
    class EpsilonGreedy(pm.Uniform):
        """Its name hashes to a star, which is RandCBP's marker."""

    ax = pm.plots.regret([make_result(EpsilonGreedy()), make_result(pm.RandCBP())], make_axes())
    assert len({line.get_marker() for line in ax.lines}) == 2


def test_grid_styles_go_from_light_to_dark():
    values = [1, 0.01, 10, 0.1, 3]
    ax = pm.plots.regret([make_result(pm.BOBWGlobal(c2=x)) for x in values], make_axes())
    luminances = [np.dot(matplotlib.colors.to_rgb(line.get_color()), [0.3, 0.59, 0.11]) for line in ax.lines]
    assert (np.diff(np.take(luminances, np.argsort(values))) < -0.1).all() and len(
        {x.get_marker() for x in ax.lines}
    ) == 5


def test_legend_collapses_a_hundred_curves():
    values = np.geomspace(0.01, 10, 100)
    results = [make_result(pm.BOBWGlobal(c2=x)) for x in values] + [make_result()]
    ax = pm.plots.regret(
        make_sweep_dataset(results, *({"learner": "bobw_global", "c2": x} for x in values), {}), make_axes()
    )
    assert (
        get_legend_texts(ax.get_legend()) == ["BOBW-global (c2=0.01 to 10, light to dark)", "Uniform"]
        and len(ax.lines) == 101
    )
    assert get_legend_texts(pm.plots.regret(results, make_axes()).get_legend()) == [
        "BOBW-global (100 cases)",
        "Uniform",
    ]
    (ax,) = pm.plots.comparison([make_result(environment=pm.Corrupted([0.4, 0.6], x)) for x in values], Figure()).axes
    assert len(ax.lines) == 100 and get_legend_texts(ax.figure.legends[0]) == ["Uniform (100 cases)"]


def test_legend_is_truncated_after_twenty_learners():
    results = [make_result(type(f"Own{i}", (pm.Uniform,), {})()) for i in range(23)]
    assert get_legend_texts(pm.plots.regret(results, make_axes()).get_legend())[18:] == ["own18", "own19 and 3 more"]


def test_comparison_draws_case_whose_runs_all_fail():
    figure = pm.plots.comparison(dataclasses.replace(make_result(), regret=np.full((6, 3), np.nan)), Figure(), log=True)
    figure.draw_without_rendering()
    assert get_legend_texts(*figure.legends)[0] == "Uniform (6 of 6 runs failed)"


def test_comparison_has_panel_for_each_game_and_environment():
    results = make_result_grid()[:-3]
    figure = pm.plots.comparison([results[i] for i in (0, 9, *range(1, 9), *range(10, 15))], Figure())
    assert get_legend_texts(*figure.legends) == ["BOBW", "RandCBP", "NeighbourhoodWatch2"]
    grid_indices = [(ax.get_subplotspec().rowspan[0], ax.get_subplotspec().colspan[0]) for ax in figure.axes]
    assert grid_indices == list(itertools.product(range(2), range(3)))[:-1]
    assert [ax.get_title() for ax in figure.axes] == ["Stochastic", "Corrupted", "Adaptive", "", ""]
    assert [text.get_text() for ax in figure.axes for text in ax.texts] == [
        "Apple tasting",
        "Dynamic pricing",
    ]
    np.testing.assert_array_equal(
        [x.get_ydata() for ax in figure.axes for x in ax.lines], [result.mean for result in results]
    )
    assert all(ax.get_legend() is None and get_line_styles(ax) == get_line_styles(figure.axes[0]) for ax in figure.axes)


def test_comparison_uses_one_row_for_games_with_one_environment_each():
    results = [
        make_result(),
        make_result(game=PRICING, environment=pm.Adaptive()),
        make_result(game=pm.games.bandit(2), environment=pm.Bernoulli([0, 1])),
    ]
    panels = pm.plots.comparison(results).axes
    titles = [" ".join(ax.get_title().split()) for ax in panels]
    assert titles == ["Apple tasting, Stochastic", "Dynamic pricing, Adaptive", "Bandit, Bernoulli"]
    assert {ax.get_subplotspec().get_geometry()[:2] for ax in panels} == {(1, 3)}


@pytest.mark.slow
def test_comparison_merges_equal_labels_into_one_column(tmp_path):
    environments = {APPLES: pm.Stochastic([0.4, 0.6]), pm.games.bandit(2): pm.Bernoulli([0.4, 0.6])}
    experiments = [
        {"game": game, "learner": "uniform", "environments": [{"name": environment, "label": "stochastic"}, "adaptive"]}
        for game, environment in environments.items()
    ]
    results = pm.sweep({"horizon": 5, "seeds": 2, "block": 2, "experiment": experiments}, tmp_path, progress=False)
    assert [ax.get_title() for ax in pm.plots.comparison(results).axes] == ["Stochastic", "Adaptive", "", ""]


def test_comparison_repeats_learner_without_parameter_in_every_panel():
    learners = [pm.BOBWGlobal(c1=c1, c2=c2) for c1 in (1, 2) for c2 in (0.1, 0.5)] + [pm.CBP()]
    results = list(map(make_result, learners))
    figure = pm.plots.comparison(results, Figure(), rows="c1", columns="c2")
    assert (
        get_legend_texts(*figure.legends) == ["BOBW-global", "CBP"]
        and figure.get_suptitle() == "Apple tasting, Stochastic"
    )
    for ax, result in zip(figure.axes, results[:4], strict=True):
        np.testing.assert_array_equal([line.get_ydata() for line in ax.lines], [result.mean, results[-1].mean])


def test_regret_against_plots_final_regret_by_parameter():
    budgets = [100, 0, 10, 1000]
    results = [make_result(pm.BOBW(), environment=pm.Corrupted([0.4, 0.6], x)) for x in budgets]
    ordered = [results[i] for i in np.argsort(budgets)]
    for source in results, pm.to_dataset(results):
        ax = pm.plots.regret_against(source, "budget", make_axes())
        np.testing.assert_allclose(ax.lines[0].get_data(), [sorted(budgets), [result.mean[-1] for result in ordered]])
        intervals = [stats.t.interval(0.95, 5, result.mean[-1], result.stderr[-1]) for result in ordered]
        np.testing.assert_allclose(np.array(ax.collections[0].get_segments())[..., 1], intervals)
        assert ax.get_xscale() == "symlog" and -10 < ax.get_xlim()[0] < 0
    costs = [make_result(game=pm.games.matching_pennies(x)) for x in (0.3, 0.1)]
    (line,) = pm.plots.regret_against(costs, "cost", make_axes(), values=[0.3, 0.1]).lines
    np.testing.assert_allclose(line.get_data(), [[0.1, 0.3], [costs[1].mean[-1], costs[0].mean[-1]]])
    horizons = [make_result(rounds=(1, t)) for t in (10, 20)]
    assert pm.plots.regret_against(horizons, "horizon", make_axes()).lines[0].get_xdata().tolist() == [10, 20]
    baseline = make_result(pm.CBP())
    ax = pm.plots.regret_against([make_result(pm.BOBWGlobal(c2=x)) for x in (0.3, 1)] + [baseline], "c2", make_axes())
    assert get_legend_texts(ax.get_legend()) == ["BOBW-global", "CBP"] and set(ax.lines[1].get_ydata()) == {
        baseline.mean[-1]
    }


def test_regret_draws_quantile_band_of_recorded_quantity():
    result = make_result(seeds=101)
    other = np.outer(np.random.default_rng(0).permutation(101), [1, 2, 3.0])
    result = dataclasses.replace(result, recorded={"clean_regret": other})
    for source in result, result.to_dataset():
        ax = pm.plots.regret(source, make_axes(), quantity="clean_regret", quantiles=(0.1, 0.8))
        x, y = ax.collections[0].get_paths()[0].vertices.T
        assert ax.lines[0].get_ydata().tolist() == [50, 100, 150] and sorted(set(y[x == 50])) == pytest.approx(
            [30, 240]
        )
    with pytest.raises(ValueError, match="bobw.* no number 'clean_regret'"):
        pm.plots.regret(
            pm.to_dataset([result, make_result(pm.BOBW(), seeds=101)]), make_axes(), quantity="clean_regret"
        )


@pytest.mark.parametrize("mean", [[1, 30, -4000], [-0.5, 1, 50], [0, 0, 0], [0.1, 0, 3]])
def test_log_axes_show_nonpositive_regret(mean):
    result = dataclasses.replace(make_result(), regret=np.tile(np.array(mean, float), (6, 1)))
    ax = pm.plots.regret([result, make_result(pm.BOBW())], make_axes(), log=True)
    assert ax.get_yscale() == "symlog" and ax.get_ylim()[0] <= min(mean) and max(mean) <= ax.get_ylim()[1]
    assert pm.plots.final_regret(result, make_axes(), log=True).get_xlim()[0] <= mean[-1]


def test_lower_bound_is_drawn_for_stochastic_cases():
    constant = 0.2 / stats.entropy([0.4, 0.6], [0.5, 0.5])  # the gap divided by the KL divergence of one taste
    environment = pm.Stochastic(pd.Series({"good": 0.6, "rotten": 0.4})).for_game(APPLES)
    results = [
        make_result(environment=environment),
        make_result(pm.BOBW(), environment=environment),
        make_result(environment=pm.Adaptive()),
    ]
    for source in results, pm.to_dataset(results):
        stochastic, adaptive = pm.plots.comparison(source, Figure(), lower_bound=True).axes
        t, bound = stochastic.lines[2].get_data()
        np.testing.assert_allclose(bound, constant * np.log(t), rtol=1e-4)
        assert (len(stochastic.lines), len(adaptive.lines), t[-1]) == (3, 1, 50)
    ax = pm.plots.regret_against(
        [make_result(rounds=(1, t)) for t in (10, 20)], "horizon", make_axes(), lower_bound=True
    )
    np.testing.assert_allclose(ax.lines[1].get_ydata(), constant * np.log([10, 20]), rtol=1e-4)
    with pytest.warns(RuntimeWarning, match="tie"):
        pm.plots.regret([results[0], make_result(environment=pm.Stochastic([0.5, 0.5]))], make_axes(), lower_bound=True)
    arms = make_result(game=pm.games.bandit(60), environment=pm.Bernoulli(np.linspace(0.1, 0.9, 60)))
    assert pm.plots.regret(arms, make_axes()).get_title() == "Bandit, Bernoulli"
    with pytest.raises(ValueError, match="needs a game with tables"):
        pm.plots.regret(arms, make_axes(), lower_bound=True)


@pytest.mark.manual
@pytest.mark.parametrize("figure_path", sorted((ROOT / "docs").glob("*.png")), ids=lambda path: path.stem)
def test_each_documented_figure_has_a_study_or_an_example(figure_path):
    is_saved_by_example = any(f'savefig("{figure_path.name}"' in page.read_text() for page in ROOT.glob("docs/*.md"))
    assert is_saved_by_example or pm.plan_sweep(ROOT / "docs/studies" / f"{figure_path.stem}.toml").units_left > 0


@pytest.mark.manual
@pytest.mark.parametrize("study", sorted(ROOT.glob("docs/studies/*.toml")), ids=lambda path: path.stem)
def test_each_documented_study_can_be_read(study):
    assert expand_experiments(read_study_file(study), study.parent)
