"""Logged outcomes, and their contexts."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array

from pmjax.core.environment import Environment, Turn, host_field
from pmjax.core.per_run import PerRun
from pmjax.core.randomness import Now
from pmjax.core.rules import Outcome, Rules
from pmjax.core.rules_factory import make_rules
from pmjax.core.types import Index
from pmjax.environments.context_groups import compute_comparator_gaps, group_contexts
from pmjax.environments.distribution import OutcomeDistribution
from pmjax.environments.logs import (
    compute_float32_residual,
    convert_contexts,
    format_context_digest,
    format_digest,
    needs_float64,
    slice_rounds,
    to_finite_array,
)
from pmjax.environments.means import align_with_parameters
from pmjax.games.arm_game import to_outcome_indices
from pmjax.games.base import AnyGame, is_list
from pmjax.games.limits import MAX_OUTCOMES
from pmjax.util.errors import InputError
from pmjax.util.labels import Labels, align_rows, is_pandas, split_labels
from pmjax.util.names import check_names
from pmjax.util.validation import check_real_dtype, is_traced, validate_integer, validate_real_array


class ReplayLog(NamedTuple):
    """A log in the form in which rounds read it. On the host each array is [1 or seeds, rounds, ...]."""

    outcome: Any  # uint16 indices, or float32 rows
    context: Any = None
    comparator_gap: Any = None  # see `context_groups`
    outcome_residual: Any = None
    context_residual: Any = None


class Replay(Environment):
    """Logged outcomes, which all runs share or which have a first axis for the runs. A run may end before the log.

    >>> Replay([0, 1, 1]).outcomes.shape
    (3,)
    >>> Replay(["rotten", "good"], contexts=[[0.5, 1], [-2, 1]]).n_features
    2

    Args:
        outcomes: [rounds] or [seeds, rounds] in a finite game: indices counted from 0, or the game's outcome names. In
            a game of arms an outcome is a row with each arm's loss, and in a `LinearGame` a row θ_t.
        contexts: [rounds, D] or [seeds, rounds, D]. Regret is then against the action that has been best for each
            distinct context. They keep about 14 digits, and must be finite.
        labels: the arms or parameters that the columns of `outcomes` refer to. A DataFrame supplies its own.
        context_names: the labels of a context's entries. A DataFrame supplies its own.
    """

    is_builtin = True

    outcomes: Any = host_field()
    contexts: Any = host_field(None)
    labels: Labels | None = host_field(None, static=True, kw_only=True)
    context_names: Labels | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})
    uses_float64: bool | None = host_field(None, static=True, kw_only=True)  # derived from `contexts`
    log: ReplayLog | None = host_field(None, kw_only=True)  # set by `resolve_game`
    center: Any = dataclasses.field(default=None, kw_only=True)  # subtracted from the rows of `log`, for precision

    def __post_init__(self) -> None:
        outcomes, contexts = (x.values if isinstance(x, PerRun) else x for x in (self.outcomes, self.contexts))
        fields: dict[str, Any] = {"log": None, "center": None}
        if contexts is not None:
            contexts, names = convert_contexts(align_rows(outcomes, contexts, "outcomes and contexts"))
            fields["contexts"] = contexts[:, None] if contexts.ndim == 1 else contexts
            fields["context_names"] = names or self.context_names
        if is_pandas(outcomes) and outcomes.ndim == 2:
            outcomes, fields["labels"] = split_labels(outcomes)
        vars(self).update(fields, outcomes=_convert_outcomes(outcomes))
        super().__post_init__()

    def normalize_fields(self) -> dict[str, Any]:
        has_rows = self.contexts is not None and self.contexts.ndim > 1 and self.contexts.size > 0
        return {"uses_float64": has_rows and needs_float64(self.contexts)}

    def validate(self) -> None:
        if self.contexts is not None and (self.contexts.ndim not in (2, 3) or not self.contexts.size):
            raise InputError(f"contexts has shape {self.contexts.shape}. It must be [rounds, D] or [seeds, rounds, D].")

    @property
    def n_features(self) -> int:
        return 0 if self.contexts is None else self.contexts.shape[-1]

    def get_context_names(self) -> Labels | None:
        return self.context_names

    def get_logged_contexts(self, horizon: int) -> np.ndarray | None:
        return None if self.contexts is None else _add_run_axis(self.contexts, 3)[:, :horizon]

    def resolve_game(self, game: Any, horizon: int) -> tuple[Any, Self]:
        """Rows of 0s and 1s are outcomes of a finite game of arms. Other rows need the game's vector form."""
        outcomes = self.outcomes
        if outcomes.dtype.kind == "U":
            outcomes = _look_up_outcomes(outcomes, game)
        elif self._has_vector_outcomes(game, horizon):
            if self.labels is not None:
                outcomes = align_with_parameters(outcomes, self.labels, game)
            indices = to_outcome_indices(outcomes) if game.is_finite else None
            if indices is None:
                game = game.vector_form
            else:
                outcomes = indices
        if game.is_finite:
            _check_indices(outcomes, game)
        else:
            _check_vectors(outcomes, game)
        outcomes = _add_run_axis(outcomes, 2 if game.is_finite else 3)

        center = None
        if game.is_finite:
            log = ReplayLog(outcomes.astype(np.uint16))
        elif getattr(make_rules(game), "needs_float64", False):
            log = ReplayLog(outcomes.astype(np.float32), outcome_residual=compute_float32_residual(outcomes))
        elif game.domain == "space":
            center = np.median(outcomes.reshape(-1, game.dimension), axis=0)
            log = ReplayLog((outcomes - center).astype(np.float32))
        else:
            log = ReplayLog(outcomes.astype(np.float32))
        if self.contexts is not None:
            contexts = _add_run_axis(self.contexts, 3)
            _check_same_size(outcomes, contexts)
            log = log._replace(
                context=contexts.astype(np.float32, copy=False),
                context_residual=compute_float32_residual(contexts) if self.uses_float64 else None,
                comparator_gap=_compute_log_comparator_gaps(game, outcomes[:, :horizon], contexts[:, :horizon]),
            )
        return game, self.replace_unchecked(log=log, center=center)

    def _has_vector_outcomes(self, game: Any, horizon: int) -> bool:
        """Return whether the last axis of `outcomes` has the arms or parameters, and not the rounds."""
        if not game.is_finite:
            return True
        if self.outcomes.ndim == 1 or game.arms is None or self.outcomes.shape[-1] != game.arms.dimension:
            return False
        return self.outcomes.ndim == 3 or self.outcomes.dtype.kind == "f" or self.outcomes.shape[-1] < horizon

    def get_log_shape(self, game: AnyGame) -> tuple[int | None, int]:
        """Return `(run_count, round_count)` of the log in `game`. `run_count` is None if all runs share the log."""
        game, paired = self.resolve_game(game, 1)
        run_counts = [len(array) for array in paired._get_per_run_arrays().values()]
        return next(iter(run_counts), None), paired._get_log().outcome.shape[1]

    def _get_log(self) -> ReplayLog:
        return self.log or ReplayLog(_add_run_axis(self.outcomes, 2))

    def _get_per_run_arrays(self) -> dict[str, np.ndarray]:
        """Return those of `outcomes` and `contexts` that were given with a run axis, by name."""
        arrays = {}
        outcomes = self._get_log().outcome
        if len(outcomes) > 1 or outcomes.shape[:2] == self.outcomes.shape[:2]:
            arrays["outcomes"] = self.outcomes
        if np.ndim(self.contexts) == 3:
            arrays["contexts"] = self.contexts
        return arrays

    def check(self, game: AnyGame, horizon: int, seeds: int) -> None:
        round_count = self._get_log().outcome.shape[1]
        if round_count < horizon:
            raise InputError(
                f"outcomes has shape {self.outcomes.shape}, which is {round_count:,} rounds, but horizon is "
                f"{horizon:,}. Use a shorter horizon or a longer log."
            )
        for name, array in self._get_per_run_arrays().items():
            if len(array) != seeds:
                raise InputError(
                    f"{name} has shape {array.shape}, which is {len(array):,} runs, but seeds is {seeds:,}. "
                    f"Set seeds={len(array)}, or omit the first axis to share the log between all runs."
                )

    def check_smooth(self, game: AnyGame, moving: set[str]) -> None:
        if "loss" in moving and self.contexts is not None:
            raise InputError(
                "The comparator of logged contexts is computed on the host, so it has no gradient in the losses. "
                "Use sensitivity with method='differences'."
            )

    def to_dict(self) -> dict[str, Any]:
        """Return the settings, with each array as its shape and SHA-256 digest."""
        settings: dict[str, Any] = {"name": "replay", "outcomes": format_digest(self.outcomes)}
        if self.contexts is not None:
            settings["contexts"] = format_context_digest(self.contexts, bool(self.uses_float64))
        if self.context_names is not None:
            settings["context_names"] = list(self.context_names)
        return settings

    def script(self, start: int, stop: int, runs: np.ndarray) -> ReplayLog:
        return ReplayLog(*(slice_rounds(array, start, stop, runs) for array in self._get_log()))

    def setup(self, rules: Rules, horizon: Index) -> OutcomeDistribution | None:
        return None if self.center is None else OutcomeDistribution.from_mean(self.center, rules)

    def context(self, data: OutcomeDistribution | None, state: tuple[()], now: Now, cue: ReplayLog) -> Array | None:
        return cue.context

    def context_residual(self, data: Any, state: tuple[()], now: Now, cue: ReplayLog) -> Array | None:
        return cue.context_residual

    def respond(self, data: OutcomeDistribution | None, state: tuple[()], turn: Turn) -> tuple[tuple[()], Outcome]:
        outcome = turn.rules.replay_outcome(turn.cue.outcome, turn.cue.outcome_residual)
        if data is not None:
            outcome = turn.rules.replay_outcome(turn.cue.outcome + data.mean)._replace(loss=outcome.loss + data.gaps)
        if turn.cue.comparator_gap is not None:
            outcome = outcome._replace(comparator_gap=turn.cue.comparator_gap / turn.rules.scale)
        return state, outcome


