"""A finite or linear game as a regression: θ = center + u @ basis, and each action reads some rows times u."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.learner import Observation
from pmjax.core.padding import PaddedAxis, Padding, pad_array
from pmjax.core.types import HostOrDeviceArray
from pmjax.games.analysis import analyze
from pmjax.games.conditioning import RELATIVE_ROUNDING, compute_parameter_basis
from pmjax.games.linalg import compute_row_basis
from pmjax.games.linear import LinearGame
from pmjax.util.validation import check_limit

MAX_MULTIPLICATIONS = 2**22  # per round, approximately
FLAT_PRIOR_STD = 1e8  # of an uninformative prior, in units of the noise

_MIN_RELATIVE_NOISE = 1e-6  # less noise than this fraction of an observation is lost in its rounding to float32
_MIN_LEADERS_PER_COLUMN = 8


class LargeLosses(NamedTuple):
    """The J entries of the loss matrix that were clipped. E_j · θ is the expected loss that entry j no longer adds."""

    actions: HostOrDeviceArray  # [J, k]: one-hot
    center_values: HostOrDeviceArray  # [J]: E_j · center
    gradients: HostOrDeviceArray  # [J, r]: E_j

    def pad_shapes(self, actions: PaddedAxis, rank: int) -> LargeLosses:
        """Return at least k entries. A padded one belongs to no action and has no excess."""
        entry_count = actions.size
        return LargeLosses(
            actions=pad_array(self.actions, entry_count, actions),
            center_values=pad_array(self.center_values, entry_count),
            gradients=pad_array(self.gradients, entry_count, rank),
        )


class RegressionModel(NamedTuple):
    """For k actions and r coordinates. An action's feedback is n numbers, which give at most m independent readings."""

    center_losses: HostOrDeviceArray  # [k]
    loss_gradients: HostOrDeviceArray  # [k, r]
    is_pareto: HostOrDeviceArray  # bool [k]
    max_gaps: (
        HostOrDeviceArray | None
    )  # [k, k]: the maximum of (L_a - L_b)·θ over the domain; None if the domain is unbounded
    large_losses: LargeLosses | None
    rows: HostOrDeviceArray  # [k, m, r]: M_a
    readout: HostOrDeviceArray  # [k, m, n]: maps the feedback to the readings
    center_readings: HostOrDeviceArray  # [k, m]
    prior_std: HostOrDeviceArray  # of each coordinate, 1/√λ
    rho: HostOrDeviceArray  # the readings' noise is ρ-sub-Gaussian
    norm_bound: HostOrDeviceArray  # B
    context_zeros: HostOrDeviceArray  # [D]: only its length is used

    def pad_shapes(self, padding: Padding) -> Self:
        """Return the padded model. A padded action gives no information, so it gets no probability."""
        actions = padding.actions
        reading_count = padding.symbol_count - 1
        # With contexts, a coordinate that is never observed would increase the confidence radius.
        rank = self.rows.shape[2] if len(self.context_zeros) else padding.max_signal_rank - 1
        return self._replace(
            center_losses=pad_array(self.center_losses, actions),
            loss_gradients=pad_array(self.loss_gradients, actions, rank),
            is_pareto=pad_array(self.is_pareto, actions),
            max_gaps=pad_array(self.max_gaps, actions, actions),
            large_losses=None if self.large_losses is None else self.large_losses.pad_shapes(actions, rank),
            rows=pad_array(self.rows, actions, reading_count, rank),
            readout=pad_array(self.readout, actions, reading_count, padding.symbol_count),
            center_readings=pad_array(self.center_readings, actions, reading_count),
        )

    def compute_readings(self, observation: Observation) -> Array:
        """Return [m]: the readings of `observation`, minus their values at the center."""
        symbol = observation.symbol
        feedback = symbol if symbol.ndim else jnp.arange(self.readout.shape[2]) == symbol
        feedback = feedback.astype(float)
        if observation.symbol_residual is not None:
            feedback += observation.symbol_residual
        return self.readout[observation.action] @ feedback - self.center_readings[observation.action]


