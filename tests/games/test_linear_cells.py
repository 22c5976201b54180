import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
from paths import DATA
from scipy.spatial import ConvexHull

from pmjax import games
from pmjax.games.analysis import analyze
from pmjax.games.conditioning import compute_parameter_basis
from pmjax.games.decomposition import decompose_game
from pmjax.games.game import Game
from pmjax.games.linear import LinearGame


def summarize_analysis(game):
    return {name: x for name, x in analyze(game).to_dict().items() if name != "reason"}


def sample_finite_game(rng):
    k = rng.integers(2, 7)
    d = rng.integers(2, 5)
    loss = rng.integers(0, 4, (k, d)) / 2 if rng.random() < 0.6 else rng.random((k, d))
    return Game(loss, rng.integers(0, rng.integers(1, 4, (k, 1)), (k, d)))


def test_simplex_form_preserves_analysis_of_reference_games():
    for case in json.loads((DATA / "games.json").read_text()):
        table = Game(case["loss"], case["feedback"])
        assert summarize_analysis(LinearGame.of(table)) == summarize_analysis(table)


def test_simplex_form_preserves_analysis_under_offsets_and_scales():
    rng = np.random.default_rng(0)
    classes = set()
    for _ in range(80):
        table = sample_finite_game(rng)
        losses = (table.loss + 1e3 * rng.normal(size=table.n_outcomes)) * 10.0 ** rng.integers(-9, 9)
        rows = (*table.signal_matrix.shape[:2], 1)
        observations = (table.signal_matrix + 100 * rng.normal(size=rows)) * 10.0 ** rng.integers(-3, 3, rows)
        assert summarize_analysis(LinearGame(losses, observations, "gaussian", domain="simplex")) == summarize_analysis(
            table
        )
        classes.add(analyze(table).game_class)
    assert len(classes) == 4


def test_analysis_of_arm_games_matches_their_tables():
    rng = np.random.default_rng(1)
    graphs = [games.GraphGame(rng.random((k, k)) < 0.55) for k in [1, 2, 3, 4] * 8]
    for game in [games.bandit(4, table=False), games.DuelingGame(1), games.DuelingGame(4), *graphs]:
        generic_game = LinearGame(game.losses, game.observations, "coins")
        assert summarize_analysis(game) == summarize_analysis(game.table()) == summarize_analysis(generic_game)
    assert len({analyze(game).game_class for game in graphs}) == 4


def test_analysis_on_box_matches_table_of_corners():
    rng = np.random.default_rng(2)
    corners = np.array(list(itertools.product((0, 1), repeat=3))).T
    for _ in range(30):
        losses = rng.integers(-2, 3, (5, 3))
        observations = rng.integers(0, 3, 5)
        game = LinearGame(losses, np.eye(3)[observations], domain="box")
        assert summarize_analysis(game) == summarize_analysis(Game(losses @ corners, corners[observations]))


@pytest.mark.parametrize("seed", range(4))
def test_analysis_in_space_matches_convex_hull(seed):
    points = np.random.default_rng(seed).normal(size=(25, 3 + seed % 2))
    hull = ConvexHull(points)
    analysis = analyze(games.linear_bandit(points * [1e3, 1e-2, 1, 5][: points.shape[1]]))
    edges = {pair for face in hull.simplices for pair in itertools.combinations(sorted(face.tolist()), 2)}
    assert (analysis.pareto, analysis.neighbors) == (sorted(hull.vertices), sorted(edges))
    assert (analysis.game_class, analysis.dominated) == ("local", [])


def make_dueling_game(features, pairs):
    first, second = features[np.array(pairs).T]
    return LinearGame(first + second, first - second)


def test_analyze_classifies_examples_of_kirschner_lattimore_krause():
    arms = np.eye(4)
    self_pairs = [(i, i) for i in range(4)]
    path = [(0, 1), (1, 2), (2, 3)]
    features = np.random.default_rng(0).normal(size=(6, 3))
    all_pairs = list(itertools.product(range(6), repeat=2))
    batches = np.array([arms[[i, j]] for i, j in itertools.combinations(range(4), 2)])
    blind = {"losses": [[-1, -1], [0, 0]], "observations": np.zeros((2, 2))}
    for game, expected in [
        (LinearGame(features, features / np.arange(1, 7)[:, None]), "local"),  # Example 1
        (LinearGame(features + 7, features), "local"),
        (make_dueling_game(features, all_pairs), "local"),  # 3
        (make_dueling_game(features.astype(np.float32), all_pairs), "local"),
        (make_dueling_game(arms, self_pairs + path), "global"),  # 4
        (make_dueling_game(arms, self_pairs + path[::2]), "hopeless"),
        (LinearGame(batches.sum(axis=1), batches), "local"),  # 5
        (
            LinearGame([[1, 0], [-1, 0], [0, 1], [0, -1], [0, 0]], [0 * arms[:2, :2]] * 4 + [arms[:2, :2]]),
            "global",
        ),  # 6
        (LinearGame(**blind, domain="simplex"), "trivial"),  # 8
        (LinearGame(**blind), "hopeless"),
    ]:
        assert analyze(game).game_class == expected


