"""The interface of the derivative estimators, and the two estimators that handle many parameters at once."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import numpy as np

from pmjax.core.randomness import make_key
from pmjax.core.types import HostOrDeviceArray
from pmjax.gradients.baselines import estimate_derivatives
from pmjax.gradients.dependencies import changes_contexts, validate_environment_fields
from pmjax.gradients.expected import RegretFunction
from pmjax.gradients.parameters import Parameter, Problem, get_real_leaves
from pmjax.gradients.rare_events import format_unsampled_error, is_undersampled
from pmjax.gradients.sampling import BatchSampler, RunSums, map_in_threads, validate_runs
from pmjax.run.packing import SimulationRuns
from pmjax.run.problem import SimulationProblem
from pmjax.util.errors import InputError

REGRET = ""  # the key of the regret itself, among the names of parameters

# These bound the memory of the score's regressions.
_MAX_SCORE_CHUNK_RUNS = 2**13
_MAX_SCORE_CHUNK_SUMS = 2**21  # runs × (directions + actions)


class RunSamples(NamedTuple):
    """Each run's estimate, [runs, ...], and each run's estimate of its bias."""

    values: np.ndarray
    bias: np.ndarray

    @classmethod
    def from_unbiased(cls, values: np.ndarray) -> RunSamples:
        return cls(values, np.zeros_like(values))

    def append_runs(self, other: RunSamples) -> RunSamples:
        return RunSamples(*map(np.concatenate, zip(self, other, strict=True)))


class EstimationMethod(ABC):
    """An estimator of the derivatives in some parameters.

    Attributes:
        cost: the cost of one of its runs, in runs of `simulate`.
        is_cumulative: whether `sample_runs` also returns the earlier runs that the requested ones continue.
        parameter_names: the parameters that it was asked for.
        rejections: the reason for each of them that it has found to be unsupported.
    """

    name: ClassVar[str]
    is_cumulative: ClassVar[bool] = False
    cost: float

    def __init__(self, problem: Problem, parameters: Sequence[Parameter], sampler: BatchSampler) -> None:
        self.problem = problem
        self.sampler = sampler
        self.parameter_names = [parameter.name for parameter in parameters]
        self.rejections: dict[str, str] = {}

    @abstractmethod
    def sample_runs(self, runs: range) -> dict[str, RunSamples]:
        """Return the samples from `runs`, by parameter name."""


class MeanRegret(EstimationMethod):
    """Estimates only the regret, for a study whose other methods do not."""

    name = "mean"
    cost = 1

    def sample_runs(self, runs: range) -> dict[str, RunSamples]:
        (sums,) = self.sampler.run_requests([SimulationRuns(self.sampler.make_simulation(self.problem), runs)])
        return {REGRET: RunSamples.from_unbiased(sums["regret"][:, -1])}


class ScoreMethod(EstimationMethod):
    """The score of the outcomes, for parameters of the environment."""

    name = "score"
    cost = 1.5
    is_cumulative = True

    def __init__(self, problem: Problem, parameters: Sequence[Parameter], sampler: BatchSampler) -> None:
        super().__init__(problem, parameters, sampler)
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._next_run = 0
        self._chunks: list[tuple[np.ndarray, ...]] = []  # the regrets, derivatives and event counts of each
        self._partial_sums: RunSums = {}  # of the last chunk, if it is not full
        setup = SimulationProblem.from_arguments(*problem.components, sampler.size)
        directions = []
        for parameter in parameters:
            try:
                directions.append(self._compute_directions(setup, parameter))
                self._shapes[parameter.name] = parameter.max_step.shape
            except InputError as error:
                self.rejections[parameter.name] = str(error)
        if directions:
            stacked: list[HostOrDeviceArray] = [np.concatenate(leaves) for leaves in zip(*directions, strict=True)]
            self._simulation = sampler.make_simulation(problem, stacked)
            sums_per_run = len(stacked[0]) + setup.game.n_actions
            self._chunk_size = min(_MAX_SCORE_CHUNK_RUNS, math.ceil(_MAX_SCORE_CHUNK_SUMS / sums_per_run))

    def sample_runs(self, runs: range) -> dict[str, RunSamples]:
        if runs.start != self._next_run:
            self._chunks = []
            self._partial_sums = {}
        self._next_run = runs.stop
        chunks = np.array_split(np.arange(runs.start, runs.stop), math.ceil(len(runs) / self._chunk_size))
        requests = [SimulationRuns(self._simulation, range(chunk[0], chunk[-1] + 1)) for chunk in chunks]
        for concurrent_requests in itertools.batched(requests, self.sampler.scale.score_chunk_count, strict=False):
            self._add_chunks(self.sampler.run_requests(concurrent_requests))

        regret, derivatives, event_counts = map(np.concatenate, zip(*self._chunks, strict=True))
        samples = {REGRET: RunSamples.from_unbiased(regret)}
        start = 0
        for name, shape in self._shapes.items():
            stop = start + math.prod(shape)
            samples[name] = RunSamples.from_unbiased(derivatives[:, start:stop].reshape(-1, *shape))
            if is_undersampled(event_counts[:, start:stop]).any():
                self.rejections[name] = format_unsampled_error(name, len(regret))
            start = stop
        return samples

    def _add_chunks(self, new_chunks: Sequence[RunSums]) -> None:
        """Fit the baselines of `new_chunks`. More runs give better baselines, so a partial chunk joins the next one."""
        chunks = []
        if self._partial_sums:
            chunks.append(self._partial_sums)
            self._chunks.pop()
        for sums in new_chunks:
            if chunks and len(chunks[-1]["regret"]) < self._chunk_size:
                chunks[-1] = {name: np.concatenate([chunks[-1][name], array]) for name, array in sums.items()}
            else:
                chunks.append(sums)
        self._partial_sums = chunks[-1] if len(chunks[-1]["regret"]) < self._chunk_size else {}
        self._chunks += map_in_threads(self._fit_chunk, chunks)

    def _fit_chunk(self, sums: RunSums) -> tuple[np.ndarray, ...]:
        derivatives = estimate_derivatives(sums, self.sampler.size.horizon)
        return sums["regret"][:, -1].copy(), derivatives, sums["score_event_count"]

    def _compute_directions(self, setup: SimulationProblem, parameter: Parameter) -> list[HostOrDeviceArray]:
        """Return the parameter's directions. Raise an InputError if the score is not an unbiased estimator for it."""
        environment = self.problem.environment
        directions = parameter.compute_directions(environment) if parameter.owner == "environment" else None
        if directions is None:
            raise InputError(f"The score applies only to an environment's numeric fields, not to {parameter.name}.")
        fields = [name for name, leaf in zip(get_real_leaves(environment), directions, strict=True) if leaf.any()]
        validate_environment_fields(setup, fields)
        if any(changes_contexts(setup, field) for field in fields):
            raise InputError(
                f"{parameter.name} changes the contexts, and so the learner's choices, which the score does not "
                "differentiate. Use method='differences' or method='gradient'."
            )
        return directions


