"""The cells of a linear game, computed as those of a finite game whose outcomes generate the domain.

Cells are cones, so they are determined by any neighbourhood of 0 in the domain. For the box the generators are 0 and
the unit vectors e_i, and for the whole space ±e_i. Scaling a parameter maps cones to cones on every domain, so each is
measured in a unit of its own, and no tolerance depends on the units that the user chose.
"""

import itertools
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from pmjax.games.cells import MAX_CUBIC_DIMENSION, RESOLUTION, ActionPair, Cells
from pmjax.games.conditioning import (
    RELATIVE_ROUNDING,
    RowSpan,
    ScaledObservations,
    center_columns,
    compute_typical_magnitude,
    scale_observations,
)
from pmjax.games.linear import LinearGame
from pmjax.games.precision import EPSILONS, infer_precision


class LinearCells(Cells):
    """The cells of a linear game, with certified fast paths for hundreds of Pareto actions."""

    def __init__(self, game: LinearGame) -> None:
        self._game = game
        self._probed_pairs: dict[bool, ActionPair | None] = {}
        spread = compute_typical_magnitude(center_columns(game.losses))
        self._is_varying = spread > 0
        self._units = np.ldexp(0.5, np.frexp(spread)[1])  # powers of two, so that dividing by them is exact
        precision = infer_precision(game.losses)
        loss = self._evaluate_at_generators(game.losses * self._is_varying / self._units)
        super().__init__(loss, np.abs(loss) * EPSILONS[precision], precision, max_typical_gap=1)

    def _evaluate_at_generators(self, rows: np.ndarray) -> np.ndarray:
        """Return the values of the linear forms `rows`, [k, n], at the generators. The first n are the e_i."""
        if self._game.domain == "simplex":
            return rows
        return np.hstack([rows, -rows if self._game.domain == "space" else np.zeros((len(rows), 1))])

    @cached_property
    def degenerate(self) -> list[int]:
        if self._game.domain == "simplex":
            return super().degenerate
        return [action for action in self.groups if action not in self.interior_points]  # all tie at θ = 0

    def find_neighborhood(self, a: int, b: int) -> list[int]:
        return super().find_neighborhood(a, b) if self.degenerate else self.get_members([a, b])

    def is_observable(self, pair: ActionPair, observers: Iterable[int] | None = None) -> bool:
        if self.is_certified_local:
            return True
        span = self._global_span if observers is None else self._observations.compute_span(observers)
        gaps, tolerance = self.compute_gaps(pair[0], [pair[1]])
        return span.contains(self._to_observation_units(gaps), self._to_observation_units(tolerance))

    def probe_unobservable_pair(self, locally: bool) -> ActionPair | None:
        if locally not in self._probed_pairs:
            is_certified = self.is_certified_local if locally else self.is_certified_observable
            pairs = () if is_certified else itertools.combinations(self.pareto, 2)
            unobservable = (
                pair
                for pair in pairs
                if not self.is_observable(pair, self.find_neighborhood(*pair) if locally else None)
            )
            self._probed_pairs[locally] = next((pair for pair in unobservable if self._has_facet(*pair, 1)), None)
        return self._probed_pairs[locally]

    @cached_property
    def is_certified_observable(self) -> bool:
        if self.is_certified_local:
            return True
        losses = self.loss[self.pareto]
        central = np.abs(center_columns(losses)).max(axis=1).argmin()  # an outlier would inflate every tolerance
        gaps = self._to_observation_units(losses - losses[central])
        return self._global_span.contains(gaps, self._half_tolerances)

    @cached_property
    def is_certified_local(self) -> bool:  # type: ignore[override]
        """Whether each Pareto action observes its own loss minus a vector common to all. Then the game is local."""
        spans = [self._observations.compute_span(self.groups[action]) for action in self.pareto]

        def are_observed(losses: np.ndarray) -> bool:
            rows = zip(spans, losses[:, None], self._half_tolerances[:, None], strict=True)
            # A large offset of the losses must not buy more tolerance than its own rounding error.
            return all(span.contains(loss, tolerance, max_amplification=4) for span, loss, tolerance in rows)

        losses = self._game.losses[self.pareto] / self._observations.column_scales
        if are_observed(losses):
            return True
        if self._game.n_parameters > MAX_CUBIC_DIMENSION:
            return False
        losses = center_columns(losses)
        return are_observed(losses - _fit_common_loss(losses, spans))

    @cached_property
    def _observations(self) -> ScaledObservations:
        return scale_observations(self._game)

    @cached_property
    def _global_span(self) -> RowSpan:
        return self._observations.compute_span(range(self._game.n_actions))

    @cached_property
    def _half_tolerances(self) -> np.ndarray:
        """[Pareto groups, n], in observation units: the rows of two groups sum to at most their pair's tolerance."""
        return self._to_observation_units(self.loss_errors[self.pareto] + RESOLUTION * self.typical_gap / 2)

    def _to_observation_units(self, rows: np.ndarray) -> np.ndarray:
        """Convert loss differences or tolerances at the generators to the units of `_observations`, [rows, n]."""
        factors = self._units * self._is_varying / self._observations.column_scales
        return rows[:, : len(factors)] * factors

    @cached_property
    def _are_all_neighbors(self) -> bool:
        """Whether the Pareto actions tie at the centre and are affinely independent, so that all are neighbours."""
        first, *others = self.pareto
        gaps, tolerance = self.compute_gaps(first, others)
        are_tied = (np.abs(gaps.mean(axis=1)) <= RELATIVE_ROUNDING * np.abs(gaps).max(axis=1)).all()
        return bool(are_tied and np.linalg.matrix_rank(gaps, tol=10 * tolerance.sum(axis=1).max()) == len(others))

    def _has_facet(self, a: int, b: int, margin: float) -> bool:
        return self._are_all_neighbors or super()._has_facet(a, b, margin)

    @cached_property
    def _search_basis(self) -> np.ndarray | None:
        """A basis that whitens the losses, after outlying actions have been shrunk to a typical norm."""
        if self._game.domain != "space":
            return None
        losses = center_columns(self.loss[:, : self._game.n_parameters])
        norms = np.linalg.norm(losses, axis=1, keepdims=True)
        losses /= np.maximum(norms / np.sqrt(losses.shape[1]), 1)
        _, values, vectors = np.linalg.svd(losses - losses.mean(axis=0), full_matrices=False)
        is_nonzero = values > 1e-12 * values[0]
        return vectors[is_nonzero].T / values[is_nonzero]


