"""`SeparableRegularizer`, which derives a regulariser from its potential, and the log-barrier."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.types import ParetoVector, PyTree
from pmjax.ftrl.regularizer_checks import call_on_host
from pmjax.ftrl.regularizers import Conjugate, Regularizer, Weights
from pmjax.ftrl.separable.potential import Derivatives, Point, Potential
from pmjax.ftrl.separable.stability import compute_conjugate, compute_stability
from pmjax.ftrl.separable.weights import compute_weights
from pmjax.util.errors import InputError
from pmjax.util.validation import is_traced


class SeparableRegularizer(Regularizer):
    """The regulariser ψ(q) = Σ_b φ(q_b), given by its potential φ alone. A subclass implements `compute_potential`.

    `weights`, `stability` and `conjugate` are derived by automatic differentiation and safeguarded root-finding, so the
    regulariser works with every rate, explorer and solver. The potential's numeric fields accept `per_run` values and
    have gradients.

    >>> class AnyTsallis(SeparableRegularizer):
    ...     order: float = 0.75
    ...     def compute_potential(self, q):
    ...         return -(q**self.order) / self.order
    >>> AnyTsallis(order=0.5).weights(jnp.array([0, 2 - 0.75**-0.5])).q.round(4)
    Array([0.75, 0.25], dtype=float32)

    φ'' must be finite and positive on (0, 1), or the regulariser is refused before it runs. Of `per_run` values, the
    smallest and the largest are checked. φ may be singular at 0, at 1 or at both. If φ' is finite at 0, as for a
    quadratic, a weight can be exactly 0, and the solvers may not converge at tiny weights. Constant and linear terms of
    φ have no effect.

    The entropy that the rates read is H(q) = ψ(vertex) - ψ(q). For a barrier, whose φ(0) is infinite, the vertex is
    replaced by the distribution that gives 1e-9 to every other action, and an action of smaller weight adds nothing.
    H is then the penalty term of the regret against that distribution.

    The results are accurate for q down to 1e-30 and for arbitrarily small z: to about 1e-5 in float32 and 1e-10 in
    float64. A weight below 1e-36 is returned as 0. Write a term that is singular at 1 with `1 - q` or `log1p(-q)`,
    which stay exact when q rounds to 1. Sums, products, quotients, powers, `exp` and `log` are the fastest. With any
    other function of q, `stability` and `conjugate` always compute in float64.
    """

    continuous = True
    is_accurate_in_float32 = True

    @abc.abstractmethod
    def compute_potential(self, q: Array) -> Array:
        """Return φ(`q`) for a scalar `q` in (0, 1), using `jax.numpy`. FTRL minimises q·lag + Σ_b φ(q_b)."""

    def weights(self, lag: ParetoVector) -> Weights:
        lag = jnp.asarray(lag, jnp.result_type(lag, float))
        return compute_weights(Potential.from_regularizer(self, lag.dtype), lag)

    def stability(self, q: ParetoVector, z: Array) -> Array:
        return self._call_with_potential(compute_stability, q, z)

    def conjugate(self, q: ParetoVector, w: Array) -> Conjugate:
        return self._call_with_potential(compute_conjugate, q, w)

    def check_consistency(self, leader_count: int = 3) -> None:
        """Raise an InputError unless φ is strictly convex at 2,000 points of (0, 1).

        If a subclass overrides `stability` or `conjugate`, they are also checked against each other.
        """
        if self.is_builtin or is_traced(self):
            return
        _check_convexity(self)
        derived_methods = SeparableRegularizer.stability, SeparableRegularizer.conjugate
        if (type(self).stability, type(self).conjugate) != derived_methods:
            super().check_consistency(leader_count)

    def _call_with_potential(self, function: Callable[..., PyTree], q: Array, values: Array) -> PyTree:
        """Return `function(potential, q, values)`, computed in float64 if the potential needs that."""
        dtype = jnp.result_type(q, values, float)
        potential = Potential.from_regularizer(self, dtype)
        if dtype == jnp.float64 or potential.is_accurate_in_float32:
            return function(potential, jnp.asarray(q, dtype), jnp.asarray(values, dtype))
        with jax.enable_x64(True):
            outputs = function(Potential.from_regularizer(self, jnp.float64), jnp.float64(q), jnp.float64(values))
            return jax.tree.map(lambda output: output.astype(dtype), outputs)


class LogBarrier(SeparableRegularizer):
    """The potential φ(q) = -log q, which gives q_b = 1/(lag_b + x) and q h(z) = q z - log(1 + q z).

    Its entropy is about Σ_b log(10⁹ q_b) over the actions other than the leader; see `SeparableRegularizer`.

    >>> LogBarrier().weights(jnp.array([0, 4 - 4 / 3])).q.round(4)
    Array([0.75, 0.25], dtype=float32)
    """

    is_builtin = True

    def compute_potential(self, q: Array) -> Array:
        return -jnp.log(q)


@jax.disable_jit()  # each call has a new graph, whose primitives are compiled already
def _differentiate_potential(regularizer: SeparableRegularizer, q: np.ndarray) -> Derivatives:
    return Potential.from_regularizer(regularizer, q.dtype).compute_derivatives(
        Point(jnp.asarray(q), jnp.asarray(1 - q))
    )


def _check_convexity(regularizer: SeparableRegularizer) -> None:
    q = np.concatenate([np.geomspace(1e-30, 1e-3, 500, False), np.arange(1, 1000) / 1000])
    q = np.concatenate([q, 1 - np.geomspace(9e-4, 1e-9, 501)])
    derivatives = call_on_host(_differentiate_potential, regularizer, q)
    curvature = derivatives.second / (q * derivatives.log_q_rate)
    gradient = derivatives.gradient

    def raise_if_any(is_invalid: np.ndarray, problem: str) -> None:
        if is_invalid.any():
            index = np.where(is_invalid, np.abs(q - 0.5), np.inf).argmin()
            raise InputError(
                f"The potential of {regularizer!r} must be strictly convex on (0, 1), but {problem} at "
                f"q = {q[index]:.6g}, where φ = {derivatives.value[index]:.6g} and φ'' = {curvature[index]:.6g}. "
                "compute_potential returns the function to minimise, such as q log q, which is minus an entropy."
            )

    raise_if_any(~np.isfinite([derivatives.value, curvature]).all(axis=0), "it or its second derivative is not finite")
    raise_if_any(curvature <= 0, "its second derivative is not positive")
    raise_if_any(np.diff(gradient, prepend=-np.inf) < -1e-9 * np.abs(gradient), "its first derivative decreases")
