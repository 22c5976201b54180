"""The commands and their options. Each command imports its dependencies when it runs, so that `--help` is fast."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import pmjax
from pmjax.util.errors import InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

_COMPONENT_SYNTAX = "NAME[:KEY=VALUE,...]"

GameArgument = Annotated[
    str,
    Argument(metavar="GAME", help="A TOML, JSON, CSV or .xlsx file, or a catalogue name such as dynamic_pricing:k=5."),
]
ResultsArgument = Annotated[
    Path, Argument(metavar="DIR", help="The output directory of a run or a sweep, or a .nc file.")
]
FeedbackOption = Annotated[Path | None, Option(metavar="FILE", help="The feedback matrix, if GAME holds only losses.")]
TableLabelsOption = Annotated[
    str | None,
    Option(metavar="header|index|both|none", help="The labels in GAME's table. Needed if they could be losses."),
]
JsonOption = Annotated[bool, Option("--json", help="Print only JSON.")]
WhereOption = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=VALUE",
        help="Select cases, as in learner=bobw, budget=100 or experiment=2. Cases without that parameter are kept. "
        "Repeatable.",
    ),
]
AggregateOption = Annotated[
    str | None, Option(metavar="game", help="Summarise all games in one: normalised regret, with bootstrap intervals.")
]
PartialOption = Annotated[bool, Option("--partial", help="Use the finished cases of an unfinished sweep.")]
QuietOption = Annotated[bool, Option("--quiet", help="Do not show progress.")]
OverwriteOption = Annotated[
    bool, Option("--overwrite", help="Replace FILE even if pmjax did not write it, or it was modified since.")
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"pmjax {pmjax.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Analyse partial monitoring games, and simulate learners on them.

    Tables and JSON go to standard output, and progress and messages to standard error. A character that the output's
    encoding lacks is printed as an escape sequence.

    The exit status is 0 for success, 2 for invalid input (including a ValueError from your own code), and 130 after
    Ctrl-C. It is 1 if some runs failed numerically, if the disk, the memory or the cluster failed, or after a
    traceback. A traceback that ends inside pmjax is a bug in pmjax. Warnings do not change the status.
    """


@app.command("analyze")
def analyze_game(
    game_text: GameArgument,
    feedback: FeedbackOption = None,
    table_labels: TableLabelsOption = None,
    as_json: JsonOption = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Plot the geometry to a PNG, PDF or SVG file.")] = None,
    overwrite: OverwriteOption = False,
    distribution: Annotated[
        str | None, Option(metavar="P,P,...", help="Also compute the lower bound on regret under this distribution.")
    ] = None,
) -> None:
    """Classify a game, and explain its class."""
    from pmjax.cli.analysis import print_analysis
    from pmjax.cli.components import parse_game

    print_analysis(parse_game(game_text, feedback, table_labels), distribution, as_json, plot, overwrite)


