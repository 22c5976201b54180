"""Online normalisation of contexts, so that a feature's offset, unit and outliers do not affect a regression.

Each column is treated separately, in float64. Call the methods with x64 enabled.

1. A majority vote (Boyer and Moore) tracks the column's *mode*. A value that differs from the mode is a *change*.
   Only changes are sampled, so a rare flag is measured by its nonzero values and a constant column by none.
2. The first 16 changes are sampled, and later ones at intervals that grow by 1/8. The last 16 samples are kept.
3. The column's *range* is the union of the trimmed ranges of those samples. A value is clipped at three times the
   range's width beyond it, and is then mapped to (value - origin) · scale. A round with an isolated value beyond ten
   widths has 1/64 of the weight. The range widens as the column drifts, and about 36 consecutive clipped values
   establish a new level.
4. If the range turns out to be far wider or far narrower than the samples, the range and the scale are replaced. That
   alters the meaning of the earlier features, so `needs_reset` tells the regression to return to its prior. The
   exception is a column with at most 16 changes whose origin stays and whose features were small: only those rounds
   are affected, and only slightly.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pmjax.core.randomness import Now
from pmjax.core.types import BoolScalar, HostOrDeviceArray

OUTLIER_WEIGHT = 1 / 64  # the regression weight of a round whose context has an outlier

_SAMPLE_COUNT = 16
_SAMPLES_PER_TRIMMED_VALUE = 5  # on each side, so a full sample loses its 3 smallest and 3 largest values
_CLIP_MARGIN = 3  # in widths of the range
_OUTLIER_MARGIN = 10  # likewise
_MAX_TAIL_GROWTH = 3  # a value within this multiple of the tail's length extends the tail, and is no outlier
_MAX_MODE_VOTES = 64
_LEVEL_SHIFT_LENGTH = 32  # after this many clipped changes in a row, every clipped change is sampled
_MIN_STALE_RATIO = 8  # of the range's width to the samples' width
_MAX_SCALED_WIDTH = 1e8  # a wider range would cost a regression too many digits
_MAX_WARM_UP_SCALED_WIDTH = 64
_MAX_HARMLESS_SCALED_WIDTH = 12  # within it, a few wrongly scaled rounds have little leverage


def read_context(now: Now) -> Array:
    """Return the round's context in float64, [D]."""
    context = jnp.asarray(now.context, float)
    return context if now.context_residual is None else context + now.context_residual


class ColumnCalibration(NamedTuple):
    """The part of a normalizer that changes only when a value is sampled. Each array is [D], except `samples`."""

    samples: HostOrDeviceArray  # [16, D], newest first; inf in unused rows
    next_sample: HostOrDeviceArray  # int32: the change count at which the next sample is due
    low: HostOrDeviceArray  # the range
    high: HostOrDeviceArray
    origin: HostOrDeviceArray
    scale: HostOrDeviceArray  # 0 while the column has been constant

    def compute_distances(self, values: HostOrDeviceArray) -> Array:
        """Return [D]: how far `values` lie outside the range, negative inside it."""
        return jnp.maximum(self.low - values, values - self.high)

    def is_beyond(self, values: HostOrDeviceArray, margin: float) -> Array:
        """Return bool [D]: whether `values` lie more than `margin` widths outside the range."""
        return self.compute_distances(values) > margin * (self.high - self.low)


