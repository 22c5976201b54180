import copy
import itertools
import json
from fractions import Fraction

import numpy as np
import pytest
from paths import DATA, ROOT
from scipy.optimize import linprog

from pmjax import games
from pmjax.games.analysis import analyze
from pmjax.games.game import Game

BUNDLED = DATA / "games.json"
SHARED = ROOT.parent / "shared"
PUBLISHED = SHARED / "reference" / "games.json"
KEYS = ("game_class", "pareto", "degenerate", "dominated", "neighbors")
TRANSFORMS = {
    "unchanged": lambda loss: loss,
    "tiny": lambda loss: loss * 1e-9,
    "huge": lambda loss: loss * 1e9,
    "shifted": lambda loss: loss / 7 + 1e6,
    "offset columns": lambda loss: loss / 8 + 1e12 * (np.arange(loss.shape[1]) == 0),
    "float32": lambda loss: (loss / 7 + 0.3).astype(np.float32),
    "widened float32": lambda loss: (loss / 7 + 0.3).astype(np.float32).astype(float),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("path", [BUNDLED, PUBLISHED], ids=["bundled", "published"])
def test_analyze_matches_reference_games(path, transform):
    if path == PUBLISHED and not SHARED.is_dir():
        pytest.skip("the published games are not distributed with pmjax")
    for case in json.loads(path.read_text()):
        if path == BUNDLED or "source" in case:
            actual = analyze(Game(TRANSFORMS[transform](np.array(case["loss"], float)), case["feedback"])).to_dict()
            assert json.loads(json.dumps([actual[key] for key in KEYS])) == [case[key] for key in KEYS], case["name"]


def compute_echelon_form(rows):
    """Return the non-zero rows of the reduced row compute_echelon_form form, in exact arithmetic."""
    rows = [[Fraction(x) for x in row] for row in rows]
    reduced = []
    for j in range(len(rows[0]) if rows else 0):
        if pivot := next((row for row in rows if row[j]), None):
            pivot = [x / pivot[j] for x in pivot]
            for row in rows + reduced:
                row[:] = [x - row[j] * y for x, y in zip(row, pivot, strict=True)]
            reduced.append(pivot)
    return reduced


def analyze_exactly(loss, feedback):
    """Apply the definitions to the exact vertices of every cell."""
    k, d = loss.shape
    vertices = set()
    for a in range(k):
        constraints = np.concatenate([np.eye(d, dtype=int), np.delete(loss - loss[a], a, axis=0)]).tolist()
        for active in itertools.combinations(constraints, d - 1):
            solved = compute_echelon_form([[1] * (d + 1), *([*constraint, 0] for constraint in active)])
            point = tuple(row[d] for row in solved)
            if len(solved) == d and solved[-1][d - 1] and min(point) >= 0:
                vertices.add(point)
    cost = {v: loss.astype(object) @ v for v in vertices}
    cell = [{v for v in vertices if cost[v][a] == min(cost[v])} for a in range(k)]
    pareto = [a for a in range(k) if len(compute_echelon_form(cell[a])) == d]
    faces = {(a, b): cell[a] & cell[b] for a, b in itertools.combinations(pareto, 2)}
    neighborhoods = {
        p: [c for c in range(k) if face <= cell[c]]
        for p, face in faces.items()
        if len(compute_echelon_form(face)) == d - 1
    }

    def is_observable(a, b, observers):
        rows = [(feedback[c] == symbol).tolist() for c in observers for symbol in set(feedback[c])]
        return len(compute_echelon_form(rows)) == len(compute_echelon_form([*rows, (loss[a] - loss[b]).tolist()]))

    return {
        "pareto": pareto,
        "degenerate": [a for a in range(k) if cell[a] and a not in pareto],
        "dominated": [a for a in range(k) if not cell[a]],
        "neighborhoods": neighborhoods,
        "not_locally_observable": [pair for pair in neighborhoods if not is_observable(*pair, neighborhoods[pair])],
        "not_globally_observable": [pair for pair in neighborhoods if not is_observable(*pair, range(k))],
    }


def sample_integer_game(seed):
    """Return small even losses with one midpoint, so that ties and degenerate actions are common, and feedback."""
    rng = np.random.default_rng(seed)
    k = rng.integers(3, 8)
    d = rng.integers(2, 5)
    loss = 2 * rng.integers(0, 4, (k, d))
    loss[-1] = loss[rng.integers(k, size=2)].sum(axis=0) // 2
    return loss, rng.integers(0, 2, (k, d)) * rng.integers(0, 2, (k, 1))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_analyze_matches_exact_arithmetic_on_random_games(seed):
    loss, feedback = sample_integer_game(seed)
    expected = analyze_exactly(loss, feedback)
    for name, transform in TRANSFORMS.items():
        analysis = analyze(Game(transform(loss), feedback))
        assert {key: getattr(analysis, key) for key in expected} == expected, name


def test_analyze_finds_only_adjacent_neighbors_in_chain():
    guess = np.linspace(0, 1, 30)[:, None]
    analysis = analyze(Game((guess - [0, 1]) ** 2, [[0, 1]] * 30))
    assert analysis.neighbors == [(a, a + 1) for a in range(29)]


def test_analyze_resolves_small_differences_beside_huge_loss():
    analysis = analyze(Game([[0, 1], [1, 0], [0.5, 0.5], [1e15, 1e15]], [[0, 0], [0, 0], [0, 1], [0, 0]]))
    assert (analysis.game_class, analysis.degenerate, analysis.dominated) == ("local", [2], [3])


@pytest.mark.parametrize("loss", [[[5]], [[1, 2, 3]], [[2], [1], [1]], [[0, 0], [0, 0]]])
def test_analyze_classifies_smallest_games_as_trivial(loss):
    analysis = analyze(Game(loss, np.zeros_like(loss)))
    assert analysis.game_class == "trivial" and not analysis.estimator.any()


def compute_max_bias(game):
    analysis = analyze(game)
    estimated = sum(analysis.estimator[a, game.signal[a]] for a in range(game.n_actions)).T
    return np.ptp((estimated - game.loss)[analysis.pareto], axis=0).max() / game.loss_range


def solve_min_max_norm(game, pareto):
    k, m, _ = game.signal_matrix.shape
    differences = np.eye(k)[pareto] - np.eye(k)[pareto[0]]
    equalities = np.einsum("asx,cb->cxasb", game.signal_matrix, differences).reshape(-1, k * m * k)
    box = np.eye(k * m * k)
    return linprog(
        np.append(np.zeros(len(box)), 1),
        np.pad(np.concatenate([box, -box]), [(0, 0), (0, 1)], constant_values=-1),
        np.zeros(2 * len(box)),
        np.pad(equalities, [(0, 0), (0, 1)]),
        (differences @ game.loss).ravel(),
        bounds=(None, None),
    ).fun


@pytest.mark.parametrize("seed", range(60))
def test_estimator_is_unbiased_with_minimum_max_norm(seed):
    game = Game(*sample_integer_game(seed))
    analysis = analyze(game)
    if analysis.game_class == "hopeless":
        assert analysis.estimator is None
        return
    assert compute_max_bias(game) < 1e-13
    assert np.abs(analysis.estimator).max() == pytest.approx(solve_min_max_norm(game, analysis.pareto), abs=1e-8)
    assert not analysis.estimator[..., analysis.degenerate + analysis.dominated].any()
    assert not analysis.estimator[~game.signal_matrix.any(axis=2)].any()


@pytest.mark.parametrize("game", [games.dynamic_pricing(20), games.easy_pricing(20), games.bandit(8)], ids=repr)
def test_estimator_is_equivariant_to_action_order_and_scale(game):
    order = np.random.default_rng(0).permutation(game.n_actions)
    shuffled = analyze(Game(game.loss[order] * 1e-9, game.signal[order])).estimator
    np.testing.assert_allclose(shuffled * 1e9, analyze(game).estimator[order][..., order], atol=1e-7)
    assert compute_max_bias(game) < 1e-13


def test_require_observable_reports_unobservable_pair():
    pennies = analyze(games.matching_pennies(1))
    pennies.require_observable(False, "BOBWGlobal")
    with pytest.raises(ValueError, match=r"BOBWLocal needs a locally.*0 \('heads'\) and 1 \('tails'\)"):
        pennies.require_observable(True, "BOBWLocal")
    with pytest.raises(ValueError, match="hopeless. Actions 0 and 1"):
        analyze(Game(np.eye(2), np.zeros((2, 2)))).require_observable(False, "BOBW")


def summarize_analysis(analysis, order=None):
    """Return the analysis as sets, with the action indices from before the permutation `order`."""
    labels = np.arange(analysis.game.n_actions) if order is None else order
    sets = [set(labels[actions]) for actions in (analysis.pareto, analysis.degenerate, analysis.dominated)]
    groups = [analysis.duplicates, analysis.neighbors, analysis.needed, analysis.useful]
    return analysis.game_class, sets, [{frozenset(labels[list(x)]) for x in items} for items in groups]


def is_connected(analysis):
    reached = set(analysis.leaders[0])
    for _ in analysis.pareto:
        reached |= {a for pair in analysis.neighbors if reached & set(pair) for a in pair}
    return reached == set(analysis.pareto)


@pytest.mark.parametrize("seed", range(40))
def test_analyze_matches_exact_arithmetic_with_huge_entries(seed):
    loss, feedback = sample_integer_game(seed)
    rng = np.random.default_rng(seed)
    loss[rng.integers(len(loss)), rng.integers(loss.shape[1])] = 10 ** rng.choice([4, 6, 9, 12])
    loss = np.vstack([loss, loss[0] + 10**12])
    feedback = np.vstack([feedback, feedback[0]])
    expected = analyze_exactly(loss, feedback)
    analysis = analyze(Game(loss, feedback))
    assert analysis.pareto == expected["pareto"]
    assert analysis.neighbors == list(expected["neighborhoods"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [145, 335, 898, 959])
def test_analyze_matches_exact_arithmetic_with_huge_pareto_entries(seed):
    """In these games such an entry is in the equation of a tie that only a linear program can settle."""
    rng = np.random.default_rng(seed)
    k = rng.integers(4, 14)
    d = rng.integers(3, 7)
    loss = rng.integers(1000, size=(k, d))
    for _ in range(1 + seed % 3):
        loss[rng.integers(k), rng.integers(d)] = 10 ** rng.integers(11, 17) * rng.choice([1, 1, -1])
    feedback = rng.integers(3, size=loss.shape)
    expected = analyze_exactly(loss, feedback)
    analysis = analyze(Game(loss, feedback))
    assert (analysis.pareto, analysis.neighbors) == (expected["pareto"], list(expected["neighborhoods"]))


@pytest.mark.parametrize("seed", [158, 247])
def test_analyze_finds_facet_created_by_huge_entry(seed):
    rng = np.random.default_rng(seed)
    k = rng.integers(4, 9)
    d = rng.integers(3, 6)
    loss = rng.integers(4, size=(k, d))
    loss[rng.integers(k), rng.integers(d)] = 10 ** rng.integers(3, 13)
    assert analyze(Game(loss, 0 * loss)).neighbors == list(analyze_exactly(loss, 0 * loss)["neighborhoods"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_analyze_gives_connected_cover_under_near_ties_in_any_order(seed):
    loss, feedback = sample_integer_game(seed)
    rng = np.random.default_rng(seed)
    copies = rng.integers(len(loss), size=3)
    loss = np.vstack([loss, loss[copies]]) / 7
    feedback = np.vstack([feedback, feedback[copies]])
    before = analyze(Game(loss, feedback))
    order = rng.permutation(len(loss))
    points = rng.dirichlet(np.full(loss.shape[1], 0.5), 200).T
    for size, dtype in (1e-12, float), (3e-9, float), (2e-8, float), (1e-6, float), (2e-7, np.float32):
        perturbed = (loss + size * rng.normal(size=loss.shape)).astype(dtype)
        analysis = analyze(Game(perturbed, feedback))
        assert is_connected(analysis)
        assert ((perturbed[analysis.pareto] @ points).min(axis=0) - (perturbed @ points).min(axis=0)).max() < 1e-6
        assert summarize_analysis(analyze(Game(perturbed[order], feedback[order])), order) == summarize_analysis(
            analysis
        )
        if size == 1e-12 and before.game_class != "trivial":
            assert summarize_analysis(analysis) == summarize_analysis(before)


@pytest.mark.parametrize("distance", [1e-15, 1e-12, 1e-9, 5e-9, 1e-8, 2e-8, 1e-7, 1e-3])
def test_analyze_classifies_near_duplicate_as_duplicate_or_neighbor(distance):
    analysis = analyze(Game([[1, 0], [0, 1], [-distance, 1 + 2 * distance]], [[0, 1]] * 3))
    assert is_connected(analysis) and analysis.game_class == "local"
    assert distance > 1e-9 or analysis.duplicates == [[1, 2]]
    assert distance < 1e-7 or analysis.neighbors == [(0, 1), (1, 2)]


@pytest.mark.parametrize("dtype", [float, np.float32])
@pytest.mark.parametrize("gap", [0.25, 0.3])
def test_analyze_keeps_resolution_beside_large_column(gap, dtype):
    assert analyze(Game(np.array([[0, gap, 2e6], [gap, 0, 2e6]], dtype), [[0, 1, 2]] * 2)).game_class == "local"


def test_analyze_uses_declared_precision():
    loss = np.float32([[0.1, 0.7], [0.7, 0.1], [0.4, 0.4]])
    assert analyze(Game(loss, np.eye(3, 2))).degenerate == [2]
    assert analyze(Game(loss.astype(float), np.eye(3, 2), precision="float64")).degenerate == []


@pytest.mark.parametrize("seed", range(30))
def test_offsets_and_expensive_actions_do_not_change_scaled_loss_or_needed_actions(seed):
    loss, feedback = sample_integer_game(seed)
    rng = np.random.default_rng(seed)
    before = analyze(Game(loss, feedback))
    k, d = loss.shape
    if before.game_class in ("trivial", "hopeless"):
        return
    needed = [group[0] for group in before.needed]
    assert analyze(Game(loss[needed], feedback[needed])).game_class == before.game_class
    expensive_losses = np.max(loss) + np.array([[0.5], [1e3], [1e12]]) + np.zeros(d)
    expensive_feedback = [np.zeros(d), feedback[rng.choice(needed)], np.arange(d)]
    after = analyze(
        Game(
            np.vstack([loss, expensive_losses]) + rng.integers(10**9, size=d), np.vstack([feedback, expensive_feedback])
        )
    )
    assert (after.scale, after.needed, after.useful) == (before.scale, before.needed, before.useful)
    np.testing.assert_array_equal(after.scaled_loss[:k], before.scaled_loss)


def test_modifying_analysis_does_not_affect_other_callers():
    game = Game([[0, 1], [1, 0], [1, 0], [0.5, 0.5], [2, 2]], [[0, 0]] * 4 + [[0, 1]])
    lists = [
        "pareto",
        "degenerate",
        "dominated",
        "duplicates",
        "leaders",
        "neighbors",
        "not_locally_observable",
        "needed",
        "useful",
    ]
    attributes = [*lists, "neighborhoods", "estimator", "scaled_loss", "not_globally_observable"]
    expected = {name: copy.deepcopy(getattr(analyze(game), name)) for name in attributes}
    modified = analyze(game)
    for name in lists:
        items = getattr(modified, name)
        if isinstance(items[0], list):
            items[0].clear()
        items.clear()
    modified.not_globally_observable.append((0, 1))
    modified.neighborhoods[0, 1].clear()
    modified.to_dict()["duplicates"][0].clear()
    for array in modified.estimator, modified.scaled_loss:
        array.flags.writeable = True
        array[...] = 7
    np.testing.assert_equal({name: getattr(analyze(game), name) for name in attributes}, expected)
    assert analyze(game).game_class == modified.game_class == "global"