@app.command("run")
def run_learners(
    game_text: GameArgument,
    learner: Annotated[
        list[str] | None,
        Option(metavar=_COMPONENT_SYNTAX, help="Such as bobw_global:c2=0.5 or mymod:Mine. Repeatable. Default: bobw."),
    ] = None,
    distribution: Annotated[
        str | None, Option(metavar="P,P,...", help="The outcome distribution: 0.4,0.6 or 1/3,2/3 or uniform.")
    ] = None,
    means: Annotated[
        str | None, Option(metavar="P,P,...|FILE", help="The mean loss of each of a bandit's Bernoulli arms.")
    ] = None,
    theta: Annotated[str | None, Option(metavar="X,X,...|FILE", help="A linear game's parameters.")] = None,
    environment_text: Annotated[
        str | None,
        Option(
            "--environment",
            metavar=_COMPONENT_SYNTAX,
            help="stochastic (the default), corrupted:budget=100, switching, adaptive or contextual.",
        ),
    ] = None,
    outcomes: Annotated[
        Path | None, Option(metavar="FILE", help="Replay a CSV, .xlsx or .npy log of outcomes.")
    ] = None,
    column: Annotated[str | None, Option(metavar="NAME", help="The log's column: a header or an index.")] = None,
    first_index: Annotated[int | None, Option(metavar="0|1", help="The first outcome's index in the log.")] = None,
    columns: Annotated[
        str | None, Option(metavar="NAME,...", help="The log's column for each arm, such as a,b,c or 'arm*'.")
    ] = None,
    header: Annotated[
        bool | None, Option(help="Whether the first row of the log is a header. Needed if it could also be data.")
    ] = None,
    rewards: Annotated[
        bool | None, Option(help="Whether the log holds rewards, such as clicks, instead of losses.")
    ] = None,
    contexts: Annotated[
        str | None, Option(metavar="NAME,...", help="The log's columns of contexts, such as age,income or 'x*'.")
    ] = None,
    contexts_file: Annotated[Path | None, Option(metavar="FILE", help="Read the contexts from this file.")] = None,
    contexts_header: Annotated[bool | None, Option(help="Like --header, for --contexts-file.")] = None,
    feedback: FeedbackOption = None,
    table_labels: TableLabelsOption = None,
    horizon: Annotated[
        str | None, Option(metavar="N", help="The number of rounds. Default: 10000, or the length of the log.")
    ] = None,
    seeds: Annotated[
        str | None, Option(metavar="N", help="The number of runs. Default: 256, or the rows of a .npy log.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The seed of all the runs.")] = 0,
    checkpoints: Annotated[
        str | None, Option(metavar="N|all|T,T,...", help="The rounds to record: N log-spaced ones, all, or a list.")
    ] = None,
    record: Annotated[
        list[str] | None, Option(metavar="NAME", help="Also record action, p, dynamic_regret or another. Repeatable.")
    ] = None,
    engine: Annotated[
        str | None, Option(metavar="NAME", help="lanes or kernel. Default: chosen for the device.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write result.nc and regret.png to DIR.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier run in DIR, never a sweep.")] = False,
    as_json: JsonOption = False,
    quiet: QuietOption = False,
) -> None:
    """Simulate learners on a game, and print their regret.

    All learners face the same outcomes. Every learner and the output directory are validated before the first round.
    The table has the mean final regret, its standard error, and the median, 95% quantile and worst of the runs. The
    columns failed and inexact_rounds appear if they are not all zero. --json prints a list of objects with the keys
    learner, regret and stderr, and null for an undefined number.

    In NAME:KEY=VALUE, a value is a number, a fraction, a word, true, false, none, or a list, whose outer brackets are
    optional. The values of means, theta, weights, features and adjacency may name a table or a .npy file. NAME may be
    module:Class, where the module is in the working directory or on sys.path and may be dotted. That name may also
    denote an object, or a function that returns one. A module in the working directory must import the modules next to
    it at its top level, not inside functions.

    A count may be written 100000, 1e5, 100_000 or 100,000. A comma before three digits separates either thousands or
    the entries of a list, and a value that is valid both ways is rejected: write 1500 or [1,500] for checkpoints and
    lengths. --checkpoints 10,100 is a list. 100.000 is rejected, because it could mean 100.

    A distribution may be written 0.2,0.8 or "0.2 0.8" or 1/5,4/5 or 20%,80% or uniform, but not as weights such as
    20,80. One such as 0.33,0.33,0.33 is divided by its sum if rounding to two or more decimal places, or truncation to
    three or more, explains the difference from 1. So 0.3,0.3,0.3 and 0.45,0.54 are rejected.
    """
    from pmjax.cli.components import parse_environment, parse_game
    from pmjax.cli.simulation import prepare_simulations, run_simulations
    from pmjax.util.progress import show_spinner

    game = parse_game(game_text, feedback, table_labels)
    environment_options = {
        "distribution": distribution,
        "means": means,
        "theta": theta,
        "file": outcomes,
        "column": column,
        "first_index": first_index,
        "columns": columns,
        "header": header,
        "rewards": rewards,
        "contexts": contexts,
        "contexts_file": contexts_file,
        "contexts_header": contexts_header,
    }
    environment = parse_environment(game, environment_text, environment_options)
    with show_spinner("preparing", not quiet):
        simulations = prepare_simulations(
            game, learner or ["bobw"], environment, horizon, seeds, seed, checkpoints, record or [], engine
        )
    run_simulations(simulations, out, overwrite, as_json, progress=not quiet)