class ContextNormalizer(NamedTuple):
    """The normalizer's state for D columns. Each round, call `observe_context` and then `compute_features`."""

    mode: HostOrDeviceArray  # [D]
    mode_votes: HostOrDeviceArray  # int32 [D]
    change_count: HostOrDeviceArray  # int32 [D]
    clipped_streak: HostOrDeviceArray  # int32 [D]: clipped changes minus other changes, floored at 0
    tail_length: HostOrDeviceArray  # [D]: the largest distance from the range of a value that was no outlier
    calibration: ColumnCalibration
    needs_reset: HostOrDeviceArray  # bool: whether the latest context invalidated the statistics of earlier features

    @classmethod
    def create(cls, feature_count: int) -> Self:
        """Return the state before the first context."""
        counts = jnp.zeros(feature_count, jnp.int32)
        zeros = jnp.zeros(feature_count, float)
        samples = jnp.full((_SAMPLE_COUNT, feature_count), jnp.inf, float)
        calibration = ColumnCalibration(samples, counts, zeros, zeros, zeros, zeros)
        return cls(samples[0], counts, counts, counts, zeros, calibration, jnp.array(False))

    @classmethod
    def from_gram_matrix(cls, gram: np.ndarray, origin: np.ndarray, unit: np.ndarray) -> Self:
        """Return a state that continues a regression on the features (1, (context - origin)/unit).

        Args:
            gram: [1 + D, 1 + D], the sum of the outer products of the features so far.
            origin: [D].
            unit: [D], inf for a column that has always equalled its origin.
        """
        has_unit = np.isfinite(unit)
        finite_unit = np.where(has_unit, unit, 0)
        feature_mean = gram[0, 1:] / gram[0, 0]
        feature_variance = np.maximum(gram.diagonal()[1:] / gram[0, 0] - feature_mean**2, 0)
        mean = origin + finite_unit * feature_mean
        half_width = 2 * finite_unit * np.sqrt(feature_variance)
        samples = mean + np.outer(np.linspace(-1, 1, _SAMPLE_COUNT), half_width)
        samples[1:, ~has_unit] = np.inf
        zeros = np.zeros(len(unit), np.int32)
        change_count = np.where(has_unit, _SAMPLE_COUNT, 1).astype(np.int32)
        calibration = ColumnCalibration(samples, zeros, mean - half_width, mean + half_width, origin, 1 / unit)
        return cls(mean, zeros, change_count, zeros, np.zeros(len(unit)), calibration, np.array(False))

    def observe_context(self, now: Now) -> ContextNormalizer:
        """Return the state after the context of `now`."""
        context = lax.stop_gradient(read_context(now))
        is_change = context != self.mode
        is_clipped = self.calibration.is_beyond(context, _CLIP_MARGIN)
        streak = jnp.clip(self.clipped_streak + jnp.where(is_clipped, jnp.int32(1), -1), 0, _LEVEL_SHIFT_LENGTH)
        counted = self._replace(
            mode=jnp.where(self.mode_votes == 0, context, self.mode),
            mode_votes=jnp.clip(self.mode_votes + jnp.where(is_change, -1, jnp.int32(1)), 0, _MAX_MODE_VOTES),
            change_count=self.change_count + is_change,
            clipped_streak=jnp.where(is_change, streak, self.clipped_streak),
        )
        is_due = is_change & ((counted.change_count >= self.calibration.next_sample) | (streak == _LEVEL_SHIFT_LENGTH))

        def sample_due_columns(
            carry: tuple[BoolScalar, ColumnCalibration, BoolScalar],
        ) -> tuple[BoolScalar, ColumnCalibration, BoolScalar]:
            calibration = carry[1]
            updated, needs_reset = counted._add_sample(calibration, context)
            fields = (jnp.where(is_due, new, old) for new, old in zip(updated, calibration, strict=True))
            return jnp.array(False), ColumnCalibration(*fields), (needs_reset & is_due).any()

        # A loop of at most one iteration is skipped when no run needs it. With many runs, `lax.cond` never is.
        initial = is_due.any(), self.calibration, jnp.array(False)
        _, calibration, needs_reset = lax.while_loop(lambda carry: carry[0], sample_due_columns, initial)
        tail_length = jnp.where(calibration.scale == self.calibration.scale, self.tail_length, 0)
        state = counted._replace(tail_length=tail_length, calibration=calibration, needs_reset=needs_reset)
        distances = jnp.where(state._find_outliers(context), 0, calibration.compute_distances(context))
        return state._replace(tail_length=jnp.maximum(tail_length, distances))

    def compute_features(self, now: Now) -> Array:
        """Return [1 + D]: an intercept of 1, followed by the normalised context."""
        _, _, low, high, origin, scale = self.calibration
        margin = _CLIP_MARGIN * (high - low)
        clipped = jnp.clip(read_context(now), low - margin, high + margin)
        return jnp.concatenate([jnp.ones(1), (clipped - origin) * scale])

    def has_outlier(self, now: Now) -> BoolScalar:
        """Return whether the round should have `OUTLIER_WEIGHT` in a regression."""
        return self._find_outliers(read_context(now)).any()

    def _find_outliers(self, context: Array) -> Array:
        """Return bool [D]: the values that are far from the range and isolated, unlike those of a heavy tail."""
        is_isolated = self.calibration.compute_distances(context) > _MAX_TAIL_GROWTH * self.tail_length
        return is_isolated & self.calibration.is_beyond(context, _OUTLIER_MARGIN)

    def _add_sample(self, old: ColumnCalibration, context: Array) -> tuple[ColumnCalibration, Array]:
        """Return the calibration with `context` sampled in every column, and bool [D]: which columns need a reset."""
        samples = jnp.concatenate([context[None], old.samples[:-1]])
        low, high = _compute_trimmed_range(samples)
        is_mode_frequent = self.mode_votes >= jnp.clip(self.change_count // 4, 1, _MAX_MODE_VOTES // 2)
        low = jnp.where(is_mode_frequent, jnp.minimum(low, self.mode), low)
        high = jnp.where(is_mode_frequent, jnp.maximum(high, self.mode), high)
        width = high - low

        # After the warm-up, the range is too wide only if no sample supports it, so a heavy tail causes no resets.
        # A value at ρ widths has the leverage of ρ² rounds, so the tolerated ratio grows as the root of the count.
        is_warming_up = self.change_count <= _SAMPLE_COUNT
        largest = jnp.maximum(jnp.where(jnp.isfinite(samples), samples, -jnp.inf).max(axis=0), self.mode)
        smallest = jnp.minimum(samples.min(axis=0), self.mode)
        supported_width = jnp.where(is_warming_up, width, largest - smallest)
        max_ratio = jnp.maximum(_MIN_STALE_RATIO, jnp.sqrt(self.change_count.astype(float)))
        is_too_wide = old.high - old.low > max_ratio * supported_width
        max_scaled_width = jnp.where(is_warming_up, _MAX_WARM_UP_SCALED_WIDTH, _MAX_SCALED_WIDTH)
        is_too_narrow = (old.high == old.low) | (width * old.scale > max_scaled_width)
        is_first = jnp.isinf(old.samples[0])
        is_stale = is_first | ((width > 0) & (is_too_wide | is_too_narrow))

        calibration = ColumnCalibration(
            samples=samples,
            next_sample=self.change_count + jnp.maximum(self.change_count // 8, 1),
            low=jnp.where(is_stale, low, jnp.minimum(old.low, low)),
            high=jnp.where(is_stale, high, jnp.maximum(old.high, high)),
            origin=old.origin,
            scale=jnp.where(is_stale & (width > 0), 2 / jnp.where(width > 0, width, 1), old.scale),
        )
        moves_origin = is_stale & calibration.is_beyond(old.origin, _CLIP_MARGIN)
        origin = jnp.where(moves_origin, jnp.clip(context, low, high), old.origin)
        had_high_leverage = (old.high - old.low) * old.scale > _MAX_HARMLESS_SCALED_WIDTH
        needs_reset = is_stale & ~is_first & (moves_origin | had_high_leverage | ~is_warming_up)
        return calibration._replace(origin=origin), needs_reset


def _compute_trimmed_range(samples: Array) -> tuple[Array, Array]:
    """Return the minimum and maximum, each [D], of the finite `samples` [n, D] without their most extreme values."""
    is_used = jnp.isfinite(samples)
    trimmed_count = is_used.sum(axis=0, dtype=jnp.int32) // _SAMPLES_PER_TRIMMED_VALUE
    # Ranking by pairwise comparison vectorises over runs, which a sort does not.
    is_ordered = (samples[:, None] <= samples) & is_used
    count_at_most = is_ordered.sum(axis=0, dtype=jnp.int32)
    count_at_least = is_ordered.sum(axis=1, dtype=jnp.int32)
    low = jnp.where(count_at_most > trimmed_count, samples, jnp.inf).min(axis=0)
    high = jnp.where(count_at_least > trimmed_count, samples, -jnp.inf).max(axis=0)
    return low, high
