"""Compensated float32 summation over millions of rounds."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class RunningSum(NamedTuple):
    """A compensated (Kahan) sum. A plain float32 sum drifts after about 10⁵ terms and stops growing at 2²⁴.

    >>> float(RunningSum.of(2.0**24).add(1.0).add(1.0).total) - 2**24
    2.0

    Attributes:
        total: the sum in float32.
        excess: the rounding error of `total`, which the next addition subtracts.
    """

    total: Array
    excess: Array

    @classmethod
    def of(cls, start: ArrayLike) -> Self:
        """Return a sum whose initial value is `start`."""
        total = jnp.asarray(start, jnp.float32)
        return cls(total, jnp.zeros_like(total))

    def add(self, term: ArrayLike) -> RunningSum:
        """Return the sum with `term` added elementwise."""
        compensated_term = term - self.excess
        total = self.total + compensated_term
        return RunningSum(total, (total - self.total) - compensated_term)

    def precise(self) -> Array:
        """Return `total - excess`, in float64 if x64 is enabled."""
        return self.total.astype(float) - self.excess.astype(float)
