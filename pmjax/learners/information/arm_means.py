"""Least squares in a bandit or feedback graph, where V is diagonal and a round takes O(k) operations."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from pmjax.core.learner import Observation
from pmjax.core.randomness import Now
from pmjax.core.types import ActionVector, HostOrDeviceArray, Index, Scalar


class GraphModel(NamedTuple):
    """The feedback graph of k arms."""

    arms: HostOrDeviceArray  # 0, ..., k - 1
    adjacency: HostOrDeviceArray | None  # None in a bandit

    def get_observed_arms(self, action: Index) -> Array:
        return self.arms == action if self.adjacency is None else self.adjacency[action]

    def get_observers(self, arm: Index) -> Array:
        return self.arms == arm if self.adjacency is None else self.adjacency.T[arm]


class ConfidenceIntervals(NamedTuple):
    """The counterpart of `ConfidenceEllipsoid` for a `GraphModel`."""

    model: GraphModel
    losses: ActionVector
    variances: ActionVector  # float32: a diagonal V⁻¹ has no cancellation
    is_pareto: bool = True
    prior_bias: float = 0

    def get_max_gaps(self, leader: Index) -> Array:
        return self.model.arms != leader

    def compute_widths(self, leader: Index) -> ActionVector:
        return jnp.sqrt(self.variances + self._get_variance(leader))

    def compute_directed_information(self, leader: Index, challenger: Index) -> ActionVector:
        about_leader = self.model.get_observers(leader) * self._get_variance(leader) ** 2
        about_challenger = self.model.get_observers(challenger) * self._get_variance(challenger) ** 2
        return 4 * (about_leader + about_challenger)  # a reading is twice the loss

    def _get_variance(self, arm: Index) -> Scalar:
        return jnp.where(self.model.arms == arm, self.variances, 0).sum()


class ArmMeansState(NamedTuple):
    """The counterpart of `LeastSquaresState` for a `GraphModel`."""

    counts: Array  # int32 [k]
    sums: Array  # [k]: of the observed losses minus 1/2

    @classmethod
    def create(cls, model: GraphModel) -> Self:
        return cls(jnp.zeros(len(model.arms), jnp.int32), jnp.zeros(len(model.arms)))

    def compute_confidence_set(self, model: GraphModel, now: Now) -> ConfidenceIntervals:
        prior_count = 1 / len(self.counts)
        inverse_counts = 1 / (self.counts.astype(float) + prior_count)
        return ConfidenceIntervals(model, self.sums * inverse_counts, jnp.float32(inverse_counts) / 4)

    def add_observation(self, model: GraphModel, observation: Observation) -> ArmMeansState:
        is_observed = model.get_observed_arms(observation.action)
        centered_losses = jnp.where(is_observed, observation.symbol.astype(float) - 1 / 2, 0)
        return ArmMeansState(self.counts + is_observed, self.sums + centered_losses)
