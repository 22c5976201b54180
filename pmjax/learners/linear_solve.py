"""Small linear systems, solved with operations that the engines vectorise. `jnp.linalg` is far slower there."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def solve_positive_definite(matrix: Array, right_side: Array) -> Array:
    """Return matrix⁻¹ right_side, by Gauss-Jordan elimination without pivoting.

    Args:
        matrix: [n, n], positive definite.
        right_side: [n] or [n, columns].
    """
    size = len(matrix)
    solution = right_side.reshape(size, -1)
    for index in range(size):
        # `matrix` holds the columns that are not yet eliminated, so its first column is the pivot column.
        augmented = jnp.concatenate([matrix[:, 1:], solution], axis=1)
        pivot_row = jnp.concatenate([matrix[index, 1:], solution[index]]) * (1 / matrix[index, 0])
        augmented = jnp.where(np.arange(size)[:, None] == index, pivot_row, augmented - matrix[:, :1] * pivot_row)
        matrix, solution = jnp.split(augmented, [size - 1 - index], axis=1)
    return solution.reshape(right_side.shape)
