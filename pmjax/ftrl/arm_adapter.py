"""The adapter with which a learner for games of arms plays the finite form of such a game."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pmjax.core.learner import Observation
from pmjax.core.types import HostOrDeviceArray, PyTree
from pmjax.core.wrappers import LearnerWrapper
from pmjax.games.arm_game import enumerate_loss_vectors
from pmjax.games.game import Game


class OnArmsData(NamedTuple):
    inner: PyTree
    observations: HostOrDeviceArray  # [k, symbols, m]: the observed numbers that each symbol encodes


class OnArms(LearnerWrapper):
    """Runs `learner` on `game.arms`, and decodes each symbol of the finite game into the observed numbers."""

    is_builtin = True

    @property
    def continuous(self) -> bool:  # type: ignore[override]
        return self.learner.continuous

    @property
    def label(self) -> str:
        return f"{self.learner.label} on the arms"

    def setup(self, game: Game, horizon: int) -> OnArmsData:
        arms = game.arms
        by_outcome = arms.observations @ enumerate_loss_vectors(arms.dimension)[0].T  # [k, m, d]
        by_symbol = np.zeros((game.n_actions, game.n_symbols, arms.n_observations))
        by_symbol[np.arange(game.n_actions)[:, None], game.signal] = by_outcome.swapaxes(1, 2)
        return OnArmsData(self.learner.setup(arms, horizon), by_symbol)

    def update(self, data: OnArmsData, state: PyTree, observation: Observation) -> PyTree:
        symbol = jnp.asarray(data.observations)[observation.action, observation.symbol]
        return self.learner.update(data.inner, state, observation._replace(symbol=symbol))
