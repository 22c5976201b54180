"""TSPM: Thompson sampling from the posterior of the outcome distribution."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.learner import Decision, Observation
from pmjax.core.padding import Padding, pad_array
from pmjax.core.pytree_dataclass import static
from pmjax.core.randomness import Now
from pmjax.core.types import HostOrDeviceArray, Report
from pmjax.games.analysis import analyze
from pmjax.games.game import Game
from pmjax.learners.thompson.base import ThompsonSampler, ThompsonState
from pmjax.learners.thompson.density import LogDensity, Ridges
from pmjax.learners.thompson.sampler import PosteriorSampler
from pmjax.util.validation import check_boolean, check_limit, check_number, validate_integer

MAX_OUTCOMES = 32
MAX_RIDGES = 256

# While rejection sampling keeps failing, only 4 rounds in 64 get the full number of attempts.
_RETRY_PERIOD = 64
_FULL_ATTEMPT_ROUNDS = 4
_REDUCED_ATTEMPTS = 8


class _TSPMTables(NamedTuple):
    loss: HostOrDeviceArray  # [k, d]
    ridges: Ridges
    side_indices: (
        HostOrDeviceArray  # int [k, m]: each symbol's index among the 2R sides, or -1 if it carries no information
    )
    action_sides: HostOrDeviceArray  # int [k, 2, R]: 1 at the sides that are the action's symbols
    is_action: HostOrDeviceArray  # bool [k]: false for a padded action

    def pad_shapes(self, padding: Padding) -> _TSPMTables:
        """Return the padded tables. A padded ridge repeats the first one, and has no term in the density."""
        actions = padding.actions
        d = padding.outcome_count
        ridge_count = min(2 ** (d - 1) - 1, d + actions.size * padding.symbol_count)
        sides, is_singleton = self.ridges
        side_numbers, ridge_indices = np.divmod(self.side_indices, sides.shape[1])
        side_indices = np.where(self.side_indices >= 0, side_numbers * ridge_count + ridge_indices, -1)
        return _TSPMTables(
            loss=pad_array(self.loss, actions),
            ridges=Ridges(pad_array(sides, 2, ridge_count, fill=sides[:, :1]), pad_array(is_singleton, 2, ridge_count)),
            side_indices=pad_array(side_indices, actions, padding.symbol_count, fill=-1),
            action_sides=pad_array(self.action_sides, actions, 2, ridge_count),
            is_action=actions.mask,
        )


class _TSPMPosterior(NamedTuple):
    is_unplayed: Array  # bool [k]
    side_counts: Array  # int [2, R]: how often each side was observed
    trial_counts: Array  # int [2, R]: how often it could have been observed
    center: Array  # [d]
    sample: Array  # [d]
    inexact_streak: Array  # inexact rounds since the last exact one
    inexact_rounds: Array


class TSPM(ThompsonSampler):
    """Plays each needed action once, and then the best action for a draw of ν from its posterior on the simplex.

        exact:      density ∝ exp(-precision ‖ν‖²/2 - Σ_a n_a KL(f_a ‖ S_a ν))
        Gaussian:   density ∝ exp(-precision ‖ν‖²/2 - Σ_a n_a ‖f_a - S_a ν‖²/2)

    n_a is action a's count and f_a its symbols' frequencies. After its first rounds it plays only Pareto actions, so
    its regret is linear in a game that needs a dominated or degenerate one. `record="sample"` keeps ν. Its p is a
    point mass that duplicates share, and an `Adaptive` adversary sees the previous round's p.

    ν is drawn by rejection sampling from a bound of tangents to the log-density, whose cost does not grow with the
    number of rounds. The paper's Gaussian proposal would rarely fall in the simplex when ν is near its boundary or not
    identified. The limits are 32 outcomes, and 256 distinct subsets of outcomes that a symbol or one outcome defines.

    >>> TSPM(), TSPM(gaussian=True)
    (TSPM(), TSPM(gaussian=True))

    Args:
        gaussian: TSPM-Gaussian, the paper's R = 0, in place of its R = 1.
        precision: the prior's, λ.
        attempts: the approximate limit on proposals per round. If all fail, ν comes from a Markov chain that has the
            posterior as its stationary distribution, and the round counts in `Result.totals["inexact_rounds"]`.
            That occurs from about 16 outcomes on.

    Source: Tsuchiya, Honda and Sugiyama's algorithm (2020), as in Heuillet's partial-monitoring-algos. The two
    densities are theirs; the proposal that samples them is this library's.
    """

    gaussian: bool = False
    precision: float = 0.001
    attempts: int = static(default=4096)

    is_builtin = True

    def normalize_fields(self) -> dict[str, Any]:
        return {"attempts": validate_integer("attempts", self.attempts, 0, 2**24)}

    def validate(self) -> None:
        check_boolean("gaussian", self.gaussian)
        check_number("precision", self.precision)

    def setup(self, game: Game, horizon: int) -> _TSPMTables:
        advice = "Use BPMTS or BOBW."
        check_limit(game.n_outcomes, MAX_OUTCOMES, "outcomes", advice, "TSPM")
        ridges = Ridges.from_sets(np.concatenate(game.signal_matrix))
        quantity = "ways in which a symbol or an outcome splits the outcomes"
        check_limit(ridges.sides.shape[1], MAX_RIDGES, quantity, advice, "TSPM")
        is_side = (game.signal_matrix[:, :, None] == np.concatenate(ridges.sides)).all(axis=3)
        side_indices = np.where(is_side.any(axis=2), is_side.argmax(axis=2), -1)
        action_sides = is_side.sum(axis=1).reshape(game.n_actions, 2, -1)
        is_action = np.ones(game.n_actions, bool)
        return _TSPMTables(analyze(game).scaled_loss, ridges, side_indices, action_sides, is_action)

    def init(self, data: _TSPMTables) -> ThompsonState:
        outcome_count = data.loss.shape[1]
        counts = jnp.zeros(data.action_sides.shape[1:], jnp.int32)
        uniform = jnp.full(outcome_count, 1 / outcome_count, jnp.float32)
        zero = jnp.int32(0)
        posterior = _TSPMPosterior(jnp.asarray(data.is_action), counts, counts, uniform, uniform, zero, zero)
        return ThompsonState.create(posterior, data.is_action)

    def _make_density(self, data: _TSPMTables, posterior: _TSPMPosterior) -> LogDensity:
        counts = posterior.side_counts.astype(jnp.float32)
        prior_precision = self.precision * jnp.asarray(data.ridges.is_singleton)
        zeros = jnp.zeros(counts.shape)
        if self.gaussian:
            return LogDensity(
                log_weight=zeros, linear_weight=counts, precision=prior_precision + posterior.trial_counts
            )
        return LogDensity(log_weight=counts, linear_weight=zeros, precision=prior_precision)

    def decide(self, data: _TSPMTables, state: ThompsonState, now: Now) -> Decision:
        posterior = state.posterior
        is_initial_round = now.t < data.is_action.sum()
        sampler = PosteriorSampler.create(data.ridges, self._make_density(data, posterior), posterior.center)
        has_full_attempts = (posterior.inexact_streak % _RETRY_PERIOD < _FULL_ATTEMPT_ROUNDS) & ~is_initial_round
        attempts = jnp.where(has_full_attempts, self.attempts, min(self.attempts, _REDUCED_ATTEMPTS))
        sample, is_exact = sampler.draw_sample(now, attempts, posterior.sample)
        is_inexact = ~is_exact & ~is_initial_round
        posterior = posterior._replace(
            center=sampler.center,
            sample=sample,
            inexact_streak=(posterior.inexact_streak + 1) * is_inexact,
            inexact_rounds=posterior.inexact_rounds + is_inexact,
        )
        losses = jnp.where(is_initial_round, ~posterior.is_unplayed, data.loss @ sample)
        return state._replace(posterior=posterior).make_decision(jnp.where(data.is_action, losses, jnp.inf), sample)

    def update(self, data: _TSPMTables, state: ThompsonState, observation: Observation) -> ThompsonState:
        posterior = state.posterior
        side_index = data.side_indices[observation.action, observation.symbol]
        is_observed = jnp.arange(posterior.side_counts.size).reshape(2, -1) == side_index
        posterior = posterior._replace(
            is_unplayed=posterior.is_unplayed & (jnp.arange(len(data.loss)) != observation.action),
            side_counts=posterior.side_counts + is_observed,
        )
        if self.gaussian:
            posterior = posterior._replace(trial_counts=posterior.trial_counts + data.action_sides[observation.action])
        return state._replace(posterior=posterior)

    def totals(self, data: _TSPMTables, state: ThompsonState) -> Report:
        return {"inexact_rounds": state.posterior.inexact_rounds}
