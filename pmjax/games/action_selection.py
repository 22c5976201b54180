"""Selection of the actions of a finite game that a learner has a reason to play."""

import itertools
from collections.abc import Callable

import numpy as np

from pmjax.games.cells import ActionPair, FiniteCells
from pmjax.games.game import Game
from pmjax.games.linalg import compute_row_basis, is_in_span

_MAX_USEFUL_COST_RATIO = 10  # the cost of a useful action, over that of the most expensive needed one


def select_actions(
    game: Game,
    scaled_loss: np.ndarray,
    pareto: list[int],
    degenerate: list[int],
    get_neighborhoods: Callable[[], dict[ActionPair, list[int]]],
) -> tuple[list[list[int]], list[list[int]]]:
    """Return `(needed, useful)`, as `Analysis` defines them from the attributes of the same names.

    `get_neighborhoods` is expensive, so it is called only if the result depends on it.
    """
    is_informative = game.signal.max(axis=1) > 0
    core = set(pareto).union(*(get_neighborhoods().values() if degenerate else ()))
    groups = _find_undominated_groups(game, scaled_loss, core)
    groups = {action: group for action, group in groups.items() if is_informative[action] or action in pareto}
    needed = [action for action in groups if action in core]
    costs = scaled_loss.max(axis=1)

    def compute_span(actions: list[int]) -> np.ndarray:
        signals = game.signal_matrix[actions]
        return compute_row_basis(np.unique(signals[signals.any(axis=2)], axis=0))

    def is_spanned(action: int, basis: np.ndarray) -> bool:
        signals = game.signal_matrix[action]
        return np.abs(signals - signals @ basis.T @ basis).max() <= 1e-8

    def get_cost_key(action: int) -> tuple[float, float]:
        """Return the maximum and mean loss, rounded so that equally expensive actions are treated alike."""
        return float(f"{costs[action]:.5g}"), float(f"{scaled_loss[action].mean():.5g}")

    if candidates := sorted(groups.keys() - core, key=get_cost_key):
        cells = FiniteCells(game)
        basis = compute_span(needed)
        pairs = {} if cells.are_differences_spanned(basis, pareto) else get_neighborhoods()
        unobserved = [cells.compute_gaps(a, [b]) for a, b in pairs]
        max_cost = 1.0
        for (cost, _), actions in itertools.groupby(candidates, key=get_cost_key):
            unobserved = [(gap, tolerance) for gap, tolerance in unobserved if not is_in_span(basis, *gap, *tolerance)]
            if cost > max_cost and not unobserved:
                break
            if additions := [action for action in actions if not is_spanned(action, basis)]:
                needed += additions
                basis = compute_span(needed)
                max_cost = max(max_cost, cost)
    max_useful_cost = _MAX_USEFUL_COST_RATIO * costs[needed].max()
    useful = [action for action in groups if action in needed or costs[action] <= max_useful_cost]
    return [groups[action] for action in sorted(needed)], [groups[action] for action in useful]


def _find_undominated_groups(game: Game, loss: np.ndarray, core: set[int]) -> dict[int, list[int]]:
    """Return the actions that no other beats in both loss and feedback, as groups of equals keyed by their first.

    An action in `core` can be beaten only by one with the same losses.
    """
    k = game.n_actions
    is_core = np.isin(np.arange(k), list(core))
    covers = np.zeros((k, k), bool)  # [b, a]: b costs no more than a, and b's symbol determines a's
    for b, symbols in enumerate(game.signal):
        no_cheaper = np.flatnonzero(np.where(is_core[:, None], loss[b] == loss, loss[b] <= loss).all(axis=1))
        first_outcome_with_symbol = np.unique(symbols, return_index=True)[1][symbols]
        signals = game.signal[no_cheaper]
        covers[b, no_cheaper] = (signals[:, first_outcome_with_symbol] == signals).all(axis=1)
    groups = [np.flatnonzero(covers[:, a]).tolist() for a in range(k) if covers[a, covers[:, a]].all()]
    return {group[0]: group for group in groups}
