"""`analyze`: the classification of a game by its cell decomposition and its feedback."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from pmjax.games.base import AnyGame, make_read_only
from pmjax.games.cells import ActionPair
from pmjax.games.decomposition import CellDecomposition, decompose_game
from pmjax.util.display import escape_html, format_html_table, format_list, format_text_table
from pmjax.util.errors import InputError, UnsupportedGameError

type GameClass = Literal["trivial", "local", "global", "hopeless"]

_MAX_LEADERS_FOR_PAIRS = 32  # the repr of a linear game with more Pareto groups omits the pairs


@dataclass(frozen=True, repr=False)
class Analysis:
    """The result of `analyze`. Actions are indices, and pairs are tuples (a, b) with a < b, all in ascending order.

    Each `Analysis` has its own copies of the lists and arrays, so modifying one affects no other caller.

    >>> from pmjax.games import dynamic_pricing
    >>> analysis = analyze(dynamic_pricing(3))
    >>> analysis.pareto, analysis.not_locally_observable
    ([0, 1, 2], [(0, 2)])

    `estimator`, `needed` and `useful` are for finite games only.
    """

    game: Any  # a Game or a LinearGame
    _shared: CellDecomposition = field(compare=False)

    @cached_property
    def pareto(self) -> list[int]:
        """The actions whose cell has full dimension."""
        return list(self._shared.pareto)

    @cached_property
    def degenerate(self) -> list[int]:
        """The actions whose cell is not empty but has lower dimension."""
        return list(self._shared.degenerate)

    @cached_property
    def dominated(self) -> list[int]:
        """The actions whose cell is empty."""
        return list(self._shared.dominated)

    @cached_property
    def duplicates(self) -> list[list[int]]:
        """The groups of two or more actions with the same losses."""
        return _to_lists(self._shared.duplicates)

    @cached_property
    def leaders(self) -> list[list[int]]:
        """The Pareto actions, in groups of duplicates. Each group has one cell, and counts as one leader."""
        return _to_lists(self._shared.leaders)

    @cached_property
    def neighbors(self) -> list[ActionPair]:
        """The pairs of Pareto actions whose cells share a facet."""
        return list(self._shared.graph.neighborhoods)

    @cached_property
    def neighborhoods(self) -> dict[ActionPair, list[int]]:
        """For each pair of neighbours, N_ab: the actions whose cell contains their facet."""
        return {pair: list(actions) for pair, actions in self._shared.graph.neighborhoods.items()}

    @cached_property
    def not_locally_observable(self) -> list[ActionPair]:
        """The neighbours whose loss difference is not determined by the feedback of N_ab."""
        return list(self._shared.get_unobservable_pairs(locally=True))

    @cached_property
    def not_globally_observable(self) -> list[ActionPair]:
        """The neighbours whose loss difference is not determined by the feedback of all actions."""
        return list(self._shared.get_unobservable_pairs(locally=False))

    @property
    def game_class(self) -> GameClass:
        """One of "trivial", "local", "global" or "hopeless": minimax regret of order 0, √T, T^(2/3) or T."""
        if self._shared.find_unobservable_pair(locally=False):
            return "hopeless"
        if self._shared.find_unobservable_pair(locally=True):
            return "global"
        return "local" if len(self._shared.leaders) > 1 else "trivial"

    @property
    def reason(self) -> str:
        """Why the game has its class, in words."""
        if self.game_class == "trivial":
            condition = "the outcome" if self.game.is_finite else "θ is"
            best_action = self._format_action(self._shared.pareto[0])
            return f"Action {best_action} is best whatever {condition}, so playing it has no regret."
        if self.game_class == "local":
            return (
                "The loss difference of every pair of neighbouring actions can be estimated by playing only actions "
                "that are optimal where the two tie, so the minimax regret grows as sqrt(T)."
            )
        a, b = map(self._format_action, self._shared.find_unobservable_pair(self.game_class == "global") or ())
        if self.game_class == "global":
            return (
                f"Actions {a} and {b} are neighbours, but estimating their loss difference needs actions that are not "
                "optimal where the two tie. With those, every pair's difference can be estimated, so the minimax "
                "regret grows as T^(2/3)."
            )
        return (
            f"Actions {a} and {b} are neighbours, but the feedback of all actions together does not determine their "
            "loss difference, so the minimax regret grows as T."
        )

    @cached_property
    def estimator(self) -> np.ndarray | None:
        """G[action, symbol, b], [k, m, k]: unbiased for `game.loss`, of least max-norm. None if the game is hopeless.

        It is zero where b is not Pareto or the action never shows the symbol, and is computed on first use. Among the
        minimisers it has the least 2-norm if that search converges, and then shares the game's symmetries.
        """
        self._require_finite("estimator")
        estimator = self._shared.estimator
        return None if estimator is None else make_read_only(estimator.copy())

    @property
    def scale(self) -> float:
        """The learners' unit of loss: the maximum difference of two Pareto actions under one outcome; 1 if trivial."""
        return self._shared.scale

    @cached_property
    def scaled_loss(self) -> np.ndarray:
        """[k, d]: the losses minus each outcome's minimum over the Pareto actions, divided by `scale`.

        Duplicates have equal rows. The rows of the Pareto actions lie in [0, 1], and do not change if a constant is
        added to a column or a dominated action to the game.
        """
        return make_read_only(self._shared.scaled_loss.copy())

    @cached_property
    def needed(self) -> list[list[int]]:
        """The actions that uniform exploration should cover, in groups that have the same losses and feedback.

        They are the Pareto actions, their mixtures, and the cheapest others that add information, until the game is
        observable and then while they cost no more. An action is omitted if another is as informative and as cheap.

        `BOBWGlobal`, `FeedExp3`, `CBP`, `RandCBP`, `TSPM`, `BPMTS` and `NeighborhoodWatch2` play only these, and k in
        their formulas counts the groups. The actions of a group share its probability.
        """
        self._require_finite("needed")
        return _to_lists(self._shared.needed_and_useful[0])

    @cached_property
    def useful(self) -> list[list[int]]:
        """The actions in `needed`, and informative ones that cost up to ten times the most expensive of those.

        `BOBW`, `BOBWLocal`, `ExpByOpt`, `PMDMED` and `IDS` play these, because they weigh information against cost.
        """
        self._require_finite("useful")
        return _to_lists(self._shared.needed_and_useful[1])

    def require_observable(self, locally: bool, who: str) -> None:
        """Raise a ValueError that names an unobservable pair unless the game is observable.

        Args:
            locally: whether local observability is required, or only global.
            who: the name of the learner or function with that requirement, for the message.
        """
        if self._shared.find_unobservable_pair(locally=False):
            remedy = "Add an action, or feedback, that tells the two apart."
        elif locally and self._shared.find_unobservable_pair(locally=True):
            alternatives = "BOBW or BOBWGlobal" if self.game.is_finite else "IDS"
            remedy = f"Use a learner for globally observable games, such as {alternatives}."
        else:
            return
        scope = "locally" if locally else "globally"
        raise UnsupportedGameError(
            f"{who} needs a {scope} observable game; this one is {self.game_class}. {self.reason} {remedy}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serializable data, without the game and the estimator. `neighborhoods` follows `neighbors`."""
        shared = self._shared
        return {
            "game_class": self.game_class,
            "reason": self.reason,
            "pareto": list(shared.pareto),
            "degenerate": list(shared.degenerate),
            "dominated": list(shared.dominated),
            "duplicates": _to_lists(shared.duplicates),
            "neighbors": _to_lists(shared.graph.neighborhoods),
            "neighborhoods": _to_lists(shared.graph.neighborhoods.values()),
            "not_locally_observable": _to_lists(shared.get_unobservable_pairs(locally=True)),
            "not_globally_observable": _to_lists(shared.get_unobservable_pairs(locally=False)),
        }

    def __repr__(self) -> str:
        return f"{format_text_table([], self._format_rows())}\n\n{self.reason}"

    def _repr_html_(self) -> str:
        return f"{format_html_table([], self._format_rows())}<p>{escape_html(self.reason)}</p>"

    def _require_finite(self, attribute: str) -> None:
        if not self.game.is_finite:
            raise UnsupportedGameError(f"Only a table's analysis has {attribute}, and this is a {self.game.kind}.")

    def _format_action(self, action: int) -> str:
        name = self.game.actions[action]
        return name if name == str(action) else f"{action} ({name!r})"

    def _format_rows(self) -> list[tuple[str, str]]:
        """Return the (label, value) rows of the printed summary."""
        game = self.game

        def format_item(item: Any) -> str:
            return game.actions[item] if isinstance(item, int) else f"({', '.join(map(format_item, item))})"

        lists: dict[str, list[Any]] = {
            "Pareto": self.pareto,
            "degenerate": self.degenerate,
            "dominated": self.dominated,
            "duplicates": self.duplicates,
        }
        if game.is_finite or len(self.leaders) <= _MAX_LEADERS_FOR_PAIRS:
            lists["neighbours"] = self.neighbors
            lists["not locally observable"] = self.not_locally_observable
            lists["not globally observable"] = self.not_globally_observable
        coordinates = "outcomes" if game.is_finite else f"parameters, domain {game.domain}"
        size = f"{game.n_actions} actions, {game.dimension} {coordinates}"
        return [
            ("game", f"{game.name}: {size}" if game.name else size),
            ("class", self.game_class),
            *((label, format_list([format_item(item) for item in items])) for label, items in lists.items()),
        ]


def analyze(game: AnyGame) -> Analysis:
    """Classify a game by where each action is optimal and what the feedback reveals there.

    The cell of action a is {ν in the simplex: L_a·ν ≤ L_b·ν for all b}. Neighbours a and b are observable from a set
    of actions if L_a - L_b lies in the span of those actions' signal matrices. The computation is cached, and each
    call returns its own copy of the results. The neighbours, and with them the class, are computed on first use.

    Scaling the losses, adding a constant to a column and reordering the actions do not change the geometry. Two losses
    under one outcome are equal if they differ by less than their rounding error at `game.precision` plus 1e-8 of a
    typical loss difference. A Pareto action must lead by more than that somewhere, and the neighbour graph is always
    connected. Beside an entry of 1e9 times the others, a facet that exists only because of that entry may be missed,
    and with three such entries, rarely, a cell.

    >>> from pmjax.games import matching_pennies
    >>> analysis = analyze(matching_pennies(cost=1))
    >>> analysis.game_class, analysis.dominated, analysis.neighbors
    ('global', [2], [(0, 1)])

    In a `LinearGame` the cells divide its domain, and the observation matrices replace the signal matrices
    (Kirschner, Lattimore and Krause, JMLR 2023, §4). In space and in a box all actions tie at θ = 0, so an action
    that is not Pareto is degenerate. The class describes the observations' means, although discrete observations can
    reveal more; `LinearGame.of(game)` has the analysis of the finite `game`.

    The result does not change if a vector is added to all losses, an observation row is scaled, a feature has another
    unit in space or in a box, or a feature in space has an offset that an intercept absorbs. Therefore a feature that
    holds only rounding noise counts as a real one. With outliers from about 1e9 times a feature's spread,
    `not_locally_observable` occasionally differs in a pair, and from about 1e15 the class can be wrong.

    >>> from pmjax import LinearGame
    >>> analyze(LinearGame([[1, 1], [2, 2]], [[0, 0], [0, 0]], domain="simplex")).game_class
    'trivial'

    Source: Tsuchiya, Ito and Honda, Best-of-Both-Worlds Algorithms for Partial Monitoring, ALT 2023. The paper
    excludes duplicates; here duplicates of a Pareto action are all Pareto, and are not each other's neighbours.
    """
    if not isinstance(game, AnyGame):
        raise InputError(
            f"analyze needs a Game, not {game!r:.60}. Make one with Game, LinearGame, load_game or the catalogue."
        )
    return Analysis(game, decompose_game(game))


def _to_lists(groups: Iterable[Iterable[int]]) -> list[list[int]]:
    return [list(group) for group in groups]
