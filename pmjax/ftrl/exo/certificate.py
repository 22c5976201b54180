"""The certificate of an iterate: its objective value, and a lower bound on the optimum."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pmjax.core.types import Constant
from pmjax.ftrl.exo.program import ProgramInstance
from pmjax.ftrl.exo.warm_start import Iterate

INFEASIBLE_VALUE = 1e300
_TRIVIAL_LOWER_BOUND = -1e200


class CertifiedSolution(NamedTuple):
    """A feasible (p, G) with its value, and a lower bound on the optimum."""

    p: Array
    estimator: Array
    value: Array
    lower_bound: Array

    def compute_gap_scale(self, unit: Constant) -> Array:
        """Return a lower bound on max(unit, |optimum|)."""
        return jnp.maximum(unit, jnp.maximum(self.lower_bound, -self.value))

    def compute_gap(self, unit: Constant = 1.0) -> Array:
        """Return an upper bound on (value - optimum)/max(unit, |optimum|)."""
        return (self.value - self.lower_bound) / self.compute_gap_scale(unit)

    def meets_tolerance(self, tolerance: Constant, unit: Constant) -> Array:
        """Return whether the relative gap is at most `tolerance`. A NaN gap gives False."""
        return self.compute_gap(unit) <= tolerance


def certify_iterate(instance: ProgramInstance, iterate: Iterate, use_float32: bool = False) -> CertifiedSolution:
    """Evaluate `iterate`. An infeasible primal part gets `INFEASIBLE_VALUE`, an infeasible dual a trivial bound."""
    p = instance.min_p + iterate.slack
    value = instance.evaluate_objective(p, iterate.estimator, use_float32).max()
    is_feasible = (iterate.slack.min() > 0) & ~jnp.isnan(value)
    lower_bound = instance.compute_lower_bound(iterate.outcome_dual, iterate.joint_dual, use_float32)
    lower_bound = jnp.where(iterate.outcome_dual.min() > 0, lower_bound, -jnp.inf)
    value = jnp.where(is_feasible, value, INFEASIBLE_VALUE)
    return CertifiedSolution(p, iterate.estimator, value, jnp.fmax(lower_bound, _TRIVIAL_LOWER_BOUND))
