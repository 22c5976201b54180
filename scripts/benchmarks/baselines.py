"""The baselines of the FTRL learners: Algorithm 2 in NumPy and in plain `vmap` + `scan`, and the program in cvxpy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pmjax as pm
from benchmarks.timing import measure_seconds

C1 = pm.BOBWGlobal().c1
C2 = pm.BOBWGlobal().c2


class BaselineTables(NamedTuple):
    estimator: np.ndarray  # G, [k, m, k], for losses in [0, 1]
    estimator_bound: float  # c_G = max(1, k max|G|)
    gaps: np.ndarray  # [k], each action's regret in one round
    initial_estimates: np.ndarray  # [k], infinite outside the Pareto set


def make_tables(game, distribution):
    analysis = pm.analyze(game)
    estimator = analysis.estimator / game.loss_range
    losses = game.loss @ distribution
    is_pareto = np.isin(np.arange(game.n_actions), analysis.pareto)
    estimator_bound = max(1, game.n_actions * np.abs(estimator).max())
    return BaselineTables(estimator, estimator_bound, losses - losses.min(), np.where(is_pareto, 0, np.inf))


def run_numpy_bobw_global(game, distribution, horizon):
    """Return the regret of one run of Algorithm 2 (Tsuchiya, Ito and Honda 2023), computed in a Python loop."""
    estimator, estimator_bound, gaps, estimates = make_tables(game, distribution)
    generator = np.random.default_rng(0)
    k = game.n_actions
    beta = max(C2, 2 * estimator_bound)
    penalty = C1
    b_sum = weight = regret = 0.0
    for outcome in generator.choice(game.n_outcomes, size=horizon, p=distribution):
        q = np.exp((estimates.min() - estimates) / beta)
        q /= q.sum()
        penalty -= weight * (q @ np.log(np.maximum(q, 1e-300)))
        b_sum += 1 - q.max()
        weight = 4 * (1 + np.cbrt(b_sum) / C1)
        gamma = (1 - q.max()) / weight + estimator_bound / (2 * beta)
        p = (1 - gamma) * q + gamma / k
        action = min(np.searchsorted(np.cumsum(p), generator.random()), k - 1)
        estimates = estimates + estimator[action, game.signal[action, outcome]] / p[action]
        beta += C2 * weight / np.sqrt(penalty)
        regret += gaps[action]
    return regret


def make_plain_jax_bobw_global(game, distribution, horizon):
    """Return a jitted function from an array of keys to each run's regret under Algorithm 2."""
    estimator, estimator_bound, gaps, initial_estimates = map(jnp.float32, make_tables(game, distribution))
    signal = jnp.asarray(game.signal)
    logits = jnp.log(jnp.float32(distribution))

    def play_round(carry, _):
        key, estimates, beta, b_sum, penalty, weight, regret = carry
        key, action_key, outcome_key = jax.random.split(key, 3)
        q = jax.nn.softmax(-estimates / beta)
        penalty += weight * jax.scipy.special.entr(q).sum()
        b_sum += 1 - q.max()
        weight = 4 * (1 + jnp.cbrt(b_sum) / C1)
        gamma = (1 - q.max()) / weight + estimator_bound / (2 * beta)
        p = (1 - gamma) * q + gamma / game.n_actions
        action = jax.random.categorical(action_key, jnp.log(p))
        outcome = jax.random.categorical(outcome_key, logits)
        estimates += estimator[action, signal[action, outcome]] / p[action]
        beta += C2 * weight / jnp.sqrt(penalty)
        return (key, estimates, beta, b_sum, penalty, weight, regret + gaps[action]), None

    def play_run(key):
        initial_scalars = jnp.float32([jnp.maximum(C2, 2 * estimator_bound), 0, C1, 0, 0])
        carry, _ = lax.scan(play_round, (key, initial_estimates, *initial_scalars), length=horizon)
        return carry[-1]

    return jax.jit(jax.vmap(play_run))


def measure_plain_jax_rate(game, distribution, horizon, seeds):
    """Return the rounds a second of `make_plain_jax_bobw_global` on JAX's default device."""
    function = make_plain_jax_bobw_global(game, distribution, horizon)
    keys = jax.random.split(jax.random.key(0), seeds)
    return horizon * seeds / measure_seconds(function, keys, repeat_count=4)


def measure_conic_rate(game, q_values, eta_values):
    """Return the solves a second of the restricted program by cvxpy with Clarabel, for a game with K = k.

    The problem is compiled once, with q and η as parameters.
    """
    import cvxpy as cp

    k = game.n_actions
    loss = game.unit_loss
    symbol_occurs = game.signal_matrix.any(axis=2)
    signals = game.signal_matrix[symbol_occurs]
    row_actions = np.eye(k)[np.nonzero(symbol_occurs)[0]]
    p = cp.Variable(k)
    scaled_estimator = cp.Variable((len(signals), k))  # ηG
    exponential_bound = cp.Variable((len(signals), k))
    value = cp.Variable()
    shift = cp.Variable((game.n_outcomes, 1))
    q = cp.Parameter(k)
    eta = cp.Parameter()
    eta_q = cp.Parameter(k)
    row_p = cp.reshape(row_actions @ p, (-1, 1), order="C") @ np.ones((1, k))
    constraints = [
        cp.ExpCone(-scaled_estimator, row_p, exponential_bound),
        signals.T @ scaled_estimator == eta * loss.T + shift @ np.ones((1, k)),
        (eta * p - eta_q) @ loss + ((exponential_bound + scaled_estimator - row_p) @ q) @ signals <= value,
        cp.sum(p) == 1,
        p >= q / (2 * k),
    ]
    problem = cp.Problem(cp.Minimize(value), constraints)
    durations = []
    for q_value, eta_value in zip(q_values, eta_values, strict=True):
        q.value = q_value
        eta.value = eta_value
        eta_q.value = eta_value * q_value
        durations.append(measure_seconds(problem.solve, solver=cp.CLARABEL, repeat_count=1))
    return 1 / np.median(durations[1:])
