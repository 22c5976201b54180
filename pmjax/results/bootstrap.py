"""Statistics over games and runs, with bootstrap intervals.

The statistics are those of Agarwal et al., Deep Reinforcement Learning at the Edge of the Statistical Precipice,
NeurIPS 2021. Each takes `values`, the runs of all games concatenated, and `run_counts`, the number of runs of each
game. Every game has the same weight. Each returns *replicates*: entry 0 is the statistic of the data, and the others
are those of `RESAMPLE_COUNT` resamples.

A resample draws games, and independently run indices, which apply to every game. Cases with one `seed` share their
random bits run by run, so runs are crossed with games and not nested in them. This is the pigeonhole bootstrap (Owen,
Annals of Applied Statistics, 2007). The draws depend only on `run_counts`, so the replicates of two learners are
paired, and their difference is the replicates of the difference.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

RESAMPLE_COUNT = 2000

_GAME_SEED = 0
_RUN_SEED = 1
_CHUNK_ENTRIES = 2**17  # of a matrix of weights, so that it stays in the processor's cache


class BootstrapEstimate(NamedTuple):
    """A statistic with its standard error and confidence interval. The fields have the shape of one replicate."""

    value: np.ndarray
    stderr: np.ndarray
    low: np.ndarray
    high: np.ndarray


def resample_mean(values: np.ndarray, run_counts: Sequence[int]) -> np.ndarray:
    """Return the replicates [1 + resamples, ...] of the mean over games of each game's mean of `values` [runs, ...]."""
    counts = np.asarray(run_counts)
    columns = values.reshape(len(values), -1).T
    game_weights = _draw_weights(len(counts), _GAME_SEED)
    replicates = np.zeros((1 + RESAMPLE_COUNT, len(columns)))
    for run_count in set(run_counts):
        run_weights = _draw_weights(run_count, _RUN_SEED)
        selected_game_weights = game_weights[counts == run_count]
        matrices = columns[:, np.repeat(counts == run_count, counts)].reshape(len(columns), -1, run_count)
        for index, matrix in enumerate(matrices):  # [games, runs]
            replicates[:, index] += np.einsum("rb,rb->b", matrix.T @ selected_game_weights, run_weights)
    return replicates.reshape(-1, *values.shape[1:])


