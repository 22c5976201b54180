"""The minimum-cost exploration that confirms a best action: the convex program behind `lower_bound` and `PMDMED`.

    minimise Σ_a r_a Δ_a  subject to  Σ_a r_a KL(S_a ν ‖ S_a ν') ≥ 1  for each ν' under which a competitor is better

Multipliers μ_j, one for each of the J competing actions, turn these infinitely many constraints into a program that is
convex in x_j = μ_j ν_j:

    maximise Σ_j μ_j  subject to  Σ_j μ_j KL(S_a ν ‖ S_a ν_j) ≤ Δ_a  for each a,  competitor j is better under ν_j

The rates r are the multipliers of the first constraints. This module has primal-dual interior-point steps for the
second program, in float64, on NumPy or JAX arrays. Apart from its sign, a vector x over outcomes matters only through
y = B x, where B spans the signals and the loss differences, so each linear system has the rank ρ of B as its size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pmjax.games.linalg import compute_row_basis

type Array = Any  # NumPy's or JAX's
type LinearSolver = Callable[[Array, Array], Array]
"""Return matrix⁻¹ right_side, for positive definite matrices [..., n, n] and right sides [..., n, c]."""


class SignalModel(NamedTuple):
    """The signal matrices S of k actions, in the ρ coordinates y = B x."""

    basis: Array  # [ρ, d]: B. The identity, unless that is much larger.
    matrices: Array  # [k, m, ρ]: S B⁺
    total: Array  # [ρ]: total·y = Σ x
    indicators: Array  # bool [k, m, d]: S

    @classmethod
    def from_matrices(cls, matrices: np.ndarray, spanned_rows: np.ndarray | None) -> SignalModel:
        """Build from S, [k, m, d], and the rows that B must span. If those are None, B is the identity."""
        d = matrices.shape[-1]
        basis = None if spanned_rows is None else compute_row_basis(spanned_rows)
        if basis is None or len(basis) >= 0.75 * d:
            basis = np.eye(d)
        return cls(basis, matrices @ basis.T, basis.sum(axis=1), matrices > 0)

    @property
    def is_identity_basis(self) -> bool:
        return self.basis.shape[0] == self.basis.shape[1]

    @property
    def is_action(self) -> Array:
        """bool [k]: false for a padded action, which shows no symbol."""
        return self.indicators.any(axis=(1, 2))

    def project(self, x: Array) -> Array:
        """Return B x."""
        return x if self.is_identity_basis else x @ self.basis.T

    def lift(self, y: Array) -> Array:
        """Return Bᵀ y."""
        return y if self.is_identity_basis else y @ self.basis

    def compute_symbol_probabilities(self, x: Array) -> Array:
        """Return S x, [..., k, m], with 1 for a symbol that the action never shows."""
        xp = x.__array_namespace__()
        return xp.where(self.indicators.any(axis=2), xp.tensordot(self.project(x), self.matrices, ((-1,), (2,))), 1)


def compute_weighted_gram(weights: Array, rows: Array) -> Array:
    """Return Σ weight × row rowᵀ, [..., ρ, ρ], for `weights` [..., k, m] and `rows` [..., k, m, ρ]."""
    flat_shape = *rows.shape[:-3], -1, rows.shape[-1]
    return (weights[..., None] * rows).reshape(flat_shape).mT @ rows.reshape(flat_shape)


class PositivityBarrier(NamedTuple):
    """The constraint x ≥ 0, with multipliers z and a target for the products x z, as a quadratic model in y."""

    curvature: Array  # [..., ρ, ρ]: the Hessian
    negative_gradient: Array  # [..., ρ]: the negative gradient
    x: Array
    z: Array
    projected_z: Array  # Bᵀ B z. Steps start from it, so that no two large terms cancel near the optimum.
    residual: Array  # [..., d]: the change in x that meets the target at z = `projected_z`

    @classmethod
    def from_iterate(
        cls, signals: SignalModel, x: Array, z: Array, target: Array, solve: LinearSolver
    ) -> PositivityBarrier:
        """Linearise the conditions x z = `target` at `x` and `z`, [..., d]."""
        xp = x.__array_namespace__()
        basis = signals.basis
        if signals.is_identity_basis:
            curvature = xp.eye(len(basis)) * (z / x)[..., None]
        else:
            curvature = solve(xp.tensordot(x / z, basis[:, None] * basis, ((-1,), (2,))), xp.eye(len(basis)))
        projected_z = signals.lift(signals.project(z))
        residual = (target - x * projected_z) / z
        pull = signals.project(z) + _multiply_batched(curvature, signals.project(residual))
        return cls(curvature, pull, x, z, projected_z, residual)

    def compute_changes(self, signals: SignalModel, dy: Array) -> tuple[Array, Array]:
        """Return the changes `(dx, dz)` that accompany the change `dy`."""
        dx = self.residual
        dz = self.projected_z - self.z
        for _ in range(1 if signals.is_identity_basis else 2):  # the second pass is iterative refinement
            correction = signals.lift(_multiply_batched(self.curvature, dy - signals.project(dx)))
            dx = dx + self.x / self.z * correction
            dz = dz - correction
        return dx, dz


def _multiply_batched(matrices: Array, vectors: Array) -> Array:
    return (matrices * vectors[..., None, :]).sum(axis=-1)


def step_to_boundary(values: Sequence[Array], changes: Sequence[Array]) -> tuple[list[Array], Array]:
    """Return the new `values` and the step length: the longest up to 1 that keeps a tenth of each positive value."""
    xp = values[0].__array_namespace__()
    pairs = list(zip(values, changes, strict=True))
    max_relative_decrease = xp.stack([(-change / value).max() for value, change in pairs]).max()
    length = 0.9 / xp.maximum(max_relative_decrease, 0.9)
    return [value + length * change for value, change in pairs], length


class ExplorationIterate(NamedTuple):
    """The positive variables of the program, each followed by its multiplier."""

    x: Array  # [J, d]: the weight μ_j of each competitor, times the distribution ν_j under which it is better
    z: Array
    advantage: Array  # [J]: (L_best - L_j)·x_j
    advantage_multiplier: Array
    slack: Array  # [k]: Δ_a - Σ_j μ_j KL_aj
    rate: Array  # r


class Divergences(NamedTuple):
    """KL_aj = KL(S_a ν ‖ S_a ν_j) for each competitor and action, and its derivatives."""

    values: Array  # [J, k]
    gradient: Array  # [J, k, ρ]: of μ_j KL_aj with respect to y_j
    scores: Array  # [J, k, m, ρ]: the gradient of log(S x/μ)


class NewtonDirection(NamedTuple):
    """The part of a Newton step that takes a linear solve. The other changes follow from it."""

    dx: Array
    dz: Array
    dadvantage: Array
    drate: Array


@dataclass(frozen=True, eq=False)
class AllocationProgram:
    """The data of the exploration program, and its interior-point step."""

    signals: SignalModel
    frequencies: Array  # [k, m]: S ν
    costs: Array  # [k]: Δ, and any positive number for a free action
    normals: Array  # [J, ρ]: (L_j - L_best) B⁺
    is_active: Array  # bool [J]: the competitors that must be refuted
    is_free: Array  # bool [k]: the actions that cost nothing
    fixed_rates: Array  # [J, k]: those of the free actions

    def compute_divergences(self, x: Array) -> Divergences:
        """Return the divergences at `x`, [J, d], with their derivatives."""
        signals = self.signals
        weights = x.sum(axis=1)[:, None, None]
        symbol_weights = signals.compute_symbol_probabilities(x)
        values = self._compute_kl(symbol_weights / weights)
        scores = signals.matrices * (1 / symbol_weights)[..., None] - signals.total / weights[..., None]
        gradient = values[..., None] * signals.total - weights * (self.frequencies[..., None] * scores).sum(axis=2)
        return Divergences(values, gradient, scores)

    def make_initial_iterate(self, interior: Array, extremes: Array) -> ExplorationIterate:
        """Return a strictly feasible iterate, with each ν_j between `interior` and that competitor's extreme.

        Args:
            interior: [d], a positive distribution that the free actions cannot distinguish from ν.
            extremes: [J, d], for each competitor the most favourable distribution that they cannot distinguish from ν.
        """
        xp = interior.__array_namespace__()
        gaps = self.signals.lift(self.normals)
        margins = gaps @ interior
        tie_fraction = margins / (margins - xp.minimum((gaps * extremes).sum(axis=1), 0))
        fraction = xp.where(self.is_active, xp.minimum(1.5 * tie_fraction, (1 + tie_fraction) / 2), 0.5)[:, None]
        distributions = (1 - fraction) * interior + fraction * extremes

        # The weights μ_j use at most half of each action's budget Δ_a.
        max_usage = (self.compute_divergences(distributions).values * ~self.is_free / self.costs).max(axis=1)
        weights = 1 / (2 * xp.maximum(self.is_active.sum(), 1) * xp.maximum(max_usage, 1e-9))
        x = weights[:, None] * distributions
        advantage = xp.where(self.is_active, -(gaps * x).sum(axis=1), 1)
        product = xp.where(self.is_active, weights, 1e-9).max()  # of each variable and its multiplier
        z = product / weights[:, None] * xp.ones_like(x)
        return ExplorationIterate(x, z, advantage, product / advantage, self.costs, product / self.costs)

    def compute_dual_bound(self, iterate: ExplorationIterate, divergences: Divergences) -> Array:
        """Return a lower bound on the minimum cost: Σ μ, after x is scaled to be feasible."""
        return iterate.x.sum(axis=1) @ self.is_active / (self._compute_usage(iterate, divergences) / self.costs).max()

    def compute_tangents(self, iterate: ExplorationIterate, divergences: Divergences) -> Array:
        """Return rows, [J, d], whose product with any ν' that favours that competitor is at most Σ_a r_a KL_a."""
        gradient = self._sum_gradients(iterate, divergences)
        return self.signals.lift(gradient + iterate.advantage_multiplier[:, None] * self.normals)

    def step(
        self,
        iterate: ExplorationIterate,
        divergences: Divergences,
        previous_length: Array,
        tolerance: Array,
        solve: LinearSolver,
        solve_competitors: LinearSolver,
    ) -> tuple[ExplorationIterate, Array]:
        """Return the next iterate and the length of the step.

        Args:
            divergences: `evidence(iterate.x)`.
            previous_length: the length of the previous step. After a long one the barrier falls faster.
            tolerance: the relative duality gap at which the caller will stop.
            solve_competitors: the solver of the J systems for the changes in y, [J, ρ, c].
        """
        x, z, advantage, multiplier, slack, rate = iterate
        xp = x.__array_namespace__()
        is_action = self.signals.is_action

        # A target far below what the tolerance requires would trap the competitors whose μ has yet to grow.
        duality_gap = ((x * z).sum(axis=1) + advantage * multiplier) @ self.is_active + slack @ (rate * is_action)
        min_gap = 0.4 * tolerance * (x.sum(axis=1) @ self.is_active)
        target = xp.maximum(duality_gap * xp.clip(1 - previous_length, 0.15, 0.8), min_gap)
        target /= 2 * self.is_active.sum() + is_action.sum()

        # The d signs of x_j count as one constraint. More weight would press x against the curved ones, and stall it.
        sign_target = target / x.shape[1]
        residual = self.costs - self._compute_usage(iterate, divergences) - target / rate
        dx, dz, dadvantage, drate = self._solve_newton_system(
            iterate, divergences, target, sign_target, residual, solve, solve_competitors
        )
        dmultiplier = (target - multiplier * dadvantage) / advantage - multiplier
        dslack = (target - slack * drate) / rate - slack
        changes = [xp.where(self.is_active, change.T, 0).T for change in (dx, dz, dadvantage, dmultiplier)]
        values, length = step_to_boundary(iterate, [*changes, dslack, drate])
        return ExplorationIterate(*values), length

    def _solve_newton_system(
        self,
        iterate: ExplorationIterate,
        divergences: Divergences,
        target: Array,
        sign_target: Array,
        residual: Array,
        solve: LinearSolver,
        solve_competitors: LinearSolver,
    ) -> NewtonDirection:
        """Solve H_j dy_j + G_jᵀ dr = b_j for each j, and Σ_j G_j dy_j - diag(slack/r) dr = `residual`.

        H_j is the Hessian of the barrier Lagrangian in y_j, b_j its negative gradient, and G_j `divergences.gradient`.
        Eliminating each dy_j leaves a [k, k] system for dr.
        """
        x, z, advantage, multiplier, slack, rate = iterate
        xp = x.__array_namespace__()
        signals = self.signals
        barrier = PositivityBarrier.from_iterate(signals, x, z, sign_target, solve)
        symbol_weights = (x.sum(axis=1)[:, None] * self._get_rates(iterate))[..., None] * self.frequencies
        advantage_hessians = (multiplier / advantage)[:, None, None] * self.normals[:, None] * self.normals[..., None]
        hessians = compute_weighted_gram(symbol_weights, divergences.scores) + (barrier.curvature + advantage_hessians)
        hessians *= 1 + 1e-14 * xp.eye(len(signals.basis))  # μ KL is flat along x, where rounding could make it concave
        right_sides = signals.total - self._sum_gradients(iterate, divergences)
        right_sides = right_sides - (target / advantage)[:, None] * self.normals + barrier.negative_gradient

        gradient = divergences.gradient * (self.is_active[:, None] & ~self.is_free)[..., None]
        solutions = solve_competitors(hessians, xp.concatenate([gradient, right_sides[:, None]], axis=1).mT)
        products = xp.tensordot(gradient, solutions, ((0, 2), (0, 1)))  # Σ_j G_j H_j⁻¹ [G_jᵀ, b_j]
        schur_complement = products[:, :-1] + xp.eye(len(rate)) * (slack / rate)
        drate = solve(schur_complement, (products[:, -1] - residual)[:, None])[:, 0]
        dy = solutions[..., -1] - solutions[..., :-1] @ drate
        dx, dz = barrier.compute_changes(signals, dy)
        return NewtonDirection(dx, dz, -(self.normals * dy).sum(axis=1), drate)

    def _compute_kl(self, probabilities: Array) -> Array:
        """Return KL(S_a ν ‖ ·), [J, k], for symbol `probabilities` [J, k, m], as a sum of non-negative terms."""
        xp = probabilities.__array_namespace__()
        occurs = self.frequencies > 0
        ratios = probabilities * (1 / xp.where(occurs, self.frequencies, 1))
        terms = xp.where(occurs, self.frequencies * (ratios - 1 - xp.log(ratios)), ratios)
        return (terms * self.signals.indicators.any(axis=2)).sum(axis=2)

    def _sum_gradients(self, iterate: ExplorationIterate, divergences: Divergences) -> Array:
        """Return the gradient of Σ_a r_a μ_j KL_aj with respect to y_j, [J, ρ]."""
        return (self._get_rates(iterate)[..., None] * divergences.gradient).sum(axis=1)

    def _get_rates(self, iterate: ExplorationIterate) -> Array:
        return self.fixed_rates + iterate.rate * ~self.is_free

    def _compute_usage(self, iterate: ExplorationIterate, divergences: Divergences) -> Array:
        """Return Σ_j μ_j KL_aj, [k]: how much of each action's budget Δ_a is used."""
        return iterate.x.sum(axis=1) @ (divergences.values * (self.is_active[:, None] & ~self.is_free))