def _add_run_axis(array: np.ndarray, ndim: int) -> np.ndarray:
    return array if array.ndim == ndim else array[None]


def _convert_outcomes(outcomes: Any) -> np.ndarray:
    """Return a copy of `outcomes` as names, as uint16 if they can all be indices, or else as float64."""
    if is_traced(outcomes):
        return outcomes
    check_real_dtype("outcomes", outcomes)
    first_entry = outcomes
    depth = 0
    while is_list(first_entry) and len(first_entry):
        first_entry = next(iter(first_entry))
        depth += 1
    if isinstance(first_entry, str) and depth:
        array = np.array(outcomes, str)
    elif isinstance(first_entry, bool | np.bool_) or depth > 1 and not _has_integer_dtype(outcomes):
        array = to_finite_array("outcomes", outcomes, float)
    else:
        array = np.asarray(outcomes) if _has_integer_dtype(outcomes) else validate_real_array("outcomes", outcomes)
    if array.ndim not in (1, 2, 3) or not array.size:
        raise InputError(f"outcomes has shape {array.shape}. It must be [rounds] or [seeds, rounds].")
    if array.dtype.kind == "U":
        return array
    invalid_index = _find_invalid_index(array)
    if invalid_index is not None and array.ndim == 1:
        validate_integer("An outcome", invalid_index, 0, MAX_OUTCOMES - 1)
    return array.astype(np.uint16 if invalid_index is None else float)


