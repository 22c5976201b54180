import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import pmjax as pm

APPLE = pm.games.apple_tasting()
COIN = pm.Stochastic([0.4, 0.6])


@pytest.mark.slow
def test_per_run_matches_simulation_with_shared_values():
    rng = np.random.default_rng(0)
    seeds = 1030  # several blocks, the last of them not full
    values = rng.uniform(0.1, 1, seeds), rng.dirichlet([1, 1], seeds), rng.integers(0, 30, seeds)

    def run_simulation(c2, distribution, budget):
        return pm.simulate(APPLE, pm.BOBWGlobal(c2=c2), pm.Corrupted(distribution, budget), 100, seeds)

    result = run_simulation(*map(pm.per_run, values))
    for i in 0, 1, 500, seeds - 1:
        shared = run_simulation(*(x[i] for x in values))
        np.testing.assert_allclose(result.regret[i], shared.regret[i], atol=1e-4)
        assert result.corruption[i] == shared.corruption[i]
    for name, x in zip(["c2", "distribution", "budget"], values, strict=True):
        np.testing.assert_array_equal(result.per_run[name], x)


class EvenSizeLearner(pm.Learner):
    size: int = 2

    def validate(self):
        if self.size % 2:
            raise ValueError("size is odd.")

    def probabilities(self, data, state, now):
        return jnp.full(2, 0.5)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: pm.BOBWGlobal(c2=pm.per_run([1, -1, 2])), "run 1 .*c2 is -1"),
        (lambda: pm.BOBWGlobal(c2=pm.per_run([[1, 2]])), "one number"),
        (lambda: pm.Stochastic(pm.per_run([[0, 1], [0.4, 0.4], [1, 0]])), "run 1 .*sums to 0.8"),
        (lambda: pm.Stochastic(pm.per_run([0.4, 0.6])), "list of probabilities"),
        (lambda: EvenSizeLearner(pm.per_run([2, 3, 4])), "run 1 .*odd"),
        (lambda: pm.BOBWGlobal(pm.per_run([1, 2]), pm.per_run([1])), r"\[2, 1\] values"),
        (lambda: pm.RandCBP(points=pm.per_run([3, 4])), "points is static"),
        (lambda: pm.Switching([[0, 1]], pm.per_run([3, 4])), "lengths is static"),
        (lambda: pm.BOBWGlobal(regularizer=pm.per_run([1, 2])), "regularizer"),
        (lambda: pm.per_run(0.3), "one value for each run"),
        (lambda: pm.per_run([1, np.nan]), "finite"),
        (lambda: pm.simulate(APPLE, pm.BOBWGlobal(c2=pm.per_run([1, 2])), COIN, 10), "2 per_run values.*seeds is 256"),
        (lambda: pm.simulate(APPLE, pm.Uniform(), pm.Stochastic(pm.per_run([[1, 0, 0]])), 10, 1), "3 probabilities"),
        (lambda: pm.Agent(APPLE, pm.BOBWGlobal(c2=pm.per_run([1]))), "one run"),
    ],
)
def test_per_run_rejects_invalid_values(construct, message):
    with pytest.raises(ValueError, match=message):
        construct()


def test_per_run_matches_dataframe_columns_to_outcomes():
    environment = pm.Stochastic(pm.per_run(pd.DataFrame({"good": [1, 0], "rotten": [0, 1]})))
    result = pm.simulate(APPLE, pm.Uniform(), environment, 10, 2)
    assert result.regret[:, -1].tolist() == [result.action_counts[0, 1], result.action_counts[1, 0]]
    assert result.per_run["distribution"].tolist() == [[0, 1], [1, 0]]
