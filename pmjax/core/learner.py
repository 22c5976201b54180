"""The interface of a learner, whose methods are written for a single run."""

from typing import Any, ClassVar, NamedTuple

from jax import Array

from pmjax.core.declarations import reset_inherited_declaration
from pmjax.core.pytree_dataclass import PyTreeDataclass, runtime_abstractmethod
from pmjax.core.randomness import Now
from pmjax.core.types import ActionVector, HostOrDeviceArray, Index, PyTree, Report
from pmjax.games.base import AnyGame
from pmjax.games.game import Game
from pmjax.games.linear import LinearGame


class GameData(NamedTuple):
    """The default result of `Learner.setup` in a finite game."""

    loss: HostOrDeviceArray  # [k, d], scaled into [0, 1]
    signal_matrix: HostOrDeviceArray  # [k, m, d], 1 where the action gives the symbol under the outcome


class LinearData(NamedTuple):
    """The default result of `Learner.setup` in a linear game."""

    losses: HostOrDeviceArray  # [k, n]
    observations: HostOrDeviceArray  # [k, m, n]


class Decision(NamedTuple):
    """The result of `Learner.decide`.

    >>> import jax.numpy as jnp
    >>> class Alternating(Learner):
    ...     def decide(self, data, state, now):
    ...         action = now.t % len(data.loss)
    ...         return Decision(jnp.eye(len(data.loss))[action], state, report={"turn": action})

    Attributes:
        p: [k], the distribution from which the action is drawn.
        state: the state that `update` receives.
        report: named quantities that `simulate(record=...)` can store. Those that are not recorded cost nothing.
        visible: [k], what an adaptive adversary sees instead of `p`. Set it if `p` reveals an internal random draw.
    """

    p: ActionVector
    state: PyTree
    report: Report = {}
    visible: ActionVector | None = None


class Observation(NamedTuple):
    """The feedback of one round.

    Attributes:
        action: the index of the action that was played.
        symbol: the index of the symbol. In a linear game, the m observed numbers.
        p: [k]. `p[action]` is the probability with which the action was drawn. If a logging policy drew it, every
            entry is that propensity. Dividing by the sum of `p` over all the actions that reveal a quantity is then
            unbiased too.
        now: the round in which the action was played.
        target_p: [k], the learner's own distribution if a logging policy drew the action, else None.
        symbol_residual: in a linear game, [m], the float64 observation minus `symbol`. None means 0.
    """

    action: Index
    symbol: Array
    p: ActionVector
    now: Now
    target_p: ActionVector | None = None
    symbol_residual: Array | None = None


class DelayedObservation(Observation):
    """An `Observation` that may arrive after later rounds have been decided and other observations applied."""


