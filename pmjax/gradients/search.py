"""Stochastic optimization of expected regret: the hardest distribution, and a learner's best constants.

Each search screens many points with a few runs, runs Adam from the best of them, keeps the best endpoint, and measures
its gain on held-out runs.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import optax
from scipy.special import softmax

from pmjax.core.environment import Environment
from pmjax.core.learner import Learner
from pmjax.core.per_run import per_run
from pmjax.engines.tracing import use_default_jax_config
from pmjax.environments import Stochastic
from pmjax.games.game import Game
from pmjax.gradients.estimates import Estimate
from pmjax.gradients.methods import REGRET, ScoreMethod
from pmjax.gradients.parameters import Problem, find_parameters, get_real_leaves, transform_leaves
from pmjax.gradients.sampling import BatchSampler, get_sampling_scale, make_batch_size
from pmjax.run.problem import check_component_types
from pmjax.run.workers import Devices, get_worker_devices
from pmjax.util.display import escape_html, format_html_table, format_text_table
from pmjax.util.errors import InputError, UnsupportedGameError
from pmjax.util.progress import progress_bar
from pmjax.util.validation import check_number, validate_integer

_CANDIDATE_COUNT = 32
_MAX_START_COUNT = 3
_SCREENING_BATCHES = 6
_SELECTION_BATCHES = 3
_EVALUATION_BATCHES = 8
_DISPLAYED_STEP_COUNT = 8
_SPSA_PERTURBATION = 0.25  # of the logarithm of each constant
_MAX_CANDIDATE_LOG_FACTOR = 1.5


@dataclass(frozen=True, repr=False)
class SearchResult:
    """The result of `hardest_distribution` or `tune`.

    >>> import pmjax as pm
    >>> result = pm.hardest_distribution(pm.games.apple_tasting(), pm.BOBWGlobal(), horizon=100, steps=5)
    >>> result.improved, result.path.shape
    (True, (6, 2))

    Attributes:
        best: the endpoint of the best path, or `start` unless that is an improvement.
        gain: the improvement of the endpoint's regret over the start's, on held-out runs.
        before, after: the regret at the start and at the endpoint, on those runs.
        history: [steps], the mean regret at each step of the path, each on separate runs.
        path: [steps + 1, entries], the points of the path, whose entries have these `names`.
        start: [entries], the reference point of `gain`. The best path may have begun elsewhere.
    """

    best: Any
    gain: Estimate
    before: Estimate
    after: Estimate
    history: np.ndarray
    path: np.ndarray
    names: Sequence[str]
    start: np.ndarray

    @property
    def improved(self) -> bool:
        """Whether `gain` exceeds two standard errors."""
        return bool(self.gain.value > 2 * self.gain.stderr)

    def __repr__(self) -> str:
        return f"{format_text_table(*self._format_table())}\n\n{self._format_summary()}"

    def _repr_html_(self) -> str:
        return f"{format_html_table(*self._format_table())}<p>{escape_html(self._format_summary())}</p>"

    def _format_table(self) -> tuple[list[str], list[list[Any]]]:
        regrets = [*self.history, self.after.value]
        steps = np.unique(np.linspace(0, len(self.history), _DISPLAYED_STEP_COUNT).round().astype(int))
        rows = [[step, *(float(f"{x:.4g}") for x in (regrets[step], *self.path[step]))] for step in steps]
        return ["step", "regret", *self.names], rows

    def _format_summary(self) -> str:
        def format_estimate(estimate: Estimate) -> str:
            return f"{estimate.value:.4g} ± {estimate.stderr:.2g}"

        def format_point(point: np.ndarray) -> str:
            return ", ".join(f"{name}: {value:.3g}" for name, value in zip(self.names, point, strict=True))

        gain = format_estimate(self.gain)
        regrets = (
            f"On fresh runs, regret is {format_estimate(self.before)} at the start ({format_point(self.start)}) and "
            f"{format_estimate(self.after)} at the end of this path."
        )
        if not self.improved:
            return f"{regrets} The gain of {gain} is not clearly above 0, so the result is that start."
        return f"{regrets} The gain is {gain}. The result is its end ({format_point(self.path[-1])})."


@dataclass
class _RegretOptimizer:
    """Maximizes `sign` × expected regret. A point is a vector of logarithms.

    Attributes:
        make_problems: returns the problems to average over, given an array with a point for each run.
        estimate_gradient: returns the mean regret and its gradient at a point, from the given runs.
        project_step: returns the valid point to move to, given the current point and a proposed one.
    """

    sampler: BatchSampler
    sign: int
    make_problems: Callable[[np.ndarray], list[Problem]]
    estimate_gradient: Callable[[np.ndarray, range], tuple[float, np.ndarray]]
    project_step: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda current, proposed: proposed
    next_run: int = 0

    def allocate_runs(self, batch_count: int) -> range:
        """Return run indices that have not been used yet."""
        runs = range(self.next_run, self.next_run + batch_count * self.sampler.size.seeds)
        self.next_run = runs.stop
        return runs

    def estimate_regrets(self, point_sets: Sequence[np.ndarray], runs: range) -> np.ndarray:
        """Return the regrets, [sets, runs]. A set is one point, or several that the runs of a batch cycle through."""
        problems = []
        for points in point_sets:
            problems += self.make_problems(np.resize(points, (self.sampler.size.seeds, points.shape[-1])))
        regrets = self.sampler.estimate_regrets(problems, runs)
        return regrets.reshape(len(point_sets), -1, len(runs)).mean(axis=1)

    def rank_candidates(self, candidates: np.ndarray) -> np.ndarray:
        """Return the points in `candidates`, best first."""
        batch_size = self.sampler.size.seeds
        candidates = candidates[:batch_size]
        (regrets,) = self.estimate_regrets([candidates], self.allocate_runs(_SCREENING_BATCHES))
        candidate_index = np.tile(np.arange(batch_size) % len(candidates), _SCREENING_BATCHES)
        mean_regrets = np.bincount(candidate_index, regrets) / np.bincount(candidate_index)
        return candidates[np.argsort(-self.sign * mean_regrets)]

    def run_adam(self, point: np.ndarray, step_count: int, learning_rate: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the path from `point` and its regrets. The learning rate decays to 0, which averages out the noise."""
        optimizer = optax.adam(optax.cosine_decay_schedule(learning_rate, step_count), b1=0.7)
        state = optimizer.init(point)
        path = [point]
        history = []
        for _ in range(step_count):
            regret, gradient = self.estimate_gradient(path[-1], self.allocate_runs(1))
            history.append(regret)
            step, state = optimizer.update(-self.sign * gradient / (abs(history[0]) or 1), state)
            path.append(self.project_step(path[-1], path[-1] + np.asarray(step)))
        return np.array(path), np.array(history)

    def optimize_from(
        self, origin: np.ndarray, starts: Sequence[np.ndarray], step_count: int, learning_rate: float
    ) -> SearchResult:
        """Return the best path from `starts` and its gain over `origin`, in logarithms and without `names`."""
        check_number("learning_rate", learning_rate, strict=True)
        step_count = validate_integer("steps", step_count, 1, 10**6)
        batch_count = len(starts) * (step_count + _SELECTION_BATCHES) + 2 * _EVALUATION_BATCHES
        self.sampler.extend_progress(self.sampler.size.seeds * batch_count)
        trajectories = [self.run_adam(start, step_count, learning_rate) for start in starts]

        runs = self.allocate_runs(_SELECTION_BATCHES)
        best_index = 0
        if len(trajectories) > 1:
            endpoint_regrets = self.estimate_regrets([path[-1] for path, _ in trajectories], runs).mean(axis=1)
            best_index = int(np.argmax(self.sign * endpoint_regrets))
        path, history = trajectories[best_index]

        runs = self.allocate_runs(_EVALUATION_BATCHES)
        before, after = self.estimate_regrets([origin, path[-1]], runs)
        estimates = [Estimate.from_samples(x, "mean") for x in (self.sign * (after - before), before, after)]
        result = SearchResult(path[-1], *estimates, history, path, (), origin)  # type: ignore[arg-type, call-arg]
        return result if result.improved else replace(result, best=origin)


