"""Regret accounting, and the accumulator that produces the results of `simulate`."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from pmjax.core.learner import Observation
from pmjax.core.pytree_dataclass import Float64Data
from pmjax.core.round import RoundRecord, RunInputs, RunModel, RunState
from pmjax.core.rules import Outcome, Rules
from pmjax.core.summation import RunningSum
from pmjax.core.types import ActionVector, Index, Report, Scalar
from pmjax.util.errors import InputError
from pmjax.util.names import check_names

_OPTIONAL_REGRETS = "realized_regret", "clean_regret", "dynamic_regret"
_RESERVED_NAMES = "regret", *_OPTIONAL_REGRETS, "p", "action_counts", "failed"


class RegretSums(NamedTuple):
    """The cumulative losses of the learner and of its comparators, in units of `Rules.scale`.

    The comparators are the k fixed actions or, with contexts, one policy.
    """

    learner_loss: RunningSum
    comparator_losses: RunningSum

    @classmethod
    def init(cls, n_actions: int, n_features: int) -> Self:
        return cls(RunningSum.of(0), RunningSum.of(jnp.zeros(1 if n_features else n_actions)))

    def add(self, learner_loss: Scalar, comparator_losses: Array) -> RegretSums:
        return RegretSums(self.learner_loss.add(learner_loss), self.comparator_losses.add(comparator_losses))

    @property
    def regret(self) -> Scalar:
        """The learner's loss minus the best comparator's, in float64 if x64 is enabled."""
        return self.learner_loss.precise() - self.comparator_losses.precise().min()

    @property
    def float32_regret(self) -> Scalar:
        """`regret` without the compensation terms, for use in every round."""
        return self.learner_loss.total - self.comparator_losses.total.min()


def compute_comparator_losses(rules: Rules, outcome: Outcome, realized_losses: ActionVector | None = None) -> Array:
    """Return one round's losses of the comparators: [k] of the fixed actions or, with contexts, [1] of the policy.

    The policy plays the minimizer of `outcome.loss`, plus `outcome.comparator_gap`. The losses are the expected
    ones, unless `realized_losses` [k] are given.
    """
    if not rules.n_features:
        return outcome.loss if realized_losses is None else realized_losses
    loss = outcome.loss.min() if realized_losses is None else realized_losses[outcome.loss.argmin()]
    return (loss if outcome.comparator_gap is None else loss + outcome.comparator_gap)[None]


class RecorderState(NamedTuple):
    regrets: dict[str, RegretSums]
    action_counts: Array
    has_failed: Index
    reports: Report  # the recorded quantities of the latest round


class Recorder(NamedTuple):
    """The accumulator of `simulate`: regret, action counts, failure, and the quantities to record.

    A report of the learner or the environment takes precedence over the entry of `_read_events` with the same name.

    Attributes:
        required_names: the quantities to record. An unknown one raises an InputError.
        optional_names: further quantities, which are recorded if the run has them.
    """

    required_names: tuple[str, ...] = ()
    optional_names: tuple[str, ...] = ()

    @property
    def names(self) -> set[str]:
        return {*self.required_names, *self.optional_names}

    def make_model(self, inputs: RunInputs) -> RunModel:
        """Return `RunModel.from_inputs(inputs)`, with the float64 loss matrix if "loss" is recorded."""
        model = RunModel.from_inputs(inputs)
        return model._replace(loss_matrix=Float64Data(inputs.rules.loss)) if "loss" in self.names else model

    def init(self, model: RunModel, state: RunState) -> RecorderState:
        rules = model.rules
        regret_names = ["regret", *(name for name in _OPTIONAL_REGRETS if name in self.names)]
        regrets = dict.fromkeys(regret_names, RegretSums.init(rules.n_actions, rules.n_features))
        if "dynamic_regret" in regrets:
            regrets["dynamic_regret"] = RegretSums(RunningSum.of(0), RunningSum.of(jnp.zeros(1)))
        reports = self._init_reports(model, state) if self.names - set(_OPTIONAL_REGRETS) else {}
        return RecorderState(regrets, jnp.zeros(rules.n_actions, jnp.int32), jnp.int32(0), reports)

    def update(self, model: RunModel, accumulated: RecorderState, record: RoundRecord) -> RecorderState:
        action = record.observation.action
        regrets = {}
        for name, sums in accumulated.regrets.items():
            losses, comparator_losses = _compute_losses(name, model.rules, record.outcome)
            regrets[name] = sums.add(losses[action], comparator_losses)
        reports = {**record.decision.report, "p": record.decision.p}
        events = _read_events(model, record.observation, record.outcome) if accumulated.reports else {}
        return RecorderState(
            regrets,
            accumulated.action_counts + (jnp.arange(model.rules.n_actions) == action),
            jnp.where(record.is_valid, accumulated.has_failed, 1),
            {name: jnp.asarray(reports[name]) if name in reports else events[name] for name in accumulated.reports},
        )

    def read_checkpoint(self, model: RunModel, state: RunState) -> Report:
        """Return the regrets in the game's units (NaN after a failure) and the recorded quantities. Needs x64."""
        accumulated = state.accumulated
        regrets = {
            name: jnp.where(accumulated.has_failed, jnp.nan, sums.regret * model.scale)
            for name, sums in accumulated.regrets.items()
        }
        environment_reports = model.environment.report(state.environment)
        return regrets | accumulated.reports | {n: x for n, x in environment_reports.items() if n in self.names}

    def read_totals(self, model: RunModel, state: RunState) -> Report:
        learner_totals = model.learner.totals(state.learner)
        environment_totals = model.environment.totals(state.environment)
        _validate_unique_names([*{*_RESERVED_NAMES, *self.required_names}, *learner_totals, *environment_totals])
        return learner_totals | environment_totals | {"action_counts": state.accumulated.action_counts}

    def _init_reports(self, model: RunModel, state: RunState) -> Report:
        """Validate the names, and return zeros for the recorded quantities that `update` stores."""
        observation, outcome = model.make_placeholder_round()
        decision = model.learner.decide(state.learner, observation.now, model.rules.n_actions)
        environment_reports = model.environment.report(state.environment)
        events = _read_events(model, observation, outcome)
        quantities = {name: value for name, value in events.items() if name not in environment_reports}
        quantities |= {"p": decision.p, **decision.report}
        if "context" in self.required_names and "context" not in quantities | environment_reports:
            raise InputError("record has 'context', but the environment has no contexts. Remove it from record.")
        description = f"quantity to record for {type(model.learner.learner).__name__}:"
        known_names = [*quantities, *environment_reports, "loss", *_OPTIONAL_REGRETS]
        check_names(description, self.required_names, dict.fromkeys(known_names))
        recorded_names = [name for name in (*decision.report, *environment_reports) if name in self.required_names]
        _validate_unique_names([*_RESERVED_NAMES, *recorded_names])
        total_names = {*model.learner.totals(state.learner), *model.environment.totals(state.environment)}
        names = self.names - total_names  # `read_totals` rejects a required name that a total has
        with jax.enable_x64(True):
            return {name: jnp.zeros_like(value) for name, value in quantities.items() if name in names}


