"""Factories for the games and environments of these studies that are too large to write out in a study file."""

import numpy as np

import pmjax as pm


def make_one_best_arm(best, others, k=60, best_index=0):
    return pm.Bernoulli(np.where(np.arange(k) == best_index, best, others))


def make_switching_arms(switch_round):
    return pm.Switching([make_one_best_arm(0.3, 0.5, best_index=index) for index in (0, 1)], [switch_round, 10**9])


def make_revealing_arm_graph(k=60):
    """Return the feedback graph in which the last arm reveals all losses and the other arms reveal none."""
    adjacency = np.zeros((k, k), dtype=bool)
    adjacency[-1] = True
    return pm.games.feedback_graph(adjacency)


def _sample_unit_vectors(k, n):
    """Return θ and then k feature vectors, [k + 1, n]."""
    points = np.random.default_rng(0).normal(size=(k + 1, n))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def make_sphere_bandit(k, n):
    return pm.games.linear_bandit(_sample_unit_vectors(k, n)[1:])


def make_sphere_theta(k, n):
    return pm.Linear(_sample_unit_vectors(k, n)[0])


def make_linear_contexts(outcomes, features=5):
    generator = np.random.default_rng(0)
    weights = generator.dirichlet([0.5] * outcomes, features).T
    return pm.Contextual(weights, "linear", generator.dirichlet([0.3] * features, 4000))


def make_logistic_contexts(outcomes, features=5):
    return pm.Contextual(np.random.default_rng(0).normal(size=(outcomes, features)) * 2 / np.sqrt(features))


def make_large_loss_game():
    """Return dynamic pricing with 5 prices, in which price 1 loses 10,000 under valuation 2."""
    game = pm.games.dynamic_pricing(5)
    loss = game.loss.copy()
    loss[1, 2] = 1e4
    return game.with_loss(loss)


def make_rare_valuation(probability):
    """Return an environment in which valuation 2 has `probability`. Price 1 is best if that is 0."""
    other_valuations = np.array([0.2, 0.5, 0, 0.2, 0.1])
    return pm.Stochastic((1 - probability) * other_valuations + probability * np.eye(5)[2])
