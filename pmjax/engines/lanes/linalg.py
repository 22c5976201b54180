"""Unrolled factorisations of small matrices for all runs at once. A LAPACK call costs more than their arithmetic."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

MAX_UNROLLED_ROWS = 8


def compute_cholesky(matrix: Array) -> Array:
    """Return the lower Cholesky factor L of `matrix`, [..., n, n, runs], reading only its lower triangle.

    As in JAX, the lower triangle of L is NaN if the matrix is not positive definite.
    """
    size = matrix.shape[-2]
    columns: list[Array] = []
    rows = lax.broadcasted_iota(jnp.int32, (size, 1), 0)
    for j in range(size):
        # L[:, j] = r / sqrt(r[j]), where r = A[:, j] - sum over k < j of L[:, k] L[j, k].
        residual = matrix[..., j, :] - sum(column * column[..., j, None, :] for column in columns)
        pivot = residual[..., j, None, :]
        columns.append(lax.optimization_barrier(residual / jnp.sqrt(jnp.where(pivot > 0, pivot, jnp.nan))))
    has_failed = jnp.isnan(columns[-1][..., -1:, :])
    columns = [jnp.where(rows < j, 0, jnp.where(has_failed, jnp.nan, column)) for j, column in enumerate(columns)]
    return jnp.stack(columns, axis=-2)


def solve_triangular(a: Array, b: Array, params: dict[str, Any]) -> Array:
    """Return `lax.linalg.triangular_solve(a, b, **params)` by substitution.

    Args:
        a: [..., n, n, runs].
        b: [..., n, m, runs] if `params["left_side"]`, else [..., m, n, runs].
        params: the primitive's parameters.
    """
    size = a.shape[-2]
    is_left = params["left_side"]
    is_transposed = params["transpose_a"] == is_left  # x a = b is solved as transpose(a) transpose(x) = transpose(b)
    if is_transposed:
        a = a.swapaxes(-2, -3)
    if not is_left:
        b = b.swapaxes(-2, -3)
    is_lower = params["lower"] != is_transposed
    rows: dict[int, Array] = {}
    for i in range(size) if is_lower else reversed(range(size)):
        residual = b[..., i, :, :] - sum(a[..., i, j, None, :] * row for j, row in rows.items())
        rows[i] = lax.optimization_barrier(residual if params["unit_diagonal"] else residual / a[..., i, i, None, :])
    solution = jnp.stack([rows[i] for i in range(size)], axis=-3)
    return solution if is_left else solution.swapaxes(-2, -3)
