"""The tables of `aggregate_over="game"`: a row for each environment and learner, over all games."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from pmjax.results.aggregation import PooledSample, get_game_key, select_shared_games
from pmjax.results.bootstrap import (
    BootstrapEstimate,
    compute_p_value,
    resample_iqm,
    resample_mean,
    summarize_replicates,
)
from pmjax.results.captions import format_count, format_count_range, format_percent
from pmjax.results.cases import group_by
from pmjax.results.comparisons import adjust_holm, compare_across_games
from pmjax.results.samples import Sample
from pmjax.results.table_cells import Cell, Estimate, PValue
from pmjax.results.typesetting import Label, Table
from pmjax.util.display import format_list


def tabulate_pooled_statistics(samples: list[Sample], subject: str, is_ranked: bool, confidence: float) -> Table:
    """Return each learner's mean and interquartile mean, on the games that all learners played in its environment."""
    pools: list[PooledSample] = []
    body: list[list[Cell]] = []
    missing_counts: dict[str, list[int]] = {}
    for group in group_by(samples, lambda sample: (sample.scenario.environment, sample.scenario.round)):
        games = select_shared_games(group, lambda x: x.learner, lambda x: get_game_key(x.case, x.display_name))
        group_pools = list(map(PooledSample, games.items.values()))
        columns = []
        for resample in resample_mean, resample_iqm:
            replicates = [resample(pool.values, pool.run_counts) for pool in group_pools]
            marks = _mark_best_and_tied(group_pools, replicates, confidence) if is_ranked else {}
            estimates = [
                summarize_replicates(x, pool.run_counts, confidence)
                for x, pool in zip(replicates, group_pools, strict=True)
            ]
            columns.append([_make_cell(estimate, marks.get(i, "")) for i, estimate in enumerate(estimates)])
        pools += group_pools
        body += [[mean, iqm] for mean, iqm in zip(*columns, strict=True)]
        for learner, count in games.missing_counts.items():
            if count:
                missing_counts.setdefault(learner, []).append(count)

    note = f"{subject}: mean and interquartile mean (IQM) {_format_sample_size(pools, confidence)}."
    note += _format_missing_games(missing_counts) + _format_failures(pools)
    tie = f"not significantly more, by a paired test at {format_percent(1 - confidence)} with Holm's correction."
    return _build_table(pools, ["Mean", "IQM"], body, note, tie)


def tabulate_pooled_differences(samples: list[Sample], subject: str, baseline: str, confidence: float) -> Table:
    """Return each learner's differences from `baseline`, and its probability of improvement, on their shared games."""
    comparisons = compare_across_games(samples, baseline, confidence)
    p_values = adjust_holm([x.p_value for x in comparisons])
    body: list[list[Cell]] = [
        [_make_cell(x.mean), PValue(p_holm), _make_cell(x.iqm), _make_cell(x.improvement)]
        for x, p_holm in zip(comparisons, p_values, strict=True)
    ]
    pools = [x.sample for x in comparisons]
    baselines = " or ".join(dict.fromkeys(x.baseline.samples[0].learner for x in comparisons))
    note = (
        f"{subject}, less that of {baselines}: differences of the mean and the interquartile mean (IQM) "
        f"{_format_sample_size(pools, confidence)}. P(improvement) is the probability that a run has a lower value "
        "than a run of the baseline in the same game. The p-values are those of the means, corrected for "
        f"{format_count(sum(map(math.isfinite, p_values)), 'comparison')}."
    )
    note += _format_failures([*pools, *(x.baseline for x in comparisons)])
    return _build_table(pools, ["Mean", "Holm's p", "IQM", "P(improvement)"], body, note)


def _mark_best_and_tied(pools: list[PooledSample], replicates: list[np.ndarray], confidence: float) -> dict[int, str]:
    """Return "best" or "tied" by index, for those `pools` of one environment that have a mark."""
    candidates = [i for i, x in enumerate(replicates) if np.isfinite(x[0])]
    if len(pools) < 2 or not candidates:
        return {}
    best = min(candidates, key=lambda i: replicates[i][0])
    others = [i for i in candidates if i != best]
    p_values = []
    for i in others:
        with np.errstate(invalid="ignore"):  # both interquartile means are infinite if many runs have failed
            difference = summarize_replicates(replicates[i] - replicates[best], pools[i].run_counts, confidence)
        p_values.append(compute_p_value(difference, pools[i].run_counts))
    tied = {i: "tied" for i, p in zip(others, adjust_holm(p_values), strict=True) if p > 1 - confidence}
    return tied | {i: "best" for i in candidates if replicates[i][0] == replicates[best][0]}


def _make_cell(estimate: BootstrapEstimate, mark: str = "") -> Estimate:
    error = (float(estimate.high) - float(estimate.low)) / 4  # about one standard error, for the rounding
    return Estimate(float(estimate.value), error, mark, (float(estimate.low), float(estimate.high)))


def _build_table(
    pools: list[PooledSample], names: list[str], body: list[list[Cell]], note: str, tie: str = ""
) -> Table:
    """Return a table with a row for each of `pools`. It shows their rounds and numbers of games if those differ."""
    first_samples = [pool.samples[0] for pool in pools]
    has_several_rounds = len({sample.scenario.round for sample in first_samples}) > 1
    rows: list[Label] = []
    for sample in first_samples:
        rounds = [f"T = {sample.scenario.round:,}"] if has_several_rounds else []
        rows.append((sample.scenario.environment, *rounds, sample.learner))
    titles = ("Environment", "Rounds", "Learner") if has_several_rounds else ("Environment", "Learner")
    if len({len(pool.samples) for pool in pools}) > 1:
        names = [*names, "Games"]
        body = [[*cells, str(len(pool.samples))] for cells, pool in zip(body, pools, strict=True)]
    return Table(titles, rows, [(name,) for name in names], body, note, tie)


def _format_sample_size(pools: Sequence[PooledSample], confidence: float) -> str:
    games = format_count_range([len(pool.samples) for pool in pools], "game")
    runs = format_count_range([count for pool in pools for count in pool.run_counts], "run")
    return f"over {games} of {runs}, with {format_percent(confidence)} bootstrap intervals"


def _format_missing_games(missing_counts: Mapping[str, list[int]]) -> str:
    if not missing_counts:
        return ""
    learners = [f"{learner} lacks {format_count_range(counts, 'game')}" for learner, counts in missing_counts.items()]
    return f" Only the games that every learner played are included: {format_list(learners)}."


def _format_failures(pools: Sequence[PooledSample]) -> str:
    samples = {(sample.learner, sample.scenario): sample for pool in pools for sample in pool.samples}
    failed_counts: Counter[str] = Counter()
    for sample in samples.values():
        failed_counts[sample.learner] += int(np.isnan(sample.values).sum())
    learners = [f"{count:,} of {learner}" for learner, count in failed_counts.items() if count]
    return f" Failed runs have no mean, and otherwise rank last: {format_list(learners)}." if learners else ""
