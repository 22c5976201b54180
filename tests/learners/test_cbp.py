import itertools

import jax
import numpy as np
import pytest
from confidence_cases import (
    HOPELESS_GAME,
    LABEL_EFFICIENT,
    REDUNDANT_GAME,
    ReferenceComparisons,
    is_optimal_somewhere,
    make_spherical_game,
    make_switching_outcomes,
    map_over_rounds,
    run_published_benchmark,
    run_recorded,
)

import pmjax as pm
from pmjax.core.randomness import Now, make_key
from pmjax.learners.confidence import regions
from pmjax.learners.confidence.bit_sets import pack_bits, unpack_bits
from pmjax.learners.confidence.neighbor_graph import NeighborGraph


def run_reference_cbp(game, outcomes, get_radius, alpha):
    """Return the actions, the candidates and the number of rounds with an empty D."""
    reference = ReferenceComparisons(game)
    k = game.n_actions
    pairs = reference.pairs
    signals = reference.signals
    v = reference.v
    w = np.array([max(np.abs(v[pair].get(a, 0)).max() for pair in pairs) for a in range(k)])
    n = np.zeros(k)
    symbol_counts = [np.zeros(len(s)) for s in signals]
    actions = []
    candidate_masks = []
    empty = 0
    for t, outcome in enumerate(outcomes):
        action = t
        candidates = set(range(k))
        if t >= k:
            signs = []
            for e, pair in enumerate(pairs):
                delta = round(sum(u @ symbol_counts[a] / n[a] for a, u in v[pair].items()), 12)
                width = get_radius(t, e) * sum(np.abs(u).max() / np.sqrt(n[a]) for a, u in v[pair].items())
                signs.append(np.sign(delta) * (abs(delta) >= width))
            rare = n <= w ** (2 / 3) * t ** (2 / 3) * (alpha * np.log(t)) ** (1 / 3)
            candidates, is_empty = reference.find_candidates(signs, rare)
            empty += is_empty
            action = max(sorted(candidates), key=lambda a: round(w[a] ** 2 / n[a], 12))
        n[action] += 1
        symbol_counts[action] += signals[action][:, outcome]
        actions.append(action)
        candidate_masks.append([a in candidates for a in range(k)])
    return actions, candidate_masks, empty


def assert_same_run(game, learner, outcomes, get_radius):
    result, actions = run_recorded(game, learner, outcomes, ["candidates"])
    expected, candidates, empty = run_reference_cbp(game, outcomes, get_radius, learner.alpha)
    assert actions.tolist() == expected
    assert result.candidates[0].tolist() == candidates
    assert result.empty_rounds[0] == empty
    assert not np.all(candidates)
    return empty


@pytest.mark.slow
@pytest.mark.parametrize("game", [pm.games.dynamic_pricing(4), pm.games.dueling_bandit(3), REDUNDANT_GAME], ids=repr)
def test_cbp_matches_reference_implementation(game):
    outcomes = make_switching_outcomes(game, 600)
    assert_same_run(game, pm.CBP(alpha=0.05), outcomes, lambda t, pair: np.sqrt(0.05 * np.log(t)))


