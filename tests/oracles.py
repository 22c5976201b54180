"""Independent float64 references, written from the papers' formulas."""

import functools
import json
import warnings

import numpy as np
from paths import DATA
from scipy.optimize import brentq

import pmjax as pm


def load_reference(name):
    return json.loads((DATA / name).read_text())


def make_reference_case(case):
    phases = case["phases"]
    environment = pm.Switching([phase["distribution"] for phase in phases], [phase["rounds"] for phase in phases])
    return pm.Game(case["loss"], case["feedback"]), environment


@functools.cache
def make_unscaled_class(base_class):
    """Return a subclass of an FTRL learner with scale 1, which the stored reference regrets assume."""
    return type(base_class.__name__, (base_class,), {"scale": lambda self, game: 1.0})


def make_action_reporting_class(base_class):
    """Return a subclass of an FTRL learner that also reports the previous round's action."""

    class ActionReporting(base_class):
        def init(self, data):
            return super().init(data), 0

        def decide(self, data, state, now):
            decision = super().decide(data, state[0], now)
            return decision._replace(report=decision.report | {"previous_action": state[1]})

        def update(self, data, state, observation):
            return super().update(data, state, observation), observation.action

        def totals(self, data, state):
            return {}

    return ActionReporting


def sum_estimates(game, estimator):
    """Return [d, k]: Σ_a G(a, Φ[a,x])_b."""
    return estimator[np.arange(game.n_actions)[:, None], game.signal].sum(axis=0)


def compute_max_bias(game, estimator):
    """Return the largest bias of G in a difference of two Pareto actions' losses."""
    return np.ptp((sum_estimates(game, estimator) - game.loss.T)[:, pm.analyze(game).pareto], axis=1).max()


def evaluate_program(game, q, eta, p, estimator, allow_bias=False, tsallis=False):
    """Return max_x F_x(p, G)."""
    q, p, estimator = (np.asarray(x, np.float64) for x in (q, p, estimator))
    z = eta * estimator[np.arange(game.n_actions)[:, None], game.signal] / p[:, None, None]  # [a, x, b]
    if tsallis:
        assert (np.sqrt(q) * z > -1).all()
        terms = q**1.5 * z**2 / (1 + np.sqrt(q) * z)
    else:
        terms = q * (np.expm1(-z) + z)
    error = game.loss.T - sum_estimates(game, estimator)
    bias = error @ q + (-error[:, pm.analyze(game).pareto]).max(axis=1) if allow_bias else 0
    return (((p - q) @ game.loss + bias) / eta + np.einsum("a,axb->x", p, terms) / eta**2).max()


def solve_with_cvxpy(game, q, eta, restricted, allow_bias, tsallis=False):
    """Return the optimum of the program, computed by cvxpy with Clarabel."""
    import cvxpy as cp

    k = game.n_actions
    pareto = pm.analyze(game).pareto
    p = cp.Variable(k)
    rows = {}  # (action, symbol) -> (G, its stability term)
    values = []
    constraints = [cp.sum(p) == 1, p >= restricted * q / (2 * k)]
    for a in range(k):
        for symbol in set(game.signal[a]):
            g = cp.Variable(len(pareto))
            if tsallis:  # q^(3/2) g²/(p + η √q g)
                terms = [cp.quad_over_lin(g[b], p[a] + eta * np.sqrt(w) * g[b]) for b, w in enumerate(q[pareto])]
                rows[a, symbol] = g, q[pareto] ** 1.5 @ cp.hstack(terms)
                continue
            bound = cp.Variable(len(pareto))
            constraints.append(cp.ExpCone(-eta * g, p[a] * np.ones(len(pareto)), bound))
            rows[a, symbol] = g, q[pareto] @ (bound + eta * g - p[a]) / eta**2
    for x in range(game.n_outcomes):
        error = game.loss[pareto, x] - sum(rows[a, game.signal[a, x]][0] for a in range(k))
        bias = q[pareto] @ error + cp.max(-error) if allow_bias else 0
        if not allow_bias:
            constraints.append(error[1:] == error[0])
        values.append(((p - q) @ game.loss[:, x] + bias) / eta + sum(rows[a, game.signal[a, x]][1] for a in range(k)))
    with warnings.catch_warnings(action="ignore"):
        return cp.Problem(cp.Minimize(cp.max(cp.hstack(values))), constraints).solve(solver=cp.CLARABEL)


class Algorithm2:
    """Tsuchiya, Ito and Honda (2023), Algorithm 2, as printed, on losses scaled into [0, 1]."""

    def __init__(self, game, c1, c2):
        self.game = game
        self.c1 = c1
        self.c2 = c2
        self.k = game.n_actions
        self.estimator = pm.analyze(game).estimator / np.ptp(game.loss)
        self.c_g = max(1, self.k * np.abs(self.estimator).max())
        self.pareto = np.isin(np.arange(self.k), pm.analyze(game).pareto)

    def start(self):
        return np.zeros(self.k), max(self.c2, 2 * self.c_g), 0.0, 0.0

    def compute_weights(self, estimates, beta):
        q = self.pareto * np.exp(-(estimates - estimates[self.pareto].min()) / beta)
        return q / q.sum()

    def plan(self, state):
        """Return q, p and γ'."""
        estimates, beta, doubt_sum, _ = state
        q = self.compute_weights(estimates, beta)
        b = 1 - q.max()
        gamma_prime = self.c1 * b / (4 * (self.c1 + (doubt_sum + b) ** (1 / 3)))
        gamma = gamma_prime + self.c_g / (2 * beta)
        return q, (1 - gamma) * q + gamma / self.k, gamma_prime

    def update(self, state, action, outcome):
        estimates, beta, doubt_sum, penalty = state
        q, p, gamma_prime = self.plan(state)
        b = 1 - q.max()
        estimates = estimates + self.estimator[action, self.game.signal[action, outcome]] / p[action]
        beta = beta + self.c2 * b / (gamma_prime * np.sqrt(self.c1 + penalty))
        return (
            estimates,
            beta,
            doubt_sum + b,
            penalty + b * compute_entropy(self.compute_weights(estimates, beta)) / gamma_prime,
        )


def solve_tsallis_weights(lag):
    """Return q_b = 1/(lag_b + x)², with x found by root finding so that q sums to 1."""
    lag = lag - lag.min()
    return (lag + brentq(lambda x: ((lag + x) ** -2).sum() - 1, 0.99, len(lag), xtol=1e-14)) ** -2


def compute_entropy(q):
    return -(q * np.log(np.where(q > 0, q, 1))).sum(axis=-1)
