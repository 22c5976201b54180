"""Nested learners, and `setup` methods that read numeric fields."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pmjax as pm
from pmjax.core.specialization import setup_learner, specialize_for_gradients, specialize_learner

GAME = pm.Game([[1, 0], [0, 1], [100, 100]], [[0, 0], [0, 1], [0, 0]])  # `for_game` removes the last action
ENVIRONMENT = pm.Stochastic([0.3, 0.7])


class Wrapper(pm.Learner):
    """Forwards every step to the first learner in `inner`, which may be a container."""

    inner: object

    @property
    def target(self):
        return jax.tree.leaves(self.inner, is_leaf=lambda node: isinstance(node, pm.Learner))[0]

    def setup(self, game, horizon):
        return self.target.setup(game, horizon)

    def init(self, data):
        return self.target.init(data)

    def decide(self, data, state, now):
        return self.target.decide(data, state, now)

    def update(self, data, state, observation):
        return self.target.update(data, state, observation)


class SpecializingWrapper(Wrapper):
    def for_game(self, game):
        return self.replace(inner=self.inner.for_game(game))

    def for_gradients(self):
        return self.replace(inner=self.inner.for_gradients())


class CallCounter(pm.Uniform):
    call_count: int = 0

    def for_game(self, game):
        return self.replace(call_count=self.call_count + 1)

    def for_gradients(self):
        return self.replace(call_count=self.call_count + 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "learner", "environment"),
    [
        (GAME, pm.BOBWGlobal(), ENVIRONMENT),
        (pm.games.bandit(13), pm.TsallisINF(), pm.Bernoulli(np.linspace(0.1, 0.9, 13))),
        (GAME, pm.RandCBPside(), pm.Contextual([2.0, -1.0])),
    ],
    ids=["subgame", "arms", "contexts"],
)
def test_simulate_gives_wrapper_the_regret_of_its_inner_learner(game, learner, environment):
    expected = pm.simulate(game, learner, environment, 200, 4)
    actual = pm.simulate(game, Wrapper([Wrapper({"only": learner})]), environment, 200, 4)
    np.testing.assert_allclose(actual.regret, expected.regret, rtol=1e-6)


@pytest.mark.slow
def test_expected_regret_gives_wrapper_the_gradient_of_its_inner_learner():
    def compute_gradient(wrap):
        gradient = jax.grad(lambda c2: pm.expected_regret(GAME, wrap(pm.BOBWGlobal(c2=c2)), ENVIRONMENT, 30, 8))
        return float(gradient(0.3))

    assert compute_gradient(Wrapper) == pytest.approx(compute_gradient(lambda learner: learner), rel=1e-4)


def test_agent_saves_and_loads_wrapper(tmp_path):
    agent = pm.Agent(GAME, Wrapper({"only": pm.BOBWGlobal()}))
    agent.save(tmp_path / "agent")
    np.testing.assert_allclose(pm.Agent.load(tmp_path / "agent").probabilities, [0.5, 0.5, 0], atol=1e-6)


@pytest.mark.parametrize("specialize", [lambda learner: specialize_learner(learner, GAME), specialize_for_gradients])
@pytest.mark.parametrize("outer", [Wrapper, SpecializingWrapper])
@pytest.mark.parametrize("middle", [Wrapper, SpecializingWrapper, lambda inner: Wrapper((inner,))])
def test_specialization_is_applied_once_at_any_depth(specialize, outer, middle):
    assert specialize(outer(middle(CallCounter()))).target.target.call_count == 1


@pytest.mark.parametrize(
    ("game", "inner", "message"),
    [
        (pm.games.linear_bandit(), pm.CBP(), "CBP cannot play this linear game"),
        (GAME, pm.CBPside(), "CBPside cannot play without contexts"),
    ],
)
def test_specialize_learner_names_unsupported_inner_learner(game, inner, message):
    with pytest.raises(ValueError, match=message):
        specialize_learner(Wrapper(Wrapper(inner)), game)


def test_specialize_learner_uses_game_that_wrapper_passes_to_inner_learner():
    class AddsContexts(Wrapper):
        def setup(self, game, horizon):
            return self.inner.setup(game.with_contexts(2), horizon)

    actual = specialize_learner(AddsContexts(pm.CBPside()), GAME).inner
    assert actual == pm.CBPside().for_game(GAME.with_contexts(2))


class HostProbability(pm.Learner):
    probability: float = 0.5
    unread: float = 0.0

    def setup(self, game, horizon):
        return np.array([self.probability, 1 - self.probability, 0])

    def probabilities(self, data, state, now):
        return data


def test_simulate_gives_setup_the_per_run_value_of_each_run():
    values = [0.2, 0.9, 0.2, 0.4]
    result = pm.simulate(GAME, Wrapper(HostProbability(pm.per_run(values))), ENVIRONMENT, 1, 4, record="p")
    np.testing.assert_allclose(result.p[:, 0, 0], values, rtol=1e-6)


def test_setup_learner_rejects_only_traced_fields_that_setup_reads():
    data = jax.jit(lambda value: setup_learner(HostProbability(0.25, value), GAME, 10))(1.0)
    np.testing.assert_array_equal(data, [0.25, 0.75, 0])
    with pytest.raises(ValueError, match="reads probability"):
        jax.jit(lambda value: setup_learner(HostProbability(value, value), GAME, 10))(0.5)


def test_setup_learner_rejects_shapes_that_differ_between_runs():
    class Windowed(pm.Uniform):
        window: int = 1

        def setup(self, game, horizon):
            return jnp.zeros(self.window)

    with pytest.raises(ValueError, match=r"shapes .* per_run field \(window\)"):
        setup_learner(Windowed(pm.per_run([1, 2])), GAME, 10)
