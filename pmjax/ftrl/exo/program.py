"""The exploration-by-optimisation program: its constants, its objective and a lower bound on its optimum.

The estimator is stored as G[r, b], with one row r for each possible (action, symbol) and one column b for each leader.
Bias is represented by d additional rows, which belong to an action that reveals the outcome and is never played. In
the limit p → 0, the stability term of that action equals the paper's bias term.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.action_groups import expand_to_actions
from pmjax.core.padding import Padding, pad_array
from pmjax.core.types import Constant, HostOrDeviceArray
from pmjax.ftrl.components import ScaledGame
from pmjax.ftrl.regularizers import Regularizer
from pmjax.games.linalg import compute_row_basis

MIN_WEIGHT = 1e-30
_FLOAT32_SAFETY_FACTOR = 1 + 4e-6  # outweighs the float32 rounding error of a stability term or a divergence


class ProgramMasks(NamedTuple):
    """Boolean masks that are false at the padded entries of a program. All are None if it is not padded."""

    actions: HostOrDeviceArray | None = None  # [k]
    leaders: HostOrDeviceArray | None = None  # [K]
    rows: HostOrDeviceArray | None = None  # [R]
    entries: HostOrDeviceArray | None = None  # [R, K]
    basis: HostOrDeviceArray | None = None  # [n]


def fill_padding(mask: HostOrDeviceArray | None, values: Array, fill: Constant = 0) -> Array:
    """Return `values` with `fill` wherever `mask`, one of `ProgramMasks`, is false."""
    return values if mask is None else jnp.where(mask, values, fill)


class ExplorationProgram(NamedTuple):
    """The constants of one game, with scaled losses. There are R rows and K leaders, and the signals have rank n."""

    loss: HostOrDeviceArray  # [k, d], minus the mean over the leaders
    pareto: HostOrDeviceArray  # [k, K]: each leader's shares of its actions
    initial_distribution: (
        HostOrDeviceArray  # [k]: p in a cold start, which gives an expensive action little probability
    )
    signals: HostOrDeviceArray  # [R, d]: 1 where the row is observed under the outcome
    row_actions: HostOrDeviceArray  # [R, k]: 1 at the row's action; all 0 in the bias rows
    row_index: HostOrDeviceArray  # int [k, m]: the row of each (action, symbol)
    basis: HostOrDeviceArray  # [R, n]: linearly independent columns of `signals`
    target: HostOrDeviceArray  # [n, K]: the leaders' losses. G is unbiased if basisᵀG - target has equal columns
    pseudo_inverse: HostOrDeviceArray  # [R, n]: of basisᵀ
    reduced_loss: (
        HostOrDeviceArray  # [k, e]: the columns of `loss` for e outcomes, of which all others are linear combinations
    )
    reduced_signals: HostOrDeviceArray  # [R, e]: the same columns of `signals`
    combinations: HostOrDeviceArray | None  # [d, e]: the coefficients of those combinations; None if e = d
    is_bias_row: HostOrDeviceArray | None  # bool [R]; None if bias is not allowed
    action_count: HostOrDeviceArray  # k without padding
    leader_count: HostOrDeviceArray  # K without padding
    masks: ProgramMasks = ProgramMasks()

    def pad_shapes(self, padding: Padding) -> ExplorationProgram:
        """Return an equivalent program, on which the solver takes the same steps.

        A padded row is never observed. A padded leader keeps the weight `MIN_WEIGHT`, and zero columns in G and the
        joint dual. A padded action has the losses of the first action, no rows, and the probability `MIN_WEIGHT`.
        """
        actions = padding.actions
        leaders = padding.leaders
        bias_row_count = 0 if self.is_bias_row is None else padding.outcome_count
        row_count = actions.size * padding.symbol_count + bias_row_count
        rank = max(padding.max_signal_rank, bias_row_count)
        is_row = np.arange(row_count) < len(self.basis)
        is_basis_column = np.arange(rank) < len(self.target)
        return self._replace(
            loss=pad_array(self.loss, actions, fill=self.loss[0]),
            pareto=pad_array(self.pareto, actions, leaders),
            initial_distribution=pad_array(self.initial_distribution, actions, fill=MIN_WEIGHT),
            signals=pad_array(self.signals, row_count),
            row_actions=pad_array(self.row_actions, row_count, actions),
            row_index=pad_array(self.row_index, actions, padding.symbol_count),
            basis=pad_array(self.basis, row_count, rank),
            target=pad_array(self.target, rank, leaders),
            pseudo_inverse=pad_array(self.pseudo_inverse, row_count, rank),
            reduced_loss=pad_array(self.reduced_loss, actions),
            reduced_signals=pad_array(self.reduced_signals, row_count),
            is_bias_row=None if self.is_bias_row is None else pad_array(self.is_bias_row, row_count),
            masks=ProgramMasks(actions.mask, leaders.mask, is_row, np.outer(is_row, leaders.mask), is_basis_column),
        )


def make_program(scaled: ScaledGame, pareto: np.ndarray, allow_bias: bool) -> ExplorationProgram:
    """Return the program of a finite game, for a q over the columns of the share matrix `pareto` [k, K]."""
    game = scaled.game
    k, d = game.loss.shape

    def center_columns(loss: np.ndarray) -> np.ndarray:
        return loss - pareto.mean(axis=1) @ loss

    # Discrete choices depend on the reference game, so that they are constant under differentiation in the losses.
    loss = center_columns(scaled.loss)
    reference_loss = center_columns(scaled._replace(game=game.reference_game or game).loss)
    loss_magnitudes = np.maximum(np.abs(reference_loss).max(axis=1, keepdims=True), 1)

    is_possible = game.signal_matrix.any(axis=2)
    signals = game.signal_matrix[is_possible]
    row_actions = np.eye(k)[np.nonzero(is_possible)[0]]
    if allow_bias:
        signals = np.vstack([signals, np.eye(d)])
        row_actions = np.vstack([row_actions, np.zeros((d, k))])
    basis_outcomes = _find_independent_columns(signals)

    reduced_outcomes = _find_independent_columns(np.vstack([signals, reference_loss / loss_magnitudes]))
    if 2 * len(reduced_outcomes) <= d:
        columns = np.vstack([signals, loss / loss_magnitudes])
        combinations = np.linalg.lstsq(columns[:, reduced_outcomes], columns)[0].T
    else:
        reduced_outcomes = np.arange(d)
        combinations = None

    return ExplorationProgram(
        loss,
        pareto,
        initial_distribution=1 / loss_magnitudes[:, 0] / (1 / loss_magnitudes).sum(),
        signals=signals,
        row_actions=row_actions,
        row_index=(np.cumsum(is_possible).reshape(is_possible.shape) - 1).astype(np.int32),
        basis=signals[:, basis_outcomes],
        target=loss.T[basis_outcomes] @ pareto,
        pseudo_inverse=np.linalg.pinv(signals[:, basis_outcomes].T),
        reduced_loss=loss[:, reduced_outcomes],
        reduced_signals=signals[:, reduced_outcomes],
        combinations=combinations,
        is_bias_row=row_actions.sum(axis=1) == 0 if allow_bias else None,
        action_count=np.array(k, float),
        leader_count=np.array(pareto.shape[1], float),
    )


def _find_independent_columns(matrix: np.ndarray) -> np.ndarray:
    """Return the sorted indices of a maximal linearly independent set of columns."""
    from scipy.linalg import qr

    return np.sort(qr(matrix, mode="r", pivoting=True)[1][: len(compute_row_basis(matrix))])


class ProgramInstance(NamedTuple):
    """The program at one q [K] and η. `floor` is the lower bound on p_a/q_a: 1/(2k) if restricted, else 0.

    A dual point is a distribution λ over outcomes, `outcome_dual` [d], and a `joint_dual` [n, K] with joint_dual @ q
    equal to 0. Together they define the joint measure π(b, x) = q_b (λ_x - η joint_dual[x, b]).

    With `use_float32`, the regulariser's terms are evaluated in float32 if it supports that. They are rounded up, so
    the objective remains an upper bound and the dual bound remains a lower bound.
    """

    program: ExplorationProgram
    regularizer: Regularizer
    q: Array
    eta: Array
    floor: Constant

    @property
    def action_q(self) -> Array:
        """[k]: q as a distribution over the actions."""
        return expand_to_actions(self.program.pareto, self.q)

    @property
    def min_p(self) -> Array:
        return self.floor * self.action_q

    @property
    def unit_information(self) -> Array:
        """[K]: η times the information in a small column of the joint dual, divided by that column's square."""
        return self.eta * self.q * self.regularizer.conjugate(self.q, jnp.zeros_like(self.q)).slope

    def project_to_unbiased(self, estimator: Array) -> Array:
        """Return the unbiased estimator that is nearest to `estimator` [R, K] in the 2-norm."""
        program = self.program
        error = program.basis.T @ estimator - program.target
        common_shift = error.mean(axis=1, keepdims=True, where=program.masks.leaders)
        return fill_padding(program.masks.entries, estimator - program.pseudo_inverse @ (error - common_shift))

    def minimize_over_leaders(self, estimator: Array) -> Array:
        """Return [R]: the minimum of each row of `estimator` [R, K]."""
        return fill_padding(self.program.masks.leaders, estimator, jnp.inf).min(axis=1)

    def normalize_slack(self, slack: Array) -> Array:
        """Return `slack` [k], scaled so that p sums to 1."""
        return fill_padding(self.program.masks.actions, slack * ((1 - self.floor) / slack.sum()), MIN_WEIGHT)

    def center_joint_dual(self, joint_dual: Array) -> Array:
        """Return `joint_dual` [n, K], shifted so that its product with q is 0."""
        return fill_padding(self.program.masks.leaders, joint_dual - (joint_dual @ self.q)[:, None])

    def compute_row_probabilities(self, outcome_dual: Array) -> Array:
        """Return [R]: each row's probability under λ, or 1 for a padded row."""
        return fill_padding(self.program.masks.rows, jnp.matmul(self.program.signals, outcome_dual), 1)

    def sum_by_outcome(self, p: Array, row_values: Array) -> Array:
        """Return [d]: (p - q)·L[:, x]/η plus the sum of `row_values` [R] over the rows that are observed under x."""
        return (p - self.action_q) @ self.program.loss * (1 / self.eta) + row_values @ self.program.signals

    def evaluate_objective(self, p: Array, estimator: Array, use_float32: bool = False) -> Array:
        """Return F_x(p, G), [d], for an unbiased G. A row outside the regulariser's domain contributes 1e200."""
        is_bias_row = self.program.is_bias_row
        row_p = fill_padding(self.program.masks.rows, self.program.row_actions @ p, 1)
        factor = self.eta / (row_p if is_bias_row is None else jnp.where(is_bias_row, 1, row_p))
        row_values = row_p * self._average_over_leaders(self.regularizer.stability, estimator, factor, use_float32)
        if is_bias_row is not None:
            bias_terms = (estimator @ self.q - self.minimize_over_leaders(estimator)) / self.eta
            row_values = jnp.where(is_bias_row, bias_terms, row_values)
        return self.sum_by_outcome(p, jnp.minimum(row_values, 1e200))

    def compute_posterior_shifts(self, outcome_dual: Array, joint_dual: Array) -> tuple[Array, Array]:
        """Return each row's probability under λ, [R], and the v [R, K] for which π(b | row) = q_b (1 - η v)."""
        row_probabilities = self.compute_row_probabilities(outcome_dual)
        return row_probabilities, self.program.basis @ joint_dual * (1 / row_probabilities)[:, None]

    def compute_max_shifts(self, outcome_dual: Array, joint_dual: Array) -> Array:
        """Return [K]: each leader's largest posterior shift v over the rows."""
        _, shifts = self.compute_posterior_shifts(outcome_dual, joint_dual)
        return fill_padding(self.program.masks.rows, shifts.T, -jnp.inf).max(axis=1)

    def compute_lower_bound(self, outcome_dual: Array, joint_dual: Array, use_float32: bool = False) -> Array:
        """Return a lower bound on the optimum, by weak duality:

            optimum ≥ min_p Σ_a p_a (L_a·λ/η - I_a/η²) - E_π L[b, x]/η,

        where I_a is the expected divergence of π(· | action a's symbol) from q. By convexity, scaling the joint dual
        by θ ≤ 1 scales I_a by at most θ. The best of three values of θ is used. That keeps the bound tight when q has
        moved and a rarely played action appears too informative.
        """
        program = self.program

        def compute_divergence(q: Array, w: Array) -> Array:
            return jnp.where(w < 1, self.regularizer.conjugate(q, w).divergence, jnp.nan)  # w < 1 means π > 0

        row_probabilities = self.compute_row_probabilities(outcome_dual)
        row_divergences = self._average_over_leaders(
            compute_divergence, jnp.matmul(program.basis, joint_dual), self.eta / row_probabilities, use_float32
        )
        information = (row_probabilities * row_divergences) @ program.row_actions  # I_a/η²
        losses = program.loss @ outcome_dual
        cost = (losses - losses.min()) * (1 / self.eta)  # exactly 0 at the minimum, even with fused multiply-adds

        # -E_π L[b, x]/η = gain - baseline
        gain = (joint_dual * program.target).sum(axis=0) @ self.q
        baseline = self.action_q @ cost
        min_p = self.min_p

        def compute_bound(theta: Constant) -> Array:
            net_cost = cost - theta * information
            return min_p @ net_cost + (1 - self.floor) * net_cost.min() + theta * gain - baseline

        # The θ at which another action's net cost first falls below that of the cheapest action.
        extra_information = information - jnp.where(cost > 0, 0, information).max()
        crossing_theta = jnp.where(extra_information > cost, cost / extra_information, 1).min()
        bound_at_zero = min_p @ cost - baseline
        return jnp.fmax(jnp.fmax(compute_bound(1.0), compute_bound(crossing_theta)), bound_at_zero)

    def _average_over_leaders(
        self, term: Callable[[Array, Array], Array], rows: Array, factor: Array, use_float32: bool
    ) -> Array:
        """Return [R]: Σ_b q_b term(q, factor × rows)_b/η².

        `term` is convex with its minimum at 0, so increasing `factor` rounds the result up.
        """
        q = self.q
        if use_float32 and self.regularizer.is_accurate_in_float32:
            q, rows, factor = (array.astype(jnp.float32) for array in (q, rows, factor * _FLOAT32_SAFETY_FACTOR))
        return (term(q, rows * factor[:, None]) * q).sum(axis=1).astype(self.q.dtype) * (1 / self.eta**2)
