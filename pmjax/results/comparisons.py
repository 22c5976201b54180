"""Paired and unpaired t-tests of the differences between learners."""

import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from pmjax.results.aggregation import PooledSample, check_aggregate_over, collect_normalized_samples, get_game_key
from pmjax.results.bootstrap import (
    BootstrapEstimate,
    compute_p_value,
    resample_improvement,
    resample_iqm,
    resample_mean,
    summarize_probability,
    summarize_replicates,
)
from pmjax.results.cases import Results, group_by
from pmjax.results.result import compute_standard_error
from pmjax.results.samples import Sample, collect_samples, group_by_scenario
from pmjax.util.display import format_list
from pmjax.util.errors import InputError
from pmjax.util.validation import check_number


class MeanDifference(NamedTuple):
    """The difference of two means, with its confidence interval and two-sided test. The fields are `compare`'s."""

    seeds: int
    paired: bool
    difference: float
    stderr: float
    low: float
    high: float
    p_value: float


class Comparison(NamedTuple):
    sample: Sample
    baseline: Sample
    test: MeanDifference
    p_holm: float


class PooledComparison(NamedTuple):
    """A learner against the baseline on the games that both have played: differences, and P(learner < baseline)."""

    sample: PooledSample
    baseline: PooledSample
    mean: BootstrapEstimate
    iqm: BootstrapEstimate
    improvement: BootstrapEstimate
    p_value: float


def compare(
    results: Results,
    baseline: str,
    quantity: str = "regret",
    *,
    round: int | None = None,
    confidence: float = 0.95,
    aggregate_over: str | None = None,
) -> pd.DataFrame:
    """Return each learner's regret minus the `baseline` learner's in the same game and environment, with t-tests.

    Learners with one `seed` face the same outcomes, so the differences are taken run by run. Runs with different seeds
    get Welch's interval instead, and a warning. If only the numbers of runs differ, the runs that both have are paired.
    A game and environment in which the baseline has no runs are omitted, with a warning. The tests assume that the mean
    difference is normal, which is inaccurate if a few rare runs make up much of it.

    >>> import pmjax as pm
    >>> game, environment = pm.games.apple_tasting(), pm.Stochastic([0.4, 0.6])
    >>> runs = [pm.simulate(game, x, environment, horizon=1000, seeds=8) for x in (pm.BOBWGlobal(), pm.Uniform())]
    >>> row = compare(runs, baseline="uniform").iloc[0]
    >>> row.learner, bool(row.paired), bool(row.low < row.difference < row.high)
    ('bobw_global', True, True)

    Args:
        baseline: a learner's name or label, as `summary` or `table` gives it. For one point of a grid, add its
            values, as in "bobw_global(c2=0.5)" or "bobw_global:c2=0.5".
        quantity: what to compare: "regret", something recorded such as "realized_regret", or a total.
        round: the checkpoint; by default the last.
        confidence: of each interval, taken alone.
        aggregate_over: "game" for one row for each learner and environment, over the games that the learner and the
            baseline have both played. Regret is then divided by each game's largest gap between two actions' losses.

    Returns:
        A row for each case but the baseline's: its coordinates; `baseline`, `round`, `seeds` and `paired`; the mean
        `difference`, its `stderr`, and Student's interval from `low` to `high`; the two-sided `p_value`, and `p_holm`,
        which Holm's method corrects for the number of rows. The numbers are NaN where a run has failed, and the
        tests are NaN where there is only one run.

        With `aggregate_over`, the errors and intervals are from a bootstrap over games and runs. The rows also have
        the number of `games`; `iqm_difference`, between the interquartile means, with `iqm_low` and `iqm_high`; and
        `probability_of_improvement`, that a run has less regret than a run of the baseline in the same game, with
        `probability_low` and `probability_high`. A tie counts as half. That interval also allows for kinds of games
        that the study did not draw, so winning in all of 6 games gives [0.54, 1]. The p-values are those of a t-test
        with the bootstrap's standard error. `table` describes the bootstrap.
    """
    check_aggregate_over(aggregate_over)
    check_confidence(confidence)
    if aggregate_over is None:
        comparisons = compare_samples(collect_samples(results, quantity, round), baseline, confidence)
        statistics = pd.DataFrame(
            {"baseline": x.baseline.learner, "round": x.sample.scenario.round, **x.test._asdict(), "p_holm": x.p_holm}
            for x in comparisons
        )
        coordinates = pd.DataFrame([x.sample.case.coordinates for x in comparisons])
    else:
        pooled = compare_across_games(collect_normalized_samples(results, quantity, round), baseline, confidence)
        p_values = adjust_holm([x.p_value for x in pooled])
        statistics = pd.DataFrame(map(_tabulate_pooled_comparison, pooled, p_values, strict=True))
        coordinates = pd.DataFrame([_get_pooled_coordinates(x.sample) for x in pooled])
    return pd.concat([coordinates.rename(columns={x: f"{x}_parameter" for x in statistics}), statistics], axis=1)


