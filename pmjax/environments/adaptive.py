"""An adversary that reacts to the learner's distribution."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.environment import Turn
from pmjax.core.rules import Rules
from pmjax.core.types import Index, OutcomeVector
from pmjax.engines.graph import Graph
from pmjax.engines.tracing import bypass_trace_cache
from pmjax.environments.distribution import DistributionEnvironment, OutcomeDistribution
from pmjax.games.base import AnyGame
from pmjax.util.errors import InputError
from pmjax.util.validation import check_number, is_traced

_MIN_TEMPERATURE = 1e-5  # splits the choice equally among candidates that tie up to rounding


class AdaptiveData(NamedTuple):
    candidates: Array | None  # [n, d], the means to choose from. None stands for the identity matrix
    scaled_gaps: Array  # [n, k], the actions' gaps under each candidate, divided by the temperature


class Adaptive(DistributionEnvironment):
    """An adversary that sees the learner's distribution p_t, but not its action, before it chooses ν_t.

    By default it is greedy: it chooses the candidate under which p_t has the most regret in this round, and splits
    ties equally. That is not a worst case over the whole run, because it ignores what the learner observes. A fixed
    distribution from `hardest_distribution`, or an environment trained through `expected_regret`, can cause much more
    regret.

    >>> import jax.numpy as jnp
    >>> contrarian = Adaptive(lambda p, t: jnp.array([p[0], 1 - p[0]]))

    Args:
        strategy: a JAX function from p_t [k] and the round t, counted from 0, to ν_t [d]. It replaces the greedy rule.
        distributions: [n, d], the candidates. By default they are the single outcomes in a finite game, the vectors in
            which all arms but one lose 1 in a game of arms, and the unit vectors in any other linear game.
        temperature: above 0, the choice is a softmax and expected regret is differentiable. Its unit is the maximum gap
            of any action that is optimal under some outcome.
    """

    is_builtin = True
    is_oblivious: ClassVar[bool] = False
    rows_field: ClassVar[str] = "distributions"
    distribution_field: ClassVar[str | None] = "distributions"
    has_row_axis: ClassVar[bool] = True

    strategy: Callable[[Array, Array], Array] | None = None
    distributions: Any = None
    temperature: float = 0.0

    def normalize_fields(self) -> dict[str, Any]:
        return {} if self.distributions is None else super().normalize_fields()

    def validate(self) -> None:
        check_number("temperature", self.temperature)
        if self.strategy is not None and not callable(self.strategy):
            raise InputError(f"strategy is {self.strategy!r:.60}. Give a function of (p, t), or name distributions=.")
        if self.distributions is not None:
            if self.strategy is not None:
                raise InputError("Adaptive got both a strategy and distributions. Give one of them.")
            super().validate()

    def check_smooth(self, game: AnyGame, moving: set[str]) -> None:
        is_argmax = self.strategy is None and not is_traced(self.temperature) and self.temperature == 0
        if is_argmax and moving:
            raise InputError(
                "Adaptive's choice jumps when two distributions tie, so expected regret is not smooth. "
                "Give it a temperature above 0, such as 0.05."
            )
        if self.strategy is not None and moving & {"learner", "loss"}:
            with bypass_trace_cache():
                graph = Graph(jax.make_jaxpr(self.strategy)(np.zeros(game.n_actions, np.float32), np.int32(0)))
            if operation := graph.find_discontinuity([True, False]):
                raise InputError(
                    f"The adversary's strategy applies {operation!r} to p, so expected regret may jump as the learner "
                    "changes. Write the strategy with smooth operations, such as a sigmoid in place of a comparison."
                )

    def setup(self, rules: Rules, horizon: Index) -> AdaptiveData | None:
        if self.strategy is not None:
            return None
        if self.distributions is not None:
            candidates, losses, _ = self.make_distribution(rules)
        elif rules.domain == "box":
            candidates, losses, _ = OutcomeDistribution.from_mean(1 - jnp.eye(rules.n_outcomes), rules)
        else:
            candidates = None
            losses = rules.excess_loss.T
        temperature = jnp.maximum(self.temperature, _MIN_TEMPERATURE) * rules.max_gap
        return AdaptiveData(candidates, (losses - losses.min(axis=1, keepdims=True)) / temperature)

    def probabilities(self, data: AdaptiveData, state: tuple[()], turn: Turn) -> OutcomeVector:
        if self.strategy is not None:
            return self.strategy(turn.p, turn.now.t)
        weights = jax.nn.softmax(data.scaled_gaps @ turn.p)
        return weights if data.candidates is None else weights @ data.candidates
