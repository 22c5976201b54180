"""Derivatives of expected regret with their standard errors."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pmjax.core.environment import Environment
from pmjax.core.learner import Learner
from pmjax.core.per_run import get_per_run_values
from pmjax.engines.tracing import use_default_jax_config
from pmjax.games.base import AnyGame
from pmjax.gradients.differences import DifferenceMethod
from pmjax.gradients.estimates import Estimate
from pmjax.gradients.methods import REGRET
from pmjax.gradients.parameters import find_parameters
from pmjax.gradients.planning import StoppingCriteria, sample_until_converged, select_methods
from pmjax.gradients.sampling import BatchSampler, SamplingScale, get_sampling_scale, make_batch_size
from pmjax.results.table_cells import round_to_error
from pmjax.run.problem import MAX_SEEDS
from pmjax.run.workers import Devices, get_worker_devices
from pmjax.util.display import escape_html, format_html_table, format_text_table
from pmjax.util.errors import InputError
from pmjax.util.names import check_names, lookup_name
from pmjax.util.progress import progress_bar
from pmjax.util.validation import check_number

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

_DEFAULT_PRECISION = 0.1
_DEFAULT_TIMEOUT_SECONDS = 55
_DEFAULT_REGRET_TOLERANCE = 0.002
_COLUMNS = "parameter", "entry", "derivative", "stderr", "method", "runs"


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """Expected regret and its derivatives by parameter name: `s["c2"].value`, `s["distribution"].stderr`.

    >>> import pmjax as pm
    >>> s = pm.sensitivity(pm.games.label_efficient(0.8), pm.Uniform(), pm.Stochastic([0.4, 0.6]), 300, wrt="cost")
    >>> s.to_frame().parameter.tolist(), s.runs
    (['cost'], {'cost': 1024})

    Attributes:
        runs: the number of runs behind each derivative.
        refused: for each parameter that was omitted, the reason.
        notes: messages about restricted or one-sided steps, and about a precision that was not reached.
    """

    game: AnyGame
    regret: Estimate
    derivatives: dict[str, Estimate]
    runs: dict[str, int]
    refused: dict[str, str]
    notes: list[str]

    def __getitem__(self, name: str) -> Estimate:
        if name in self.refused:
            raise InputError(self.refused[name])
        return lookup_name("parameter", name, self.derivatives)

    def to_frame(self) -> "pandas.DataFrame":
        """Return a DataFrame with a row for each entry of each parameter."""
        import pandas

        return pandas.DataFrame(self._make_rows(), columns=_COLUMNS)

    def plot(self, figure: "Figure | None" = None) -> "Figure":
        """Plot the derivatives with 95% intervals, in a panel for each parameter."""
        from pmjax.plots.derivatives import plot_derivatives

        return plot_derivatives(self.to_frame(), figure)

    def __repr__(self) -> str:
        return "\n".join([format_text_table(*self._format_table()), *self._format_notes()])

    def _repr_html_(self) -> str:
        paragraphs = [f"<p>{escape_html(note)}</p>" for note in self._format_notes()]
        return format_html_table(*self._format_table()) + "".join(paragraphs)

    def _format_notes(self) -> list[str]:
        summary = f"Expected regret {self.regret.value:.4g} ± {self.regret.stderr:.2g}."
        return [summary, *self.notes, *(f"Omitted: {reason}" for reason in self.refused.values())]

    def _make_rows(self) -> list[tuple[str, str, float, float, str, int]]:
        coordinates = self.game.coordinate_names
        labels_by_name = dict.fromkeys(("distribution", "means", "theta"), (coordinates,))
        rows = []
        for name, (value, stderr, method) in self.derivatives.items():
            labels = (self.game.actions, coordinates) if name == "loss" else labels_by_name.get(name, ())
            axes = labels if tuple(map(len, labels)) == value.shape else [range(length) for length in value.shape]
            for index in np.ndindex(value.shape):
                entry = ", ".join(str(axis[position]) for axis, position in zip(axes, index, strict=True))
                rows.append((name, entry, float(value[index]), float(stderr[index]), method, self.runs[name]))
        return rows

    def _format_table(self) -> tuple[list[str], list[list[object]]]:
        rows: list[list[object]] = []
        for name, entry, value, stderr, method, run_count in self._make_rows():
            label = f"{name}[{entry}]" if entry else name
            remark = "not significant" if abs(value) < 2 * stderr else ""
            rows.append([label, *map(float, round_to_error([value, stderr], stderr)), method, run_count, remark])
        return [_COLUMNS[0], *_COLUMNS[2:], ""], rows


@use_default_jax_config()
def sensitivity(
    game: AnyGame | Callable[..., AnyGame],
    learner: Learner,
    environment: Environment | Callable[..., Environment],
    horizon: int,
    seeds: int | None = None,
    seed: int = 0,
    *,
    wrt: str | Sequence[str] | None = None,
    method: str = "auto",
    precision: float | None = None,
    seconds: float | None = None,
    devices: Devices = None,
    engine: str | None = None,
    progress: bool = True,
) -> Sensitivity:
    """Estimate the derivative of expected regret in each parameter, with standard errors.

    These can be named in `wrt`:

    - A numeric field of the learner or the environment. Per-run values move together. A field of a nested component has
      a dotted name, such as "inner.c2". A distribution ν is normalised before use, so its entry x is the derivative
      towards outcome x, along e_x - ν.
    - A numeric argument of a catalogue game, or of a function that is passed as `game` or `environment`. An argument
      with an integer default counts if it is annotated `float` or named in `wrt`.
    - "loss", the entries of a finite game's loss matrix.

    A name that two components share takes the prefix "learner.", "environment." or "game.".

    The estimators, with their cost in runs of `simulate`, are:

    - "score" (1.5 for all parameters of the environment). It uses the likelihood of what each round revealed, with
      cross-fitted baselines. It does not apply to a parameter that changes the contexts or moves a probability of 0,
      nor to a linear game with `sigma=0`.
    - "differences" (4 to 6 for each entry). They are central, at ±h and ±2h. The bias is estimated as a third of
      D(2h) - D(h); its significant part is subtracted, and half of it adds to the error in quadrature. 2h starts at 40%
      of the value, or 0.1 for a probability, and is halved while that lowers the error. No step changes the game's
      class, Pareto actions or neighbours, or the optimal action. If that or a failing run excludes one side, the
      difference is one-sided and its bias counts twice. At a kink the result is the mean of the one-sided derivatives,
      and for a step function it is the mean rate of change.
    - "gradient" (5 for all fields and losses, or 300 with a solver), the estimator of `expected_regret`. "auto" tries
      it only for the losses and, up to 1000 rounds, for the constants of a learner without a solver.

    By default, sampling stops when each standard error is at most 10% of its parameter's largest derivative, or amounts
    to 0.2% of the regret over the largest step. It stops with a note after 55 seconds, or at 2¹⁶ runs on a CPU and 2²⁰
    on a GPU. The time limit never interrupts compilation, the pilot runs or the first batch. A batch has 4096 runs on a
    GPU; on a CPU it has 1024, or 256 if the horizon exceeds 2500. Stopping at a precision biases the estimate by about
    the square of that fraction, and `seeds` has no such bias.

    Standard errors are widened, by a factor of at most 3, until ±1.96 of them cover the 95% interval of a studentised
    bootstrap. On one platform and engine the result depends only on `seed`, unless the time limit stops the sampling.

    >>> import pmjax as pm
    >>> s = pm.sensitivity(pm.games.label_efficient(0.8), pm.Uniform(), pm.Stochastic([0.4, 0.6]), 300, wrt="cost")
    >>> round(float(s["cost"].value), -1), s["cost"].method
    (100.0, 'differences')

    Args:
        game, environment: an instance, or a function that builds one and has a default for each argument.
        seeds: a fixed number of runs, which excludes `precision` and `seconds`.
        seed: an integer or a JAX key.
        wrt: the names of the parameters. By default all but "loss".
        method: "score", "differences", "gradient", or "plain", which is the gradient without baselines. "auto" selects
            for each parameter the one with the lowest error for its cost.
        precision: the standard error to reach, as a fraction of each parameter's largest derivative.
        seconds: stop adding runs after this long.
        devices, engine: as in `simulate`. The score and the differences run on `engine`. The gradient needs
            reverse-mode differentiation, so XLA runs it on the first of `devices`, also when "auto" selects it.
            Requesting it together with `engine="kernel"` is an error.
    """
    start_time = time.monotonic()
    requested = None if wrt is None else [wrt] if isinstance(wrt, str) else list(wrt)
    check_names("method", [method], ["auto", "score", "differences", "gradient", "plain"])
    if method in ("gradient", "plain") and engine == "kernel":
        raise InputError(
            f"method={method!r} needs reverse-mode differentiation, which engine='kernel' does not support. Omit "
            "engine, or use method='score' or method='differences'."
        )
    workers = get_worker_devices(devices)
    scale = get_sampling_scale(workers)
    horizon = make_batch_size(horizon, seeds, seed, scale).horizon
    problem, parameters = find_parameters(game, learner, environment, horizon, set(requested or ()))
    check_names("parameter", requested or (), parameters)
    selected = [x for name, x in parameters.items() if (x.field != "loss" if requested is None else name in requested)]
    if seeds is None and precision is None and seconds is None:  # per-run fields determine the number of runs
        seeds = next(map(len, get_per_run_values((problem.learner, problem.environment)).values()), None)
    size = make_batch_size(horizon, seeds, seed, scale)
    criteria = _make_stopping_criteria(size.seeds, seeds is not None, precision, seconds, start_time, scale)

    with progress_bar("sensitivity", 0, progress) as bar:
        sampler = BatchSampler(size, workers, engine, bar)
        tasks, rejections = select_methods(problem, selected, method, sampler, criteria)
        if tasks and not (rejections and requested):
            sample_until_converged(tasks, criteria)

    tasks_by_name = {parameter.name: task for task in tasks for parameter in task.parameters}
    for name, task in tasks_by_name.items():
        if name in task.method.rejections:
            rejections[name] = task.method.rejections[name]
    names = [parameter.name for parameter in selected if parameter.name not in rejections]
    if not names or (rejections and requested):
        raise InputError(" ".join(rejections.values()) or "There is no parameter to differentiate.")

    derivatives = {name: tasks_by_name[name].compute_estimate(name) for name in names}
    run_counts = {name: tasks_by_name[name].run_count for name in names}
    notes = [note for task in tasks if isinstance(task.method, DifferenceMethod) for note in task.method.notes.values()]
    imprecise = [
        name for name, x in derivatives.items() if np.max(x.stderr) > criteria.precision * np.abs(x.value).max()
    ]
    if imprecise and criteria.precision:
        notes.append(
            f"The error in {', '.join(imprecise)} is over {criteria.precision:.0%}. Set precision= or seconds=."
        )
    regret = tasks[0].compute_estimate(REGRET)
    return Sensitivity(problem.game, regret, derivatives, run_counts, rejections, list(dict.fromkeys(notes)))


def _make_stopping_criteria(
    batch_size: int,
    is_run_count_fixed: bool,
    precision: float | None,
    seconds: float | None,
    start_time: float,
    scale: SamplingScale,
) -> StoppingCriteria:
    check_number("precision", precision, 0, 1, strict=True, allowed_values=(None,))
    check_number("seconds", seconds, strict=True, allowed_values=(None,))
    if is_run_count_fixed:
        if precision or seconds:
            raise InputError(
                "seeds fixes the number of runs, which excludes precision and seconds. Give one or the other."
            )
        return StoppingCriteria(0, batch_size, batch_size, math.inf)
    if precision or seconds:
        return StoppingCriteria(precision or 0, batch_size, MAX_SEEDS // 4, start_time + (seconds or math.inf))
    deadline = start_time + _DEFAULT_TIMEOUT_SECONDS
    return StoppingCriteria(_DEFAULT_PRECISION, batch_size, scale.default_max_runs, deadline, _DEFAULT_REGRET_TOLERANCE)
