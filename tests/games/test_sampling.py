import itertools

import numpy as np
import pytest
from scipy.optimize import linprog

from pmjax.games import sample_game, sampling
from pmjax.games.analysis import analyze

CLASSES = ["trivial", "local", "global", "hopeless"]


def classify_by_linear_programs(game):
    """Return the class of a game with no duplicate or degenerate action, from one linear program for each pair."""
    k, d = game.loss.shape

    def are_neighbors(a, b):
        gaps = game.loss[a] - np.delete(game.loss, [a, b], axis=0)
        margins = np.column_stack([np.vstack([gaps, -np.eye(d)]), np.ones(len(gaps) + d)])
        equations = np.pad([np.ones(d), game.loss[a] - game.loss[b]], [(0, 0), (0, 1)])
        result = linprog(-np.eye(d + 1)[d], margins, np.zeros(len(margins)), equations, [1, 0])
        return result.success and result.x[-1] > 1e-9

    def is_observable(a, b, observers):
        rows = game.signal_matrix[list(observers)].reshape(-1, d)
        extended = np.vstack([rows, game.loss[a] - game.loss[b]])
        return np.linalg.matrix_rank(extended, tol=1e-9) == np.linalg.matrix_rank(rows)

    pairs = [pair for pair in itertools.combinations(range(k), 2) if are_neighbors(*pair)]
    if not all(is_observable(*pair, range(k)) for pair in pairs):
        return "hopeless"
    if not all(is_observable(*pair, pair) for pair in pairs):
        return "global"
    return "local" if pairs else "trivial"


@pytest.mark.parametrize("attempts", [0, 50], ids=["construction", "rejection"])
@pytest.mark.parametrize("game_class", [*CLASSES, None])
def test_sample_game_has_requested_size_and_class(game_class, attempts, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_REJECTION_ATTEMPTS", attempts)
    for seed, size in enumerate([(3, 3, 2), (4, 4, 2), (4, 4, 3), (5, 3, 2), (3, 9, 2), (11, 5, 3)]):
        game = sample_game(*size, game_class, seed)
        assert (game.n_actions, game.n_outcomes, game.n_symbols) == size
        assert 0 <= game.loss.min() <= game.loss.max() <= 1
        assert classify_by_linear_programs(game) == analyze(game).game_class
        assert analyze(game).game_class in ([game_class] if game_class else ["local", "global"])


def test_sample_game_depends_only_on_arguments():
    assert sample_game(seed=1) == sample_game(seed=1) != sample_game(seed=2)


def test_sample_game_rejects_exactly_the_impossible_requests(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_REJECTION_ATTEMPTS", 0)
    possible = {
        "trivial": [(k, d, m) for k in (1, 2, 3) for d in (1, 2, 3) for m in range(1, d + 1)],
        "local": [(k, d, m) for k in (2, 3) for d, m in [(2, 2), (3, 2), (3, 3)]],
        "global": [(3, 2, 2), (3, 3, 2), (3, 3, 3)],
        "hopeless": [(k, d, m) for k in (2, 3) for d, m in [(2, 1), (3, 1), (3, 2)]],
    }
    for game_class, size in itertools.product(CLASSES, itertools.product([1, 2, 3], repeat=3)):
        if size in possible[game_class]:
            assert analyze(sample_game(*size, game_class)).game_class == game_class
        else:
            with pytest.raises(ValueError, match=f"No game with .* is {game_class}"):
                sample_game(*size, game_class)
    with pytest.raises(ValueError, match="Did you mean 'local'"):
        sample_game(game_class="locl")


@pytest.mark.parametrize("game_class", [*CLASSES, None])
def test_precheck_rejects_only_games_that_analysis_rejects(game_class, monkeypatch):
    requests = [(*size, game_class, seed) for size in [(3, 3, 2), (4, 4, 2), (4, 4, 3)] for seed in range(2)]
    actual = [sample_game(*request) for request in requests]
    monkeypatch.setattr(sampling, "_may_have_class", lambda *arguments: True)
    assert actual == [sample_game(*request) for request in requests]
