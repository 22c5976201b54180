"""`table` and `compare` with aggregate_over="game"."""

import io

import numpy as np
import pandas as pd
import pytest
from paths import DATA
from result_fixtures import make_indexed_game, make_result_with_regret
from scipy import stats

import pmjax as pm

LEARNERS = pm.BOBW(), pm.CBP(), pm.Uniform()
GAMES = [make_indexed_game(index) for index in range(6)]
# Normalised regret [learners, games, runs]: CBP is about as good as BOBW, and Uniform is worse.
SCORES = np.random.default_rng(0).normal(size=(3, 6, 8)) + np.arange(6)[:, None] + [[[0]], [[0.3]], [[5]]]


def make_study(scores=SCORES, unit=1.0, offset=0.0, horizon=50):
    """Return results in which every game has its own distribution."""
    return [
        make_result_with_regret(
            runs * unit**index * (1 + index),
            learner,
            make_indexed_game(index, unit**index, offset),
            pm.Stochastic([index / 10, 1 - index / 10]),
            horizon,
        )
        for learner, games in zip(LEARNERS, scores, strict=True)
        for index, runs in enumerate(games)
    ]


def get_numbers(table):
    return np.array([[[cell.mean, *cell.interval] for cell in row[:2]] for row in table.cells])


def test_table_has_mean_and_iqm_of_normalized_regret():
    table = pm.table(make_study(), aggregate_over="game")
    assert table.rows == [("Stochastic", name) for name in ("BOBW", "CBP", "Uniform")]
    expected = [[scores.mean(), stats.trim_mean(scores, 0.25, axis=None)] for scores in SCORES]
    np.testing.assert_allclose(get_numbers(table)[..., 0], expected)
    assert [row[0].mark for row in table.cells] == ["best", "tied", ""]
    assert "over 6 games of 8 runs" in table.note
    csv = pd.read_csv(io.StringIO(table.to_csv()))
    np.testing.assert_allclose(csv[["Mean: estimate", "Mean: low", "Mean: high"]], get_numbers(table)[:, 0], atol=0.06)
    estimate, low, high = csv.loc[0, ["Mean: estimate", "Mean: low", "Mean: high"]]
    assert f"* {estimate} [{low}, {high}]" in table.to_text()
    assert rf"$\mathbf{{{estimate}}}\ [{low}, {high}]$" in table.to_latex()


def test_table_is_invariant_to_units_offsets_order_and_storage():
    expected = get_numbers(pm.table(make_study(), aggregate_over="game"))
    rescaled = make_study(unit=3.0, offset=np.array([-40, 7]))
    for results in rescaled, pm.to_dataset(rescaled[5::-1] + rescaled[6:]):
        np.testing.assert_allclose(get_numbers(pm.table(results, aggregate_over="game")), expected)


def test_table_uses_games_that_every_learner_played():
    results = make_study()[2:]
    table = pm.table(results, aggregate_over="game")
    np.testing.assert_allclose(get_numbers(table)[:, 0, 0], SCORES[:, 2:].mean(axis=(1, 2)))
    assert "over 4 games" in table.note and "BOBW lacks 2 games" in table.note
    comparison = pm.compare(results, "uniform", aggregate_over="game").set_index("learner")
    assert comparison.games.to_dict() == {"bobw": 4, "cbp": 6}
    assert comparison.difference["bobw"] == pytest.approx((SCORES[0] - SCORES[2])[2:].mean())
    with pytest.raises(pm.InputError, match="No game was played by every learner"):
        pm.table(results[:6], aggregate_over="game")


def test_table_reports_failed_runs():
    scores = SCORES.copy()
    scores[0, 0, 0] = np.inf
    expected_iqm = stats.trim_mean(scores[0], 0.25, axis=None)
    scores[0, 0, 0] = np.nan
    scores[2] = np.nan
    table = pm.table(make_study(scores), aggregate_over="game")
    assert np.isnan(table.cells[0][0].mean) and table.cells[0][1].mean == pytest.approx(expected_iqm)
    assert table.to_text().count("failed") == 3 and "1 of BOBW, 48 of Uniform" in table.note
    comparison = pm.compare(make_study(scores), "cbp", aggregate_over="game")
    assert comparison.difference.isna().all() and comparison.probability_of_improvement[1] == 0


