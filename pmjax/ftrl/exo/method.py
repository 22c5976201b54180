"""The interface of an optimisation method, and the logarithmic barriers that both methods use.

The methods keep the same `method_state`, so either can resume from an iterate of the other.
"""

import abc
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from pmjax.core.pytree_dataclass import PyTreeDataclass
from pmjax.core.types import Constant
from pmjax.ftrl.exo.certificate import CertifiedSolution
from pmjax.ftrl.exo.program import ProgramInstance
from pmjax.ftrl.exo.warm_start import Iterate, make_cold_start, restore_dual_feasibility, transport_iterate


class ByConstraint(NamedTuple):
    """One array for each family of inequality constraints."""

    outcome: Array  # [d]: λ ≥ 0
    floor: Array  # [k]: p ≥ its lower bound
    joint: Array  # [R, K]: π(b | row) ≥ 0


class BarrierState(NamedTuple):
    """The `method_state` of an iterate."""

    multipliers: ByConstraint
    barrier: Array  # the barriers add about this much to the gap


class Step(NamedTuple):
    """The result of one step of a method."""

    iterate: Iterate
    length: Array  # in (0, 1]: the fraction of the full step that was taken
    max_change: Array  # the largest relative change of a variable in the full step


class Method(PyTreeDataclass):
    """A rule for improving an iterate. It has no fields, so it is a static part of the pytree that holds it."""

    max_warm_steps: ClassVar[int]
    """After this many steps from a warm start, the solver restarts from a cold start."""

    max_steps: ClassVar[int]
    """The limit on the warm and the cold steps together."""

    @abc.abstractmethod
    def compute_barrier_weights(self, instance: ProgramInstance, barrier: Array) -> ByConstraint:
        """Return the weight of each logarithmic barrier."""

    @abc.abstractmethod
    def take_step(self, instance: ProgramInstance, iterate: Iterate, step_index: Array) -> Step:
        """Return one step towards the solution at the iterate's barrier. `step_index` counts from the last start."""

    @abc.abstractmethod
    def compute_next_barrier(self, barrier: Array, solution: CertifiedSolution, step_length: Array) -> Array:
        """Return the barrier for the step that follows one of `step_length`, which gave `solution`."""

    def initialize_iterate(self, instance: ProgramInstance) -> Iterate:
        """Return a cold start with multipliers that satisfy complementarity for a large barrier."""
        iterate = make_cold_start(instance)
        barrier = 1 + 1 / instance.eta
        weights = self.compute_barrier_weights(instance, barrier)
        multipliers = ByConstraint(
            outcome=weights.outcome / iterate.outcome_dual,
            floor=weights.floor / iterate.slack,
            joint=jnp.broadcast_to(weights.joint, iterate.estimator.shape),
        )
        return iterate._replace(method_state=BarrierState(multipliers, barrier))


def resume_iterate(
    instance: ProgramInstance, previous: Iterate, best: CertifiedSolution, unit: Constant, is_first_step: Array
) -> Iterate:
    """Return a strictly feasible iterate for `instance`, from the iterate of a previous step or round.

    In the first step, the barrier grows with the gap of `best`, which moves a drifted warm start away from the bounds.
    """
    iterate = restore_dual_feasibility(instance, transport_iterate(instance, previous))
    multipliers, barrier = previous.method_state
    multipliers = multipliers._replace(floor=multipliers.floor * previous.slack / iterate.slack)
    drift_barrier = jnp.minimum(0.25 * best.compute_gap(unit), 0.02) * best.compute_gap_scale(unit)
    barrier = jnp.where(is_first_step, jnp.maximum(barrier, drift_barrier), barrier)
    return iterate._replace(method_state=BarrierState(multipliers, barrier))


def replace_barrier(iterate: Iterate, barrier: Array) -> Iterate:
    return iterate._replace(method_state=iterate.method_state._replace(barrier=barrier))