def compare_across_games(samples: list[Sample], baseline: str, confidence: float) -> list[PooledComparison]:
    """Return the comparison of each learner with the one named `baseline`, in each environment and at each round."""

    def get_row_key(pair: tuple[Sample, Sample]) -> tuple[object, ...]:
        return pair[0].scenario.environment, pair[0].scenario.round, pair[0].learner, pair[1].learner

    rows = group_by(_pair_with_baseline(samples, baseline), get_row_key)
    comparisons = []
    for scenario_rows in group_by(rows, lambda pairs: get_row_key(pairs[0])[:2]):
        for pairs in scenario_rows:
            pairs.sort(key=lambda pair: get_game_key(pair[0].case, pair[0].display_name))
            learner_samples, baseline_samples = map(list, zip(*pairs, strict=True))
            comparisons.append(
                _compare_pools(PooledSample(learner_samples), PooledSample(baseline_samples), confidence)
            )
    return comparisons


def _compare_pools(sample: PooledSample, baseline: PooledSample, confidence: float) -> PooledComparison:
    run_counts = np.minimum(sample.run_counts, baseline.run_counts).tolist()
    runs = sample.values, sample.run_counts
    baseline_runs = baseline.values, baseline.run_counts
    mean = summarize_replicates(resample_mean(*runs) - resample_mean(*baseline_runs), run_counts, confidence)
    with np.errstate(invalid="ignore"):  # both interquartile means are infinite if many runs have failed
        iqm = summarize_replicates(resample_iqm(*runs) - resample_iqm(*baseline_runs), run_counts, confidence)
    improvement = summarize_probability(resample_improvement(*runs, *baseline_runs), run_counts, confidence)
    return PooledComparison(sample, baseline, mean, iqm, improvement, compute_p_value(mean, run_counts))


def _tabulate_pooled_comparison(comparison: PooledComparison, p_holm: float) -> dict[str, object]:
    sample, baseline, mean, iqm, improvement, p_value = comparison
    pairs = zip(sample.samples, baseline.samples, strict=True)
    return {
        "baseline": baseline.samples[0].learner,
        "round": sample.samples[0].scenario.round,
        "games": len(sample.samples),
        "seeds": min(sample.run_counts + baseline.run_counts),
        "paired": all(_find_paired_runs(*pair) for pair in pairs),
        "difference": float(mean.value),
        "stderr": float(mean.stderr),
        "low": float(mean.low),
        "high": float(mean.high),
        "p_value": p_value,
        "p_holm": p_holm,
        "iqm_difference": float(iqm.value),
        "iqm_low": float(iqm.low),
        "iqm_high": float(iqm.high),
        "probability_of_improvement": float(improvement.value),
        "probability_low": float(improvement.low),
        "probability_high": float(improvement.high),
    }


def _get_pooled_coordinates(pool: PooledSample) -> dict[str, object]:
    """Return the coordinates other than the game's. One that differs by game is replaced by its display name."""
    first = pool.samples[0]
    coordinates = {}
    for name, value in first.case.coordinates.items():
        if name not in first.display_name.get_coordinate_names("game"):
            is_shared = all(sample.case.coordinates.get(name) == value for sample in pool.samples)
            coordinates[name] = value if is_shared else first.display_name.format_value(name)
    return coordinates


def _pair_with_baseline(samples: list[Sample], baseline: str) -> list[tuple[Sample, Sample]]:
    """Return each other learner's sample with that of the learner named `baseline` in the same scenario."""
    groups = group_by_scenario(samples)
    pairs = []
    skipped = []
    for scenario, group in groups.items():
        baselines = _find_baselines(baseline, group)
        if not baselines:
            skipped.append(f"({scenario.game}, {scenario.environment}, round {scenario.round:,})")
            continue
        baseline_names = [x.learner for x in baselines]
        if len({str(x.case.spec.seed) for x in baselines}) < len(baselines):
            raise InputError(
                f"The baseline {baseline!r} could be {format_list(list(map(repr, baseline_names)))}. Pass one of those."
            )
        for sample in group:
            if sample.learner not in baseline_names:
                pairs.append((sample, next((x for x in baselines if _find_paired_runs(sample, x)), baselines[0])))
    if len(skipped) == len(groups):
        learners = format_list(list(dict.fromkeys(repr(x.learner) for x in samples)))
        raise InputError(f"The baseline {baseline!r:.60} is not among the learners. Pass one of: {learners}.")
    if not pairs:
        raise InputError(f"No other learner has the game, the environment and the rounds of {baseline!r}.")
    if skipped:
        warnings.warn(f"{baseline!r} has no runs in these, which are omitted: {format_list(skipped, 4)}.", stacklevel=4)
    return pairs


