"""The learners that `for_game` substitutes: the best action in a trivial game, or a learner on a subset of actions."""

import dataclasses
from functools import lru_cache
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from pmjax.core.action_groups import (
    ActionSubset,
    expand_to_actions,
    make_share_matrix,
    select_action_groups,
    sum_over_groups,
)
from pmjax.core.learner import Decision, Learner, Observation
from pmjax.core.randomness import Now
from pmjax.core.specialization import specialize_nested
from pmjax.core.types import ActionVector, HostOrDeviceArray, PyTree, Report
from pmjax.games.analysis import analyze
from pmjax.games.game import Game


def player_for(learner: Learner, game: Any, actions: ActionSubset = "needed", locally: bool = False) -> Learner:
    """Implement `for_game` for a learner that requires an observable game.

    >>> import pmjax as pm
    >>> game = pm.Game([[1, 0], [0, 1], [9, 9]], [[0, 0], [0, 1], [0, 0]])
    >>> player_for(pm.Uniform(), game)
    OnSubgame(learner=Uniform(), actions='needed')

    Args:
        actions: the actions that `learner` plays: `analyze(game).needed`, `analyze(game).useful`, the Pareto actions
            among the needed ones, or all. It always plays all actions of a `LinearGame`.
        locally: whether the game must be locally observable.

    Returns:
        A learner that plays the best action if the game is trivial, else `learner` restricted to `actions`.
    """
    analysis = analyze(game)
    analysis.require_observable(locally, who=type(learner).__name__)
    if len(analysis.leaders) == 1:
        return BestAction()
    if not game.is_finite or len(select_action_groups(game, actions)) == game.n_actions:
        return learner
    return OnSubgame(specialize_nested(learner, make_subgame(game, actions)), actions)


def make_subgame(game: Game, subset: ActionSubset) -> Game:
    """Return the game that has one action for each group in `subset`."""
    actions = tuple(group[0] for group in select_action_groups(game, subset))
    if len(actions) == game.n_actions:
        return game
    return _make_cached_subgame(game, actions).with_contexts(game.n_features)


@lru_cache(maxsize=1)
def _make_cached_subgame(game: Game, actions: tuple[int, ...]) -> Game:
    return game.subgame(actions)


class BestAction(Learner):
    """The learner for a trivial game. It plays the action that is always optimal, or its duplicates uniformly."""

    is_builtin = True
    is_specialized = True

    def setup(self, game: Game, horizon: int) -> HostOrDeviceArray:
        return make_share_matrix(analyze(game).leaders, game.n_actions)[:, 0]

    def decide(self, data: ActionVector, state: tuple[()], now: Now) -> Decision:
        report = dict.fromkeys(("beta", "entropy", "value", "gap"), jnp.zeros(()))
        return Decision(data, state, {"q": data, **report})


class LearnerWrapper(Learner):
    """Base class for adapters that let `learner` play another form of the game.

    The pytree leaves of a wrapper are those of `learner`, under the same names, so gradients and `per_run` do not
    depend on the wrapping. The fields of a subclass must be static, and its data must have the attribute `inner`.
    """

    learner: Learner

    is_specialized = True

    def for_gradients(self) -> Learner:
        return dataclasses.replace(self, learner=self.learner.for_gradients())

    def init(self, data: PyTree) -> PyTree:
        return self.learner.init(data.inner)

    def decide(self, data: PyTree, state: PyTree, now: Now) -> Decision:
        return self.learner.decide(data.inner, state, now)

    def totals(self, data: PyTree, state: PyTree) -> Report:
        return self.learner.totals(data.inner, state)

    def __getattr__(self, name: str) -> Any:
        if name == "learner" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.learner, name)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, learner=self.learner.replace(**changes))

    def _flatten(self) -> tuple[list[Any], Any]:
        children, inner_structure = self.learner._flatten()
        return children, (type(self.learner), inner_structure, super()._flatten()[1])

    @classmethod
    def _unflatten(cls, structure: Any, children: Any) -> Self:
        inner_class, inner_structure, wrapper_structure = structure
        return super()._unflatten(wrapper_structure, [inner_class._unflatten(inner_structure, children)])


class SubgameData(NamedTuple):
    inner: PyTree
    shares: HostOrDeviceArray  # [k, actions of the subgame]
    subgame_index: HostOrDeviceArray  # int [k]: the index of each action in the subgame; 0 for an excluded action
    symbol_mask: HostOrDeviceArray  # bool [k, m]: the symbols that the included actions can produce


class OnSubgame(LearnerWrapper):
    """Restricts `learner` to a subset of the actions, in which equivalent actions count as one."""

    actions: ActionSubset

    is_builtin = True

    @property
    def continuous(self) -> bool:  # type: ignore[override]
        return self.learner.continuous

    @property
    def label(self) -> str:
        return f"{self.learner.label} on the {self.actions} actions"

    def setup(self, game: Game, horizon: int) -> SubgameData:
        inner_data = self.learner.setup(make_subgame(game, self.actions), horizon)
        shares = make_share_matrix(select_action_groups(game, self.actions), game.n_actions)
        symbol_mask = game.signal_matrix.any(axis=2) & shares.any(axis=1, keepdims=True)
        return SubgameData(inner_data, shares, shares.argmax(axis=1), symbol_mask)

    def decide(self, data: SubgameData, state: PyTree, now: Now) -> Decision:
        p, state, report, visible = self.learner.decide(data.inner, state, now)
        report = {name: _expand_report_entry(data, name, value) for name, value in report.items()}
        shares = jnp.asarray(data.shares)
        if visible is not None:
            visible = expand_to_actions(shares, visible)
        return Decision(expand_to_actions(shares, p), state, report, visible)

    def update(self, data: SubgameData, state: PyTree, observation: Observation) -> PyTree:
        inner_observation = observation._replace(action=data.subgame_index[observation.action])
        if observation.target_p is None:
            group_p = sum_over_groups(data.shares, observation.p)
            return self.learner.update(data.inner, state, inner_observation._replace(p=group_p))

        # A logged action stands for its share of its group. An excluded action has share 0, so importance weight 0.
        share = data.shares.max(axis=1)[observation.action]
        group_p = jnp.full(data.shares.shape[1], observation.p[observation.action] / share)
        target_p = sum_over_groups(data.shares, observation.target_p)
        updated = self.learner.update(data.inner, state, inner_observation._replace(p=group_p, target_p=target_p))
        if jax.tree.structure(updated) != jax.tree.structure(state):  # type: ignore[operator]
            return updated  # `decide` returned a temporary state, which cannot replace the updated one
        return jax.tree.map(lambda new, old: jnp.where(share > 0, new, old), updated, state)


def _expand_report_entry(data: SubgameData, name: str, value: Array) -> Array:
    """Index a built-in per-action report by the actions of the full game, with 0 for the excluded ones."""
    share = data.shares.sum(axis=1)
    if name in ("q", "rates", "candidates") and jnp.shape(value) == data.shares.shape[1:]:
        return jnp.where(share > 0, value[data.subgame_index] * share, 0).astype(value.dtype)
    if name == "estimator" and jnp.ndim(value) == 3:
        symbol_padding = data.symbol_mask.shape[1] - value.shape[1]
        value = jnp.pad(value[data.subgame_index][..., data.subgame_index], [(0, 0), (0, symbol_padding), (0, 0)])
        return value * (share[:, None] * data.symbol_mask)[..., None] * (share > 0)
    return value
