"""Padding leaves a learner's results unchanged, and gives the games of one size a few sets of shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pmjax as pm
from pmjax.core.learner import Observation
from pmjax.core.padding import PaddedAxis, pad_learner
from pmjax.core.pytree_dataclass import cast_to_32_bit
from pmjax.core.randomness import Now, make_key
from pmjax.core.round import BoundLearner
from pmjax.core.specialization import setup_learner, specialize_learner
from pmjax.learners import LEARNERS

ROUND_COUNT = 200
FEATURE_COUNT = 2

LOCAL_GAME = pm.games.sample_game(4, 4, 3, seed=0)  # 3 Pareto actions, and the fourth is not played
GLOBAL_GAME = pm.games.sample_game(4, 4, 3, seed=1)  # 2 Pareto actions among the 3 that are played
# Action 0 is never played, action 2 only reveals information, and the signals of the others have rank 3.
LOW_RANK_GAME = pm.Game(
    [[99, 99, 99, 99], [0, 1, 0.3, 0.3], [1, 1.2, 1.1, 1.1], [1, 0, 0.6, 0.6]],
    [[0, 1, 2, 2], [0, 1, 1, 1], [0, 1, 2, 2], [0, 0, 0, 0]],
)
# Action 1 has one very large loss. Action 3 is not Pareto, and has so many symbols that the storage is ragged.
LARGE_LOSS_GAME = pm.Game(
    [[0, 1, 0.9, 0.5, 0, 1, 0.2, 1], [0.8, 0, 0.7, 300, 1, 0, 1, 0.3], [1, 0.6, 0, 0, 0.5, 0.7, 0, 0], [1.1] * 8],
    [[0, 0, 1, 1, 0, 1, 1, 1], [0, 1, 0, 0, 1, 1, 0, 0], [0] * 8, range(8)],
)


def prepare_learner(learner, game):
    """Return the game with any contexts that `learner` needs, and the specialised learner with its data."""
    game = game.with_contexts(FEATURE_COUNT if learner.contextual else 0)
    learner = specialize_learner(learner, game)
    return game, (learner, setup_learner(learner, game, ROUND_COUNT))


@jax.jit(compiler_options={"xla_backend_optimization_level": 0})  # compilation dominates these short runs
def play_rounds(learner, data, signal, outcomes, contexts):
    """Return p in each round of one run, and the totals."""
    bound = cast_to_32_bit(BoundLearner(learner, data))

    def play_round(state, inputs):
        t, outcome, context = inputs
        now = Now(t, jnp.int32(0), make_key(0), context)
        decision, sampled = bound.choose_action(state, now, len(signal))
        observation = Observation(sampled.action, signal[sampled.action, outcome], decision.p, now)
        return bound.update(state, decision, observation), decision.p

    rounds = jnp.arange(ROUND_COUNT, dtype=jnp.int32)
    state, probabilities = jax.lax.scan(play_round, bound.init(), (rounds, outcomes, contexts))
    return probabilities, bound.totals(state)


def play_game(learner, data, game):
    generator = np.random.default_rng(0)
    outcomes = generator.integers(game.n_outcomes, size=ROUND_COUNT, dtype=np.int32)
    contexts = generator.normal(size=(ROUND_COUNT, FEATURE_COUNT)).astype(np.float32) if game.n_features else None
    with jax.enable_x64(True):
        return play_rounds(learner, data, game.signal.astype(np.int32), outcomes, contexts)


def get_shapes(tree):
    return jax.tree.structure(tree), tuple(map(np.shape, jax.tree.leaves(tree)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner, game",
    [
        (pm.BOBW(), LOW_RANK_GAME),
        (pm.BOBW(program="least_squares"), LARGE_LOSS_GAME),
        (pm.BOBWGlobal(), GLOBAL_GAME),
        (pm.FeedExp3(), GLOBAL_GAME),
        (pm.RandCBP(), LOCAL_GAME),
        (pm.RandCBPside(), GLOBAL_GAME),
        (pm.E2DPMSide(), LOW_RANK_GAME),
        (pm.NeighborhoodWatch2(), LOCAL_GAME),
        (pm.TSPM(), LOCAL_GAME),
        (pm.BPMTS(), LOW_RANK_GAME),
        (pm.IDS(), LARGE_LOSS_GAME),
        (pm.PMDMED(), LOW_RANK_GAME),
    ],
    ids=lambda value: getattr(value, "label", ""),
)
def test_pad_learner_keeps_probabilities_and_totals(learner, game):
    game, original = prepare_learner(learner, game)
    padded = pad_learner(*original, game)
    assert get_shapes(padded) != get_shapes(original)
    expected_p, expected_totals = play_game(*original, game)
    actual_p, actual_totals = play_game(*padded, game)
    np.testing.assert_allclose(actual_p, expected_p, atol=1e-4, equal_nan=False)
    for name, expected in expected_totals.items():
        np.testing.assert_allclose(actual_totals[name], expected, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("name", sorted(LEARNERS.keys() - {"tsallis_inf", "rex3"}))
def test_pad_learner_gives_games_of_one_size_few_shapes(name):
    seeds = 0, 10, 16, 21, 29  # local games with 2, 3 and 4 Pareto actions
    shapes = set()
    for seed in seeds:
        game, original = prepare_learner(LEARNERS[name](), pm.games.sample_game(4, 4, 3, seed=seed))
        shapes.add(get_shapes(pad_learner(*original, game)))
    has_two_region_classes = "cbp" in name
    assert len(shapes) == (2 if has_two_region_classes else 1)


def test_least_squares_state_reads_dense_version_1_arrays_into_ragged_blocks():
    explorer = pm.ftrl.LeastSquares()
    state = explorer.init(explorer.setup(pm.ftrl.ScaledGame(LARGE_LOSS_GAME, 1.0, ROUND_COUNT)))
    counts = np.arange(4 * 8).reshape(4, 8)
    estimator = np.arange(4 * 8 * 3).reshape(4, 8, 3)
    other_leaves = list(map(np.asarray, jax.tree.leaves(state[2:])))
    actual = state.read_version_1(iter([counts, estimator, *other_leaves]))
    assert get_shapes(actual) == get_shapes(state)
    expected = counts[:3, :2], counts[3:], estimator[:3, :2], estimator[3:], *other_leaves
    np.testing.assert_equal(jax.tree.leaves(actual), list(expected))


class UserLearner(pm.BOBWGlobal):
    pass


@pytest.mark.parametrize(
    "learner, game, record",
    [
        (UserLearner(), GLOBAL_GAME, ()),
        (pm.IDS(), GLOBAL_GAME, ("gaps",)),
        (pm.BOBWGlobal(), pm.games.bandit(3), ()),
        (pm.BOBWGlobal(), pm.games.linear_bandit(), ()),
        (pm.BOBWGlobal(), pm.Game([[0, 1], [0, 1], [1, 0]], [[0, 1], [0, 1], [0, 0]]), ()),
    ],
    ids=["user code", "report of the subgame", "arms", "linear", "duplicates"],
)
def test_pad_learner_returns_unsupported_arguments_unchanged(learner, game, record):
    game, (learner, data) = prepare_learner(learner, game)
    padded_learner, padded_data = pad_learner(learner, data, game, record)
    assert padded_learner is learner
    assert padded_data is data


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_padded_axis_for_random_draws_keeps_draws(count):
    now = Now(np.int32(3), np.int32(5), make_key(0))
    axis = PaddedAxis.for_random_draws(count, 7)
    np.testing.assert_array_equal(np.asarray(now.uniform((7,), 0))[axis.indices], now.uniform((count,), 0))
