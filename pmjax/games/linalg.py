"""Row spaces of matrices, in NumPy."""

import numpy as np

_MIN_CHOLESKY_COLUMNS = 513


def compute_row_basis(matrix: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis, [rank, columns], of the span of the rows of `matrix`."""
    if compute_gram_factor(matrix) is not None:
        return np.eye(matrix.shape[1])
    return compute_truncated_svd(matrix)[2]


def compute_truncated_svd(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `(U, σ, Vᵀ)` without the singular values below 1e-10 of the largest."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    is_nonzero = values > 1e-10 * values[0]
    return left[:, is_nonzero], values[is_nonzero], right[is_nonzero]


def compute_gram_factor(matrix: np.ndarray) -> np.ndarray | None:
    """Return the upper Cholesky factor of MᵀM if M is large and has well-conditioned full column rank, else None.

    It is a fast path: the SVD of such a matrix takes 20 times as long.
    """
    if not len(matrix) >= matrix.shape[1] >= _MIN_CHOLESKY_COLUMNS:
        return None
    from scipy.linalg import lapack

    gram = matrix.T @ matrix
    factor, error_code = lapack.dpotrf(gram)
    if error_code:
        return None
    reciprocal_condition, _ = lapack.dpocon(factor, np.linalg.norm(gram, 1))
    return factor if reciprocal_condition >= 1e-11 else None


def is_in_span(basis: np.ndarray, vector: np.ndarray, tolerance: np.ndarray) -> bool:
    """Return whether a combination of the rows of `basis` fits `vector` within `tolerance`, in root mean square.

    Args:
        basis: [rank, d], orthonormal.
        vector: [d].
        tolerance: [d], positive. Each entry's error is measured in units of its own tolerance.
    """
    residual = vector - basis @ vector @ basis
    if (np.abs(residual) <= tolerance).all():
        return True
    if np.sqrt(np.mean(residual**2)) > tolerance.max():
        return False
    for _ in range(2):  # weighted least squares, with one step of iterative refinement
        coefficients = np.linalg.lstsq((basis / tolerance).T, residual / tolerance, rcond=1e-15)[0]
        residual = residual - coefficients @ basis
    return bool(np.mean((residual / tolerance) ** 2) <= 1)
