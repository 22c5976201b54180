"""The game model that a round uses: it samples outcomes, and gives their feedback, losses and log-probabilities.

An environment supplies the *mean* of each round's outcome: a distribution in a finite game, and θ in a linear game.
Only gradient estimators read the log-probabilities, so a simulation removes them as dead code.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pmjax.core.pytree_dataclass import static
from pmjax.core.randomness import Now, sample_categorical
from pmjax.core.types import ActionVector, BoolScalar, HostOrDeviceArray, Index, PyTree, RandomBits, Scalar


class Outcome(NamedTuple):
    """An environment's move in one round.

    Attributes:
        x: the outcome: an index in a finite game, and a `VectorOutcome` in a linear game.
        loss: [k], the actions' expected losses in units of `Rules.scale`, up to a constant. Regret is computed from it.
        mean: [d], the mean with which `x` was sampled.
        log_probability: log P of everything that the environment sampled in this round.
        event_probabilities: the probabilities of all events that it could have sampled, from which gradient
            estimators detect the events that are too rare to sample.
        is_valid: whether `mean` is in the game's domain.
        clean_loss: [k], `loss` without corruption. None means `loss`.
        comparator_gap: with contexts, the comparator's loss minus the minimum of `loss`. None means 0.
        clean_comparator_gap: the same for `clean_loss`. None means `comparator_gap`.
    """

    x: PyTree
    loss: ActionVector
    mean: Array
    log_probability: ArrayLike = 0.0
    event_probabilities: ArrayLike = 1.0
    is_valid: ArrayLike = True
    clean_loss: ActionVector | None = None
    comparator_gap: Array | None = None
    clean_comparator_gap: Array | None = None

    def fill_defaults(self) -> Outcome:
        """Return the outcome with each field that is None replaced by the value that it stands for."""
        comparator_gap = jnp.float32(0) if self.comparator_gap is None else self.comparator_gap
        return self._replace(
            clean_loss=self.loss if self.clean_loss is None else self.clean_loss,
            comparator_gap=comparator_gap,
            clean_comparator_gap=comparator_gap if self.clean_comparator_gap is None else self.clean_comparator_gap,
        )


@dataclass(frozen=True, kw_only=True)
class Rules(ABC):
    """A game's arrays and its sampling model. It is constructed on the host, and completed by `scale_losses` in JAX.

    Regret depends only on the differences between the actions' losses under each outcome. Losses are therefore given
    relative to each column's minimum, so that float32 resolves small differences beside a large common cost.

    Attributes:
        loss: [k, d], the loss matrix in the game's units.
        excess_loss: [k, d], (loss - column minimum) / scale, in [0, 1].
        scale: the unit of `excess_loss`, in the game's units.
        domain: the set that contains the mean: "simplex", "box" or "space".
        n_features: the length of a context, or 0.
    """

    loss: Any
    excess_loss: Any = None
    scale: Any = None
    domain: str = static("simplex")
    n_features: int = static(0)

    def scale_losses(self) -> Self:
        """Return a copy with `excess_loss` and `scale` computed. Call it with x64 enabled."""
        excess = self.loss - lax.stop_gradient(self.loss.min(axis=0))
        scale = lax.stop_gradient(jnp.where(excess.max() > 0, excess.max(), 1))
        return replace(self, excess_loss=excess / scale, scale=scale)

    @property
    def n_actions(self) -> int:
        return self.loss.shape[0]

    @property
    def n_outcomes(self) -> int:
        """d, the length of a mean."""
        return self.loss.shape[1]

    @property
    def max_gap(self) -> Array:
        """The maximum gap of any action that is optimal under some outcome, in units of `scale`. 1 if that is 0."""
        gaps = self.excess_loss - self.excess_loss.min(axis=0)
        max_gap = jnp.where(gaps.min(axis=1) == 0, gaps.max(axis=1), 0).max()
        return jnp.where(max_gap > 0, max_gap, 1)

    @property
    def has_noiseless_observations(self) -> bool:
        """Whether a symbol is a continuous function of the mean, and so has no score. Only on the host."""
        return False

    def compute_expected_losses(self, mean: Array, residual: Array | None = None) -> ActionVector:
        """Return the expected losses [..., k] under `mean` [..., d], in units of `scale` and up to a constant."""
        return mean @ self.excess_loss.T

    def compute_residual(self, mean: Array) -> Array | None:
        """Return the float64 `mean` minus its float32 value, or None if float32 is precise enough for this game."""
        return None

    def make_zero_context(self) -> Array | None:
        return jnp.zeros(self.n_features, jnp.float32) if self.n_features else None

    @abstractmethod
    def sample_outcome(
        self, mean: Array, loss: ActionVector, now: Now, bits: RandomBits, residual: Array | None = None
    ) -> Outcome:
        """Sample an outcome with `mean` [d], whose `expected_losses` are `loss` [k].

        `residual` is the result of `compute_residual`, if the mean is known in float64.
        """

    @abstractmethod
    def replay_outcome(self, recorded: Array, residual: Array | None = None) -> Outcome:
        """Return the outcome that a log has `recorded`: an index, or a vector [d] with its float32 `residual`."""

    @abstractmethod
    def sample_feedback(self, action: Index, x: PyTree, now: Now) -> Array:
        """Return the symbol that `action` reveals under outcome `x`, with any observation noise sampled from `now`."""

    def compute_symbol_residual(self, action: Index, x: PyTree, now: Now, symbol: Array) -> Array | None:
        """Return the float64 `sample_feedback` minus `symbol`, or None if float32 is precise enough for this game."""
        return None

    @abstractmethod
    def compute_realized_losses(self, x: PyTree) -> ActionVector:
        """Return the realized losses [k] under outcome `x`, in units of `scale` and up to a constant."""

    @abstractmethod
    def compute_action_loss(self, loss_matrix: Array, action: Index, outcome: Array) -> Scalar:
        """Return the loss of `action` under the materialized `outcome`, in the units of `loss_matrix`, [k, d]."""

    def materialize_outcome(self, x: PyTree) -> Array:
        """Return outcome `x` in the form that `Played.outcome` has."""
        return x

    def get_outcome_residual(self, x: PyTree) -> Array | None:
        """Return the float64 outcome minus `materialize_outcome(x)`, or None if float32 is precise enough."""
        return None

    def select_x(self, condition: BoolScalar, on_true: PyTree, on_false: PyTree) -> PyTree:
        """Return the `Outcome.x` that `condition` selects."""
        return jax.tree.map(lambda first, second: jnp.where(condition, first, second), on_true, on_false)

    def select_outcome(self, condition: BoolScalar, on_true: Outcome, on_false: Outcome) -> Outcome:
        """Return the outcome that `condition` selects. The events of the other get the constant probability 1."""
        true_events = jnp.where(condition, jnp.ravel(on_true.event_probabilities), 1)
        false_events = jnp.where(condition, 1, jnp.ravel(on_false.event_probabilities))
        options = [x._replace(x=None, event_probabilities=None).fill_defaults() for x in (on_true, on_false)]  # type: ignore[arg-type]
        selected = jax.tree.map(lambda first, second: jnp.where(condition, first, second), *options)
        return selected._replace(
            x=self.select_x(condition, on_true.x, on_false.x),
            event_probabilities=jnp.append(true_events, false_events),
        )

    def compute_noise_log_probability(self, action: Index, x: PyTree, symbol: Array) -> Scalar:
        """Return log P(symbol | action, x), up to a constant. It is 0 in a game without observation noise."""
        return jnp.float32(0)

    @abstractmethod
    def compute_revealed_log_probability(self, action: Index, outcome: Outcome, symbol: Array) -> Scalar:
        """Return log P of the part of `outcome` that `action` reveals and of the noise, given `outcome.mean`.

        The hidden part is marginalized out, which lowers the variance of a score.
        """

    def compute_log_probability(self, action: Index, outcome: Outcome, symbol: Array, marginalize: bool) -> Scalar:
        """Return log P of what the environment and the game sampled, or with `marginalize` of what was revealed."""
        if marginalize:
            return self.compute_revealed_log_probability(action, outcome, symbol)
        return self.compute_noise_log_probability(action, outcome.x, symbol) + outcome.log_probability


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class FiniteRules(Rules):
    """The model of a finite game, whose outcome is an index. `signal` is int [k, d], the symbol of each cell."""

    signal: HostOrDeviceArray

    def sample_outcome(
        self, mean: Array, loss: ActionVector, now: Now, bits: RandomBits, residual: Array | None = None
    ) -> Outcome:
        index, is_valid = sample_categorical(bits, mean)
        return Outcome(index, loss, mean, jnp.log(mean[index]), mean, is_valid)

    def replay_outcome(self, recorded: Array, residual: Array | None = None) -> Outcome:
        index = jnp.asarray(recorded, jnp.int32)
        return Outcome(
            index, self.compute_realized_losses(index), jax.nn.one_hot(index, self.n_outcomes, dtype=jnp.float32)
        )

    def sample_feedback(self, action: Index, x: Index, now: Now) -> Index:
        return jnp.asarray(self.signal)[action, x]

    def compute_realized_losses(self, x: Index) -> ActionVector:
        return self.excess_loss[:, x]

    def compute_action_loss(self, loss_matrix: Array, action: Index, outcome: Index) -> Scalar:
        return loss_matrix[action, outcome]

    def compute_revealed_log_probability(self, action: Index, outcome: Outcome, symbol: Array) -> Scalar:
        is_consistent = jnp.asarray(self.signal)[action] == symbol
        return jnp.log(jnp.maximum(is_consistent @ outcome.mean, 1e-30))
