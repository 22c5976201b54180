import copy
import json
import pickle
import shutil
import subprocess
import sys
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from oracles import Algorithm2
from paths import DATA

import pmjax as pm

GAME = pm.games.dynamic_pricing(3)
OUTCOMES = np.random.default_rng(0).choice(3, 1100, p=[0.5, 0.3, 0.2])


def play_rounds(agent, outcomes):
    """Return the actions, the symbols and the distributions of `agent` against `outcomes`."""
    rounds = []
    for outcome in outcomes:
        action = agent.act()
        symbol = agent.game.feedback[action][outcome]
        rounds.append((action, symbol, agent.probabilities))
        agent.observe(symbol)
    return tuple(zip(*rounds, strict=True))


def get_symbols(actions, outcomes):
    return [GAME.feedback[action][outcome] for action, outcome in zip(actions, outcomes, strict=True)]


class ImportanceCounter(pm.Learner):
    """Plays the constant distribution `p`, and fails after an action of probability 0."""

    p: tuple = (1.0, 0.0, 0.0)

    def init(self, data):
        return jnp.zeros(())

    def probabilities(self, data, state, now):
        return jnp.stack(self.p) + 0 * state

    def update(self, data, state, observation):
        return state + 1 / observation.p[observation.action]


class ContextEcho(pm.Learner):
    """Plays softmax(context + residual - offset + the previous round's value of that)."""

    contextual = True
    offset: float = 0.0

    def init(self, data):
        return jnp.zeros(3)

    def center_context(self, now):
        residual = 0 if now.context_residual is None else now.context_residual
        return (now.context - self.offset) + residual

    def probabilities(self, data, state, now):
        return jax.nn.softmax(self.center_context(now) + state)

    def update(self, data, state, observation):
        return self.center_context(observation.now)


def compute_softmax(values):
    return np.exp(values) / np.exp(values).sum()


@pytest.mark.slow
@pytest.mark.parametrize("learner", [pm.BOBWGlobal(), pm.RandCBP(), pm.BOBW()], ids=repr)
def test_agent_and_history_probabilities_match_run_0_of_simulate(learner):
    result = pm.simulate(GAME, learner, pm.Replay(OUTCOMES), 1100, 1, 5, checkpoints=range(1, 1101), record="p")
    actions, symbols, p = play_rounds(pm.Agent(GAME, learner, seed=5), OUTCOMES)
    np.testing.assert_array_equal(np.bincount(actions), result.action_counts[0])
    np.testing.assert_allclose(p, result.p[0], atol=2e-4)
    np.testing.assert_allclose(pm.history_probabilities(GAME, learner, actions, symbols, seed=5), p, atol=2e-4)


def test_history_probabilities_match_algorithm_2_on_random_actions():
    actions = np.random.default_rng(1).integers(3, size=60)
    log = pd.DataFrame({"action": actions.astype(str), "symbol": get_symbols(actions, OUTCOMES[:60])})
    probabilities = pm.history_probabilities(GAME, pm.BOBWGlobal(), log.action, log.symbol[::-1])
    reference = Algorithm2(GAME, 4, 0.3)
    state = reference.start()
    for p, action, outcome in zip(probabilities, actions, OUTCOMES[:60], strict=True):
        np.testing.assert_allclose(p, reference.plan(state)[1], rtol=3e-4)
        state = reference.update(state, action, outcome)


@pytest.mark.parametrize(
    ("actions", "symbols", "propensities", "message"),
    [
        ([0, 1], ["buy"], None, "2 actions but 1 symbols"),
        ([1, 0], ["buy", "no-buy"], None, "round 1.*cannot give 'no-buy'"),
        ([3], ["buy"], None, "round 0.*action is 3"),
        (["cheap"], ["buy"], None, "Unknown action 'cheap'"),
        ([0, 0], ["buy"] * 2, [0.5], r"propensities has shape \(1,\)"),
        ([0, 0], ["buy"] * 2, [0.5, 0], r"propensities\[1\] is 0"),
        ([0, 0], ["buy"] * 2, [20, 0.5], r"propensities\[0\] is 20"),
        ([0, 0], ["buy"] * 2, [0.5, np.nan], r"propensities\[1\] is nan"),
        (pd.Series([0, 0]), ["buy"] * 2, pd.Series([0.5, 0.5], [1, 2]), "propensities have different labels"),
    ],
)
def test_history_probabilities_reports_location_of_invalid_entry(actions, symbols, propensities, message):
    with pytest.raises(ValueError, match=message):
        pm.history_probabilities(GAME, pm.BOBWGlobal(), actions, symbols, propensities=propensities)


