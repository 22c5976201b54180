"""Variance reduction for the sums of `ScoredEnvironment`, by baselines and control variates.

The horizon is split into segments, and the sums are recorded at the end of each. Every regression is cross-fitted:
a run's prediction uses coefficients fitted to the other folds, so fitting adds no bias.
"""

import itertools
from typing import NamedTuple

import numpy as np

from pmjax.gradients.rare_events import is_undersampled
from pmjax.gradients.scores import MAX_CONTROL_WEIGHT, SCORE_REPORTS

_FOLD_COUNT = 4
_RUNS_PER_FEATURE = 8
_MAX_FEATURE_COUNT = 160
_RELATIVE_RIDGE = 1e-3
_REGRET_LAGS = 0, 1, 3  # in segments
_FUTURE_WINDOW_ENDS = 0, 1 / 12, 1 / 3, 1  # after the current segment, as fractions of all segments


def compute_segment_ends(horizon: int, segment_count: int) -> np.ndarray:
    """Return the last round of each segment. They are spaced quadratically, since early rounds matter most."""
    return np.unique(np.ceil(horizon * (np.arange(1, segment_count + 1) / segment_count) ** 2)).astype(int)


class _Trajectories(NamedTuple):
    """Cumulative sums at the segment boundaries, [segments + 1, ..., runs]. Entry j is the value before segment j."""

    score: np.ndarray
    controls: np.ndarray
    regret: np.ndarray
    projected_regret: np.ndarray  # the regret rate times the horizon
    control_weight: np.ndarray
    rate_weighted_score: np.ndarray  # [segments, n, runs]: entry j includes segment j
    weighted_controls: np.ndarray  # [segments, 2n + k, runs]: likewise


def _make_trajectories(sums: dict[str, np.ndarray], horizon: int) -> _Trajectories:
    def prepend_zero(name: str) -> np.ndarray:
        values = np.moveaxis(sums[name], 0, -1).astype(float, order="C")
        return np.concatenate([np.zeros_like(values[:1]), values])

    score, controls, regret, regret_rate = map(prepend_zero, SCORE_REPORTS)
    score_increments = np.diff(score, axis=0)
    control_increments = np.concatenate([score_increments, np.diff(controls, axis=0)], axis=1)

    # Weight the control variates by the run's regret rate, relative to the mean over runs.
    mean_rate = np.abs(regret_rate).mean(axis=1, keepdims=True)
    control_weight = np.sqrt(np.abs(regret_rate) / np.where(mean_rate > 0, mean_rate, 1))
    projected_regret = regret_rate * horizon

    # Each weight is known before its segment starts, so the weighted sums still have mean 0.
    rate_weighted_score = np.cumsum(score_increments * projected_regret[:-1, None], axis=0)
    weighted_controls = np.cumsum(control_increments * control_weight[:-1, None], axis=0)
    return _Trajectories(
        score, controls, regret, projected_regret, control_weight, rate_weighted_score, weighted_controls
    )


def _select_features(paths: _Trajectories, segment: int) -> tuple[np.ndarray, np.ndarray]:
    """Return predictors [features, runs] of the regret from `segment` on, and which of them are in units of regret.

    A predictor must leave the mean of (the segment's score × the residual) unchanged. That holds for whatever is known
    before the segment, and for later sums of mean 0. Groups are taken in order of priority, as the run count allows.
    """
    segment_count, run_count = paths.control_weight[1:].shape
    lagged_regrets = [paths.regret[max(segment - lag, 0)] for lag in _REGRET_LAGS]
    regret_groups = [
        np.stack([paths.projected_regret[segment], *lagged_regrets]),
        paths.rate_weighted_score[-1] - paths.rate_weighted_score[segment],
    ]
    window_offsets = np.ceil(segment_count * np.array(_FUTURE_WINDOW_ENDS)).astype(int)
    window_boundaries = np.unique(np.minimum(segment + 1 + window_offsets, segment_count))
    future_increments = [
        values[stop] - values[start]
        for start, stop in itertools.pairwise(window_boundaries)
        for values in (paths.score, paths.controls)
    ]
    groups = [
        np.ones((1, run_count)),
        *regret_groups,
        paths.control_weight[segment][None],
        *future_increments,
        paths.weighted_controls[-1] - paths.weighted_controls[segment],
        paths.score[segment],
        paths.controls[segment],
    ]
    group_ends = np.cumsum([len(group) for group in groups])
    group_count = max(1, int((group_ends <= _get_max_feature_count(run_count)).sum()))
    features = np.concatenate(groups[:group_count])
    feature_index = np.arange(len(features))
    return features, (feature_index > 0) & (feature_index < group_ends[len(regret_groups)])


