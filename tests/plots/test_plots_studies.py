"""Figures of whole studies: many games, several experiments, many learners and per-run values."""

import colorsys
import dataclasses
import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from result_fixtures import APPLES, make_indexed_game, make_result, make_result_with_regret, make_sweep_dataset

import pmjax as pm
from pmjax.learners import LEARNERS
from pmjax.plots.plotted_cases import collect_plotted_cases
from pmjax.plots.series import build_series, select_legend_coordinates

SCORES = np.random.default_rng(0).normal(size=(2, 5, 4))  # normalised regret [learners, games, runs]


@pytest.fixture(autouse=True)
def use_headless_backend():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def make_axes():
    return Figure().subplots()


def make_study(scores=SCORES, budget=1):
    return [
        make_result_with_regret(
            runs * (1 + index), learner, make_indexed_game(index), pm.Corrupted([index / 99, 1 - index / 99], budget)
        )
        for learner, games in zip((pm.BOBW(), pm.CBP()), scores, strict=True)
        for index, runs in enumerate(games)
    ]


def test_aggregated_regret_matches_table():
    results = make_study()[1:]
    ax = pm.plots.regret(results, make_axes(), aggregate_over="game")
    assert ax.get_title() == "4 games of 5 that every learner played, Corrupted"
    assert "normalised regret" in ax.get_ylabel()
    cells = pm.table(results, aggregate_over="game").cells
    for line, band, scores, (cell, _) in zip(ax.lines, ax.collections, SCORES, cells, strict=True):
        np.testing.assert_allclose(line.get_ydata(), scores[1:].mean() * np.array([0.1, 1]))
        x, y = band.get_paths()[0].vertices.T
        assert (y[x == 50].min(), y[x == 50].max()) == pytest.approx(cell.interval)


def test_every_plot_aggregates_over_games():
    results = make_study() + make_study(SCORES + 1, budget=2)
    expected = SCORES.mean(axis=(1, 2))[:, None] + [0, 1]
    ax = pm.plots.regret_against(results, "budget", make_axes(), aggregate_over="game")
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], expected)
    ax = pm.plots.heat_map(results, "budget", "learner", make_axes(), aggregate_over="game")
    np.testing.assert_allclose(ax.images[0].get_array(), expected)
    ax = pm.plots.final_regret(results, make_axes(), aggregate_over="game")
    np.testing.assert_allclose([x.get_xdata()[0] for x in ax.lines if x.get_marker() == "D"], expected.T.ravel())
    figure = pm.plots.comparison(results, Figure(), aggregate_over="game")
    assert [ax.get_title() for ax in figure.axes] == ["Corrupted (budget=1)", "Corrupted (budget=2)"]
    for options, message in ({"rows": "game"}, "cannot be an axis"), ({"lower_bound": True}, "belongs to one game"):
        with pytest.raises(pm.InputError, match=message):
            pm.plots.comparison(results, aggregate_over="game", **options)


