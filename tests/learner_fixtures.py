"""A game and an environment for each learner, and a learner for any game."""

import jax.numpy as jnp
import numpy as np

import pmjax as pm
from pmjax.learners import LEARNERS

PRICING = pm.games.easy_pricing()
PRICING_ENVIRONMENT = pm.Stochastic([0.2, 0.3, 0.3, 0.1, 0.1])

FINITE_GAME_LEARNERS = {name: cls for name, cls in LEARNERS.items() if cls.plays(PRICING) and not cls.contextual}


def make_learner_case(cls):
    """Return `(game, learner, environment)` for the learner class `cls`."""
    if not cls.plays(PRICING):
        return pm.games.dueling_bandit(3, table=False), cls(), pm.Bernoulli([0.2, 0.5, 0.6])
    return PRICING, cls(), pm.Contextual(np.cos(np.arange(25)).reshape(5, 5)) if cls.contextual else PRICING_ENVIRONMENT


class RoundRobinLearner(pm.Learner):
    """Cycles through the actions, and sums each action's symbols, their squares, and the contexts."""

    @classmethod
    def plays(cls, game):
        return True

    def setup(self, game, horizon):
        return np.zeros((game.n_actions, *game.zero_feedback.shape)), np.zeros(game.n_features)

    def init(self, data):
        return {"symbol_sums": data[0], "squared_symbol_sums": data[0], "context": data[1]}

    def probabilities(self, data, state, now):
        return jnp.arange(len(data[0])) == now.t % len(data[0])

    def update(self, data, state, observation):
        return {
            "symbol_sums": state["symbol_sums"].at[observation.action].add(observation.symbol),
            "squared_symbol_sums": state["squared_symbol_sums"].at[observation.action].add(observation.symbol**2),
            "context": state["context"] + (0 if observation.now.context is None else observation.now.context),
        }

    def totals(self, data, state):
        return {name: x for name, x in state.items() if x.size}