@pytest.mark.slow
def test_rand_cbp_matches_reference_implementation_with_empty_regions():
    game = make_spherical_game(5, 4, seed=5)
    learner = pm.RandCBP(sigma=0.4, points=4, epsilon=0.05)
    pairs = len(pm.analyze(game).neighbors)
    draws = np.asarray(map_over_rounds(lambda now: now.uniform((pairs,), stream=0), 300))

    def get_radius(t, pair):
        points = np.linspace(0, np.sqrt(1.01 * np.log(t)), 4)
        weights = np.exp(-(points[:-1] ** 2) / (2 * 0.4**2))
        return points[np.searchsorted(np.cumsum(0.95 * weights / weights.sum()), 1 - draws[t, pair])]

    assert assert_same_run(game, learner, make_switching_outcomes(game, 300), get_radius) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "cls"),
    [
        (pm.games.dynamic_pricing(4), regions.RankingRegions),
        (pm.games.matching_pennies(0.25), regions.WitnessRegions),
        (make_spherical_game(6, 4), regions.WitnessRegions),
        (pm.Game([[0, 1, 1, 2], [1, 0, 2, 1], [1, 2, 0, 1], [2, 1, 1, 0]], np.eye(4)), regions.WitnessRegions),
    ],
    ids=["any order", "a line", "general", "shared hyperplanes"],
)
def test_intersect_region_matches_linear_programs(game, cls):
    graph = NeighborGraph.from_game(game)
    rng = np.random.default_rng(0)
    tables = regions.make_regions(game.loss, graph, "CBP")
    assert isinstance(tables, cls)
    normals = np.array([game.loss[a] - game.loss[b] for a, b in graph.pairs])
    signs = rng.choice([-1, 1], (25, len(normals))) * (rng.random((25, len(normals))) < rng.random((25, 1)))
    with jax.enable_x64(True):
        found = np.asarray(jax.jit(jax.vmap(lambda s: tables.intersect_region(s > 0, s < 0)))(signs))
    for s, intersections in zip(signs, found, strict=True):
        region_actions = [[a] for a in graph.leaders] + graph.pairs
        assert intersections.tolist() == [
            is_optimal_somewhere(game.loss, best, (s[:, None] * normals)[s != 0]) for best in region_actions
        ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "balanced", "figures"),
    [(pm.games.apple_tasting(), False, "8.672 8.532"), (LABEL_EFFICIENT, True, "726.877 643.233")],
)
def test_cbp_reproduces_the_published_figures(game, balanced, figures):
    regret = run_published_benchmark(game, pm.CBP(), balanced)
    assert f"{regret.mean():.3f} {regret.std(ddof=1):.3f}" == figures


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "figures"), [(pm.games.apple_tasting(), (4.689, 41.417)), (LABEL_EFFICIENT, (11.981, 315.303))], ids=repr
)
def test_rand_cbp_agrees_with_the_published_figures(game, figures):
    for balanced, published in enumerate(figures):
        regret = run_published_benchmark(game, pm.RandCBP(), balanced, repeats=4)
        assert abs(regret.mean() - published) < 2.5 * regret.std() * np.sqrt(1 / 96 + 1 / len(regret))


def test_rand_cbp_exposes_previous_distribution_to_adversary():
    game = pm.games.apple_tasting()
    learner = pm.RandCBP()
    data = learner.setup(game, 10)
    decide = jax.jit(lambda state, t: learner.decide(data, state, Now(t, t, make_key(0))))
    first = decide(learner.init(data), 0)
    second = decide(first.state, 1)
    assert (first.visible.tolist(), second.visible.tolist(), second.p.tolist()) == ([0.5, 0.5], [1, 0], [0, 1])


def test_cbp_rejects_hopeless_and_oversized_games(monkeypatch):
    with pytest.raises(ValueError, match="RandCBP needs a globally observable game.*Actions 0 and 1"):
        pm.RandCBP().for_game(HOPELESS_GAME)
    monkeypatch.setattr(regions, "MAX_CHAMBERS", 20)
    with pytest.raises(ValueError, match="too large for CBP.*ways to order.*the limit is 20"):
        pm.CBP().setup(make_spherical_game(7, 4), 10)


@pytest.mark.parametrize(("name", "value"), [("alpha", 0), ("sigma", -1), ("points", 1), ("epsilon", 1.5)])
def test_rand_cbp_rejects_invalid_fields(name, value):
    with pytest.raises(ValueError, match=f"{name} is"):
        pm.RandCBP(**{name: value})


@pytest.mark.parametrize("count", [1, 31, 32, 33, 70])
def test_unpack_bits_inverts_pack_bits(count):
    flags = np.random.default_rng(0).random((3, count)) < 0.5
    np.testing.assert_array_equal(unpack_bits(pack_bits(flags, np.uint32), count), flags)


@pytest.mark.parametrize("price_count", [7, 32, 33])
def test_ranking_regions_detect_losers_and_cycles_across_words(price_count):
    pairs = list(itertools.combinations(range(price_count), 2))
    graph = NeighborGraph(list(range(price_count)), pairs, members=None, neighborhoods=None)
    tables = regions.make_regions(pm.games.dynamic_pricing(price_count).loss, graph, "CBP")
    last = price_count - 1
    is_positive = np.array([pair == (0, last) for pair in pairs])
    is_negative = np.array([pair in [(0, 3), (3, last)] for pair in pairs])
    with jax.enable_x64(True):
        intersect_region = jax.jit(tables.intersect_region)
        assert np.flatnonzero(~intersect_region(is_positive & False, is_negative)[:price_count]).tolist() == [3, last]
        assert not intersect_region(is_positive, is_negative).any()