def make_regression_model(original: Any, as_in_theory: bool) -> RegressionModel:
    """Return the model in the paper's units if `as_in_theory`, and otherwise with every reading's noise scaled to 1."""
    game: LinearGame = LinearGame.of(original) if original.is_finite else original
    analysis = analyze(original)
    action_count, dimension = game.losses.shape
    input_count = 1 + game.n_features
    is_unbounded = game.domain == "space"
    center = np.full(dimension, {"space": 0, "box": 1 / 2, "simplex": 1 / dimension}[game.domain])
    radius = {"space": 1, "box": dimension**0.5 / 2, "simplex": (1 - 1 / dimension) ** 0.5}[game.domain]

    loss = analysis.scaled_loss
    excess = np.zeros_like(loss)
    if not (as_in_theory or is_unbounded):
        loss, excess = _clip_large_losses(loss, analysis.leaders)
    loss = loss - loss[analysis.pareto[0]]

    is_conditioned = is_unbounded and not as_in_theory
    parameter_basis = compute_parameter_basis(game) if is_conditioned else None
    readout = _make_readout(game, parameter_basis, as_in_theory)
    rows = readout @ _remove_constant_part(game, game.observations)
    directions = np.vstack([*rows, _remove_constant_part(game, loss)]) if as_in_theory else np.concatenate(rows)
    lengths = np.linalg.norm(directions, axis=1)
    basis = compute_row_basis(directions[lengths > 0] / lengths[lengths > 0, None])
    _check_round_cost(action_count, rows.shape[1], len(basis), input_count, as_in_theory)

    prior_std = radius
    if as_in_theory:
        prior_std = 1 / np.linalg.norm(rows, 2, axis=(1, 2)).max()
    elif is_unbounded or game.n_features:
        prior_std = FLAT_PRIOR_STD
        basis = _whiten_basis(np.concatenate(rows), basis, parameter_basis)

    gradients = loss @ basis.T
    large_losses = None
    if excess.any():
        actions, coordinates = np.nonzero(excess)
        excess_rows = excess[actions, coordinates, None] * np.eye(dimension)[coordinates]
        large_losses = LargeLosses(np.eye(action_count)[actions], excess_rows @ center, excess_rows @ basis.T)
    return RegressionModel(
        center_losses=loss @ center,
        loss_gradients=gradients / np.abs(gradients).max() if is_unbounded else gradients,
        is_pareto=np.isin(np.arange(action_count), analysis.pareto),
        max_gaps=None if is_unbounded else _compute_max_gaps(loss, game.domain),
        large_losses=large_losses,
        rows=rows @ basis.T,
        readout=readout,
        center_readings=np.einsum("amn,an->am", readout, game.observations @ center),
        prior_std=np.array(prior_std, float),
        rho=np.array(_compute_rho(game) if as_in_theory else 1, float),
        norm_bound=np.array(radius * input_count**0.5),
        context_zeros=np.zeros(game.n_features),
    )


