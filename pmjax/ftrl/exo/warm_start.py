"""The solver's primal-dual iterate: a cold start, and the transport of a previous iterate to a new q and η."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pmjax.core.action_groups import expand_to_actions
from pmjax.core.types import PyTree
from pmjax.ftrl.exo.program import ProgramInstance, fill_padding


class Iterate(NamedTuple):
    """A strictly feasible primal-dual point for the weights `q`. `ProgramInstance` defines the dual variables."""

    q: Array  # [K]
    slack: Array  # [k]: p minus its lower bound
    estimator: Array  # [R, K], unbiased
    outcome_dual: Array  # [d]: λ
    joint_dual: Array  # [n, K]
    method_state: PyTree  # private to the optimisation method
    unit_information: Array  # [K]: `ProgramInstance.unit_information` at `q`
    max_shift: Array  # [K]: each leader's largest posterior shift v; π ≥ 0 requires η v ≤ 1


def make_cold_start(instance: ProgramInstance) -> Iterate:
    """Return an iterate without a method state. No estimate is negative, so its value is finite for every q and η."""
    program = instance.program
    outcome_count = program.loss.shape[1]
    estimator = instance.project_to_unbiased(jnp.zeros((len(program.basis), len(instance.q))))
    return Iterate(
        instance.q,
        slack=(1 - instance.floor) * jnp.asarray(program.initial_distribution),
        estimator=fill_padding(program.masks.leaders, estimator - instance.minimize_over_leaders(estimator)[:, None]),
        outcome_dual=jnp.full(outcome_count, 1 / outcome_count),
        joint_dual=jnp.zeros_like(program.target),
        method_state=None,
        unit_information=instance.unit_information,
        max_shift=jnp.zeros_like(instance.q),
    )


def make_iterate(
    instance: ProgramInstance,
    slack: Array,
    estimator: Array,
    outcome_dual: Array,
    joint_dual: Array,
    method_state: PyTree,
) -> Iterate:
    """Return the iterate of these variables, after their equality constraints are restored to rounding."""
    outcome_dual = outcome_dual / outcome_dual.sum()
    joint_dual = instance.center_joint_dual(joint_dual)
    return Iterate(
        instance.q,
        slack=instance.normalize_slack(slack),
        estimator=instance.project_to_unbiased(estimator),
        outcome_dual=outcome_dual,
        joint_dual=joint_dual,
        method_state=method_state,
        unit_information=instance.unit_information,
        max_shift=instance.compute_max_shifts(outcome_dual, joint_dual),
    )


def transport_iterate(instance: ProgramInstance, iterate: Iterate) -> Iterate:
    """Return `iterate` moved to the q and η of `instance`, with as little first-order change in its gap as is cheap.

    (p, G) stays feasible. π may become negative: see `restore_dual_feasibility`.
    """
    # The part of p that tracks q is rescaled with q. So p - q, which the objective divides by η, barely changes.
    previous_q = expand_to_actions(instance.program.pareto, iterate.q)
    tracking_slack = jnp.minimum(iterate.slack, (1 - instance.floor) * previous_q)
    q_ratio = instance.action_q / jnp.where(previous_q > 0, previous_q, 1)
    slack = (iterate.slack - tracking_slack) + tracking_slack * q_ratio

    # Each leader's column of the joint dual is rescaled to keep its information, so the actions' net costs in the lower
    # bound stay equal. Any factor gives a valid bound, so float32 suffices. The factor is damped where π is near 0.
    unit_information = instance.unit_information
    growth = jnp.sqrt(jnp.float32(iterate.unit_information / unit_information))
    boundary_fraction = jnp.float32(instance.eta * iterate.max_shift)
    growth = jnp.float64(growth / jnp.maximum(1 + (growth - 1) * boundary_fraction / 2, 1))
    return iterate._replace(
        q=instance.q,
        slack=instance.normalize_slack(slack),
        joint_dual=instance.center_joint_dual(iterate.joint_dual * growth),
        unit_information=unit_information,
        max_shift=iterate.max_shift * growth,
    )


def restore_dual_feasibility(instance: ProgramInstance, iterate: Iterate) -> Iterate:
    """Return `iterate` with its joint dual scaled down, if necessary, so that π > 0."""
    _, shifts = instance.compute_posterior_shifts(iterate.outcome_dual, iterate.joint_dual)
    boundary_fraction = instance.eta * shifts.max()
    factor = jnp.where(boundary_fraction < 1, 1, 0.99 / boundary_fraction)
    return iterate._replace(joint_dual=iterate.joint_dual * factor)
