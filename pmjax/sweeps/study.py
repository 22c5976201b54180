"""Read and validate a study, and build the simulation of each of its cases."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from pmjax.core.specialization import setup_learner, specialize_learner
from pmjax.engines.choice import LOCAL_CPU, Target
from pmjax.files.user_code import is_user_error
from pmjax.results.cases import ROLES, CaseSpec, ComponentSpec, describe_component, group_by
from pmjax.results.code_identity import CodeIdentity
from pmjax.results.coordinates import add_horizon_coordinate, name_new_cases
from pmjax.results.layout import RESERVED_NAMES, get_library_versions
from pmjax.results.skipped import SkippedCase, describe_skipped
from pmjax.results.summaries import SUMMARY_COLUMNS
from pmjax.run.problem import MAX_SEEDS, compute_checkpoint_rounds, resolve_game_and_environment
from pmjax.run.simulation import Simulation
from pmjax.sweeps.entries import prefix_errors
from pmjax.sweeps.experiments import Combination, expand_experiments, to_list
from pmjax.sweeps.study_file import read_study_file
from pmjax.sweeps.units import Job
from pmjax.util.errors import InputError, SizeLimitError, UnsupportedGameError
from pmjax.util.input_files import PathLike
from pmjax.util.validation import check_limit, validate_integer

MAX_UNITS = 2**20


class Study:
    """The cases of a TOML or JSON file, or of a dictionary with the same keys.

    Attributes:
        cases: the specification of each case, and the job that computes it.
        skipped: the cases that `skip_unsupported` left out.
    """

    def __init__(self, study: PathLike | Mapping[str, Any], target: Target = LOCAL_CPU) -> None:
        self.versions = get_library_versions()
        if isinstance(study, Mapping):
            self._read_document(study, Path(), target)
        elif isinstance(study, str | os.PathLike):
            document = read_study_file(study)
            with prefix_errors(study):
                self._read_document(document, Path(study).expanduser().parent, target)
        else:
            raise InputError(f"study is {study!r:.60}. It must be the path of a study file, or a dictionary.")

    def _read_document(self, document: Mapping[str, Any], base_directory: Path, target: Target) -> None:
        combinations = expand_experiments(document, base_directory)
        jobs, skip_reasons = _build_jobs(document, combinations, target)
        specs = _describe_cases(combinations, jobs)

        self.cases: list[tuple[CaseSpec, Job]] = []
        self.skipped: list[SkippedCase] = []
        for indices in group_by(range(len(specs)), lambda i: frozenset(specs[i].coordinates.items())):
            first, *duplicates = indices
            spec = specs[first]
            for i in duplicates:
                if _get_job_key(jobs[i]) != _get_job_key(jobs[first]):
                    raise InputError(
                        f"experiment {combinations[i].experiment}: Two different cases are both named {spec.title}. "
                        "Give one a 'label'."
                    )
            job = jobs[first]
            if job is None:
                self.skipped.append({**spec.coordinates, "reason": skip_reasons[first]})
            else:
                experiments = sorted({combinations[i].experiment for i in indices})
                self.cases.append((replace(spec, experiments=experiments), job))
        if not self.cases:
            raise InputError(f"No case remains. {describe_skipped(self.skipped)}")
        unit_count = sum(-(-spec.seeds // job.block_size) for spec, job in self.cases)
        check_limit(unit_count, MAX_UNITS, "units", "Set a larger 'block'.")


def _get_job_key(job: Job | None) -> str | None:
    return None if job is None else job.key


def _build_jobs(
    document: Mapping[str, Any], combinations: Sequence[Combination], target: Target
) -> tuple[list[Job | None], dict[int, str]]:
    """Return the job of each combination, or None if it is skipped, and the reasons for skipping by index."""
    rounds_by_horizon = _compute_rounds_by_horizon(document.get("checkpoints"), combinations)
    block_size = validate_integer("block", document["block"], 1, MAX_SEEDS) if "block" in document else None
    engine = document.get("engine")
    record = to_list(document.get("record", []))
    if not all(isinstance(name, str) for name in record):
        raise InputError(f"record is {document['record']!r:.60}. It must be a list of names, such as ['p'].")

    jobs: list[Job | None] = []
    skip_reasons = {}
    script_digests: dict[Any, str] = {}
    for index, combination in enumerate(combinations):
        game, learner, environment = (point.component for point in combination.points)
        rounds = rounds_by_horizon[combination.size.horizon]
        with prefix_errors(combination.location):
            try:
                simulation = Simulation(
                    game, learner, environment, combination.size, rounds, record, engine, target, pad=True
                )
            except ValueError:
                reason = _find_unsupported_reason(combination) if combination.skip_unsupported else None
                if reason is None:
                    raise
                skip_reasons[index] = reason
                jobs.append(None)
            else:
                jobs.append(Job.from_simulation(simulation, block_size, script_digests))
    return jobs, skip_reasons


def _compute_rounds_by_horizon(checkpoints: Any, combinations: Sequence[Combination]) -> dict[int, np.ndarray]:
    """Return the checkpoints of each horizon. From a list of rounds, a horizon takes those that it reaches."""
    horizons = {combination.size.horizon for combination in combinations}
    if checkpoints is None or np.ndim(checkpoints) == 0:
        run_count = combinations[0].size.seeds
        return {horizon: compute_checkpoint_rounds(checkpoints, horizon, run_count) for horizon in horizons}
    rounds = compute_checkpoint_rounds(checkpoints, max(horizons))
    return {horizon: np.append(rounds[rounds < horizon], horizon) for horizon in horizons}


def _find_unsupported_reason(combination: Combination) -> str | None:
    """Return the message with which the learner rejects the game, or None if it accepts the game.

    Raises:
        InputError: if the environment does not fit the game, which is an error in the study for any learner.
    """
    game, learner, environment = (point.component for point in combination.points)
    horizon = combination.size.horizon
    game, _ = resolve_game_and_environment(game, environment, horizon)
    try:
        specialized = specialize_learner(learner, game)
    except ValueError as error:  # `for_game` may reject a game with any ValueError
        return str(error) if is_user_error(error) or not learner.is_builtin else None
    try:
        setup_learner(specialized, game, horizon)
    except (UnsupportedGameError, SizeLimitError) as error:
        return str(error)
    return None


def _find_used_names(combinations: Sequence[Combination], jobs: Sequence[Job | None]) -> set[str]:
    """Return the names that a grid parameter can have only with its role as a prefix."""
    parameters = {(x.spec.role, name) for case in combinations for x in case.points for name in x.spec.parameters}
    role_counts = Counter(name for _, name in parameters)
    used_names = {*RESERVED_NAMES, *SUMMARY_COLUMNS, "failed"}
    used_names |= {name for job in jobs if job is not None for name in job.simulation.get_result_layout()}
    used_names |= {name for name, role_count in role_counts.items() if role_count > 1}
    if len({combination.size.horizon for combination in combinations}) > 1:
        used_names.add("horizon")
    return used_names


def _describe_cases(combinations: Sequence[Combination], jobs: Sequence[Job | None]) -> list[CaseSpec]:
    """Return the specification of each combination, with the names that distinguish it from the others."""
    used_names = _find_used_names(combinations, jobs)

    @cache  # cases share the resulting objects, so that each is named once
    def complete_component(spec: ComponentSpec, code: CodeIdentity | None) -> ComponentSpec:
        parameters = {f"{spec.role}_{x}" if x in used_names else x: value for x, value in spec.parameters.items()}
        return replace(spec, parameters=parameters, code=code)

    specs = []
    for combination, job in zip(combinations, jobs, strict=True):
        fields: dict[str, Any] = {**combination.size._asdict(), "record": []}
        for role, point in zip(ROLES, combination.points, strict=True):
            code = point.spec.code if job is None else job.simulation.code.get(role)
            fields[role] = complete_component(point.spec, code)
        if job is not None:
            fields["record"] = list(job.simulation.record)
            fields["engine"] = job.simulation.engine.name
            fields["composition"] = job.simulation.composition
        specs.append(CaseSpec(**fields))
    named_specs = add_horizon_coordinate(name_new_cases(specs))
    return [
        spec if job is None else _store_resolved_settings(spec, combination, job.simulation)
        for spec, combination, job in zip(named_specs, combinations, jobs, strict=True)
    ]


def _store_resolved_settings(spec: CaseSpec, combination: Combination, simulation: Simulation) -> CaseSpec:
    """Return `spec` with the settings of the forms in which its game and its environment run. The names stay."""
    for role, point in zip(ROLES, combination.points, strict=True):
        component = getattr(simulation.setup, role)
        if component is not point.component:
            resolved = describe_component(role, component)
            label = point.spec.label if resolved.type_name == point.spec.type_name else point.spec.base_name
            settings = {"settings": resolved.settings, "settings_digest": resolved.settings_digest}
            spec = spec.replace_component(role, label=label, **settings)
    return spec