def _read_events(model: RunModel, observation: Observation, outcome: Outcome) -> Report:
    """Return a round's "action", "outcome" and "symbol", its "context" if it has one, and its "loss" if recorded."""
    rules = model.rules
    now = observation.now
    events = {
        "action": observation.action,
        "outcome": _add_residual(rules.materialize_outcome(outcome.x), rules.get_outcome_residual(outcome.x)),
        "symbol": _add_residual(observation.symbol, observation.symbol_residual),
    }
    if now.context is not None:
        events["context"] = _add_residual(now.context, 0 if now.context_residual is None else now.context_residual)
    if model.loss_matrix is not None:
        with jax.enable_x64(True):
            loss = rules.compute_action_loss(model.loss_matrix.value, observation.action, events["outcome"])
            events["loss"] = loss.astype(jnp.float64)
    return events


@jax.enable_x64(True)
def _add_residual(value: Array, residual: Array | int | None) -> Array:
    """Return the float64 sum of a float32 `value` and its `residual`, or `value` if that is None."""
    return value if residual is None else value.astype(jnp.float64) + residual


def _compute_losses(regret_name: str, rules: Rules, outcome: Outcome) -> tuple[ActionVector, Array]:
    """Return one round's losses of the actions, [k], and of the comparators, for the regret with this name."""
    if regret_name == "dynamic_regret":  # the gaps are summed, so that no rounding makes it negative
        return outcome.loss - outcome.loss.min(), jnp.zeros(1)
    if regret_name == "realized_regret":
        realized_losses = rules.compute_realized_losses(outcome.x)
        return realized_losses, compute_comparator_losses(rules, outcome, realized_losses)
    if regret_name == "clean_regret":
        outcome = outcome.fill_defaults()
        outcome = outcome._replace(loss=outcome.clean_loss, comparator_gap=outcome.clean_comparator_gap)  # type: ignore[arg-type]
    return outcome.loss, compute_comparator_losses(rules, outcome)


def _validate_unique_names(names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise InputError(
            f"Two results would both be called {max(names, key=names.count)!r}. Give your report or total a unique "
            f"name, other than the reserved names {', '.join(_RESERVED_NAMES)}."
        )