class Learner(PyTreeDataclass):
    """A learner: declare its constants as fields, and write `init`, `probabilities` and `update` in JAX.

    The state is any pytree of arrays with fixed shapes. The methods are traced in 32 bits whatever JAX's settings.
    Learners held in fields, also inside tuples, lists and dictionaries, are specialised to the game automatically.

    A subclass is a frozen dataclass and a pytree. `normalize_fields()` may return fields to replace at construction,
    and `validate()` may raise a ValueError; under `jit` or `grad` the fields are tracers. `replace(**changes)` returns
    a modified copy. `setup` may read numeric fields, but `expected_regret` then cannot differentiate in them. If it
    reads a `per_run` field, it is called once for each distinct value.

    The methods are traced on every simulation, so they see the current value of a global or a closure. A changed value,
    or a new `jax.pure_callback` function, causes a new compilation. A `jax.new_ref` must be created inside a method,
    because all runs would share one from outside. A run whose p is not a distribution gets NaN regret and a warning.

    Elementwise operations, reductions, small products, scalar indexing, `scan` and `fori_loop` are vectorised over the
    runs. Index arrays, sorting and `jnp.linalg` go through `jax.vmap`, which is much slower. A `lax.cond` on a value
    that differs between runs executes both branches, and `lax.while_loop` iterates until the last run has finished; see
    `while_rarely`.

    >>> import jax.numpy as jnp
    >>> class Coin(Learner):
    ...     heads: float = 0.5
    ...     def probabilities(self, data, state, now):
    ...         return jnp.array([self.heads, 1 - self.heads])
    >>> Coin(heads=0.3).label
    'coin(heads=0.3)'
    """

    continuous: ClassVar[bool] = False
    """Set it if the probabilities are continuous in the fields and the losses, although the code compares them.

    Otherwise `expected_regret` rejects a derivative in a value that is compared or rounded, because it would be biased.
    """

    contextual: ClassVar[bool] = False
    """Set it if the learner requires `now.context`."""

    supports_delay: ClassVar[bool] = False
    """Set it if `update` is correct for late feedback, although pmjax cannot verify that from the code.

    It waives three checks: that `update` does not recompute p from the current state, that it changes no array which
    `decide` changes, and that it overwrites no array from which `decide` derives other state. An `FTRL` subclass with
    the explorer `LeastSquares` needs it, since that discounts its counts in `decide`.
    """

    is_specialized: ClassVar[bool] = False
    """True for the adapters that `for_game` returns. Neither they nor the learners in them are specialised again."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        reset_inherited_declaration(cls, "continuous")
        if "decide" in vars(cls) and cls.probabilities is Learner.probabilities:
            # `decide` replaces the abstract method, so install a concrete copy of it.
            cls.probabilities = lambda *arguments: Learner.probabilities(*arguments)  # type: ignore[assignment]

    @classmethod
    def plays(cls, game: AnyGame) -> bool:
        """Return whether the learner supports this kind of game. No other kind reaches `for_game` and `setup`.

        By default it supports finite games or, if it holds other learners, the games that those support.
        """
        return isinstance(game, Game)

    def for_game(self, game: Any) -> Learner:
        """Return the learner specialised to `game`. Raise a ValueError if it cannot play that game."""
        return self

    def for_gradients(self) -> Learner:
        """Return the variant of this learner that `expected_regret` runs."""
        return self

    def setup(self, game: Any, horizon: int) -> PyTree:
        """Return the `data` of the other methods: a pytree of arrays, computed on the host with NumPy.

        In a finite game the default has `loss` [k, d], scaled into [0, 1], and `signal_matrix` [k, m, d]. In a linear
        game it has `losses` [k, n] and `observations` [k, m, n]. `game.n_features` is the length of a context.
        """
        if isinstance(game, LinearGame):
            return LinearData(game.losses, game.observations)
        return GameData(game.unit_loss, game.signal_matrix)

    def init(self, data: PyTree) -> PyTree:
        """Return the state before the first round."""
        return ()

    @runtime_abstractmethod
    def probabilities(self, data: PyTree, state: PyTree, now: Now) -> ActionVector:
        """Return the distribution of the next action, [k].

        `now.t` is the round, counted from 0, and `now.context` is the context [D] or None. `now.context_residual` is
        the float64 context minus its float32 value, or None for 0; add it after subtracting a large offset.

        `now.uniform(shape)` and `now.normal(shape)` give independent draws on every call, also in each iteration of a
        `lax.scan`. Under `jax.vmap` one call serves all elements, so draw the whole shape outside it. Calls with the
        same `stream=`, an integer from 1 that may be traced, give the same numbers within a round. Stream 0 is that of
        the first call without a stream, and of the built-in learners.
        """
        return self.decide(data, state, now).p

    def decide(self, data: PyTree, state: PyTree, now: Now) -> Decision:
        """Return this round's `Decision`. Override it instead of `probabilities` to change the state or to report."""
        return Decision(self.probabilities(data, state, now), state)

    def update(self, data: PyTree, state: PyTree, observation: Observation) -> PyTree:
        """Return the state after a round, with the structure, shapes and dtypes of the initial state.

        `observation` has the `action`, its `symbol` as numbered in `game.signal`, the distribution `p` from which the
        action was drawn, and the round's `now`. On another policy's log, every entry of `p` is the logged propensity,
        and `target_p`, which is otherwise None, is the learner's own distribution.
        """
        return state

    def totals(self, data: PyTree, state: PyTree) -> Report:
        """Return named statistics of the whole run, for `Result.totals`.

        A total or a recorded report may not share its name with another, or with a quantity that the simulator records.
        `simulate` warns if a total named "unconverged_rounds" is not zero.
        """
        return {}
