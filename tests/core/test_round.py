import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import pmjax as pm

APPLE_TASTING = pm.games.apple_tasting()


class MaskedLearner(pm.Learner):
    def decide(self, data, state, now):
        return pm.Decision(jnp.array([1.0, 0.0]), state, visible=jnp.array([0.0, 1.0]))


def test_adversary_receives_visible_distribution():
    """The adversary returns its input. Action 0 loses 0 under outcome 1, and would lose 1 under outcome 0."""
    assert not pm.simulate(APPLE_TASTING, MaskedLearner(), pm.Adaptive(lambda p, t: p), 10, 2).regret.any()


class RepeatActionEnvironment(pm.Environment):
    """Repeats the learner's last action as the outcome, and sums its random draws."""

    def init(self, data):
        return 0, 0.0

    def respond(self, data, state, turn):
        return (state[0], state[1] + turn.now.uniform()), turn.draw(jnp.arange(2) == state[0])

    def update(self, data, state, played):
        return played.action, state[1]

    def totals(self, data, state):
        return {"environment_draws": state[1]}


class AlternatingLearner(pm.Learner):
    def init(self, data):
        return 0.0

    def probabilities(self, data, state, now):
        return jnp.arange(2) == now.t % 2

    def update(self, data, state, observation):
        return state + observation.now.uniform()

    def totals(self, data, state):
        return {"learner_draws": state}


@pytest.mark.slow
def test_environment_receives_actions_and_independent_draws():
    result = pm.simulate(APPLE_TASTING, AlternatingLearner(), RepeatActionEnvironment(), 11, 512)
    assert (result.regret[:, -1] == 1 - 5).all()  # only the first round is lost; the best fixed action loses five
    assert (
        result.environment_draws.mean() == pytest.approx(5.5, abs=0.2)
        and abs(np.corrcoef(result.learner_draws, result.environment_draws)[0, 1]) < 0.2
    )


@pytest.mark.parametrize("cls", [pm.Learner, pm.Environment])
def test_base_classes_are_abstract(cls):
    with pytest.raises(TypeError, match="probabilities"):
        cls()


class FixedLearner(pm.Learner):
    def probabilities(self, data, state, now):
        return jnp.array([0.25, 0.75, 0])


NU = [0.4, 0.6]
ENVIRONMENTS_UNDER_TEST = {
    "stochastic": pm.Stochastic(NU),
    "switching": pm.Switching([NU, NU[::-1]], 30),
    "replay": pm.Replay(np.arange(100) % 3 % 2),
    "adaptive": pm.Adaptive(),
    "soft": pm.Adaptive(temperature=0.5),
    "corrupted": pm.Corrupted(NU, 10),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ENVIRONMENTS_UNDER_TEST)
def test_regret_is_invariant_to_offsets_and_unplayed_actions(name):
    def run_simulation(cost, offsets):
        game = pm.Game(np.array([[1, 0], [0, 1], [cost, cost]]) + offsets, [[0, 1]] * 3)
        return pm.simulate(game, FixedLearner(), ENVIRONMENTS_UNDER_TEST[name], 100, 8, record="realized_regret")

    expected = run_simulation(2, 0)
    results = [run_simulation(1e20, 0)]
    if name != "corrupted":  # the cost of a corruption includes a column's offset
        results.append(run_simulation(2, [1e12, -3]))
    for actual in results:
        np.testing.assert_allclose(actual.regret, expected.regret, atol=1e-4)
        np.testing.assert_allclose(actual.realized_regret, expected.realized_regret, atol=1e-4)
    with pytest.raises(ValueError, match="The limit is 1e\\+28 times"):
        run_simulation(1e60, 0)


def test_labelled_distributions_are_matched_to_outcomes():
    frequencies = pd.Series(["good"] * 9 + ["rotten"]).value_counts(normalize=True)
    for environment in (
        pm.Stochastic(frequencies),
        pm.Corrupted(frequencies, 1),
        pm.Stochastic(pd.Series([0.9, 0.1], [1, 0])),
    ):
        assert environment.for_game(APPLE_TASTING).distribution.tolist() == [0.1, 0.9]
    rows = [frequencies, pd.Series({"rotten": 1.0})]
    for environment in pm.Switching(rows, 5), pm.Adaptive(distributions=pd.DataFrame(rows).fillna(0)):
        assert environment.for_game(APPLE_TASTING).distributions.tolist() == [[0.1, 0.9], [1, 0]]
    result = pm.simulate(APPLE_TASTING, pm.Uniform(), pm.Stochastic(frequencies), 10, 2)
    np.testing.assert_allclose(result.regret[:, -1], 0.8 * result.action_counts[:, 1], rtol=1e-6)
    with pytest.raises(ValueError, match="no outcome is called 'Good'. Did you mean 'good'"):
        pm.simulate(APPLE_TASTING, pm.Uniform(), pm.Stochastic(pd.Series({"Good": 1.0})), 10)
