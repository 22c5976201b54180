"""Finite differences with common random numbers, an estimate of their bias, and an adaptive step size."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np

from pmjax.gradients.baselines import estimate_regret
from pmjax.gradients.estimates import shrink_mean
from pmjax.gradients.methods import EstimationMethod, RunSamples, ScoreMethod
from pmjax.gradients.parameters import MAX_RELATIVE_STEP, Entry, Parameter, Problem
from pmjax.gradients.sampling import BatchSampler, FailedRunsError, RunSums, map_in_threads
from pmjax.run.packing import SimulationRuns
from pmjax.run.simulation import Simulation
from pmjax.util.errors import InputError

_MAX_HALVINGS = 12
_MAX_FAILURE_RETRIES = 3
_POINTS_PER_STENCIL = 4
_MAX_CHUNK_RUNS = 2**20  # summed over all points, which bounds the memory of their sums
_MAX_OUTER_STRIDE = 4  # the outer points of a central stencil simulate at least one run in this many
_ONE_SIDED_NOISE_RATIO = 7  # relative to a central difference of equal width
_CENTRAL_BIAS_FACTOR = 0.5  # the bias that counts towards the error, relative to its estimate
_ONE_SIDED_BIAS_FACTOR = 2
_SMALL_RELATIVE_BIAS = 0.04  # a larger estimate of the bias may be far too low
_MIN_AFFECTED_FRACTION = 0.03  # if a step changes fewer runs, their variance is unreliable

type _Point = tuple[Entry, float]  # an entry and its offset
type _PointResults = dict[_Point, RunSums]


class _StepLimit(NamedTuple):
    """Why an offset is not allowed."""

    reason: str
    is_geometric: bool = False


class Stencil(NamedTuple):
    """A second-order difference with offsets up to `width`. `side` is 0 if it is central, else their sign."""

    width: float
    side: int

    @property
    def derivative_weights(self) -> dict[float, float]:
        """The weight of the regret at each offset."""
        step = self.width * self.side / 4 if self.side else self.width / 2
        unit_weights = {0: -1.5, 1: 2, 2: -0.5} if self.side else {-1: -0.5, 1: 0.5}
        return {multiple * step: weight / step for multiple, weight in unit_weights.items()}

    @property
    def bias_weights(self) -> dict[float, float]:
        """The weights of Richardson's estimate of the bias, (D(2h) - D(h)) / 3."""
        fine = self.derivative_weights
        coarse = self._replace(width=2 * self.width).derivative_weights
        return {offset: (coarse.get(offset, 0) - fine.get(offset, 0)) / 3 for offset in fine | coarse}

    def correct_bias(self, samples: RunSamples) -> RunSamples:
        """Return `samples` minus the significant fraction of their bias, with the bias that may remain.

        In a one-sided difference the third-order term often cancels part of the estimate, so more bias may remain.
        """
        values, bias = samples
        if self.side:
            return RunSamples(values - bias, _ONE_SIDED_BIAS_FACTOR * bias)
        significant_fraction = shrink_mean(bias, 1) ** 2 / max(bias.mean() ** 2, 1e-300)
        return RunSamples(values - significant_fraction * bias, _CENTRAL_BIAS_FACTOR * bias)

    def halve_width(self) -> Self:
        return self._replace(width=self.width / 2)


