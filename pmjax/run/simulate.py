"""`simulate`: many independent runs."""

import warnings
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from pmjax.core.environment import Environment
from pmjax.core.learner import Learner
from pmjax.engines.choice import Target
from pmjax.engines.tracing import use_default_jax_config
from pmjax.games.base import AnyGame
from pmjax.results.result import Result
from pmjax.run.problem import SimulationSize
from pmjax.run.simulation import RunBatch, Simulation
from pmjax.run.workers import Devices, get_worker_devices, run_in_thread_pool
from pmjax.util.errors import ConvergenceWarning, FailedRunsWarning
from pmjax.util.progress import progress_bar, show_spinner


def simulate(
    game: AnyGame,
    learner: Learner,
    environment: Environment,
    horizon: int,
    seeds: int = 256,
    seed: int | jax.Array = 0,
    *,
    checkpoints: int | str | Sequence[int] | None = None,
    record: str | Sequence[str] = (),
    devices: Devices = None,
    engine: str | None = None,
    progress: bool = True,
) -> Result:
    """Simulate `seeds` independent runs of `horizon` rounds, and return their regret.

    A run's regret after t rounds is Σ_s L[A_s]·ν_s - min_a Σ_s L[a]·ν_s, where ν_s is the distribution of round s's
    outcome. With contexts, each context has its own best action. Run i's random bits depend only on (seed, i, round),
    so learners with one `seed` face the same outcomes.

    >>> import pmjax as pm
    >>> game, environment = pm.games.dynamic_pricing(), pm.Stochastic([0.2, 0.3, 0.3, 0.1, 0.1])
    >>> pm.simulate(game, pm.BOBWGlobal(), environment, horizon=1000, seeds=8, checkpoints=[10, 100]).regret.shape
    (8, 3)

    `record` takes these names. Apart from the regrets, each gives its value in the checkpoint's round, as an array
    [seeds, checkpoints, ...]. A report of your own learner or environment replaces a built-in quantity of its name.

    - "action": the action's index.
    - "outcome": the outcome's index or, in a `LinearGame`, its vector.
    - "symbol": the symbol's index in the action's row of `game.signal` or, in a `LinearGame`, the observed numbers.
      It also records "action". Under a delay it is the symbol that the round produces, not one that arrives.
    - "loss": the action's loss under that outcome, in the game's units.
    - "context": the context as the learner received it.
    - "p": the distribution of the action.
    - "dynamic_regret": Σ_s (L[A_s]·ν_s - min_a L[a]·ν_s), the regret against each round's best action.
    - "realized_regret", "clean_regret": the regret on the sampled outcomes, and on ν_s before corruption.
    - "q", "beta", "entropy": for FTRL learners, the leader's weights, β = 1/η and the regulariser's entropy of q.
    - "gamma": the fraction of uniform exploration, in `BOBWGlobal` and others that mix it in.
    - "value", "gap", "estimator": the exploration program's value, its certified gap and G, at the learner's scale.
      `BOBW` has a gap only when it solves the full program.

    Args:
        seed: an integer, or a JAX key, which counts as the integer that its bits form.
        checkpoints: the rounds to record, counted from 1: "all", a list, or a count. A count gives that many distinct
            rounds, up to the horizon; they are consecutive at first and then log-spaced. By default there are ten for
            each power of ten, and one at every hundredth of the horizon. The horizon is always the last.
        record: the further quantities to store at the checkpoints.
        devices: a JAX device, a list of them, or a platform such as "cpu". By default all of JAX's default platform.
            One CPU device runs on every core that the process may use; list it n times to use n ≥ 2 cores.
        engine: "lanes" or "kernel". By default the one that suits the device.
        progress: show a bar on standard error once a run has taken a second.
    """
    with use_default_jax_config():
        size = SimulationSize.from_arguments(horizon, seeds, seed)
        workers = get_worker_devices(devices)
    with show_spinner("simulate", progress):
        target = Target(workers[0].platform)
        simulation = Simulation(game, learner, environment, size, checkpoints, record, engine, target)
        result = run_simulation(simulation, workers, progress)
    if result.failed.any():
        warnings.warn(result.failure_message(), FailedRunsWarning, stacklevel=2)
    return result


def run_simulation(simulation: Simulation, workers: list[jax.Device], progress: bool = True) -> Result:
    """Execute all runs of `simulation`, and warn if a solver did not converge. The caller reports failed runs."""
    block_size = simulation.choose_block_size(simulation.seeds, len(workers))
    arrays = simulation.allocate_results(np.arange(simulation.seeds))
    label = simulation.setup.learner.label

    def run_block(start: int, device: jax.Device) -> Generator[int]:
        runs = np.arange(start, start + block_size, dtype=np.int32)
        block_arrays = {name: array[start : start + block_size] for name, array in arrays.items()}
        return RunBatch(simulation, runs, block_arrays).execute_rounds(device)

    with progress_bar(label, simulation.seeds * simulation.horizon, progress) as bar:
        run_in_thread_pool(range(0, simulation.seeds, block_size), run_block, workers, bar, wait=False)
    result = simulation.build_result(arrays)
    warn_unconverged(label, result.totals, simulation.horizon)
    return result


def warn_unconverged(label: str, totals: Mapping[str, np.ndarray], horizon: int) -> None:
    """Emit a ConvergenceWarning for the learner `label` if `totals["unconverged_rounds"]`, [seeds], is nonzero."""
    counts = np.asarray(totals.get("unconverged_rounds", 0), float)
    if np.nansum(counts):
        warnings.warn(
            f"The solver of {label} did not converge to its tolerance in {np.nansum(counts):,.0f} of "
            f"{counts.size * horizon:,} rounds, in {np.count_nonzero(counts)} of {counts.size} runs. Those rounds "
            "used an approximate solution. The total 'unconverged_rounds' has the count for each run.",
            ConvergenceWarning,
            skip_file_prefixes=(str(Path(__file__).parents[1]),),
        )
