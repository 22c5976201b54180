"""The interfaces of FTRL's learning rates and explorers. Like a learner, each has its own data and state."""

import abc
from typing import Any, NamedTuple, Self

import numpy as np

from pmjax.core.action_groups import ActionSubset, make_share_matrix
from pmjax.core.randomness import Now
from pmjax.core.types import ActionVector, Constant, Index, ParetoVector, PyTree, Report, Scalar
from pmjax.ftrl.estimators import FixedEstimator, make_fixed_estimator
from pmjax.ftrl.regularizers import Component, Regularizer, Weights
from pmjax.games.analysis import analyze
from pmjax.games.base import AnyGame
from pmjax.util.errors import InputError


class Sizes(NamedTuple):
    """The dimensions of a game. They are the `data` of a component that does not override `setup`.

    >>> from pmjax.games import matching_pennies
    >>> ScaledGame(matching_pennies(cost=1), scale=1.0, horizon=1000).sizes
    Sizes(n_actions=3.0, n_leaders=2.0, n_symbols=2.0, horizon=1000.0)
    """

    n_actions: Constant  # k
    n_leaders: Constant  # K
    n_symbols: Constant  # m
    horizon: Constant  # T


class ScaledGame(NamedTuple):
    """The argument of a component's `setup`: the game of the played actions, and the unit of loss.

    q is a distribution over K *leaders*: the Pareto actions, with duplicates counted once.

    >>> from pmjax.games import matching_pennies
    >>> ScaledGame(matching_pennies(cost=1), scale=1.0, horizon=1000).pareto.tolist()
    [[1.0, 0.0], [0.0, 1.0], [0.0, 0.0]]

    Attributes:
        game: a `Game`, or a `LinearGame` if the explorer supports it.
        excess: [k, d], what `ClippedLosses` removes from the losses, in the game's units.
    """

    game: Any
    scale: float
    horizon: int
    excess: np.ndarray | float = 0.0

    @property
    def pareto(self) -> np.ndarray:
        """[k, K]: `pareto @ q` divides each leader's weight equally among its actions."""
        return make_share_matrix(analyze(self.game).leaders, self.game.n_actions)

    @property
    def loss(self) -> np.ndarray:
        """[k, d]: the losses minus `excess` and minus each outcome's minimum over the leaders, in units of `scale`."""
        analysis = analyze(self.game)
        return analysis.scaled_loss * (analysis.scale / self.scale) - self.excess / self.scale

    @property
    def fixed(self) -> FixedEstimator:
        """An unbiased estimator in units of `scale`, for any game. Store it in `data` and call G(action, symbol)."""
        return make_fixed_estimator(self.game, self.scale)

    @property
    def estimator(self) -> np.ndarray:
        """[k, m, K]: the entries of `fixed` in a finite game. It is the unbiased estimator of minimum max-norm."""
        return np.asarray(self.fixed[0])

    @property
    def c_g(self) -> float:
        """c_G = max(1, k max|G|)."""
        return max(1.0, self.game.n_actions * self.fixed.max_norm)

    @property
    def sizes(self) -> Sizes:
        symbol_count = self.game.n_symbols if self.game.is_finite else self.game.n_observations
        return Sizes(*map(float, (*self.pareto.shape, symbol_count, self.horizon)))


class Leader(NamedTuple):
    """The input of an explorer's `plan`: the regulariser's weights at this round's β.

    >>> def compute_exploration_rate(leader: Leader):
    ...     return leader.weights.doubt / leader.beta
    >>> weights = Weights(np.array([0.5, 0.5]), np.log(2), 0.5)
    >>> compute_exploration_rate(Leader(weights, beta=10, regularizer=None, now=None))
    0.05

    Attributes:
        lag: [K], (Y - min(Y + penalty))/β, with the explorer's penalty, which is 0 by default.
    """

    weights: Weights
    beta: Scalar
    regularizer: Regularizer
    now: Now
    lag: ParetoVector | None = None


class Play(NamedTuple):
    """The output of an explorer's `plan`.

    >>> q = np.array([1.0, 0.0])
    >>> gamma = 0.5
    >>> Play((1 - gamma) * q + gamma / 2, cost=1 / gamma, report={"gamma": gamma}).p.tolist()
    [0.75, 0.25]

    Attributes:
        p: [k], the distribution of the action.
        cost: the stability term, which the learning rate balances against the entropy.
        report: quantities that `simulate(record=...)` can store.
    """

    p: ActionVector
    cost: Scalar
    report: Report = {}


