"""Regularisers for follow-the-regularised-leader, with the terms that the exploration program needs.

With z = η ŷ, a regulariser's stability term is Σ_b q_b h(z_b). Its derivative is h'(z) = 1 - u, where u is the factor
by which an estimate z would multiply q_b before normalisation. Its convex conjugate is the divergence of u.
"""

import abc
import math
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pmjax.core.declarations import reset_inherited_declaration
from pmjax.core.pytree_dataclass import PyTreeDataclass
from pmjax.core.types import ParetoVector, Scalar
from pmjax.ftrl.regularizer_checks import check_conjugacy
from pmjax.util.errors import InputError
from pmjax.util.validation import is_traced

_MAX_LEADERS_FOR_NEWTON = 8  # with more, passes over q dominate the cost, and Chebyshev's method needs fewer


class Component(PyTreeDataclass):
    """Base class of FTRL's regularisers, learning rates and explorers."""

    continuous: ClassVar[bool] = False
    """Set it if the outputs are continuous in the inputs and the fields, although the code compares them. A subclass
    that overrides a method must set it again."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        reset_inherited_declaration(cls, "continuous")


class Weights(NamedTuple):
    """FTRL's distribution over the Pareto actions.

    >>> q = jnp.array([0.75, 0.25])
    >>> float(Weights(q, entropy=-q @ jnp.log(q), doubt=1 - q.max()).doubt)
    0.25

    Attributes:
        q: [K].
        entropy: the regulariser's H(q), which is 0 at a vertex.
        doubt: 1 - max q.
    """

    q: ParetoVector
    entropy: Scalar
    doubt: Scalar


class Conjugate(NamedTuple):
    """The conjugate of the stability term at a factor u.

    >>> round(float(Shannon().conjugate(jnp.ones(()), jnp.array(0.75)).slope), 4)  # u = 1 - w and z = -log u
    4.0

    Attributes:
        z: the estimate that gives the factor u.
        slope: -dz/du.
        divergence: z w - h(z), with w = 1 - u.
    """

    z: Array
    slope: Array
    divergence: Array


class Regularizer(Component):
    """An entropy H(q). Every explorer uses `weights`. `Optimizing` also needs `stability` and `conjugate`, in float64.

    `SeparableRegularizer` derives all three from a potential. Subclass this class if you have closed forms.

    With z = η ŷ, the exploration program's stability term is Σ_b q_b h(z_b). Here h(0) = 0 and h'(z) = 1 - u, where u
    is the factor by which z would multiply q_b before normalisation. `conjugate` takes w = 1 - u, and returns that z,
    dz/dw and z w - h(z). A learner is refused if its `stability` and its `conjugate` disagree.

    >>> class HalfShannon(Shannon):  # for the mixing explorers
    ...     def weights(self, lag):
    ...         q, entropy, doubt = super().weights(2 * lag)
    ...         return Weights(q, entropy / 2, doubt)
    >>> round(float(HalfShannon().weights(jnp.log(jnp.array([1, 2]))).q[0]), 4)
    0.8
    """

    is_accurate_in_float32: ClassVar[bool] = False
    """Set it if `stability` and `conjugate` have no cancellation in float32, so that the solver's certificate can use
    that precision. A subclass that overrides a method must set it again."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        reset_inherited_declaration(cls, "is_accurate_in_float32")

    @abc.abstractmethod
    def weights(self, lag: ParetoVector) -> Weights:
        """Return the q that minimises q·lag - H(q). `lag` [K] is the cumulative estimate over β, with minimum 0."""

    def stability(self, q: ParetoVector, z: Array) -> Array:
        """Return h(z) for `z` of shape [..., K]. It is infinite outside its domain."""
        raise InputError(f"Optimizing needs {type(self).__name__}.stability. Define it, or use Mixing.")

    def conjugate(self, q: ParetoVector, w: Array) -> Conjugate:
        """Return the conjugate at u = 1 - w, for `w` of shape [..., K], without cancellation for small w."""
        raise InputError(f"Optimizing needs {type(self).__name__}.conjugate. Define it, or use Mixing.")

    def curvature(self, q: ParetoVector) -> ParetoVector:
        """Return h''(0)/2."""
        return 0.5 / self.conjugate(q, jnp.zeros_like(q)).slope

    def check_consistency(self, leader_count: int = 3) -> None:
        """Raise an InputError if `stability` is not the convex conjugate of the divergence of `conjugate`.

        `FTRL` and `solve_exo` call it before they run. It tests h(z) = z w - divergence and h'(z) = w at a few points,
        for distributions over `leader_count` actions. Built-in code and traced fields are not checked.
        """
        methods = type(self).stability, type(self).conjugate
        is_incomplete = methods[0] is Regularizer.stability or methods[1] is Regularizer.conjugate
        if not (is_incomplete or self.is_builtin or is_traced(self)):
            check_conjugacy(self, leader_count)