@use_default_jax_config()
def hardest_distribution(
    game: Game,
    learner: Learner,
    horizon: int,
    seeds: int | None = None,
    seed: int = 0,
    *,
    start: Any = None,
    steps: int = 30,
    learning_rate: float = 0.2,
    devices: Devices = None,
    engine: str | None = None,
    progress: bool = True,
) -> SearchResult:
    """Find an outcome distribution that locally maximizes the learner's expected regret, by ascent along the score.

    >>> import pmjax as pm
    >>> pm.hardest_distribution(pm.games.apple_tasting(), pm.BOBWGlobal(), horizon=100, steps=5).best.shape
    (2,)

    Args:
        seeds: the number of runs in each step. By default 4096 on a GPU. On a CPU it is 1024, or 256 if the horizon
            exceeds 2500.
        start: a distribution with no zeros. By default the gain is relative to the uniform distribution, and the
            search starts from the hardest of 32 random distributions for each of up to three optimal actions.
        steps, learning_rate: the number of steps of Adam, and its initial step size in the logits.
        devices, engine: as in `simulate`.
    """
    check_component_types(game, learner)
    if not game.is_finite:
        raise UnsupportedGameError(
            f"hardest_distribution searches the distributions of a table, and this is a {game.kind}."
        )
    workers = get_worker_devices(devices)
    size = make_batch_size(horizon, seeds, seed, get_sampling_scale(workers))
    uniform = np.full(game.n_outcomes, 1 / game.n_outcomes)
    initial: np.ndarray = Stochastic(uniform if start is None else start).for_game(game).distribution  # type: ignore[attr-defined]
    if not initial.all():
        raise InputError(f"start is {initial.tolist()}. Give every outcome a probability above 0.")

    def estimate_gradient(logits: np.ndarray, runs: range) -> tuple[float, np.ndarray]:
        distribution = softmax(logits)
        problem, parameters = find_parameters(game, learner, Stochastic(distribution), size.horizon, set())
        parameter = next(parameter for parameter in parameters.values() if parameter.owner == "environment")
        samples = ScoreMethod(problem, [parameter], sampler).sample_runs(runs)
        # Logit x moves ν along ν_x (e_x - ν), and the score gives the derivative along e_x - ν.
        return samples[REGRET].values.mean(), distribution * samples[parameter.name].values.mean(axis=0)

    def make_problems(logits: np.ndarray) -> list[Problem]:
        return [Problem(game, learner, Stochastic(per_run(softmax(logits, axis=-1))), size.horizon)]

    with progress_bar("hardest distribution", 0, progress) as bar:
        sampler = BatchSampler(size, workers, engine, bar)
        optimizer = _RegretOptimizer(sampler, 1, make_problems, estimate_gradient)
        origin = np.log(initial)
        starts = [origin]
        if start is None:
            candidates = np.random.default_rng(size.seed).dirichlet(np.ones(game.n_outcomes), _CANDIDATE_COUNT - 1)
            hardest_by_action: dict[int, np.ndarray] = {}
            for logits in optimizer.rank_candidates(np.vstack([origin, np.log(candidates)])):
                hardest_by_action.setdefault(int((game.loss @ softmax(logits)).argmin()), logits)
            starts = list(hardest_by_action.values())[:_MAX_START_COUNT]
        result = optimizer.optimize_from(origin, starts, steps, learning_rate)
    path = softmax(result.path, axis=-1)
    return replace(result, best=softmax(result.best), path=path, names=game.outcomes, start=initial)


