"""TSPM's log-density, as a sum of concave functions of *ridges*.

A ridge is y = ν(a set of outcomes). Its two *sides* are y and 1 - y. The sets are those of the symbols and the single
outcomes. Expansions are relative to a center, so float32 resolves a posterior of any width.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.types import Constant, HostOrDeviceArray


class Ridges(NamedTuple):
    """R sets of outcomes, no two of which are equal or complementary."""

    sides: HostOrDeviceArray  # [2, R, d]: the indicator of each set and of its complement
    is_singleton: HostOrDeviceArray  # [2, R]: 1 where the side is a single outcome

    @classmethod
    def from_sets(cls, sets: np.ndarray) -> Self:
        """Return the ridges of the single outcomes and of `sets`, a 0/1 matrix with one set per row."""
        sets = np.vstack([sets, np.eye(sets.shape[1])])
        sets = np.unique(sets != sets[:, -1:], axis=0)  # the side without the last outcome
        sets = sets[sets.any(axis=1)]
        sides = np.stack([sets, ~sets]).astype(float)
        return cls(sides, (sides.sum(axis=2) == 1).astype(float))


class RidgeExpansion(NamedTuple):
    """The log-density's terms around a center, as functions of the relative change u of each side. Each is [2, n]."""

    mass: Array  # y at the center
    log_weight: Array
    precision: Array  # of u
    barrier: Array  # the weight of an extra term log y, which keeps the center inside the simplex

    def _compute_relative_changes(self, displacement: Array) -> tuple[Array, Array]:
        return displacement * (1 / self.mass[0]), displacement * (-1 / self.mass[1])

    def compute_remainder(self, displacement: Array) -> Array:
        """Return [n]: each ridge's term at `displacement`, minus the tangent at the center of term plus barrier."""
        total: Constant = 0
        changes = self._compute_relative_changes(displacement)
        for u, log_weight, precision, barrier in zip(changes, *self[1:], strict=True):
            ratio = jnp.maximum(1 + u, 1e-30)  # rounded once for both terms, which then cancel accurately
            total += log_weight * (jnp.log(ratio) - (ratio - 1)) - u * (precision * u / 2 + barrier)
        return jnp.asarray(total)

    def compute_derivative(self, displacement: Array) -> Array:
        """Return [n]: the derivative of `compute_remainder`."""
        u = jnp.stack(self._compute_relative_changes(displacement))
        decrease = (self.log_weight * u / (1 + u) + self.precision * u + self.barrier) / self.mass
        return decrease[1] - decrease[0]

    @property
    def remainder_bound(self) -> Array:
        """[n]: an upper bound on `compute_remainder`."""
        denominator = jnp.maximum(2 * (self.log_weight + self.precision), self.barrier + 1e-9)
        return (self.barrier**2 / denominator).sum(axis=0)

    @property
    def curvature(self) -> Array:
        """[n]: minus the second derivative at the center, barrier included."""
        return ((self.log_weight + self.precision + self.barrier) / self.mass**2).sum(axis=0)


class LogDensity(NamedTuple):
    """Σ log_weight · log y + linear_weight · y - precision · y²/2 over both sides y of every ridge. Each is [2, R]."""

    log_weight: Array
    linear_weight: Array
    precision: Array

    def expand_around(self, ridges: Ridges, center: Array) -> tuple[RidgeExpansion, Array]:
        """Return the expansion around `center` [d], and the derivative [R] of each ridge there, barrier included."""
        mass = jnp.matmul(ridges.sides, center)
        barrier = jnp.asarray(ridges.is_singleton) * max(0.5, 1 - 4 / len(center))
        derivatives = (self.log_weight + barrier) / mass + self.linear_weight - self.precision * mass
        expansion = RidgeExpansion(mass, self.log_weight, self.precision * mass**2, barrier)
        return expansion, derivatives[0] - derivatives[1]
