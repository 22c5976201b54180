"""`history_probabilities`: a learner's distributions along a recorded history."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from pmjax.core.learner import Learner
from pmjax.environments.logs import convert_contexts, to_finite_array
from pmjax.games.base import AnyGame, to_python
from pmjax.run.problem import MAX_HORIZON, check_component_types
from pmjax.run.stepping import ROUNDS_PER_CALL, LearnerStepper, encode_feedback
from pmjax.util.errors import InputError
from pmjax.util.labels import align_rows, is_pandas
from pmjax.util.names import check_names
from pmjax.util.progress import progress_bar
from pmjax.util.validation import validate_integer

_MIN_PROPENSITY = 1e-30  # leaves float32 room for importance weights


def history_probabilities(
    game: AnyGame,
    learner: Learner,
    actions: Iterable[int | str],
    symbols: Iterable[Any],
    seed: int | jax.Array = 0,
    horizon: int | None = None,
    *,
    contexts: Any = None,
    propensities: Any = None,
    progress: bool = True,
) -> np.ndarray:
    """Return the learner's distribution in each round, [rounds, k], after the earlier `actions` and `symbols`.

    pandas arguments are matched to each other by their row labels.

    >>> import pmjax as pm
    >>> p = history_probabilities(pm.games.apple_tasting(), pm.BOBWGlobal(), ["taste", "sell"], ["good", "nothing"])
    >>> bool(p[0, 0] == 0.5 < p[1, 0])
    True

    Args:
        actions: indices or names.
        symbols: entries of `game.feedback`. In a linear game, a row of numbers for each round.
        seed: an integer or a JAX key, for a learner that makes random draws. It gets the bits of run 0.
        horizon: for a learner that computes its constants from it. By default the length of the history.
        contexts: [rounds, D]. Rows that are Series or dictionaries are matched by label.
        propensities: [rounds], the probability with which the logging policy chose each action. Importance weights
            then divide by it. Without it they divide by the learner's own probability, which is unbiased only on the
            learner's own log. A learner that clips its estimates, such as `BOBW`, still clips them, and one that only
            counts symbols, such as `CBP`, ignores the propensities.
    """
    check_component_types(game, learner)
    symbols, contexts, propensities = _align_rows(actions, symbols, contexts, propensities)
    feedback = _encode_history(game, actions, symbols)
    round_count = len(feedback)
    horizon = max(round_count, 1) if horizon is None else validate_integer("horizon", horizon, round_count, MAX_HORIZON)
    has_propensity = propensities is not None
    if has_propensity:
        feedback = np.column_stack([feedback, _validate_propensities(propensities, round_count)])
    contexts = np.zeros((round_count, 0)) if contexts is None else _validate_contexts(contexts, round_count)
    contexts = np.pad(contexts, [(0, 1), (0, 0)])  # a placeholder for the round after the last
    probabilities = np.empty((round_count, game.n_actions))
    with progress_bar(learner.label, round_count, progress) as bar:
        stepper = LearnerStepper(game.with_contexts(contexts.shape[1]), learner, horizon, seed, has_propensity)
        current = stepper.start(contexts[0])
        for start in range(0, round_count, ROUNDS_PER_CALL):
            segment = slice(start, start + ROUNDS_PER_CALL)
            current, probabilities[segment] = stepper.advance_many(current, feedback[segment], contexts[1:][segment])
            is_invalid = np.isnan(probabilities[segment, 0])
            if is_invalid.any():
                valid_probabilities = probabilities[: start + is_invalid.argmax()]
                raise InputError(_format_failure(learner, valid_probabilities, feedback[:, 0], has_propensity))
            bar.update(len(is_invalid))
    return probabilities


def _align_rows(actions: Any, symbols: Any, contexts: Any, propensities: Any) -> list[Any]:
    """Return `symbols`, `contexts` and `propensities` in the row order of the first pandas argument."""
    arguments = {"actions": actions, "symbols": symbols, "contexts": contexts, "propensities": propensities}
    reference = next((name for name, value in arguments.items() if is_pandas(value)), "actions")
    return [align_rows(arguments[reference], arguments[name], f"{reference} and {name}") for name in [*arguments][1:]]


def _encode_history(game: AnyGame, actions: Any, symbols: Any) -> np.ndarray:
    """Return one row of `encode_feedback` for each round."""
    if is_pandas(symbols) and symbols.ndim == 2:
        symbols = symbols.to_numpy()
    actions = _to_list("actions", actions)
    symbols = _to_list("symbols", symbols)
    if len(actions) != len(symbols):
        raise InputError(f"There are {len(actions):,} actions but {len(symbols):,} symbols. Give one of each a round.")
    row_cache: dict[str, list[float]] = {}
    rows = []
    for t, (action, symbol) in enumerate(zip(actions, symbols, strict=True)):
        key = repr((action, to_python(symbol)))
        if key not in row_cache:
            try:
                row_cache[key] = encode_feedback(game, _get_action_index(game, action), symbol)
            except InputError as error:
                raise InputError(f"In round {t}, counted from 0: {error}") from None
        rows.append(row_cache[key])
    return np.reshape(rows, (-1, 1 + game.zero_feedback.size))


def _to_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"{name} is {values!r:.60}. Give a list with one entry for each round.")
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _get_action_index(game: AnyGame, action: int | str) -> int:
    if not isinstance(action, str):
        return validate_integer("The action", action, 0, game.n_actions - 1)
    check_names("action", [action], game.actions)
    return game.actions.index(action)


def _validate_contexts(contexts: Any, round_count: int) -> np.ndarray:
    array, _ = convert_contexts(contexts)
    if array.ndim != 2 or len(array) != round_count or not array.shape[1]:
        raise InputError(
            f"contexts has shape {array.shape}. It must have a row of numbers for each of the {round_count:,} rounds."
        )
    return array


def _validate_propensities(propensities: Any, round_count: int) -> np.ndarray:
    array = to_finite_array("propensities", propensities, float)
    if array.shape != (round_count,):
        raise InputError(
            f"propensities has shape {array.shape}, but there are {round_count:,} rounds. Give one number for each "
            "round: the probability with which the logged action was chosen."
        )
    is_invalid = (array < _MIN_PROPENSITY) | (array > 1 + 1e-6)
    if is_invalid.any():
        t = is_invalid.argmax()
        raise InputError(f"propensities[{t}] is {array[t]:g}. It must be a probability from {_MIN_PROPENSITY:g} to 1.")
    return array


def _format_failure(learner: Learner, probabilities: np.ndarray, actions: np.ndarray, has_propensity: bool) -> str:
    """Return the error message for an invalid distribution in the round after those of `probabilities`."""
    t = len(probabilities)
    message = f"{learner.label} has no valid distribution in round {t}, counted from 0."
    if has_propensity or not t:
        return message
    action = int(actions[t - 1])
    return (
        f"{message} It gave the previous action, {action}, a probability of {probabilities[-1, action]:g}. If another "
        "policy chose the actions, pass its probabilities as propensities=."
    )
