"""Seeded random finite games of a given size and class."""

from typing import get_args

import numpy as np

from pmjax.games.analysis import GameClass, analyze
from pmjax.games.game import Game
from pmjax.games.limits import MAX_ACTIONS, MAX_OUTCOMES, check_table_size
from pmjax.util.errors import InputError
from pmjax.util.names import check_names
from pmjax.util.validation import validate_integer

_MAX_REJECTION_ATTEMPTS = 50
_MAX_REJECTION_ACTIONS = 10  # larger games take too long to classify
_MAX_REJECTION_OUTCOMES = 32


def sample_game(
    n_actions: int = 4, n_outcomes: int = 4, n_symbols: int = 3, game_class: str | None = None, seed: int = 0
) -> Game:
    """Return a random game with losses in [0, 1]. The same arguments always give the same game.

    Up to 10 actions and 32 outcomes, losses and symbols are drawn uniformly until the game has the requested class.
    After 50 rejections, and for larger games, the losses are constructed for uniform symbols, so the game is not a
    uniform sample of its class:

    - By default, each action's losses are a random combination of all signal rows.
    - In a global game, two actions whose feedback does not determine their difference are also made neighbours.
    - In a local game, each action's symbol determines its own loss.
    - In a hopeless game, no action distinguishes one pair of outcomes.
    - In a trivial game, one action has the minimum loss under every outcome.

    >>> analyze(sample_game(n_actions=4, n_outcomes=4, n_symbols=2, game_class="local", seed=7)).game_class
    'local'

    Args:
        n_symbols: the number of symbols of the most informative action.
        game_class: "trivial", "local", "global" or "hopeless". By default either "local" or "global".

    Raises:
        ValueError: if no game of this size has the class.
    """
    k = validate_integer("n_actions", n_actions, 1, MAX_ACTIONS)
    d = validate_integer("n_outcomes", n_outcomes, 1, MAX_OUTCOMES)
    m = validate_integer("n_symbols", n_symbols, 1, MAX_OUTCOMES)
    generator = np.random.default_rng(validate_integer("seed", seed, 0, 2**64 - 1))
    _check_request(k, d, m, game_class)
    check_table_size(k, d, m)
    accepted_classes = ("local", "global") if game_class is None else (game_class,)
    if k <= _MAX_REJECTION_ACTIONS and d <= _MAX_REJECTION_OUTCOMES:
        for _ in range(_MAX_REJECTION_ATTEMPTS):
            symbols = generator.permutation(_sample_symbols(generator, k, d, m))
            loss = generator.random((k, d))
            if not _may_have_class(loss, _to_signals(symbols, m), game_class):
                continue
            game = Game(loss, symbols, name="sample_game")
            if analyze(game).game_class in accepted_classes:
                return game
    while True:  # a draw is repeated only if one action happens to be always optimal
        loss, symbols = _construct_matrices(generator, k, d, m, game_class)
        if game_class == "trivial" or not (loss == loss.min(axis=0)).all(axis=1).any():
            order = generator.permutation(k)
            return Game((loss[order] - loss.min()) / (np.ptp(loss) or 1), symbols[order], name="sample_game")


def _check_request(k: int, d: int, m: int, game_class: str | None) -> None:
    """Raise an InputError if no game with k actions, d outcomes and m symbols has `game_class`."""
    if game_class is not None:
        check_names("game_class", [game_class], get_args(GameClass.__value__))
    if m > d:
        reason = "an action shows one symbol under each outcome, so n_symbols is at most n_outcomes"
    elif game_class == "trivial":
        return
    elif min(k, d) == 1:
        reason = "a game with one action or one outcome is trivial"
    elif game_class == "hopeless" and m == d:
        reason = "an action with as many symbols as outcomes makes every game observable"
    elif game_class != "hopeless" and m == 1:
        reason = "a game with one symbol is trivial or hopeless"
    elif game_class == "global" and k == 2:
        reason = "an observable game with two actions is local or trivial"
    else:
        return
    raise InputError(
        f"No game with n_actions={k}, n_outcomes={d} and n_symbols={m} is {game_class or 'local or global'}: {reason}."
    )


def _sample_symbols(generator: np.random.Generator, k: int, d: int, m: int) -> np.ndarray:
    """Return uniform symbols, int [k, d], in which the last action shows all m."""
    symbols = generator.integers(m, size=(k, d))
    symbols[-1, generator.choice(d, m, replace=False)] = np.arange(m)
    return symbols


def _to_signals(symbols: np.ndarray, m: int) -> np.ndarray:
    """Return the signal matrices [k, m, d] of `symbols`, [k, d]."""
    return (symbols[:, None] == np.arange(m)[:, None]).astype(float)


def _may_have_class(loss: np.ndarray, signals: np.ndarray, game_class: str | None) -> bool:
    """Return False if uniformly drawn losses almost surely lack `game_class`. This is far cheaper than `analyze`.

    The difference of two such rows of losses lies in the span of a set of signals only if that span has dimension d.
    """
    d = loss.shape[1]
    best_actions = np.unique(loss.argmin(axis=0))
    if game_class == "trivial":
        return len(best_actions) == 1
    if game_class != "local":
        is_observable = np.linalg.matrix_rank(signals.reshape(-1, d)) == d
        return not is_observable if game_class == "hopeless" else bool(is_observable)
    # An action that is best under some outcome has a neighbour, and the two must observe their difference.
    pair_signals = np.concatenate(np.broadcast_arrays(signals[best_actions, None], signals), axis=2)
    return bool((np.linalg.matrix_rank(pair_signals) == d).any(axis=1).all())


def _construct_matrices(
    generator: np.random.Generator, k: int, d: int, m: int, game_class: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(loss, symbols)` of a game that has `game_class` almost surely, unless it is trivial."""
    if game_class == "hopeless":  # no action distinguishes one pair of outcomes
        symbols = _sample_symbols(generator, k, d - 1, m)
        columns = generator.permutation(np.append(np.arange(d - 1), generator.integers(d - 1)))
        return generator.random((k, d)), symbols[:, columns]
    symbols = _sample_symbols(generator, k, d, m)
    if game_class == "trivial":
        loss = generator.random((k, d))
        loss[generator.integers(k)] = loss.min(axis=0) * generator.random(d)
        return loss, symbols
    if game_class == "local":  # each action's symbol determines its own loss
        return np.take_along_axis(generator.random((k, m)), symbols, axis=1), symbols

    signals = _to_signals(symbols, m)
    if game_class == "global":  # the last action must reveal something that the first two do not
        pair_rank = np.linalg.matrix_rank(signals[[0, 1]].reshape(-1, d))
        if pair_rank == np.linalg.matrix_rank(signals[[0, 1, -1]].reshape(-1, d)):
            symbols[:2] = 0
            signals[:2] = 0
    loss = generator.normal(size=(k, k * m)) @ signals.reshape(-1, d)  # in the span of the signals, so observable
    if game_class == "global":  # the first two actions become neighbours: alone optimal under one distribution
        expected_losses = loss @ generator.dirichlet(np.ones(d))
        optimum = expected_losses[2:].min() - 0.01 * np.ptp(loss)
        loss[:2] += optimum - expected_losses[:2, None]
    return loss, symbols
