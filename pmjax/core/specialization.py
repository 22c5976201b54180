"""Preparation of a learner for a game: specialisation through all nested learners, and `setup`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from pmjax.core.learner import Learner
from pmjax.core.per_run import PerRun, flatten_per_run, get_per_run_values, is_per_run, select_run
from pmjax.core.pytree_dataclass import is_fully_builtin
from pmjax.core.types import PyTree
from pmjax.games.base import AnyGame
from pmjax.util.errors import InputError, UnsupportedGameError
from pmjax.util.validation import is_traced

_PROBE_HORIZON = 1000


class UnsupportedLearnerError(UnsupportedGameError):
    """The `plays` or `contextual` declaration of a learner excludes the game."""


def _is_learner(value: object) -> bool:
    return isinstance(value, Learner)


def get_nested_learners(learner: Learner) -> list[Learner]:
    """Return the outermost learners in the fields of `learner`, including those in tuples, lists and dictionaries."""
    return list(filter(_is_learner, jax.tree.leaves(vars(learner), _is_learner)))


def walk_learners(learner: Learner) -> list[Learner]:
    """Return `learner` and the learners nested in it at every depth."""
    return [learner, *(descendant for child in get_nested_learners(learner) for descendant in walk_learners(child))]


def map_nested_learners(function: Callable[[Learner], Learner], learner: Learner) -> Learner:
    """Return `learner` with `function` applied to each of `get_nested_learners(learner)`."""
    changes = {
        name: jax.tree.map(lambda leaf: function(leaf) if _is_learner(leaf) else leaf, value, is_leaf=_is_learner)
        for name, value in vars(learner).items()
        if any(map(_is_learner, jax.tree.leaves(value, _is_learner)))
    }
    return learner.replace_unchecked(**changes) if changes else learner


def specialize_learner(learner: Learner, game: AnyGame) -> Learner:
    """Return the learner that plays `game`: the result of `for_game`, with its nested learners specialised too.

    Raises:
        UnsupportedLearnerError: if `learner`, or a learner that it sets up, does not support the kind of game.
    """
    if learner.is_specialized:
        return learner
    _check_supported(learner, game)
    specialized = learner.for_game(game)
    if specialized.is_builtin and not learner.is_builtin:  # a user's `for_game` chose a built-in learner
        return specialize_learner(specialized, game)
    return specialize_nested(specialized, game, walk_learners(learner))


def specialize_nested(learner: Learner, game: AnyGame, originals: Sequence[Learner] | None = None) -> Learner:
    """Return `learner` with its nested learners specialised to `game`.

    Args:
        originals: the learners that existed before the `for_game` that returned `learner`. By default all of them.
    """
    if learner.is_specialized:
        return learner

    def specialize(nested: Learner) -> Learner:
        if originals is not None and not _is_pending(nested, originals):
            return specialize_nested(nested, game, originals)
        try:
            return specialize_learner(nested, game)
        except ValueError:
            # The outer learner may give this one another game, such as one with contexts, or not use it at all.
            nested_game = _find_nested_game(learner, nested, game)
            if nested_game is game:
                raise
        return nested if nested_game is None else specialize_learner(nested, nested_game)

    return map_nested_learners(specialize, learner)


def specialize_for_gradients(learner: Learner, originals: Sequence[Learner] | None = None) -> Learner:
    """Return `learner` with `for_gradients` applied once to it and to each nested learner."""
    if originals is None or _is_pending(learner, originals):
        originals = walk_learners(learner)
        learner = learner.for_gradients()
    return map_nested_learners(lambda nested: specialize_for_gradients(nested, originals), learner)


def _is_pending(nested: Learner, originals: Sequence[Learner]) -> bool:
    """Return False if the outer learner has already specialised `nested`. Built-in specialisation is idempotent."""
    return nested.is_builtin or any(nested is original for original in originals)


def _check_supported(learner: Learner, game: AnyGame) -> None:
    name = type(learner).__name__
    inherits_plays = getattr(learner.plays, "__func__", None) is vars(Learner)["plays"].__func__
    defers_to_nested = inherits_plays and get_nested_learners(learner)
    if not (defers_to_nested or learner.plays(game)):
        game_name = f" ({game.name})" if game.name else ""
        hint = "" if learner.is_builtin else " If it supports such games, override its `plays`."
        raise UnsupportedLearnerError(f"{name} cannot play this {game.kind}{game_name}.{hint}")
    if learner.contextual and not game.n_features:
        raise UnsupportedLearnerError(f"{name} cannot play without contexts, and there are none.")


def _find_nested_game(outer: Learner, nested: Learner, game: AnyGame) -> AnyGame | None:
    """Return the game that `outer.setup(game)` passes to `nested.setup`, or None if it never calls that method."""
    recorded_games = []

    def record_game(nested_game: AnyGame, horizon: int) -> None:
        recorded_games.append(nested_game)

    probe = nested.replace_unchecked(setup=record_game)
    with suppress(Exception):  # the probe returns no data, so the rest of `setup` may fail in any way
        map_nested_learners(lambda child: probe if child is nested else child, outer).setup(game, _PROBE_HORIZON)
        if not recorded_games:
            return None
    return recorded_games[0] if recorded_games else game


def setup_learner(learner: Learner, game: AnyGame, horizon: int) -> PyTree:
    """Return `learner.setup(game, horizon)`. Data that depends on a per-run field becomes a `PerRun`.

    Raises:
        InputError: if `setup` reads a traced field, or the shapes of its data depend on a per-run field.
    """
    if is_fully_builtin(learner):  # a built-in `setup` reads no numeric field
        return select_run(learner, 0).setup(game, horizon)
    leaves, is_per_run_leaf, _ = flatten_per_run(learner)
    is_traced_leaf = list(map(is_traced, leaves))
    check_setup_ignores(learner, game, horizon, is_traced_leaf)
    if not _setup_reads(learner, game, horizon, is_per_run_leaf):
        with jax.ensure_compile_time_eval():
            return select_run(learner, 0).setup(game, horizon)

    per_run_arrays = [array for array in get_per_run_values(learner).values() if not is_traced(array)]
    value_rows = np.hstack([array.reshape(len(array), -1) for array in per_run_arrays])
    _, distinct_runs, distinct_index = np.unique(value_rows, axis=0, return_index=True, return_inverse=True)
    with jax.ensure_compile_time_eval():
        distinct_data = [select_run(learner, run).setup(game, horizon) for run in distinct_runs.tolist()]
    if len({str(jax.tree.map(np.shape, data)) for data in distinct_data}) > 1:
        raise InputError(
            "The shapes that the learner's setup returns depend on a per_run field "
            f"({', '.join(get_per_run_values(learner))}). All runs share their shapes, so make one call for each value."
        )

    def merge_leaves(*values: Any) -> Any:
        stacked = np.stack(values)
        return values[0] if (stacked == stacked[0]).all() else PerRun(stacked[distinct_index])

    return jax.tree.map(merge_leaves, *distinct_data)


def check_setup_ignores(learner: Learner, game: AnyGame, horizon: int, leaf_mask: Sequence[bool]) -> None:
    """Raise an InputError if `setup` reads a leaf of `flatten_runs(learner)` that `leaf_mask` selects."""
    if is_fully_builtin(learner) or not _setup_reads(learner, game, horizon, leaf_mask):
        return
    paths = [path for path, _ in jax.tree.leaves_with_path(learner, is_per_run)]
    names = [
        jax.tree_util.keystr(paths[index], simple=True, separator=".")
        for index in np.flatnonzero(leaf_mask)
        if _setup_reads(learner, game, horizon, np.arange(len(paths)) == index)
    ]
    raise InputError(
        f"The learner's setup reads {', '.join(names)}. setup runs on the host, so it cannot be "
        "traced or differentiated in a field. Read the field in init or in the round's methods instead, or call "
        "sensitivity with method='differences'."
    )


def _setup_reads(learner: Learner, game: AnyGame, horizon: int, leaf_mask: Sequence[bool] | np.ndarray) -> bool:
    """Return whether `setup` depends on the leaves in `leaf_mask`, by running it with tracers in their place."""
    if not any(leaf_mask):
        return False
    leaves, structure = jax.tree.flatten(select_run(learner, 0))
    # Leaves that are traced already and not selected need a concrete value, which the answer does not depend on.
    leaves = [np.ones(leaf.shape, leaf.dtype) if is_traced(leaf) else leaf for leaf in leaves]

    def returns_tracers(tracers: list[Any]) -> bool:
        mixed = [tracers[index] if selected else leaves[index] for index, selected in enumerate(leaf_mask)]
        with jax.ensure_compile_time_eval():
            return is_traced(jax.tree.unflatten(structure, mixed).setup(game, horizon))

    answers = []
    try:
        jax.eval_shape(lambda tracers: answers.append(returns_tracers(tracers)), leaves)
    except TypeError, ValueError, AttributeError:  # NumPy or Python needed the value of a tracer
        jax.tree.unflatten(structure, leaves).setup(game, horizon)  # raises the error if it has another cause
        return True
    return answers[0]
