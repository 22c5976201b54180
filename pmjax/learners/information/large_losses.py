"""IDS's treatment of losses that are far larger than all others.

An ellipsoid allows negative probabilities, so such a loss would make its action look both very good and very bad.
IDS therefore plays the game with those J entries clipped, and estimates each entry's *excess*, the clipped amount
times its outcome's probability, separately. The standard error is heteroscedasticity-consistent, so a few
observations of a rare outcome are significant.

The action's loss gets a *penalty*: the value in the excess's confidence interval that is nearest to a margin, which
shrinks as t^(-1/3). So an action whose excess is unknown is preferred only if its advantage exceeds that margin.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from pmjax.core.randomness import Now
from pmjax.core.types import ActionVector, HostOrDeviceArray, Scalar
from pmjax.learners.information.model import RegressionModel

_PENALTY_STDERRS = 1.5  # the half-width of the interval that contains the penalty
_RELATIVE_ROUNDING = 1e-6  # of an excess, relative to its width under V⁻¹
# These three are in units of the Pareto actions' mean gap.
_INITIAL_MARGIN = 4
_MAX_SURCHARGE = 100
_CHECK_BUDGET = 20  # times the square root of the exposure


class ExcessEstimate(NamedTuple):
    """The estimates of the J excesses, in units of the clipped game's losses."""

    value: Array  # [J], reduced by a bound on the prior's bias
    stderr: Array  # [J]
    influence: Array  # [k, J]: ‖M_a V⁻¹ E_j‖, by how much one reading of action a can move the estimate
    penalty: Array  # [J]
    surcharge: Array  # [J]: the additional cost of playing the action only for its information
    mean_gap: Scalar  # of the Pareto actions in the clipped game

    def penalize_model(self, model: RegressionModel) -> RegressionModel:
        """Return `model` with each penalty added to its action's loss."""
        assert model.large_losses is not None and model.max_gaps is not None
        penalties = self.penalty @ model.large_losses.actions
        return model._replace(
            center_losses=model.center_losses + penalties, max_gaps=model.max_gaps + (penalties[:, None] - penalties)
        )


class LargeLossMonitor(NamedTuple):
    """The state for the excesses, beside a least-squares estimate of N coefficients.

    In the methods, `estimate` is the `ConfidenceEllipsoid` of the clipped game.
    """

    residual_gram: HostOrDeviceArray  # [N, N]: Σ_t g_t g_tᵀ, where g_t is the round's rows weighted by their residuals
    exposure: (
        HostOrDeviceArray  # the rounds in which an action with an undecided excess was played or could have been best
    )
    check_cost: HostOrDeviceArray  # the regret that was spent on estimating an excess, in mean gaps

    @classmethod
    def create(cls, size: int) -> Self:
        return cls(jnp.zeros((size, size)), jnp.zeros(()), jnp.zeros(()))

    def add_residuals(self, rows: Array, residuals: Array) -> LargeLossMonitor:
        score = residuals @ rows
        return self._replace(residual_gram=self.residual_gram + score[:, None] * score)

    def estimate_excess(self, estimate: Any, full_root: Array, now: Now) -> ExcessEstimate:
        """Return this round's excesses. `full_root` [N, N] is the square root of V⁻¹ for all coefficients."""
        model = estimate.model
        gradients = model.large_losses.gradients
        whitened = gradients @ estimate.root
        directions = whitened @ full_root.T  # V⁻¹ E_j
        stderr = jnp.sqrt(jnp.maximum(((directions @ self.residual_gram) * directions).sum(axis=1), 0))
        prior_bias = jnp.linalg.norm(directions, axis=1) * model.norm_bound / model.prior_std**2
        rounding = _RELATIVE_ROUNDING * jnp.linalg.norm(whitened, axis=1)
        value = model.large_losses.center_values + gradients @ estimate.mean - prior_bias - rounding
        influence = jnp.linalg.norm(model.rows @ (estimate.root @ whitened.T), axis=1)

        gaps = estimate.losses - jnp.where(model.is_pareto, estimate.losses, jnp.inf).min()
        mean_gap = jnp.where(model.is_pareto, gaps, 0).sum() / model.is_pareto.sum()
        lower = jnp.maximum(value - _PENALTY_STDERRS * stderr, 0)
        upper = jnp.maximum(value, 0) + _PENALTY_STDERRS * stderr
        penalty = jnp.clip(_INITIAL_MARGIN * mean_gap / jnp.cbrt(now.t + 1.0), lower, upper)
        surcharge = jnp.minimum(upper - penalty, _MAX_SURCHARGE * mean_gap)
        return ExcessEstimate(value, stderr, influence, penalty, surcharge, mean_gap)

    def schedule_check(
        self, estimate: Any, excess: ExcessEstimate, p: ActionVector, radius: Scalar
    ) -> tuple[LargeLossMonitor, ActionVector]:
        """Return the new state and `p` or, while an excess is undecided and the budget allows, an informative action.

        `p` is the distribution that IDS chose, and `radius` the confidence radius in standard errors.
        """
        owners = estimate.model.large_losses.actions
        penalized_losses = estimate.losses + excess.penalty @ owners
        pareto_losses = jnp.where(estimate.is_pareto, penalized_losses, jnp.inf)
        # The excess at which each entry's action ties with the best other action.
        break_even = jnp.where(owners > 0, jnp.inf, pareto_losses).min(axis=1) - owners @ estimate.losses
        # Bernstein's interval, whose last term covers an outcome that is too rare to have been observed.
        lower = jnp.maximum(excess.value - radius * excess.stderr, 0)
        upper = jnp.maximum(excess.value, 0) + radius * excess.stderr + radius**2 * excess.influence.max(axis=0)
        is_undecided = (lower <= jnp.maximum(break_even, 0)) & (upper > jnp.abs(break_even))
        exposure = self.exposure + jnp.where(is_undecided, jnp.where(lower < break_even, 1, owners @ p), 0).max()
        is_check = is_undecided.any() & (self.check_cost < _CHECK_BUDGET * jnp.sqrt(exposure))

        information = jnp.where(is_undecided, excess.influence**2, 0).sum(axis=1)
        gaps = jnp.maximum(penalized_losses - pareto_losses.min(), 0)
        costs = jnp.maximum(gaps / jnp.maximum(excess.mean_gap, _RELATIVE_ROUNDING), 1 / 2)
        is_chosen = jnp.arange(len(p)) == (information / costs).argmax()
        check_cost = self.check_cost + jnp.where(is_check & is_chosen, jnp.minimum(costs, _MAX_SURCHARGE), 0).sum()
        return self._replace(exposure=exposure, check_cost=check_cost), jnp.where(is_check, is_chosen, p)
