"""Feedback models for games of arms. Each structure has its own class, so that a round costs no more than it must.

All models have the same three methods. `p` is a distribution over the n arms.

    get_action_probabilities(p): [k], the distribution of the action when arms are drawn from `p`.
    get_observation_rates(p): [n], the expected number of observations of each arm in a round.
    read_observation(action, symbol): the `ArmObservation` of a round.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.types import ActionVector, HostOrDeviceArray, Index, ParetoVector


class ArmObservation(NamedTuple):
    multiplicity: ParetoVector  # the number of observations of each arm in this round
    loss: Array  # in [0, 1], a scalar or one per arm; undefined where `multiplicity` is 0


class BanditFeedback(NamedTuple):
    """An arm reveals only its own loss."""

    arms: HostOrDeviceArray  # 0, ..., n - 1

    def get_action_probabilities(self, p: ParetoVector) -> ActionVector:
        return p

    def get_observation_rates(self, p: ParetoVector) -> ParetoVector:
        return p

    def read_observation(self, action: Index, symbol: Array) -> ArmObservation:
        return ArmObservation(jnp.where(self.arms == action, 1.0, 0.0), symbol[0])


class FullInformationFeedback(NamedTuple):
    """Every arm reveals all losses."""

    arms: HostOrDeviceArray

    def get_action_probabilities(self, p: ParetoVector) -> ActionVector:
        return p

    def get_observation_rates(self, p: ParetoVector) -> ParetoVector:
        return jnp.ones_like(p)

    def read_observation(self, action: Index, symbol: Array) -> ArmObservation:
        return ArmObservation(jnp.ones_like(symbol), symbol)


class GraphFeedback(NamedTuple):
    """Arm a reveals the loss of arm b where `adjacency[a, b]` is 1."""

    arms: HostOrDeviceArray
    adjacency: HostOrDeviceArray

    def get_action_probabilities(self, p: ParetoVector) -> ActionVector:
        return p

    def get_observation_rates(self, p: ParetoVector) -> ParetoVector:
        return p @ self.adjacency

    def read_observation(self, action: Index, symbol: Array) -> ArmObservation:
        return ArmObservation(jnp.asarray(self.adjacency)[action], symbol)


class DuelingFeedback(NamedTuple):
    """Two arms are drawn independently. The observed loss of each is (1 + its loss - the other's loss)/2."""

    arms: HostOrDeviceArray
    pairs: HostOrDeviceArray  # int [k, 2]

    def get_action_probabilities(self, p: ParetoVector) -> ActionVector:
        ordering_counts = np.where(np.arange(len(p)) > 0, 2, 1)  # two distinct arms can be drawn in either order
        return jnp.concatenate([p[i] * p[i:] * ordering_counts[: len(p) - i] for i in range(len(p))])

    def get_observation_rates(self, p: ParetoVector) -> ParetoVector:
        return 2 * p

    def read_observation(self, action: Index, symbol: Array) -> ArmObservation:
        first, second = (jnp.where(self.arms == arm, 1.0, 0.0) for arm in jnp.asarray(self.pairs)[action])
        return ArmObservation(first + second, 0.5 + (first - second) * (0.5 * symbol[0]))


type FeedbackModel = BanditFeedback | FullInformationFeedback | GraphFeedback | DuelingFeedback


def make_feedback_model(game: Any) -> FeedbackModel:
    """Return the cheapest model that describes the feedback of `game`, a `GraphGame` or a `DuelingGame`."""
    arms = np.arange(game.dimension)
    if game.pairs is not None:
        return DuelingFeedback(arms, game.pairs)
    if game.is_bandit:
        return BanditFeedback(arms)
    if game.adjacency.all():
        return FullInformationFeedback(arms)
    return GraphFeedback(arms, game.adjacency.astype(float))
