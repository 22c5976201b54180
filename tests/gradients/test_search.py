import numpy as np
import pytest
from known_regret import HORIZON, StoppingLearner

import pmjax as pm

APPLE_TASTING = pm.games.apple_tasting()


@pytest.mark.slow
def test_hardest_distribution_finds_global_maximum():
    def simulate_regret(nu):
        return pm.simulate(APPLE_TASTING, pm.BOBWGlobal(), pm.Stochastic(nu), 200, 4096, seed=99, checkpoints=1).mean[0]

    result = pm.hardest_distribution(APPLE_TASTING, pm.BOBWGlobal(), 200, steps=15)
    assert simulate_regret(result.best) > 0.97 * max(simulate_regret([x, 1 - x]) for x in np.arange(0.02, 1, 0.04))
    assert result.gain.value == pytest.approx(simulate_regret(result.best), rel=0.03)  # the start has zero regret
    assert result.improved and "rotten" in repr(result) and result.path.shape == (16, 2)


@pytest.mark.slow
def test_tune_lowers_held_out_regret_and_keeps_constants_valid():
    environments = [pm.Stochastic([0.3, 0.7]), pm.Stochastic([0.8, 0.2])]
    start = pm.BOBWGlobal(c1=1, c2=3)

    def simulate_regret(learner):
        return np.mean(
            [
                pm.simulate(APPLE_TASTING, learner, environment, 200, 4096, seed=99).mean[-1]
                for environment in environments
            ]
        )

    result = pm.tune(APPLE_TASTING, start, environments, 200, steps=10)
    assert simulate_regret(result.best) < 0.8 * simulate_regret(start) and result.path[:, 0].min() >= 1
    assert result.gain.value == pytest.approx(simulate_regret(start) - simulate_regret(result.best), rel=0.05)


@pytest.mark.slow
def test_tune_returns_start_without_significant_gain():
    learner = StoppingLearner(trial_count=HORIZON)  # its probability field has no effect
    result = pm.tune(APPLE_TASTING, learner, pm.Stochastic([0.4, 0.6]), HORIZON, steps=2)
    assert result.best == learner and not result.improved and "not clearly above 0" in repr(result)


@pytest.mark.slow
def test_search_summary_shows_reference_point_of_gain():
    result = pm.hardest_distribution(APPLE_TASTING, pm.Uniform(), 10, seeds=32, steps=1)
    assert abs(result.path[0, 0] - 0.5) > 0.1 and result.before.value == 0
    assert "at the start (rotten: 0.5, good: 0.5)" in repr(result)
