"""`Result`, the arrays that a simulation returns, and statistics over its runs."""

from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

import pmjax
from pmjax.games.base import AnyGame
from pmjax.util.display import format_html_table, format_list, format_text_table

if TYPE_CHECKING:
    import pandas
    import xarray
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from pmjax.core.environment import Environment
    from pmjax.core.learner import Learner
    from pmjax.results.code_identity import CodeIdentity


PER_RUN_PREFIX = "per_run_"  # the prefix of a per-run field's name in stored results
PHASE_COLUMN = "environment_phase"  # in the table of one run
RUN_FAILURE_REASON = "the learner's or the environment's probabilities were NaN, negative or did not sum to 1"

_MAX_LABEL_CHARACTERS = 120  # in a printed Result, where a label could hold the weights of a network


def has_failed(regret: np.ndarray) -> np.ndarray:
    """Return, for each entry of `regret`, whether its run had failed by that checkpoint, which makes it NaN."""
    return np.isnan(regret)


def find_failed_runs(regret: np.ndarray) -> np.ndarray:
    """Return the mask [seeds] of the runs that failed, given `regret` [seeds, checkpoints]."""
    return has_failed(regret[:, -1])


def compute_standard_error(samples: np.ndarray) -> np.ndarray:
    """Return the standard error of the mean over axis 0 of `samples`, or NaN if there is only one sample."""
    if len(samples) < 2:
        return np.full(samples.shape[1:], np.nan)
    return samples.std(axis=0, ddof=1) / np.sqrt(len(samples))


def _truncate_label(label: str) -> str:
    return label if len(label) <= _MAX_LABEL_CHARACTERS else f"{label[:_MAX_LABEL_CHARACTERS]}..."


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """The runs of one learner on one game in one environment.

    >>> import pmjax as pm
    >>> game, environment = pm.games.apple_tasting(), pm.Stochastic([0.4, 0.6])
    >>> result = pm.simulate(game, pm.Uniform(), environment, horizon=1000, seeds=8)
    >>> result.action_counts.shape, int(result.rounds[-1]), round(result.mean[-1], -2).item()
    ((8, 2), 1000, 100.0)

    Attributes:
        rounds: [n], the checkpoints. The last is the horizon.
        regret: [seeds, n], in the game's units. NaN from the checkpoint at which a run is found to have failed.
        action_counts: [seeds, k], how often each action was played up to the horizon.
        recorded: the quantities named in `record`, [seeds, n, ...]: the values used in each checkpoint's round.
        totals: [seeds] statistics of each whole run, such as the "corruption" spent or the solver's "mean_gap".
        per_run: [seeds, ...], the values of each field that was given as `per_run`.
        engine: the name of the engine that executed the runs.
        composition: the learner that `for_game` resolved `learner` to, as text. None if it is `learner` itself.
        code: digests of the user-defined code in the "learner" and the "environment", taken when they ran.

    Entries of `recorded` and `totals` can also be read as attributes: `result.q`, `result.corruption`.
    """

    game: AnyGame
    learner: "Learner"
    environment: "Environment"
    seed: int
    rounds: np.ndarray
    regret: np.ndarray
    action_counts: np.ndarray
    recorded: dict[str, np.ndarray]
    totals: dict[str, np.ndarray]
    per_run: dict[str, np.ndarray]
    engine: str
    composition: str | None = None
    code: "dict[str, CodeIdentity]" = field(default_factory=dict)

    @property
    def failed(self) -> np.ndarray:
        """bool [seeds]: the runs in which the learner or the environment returned invalid probabilities."""
        return find_failed_runs(self.regret)

    @property
    def mean(self) -> np.ndarray:
        """[n]: the mean regret. NaN where any run has failed."""
        return self.regret.mean(axis=0)

    @property
    def stderr(self) -> np.ndarray:
        """[n]: the standard error of `mean`."""
        return compute_standard_error(self.regret)

    def to_dataset(self) -> "xarray.Dataset":
        """Return the result as the Dataset that `load_results` would return."""
        return pmjax.to_dataset([self])

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write the result to the netCDF file `path`."""
        pmjax.save_results([self], path, overwrite)

    def plot(self, ax: "Axes | None" = None, **options: Any) -> "Axes":
        """Plot the mean regret with a confidence band. `options` are those of `plots.regret`."""
        return pmjax.plots.regret(self, ax=ax, **options)

    def select_run(self, run: int | str) -> "pandas.DataFrame":
        """Return what was recorded of one run, with a row for each checkpoint. See `pmjax.select_run`."""
        return pmjax.select_run(self, run)

    def replay_run(self, run: int | str, **options: Any) -> "pandas.DataFrame":
        """Simulate one run again, and return a row for each round. `options` are those of `pmjax.replay_run`."""
        return pmjax.replay_run(self, run, **options)

    def plot_run(self, run: int | str, **options: Any) -> "Figure":
        """Replay one run, and plot its actions, p, q, β and regret. `options` are those of `plots.single_run`."""
        return pmjax.plots.single_run(self.replay_run(run), **options)

    def failure_message(self) -> str:
        """Return a message that lists the failed runs. At least one run must have failed."""
        run_indices = np.flatnonzero(self.failed)
        first_round = self.rounds[has_failed(self.regret).any(axis=0)][0]
        return (
            f"{len(run_indices)} of {len(self.regret)} runs of {self.learner.label} failed, the first by round "
            f"{first_round}: {format_list(run_indices.tolist())}. In them, {RUN_FAILURE_REASON}. "
            "Their regret is NaN, and so is the mean. Check the constants, or record 'p' to see more."
        )

    def __getattr__(self, name: str) -> np.ndarray:
        quantities = vars(self).get("recorded", {}) | vars(self).get("totals", {})
        if name not in quantities:
            raise AttributeError(
                f"This result has no {name!r}. simulate(..., record=[{name!r}]) records it, if it exists."
            )
        return quantities[name]

    def __repr__(self) -> str:
        return format_text_table([], self._format_rows())

    def _repr_html_(self) -> str:
        return format_html_table([], self._format_rows())

    def _format_rows(self) -> list[tuple[str, str]]:
        final = self.regret[:, -1]
        regret = (
            f"{final.mean():.6g} ± {compute_standard_error(final):.2g} (standard error), worst run {final.max():.6g}"
        )
        rows = {
            "game": self.game.name or repr(self.game),
            "learner": _truncate_label(self.learner.label),
            "composition": self.composition,
            "environment": _truncate_label(self.environment.label),
            "runs": f"{len(final):,} of {self.rounds[-1]:,} rounds, {self.failed.sum():,} failed",
            "regret": regret,
        }
        totals = [(name, f"{x.mean():.4g} on average, at most {x.max():.4g}") for name, x in self.totals.items()]
        return [(title, text) for title, text in rows.items() if text is not None] + totals
