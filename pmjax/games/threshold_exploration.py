"""The exploration program under threshold feedback, as in pricing, where a step costs O(J d²) rather than O(J d³).

Each action shows whether the outcome lies beyond a cut between two consecutive outcomes. Write a change of x_j as

    dx_j[i] = ν_j[i] dμ_j + δ_j[i] - δ_j[i - 1],

where δ_j has an entry for each of the d - 1 cuts and is 0 at both ends. An action's divergence then depends on dμ and
one entry of δ, and the barrier of x ≥ 0 couples only consecutive entries, so the Hessian in δ is tridiagonal.
"""

from dataclasses import dataclass

import numpy as np

from pmjax.games.exploration import AllocationProgram, Divergences, ExplorationIterate, LinearSolver, NewtonDirection


def find_cuts(signal: np.ndarray) -> np.ndarray | None:
    """Return the last outcome that gives the first symbol in each non-constant row of `signal`, binary [k, d].

    The result is None unless those rows are distinct threshold rows, such as 0 0 1 1.
    """
    rows, cuts = np.nonzero(np.diff(signal))
    are_thresholds = len(set(rows)) == len(rows) and (signal[rows, 0] == 0).all()
    return cuts if are_thresholds and len(set(cuts)) == len(cuts) else None


@dataclass(frozen=True, eq=False)
class ThresholdProgram(AllocationProgram):
    """A `Program` in NumPy whose basis is the identity, with no free action and all competitors active.

    Its `Divergences` hold derivatives with respect to δ at the action's cut, [J, k]: the first in `gradient`, and the
    second in `scores`.
    """

    cuts: np.ndarray  # int [k]: of the actions, all distinct
    pinned_cuts: np.ndarray  # int: of the best actions, at which δ is held at 0

    def compute_divergences(self, x: np.ndarray) -> Divergences:
        weights = x.sum(axis=1, keepdims=True)
        probabilities = self.signals.compute_symbol_probabilities(x) / weights[..., None]
        ratios = self.frequencies / probabilities
        second_derivatives = (ratios / probabilities).sum(axis=2) / weights
        return Divergences(self._compute_kl(probabilities), ratios[..., 1] - ratios[..., 0], second_derivatives)

    def _sum_gradients(self, iterate: ExplorationIterate, divergences: Divergences) -> np.ndarray:
        # δ at an action's cut is Σ_i (1[i ≤ cut] - P(i ≤ cut)) dx[i].
        is_below_cut = self.signals.matrices[:, 0]
        below_probabilities = iterate.x @ is_below_cut.T / iterate.x.sum(axis=1, keepdims=True)
        derivatives = divergences.gradient * iterate.rate
        constant = divergences.values @ iterate.rate - (derivatives * below_probabilities).sum(axis=1)
        return derivatives @ is_below_cut + constant[:, None]

    def _solve_newton_system(
        self,
        iterate: ExplorationIterate,
        divergences: Divergences,
        target: np.ndarray,
        sign_target: np.ndarray,
        residual: np.ndarray,
        solve: LinearSolver,
        solve_competitors: LinearSolver,
    ) -> NewtonDirection:
        """Solve the system of `Program` as [T A; Aᵀ C] [δ; β] = b - Gᵀ dr for each j, with T tridiagonal.

        The border β has two entries: dμ, and -dadvantage × multiplier / advantage.
        """
        x, z, advantage, multiplier, slack, rate = iterate
        weights = x.sum(axis=1)
        distributions = x / weights[:, None]
        curvatures = self._spread_over_cuts(divergences.scores * rate)
        curvatures[:, self.pinned_cuts] = np.inf
        tridiagonal = _TridiagonalSystems(z / x, curvatures)
        border = -np.diff(np.stack([z / weights[:, None], self.normals], axis=2), axis=1)  # A, [J, d - 1, 2]
        mean_gaps = (self.normals * distributions).sum(axis=1)
        corner = np.array([[(x * z).sum(axis=1) / weights**2, mean_gaps], [mean_gaps, -advantage / multiplier]]).T

        derivatives = self._spread_over_cuts(divergences.gradient)
        linear_terms = 1 - (target / advantage)[:, None] * self.normals + sign_target / x
        cut_side = -np.diff(linear_terms) - self._spread_over_cuts(divergences.gradient * rate)
        weight_side = (linear_terms * distributions).sum(axis=1) - divergences.values @ rate
        border_side = np.stack([weight_side, np.zeros_like(weights)], axis=1)

        # Eliminate δ, then β, which leaves the [k, k] system for dr.
        solved_border = tridiagonal.solve(border)
        inverse_corner = np.linalg.inv(corner - border.mT @ solved_border)
        border_gradient = -divergences.gradient[..., None] * solved_border[:, self.cuts]  # [J, k, 2]
        border_gradient[..., 0] += divergences.values
        border_side -= np.vecmat(cut_side, solved_border)
        scaled_gradient = border_gradient @ inverse_corner
        schur_complement = tridiagonal.sum_scaled_inverses(derivatives)[np.ix_(self.cuts, self.cuts)]
        schur_complement += np.tensordot(scaled_gradient, border_gradient, ((0, 2), (0, 2))) + np.diag(slack / rate)
        usage_change = (derivatives * tridiagonal.solve(cut_side[..., None])[..., 0]).sum(axis=0)[self.cuts]
        usage_change += np.matvec(scaled_gradient, border_side).sum(axis=0)
        drate = solve(schur_complement, usage_change - residual)

        beta = np.matvec(inverse_corner, border_side - drate @ border_gradient)
        cut_side -= self._spread_over_cuts(divergences.gradient * drate) + np.matvec(border, beta)
        delta = tridiagonal.solve(cut_side[..., None])[..., 0]
        dx = distributions * beta[:, :1] + np.diff(delta, prepend=0, append=0)
        dz = (sign_target - z * (x + dx)) / x
        return NewtonDirection(dx, dz, -beta[:, 1] * advantage / multiplier, drate)

    def _spread_over_cuts(self, values: np.ndarray) -> np.ndarray:
        """Return `values` for each action, [J, k], as values for each cut, [J, d - 1], with 0 for the other cuts."""
        result = np.zeros((len(values), self.normals.shape[1] - 1))
        result[:, self.cuts] = values
        return result


