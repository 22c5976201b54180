"""Results with random numbers, for tests that need no simulation."""

import dataclasses
import json

import numpy as np

import pmjax as pm
from pmjax.results.joining import collect_cases
from pmjax.results.layout import build_dataset
from pmjax.results.serialization import decode_specs, encode_specs

APPLES = pm.games.apple_tasting()
ENVIRONMENT = pm.Stochastic([0.4, 0.6])
UNIFORM = pm.Uniform()
RNG = np.random.default_rng(0)


def make_result(learner=UNIFORM, game=APPLES, environment=ENVIRONMENT, seed=0, seeds=6, rounds=(1, 10, 50)):
    """Return a Result with random numbers, without compiling anything."""
    regret = RNG.exponential(size=(seeds, len(rounds))).cumsum(axis=1)
    p = RNG.dirichlet(np.ones(game.n_actions), regret.shape)
    counts = RNG.multinomial(rounds[-1], p[:, 0]).astype(np.int32)
    totals = {"inexact_rounds": np.arange(seeds)}
    return pm.Result(game, learner, environment, seed, np.array(rounds), regret, counts, {"p": p}, totals, {}, "lanes")


def make_indexed_game(index, unit=1.0, offset=0.0):
    """Return a 2×2 game whose largest gap is `unit * (1 + index)`."""
    loss = unit * np.array([[0, 1.0 + index], [0.5, 0]]) + offset
    return pm.Game(loss, [[0, 0], [0, 1]], name=f"game {index}")


def make_result_with_regret(final_regret, learner, game, environment=ENVIRONMENT, horizon=50):
    """Return a Result whose regret is `final_regret` [seeds] at `horizon`, and a tenth of that in round 1."""
    result = make_result(learner, game, environment, seeds=len(final_regret), rounds=(1, horizon))
    return dataclasses.replace(result, regret=np.outer(final_regret, [0.1, 1]))


def make_sweep_dataset(results, *coordinates):
    """Return the Dataset of a sweep whose cases have these labels and grid points, in the format of release 0.2."""
    cases = collect_cases(results)
    document = encode_specs([case.spec for case in cases], {})
    for entry, overrides in zip(document["cases"], coordinates, strict=True):
        entry["coordinates"] = entry["coordinates"] | overrides
        del entry["components"]
    specs = decode_specs(json.dumps(document), "{}")
    return build_dataset([case._replace(spec=spec) for case, spec in zip(cases, specs, strict=True)])
