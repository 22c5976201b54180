import json
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from pmjax import games
from pmjax.games.analysis import analyze
from pmjax.games.game import Game
from pmjax.games.linear import LinearGame
from pmjax.util.display import format_text_table

LOSS = [[1, 0], [0, 1]]
FEEDBACK = [["-", "-"], ["y", "x"]]


@pytest.mark.parametrize("convert", [list, np.array, jnp.array, lambda rows: [jnp.array(row) for row in rows]])
def test_game_computes_derived_arrays(convert):
    game = Game(convert([[-2, 0, 2], [6, 2, 0]]), convert([[7, 3, 7], [5, 5, 5]]))
    assert (game.n_actions, game.n_outcomes, game.n_symbols, game.loss_range) == (2, 3, 2, 8)
    assert game.signal.tolist() == [[0, 1, 0], [0, 0, 0]]
    assert game.unit_loss.tolist() == [[0, 0.25, 0.5], [1, 0.5, 0.25]]
    assert game.signal_matrix.tolist() == [[[1, 0, 1], [0, 1, 0]], [[1, 1, 1], [0, 0, 0]]]
    assert game.loss.dtype == np.float64 and game.outcomes == ("0", "1", "2")


def test_loss_range_is_one_for_constant_losses():
    assert Game([[3, 3]], [[0, 0]]).loss_range == 1


def test_game_preserves_symbols_through_json_and_pickle():
    game = Game([[0] * 8], [[1, "1", 1.0, True, float("nan"), np.nan, (1, 2), b"1"]], name="é")
    assert game.signal.tolist() == [[0, 1, 0, 2, 3, 3, 4, 5]]
    for copy in Game(**json.loads(json.dumps(game.to_dict(), allow_nan=False))), pickle.loads(pickle.dumps(game)):
        assert copy == game and hash(copy) == hash(game)
        assert not copy.loss.flags.writeable


def test_game_is_immutable_and_compares_by_value():
    loss = np.array(LOSS, dtype=float)
    game = Game(loss, FEEDBACK)
    loss[0, 0] = 9
    assert game == Game([[1, -0.0], [0, 1]], FEEDBACK)
    assert game not in (Game(loss, FEEDBACK), Game(LOSS, FEEDBACK, actions=["a", "b"]), Game(LOSS, LOSS))
    with pytest.raises(ValueError, match="read-only"):
        game.loss[0, 0] = 2
    with pytest.raises(AttributeError, match="immutable"):
        game.name = "other"


@pytest.mark.parametrize("invalid_loss", [float("nan"), float("inf"), "1", True, 1j, None, [1], 10**400])
def test_game_reports_index_of_invalid_loss(invalid_loss):
    with pytest.raises(ValueError, match=r"loss\[1\]\[0\]"):
        Game([[1, 0], [invalid_loss, 1]], FEEDBACK)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": [[1, 0], [1]]}, "has 1 entries"),
        ({"loss": [1, 0]}, "not a row"),
        ({"loss": []}, "empty"),
        ({"loss": [[], []]}, "empty"),
        ({"loss": 3}, "must be a matrix"),
        ({"loss": [[1e308, -1e308], [0, 0]]}, "overflow"),
        ({"loss": np.broadcast_to(0.0, (10**6, 10**6))}, "limit is 256"),
        ({"feedback": [[0, 1]]}, "2×2 but feedback is 1×2"),
        ({"feedback": ["ab", "cd"]}, "not a row"),
        ({"actions": ["a", "a"]}, "'a' 2 times"),
        ({"actions": "ab"}, "list of 2 names"),
        ({"outcomes": ["a"]}, "has 1 names"),
    ],
)
def test_game_rejects_malformed_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        Game(**{"loss": LOSS, "feedback": FEEDBACK} | change)


def test_game_and_analysis_escape_names_in_html():
    game = Game(LOSS, [["<i>", "<i>"]] * 2, actions=["<b>$1", "$2"], name="<script>")
    for displayed in game, analyze(game):
        assert "<b>$1" in str(displayed)
        html = displayed._repr_html_()
        assert "&lt;b&gt;<span>$</span>1" in html
        assert not any(tag in html for tag in ("<b>", "<i>", "<script>"))


def test_game_str_truncates_large_matrices():
    assert len(str(Game(np.eye(100), np.eye(100))).splitlines()) < 40


def test_text_table_aligns_numbers_right():
    assert format_text_table(["who", "n"], [["a\nb", 1.5], ["c", 1000]]).splitlines() == [
        "who      n",
        "----  ----",
        r"a\nb   1.5",
        "c     1000",
    ]