class DifferenceMethod(EstimationMethod):
    """Finite differences in one parameter.

    Attributes:
        stencils: for each entry, a stencil that preserves the game's geometry and the optimal actions.
        notes: for each entry whose stencil was restricted, an explanation for the user.
    """

    name = "differences"
    is_cumulative = True

    def __init__(self, problem: Problem, parameter: Parameter, sampler: BatchSampler) -> None:
        super().__init__(problem, [parameter], sampler)
        self.parameter = parameter
        self.notes: dict[Entry, str] = {}
        self.cost = _POINTS_PER_STENCIL * ScoreMethod.cost * parameter.max_step.size
        self._simulations: dict[_Point, Simulation] = {}
        self._max_safe_steps: dict[tuple[Entry, bool], float] = {}  # by entry and by whether the offset is positive
        self._uncorrected: dict[tuple[Entry, Stencil], RunSamples] = {}  # of all runs so far
        self._best_actions = problem.find_best_actions()
        self.stencils = {
            entry: self._find_stencil(entry, float(parameter.max_step[entry])) for entry in parameter.entries
        }

    def sample_runs(self, runs: range) -> dict[str, RunSamples]:
        min_chunk_size = _MAX_OUTER_STRIDE * self.sampler.size.seeds
        point_count = _POINTS_PER_STENCIL * len(self.stencils)
        chunk_size = min_chunk_size * max(1, _MAX_CHUNK_RUNS // (point_count * min_chunk_size))
        for start in range(0, len(runs), chunk_size):
            self._add_chunk(runs[start : start + chunk_size])
        corrected = [stencil.correct_bias(samples) for (_, stencil), samples in self._uncorrected.items()]
        shape = (-1, *self.parameter.max_step.shape)
        values, bias = (np.stack(arrays, axis=1).reshape(shape) for arrays in zip(*corrected, strict=True))
        return {self.parameter.name: RunSamples(values, bias)}

    def select_step(
        self, entry: Entry, pilot_runs: range, get_run_count: Callable[[RunSamples], int], max_variance: float
    ) -> RunSamples:
        """Set the stencil of `entry` that minimizes the mean squared error, and return its samples on `pilot_runs`.

        Args:
            get_run_count: the number of runs that the study would use, given samples.
            max_variance: the search stops above this variance per run, which a smaller step would only increase.
        """
        results: _PointResults = {}

        def evaluate_stencil(stencil: Stencil) -> tuple[Stencil, RunSamples, bool]:
            (samples,) = self._compute_differences({entry: stencil}, pilot_runs, results)
            regrets = np.array([results[entry, offset]["regret"][:, -1] for offset in stencil.derivative_weights])
            has_effect = bool((np.ptp(regrets, axis=0) > 0).mean() >= _MIN_AFFECTED_FRACTION)
            return stencil, stencil.correct_bias(samples), has_effect

        def evaluate_widest(max_width: float) -> tuple[Stencil, RunSamples, bool]:
            # A class may accept a value under which runs fail, such as a negative probability. That limits the step.
            for _ in range(_MAX_FAILURE_RETRIES):
                with suppress(FailedRunsError):
                    return evaluate_stencil(self._find_stencil(entry, max_width))
            return evaluate_stencil(self._find_stencil(entry, max_width))

        max_step = float(self.parameter.max_step[entry])
        stencil, samples, has_effect = evaluate_widest(max_step)
        if not has_effect and max_step < MAX_RELATIVE_STEP:  # a value near 0 does not indicate its own scale
            stencil, samples, has_effect = evaluate_widest(MAX_RELATIVE_STEP)
        bias = float(shrink_mean(samples.bias, 2))
        derivative = 0.0
        for _ in range(2 * _MAX_HALVINGS):
            values = samples.values
            if not derivative or shrink_mean(values, 4):  # else the previous step's estimate is more precise
                derivative = values.mean()
            run_count = get_run_count(RunSamples.from_unbiased(values - values.mean() + derivative))
            variance = values.var() / run_count
            # Halving divides the squared bias by up to 16, and multiplies the variance by about 3.
            if bias**2 <= (1 if stencil.side else 2) * variance or values.var() > max_variance:
                break
            finer_stencil, finer_samples, has_effect = evaluate_stencil(stencil.halve_width())
            finer_bias = float(shrink_mean(finer_samples.bias, 2))
            is_worse = finer_bias**2 + finer_samples.values.var() / run_count > 2 * (bias**2 + variance)
            if not has_effect or (is_worse and bias < _SMALL_RELATIVE_BIAS * abs(values.mean())):
                break
            stencil = finer_stencil
            samples = finer_samples
            # The pilot soon cannot resolve the bias, so extrapolate it from the previous step.
            bias = max(finer_bias, bias / (2.5 if stencil.side else 4))
        self.stencils[entry] = stencil
        return samples

    def _add_chunk(self, runs: range) -> None:
        """Append the samples of `runs` to `_uncorrected`, or replace it if a stencil has changed."""
        new_samples = dict(zip(self.stencils.items(), self._compute_differences(self.stencils, runs, {}), strict=True))
        if self._uncorrected.keys() == new_samples.keys():
            new_samples = {key: self._uncorrected[key].append_runs(samples) for key, samples in new_samples.items()}
        self._uncorrected = new_samples

    def _compute_differences(
        self, stencils: dict[Entry, Stencil], runs: range, results: _PointResults
    ) -> list[RunSamples]:
        """Return uncorrected samples for each entry, simulating the points that `results` lacks and adding them to it.

        The outer points of a central stencil have small weights, so with many runs they simulate only a subset.
        """
        outer_stride = min(max(len(runs) // self.sampler.size.seeds, 1), _MAX_OUTER_STRIDE)
        strides = {entry: 1 if stencil.side else outer_stride for entry, stencil in stencils.items()}
        requests = {}
        for entry, stencil in stencils.items():
            for offset in stencil.bias_weights:
                if (entry, offset) not in results:
                    point_runs = runs if offset in stencil.derivative_weights else runs[:: strides[entry]]
                    requests[entry, offset] = SimulationRuns(self._get_simulation(entry, offset), point_runs)
        try:
            new_results = self.sampler.run_requests(list(requests.values()))
        except FailedRunsError as error:
            entry, offset = list(requests)[error.request_index]
            self._max_safe_steps[entry, offset > 0] = abs(offset) / 8
            raise
        new_estimates = map_in_threads(estimate_regret, new_results)
        for point, sums, estimate in zip(requests, new_results, new_estimates, strict=True):
            results[point] = sums | {"estimate": estimate}

        def apply_weights(entry: Entry, weights: dict[float, float], stride: int) -> np.ndarray:
            """Return the weighted sum for each run. Skipped runs get 0, and the others are scaled to keep the mean."""
            estimates = [results[entry, offset]["estimate"] for offset in weights]
            regrets = np.array([values[::stride] if len(values) == len(runs) else values for values in estimates])
            differences = np.array(list(weights.values())) @ (regrets - regrets[0])
            all_runs = np.zeros(len(runs))
            all_runs[::stride] = differences * (len(runs) / len(differences))
            return all_runs

        return [
            RunSamples(
                apply_weights(entry, stencil.derivative_weights, 1),
                apply_weights(entry, stencil.bias_weights, strides[entry]),
            )
            for entry, stencil in stencils.items()
        ]

    def _get_simulation(self, entry: Entry, offset: float) -> Simulation:
        if (entry, offset) not in self._simulations:
            self._simulations[entry, offset] = self.sampler.make_simulation(self.parameter.perturb_entry(entry, offset))
        return self._simulations[entry, offset]

    def _find_stencil(self, entry: Entry, max_width: float) -> Stencil:
        """Return the stencil of least variance within `max_width` whose offsets are all allowed."""
        widths = dict.fromkeys((1, -1), 0.0)
        limits: dict[int, _StepLimit] = {}
        for side in widths:
            for width in max_width / 2.0 ** np.arange(_MAX_HALVINGS):
                point_limits = (self._find_limit(entry, side * width / divisor) for divisor in (1, 2, 4))
                limit = next(filter(None, point_limits), None)
                if limit is None:
                    widths[side] = width
                    break
                limits[side] = limit
        wide_side = max(widths, key=widths.__getitem__)
        narrow_width = widths[-wide_side]
        name = self.parameter.name
        label = f"{name}{list(entry) or ''}"
        self.notes.pop(entry, None)
        if not widths[wide_side]:
            reason = limits[wide_side].reason
            self.rejections[name] = f"No difference can be taken in {name}. However small the step, {reason}"
        elif widths[wide_side] > _ONE_SIDED_NOISE_RATIO * narrow_width:
            direction = "above. With a step down" if wide_side > 0 else "below. With a step up"
            self.notes[entry] = f"The derivative in {label} is taken from {direction}, {limits[-wide_side].reason}"
            return Stencil(widths[wide_side], wide_side)
        elif reasons := [limit.reason for limit in limits.values() if limit.is_geometric]:
            self.notes[entry] = f"The steps in {label} stay within {narrow_width:.3g}. With a larger one, {reasons[0]}"
        return Stencil(narrow_width, 0)

    def _find_limit(self, entry: Entry, offset: float) -> _StepLimit | None:
        """Return why `offset` may not be added to `entry`, or None if it may."""
        if abs(offset) > self._max_safe_steps.get((entry, offset > 0), np.inf):
            return _StepLimit("runs fail.")
        try:
            perturbed = self.parameter.perturb_entry(entry, offset)
            if perturbed.game != self.problem.game and perturbed.compute_geometry() != self.problem.compute_geometry():
                return _StepLimit("the game's geometry changes.", is_geometric=True)
        except InputError as error:
            return _StepLimit(f"the value is invalid: {error}")
        has_new_best_action = (perturbed.find_best_actions() > self._best_actions).any()
        return _StepLimit("another action becomes optimal.") if has_new_best_action else None
