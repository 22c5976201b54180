"""BPM-TS: Thompson sampling from a Gaussian posterior that ignores the simplex constraint."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pmjax.core.learner import Decision, Observation
from pmjax.core.padding import PaddedAxis, Padding, pad_array
from pmjax.core.pytree_dataclass import Float64Data
from pmjax.core.randomness import Now
from pmjax.core.types import HostOrDeviceArray
from pmjax.games.analysis import analyze
from pmjax.games.game import Game
from pmjax.games.linalg import compute_row_basis
from pmjax.learners.kalman import apply_measurement
from pmjax.learners.thompson.base import ThompsonSampler, ThompsonState
from pmjax.util.validation import check_limit, check_number

MAX_OPERATIONS = 2**18  # symbols × rank², approximately those of one round


class _BPMTSTables(NamedTuple):
    """In an orthonormal basis of the n directions of ν on which the signals or the losses depend."""

    basis: HostOrDeviceArray  # [n, d]
    loss: HostOrDeviceArray  # [k, n]
    rows: Float64Data  # [k, m, n]: the rows of the signal matrices, scaled to length 1
    readings: Float64Data  # [k, m]: the value of each row when its symbol is observed
    is_action: HostOrDeviceArray  # bool [k]: false for a padded action

    def pad_shapes(self, padding: Padding) -> _BPMTSTables:
        actions = padding.actions
        max_rank = min(padding.outcome_count, padding.max_signal_rank + actions.size - 1)
        directions = PaddedAxis.for_random_draws(len(self.basis), max_rank)
        return _BPMTSTables(
            basis=pad_array(self.basis, directions),
            loss=pad_array(self.loss, actions, directions),
            rows=Float64Data(pad_array(self.rows.value, actions, padding.symbol_count, directions)),
            readings=Float64Data(pad_array(self.readings.value, actions, padding.symbol_count)),
            is_action=actions.mask,
        )


class BPMTS(ThompsonSampler):
    """Treats each symbol as a Gaussian measurement of ν, and plays the best action for a draw from the posterior.

        P = I/variance and μ = 1/d at first;   M_a = S_aᵀ (S_a S_aᵀ)⁻¹
        after (a, σ):  P += M_a S_a,  Pμ += M_a e_σ;   draw ν ~ N(μ, P⁻¹) and play argmin L ν

    The draw need not be a distribution. `record="sample"` keeps its projection on the span of the signals and losses.
    Its p is a point mass that duplicates share, and an `Adaptive` adversary sees the previous round's p. It needs
    symbols × (rank of the signals and losses)² ≤ 262,144, which `full_information(6)` just meets.

    >>> BPMTS(variance=0.1)
    BPMTS(variance=0.1)

    Args:
        variance: of each entry of ν under the prior.

    Source: Vanchinathan, Bartók and Krause's algorithm, as in Heuillet's partial-monitoring-algos.
    """

    variance: float = 1.0

    is_builtin = True

    def validate(self) -> None:
        check_number("variance", self.variance, strict=True)

    def setup(self, game: Game, horizon: int) -> _BPMTSTables:
        signals = game.signal_matrix
        _check_operation_count(game.n_symbols, game.n_symbols)  # the rank is at least the number of symbols
        analysis = analyze(game)
        loss = analysis.scaled_loss - analysis.scaled_loss[analysis.pareto[0]]
        loss_directions = loss / np.maximum(np.abs(loss).max(axis=1, keepdims=True), 1)
        basis = compute_row_basis(np.vstack([np.unique(signals[signals.any(axis=2)], axis=0), loss_directions]))
        _check_operation_count(game.n_symbols, len(basis))
        inverse_lengths = np.maximum(signals.sum(axis=2), 1) ** -0.5
        rows = (signals @ basis.T) * inverse_lengths[..., None]
        is_action = np.ones(game.n_actions, bool)
        return _BPMTSTables(basis, loss @ basis.T, Float64Data(rows), Float64Data(inverse_lengths), is_action)

    def init(self, data: _BPMTSTables) -> ThompsonState:
        """Return μ and a square root of P⁻¹, in float64: one round changes them by a fraction of about 1/t.

        The increments need float64 too. In float32 they cancel under a wide prior, such as `variance=1e12`.
        """
        with jax.enable_x64(True):
            mean = jnp.float64(data.basis.mean(axis=1))
            root = jnp.eye(len(mean)) * jnp.sqrt(jnp.float64(self.variance))
        return ThompsonState.create((mean, root), data.is_action)

    def decide(self, data: _BPMTSTables, state: ThompsonState, now: Now) -> Decision:
        mean, root = (array.astype(jnp.float32) for array in state.posterior)
        sample = mean + root @ now.normal(mean.shape, stream=0)
        return state.make_decision(jnp.where(data.is_action, data.loss @ sample, jnp.inf), sample @ data.basis)

    @jax.enable_x64(True)
    def update(self, data: _BPMTSTables, state: ThompsonState, observation: Observation) -> ThompsonState:
        def add_symbol_row(symbol: Array, posterior: tuple[Array, Array]) -> tuple[Array, Array]:
            row = data.rows.value[:, symbol][observation.action]
            reading = jnp.where(symbol == observation.symbol, data.readings.value[:, symbol][observation.action], 0)
            return apply_measurement(*posterior, row, reading)[:2]

        symbol_count = data.rows.value.shape[1]
        return state._replace(posterior=lax.fori_loop(0, symbol_count, add_symbol_row, state.posterior))


def _check_operation_count(symbol_count: int, rank: int) -> None:
    quantity = "or more operations in a round (symbols × (rank of the signals and losses)²)"
    check_limit(symbol_count * rank**2, MAX_OPERATIONS, quantity, "Use BOBWGlobal or FeedExp3.", "BPMTS")