def compare_samples(samples: list[Sample], baseline: str, confidence: float) -> list[Comparison]:
    """Return the comparison of each sample with that of the learner named `baseline` in the same scenario."""
    pairs = _pair_with_baseline(samples, baseline)
    tests = [run_t_test(*pair, confidence) for pair in pairs]
    adjusted_p_values = adjust_holm([test.p_value for test in tests]).tolist()
    comparisons = [Comparison(*pair, test, p) for pair, test, p in zip(pairs, tests, adjusted_p_values, strict=True)]
    unpaired = list(dict.fromkeys(x.sample.learner for x in comparisons if not x.test.paired))
    if unpaired:
        warnings.warn(
            f"The runs of {format_list(unpaired)} are not paired with the baseline's, so they get Welch's interval, "
            "which is usually wider. To pair them, give every learner the same seed.",
            stacklevel=3,
        )
    return comparisons


def run_t_test(sample: Sample, baseline: Sample, confidence: float) -> MeanDifference:
    """Test `sample` against `baseline`: paired over the runs that they share, or by Welch's test if they share none."""
    paired_runs = _find_paired_runs(sample, baseline)
    # SciPy warns of samples that are constant or have one run. The first is handled below, and the second gives NaN.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        if paired_runs:
            differences = sample.values[paired_runs[0]] - baseline.values[paired_runs[1]]
            test = stats.ttest_1samp(differences, 0)
            run_count = len(differences)
            difference = float(differences.mean())
            stderr = float(compute_standard_error(differences))
        else:
            test = stats.ttest_ind(sample.values, baseline.values, equal_var=False)
            run_count = min(len(sample.values), len(baseline.values))
            difference = float(sample.values.mean() - baseline.values.mean())
            stderr = float(np.hypot(compute_standard_error(sample.values), compute_standard_error(baseline.values)))
    margin = 0.0 if stderr == 0 else compute_margin(stderr, test.df, confidence)
    p_value = float(difference == 0) if stderr == 0 else np.nan if np.isnan(stderr) else float(test.pvalue)
    return MeanDifference(
        run_count, bool(paired_runs), difference, stderr, difference - margin, difference + margin, p_value
    )


def adjust_holm(p_values: Sequence[float]) -> np.ndarray:
    """Return Holm's adjusted p-values, which bound the family-wise error rate. NaN entries do not count as tests.

    With the m tests sorted by p, adjusted_(i) = min(1, max_{j ≤ i} (m - j + 1) p_(j)) (Holm, 1979).
    """
    adjusted = np.array(p_values, float)
    order = np.argsort(adjusted)[: np.isfinite(adjusted).sum()]
    scaled = adjusted[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return adjusted


def compute_margin(stderr: float, degrees_of_freedom: float, confidence: float) -> float:
    """Return half the width of Student's confidence interval."""
    return float(stderr * stats.t.ppf((1 + confidence) / 2, degrees_of_freedom))


def check_confidence(confidence: float) -> None:
    check_number("confidence", confidence, 0, 0.999999, strict=True)


def _find_baselines(baseline: object, samples: list[Sample]) -> list[Sample]:
    """Return the samples whose learner is named `baseline`: exactly, or else with its grid point, or else without."""
    requested = _tokenize_name(baseline) if isinstance(baseline, str) else []
    for list_names in _list_full_names, _list_short_names:
        matches = [x for x in samples if x.learner == baseline]
        matches = matches or [x for x in samples if requested and requested in map(_tokenize_name, list_names(x))]
        if matches:
            return matches
    return []


def _list_full_names(sample: Sample) -> list[str]:
    coordinates = sample.case.coordinates
    parameters = [f"{name}={coordinates[name]}" for name in sample.display_name.get_coordinate_names("learner")[1:]]
    return [" ".join([coordinates["learner"], *parameters]), sample.learner]


def _list_short_names(sample: Sample) -> list[str]:
    learner = sample.case.spec.learner
    return [learner.name, learner.type_name, sample.display_name.names["learner"]]


def _tokenize_name(name: str) -> list[str]:
    """Return the same tokens for `bobw(c1=2.0)`, `bobw (c1=2)` and `bobw:c1=2`."""
    return [re.sub(r"(=-?\d+)\.0$", r"\1", token.replace("'", "")) for token in re.findall(r"[^\s(),:]+", name)]


def _find_paired_runs(sample: Sample, other: Sample) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the indices, in each sample, of the runs that drew the same random bits for their outcomes."""
    seed = sample.case.spec.seed
    runs = sample.case.runs
    if seed != other.case.spec.seed:
        return None
    if np.array_equal(runs, other.case.runs):
        return np.arange(len(runs)), np.arange(len(runs))
    if isinstance(seed, list):  # the labels of pooled runs do not identify their seed
        return None
    _, indices, other_indices = np.intersect1d(runs, other.case.runs, return_indices=True)
    return (indices, other_indices) if len(indices) > 1 else None
