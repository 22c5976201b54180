"""Information-directed sampling."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.learner import Decision, Learner, Observation
from pmjax.core.pytree_dataclass import Float64Data
from pmjax.core.randomness import Now
from pmjax.core.types import ActionVector, Index, Scalar
from pmjax.core.wrappers import player_for
from pmjax.games.base import AnyGame
from pmjax.learners.information.arm_means import ArmMeansState, ConfidenceIntervals, GraphModel
from pmjax.learners.information.least_squares import ConfidenceEllipsoid, LeastSquaresState
from pmjax.learners.information.model import make_regression_model
from pmjax.util.errors import InputError
from pmjax.util.validation import check_boolean, check_number

_TIE_TOLERANCES = {"float32": 1e-6, "float64": 1e-11}  # relative; a tie goes to the first action
_MAX_RELATIVE_LAG = 1e30  # in units of the leader's gap, so that it is finite in float32


class IDS(Learner):
    """Estimates θ by least squares, and mixes two actions so as to minimise (expected gap)²/(expected information).

    With i the Pareto action of least estimated loss, and b the one that could beat it by the most:

        δ = max_b (L_i - L_b)·θ̂ + √β ‖L_i - L_b‖ under V⁻¹,   β = 2 c log(t + 2)
        gap Δ_a = δ + (L_a - L_i)·θ̂,   information I_a = ‖M_a V⁻¹ (L_i - L_b)‖²

    It mixes i with one other action. It is for stochastic outcomes in any observable table or linear game. With
    contexts, θ or ν is taken to be a constant plus a linear function of the context. `record` can keep "gaps" and
    "information", each in arbitrary units. Contexts are normalised online, and a few losses that are far larger than
    all others are clipped and estimated separately. About 20 √t mean gaps of regret may go to estimating such a loss.
    An outcome that is too rare for that budget is not detected.

    The prior is as wide as the domain, and flat in space and with contexts. With k actions that show m numbers each, r
    observed directions of θ and N = r (1 + D) coefficients for D features, a round takes about N (m N + k r)
    multiplications, and `theory` adds k N (k + m (r + m)). A game that needs more than 2²² is rejected. A feedback
    graph without contexts takes about k. The estimate and a square root of V⁻¹ are float64.

    >>> import pmjax as pm
    >>> result = pm.simulate(pm.games.linear_bandit(), IDS(), pm.Linear([0.5, -0.5]), horizon=1000, seeds=8)
    >>> result.action_counts.argmax(axis=1).tolist()
    [2, 2, 2, 2, 2, 2, 2, 2]

    Args:
        c: multiplies β. Below 1, the median run has less regret and the worst run far more.
        beta: a fixed β in place of the growing one. Some runs then never leave a wrong action.
        as_in_theory, rho, norm: see `theory`.

    Source: Kirschner, Lattimore and Krause (JMLR 2023), with the gaps of their equation 24 and information directed as
    in their §5.2. The default β, prior and choice of b are this library's, and carry no guarantee.
    """

    c: float = 1.0
    beta: float | None = None
    as_in_theory: bool = False
    rho: float | None = None
    norm: float | None = None

    is_builtin = True

    @classmethod
    def theory(cls, rho: float | None = None, norm: float | None = None) -> Self:
        """Return the paper's Algorithm 2, with δ = 1/t², on raw contexts. θ̂ and the ellipsoid may leave the domain.

            √β = ρ sqrt(log det(V/λ) + 4 log t) + √λ B,   λ = max_a ‖M_a‖²
            Δ_a = max_b (L_a - L_b)·θ̂ + √β ‖L_a - L_b‖ under V⁻¹,   I_a = log det(I + M_a V⁻¹ M_aᵀ)/2

        The bounds assume ‖θ - centre‖ ≤ B and one θ in all rounds. Without the paper's projection on the domain the
        confidence set stays valid, but in a box, a simplex or a finite game the proof of √T for local games may not
        apply. It clips no loss.

        >>> IDS.theory(norm=3)
        IDS(as_in_theory=True, norm=3)

        Args:
            rho: the noise is ρ-sub-Gaussian. By default what the game's noise ensures, and the paper's 2 in a table.
            norm: B, a bound on θ's distance from the domain's centre. By default the domain's radius, or 1 in space;
                times sqrt(1 + D) with contexts.
        """
        return cls(as_in_theory=True, rho=rho, norm=norm)

    def validate(self) -> None:
        check_number("c", self.c, strict=True)
        check_boolean("as_in_theory", self.as_in_theory)
        for name in "beta", "rho", "norm":
            value = getattr(self, name)
            check_number(name, value, allowed_values=(None,))
            if value is not None and name != "beta" and not self.as_in_theory:
                raise InputError(f"{name} applies only with as_in_theory=True. Use IDS.theory({name}=...).")

    @classmethod
    def plays(cls, game: AnyGame) -> bool:
        return True

    def for_game(self, game: AnyGame) -> Learner:
        return player_for(self, game, "useful" if game.is_finite and not self.as_in_theory else "all")

    def setup(self, game: Any, horizon: int) -> Float64Data:
        is_graph = game.arms is game and game.adjacency is not None
        if is_graph and not (game.n_features or self.as_in_theory):
            arms = np.arange(game.n_actions, dtype=np.int32)
            return Float64Data(GraphModel(arms, None if game.is_bandit else game.adjacency))
        return Float64Data(make_regression_model(game, self.as_in_theory))

    @jax.enable_x64(True)
    def init(self, data: Float64Data) -> LeastSquaresState | ArmMeansState:
        if isinstance(data.value, GraphModel):
            return ArmMeansState.create(data.value)
        return LeastSquaresState.create(data.value, normalizes_contexts=not self.as_in_theory)

    def _compute_radius(self, estimate: Any, state: Any, now: Now) -> Scalar:
        """Return √β."""
        dtype = jnp.float64 if self.as_in_theory else jnp.float32
        t = now.t.astype(dtype) + 1
        if self.beta is not None:
            radius = jnp.sqrt(dtype(self.beta))
        elif self.as_in_theory:
            rho = estimate.model.rho if self.rho is None else self.rho
            norm_bound = estimate.model.norm_bound if self.norm is None else self.norm
            radius = rho * jnp.sqrt(state.log_det + 4 * jnp.log(t)) + norm_bound / estimate.model.prior_std
        else:
            radius = jnp.sqrt(2 * jnp.log(t + 1)) + dtype(estimate.prior_bias)
        return radius * jnp.sqrt(dtype(self.c))

    @jax.enable_x64(True)
    def decide(self, data: Float64Data, state: Any, now: Now) -> Decision:
        model = data.value
        if now.context is not None:
            state = state.observe_context(now)
        estimate = state.compute_confidence_set(model, now)
        radius = self._compute_radius(estimate, state, now)
        if self.as_in_theory:
            p, gaps, information = _mix_best_pair(estimate, radius)
        elif isinstance(model, GraphModel) or model.large_losses is None:
            p, gaps, information = _mix_with_leader(estimate, radius)
        else:
            excess = state.monitor.estimate_excess(estimate, state.root, now)
            penalized = estimate._replace(model=excess.penalize_model(model))
            p, gaps, information = _mix_with_leader(penalized, radius, excess.surcharge @ model.large_losses.actions)
            monitor, p = state.monitor.schedule_check(estimate, excess, p, radius)
            state = state._replace(monitor=monitor)
        report = {"gaps": gaps.astype(jnp.float32), "information": information.astype(jnp.float32)}
        return Decision(p.astype(jnp.float32), state, report)

    @jax.enable_x64(True)
    def update(self, data: Float64Data, state: Any, observation: Observation) -> LeastSquaresState | ArmMeansState:
        updated = state.add_observation(data.value, observation)
        if isinstance(state, LeastSquaresState) and not self.as_in_theory:
            return updated._replace(log_det=state.log_det)  # only the radius of `theory` reads it
        return updated


def _mix_with_leader(
    estimate: ConfidenceEllipsoid | ConfidenceIntervals, radius: Scalar, surcharges: ActionVector | None = None
) -> tuple[ActionVector, ActionVector, ActionVector]:
    """Return the best mixture of the estimated best action with one other, the gaps and the directed information.

    `surcharges` are added to the gaps of the other actions, but do not affect which action is estimated to be best.

    Differences of losses and products with V⁻¹ cancel, so they are float64. The choice among the results is float32.
    """
    losses = estimate.losses
    actions = jnp.arange(len(losses))
    leader, min_loss = _find_first_minimum(jnp.where(estimate.is_pareto, losses, jnp.inf), min_magnitude=1)
    is_leader = actions == leader
    max_advantages = estimate.get_max_gaps(leader).astype(jnp.float32)
    lags = jnp.maximum(jnp.float32(losses - min_loss), jnp.maximum(-max_advantages, 0))
    lags = jnp.where(lags > _TIE_TOLERANCES["float64"] * (1 + jnp.abs(jnp.float32(min_loss))), lags, 0)
    optimistic_advantages = jnp.minimum(radius * estimate.compute_widths(leader) - lags, max_advantages)
    challenger, negative_gap = _find_first_minimum(
        jnp.where(estimate.is_pareto & ~is_leader, -optimistic_advantages, 0)
    )
    leader_gap = -negative_gap
    information = estimate.compute_directed_information(leader, challenger)
    if surcharges is not None:
        lags += jnp.where(is_leader, 0, jnp.float32(surcharges))

    # The best mixture does not depend on the units of the gaps or of the information, so both are scaled to float32.
    relative_lags = jnp.minimum(lags / jnp.where(leader_gap > 0, leader_gap, 1), _MAX_RELATIVE_LAG)
    relative_information = jnp.float32(information * (1 / (information.sum() + np.finfo(information.dtype).tiny)))
    leader_information = jnp.where(is_leader, relative_information, 0).sum()
    shares, ratios = _minimize_information_ratio(1, relative_lags, leader_information, relative_information)
    is_chosen = actions == _find_first_minimum(ratios)[0]
    share = jnp.where(is_chosen & (leader_gap > 0), shares, 0).sum()
    return is_leader * (1 - share) + is_chosen * share, leader_gap + lags, information


def _mix_best_pair(estimate: ConfidenceEllipsoid, radius: Scalar) -> tuple[ActionVector, ActionVector, ActionVector]:
    """Return the best mixture of any two actions, the gaps and the information gain."""
    losses = estimate.losses
    information = estimate.compute_information_gain()
    optimistic_gaps = losses[:, None] - losses + radius * estimate.compute_pairwise_widths()
    gaps = jnp.where(estimate.is_pareto, optimistic_gaps, 0).max(axis=1).clip(0)
    extra_gaps = gaps - gaps[:, None]
    shares, ratios = _minimize_information_ratio(gaps[:, None], extra_gaps, information[:, None], information)
    ratios = jnp.where(gaps[:, None] > 0, jnp.where(extra_gaps >= 0, ratios, jnp.inf), 0)
    is_chosen = jnp.arange(ratios.size).reshape(ratios.shape) == _find_first_minimum(ratios.ravel())[0]
    shares = jnp.where(gaps[:, None] > 0, shares, 0)
    return (is_chosen * (1 - shares)).sum(axis=1) + (is_chosen * shares).sum(axis=0), gaps, information


def _minimize_information_ratio(
    gap: Array | float, extra_gap: Array, information: Array, other_information: Array
) -> tuple[Array, Array]:
    """Return the share s in [0, 1] of a second action that minimises the information ratio, and that ratio.

    The ratio is (gap + s · extra_gap)²/(information + s · (other_information - information)). Arguments broadcast.
    """
    gain = other_information - information
    denominator = extra_gap * gain
    stationary_share = (gap * gain - 2 * information * extra_gap) / jnp.where(denominator > 0, denominator, 1)
    share = jnp.where(denominator > 0, jnp.clip(stationary_share, 0, 1), 1)
    share = jnp.where(gain > _TIE_TOLERANCES[gain.dtype.name] * other_information, share, 0)
    mixed_information = information + share * gain
    ratio = (gap + share * extra_gap) ** 2 / jnp.where(mixed_information > 0, mixed_information, 1)
    return share, jnp.where(mixed_information > 0, ratio, jnp.inf)


def _find_first_minimum(values: Array, min_magnitude: float = 0) -> tuple[Index, Scalar]:
    """Return the first index that ties with the minimum, and the minimum. `min_magnitude` widens the tie tolerance."""
    minimum = values.min()
    is_tied = values <= minimum + _TIE_TOLERANCES[values.dtype.name] * (min_magnitude + jnp.abs(minimum))
    return jnp.where(is_tied, jnp.arange(len(values), dtype=jnp.int32), len(values) - 1).min(), minimum
