"""Estimation to decisions (E2D) for contextual partial monitoring."""

from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve

from pmjax.core.learner import Decision, Learner, Observation
from pmjax.core.padding import Padding, pad_array
from pmjax.core.pytree_dataclass import Float64Data
from pmjax.core.randomness import Now
from pmjax.core.types import HostOrDeviceArray
from pmjax.core.wrappers import player_for
from pmjax.games.analysis import analyze
from pmjax.games.game import Game
from pmjax.games.linalg import compute_row_basis
from pmjax.learners.confidence.neighbor_graph import SIZE_LIMIT_ADVICE, NeighborGraph
from pmjax.learners.confidence.regression import Forecast, RidgeModel, RidgeState
from pmjax.util.validation import check_limit, check_number

MAX_DIRECTIONS = 64

_PRIOR_PRECISION = 1e-3  # around the uniform distribution; it makes the pooled estimate unique


class _E2DTables(NamedTuple):
    """For A informative actions. ν is the uniform distribution plus a vector in the r observable directions."""

    regression: RidgeModel
    uniform_probabilities: HostOrDeviceArray  # [A, m]: of the symbols, under the uniform distribution
    signals: HostOrDeviceArray  # [A, m, r]
    grams: HostOrDeviceArray  # [A, r, r]
    uniform_losses: HostOrDeviceArray  # [k]
    loss_gradients: HostOrDeviceArray  # [k, r]
    is_pareto: HostOrDeviceArray  # bool [k]
    is_in_neighborhood: HostOrDeviceArray  # bool [k]: whether the action is in some N_ij
    is_local: HostOrDeviceArray  # bool
    is_action: HostOrDeviceArray  # bool [k]: false for a padded action

    def pad_shapes(self, padding: Padding) -> Self:
        actions = padding.actions
        regressions = self.regression.get_regression_axis(padding)
        direction_count = padding.max_signal_rank - 1
        return self._replace(
            regression=self.regression.pad_shapes(padding),
            uniform_probabilities=pad_array(self.uniform_probabilities, regressions, padding.symbol_count),
            signals=pad_array(self.signals, regressions, padding.symbol_count, direction_count),
            grams=pad_array(self.grams, regressions, direction_count, direction_count),
            uniform_losses=pad_array(self.uniform_losses, actions),
            loss_gradients=pad_array(self.loss_gradients, actions, direction_count),
            is_pareto=pad_array(self.is_pareto, actions),
            is_in_neighborhood=pad_array(self.is_in_neighborhood, actions),
            is_action=actions.mask,
        )

    def estimate_losses(self, forecast: Forecast) -> HostOrDeviceArray:
        """Return the losses [k] under the ν that minimises Σ_a ‖f_a - S_a ν‖²/(xᵀ P_a x)."""
        precisions = 1 / forecast.variances
        gram = jnp.tensordot(precisions, self.grams, 1) + _PRIOR_PRECISION * jnp.eye(self.grams.shape[1])
        residuals = forecast.symbol_probabilities - self.uniform_probabilities
        moments = jnp.tensordot(precisions[:, None] * residuals, self.signals)
        return self.uniform_losses + self.loss_gradients @ cho_solve((jnp.linalg.cholesky(gram), True), moments)


