"""The follow-the-regularised-leader learner, composed of a regulariser, a learning rate and an explorer."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from pmjax.core.action_groups import expand_to_actions
from pmjax.core.learner import Decision, Learner, Observation
from pmjax.core.padding import Padding, pad_array, pad_tree
from pmjax.core.per_run import get_per_run_values, select_run
from pmjax.core.pytree_dataclass import is_fully_builtin
from pmjax.core.randomness import Now
from pmjax.core.summation import RunningSum
from pmjax.core.types import HostOrDeviceArray, PyTree, Report
from pmjax.core.wrappers import BestAction, player_for
from pmjax.ftrl.arm_adapter import OnArms
from pmjax.ftrl.components import Explorer, Leader, Parts, Rate, ScaledGame, check_component
from pmjax.ftrl.regularizers import Regularizer
from pmjax.games.analysis import analyze
from pmjax.games.base import AnyGame
from pmjax.util.errors import InputError
from pmjax.util.validation import is_traced

_PADDED_LEADER_ESTIMATE = 1e25  # so large that the leader's weight in q underflows


class FTRLData(NamedTuple):
    pareto: HostOrDeviceArray  # [k, K]; a padded leader's column is 0
    rate: PyTree
    explorer: PyTree

    def pad_shapes(self, padding: Padding) -> FTRLData:
        pareto = pad_array(self.pareto, padding.actions, padding.leaders)
        return FTRLData(pareto, pad_tree(self.rate, padding), pad_tree(self.explorer, padding))


class FTRLState(NamedTuple):
    estimates: RunningSum  # [K]: the cumulative loss estimate Y
    rate: PyTree
    explorer: PyTree


class FTRL(Learner):
    """Follow-the-regularised-leader: q_t minimises q·Y - β_t H(q) over the Pareto actions.

    After each round, Y increases by G(A_t, σ_t)/p_t[A_t]. A subclass declares its constants as fields, and implements
    `parts`.

    With `history_probabilities(propensities=...)`, G is divided by the logged propensity. Every built-in G is then
    unbiased if the logging policy can play each action that the learner can. `Capped`, `LeastSquares` and `Arms` still
    clip the estimates, but never more tightly than for their own draws. A round whose action the learner never plays
    adds nothing.

    >>> from pmjax import ftrl
    >>> class Slow(FTRL):
    ...     beta1: float = 10.0
    ...     def parts(self):
    ...         return ftrl.Shannon(), ftrl.PowerRate(self.beta1, 2 / 3), ftrl.Mixing()
    >>> Slow(20).label
    'slow(beta1=20)'
    """

    locally: ClassVar[bool] = False
    """Whether the learner requires a locally observable game."""

    # True in the copy that `for_gradients` returns. It is part of the pytree structure, but not a field.
    _is_differentiated: ClassVar[bool] = False

    @abc.abstractmethod
    def parts(self) -> Parts:
        """Return the regulariser, the rate and the explorer. The numeric fields may be tracers."""

    @property
    def continuous(self) -> bool:  # type: ignore[override]
        """Whether all three components declare that they are continuous."""
        return all(component.continuous for component in select_run(self, 0).parts())

    @property
    def as_in_theory(self) -> bool:
        """Whether the learner plays every action, with all losses scaled into [0, 1], as the theorems assume."""
        return False

    def scale(self, game: Any) -> float:
        """Return the unit in which the components measure losses."""
        if self.as_in_theory and game.is_finite:
            return float(np.ptp(game.loss, axis=0).max())
        return analyze(game).scale

    @classmethod
    def plays(cls, game: AnyGame) -> bool:
        """Return True. `for_game` rejects a game that the explorer does not support."""
        return True

    def for_game(self, game: Any) -> Learner:
        _, _, explorer = select_run(self, 0).parts()
        if explorer.plays(game):
            learner = player_for(self, game, "all" if self.as_in_theory else explorer.actions(), self.locally)
            if not (is_fully_builtin(self) or isinstance(learner, BestAction)):
                self._check_regularizer(len(analyze(game).leaders))
            return learner
        if game.arms is None or not explorer.plays(game.arms):
            raise InputError(
                f"{type(self).__name__} cannot play this {game.kind}, because its explorer {explorer!r:.60} does not "
                "support it (see Explorer.plays). Mixing supports every kind of game, and Arms the games of arms."
            )
        learner = self.for_game(game.arms)
        return learner if isinstance(learner, BestAction) else OnArms(learner)

    def _check_regularizer(self, leader_count: int) -> None:
        """Check the regulariser of the first run, and of each run in which a `per_run` value is extreme."""
        runs = {0}
        for values in get_per_run_values(self).values():
            if not is_traced(values):
                columns = values.reshape(len(values), -1)
                runs.update(columns.argmin(axis=0).tolist(), columns.argmax(axis=0).tolist())
        for run in sorted(runs):
            regularizer, _, _ = select_run(self, run).parts()
            regularizer.check_consistency(leader_count)

    def for_gradients(self) -> Learner:
        return self.replace_unchecked(_is_differentiated=True)

    def setup(self, game: Any, horizon: int) -> FTRLData:
        scaled = ScaledGame(game, self.scale(game), horizon)
        _, rate, explorer = self._get_components()
        explorer_data = explorer.setup(scaled)  # before the rate's, because it may reject a game that is too large
        return FTRLData(scaled.pareto, rate.setup(scaled), explorer_data)

    def init(self, data: FTRLData) -> FTRLState:
        _, rate, explorer = self._get_components()
        estimates = RunningSum.of(jnp.where(data.pareto.any(axis=0), 0, _PADDED_LEADER_ESTIMATE))
        return FTRLState(estimates, rate.init(data.rate), explorer.init(data.explorer))

    def decide(self, data: FTRLData, state: FTRLState, now: Now) -> Decision:
        regularizer, rate, explorer = self._get_components()
        beta = jnp.asarray(rate.beta(data.rate, state.rate, now), jnp.float32)
        eta = 1 / (beta * explorer.unit(data.explorer, state.explorer))
        estimates = state.estimates.total
        penalized = explorer.add_penalty(data.explorer, state.explorer, estimates, now)
        minimum = penalized.min()
        weights = regularizer.weights((penalized - minimum) * eta)

        leader = Leader(weights, beta, regularizer, now, (estimates - minimum) * eta)
        explorer_state, play = explorer.plan(data.explorer, state.explorer, leader)
        rate_state = rate.update(data.rate, state.rate, weights, play.cost)
        report = {"q": expand_to_actions(data.pareto, weights.q), "beta": beta, "entropy": weights.entropy}
        return Decision(play.p, FTRLState(state.estimates, rate_state, explorer_state), {**report, **play.report})

    def update(self, data: FTRLData, state: FTRLState, observation: Observation) -> FTRLState:
        _, _, explorer = self._get_components()
        action = observation.action
        propensity = observation.p[action]
        explorer_state = state.explorer
        if observation.target_p is not None:
            explorer_state = explorer.apply_propensity(data.explorer, explorer_state, action, propensity)
        estimate = explorer.estimate(data.explorer, explorer_state, action, observation.symbol)
        explorer_state = explorer.observe(data.explorer, explorer_state, action, observation.symbol)
        return FTRLState(state.estimates.add(estimate * (1 / propensity)), state.rate, explorer_state)

    def totals(self, data: FTRLData, state: FTRLState) -> Report:
        _, _, explorer = self._get_components()
        return explorer.totals(data.explorer, state.explorer)

    def _get_components(self) -> Parts:
        regularizer, rate, explorer = self.parts()
        return regularizer, rate, explorer.for_gradients() if self._is_differentiated else explorer

    def _flatten(self) -> tuple[list[Any], Any]:
        children, (names, static_values) = super()._flatten()
        if self._is_differentiated:
            static_values = (*static_values, ("_is_differentiated", True))
        return children, (names, static_values)


class Composed(FTRL):
    """An `FTRL` learner whose components are its fields.

    >>> from pmjax import ftrl
    >>> Composed(ftrl.Tsallis(), ftrl.MatchingRate(), ftrl.Capped(ftrl.Optimizing(), cap=0.5))
    Composed(regularizer=Tsallis(), rate=MatchingRate(), explorer=Capped(explorer=Optimizing(), cap=0.5))
    """

    regularizer: Regularizer
    rate: Rate
    explorer: Explorer

    is_builtin = True

    def validate(self) -> None:
        check_component("regularizer", self.regularizer, Regularizer)
        check_component("rate", self.rate, Rate)
        check_component("explorer", self.explorer, Explorer)

    def parts(self) -> Parts:
        return self.regularizer, self.rate, self.explorer
