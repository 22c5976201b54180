"""The cells of a game's actions, the facets between them, and the observability of loss differences.

The cell of an action is the set of outcome distributions under which it is optimal. One rule, `Cells.compute_gaps`,
decides every tie.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from pmjax.games.feasibility import find_min_norm_point, rescale_onto_tie, solve_feasibility_program
from pmjax.games.game import Game
from pmjax.games.linalg import compute_row_basis, is_in_span
from pmjax.games.precision import EPSILONS
from pmjax.util.progress import progress_bar

type ActionPair = tuple[int, int]

RESOLUTION = 1e-8  # loss differences below this fraction of a typical one are ties
MAX_CUBIC_DIMENSION = 512  # for the fast paths whose cost is cubic in the dimension


class Cells(ABC):
    """Geometric queries, each answered by a cheap certificate where one exists, else by a linear program.

    Attributes:
        loss: [k, d], in which duplicate actions have identical rows.
        loss_errors: [k, d], bounds on the rounding errors of `loss`.
        typical_gap: a robust scale of the differences between losses.
        groups: the sets of actions with equal losses. The key is the first action, which represents the group.
        is_certified_local: if true, the game is locally observable. If false, it may still be.
    """

    is_certified_local = False

    def __init__(self, loss: np.ndarray, rounding: np.ndarray, precision: str, max_typical_gap: float = np.inf) -> None:
        self.loss = loss.copy()
        excess = loss - loss.min(axis=0)
        self.typical_gap = min(_compute_typical_gap(excess), max_typical_gap)
        self.loss_errors = rounding + EPSILONS[precision] * self.typical_gap

        # Near ties are resolved in an order given by the losses, so that reordering the actions changes nothing.
        groups: dict[int, list[int]] = {}
        for action in np.lexsort([*excess.T, excess.sum(axis=1)]).tolist():
            gaps, tolerance = self.compute_gaps(action, list(groups))
            duplicates = itertools.compress(list(groups), (np.abs(gaps) <= tolerance).all(axis=1))
            groups.setdefault(next(duplicates, action), []).append(action)
        self.groups = dict(sorted((min(group), sorted(group)) for group in groups.values()))
        self._by_descending_loss = [min(group) for group in reversed(groups.values())]
        for cheapest, group in groups.items():
            self.loss[group] = self.loss[cheapest]
            self.loss_errors[group] = self.loss_errors[cheapest]

    @abstractmethod
    def is_observable(self, pair: ActionPair, observers: Iterable[int] | None = None) -> bool:
        """Return whether the feedback of `observers`, by default all actions, determines the pair's loss difference."""

    @property
    @abstractmethod
    def is_certified_observable(self) -> bool:
        """If true, every pair of Pareto actions is observable. If false, the neighbours may still be."""

    def probe_unobservable_pair(self, locally: bool) -> ActionPair | None:
        """Return unobservable neighbours if some can be found without finding all neighbours, else None."""
        return None

    @cached_property
    def interior_points(self) -> dict[int, np.ndarray]:
        """For each Pareto group, a distribution under which it is strictly optimal.

        The other groups are removed one at a time: of two near duplicates that mask each other, one must remain.
        """
        points = {}
        remaining = set(self.groups)
        with progress_bar("cells", len(remaining), None, unit="actions") as bar:
            for action in self._by_descending_loss:
                gaps, tolerance = self.compute_gaps(action, sorted(remaining - {action}))
                point = self._find_feasible_point(gaps, -tolerance)
                if point is None:
                    remaining.remove(action)
                else:
                    points[action] = point
                bar.update()
        return dict(sorted(points.items()))

    @cached_property
    def pareto(self) -> list[int]:
        """The groups whose cell has full dimension."""
        return list(self.interior_points)

    @cached_property
    def degenerate(self) -> list[int]:
        """The other groups whose cell is not empty."""
        others = [action for action in self.groups if action not in self.interior_points]
        return [a for a in others if self._find_feasible_point(*self.compute_gaps(a, self.pareto)) is not None]

    def get_members(self, representatives: Iterable[int]) -> list[int]:
        """Return all actions of the groups with these representatives, in ascending order."""
        return sorted(action for representative in representatives for action in self.groups[representative])

    def compute_gaps(self, action: int, others: list[int], with_floor: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return `loss[others] - loss[action]`, [len(others), d], and the tolerance within which each entry is a tie.

        The tolerance is the rounding error of both losses, plus `RESOLUTION` times the entry and, if `with_floor`,
        times `typical_gap`.
        """
        gaps = self.loss[others] - self.loss[action]
        floor = self.typical_gap if with_floor else 0
        return gaps, self.loss_errors[others] + self.loss_errors[action] + RESOLUTION * (np.abs(gaps) + floor)

    def find_neighbors(self) -> list[ActionPair]:
        """Return the pairs of Pareto groups whose cells share a facet. They always form a connected graph."""
        neighbors = []
        component = {action: action for action in self.pareto}  # SciPy's DisjointSet would double the import time
        # Where rounding leaves the graph disconnected, the pairs between components are retried with smaller margins.
        for margin in 1, 1e-3, 0, -1:
            pairs = [(a, b) for a, b in itertools.combinations(self.pareto, 2) if component[a] != component[b]]
            with progress_bar("neighbours", len(pairs), None, unit="pairs") as bar:
                for a, b in pairs:
                    if self._has_facet_on_segment(a, b) or self._has_facet(a, b, margin):
                        neighbors.append((a, b))
                        if component[a] != component[b]:
                            component |= {c: component[a] for c in component if component[c] == component[b]}
                    bar.update()
        return neighbors

    def find_neighborhood(self, a: int, b: int) -> list[int]:
        """Return N_ab for the neighbours a and b: the actions whose losses are a convex combination of theirs."""
        gaps, tolerance = self.compute_gaps(a, [b, *self.degenerate])
        tolerance = tolerance[1:] + tolerance[0]
        segment = gaps[0] / tolerance
        offsets = gaps[1:] / tolerance
        fractions = np.clip((offsets * segment).sum(axis=1) / (segment * segment).sum(axis=1), 0, 1)
        is_on_segment = np.abs(offsets - fractions[:, None] * segment).max(axis=1) <= 2
        return self.get_members([a, b, *itertools.compress(self.degenerate, is_on_segment)])

    @cached_property
    def _losses_at_interior_points(self) -> dict[int, tuple[np.ndarray, float]]:
        """For each interior point, the Pareto groups' excess losses there, [k], and a bound on any tolerance there."""
        excess = self.loss[self.pareto] - self.loss[self.pareto].min(axis=0)
        max_tolerance = 2 * (2 * self.loss_errors[self.pareto].max(axis=0) + RESOLUTION * excess.max(axis=0))
        points = np.array(list(self.interior_points.values()))
        losses = np.full((len(points), len(self.loss)), np.inf)
        losses[:, self.pareto] = points @ excess.T
        return dict(zip(self.pareto, zip(losses, points @ max_tolerance, strict=True), strict=True))

    def _has_facet_on_segment(self, a: int, b: int) -> bool:
        """Return whether all others are worse where a and b tie between their interior points. It costs O(k)."""
        losses_at_a, tolerance_at_a = self._losses_at_interior_points[a]
        losses_at_b, tolerance_at_b = self._losses_at_interior_points[b]
        advantage_a = losses_at_a[b] - losses_at_a[a]
        advantage_b = losses_at_b[a] - losses_at_b[b]
        if min(advantage_a, advantage_b) <= 0:
            return False
        losses = advantage_b * losses_at_a + advantage_a * losses_at_b
        threshold = max(losses[a], losses[b]) + advantage_b * tolerance_at_a + advantage_a * tolerance_at_b
        return np.count_nonzero(losses <= threshold) == 2

    def _has_facet(self, a: int, b: int, margin: float) -> bool:
        """Return whether a and b tie at a point where every other Pareto action is worse by `margin` tolerances."""
        others = [action for action in self.pareto if action not in (a, b)]
        if not others:
            return True
        tie = self.loss[b] - self.loss[a]
        # Where a and b tie, gaps may be taken from either. Those from the nearer one have the smaller tolerance.
        gaps, tolerance = self.compute_gaps(a, others, with_floor=False)
        gaps_from_b, tolerance_from_b = self.compute_gaps(b, others, with_floor=False)
        is_nearer_b = np.abs(gaps_from_b).sum(axis=1) < np.abs(gaps).sum(axis=1)
        gaps[is_nearer_b] = gaps_from_b[is_nearer_b]
        tolerance[is_nearer_b] = tolerance_from_b[is_nearer_b]
        slack = gaps - margin * tolerance

        advantage_a = tie @ self.interior_points[a]
        advantage_b = -tie @ self.interior_points[b]
        crossing = advantage_b * self.interior_points[a] + advantage_a * self.interior_points[b]
        if min(advantage_a, advantage_b) > 0 and (slack @ crossing > 0).all():
            return True
        # A competing action is no worse wherever a and b tie if its slack is at most some multiple of `tie`.
        min_multiple = (slack[:, tie > 0] / tie[tie > 0]).max(axis=1, initial=-np.inf)
        max_multiple = (slack[:, tie < 0] / tie[tie < 0]).min(axis=1, initial=np.inf)
        if ((min_multiple <= max_multiple) & (slack[:, tie == 0] <= 0).all(axis=1)).any():
            return False
        return self._search_feasible_point(gaps, -margin * tolerance, tie) is not None

    def _find_feasible_point(self, gaps: np.ndarray, allowance: np.ndarray) -> np.ndarray | None:
        """Return a distribution ν with (gaps + allowance)·ν > 0 in every row, or None. Vertices are tried first."""
        forms = gaps + allowance
        vertex_margins = forms.min(axis=0, initial=np.inf)
        if vertex_margins.max() > 0:
            return (np.arange(len(vertex_margins)) == vertex_margins.argmax()).astype(float)
        return None if (forms <= 0).all(axis=1).any() else self._search_feasible_point(gaps, allowance)

    def _search_feasible_point(
        self, gaps: np.ndarray, allowance: np.ndarray, tie: np.ndarray | None = None
    ) -> np.ndarray | None:
        """Return what `solve_feasibility_program` would, after trying two heuristics whose answers are verified.

        The heuristics are the mean of `gaps`, and the point of minimum norm in their convex hull.
        """
        forms = gaps + allowance
        equations = np.zeros((0, gaps.shape[1])) if tie is None else np.array([tie, -tie])
        basis = self._search_basis

        def to_search_coordinates(rows: np.ndarray) -> np.ndarray:
            return rows if basis is None else rows[:, : len(basis)] @ basis

        def verify_direction(direction: np.ndarray) -> np.ndarray | None:
            point = np.maximum(direction if basis is None else np.append(basis @ direction, -basis @ direction), 0)
            is_on_tie = (equations @ point <= 1e-12 * np.abs(equations) @ point).all()
            return point / point.sum() if is_on_tie and (forms @ point > 0).all() else None

        search_gaps = to_search_coordinates(gaps)
        direction = search_gaps.mean(axis=0)
        if tie is not None and basis is None:
            direction = rescale_onto_tie(direction, tie)
        if (point := verify_direction(direction)) is not None:
            return point
        if search_gaps.shape[1] <= MAX_CUBIC_DIMENSION:
            solution = find_min_norm_point(search_gaps, to_search_coordinates(equations), basis is not None)
            if solution is not None:
                weights, direction = solution
                if (point := verify_direction(direction)) is not None:
                    return point
                if weights[: len(forms)].any() and (weights @ np.vstack([forms, equations]) <= 0).all():
                    return None  # the weights are a Farkas certificate of infeasibility
        return solve_feasibility_program(gaps, allowance, tie)

    @property
    def _search_basis(self) -> np.ndarray | None:
        """If the outcomes are the vectors ±e_i of an unbounded domain, a basis of it, [n, rank]. Otherwise None."""
        return None


class FiniteCells(Cells):
    """The cells of a finite game, whose observers determine the span of their signal matrices."""

    def __init__(self, game: Game) -> None:
        super().__init__(game.loss, game.rounding, game.precision)
        self._distinct_signals, self._signal_index = np.unique(game.signal, axis=0, return_inverse=True)
        self._cached_span: tuple[frozenset[int], np.ndarray] = frozenset(), np.zeros(0)

    def is_observable(self, pair: ActionPair, observers: Iterable[int] | None = None) -> bool:
        (gap,), (tolerance,) = self.compute_gaps(pair[0], [pair[1]])
        return is_in_span(self._global_span if observers is None else self._compute_span(observers), gap, tolerance)

    @cached_property
    def is_certified_observable(self) -> bool:
        return self.are_differences_spanned(self._global_span, self.pareto)

    def are_differences_spanned(self, basis: np.ndarray, actions: list[int]) -> bool:
        """Return whether the orthonormal `basis` spans all loss differences of `actions`, at the minimum tolerance."""
        gaps = self.loss[actions] - self.loss[actions[0]]
        if len(basis) == gaps.shape[1]:
            return True
        residuals = gaps - gaps @ basis.T @ basis
        return bool(np.ptp(residuals, axis=0).max() <= RESOLUTION * self.typical_gap)

    @cached_property
    def _global_span(self) -> np.ndarray:
        return self._compute_span(range(len(self.loss)))

    def _compute_span(self, observers: Iterable[int]) -> np.ndarray:
        """Return an orthonormal basis of the observers' signal rows. The most recent one is cached."""
        key = frozenset(self._signal_index.ravel()[list(observers)].tolist())
        cached_key, basis = self._cached_span
        if key != cached_key:
            indicators = [signal == np.unique(signal)[:, None] for signal in self._distinct_signals[list(key)]]
            basis = compute_row_basis(np.concatenate(indicators).astype(float))
            self._cached_span = key, basis
        return basis


def _compute_typical_gap(excess: np.ndarray) -> float:
    """Return a scale of loss differences that no offset, dominated action or minority of huge entries can raise.

    Args:
        excess: [k, d], the losses minus each outcome's minimum.
    """
    is_optimal_somewhere = excess.min(axis=1) == 0
    spreads = np.sort(excess[is_optimal_somewhere].max(axis=0))
    spreads = spreads[spreads > 0]
    minimax_excess = excess.max(axis=1).min()
    gap = min(minimax_excess, spreads[(len(spreads) - 1) // 2]) if len(spreads) else 0
    return float(gap or max(excess.max() * 1e-30, 1e-290))  # positive even if one action is always optimal
