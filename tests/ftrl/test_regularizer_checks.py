import jax
import jax.numpy as jnp
import pytest
from potential_references import AnyTsallis, BarrierHybrid, Formula

import pmjax as pm
from pmjax import ftrl

GAME = pm.games.apple_tasting()


def specialize_learner(regularizer):
    return ftrl.Composed(regularizer, ftrl.ValueRate(), ftrl.Optimizing()).for_game(GAME)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("regularizer", "message"),
    [
        (Formula(lambda q: -q * jnp.log(q)), "strictly convex.*second derivative is not positive at q = 0.5,"),
        (Formula(lambda q: 2 * q), "second derivative is not positive"),
        (Formula(lambda q: q * jnp.log(q) - 0.6 * q * q), "not positive at q = 0.834,"),
        (Formula(lambda q: q * q - jnp.abs(q - 0.3005)), "first derivative decreases at q = 0.301,"),
        (Formula(lambda q: -jnp.log(q - 0.1)), "not finite"),
        (Formula(lambda q: jnp.ones(2) * q * q), r"returns shape \(2,\)"),
        (AnyTsallis(order=1), r"AnyTsallis\(order=1\) must be strictly convex"),
        (BarrierHybrid(pm.per_run([0.1, -0.001, 1])), r"weight=-0.001\) must be strictly convex"),
    ],
)
def test_invalid_potential_is_rejected(regularizer, message):
    with pytest.raises(ValueError, match=message):
        specialize_learner(regularizer)


class HalvedStability(ftrl.Shannon):
    def stability(self, q, z):
        return super().stability(q, z) / 2


class ShiftedEstimate(ftrl.Tsallis):
    """Its divergence is defined from `stability`, so only the derivative reveals that z is wrong."""

    def conjugate(self, q, w):
        z, slope, _ = super().conjugate(q, w)
        return ftrl.Conjugate(1.1 * z, 1.1 * slope, 1.1 * z * w - self.stability(q, 1.1 * z))


class QuadraticStability(ftrl.LogBarrier):
    def stability(self, q, z):
        return q * z * z / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("regularizer", "quantity"),
    [(HalvedStability(), r"h\(z\)"), (ShiftedEstimate(), r"h'\(z\)"), (QuadraticStability(), r"h\(z\)")],
)
def test_stability_that_disagrees_with_conjugate_is_rejected(regularizer, quantity):
    with pytest.raises(ValueError, match=f"stability disagrees with .*conjugate.* gives {quantity} ="):
        specialize_learner(regularizer)


@pytest.mark.slow
def test_valid_regularizers_are_accepted_under_jit():
    class RepeatedShannon(ftrl.Shannon):
        repeat_count: int = 2

        def stability(self, q, z):
            return sum(ftrl.Shannon().stability(q, z) for _ in range(self.repeat_count)) / self.repeat_count

    class TsallisOrBarrier(ftrl.SeparableRegularizer):
        order: float = 0.0

        def compute_potential(self, q):
            return -jnp.log(q) if self.order == 0 else -(q**self.order)

    class ThreeQuarters(ftrl.Tsallis):
        def stability(self, q, z):
            s = q**0.25 * z
            return jnp.where(s > -1, z * s * (6 + 8 * s + 3 * s * s) / (3 * (1 + s) ** 3), jnp.inf)

        def conjugate(self, q, w):
            z = jnp.expm1(-jnp.log1p(-w) / 4) / q**0.25
            return ftrl.Conjugate(z, (1 - w) ** -1.25 / (4 * q**0.25), z * w - self.stability(q, z))

    def check_regularizers(weight):
        for regularizer in RepeatedShannon(), ThreeQuarters(), TsallisOrBarrier(), BarrierHybrid(weight):
            regularizer.check_consistency()
        return weight

    assert jax.eval_shape(check_regularizers, 1.0).shape == ()
