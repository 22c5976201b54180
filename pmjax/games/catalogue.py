"""The catalogue of standard games. Every entry works with no arguments."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pmjax.games.arm_game import ArmGame
from pmjax.games.arms import DuelingGame, GraphGame, check_adjacency_size
from pmjax.games.base import AnyGame
from pmjax.games.constructors import make_differentiable
from pmjax.games.dataframes import align_dataframes
from pmjax.games.game import Game
from pmjax.games.limits import MAX_ACTIONS, check_matrix_size
from pmjax.games.linear import LinearGame
from pmjax.games.sampling import sample_game
from pmjax.util.errors import InputError
from pmjax.util.labels import get_axis_labels, is_pandas
from pmjax.util.names import build_from_registry
from pmjax.util.validation import check_boolean, check_number, validate_integer, validate_real_array


@make_differentiable
def dynamic_pricing(k: int = 5, cost: float = 2) -> Game:
    """Post one of k prices to a buyer with one of k valuations, and see only whether they buy.

    With price a and valuation x, the loss is x - a if x ≥ a, else `cost`. The defaults give a global game.

    >>> dynamic_pricing(3).loss.tolist()
    [[0.0, 1.0, 2.0], [2.0, 0.0, 1.0], [2.0, 2.0, 0.0]]
    """
    return _make_pricing_game("dynamic_pricing", k, cost, lambda price, valuation: valuation - price)


@make_differentiable
def easy_pricing(k: int = 5, cost: float = 2) -> Game:
    """Dynamic pricing where a sale earns its price, so the seller knows each loss: a local game.

    With price a and valuation x, the loss is -(a + 1) if x ≥ a, else `cost`.

    >>> easy_pricing(2, cost=3).loss.tolist()
    [[-1.0, -1.0], [3.0, -2.0]]
    """
    return _make_pricing_game("easy_pricing", k, cost, lambda price, valuation: -(price + 1))


def apple_tasting() -> Game:
    """Sell an apple unseen, or taste it and learn whether it was rotten: a local game.

    >>> apple_tasting().feedback
    (('nothing', 'nothing'), ('rotten', 'good'))
    """
    feedback = [["nothing", "nothing"], ["rotten", "good"]]
    return Game([[1, 0], [0, 1]], feedback, ["sell", "taste"], ["rotten", "good"], "apple_tasting")


@make_differentiable
def label_efficient(cost: float = 1, false_negative: float = 1, false_positive: float = 1) -> Game:
    """Predict a binary label blindly, or pay to see it. The defaults give a global game.

    The losses are [[0, false_negative], [false_positive, 0], [cost, cost]]; only the third action reveals.

    >>> label_efficient(cost=0.75, false_negative=2).loss.tolist()
    [[0.0, 2.0], [1.0, 0.0], [0.75, 0.75]]
    """
    _check_finite_numbers(cost=cost, false_negative=false_negative, false_positive=false_positive)
    return _make_query_game("label_efficient", ["negative", "positive"], false_negative, false_positive, cost)


@make_differentiable
def matching_pennies(cost: float = 0.25) -> Game:
    """Call a coin blindly, or pay `cost` to see it: trivial at 0, local up to 1/2 and global above.

    >>> import pmjax as pm
    >>> [pm.analyze(matching_pennies(cost)).game_class for cost in (0, 0.25, 1)]
    ['trivial', 'local', 'global']

    Source: Lattimore and Szepesvári, Exploration by Optimisation in Partial Monitoring, COLT 2020.
    """
    _check_finite_numbers(cost=cost)
    return _make_query_game("matching_pennies", ["heads", "tails"], 1, 1, cost)


def bandit(k: int = 3, table: bool | None = None) -> Any:
    """k arms with losses in [0, 1]; the learner sees the loss of the arm that it plays.

    Up to 12 arms it is a `Game` whose outcomes are the 2^k vectors of 0s and 1s in binary order, named "000", "001",
    ..., with arm 0 first. Past that, or with `table=False`, it is a `GraphGame`. `Bernoulli` drives either.

    >>> bandit(3), bandit(60)
    (<Game 'bandit': 3 actions, 8 outcomes>, <GraphGame 'bandit': 60 actions, 60 parameters, coins noise>)
    """
    return _select_form(GraphGame(np.eye(validate_integer("k", k, 1, MAX_ACTIONS)), name="bandit"), table)


def full_information(k: int = 3, table: bool | None = None) -> Any:
    """As `bandit`, but the learner sees the losses of all arms. It is a table up to 10 arms.

    >>> full_information(2).feedback[0]
    ('00', '01', '10', '11')
    """
    k = validate_integer("k", k, 1, MAX_ACTIONS)
    return _select_form(GraphGame(np.ones((k, k)), name="full_information"), table)


def feedback_graph(adjacency: Any = ((0, 1, 1), (1, 0, 1), (1, 1, 0)), table: bool | None = None) -> Any:
    """As `bandit`, but arm a sees the loss of arm b where `adjacency[a][b]` is 1.

    An arm sees its own loss only if the diagonal says so. The default is the loopless clique on three arms. A
    DataFrame's rows name the arms, and its columns are matched to them by label. The game is local if each arm sees
    itself or is seen by all others, hopeless if some arm is seen by none, and otherwise global. It is a `Game` up to
    between 10 and 12 arms, depending on the number of symbols.

    >>> feedback_graph([[1, 1], [0, 0]]).feedback
    (('00', '01', '10', '11'), ('??', '??', '??', '??'))
    """
    check_adjacency_size(adjacency)
    arms = (get_axis_labels(adjacency.axes[0]) or get_axis_labels(adjacency.axes[-1])) if is_pandas(adjacency) else None
    (adjacency,), arms, _ = align_dataframes({"adjacency": adjacency}, arms, arms, strict=True)
    return _select_form(GraphGame(adjacency, arms, "feedback_graph"), table)


def dueling_bandit(k: int = 3, table: bool | None = None) -> Any:
    """Play a pair of arms i ≤ j, pay their mean loss, and see which one won or that they tied.

    Up to 12 arms it is a `Game` with the outcomes of `bandit`. Up to 22, whose pairs are 253 actions, or with
    `table=False`, it is a `DuelingGame`.

    >>> dueling_bandit(2).actions
    ('0 vs 0', '0 vs 1', '1 vs 1')
    """
    return _select_form(DuelingGame(k, name="dueling_bandit"), table)


def linear_bandit(
    features: Any = ((1, 0), (0, 1), (-0.6, 0.8)), noise: str = "gaussian", sigma: float = 1
) -> LinearGame:
    """Action a loses `features[a] @ θ`, and sees that loss with "gaussian" or "bernoulli" noise.

    >>> linear_bandit([[1, 0], [0, 1], [1, 1]], sigma=0.1)
    <LinearGame 'linear_bandit': 3 actions, 2 parameters, gaussian noise>
    """
    check_matrix_size("features", features, "parameters")
    if not is_pandas(features) and validate_real_array("features", features).ndim != 2:
        raise InputError(f"features is {features!r:.60}. Give a row of numbers for each action.")
    return LinearGame(features, features, noise, sigma, name="linear_bandit")


CATALOGUE: dict[str, Callable[..., Any]] = {
    "dynamic_pricing": dynamic_pricing,
    "easy_pricing": easy_pricing,
    "apple_tasting": apple_tasting,
    "label_efficient": label_efficient,
    "matching_pennies": matching_pennies,
    "bandit": bandit,
    "full_information": full_information,
    "feedback_graph": feedback_graph,
    "dueling_bandit": dueling_bandit,
    "linear_bandit": linear_bandit,
    "sample_game": sample_game,
}


def from_dict(contents: Mapping[str, Any]) -> AnyGame:
    """Return the game whose `to_dict` gave `contents`, such as one in stored results.

    >>> from_dict(bandit(20).to_dict()) == bandit(20)
    True
    """
    classes = {cls.kind: cls for cls in (Game, LinearGame, GraphGame, DuelingGame)}
    arguments = dict(contents)
    return build_from_registry("kind of game", arguments.pop("kind", Game.kind), classes, arguments)


def _check_finite_numbers(**values: object) -> None:
    for name, value in values.items():
        check_number(name, value, -math.inf)


def _make_pricing_game(
    name: str, k: int, cost: float, sale_loss: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Game:
    _check_finite_numbers(cost=cost)
    k = validate_integer("k", k, 1, MAX_ACTIONS)
    price, valuation = np.indices((k, k))
    sold = valuation >= price
    loss = np.where(sold, sale_loss(price, valuation), float(cost))
    return Game(loss, np.where(sold, "buy", "no-buy"), name=name)


def _make_query_game(name: str, labels: list[str], false_negative: float, false_positive: float, cost: float) -> Game:
    """Return the game of predicting one of two `labels` without feedback, or paying `cost` to see the label."""
    no_feedback = ["nothing", "nothing"]
    loss = [[0, false_negative], [false_positive, 0], [cost, cost]]
    return Game(loss, [no_feedback, no_feedback, labels], [*labels, "query"], labels, name)


def _select_form(arms: ArmGame, table: bool | None) -> AnyGame:
    """Return `arms` or its table. If `table` is None, the table is chosen whenever it is within the size limits."""
    if table is None:
        table = arms.fits_in_table
    check_boolean("table", table)
    return arms.table() if table else arms
