"""Linear algebra on a linear game that does not depend on the units, offsets or outliers of its features."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pmjax.games.linalg import compute_gram_factor, is_in_span
from pmjax.games.linear import LinearGame
from pmjax.games.precision import EPSILONS, is_widened_float32

RELATIVE_ROUNDING = 2.0**-48  # the error of a float64 after a few arithmetic operations

_OUTLIER_RATIO = 2.0**10  # to the median
_MIN_RELATIVE_SPREAD = 2.0**-40  # a column that varies by less than this fraction of its offset counts as constant


class RowSpan(NamedTuple):
    """The span of some observation rows R = U diag(σ) V, truncated to their numerical rank r."""

    singular_values: np.ndarray  # [r]: σ. For a large, well-conditioned R of rank n, all 1, with V the identity
    right_vectors: np.ndarray  # [r, n]: V
    basis: np.ndarray  # [r, n]: V recomputed as diag(1/σ) Uᵀ R, which is accurate relative to each column of R
    column_errors: np.ndarray  # [n]: the norm of the rounding error in each column of R

    def contains(self, vectors: np.ndarray, tolerances: np.ndarray, max_amplification: float = np.inf) -> bool:
        """Return whether each of `vectors`, [v, n], is a combination Rᵀc to within its `tolerances`, [v, n].

        The rounding error of R, multiplied by ‖c‖, is added to the tolerances. For this purpose ‖c‖ is at most
        `max_amplification` times the vector's norm.
        """
        if len(self.basis) == vectors.shape[1]:
            return True
        coordinates = vectors @ self.right_vectors.T
        coefficient_norms = np.linalg.norm(coordinates / self.singular_values, axis=1, keepdims=True)
        tiny = np.finfo(float).tiny
        vector_norms = np.linalg.norm(vectors, axis=1, keepdims=True) + tiny
        coefficient_norms = np.clip(coefficient_norms, vector_norms, max_amplification * vector_norms)
        tolerances = tolerances + coefficient_norms * self.column_errors + 1e-100 * vector_norms + tiny  # never 0
        residuals = vectors - coordinates @ self.basis
        inexact = np.flatnonzero((np.abs(residuals) > tolerances).any(axis=1))
        return all(is_in_span(self.basis, residuals[index], tolerances[index]) for index in inexact)


class ScaledObservations(NamedTuple):
    """The observation rows of a linear game, with columns of typical magnitude 1 and rows of maximum 1."""

    rows: np.ndarray  # [k, m, n]
    known_rows: np.ndarray  # [1, n] on the simplex, where Σ θ is known without any observation, else [0, n]
    column_scales: np.ndarray  # [n]: the divisor of each column
    relative_error: float  # of each entry

    def compute_span(self, observers: Iterable[int]) -> RowSpan:
        """Return the span of `known_rows` and the rows of the actions in `observers`."""
        rows = np.concatenate([self.known_rows, *(self.rows[action] for action in observers)])
        rows = rows[rows.any(axis=1)]
        column_errors = self.relative_error * np.linalg.norm(rows, axis=0)
        if compute_gram_factor(rows) is not None and self.relative_error == RELATIVE_ROUNDING:
            identity = np.eye(rows.shape[1])
            return RowSpan(np.ones(len(identity)), identity, identity, column_errors)
        left, values, right = np.linalg.svd(rows, full_matrices=False)
        rank = np.count_nonzero(values > np.linalg.norm(column_errors))
        basis = (left[:, :rank] / values[:rank]).T @ rows
        return RowSpan(values[:rank], right[:rank], basis, column_errors)


def compute_parameter_basis(game: LinearGame) -> np.ndarray:
    """Return B, float64 [n, r], such that `game.observations @ B`, as a [k m, r] matrix, has orthonormal columns.

    The r columns span the changes of θ that the feedback detects. On the simplex each sums to 0. Multiplying the
    features by an invertible matrix, as a change of units or offsets does, only rotates `observations @ B` and
    `loss_differences @ B`. Subtract losses from each other before multiplying by B: only differences are observable.

    >>> game = LinearGame([[1.7e9, 1], [1.7e9 + 60, 1]], [[1.7e9, 1], [1.7e9 + 60, 1]])
    >>> np.linalg.norm(game.observations[:, 0] @ compute_parameter_basis(game), axis=0).round(6).tolist()
    [1.0, 1.0]
    """
    scaled = scale_observations(game)
    span = scaled.compute_span(range(game.n_actions))
    basis = span.right_vectors.T / span.singular_values
    if len(scaled.known_rows):
        orthogonal = np.linalg.qr((scaled.known_rows @ basis).T, mode="complete").Q
        basis = basis @ orthogonal[:, 1:]
    basis /= scaled.column_scales[:, None]
    _, values, right = np.linalg.svd(game.observations.reshape(-1, game.n_parameters) @ basis, full_matrices=False)
    return basis @ right.T / values


def center_columns(matrix: np.ndarray) -> np.ndarray:
    """Subtract from each column its lower median. That is one of its entries, so equal entries cancel exactly."""
    return matrix - np.sort(matrix, axis=0)[(len(matrix) - 1) // 2]


def scale_observations(game: LinearGame) -> ScaledObservations:
    """Equilibrate the observation rows of `game`. Scaling a row or a column changes no linear dependence."""
    known_rows = np.ones((int(game.domain == "simplex"), game.n_parameters))
    rows = np.vstack([game.observations.reshape(-1, game.n_parameters), known_rows])
    column_scales = _compute_column_scales(np.abs(rows), game.losses)
    observations = game.observations / column_scales
    row_sizes = np.abs(observations).max(axis=2, keepdims=True)
    is_rounding_residue = row_sizes <= RELATIVE_ROUNDING * compute_typical_magnitude(row_sizes.reshape(-1, 1))
    return ScaledObservations(
        rows=observations / np.where(is_rounding_residue, np.inf, row_sizes),
        known_rows=known_rows * (column_scales.min() / column_scales),
        column_scales=column_scales,
        relative_error=EPSILONS["float32"] if is_widened_float32(game.observations) else RELATIVE_ROUNDING,
    )


def _compute_column_scales(magnitudes: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Return [n]: the typical size of each column of `magnitudes`, [rows, n], independent of each row's unit.

    Rows are first made comparable by measuring them in units of the losses' spread. An entry that is then negligible
    in its row, such as cos(π/2), is a rounding residue and does not set a scale.
    """
    spread = compute_typical_magnitude(center_columns(losses))
    is_varying = spread > _MIN_RELATIVE_SPREAD * compute_typical_magnitude(losses)
    row_sizes = (magnitudes[:, is_varying] / spread[is_varying]).max(axis=1, initial=0, keepdims=True)
    normalized = magnitudes / np.where(row_sizes > 0, row_sizes, np.inf)
    normalized[normalized <= RELATIVE_ROUNDING * spread * is_varying] = 0
    candidates = [compute_typical_magnitude(normalized), spread * is_varying, magnitudes.max(axis=0)]
    return np.select([scales > 0 for scales in candidates], candidates, default=1.0)


def compute_typical_magnitude(values: np.ndarray) -> np.ndarray:
    """Return [n]: a scale for each column of `values` that a few outliers do not change. 0 for a column of zeros.

    It is the median of the nonzero absolute values. If too many values are far above that to be outliers, as when
    features decay exponentially, it is the maximum.
    """
    magnitudes = np.sort(np.abs(values), axis=0)
    nonzero_counts = np.count_nonzero(magnitudes, axis=0)
    medians = magnitudes[len(values) - 1 - nonzero_counts // 2, np.arange(values.shape[1])]
    outlier_counts = np.count_nonzero(magnitudes > _OUTLIER_RATIO * medians, axis=0)
    return np.where(outlier_counts <= np.maximum(3, nonzero_counts / 4), medians, magnitudes[-1])
