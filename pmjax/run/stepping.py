"""A learner's steps, compiled for a single run whose actions and feedback come from outside the simulator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pmjax.core.bound_learner import BoundLearner
from pmjax.core.delayed_update import DelayedUpdate
from pmjax.core.learner import Decision, Learner, Observation
from pmjax.core.per_run import get_per_run_values
from pmjax.core.pytree_dataclass import cast_to_32_bit, is_fully_builtin, static
from pmjax.core.randomness import Now, make_key
from pmjax.core.types import ActionVector, BoolScalar, Index, Key, PyTree, Report
from pmjax.engines.executables import compile_jaxpr
from pmjax.engines.fingerprint import Fingerprint
from pmjax.engines.lanes.mapping import map_runs
from pmjax.engines.tracing import (
    bypass_trace_cache,
    get_shapes,
    trace_graph,
    trace_jaxpr,
    trace_user_graph,
    use_default_jax_config,
)
from pmjax.games.base import AnyGame
from pmjax.run.problem import SimulationSize, check_component_types, check_not_traced, resolve_learner
from pmjax.util.errors import InputError
from pmjax.util.forks import check_not_forked

ROUNDS_PER_CALL = 1024

_PROBE_HORIZONS = 1000, 2001  # compared, to detect a learner that depends on the horizon


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedReport:
    """The real and boolean arrays of a decision's report in one float64 vector, since each output of a call costs time.

    Attributes:
        values: their concatenated entries. They are all NaN if the report is unknown.
        layout: the name, shape and dtype of each.
    """

    values: Any
    layout: tuple[tuple[str, tuple[int, ...], np.dtype], ...] = static()

    @classmethod
    @jax.enable_x64(True)
    def from_report(cls, report: Report) -> Self:
        arrays = {name: jnp.asarray(value) for name, value in report.items() if _is_real_array(value)}
        values = jnp.concatenate([jnp.zeros(0), *(array.astype(float).ravel() for array in arrays.values())])
        return cls(values, tuple((name, array.shape, array.dtype) for name, array in arrays.items()))

    def unpack(self) -> dict[str, Any]:
        """Return the report as NumPy arrays and scalars. `values` has a leading run axis of length 1."""
        values = np.asarray(self.values)[0]
        if np.isnan(values).all():
            return {}
        ends = np.cumsum([np.prod(shape, dtype=int) for _, shape, _ in self.layout])
        parts = zip(self.layout, np.split(values, ends[:-1]), strict=True)
        return {name: part.reshape(shape).astype(dtype)[()] for (name, shape, dtype), part in parts}


def _is_real_array(value: object) -> bool:
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        return isinstance(value, int | float)
    return any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool))


class DecidedRound(NamedTuple):
    """Round `t` before its feedback. `state` is what the learner's `update` receives, and `valid` describes `p`."""

    state: PyTree
    t: Index
    p: ActionVector
    action: Index
    valid: BoolScalar
    context: Array | None
    context_residual: Array | None
    report: PackedReport | None = None


class _RunConstants(NamedTuple):
    learner: BoundLearner
    key: Key


class _RowLayout(NamedTuple):
    """The layout of one step's inputs, packed into one float32 row because every argument of a call costs time.

    A row holds the action, the feedback, the propensity if `has_propensity`, and the next context. If `has_residuals`,
    the difference between each of those numbers in float64 and in float32 follows.
    """

    n_actions: int
    feedback: jax.ShapeDtypeStruct
    n_features: int
    has_propensity: bool

    @property
    def context_offset(self) -> int:
        return 1 + self.feedback.size + self.has_propensity

    @property
    def has_real_feedback(self) -> bool:
        return self.feedback.dtype.kind == "f"

    @property
    def has_residuals(self) -> bool:
        return self.has_real_feedback or self.n_features > 0

    def pack_rows(self, feedback: Sequence[float] | np.ndarray, contexts: np.ndarray) -> np.ndarray:
        """Return rows from the columns before the context, and `contexts` [..., D]. Both are in float64."""
        if not self.has_residuals:
            return np.array(feedback, np.float32)
        values = np.concatenate([feedback, contexts], axis=-1)
        rounded = values.astype(np.float32)
        return np.concatenate([rounded, values - rounded], axis=-1, dtype=np.float32)

    def make_zero_row(self) -> np.ndarray:
        return self.pack_rows(np.zeros(self.context_offset), np.zeros(self.n_features))

    def get_context(self, row: Array) -> Sequence[Array | None]:
        """Return the context and its residual."""
        return [half[self.context_offset :] for half in jnp.split(row, 2)] if self.n_features else (None, None)

    def get_observation(self, row: Array, p: ActionVector, now: Now) -> Observation:
        def get_feedback(values: Array) -> Array:
            return values[1 : 1 + self.feedback.size].reshape(self.feedback.shape).astype(self.feedback.dtype)

        residual = get_feedback(jnp.split(row, 2)[1]) if self.has_real_feedback else None
        observation = Observation(row[0].astype(jnp.int32), get_feedback(row), p, now, symbol_residual=residual)
        if not self.has_propensity:
            return observation
        return observation._replace(p=jnp.full_like(p, row[self.context_offset - 1]), target_p=p)


