import numpy as np
import pytest
from paths import DATA

import pmjax as pm
from pmjax.ftrl.large_losses import find_large_losses

PRICING = pm.games.dynamic_pricing(12, 4)
HORIZON = 100_000
DECREASING = np.r_[2, np.linspace(2, 1, 11)]  # price 5 or 6 is best
CONCENTRATED = np.r_[np.ones(11), 30]  # price 11 is best


def replace_loss(game, action, outcome, value):
    loss = game.loss.copy()
    loss[action, outcome] = value
    return game.with_loss(loss)


def make_distribution(weights, outcome, probability):
    """Return the distribution in which `outcome` has `probability`, and the others are proportional to `weights`."""
    is_outcome = np.arange(len(weights)) == outcome
    return np.where(is_outcome, probability, weights * (1 - probability) / weights[~is_outcome].sum())


def assert_bobw_beats_uniform_play(game, distribution):
    result = pm.simulate(game, pm.BOBW(), pm.Stochastic(distribution), HORIZON, 8, checkpoints=1, progress=False)
    losses = game.loss @ distribution
    assert "ClippedLosses" in result.composition
    assert result.mean[-1] < HORIZON * (losses.mean() - losses.min()) / 4
    return result


@pytest.mark.slow
@pytest.mark.parametrize("value", [1e2, 1e4, 1e8])
def test_bobw_regret_is_nearly_unchanged_by_large_loss_that_never_occurs(value):
    result = assert_bobw_beats_uniform_play(replace_loss(PRICING, 11, 0, value), make_distribution(DECREASING, 0, 0))
    assert result.mean[-1] < 1.5 * 1682  # the regret in the unchanged game


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outcome", "value", "probability"),
    [(0, 1e6, 0), (0, 1e6, 0.03), (0, 100, 0.001), (5, 1e6, 0), (5, 1e6, 0.1)],
)
def test_bobw_finds_best_action_if_large_loss_is_on_otherwise_best_action(outcome, value, probability):
    """Price 1 reveals outcome 0. The probability of outcome 5 is the difference of two sale rates."""
    game = replace_loss(PRICING, 11, outcome, value)
    distribution = make_distribution(CONCENTRATED, outcome, probability)
    result = assert_bobw_beats_uniform_play(game, distribution)
    assert result.action_counts.sum(axis=0).argmax() == np.argmin(game.loss @ distribution)


@pytest.mark.slow
def test_bobw_leaves_action_when_its_large_loss_starts_to_occur():
    game = replace_loss(PRICING, 11, 0, 1e4)
    environment = pm.Switching([make_distribution(CONCENTRATED, 0, x) for x in (0, 0.1)], [10_000, 10_000])
    result = pm.simulate(game, pm.BOBW(), environment, 20_000, 8, checkpoints=[10_000], record="q", progress=False)
    assert result.q[:, 0, 11].min() > 0.9
    assert result.q[:, 1, 11].max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("probability", [0, 0.1])
def test_bobw_with_full_program_handles_large_loss(probability):
    game = replace_loss(pm.games.dynamic_pricing(3), 2, 0, 1e8)
    result = assert_bobw_beats_uniform_play(game, make_distribution(np.array([1.0, 1, 9]), 0, probability))
    assert not result.totals["unconverged_rounds"].any()


@pytest.mark.slow
@pytest.mark.parametrize(("probability", "best_action"), [(0, 11), (0.05, 10)])
def test_bobw_learns_large_loss_from_uniform_log(probability, best_action):
    game = replace_loss(PRICING, 11, 0, 1e4)
    rng = np.random.default_rng(0)
    actions = rng.integers(12, size=20_000)
    outcomes = rng.choice(12, 20_000, p=make_distribution(CONCENTRATED, 0, probability))
    symbols = [game.feedback[action][outcome] for action, outcome in zip(actions, outcomes, strict=True)]
    p = pm.history_probabilities(game, pm.BOBW(), actions, symbols, propensities=np.full(20_000, 1 / 12))
    assert p[-1].argmax() == best_action


def test_find_large_losses_returns_each_cell_above_clip_level():
    game = replace_loss(replace_loss(PRICING, 11, 0, 1e8), 3, 7, 1e3)
    leaders, events, amounts, scale = find_large_losses(game.with_loss(game.loss + np.arange(12)))
    assert scale == 11
    assert leaders.tolist() == [3, 11]
    assert np.argwhere(events).tolist() == [[0, 7], [1, 0]]
    np.testing.assert_allclose(amounts, [1e3 - 11, 1e8 - 11])


def test_find_large_losses_merges_indistinguishable_outcomes():
    game = pm.Game([[1e4, 1e4, 0, 1], [0, 0, 1, 0.5], [1, 1, 0.7, 0]], [[0, 0, 1, 2]] * 3)
    assert find_large_losses(game).events.tolist() == [[True, True, False, False]]


@pytest.mark.parametrize(
    "game",
    [
        PRICING,
        pm.games.easy_pricing(30),
        pm.games.label_efficient(1e6),
        pm.games.bandit(4),
        pm.Game([[10, 0], [0, 1]], [[0, 0], [0, 1]]),
        pm.Game(np.eye(5) + np.random.default_rng(0).random((5, 5)) / 100, [range(5)] * 5),
    ],
)
def test_find_large_losses_ignores_ordinary_games(game):
    assert find_large_losses(game) is None


@pytest.mark.slow
def test_released_agent_with_large_loss_loads_and_learns():
    """Release 0.2.0 saved it after 200 rounds of outcome 1, in Game([[1e4, 0], [0, 1]], [[0, 0], [0, 1]])."""
    agent = pm.Agent.load(DATA / "release-0.2.0" / "bobw-large-loss.agent")
    assert agent.rounds == 200
    for _ in range(1000):
        agent.observe(agent.act())  # under outcome 1, each action's symbol equals its index
    assert agent.probabilities[0] > 0.8