def test_table_separates_horizons():
    table = pm.table(make_study() + make_study(2 * SCORES, horizon=200), aggregate_over="game")
    assert table.rows[::3] == [("Stochastic", "T = 50", "BOBW"), ("Stochastic", "T = 200", "BOBW")]
    np.testing.assert_allclose(get_numbers(table)[3:], 2 * get_numbers(table)[:3])


def test_table_matches_several_environments_of_one_class_across_games():
    results = [
        make_result_with_regret(np.full(2, number * (1.0 + index)), pm.BOBW(), game, pm.Stochastic([x, 1 - x]))
        for index, game in enumerate(GAMES)
        for number, x in enumerate([0.5, index / 100, 1 - index / 100])
    ]
    table = pm.table(results, aggregate_over="game")
    assert [row[0] for row in table.rows] == ["Stochastic (uniform)", "Stochastic ([#2])", "Stochastic ([#3])"]
    np.testing.assert_allclose(get_numbers(table)[:, 0, 0], [0, 1, 2])


def test_compare_pairs_games_and_runs():
    scores = np.array([SCORES[0], SCORES[0] + 0.25, SCORES[2]])
    results = make_study(scores)
    shifted, uniform = pm.compare(results, "bobw", aggregate_over="game").itertuples()
    assert [shifted.low, shifted.high, shifted.iqm_low, shifted.iqm_high] == pytest.approx([0.25] * 4)
    assert (shifted.environment, shifted.games, shifted.seeds, shifted.paired) == ("Stochastic", 6, 8, True)
    probability = np.mean(scores[1][:, :, None] < scores[0][:, None, :])
    assert shifted.probability_of_improvement == pytest.approx(probability)
    assert 0 <= shifted.probability_low < probability < shifted.probability_high <= 1
    assert uniform.low < (scores[2] - scores[0]).mean() < uniform.high and uniform.p_holm < 0.001
    cells = pm.table(results, baseline="bobw", aggregate_over="game").cells[1]
    assert (cells[0].interval, cells[1].value) == ((uniform.low, uniform.high), uniform.p_holm)
    assert (cells[2].mean, cells[3].mean) == (uniform.iqm_difference, uniform.probability_of_improvement)


@pytest.mark.parametrize(
    ("game", "environment", "scale"),
    [
        (pm.games.bandit(20), pm.Bernoulli(np.linspace(0.1, 0.9, 20)), 1),
        (pm.games.linear_bandit([[3, 0], [-1, 1]]), pm.Linear([0.1, 0.2]), 4),
        (pm.Game([[2, 5], [2, 5]], [[0, 0], [0, 1]]), pm.Stochastic([0.5, 0.5]), 1),
    ],
)
def test_table_normalizes_every_kind_of_game(game, environment, scale):
    result = make_result_with_regret(np.array([-8.0]), pm.Uniform(), game, environment)
    assert pm.table(result, aggregate_over="game").cells[0][0].mean == -8 / scale


def test_table_aggregates_released_sweep():
    results = pm.load_results(DATA / "sweep-v1")
    scale = np.ptp(pm.games.apple_tasting().loss, axis=0).max()
    means = get_numbers(pm.table(results, aggregate_over="game"))[:, 0, 0]
    np.testing.assert_allclose(means, results.regret[..., -1].mean("seed") / scale, rtol=1e-6)


def test_table_rejects_invalid_aggregation_options():
    with pytest.raises(pm.InputError, match="must be 'game'"):
        pm.table(make_study(), aggregate_over="games")
    with pytest.raises(pm.InputError, match="or with aggregate_over"):
        pm.table(make_study(), aggregate_over="game", error="std")
