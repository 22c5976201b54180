import jax.numpy as jnp
import numpy as np
import pytest

import pmjax as pm

ACTION_COUNT = 6
GENERATOR = np.random.default_rng(0)
FEATURES = np.column_stack([GENERATOR.normal(size=(ACTION_COUNT, 2)), np.ones(ACTION_COUNT)])
FEATURES[-1] = 0  # a zero row, so that subtracting a common offset is not enough
THETA = np.array([0.7, -0.4, 0.3])


class RoundRobinLearner(pm.Learner):
    """Plays each action in turn, and stores its latest observation and residual."""

    @classmethod
    def plays(cls, game):
        return True

    def init(self, data):
        return jnp.zeros((ACTION_COUNT, 2))

    def probabilities(self, data, state, now):
        return jnp.arange(ACTION_COUNT) == now.t % ACTION_COUNT

    def update(self, data, state, observation):
        residual = jnp.zeros(1) if observation.symbol_residual is None else observation.symbol_residual
        return state.at[observation.action].set(jnp.append(observation.symbol, residual))

    def totals(self, data, state):
        return {"observations": state}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offset", "unit", "is_compensated"),
    [(1e5, 1, True), (1.8e9, 1, True), (1.8e9, 3e6, True), (-1.8e9, 50, False), (0, 1e-9, True)],
)
def test_linear_rules_preserve_features_with_large_offset_or_unit(offset, unit, is_compensated):
    features = FEATURES * [unit, 1, 1] + np.outer(FEATURES[:, 2], [offset, 0, 0])
    theta = THETA / [unit, 1, 1]
    if is_compensated:
        theta[2] -= offset * theta[0]
    game = pm.LinearGame(features, features, sigma=0)
    result = pm.simulate(game, RoundRobinLearner(), pm.Linear(theta), 5, 2, record="realized_regret")
    means = features @ theta
    observations = result.totals["observations"][0, :5].astype(float)
    np.testing.assert_allclose(observations.sum(axis=1), means[:5], rtol=0, atol=2e-4)
    expected_regret = (means[:5] - means.min()).sum()
    np.testing.assert_allclose(result.regret[:, -1], expected_regret, rtol=2e-4)
    np.testing.assert_allclose(result.realized_regret[:, -1], expected_regret, rtol=2e-4)