@app.command("sweep")
def run_sweep(
    study: Annotated[Path, Argument(metavar="STUDY.toml", help="The games, learners, environments and grids.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="The output directory. Required unless --dry-run.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Validate the study and list the remaining work.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Delete the results of any other study in DIR.")] = False,
    save_every: Annotated[float, Option(metavar="SECONDS", help="The interval between saves of partial work.")] = 30,
    quiet: QuietOption = False,
) -> None:
    """Run a study. The same command resumes or extends it.

    Like pmjax run, it locks the output directory with the file .pmjax.lock. On a file system without flock, a killed
    command can leave a stale lock, and the error message then names the file to delete.
    """
    from pmjax.cli import reports

    if dry_run:
        print(pmjax.plan_sweep(study, out, scheduler=scheduler, overwrite=overwrite))
        return
    if out is None:
        raise InputError("A sweep needs an output directory. Give --out DIR.")
    logging.getLogger("distributed.utils").disabled = True  # it adds tracebacks to the error about a lost scheduler
    with reports.ignore_failed_runs_warning():
        results = pmjax.sweep(
            study, out, scheduler=scheduler, overwrite=overwrite, save_every=save_every, progress=not quiet
        )
    reports.report_sweep(results, out)


@app.command("plot")
def plot_stored_results(
    results_path: ResultsArgument,
    out: Annotated[Path | None, Option(metavar="FILE", help="A PNG, PDF or SVG file. Default: DIR/regret.png.")] = None,
    overwrite: OverwriteOption = False,
    kind: Annotated[
        str, Option(metavar="NAME", help="curves, profile, boxes, heat-map (of --rows and --columns) or actions.")
    ] = "curves",
    where: WhereOption = None,
    aggregate_over: AggregateOption = None,
    rows: Annotated[str | None, Option(metavar="NAME", help="A row of panels for each value. Default: game.")] = None,
    columns: Annotated[
        str | None, Option(metavar="NAME", help="A column of panels for each value. Default: environment.")
    ] = None,
    x: Annotated[str | None, Option(metavar="NAME", help="Plot final regret against this parameter.")] = None,
    quantity: Annotated[str | None, Option(metavar="NAME", help="A recorded quantity, instead of regret.")] = None,
    log: Annotated[bool, Option("--log", help="Logarithmic axes, with reference slopes.")] = False,
    scale: Annotated[str | None, Option(metavar="NAME", help="linear, log-x, log-y or log, with no slopes.")] = None,
    slopes: Annotated[str | None, Option(metavar="A,A,...", help="Reference exponents, such as 1/2,2/3.")] = None,
    lower_bound: Annotated[bool, Option("--lower-bound", help="Plot C log t for stochastic cases.")] = False,
    confidence: Annotated[float | None, Option(metavar="P", help="The level of the band. Default: 0.95.")] = None,
    quantiles: Annotated[
        str | None, Option(metavar="P,P", help="Plot the median, with a band between these quantiles.")
    ] = None,
    share_y: Annotated[bool, Option("--share-y", help="One y axis for each row.")] = False,
    title: Annotated[str | None, Option(metavar="TEXT", help="Default: what all panels share. '' for none.")] = None,
    width: Annotated[str | None, Option(metavar="column|page|INCHES", help="Default: page, or column.")] = None,
    height: Annotated[float | None, Option(metavar="INCHES", help="Default: fitted to the panels.")] = None,
    partial: PartialOption = False,
) -> None:
    """Plot stored results, at the size of a figure in a paper."""
    from pmjax.cli.figures import plot_results, save_figure, select_cases
    from pmjax.cli.reports import ignore_failed_runs_warning
    from pmjax.util.output_files import FIGURE_FILENAME

    with ignore_failed_runs_warning():
        results = pmjax.load_results(results_path, partial=partial)
    figure_path = out or (results_path / FIGURE_FILENAME if results_path.is_dir() else results_path.with_suffix(".png"))
    options = {
        "aggregate_over": aggregate_over,
        "rows": rows,
        "columns": columns,
        "x": x,
        "quantity": quantity,
        "log": log,
        "scale": scale,
        "slopes": slopes,
        "lower_bound": lower_bound,
        "confidence": confidence,
        "quantiles": quantiles,
        "share_y": share_y,
        "title": title,
        "width": width,
        "height": height,
    }
    save_figure(figure_path, lambda: plot_results(select_cases(results, where or []), kind, options), overwrite)
    print(f"Wrote {figure_path}", file=sys.stderr)


@app.command("replay")
def replay_stored_run(
    results_path: ResultsArgument,
    run: Annotated[
        str, Option(metavar="N|worst|median|best", help="The run's index, or its rank by regret.")
    ] = "worst",
    where: WhereOption = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="A PNG, PDF or SVG file. Default: DIR/run-N.png.")] = None,
    table: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a CSV file with a row for each round.")
    ] = None,
    overwrite: OverwriteOption = False,
    log: Annotated[bool, Option("--log", help="Logarithmic axes for the round, beta and the regret.")] = False,
    checkpoints: Annotated[str, Option(metavar="N|all|T,T,...", help="The rounds to record, as for run.")] = "all",
    record: Annotated[
        list[str] | None, Option(metavar="NAME", help="Record these instead of the default quantities. Repeatable.")
    ] = None,
    study: Annotated[
        Path | None, Option(metavar="STUDY.toml", help="The sweep's study, if the case has your own code or a log.")
    ] = None,
    learner: Annotated[
        str | None, Option(metavar=_COMPONENT_SYNTAX, help="The original learner, if it is your own.")
    ] = None,
    environment: Annotated[
        str | None,
        Option(metavar=_COMPONENT_SYNTAX, help="The original environment, if it is your own or replay:file=log.csv."),
    ] = None,
    engine: Annotated[str | None, Option(metavar="NAME", help="lanes or kernel. Default: the stored run's.")] = None,
    partial: PartialOption = False,
    quiet: QuietOption = False,
) -> None:
    """Simulate one run of stored results again, and plot its actions, probabilities and regret."""
    from pmjax.cli.arguments import parse_value
    from pmjax.cli.figures import select_cases
    from pmjax.cli.replay import parse_components, write_replay
    from pmjax.cli.reports import ignore_failed_runs_warning

    with ignore_failed_runs_warning():
        results = select_cases(pmjax.load_results(results_path, partial=partial, lazy=True), where or [])
    run_selector = int(run) if run.isdecimal() else run
    write_replay(
        results,
        run_selector,
        results_path if results_path.is_dir() else results_path.parent,
        out,
        table,
        overwrite,
        log,
        record=record or None,
        checkpoints=parse_value("checkpoints", checkpoints),
        engine=engine,
        progress=not quiet,
        **parse_components(results, run_selector, study, learner, environment),
    )


