"""Sampled and logged contexts, against NumPy and pandas."""

import itertools
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from environment_probe import compute_regret, run_probe
from learner_fixtures import RoundRobinLearner

import pmjax as pm

APPLE_TASTING = pm.games.apple_tasting()
UNIX_TIME = 1.8e9


@pytest.mark.parametrize("distinct_count", [1, 5, 10**9])
def test_replay_compares_with_best_action_of_each_context(distinct_count):
    generator = np.random.default_rng(0)
    game = pm.games.dynamic_pricing(3)
    outcomes = generator.integers(3, size=(64, 600))
    groups = generator.integers(distinct_count, size=(64, 600))
    contexts = np.stack([groups % 2**15, groups >> 15], -1) / 2**15
    result = pm.simulate(game, RoundRobinLearner(), pm.Replay(outcomes, contexts=contexts), 600, 64, checkpoints=[77])
    assert result.context == pytest.approx(contexts.sum(axis=1), rel=1e-4)
    assert not result.per_run
    for run, (checkpoint, t) in itertools.product((0, 63), enumerate(result.rounds)):
        losses = pd.DataFrame(game.loss.T[outcomes[run, :t]])
        comparator_loss = losses.groupby(groups[run, :t]).sum().min(axis=1).sum()
        learner_loss = losses.to_numpy()[range(t), np.arange(t) % 3].sum()
        assert result.regret[run, checkpoint] == pytest.approx(learner_loss - comparator_loss)


def test_replay_groups_long_log_in_bounded_memory():
    generator = np.random.default_rng(0)
    game = pm.games.dynamic_pricing(100, 40)
    outcomes = generator.integers(100, size=200_000)
    hours = np.arange(len(outcomes)) % 24
    environment = pm.Replay(outcomes, hours)
    tracemalloc.start()
    _, paired = environment.resolve_game(game, len(outcomes))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * len(outcomes) * game.n_actions / 2
    counts = pd.crosstab(hours, outcomes).to_numpy()
    expected = (counts @ game.loss.T).min(axis=1).sum() - game.loss.min(axis=0)[outcomes].sum()
    assert paired.log.comparator_gap.sum(dtype=float) == pytest.approx(expected)


@pytest.mark.parametrize("offset", [0, UNIX_TIME])
def test_replay_regret_is_independent_of_context_offset(offset):
    generator = np.random.default_rng(0)
    seconds = generator.integers(20, size=201)
    runs = run_probe(pm.Replay(generator.integers(3, size=201), seconds + offset), seeds=16)
    expected = compute_regret(runs.actions, np.eye(3)[runs.outcomes], seconds[:-1])
    np.testing.assert_allclose(runs.regret, expected, atol=1e-3)


