"""The solver's outer loop: when to take a step, restart or stop, and which point to return."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pmjax.core.types import Constant, PyTree
from pmjax.engines.hints import while_rarely
from pmjax.ftrl.exo.certificate import INFEASIBLE_VALUE, CertifiedSolution, certify_iterate
from pmjax.ftrl.exo.interior_point import InteriorPoint
from pmjax.ftrl.exo.method import Method, replace_barrier, resume_iterate
from pmjax.ftrl.exo.program import ProgramInstance
from pmjax.ftrl.exo.warm_start import Iterate, transport_iterate

_TARGET_GAP_FRACTION = 1 / 40  # of the tolerance: the gap at which the method aims


class SearchState(NamedTuple):
    iterate: Iterate
    best: CertifiedSolution
    step_index: Array  # starts at `max_warm_steps` in a cold start
    last_change: Array  # the largest relative change in the last step; infinite unless that aimed at the target gap


def solve_to_tolerance(
    method: Method,
    instance: ProgramInstance,
    warm_start: Iterate | None,
    tolerance: Constant,
    unit: Constant = 1.0,
    estimator: Array | None = None,
) -> tuple[CertifiedSolution, Iterate, Array]:
    """Take steps until the certified gap is at most `tolerance` × max(`unit`, |optimum|), or until the step limit.

    Args:
        warm_start: the iterate that the previous call returned, or None. If it meets the tolerance, no step is taken.
        estimator: the previous solution's estimator. Passing it avoids a copy in a round without steps.

    Returns:
        The best solution found, so never the result of a failed step; the next warm start; and the step count.
    """

    def compute_target_gap(best: CertifiedSolution) -> Array:
        return _TARGET_GAP_FRACTION * tolerance * best.compute_gap_scale(unit)

    def should_continue(search: SearchState) -> Array:
        return (search.step_index < method.max_steps) & ~search.best.meets_tolerance(tolerance, unit)

    def advance_search(search: SearchState) -> SearchState:
        return _advance_search(method, instance, search, compute_target_gap, unit, tolerance)

    initial = _initialize_search(method, instance, warm_start, estimator)
    final = while_rarely(should_continue, advance_search, initial)
    return final.best, final.iterate, final.step_index - initial.step_index


def solve_on_central_path(
    instance: ProgramInstance, warm_start: Iterate | None, tolerance: Constant, step_tolerance: float
) -> tuple[CertifiedSolution, Iterate]:
    """Return the point of the central path whose gap is a small fraction of `tolerance`, and the next warm start.

    Unlike the result of `solve_to_tolerance`, the point is a smooth function of `instance` alone, and it has the
    implicit derivative. Its value is the mean of F under λ. The search ends when a step changes no variable by more
    than the fraction `step_tolerance`. It uses Newton's method, because the implicit derivative needs the exact
    Hessian. With the Shannon entropy, hundreds of projected-gradient iterations can leave an error of 10%.
    """
    method = InteriorPoint()
    target_gap = jnp.asarray(_TARGET_GAP_FRACTION * tolerance)
    constant_instance, constant_gap = lax.stop_gradient((instance, target_gap))

    def should_continue(search: SearchState) -> Array:
        return (search.step_index < method.max_steps) & ~(search.last_change <= step_tolerance)

    def advance_search(search: SearchState) -> SearchState:
        return _advance_search(method, constant_instance, search, lambda _: constant_gap, unit=1.0, tolerance=0.0)

    final = while_rarely(
        should_continue, advance_search, _initialize_search(method, constant_instance, lax.stop_gradient(warm_start))
    )
    iterate = method.take_differentiable_step(instance, replace_barrier(final.iterate, target_gap))
    p = instance.min_p + iterate.slack
    value = instance.evaluate_objective(p, iterate.estimator) @ iterate.outcome_dual
    solution = CertifiedSolution(p, iterate.estimator, value, final.best.lower_bound)
    return _select_tree(final.last_change <= step_tolerance, solution, final.best), final.iterate


def _initialize_search(
    method: Method, instance: ProgramInstance, warm_start: Iterate | None, estimator: Array | None = None
) -> SearchState:
    iterate = method.initialize_iterate(instance) if warm_start is None else warm_start
    candidate = iterate if estimator is None else iterate._replace(estimator=estimator)
    return SearchState(
        iterate,
        best=certify_iterate(instance, transport_iterate(instance, candidate), use_float32=True),
        step_index=jnp.int32(method.max_warm_steps if warm_start is None else 0),
        last_change=jnp.full((), jnp.inf, jnp.float64),
    )


def _advance_search(
    method: Method,
    instance: ProgramInstance,
    search: SearchState,
    compute_target_gap: Callable[[CertifiedSolution], Array],
    unit: Constant,
    tolerance: Constant,
) -> SearchState:
    """Take one step and update the best solution. A failed warm step leads to a restart, and a failed cold one ends."""
    cold_start = method.initialize_iterate(instance)
    start = resume_iterate(instance, search.iterate, search.best, unit, search.step_index == 0)
    start = _select_tree(search.step_index == method.max_warm_steps, cold_start, start)
    is_warm = search.step_index < method.max_warm_steps
    steps_since_start = search.step_index - jnp.where(is_warm, 0, method.max_warm_steps)
    iterate, step_length, change = method.take_step(instance, start, steps_since_start)

    solution = certify_iterate(instance, iterate)
    combined = solution._replace(lower_bound=jnp.maximum(solution.lower_bound, search.best.lower_bound))
    is_preferred = (solution.value < search.best.value) | combined.meets_tolerance(tolerance, unit)
    best = _select_tree(is_preferred, solution, search.best)._replace(lower_bound=combined.lower_bound)

    barrier = iterate.method_state.barrier
    target_gap = compute_target_gap(best)
    next_barrier = jnp.maximum(method.compute_next_barrier(barrier, solution, step_length), target_gap)
    iterate = replace_barrier(iterate, next_barrier)

    has_failed = ~(jnp.isfinite(change) & (solution.value < INFEASIBLE_VALUE))
    index_after_failure = jnp.where(is_warm, method.max_warm_steps, method.max_steps)
    return SearchState(
        _select_tree(has_failed, cold_start, iterate),
        best,
        step_index=jnp.where(has_failed, index_after_failure, search.step_index + 1).astype(jnp.int32),
        last_change=jnp.where(barrier == target_gap, change, jnp.inf),
    )


def _select_tree(condition: Array, on_true: PyTree, on_false: PyTree) -> PyTree:
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), on_true, on_false)
