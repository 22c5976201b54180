"""`pmjax replay`."""

import sys
from pathlib import Path
from typing import Any

from pmjax.cli.arguments import parse_component
from pmjax.cli.components import parse_environment
from pmjax.cli.figures import save_figure
from pmjax.plots.run_plots import single_run
from pmjax.results.cases import Case, CaseSpec, Results
from pmjax.results.run_tables import find_run, restore_game
from pmjax.results.summaries import encode_csv, format_csv
from pmjax.run.replay import replay_run
from pmjax.sweeps.factories import make_learner
from pmjax.sweeps.study import Study
from pmjax.util.errors import InputError
from pmjax.util.output_files import protect_output, write_atomically


def parse_components(
    results: Results, run: int | str, study_path: Path | None, learner: str | None, environment: str | None
) -> dict[str, Any]:
    """Return the "learner" and the "environment" of the only case of `results`, for those that an option gives."""
    case, _ = find_run(results, run)
    components = {} if study_path is None else _find_in_study(study_path, case)
    if learner is not None:
        components["learner"] = make_learner(*parse_component(learner))
    if environment is not None:
        components["environment"] = parse_environment(restore_game(case), environment, {})
    return components


def write_replay(
    results: Results,
    run: int | str,
    default_directory: Path,
    figure_path: Path | None,
    table_path: Path | None,
    overwrite: bool,
    log: bool,
    **options: Any,
) -> None:
    """Replay `run` with the `options` of `replay_run`. Write its figure and, if `table_path` is given, its table."""
    if table_path is not None and table_path.suffix.lower() != ".csv":
        raise InputError(f"Cannot write a table to {table_path}. Give a file whose name ends in .csv.")
    table = replay_run(results, run, **options)
    print(f"{table.attrs['title']}: regret {table['regret'].iloc[-1]:.6g} after {table.index[-1]:,} rounds")
    if table_path is not None:
        with protect_output(table_path, overwrite) as file:
            write_atomically(file, encode_csv(format_csv(table.reset_index())))
        print(f"Wrote {table_path}", file=sys.stderr)
    figure_path = figure_path or default_directory / f"run-{table.attrs['run']}.png"
    save_figure(figure_path, lambda: single_run(table, log=log), overwrite)
    print(f"Wrote {figure_path}", file=sys.stderr)


def _find_in_study(study_path: Path, case: Case) -> dict[str, Any]:
    """Return the "learner" and the "environment" of the study's case that has the names and settings of `case`."""

    def describe_inputs(spec: CaseSpec) -> list[object]:
        return [spec.horizon, *((x.name, x.parameters, x.settings_digest) for x in spec.components.values())]

    for spec, job in Study(study_path).cases:
        if describe_inputs(spec) == describe_inputs(case.spec):
            return {"learner": job.simulation.setup.learner, "environment": job.simulation.setup.environment}
    raise InputError(f"{study_path} has no case {case.title} with the stored settings. Give the sweep's own study.")
