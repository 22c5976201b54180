"""Thompson sampling: play the best action for a draw from a posterior over the outcome distribution."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from pmjax.core.learner import Decision, Learner
from pmjax.core.types import ActionVector, HostOrDeviceArray, PyTree
from pmjax.core.wrappers import player_for
from pmjax.games.game import Game


class ThompsonState(NamedTuple):
    posterior: PyTree
    previous_p: ActionVector

    @classmethod
    def create(cls, posterior: PyTree, is_action: HostOrDeviceArray) -> Self:
        """Return the state before the first round. `is_action`, bool [k], is false for a padded action."""
        return cls(posterior, jnp.where(is_action, 1 / jnp.sum(is_action, dtype=jnp.float32), 0))

    def make_decision(self, losses: ActionVector, sample: Array) -> Decision:
        """Return the uniform distribution on the minimisers of `losses`. An adversary sees the previous round's."""
        is_best = losses == losses.min()
        p = is_best * (1 / is_best.sum(dtype=jnp.float32))
        return Decision(p, self._replace(previous_p=p), {"sample": sample}, visible=self.previous_p)


class ThompsonSampler(Learner):
    """The base of `TSPM` and `BPMTS`. Its state is a `ThompsonState`."""

    def for_game(self, game: Game) -> Learner:
        return player_for(self, game)