def _count_large_values(values: np.ndarray) -> int:
    """Return how many positive `values` are max(1.5, 8/√n) times the n others. It is at most an eighth, or one."""
    descending = -np.sort(-values[values > 0])
    counts = np.arange(1, min(max(len(descending) // 8, 1), len(descending) - 1) + 1)
    min_ratios = np.maximum(1.5, 8 / np.sqrt(len(descending) - counts))
    return counts[descending[counts - 1] > min_ratios * descending[counts]].max(initial=0)


def _clip_large_losses(loss: np.ndarray, leaders: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Split `loss` [k, d] into a clipped matrix and the excess, both in units of the largest ordinary Pareto loss.

    A leader's loss is large relative to those of all leaders or, if there are many leaders, to those in its column. It
    is clipped to the largest ordinary loss in its column or, if that is 0, in the matrix.
    """
    entries = loss[[group[0] for group in leaders]]
    descending = -np.sort(-entries, axis=None)
    large_count = _count_large_values(descending)
    thresholds = np.full(loss.shape[1], descending[large_count if large_count < len(leaders) else 0])
    if len(leaders) >= _MIN_LEADERS_PER_COLUMN:
        thresholds = np.minimum(thresholds, [np.sort(column)[-1 - _count_large_values(column)] for column in entries.T])
    is_large = (loss > thresholds) & np.isin(np.arange(len(loss)), np.concatenate(leaders))[:, None]
    levels = np.where(entries > thresholds, 0, entries).max(axis=0)
    unit = levels.max()
    clipped = np.where(is_large, np.where(levels > 0, levels, unit), loss)
    return clipped / unit, (loss - clipped) / unit


def _whiten_basis(rows: np.ndarray, basis: np.ndarray, parameter_basis: np.ndarray | None) -> np.ndarray:
    """Return a basis [r, n] in which `rows` [k m, n] have orthonormal columns, along their principal axes.

    Args:
        rows: the readings' rows.
        basis: an orthonormal basis of their span. It loses directions if features have large offsets or unequal units.
        parameter_basis: [n, r], a well-conditioned basis that has all directions, or None to rely on `basis`.
    """
    principal_axes, values, right = np.linalg.svd(rows @ basis.T, full_matrices=False)
    if parameter_basis is None:
        return right @ basis / values[:, None]
    orthonormal_rows, triangle = np.linalg.qr(rows @ parameter_basis)
    # Any rotation is valid. Saved agents hold coordinates along the principal axes, so take the nearest to those.
    rank = len(triangle)
    overlap = np.pad(orthonormal_rows.T @ principal_axes, [(0, 0), (0, rank)])[:, :rank]
    left, _, right = np.linalg.svd(overlap)
    return (parameter_basis @ np.linalg.solve(triangle, left @ right)).T


def _remove_constant_part(game: LinearGame, rows: np.ndarray) -> np.ndarray:
    """Return `rows` without the component whose product with θ is the same in the whole domain."""
    if game.domain != "simplex":
        return rows
    centered = rows - rows.mean(axis=-1, keepdims=True)
    tolerance = 4 * RELATIVE_ROUNDING * np.abs(rows).max(axis=-1, keepdims=True)
    return centered * (np.abs(centered).max(axis=-1, keepdims=True) > tolerance)


def _make_readout(game: LinearGame, parameter_basis: np.ndarray | None, as_in_theory: bool) -> np.ndarray:
    """Return [k, m, n]: for each action, independent combinations of its n feedback numbers, padded with zeros."""
    matrices = []
    for observations in game.observations:
        rows = _remove_constant_part(game, observations)
        if parameter_basis is not None:  # large offsets can hide a row's independence from the others
            rows = max(rows, rows @ parameter_basis, key=lambda candidate: len(_find_row_basis(candidate)[0]))
        matrix = _find_row_basis(rows)[0] if as_in_theory else _make_unit_noise_readout(game, observations, rows)
        _check_multiplications(len(matrix) ** 3 * (1 + game.n_features) ** 2)
        matrices.append(matrix)
    reading_count = max(map(len, matrices))
    return np.array([np.pad(matrix, [(0, reading_count - len(matrix)), (0, 0)]) for matrix in matrices])


def _make_unit_noise_readout(game: LinearGame, observations: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return [rank, n]: one action's readout, with noise of size 1. `rows` is the varying part of `observations`."""
    if game.noise == "bernoulli":
        return 2 * _find_row_basis(rows)[0]
    if game.noise == "gaussian":
        if game.domain == "space":
            # Without noise, assume a tiny amount. The cap keeps a feature's offset from inflating it.
            nominal_sigma = min(np.abs(game.observations).max() / FLAT_PRIOR_STD, _MIN_RELATIVE_NOISE)
            sigma = np.full(len(rows), game.sigma or nominal_sigma)
        else:
            sigma = np.maximum(game.sigma, _MIN_RELATIVE_NOISE * np.abs(observations).sum(axis=1))
        weights = 1 / np.where(rows.any(axis=1), sigma, np.inf)
        return _find_row_basis(rows * weights[:, None])[0] * weights
    # The noise is that of the outcome. By Hoeffding's lemma, a reading whose range is 2 has ρ = 1.
    weights = 1 / np.where(rows.any(axis=1), np.abs(rows).max(axis=1), np.inf)
    rows = rows * weights[:, None]
    points = rows if game.noise == "coins" else _remove_constant_part(game, np.unique(rows, axis=1))
    combinations, singular_values = _find_row_basis(points)
    readout = combinations / singular_values[:, None]
    diameter = 1 if game.noise == "coins" else min(2**0.5, 2 * np.linalg.norm(readout @ points, axis=0).max())
    return 2 * readout * weights / (diameter or 1)


def _find_row_basis(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the left singular vectors of `rows` that have nonzero singular values, as rows, and those values."""
    nonzero = np.flatnonzero(rows.any(axis=1))
    left, values, _ = np.linalg.svd(rows[nonzero], full_matrices=False)
    is_kept = values > 1e-10 * values.max(initial=0)
    combinations = np.zeros((is_kept.sum(), len(rows)))
    combinations[:, nonzero] = left.T[is_kept]
    return combinations, values[is_kept]


def _compute_rho(game: LinearGame) -> float:
    """Return the sub-Gaussian constant of the raw feedback."""
    if game.noise == "categorical":
        return 2 * np.linalg.norm(game.observations, axis=1).max()
    if game.noise == "coins":
        return np.linalg.norm(game.observations, 2, axis=(1, 2)).max() / 2
    return game.sigma if game.noise == "gaussian" else 1 / 2


def _compute_max_gaps(loss: np.ndarray, domain: str) -> np.ndarray:
    """Return [k, k]: the maximum of (L_a - L_b)·θ over the simplex or the box."""
    if domain == "simplex":
        return np.array([(row - loss).max(axis=1) for row in loss])
    return np.array([(row - loss).clip(0).sum(axis=1) for row in loss])


def _check_round_cost(k: int, m: int, r: int, input_count: int, as_in_theory: bool) -> None:
    coefficient_count = r * input_count
    pairwise_cost = k * (k + m * (r + m)) if as_in_theory else 0
    _check_multiplications(coefficient_count * (m * coefficient_count + k * r + pairwise_cost) + k * m * r)


def _check_multiplications(count: int) -> None:
    advice = "Use fewer parameters or features. A game of arms is cheaper with table=False, and without theory()."
    check_limit(count, MAX_MULTIPLICATIONS, "or more multiplications in a round", advice, "IDS")