def _decide_round(
    layout: _RowLayout, constants: _RunConstants, run: Index, state: PyTree, t: Index, row: Array
) -> DecidedRound:
    now = Now(t, run, constants.key, *layout.get_context(row))
    decision, sampled = constants.learner.choose_action(state, now, layout.n_actions)
    state = jax.tree.map(jnp.asarray, decision.state)
    report = PackedReport.from_report(decision.report)
    return DecidedRound(
        state, t, decision.p, sampled.action, sampled.is_valid, now.context, now.context_residual, report
    )


def _start_run(layout: _RowLayout, constants: _RunConstants, run: Index, row: Array) -> DecidedRound:
    return _decide_round(layout, constants, run, constants.learner.init(), jnp.int32(0), row)


def _make_observation(
    layout: _RowLayout, constants: _RunConstants, run: Index, decided: DecidedRound, row: Array
) -> Observation:
    now = Now(decided.t, run, constants.key, decided.context, decided.context_residual)
    return layout.get_observation(row, decided.p, now)


def _make_delayed_update(
    layout: _RowLayout, constants: _RunConstants, run: Index, current: DecidedRound
) -> DelayedUpdate:
    observation = _make_observation(layout, constants, run, current, jnp.asarray(layout.make_zero_row()))
    return DelayedUpdate(constants.learner, observation)


def _store_round(layout: _RowLayout, constants: _RunConstants, run: Index, current: DecidedRound) -> DecidedRound:
    update = _make_delayed_update(layout, constants, run, current)
    return current._replace(state=update.select_stored_leaves(current.state), report=None)


def _decide_next_round(
    layout: _RowLayout, constants: _RunConstants, run: Index, current: DecidedRound, row: Array
) -> DecidedRound:
    state = _make_delayed_update(layout, constants, run, current).carry_state(current.state)
    return _decide_round(layout, constants, run, state, current.t + 1, row)


def _apply_late_feedback(
    layout: _RowLayout, constants: _RunConstants, run: Index, current: DecidedRound, stored: DecidedRound, row: Array
) -> DecidedRound:
    update = _make_delayed_update(layout, constants, run, current)
    record = update.make_record(stored.state, _make_observation(layout, constants, run, stored, row))
    return current._replace(state=update.apply_record(current.state, record))


def _advance_round(
    layout: _RowLayout, constants: _RunConstants, run: Index, current: DecidedRound, row: Array
) -> DecidedRound:
    observation = _make_observation(layout, constants, run, current, row)
    state = constants.learner.update(constants.learner.init(), Decision(current.p, current.state), observation)
    return _decide_round(layout, constants, run, state, current.t + 1, row)


def _advance_rounds(
    layout: _RowLayout, constants: _RunConstants, run: Index, current: DecidedRound, rows: Array, row_count: Index
) -> tuple[DecidedRound, Array]:
    def advance_once(index: Index, carry: tuple[DecidedRound, Array]) -> tuple[DecidedRound, Array]:
        current, probabilities = carry
        p = jnp.where(current.valid, current.p, jnp.nan)
        probabilities = lax.dynamic_update_index_in_dim(probabilities, p, index, 0)
        return _advance_round(layout, constants, run, current, rows[index])._replace(report=None), probabilities

    probabilities = jnp.zeros((len(rows), layout.n_actions), jnp.float32)
    return lax.fori_loop(jnp.int32(0), row_count, advance_once, (current._replace(report=None), probabilities))


