"""The games and environments that several benchmarks and the GPU check share."""

import numpy as np

import pmjax as pm
from pmjax.learners import LEARNERS

DISTRIBUTION = np.array([0.2, 0.3, 0.3, 0.1, 0.1])
STOCHASTIC = pm.Stochastic(DISTRIBUTION)
DYNAMIC_PRICING = pm.games.dynamic_pricing()
EASY_PRICING = pm.games.easy_pricing()


def make_decreasing_distribution(outcome_count):
    """Return linearly decreasing probabilities, under which the pricing games have one best action."""
    weights = np.arange(outcome_count, 0, -1)
    return weights / weights.sum()


def make_learner_case(name):
    """Return `(game, learner, environment)` for a built-in learner: 5×5 pricing, or else a duel of 5 arms."""
    learner = LEARNERS[name]()
    game = DYNAMIC_PRICING if name == "bobw_global" else EASY_PRICING
    if not learner.plays(game):
        return pm.games.dueling_bandit(5, table=False), learner, pm.Bernoulli(DISTRIBUTION)
    if learner.contextual:
        return game, learner, pm.Contextual(np.cos(np.arange(50)).reshape(5, 10))
    return game, learner, STOCHASTIC