class Shannon(Regularizer):
    """H(q) = -Σ q log q, which gives exponential weights and h(z) = exp(-z) + z - 1.

    >>> Shannon().weights(jnp.log(jnp.array([1, 3]))).q.round(4)
    Array([0.75, 0.25], dtype=float32)
    """

    is_builtin = True
    continuous = True
    is_accurate_in_float32 = True

    def weights(self, lag: ParetoVector) -> Weights:
        exponentials = jnp.exp(-lag)
        total = exponentials.sum()
        max_q = 1 / total
        entropy = jnp.log(total) + (exponentials * lag).sum() * max_q
        return Weights(exponentials * max_q, entropy, 1 - max_q)

    def stability(self, q: ParetoVector, z: Array) -> Array:
        is_float32 = jnp.result_type(z) == jnp.float32
        series_radius = 0.5 if is_float32 else 1e-3
        degree = 8 if is_float32 else 4
        series = evaluate_series([1 / math.factorial(n) for n in range(2, degree + 1)], -z)
        return jnp.where(jnp.abs(z) < series_radius, series, jnp.exp(-z) - 1 + z)

    def conjugate(self, q: ParetoVector, w: Array) -> Conjugate:
        log_u = jnp.log1p(-w)
        divergence = (1 - w) * log_u + w
        if jnp.result_type(w) == jnp.float32:
            series = evaluate_series([1 / (n * (n - 1)) for n in range(2, 11)], w)
            divergence = jnp.where(jnp.abs(w) < 0.25, series, (1 - w) * jnp.log(1 - w) + w)
        return Conjugate(-log_u, 1 / (1 - w), divergence)


class Tsallis(Regularizer):
    """H(q) = 2 Σ √q - 2, which gives q_b = 1/(lag_b + x)² and h(z) = √q z²/(1 + √q z).

    >>> Tsallis().weights(jnp.zeros(4)).entropy.round(4)
    Array(2., dtype=float32)
    """

    is_builtin = True
    continuous = True
    is_accurate_in_float32 = True

    def weights(self, lag: ParetoVector) -> Weights:
        # Solve (Σ q)^(-1/2) = 1 for x. The left side is concave and nearly linear, so iterating from x = 1 converges.
        use_chebyshev = len(lag) > _MAX_LEADERS_FOR_NEWTON
        x = jnp.ones((), lag.dtype)
        for _ in range(2 if use_chebyshev else 4):
            root_q = 1 / (lag + x)
            total = (root_q * root_q).sum()
            cube_sum = (root_q * root_q * root_q).sum()
            step = (jnp.sqrt(total) - 1) * total / cube_sum
            if use_chebyshev:
                step += 1.5 * step**2 * (((root_q * root_q) ** 2).sum() / cube_sum - cube_sum / total)
            x += step

        root_q = 1 / (lag + x)
        total = (root_q * root_q).sum()
        if use_chebyshev:  # one more Newton step, applied to first order
            step = (total - 1) / (2 * (root_q * root_q * root_q).sum())
            root_q = root_q * (1 - step * root_q)
            max_root_q = (1 - step / x) / x
        else:
            root_q = root_q * lax.rsqrt(total)
            max_root_q = lax.rsqrt(total) / x
        return Weights(root_q * root_q, 2 * (root_q * (1 - root_q)).sum(), 1 - max_root_q**2)

    def curvature(self, q: ParetoVector) -> ParetoVector:
        return jnp.sqrt(q)

    def stability(self, q: ParetoVector, z: Array) -> Array:
        scaled_z = jnp.sqrt(q) * z
        return jnp.where(scaled_z > -1, scaled_z * z / (1 + scaled_z), jnp.inf)

    def conjugate(self, q: ParetoVector, w: Array) -> Conjugate:
        lag = jnp.sqrt(1 / q)  # XLA's rsqrt is slow in float64
        root_u = jnp.sqrt(1 - w)
        root_decrease = w / (1 + root_u)  # 1 - √u
        return Conjugate(lag * root_decrease / root_u, lag * (0.5 / ((1 - w) * root_u)), lag * root_decrease**2)


def evaluate_series(coefficients: list[float], x: Array) -> Array:
    """Return Σ_i coefficients[i] x^(i + 2), by Horner's rule."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = coefficient + x * total
    return x * x * total