@app.command("table")
def tabulate_stored_results(
    results_path: ResultsArgument,
    out: Annotated[Path | None, Option(metavar="FILE", help="A .tex, .md, .csv or .txt file. Default: print.")] = None,
    overwrite: OverwriteOption = False,
    format_name: Annotated[
        str | None, Option("--format", metavar="NAME", help="Print as text (the default), latex, markdown or csv.")
    ] = None,
    where: WhereOption = None,
    aggregate_over: AggregateOption = None,
    quantity: Annotated[str, Option(metavar="NAME", help="A recorded quantity, such as realized_regret.")] = "regret",
    baseline: Annotated[
        str | None, Option(metavar="LEARNER", help="Report paired differences from this learner, with p-values.")
    ] = None,
    checkpoint: Annotated[str | None, Option("--round", metavar="T", help="A checkpoint. Default: the last.")] = None,
    error: Annotated[str, Option(metavar="NAME", help="The value after ±: stderr, interval or std.")] = "stderr",
    confidence: Annotated[float, Option(metavar="P", help="The level of the intervals and the tests.")] = 0.95,
    learners: Annotated[
        str | None, Option(metavar="rows|columns", help="The axis of the learners. Default: fitted to a page.")
    ] = None,
    partial: PartialOption = False,
) -> None:
    """Tabulate stored results: learners against games and environments."""
    from pmjax.cli.arguments import parse_value
    from pmjax.cli.reports import ignore_failed_runs_warning, write_table

    with ignore_failed_runs_warning():
        results = pmjax.load_results(results_path, partial=partial, lazy=True)
    if where:
        from pmjax.cli.figures import select_cases

        results = select_cases(results, where)
    write_table(
        results,
        out,
        format_name,
        overwrite,
        quantity=quantity,
        baseline=baseline,
        learners=learners,
        round=checkpoint and parse_value("horizon", checkpoint),
        error=error,
        confidence=confidence,
        aggregate_over=aggregate_over,
    )
