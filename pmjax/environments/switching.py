"""Distributions or environments that alternate at given rounds."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.environment import Environment, Played, Turn, find_feedback_schedule, host_field
from pmjax.core.rules import Outcome, Rules
from pmjax.core.types import Index, PyTree
from pmjax.environments.distribution import OutcomeDistribution
from pmjax.environments.stochastic import Stochastic
from pmjax.environments.wrapper import EnvironmentWrapper, Nested
from pmjax.util.display import format_list
from pmjax.util.errors import InputError
from pmjax.util.validation import check_number, validate_integer, validate_real_array


class Switching(EnvironmentWrapper):
    """Phases that cycle through n distributions or environments.

    Phase j uses `distributions[j % n]` and lasts `lengths[j % n] * growth**j` rounds, rounded to an integer.

    >>> doubling = Switching([[0.2, 0.8], [0.8, 0.2]], lengths=1, growth=2)
    >>> doubling.script(0, 8, None).tolist()
    [0, 1, 1, 0, 0, 0, 0, 1]
    >>> from pmjax import Contextual
    >>> Switching([Contextual([1.0, 2.0]), Contextual([-1.0, -2.0])], lengths=500).n_features
    2

    Args:
        distributions: [n, d], or a list of any environments. Each environment sees the round of the whole run, so a
            `Replay` supplies that row of its log. Its state changes only in its own phases. All phases need
            contexts of one length, or none. Labelled contexts are matched by label.
        lengths: one length for all phases, or one for each of `distributions`.
        growth: the factor by which each phase is longer than the previous one.
    """

    is_builtin = True
    rows_field: ClassVar[str] = "distributions"
    distribution_field: ClassVar[str | None] = "distributions"
    has_row_axis: ClassVar[bool] = True

    distributions: Any
    lengths: Any = host_field(static=True)
    growth: float = host_field(1.0, static=True)

    def __post_init__(self) -> None:
        phases = self.distributions
        if isinstance(phases, list | tuple) and any(isinstance(phase, Environment) for phase in phases):
            environments = (phase if isinstance(phase, Environment) else Stochastic(phase) for phase in phases)
            vars(self).update(distributions=tuple(environments))
        super().__post_init__()

    def normalize_fields(self) -> dict[str, Any]:
        if self.inner and isinstance(self.distributions, Environment):
            raise InputError(f"distributions is {self.distributions!r:.60}. Give a list, with an item for each phase.")
        fields = super().normalize_fields()
        phase_count = len(self.inner) or fields.get("distributions", self).shape[0]
        lengths = validate_real_array("lengths", self.lengths)
        if lengths.shape not in ((), (phase_count,)):
            raise InputError(
                f"lengths has shape {lengths.shape}. Give one length, or one for each of {phase_count} distributions."
            )
        lengths = np.broadcast_to(lengths, phase_count).tolist()
        return fields | {"lengths": tuple(validate_integer("A length", length, 1, 2**62) for length in lengths)}

    def validate(self) -> None:
        super().validate()
        check_number("growth", self.growth, 1)
        find_feedback_schedule(self)  # rejects phases with different delays
        feature_counts = [environment.n_features for environment in self.inner]
        if len(set(feature_counts)) > 1:
            raise InputError(f"The phases have contexts of lengths {feature_counts}. Give all phases the same length.")
        for names in filter(None, (environment.get_context_names() for environment in self.inner)):
            if set(names) != set(self.get_context_names() or ()):
                raise InputError(
                    f"One phase's contexts are labelled {format_list(self.get_context_names() or ())}, and another's "
                    f"{format_list(names)}. Give all phases the same labels."
                )

    def compute_phases(self, start: int, stop: int) -> np.ndarray:
        """Return the index into `distributions` of each of the rounds start..stop-1."""
        phase_numbers = compute_phase_numbers(self.lengths, self.growth, np.arange(start, stop))
        return (phase_numbers % len(self.lengths)).astype(np.int32)

    def get_logged_contexts(self, horizon: int) -> np.ndarray | None:
        logs = [environment.get_logged_contexts(horizon) for environment in self.inner]
        if all(log is None for log in logs):
            return None
        run_count = max(len(log) for log in logs if log is not None)
        contexts = np.full((run_count, horizon, self.n_features), np.nan)
        phases = self.compute_phases(0, horizon)
        for phase, log in enumerate(logs):
            if log is not None and len(log) in (1, run_count):  # `check` reports a log of another size
                rounds = np.flatnonzero(phases[: log.shape[1]] == phase)
                contexts[:, rounds] = _reorder_features(log[:, rounds], self.inner[phase], self)
        return contexts

    def script(self, start: int, stop: int, runs: np.ndarray) -> PyTree:
        phases = self.compute_phases(start, stop)
        return super().script(start, stop, runs)._replace(wrapper=phases) if self.inner else phases

    def setup_wrapper(self, rules: Rules, horizon: Index) -> OutcomeDistribution | None:
        return None if self.inner else self.make_distribution(rules)

    def init_wrapper(self) -> Index | None:
        """Return the phase of the latest round, which `update` needs."""
        return jnp.int32(0) if self.inner else None

    def select_context(self, contexts: Sequence[Any], cue: Nested) -> Array:
        ordered = [
            _reorder_features(jnp.asarray(context, jnp.float32), environment, self)
            for environment, context in zip(self.inner, contexts, strict=True)
        ]
        return jnp.stack(ordered)[cue.wrapper]

    def respond_wrapper(self, data: Nested, state: Nested, turn: Turn) -> tuple[Nested, Outcome]:
        if not self.inner:
            return state, jax.tree.map(lambda rows: rows[turn.cue], data.wrapper).sample_outcome(turn)
        current_phase = turn.cue.wrapper
        inner_states = []
        outcomes = []
        for phase, environment in enumerate(self.inner):
            now = turn.now._replace(
                context=_reorder_features(turn.now.context, self, environment),
                context_residual=_reorder_features(turn.now.context_residual, self, environment),
            )
            inner_turn = turn._replace(now=now, cue=turn.cue.inner[phase])
            inner_state, outcome = environment.respond(data.inner[phase], state.inner[phase], inner_turn)
            inner_states.append(inner_state)
            outcomes.append(outcome)
        selected = outcomes[0]
        for phase, outcome in enumerate(outcomes[1:], 1):
            selected = turn.rules.select_outcome(current_phase == phase, outcome, selected)
        # `update` needs both states: the new one of the current phase, and the previous ones of the others.
        return state._replace(wrapper=current_phase, inner=(state.inner, tuple(inner_states))), selected

    def update(self, data: Nested, state: Nested, played: Played) -> Nested:
        if not self.inner:
            return state
        previous_states, responded_states = state.inner
        updated_states = super().update(data, state._replace(inner=responded_states), played).inner

        def select_state(phase: int) -> PyTree:
            is_current = state.wrapper == phase
            return jax.tree.map(lambda x, y: jnp.where(is_current, x, y), updated_states[phase], previous_states[phase])

        return state._replace(inner=tuple(map(select_state, range(len(self.inner)))))


def compute_phase_numbers(lengths: tuple[int, ...], growth: float, rounds: np.ndarray) -> np.ndarray:
    """Return the number j of the phase of a `Switching` that contains each of `rounds`. Both are counted from 0."""
    cycles: Any = 0
    if growth == 1:
        cycles, rounds = np.divmod(rounds, min(sum(lengths), int(rounds.max()) + 1))
    phase_count = len(lengths)
    while _compute_phase_ends(lengths, float(growth), phase_count)[-1] <= rounds.max():
        phase_count *= 2
    phase_ends = _compute_phase_ends(lengths, float(growth), phase_count)
    return cycles * len(lengths) + np.searchsorted(phase_ends, rounds, side="right")


def _reorder_features(contexts: Any, source: Environment, target: Environment) -> Any:
    """Return `contexts`, [..., D], in the order of the context names of `target` instead of those of `source`."""
    source_names = source.get_context_names()
    target_names = target.get_context_names()
    if contexts is None or source_names is None or target_names is None:
        return contexts
    return contexts[..., np.array([source_names.index(name) for name in target_names])]


@lru_cache(maxsize=256)
def _compute_phase_ends(lengths: tuple[int, ...], growth: float, phase_count: int) -> np.ndarray:
    """Return the round after each of the first `phase_count` phases."""
    with np.errstate(over="ignore"):
        return np.cumsum(np.round(np.resize(lengths, phase_count) * growth ** np.arange(phase_count)))