def test_history_probabilities_suggests_propensities_after_impossible_action():
    with pytest.raises(ValueError, match="round 2.*previous action, 1, a probability of 0.*propensities="):
        pm.history_probabilities(GAME, ImportanceCounter(), [0, 1, 0], ["buy"] * 3)


def test_history_probabilities_passes_propensities_matched_by_label():
    class WeightedCounts(pm.Learner):
        def init(self, data):
            return jnp.ones(3)

        def probabilities(self, data, state, now):
            return state / state.sum()

        def update(self, data, state, observation):
            action = observation.action
            return state.at[action].add(observation.target_p[action] / observation.p[action])

    generator = np.random.default_rng(0)
    log = pd.DataFrame({"action": generator.integers(3, size=20), "propensity": generator.uniform(0.1, 1, 20)})
    actual = pm.history_probabilities(
        GAME, WeightedCounts(), log.action, ["buy"] * 20, propensities=log.propensity[::-1]
    )
    counts = np.ones(3)
    for p, action, propensity in zip(actual, log.action, log.propensity, strict=True):
        np.testing.assert_allclose(p, counts / counts.sum(), rtol=1e-5)
        counts[action] += counts[action] / counts.sum() / propensity


def test_history_probabilities_finds_best_action_in_log_of_another_policy():
    generator = np.random.default_rng(0)
    distribution = np.array([0.1, 0.7, 0.2])
    policy = np.array([0.7, 0.1, 0.2])
    actions = generator.choice(3, 5000, p=policy)
    symbols = get_symbols(actions, generator.choice(3, 5000, p=distribution))
    p = pm.history_probabilities(GAME, pm.BOBWGlobal(), actions, symbols, propensities=policy[actions])
    assert p[-1, (GAME.loss @ distribution).argmin()] > 0.8


@pytest.mark.slow
def test_agent_matches_contexts_by_label_after_load(tmp_path):
    agent = pm.Agent(GAME, ContextEcho())
    agent.act(pd.Series({"age": 2.0, "phone": True, "visits": -1}))
    agent.observe("buy")
    agent.save(tmp_path / "agent")
    reordered = {"visits": 1, "age": 0.5, "phone": False}
    for context in reordered, pd.Series(reordered), pd.DataFrame([reordered]), [0.5, 0, 1]:
        loaded = pm.Agent.load(tmp_path / "agent")
        loaded.act(context)
        np.testing.assert_allclose(loaded.probabilities, compute_softmax([2.5, 1, 0]), rtol=1e-5)
    assert loaded.context_labels == ("age", "phone", "visits")
    with pytest.raises(ValueError, match="Missing: phone. Unexpected: tablet"):
        agent.act({"age": 1, "tablet": 0, "visits": 2})


def test_agent_and_history_probabilities_preserve_unix_times():
    contexts = [{"a": 1.8e9 + 1, "b": 1.8e9 + 2, "c": 1.8e9}, {"c": 1.8e9 + 3, "b": 1.8e9, "a": 1.8e9 - 1}]
    expected = [compute_softmax([1, 2, 0]), compute_softmax([0, 2, 3])]
    learner = ContextEcho(1.8e9)
    actual = pm.history_probabilities(GAME, learner, [0, 0], ["buy"] * 2, contexts=contexts)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    agent = pm.Agent(GAME, learner)
    for context, p in zip(contexts, expected, strict=True):
        agent.act(context)
        np.testing.assert_allclose(agent.probabilities, p, rtol=1e-5)
        agent.observe("buy")


@pytest.mark.slow
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda agent: pickle.loads(pickle.dumps(agent))])
@pytest.mark.parametrize("awaits_feedback", [False, True])
def test_agent_copy_continues_independently(duplicate, awaits_feedback):
    agent = pm.Agent(GAME, pm.BOBW())  # its state has float64 arrays
    play_rounds(agent, OUTCOMES[:20])
    if awaits_feedback:
        agent.act()
    histories = []
    for instance in duplicate(agent), agent:
        if awaits_feedback:
            instance.observe("buy")
        histories.append(play_rounds(instance, OUTCOMES[20:40])[2])
    np.testing.assert_array_equal(*histories)


