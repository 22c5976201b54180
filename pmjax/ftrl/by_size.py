"""An explorer that delegates to one of two others, depending on the size of the game."""

from typing import NamedTuple, Self

from pmjax.core.action_groups import ActionSubset
from pmjax.core.randomness import Now
from pmjax.core.types import Index, ParetoVector, PyTree, Report, Scalar
from pmjax.ftrl.components import Explorer, Leader, Play, ScaledGame, check_component
from pmjax.ftrl.exo.selection import estimate_newton_cost
from pmjax.games.analysis import analyze
from pmjax.games.game import Game

_MAX_ACTIONS = 8
_MAX_STEP_COST = 2**15


def is_small_game(game: Game) -> bool:
    """Return whether `game` is small enough for the full exploration program to be worth its running time."""
    if game.n_actions > _MAX_ACTIONS:
        return False
    return estimate_newton_cost(game, len(analyze(game).leaders), False, _MAX_STEP_COST) <= _MAX_STEP_COST


class BySizeData(NamedTuple):
    """The list of the selected explorer holds its data, and the other list is empty. The selection is thus static."""

    small: list[PyTree]
    large: list[PyTree]


class BySize(Explorer):
    """Uses `small` for at most 8 actions if a solver step takes at most 2¹⁵ operations, and `large` otherwise.

    Both play the subset of actions that `large` requests.

    >>> from pmjax.ftrl import LeastSquares, Optimizing
    >>> BySize(Optimizing(), LeastSquares())
    BySize(small=Optimizing(), large=LeastSquares())
    """

    small: Explorer
    large: Explorer

    is_builtin = True

    @property
    def continuous(self) -> bool:  # type: ignore[override]
        return self.small.continuous and self.large.continuous

    def validate(self) -> None:
        check_component("small", self.small, Explorer)
        check_component("large", self.large, Explorer)

    def actions(self) -> ActionSubset:
        return self.large.actions()

    def for_gradients(self) -> Self:
        return self.replace(small=self.small.for_gradients(), large=self.large.for_gradients())

    def setup(self, scaled: ScaledGame) -> BySizeData:
        if is_small_game(scaled.game):
            return BySizeData([self.small.setup(scaled)], [])
        return BySizeData([], [self.large.setup(scaled)])

    def _select_explorer(self, data: BySizeData) -> tuple[Explorer, PyTree]:
        return (self.small, data.small[0]) if data.small else (self.large, data.large[0])

    def init(self, data: BySizeData) -> PyTree:
        explorer, inner_data = self._select_explorer(data)
        return explorer.init(inner_data)

    def plan(self, data: BySizeData, state: PyTree, leader: Leader) -> tuple[PyTree, Play]:
        explorer, inner_data = self._select_explorer(data)
        return explorer.plan(inner_data, state, leader)

    def apply_propensity(self, data: BySizeData, state: PyTree, action: Index, propensity: Scalar) -> PyTree:
        explorer, inner_data = self._select_explorer(data)
        return explorer.apply_propensity(inner_data, state, action, propensity)

    def estimate(self, data: BySizeData, state: PyTree, action: Index, symbol: Index) -> ParetoVector:
        explorer, inner_data = self._select_explorer(data)
        return explorer.estimate(inner_data, state, action, symbol)

    def observe(self, data: BySizeData, state: PyTree, action: Index, symbol: Index) -> PyTree:
        explorer, inner_data = self._select_explorer(data)
        return explorer.observe(inner_data, state, action, symbol)

    def add_penalty(self, data: BySizeData, state: PyTree, estimates: ParetoVector, now: Now) -> ParetoVector:
        explorer, inner_data = self._select_explorer(data)
        return explorer.add_penalty(inner_data, state, estimates, now)

    def unit(self, data: BySizeData, state: PyTree) -> Scalar | float:
        explorer, inner_data = self._select_explorer(data)
        return explorer.unit(inner_data, state)

    def totals(self, data: BySizeData, state: PyTree) -> Report:
        explorer, inner_data = self._select_explorer(data)
        return explorer.totals(inner_data, state)
