"""Means over runs, with standard errors that account for bias and for heavy tails."""

from typing import NamedTuple, Self

import numpy as np

from pmjax.results.result import compute_standard_error

_MAX_BATCH_COUNT = 128
_RESAMPLE_COUNT = 1000
_MAX_WIDENING = 3
_MIN_EFFECTIVE_RUN_COUNT = 10


class Estimate(NamedTuple):
    """A mean over runs and its standard error, both shaped like the parameter, and the name of the estimator.

    >>> bool(Estimate(np.array(3.0), np.array(2.0), "score").is_insignificant)
    True
    """

    value: np.ndarray
    stderr: np.ndarray
    method: str

    @classmethod
    def from_samples(cls, samples: np.ndarray, method: str, bias: np.ndarray | float = 0) -> Self:
        """Return the mean of `samples` [runs, ...]. The magnitude of their `bias` adds to the error in quadrature."""
        return cls(samples.mean(axis=0), np.hypot(bootstrap_standard_error(samples), bias), method)

    @property
    def is_insignificant(self) -> np.ndarray:
        """For each entry, whether `value` is within two standard errors of 0."""
        return ~(np.abs(self.value) > 2 * self.stderr)


def shrink_mean(samples: np.ndarray, stderr_multiplier: float) -> np.ndarray:
    """Return sqrt(max(mean**2 - (stderr_multiplier * stderr)**2, 0)) over axis 0 of `samples`."""
    return np.sqrt(
        np.maximum(samples.mean(axis=0) ** 2 - (stderr_multiplier * compute_standard_error(samples)) ** 2, 0)
    )


def bootstrap_standard_error(samples: np.ndarray) -> np.ndarray:
    """Return the standard error over axis 0, widened until ±1.96 of it covers a studentized bootstrap's 95% interval.

    If a few runs dominate the mean, a sample that lacks them underestimates both the mean and its variance.
    """
    batches = np.array_split(samples, min(_MAX_BATCH_COUNT, len(samples)))
    batch_count = len(batches)
    batch_means = np.array([batch.mean(axis=0) for batch in batches])
    deviations = (batch_means - batch_means.mean(axis=0)).reshape(batch_count, -1)

    uniform = np.full(batch_count, 1 / batch_count)
    weights = np.random.default_rng(0).multinomial(batch_count, uniform, _RESAMPLE_COUNT) / batch_count
    resampled_means = weights @ deviations
    resampled_variances = np.maximum(weights @ deviations**2 - resampled_means**2, 1e-280)
    t_statistics = resampled_means / np.sqrt(resampled_variances / (batch_count - 1))

    critical_value = np.abs(np.quantile(t_statistics, [0.025, 0.975], axis=0)).max(axis=0)
    widening = np.clip(critical_value / 1.96, 1, _MAX_WIDENING)
    return (compute_standard_error(samples) * widening.reshape(samples.shape[1:]))[()]


def is_heavy_tailed(samples: np.ndarray) -> bool:
    """Return whether fewer than about ten runs account for the variance of an entry, which is then unreliable."""
    squares = (samples - samples.mean(axis=0)) ** 2
    return not np.all(squares.sum(axis=0) ** 2 >= _MIN_EFFECTIVE_RUN_COUNT * (squares**2).sum(axis=0))
