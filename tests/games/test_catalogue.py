import numpy as np
import pytest

from pmjax import games
from pmjax.games.analysis import analyze
from pmjax.util.names import build_from_registry

GLOBAL_GAMES = {"dynamic_pricing", "label_efficient"}


@pytest.mark.parametrize("name", games.CATALOGUE)
def test_catalogue_games_build_with_default_arguments(name):
    game = build_from_registry("game", name, games.CATALOGUE, {})
    assert game.name == name
    assert analyze(game).game_class == ("global" if name in GLOBAL_GAMES else "local")


@pytest.mark.parametrize(
    ("game", "loss", "signal"),
    [
        (games.dynamic_pricing(3, 5), [[0, 1, 2], [5, 0, 1], [5, 5, 0]], [[0, 0, 0], [0, 1, 1], [0, 0, 1]]),
        (games.easy_pricing(3), [[-1, -1, -1], [2, -2, -2], [2, 2, -3]], [[0, 0, 0], [0, 1, 1], [0, 0, 1]]),
        (games.apple_tasting(), [[1, 0], [0, 1]], [[0, 0], [0, 1]]),
        (games.label_efficient(4, 2, 3), [[0, 2], [3, 0], [4, 4]], [[0, 0], [0, 0], [0, 1]]),
        (games.bandit(2), [[0, 0, 1, 1], [0, 1, 0, 1]], [[0, 0, 1, 1], [0, 1, 0, 1]]),
        (games.full_information(2), [[0, 0, 1, 1], [0, 1, 0, 1]], [[0, 1, 2, 3]] * 2),
        (games.feedback_graph([[0, 1], [0, 0]]), [[0, 0, 1, 1], [0, 1, 0, 1]], [[0, 1, 0, 1], [0] * 4]),
        (games.dueling_bandit(2), [[0, 0, 1, 1], [0, 0.5, 0.5, 1], [0, 1, 0, 1]], [[0] * 4, [0, 1, 2, 0], [0] * 4]),
    ],
)
def test_catalogue_games_have_expected_matrices(game, loss, signal):
    assert (game.loss.tolist(), game.signal.tolist()) == (loss, signal)


@pytest.mark.parametrize(("cost", "expected"), [(0, "trivial"), (1e-6, "local"), (0.5, "local"), (0.500001, "global")])
def test_matching_pennies_changes_class_with_its_cost(cost, expected):
    assert analyze(games.matching_pennies(cost)).game_class == expected


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("bandit", {"k": 257}, "limit of 256"),
        ("dueling_bandit", {"k": 10**9}, "limit of 22"),
        ("full_information", {"k": 12, "table": True}, "signal entries"),
        ("dynamic_pricing", {"k": 10**9}, "limit of 256"),
        ("dynamic_pricing", {"k": 2.5}, "whole number"),
        ("dynamic_pricing", {"cost": "2"}, "cost is '2'"),
        ("matching_pennies", {"cost": np.nan}, "cost is nan"),
        ("feedback_graph", {"adjacency": [[1, 0], [1]]}, "square"),
        ("feedback_graph", {"adjacency": [[2]]}, "0s and 1s"),
        ("dynamic-pricing", {}, "Did you mean 'dynamic_pricing'"),
        ("dynamic_pricing", {"cots": 1}, "Did you mean 'cost'"),
    ],
)
def test_build_rejects_invalid_game_arguments(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        build_from_registry("game", name, games.CATALOGUE, arguments)


def test_build_reports_missing_argument():
    with pytest.raises(ValueError, match="needs a value for 'size'"):
        build_from_registry("container", "box", {"box": lambda size, color="red": size}, {"color": "blue"})


def test_catalogue_accepts_integral_floats_as_counts():
    assert games.bandit(3.0) == games.bandit(3) and games.dueling_bandit(np.float32(2)) == games.dueling_bandit(2)


def test_feedback_graph_matches_dataframe_by_label():
    frame = pytest.importorskip("pandas").DataFrame([[0, 1], [0, 0]], ["a", "b"], ["a", "b"])
    game = games.feedback_graph(frame[["b", "a"]])
    assert (game.actions, game.feedback) == (("a", "b"), games.feedback_graph([[0, 1], [0, 0]]).feedback)
