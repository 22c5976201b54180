"""The base class of the environments that sample outcomes with given distributions or means."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pmjax.core.environment import Environment, Turn
from pmjax.core.per_run import PerRun, get_per_run_values, select_run
from pmjax.core.rules import Outcome, Rules
from pmjax.core.types import ActionVector, HostOrDeviceArray, Index
from pmjax.games.base import AnyGame
from pmjax.util.errors import InputError
from pmjax.util.labels import Labels, reindex_last_axis, split_labels
from pmjax.util.validation import validate_distributions, validate_real_array


class OutcomeDistribution(NamedTuple):
    """One or several distributions of the outcome.

    Attributes:
        mean: [..., d], the mean of the outcome.
        gaps: [..., k], the actions' expected losses minus their minimum.
        residual: `Rules.compute_residual` of the mean.
    """

    mean: Array
    gaps: ActionVector
    residual: Array | None = None

    @classmethod
    def from_mean(cls, mean: HostOrDeviceArray, rules: Rules) -> Self:
        mean = jnp.asarray(mean)
        losses = rules.compute_expected_losses(mean)
        gaps = losses - lax.stop_gradient(losses.min(axis=-1, keepdims=True))
        return cls(mean, gaps, rules.compute_residual(mean))

    def sample_outcome(self, turn: Turn) -> Outcome:
        return turn.draw(self.mean, self.gaps, self.residual)


class DistributionEnvironment(Environment):
    """An environment whose field `rows_field` holds a distribution [d] or, if `has_row_axis`, several [n, d].

    The field may hold a `Bernoulli` or a `Linear` instead, and a list of them in place of several distributions.

    Args:
        labels: the outcomes that the entries refer to, by default all in the game's order. A pandas object supplies
            its own. An outcome that is omitted has probability 0.
    """

    rows_field: ClassVar[str] = "distribution"
    distribution_field: ClassVar[str | None] = "distribution"
    has_row_axis: ClassVar[bool] = False

    labels: Labels | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})

    def __post_init__(self) -> None:
        rows = _stack_environments(self.rows)
        if has_fixed_mean(rows) and rows.distribution_field:  # a Stochastic is equivalent to its distribution
            labels = rows.labels
            rows = rows.rows
        elif isinstance(rows, PerRun):
            labels = rows.labels
        else:
            rows, labels = split_labels(rows)
        labels = self.labels if labels is None else labels
        vars(self).update({self.rows_field: rows, "labels": None if labels is None else tuple(map(str, labels))})
        super().__post_init__()

    @property
    def rows(self) -> Any:
        return getattr(self, self.rows_field)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `rows` in one run."""
        return select_run(self.rows, 0).shape

    def normalize_fields(self) -> dict[str, Any]:
        if has_fixed_mean(self.rows):
            return {}
        if isinstance(self.rows, Environment):
            raise InputError(f"{self.rows_field} is {self.rows!r:.60}. Give numbers, a Bernoulli or a Linear.")
        return {self.rows_field: self.convert_rows()}

    def convert_rows(self) -> HostOrDeviceArray:
        """Return `rows` as a float64 array. Raise an InputError if they are invalid."""
        rows = validate_real_array(self.rows_field, self.rows)
        ndim = 1 + self.has_row_axis
        try:
            return validate_distributions(self.rows_field, rows, ndim)
        except InputError as error:
            if rows.ndim != ndim:
                raise
            raise InputError(f"{error} For arms use Bernoulli(means), and in a linear game Linear(theta).") from None

    def validate(self) -> None:
        if has_fixed_mean(self.rows) and len(self.shape) != 1 + self.has_row_axis:
            expected = (
                "distributions, or a list of Bernoullis or Linears" if self.has_row_axis else "one row of numbers"
            )
            raise InputError(f"{self.rows_field} is {self.rows!r:.60}. Give {expected}.")
        if self.labels is not None and len(self.labels) != self.shape[-1]:
            raise InputError(f"There are {len(self.labels)} labels for {self.shape[-1]} probabilities. Give one each.")

    def for_game(self, game: AnyGame) -> Environment:
        if has_fixed_mean(self.rows):
            return self.replace(**{self.rows_field: self.rows.for_game(game)})
        labels = self.labels
        if labels is None:
            return self
        if isinstance(self.rows, PerRun):
            return self.replace(
                labels=None, **{self.rows_field: PerRun(self.align_rows(self.rows.values, labels, game))}
            )
        return self.replace(labels=None, **{self.rows_field: self.align_rows(self.rows, labels, game)})

    def align_rows(self, rows: HostOrDeviceArray, labels: Labels, game: AnyGame) -> HostOrDeviceArray:
        """Return `rows`, [..., labels], with the last axis in the order of the game's coordinates."""
        return reindex_last_axis(rows, labels, game.coordinate_names, "outcome")

    def check(self, game: AnyGame, horizon: int, seeds: int) -> None:
        if self.rows is not None:
            (self.rows if has_fixed_mean(self.rows) else self).check_rows(game)

    def check_rows(self, game: Any) -> None:
        """Raise an InputError unless each row is a valid mean in `game`."""
        if not game.is_finite:
            game.check_parameters(self.rows_field, self.rows)
        elif self.shape[-1] != game.n_outcomes:
            raise InputError(
                f"{self.rows_field} has {self.shape[-1]} probabilities in a row, but the game has {game.n_outcomes} "
                "outcomes. Give one for each outcome."
            )

    def make_distribution(self, rules: Rules) -> OutcomeDistribution:
        if has_fixed_mean(self.rows):
            return self.rows.make_distribution(rules)
        return OutcomeDistribution.from_mean(self.rows / self.rows.sum(axis=-1, keepdims=True), rules)

    def compute_gaps(self, rules: Rules) -> Array | None:
        if self.rows is None or get_per_run_values(self.rows):
            return None
        return self.make_distribution(rules).gaps


class FixedMeanEnvironment(DistributionEnvironment):
    """Independent outcomes with one mean. It can serve as the distribution of another environment."""

    def setup(self, rules: Rules, horizon: Index) -> OutcomeDistribution:
        return self.make_distribution(rules)

    def respond(self, data: OutcomeDistribution, state: tuple[()], turn: Turn) -> tuple[tuple[()], Outcome]:
        return state, data.sample_outcome(turn)


def has_fixed_mean(value: object) -> bool:
    """Return whether `value` is a built-in `FixedMeanEnvironment`. A user's subclass may override how it samples."""
    return isinstance(value, FixedMeanEnvironment) and value.is_builtin


def _stack_environments(value: Any) -> Any:
    """Return a list of fixed-mean environments of one class and shape as one environment with a row for each.

    Any other value is returned unchanged.
    """
    if not isinstance(value, list | tuple) or not value or not all(map(has_fixed_mean, value)):
        return value
    if len({(jax.tree.structure(environment), environment.shape) for environment in value}) > 1:
        return value

    def stack_rows(*rows: Any) -> HostOrDeviceArray:
        is_jax = any(isinstance(row, jax.Array) for row in rows)
        return (jnp if is_jax else np).stack(rows, axis=-2)

    return jax.tree.map(stack_rows, *value)
