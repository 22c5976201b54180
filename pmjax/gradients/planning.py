"""Selection of an estimator for each parameter, and of the number of runs.

Estimators and step sizes are selected on pilot runs that no reported number uses. Costs are counted and not timed, so
the result is a deterministic function of the seed.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pmjax.gradients.differences import DifferenceMethod
from pmjax.gradients.estimates import Estimate, bootstrap_standard_error, is_heavy_tailed, shrink_mean
from pmjax.gradients.methods import REGRET, EstimationMethod, GradientMethod, MeanRegret, RunSamples, ScoreMethod
from pmjax.gradients.parameters import Parameter, Problem
from pmjax.gradients.sampling import BatchSampler

_FIRST_PILOT_RUN = 2**30
_MAX_RESTARTS = 4
_MIN_ERROR_RATIO = 2  # by which differences must beat an unbiased method, which improves with more runs than a pilot's
_MAX_GRADIENT_HORIZON = 1000  # beyond it, the gradient's tails are too heavy for a pilot to estimate its variance


class StoppingCriteria(NamedTuple):
    """Sampling stops at the target precision, at `max_runs`, or at the `deadline`.

    Attributes:
        precision: the target standard error, relative to the largest derivative in a parameter.
        deadline: a value of `time.monotonic`.
        regret_tolerance: an error is also small enough if error × `max_step` is below this fraction of the regret.
    """

    precision: float
    min_runs: int
    max_runs: int
    deadline: float
    regret_tolerance: float = 0

    def estimate_run_count(self, samples: RunSamples, absolute_tolerance: float = 0) -> int:
        """Return the number of runs that would meet the target, given the variance and bias of `samples`."""
        target = max(self.precision * np.abs(samples.values.mean(axis=0)).max(), absolute_tolerance)
        target_variance = np.maximum(target**2 - shrink_mean(samples.bias, 1) ** 2, target**2 / 3)
        run_variance = len(samples.values) * bootstrap_standard_error(samples.values) ** 2
        run_count = (run_variance / np.maximum(target_variance, run_variance / self.max_runs + 1e-300)).max()
        return math.ceil(np.clip(run_count, self.min_runs, self.max_runs))


@dataclass
class EstimationTask:
    """A method, the `parameters` that are assigned to it, and its `samples` so far."""

    method: EstimationMethod
    parameters: list[Parameter] = field(default_factory=list)
    samples: dict[str, RunSamples] = field(default_factory=dict)
    next_run: int = 0
    restart_count: int = 0
    seconds_per_run: float = 0

    @property
    def run_count(self) -> int:
        return max((len(samples.values) for samples in self.samples.values()), default=0)

    def add_runs(self, run_count: int, deadline: float) -> None:
        """Sample further runs. Differences whose bias then exceeds their noise restart with smaller steps."""
        self._sample_runs(run_count)
        method = self.method
        while isinstance(method, DifferenceMethod) and self.restart_count < _MAX_RESTARTS:
            values, bias = self.samples[method.parameter.name]
            stderr = bootstrap_standard_error(values)
            max_ratio = np.reshape([1.5 if stencil.side else 2.5 for stencil in method.stencils.values()], stderr.shape)
            is_biased = (shrink_mean(bias, 1) > max_ratio * stderr) & (stderr > 1e-6 * np.abs(values).max())
            if not is_biased.any() or time.monotonic() + self.seconds_per_run * len(values) > deadline:
                return
            method.stencils = {
                entry: stencil.halve_width() if is_biased[entry] else stencil
                for entry, stencil in method.stencils.items()
            }
            self.samples = {}
            self.restart_count += 1
            self._sample_runs(len(values))

    def compute_estimate(self, name: str) -> Estimate:
        values, bias = self.samples[name]
        # The bias of a one-sided difference is not shrunk: runs that lack rare events also underestimate it.
        is_one_sided = isinstance(self.method, DifferenceMethod) and any(x.side for x in self.method.stencils.values())
        method_name = "mean" if name == REGRET else self.method.name
        return Estimate.from_samples(values, method_name, shrink_mean(bias, 0 if is_one_sided else 1))

    def _sample_runs(self, run_count: int) -> None:
        start_time = time.monotonic()
        for name, samples in self.method.sample_runs(range(self.next_run, self.next_run + run_count)).items():
            is_appended = name in self.samples and not self.method.is_cumulative
            self.samples[name] = self.samples[name].append_runs(samples) if is_appended else samples
        self.next_run += run_count
        self.seconds_per_run = (time.monotonic() - start_time) / run_count


class _PilotResult(NamedTuple):
    """The samples of one parameter from the pilot runs of a task."""

    task: EstimationTask
    samples: RunSamples

    @property
    def is_unreliable(self) -> bool:
        return isinstance(self.task.method, GradientMethod) and is_heavy_tailed(self.samples.values)

    @property
    def cost_weighted_variance(self) -> float:
        return self.task.method.cost * self.samples.values.var(axis=0).max()


def select_methods(
    problem: Problem, parameters: Sequence[Parameter], method: str, sampler: BatchSampler, criteria: StoppingCriteria
) -> tuple[list[EstimationTask], dict[str, str]]:
    """Return the tasks, the first of which also estimates the regret, and the reason for each unsupported parameter."""
    tasks = [EstimationTask(joint) for joint in _make_joint_methods(problem, parameters, method, sampler)]
    pilot_runs = range(_FIRST_PILOT_RUN, _FIRST_PILOT_RUN + sampler.size.seeds)
    pilot_samples = {
        task.method: task.method.sample_runs(pilot_runs)
        for task in tasks
        if method == "auto" and len(task.method.rejections) < len(task.method.parameter_names)
    }
    rejections = {}
    for parameter in parameters:
        name = parameter.name
        methods = [task.method for task in tasks]
        candidates = [x for x in tasks if name in x.method.parameter_names and name not in x.method.rejections]
        pilots = [_PilotResult(task, pilot_samples[task.method][name]) for task in candidates if method == "auto"]
        best_pilot = min(pilots, key=lambda pilot: (pilot.is_unreliable, pilot.cost_weighted_variance), default=None)
        if best_pilot is not None:
            candidates = [best_pilot.task]
        if method in ("auto", "differences"):
            differences = DifferenceMethod(problem, parameter, sampler)
            methods.append(differences)
            if not differences.rejections and _has_lower_error(differences, best_pilot, criteria):
                candidates = [EstimationTask(differences)]
                tasks += candidates
        if candidates:
            candidates[0].parameters.append(parameter)
        else:
            rejections[name] = next(x.rejections[name] for x in reversed(methods) if name in x.rejections)
    tasks = [task for task in tasks if task.parameters]
    if tasks and isinstance(tasks[0].method, DifferenceMethod):
        tasks.insert(0, EstimationTask(MeanRegret(problem, [], sampler)))
    return tasks, rejections


def _make_joint_methods(
    problem: Problem, parameters: Sequence[Parameter], method: str, sampler: BatchSampler
) -> list[EstimationMethod]:
    """Return the candidates among the methods that estimate several parameters in one pass."""
    if method == "differences":
        return []
    if method == "score":
        return [ScoreMethod(problem, parameters, sampler)]
    if method != "auto":
        return [GradientMethod(problem, parameters, sampler, use_baselines=method == "gradient")]
    score = ScoreMethod(problem, [parameter for parameter in parameters if parameter.owner == "environment"], sampler)
    is_learner_cheap = sampler.size.horizon <= _MAX_GRADIENT_HORIZON and not problem.uses_solver()
    others = [x for x in parameters if x.field == "loss" or (is_learner_cheap and x.owner == "learner")]
    return [score, GradientMethod(problem, others, sampler, use_baselines=True)] if others else [score]


def _has_lower_error(differences: DifferenceMethod, pilot: _PilotResult | None, criteria: StoppingCriteria) -> bool:
    """Return whether `differences` clearly beat `pilot` in error per cost in every entry. This selects their steps."""
    threshold = math.inf
    if pilot is not None and not pilot.is_unreliable:
        if criteria.max_runs > criteria.min_runs == criteria.estimate_run_count(pilot.samples):
            return False
        threshold = pilot.cost_weighted_variance / _MIN_ERROR_RATIO
    max_variance = threshold / differences.cost
    pilot_runs = range(_FIRST_PILOT_RUN, _FIRST_PILOT_RUN + differences.sampler.scale.difference_pilot_runs)
    # The narrowest stencil has the highest variance, so it is the most likely to end the comparison.
    for entry in sorted(differences.stencils, key=lambda entry: differences.stencils[entry].width):
        samples = differences.select_step(entry, pilot_runs, criteria.estimate_run_count, max_variance)
        squared_bias = shrink_mean(samples.bias, 2) ** 2
        if samples.values.var() + criteria.estimate_run_count(samples) * squared_bias >= max_variance:
            return False
    return True


def sample_until_converged(tasks: list[EstimationTask], criteria: StoppingCriteria) -> None:
    """Add runs to the tasks, in multiples of `criteria.min_runs`, until the criteria are met."""
    batch_size = criteria.min_runs
    for task in tasks:
        task.add_runs(batch_size, criteria.deadline)
    while criteria.min_runs < criteria.max_runs:
        regret_tolerance = criteria.regret_tolerance * abs(tasks[0].samples[REGRET].values.mean())
        missing_runs = np.array([_count_missing_runs(task, criteria, regret_tolerance) for task in tasks])
        required_seconds = missing_runs @ [task.seconds_per_run for task in tasks]
        affordable_fraction = (criteria.deadline - time.monotonic()) / max(required_seconds, 1e-9)
        if affordable_fraction >= 1:
            batch_counts = np.ceil(missing_runs / batch_size)
        else:
            batch_counts = np.floor(affordable_fraction * missing_runs / batch_size)
        if batch_counts.max() <= 0:
            return
        for task, batch_count in zip(tasks, batch_counts, strict=True):
            if batch_count > 0:
                task.add_runs(int(batch_count) * batch_size, criteria.deadline)


def _count_missing_runs(task: EstimationTask, criteria: StoppingCriteria, regret_tolerance: float) -> int:
    """Return the number of runs to add in the next iteration. Growth is limited, since early variances are noisy."""
    target_count = 0
    for parameter in task.parameters:
        value, stderr, _ = task.compute_estimate(parameter.name)
        absolute_tolerance = regret_tolerance / parameter.max_step.max()
        if np.max(stderr) > max(criteria.precision * np.abs(value).max(), absolute_tolerance):
            required_count = criteria.estimate_run_count(task.samples[parameter.name], absolute_tolerance)
            target_count = max(target_count, required_count, task.run_count * 9 // 8)
    max_count = min(max(6 * criteria.min_runs, 2 * task.run_count), criteria.max_runs)
    return max(0, min(target_count, max_count) - task.run_count)
