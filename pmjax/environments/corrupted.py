"""Adversarial corruption of another environment's outcomes, within a budget."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.environment import Environment, Turn
from pmjax.core.pytree_dataclass import find_instances, static
from pmjax.core.rules import FiniteRules, Outcome, Rules
from pmjax.core.summation import RunningSum
from pmjax.core.types import ActionVector, BoolScalar, Index, Report, Scalar
from pmjax.environments.attacks import Attack, make_attack
from pmjax.environments.distribution import OutcomeDistribution
from pmjax.environments.wrapper import EnvironmentWrapper, Nested
from pmjax.games.arm_game import count_arms, to_outcome_indices
from pmjax.games.base import AnyGame, is_list
from pmjax.games.limits import MAX_OUTCOMES
from pmjax.util.errors import InputError
from pmjax.util.names import check_names
from pmjax.util.validation import check_boolean, check_number, validate_integer, validate_real_array

_BUDGET_TOLERANCE = 2e-7  # relative, for the rounding of a float32 sum
_MIN_COST = 1e-12
_REPLACEMENT_STREAM = 2**17  # far from the streams that a wrapped environment uses


class FixedAttackData(NamedTuple):
    """The precomputed attack on a fixed distribution. Costs are in units of `scale`."""

    attack: Attack
    loss_change: ActionVector  # when every outcome is replaced
    affordable_rounds: Scalar  # the budget over the mean cost of a replacement
    affordable_fraction: Scalar  # those rounds over the horizon
    spending_limit: Scalar  # the most that may have been spent before a further replacement
    scale: Scalar


class VaryingAttackData(NamedTuple):
    """The data of an attack that is computed in each round, from the mean of a wrapped environment."""

    rules: Rules
    budget: Scalar
    horizon: Index
    scale: Scalar


class CorruptionState(NamedTuple):
    """Sums of costs, in units of `Rules.scale`. Only the attack on a wrapped environment uses the last two."""

    spent: RunningSum
    expected_spent: RunningSum | None = None  # each round's cost times its probability of replacement
    potential_spent: RunningSum | None = None  # each round's cost, whether or not it was paid


class Corrupted(EnvironmentWrapper):
    """Outcomes from a distribution or from any environment, some of which an adversary replaces by a `target`.

    Replacing x' by x costs max_a |L[a,x] - L[a,x']|, in the game's units. The total stays within `budget` (the paper's
    C), and `Result.totals["corruption"]` has it for each run. A constant that is added to one outcome's losses
    therefore changes the costs. With independent arms, the "spread" attack and `strict=False` estimate the mean cost of
    a replacement from 4,096 fixed draws.

    >>> Corrupted([0.4, 0.6], budget=100, attack="spread")
    Corrupted(distribution=[0.4, 0.6], budget=100, attack='spread')
    >>> from pmjax import Contextual
    >>> Corrupted(Contextual([2.0, -1.0]), budget=100).n_features
    2

    Args:
        distribution: [d], or any environment.
        attack: "early" replaces every outcome from the first round on. "spread" replaces each with a probability that
            makes the budget last for the horizon: the remaining budget per remaining round, divided by the mean cost of
            a replacement so far.
        target: an outcome's index. By default, the outcome under which the round's best action has the largest gap. In
            a game of arms or a linear game it may be a vector. By default, that is the vertex of the domain that is
            worst for the best action, or -θ in an unbounded domain; Bernoulli noise limits the distance. In a bandit
            that gives the best arm the loss 1 and the others 0. Around another environment the default is
            discontinuous, so a gradient in anything but `budget` needs an explicit target.
        strict: stop when the most expensive replacement would exceed the budget. With False the budget holds in
            expectation instead, and expected regret is differentiable in it.

    Source: Tsuchiya, Ito and Honda (ALT 2023) define the regime and C. The two attacks are this library's.
    """

    is_builtin = True

    distribution: Any
    budget: float
    attack: str = "early"
    target: int | tuple[float, ...] | None = static(default=None)
    strict: bool = True

    def normalize_fields(self) -> dict[str, Any]:
        if self.inner and not isinstance(self.distribution, Environment):
            raise InputError(f"distribution is {self.distribution!r:.60}. Give one environment, such as a Switching.")
        fields = super().normalize_fields()
        if is_list(self.target):
            fields["target"] = tuple(validate_real_array("target", self.target).tolist())
        elif self.target is not None:
            fields["target"] = validate_integer("target", self.target, 0, MAX_OUTCOMES - 1)
        return fields

    def validate(self) -> None:
        super().validate()
        check_number("budget", self.budget)
        check_names("attack", [self.attack], ["early", "spread"])
        check_boolean("strict", self.strict)

    def get_logged_contexts(self, horizon: int) -> np.ndarray | None:
        return self.distribution.get_logged_contexts(horizon) if self.inner else None

    def for_game(self, game: Any) -> Environment:
        environment = super().for_game(game)
        if not (game.is_finite and isinstance(self.target, tuple)):
            return environment
        index = to_outcome_indices(np.array(self.target)) if len(self.target) == count_arms(game) else None
        if index is None:
            raise InputError(
                f"target is {self.target!r:.60}. In a table, give an outcome's index or each arm's 0 or 1."
            )
        return environment.replace_unchecked(target=int(index))

    def check(self, game: Any, horizon: int, seeds: int) -> None:
        super().check(game, horizon, seeds)
        if isinstance(self.target, tuple):
            game.check_parameters("target", np.array(self.target))
        elif game.domain == "simplex":
            validate_integer("target", self.target or 0, 0, game.dimension - 1)
        elif self.target is not None:
            raise InputError(
                f"target is {self.target}, but in a {game.kind} it is a vector of {game.dimension} numbers."
            )

    def check_smooth(self, game: AnyGame, moving: set[str]) -> None:
        super().check_smooth(game, moving)
        has_deterministic_cost = getattr(game, "noise", None) in ("gaussian", "bernoulli")
        discontinuous = moving - {"learner"} if has_deterministic_cost else moving & {"budget", "loss"}
        if self.strict and discontinuous:
            raise InputError(
                f"With a strict budget, expected regret jumps as the {min(discontinuous)} moves, so it has no "
                "derivative. Use Corrupted(..., strict=False), which meets the budget on average."
            )
        if self.inner and self.target is None and moving - {"budget"}:
            raise InputError(
                "Corrupted's default target jumps with each round's best action, so a gradient would be biased. "
                "Give target=, or use sensitivity with method='differences'."
            )

    def setup_wrapper(self, rules: Rules, horizon: Index) -> FixedAttackData | VaryingAttackData:
        budget = self.budget / rules.scale
        if self.inner:
            if isinstance(rules, FiniteRules):  # costs are differences within a row, which an offset would round away
                rules = dataclasses.replace(rules, loss=rules.loss - rules.loss[:, :1])
            return VaryingAttackData(rules, budget, horizon, rules.scale)
        attack = make_attack(self.make_distribution(rules), self.target, rules)
        affordable_rounds = budget / jnp.maximum(attack.compute_mean_cost(rules), _MIN_COST * rules.max_gap)
        return FixedAttackData(
            attack,
            attack.make_target_outcome(rules).loss - rules.compute_expected_losses(attack.clean.mean),
            affordable_rounds,
            affordable_rounds / horizon,
            budget * (1 + _BUDGET_TOLERANCE) - attack.compute_max_cost(rules),
            rules.scale,
        )

    def init_wrapper(self) -> CorruptionState:
        zero = RunningSum.of(0)
        return CorruptionState(zero, zero, zero) if self.inner else CorruptionState(zero)

    def respond_wrapper(self, data: Nested, state: Nested, turn: Turn) -> tuple[Nested, Outcome]:
        if not self.inner:
            costs, outcome = self._corrupt_fixed(data.wrapper, state.wrapper, turn)
            return state._replace(wrapper=costs), outcome
        inner_turn = turn._replace(cue=turn.cue.inner[0])
        inner_state, clean_outcome = self.distribution.respond(data.inner[0], state.inner[0], inner_turn)
        costs, outcome = self._corrupt_varying(data.wrapper, state.wrapper, turn, clean_outcome)
        return state._replace(wrapper=costs, inner=(inner_state,)), outcome

    def _corrupt_fixed(
        self, data: FixedAttackData, state: CorruptionState, turn: Turn
    ) -> tuple[CorruptionState, Outcome]:
        if self.attack == "spread":
            rate = jnp.minimum(data.affordable_fraction, 1)
        elif self.strict:
            rate = jnp.float32(1)
        else:
            rate = jnp.minimum(_compute_smooth_step(data.affordable_rounds - turn.now.t), data.affordable_rounds)
        is_active = state.spent.total <= data.spending_limit if self.strict else True
        clean_outcome = data.attack.clean.sample_outcome(turn)
        is_replaced = is_active & data.attack.sample_replacement(turn, clean_outcome, rate)
        outcome, cost = data.attack.replace_outcome(turn.rules, clean_outcome, is_replaced)
        target_mean = data.attack.make_target_outcome(turn.rules).mean
        outcome = _mix_outcome(outcome, target_mean, data.loss_change, jnp.where(is_active, rate, 0), is_replaced)
        return CorruptionState(state.spent.add(jnp.where(is_replaced, cost, 0))), outcome

    def _corrupt_varying(
        self, data: VaryingAttackData, state: Any, turn: Turn, clean_outcome: Outcome
    ) -> tuple[CorruptionState, Outcome]:
        """The rate depends on the round's mean and on earlier rounds, but not on the sampled outcome."""
        clean = OutcomeDistribution(clean_outcome.mean, clean_outcome.loss - clean_outcome.loss.min())
        attack = make_attack(clean, self.target, data.rules)
        max_cost = jnp.maximum(attack.compute_max_cost(data.rules), _MIN_COST)
        if self.strict:
            remaining_budget = data.budget * (1 + _BUDGET_TOLERANCE) - state.spent.total
            rate = jnp.where(max_cost <= remaining_budget, 1.0, 0.0)
        else:
            remaining_budget = data.budget - state.expected_spent.total
            rate = _compute_smooth_minimum(remaining_budget / max_cost)
        if self.attack == "spread":
            mean_cost = (state.potential_spent.total + max_cost) / (turn.now.t + 1)
            rate *= jnp.clip(remaining_budget / (mean_cost * (data.horizon - turn.now.t)), 0, 1)
        is_replaced = turn.now.uniform(stream=_REPLACEMENT_STREAM + _count_nested_attacks(self)) < rate
        outcome, cost = attack.replace_outcome(data.rules, clean_outcome, is_replaced)
        target = attack.make_target_outcome(data.rules)
        costs = CorruptionState(
            state.spent.add(jnp.where(is_replaced, cost, 0)),
            state.expected_spent.add(rate * cost),
            state.potential_spent.add(cost),
        )
        return costs, _mix_outcome(outcome, target.mean, target.loss - clean_outcome.loss, rate, is_replaced)

    def totals_wrapper(self, data: FixedAttackData | VaryingAttackData, state: CorruptionState) -> Report:
        return {"corruption": state.spent.total * data.scale}


