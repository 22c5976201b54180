"""The asymptotic lower bound on regret under stochastic outcomes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import null_space, qr
from scipy.optimize import linprog

from pmjax.games.analysis import analyze
from pmjax.games.cells import FiniteCells
from pmjax.games.exploration import AllocationProgram, Divergences, ExplorationIterate, SignalModel
from pmjax.games.feasibility import LP_OPTIONS
from pmjax.games.game import Game
from pmjax.games.linalg import compute_row_basis
from pmjax.games.precision import EPSILONS
from pmjax.games.threshold_exploration import ThresholdProgram, find_cuts
from pmjax.util.display import escape_html, format_html_table, format_list, format_text_table
from pmjax.util.errors import InputError
from pmjax.util.labels import reindex_last_axis, split_labels
from pmjax.util.progress import progress_bar, show_spinner
from pmjax.util.validation import check_limit, validate_distributions

MAX_SYSTEM_ENTRIES = 2**25

_TARGET_ERROR = 1e-8  # the relative duality gap at which the solver stops
_MAX_ERROR = 1e-4  # the relative duality gap above which the result is rejected
_NEGLIGIBLE_INFLUENCE = 1e-10
_MAX_STEPS = 500
_MAX_STALLED_STEPS = 10
_MAX_UNREDUCED_WORK = 2**26  # J d³ up to which steps are dense and over all outcomes, which is better conditioned


@dataclass(frozen=True, repr=False, eq=False)
class LowerBound:
    """The result of `lower_bound`.

    >>> import pmjax as pm
    >>> bound = pm.lower_bound(pm.games.apple_tasting(), [0.6, 0.4])
    >>> bound.game.actions[bound.best], bound.constant
    ('taste', 0.0)

    Attributes:
        constant: C, in the game's units. It is 0 if playing the best action alone confirms it, and infinite if no
            amount of exploration does.
        allocation: [k], the plays of each action per unit of log T that attain C. It is 0 for the best action, and
            infinite for the others if C is. Several allocations may attain C.
        best: the best action.
        gaps: [k], each action's expected loss minus that of the best action.
        error: a bound on C's relative error, from the dual program. It is about 1e-8 as a rule, and at most 1e-4.
    """

    game: Game
    constant: float
    allocation: np.ndarray
    best: int
    gaps: np.ndarray
    error: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serializable data. JSON has no infinity, so an infinite constant and its allocation are None."""
        is_finite = math.isfinite(self.constant)
        return {
            "constant": self.constant if is_finite else None,
            "allocation": self.allocation.tolist() if is_finite else None,
            "best": self.best,
            "gaps": self.gaps.tolist(),
        }

    def __repr__(self) -> str:
        return f"{self._format_summary()}\n\n{format_text_table(*self._format_table())}"

    def _repr_html_(self) -> str:
        return f"<p>{escape_html(self._format_summary())}</p>{format_html_table(*self._format_table())}"

    def _format_summary(self) -> str:
        best = f"The best action is {self.game.actions[self.best]!r}."
        if self.constant == math.inf:
            return f"{best} No feedback confirms that, so the lower bound's constant of log T is infinite."
        if self.constant == 0:
            return f"{best} Playing it is enough to confirm that, so the lower bound's constant of log T is 0."
        return f"{best} The asymptotic lower bound on regret is {self.constant:.6g} log T."

    def _format_table(self) -> tuple[list[str], list[tuple[object, ...]]]:
        return ["action", "gap", "plays / log T"], list(zip(self.game.actions, self.gaps, self.allocation, strict=True))


