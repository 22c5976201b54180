"""Gradients and scores with contexts, arms and linear games, against exact enumeration of all histories."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax

import pmjax as pm

HORIZON = 3
ETA = 2.0
FEATURES = np.array([[0.9, 0.1], [0.2, 0.7], [0.5, 0.5]])
CONTEXTS = np.array([[1.0], [-0.5]])
APPLE_TASTING = pm.games.apple_tasting()


class SoftmaxLearner(pm.Learner):
    """Plays softmax(-eta × context × the sum of each action's symbols)."""

    eta: float = ETA

    @classmethod
    def plays(cls, game):
        return True

    def setup(self, game, horizon):
        return np.zeros(game.n_actions)

    def init(self, data):
        return data

    def probabilities(self, data, state, now):
        return jax.nn.softmax(-self.eta * state * (1 if now.context is None else now.context[0]))

    def update(self, data, state, observation):
        return state.at[observation.action].add(observation.symbol.sum())


class RoundModel(NamedTuple):
    """One of the equally likely contexts. `symbols` and `probabilities` broadcast to [actions, symbols]."""

    losses: np.ndarray
    symbols: np.ndarray
    probabilities: np.ndarray
    context: float = 1.0


def enumerate_regret(models, eta):
    """Return the exact expected regret of `SoftmaxLearner`, by breadth-first enumeration."""
    action_count = len(models[0].losses)
    states = np.zeros((1, action_count))
    weights = np.ones(1)
    regret = 0
    for t in range(HORIZON):
        next_states = []
        next_weights = []
        for losses, symbols, probabilities, context in models:
            action_weights = weights[:, None] * softmax(-eta * context * states, axis=1) / len(models)
            regret += (action_weights @ (losses - losses.min())).sum()
            if t < HORIZON - 1:
                symbols, probabilities = np.broadcast_arrays(symbols, probabilities)
                increments = symbols[..., None] * np.eye(action_count)[:, None]
                next_states.append((states[:, None, None] + increments).reshape(-1, action_count))
                next_weights.append((action_weights[..., None] * probabilities).ravel())
        if next_states:
            states = np.concatenate(next_states)
            weights = np.concatenate(next_weights)
    return regret


def model_bernoulli(means):
    return [RoundModel(means, np.arange(2), np.column_stack([1 - means, means]))]


def model_gaussian(theta):
    nodes, weights = np.polynomial.hermite_e.hermegauss(12)
    means = FEATURES @ theta
    return [RoundModel(means, means[:, None] + 0.5 * nodes, weights / weights.sum())]


def model_categorical(theta):
    return [RoundModel(FEATURES @ theta, FEATURES.round(), theta / theta.sum())]


def model_duels(means):
    first, second = means[np.array([[0, 0, 1], [0, 1, 1]])]
    loses = np.array([0, first[1] * (1 - second[1]), 0])
    wins = np.array([0, second[1] * (1 - first[1]), 0])
    return [RoundModel((first + second) / 2, np.array([1, -1, 0]), np.column_stack([loses, wins, 1 - loses - wins]))]


def model_contexts(weights):
    models = []
    for context in CONTEXTS:
        distribution = expit(np.array([-1, 1]) * (weights @ context))
        models.append(RoundModel(APPLE_TASTING.loss @ distribution, APPLE_TASTING.signal, distribution, context[0]))
    return models


def model_corrupted_coins(means):
    """Each round is corrupted, so the learner observes the target, whatever `means` is."""
    return model_bernoulli(np.array([0.8, 0.3]))


def make_contextual(weights):
    return pm.Contextual(weights, contexts=CONTEXTS)


def make_corrupted(means):
    return pm.Corrupted(pm.Bernoulli(means), 1e3, target=[0.8, 0.3], strict=False)


# The game, the environment's constructor, its field, that field's value, and the model of a round.
CASES = {
    "contexts": (APPLE_TASTING, make_contextual, "weights", [1.2], model_contexts),
    "small_bandit": (pm.games.bandit(3), pm.Bernoulli, "means", [0.2, 0.6, 0.8], model_bernoulli),
    "large_bandit": (pm.games.bandit(14), pm.Bernoulli, "means", np.linspace(0.1, 0.9, 14), model_bernoulli),
    "duels": (pm.games.dueling_bandit(2, table=False), pm.Bernoulli, "means", [0.2, 0.7], model_duels),
    "gaussian": (pm.LinearGame(FEATURES, FEATURES, sigma=0.5), pm.Linear, "theta", [1.0, -0.5], model_gaussian),
    "bernoulli": (
        pm.LinearGame(FEATURES, FEATURES, "bernoulli"),
        pm.Linear,
        "theta",
        [0.9, 0.1],
        lambda theta: model_bernoulli(FEATURES @ theta),
    ),
    "categorical": (
        pm.LinearGame(FEATURES, FEATURES.round(), "categorical"),
        pm.Linear,
        "theta",
        [0.8, 0.2],
        model_categorical,
    ),
    "corrupted": (
        pm.games.bandit(2, table=False),
        make_corrupted,
        "distribution.means",
        [0.4, 0.6],
        model_corrupted_coins,
    ),
}


def differentiate_exactly(model, value, step=1e-5):
    """Return the derivatives of `enumerate_regret` in the environment's field, and in eta."""
    value = np.array(value)

    def compute_difference(value_step, eta_step):
        upper = enumerate_regret(model(value + value_step), ETA + eta_step)
        lower = enumerate_regret(model(value - value_step), ETA - eta_step)
        return (upper - lower) / (2 * step)

    return np.array([compute_difference(row, 0) for row in step * np.eye(len(value))]), compute_difference(0, step)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_score_matches_enumeration(case):
    game, make_environment, field, value, model = CASES[case]
    result = pm.sensitivity(game, SoftmaxLearner(), make_environment(value), HORIZON, 2**14, wrt=field, method="score")
    expected, _ = differentiate_exactly(model, value)
    assert (np.abs(result[field].value - expected) < 4 * result[field].stderr + 1e-4).all(), (result[field], expected)
    assert result[field].stderr.max() < 0.015


@pytest.mark.slow
@pytest.mark.parametrize("case", ["contexts", "large_bandit", "gaussian"])
def test_expected_regret_gradient_matches_enumeration(case):
    game, make_environment, _, value, model = CASES[case]

    def compute_regret(value, eta):
        return pm.expected_regret(game, SoftmaxLearner(eta), make_environment(value), HORIZON, 2**17)

    regret, gradients = jax.value_and_grad(compute_regret, (0, 1))(jnp.array(value), ETA)
    assert regret == pytest.approx(enumerate_regret(model(np.array(value)), ETA), rel=0.01)
    for actual, expected in zip(gradients, differentiate_exactly(model, value), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0.03, atol=0.003)


class ShiftedContexts(pm.Environment):
    shift: float = 0.0
    n_features = 1

    def context(self, data, state, now, cue):
        return now.normal((1,)) + self.shift

    def probabilities(self, data, state, turn):
        return jnp.array([0.3, 0.7])


class SignLearner(pm.Learner):
    def probabilities(self, data, state, now):
        return jnp.arange(2) == (now.context[0] > 0)


def test_estimators_reject_parameter_of_contexts():
    with pytest.raises(ValueError, match="shift changes the contexts"):
        pm.sensitivity(APPLE_TASTING, SoftmaxLearner(), ShiftedContexts(), HORIZON, 16, wrt="shift", method="score")
    with pytest.raises(ValueError, match="SignLearner's choices jump as its shift"):
        jax.grad(lambda shift: pm.expected_regret(APPLE_TASTING, SignLearner(), ShiftedContexts(shift), HORIZON))(0.0)


def test_score_rejects_noiseless_observations():
    game = pm.LinearGame(FEATURES, FEATURES, sigma=0)
    with pytest.raises(ValueError, match="With sigma=0"):
        pm.sensitivity(game, SoftmaxLearner(), pm.Linear([1.0, 0.5]), HORIZON, 16, wrt="theta", method="score")


@pytest.mark.slow
def test_gradient_of_bobw_in_large_bandit_matches_differences():
    game = pm.games.bandit(14)
    environment = pm.Bernoulli(np.linspace(0.1, 0.9, 14))
    gradient = jax.grad(lambda learner: pm.expected_regret(game, learner, environment, 30, 2**13))(pm.BOBW())
    expected = pm.sensitivity(game, pm.BOBW(), environment, 30, 2**13, wrt="caution", method="differences")["caution"]
    assert gradient.caution == pytest.approx(expected.value, rel=0.15)