def test_aggregation_keeps_game_parameter_on_x_axis():
    points = [{"game": "random", "size": index // 3, "game_seed": index % 3} for index in range(5)]
    results = make_sweep_dataset(make_study()[:5], *points)
    (line,) = pm.plots.regret_against(results, "size", make_axes(), aggregate_over="game").lines
    np.testing.assert_allclose(line.get_data(), [[0, 1], [SCORES[0, :3].mean(), SCORES[0, 3:].mean()]])


def test_performance_profile_is_distribution_function_with_failed_runs_last():
    scores = SCORES.copy()
    scores[1, 0, :2] = np.nan
    (ax,) = pm.plots.performance_profile(make_study(scores), Figure()).axes
    assert ax.lines[1].get_label() == "CBP (2 of 20 runs failed)"
    for line, learner_scores in zip(ax.lines, scores, strict=True):
        thresholds, fractions = np.array(line.get_data())[:, 1::2]
        assert (thresholds[0], thresholds[-1]) == pytest.approx((np.nanmin(learner_scores), np.nanmax(scores)))
        np.testing.assert_allclose(fractions, [np.mean(learner_scores <= x + 1e-9) for x in thresholds])
    assert ax.get_xlim()[0] < np.nanmin(scores) < 0


def test_regret_against_groups_runs_by_per_run_value():
    c2 = np.array([1, 0.1, 1, 0.1, 3, 3])
    distributions = np.array([[0.2, 0.8]] * 3 + [[0.7, 0.3]] * 3)
    result = make_result(pm.BOBWGlobal(c2=pm.per_run(c2)), environment=pm.Stochastic(pm.per_run(distributions)))
    result = dataclasses.replace(result, per_run={"c2": c2, "distribution": distributions})
    final = result.regret[:, -1]
    for results in [result, make_result(pm.CBP())], pm.to_dataset([result, make_result(pm.CBP())]):
        line, horizontal_line = pm.plots.regret_against(results, "c2", make_axes()).lines
        assert (line.get_label().split(",")[0], horizontal_line.get_label().split(",")[0]) == ("BOBW-global", "CBP")
        np.testing.assert_allclose(line.get_data(), [[0.1, 1, 3], [final[c2 == x].mean() for x in (0.1, 1, 3)]])
    (line,) = pm.plots.regret_against(result, "distribution[1]", make_axes()).lines
    np.testing.assert_allclose(line.get_data(), [[0.3, 0.8], [final[3:].mean(), final[:3].mean()]])
    for x in "distribution", "distribution[2]", "distribution[-1]":
        with pytest.raises(pm.InputError, match=r"example, 'distribution\[0\]'"):
            pm.plots.regret_against(result, x, make_axes())


def test_regret_against_bins_continuous_per_run_value():
    budgets = np.random.default_rng(0).permutation(25) + 1.0
    result = make_result_with_regret(2 * budgets, pm.BOBW(), APPLES, pm.Corrupted([0.4, 0.6], pm.per_run(budgets)))
    ax = pm.plots.regret_against(dataclasses.replace(result, per_run={"budget": budgets}), "budget", make_axes())
    np.testing.assert_allclose(ax.lines[0].get_data(), np.outer([1, 2], [3, 8, 13, 18, 23]))
    points = np.concatenate([collection.get_offsets() for collection in ax.collections[1:]])
    assert sorted(points.tolist()) == [[x, 2 * x] for x in range(1, 26)]


@pytest.mark.parametrize("has_second_environment", [False, True])
def test_comparison_joins_game_sizes_with_uniform_distribution(has_second_environment):
    results = []
    points = []
    for k in 3, 4, 5:
        for distribution in [np.full(k, 1 / k), np.eye(k)[0]][: 1 + has_second_environment]:
            results.append(make_result(game=pm.games.dynamic_pricing(k), environment=pm.Stochastic(distribution)))
            points.append({"game": "dynamic_pricing", "k": k})
    axes = pm.plots.comparison(make_sweep_dataset(results, *points), Figure(), x="k").axes
    assert [ax.lines[0].get_xdata().tolist() for ax in axes] == [[3, 4, 5]] * (1 + has_second_environment)


def test_comparison_packs_panels_of_unrelated_experiments():
    results = [make_result(game=make_indexed_game(index)) for index in range(4)]
    results += [make_result(game=results[0].game, environment=pm.Corrupted([0.4, 0.6], x)) for x in (1, 2, 3)]
    axes = pm.plots.comparison(results).axes
    assert axes[0].get_subplotspec().get_geometry()[:2] == (2, 4)
    assert axes[1].get_title().split() == ["game", "0,", "Corrupted", "(budget=1)"]


@pytest.mark.parametrize("aggregate_over", [None, "game"])
def test_selected_horizon_is_in_title_and_keeps_default_styles(aggregate_over):
    results = [make_result(learner, rounds=(1, t)) for learner in (pm.BOBW(), pm.CBP()) for t in (10, 20)]
    selected = pm.plots.regret(pm.to_dataset(results).sel(horizon=20), make_axes(), aggregate_over=aggregate_over)
    expected = pm.plots.regret(results[1::2], make_axes(), aggregate_over=aggregate_over)
    assert [line.get_label() for line in selected.lines] == ["BOBW", "CBP"]
    assert [line.get_color() for line in selected.lines] == [line.get_color() for line in expected.lines]
    assert "horizon=20" in selected.get_title()


def test_comparison_has_panel_for_each_horizon():
    results = [make_result(learner, rounds=(1, t)) for learner in (pm.BOBW(), pm.CBP()) for t in (10, 20)]
    for plot in pm.plots.comparison, pm.plots.performance_profile:
        axes = plot(results, Figure()).axes
        assert [ax.get_title() for ax in axes] == ["horizon=10", "horizon=20"]
        assert [[line.get_label() for line in ax.lines] for ax in axes] == [["BOBW", "CBP"]] * 2


@pytest.mark.slow
def test_figures_of_fifty_games_have_bounded_height():
    results = make_study(np.ones((2, 50, 2)))
    for plot in pm.plots.comparison, pm.plots.final_regret:
        with pytest.warns(UserWarning, match="aggregate_over='game'"):
            assert plot(results).figure.get_figheight() < 13
    assert pm.plots.comparison(results, rows="game").get_figheight() < 14


def test_curves_of_similar_colour_have_different_dashes():
    rng = np.random.default_rng(0)
    learners = [cls() for cls in LEARNERS.values()] + [pm.BOBWLocal(c1=x) for x in (1, 2, 3)]
    learners += [type(f"UserDefined{index}", (pm.Uniform,), {})() for index in range(6)]
    results = list(map(make_result, learners))
    figures = [[results[i] for i in rng.choice(len(results), size, replace=False)] for size in [6, 8, 10] * 20]
    environments = pm.Stochastic([0.4, 0.6]), pm.Corrupted([0.4, 0.6], 1), pm.Adaptive()
    figures.append([make_result(x, environment=y) for x in (pm.BOBWLocal(), pm.RandCBP()) for y in environments])
    figures.append([make_result(pm.BOBWLocal(c1=x)) for x in range(1, 11)])
    for figure_results in figures:
        items = collect_plotted_cases(figure_results)
        styles = [series.style for series in build_series(items, select_legend_coordinates([items], []))]
        assert len({(style["marker"], style.get("mfc")) for style in styles}) == len(figure_results)
        for first, second in itertools.combinations(styles, 2):
            if first["linestyle"] == second["linestyle"]:
                colors = np.array([to_rgb(first["color"]), to_rgb(second["color"])])
                hues = [colorsys.rgb_to_hsv(*color)[0] for color in colors]
                assert np.linalg.norm(colors[0] - colors[1]) > 0.25 or 0.12 < abs(hues[0] - hues[1]) < 0.88
