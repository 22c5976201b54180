import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import xlogy
from potential_references import REFERENCES, AnyTsallis, BarrierHybrid, Formula

from pmjax import ftrl
from pmjax.ftrl.separable.potential import Potential
from pmjax.ftrl.separable.weights import bisect_levels

Q = np.array([1e-30, 1e-15, 1e-4, 0.25, 0.875])
W = np.array([-40, -1, -0.1, -2e-3, -1e-7, 1e-12, 1e-5, 2e-3, 0.03, 0.4, 0.999])
OTHER_WEIGHTS = [[0.25, 0.25, 0.25], [0.3, 0.1, 1e-3], [0.45, 1e-12, 1e-30], [1e-3, 1e-4, 1e-9], [1e-15, 1e-20, 1e-30]]
TOLERANCES = {np.float32: 3e-5, np.float64: 1e-10}


@jax.jit
def evaluate_terms(regularizer, q, w, z):
    return *regularizer.conjugate(q, w), regularizer.stability(q, z)


@jax.jit
def evaluate_weights(regularizer, lags):
    return jax.vmap(regularizer.weights)(lags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, np.float32) for name in REFERENCES), ("barrier_hybrid", np.float64), ("tsallis_hybrid", np.float64)],
)
def test_stability_and_conjugate_match_decimal_reference(name, dtype):
    reference = REFERENCES[name]
    q = Q.astype(dtype)
    w = np.maximum(W[:, None], 0.9 * (1 - 1 / Q)).astype(dtype)  # keeps q (1 - w) below 1
    expected = reference.compute_conjugate(q, w)
    with jax.enable_x64(dtype == np.float64):
        actual = evaluate_terms(reference.regularizer, q, w, expected[0].astype(dtype))
    assert all(array.dtype == dtype for array in actual)
    np.testing.assert_allclose(actual, expected, rtol=TOLERANCES[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("name", REFERENCES)
def test_weights_invert_decimal_gradient(name):
    reference = REFERENCES[name]
    lags = np.array([reference.compute_lag(others) for others in OTHER_WEIGHTS], np.float32)
    if name == "barrier_at_one":  # where the leader's gradient dominates a lag, float32 loses the lags' differences
        lags = lags[:3]
    expected = np.array(OTHER_WEIGHTS)[: len(lags)]
    actual = evaluate_weights(reference.regularizer, lags)
    np.testing.assert_allclose(actual.q[:, 1:], expected, rtol=3e-5)
    np.testing.assert_allclose(actual.doubt, expected.sum(axis=1), rtol=3e-5)
    np.testing.assert_allclose(actual.q.sum(axis=1), 1, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("derived", "closed_form"),
    [(Formula(lambda q: xlogy(q, q) - q + 1), ftrl.Shannon()), (AnyTsallis(0.5), ftrl.Tsallis())],
    ids=["shannon", "tsallis"],
)
def test_derived_methods_match_closed_forms(derived, closed_form):
    q = Q.astype(np.float32)
    w = np.float32(W[:, None] + 0 * Q)
    z = np.float32(np.array([-3, -0.9, -1e-3, 0, 1e-9, 1e-4, 0.3, 20, 1e4])[:, None] / closed_form.curvature(q))
    lags = np.float32(np.outer([0, 0.1, 3, 20, 1e12], [0, 1, 1, 2.5]))
    actual = *evaluate_terms(derived, q, w, z), *evaluate_weights(derived, lags)
    expected = *evaluate_terms(closed_form, q, w, z), *evaluate_weights(closed_form, lags)
    absolute_tolerances = 0, 0, 0, 0, 1e-35, 1e-6, 1e-6  # the closed forms compute 1 - max q by subtraction
    for actual_array, expected_array, atol in zip(actual, expected, absolute_tolerances, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=3e-5, atol=atol)


@pytest.mark.slow
def test_quadratic_potential_gives_euclidean_projection():
    regularizer = Formula(lambda q: (q - 0.25) ** 2 / 2)
    lags = np.float32([[0, 0, 0, 0], [0, 0.2, 0.4, 5], [0, 0.5, 1e25, 0.75], [0, 1.5, 2, 3], [0, 0.999, 1, 1]])
    expected = np.array(
        [[0.25] * 4, [8 / 15, 5 / 15, 2 / 15, 0], [0.75, 0.25, 0, 0], [1, 0, 0, 0], [0.9995, 5e-4, 0, 0]]
    )
    weights = evaluate_weights(regularizer, lags)
    np.testing.assert_allclose(weights.q, expected, atol=3e-7)
    np.testing.assert_allclose(weights.entropy, (1 - (expected**2).sum(axis=1)) / 2, atol=1e-6)

    # An estimate above q moves q to 0, and the stability term is linear from there.
    q = np.float32([1e-9, 0.25])
    z = np.float32([[-2], [-1e-6], [1e-3], [0.2], [3]])
    expected = np.where(z < q, z * z / (2 * q), z - q / 2)
    np.testing.assert_allclose(jax.jit(regularizer.stability)(q, z), expected, rtol=3e-5)


@pytest.mark.slow
def test_bisection_finds_weights_without_newton_steps():
    reference = REFERENCES["tsallis_hybrid"]
    potential = Potential.from_regularizer(reference.regularizer, jnp.float32)
    lags = np.float32([reference.compute_lag(others) for others in OTHER_WEIGHTS])
    q = jax.jit(jax.vmap(lambda lag: bisect_levels(potential, lag, jnp.arange(4) == 0)))(lags)
    np.testing.assert_allclose(q[:, 1:], OTHER_WEIGHTS, rtol=1e-4)


@pytest.mark.slow
def test_barrier_entropy_is_finite_and_ignores_padded_leaders():
    lags = np.float32([[0, 0, 1e25, 1e25], [0, 1e3, 1e25, 1e25], [0, 1e4, 1e4, 1e25], [0, 1e12, 1e12, 1e12], [0] * 4])
    weights = evaluate_weights(ftrl.LogBarrier(), lags)
    q = np.float64(weights.q)
    is_counted = q > 1e-9
    expected = np.where(is_counted, np.log(q), 0).sum(axis=1) + (is_counted.sum(axis=1) - 1) * np.log(1e9)
    np.testing.assert_allclose(weights.entropy, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@jax.enable_x64(True)
def test_gradients_match_finite_differences():
    def compute_outputs(inputs):
        regularizer = BarrierHybrid(inputs[0])
        q, entropy, doubt = regularizer.weights(jnp.array([inputs[1], 0, 1e20]))
        stability = regularizer.stability(jnp.array([inputs[2]]), inputs[3:])[0]
        return jnp.array([q[0], entropy, doubt, stability, *regularizer.conjugate(inputs[2], inputs[3])])

    inputs = np.array([0.3, 2.0, 0.2, 0.7])
    evaluate = jax.jit(compute_outputs)
    expected = [(evaluate(inputs + step) - evaluate(inputs - step)) / 2e-5 for step in 1e-5 * np.eye(4)]
    np.testing.assert_allclose(jax.jit(jax.jacrev(compute_outputs))(inputs).T, expected, rtol=1e-6, atol=1e-9)


@pytest.mark.slow
@jax.enable_x64(True)
def test_stability_has_second_derivative_in_z():
    q = jnp.array([1e-30, 0.5])
    z = jnp.array([[0], [1e-9], [-0.5], [40]]) / q

    def take_derivative(function):
        return lambda z: jax.jvp(function, (z,), (jnp.ones_like(z),))[1]

    second_derivative = take_derivative(take_derivative(lambda z: ftrl.LogBarrier().stability(q, z)))
    np.testing.assert_allclose(jax.jit(second_derivative)(z), q / (1 + q * z) ** 2, rtol=1e-6)


@pytest.mark.slow
def test_hybrid_subclass_with_another_potential_uses_derived_weights():
    class Doubled(ftrl.ShannonHybrid):
        def compute_potential(self, q):
            return 2 * super().compute_potential(q)

    lags = np.float32(np.outer([0, 0.1, 3, 20, 50], [0, 1, 1, 2]))
    expected = evaluate_weights(ftrl.ShannonHybrid(), lags / 2)
    np.testing.assert_allclose(evaluate_weights(Doubled(), lags).q, expected.q, rtol=1e-4)
