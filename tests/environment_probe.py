"""A learner that reveals what an environment samples, and regret computed in NumPy."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import pmjax as pm

LOSS = 3 * pm.games.dynamic_pricing(3).loss + 1
FULL_INFORMATION_GAME = pm.Game(LOSS, [[0, 1, 2]] * 3)
DISTRIBUTION = np.array([0.5, 0.3, 0.2])
POLICY = np.array([0.2, 0.5, 0.3])


class ProbeLearner(pm.Learner):
    """Plays `POLICY`, and reports the previous round's action and outcome, and the current context."""

    def init(self, data):
        return jnp.zeros(2, int)

    def decide(self, data, state, now):
        report = {"previous": state, "features": jnp.zeros(1) if now.context is None else now.context}
        return pm.Decision(jnp.asarray(POLICY), state, report)

    def update(self, data, state, observation):
        return jnp.stack([observation.action, observation.symbol])


class ProbeRuns(NamedTuple):
    """Each array is [seeds, horizon - 1, ...], since the last round's action and outcome are not reported."""

    result: pm.Result
    actions: np.ndarray
    outcomes: np.ndarray
    contexts: np.ndarray
    regret: np.ndarray


def run_probe(environment, horizon=201, seeds=512):
    record = ["previous", "features", "realized_regret", "clean_regret"]
    checkpoints = range(1, horizon)
    game = FULL_INFORMATION_GAME
    result = pm.simulate(game, ProbeLearner(), environment, horizon, seeds, checkpoints=checkpoints, record=record)
    previous = result.previous[:, 1:]
    return ProbeRuns(result, previous[..., 0], previous[..., 1], result.features[:, :-1], result.regret[:, :-1])


def compute_regret(actions, distributions, groups=0):
    """Return the regret [seeds, rounds] against the best action of each group of rounds."""
    losses = np.broadcast_to(distributions @ LOSS.T, (*actions.shape, 3))
    groups = np.broadcast_to(groups, actions.shape)
    learner_loss = np.take_along_axis(losses, actions[..., None], 2)[..., 0].cumsum(1)
    return learner_loss - sum((losses * (groups == group)[..., None]).cumsum(1).min(2) for group in np.unique(groups))
