"""The statistics over games and runs, and the coverage of their intervals."""

import numpy as np
import pytest
from scipy import stats

from pmjax.results.bootstrap import (
    _GAME_SEED,
    _RUN_SEED,
    _draw_weights,
    resample_improvement,
    resample_iqm,
    resample_mean,
    summarize_probability,
    summarize_replicates,
)


def materialize_resample(games, index):
    """Return the runs of each game in replicate `index`, with every game and run repeated as often as it was drawn."""

    def get_counts(size, seed):
        return np.rint(size * _draw_weights(size, seed)[:, index]).astype(int)

    game_indices = np.repeat(np.arange(len(games)), get_counts(len(games), _GAME_SEED))
    return [np.repeat(games[i], get_counts(len(games[i]), _RUN_SEED)) for i in game_indices]


@pytest.mark.parametrize("index", [0, 1, 2, 2000])
def test_replicates_match_scipy_on_explicit_resamples(index):
    rng = np.random.default_rng(0)
    run_counts = [4, 12, 4, 6, 12]
    baseline_counts = [3, 12, 5, 6, 1]
    games, baseline_games = ([rng.integers(-3, 9, n) / 2 for n in counts] for counts in (run_counts, baseline_counts))
    values = np.concatenate(games)
    resample = materialize_resample(games, index)
    assert resample_mean(values, run_counts)[index] == pytest.approx(np.mean(list(map(np.mean, resample))))
    equally_weighted = np.concatenate([np.repeat(runs, 12 // len(runs)) for runs in resample])
    assert resample_iqm(values, run_counts)[index] == pytest.approx(stats.trim_mean(equally_weighted, 0.25))
    pairs = zip(resample, materialize_resample(baseline_games, index), strict=True)
    expected = np.mean([stats.mannwhitneyu(y, x).statistic / (len(x) * len(y)) for x, y in pairs])
    actual = resample_improvement(values, run_counts, np.concatenate(baseline_games), baseline_counts)
    assert actual[index] == pytest.approx(expected)


def test_probability_interval_is_clopper_pearson_if_learner_always_wins():
    run_counts = [2] * 6
    replicates = resample_improvement(np.zeros(12), run_counts, np.ones(12), run_counts)
    estimate = summarize_probability(replicates, run_counts, 0.95)
    assert (estimate.low, estimate.high) == pytest.approx(stats.binomtest(6, 6).proportion_ci(0.95))


def test_failed_runs_rank_last():
    values = np.array([1, np.nan, 3, 2])
    assert np.isnan(resample_mean(values, [4])[0])
    assert resample_iqm(values, [4])[0] == 2.5
    assert resample_iqm(np.array([1, np.nan, np.nan, 2]), [4])[0] == np.inf
    assert resample_improvement(values, [4], np.array([9, np.nan]), [2])[0] == (3 + 3 + 0.5) / 8


@pytest.mark.parametrize(
    ("game_count", "run_effect_std"),
    [(4, 0), pytest.param(20, 0, marks=pytest.mark.slow), pytest.param(20, 1, marks=pytest.mark.slow)],
)
def test_intervals_cover_known_values(game_count, run_effect_std):
    """Normal game effects, noise, and run effects that all games share: the mean and the IQM are 0 by symmetry."""
    rng = np.random.default_rng(0)
    run_counts = [8] * game_count
    # The baseline is higher by 0.5 + N(0, 1) in each game, so baseline - learner is normal.
    probability = stats.norm.cdf(0.5 / np.sqrt(1 + 2 + 2 * run_effect_std**2))
    is_covered = []
    for _ in range(200):
        game_effects = rng.normal(size=(game_count, 1))
        noise = rng.normal(size=(2, game_count, 8)) + run_effect_std * rng.normal(size=(2, 1, 8))
        values = (game_effects + noise[0]).ravel()
        baseline = (game_effects + rng.normal(0.5, 1, (game_count, 1)) + noise[1]).ravel()
        replicates = [
            resample_mean(values, run_counts),
            resample_iqm(values, run_counts),
            resample_improvement(values, run_counts, baseline, run_counts) - probability,
        ]
        estimate = summarize_replicates(np.transpose(replicates), run_counts, 0.9)
        is_covered.append((estimate.low <= 0) & (estimate.high >= 0))
    coverage = np.mean(is_covered, axis=0)
    assert (coverage >= 0.85).all() and (coverage <= 0.98).all(), coverage
