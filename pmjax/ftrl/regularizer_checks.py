"""Numerical checks of a user's regulariser, which run on the host before a simulation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pmjax.core.types import PyTree
from pmjax.engines.tracing import use_default_jax_config
from pmjax.util.errors import InputError

_RELATIVE_TOLERANCE = 1e-3
_DIFFERENCE_STEP = 1e-2  # relative to z


def call_on_host(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Return `function(*arguments)` as NumPy arrays, computed with x64 on and outside any enclosing trace."""
    with jax.core.eval_context(), jax.enable_x64(True), use_default_jax_config():
        return jax.tree.map(np.asarray, function(*arguments))


def check_conjugacy(regularizer: Any, leader_count: int) -> None:
    """Raise an InputError unless h(z) = z w - divergence and h'(z) = w, where z = `conjugate(q, w).z`."""
    w = np.outer([-0.2, -0.05, 0.05, 0.3, 0.6], np.ones(leader_count))
    for last_weight in 0.5, 0.01:
        q = np.geomspace(1, last_weight, leader_count)
        q = q / q.sum()
        scaled_w = np.maximum(w, (q - 1) / 2)  # keeps q (1 - w) below 1
        comparisons = call_on_host(_evaluate_identities, regularizer, q, scaled_w)
        for quantity, (actual, expected) in zip(("h(z)", "h'(z)"), comparisons, strict=True):
            is_wrong = ~np.isclose(actual, expected, rtol=_RELATIVE_TOLERANCE, atol=1e-9)
            if is_wrong.any():
                row, leader = np.argwhere(is_wrong)[-1]
                name = type(regularizer).__name__
                raise InputError(
                    f"{name}.stability disagrees with {name}.conjugate. At q = {q[leader]:.4g}, "
                    f"w = {scaled_w[row, leader]:.4g} and z = conjugate(q, w).z, stability gives {quantity} = "
                    f"{actual[row, leader]:.6g}, and conjugate implies {expected[row, leader]:.6g}. They must satisfy "
                    "h(z) = z w - divergence and h'(z) = w. ftrl.SeparableRegularizer derives both from a potential."
                )


def _evaluate_identities(regularizer: Any, host_q: np.ndarray, host_w: np.ndarray) -> PyTree:
    """Return both sides of the two identities. h' is a finite difference, so `stability` needs no derivative rule."""
    q = jnp.asarray(host_q)
    w = jnp.asarray(host_w)
    z, _, divergence = regularizer.conjugate(q, w)
    step = _DIFFERENCE_STEP * z
    values = regularizer.stability(q, jnp.concatenate([z - step, z, z + step]))
    below, stability, above = jnp.split(values, 3)
    return (stability, z * w - divergence), ((above - below) / (2 * step), w)
