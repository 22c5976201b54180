"""Heuillet's contextual benchmark, and a reference ridge regression that solves the normal equations."""

import functools

import jax
import numpy as np

import pmjax as pm
from pmjax.core.randomness import Now
from pmjax.learners.context_normalizer import ContextNormalizer

ROUNDS = 19_999
RUNS = 96


@functools.cache
def make_published_log():
    """Return outcomes [96, 20,000] and contexts [96, 20,000, 10]."""
    rng = np.random.RandomState(1)
    weights = rng.uniform(0, 0.1, 10)
    outcomes = []
    contexts = []
    for run in range(RUNS):
        sample = rng.uniform(0, 1, (10_000, 10))
        raw = np.random.RandomState(run).uniform(0, 1, (20_000, 10))
        outcomes.append(raw @ (weights / weights.sum()) >= 0.5)
        contexts.append(np.float32((raw - sample.mean(axis=0)) / sample.std(axis=0)))
    return np.uint8(outcomes), np.array(contexts)


def run_published_benchmark(game, learner, seed=0):
    outcomes, contexts = make_published_log()
    environment = pm.Replay(outcomes, contexts=contexts)
    return pm.simulate(game, learner, environment, ROUNDS, RUNS, seed, checkpoints=1, progress=False).regret[:, -1]


def normalize_contexts(contexts):
    """Return each round's features [rounds, 1 + D], whether it has an outlier, and whether it causes a reset."""

    def step(normalizer, context):
        now = Now(0, 0, None, context)
        normalizer = normalizer.observe_context(now)
        return normalizer, (normalizer.compute_features(now), normalizer.has_outlier(now), normalizer.needs_reset)

    with jax.enable_x64(True):
        _, outputs = jax.lax.scan(step, ContextNormalizer.create(contexts.shape[1]), np.float64(contexts))
    return tuple(map(np.asarray, outputs))


class ReferenceRegression:
    """The ridge regression of one action's symbols."""

    def __init__(self, signals, feature_count, ridge, is_corrected):
        self.signals = signals
        self.is_corrected = is_corrected
        self.prior_gram = ridge * np.eye(feature_count)
        self.reset_to_prior()

    def reset_to_prior(self):
        self.leverage_cap = 1
        self.gram = self.prior_gram.copy()
        self.moments = np.zeros((len(self.signals), len(self.gram)))
        self.moments[:, 0] = self.is_corrected * self.gram[0, 0] / len(self.signals)

    def compute_forecast(self, x):
        solved = np.linalg.solve(self.gram, x)
        return self.moments @ solved, x @ solved

    def add_observation(self, x, outcome, has_outlier):
        probabilities, variance = self.compute_forecast(x)
        weight = 1
        if self.is_corrected:
            if probabilities @ self.signals[:, outcome] > 1 + np.sqrt(variance):
                return
            weight = min(1 / 64 if has_outlier else 1, self.leverage_cap / variance)
            self.leverage_cap = np.clip(variance, 1, 4 * self.leverage_cap)
        self.gram += weight * np.outer(x, x)
        self.moments += weight * np.outer(self.signals[:, outcome], x)


def update_regressions(regressions, action, x, outcome, has_outlier, needs_reset):
    """Update the regression of `action`, or reset all `regressions`, a dictionary by action."""
    if needs_reset:
        for regression in regressions.values():
            regression.reset_to_prior()
    elif action in regressions:
        regressions[action].add_observation(x, outcome, has_outlier)