@use_default_jax_config()
def tune(
    game: Game,
    learner: Learner,
    environments: Environment | Sequence[Environment],
    horizon: int,
    seeds: int | None = None,
    seed: int = 0,
    *,
    constants: Sequence[str] | None = None,
    steps: int = 25,
    learning_rate: float = 0.2,
    devices: Devices = None,
    engine: str | None = None,
    progress: bool = True,
) -> SearchResult:
    """Scale the learner's constants to minimize its mean expected regret over `environments`.

    The search starts from the learner's constants and from the best of 32 random ones. Each step estimates the
    gradient by simultaneous perturbation (Spall, 1992): each run is simulated twice, with opposite random changes to
    all constants. The constants remain valid throughout.

    >>> import pmjax as pm
    >>> environment = pm.Stochastic([0.2, 0.8])
    >>> pm.tune(pm.games.apple_tasting(), pm.BOBWGlobal(c2=3), [environment], horizon=100, steps=5).best.c2 < 3
    True

    Args:
        seeds: the number of runs in each step. By default 4096 on a GPU. On a CPU it is 1024, or 256 if the horizon
            exceeds 2500.
        constants: the fields to tune. By default all that hold one positive number.
        steps, learning_rate: the number of steps of Adam, and its initial step size in the constants' logarithms.
        devices, engine: as in `simulate`.
    """
    check_component_types(game, learner)
    workers = get_worker_devices(devices)
    size = make_batch_size(horizon, seeds, seed, get_sampling_scale(workers))
    environments = [environments] if isinstance(environments, Environment) else list(environments)
    tunable = {name: float(leaf) for name, leaf in get_real_leaves(learner).items() if leaf.ndim == 0 and leaf > 0}
    names = list(tunable if constants is None else [constants] if isinstance(constants, str) else constants)
    if not environments or not names or not set(names) <= set(tunable):
        raise InputError(
            f"tune needs at least one environment, and constants among {learner.label}'s positive numbers "
            f"{list(tunable)}. It got {len(environments)} environments and the constants {names}."
        )
    initial = np.array([tunable[name] for name in names])
    generator = np.random.default_rng(size.seed)

    def make_learner(log_factors: np.ndarray) -> Learner:
        values = [per_run(column) if column.ndim else float(column) for column in (initial * np.exp(log_factors)).T]
        setters: dict[str, Any] = {name: lambda _, x=value: x for name, value in zip(names, values, strict=True)}
        return transform_leaves(learner, setters)

    def make_problems(log_factors: np.ndarray) -> list[Problem]:
        return [Problem(game, make_learner(log_factors), environment, size.horizon) for environment in environments]

    def project_step(current: np.ndarray, proposed: np.ndarray) -> np.ndarray:
        """Accept each proposed coordinate in turn, unless it makes the learner invalid."""
        for index in range(len(names)):
            trial = np.where(np.arange(len(names)) == index, proposed, current)
            with contextlib.suppress(InputError):
                make_learner(trial)
                current = trial
        return current

    def estimate_gradient(log_factors: np.ndarray, runs: range) -> tuple[float, np.ndarray]:
        upper = project_step(log_factors, log_factors + _SPSA_PERTURBATION)
        lower = project_step(log_factors, log_factors - _SPSA_PERTURBATION)
        signs = generator.choice([-1, 1], (len(runs), len(names)))
        point_sets = np.where(signs > 0, upper, lower), np.where(signs > 0, lower, upper)
        forward, backward = optimizer.estimate_regrets(point_sets, runs)
        return (forward + backward).mean() / 2, np.linalg.lstsq(signs * (upper - lower), forward - backward)[0]

    with progress_bar("tune", 0, progress) as bar:
        optimizer = _RegretOptimizer(
            BatchSampler(size, workers, engine, bar), -1, make_problems, estimate_gradient, project_step
        )
        origin = np.zeros(len(names))
        proposals = generator.uniform(
            -_MAX_CANDIDATE_LOG_FACTOR, _MAX_CANDIDATE_LOG_FACTOR, (_CANDIDATE_COUNT, len(names))
        )
        best_candidate = optimizer.rank_candidates(np.array([project_step(origin, point) for point in proposals]))[0]
        result = optimizer.optimize_from(origin, [origin, best_candidate], steps, learning_rate)
    return replace(
        result, best=make_learner(result.best), path=initial * np.exp(result.path), names=names, start=initial
    )