def lower_bound(game: Game, distribution: Any, *, progress: bool = True) -> LowerBound:
    """Return the asymptotic lower bound on regret, as a constant of log T, and the exploration that attains it.

    Let i be the best action under the outcome distribution ν, and Δ the gaps. A learner whose regret is o(T^a), for
    every a > 0 and every distribution, has liminf R_T / log T ≥ C under ν, where

        C = min Σ_a r_a Δ_a  over r ≥ 0 with  Σ_{a ≠ i} r_a KL(S_a ν ‖ S_a ν') ≥ 1
            for every ν' with S_i ν' = S_i ν under which another action beats i

    It is a limit, not a floor at any finite T. A tie for the best action is an error. Actions with the same losses as i
    are no tie: they count as i, with all their feedback. ν' may give weight to outcomes that have none under ν.

    The solver is that of `PMDMED`, in float64. It raises an error if it cannot certify C to a relative error of 1e-4,
    which happens within about 1e-6 of a tie, and can happen with hundreds of outcomes and a symbol of probability near
    1e-9. Its linear systems may have 2²⁵ entries, which admits 12 arms, or 220 actions with two symbols on as many
    outcomes. The largest games take minutes. Pricing games have tridiagonal systems, and are exempt from that limit.

    >>> import pmjax as pm
    >>> bound = lower_bound(pm.games.apple_tasting(), [0.4, 0.6])
    >>> round(bound.constant, 4), bound.allocation.round(2).tolist()
    (9.9327, [0.0, 49.66])

    Args:
        distribution: [d]. A pandas Series is matched to the outcomes by its labels.
        progress: show a bar, in a terminal or a notebook, once the call has taken a second.

    Source: Komiyama, Honda and Nakagawa, Regret Lower Bound and Optimal Algorithm in Finite Stochastic Partial
    Monitoring, NeurIPS 2015.
    """
    if not isinstance(game, Game):
        raise InputError(
            f"lower_bound needs a Game, with a table of losses and one of feedback, not {game!r:.60}. "
            "Make one with Game, load_game or the catalogue."
        )
    with show_spinner("lower bound", progress):
        return _compute_lower_bound(game, _validate_distribution(game, distribution))


def _compute_lower_bound(game: Game, nu: np.ndarray) -> LowerBound:
    analysis = analyze(game)
    best_group = min(analysis.leaders, key=lambda group: analysis.scaled_loss[group[0]] @ nu)
    best = best_group[0]
    others = [action for action in range(game.n_actions) if action not in best_group]
    differences, tolerances = FiniteCells(game).compute_gaps(best, list(range(game.n_actions)))
    gaps = differences @ nu
    if tied := [game.actions[action] for action in others if gaps[action] <= tolerances[action] @ nu]:
        raise InputError(
            f"The actions {format_list(list(map(repr, [game.actions[best], *tied])))} tie for the best under this "
            "distribution, and the lower bound needs one best action. Move the distribution off the tie."
        )

    # An outcome too rare to change any gap counts as impossible: the solver would lose it in rounding errors.
    influence = nu * (np.abs(differences[others]) / gaps[others, None]).max(axis=0, initial=1)
    nu = np.where(influence < _NEGLIGIBLE_INFLUENCE, 0, nu)
    nu /= nu.sum()

    allocation = np.zeros(game.n_actions)
    best_rows = _select_independent_rows(game.signal_matrix[best_group])
    all_rows = _select_independent_rows(game.signal_matrix)
    competitors = [group[0] for group in analysis.leaders if group is not best_group]
    extremes = {}  # the most favourable distribution of each competitor that the best action's feedback cannot refute
    with progress_bar("lower bound", len(competitors), None, unit="actions") as bar:
        for action in competitors if len(best_rows) < game.n_outcomes else ():
            max_difference = differences[action] + tolerances[action]
            min_difference = differences[action] - tolerances[action]
            extreme = _minimize_loss(max_difference, best_rows, nu)
            if max_difference @ extreme < 0:  # a competitor that can only tie need not be refuted
                is_identified = len(all_rows) == game.n_outcomes
                if not is_identified and min_difference @ _minimize_loss(min_difference, all_rows, nu) <= 0:
                    allocation[others] = math.inf
                    return LowerBound(game, math.inf, allocation, best, gaps)
                extremes[action] = extreme
            bar.update()
    if not extremes:
        return LowerBound(game, 0.0, allocation, best, gaps)

    interior = _find_interior_point(best_rows, nu, differences[list(extremes)])
    support = interior > 0
    informative = [action for action in others if np.ptp(game.signal[action, support])]
    program = _build_program(game, nu, support, best_group, informative, gaps, differences[list(extremes)], all_rows)
    start = program.make_initial_iterate(interior[support], np.array(list(extremes.values()))[:, support])
    allocation[informative], error = _solve_program(
        program, start, compute_row_basis(best_rows[:, support]), nu[support]
    )
    if not error <= _MAX_ERROR:
        raise InputError(
            f"The lower bound cannot be found to within {_MAX_ERROR:g} in float64: under this distribution, or one "
            f"with the same feedback, another action nearly ties with {game.actions[best]!r}, or a symbol is nearly "
            "impossible. Move the distribution away from the tie, or round its smallest entries to 0."
        )
    return LowerBound(game, float(allocation @ gaps), allocation, best, gaps, error)