def _get_max_feature_count(run_count: int) -> int:
    return min(run_count // _RUNS_PER_FEATURE, _MAX_FEATURE_COUNT)


def estimate_derivatives(sums: dict[str, np.ndarray], horizon: int) -> np.ndarray:
    """Return each run's unbiased estimate of the derivatives, [runs, n].

    It is the pathwise term plus Σ_j (score of segment j) × (regret from segment j on, minus its prediction).
    """
    paths = _make_trajectories(sums, horizon)
    derivatives = sums["score_pathwise"].T.astype(float)
    for segment, segment_score in enumerate(np.diff(paths.score, axis=0)):
        regret_to_go = paths.regret[-1] - paths.regret[segment]
        derivatives += segment_score * _compute_residuals(regret_to_go, *_select_features(paths, segment))
    return derivatives.T


def _compute_residuals(target: np.ndarray, features: np.ndarray, has_target_unit: np.ndarray) -> np.ndarray:
    """Return `target` [runs] minus its cross-fitted ridge prediction from `features` [f, runs].

    `has_target_unit` [f] marks the features in the unit of `target`; the others are dimensionless. The absolute part of
    the ridge suppresses a feature that is tiny in the training folds, since it may be large in the held-out one.
    """
    folds = np.array_split(np.vstack([features, target]), _FOLD_COUNT, axis=1)
    grams = [fold @ fold.T for fold in folds]
    residuals = []
    for index, fold in enumerate(folds):
        gram = np.sum(grams[:index] + grams[index + 1 :], axis=0)
        squared_units = np.where(has_target_unit, gram[-1, -1] / len(target) + 1e-200, 1)
        residuals.append(fold[-1] - _solve_ridge(gram, 0.1 * squared_units) @ fold[:-1])
    return np.concatenate(residuals)


def _solve_ridge(gram: np.ndarray, absolute_ridge: np.ndarray | float) -> np.ndarray:
    """Return the ridge coefficients for the last variable of `gram` in terms of the others."""
    ridge = np.diag(_RELATIVE_RIDGE * np.diag(gram)[:-1] + absolute_ridge)
    return np.linalg.solve(gram[:-1, :-1] + ridge, gram[:-1, -1])


def estimate_regret(sums: dict[str, np.ndarray]) -> np.ndarray:
    """Return each run's regret minus its regression on the control variates, [runs].

    That can remove nine tenths of the variance. Without the sums of `ScoredEnvironment` it is the plain regret.
    """
    if "score" not in sums:
        return sums["regret"][:, -1]
    regret = sums["score_regret"][:, -1].astype(float)
    is_sampled = ~is_undersampled(sums["score_event_count"])
    action_count = sums["score_controls"].shape[2] - len(is_sampled)
    # The columns are a score for each parameter, a control for each parameter, and a control for each action.
    is_usable = np.concatenate([is_sampled, is_sampled, np.ones(action_count, bool)])
    controls = np.concatenate([sums["score"], sums["score_controls"]], axis=2)[..., is_usable].astype(float)

    # Merge the segments into as many windows as the run count allows features for.
    run_count, segment_count, control_count = controls.shape
    window_count = min(segment_count, _get_max_feature_count(run_count) // control_count)
    if not window_count:
        return regret
    window_ends = np.linspace(0, segment_count, window_count + 1)[1:].round().astype(int) - 1
    features = np.diff(controls[:, window_ends], axis=1, prepend=0).reshape(run_count, -1)
    variables = np.column_stack([features, regret])
    for fold in np.array_split(np.arange(run_count), _FOLD_COUNT):
        training_rows = np.delete(variables, fold, axis=0)
        gram = np.cov(training_rows.T) * len(training_rows)
        # A sum whose rare large terms no run has sampled has a nonzero sample mean. The absolute ridge suppresses it.
        regret[fold] -= features[fold] @ _solve_ridge(gram, 4 * MAX_CONTROL_WEIGHT**2)
    return regret
