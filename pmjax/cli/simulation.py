"""`pmjax run`."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from pmjax.cli.arguments import parse_component, parse_value
from pmjax.cli.reports import print_summary
from pmjax.core.environment import Environment
from pmjax.engines.choice import Target
from pmjax.environments import Replay
from pmjax.games.base import AnyGame
from pmjax.results.joining import collect_cases
from pmjax.results.result import Result
from pmjax.results.summaries import summary
from pmjax.run.problem import SimulationSize
from pmjax.run.simulate import run_simulation
from pmjax.run.simulation import Simulation
from pmjax.run.workers import get_worker_devices
from pmjax.sweeps.factories import make_learner
from pmjax.util.errors import InputError
from pmjax.util.output_files import (
    FIGURE_FILENAME,
    MANIFEST_FILENAME,
    RESULT_FILENAME,
    lock_directory,
    prepare_output_path,
    remove_temporary_files,
)

_DEFAULT_HORIZON = 10_000
_DEFAULT_RUN_COUNT = 256


def prepare_simulations(
    game: AnyGame,
    learner_texts: list[str],
    environment: Environment,
    horizon: str | None,
    seeds: str | None,
    seed: int,
    checkpoints: str | None,
    record: list[str],
    engine: str | None,
) -> list[Simulation]:
    """Return a validated simulation for each learner. The arguments are the options of `pmjax run`."""
    default_run_count = None
    default_horizon = _DEFAULT_HORIZON
    if isinstance(environment, Replay):
        default_run_count, default_horizon = environment.get_log_shape(game)
    round_count = default_horizon if horizon is None else parse_value("horizon", horizon)
    run_count = (default_run_count or _DEFAULT_RUN_COUNT) if seeds is None else parse_value("seeds", seeds)
    checkpoint_spec = None if checkpoints is None else parse_value("checkpoints", checkpoints)

    learners = [make_learner(*parse_component(text)) for text in learner_texts]
    labels = [learner.label for learner in learners]
    if len(set(labels)) < len(labels):
        raise InputError(f"The learner {max(labels, key=labels.count)} is given twice. Keep one.")
    size = SimulationSize.from_arguments(round_count, run_count, seed)
    target = Target(get_worker_devices()[0].platform)
    return [
        Simulation(game, learner, environment, size, checkpoint_spec, record, engine, target) for learner in learners
    ]


def run_simulations(
    simulations: list[Simulation], output_path: Path | None, overwrite: bool, as_json: bool, progress: bool
) -> None:
    """Run `simulations`, save and print the results, and exit with status 1 if any run failed."""
    with nullcontext() if output_path is None else _lock_output_directory(output_path, overwrite) as directory:
        results = [run_simulation(simulation, get_worker_devices(), progress) for simulation in simulations]
        try:
            if directory:
                _save_outputs(results, directory)
        finally:
            _print_results(results, as_json)
    if directory:
        print(f"Wrote {directory / RESULT_FILENAME} and {directory / FIGURE_FILENAME}", file=sys.stderr)
    failures = [f"Error: {result.failure_message()}" for result in results if result.failed.any()]
    if failures:
        sys.exit("\n".join(failures))


@contextmanager
def _lock_output_directory(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield the locked directory, after checking that the run's files may be written there."""
    with lock_directory(path) as directory:
        if (directory / MANIFEST_FILENAME).exists():
            raise InputError(f"{path} holds the results of a sweep. Choose another directory for the run.")
        for filename in RESULT_FILENAME, FIGURE_FILENAME:
            prepare_output_path(directory / filename, overwrite)
        remove_temporary_files(directory)
        yield directory


def _save_outputs(results: list[Result], directory: Path) -> None:
    from pmjax.cli.figures import save_figure
    from pmjax.plots import comparison
    from pmjax.results.storage import save_results

    save_results(results, directory / RESULT_FILENAME, overwrite=True)
    save_figure(directory / FIGURE_FILENAME, lambda: comparison(results), overwrite=True)


def _print_results(results: list[Result], as_json: bool) -> None:
    def to_json_number(value: float) -> float | None:
        return value if math.isfinite(value) else None

    if not as_json:
        print_summary(collect_cases(results))
        return
    table = summary(results)
    records = [
        {"learner": learner, "regret": to_json_number(mean), "stderr": to_json_number(stderr)}
        for learner, mean, stderr in table[["learner", "mean", "stderr"]].itertuples(index=False)
    ]
    print(json.dumps(records))