def test_analyze_classifies_large_games_without_neighbor_graph():
    rng = np.random.default_rng(0)
    ring = np.roll(np.eye(256), 1, axis=1)
    features = rng.normal(size=(256, 10))
    for game, expected in [
        (games.feedback_graph(1 - np.eye(256)), "local"),
        (games.feedback_graph(ring), "global"),
        (games.linear_bandit(features), "local"),
        (LinearGame(features, features[::-1]), "global"),
        (LinearGame(features, features * (np.arange(10) > 0)), "hopeless"),
    ]:
        assert analyze(game).game_class == expected
        assert analyze(game).reason in repr(analyze(game)) and "graph" not in vars(decompose_game(game))


def test_linear_analysis_reports_unsupported_requests():
    analysis = analyze(games.GraphGame([[1, 0], [1, 0]], ["a", "b"]))
    with pytest.raises(ValueError, match=r"Mine needs a globally.*0 \('a'\) and 1 \('b'\)"):
        analysis.require_observable(locally=False, who="Mine")
    with pytest.raises(ValueError, match="Only a table's analysis has estimator"):
        _ = analysis.estimator


def test_analyze_command_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "pmjax", "analyze", "linear_bandit", "--json"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    output = json.loads(process.stdout)
    assert (output["game_class"], output["parameters"]) == ("local", ["0", "1"]) and " jax\n" not in process.stderr


def sample_features(rng):
    """Return [k, n] features whose last column is the intercept. Integer features have exact ties."""
    shape = rng.integers(3, 9), rng.integers(2, 5)
    features = rng.integers(-2, 3, shape) if rng.random() < 0.4 else rng.normal(size=shape)
    return np.column_stack([features, np.ones(len(features))])


def make_observations(features, variant):
    """Return the observations of a bandit, of mismatched feedback, of hidden features, or of duels along a cycle."""
    shifted = np.roll(features, 1, axis=0)
    return [features, shifted, features * (np.arange(features.shape[1]) > 1), features - shifted][variant]


@pytest.mark.parametrize("domain", ["space", "box", "simplex"])
def test_analysis_is_invariant_to_feature_offsets_and_units(domain):
    classes = set()
    for seed in range(40):
        rng = np.random.default_rng(seed)
        features = sample_features(rng)
        k, n = features.shape
        variant = seed % 4
        observations = make_observations(features, variant)
        expected = summarize_analysis(LinearGame(features, observations, "gaussian", domain=domain))
        classes.add(expected["game_class"])

        offsets = np.append(rng.choice([0, 1e5, 1.7e9], n - 1), 0)
        units = 10.0 ** rng.uniform(-12, 12, n)
        # The same game needs: a bandit; or a change of basis that keeps the domain; on the simplex, Σ θ = 1 as well.
        if domain == "space" or variant == 0:
            observations = observations + observations[:, -1:] * offsets
        elif domain == "simplex":
            units = units[0]
            observations = observations + 1e5 * rng.normal(size=(k, 1))
        row_units = 10.0 ** rng.uniform(-3, 3, (k, 1))
        game = LinearGame((features + offsets) * units, observations * units * row_units, "gaussian", domain=domain)
        assert summarize_analysis(game) == expected, seed
    assert classes >= {"local", "global", "hopeless"}


@pytest.mark.parametrize("domain", ["space", "box", "simplex"])
def test_class_and_cells_are_invariant_to_size_of_outliers(domain):
    for seed in range(15):
        rng = np.random.default_rng(seed)
        features = np.column_stack([rng.normal(size=(8, 3)), np.ones(8)])
        indices = tuple(rng.integers([[8], [3]], size=(2, 1 + seed % 3)))
        signs = rng.choice([-1, 1], len(indices[0]))
        results = []
        for magnitude in 1e5, 1e9, 1e12:
            features[indices] = signs * magnitude
            analysis = analyze(LinearGame(features, make_observations(features, seed % 4), "gaussian", domain=domain))
            results.append((analysis.game_class, analysis.pareto, analysis.neighbors))
        assert results[0] == results[1] == results[2], seed


def test_rounding_residue_is_not_an_observation():
    angles = np.array([0.5, 1.5]) * np.pi
    assert analyze(LinearGame(np.eye(2), np.column_stack([np.cos(angles), np.sin(angles)]))).game_class == "hopeless"


@pytest.mark.parametrize("seed", range(5))
def test_parameter_basis_is_orthonormal_and_invariant_up_to_rotation(seed):
    rng = np.random.default_rng(seed)
    features = np.column_stack([rng.normal(size=(9, 3)), np.ones(9)])
    transformed = (features + [1.7e9, 1e5, 0, 0]) * 10.0 ** rng.uniform(-12, 12, 4)
    whitened = transformed @ compute_parameter_basis(games.linear_bandit(transformed))
    np.testing.assert_allclose(whitened.T @ whitened, np.eye(4), atol=1e-5)
    np.testing.assert_allclose(whitened @ whitened.T, features @ np.linalg.pinv(features), atol=1e-5)


def test_neighbor_search_terminates_with_extreme_outliers():
    """The interior-point method does not converge on one of this game's linear programs."""
    rng = np.random.default_rng(4)
    k = rng.integers(5, 11)
    features = np.column_stack([rng.normal(size=(k, rng.integers(2, 5))), np.ones(k)])
    features[[6, 1], 1] = -1e37, 1e37
    analysis = analyze(games.linear_bandit(features))
    assert analysis.game_class == "local"
    assert {action for pair in analysis.neighbors for action in pair} == set(analysis.pareto)
