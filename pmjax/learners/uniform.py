"""The uniformly random baseline."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.learner import Learner
from pmjax.core.randomness import Now
from pmjax.core.types import HostOrDeviceArray
from pmjax.games.base import AnyGame


class Uniform(Learner):
    """Plays every action with the same probability, in any game.

    >>> Uniform().label
    'uniform'
    """

    is_builtin = True

    @classmethod
    def plays(cls, game: AnyGame) -> bool:
        return True

    def setup(self, game: AnyGame, horizon: int) -> HostOrDeviceArray:
        return np.zeros(game.n_actions)

    def probabilities(self, data: HostOrDeviceArray, state: tuple[()], now: Now) -> Array:
        return jnp.full(len(data), 1 / len(data))
