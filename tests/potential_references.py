"""Test potentials, with their exact regularisers in 100-digit decimal arithmetic."""

from decimal import Decimal, localcontext
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pmjax import ftrl

PRECISION = 100


class Formula(ftrl.SeparableRegularizer):
    function: object

    def compute_potential(self, q):
        return self.function(q)


class AnyTsallis(ftrl.SeparableRegularizer):
    order: float = 0.5

    def compute_potential(self, q):
        return (1 - q**self.order) / self.order


class BarrierHybrid(ftrl.SeparableRegularizer):
    weight: float = 0.125

    def compute_potential(self, q):
        return q * jnp.log(q) - self.weight * jnp.log(q)


class Reference(NamedTuple):
    """A regulariser, with its potential and that potential's derivative as functions of a `Decimal`."""

    regularizer: ftrl.SeparableRegularizer
    potential: object
    gradient: object

    def compute_conjugate(self, q, w):
        """Return z, the slope, the divergence and h(z) at each pair of `q` and `w`, stacked on the first axis."""

        def compute_entry(q, w):
            q = Decimal(float(q))
            w = Decimal(float(w))
            end = q * (1 - w)
            step = end * Decimal("1e-30")
            z = self.gradient(q) - self.gradient(end)
            slope = q * (self.gradient(end + step) - self.gradient(end)) / step
            divergence = (self.potential(end) - self.potential(q)) / q + self.gradient(q) * w
            return tuple(map(float, (z, slope, divergence, z * w - divergence)))

        with localcontext(prec=PRECISION):
            return np.array(np.vectorize(compute_entry)(q, w))

    def compute_lag(self, other_weights):
        """Return the lag at which the leader is first and the other actions have `other_weights`."""
        with localcontext(prec=PRECISION):
            others = [Decimal(float(weight)) for weight in other_weights]
            leader_gradient = self.gradient(1 - sum(others))
            return np.array([0, *(float(leader_gradient - self.gradient(weight)) for weight in others)])


def make_tsallis_reference(order):
    exact_order = Decimal(order)
    return Reference(AnyTsallis(order), lambda q: -(q**exact_order) / exact_order, lambda q: -(q ** (exact_order - 1)))


REFERENCES = {
    "log_barrier": Reference(ftrl.LogBarrier(), lambda q: -q.ln(), lambda q: -1 / q),
    "tsallis_0.125": make_tsallis_reference(0.125),
    "tsallis_0.75": make_tsallis_reference(0.75),
    "barrier_hybrid": Reference(
        BarrierHybrid(), lambda q: (q - Decimal("0.125")) * q.ln(), lambda q: q.ln() + 1 - 1 / (8 * q)
    ),
    "shannon_hybrid": Reference(
        Formula(lambda q: q * jnp.log(q) + (1 - q) * jnp.log1p(-q)),
        lambda q: q * q.ln() + (1 - q) * (1 - q).ln(),
        lambda q: q.ln() - (1 - q).ln(),
    ),
    "tsallis_hybrid": Reference(
        Formula(ftrl.TsallisHybrid().compute_potential),
        lambda q: -q.sqrt() + (1 - q) * (1 - q).ln(),
        lambda q: -1 / (2 * q.sqrt()) - (1 - q).ln() - 1,
    ),
    "barrier_at_one": Reference(
        Formula(lambda q: q * jnp.log(q) - jnp.log(1 - q)),
        lambda q: q * q.ln() - (1 - q).ln(),
        lambda q: q.ln() + 1 + 1 / (1 - q),
    ),
    "cosh_and_barrier": Reference(  # cosh has no rule of its own
        Formula(lambda q: 2 * jnp.cosh(q) - jnp.log(q)),
        lambda q: q.exp() + (-q).exp() - q.ln(),
        lambda q: q.exp() - (-q).exp() - 1 / q,
    ),
}
