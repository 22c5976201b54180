import jax
import numpy as np
import pytest

import pmjax as pm
from pmjax import ftrl
from pmjax.games.decomposition import decompose_game
from pmjax.games.estimators import compute_unbiasedness_constraints


def make_random_game(k, d, m):
    rng = np.random.default_rng([k, d, m])
    return pm.Game(rng.random((k, d)), rng.integers(m, size=(k, d)))


REFITTED_GAME = make_random_game(4, 3, 3)
ENVIRONMENT = pm.Stochastic([0.2, 0.3, 0.5])
LEARNER = pm.BOBW(program="least_squares")


def make_decreasing_distribution(d):
    return np.arange(d, 0, -1) / (d * (d + 1) / 2)


def compute_max_bias(game, estimator):
    """Return the largest bias in a loss difference of two Pareto actions, in units of the game's scale."""
    analysis = pm.analyze(game)
    expected = estimator[np.arange(game.n_actions)[:, None], game.signal].sum(axis=0)
    return np.ptp((expected - analysis.scaled_loss.T)[:, analysis.pareto], axis=1).max()


@pytest.mark.slow
@pytest.mark.parametrize(
    "game", [pm.games.dynamic_pricing(70, 30), make_random_game(14, 6, 3)], ids=["fixed", "fitted"]
)
def test_least_squares_estimator_is_unbiased_and_p_respects_floor(game):
    environment = pm.Switching(
        [make_decreasing_distribution(game.n_outcomes), make_decreasing_distribution(game.n_outcomes)[::-1]], 1000
    )
    rounds = [1, 2, 8, 9, 10, 65, 500, 1001, 1025]
    names = ["p", "q", "estimator", "value"]
    result = pm.simulate(game, pm.BOBW(), environment, 2000, 4, checkpoints=rounds, record=names)
    assert max(compute_max_bias(game, estimator) for run in result.estimator for estimator in run) < 1e-4
    assert (result.p >= 0.45 / 2.45 * result.q * (1 - 1e-5)).all()
    assert (result.value > 0).all() and set(result.totals) == {"mean_value", "max_value"} and not result.failed.any()


@pytest.mark.slow
def test_least_squares_refit_uses_feedback_of_played_action():
    """Every action reveals the outcome, so none needs exploring. The first estimator weights all twelve equally."""
    game = pm.Game(1 - np.eye(12), np.tile(np.arange(12), (12, 1)))
    result = pm.simulate(game, pm.BOBW(), pm.Stochastic([0.56] + [0.04] * 11), 5000, 8, checkpoints=[500])
    assert result.mean[-1] - result.mean[0] < 10


@pytest.mark.slow
def test_least_squares_leaves_previous_best_price_after_switch():
    game = pm.games.easy_pricing(10)
    low_valuations = np.eye(10)[2] * 0.8 + 0.02
    result = pm.simulate(
        game, pm.BOBW(), pm.Switching([low_valuations, low_valuations[::-1]], [2000, 8000]), 10_000, 64, record="p"
    )
    assert result.p[:, -1, np.argmin(game.loss @ low_valuations)].max() < 0.1


@pytest.mark.slow
def test_least_squares_queries_enough_to_detect_switch():
    game = pm.games.label_efficient(0.9, 1, 2)
    environment = pm.Switching([[0.2, 0.8], [0.6, 0.4]], [2500, 7500])
    result = pm.simulate(game, LEARNER, environment, 10_000, 256, record="q")
    assert result.q[:, -1, 1].max() < 0.5


@pytest.mark.slow
def test_least_squares_beats_bobw_global_on_100_prices():
    game = pm.games.dynamic_pricing(100, 40)
    environment = pm.Stochastic(make_decreasing_distribution(100))
    bobw_regret, global_regret = (
        pm.simulate(game, x, environment, 100_000, 8).mean[-1] for x in (pm.BOBW(), pm.BOBWGlobal())
    )
    assert bobw_regret < 0.7 * global_regret


