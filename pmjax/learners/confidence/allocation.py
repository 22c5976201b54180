"""PM-DMED's two convex programs: the most likely outcome distribution, and the cheapest exploration that confirms it.

Both use the interior-point steps of `games/exploration.py`, in float64. Call the functions with x64 enabled.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from pmjax.core.padding import PaddedAxis, Padding, pad_array
from pmjax.core.types import HostOrDeviceArray, PyTree
from pmjax.games.analysis import analyze
from pmjax.games.exploration import (
    AllocationProgram,
    PositivityBarrier,
    SignalModel,
    compute_weighted_gram,
    step_to_boundary,
)
from pmjax.games.game import Game
from pmjax.learners.confidence.neighbor_graph import NeighborGraph
from pmjax.learners.linear_solve import solve_positive_definite

MAX_STEPS = 60

_MIN_GAP = 3e-4  # smaller gaps are rounded up to this
_BEST_ACTION_WEIGHT = 1e4  # times 1/Δ²: large enough to hold the distribution of the best action's symbols fixed
_PADDED_LEADER_LOSS = 2.0  # above every entry of `pareto_loss`

_solve_batched = jnp.vectorize(solve_positive_definite, signature="(n,n),(n,c)->(n,c)")


class AllocationModel(NamedTuple):
    """A game with K distinct Pareto actions, whose signals span ρ dimensions."""

    signals: SignalModel
    loss: HostOrDeviceArray  # [k, d], scaled so that the Pareto actions differ by at most 1
    pareto_loss: HostOrDeviceArray  # [K, d]
    pareto_coordinates: (
        HostOrDeviceArray  # [K, ρ]: `pareto_loss` in the signals' basis, which preserves its differences
    )
    members: HostOrDeviceArray  # bool [K, k]

    @classmethod
    def from_game(cls, game: Game) -> Self:
        graph = NeighborGraph.from_game(game)
        signals = SignalModel.from_matrices(game.signal_matrix, game.signal_matrix.reshape(-1, game.n_outcomes))
        loss = analyze(game).scaled_loss
        loss = loss - loss[graph.leaders[0]]
        return cls(signals, loss, loss[graph.leaders], loss[graph.leaders] @ signals.basis.T, graph.members)

    def pad_shapes(self, padding: Padding) -> AllocationModel:
        """Return the padded model. A padded leader is worse than every other under every outcome."""
        actions = padding.actions
        leaders = PaddedAxis.for_random_draws(len(self.members), actions.size)
        signals = self.signals._replace(
            matrices=pad_array(self.signals.matrices, actions, padding.symbol_count),
            indicators=pad_array(self.signals.indicators, actions, padding.symbol_count),
        )
        return AllocationModel(
            signals,
            loss=pad_array(self.loss, actions),
            pareto_loss=pad_array(self.pareto_loss, leaders, fill=_PADDED_LEADER_LOSS),
            pareto_coordinates=pad_array(self.pareto_coordinates, leaders, fill=_PADDED_LEADER_LOSS * signals.total),
            members=pad_array(self.members, leaders, actions),
        )


def _iterate_until_done(
    step: Callable[[PyTree], tuple[Array, PyTree]], is_done: PyTree, state: PyTree
) -> tuple[Array, PyTree]:
    """Apply `step`, which returns `(is_done, state)`, until it is done or `MAX_STEPS` times. Return its last result."""
    _, is_done, state = lax.while_loop(
        lambda carry: (carry[0] < MAX_STEPS) & ~carry[1],
        lambda carry: (carry[0] + 1, *step(carry[2])),
        (0, is_done, state),
    )
    return is_done, state


def estimate_distribution(model: AllocationModel, counts: Array, prior: Array, initial: Array) -> tuple[Array, Array]:
    """Return the ν that maximises Σ counts · log(S ν) + (prior/d) Σ log ν, and whether the iteration converged.

    Args:
        model: the game.
        counts: [k, m], how often each action emitted each symbol.
        prior: the total number of pseudo-observations.
        initial: [d], a positive starting point.
    """
    signals = model.signals
    total_count = counts.sum() + prior
    pseudocount = prior / len(initial)

    def step(state: PyTree) -> PyTree:
        primal, dual = state
        barrier = PositivityBarrier.from_iterate(signals, primal, dual, pseudocount, _solve_batched)
        inverse_probabilities = 1 / signals.compute_symbol_probabilities(primal)
        # The second term makes the entries sum to 1 at the optimum.
        gradient = jnp.tensordot(counts * inverse_probabilities, signals.matrices) - total_count * signals.total
        hessian = barrier.curvature + compute_weighted_gram(counts * inverse_probabilities**2, signals.matrices)
        primal_step, dual_step = barrier.compute_changes(
            signals, solve_positive_definite(hessian, gradient + barrier.negative_gradient)
        )
        is_converged = (jnp.abs(primal_step / primal) + jnp.abs(dual_step / dual)).max() < 1e-3
        return is_converged, step_to_boundary((primal, dual), (primal_step, dual_step))[0]

    is_converged, (nu, _) = _iterate_until_done(step, False, [initial, pseudocount / initial])
    return jnp.where(nu.sum() > 0, nu / nu.sum(), 1 / len(nu)), is_converged


def solve_exploration_rates(model: AllocationModel, nu: Array, best: Array, tolerance: Array) -> tuple[Array, Array]:
    """Return the cheapest play counts per unit of log t, [k], that confirm `best`, and whether they are certified.

    The best action and its duplicates get an infinite rate. The first of them fixes the distribution of its symbols,
    and the others observe at the minimum cost.

    Args:
        model: the game.
        nu: [d], the outcome distribution.
        best: an index into the K Pareto actions.
        tolerance: certified rates are feasible, and cost at most this fraction more than the optimum.
    """
    signals = model.signals
    action_count = len(model.loss)
    has_symbol = signals.indicators.any(axis=2)
    is_best = jnp.arange(action_count) == jnp.argmax(model.members[best])
    is_free = is_best | ~signals.is_action

    def subtract_best_row(rows: HostOrDeviceArray) -> Array:
        """Return the J = K - 1 other rows, minus that of `best`."""
        return jnp.where(jnp.arange(len(rows) - 1)[:, None] < best, rows[:-1], rows[1:]) - rows[best]

    frequencies = signals.compute_symbol_probabilities(nu) * has_symbol
    costs = jnp.where(is_free, 1, jnp.maximum((model.loss - model.pareto_loss[best]) @ nu, _MIN_GAP))
    gaps = subtract_best_row(model.pareto_loss)
    shift = jnp.maximum(_MIN_GAP - gaps @ nu, 0)[:, None]
    gaps = gaps + shift
    normals = subtract_best_row(model.pareto_coordinates) + shift * signals.total
    margins = gaps @ nu
    best_signals = signals.indicators[is_best.argmax()]
    best_frequencies = frequencies[is_best.argmax()]

    def minimize_per_symbol(rows: Array) -> Array:
        """Return [J, m]: the minimum of each row over the outcomes that give each symbol of the best action."""
        return jnp.where(best_signals.any(axis=1), jnp.where(best_signals, rows[:, None], jnp.inf).min(axis=2), 0)

    # Among the distributions that the best action cannot tell from ν, the one that favours each competitor most.
    is_minimizer = best_signals & (gaps[:, None] <= minimize_per_symbol(gaps)[..., None] + 1e-12)
    shares = best_frequencies / jnp.maximum(is_minimizer.sum(axis=2), 1)
    extreme_points = (is_minimizer * shares[..., None]).sum(axis=1)
    is_confusable = (gaps * extreme_points).sum(axis=1) < -1e-6 * margins
    fixed_weights = _BEST_ACTION_WEIGHT / margins[:, None] ** 2 * is_best
    program = AllocationProgram(signals, frequencies, costs, normals, is_confusable, is_free, fixed_weights)
    is_informative = has_symbol.sum(axis=1) > 1

    def step(state: PyTree) -> PyTree:
        _, step_length, point = state
        evidence = program.compute_divergences(point.x)
        divergence_bounds = minimize_per_symbol(program.compute_tangents(point, evidence)) @ best_frequencies
        min_divergence = jnp.where(is_confusable, divergence_bounds, jnp.inf).min()
        cost = (point.rate * ~is_free) @ costs
        is_certified = cost <= (1 + tolerance) * min_divergence * program.compute_dual_bound(point, evidence)
        rates = point.rate * is_informative / jnp.where(is_certified, min_divergence, 1)
        point, step_length = program.step(point, evidence, step_length, tolerance, _solve_batched, _solve_batched)
        return is_certified, (rates, step_length, point)

    initial = jnp.zeros(action_count), jnp.float64(0.7), program.make_initial_iterate(nu, extreme_points)
    is_certified, (rates, *_) = _iterate_until_done(step, ~is_confusable.any(), initial)
    return jnp.where(model.members[best] | jnp.isnan(rates), jnp.inf, rates), is_certified