class E2DPMSide(Learner):
    """E2D.PMSide: estimates the outcome distribution ν(x) at the context, and usually plays its best action i.

    With Δ the estimated gaps, capped at 1 in units of `analyze(game).scale`, and s = t/(D + 1) with t counted from 1,
    each other action a has the probability

        local games:    1/(n + κ sqrt(k s) Δ_a), among the n actions that are Pareto or in some N_ij
        global games:   min(1, ε (k/s)^(1/3))/k

    The estimate is the ν that best fits `CBPside`'s forecasts f_a, with weights 1/xᵀ P_a x. It plays only
    `analyze(game).needed`. The feedback may observe at most 64 directions of ν.

    >>> import pmjax as pm
    >>> game = pm.games.label_efficient()
    >>> environment = pm.Contextual([2.0, -1.0])
    >>> with_contexts = pm.simulate(game, E2DPMSide(), environment, horizon=2000, seeds=8)
    >>> without_contexts = pm.simulate(game, pm.CBP(), environment, horizon=2000, seeds=8)
    >>> bool(with_contexts.mean[-1] < 0.3 * without_contexts.mean[-1])
    True

    Args:
        kappa: κ, at least 0. Larger values explore less.
        epsilon: ε, at least 0. Larger values explore more.
        ridge: λ of the regressions, from 1e-12 to 1e12.

    Source: Balagopalan, Qin, Zhang and Jun (preprint), and their code's inverse gap weighting. The powers of t are
    theirs. The estimate and the constants are this library's, and come with no proof.
    """

    kappa: float = 4.0
    epsilon: float = 0.4
    ridge: float = 0.05

    is_builtin = True
    contextual: ClassVar[bool] = True

    @classmethod
    def get_snake_case_name(cls) -> str:
        return super().get_snake_case_name().replace("e2_dpm", "e2d_pm")

    def validate(self) -> None:
        check_number("kappa", self.kappa)
        check_number("epsilon", self.epsilon)
        check_number("ridge", self.ridge, 1e-12, 1e12)

    def for_game(self, game: Game) -> Learner:
        return player_for(self, game)

    def setup(self, game: Game, horizon: int) -> Float64Data:
        name = type(self).__name__
        analysis = analyze(game)
        regression = RidgeModel.from_game(game, True, name)
        graph = NeighborGraph.from_game(game)
        signal_matrix = game.signal_matrix[regression.actions]
        uniform_probabilities = signal_matrix.mean(axis=2)
        basis = compute_row_basis((signal_matrix - uniform_probabilities[..., None])[uniform_probabilities > 0]).T
        quantity = "observable directions in the outcome distribution"
        check_limit(basis.shape[1], MAX_DIRECTIONS, quantity, SIZE_LIMIT_ADVICE, name)
        signals = signal_matrix @ basis
        tables = _E2DTables(
            regression=regression,
            uniform_probabilities=uniform_probabilities,
            signals=signals,
            grams=signals.mT @ signals,
            uniform_losses=analysis.scaled_loss.mean(axis=1),
            loss_gradients=analysis.scaled_loss @ basis,
            is_pareto=graph.members.any(axis=0),
            is_in_neighborhood=graph.neighborhoods.any(axis=0),
            is_local=np.array(analysis.game_class == "local"),
            is_action=np.ones(game.n_actions, bool),
        )
        return Float64Data(tables)

    @jax.enable_x64(True)
    def init(self, data: Float64Data) -> RidgeState:
        return data.value.regression.create_state(1 / self.ridge, True)

    def decide(self, data: Float64Data, state: RidgeState, now: Now) -> Decision:
        tables: _E2DTables = data.value
        action_count = jnp.sum(tables.is_action, dtype=jnp.float32)
        with jax.enable_x64(True):
            state, forecast = state.compute_forecast(now)
            losses = tables.estimate_losses(forecast)
            pareto_losses = jnp.where(tables.is_pareto, losses, jnp.inf)
            is_best = jnp.arange(len(losses)) == (pareto_losses <= pareto_losses.min() + 1e-9).argmax()
            gaps = jnp.clip(losses - pareto_losses.min(), 0, 1).astype(jnp.float32)
        rounds_per_feature = (now.t + 1.0) / state.roots.shape[1]
        gap_weight = self.kappa * jnp.sqrt(action_count * rounds_per_feature)
        local_p = jnp.where(tables.is_in_neighborhood, 1 / (tables.is_in_neighborhood.sum() + gap_weight * gaps), 0)
        global_p = jnp.minimum(1, self.epsilon * jnp.cbrt(action_count / rounds_per_feature)) / action_count
        exploration = jnp.where(tables.is_action & ~is_best, jnp.where(tables.is_local, local_p, global_p), 0)
        return Decision(jnp.where(is_best, 1 - exploration.sum(), exploration), (state, forecast))

    @jax.enable_x64(True)
    def update(self, data: Float64Data, state: tuple[RidgeState, Forecast], observation: Observation) -> RidgeState:
        return data.value.regression.update_state(*state, observation, self.init(data))
