"""The choice of a method for a game, and each method's size limit. Both depend on the game before any padding."""

from typing import Any

from pmjax.ftrl.exo.interior_point import InteriorPoint
from pmjax.ftrl.exo.method import Method
from pmjax.ftrl.exo.projected_gradient import ProjectedGradient
from pmjax.games.game import Game
from pmjax.games.linalg import compute_row_basis
from pmjax.util.names import lookup_name
from pmjax.util.validation import check_limit

MAX_NEWTON_COST = 2**24  # operations in a step of the interior-point method
MAX_PROJECTED_GRADIENT_ROWS = 512

_NEWTON_COST_UNIT = "or more operations in a step (Pareto actions × (action, symbol) pairs × (rank of the signals)²)"
_METHODS = {"auto": None, "interior_point": InteriorPoint(), "projected_gradient": ProjectedGradient()}
_MAX_SMALL_NEWTON_COST = 2**15  # up to this cost, overhead dominates a step, and Newton's method takes fewer steps
_MIN_DEFAULT_PROJECTED_GRADIENT_TOLERANCE = 1e-3  # its convergence is linear, and that of Newton's method quadratic


def check_solver_name(solver: str) -> None:
    """Raise an InputError unless `solver` names a method or is "auto"."""
    lookup_name("solver", solver, _METHODS)


def omit_default_solver(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a component's `settings` without solver="auto".

    A case's id is a digest of the settings, and stored cases that have no such field must keep their ids.
    """
    return {name: value for name, value in settings.items() if name != "solver" or value != "auto"}


def select_method(solver: str, game: Game, leader_count: int, allow_bias: bool, tolerance: float) -> Method:
    """Return the method that `solver` names, or the default for "auto". Raise an InputError if `game` is too large."""
    method = lookup_name("solver", solver, _METHODS)
    row_count = count_rows(game, allow_bias)
    newton_cost = estimate_newton_cost(game, leader_count, allow_bias, MAX_NEWTON_COST)
    supports_projected_gradient = row_count <= MAX_PROJECTED_GRADIENT_ROWS
    supports_interior_point = newton_cost <= MAX_NEWTON_COST
    if method is None:
        needs_precision = allow_bias or tolerance < _MIN_DEFAULT_PROJECTED_GRADIENT_TOLERANCE
        projected_gradient_cost = 4 * row_count**2 * game.n_actions  # R² (K + n + k + e), if all four are k
        is_newton_faster = newton_cost <= max(_MAX_SMALL_NEWTON_COST, projected_gradient_cost)
        prefers_interior_point = needs_precision or is_newton_faster or not supports_projected_gradient
        method = InteriorPoint() if supports_interior_point and prefers_interior_point else ProjectedGradient()

    if supports_projected_gradient or supports_interior_point:
        remedy = 'Use solver="auto".'
    else:
        bias_remedy = ", or allow_bias=False" if allow_bias else ""
        remedy = f"Use BOBW() or BOBWGlobal(), which play games of any size{bias_remedy}."
    if isinstance(method, InteriorPoint):
        check_limit(newton_cost, MAX_NEWTON_COST, _NEWTON_COST_UNIT, remedy, "the interior-point solver")
    else:
        quantity = "(action, symbol) pairs and outcomes" if allow_bias else "(action, symbol) pairs"
        check_limit(row_count, MAX_PROJECTED_GRADIENT_ROWS, quantity, remedy, "the projected-gradient solver")
    return method


def select_smooth_method(game: Game, leader_count: int, allow_bias: bool) -> Method:
    """Return the method of `solve_on_central_path`. Raise an InputError if `game` is too large for it."""
    newton_cost = estimate_newton_cost(game, leader_count, allow_bias, MAX_NEWTON_COST)
    remedy = 'Take differences instead, as sensitivity(method="differences") does.'
    check_limit(newton_cost, MAX_NEWTON_COST, _NEWTON_COST_UNIT, remedy, "derivatives of the solver")
    return InteriorPoint()


def count_rows(game: Game, allow_bias: bool) -> int:
    """Return R: the number of (action, symbol) pairs, plus the number of outcomes if bias is allowed."""
    return int((game.signal.max(axis=1) + 1).sum()) + (game.n_outcomes if allow_bias else 0)


def estimate_newton_cost(game: Game, leader_count: int, allow_bias: bool, limit: int) -> int:
    """Return K R n², about the operations in an interior-point step. Above `limit`, it may return a lower bound."""
    row_count = count_rows(game, allow_bias)
    lower_bound = row_count * game.n_symbols**2  # the rank is at least m
    if lower_bound > limit:
        return lower_bound
    rank = game.n_outcomes if allow_bias else len(compute_row_basis(game.signal_matrix.reshape(-1, game.n_outcomes)))
    return leader_count * row_count * rank**2
