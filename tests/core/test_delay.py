"""Delayed and batched feedback in simulations and agents."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import pmjax as pm
from pmjax.core.delay import MAX_DELAY
from pmjax.run.problem import SimulationSize
from pmjax.run.simulation import Simulation

GAME = pm.games.apple_tasting()
NU = [0.4, 0.6]
HORIZON = 24
OUTCOMES = np.random.default_rng(0).integers(2, size=HORIZON)
CONTEXTS = np.random.default_rng(1).normal(size=(HORIZON, 2))


def trace_program(learner, environment):
    return Simulation(GAME, learner, environment, SimulationSize(HORIZON, 1, 0)).traced.program


class DeliveryLogger(pm.Learner):
    """Logs, for each round, how many rounds were decided before its update, and what that update received."""

    def init(self, data):
        return {"log": jnp.zeros((HORIZON, 5)), "decided_count": 0.0, "p": jnp.zeros(2), "update_count": 0}

    def decide(self, data, state, now):
        p = jnp.array([now.t + 1.0, 10]) / (now.t + 11)
        state = state | {"decided_count": state["decided_count"] + 1, "p": p}
        return pm.Decision(p, state, {"update_count": state["update_count"]})

    def update(self, data, state, observation):
        now = observation.now
        row = jnp.array(
            [state["decided_count"], state["p"][0], observation.p[0], now.context[0], state["update_count"]]
        )
        return state | {"log": state["log"].at[now.t].set(row), "update_count": state["update_count"] + 1}

    def totals(self, data, state):
        return {"log": state["log"]}


@pytest.mark.parametrize(
    ("delay", "batch_size", "engine"),
    [(5, 1, "lanes"), (0, 4, "lanes"), pytest.param(2, 3, "kernel", marks=pytest.mark.slow)],
)
def test_delayed_delivers_each_round_on_schedule_with_its_own_quantities(delay, batch_size, engine):
    environment = pm.Delayed(pm.Replay(OUTCOMES, contexts=CONTEXTS), delay, batch_size)
    rounds = np.arange(HORIZON)
    result = pm.simulate(
        GAME, DeliveryLogger(), environment, HORIZON, 2, checkpoints=rounds + 1, record="update_count", engine=engine
    )
    delivery_rounds = (rounds // batch_size + 1) * batch_size - 1 + delay
    np.testing.assert_array_equal(result.update_count[0], [(delivery_rounds < t).sum() for t in rounds])
    p = (rounds + 1) / (rounds + 11)
    expected_log = np.column_stack([rounds + 1, p, p, CONTEXTS[:, 0], rounds]) * (delivery_rounds < HORIZON)[:, None]
    np.testing.assert_allclose(result.log[0], expected_log, rtol=1e-6)


def test_delayed_without_delay_traces_to_plain_program():
    assert trace_program(pm.BOBWGlobal(), pm.Delayed(NU)) == trace_program(pm.BOBWGlobal(), pm.Stochastic(NU))


def test_delayed_stores_one_loss_estimate_for_each_pending_round():
    plain_state = trace_program(pm.BOBWGlobal(), pm.Stochastic(NU)).start.outputs
    delayed_state = trace_program(pm.BOBWGlobal(), pm.Delayed(NU, 100)).start.outputs
    assert [value.aval.shape for value in delayed_state[len(plain_state) :]] == [(101, 2)]


def test_delayed_composes_with_wrappers_in_either_order():
    switching = pm.Switching([pm.Stochastic(NU), pm.Replay(OUTCOMES)], 5)
    assert pm.Delayed(pm.Corrupted(switching, 3), 4).feedback_schedule == (4, 1)
    assert pm.Switching([pm.Delayed(NU, 4), pm.Delayed(NU[::-1], 4)], 5).feedback_schedule == (4, 1)
    assert pm.Delayed(pm.Delayed(NU, 1, batch_size=5), 3).feedback_schedule == (4, 5)
    outer = trace_program(pm.FeedExp3(), pm.Delayed(pm.Corrupted(switching, 3), 4))
    assert outer == trace_program(pm.FeedExp3(), pm.Corrupted(pm.Delayed(switching, 4), 3))
    with pytest.raises(pm.InputError, match="one Delayed around the Switching"):
        pm.Switching([pm.Delayed(NU, 4), NU], 5)
    with pytest.raises(pm.InputError, match="cannot batch the symbols of another Delayed"):
        pm.Delayed(pm.Delayed(NU, 4), batch_size=2)


@pytest.mark.parametrize("options", [{"delay": -1}, {"delay": 1.5}, {"delay": MAX_DELAY + 1}, {"batch_size": 0}])
def test_delayed_rejects_invalid_schedule(options):
    with pytest.raises(pm.InputError, match=f"{min(options)} is .* the limit of 100,000"):
        pm.Delayed(NU, **options)


def test_delayed_rejects_oversized_buffer():
    environment = pm.Delayed(pm.Bernoulli(np.linspace(0, 1, 200)), MAX_DELAY)
    with pytest.raises(pm.InputError, match="bytes of pending feedback"):
        pm.simulate(pm.games.bandit(200), pm.BOBW(), environment, 10)


class Weights(pm.Learner):
    def init(self, data):
        return jnp.ones(2), jnp.ones(2)

    def probabilities(self, data, state, now):
        return state[0] / state[0].sum()


class RecomputingLearner(Weights):
    def update(self, data, state, observation):
        p = self.probabilities(data, state, observation.now)
        return state[0].at[observation.action].add(1 / p[observation.action]), state[1]


class InlineRecomputingLearner(Weights):
    def update(self, data, state, observation):
        p = state[0] / state[0].sum()
        return state[0].at[observation.action].add(1 / p[observation.action]), state[1]


class NormalizingLearner(Weights):
    def decide(self, data, state, now):
        p = self.probabilities(data, state, now)
        return pm.Decision(p, (p, state[1]))

    def update(self, data, state, observation):
        return state[0].at[observation.action].add(1 / state[0][observation.action]), state[1]


class OverwritingLearner(Weights):
    def decide(self, data, state, now):
        p = self.probabilities(data, state, now)
        return pm.Decision(p, (state[0], p))

    def update(self, data, state, observation):
        return state[1].at[observation.action].add(1), state[1]


class RestructuringLearner(Weights):
    def decide(self, data, state, now):
        p = self.probabilities(data, state, now)
        return pm.Decision(p, {"p": p})

    def update(self, data, state, observation):
        return 2 * state["p"], state["p"]


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (RecomputingLearner, "update takes the probabilities from the current state"),
        (InlineRecomputingLearner, "update takes the probabilities from the current state"),
        (NormalizingLearner, r"both decide and update change state\[0\]"),
        (OverwritingLearner, r"update overwrites state\[0\]"),
        (RestructuringLearner, r"state\[0\] cannot be identified"),
    ],
)
def test_delayed_rejects_learner_that_needs_immediate_feedback(cls, reason):
    with pytest.raises(pm.InputError, match=f"{cls.__name__} cannot learn from delayed feedback: {reason}"):
        trace_program(cls(), pm.Delayed(NU, 1))


def test_delayed_accepts_learner_that_declares_support():
    class DeclaredLearner(NormalizingLearner):
        supports_delay = True

    assert trace_program(DeclaredLearner(), pm.Delayed(NU, 1)).start.outputs[-1].aval.shape[0] == 2


class FirstSymbolLearner(pm.Learner):
    """Tastes until it has a symbol, and then always sells if that apple was good."""

    def init(self, data):
        return -1

    def probabilities(self, data, state, now):
        sells = state == int(GAME.signal[1, 1])
        return jnp.array([sells, ~sells])

    def update(self, data, state, observation):
        return jnp.where(state < 0, observation.symbol, state)


@pytest.mark.slow
def test_sensitivity_under_delay_matches_closed_form():
    """With P(good) = g, regret is (2g - 1) (T - g (T - 1 - delay)). Towards "good", g changes at the rate 1 - g."""
    delay = 11
    g = 0.8
    remaining_rounds = HORIZON - 1 - delay
    expected = (1 - g) * (2 * (HORIZON - g * remaining_rounds) - (2 * g - 1) * remaining_rounds)
    environment = pm.Delayed([1 - g, g], delay)
    result = pm.sensitivity(GAME, FirstSymbolLearner(), environment, HORIZON, 4096, wrt="distribution", method="score")
    value, stderr, _ = result["distribution"]
    assert stderr[1] < 0.1
    assert value[1] == pytest.approx(expected, abs=4 * stderr[1])


# ---- Agents ----


def get_symbol(agent, t):
    return GAME.feedback[agent.pending[t]][OUTCOMES[t]]


@pytest.mark.slow
def test_agent_with_late_feedback_plays_as_delayed_simulation():
    delay = 5
    environment = pm.Delayed(pm.Replay(OUTCOMES), delay)
    expected = pm.simulate(
        GAME, pm.BOBWGlobal(), environment, HORIZON, 1, checkpoints=range(1, HORIZON + 1), record="p"
    )
    agent = pm.Agent(GAME, pm.BOBWGlobal(), max_pending=delay + 1)
    for t in range(HORIZON):
        agent.act()
        np.testing.assert_allclose(agent.probabilities, expected.p[0, t], rtol=1e-5)
        if t >= delay:
            agent.observe(get_symbol(agent, t - delay), round=t - delay)


def test_agent_result_is_independent_of_feedback_order_and_saves(tmp_path):
    agent = pm.Agent(GAME, pm.BOBWGlobal(), max_pending=HORIZON)
    for _ in range(HORIZON):
        agent.act()
    agent.discard(round=3)
    agent.save(tmp_path / "pending.agent")
    copies = pm.Agent.load(tmp_path / "pending.agent"), pickle.loads(pickle.dumps(agent)), copy.copy(agent)
    for seed, other in enumerate([agent, *copies]):
        assert len(other.pending) == HORIZON - 1
        for t in np.random.default_rng(seed).permutation(list(other.pending)):
            other.observe(get_symbol(other, t), round=t)
        assert other.rounds == HORIZON
        np.testing.assert_allclose(other.probabilities, agent.probabilities, rtol=1e-5)
    assert abs(agent.probabilities[0] - 0.5) > 0.01


def test_agent_save_protects_pending_rounds_of_another_copy(tmp_path):
    path = tmp_path / "shop.agent"
    agent = pm.Agent(GAME, pm.BOBWGlobal(), max_pending=2)
    agent.save(path)
    other = pm.Agent.load(path)
    other.act()
    other.save(path)
    with pytest.raises(ValueError, match="overwrite=True"):
        agent.save(path)


def test_agent_rejects_invalid_rounds_and_stays_unchanged():
    agent = pm.Agent(GAME, pm.BOBWGlobal(), max_pending=2)
    actions = {0: agent.act(), 1: agent.act()}
    with pytest.raises(pm.InputError, match="exceed max_pending=2"):
        agent.act()
    with pytest.raises(pm.InputError, match="Select one with round="):
        agent.observe(get_symbol(agent, 0))
    with pytest.raises(pm.InputError, match="Round 2 has not been played"):
        agent.discard(2)
    with pytest.raises(pm.InputError, match="cannot give"):
        agent.observe("unknown", round=0)
    assert agent.pending == actions
    agent.discard(0)
    with pytest.raises(pm.InputError, match="Round 0 has already been observed or discarded"):
        agent.discard(0)


def test_agent_discards_round_with_default_max_pending():
    agents = [pm.Agent(GAME, pm.BOBWGlobal(), max_pending=max_pending) for max_pending in (1, 2)]
    for t in range(HORIZON):
        for agent in agents:
            agent.act()
            if t % 3:
                agent.observe(get_symbol(agent, t))
            else:
                agent.discard()
        np.testing.assert_allclose(agents[0].probabilities, agents[1].probabilities, rtol=1e-5)


@pytest.mark.slow
def test_agent_with_context_table_fits_ridge_regression_in_any_order():
    contexts = np.random.default_rng(2).normal(size=(HORIZON, 4))
    table = pd.DataFrame(contexts, columns=list("abcd"))
    agent = pm.Agent(GAME, pm.RandCBPside.heuillet(), max_pending=HORIZON)
    first_actions = agent.act(table[:10])
    with pytest.raises(pm.InputError, match="In row 1 of the contexts"):
        agent.act([dict(table.iloc[10]), {"a": 1.0}])
    actions = np.append(first_actions, agent.act(table.iloc[10:, ::-1]))
    assert agent.pending == dict(enumerate(actions))
    for t in np.random.default_rng(3).permutation(HORIZON):
        agent.observe(get_symbol(agent, t), round=t)

    features = contexts[actions == 1]
    targets = np.eye(2)[GAME.signal[1, OUTCOMES[actions == 1]]]
    assert len(features) > 4
    expected = np.linalg.solve(np.eye(4) + features.T @ features, features.T @ targets).T
    regression, _ = jax.tree.map(np.asarray, agent._current.state.statistics)
    np.testing.assert_allclose(regression.weights[0, 0], expected, atol=1e-6)


def test_study_grid_expands_delay(tmp_path):
    environment = {
        "name": "delayed",
        "grid": {"delay": [0, 3]},
        "environment": {"name": "stochastic", "distribution": NU},
    }
    experiment = {"game": "apple_tasting", "learner": "uniform", "environment": environment}
    results = pm.sweep({"horizon": HORIZON, "seeds": 2, "experiment": [experiment]}, tmp_path / "out", progress=False)
    assert list(pm.summary(results)["delay"]) == [0, 3]
