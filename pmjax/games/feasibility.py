"""Feasibility problems: finding a distribution under which given linear forms are all positive."""

from contextlib import suppress

import numpy as np

LP_OPTIONS = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}

_MAX_INTERIOR_POINT_ITERATIONS = 1000  # without a limit, HiGHS can iterate forever on a badly scaled program
_MAX_EQUATION_RANGE = 1e6  # the ratio of two coefficients of an equation up to which HiGHS is reliable


def rescale_onto_tie(weights: np.ndarray, tie: np.ndarray) -> np.ndarray:
    """Return the positive part of `weights`, rescaled on each sign of `tie` so that its product with `tie` is 0."""
    weights = np.maximum(weights, 0)
    positive_sum = weights @ np.maximum(tie, 0)
    negative_sum = weights @ np.maximum(-tie, 0)
    return weights * np.select([tie > 0, tie < 0], [negative_sum, positive_sum], (positive_sum + negative_sum) / 2)


def find_min_norm_point(
    forms: np.ndarray, cone_rows: np.ndarray, is_unconstrained: bool
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return `(weights, point)` for the point of minimum norm in conv(forms) + cone(cone_rows) + the positive orthant.

    If the point is not 0, it has a positive product with each of `forms`. The result is None if the solver fails.

    Args:
        forms, cone_rows: [rows, d] each. `weights` has an entry for each row of both.
        is_unconstrained: whether to omit the orthant, so that the point may have negative entries.
    """
    from scipy.optimize import nnls

    rows = np.vstack([forms, cone_rows])
    norms = np.maximum(np.linalg.norm(rows, axis=1), 1e-300)
    generators = rows.T / norms
    if not is_unconstrained:
        generators = np.hstack([generators, np.eye(rows.shape[1])])
    # The last equation asks the weights of `forms` to sum to 1, and the others ask the point to be 0.
    system = np.vstack([generators, np.arange(generators.shape[1]) < len(forms)])
    try:
        weights, _ = nnls(system, np.append(np.zeros(len(generators)), 1))
    except RuntimeError, ValueError:  # the iteration limit, or a singular system
        return None
    return weights[: len(rows)] / norms, generators @ weights


def solve_feasibility_program(gaps: np.ndarray, allowance: np.ndarray, tie: np.ndarray | None) -> np.ndarray | None:
    """Return a distribution ν with (gaps + allowance)·ν > 0 in every row and tie·ν = 0, or None if there is none.

    Args:
        gaps, allowance: [rows, d].
        tie: [d], or None for no equation.
    """
    is_binding = (gaps + allowance <= 0).any(axis=1)
    forms = (gaps + allowance)[is_binding]
    is_significant = (np.abs(gaps) > np.abs(allowance))[is_binding]
    if tie is None:
        return _maximize_margin(forms, is_significant, len(forms))

    def solve_with_equation() -> np.ndarray | None:
        rows = np.vstack([forms, tie])
        return _maximize_margin(rows, np.vstack([is_significant, tie != 0]), len(forms), has_equations=True)

    if np.abs(tie).max() < _MAX_EQUATION_RANGE * np.abs(tie[tie != 0]).min():
        return solve_with_equation()
    # With a huge coefficient in the equation, HiGHS may fail or violate it. The equation is then used to eliminate
    # that outcome, which can hide only the thinnest facets.
    with suppress(ArithmeticError):
        point = solve_with_equation()
        if point is not None and abs(tie @ point) <= 1e-9 * np.abs(tie) @ point:
            return point
    _, column_factors = _equilibrate(forms, is_significant)
    pivot = np.argmax(np.abs(tie) * column_factors)
    is_other = np.arange(len(tie)) != pivot
    substitution = -tie[is_other] / tie[pivot]  # ν[pivot] = substitution·ν[others]
    reduced = np.vstack([forms[:, is_other] + np.outer(forms[:, pivot], substitution), substitution])
    is_significant = np.vstack([is_significant[:, is_other], substitution != 0]) & (reduced != 0)
    point = _maximize_margin(reduced, is_significant, len(forms))
    if point is None:
        return None
    pivot_weight = max(substitution @ point, 0)
    return np.insert(point, pivot, pivot_weight) / (1 + pivot_weight)


def _equilibrate(rows: np.ndarray, is_significant: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return row factors [rows, 1] and column factors [d] that bring the significant entries nearest to size 1."""
    logs = np.log(np.where(is_significant, np.abs(rows), 1))
    row_counts = np.maximum(is_significant.sum(axis=1, keepdims=True), 1)
    column_counts = np.maximum(is_significant.sum(axis=0), 1)
    column_logs = np.zeros(rows.shape[1])
    for _ in range(8):
        row_logs = ((logs - column_logs) * is_significant).sum(axis=1, keepdims=True) / row_counts
        column_logs = ((logs - row_logs) * is_significant).sum(axis=0) / column_counts
    return np.exp(-row_logs), np.exp(-column_logs)


def _maximize_margin(
    rows: np.ndarray, is_significant: np.ndarray, strict_count: int, has_equations: bool = False
) -> np.ndarray | None:
    """Return a distribution under which the first `strict_count` of `rows` are positive, or None.

    The other rows must be non-negative, or 0 if `has_equations`.
    """
    from scipy.optimize import linprog

    inequality_count = strict_count if has_equations else len(rows)
    d = rows.shape[1]
    row_factors, column_factors = _equilibrate(rows, is_significant)
    rows = rows * row_factors * column_factors
    # With several huge entries both methods can fail, so the last attempt clips them further.
    for max_entry, method in (1e12, "highs"), (1e12, "highs-ipm"), (1e6, "highs"):
        rows = np.clip(rows, -max_entry, max_entry)
        equations = np.vstack([np.ones(d), rows[inequality_count:]])
        result = linprog(
            np.append(np.zeros(d), -1),  # the variables are the distribution and the margin
            A_ub=np.column_stack([-rows[:inequality_count], np.arange(inequality_count) < strict_count]),
            b_ub=np.zeros(inequality_count),
            A_eq=np.pad(equations, [(0, 0), (0, 1)]),
            b_eq=np.arange(len(equations)) == 0,
            bounds=[(0, None)] * d + [(None, 1)],
            method=method,
            options=LP_OPTIONS | {"maxiter": _MAX_INTERIOR_POINT_ITERATIONS if method == "highs-ipm" else None},
        )
        if result.success:
            point = np.maximum(result.x[:-1], 0)
            is_feasible = (rows[:strict_count] @ point > 0).all()
            return point * column_factors / (point @ column_factors) if is_feasible else None
    raise ArithmeticError(f"A linear program for the game's cells failed: {result.message}")
