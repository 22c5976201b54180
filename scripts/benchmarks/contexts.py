"""Benchmarks of the contextual learners beside a NumPy loop, and their regret on Heuillet's benchmark."""

import numpy as np
from instances import make_logistic_contexts
from markdown_table import print_table
from side_cases import make_published_log, run_published_benchmark

import pmjax as pm
from benchmarks.cases import DYNAMIC_PRICING
from benchmarks.timing import measure_seconds, time_simulation

APPLE_TASTING = pm.games.apple_tasting()
LABEL_EFFICIENT = pm.Game([[1, 1], [1, 0], [0, 1]], [[0, 1], [0, 0], [0, 0]])  # in Heuillet's order
DEFAULT_LEARNERS = pm.CBPside(), pm.RandCBPside(), pm.E2DPMSide()


def run_numpy_cbp_side(outcomes, contexts, ridge=0.05):
    """Return the regret of one run of `CBPside.heuillet()` on apple tasting, where only tasting needs a regression."""
    feature_count = contexts.shape[1]
    inverse_gram = ridge * np.eye(feature_count)
    moments = np.zeros(feature_count)
    regret = 0
    for t, (is_good, context) in enumerate(zip(outcomes.tolist(), np.float64(contexts), strict=True)):
        gain = inverse_gram @ context
        variance = context @ gain
        is_tasted = t == 1
        if t > 1:
            width = 2**1.5 * (np.sqrt((feature_count - 4) * np.log(t)) + 2 * ridge) * np.sqrt(variance)
            is_tasted = moments @ gain > -width
        if is_tasted:
            inverse_gram -= np.outer(gain, gain / (1 + variance))
            moments += (1 - 2 * is_good) * context
        regret += is_good == is_tasted
    return regret


def benchmark_learners():
    outcomes, contexts = make_published_log()
    first_run = outcomes[0, :-1], contexts[0, :-1]
    numpy_rate = 19_999 / measure_seconds(run_numpy_cbp_side, *first_run)
    print(f"\nThe NumPy loop plays {numpy_rate:,.0f} rounds a second.")
    print(f"Its regret in the published run 0 is {run_numpy_cbp_side(*first_run)}.")
    replay = pm.Replay(outcomes, contexts)
    cases = [
        ("apple tasting, replayed", APPLE_TASTING, replay, (pm.CBPside.heuillet(), *DEFAULT_LEARNERS)),
        ("apple tasting, drawn", APPLE_TASTING, make_logistic_contexts(2, 10), DEFAULT_LEARNERS),
        ("pricing 5×5, drawn", DYNAMIC_PRICING, make_logistic_contexts(5, 10), DEFAULT_LEARNERS),
    ]
    rows = []
    for name, game, environment, learners in cases:
        for learner in learners:
            rate, first_call_seconds = time_simulation(game, learner, environment, 20_000, 96)
            ratio = rate / numpy_rate if game is APPLE_TASTING else ""
            rows.append([name, repr(learner), rate / 1e6, ratio, first_call_seconds])
    header = ["game and contexts", "learner", "M rounds/s", "ratio to NumPy", "first call, s"]
    print_table("10 features, 96 seeds, 20,000 rounds", header, rows)


def benchmark_sizes():
    rows = []
    for feature_count in 1, 3, 12, 30, 100, 300:
        horizon = min(10_000, 10**7 // feature_count**2)
        timing = time_simulation(APPLE_TASTING, pm.CBPside(), make_logistic_contexts(2, feature_count), horizon, 96)
        nanoseconds = 1e9 / timing.rate
        rows.append([feature_count, nanoseconds, nanoseconds / (feature_count + 1) ** 2, timing.first_call_seconds])
    print_table("CBPside on apple tasting, 96 seeds", ["D", "ns a round", "ns / (D + 1)²", "first call, s"], rows)


def reproduce_published_regret():
    def make_row(learner):
        regrets = [run_published_benchmark(game, learner) for game in (APPLE_TASTING, LABEL_EFFICIENT)]
        return [f"`{learner!r}`", *(f"{regret.mean():.3f} ({regret.std(ddof=1):.3f})" for regret in regrets)]

    rows = [
        ["CBPside, published", "6109.521 (86.325)", ""],
        make_row(pm.CBPside.heuillet()),
        ["RandCBPside*, published", "1016.312 (82.151)", "2026.604 (70.161)"],
        *map(make_row, (pm.RandCBPside.heuillet(), *DEFAULT_LEARNERS)),
    ]
    header = ["", "apple tasting", "label efficient"]
    print_table("Heuillet's benchmark: mean regret (standard deviation)", header, rows)