class _TridiagonalSystems:
    """J matrices T with δᵀTδ = Σ_i coupling[i] (δ[i] - δ[i-1])² + Σ_i diagonal[i] δ[i]², where δ is 0 at both ends.

    The pivots are computed as conductances in series and in parallel. That involves no subtraction, so it is accurate
    although the couplings span twenty orders of magnitude. An infinite diagonal entry holds δ[i] at 0.

    Args:
        coupling: [J, n + 1], positive.
        diagonal: [J, n], non-negative.
    """

    def __init__(self, coupling: np.ndarray, diagonal: np.ndarray) -> None:
        from_left = self._accumulate_conductance(coupling, diagonal)
        from_right = self._accumulate_conductance(coupling[:, ::-1], diagonal[:, ::-1])[:, ::-1]
        self._inverse_diagonal = 1 / (from_left + diagonal + from_right)
        self._pivots = from_left + diagonal + coupling[:, 1:]
        self._ratios = coupling[:, 1:] / self._pivots  # T⁻¹[i, b] = ratios[i] T⁻¹[i + 1, b] for i < b

    @staticmethod
    def _accumulate_conductance(coupling: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
        """Return what eliminating the entries before i adds to entry i of `diagonal`, [J, n]."""
        conductances = coupling[:, :-1].copy()
        for i in range(1, diagonal.shape[1]):
            conductances[:, i] = 1 / (1 / coupling[:, i] + 1 / (conductances[:, i - 1] + diagonal[:, i - 1]))
        return conductances

    def solve(self, right_sides: np.ndarray) -> np.ndarray:
        """Return T⁻¹ `right_sides`, [J, n, c]."""
        solutions = right_sides.copy()
        size = solutions.shape[1]
        for i in range(1, size):
            solutions[:, i] += self._ratios[:, i - 1, None] * solutions[:, i - 1]
        solutions /= self._pivots[..., None]
        for i in reversed(range(size - 1)):
            solutions[:, i] += self._ratios[:, i, None] * solutions[:, i + 1]
        return solutions

    def sum_scaled_inverses(self, scales: np.ndarray) -> np.ndarray:
        """Return Σ_j diag(scales[j]) T_j⁻¹ diag(scales[j]), [n, n], for `scales` [J, n]."""
        size = scales.shape[1]
        lower = np.zeros((size, size))
        propagated = scales.T.copy()  # row a: scales[:, a] times the ratios from a up to the current entry
        for b in range(size):
            lower[b, : b + 1] = propagated[: b + 1] @ (scales[:, b] * self._inverse_diagonal[:, b])
            propagated[: b + 1] *= self._ratios[:, b].copy()
        return lower + np.tril(lower, -1).T
