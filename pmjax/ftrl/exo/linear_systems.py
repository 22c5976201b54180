"""The badly scaled linear system that couples p and λ in a step of either method."""

from functools import partial
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from pmjax.core.types import HostOrDeviceArray
from pmjax.engines.hints import materialize

_MAX_ELIMINATION_SIZE = 26  # up to this many unknowns, a LAPACK call for each run is mostly overhead


class OutcomeReduction(NamedTuple):
    """The barrier's terms in the e reduced coordinates of λ, which `ExplorationProgram.combinations` defines."""

    combinations: Array | None  # [d, e]; None if e = d
    inverse_hessian: Array  # [d], diagonal, in the original coordinates
    hessian: Array  # [e, e]

    @classmethod
    def from_combinations(cls, combinations: HostOrDeviceArray | None, inverse_hessian: Array) -> Self:
        if combinations is None:
            return cls(None, inverse_hessian, jnp.diag(1 / inverse_hessian))
        constant = lax.stop_gradient(jnp.asarray(combinations))
        reduced_inverse = constant.T @ (inverse_hessian[:, None] * constant)
        return cls(constant, inverse_hessian, jnp.linalg.inv(reduced_inverse))

    def reduce_gradient(self, gradient: Array) -> Array:
        """Return [e]: `gradient` [d] in the reduced coordinates."""
        if self.combinations is None:
            return gradient
        return self.hessian @ ((self.inverse_hessian * gradient) @ self.combinations)

    def expand_change(self, reduced_change: Array, gradient: Array) -> Array:
        """Return [d]: the best change of λ for `gradient` [d], among those that reduce to `reduced_change` [e]."""
        if self.combinations is None:
            return reduced_change
        correction = self.combinations @ (self.hessian @ reduced_change - self.reduce_gradient(gradient))
        return self.inverse_hessian * (gradient + correction)


def solve_newton_system(matrix: Array, gradient: Array, n: int, k: int, is_differentiated: bool) -> Array:
    """Return the stationary point of xᵀ matrix x/2 + gradient·x, subject to Σ x[n:n + k] = 0 and Σ x[n + k:] = 0.

    The entries range from η to 1/η², for the learning rate η, so the system is equilibrated and solved with pivoting.
    `is_differentiated` selects `jnp.linalg.solve`, which has a derivative rule. `gradient` is [N, c] for c problems
    with one `matrix` [N, N], and so is the result.
    """
    index = jnp.arange(len(gradient))
    constraints = jnp.stack([(index >= n) & (index < n + k), index >= n + k]).astype(matrix.dtype)
    matrix = jnp.block([[matrix, constraints.T], [constraints, jnp.zeros((2, 2))]])
    scale = jnp.ones(len(matrix))
    for _ in range(2):
        scale = scale / jnp.sqrt(scale * (jnp.abs(matrix) * scale[:, None]).max(axis=0))
    solve = jnp.linalg.solve if is_differentiated or len(matrix) > _MAX_ELIMINATION_SIZE else _solve_by_elimination
    solution = solve(matrix * scale * scale[:, None], jnp.pad(gradient, ((0, 2), (0, 0))) * scale[:, None])
    return -(scale[:, None] * solution)[:-2]


def _solve_by_elimination(matrix: Array, right_side: Array) -> Array:
    """Return matrix⁻¹ right_side, by Gauss-Jordan elimination with partial pivoting and no row exchanges."""
    index = jnp.arange(len(right_side))
    take = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

    def eliminate_column(carry: tuple[Array, Array], column_index: Array) -> tuple[tuple[Array, Array], None]:
        rows, pivot_columns = carry  # `pivot_columns` has the column of each row's pivot, or -1
        column = materialize(take(rows, column_index, 1))
        magnitudes = jnp.float64(jnp.float32(jnp.abs(column))) * (1 + index * 2.0**-40)  # the factor breaks ties
        magnitudes = materialize(jnp.where(pivot_columns < 0, magnitudes, -1))
        is_pivot = materialize(jnp.where(magnitudes == magnitudes.max(), 1.0, 0))
        pivot_row = materialize(is_pivot @ rows)
        multipliers = materialize((column - is_pivot) / take(pivot_row, column_index))
        return (rows - multipliers[:, None] * pivot_row, pivot_columns + is_pivot * (column_index + 1)), None

    initial = jnp.column_stack([matrix, right_side]), -jnp.ones(len(right_side))
    (rows, pivot_columns), _ = lax.scan(eliminate_column, initial, index)
    return (pivot_columns == index[:, None]).astype(rows.dtype) @ rows[:, len(index) :]
