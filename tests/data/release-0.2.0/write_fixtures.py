"""Write the files in this directory. Run it with pmjax at commit 2397d27, and with no later version.

`expected.json` has, for each saved agent, the inputs of the next rounds and the probabilities that the release gave.
"""

import json
from pathlib import Path

import numpy as np

import pmjax as pm
from pmjax.learners import LEARNERS

DIRECTORY = Path(__file__).parent
SAVED_ROUND_COUNT = 200
CONTINUED_ROUND_COUNT = 5


def make_cases():
    """Return {name: (game, learner, feature_count)}."""
    pricing = pm.games.easy_pricing(3)
    duel = pm.games.dueling_bandit(3, table=False)
    cases = {
        name: (pricing if cls.plays(pricing) else duel, cls(), 5 if cls.contextual else 0)
        for name, cls in LEARNERS.items()
    }
    return cases | {
        "bobw-arms": (pm.games.bandit(13), pm.BOBW(), 0),
        "bobw-arms-table": (pm.games.bandit(3), pm.BOBW(), 0),
        "bobw-least-squares": (pm.games.dynamic_pricing(12, 4), pm.BOBW(), 0),
        "bobw_global-linear": (pm.games.linear_bandit([[1, 0], [0, 1], [-0.6, 0.8]]), pm.BOBWGlobal(), 0),
        "ids-linear": (pm.games.linear_bandit([[1, 0], [0, 1], [-0.6, 0.8]]), pm.IDS(), 0),
        "ids-contexts": (pricing, pm.IDS(), 5),
        "cbp_side-heuillet": (pm.games.apple_tasting(), pm.CBPside.heuillet(), 5),
        "rand_cbp_side-heuillet": (pm.games.apple_tasting(), pm.RandCBPside.heuillet(), 5),
    }


def play_round(agent, feature_count, generator):
    context = (3 + 2 * generator.normal(size=feature_count)).tolist() or None
    action = agent.act(context)
    probabilities = agent.probabilities.tolist()
    if isinstance(agent.game, pm.Game):
        outcome = min(generator.integers(agent.game.n_outcomes, size=2))
        feedback = agent.game.feedback[action][outcome]
    else:
        coins = generator.random(agent.game.n_parameters) < np.linspace(0.2, 0.8, agent.game.n_parameters)
        feedback = (agent.game.observations[action] @ coins).tolist()
    agent.observe(feedback)
    return {"context": context, "action": action, "probabilities": probabilities, "feedback": feedback}


def write_agents():
    expected = {}
    for name, (game, learner, feature_count) in make_cases().items():
        generator = np.random.default_rng(0)
        agent = pm.Agent(game, learner, seed=1, horizon=1000)
        for _ in range(SAVED_ROUND_COUNT):
            play_round(agent, feature_count, generator)
        agent.save(DIRECTORY / "agents" / f"{name}.agent", overwrite=True)
        expected[name] = [play_round(agent, feature_count, generator) for _ in range(CONTINUED_ROUND_COUNT)]
    (DIRECTORY / "agents" / "expected.json").write_text(json.dumps(expected) + "\n")


def write_results():
    game = pm.games.dynamic_pricing(3)
    distribution = [0.5, 0.3, 0.2]
    environments = [
        pm.Stochastic(distribution),
        pm.Corrupted(distribution, budget=10),
        pm.Switching([distribution, distribution[::-1]], 20),
        pm.Stochastic(pm.per_run([distribution, distribution[::-1]] * 2)),
    ]
    results = [
        pm.simulate(game, learner, environment, 100, 4, checkpoints=[10, 50], record="p")
        for learner in (pm.BOBWGlobal(c2=0.5), pm.Uniform())
        for environment in environments
    ]
    pm.save_results(results, DIRECTORY / "results.nc", overwrite=True)
    pm.save_summary(results, DIRECTORY / "results-summary.csv", overwrite=True)
    pm.sweep(DIRECTORY / "study.toml", DIRECTORY / "sweep", overwrite=True)


if __name__ == "__main__":
    write_results()
    write_agents()