class LearnerStepper:
    """Runs a learner on the CPU with the random bits of run 0 of `seed`.

    Every array of a `DecidedRound` has a leading run axis of length 1. Contexts are float64 arrays of length
    `game.n_features`, which may be 0.
    """

    @use_default_jax_config()
    def __init__(
        self, game: AnyGame, learner: Learner, horizon: int | None, seed: Any, has_propensity: bool = False
    ) -> None:
        size = validate_single_run(game, learner, horizon, seed)
        self._layout = _RowLayout(game.n_actions, get_shapes(game.zero_feedback), game.n_features, has_propensity)
        specialized = resolve_learner(learner, game)

        def build_constants(horizon: int) -> _RunConstants:
            bound_learner = jax.tree.map(np.array, BoundLearner(specialized, specialized.setup(game, horizon)))
            return _RunConstants(cast_to_32_bit(bound_learner), make_key(size.seed))

        constants = build_constants(size.horizon)
        self._user_code = None if is_fully_builtin(specialized) else self._fingerprint_steps(constants)
        if horizon is None and self._affects_probabilities(constants, build_constants(_PROBE_HORIZONS[1])):
            raise InputError(f"{learner.label} computes its constants from the number of rounds. Pass horizon=.")
        with jax.enable_x64(True):
            leaves, self._constants_structure = jax.tree.flatten(constants)
            self._constant_leaves = jax.device_put(leaves, jax.devices("cpu")[0])
        self._executables: dict[Callable[..., PyTree], Callable[..., PyTree]] = {}

    def start(self, context: np.ndarray) -> DecidedRound:
        """Return round 0."""
        return self._call_step(_start_run, (), self._layout.pack_rows(np.zeros(self._layout.context_offset), context))

    def advance(self, current: DecidedRound, feedback: Sequence[float], next_context: np.ndarray) -> DecidedRound:
        """Return the round after `current`, given the result of `encode_feedback` for `current`."""
        return self._call_step(_advance_round, (current,), self._layout.pack_rows(feedback, next_context))

    def store_round(self, current: DecidedRound) -> DecidedRound:
        """Return `current` with only the state that `apply_late_feedback` needs, as a dictionary by path.

        Raises:
            InputError: if the learner cannot learn from delayed feedback.
        """
        return self._call_step(_store_round, (current,))

    def decide_next_round(self, current: DecidedRound, next_context: np.ndarray) -> DecidedRound:
        """Return the round after `current`, without feedback for `current`."""
        row = self._layout.pack_rows(np.zeros(self._layout.context_offset), next_context)
        return self._call_step(_decide_next_round, (current,), row)

    def apply_late_feedback(
        self, current: DecidedRound, stored: DecidedRound, feedback: Sequence[float]
    ) -> DecidedRound:
        """Return `current` with its state updated by the `feedback` of a round that `store_round` returned."""
        row = self._layout.pack_rows(feedback, np.zeros(self._layout.n_features))
        return self._call_step(_apply_late_feedback, (current, stored), row)

    def advance_many(
        self, current: DecidedRound, feedback: np.ndarray, next_contexts: np.ndarray
    ) -> tuple[DecidedRound, np.ndarray]:
        """Apply `advance` to each of at most `ROUNDS_PER_CALL` rows.

        Returns:
            The round after the last row, without its report, and the p of each row's round, [rows, k]. An invalid p
            is NaN.
        """
        row_count = len(feedback)
        rows = np.pad(self._layout.pack_rows(feedback, next_contexts), [(0, ROUNDS_PER_CALL - row_count), (0, 0)])
        current = current._replace(report=None)
        current, probabilities = self._call_step(_advance_rounds, (current,), rows, np.int32(row_count))
        return current, np.asarray(probabilities)[0, :row_count]

    def _call_step(
        self, step: Callable[..., PyTree], batched: tuple[PyTree, ...], *shared: np.ndarray | np.generic
    ) -> Any:
        """Run `step`, compiling it on first use. The `batched` arguments have a run axis, and the `shared` do not."""
        check_not_forked()
        if step not in self._executables:
            shapes, structure = jax.tree.flatten(get_shapes((self._constant_leaves, batched, shared)))
            self._executables[step] = _compile_step(
                step, self._layout, self._constants_structure, structure, tuple(shapes), self._user_code
            )
        with (
            jax.enable_x64(True),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard_host_to_device("allow"),
        ):
            return self._executables[step](self._constant_leaves, batched, shared)

    @jax.enable_x64(True)
    def _fingerprint_steps(self, constants: _RunConstants) -> tuple[Fingerprint, str]:
        """Return a cache key for what user code computes now, which may depend on globals and closures."""

        def run_two_steps(constants: _RunConstants, run: Index, row: Array) -> DecidedRound:
            return _advance_round(self._layout, constants, run, _start_run(self._layout, constants, run, row), row)

        row = self._layout.make_zero_row()
        graph, outputs = trace_user_graph(run_two_steps, *get_shapes((constants, np.int32(0), row)))
        return Fingerprint.from_graphs(graph), str(jax.tree.structure(outputs))

    @jax.enable_x64(True)
    def _affects_probabilities(self, constants: _RunConstants, other: _RunConstants) -> bool:
        """Return whether the learner's probabilities depend on a leaf in which `constants` and `other` differ."""
        if get_shapes(constants) != get_shapes(other):
            return True
        leaf_pairs = zip(jax.tree.leaves(constants), jax.tree.leaves(other), strict=True)
        is_changed = [not np.array_equal(*pair) for pair in leaf_pairs]
        if not any(is_changed):
            return False

        def compute_probabilities(constants: _RunConstants, index: Index, rows: Array) -> Array:
            first_round = _start_run(self._layout, constants, index, rows[0])
            return _advance_rounds(self._layout, constants, index, first_round, rows, index)[1]

        rows = self._layout.make_zero_row()[None]
        with bypass_trace_cache(self._user_code is not None):
            graph, _ = trace_graph(compute_probabilities, constants, np.int32(0), rows)
        return bool(graph.find_dependent_outputs([*is_changed, False, False])[0])


