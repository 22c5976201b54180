"""The base class of `Switching` and `Corrupted`, which take fixed distributions or wrap other environments."""

import abc
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.environment import Environment, Played, Turn
from pmjax.core.per_run import get_per_run_values
from pmjax.core.pytree_dataclass import find_instances
from pmjax.core.randomness import Now
from pmjax.core.rules import Outcome, Rules
from pmjax.core.types import Index, PyTree, Report
from pmjax.environments.context_groups import group_contexts, update_group_gaps
from pmjax.environments.distribution import DistributionEnvironment, has_fixed_mean
from pmjax.environments.logs import slice_rounds
from pmjax.games.base import AnyGame
from pmjax.util.errors import InputError
from pmjax.util.labels import Labels
from pmjax.util.validation import check_limit

MAX_GROUP_ENTRIES = 2**18  # repeated contexts × actions


class Nested(NamedTuple):
    """A wrapper's data, state or cue.

    Attributes:
        wrapper: the wrapper's part.
        inner: the part of each wrapped environment.
        groups: with logged contexts that repeat, the state and the cue of `update_group_gaps`.
    """

    wrapper: PyTree
    inner: tuple[PyTree, ...]
    groups: Any = None


class EnvironmentWrapper(DistributionEnvironment):
    """An environment whose `rows_field` holds fixed distributions, or any environments.

    Fixed distributions are precomputed by the subclass, and `inner` is then empty. Wrapped environments see the
    round `t` of the whole run, and the same random numbers as if they ran alone.
    """

    # From `group_contexts`, set by `resolve_game`.
    context_groups: Any = dataclasses.field(default=None, kw_only=True, metadata={"host": True})
    group_count: int = dataclasses.field(default=0, kw_only=True, metadata={"static": True})

    @property
    def inner(self) -> tuple[Environment, ...]:
        """The wrapped environments."""
        return () if has_fixed_mean(self.rows) else tuple(find_instances(self.rows, Environment))

    @property
    def n_features(self) -> int:
        return self.inner[0].n_features if self.inner else 0

    def get_context_names(self) -> Labels | None:
        return next(filter(None, (environment.get_context_names() for environment in self.inner)), None)

    def normalize_fields(self) -> dict[str, Any]:
        return {} if self.inner else super().normalize_fields()

    def validate(self) -> None:
        if not self.inner:
            super().validate()
        elif self.labels is not None:
            raise InputError(f"labels does not apply to the environments that {type(self).__name__} wraps. Omit it.")

    def select_runs_to_validate(self) -> Iterator[int]:
        inner_runs = (
            environment.select_runs_to_validate() for environment in self.inner if get_per_run_values(environment)
        )
        return iter(sorted({*super().select_runs_to_validate(), *itertools.chain(*inner_runs)}))

    def for_game(self, game: AnyGame) -> Environment:
        return self if self.inner else super().for_game(game)

    def resolve_game(self, game: AnyGame, horizon: int) -> tuple[AnyGame, Environment]:
        if not self.inner:
            return super().resolve_game(game, horizon)
        pairs = [environment.resolve_game(game, horizon) for environment in self.inner]
        for required_game, _ in pairs:
            if required_game != game:  # one environment needs the vector form, so all get it
                return self.resolve_game(required_game, horizon)
        inner = tuple(environment for _, environment in pairs)
        paired = self.replace_unchecked(**{self.rows_field: inner if self.has_row_axis else inner[0]})
        contexts = paired.get_logged_contexts(horizon)
        groups = None if contexts is None else group_contexts(contexts)
        group_count = 0 if groups is None else int(groups.max())
        remedy = "Apply the change to the log itself, and replay that."
        check_limit(group_count * game.n_actions, MAX_GROUP_ENTRIES, "repeated contexts × actions", remedy)
        return game, paired.replace_unchecked(context_groups=groups, group_count=group_count).for_game(game)

    def check(self, game: AnyGame, horizon: int, seeds: int) -> None:
        if not self.inner:
            super().check(game, horizon, seeds)
        for environment in self.inner:
            environment.check(game, horizon, seeds)

    def check_smooth(self, game: AnyGame, moving: set[str]) -> None:
        for index, environment in enumerate(self.inner):
            prefix = f"{self.rows_field}.{index}." if self.has_row_axis else f"{self.rows_field}."
            inner_fields = {name.removeprefix(prefix) for name in moving if name.startswith(prefix)}
            environment.check_smooth(game, inner_fields | (moving & {"loss", "learner"}))

    def compute_gaps(self, rules: Rules) -> Array | None:
        if not self.inner:
            return super().compute_gaps(rules)
        inner_gaps = [environment.compute_gaps(rules) for environment in self.inner]
        known_gaps = [gaps for gaps in inner_gaps if gaps is not None]
        return jnp.vstack(known_gaps) if known_gaps else None

    def to_dict(self) -> dict[str, Any]:
        settings = DistributionEnvironment.to_dict(self.replace_unchecked(context_groups=None))
        del settings["context_groups"], settings["group_count"]
        return settings

    def script(self, start: int, stop: int, runs: np.ndarray) -> PyTree:
        inner_scripts = tuple(environment.script(start, stop, runs) for environment in self.inner)
        return Nested(None, inner_scripts, slice_rounds(self.context_groups, start, stop, runs))

    def setup(self, rules: Rules, horizon: Index) -> Nested:
        inner_data = tuple(environment.setup(rules, horizon) for environment in self.inner)
        group_row = jnp.zeros((2, rules.n_actions)) if self.group_count else None
        return Nested(self.setup_wrapper(rules, horizon), inner_data, group_row)

    def init(self, data: Nested) -> Nested:
        inner_states = tuple(environment.init(data.inner[i]) for i, environment in enumerate(self.inner))
        group_gaps = jnp.tile(data.groups, (self.group_count + 1, 1, 1)) if self.group_count else None
        return Nested(self.init_wrapper(), jax.tree.map(jnp.asarray, inner_states), group_gaps)

    def context(self, data: Nested, state: Nested, now: Now, cue: Nested) -> Array | None:
        contexts = [
            environment.context(data.inner[i], state.inner[i], now, cue.inner[i])
            for i, environment in enumerate(self.inner)
        ]
        return None if all(context is None for context in contexts) else self.select_context(contexts, cue)

    def context_residual(self, data: Nested, state: Nested, now: Now, cue: Nested) -> Array | None:
        residuals = [
            environment.context_residual(data.inner[i], state.inner[i], now, cue.inner[i])
            for i, environment in enumerate(self.inner)
        ]
        known_residuals = [residual for residual in residuals if residual is not None]
        if not known_residuals:
            return None
        zeros = jnp.zeros_like(known_residuals[0])
        return self.select_context([zeros if residual is None else residual for residual in residuals], cue)

    def respond(self, data: Nested, state: Nested, turn: Turn) -> tuple[Nested, Outcome]:
        state, outcome = self.respond_wrapper(data, state, turn)
        if not self.group_count:
            return state, outcome
        group_gaps, outcome = update_group_gaps(state.groups, turn.cue.groups, outcome)
        return state._replace(groups=group_gaps), outcome

    def update(self, data: Nested, state: Nested, played: Played) -> Nested:
        states = [environment.update(data.inner[i], state.inner[i], played) for i, environment in enumerate(self.inner)]
        return state._replace(inner=tuple(states))

    def report(self, data: Nested, state: Nested) -> Report:
        reports = [environment.report(data.inner[i], state.inner[i]) for i, environment in enumerate(self.inner)]
        return merge_reports({}, reports)

    def totals(self, data: Nested, state: Nested) -> Report:
        totals = [environment.totals(data.inner[i], state.inner[i]) for i, environment in enumerate(self.inner)]
        return merge_reports(self.totals_wrapper(data.wrapper, state.wrapper), totals)

    @abc.abstractmethod
    def setup_wrapper(self, rules: Rules, horizon: Index) -> PyTree:
        """Return the wrapper's part of the data."""

    @abc.abstractmethod
    def init_wrapper(self) -> PyTree:
        """Return the wrapper's part of the initial state."""

    def select_context(self, contexts: Sequence[Any], cue: Nested) -> Array:
        """Return the round's context, given that of each wrapped environment."""
        return contexts[0]

    @abc.abstractmethod
    def respond_wrapper(self, data: Nested, state: Nested, turn: Turn) -> tuple[Nested, Outcome]:
        """Return what `respond` does, apart from the comparator of logged contexts."""

    def totals_wrapper(self, data: PyTree, state: PyTree) -> Report:
        """Return the wrapper's totals, given its parts of the data and the state."""
        return {}


def merge_reports(wrapper_report: Report, inner_reports: Sequence[Report]) -> Report:
    """Return all entries in one report. A name that is not unique gets the prefix `inner0_`, `inner1_` and so on."""
    name_counts = Counter(itertools.chain(wrapper_report, *inner_reports))
    return wrapper_report | {
        name if name_counts[name] == 1 else f"inner{index}_{name}": value
        for index, report in enumerate(inner_reports)
        for name, value in report.items()
    }