def resample_iqm(values: np.ndarray, run_counts: Sequence[int]) -> np.ndarray:
    """Return the replicates [1 + resamples] of the interquartile mean of `values` [runs].

    IQM = 2 ∫ Q(u) du over 1/4 ≤ u ≤ 3/4, where Q is the quantile function of all runs. NaN ranks above every number,
    and a replicate whose middle half includes a NaN is infinite.
    """
    order = np.argsort(values)[: np.isfinite(values).sum()]
    distinct_counts, count_indices = np.unique(run_counts, return_inverse=True)
    game_weights = _draw_weights(len(run_counts), _GAME_SEED)
    run_weights = np.concatenate([_draw_weights(int(count), _RUN_SEED) for count in distinct_counts])
    first_rows = np.cumsum(distinct_counts) - distinct_counts
    game_rows = np.repeat(np.arange(len(run_counts)), run_counts)[order]
    run_rows = np.concatenate([first_rows[i] + np.arange(distinct_counts[i]) for i in count_indices])[order]

    # Summation by parts, with F the distribution function: IQM = x_1 + Σ_i (x_{i+1} - x_i) clip(3/2 - 2 F(x_i), 0, 1).
    sorted_values = values[order]
    increments = np.diff(sorted_values)
    replicates = np.full(1 + RESAMPLE_COUNT, np.inf)
    if not len(order):
        return replicates
    chunk_size = max(16, _CHUNK_ENTRIES // len(order))
    for start in range(0, len(replicates), chunk_size):
        chunk = slice(start, start + chunk_size)
        cdf = np.cumsum(game_weights[game_rows, chunk] * run_weights[run_rows, chunk], axis=0)
        is_finite = cdf[-1] > 0.75 - 1e-9
        fraction_above = np.clip(1.5 - 2 * cdf[:-1], 0, 1)
        replicates[chunk] = np.where(is_finite, sorted_values[0] + increments @ fraction_above, np.inf)
    return replicates


def resample_improvement(
    values: np.ndarray, run_counts: Sequence[int], baseline_values: np.ndarray, baseline_run_counts: Sequence[int]
) -> np.ndarray:
    """Return the replicates [1 + resamples] of the probability of improvement over a baseline on the same games.

    It is the mean over games of P(X < Y) + P(X = Y)/2, where X is any run of `values` and Y any run of
    `baseline_values` in that game: the Mann-Whitney statistic. NaN ranks above every number.
    """
    game_weights = _draw_weights(len(run_counts), _GAME_SEED)
    games = np.split(values, np.cumsum(run_counts)[:-1])
    baseline_games = np.split(baseline_values, np.cumsum(baseline_run_counts)[:-1])
    replicates = np.zeros(1 + RESAMPLE_COUNT)
    for game_weight, runs, baseline_runs in zip(game_weights, games, baseline_games, strict=True):
        order = np.argsort(runs)
        cdf = np.zeros((len(runs) + 1, 1 + RESAMPLE_COUNT))
        np.cumsum(_draw_weights(len(runs), _RUN_SEED)[order], axis=0, out=cdf[1:])
        below = cdf[np.searchsorted(runs[order], baseline_runs, "left")]
        at_most = cdf[np.searchsorted(runs[order], baseline_runs, "right")]
        baseline_weights = _draw_weights(len(baseline_runs), _RUN_SEED)
        replicates += game_weight * np.einsum("rb,rb->b", below + at_most, baseline_weights) / 2
    return replicates


def summarize_replicates(
    replicates: np.ndarray,
    run_counts: Sequence[int],
    confidence: float,
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> BootstrapEstimate:
    """Return the statistic, its standard error, and its percentile interval clipped to `bounds`.

    The percentiles are measured from the median of the resamples, which removes their bias: repeating a run biases the
    probability of improvement of paired learners. The interval would be too narrow for a small sample size n, so both
    sides are multiplied by sqrt(n / (n - 1)) t_{n-1} / z, which gives Student's interval for normal data. It is NaN if
    n is 1.
    """
    value = replicates[0]
    resamples = replicates[1:]
    degrees_of_freedom = _count_degrees_of_freedom(run_counts)
    variance_factor = 1 + 1 / degrees_of_freedom if degrees_of_freedom else math.nan
    upper_level = (1 + confidence) / 2
    with np.errstate(invalid="ignore"):  # infinite replicates, or a `confidence` of 0
        stderr = np.sqrt(variance_factor * resamples.var(axis=0))
        width_factor = np.sqrt(variance_factor) * stdtrit(degrees_of_freedom, upper_level) / ndtri(upper_level)
        levels = [1 - upper_level, 0.5, upper_level]
        lower, median, upper = np.quantile(resamples, levels, axis=0, method="inverted_cdf")
        low = np.clip(value - width_factor * (median - lower), *bounds)
        high = np.clip(value + width_factor * (upper - median), *bounds)
    return BootstrapEstimate(np.clip(value, *bounds), stderr, low, high)


def summarize_probability(replicates: np.ndarray, run_counts: Sequence[int], confidence: float) -> BootstrapEstimate:
    """Return `summarize_replicates` of a probability, with an interval that allows for games that were not drawn.

    If one learner wins in all n games, so it does in every resample. Yet a share 1 - (α/2)^(1/n) of all games could
    go the other way: the Clopper-Pearson bound for no event in n trials. The interval covers at least that change.
    """
    estimate = summarize_replicates(replicates, run_counts, confidence, (0, 1))
    sample_size = _count_degrees_of_freedom(run_counts) + 1
    unobserved_share = 1 - ((1 - confidence) / 2) ** (1 / sample_size)
    low = np.minimum(estimate.low, estimate.value * (1 - unobserved_share))
    high = np.maximum(estimate.high, estimate.value + (1 - estimate.value) * unobserved_share)
    return estimate._replace(low=low, high=high)


def compute_p_value(difference: BootstrapEstimate, run_counts: Sequence[int]) -> float:
    """Return the two-sided p-value of a t-test that `difference` is 0, with the bootstrap's standard error."""
    if difference.stderr == 0:
        return float(difference.value == 0)
    return float(2 * stdtr(_count_degrees_of_freedom(run_counts), -abs(difference.value) / difference.stderr))


def _count_degrees_of_freedom(run_counts: Sequence[int]) -> int:
    """Return n - 1, where the sample size n is the number of games, or the number of runs of a single game."""
    return (len(run_counts) if len(run_counts) > 1 else run_counts[0]) - 1


@lru_cache(maxsize=4)
def _draw_weights(size: int, seed: int) -> np.ndarray:
    """Return the weights [size, 1 + resamples] of `size` items: uniform, then their frequencies in each resample."""
    counts = np.random.default_rng([seed, size]).multinomial(size, np.full(size, 1 / size), RESAMPLE_COUNT)
    return np.ascontiguousarray(np.vstack([np.ones(size), counts]).T) / size
