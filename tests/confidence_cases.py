"""Games and reference implementations for the tests of the CBP family, PMDMED and NeighborhoodWatch2."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import linprog

import pmjax as pm
from pmjax.core.randomness import Now, make_key, sample_categorical

LABEL_EFFICIENT = pm.Game([[1, 1], [1, 0], [0, 1]], [[0, 1], [0, 0], [0, 0]])
HOPELESS_GAME = pm.Game([[0, 1], [1, 0]], [[0, 0], [0, 0]])
# Action 2 duplicates action 0, 3 and 4 are degenerate, 5 is dominated. Only 2 and 4 reveal anything.
REDUNDANT_GAME = pm.Game(
    1e3 * np.array([[0, 4], [4, 0], [0, 4], [1, 3], [2, 2], [5, 5]]) - 7,
    [[0, 0], [0, 0], [0, 1], [0, 0], [0, 1], [0, 0]],
)


def make_spherical_game(k, d, seed=0, symbols=3):
    """Return a game of k Pareto actions with losses on a sphere and random feedback, or full if `symbols` is None."""
    rng = np.random.default_rng(seed)
    loss = rng.normal(size=(k, d))
    loss -= loss.mean(axis=1, keepdims=True)
    feedback = np.tile(np.arange(d), (k, 1)) if symbols is None else rng.integers(symbols, size=(k, d))
    return pm.Game(loss / np.linalg.norm(loss, axis=1, keepdims=True), feedback)


def map_over_rounds(function, horizon, *arrays):
    """Return `function(now, *rows)` in each round of run 0 with seed 0."""
    key = jnp.asarray(make_key(0))
    return jax.jit(jax.vmap(lambda t, *rows: function(Now(t, jnp.int32(0), key), *rows)))(np.arange(horizon), *arrays)


@functools.cache
def disable_specialization(cls):
    """Return a subclass of `cls` that plays the whole game, as the published pseudocode does."""
    return type(cls.__name__, (cls,), {"for_game": lambda self, game: self})


def run_recorded(game, learner, outcomes, record=(), contexts=None):
    """Return the result of one run on `outcomes`, recorded in every round, and its actions."""
    horizon = len(outcomes)
    result = pm.simulate(
        game,
        disable_specialization(type(learner))(**vars(learner)),
        pm.Replay(outcomes, contexts),
        horizon,
        1,
        checkpoints=range(1, horizon + 1),
        record=("p", *record),
        progress=False,
    )
    actions = np.asarray(
        map_over_rounds(lambda now, p: sample_categorical(now.random_bits()[0], p)[0], horizon, result.p[0])
    )
    assert np.bincount(actions, minlength=game.n_actions).tolist() == result.action_counts[0].tolist()
    return result, actions


def make_switching_outcomes(game, horizon):
    """Return outcomes whose skewed distribution changes after a third of the rounds."""
    rng = np.random.default_rng(1)
    d = game.n_outcomes
    first, second = (rng.choice(d, size=horizon, p=rng.dirichlet(np.full(d, 0.5))) for _ in range(2))
    return np.where(np.arange(horizon) < horizon // 3, first, second)


def run_published_benchmark(game, learner, balanced, repeats=1):
    """Return [repeats × 96]: the sum of the true gaps in the runs of Heuillet's benchmark."""
    rng = np.random.RandomState(1)
    if balanced:
        probabilities = [rng.uniform(0.4, 0.6) for _ in range(96)]
    else:
        probabilities = [rng.uniform(0, 0.2) if rng.random() < 0.5 else rng.uniform(0.8, 1) for _ in range(96)]
    distributions = np.array([[p, 1 - p] for p in probabilities])
    outcomes = [np.random.RandomState(j).choice(2, p=nu, size=20_000) for j, nu in enumerate(distributions)]
    environment = pm.Replay(np.tile(np.uint8(outcomes), (repeats, 1)))
    counts = pm.simulate(game, learner, environment, 20_000, 96 * repeats, checkpoints=1).action_counts
    losses = np.tile(distributions @ game.loss.T, (repeats, 1))
    return (counts * (losses - losses.min(axis=1, keepdims=True))).sum(axis=1)


def is_optimal_somewhere(loss, best, constraints):
    """Return whether all actions in `best` are optimal at some ν with constraints·ν > 0."""
    d = loss.shape[1]
    rows = [[*(loss[a] - other), 0] for a in best for other in loss] + [[*-row, 1] for row in constraints]
    bounds = [(0, 1)] * d + [(None, 1)]
    found = linprog([0] * d + [-1], rows, np.zeros(len(rows)), [[1] * d + [0]], [1], bounds)
    return found.success and found.x[-1] > 1e-7


class ReferenceComparisons:
    """CBP's observer vectors by least squares, and its candidates by linear programs."""

    def __init__(self, game):
        analysis = self.analysis = pm.analyze(game)
        self.loss = game.loss / np.ptp(game.loss[analysis.pareto], axis=0).max()
        duplicates = {a for group in analysis.duplicates for a in group[1:]}
        self.pairs = [pair for pair in analysis.neighbors if not duplicates & set(pair)]
        signals = self.signals = [np.array([row == s for s in np.unique(row)], float) for row in game.signal]
        self.observers = {}
        self.v = {}
        self.find_plausible_regions = functools.cache(self.find_plausible_regions)
        for pair in self.pairs:
            is_nonlocal = pair in analysis.not_locally_observable
            self.observers[pair] = range(game.n_actions) if is_nonlocal else analysis.neighborhoods[pair]
            useful = [a for a in self.observers[pair] if len(signals[a]) > 1]
            difference = self.loss[pair[0]] - self.loss[pair[1]]
            flat = np.linalg.lstsq(np.vstack([signals[a] for a in useful]).T, difference)[0]
            self.v[pair] = dict(zip(useful, np.split(flat, np.cumsum([len(signals[a]) for a in useful])), strict=False))

    def find_plausible_regions(self, signs):
        loss = self.loss
        pairs = self.pairs
        constraints = [s * (loss[a] - loss[b]) for s, (a, b) in zip(signs, pairs, strict=True) if s]
        cells = [a for a in self.analysis.pareto if is_optimal_somewhere(loss, [a], constraints)]
        return cells, [
            pair for pair in pairs if set(pair) <= set(cells) and is_optimal_somewhere(loss, pair, constraints)
        ]

    def find_candidates(self, signs, rare):
        """Return the candidate set, and whether D was empty."""
        found = self.find_plausible_regions(tuple(signs))
        cells, faces = found if found[0] else (self.analysis.pareto, self.pairs)
        others = ({*self.analysis.neighborhoods[f], *(a for a in self.observers[f] if rare[a])} for f in faces)
        return set(cells).union(*others), not found[0]
