import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest

from pmjax.games.analysis import analyze
from pmjax.games.game import Game

FEEDBACK = [[0, 0], [0, 0], [0, 1]]  # the game is local if action 2 is optimal somewhere, and global otherwise


def round_trip_csv(loss):
    return pd.read_csv(io.StringIO(pd.DataFrame(loss).to_csv(index=False, float_format="%.17g")))


@pytest.mark.parametrize("convert", [np.array, np.ndarray.tolist, pd.DataFrame, round_trip_csv])
def test_widened_float32_losses_keep_their_class(convert):
    rng = np.random.default_rng(0)
    for _ in range(40):
        first, second = np.eye(2) + rng.uniform(0, 0.4, (2, 2)).round(2)
        loss = (np.array([first, second, (first + second) / 2]) + rng.choice([0, 1000])) * 10.0 ** rng.integers(-9, 3)
        analysis = analyze(Game(convert(loss.astype(np.float32).astype(float)), FEEDBACK))
        assert (analysis.game_class, analysis.degenerate) == ("local", [2])


@pytest.mark.parametrize(("offset", "excess"), [(0, 2**-24), (0, 2**-40), (1000, 2**-14), (10**6, 2**-4)])
def test_exact_dyadic_losses_keep_float64_precision(offset, excess):
    game = Game(np.array([[0, 1], [1, 0], [0.5 + excess] * 2]) + offset, FEEDBACK)
    assert game.precision == "float64"
    assert analyze(game).game_class == ("global" if excess > 1e-8 else "local")


def test_explicit_float64_precision_survives_json_and_pickle():
    loss = np.float32([[0.1, 0.9], [0.9, 0.3], [0.5, 0.6]]).astype(float)
    game = Game(loss, FEEDBACK, precision="float64")
    assert (analyze(game).game_class, analyze(Game(loss, FEEDBACK)).game_class) == ("global", "local")
    assert game == Game(**json.loads(json.dumps(game.to_dict()))) == pickle.loads(pickle.dumps(game))