def _mix_outcome(
    outcome: Outcome, target_mean: Array, loss_change: ActionVector, rate: Scalar, is_replaced: BoolScalar
) -> Outcome:
    """Return `outcome` with the mean, losses and probabilities of a replacement that has probability `rate`."""
    return outcome._replace(
        loss=outcome.loss + rate * loss_change,
        mean=outcome.mean + rate * (target_mean - outcome.mean),
        log_probability=outcome.log_probability + jnp.log(jnp.where(is_replaced, rate, 1 - rate)),
        event_probabilities=jnp.append(outcome.event_probabilities, rate),
        clean_loss=outcome.loss if outcome.clean_loss is None else outcome.clean_loss,
    )


def _count_nested_attacks(environment: Environment) -> int:
    """Return the number of `Corrupted` environments in `environment`, which gives each a random stream of its own."""
    return isinstance(environment, Corrupted) + sum(
        map(_count_nested_attacks, find_instances(vars(environment), Environment))
    )


def _compute_smooth_step(x: Array) -> Array:
    """Return a smooth step from 0 at x = -1/2 to 1 at x = 3/2: the rate of replacement with x rounds of budget left.

    It is the integral of a hat function, so its values at x, x - 1, x - 2, ... sum to x.
    """
    rising = jnp.clip(x + 0.5, 0, 1)
    falling = jnp.clip(1.5 - x, 0, 1)
    return jnp.where(x < 0.5, rising * rising / 2, 1 - falling * falling / 2)


def _compute_smooth_minimum(x: Array) -> Array:
    """Return a differentiable lower bound of min(max(x, 0), 1), which equals it outside (1/2, 3/2)."""
    return jnp.where(x < 0.5, jnp.maximum(x, 0), _compute_smooth_step(x))
