"""The square-root Kalman update that IDS and BPMTS share."""

import jax.numpy as jnp
from jax import Array

from pmjax.core.types import Scalar


def apply_measurement(mean: Array, root: Array, row: Array, reading: Scalar) -> tuple[Array, Array, Scalar]:
    """Condition a Gaussian on `reading` = `row` · θ + noise of variance 1, by Potter's square-root update.

    Args:
        mean, row: [n].
        root: [n, n]. The covariance is `root @ root.T`.

    Returns:
        The new mean and root, and the factor by which the determinant of the precision matrix grows.
    """
    whitened_row = row @ root
    gain = root @ whitened_row
    total_variance = 1 + whitened_row @ whitened_row
    root_step = gain * (1 / (total_variance + jnp.sqrt(total_variance)))
    new_mean = mean + gain * ((reading - row @ mean) / total_variance)
    return new_mean, root - root_step[:, None] * whitened_row, total_variance