def test_agent_save_replaces_only_its_own_earlier_states(tmp_path):
    agent = pm.Agent(GAME, pm.BOBWGlobal())
    play_rounds(agent, OUTCOMES[:5])
    agent.save(tmp_path / "backup")
    diverged = copy.deepcopy(agent)
    play_rounds(agent, OUTCOMES[5:10])
    agent.save(tmp_path / "agent")
    for other in diverged, pm.Agent(GAME, pm.BOBWGlobal()):
        play_rounds(other, OUTCOMES[50:100])
        with pytest.raises(ValueError, match="overwrite=True"):
            other.save(tmp_path / "agent")
    loaded = pm.Agent.load(tmp_path / "agent")
    play_rounds(loaded, OUTCOMES[:5])
    for name in "agent", "backup":
        loaded.save(tmp_path / name)
        assert pm.Agent.load(tmp_path / name).rounds == 15


def test_agent_save_replaces_version_1_file_that_it_was_loaded_from(tmp_path):
    path = shutil.copy(DATA / "release-0.2.0" / "agents" / "uniform.agent", tmp_path)
    pm.Agent.load(path).save(path)
    assert pm.Agent.load(path).rounds == 200


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_agent_accepts_jax_key_as_seed(make_key):
    agents = [pm.Agent(GAME, pm.BOBWGlobal(), seed) for seed in (make_key(5), 5, jax.random.split(make_key(5))[0])]
    from_key, from_integer, from_split_key = (play_rounds(agent, OUTCOMES[:40])[0] for agent in agents)
    assert from_key == from_integer != from_split_key


def test_agent_is_unchanged_by_invalid_calls():
    agent = pm.Agent(GAME, pm.BOBWGlobal(), horizon=20)
    with pytest.raises(ValueError, match="Call act first"):
        agent.observe("buy")
    action = agent.act()
    with pytest.raises(ValueError, match="Call observe"):
        agent.act()
    with pytest.raises(ValueError, match="cannot give 'Buy'"):
        agent.observe("Buy")
    agent.observe(GAME.feedback[action][OUTCOMES[0]])
    expected = play_rounds(pm.Agent(GAME, pm.BOBWGlobal(), horizon=20), OUTCOMES[:20])[2][1:]
    np.testing.assert_array_equal(play_rounds(agent, OUTCOMES[1:20])[2], expected)
    with pytest.raises(ValueError, match="all 20 rounds"):
        agent.act()


def test_agent_requires_horizon_if_learner_depends_on_it():
    with pytest.raises(ValueError, match="horizon="):
        pm.Agent(GAME, pm.BOBWGlobal.theory())


@pytest.mark.slow
def test_agent_load_continues_in_another_process(tmp_path):
    agent = pm.Agent(GAME, pm.BOBWGlobal(c2=0.5), seed=2**63)
    path = tmp_path / "agent.zip"
    for outcomes in OUTCOMES[:20], OUTCOMES[20:50]:
        play_rounds(agent, outcomes)
        agent.save(path)
    agent.act()
    agent.save(path)
    code = """
import sys, pmjax as pm
agent = pm.Agent.load(sys.argv[1])
for _ in range(30):
    agent.observe("buy")
    agent.act()
print(agent.rounds, agent.probabilities.tolist())
"""
    for _ in range(30):
        agent.observe("buy")
        agent.act()
    output = subprocess.check_output([sys.executable, "-c", code, path], text=True)
    assert output == f"80 {agent.probabilities.tolist()}\n"
    with pytest.raises(ValueError, match="overwrite=True"):
        pm.Agent(GAME, agent.learner, seed=2**63).save(path)


def test_agent_load_validates_file_and_imports_nothing(tmp_path):
    path = tmp_path / "agent.zip"
    agent = pm.Agent(GAME, ImportanceCounter((0.0, 1.0, 0.0)))
    assert agent.probabilities[1] == 1
    agent.save(path)
    assert pm.Agent.load(path).act() == 1
    with pytest.raises(ValueError, match="saved with the constants"):
        pm.Agent.load(path, ImportanceCounter())
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    header = json.loads(members["header.json"])
    for change, message in [
        ({"format_version": 3}, "Upgrade pmjax"),
        ({"learner": {"class": "Zen", "package": "this", "fields": {}}}, "needs the class Zen"),
        ({"arrays": header["arrays"][1:]}, "another state"),
        ({"state": [".renamed", *header["state"][1:]]}, "another state"),
        ({"arrays": ["missing"]}, "corrupt"),
    ]:
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in (members | {"header.json": json.dumps(header | change)}).items():
                archive.writestr(name, content)
        with pytest.raises(ValueError, match=message):
            pm.Agent.load(path)
    assert "this" not in sys.modules