def _build_program(
    game: Game,
    nu: np.ndarray,
    support: np.ndarray,
    best_group: list[int],
    actions: list[int],
    gaps: np.ndarray,
    differences: np.ndarray,
    all_rows: np.ndarray,
) -> AllocationProgram:
    """Return the exploration program over the outcomes in `support`, in the form that is cheapest to solve.

    Args:
        actions: those that may be explored.
        gaps: [k], Δ.
        differences: [J, d], the competitors' losses minus those of the best action.
        all_rows: [rank, d], rows that span all signal matrices.
    """
    normals = differences[:, support]
    normals /= np.abs(normals).max(axis=1, keepdims=True)
    competitor_count, outcome_count = normals.shape
    is_small = competitor_count * outcome_count**3 <= _MAX_UNREDUCED_WORK
    cuts = None if is_small or game.n_symbols > 2 else find_cuts(game.signal[actions + best_group][:, support])
    matrices = game.signal_matrix[actions][..., support]
    signals = SignalModel.from_matrices(
        matrices, None if is_small or cuts is not None else np.vstack([all_rows[:, support], normals])
    )
    arguments = (
        signals,
        matrices @ nu[support],
        gaps[actions] / gaps[actions].min(),
        signals.project(normals),
        np.ones(competitor_count, bool),
        np.zeros(len(actions), bool),
        np.zeros((competitor_count, len(actions))),
    )
    if cuts is not None:
        return ThresholdProgram(*arguments, cuts=cuts[: len(actions)], pinned_cuts=cuts[len(actions) :])
    rank = len(signals.basis)
    entry_count = competitor_count * rank * (rank + len(actions) * game.n_symbols)
    check_limit(entry_count, MAX_SYSTEM_ENTRIES, "entries in its linear systems", "Use a smaller game.", "lower_bound")
    return AllocationProgram(*arguments)


def _validate_distribution(game: Game, distribution: Any) -> np.ndarray:
    """Return the user's `distribution` as normalised probabilities, [d], in the order of the game's outcomes."""
    values, labels = split_labels(distribution)
    nu = validate_distributions("distribution", values, 1)
    if labels is not None:
        nu = reindex_last_axis(nu, labels, game.outcomes, "outcome")
    if len(nu) != game.n_outcomes:
        raise InputError(
            f"distribution has {len(nu)} probabilities but the game has {game.n_outcomes} outcomes. "
            "Give one for each outcome."
        )
    return nu / nu.sum()


def _select_independent_rows(signal_matrices: np.ndarray) -> np.ndarray:
    """Return linearly independent rows of `signal_matrices`, [k, m, d], that span all of them."""
    rows = signal_matrices[signal_matrices.any(axis=2)]
    if len(signal_matrices) == 1:
        return rows
    factor, pivots = qr(rows.T, mode="r", pivoting=True)
    rank = np.count_nonzero(np.abs(np.diag(factor)) > 1e-9)
    return rows[pivots[:rank]]


def _solve_linear_program(objective: np.ndarray, rows: np.ndarray, values: np.ndarray, **options: Any) -> np.ndarray:
    """Return the x that minimises objective·x subject to rows x = values, by default over x ≥ 0."""
    result = linprog(objective, A_eq=rows, b_eq=values, options=LP_OPTIONS, **options)
    if not result.success:
        raise ArithmeticError(f"A linear program for the lower bound failed: {result.message}")
    return result.x


def _minimize_loss(losses: np.ndarray, rows: np.ndarray, nu: np.ndarray) -> np.ndarray:
    """Return the distribution ν' that minimises losses·ν' subject to rows ν' = rows ν."""
    scale = np.maximum(np.median(np.abs(losses)), np.abs(losses).max() * 1e-9)
    return np.maximum(_solve_linear_program(losses / scale, rows, rows @ nu), 0)