def _has_integer_dtype(value: Any) -> bool:
    return getattr(getattr(value, "dtype", None), "kind", None) in ("i", "u")


def _find_invalid_index(outcomes: np.ndarray) -> float | None:
    """Return an entry that is negative, fractional or too large for an outcome's index, if there is one."""
    invalid = [extreme.item() for extreme in (outcomes.min(), outcomes.max()) if not 0 <= extreme < MAX_OUTCOMES]
    if outcomes.dtype.kind == "f":
        invalid += outcomes[outcomes % 1 != 0][:1].tolist()
    return next(iter(invalid), None)


def _look_up_outcomes(names: np.ndarray, game: AnyGame) -> np.ndarray:
    """Return the index of each of the outcome `names`, with the same shape."""
    if not game.is_finite:
        raise InputError(f"outcomes holds text, but in a {game.kind} an outcome is a row of {game.dimension} numbers.")
    distinct_names, inverse = np.unique(names, return_inverse=True)
    check_names("outcome", distinct_names.tolist(), game.coordinate_names)
    return np.array([game.coordinate_names.index(name) for name in distinct_names])[inverse]


def _compute_log_comparator_gaps(game: AnyGame, outcomes: np.ndarray, contexts: np.ndarray) -> np.ndarray | None:
    """Return the comparator gaps [1 or seeds, rounds] in the game's units, or None if they are all 0."""
    groups = group_contexts(contexts)
    if groups is None:
        return None

    def compute_losses(rows: np.ndarray) -> np.ndarray:
        return game.loss_matrix.T[rows] if game.is_finite else rows @ game.loss_matrix.T

    comparator_gaps = np.stack(
        [
            compute_comparator_gaps(
                groups[run % len(groups)], outcomes[run % len(outcomes)], compute_losses, game.n_actions
            )
            for run in range(max(len(outcomes), len(groups)))
        ]
    )
    return comparator_gaps if comparator_gaps.any() else None


def _check_same_size(outcomes: np.ndarray, contexts: np.ndarray) -> None:
    """Raise an InputError unless both arrays, [1 or seeds, rounds, ...], have the same rounds and runs."""
    if outcomes.shape[1] != contexts.shape[1]:
        raise InputError(f"A run has {outcomes.shape[1]:,} outcomes but {contexts.shape[1]:,} contexts. Give one each.")
    if len({len(outcomes), len(contexts)} - {1}) > 1:
        raise InputError(f"There are outcomes for {len(outcomes):,} runs but contexts for {len(contexts):,}.")


def _check_vectors(outcomes: np.ndarray, game: Any) -> None:
    if outcomes.ndim == 1:
        raise InputError(
            f"outcomes has one number for each round, but in a {game.kind} an outcome is a row of "
            f"{game.dimension}. Give [rounds, {game.dimension}]."
        )
    game.check_parameters("outcomes", outcomes)


def _check_indices(outcomes: Any, game: AnyGame) -> None:
    if outcomes.ndim == 3:
        raise InputError(f"outcomes has shape {outcomes.shape}. In this game it must be [rounds] or [seeds, rounds].")
    if is_traced(outcomes):
        return
    if outcomes.dtype.kind == "f":
        validate_integer("An outcome", _find_invalid_index(outcomes), 0, game.dimension - 1)
    if outcomes.max() >= game.dimension:
        raise InputError(
            f"outcomes holds {outcomes.max()}, but the game's outcomes are 0 to {game.dimension - 1}. "
            "If they are counted from 1, subtract 1."
        )
