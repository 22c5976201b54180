"""The replacement of an outcome by a target, and its cost, in a finite and in a linear game.

Costs are in units of `Rules.scale`.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.environment import Turn
from pmjax.core.linear_rules import LinearRules, VectorOutcome
from pmjax.core.randomness import Now, sample_integer_below, to_integer_weights
from pmjax.core.rules import FiniteRules, Outcome, Rules
from pmjax.core.types import BoolScalar, Index, OutcomeVector, Scalar
from pmjax.environments.distribution import OutcomeDistribution

_COST_SAMPLE_COUNT = 4096  # to estimate the mean cost of outcomes with independent Bernoulli entries
_TIE_TOLERANCE = 1e-9


class TableAttack(NamedTuple):
    """The replacement of an outcome from `clean` by the outcome `target`. `costs` has an entry for each outcome."""

    clean: OutcomeDistribution
    target: Index
    costs: OutcomeVector

    @classmethod
    def from_distribution(cls, clean: OutcomeDistribution, target: int | None, rules: Rules) -> Self:
        index = _find_worst_outcome(clean, rules) if target is None else jnp.asarray(target)
        return cls(clean, index, jnp.abs(rules.loss[:, index, None] - rules.loss).max(axis=0) / rules.scale)

    def compute_mean_cost(self, rules: Rules) -> Scalar:
        return (self.costs * self.clean.mean).sum()

    def compute_max_cost(self, rules: Rules) -> Scalar:
        return jnp.where(self.clean.mean > 0, self.costs, 0).max()

    def make_target_outcome(self, rules: Rules) -> Outcome:
        return rules.replay_outcome(self.target)

    def sample_replacement(self, turn: Turn, clean_outcome: Outcome, rate: Scalar) -> BoolScalar:
        """Return True with probability `rate`, from the bits that sampled `clean_outcome`.

        The first part of that outcome's interval of the distribution function is replaced.
        """
        weights = to_integer_weights(self.clean.mean)
        kept_weights = jnp.minimum(to_integer_weights(self.clean.mean * (1 - rate)), weights)
        return sample_integer_below(turn.bits, weights.sum()) < (jnp.cumsum(weights) - kept_weights)[clean_outcome.x]

    def replace_outcome(self, rules: Rules, clean_outcome: Outcome, is_replaced: BoolScalar) -> tuple[Outcome, Scalar]:
        """Return the outcome with `x` replaced if `is_replaced`, and the cost of that replacement in either case."""
        return clean_outcome._replace(x=jnp.where(is_replaced, self.target, clean_outcome.x)), self.costs[
            clean_outcome.x
        ]


class VectorAttack(NamedTuple):
    """The replacement of the mean of `clean` by `target`. The methods are those of `TableAttack`."""

    clean: OutcomeDistribution
    target: VectorOutcome

    @classmethod
    def from_distribution(
        cls, clean: OutcomeDistribution, target: int | tuple[float, ...] | None, rules: LinearRules
    ) -> Self:
        if target is None:
            mean = _find_worst_vector(clean, rules)
        else:
            mean = jnp.asarray(np.eye(rules.n_outcomes)[target] if isinstance(target, int) else target)
        return cls(clean, rules.make_vector(mean, rules.compute_residual(mean)))

    def _compute_categorical_costs(self, rules: Rules) -> Array:
        return jnp.abs((rules.loss @ self.target.mean)[:, None] - rules.loss).max(axis=0) / rules.scale

    def compute_mean_cost(self, rules: Any) -> Scalar:
        if rules.noise == "categorical":
            return self._compute_categorical_costs(rules) @ self.clean.mean
        if rules.noise != "coins":
            return rules.compute_replacement_cost(self.clean.mean, self.target.mean)

        def sample_cost(t: Index) -> Scalar:
            coins = Now(t, jnp.int32(0), jnp.zeros(2, jnp.uint32))
            return rules.compute_replacement_cost(
                VectorOutcome(self.clean.mean, coins).sample_entries(),
                VectorOutcome(self.target.mean, coins).sample_entries(),
            )

        return jax.vmap(sample_cost)(jnp.arange(_COST_SAMPLE_COUNT)).mean()

    def compute_max_cost(self, rules: Any) -> Scalar:
        if rules.noise == "categorical":
            return jnp.where(self.clean.mean > 0, self._compute_categorical_costs(rules), 0).max()
        if rules.noise != "coins":
            return rules.compute_replacement_cost(self.clean.mean, self.target.mean)
        # Both outcomes use the same uniform variates, so an entry can only flip towards the target's mean.
        changes = jnp.sign(self.target.mean - self.clean.mean) * rules.loss / rules.scale
        return jnp.maximum(jnp.maximum(changes, 0).sum(axis=1), jnp.maximum(-changes, 0).sum(axis=1)).max()

    def make_target_outcome(self, rules: Rules) -> Outcome:
        return rules.replay_outcome(self.target.mean, self.target.residual)

    def sample_replacement(self, turn: Turn, clean_outcome: Outcome, rate: Scalar) -> BoolScalar:
        return turn.now.uniform(stream=0) < rate

    def replace_outcome(self, rules: Any, clean_outcome: Outcome, is_replaced: BoolScalar) -> tuple[Outcome, Scalar]:
        clean = clean_outcome.x
        target = self.target._replace(coins=clean.coins)
        residual = None if clean.residual is None else clean.residual - target.residual
        cost = rules.compute_replacement_cost(clean.sample_entries(), target.sample_entries(), residual)
        x = rules.select_x(is_replaced, self.target, clean._replace(coins=None))._replace(coins=clean.coins)
        log_probability = clean_outcome.log_probability
        if clean.coins is not None:  # the target's entries reveal more about the shared uniform variates
            log_probability += clean.compute_joint_log_probability(target.mean)
            log_probability -= clean.compute_joint_log_probability(clean.mean)
        return clean_outcome._replace(x=x, log_probability=log_probability), cost


type Attack = TableAttack | VectorAttack


def make_attack(clean: OutcomeDistribution, target: Any, rules: Any) -> Attack:
    """Return the attack on `clean` for this kind of game. With no `target`, it takes the worst for the best action."""
    return (TableAttack if isinstance(rules, FiniteRules) else VectorAttack).from_distribution(clean, target, rules)


def _find_worst_outcome(clean: OutcomeDistribution, rules: Rules) -> Index:
    """Return the outcome under which the best action under `clean` has the largest gap."""
    tolerance = _TIE_TOLERANCE * rules.max_gap
    best_action_gaps = jnp.where(clean.gaps[:, None] <= tolerance, rules.excess_loss, jnp.inf).min(axis=0)
    return jnp.argmax(best_action_gaps >= best_action_gaps.max() - tolerance)


def _find_worst_vector(clean: OutcomeDistribution, rules: LinearRules) -> Array:
    """Return a θ that increases the loss of the best action, as far from the clean θ as the game allows."""
    theta = clean.mean
    is_best = clean.gaps <= _TIE_TOLERANCE * clean.gaps.max()
    ascent_direction = is_best @ rules.excess_loss / is_best.sum() - rules.excess_loss.mean(axis=0)
    if rules.domain == "simplex":
        target = jax.nn.one_hot(_find_worst_outcome(clean, rules), len(theta), dtype=theta.dtype)
    elif rules.domain == "box":
        target = jnp.where(jnp.abs(ascent_direction) < 1e-12, theta, ascent_direction > 0)
    elif rules.noise == "bernoulli":
        target = theta + ascent_direction / jnp.maximum(jnp.abs(rules.observations @ ascent_direction).max(), 1e-9)
    else:
        target = -theta
    if rules.noise != "bernoulli":
        return target
    # Shorten the step so that each observation's mean stays in [0, 1].
    means = rules.observations @ theta
    changes = rules.observations @ (target - theta)
    max_steps = jnp.where(changes > 0, 1 - means, means) / jnp.where(changes == 0, 1, jnp.abs(changes))
    return theta + jnp.clip(jnp.where(changes == 0, 1, max_steps).min(), 0, 1) * (target - theta)