def _find_interior_point(rows: np.ndarray, nu: np.ndarray, differences: np.ndarray) -> np.ndarray:
    """Return a distribution ν' of maximal support with rows ν' = rows ν and differences ν' > 0."""

    def take_step(point: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Move half of `direction`, or half way to the nearest constraint if that is closer."""
        values = np.append(point, differences @ point)
        changes = np.append(direction, differences @ direction)
        return point + direction * 0.5 / (-changes[values > 0] / values[values > 0]).max(initial=1)

    is_zero = nu == 0
    if zero_count := np.count_nonzero(is_zero):
        # Find a direction in the null space of `rows` that raises as many zeros as possible and lowers none. It is the
        # sum of a part that is at most 1 on the zeros, which is maximised, and a part with no upper bound.
        bounds = [(0, 1)] * zero_count + [(0 if zero else None, None) for zero in is_zero]
        objective = np.append(-np.ones(zero_count), np.zeros(len(nu)))
        equations = np.hstack([rows[:, is_zero], rows])
        solution = _solve_linear_program(objective, equations, np.zeros(len(rows)), bounds=bounds)
        bounded_part, direction = np.split(solution, [zero_count])
        direction[is_zero] = np.where(bounded_part > 0.5, bounded_part + direction[is_zero], 0)
        nu = take_step(nu, direction)
    basis = compute_row_basis(rows * (nu > 0))
    min_norm_point = basis @ nu @ basis
    return take_step(nu, (min_norm_point - nu) * (nu > 0))


def _solve_program(
    program: AllocationProgram, iterate: ExplorationIterate, best_basis: np.ndarray, nu: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return feasible rates, and a bound on the relative excess of their cost over the minimum.

    Args:
        iterate: the starting point.
        best_basis: orthonormal rows that span the best action's signals. Every ν' must match ν on them.
    """
    # Steps with constraints·dy = 0 preserve S_best ν' = S_best ν, for any μ.
    constraints = program.signals.project(null_space((best_basis @ nu)[None]).T @ best_basis)

    def solve_constrained(matrices: np.ndarray, right_sides: np.ndarray) -> np.ndarray:
        scale = np.diagonal(matrices, axis1=1, axis2=2)[..., None] ** -0.5
        directions = scale * np.linalg.qr(scale * constraints.T, mode="complete").Q[..., len(constraints) :]
        return directions @ np.linalg.solve(directions.mT @ matrices @ directions, directions.mT @ right_sides)

    def certify_rates(iterate: ExplorationIterate, divergences: Divergences) -> tuple[np.ndarray, float]:
        """Return the iterate's rates, scaled to be feasible, and their relative duality gap."""
        tangents = program.compute_tangents(iterate, divergences)
        invariant = (tangents - iterate.z) @ best_basis.T @ best_basis  # has the same product with every ν'
        min_divergence = (invariant @ nu + (tangents - invariant).min(axis=1)).min()
        if not min_divergence > 0:
            return iterate.rate, math.inf
        # Subtract what the dual objective gains where rounding has moved x off its linear constraints.
        drift = ((iterate.x - iterate.x.sum(axis=1)[:, None] * nu) * invariant).sum(axis=1)
        violation = np.maximum((program.normals * program.signals.project(iterate.x)).sum(axis=1), 0)
        min_cost = (
            program.compute_dual_bound(iterate, divergences)
            - np.abs(drift).sum()
            - iterate.advantage_multiplier @ violation
        )
        return iterate.rate / min_divergence, abs(1 - min_divergence * min_cost / (iterate.rate @ program.costs))

    best_rates = iterate.rate
    best_error = math.inf
    step_length = 0.7
    stalled_steps = 0
    with progress_bar("lower bound", 0, None, unit="steps") as bar, np.errstate(all="ignore"):
        for _ in range(_MAX_STEPS):
            divergences = program.compute_divergences(iterate.x)
            rates, error = certify_rates(iterate, divergences)
            # Prefer exact zeros for the actions whose constraint is slack, unless that costs accuracy.
            sparse_iterate = iterate._replace(rate=iterate.rate * (iterate.slack < 1e-3 * program.costs))
            sparse_rates, sparse_error = certify_rates(sparse_iterate, divergences)
            if sparse_error < max(2 * error, _TARGET_ERROR):
                rates = sparse_rates
                error = sparse_error
            stalled_steps += 1
            if error < best_error:
                best_rates = rates
                best_error = error
                stalled_steps = 0
            is_stalled = best_error <= _MAX_ERROR and stalled_steps > _MAX_STALLED_STEPS
            if best_error <= _TARGET_ERROR or is_stalled or math.isnan(step_length):
                break
            tolerance = min(best_error, 1) / 4  # aiming only a little beyond what is certified keeps the steps long
            try:
                iterate, step_length = program.step(
                    iterate, divergences, step_length, tolerance, np.linalg.solve, solve_constrained
                )
            except np.linalg.LinAlgError:
                break
            bar.update()
    rounding_error = EPSILONS["float64"] * best_rates.max()  # the rates multiply the rounding error of the tangents
    return best_rates, float(max(best_error, rounding_error))