class GraphCells(LinearCells):
    """The cells of a feedback graph, which is local if it is strongly observable and global if only weakly."""

    def __init__(self, game: LinearGame, adjacency: np.ndarray) -> None:
        super().__init__(game)
        self._adjacency = adjacency.tolist()
        self._is_shown = adjacency.any(axis=0).tolist()
        is_shown_by_all_others = (adjacency | np.eye(len(adjacency), dtype=bool)).all(axis=0)
        self.is_certified_local = bool((adjacency.diagonal() | is_shown_by_all_others).all())
        self.is_certified_observable = all(self._is_shown) or len(adjacency) == 1

    def is_observable(self, pair: ActionPair, observers: Iterable[int] | None = None) -> bool:
        rows = [self._is_shown] if observers is None else [self._adjacency[action] for action in observers]
        return all(any(row[arm] for row in rows) for arm in pair)


def make_linear_cells(game: LinearGame) -> LinearCells:
    adjacency = game.arms and game.arms.adjacency
    return LinearCells(game) if adjacency is None else GraphCells(game, adjacency)


def _fit_common_loss(losses: np.ndarray, spans: list[RowSpan]) -> np.ndarray:
    """Return the c, [n], that minimises Σ_a ‖(I - P_a)(losses[a] - c)‖², where P_a projects onto `spans[a]`."""
    bases = [span.right_vectors for span in spans]
    residuals = [loss - basis @ loss @ basis for loss, basis in zip(losses, bases, strict=True)]
    stacked = np.concatenate(bases)
    mean_complement = np.eye(losses.shape[1]) - stacked.T @ stacked / len(losses)
    values, vectors = np.linalg.eigh(mean_complement)
    is_nonzero = values > 1e-10
    return vectors[:, is_nonzero] @ (np.mean(residuals, axis=0) @ vectors[:, is_nonzero] / values[is_nonzero])
