"""Users' code may contain JAX's high-level primitives, such as `searchsorted`, or define its own."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.hijax import HiPrim

import pmjax as pm

GAME = pm.games.apple_tasting()
ENVIRONMENT = pm.Stochastic([0.3, 0.7])
HORIZON = 10
KNOTS = np.array([0.0, 5, 10])
RATES = np.array([1, 0.5, 0.1])


class AddIndexSum(HiPrim):
    """x + (0 + 1 + 2), with an expansion whose dtype depends on the x64 mode."""

    def __init__(self, aval):
        self.in_avals = (aval,)
        self.out_aval = aval
        self.params = {}
        super().__init__()

    def expand(self, x):
        return x + jnp.arange(3.0).sum()


class ScheduledLearner(pm.Learner):
    scale: float = 1.0

    def probabilities(self, data, state, now):
        t = now.t.astype(jnp.float32)
        (passed_knots,) = jnp.nonzero(t >= KNOTS, size=3)
        is_late = jnp.asarray([t < 5, t >= 5], jnp.float32)
        choice = jax.random.choice(jax.random.fold_in(jax.random.key(0), now.t), 2, p=is_late)
        count = jnp.searchsorted(KNOTS, t) + jnp.digitize(t, KNOTS) + passed_knots.max() + choice
        logit = jnp.interp(t, KNOTS, RATES) - AddIndexSum(jax.typeof(t))(count.astype(jnp.float32)) / 10
        return jax.nn.softmax(jnp.array([self.scale * logit, 0]))


def compute_expected_logits():
    t = np.arange(HORIZON)
    count = np.searchsorted(KNOTS, t) + np.digitize(t, KNOTS) + 2 * (t >= 5)
    return np.interp(t, KNOTS, RATES) - (count + 3) / 10


EXPECTED_P = 1 / (1 + np.exp(-compute_expected_logits()))  # of action 0, in each round


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["lanes", "kernel"])
def test_simulate_evaluates_high_level_primitives(engine):
    options = {"checkpoints": range(1, HORIZON + 1), "record": "p", "engine": engine, "progress": False}
    result = pm.simulate(GAME, ScheduledLearner(), ENVIRONMENT, HORIZON, 1, **options)
    np.testing.assert_allclose(result.p[0, :, 0], EXPECTED_P, rtol=1e-5)


@pytest.mark.slow
def test_agent_evaluates_high_level_primitives():
    agent = pm.Agent(GAME, ScheduledLearner())
    for expected in EXPECTED_P:
        action = agent.act()
        np.testing.assert_allclose(agent.probabilities[0], expected, rtol=1e-5)
        agent.observe(GAME.feedback[action][0])


@pytest.mark.slow
def test_expected_regret_differentiates_through_high_level_primitives():
    def compute_regret(scale):
        return pm.expected_regret(GAME, ScheduledLearner(scale), ENVIRONMENT, HORIZON, 4)

    # The regret is the sum over rounds of p @ gaps, and dp/dscale = logit p (1 - p) for action 0.
    losses = GAME.loss @ [0.3, 0.7]
    expected = (losses[0] - losses[1]) * (compute_expected_logits() * EXPECTED_P * (1 - EXPECTED_P)).sum()
    np.testing.assert_allclose(jax.grad(compute_regret)(1.0), expected, rtol=1e-4)


def run_python(code, **variables):
    process = subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.slow
def test_sweep_with_high_level_primitives_resumes_in_another_process(tmp_path):
    code = f"""
import sys
sys.path[:0] = {sys.path!r}
import pmjax as pm
from engines.test_high_level_primitives import ENVIRONMENT, GAME, ScheduledLearner
from pmjax.engines.lanes import engine
experiment = {{"game": GAME, "learners": [ScheduledLearner()], "environments": ENVIRONMENT}}
pm.sweep({{"horizon": 10, "seeds": 1, "experiment": [experiment]}}, {str(tmp_path)!r}, progress=False)
print(engine._compile_program.cache_info().misses)
"""
    assert [run_python(code, PYTHONHASHSEED=seed).strip() for seed in "12"] == ["1", "0"]


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["BOBWGlobal", "BOBWLocal"])
def test_gradient_is_unchanged_by_high_level_remat_and_custom_jvp(learner):
    code = f"""
import jax, jax.numpy as jnp, pmjax as pm
def compute_regret(c1, nu):
    environment = pm.Stochastic(jnp.array([nu, 0.7 - nu, 0.3]))
    return pm.expected_regret(pm.games.easy_pricing(3), pm.{learner}(c1=c1), environment, 100, 32)
print(*jax.tree.leaves(jax.jit(jax.value_and_grad(compute_regret, (0, 1)))(5.0, 0.4)))
"""
    expected = np.array(run_python(code).split(), float)
    assert np.abs(expected).min() > 0
    for flag in "JAX_REMAT3", "JAX_CUSTOM_JVP3":
        np.testing.assert_allclose(np.array(run_python(code, **{flag: "1"}).split(), float), expected, rtol=1e-4)