def validate_single_run(game: AnyGame, learner: Learner, horizon: int | None, seed: Any) -> SimulationSize:
    """Check the arguments that do not depend on the contexts. A `horizon` of None is replaced by a placeholder."""
    check_component_types(game, learner)
    check_not_traced(game, learner, seed)
    if get_per_run_values(learner):
        raise InputError(f"{learner.label} has per_run fields, but this is one run. Give each field one value.")
    return SimulationSize.from_arguments(_PROBE_HORIZONS[0] if horizon is None else horizon, 1, seed)


def encode_feedback(game: AnyGame, action: int, feedback: Any) -> list[float]:
    """Return `action`, followed by the symbol index or the observed numbers of `feedback`."""
    return [action, *np.ravel(game.read_feedback(action, feedback)).tolist()]


@lru_cache(maxsize=16)
@jax.enable_x64(True)
@use_default_jax_config()
def _compile_step(
    step: Callable[..., PyTree],
    layout: _RowLayout,
    constants_structure: Any,
    argument_structure: Any,
    argument_shapes: tuple[Any, ...],
    user_code: object,
) -> Callable[..., PyTree]:
    """Compile `step` for one run. `user_code` is part of the cache key, so changed user code is compiled again."""

    def run_step(constant_leaves: list[Array], batched: PyTree, shared: PyTree) -> PyTree:
        constants = jax.tree.unflatten(constants_structure, constant_leaves)
        runs = jnp.zeros(1, jnp.int32)
        return map_runs(lambda run, arguments: step(layout, constants, run, *arguments, *shared), runs, batched)

    with bypass_trace_cache(user_code is not None), jax.default_device(jax.devices("cpu")[0]):
        jaxpr, outputs = trace_jaxpr(run_step, *jax.tree.unflatten(argument_structure, argument_shapes))
    executable = compile_jaxpr(jaxpr, jax.devices("cpu")[0])
    output_structure = jax.tree.structure(outputs)
    return lambda *arguments: jax.tree.unflatten(output_structure, executable(*jax.tree.leaves(arguments)))
