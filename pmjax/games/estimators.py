"""Unbiased loss estimators of a finite game: their linear constraints, and the estimator of minimum max-norm."""

from collections.abc import Sequence

import numpy as np

from pmjax.games.game import Game
from pmjax.games.linalg import compute_gram_factor, compute_row_basis, compute_truncated_svd
from pmjax.util.progress import show_spinner

_MAX_SPLITTING_ITERATIONS = 3000


def compute_unbiasedness_constraints(game: Game, losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `(U, T)` such that an estimator G, [k, m, K], is unbiased for the differences of `losses` if UᵀG = T.

    U, [k, m, rank], has orthonormal columns and is 0 where an action never shows the symbol. T is [rank, K], and
    U T is the estimator of minimum 2-norm.

    Args:
        losses: [K, d], the losses of the actions to compare.
    """
    from scipy.linalg import solve_triangular

    symbol_occurs = game.signal_matrix.any(axis=2)
    signals = game.signal_matrix[symbol_occurs]
    differences = (losses - losses.mean(axis=0)).T
    factor = compute_gram_factor(signals)
    if factor is None:
        left, values, right = compute_truncated_svd(signals)
        target = right @ differences / values[:, None]
    else:
        left = solve_triangular(factor, signals.T, trans="T").T
        target = solve_triangular(factor, differences, trans="T")
    basis = np.zeros((*symbol_occurs.shape, len(target)))
    basis[symbol_occurs] = left
    return basis, target


@show_spinner("finding the estimator")
def compute_min_max_norm_estimator(game: Game, pareto: Sequence[int]) -> np.ndarray:
    """Return the G, [k, m, k], of minimum max-norm that is unbiased for the loss differences of the `pareto` actions.

        minimise max|G|  subject to  Σ_a (G[a, Φ[a,x], b] - G[a, Φ[a,x], c]) = L[b,x] - L[c,x]  for Pareto b, c

    Among the minimisers it selects the one of minimum 2-norm, which is unique and so shares the game's symmetries.
    If that search does not converge, it returns the linear program's minimiser. The game must be globally observable.
    """
    symbol_occurs = game.signal_matrix.any(axis=2)
    signals = game.signal_matrix[symbol_occurs]  # [n, d]: a row for each (action, symbol) that can occur
    differences = game.loss[pareto] - game.loss[pareto[0]]
    loss_scale = np.abs(differences).max() or 1.0
    differences = (differences / loss_scale).T
    least_squares = np.linalg.lstsq(signals.T, differences - differences.mean(axis=1, keepdims=True), rcond=1e-10)[0]
    estimator_scale = np.abs(least_squares).max()
    estimator = np.zeros((*symbol_occurs.shape, game.n_actions))
    if estimator_scale > 0:
        actions, symbols = np.nonzero(symbol_occurs)
        minimizer = _minimize_max_norm(signals, least_squares / estimator_scale)
        estimator[actions[:, None], symbols[:, None], pareto] = minimizer * estimator_scale * loss_scale
    return estimator


def _minimize_max_norm(signals: np.ndarray, least_squares: np.ndarray) -> np.ndarray:
    """Return the unbiased [n, K] estimator of minimum max-norm, then 2-norm, given the one of minimum 2-norm."""
    basis = compute_row_basis(signals.T)

    def project_to_unbiased(estimator: np.ndarray) -> np.ndarray:
        differences = estimator - estimator.mean(axis=1, keepdims=True)
        return estimator - basis.T @ (basis @ differences) + least_squares

    vertex = project_to_unbiased(_solve_max_norm_program(signals, least_squares, len(basis)))
    bound = np.abs(vertex).max()
    # Douglas-Rachford splitting between the unbiased estimators and ‖g‖² on the box |g| ≤ bound.
    iterate = least_squares
    for _ in range(_MAX_SPLITTING_ITERATIONS):
        clipped = np.clip(0.9 * iterate, -bound, bound)
        step = project_to_unbiased(2 * clipped - iterate) - clipped
        if np.abs(step).max() < 1e-12:
            return project_to_unbiased(clipped)
        iterate = iterate + step
    return vertex


def _solve_max_norm_program(signals: np.ndarray, least_squares: np.ndarray, rank: int) -> np.ndarray:
    """Maximise s over |g| ≤ 1 and a common shift h, with Sᵀg_b - h = s Sᵀleast_squares_b. Return g / s, [n, K]."""
    from scipy import linalg, optimize, sparse

    row_count, pareto_count = least_squares.shape
    _, pivots = linalg.qr(signals, mode="r", pivoting=True)
    constraints = signals.T[np.sort(pivots[:rank])]  # those of linearly independent outcomes
    differenced = np.diff(constraints, axis=0, prepend=0)  # equivalent, and far sparser for threshold feedback
    constraints = min(constraints, differenced, key=np.count_nonzero)

    # Every Pareto action has the equations [constraints, -I, -target] in the variables (g_b, h, s).
    targets = (constraints @ least_squares).T
    rows, columns = np.nonzero(constraints)
    actions = np.arange(pareto_count)[:, None]
    equation_indices = actions * rank + np.arange(rank)
    blocks = [  # (values, row indices, column indices)
        (constraints[rows, columns], actions * rank + rows, actions * row_count + columns),
        (-1.0, equation_indices, least_squares.size + np.arange(rank)),
        (-targets, equation_indices, least_squares.size + rank),
    ]
    values, *indices = np.hstack([np.reshape(np.broadcast_arrays(*block), (3, -1)) for block in blocks])
    equalities = sparse.csr_array((values, tuple(np.array(indices, int))))
    equalities.eliminate_zeros()
    result = optimize.linprog(
        np.append(np.zeros(least_squares.size + rank), -1),
        A_eq=equalities,
        b_eq=np.zeros(pareto_count * rank),
        bounds=[(-1, 1)] * least_squares.size + [(None, None)] * (rank + 1),
    )
    if not result.success:
        raise ArithmeticError(f"The linear program for the estimator failed: {result.message}")
    return result.x[: least_squares.size].reshape(pareto_count, row_count).T / result.x[-1]