class GradientMethod(EstimationMethod):
    """The estimator of `expected_regret`, which also differentiates the learner. XLA runs it on the first device."""

    name = "gradient"

    def __init__(
        self, problem: Problem, parameters: Sequence[Parameter], sampler: BatchSampler, use_baselines: bool
    ) -> None:
        super().__init__(problem, parameters, sampler)
        self.cost = 300 if problem.uses_solver() else 5
        self._use_baselines = use_baselines
        wrt_loss = any(parameter.field == "loss" for parameter in parameters)
        wrt_environment_only = all(parameter.owner == "environment" for parameter in parameters)
        self._function = RegretFunction(*problem.components, sampler.size, wrt_loss, wrt_environment_only)
        self._names_by_field: dict[tuple[str, str | None], str] = {}
        for parameter in parameters:
            mask = [field == (parameter.owner, parameter.field) for field in self._function.fields]
            try:
                if not any(mask):
                    raise InputError(f"The gradient applies only to fields and the losses, not to {parameter.name}.")
                self._function.validate_derivative(self._function.parameters, mask)
                self._names_by_field[parameter.owner, parameter.field] = parameter.name
            except InputError as error:
                self.rejections[parameter.name] = str(error)

    def sample_runs(self, runs: range) -> dict[str, RunSamples]:
        """Run batches of the compiled size. Each numbers its runs from 0, so it takes a seed of its own."""
        function = self._function
        horizon, batch_size, seed = self.sampler.size
        mask = [field in self._names_by_field for field in function.fields]
        names = [self._names_by_field[field] for field in function.fields if field in self._names_by_field]
        self.sampler.extend_progress(len(runs))
        batches = []
        for first_run in runs[::batch_size]:
            constants = function.constants._replace(key=make_key(seed + (first_run << 65)))  # seeds have 65 bits
            with jax.default_device(self.sampler.workers[0]):
                result, flags = function.compute_gradients(function.parameters, constants, mask, self._use_baselines)
            validate_runs(np.asarray(result.regret)[:, None])
            for index in np.flatnonzero(flags):
                self.rejections[names[index]] = format_unsampled_error(names[index], batch_size)
            batches.append([result.regret, *result.gradients])
            self.sampler.bar.update(batch_size * horizon)
        samples = [RunSamples.from_unbiased(np.concatenate(arrays)) for arrays in zip(*batches, strict=True)]
        return dict(zip([REGRET, *names], samples, strict=True))