@pytest.mark.parametrize("convert", [np.float32, jnp.array, lambda rows: [list(np.float32(row)) for row in rows]])
def test_game_records_precision_of_losses(convert):
    game = Game(convert([[0.1, 0.7], [0.7, 0.1]]), FEEDBACK)
    assert game.precision == "float32" and game != Game(game.loss, FEEDBACK, precision="float64")
    assert game == pickle.loads(pickle.dumps(game)) == Game(**json.loads(json.dumps(game.to_dict())))
    assert game == Game(LOSS, FEEDBACK).with_loss(convert(game.loss)) != game.with_loss([[0.1, 0.7], [0.7, 0.1]])
    assert Game(convert(LOSS), FEEDBACK) == Game(LOSS, FEEDBACK)


def test_game_matches_dataframes_by_label():
    game = Game([[1, 0.5], [0, 2]], [["-", None], ["y", "x"]], ["sell", "taste"], ["rotten", "good"])
    loss, feedback = (pd.DataFrame(x, game.actions, game.outcomes) for x in (game.loss, game.feedback))
    flipped_loss = loss.iloc[::-1, ::-1]
    flipped_feedback = feedback.iloc[::-1, ::-1]
    assert Game(loss, flipped_feedback) == Game(game.loss, feedback) == game.with_loss(flipped_loss) == game
    assert Game(flipped_loss, feedback, game.actions, game.outcomes) == game
    assert Game([loss.iloc[0], flipped_loss.iloc[0]], feedback) == game
    assert Game(loss, flipped_feedback, ["a", "b"]) == Game(game.loss, game.feedback, ["a", "b"], game.outcomes)
    assert Game(pd.DataFrame(LOSS), pd.DataFrame(FEEDBACK).iloc[::-1]) == Game(LOSS, FEEDBACK)
    assert Game(pd.DataFrame(LOSS).iloc[::-1], pd.DataFrame(FEEDBACK)) == Game(LOSS[::-1], FEEDBACK[::-1], [1, 0])
    assert Game((loss / 3).astype("float32"), feedback).precision == "float32"
    with pytest.raises(ValueError, match="no action is called 'keep'"):
        Game(loss, feedback.rename(index={"sell": "keep"}))
    with pytest.raises(ValueError, match="no outcome is called 'a'"):
        game.with_loss(loss.set_axis(["a", "b"], axis=1))
    with pytest.raises(ValueError, match="feedback has no label for the action taste"):
        Game(loss, feedback.iloc[:1])


def test_game_with_traced_losses_is_a_game():
    def sum_losses(cost):
        loss = cost * jnp.array(LOSS)
        traced_games = Game(loss, FEEDBACK), Game(LOSS, FEEDBACK).with_loss(loss), games.dynamic_pricing(2, cost)
        for game in traced_games:
            assert type(game) is Game and game.is_traced and not game.reference_game.is_traced
            with pytest.raises(ValueError, match="traced game.*expected_regret"):
                analyze(game)
        return sum(game.loss.sum() for game in traced_games)

    assert jax.grad(sum_losses)(2.0) == 2 + 2 + 1


def test_derived_games_leave_original_unchanged():
    game = games.matching_pennies(0.25)
    perturbed = game.with_contexts(3).with_loss([[0, 1], [1, 0], [2, 2]], keep_geometry=True)
    assert analyze(perturbed).pareto == [0, 1, 2]
    assert analyze(game.with_loss(perturbed.loss)).pareto == [0, 1]
    assert perturbed.subgame([0, 1]).n_features == 3
    assert (game.n_features, game.reference_game, game.parent_game) == (0, None, None)
    assert game.constructor(cost=1) == games.matching_pennies(1)


@pytest.mark.parametrize(
    "construct",
    [
        games.linear_bandit,
        games.feedback_graph,
        games.GraphGame,
        lambda matrix: LinearGame(matrix, LOSS),
        lambda matrix: LinearGame(LOSS, matrix),
        lambda matrix: Game(matrix, FEEDBACK),
        lambda matrix: Game(LOSS, matrix),
        Game(LOSS, FEEDBACK).with_loss,
    ],
)
def test_constructors_reject_oversized_matrices_before_copying(construct):
    tall = np.broadcast_to(0.0, (3000, 3000))
    row = [0.0] * 10**6
    matrices = [
        tall,
        np.broadcast_to(0.0, (2, 10**7)),
        np.broadcast_to(0.0, (200, 1000, 200)),
        pd.DataFrame(tall, copy=False),
        [row[:3000]] * 3000,
        [[0.0], row],
        [range(10**7)] * 2,
        [pd.Series(np.zeros(10**6))] * 2,
    ]
    for matrix in matrices:
        tracemalloc.start()
        try:
            with pytest.raises(ValueError, match="limit"):
                construct(matrix)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak_bytes < 10**6