@pytest.mark.parametrize("layout", ["one run", "missing values", "rare flag"])
def test_replay_streams_residuals_of_any_feature_with_offset(layout):
    generator = np.random.default_rng(0)
    contexts = generator.normal(size=(4, 5000, 2))
    if layout == "one run":
        contexts[2, :, 1] += UNIX_TIME
    elif layout == "missing values":
        contexts[..., 1] = np.where(contexts[..., 0] > 0, -999, contexts[..., 1] + UNIX_TIME)
    else:
        contexts[..., 1] = UNIX_TIME + (np.arange(5000) == 17)
    _, paired = pm.Replay([0] * 5000, contexts).resolve_game(APPLE_TASTING, 5000)
    cue = paired.script(0, 5000, np.arange(4))
    np.testing.assert_allclose(
        np.float64(cue.context.values) + cue.context_residual.values, contexts, atol=1e-5, rtol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("link", ["logistic", "function"])
def test_contextual_outcomes_are_independent_of_pool_offset(link):
    def run_with_offset(offset):
        pool = np.column_stack([np.linspace(-3, 3, 50) + offset, np.ones(50)])
        if link == "function":
            environment = pm.Contextual(link=lambda x: jnp.eye(3)[jnp.int32(x[0] - offset > 0)], contexts=pool)
        else:
            environment = pm.Contextual(np.outer([1, 0, -1], [1, -offset]), contexts=pool)
        return run_probe(environment, seeds=16).regret

    np.testing.assert_allclose(run_with_offset(UNIX_TIME), run_with_offset(0), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("link", ["linear", "logistic"])
def test_contextual_samples_outcomes_by_link(link):
    generator = np.random.default_rng(0)
    if link == "linear":
        weights = np.array([0.9, 0.2, 0.4])
        contexts = generator.dirichlet(np.ones(3), 10**5)
        good_probability = contexts @ weights
    else:
        weights = np.array([2, -1, 0.5])
        contexts = generator.normal(size=(10**5, 3))
        good_probability = 1 / (1 + np.exp(-contexts @ weights))
    result = pm.simulate(
        APPLE_TASTING, RoundRobinLearner(), pm.Contextual(weights, link), 400, 256, record="realized_regret"
    )
    assert result.context.mean(axis=0) / 400 == pytest.approx(contexts.mean(axis=0), abs=0.015)
    assert result.symbol_sums[:, 1].mean() / 200 == pytest.approx(good_probability.mean(), abs=0.01)
    assert result.mean[-1] == pytest.approx(400 * np.abs(good_probability - 0.5).mean(), rel=0.02)
    assert result.realized_regret[:, -1].mean() == pytest.approx(result.mean[-1], abs=2.5)


def test_contextual_matches_weights_and_pool_by_label():
    weights = pd.DataFrame([[1.0, 2], [3, 4]], ["good", "rotten"], ["age", "size"])
    environment = pm.Contextual(weights, contexts=pd.DataFrame({"size": [5], "age": [6]}))
    _, paired = environment.resolve_game(APPLE_TASTING, 1)
    assert paired.weights.tolist() == [[3, 4], [1, 2]]
    assert paired.contexts.tolist() == [[6, 5]]
    assert paired.to_dict()["context_names"] == ["age", "size"]


@pytest.mark.parametrize("convert", [dict, pd.Series])
def test_replay_matches_rows_of_contexts_by_label(convert):
    environment = pm.Replay([0, 1], [convert({"age": 30, "mobile": True}), convert({"mobile": False, "age": 40})])
    assert environment.contexts.tolist() == [[30, 1], [40, 0]]
    assert environment.to_dict()["context_names"] == ["age", "mobile"]
    with pytest.raises(ValueError, match="labels age"):
        pm.Replay([0, 1], [convert({"age": 30}), convert({"size": 40})])


def test_contextual_rejects_oversized_pool_before_copying_it():
    with pytest.raises(ValueError, match="numbers in contexts"):
        pm.Contextual(np.ones(1000), contexts=np.broadcast_to(1.0, (10**9, 1000)))


class LinearScoreLearner(pm.Learner):
    """Exponential weights on the sum of context × loss, in any bandit."""

    @classmethod
    def plays(cls, game):
        return True

    def setup(self, game, horizon):
        return np.zeros((game.n_actions, game.n_features))

    def init(self, data):
        return data

    def probabilities(self, data, state, now):
        weights = jnp.exp(-state @ now.context)
        return weights / weights.sum()

    def update(self, data, state, observation):
        return state.at[observation.action].add(observation.symbol[0] * observation.now.context)


@pytest.mark.slow
def test_agent_and_history_with_contexts_equal_run_0(tmp_path):
    generator = np.random.default_rng(0)
    game = pm.games.bandit(13)
    learner = LinearScoreLearner()
    losses = generator.random((30, 13))
    contexts = generator.normal(size=(30, 2))
    expected = pm.simulate(game, learner, pm.Replay(losses, contexts), 30, 1, checkpoints=range(1, 31), record="p").p[0]
    agent = pm.Agent(game, learner)
    actions = []
    for t in range(30):
        if t in (0, 7):
            agent.save(tmp_path / "agent")
            agent = pm.Agent.load(tmp_path / "agent")
        actions.append(agent.act(contexts[t]))
        assert agent.probabilities == pytest.approx(expected[t], abs=1e-5)
        agent.observe(losses[t, actions[-1]])
    history = pm.history_probabilities(game, learner, actions, losses[range(30), actions], contexts=contexts)
    assert history == pytest.approx(expected, abs=1e-5)
    for context, message in ([1, 2, 3], "had 2"), (None, "has 0 numbers"), ([1, np.nan], r"context\[1\]"):
        with pytest.raises(ValueError, match=message):
            agent.act(context)