class StatefulComponent(Component):
    """Base class of `Rate` and `Explorer`."""

    def setup(self, scaled: ScaledGame) -> PyTree:
        """Return the `data` of the other methods. It runs before the first round, and can use NumPy.

        It may read numeric fields under the same conditions as `Learner.setup`.
        """
        return scaled.sizes

    def init(self, data: PyTree) -> PyTree:
        """Return the state before the first round."""
        return ()


class Rate(StatefulComponent):
    """A schedule for the inverse learning rate β = 1/η, which divides the cumulative loss estimate.

    >>> class Linear(Rate):
    ...     slope: float = 0.1
    ...     def beta(self, data, state, now):
    ...         return 10 + self.slope * now.t
    >>> Linear(slope=0.2)
    Linear(slope=0.2)
    """

    @abc.abstractmethod
    def beta(self, data: PyTree, state: PyTree, now: Now) -> Scalar:
        """Return this round's β."""

    def update(self, data: PyTree, state: PyTree, weights: Weights, cost: Scalar) -> PyTree:
        """Return the next state, given this round's `weights` and the explorer's `cost`."""
        return state


class Explorer(StatefulComponent):
    """Computes the action distribution p from q, and a loss estimate from the observed symbol.

    >>> class Greedy(Explorer):  # for full information
    ...     def setup(self, scaled):
    ...         return scaled.pareto, scaled.estimator
    ...     def plan(self, data, state, leader):
    ...         return state, Play(data[0] @ leader.weights.q, cost=1.0)
    ...     def estimate(self, data, state, action, symbol):
    ...         return data[1][action, symbol]
    >>> Greedy().actions()
    'needed'
    """

    def plays(self, game: AnyGame) -> bool:
        """Return whether the explorer supports `game`. In a `LinearGame`, a symbol is the m observed numbers."""
        return game.is_finite

    def actions(self) -> ActionSubset:
        """Return which subset of a game's actions the explorer plays. `setup` gets the game of that subset.

        The subsets are "needed", "useful", "pareto" and "all"; see `Analysis`.
        """
        return "needed"

    def for_gradients(self) -> Self:
        """Return the variant of this explorer that `expected_regret` runs."""
        return self

    @abc.abstractmethod
    def plan(self, data: PyTree, state: PyTree, leader: Leader) -> tuple[PyTree, Play]:
        """Return the state that `estimate` and `observe` receive, and this round's `Play`."""

    @abc.abstractmethod
    def estimate(self, data: PyTree, state: PyTree, action: Index, symbol: Index) -> ParetoVector:
        """Return G(action, symbol), [K]. `FTRL` divides it by the probability with which `action` was drawn."""

    def observe(self, data: PyTree, state: PyTree, action: Index, symbol: Index) -> PyTree:
        """Return the state for the next round. It is called after `estimate`."""
        return state

    def apply_propensity(self, data: PyTree, state: PyTree, action: Index, propensity: Scalar) -> PyTree:
        """Return the state for `estimate` and `observe` if another policy drew `action`, with probability `propensity`.

        An unbiased G needs no change. An explorer that clips G in proportion to its own p must widen the clip here.
        """
        return state

    def add_penalty(self, data: PyTree, state: PyTree, estimates: ParetoVector, now: Now) -> ParetoVector:
        """Return the cumulative `estimates` Y plus any losses that G omits. The result determines this round's q."""
        return estimates

    def unit(self, data: PyTree, state: PyTree) -> Scalar | float:
        """Return the unit of G, if it is learnt online. `FTRL` divides the cumulative estimate by it."""
        return 1.0

    def totals(self, data: PyTree, state: PyTree) -> Report:
        """Return statistics of the run so far, for `Result.totals`."""
        return {}


class ExplorerWrapper(Explorer):
    """Base class for an explorer that modifies another. Its data and its state hold those of `explorer` as `inner`."""

    explorer: Explorer

    def validate(self) -> None:
        check_component("explorer", self.explorer, Explorer)

    def actions(self) -> ActionSubset:
        return self.explorer.actions()

    def for_gradients(self) -> Self:
        return self.replace(explorer=self.explorer.for_gradients())

    def totals(self, data: PyTree, state: PyTree) -> Report:
        return self.explorer.totals(data.inner, state.inner)


def check_component(name: str, value: object, expected_class: type[Component]) -> None:
    """Raise an InputError unless the field `name` holds an instance of `expected_class`."""
    if not isinstance(value, expected_class):
        raise InputError(f"{name} is {value!r:.60}. It must be an instance of pmjax.ftrl.{expected_class.__name__}.")


type Parts = tuple[Regularizer, Rate, Explorer]
