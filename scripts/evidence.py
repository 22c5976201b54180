"""Print the tables of docs/evidence.md and docs/paper.md that are derived from several simulations.

    python scripts/evidence.py panel
    python scripts/evidence.py growth

`panel` runs docs/studies/panel.toml into out/panel, and resumes if it is interrupted.
"""

import argparse
from pathlib import Path

import numpy as np
import scipy.stats
from markdown_table import print_table

import pmjax as pm

ROOT = Path(__file__).parents[1]

STOCHASTIC_LEARNERS = ["cbp", "rand_cbp", "tspm", "bpmts", "pmdmed"]

HORIZON = 100_000
RUN_COUNT = 128
GAP = 0.4
GROWTH_CASES = [
    (pm.games.apple_tasting(), pm.BOBWLocal()),
    (pm.games.label_efficient(), pm.BOBWGlobal()),
    (pm.games.apple_tasting(), pm.BOBW()),
    (pm.games.label_efficient(), pm.BOBW()),
]
GROWTH_ROUNDS = np.geomspace(HORIZON / 10, 10 * HORIZON, 11).round().astype(int)
GROWTH_HORIZONS = [1000, 3000, 10_000, 30_000, HORIZON]
GROWTH_BUDGETS = [300, 1000, 3000, 10_000]
GROWTH_GAPS = np.array([0.8, 0.4, 0.2, 0.1])


def print_panel_tables(summary):
    """Print each learner's maximum mean regret over the regimes, and BOBW's stochastic regret ratios."""
    games = list(summary.game.unique())
    means = summary.pivot(index=["game", "environment"], columns="learner", values="mean")
    maxima = means.groupby("game").max().loc[games]
    rows = [[learner, *maxima[learner].round().fillna("")] for learner in summary.learner.unique()]
    print_table("Maximum mean regret over the regimes", ["learner", *games], rows)

    stochastic = means.xs("stochastic", level="environment").loc[games]
    baselines = stochastic[STOCHASTIC_LEARNERS]
    ratios = stochastic.bobw / baselines.min(axis=1)
    rows = list(zip(games, baselines.idxmin(axis=1), ratios, strict=True))
    rows.append(["geometric mean", "", scipy.stats.gmean(ratios)])
    print_table("Stochastic regret", ["game", "best stochastic learner", "ratio of BOBW to it"], rows)


def measure_panel():
    results = pm.sweep(ROOT / "docs/studies/panel.toml", "out/panel")
    print_panel_tables(pm.summary(results))


def make_gap_distribution(gap):
    """Return the distribution under which the two Pareto actions of a game in `GROWTH_CASES` differ by `gap`."""
    return [(1 - gap) / 2, (1 + gap) / 2]


def simulate_final_regret(game, learner, environment, horizon):
    """Return each run's regret at `horizon`, [RUN_COUNT]."""
    return pm.simulate(game, learner, environment, horizon, RUN_COUNT, checkpoints=1).regret[:, -1]


def fit_log_horizon_exponent(game, learner):
    """Return the exponent of log T in the regret at a fixed gap."""
    environment = pm.Stochastic(make_gap_distribution(GAP))
    result = pm.simulate(game, learner, environment, GROWTH_ROUNDS[-1], RUN_COUNT, checkpoints=GROWTH_ROUNDS)
    return pm.fit_growth(result.regret, GROWTH_ROUNDS, logarithmic=True)


def fit_horizon_exponent(game, learner):
    """Return the exponent of T in the maximum regret over four gaps that shrink at the minimax rate."""
    gap_exponent = {"local": -1 / 2, "global": -1 / 3}[pm.analyze(game).game_class]
    regrets = []
    for horizon in GROWTH_HORIZONS:
        gaps = np.minimum(0.9, np.array([1, 2, 4, 8]) * horizon**gap_exponent)
        environments = [pm.Stochastic(make_gap_distribution(gap)) for gap in gaps]
        candidates = [simulate_final_regret(game, learner, environment, horizon) for environment in environments]
        regrets.append(max(candidates, key=np.mean))
    return pm.fit_growth(np.transpose(regrets), GROWTH_HORIZONS)


def fit_gap_exponent(game, learner):
    """Return the exponent of 1/Δ in the stochastic regret."""
    environments = [pm.Stochastic(make_gap_distribution(gap)) for gap in GROWTH_GAPS]
    regrets = [simulate_final_regret(game, learner, environment, HORIZON) for environment in environments]
    return pm.fit_growth(np.transpose(regrets), 1 / GROWTH_GAPS)


def fit_corruption_exponent(game, learner):
    """Return the exponent of C in the regret that corruption adds, or a note if that regret is not significant.

    The gap is 0 for the first 2 C/GAP rounds, which changes C outcomes in expectation.
    """
    clean_distribution = make_gap_distribution(GAP)
    clean_regret = simulate_final_regret(game, learner, pm.Switching([clean_distribution] * 2, HORIZON), HORIZON)
    added_regrets = []
    for budget in GROWTH_BUDGETS:
        lengths = [round(2 * budget / GAP), HORIZON]
        environment = pm.Switching([make_gap_distribution(0), clean_distribution], lengths)
        added_regrets.append(simulate_final_regret(game, learner, environment, HORIZON) - clean_regret)
    try:
        return pm.fit_growth(np.transpose(added_regrets), GROWTH_BUDGETS)
    except pm.InputError:
        return "not significant"


def measure_growth():
    fits = {
        "log T": fit_log_horizon_exponent,
        "1/Δ": fit_gap_exponent,
        "C": fit_corruption_exponent,
        "T": fit_horizon_exponent,
    }
    rows = []
    for game, learner in GROWTH_CASES:
        exponents = [str(fit_exponent(game, learner)) for fit_exponent in fits.values()]
        rows.append([type(learner).__name__, pm.analyze(game).game_class, *exponents])
    print_table("Fitted exponents, with 95% intervals", ["learner", "game", *fits], rows)


MEASUREMENTS = {"panel": measure_panel, "growth": measure_growth}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=MEASUREMENTS)
    MEASUREMENTS[parser.parse_args().measurement]()


if __name__ == "__main__":
    main()
