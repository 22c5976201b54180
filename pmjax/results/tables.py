"""The tables of a paper: learners against games and environments, and differences from a baseline."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from pmjax.results.aggregate_tables import tabulate_pooled_differences, tabulate_pooled_statistics
from pmjax.results.aggregation import check_aggregate_over, collect_normalized_samples, format_quantity, is_regret
from pmjax.results.captions import format_count, format_count_range, format_percent
from pmjax.results.cases import Results
from pmjax.results.comparisons import adjust_holm, check_confidence, compare_samples, compute_margin, run_t_test
from pmjax.results.display_names import get_paper_name
from pmjax.results.result import compute_standard_error
from pmjax.results.samples import Sample, Scenario, collect_samples, group_by_scenario
from pmjax.results.skipped import read_skipped
from pmjax.results.table_cells import Cell, Estimate, Interval, PValue
from pmjax.results.typesetting import Label, Table
from pmjax.util.display import format_list
from pmjax.util.errors import InputError
from pmjax.util.names import check_names

_MAX_NUMERIC_COLUMNS = 4  # as many as fit on a page beside the names


def table(
    results: Results,
    quantity: str = "regret",
    *,
    baseline: str | None = None,
    round: int | None = None,
    error: str = "stderr",
    confidence: float = 0.95,
    learners: str | None = None,
    aggregate_over: str | None = None,
) -> Table:
    """Return a table of learners against games and environments: mean ± error, rounded to the error's precision.

    In each game and environment the lowest regret is marked as best. Another is marked as tied if a paired t-test
    with Holm's correction is possible and finds no significant difference.

    The error is rounded to one digit, or to two if it starts with 1 or 2, and the mean to the same decimal place, as in
    2663 ± 12 and 2660 ± 40. A case that was not run is blank, and one with a failed run says "failed". Each point of a
    learner's grid counts as a learner. Each point of a game's or an environment's grid is a column, and so is each
    horizon. With `per_run` values, the mean and its error are over the instances too.

    With `aggregate_over`, these rules also apply, here and in `compare` and the plots:

    - The largest gap of a game of arms or a linear game is the largest difference per unit of one parameter. Quantities
      other than regrets are not normalised.
    - Only the games that every learner has played are included, or with a `baseline` those that the two share.
    - A failed run makes the mean "failed", and ranks last in the other statistics.
    - Environments are matched across games by their label, or by their class and grid point. Several of one class are
      matched by the numbers in which they differ, and otherwise by their order.
    - A learner whose arguments differ by game counts as several learners, unless it has one label.
    - Each of 2,000 seeded resamples draws games, and run indices that apply to every game, because cases with one
      `seed` share their random bits. All learners get the same resamples, so differences are paired. With one game,
      only the runs are resampled.
    - The percentile interval is centred on the estimate and widened by Student's t for the number of games. It is
      conservative if the games differ little, because the noise of the runs then enters both resampling steps.

    >>> import pmjax as pm
    >>> game, environment = pm.games.apple_tasting(), pm.Stochastic([0.4, 0.6])
    >>> runs = [pm.simulate(game, x, environment, horizon=1000, seeds=8) for x in (pm.BOBWGlobal(), pm.Uniform())]
    >>> print(table(runs).to_latex())  # doctest: +ELLIPSIS
    % Regret after 1,000 rounds: mean and standard error of 8 runs. ...
    BOBW-global & $\\mathbf{...} \\pm ...$ \\\\
    Uniform & ...

    Args:
        quantity: "regret", something recorded such as "realized_regret", or a total. Only regrets are marked.
        baseline: a learner's name. The table then has the rows of `compare`: differences, intervals and p-values.
        round: the checkpoint; by default the last.
        error: "stderr", "interval" for half of Student's interval, or "std" for the runs' standard deviation.
        confidence: of the intervals and the tests.
        learners: "rows" or "columns". By default rows, unless that takes over four columns and "columns" takes fewer.
        aggregate_over: "game" for one summary of all games in each environment: the mean and the interquartile mean,
            with bootstrap intervals over games and runs. Regret is divided by each game's largest gap between two
            actions' losses. With a `baseline`, the table also has the probability of improvement. `error` and
            `learners` apply neither to this table nor to one with a `baseline`.
    """
    check_names("error", [error], ["stderr", "interval", "std"])
    if learners is not None:
        check_names("value of learners:", [learners], ["rows", "columns"])
    check_confidence(confidence)
    check_aggregate_over(aggregate_over)
    is_aggregated = aggregate_over is not None
    if (baseline is not None or is_aggregated) and (error != "stderr" or learners is not None):
        raise InputError(
            "The options error and learners do not apply to differences from a baseline, or with aggregate_over. "
            "Omit them."
        )
    samples = (collect_normalized_samples if is_aggregated else collect_samples)(results, quantity, round)
    subject = format_quantity(quantity, is_aggregated).capitalize()
    rounds = {sample.scenario.round for sample in samples}
    if len(rounds) == 1:
        subject += f" after {rounds.pop():,} rounds"
    if baseline is not None:
        tabulate_differences = tabulate_pooled_differences if is_aggregated else _tabulate_differences
        output = tabulate_differences(samples, subject, baseline, confidence)
    elif is_aggregated:
        output = tabulate_pooled_statistics(samples, subject, is_regret(quantity), confidence)
    else:
        output = _tabulate_means(samples, subject, is_regret(quantity), error, confidence, learners)
    return replace(output, note=output.note + _format_skipped_cases(results))


def _format_skipped_cases(results: Results) -> str:
    skipped = read_skipped(results)
    if not skipped:
        return ""
    learners = format_list(list(dict.fromkeys(get_paper_name("learner", case["learner"]) for case in skipped)))
    return f" The study skipped {format_count(len(skipped), 'unsupported case')} of {learners}."


def _tabulate_means(
    samples: list[Sample], subject: str, is_ranked: bool, error: str, confidence: float, learner_axis: str | None
) -> Table:
    groups = group_by_scenario(samples)
    learners = list(dict.fromkeys(sample.learner for sample in samples))
    cells: dict[tuple[str, Scenario], Cell] = {}
    for scenario, group in groups.items():
        marks = _mark_best_and_tied(group, confidence) if is_ranked else {}
        for sample in group:
            run_count = len(sample.values)
            stderr = float(compute_standard_error(sample.values))
            margin = compute_margin(stderr, run_count - 1, confidence)
            width = {"stderr": stderr, "std": stderr * math.sqrt(run_count), "interval": margin}[error]
            cells[sample.learner, scenario] = Estimate(
                float(sample.values.mean()), width, marks.get(sample.learner, "")
            )

    interval = f"{format_percent(confidence)} interval"
    error_name = {"stderr": "standard error", "std": "standard deviation", "interval": interval}[error]
    note = f"{subject}: mean and {error_name} of {format_count_range([len(x.values) for x in samples], 'run')}."
    tie = f"not significantly more, by a t-test at {format_percent(1 - confidence)} with Holm's correction."
    labels, titles = _label_scenarios(groups)
    learner_labels: list[Label] = [(learner,) for learner in learners]
    is_too_wide = len(groups) > max(_MAX_NUMERIC_COLUMNS, len(learners))
    if learner_axis == "columns" or (learner_axis is None and is_too_wide):
        body = [[cells.get((learner, scenario)) for learner in learners] for scenario in groups]
        return Table(titles, list(labels.values()), learner_labels, body, note, tie)
    body = [[cells.get((learner, scenario)) for scenario in groups] for learner in learners]
    return Table(("Learner",), learner_labels, list(labels.values()), body, note, tie)


def _mark_best_and_tied(samples: list[Sample], confidence: float) -> dict[str, str]:
    """Return "best" or "tied" for those learners of one scenario that have a mark."""
    candidates = [sample for sample in samples if np.isfinite(sample.values).all()]
    if len(samples) < 2 or not candidates:
        return {}
    best = min(candidates, key=lambda sample: sample.values.mean())
    others = [sample for sample in candidates if sample is not best]
    p_values = adjust_holm([run_t_test(sample, best, confidence).p_value for sample in others])
    # A p-value of NaN means that no test was possible, which is no evidence of a tie.
    tied = {sample.learner: "tied" for sample, p in zip(others, p_values, strict=True) if p > 1 - confidence}
    return tied | {sample.learner: "best" for sample in candidates if sample.values.mean() == best.values.mean()}


def _tabulate_differences(samples: list[Sample], subject: str, baseline: str, confidence: float) -> Table:
    comparisons = compare_samples(samples, baseline, confidence)
    labels, titles = _label_scenarios(dict.fromkeys(x.sample.scenario for x in comparisons))
    body: list[list[Cell]] = [
        [Estimate(test.difference, test.stderr), Interval(test.low, test.high, test.stderr), PValue(p_holm)]
        for _, _, test, p_holm in comparisons
    ]
    columns: list[Label] = [("Difference",), (f"{format_percent(confidence)} interval",), ("Holm's p",)]
    runs = format_count_range([x.test.seeds for x in comparisons], "run")
    if all(x.test.paired for x in comparisons):
        runs += ", paired"
    else:
        columns.append(("Test",))
        for row, comparison in zip(body, comparisons, strict=True):
            row.append("paired" if comparison.test.paired else "Welch")
    baselines = " or ".join(dict.fromkeys(x.baseline.learner for x in comparisons))
    test_count = sum(math.isfinite(x.p_holm) for x in comparisons)
    note = (
        f"{subject}, less that of {baselines}: mean and standard error of {runs}. "
        f"The p-values are corrected for {format_count(test_count, 'comparison')}."
    )
    rows = [(*labels[x.sample.scenario], x.sample.learner) for x in comparisons]
    return Table((*titles, "Learner"), rows, columns, body, note)


def _label_scenarios(scenarios: Collection[Scenario]) -> tuple[dict[Scenario, Label], Label]:
    """Return each scenario's label, which includes its rounds only if those differ, and the titles of its levels."""
    level_count = 3 if len({x.round for x in scenarios}) > 1 else 2
    labels = {x: (x.game, x.environment, f"T = {x.round:,}")[:level_count] for x in scenarios}
    return labels, ("Game", "Environment", "Rounds")[:level_count]
