"""Detection of a few losses of Pareto actions that are far larger than all others."""

import math
from typing import NamedTuple

import numpy as np

from pmjax.games.analysis import analyze
from pmjax.games.game import Game
from pmjax.games.linalg import compute_row_basis

_MAX_CELLS = 256
_MIN_RATIO = 6.0
_MIN_RATIO_TIMES_COUNT = 50.0  # among few ordinary cells, a large ratio often arises by chance


class LargeLosses(NamedTuple):
    """J terms, each of which one leader pays when one event occurs. An event is a set of outcomes.

    Without them, the losses of the leaders differ by about `scale` at most, and the game is still observable.
    """

    leaders: np.ndarray  # int [J]: indices into `analyze(game).leaders`
    events: np.ndarray  # bool [J, d]
    amounts: np.ndarray  # [J], in the game's units
    scale: float


def find_large_losses(game: Game) -> LargeLosses | None:
    """Return the large losses of the leaders in `game`, or None if it has none.

    Losses are measured from each outcome's minimum over the leaders. Each large cell is a term of its own if the
    feedback determines the probability of its outcome. A leader's other large cells form one term together.
    """
    analysis = analyze(game)
    rows = [group[0] for group in analysis.leaders]
    regrets = analysis.scaled_loss[rows] * analysis.scale
    regrets = np.where(regrets > 8 * game.rounding[rows].max(axis=0), regrets, 0)
    scale = _find_clip_level(regrets)
    if scale is None:
        return None

    signal_basis = compute_row_basis(np.concatenate(game.signal_matrix))

    def is_observable(event: np.ndarray) -> bool:
        return bool(event.any() and np.sum((signal_basis @ event) ** 2) > event.sum() - 1e-9)

    terms = []
    outcomes = np.arange(game.n_outcomes)
    for leader, is_large in enumerate(regrets > scale):
        events = [outcomes == outcome for outcome in outcomes[is_large] if is_observable(outcomes == outcome)]
        remainder = is_large & ~np.any(events, axis=0)
        if is_observable(remainder):
            events.append(remainder)
        elif remainder.any():
            return None
        terms += [(leader, event, regrets[leader, event].min() - scale) for event in events]
    leaders, event_matrix, amounts = map(np.array, zip(*terms, strict=True))
    return LargeLosses(leaders, event_matrix, amounts, scale)


def _find_clip_level(regrets: np.ndarray) -> float | None:
    """Return the lowest entry of `regrets` [K, d] that only a few entries exceed, all by a large ratio; or None.

    "A few" is at most a third of the positive entries. They must also leave out some row and some column, because
    otherwise they are the game's main losses.
    """
    values = np.sort(regrets[regrets > 0])[::-1]
    for count in range(min(math.ceil(len(values) / 3), len(values) - 1, _MAX_CELLS), 0, -1):
        level = values[count]
        min_ratio = max(_MIN_RATIO, _MIN_RATIO_TIMES_COUNT / (len(values) - count))
        if values[count - 1] >= min_ratio * level:
            is_large = regrets > level
            if not is_large.any(axis=0).all() and not is_large.any(axis=1).all():
                return float(level)
    return None
