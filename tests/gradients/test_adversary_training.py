"""Gradients in a user's environment, as they are used to train an adversary."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pmjax as pm

APPLE_TASTING = pm.games.apple_tasting()


class LinearAdversary(pm.Environment):
    weights: np.ndarray

    def probabilities(self, data, state, turn):
        return jax.nn.softmax(self.weights @ turn.p)


@pytest.mark.slow
def test_optax_trains_adversary_to_worst_case_of_uniform_play():
    """The worst case is a constant outcome, under which uniform play has the regret T/2."""
    optimizer = optax.adam(0.1)

    def compute_loss(adversary, seed):
        return -pm.expected_regret(APPLE_TASTING, pm.Uniform(), adversary, 20, 32, seed)

    @jax.jit
    def update_adversary(adversary, state, seed):
        updates, state = optimizer.update(jax.grad(compute_loss)(adversary, seed), state)
        return optax.apply_updates(adversary, updates), state

    adversary = LinearAdversary(np.array([[0.1, 0.0], [0.0, 0.0]]))
    state = optimizer.init(adversary)
    for seed in range(1, 100):
        adversary, state = update_adversary(adversary, state, seed)
    result = pm.simulate(APPLE_TASTING, pm.Uniform(), adversary, 20, 1024, checkpoints=1)
    assert result.mean[-1] == pytest.approx(10, abs=0.4)


@pytest.mark.slow
def test_gradient_in_environment_alone_runs_solver_of_simulate():
    """With a loose tolerance, the differentiable solver would play other distributions."""
    learner = pm.BOBWLocal(tolerance=0.3)

    def compute_regret(distribution):
        return pm.expected_regret(APPLE_TASTING, learner, pm.Stochastic(distribution), 40, 64)

    regret = jax.jit(compute_regret)(jnp.array([0.25, 0.75]))
    expected = pm.simulate(APPLE_TASTING, learner, pm.Stochastic([0.25, 0.75]), 40, 64, checkpoints=1)
    assert regret == pytest.approx(expected.mean[-1], rel=1e-5)


@pytest.mark.slow
def test_first_use_inside_jit_does_not_invalidate_trace():
    program = """
import jax, pmjax as pm

class UserEnvironment(pm.Environment): ...

@jax.jit
def import_gradients(x):
    print("traced", pm.expected_regret.__name__)
    return x

import_gradients(1.0)
import_gradients(1.0)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).count("traced") == 1