@pytest.mark.slow
def test_least_squares_is_invariant_to_offsets_and_expensive_actions():
    loss = np.vstack([REFITTED_GAME.loss + [0, 1e4, 0], np.full(3, 1e6)])
    games = REFITTED_GAME, pm.Game(loss, [*REFITTED_GAME.feedback, [0, 0, 0]])
    expected, actual = (pm.simulate(game, LEARNER, ENVIRONMENT, 100, 4, record="p") for game in games)
    np.testing.assert_allclose(actual.p[..., :4], expected.p, atol=1e-4)


@pytest.mark.slow
def test_least_squares_agrees_across_engines_and_history():
    lanes, kernel = (
        pm.simulate(REFITTED_GAME, LEARNER, ENVIRONMENT, 100, 4, record="p", engine=x) for x in ("lanes", "kernel")
    )
    np.testing.assert_allclose(kernel.p, lanes.p, atol=1e-4)
    agent = pm.Agent(REFITTED_GAME, LEARNER)
    actions = []
    symbols = []
    for t in range(40):
        actions.append(agent.act())
        p = agent.probabilities
        symbols.append(REFITTED_GAME.feedback[actions[-1]][t % 3])
        agent.observe(symbols[-1])
    np.testing.assert_allclose(pm.history_probabilities(REFITTED_GAME, LEARNER, actions, symbols)[-1], p, atol=1e-4)


@pytest.mark.slow
def test_least_squares_gradient_matches_finite_differences():
    gradient = jax.grad(lambda x: pm.expected_regret(REFITTED_GAME, LEARNER.replace(beta1=x), ENVIRONMENT, 30, 8192))(
        3.0
    )
    lower, upper = (
        pm.simulate(REFITTED_GAME, LEARNER.replace(beta1=x), ENVIRONMENT, 30, 32768).mean[-1] for x in (2.5, 3.5)
    )
    assert gradient == pytest.approx(upper - lower, rel=0.25)


def test_by_size_selects_explorer_without_computing_neighbors():
    explorer = ftrl.BySize(ftrl.Optimizing(), ftrl.LeastSquares())
    for game, expected_small in [
        (pm.games.dynamic_pricing(8, 3.5), True),
        (pm.games.dynamic_pricing(9, 3.5), False),
        (pm.games.full_information(6), False),
        (pm.games.dynamic_pricing(256, 99.5), False),
    ]:
        resolved = pm.BOBW().for_game(game)
        assert isinstance(resolved.program, ftrl.Optimizing if expected_small else ftrl.LeastSquares)
        assert bool(explorer.setup(ftrl.ScaledGame(game, 1.0, 10)).small) == expected_small
    assert "graph" not in vars(decompose_game(game))


@pytest.mark.parametrize("shape", [(12, 6, 3), (3, 9, 2), (30, 520, 24)], ids=["redundant", "deficient", "large"])
def test_unbiasedness_equations_give_minimum_norm_estimator(shape):
    game = make_random_game(*shape)
    basis, target = compute_unbiasedness_constraints(game, game.loss)
    signals = np.concatenate(game.signal_matrix)
    expected = np.linalg.lstsq(signals.T, (game.loss - game.loss.mean(axis=0)).T)[0]
    np.testing.assert_allclose(np.concatenate(basis @ target), expected, atol=1e-9)
    np.testing.assert_allclose(np.tensordot(basis, basis, ((0, 1), (0, 1))), np.eye(len(target)), atol=1e-9)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: pm.BOBW(program="cheap"), "least_squares"),
        (lambda: ftrl.LeastSquares(follow=2), "follow"),
        (lambda: ftrl.BySize(ftrl.Optimizing(), 3), "large is 3"),
    ],
)
def test_invalid_explorer_options_are_rejected(construct, message):
    with pytest.raises(ValueError, match=message):
        construct()
