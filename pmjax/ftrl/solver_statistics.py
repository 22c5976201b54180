"""Per-run statistics of an explorer's optimisation problem."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.summation import RunningSum
from pmjax.core.types import Constant, Report


class SolverStatistics(NamedTuple):
    """Sums and maxima over the rounds of one run."""

    sums: RunningSum  # [4]: of 1, the objective value, the gap and the step count
    maxima: Array  # [2]: of the objective value and the gap

    @classmethod
    def make_empty(cls) -> Self:
        return cls(RunningSum.of(jnp.zeros(4)), jnp.full(2, -jnp.inf, jnp.float32))

    def add_round(self, value: Constant, gap: Constant = 0, step_count: Constant = 0) -> SolverStatistics:
        terms = jax.lax.stop_gradient(jnp.array([1, value, gap, step_count], jnp.float32))
        return SolverStatistics(self.sums.add(terms), jnp.maximum(self.maxima, terms[1:3]))

    def summarize_values(self) -> Report:
        """Return the mean and the maximum of the objective value."""
        return {"mean_value": self.sums.total[1] / self.sums.total[0], "max_value": self.maxima[0]}

    def summarize_convergence(self) -> Report:
        """Return the mean and the maximum of the gap, and the mean step count."""
        _, _, mean_gap, mean_step_count = self.sums.total / self.sums.total[0]
        return {"mean_gap": mean_gap, "max_gap": self.maxima[1], "steps_per_round": mean_step_count}


class UnconvergedCounter(NamedTuple):
    """The number of rounds in which the solver missed its tolerance."""

    round_count: Array

    def read_version_1(self, leaves: Iterator[np.ndarray]) -> Self:
        """Keep the initial count, because version 1 of the agent file has none."""
        return self
