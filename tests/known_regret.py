"""A learner for apple tasting whose expected regret has a closed form, and a heavy tail."""

import jax.numpy as jnp
import numpy as np

import pmjax as pm

HORIZON = 60


class StoppingLearner(pm.Learner):
    """Tastes `trial_count` apples. Unless all are rotten, it then stops with `stop_probability` in each round."""

    stop_probability: float = 0.1
    trial_count: int = pm.static(5)

    def init(self, data):
        return jnp.array(False), jnp.array(False)  # whether a good apple was observed; whether tasting has stopped

    def probabilities(self, data, state, now):
        sell = jnp.where(state[1], 1, self.stop_probability * (state[0] & (now.t >= self.trial_count)))
        return jnp.stack([sell, 1 - sell])

    def update(self, data, state, observation):
        return state[0] | (observation.symbol == 1) & (observation.now.t < self.trial_count), observation.action == 0


def compute_exact_regret(rotten=0.4, stop_probability=0.1, waste=1.0):
    """Return the exact expected regret. `waste` is the loss of tasting a good apple."""
    later_rounds = np.arange(1, HORIZON - 4)
    never_stop_probability = rotten**5
    stopping_tastes = ((1 - stop_probability) ** later_rounds).sum()
    expected_tastes = 5 + never_stop_probability * len(later_rounds) + (1 - never_stop_probability) * stopping_tastes
    return (waste * (1 - rotten) - rotten) * expected_tastes


def compute_exact_derivative(name, **point):
    """Return the derivative of the exact regret in the argument `name`, by central differences."""
    point = {"rotten": 0.4, "stop_probability": 0.1, "waste": 1.0} | point
    return (
        compute_exact_regret(**point | {name: point[name] + 1e-6})
        - compute_exact_regret(**point | {name: point[name] - 1e-6})
    ) / 2e-6
