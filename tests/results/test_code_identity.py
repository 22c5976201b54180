"""Components that differ only in their code are distinguished, in memory and in files. Equal ones are joined."""

import functools
import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from paths import ROOT
from result_fixtures import APPLES, ENVIRONMENT, UNIFORM, make_result

import pmjax as pm
from pmjax.results.code_identity import compute_source_digest

SCRIPT = """
import argparse, sys
import jax.numpy as jnp
import pmjax as pm

options = argparse.Namespace(path=sys.argv[1], probability=0.25)
adversary = pm.Adaptive(lambda p, t: jnp.array([options.probability, 1 - options.probability]))

def save_result(learner):
    pm.simulate(pm.games.apple_tasting(), learner, adversary, 20, 4, progress=False).save(options.path)
"""


def run_simulation(learner=UNIFORM, environment=ENVIRONMENT, seed=0):
    return pm.simulate(APPLES, learner, environment, 20, 4, seed, progress=False)


def save_and_load(results, directory):
    for index, result in enumerate(results):
        result.save(directory / f"{index}.nc")
    return [pm.load_results(directory / f"{index}.nc") for index in range(len(results))]


@pytest.mark.slow
def test_adversaries_that_differ_in_a_mutated_object_get_separate_columns(tmp_path):
    options = types.SimpleNamespace()
    adversary = pm.Adaptive(lambda p, t: jnp.array([options.probability, 1 - options.probability]))
    results = []
    for probability, learner in (0.25, UNIFORM), (0.5, pm.BOBWGlobal()), (0.25, pm.BOBWGlobal()):
        options.probability = probability
        results.append(run_simulation(learner, adversary))
    for view in results, save_and_load(results, tmp_path):
        assert pm.summary(view)["environment"].tolist() == ["adaptive #1", "adaptive #2", "adaptive #1"]
        assert len(pm.table(view).columns) == 2
        with pytest.raises(ValueError, match="No other learner"):
            pm.compare(view[:2], "uniform")
    options.probability = 0.5
    with pytest.raises(ValueError, match="differ in their environment"):
        pm.summary(xr.concat([results[0].to_dataset(), run_simulation(UNIFORM, adversary, 1).to_dataset()], "seed"))


def test_learners_that_differ_in_setup_get_separate_rows(tmp_path):
    options = types.SimpleNamespace()

    class Fixed(pm.Learner):
        def setup(self, game, horizon):
            return np.array([options.probability, 1 - options.probability])

        def probabilities(self, data, state, now):
            return data

    results = []
    for probability, distribution in (0.3, [0.4, 0.6]), (0.6, [0.5, 0.5]), (0.3 + 1e-15, [0.5, 0.5]):
        options.probability = probability
        results.append(run_simulation(Fixed(), pm.Stochastic(distribution)))
    assert pm.summary(save_and_load(results, tmp_path))["learner"].tolist() == ["fixed #1", "fixed #2", "fixed #1"]


@pytest.mark.slow
def test_equal_adversaries_from_two_processes_are_paired(tmp_path):
    (tmp_path / "experiment.py").write_text(SCRIPT)
    command = [sys.executable, "-c", "from experiment import *; save_result(pm.Uniform())", "other.nc"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    namespace = {"__name__": "notebook"}
    exec(SCRIPT.replace("sys.argv[1]", repr(str(tmp_path / "local.nc"))), namespace)
    namespace["save_result"](pm.BOBWGlobal())
    comparison = pm.compare([pm.load_results(tmp_path / name) for name in ("other.nc", "local.nc")], "uniform")
    assert comparison[["environment", "paired"]].values.tolist() == [["adaptive", True]]


def define_function(source, **global_values):
    return eval(source, {"__name__": "user_module", **global_values})


@pytest.mark.parametrize(
    "make_strategy",
    [
        lambda x: lambda p, t: x,
        lambda x: lambda p, t, default=x: default,
        lambda x: define_function(f"lambda p, t: p + {x}"),
        lambda x: define_function("lambda p, t: helper()", helper=define_function("lambda: RATE", RATE=x)),
        lambda x: define_function("lambda p, t: TABLE", TABLE={"weights": np.arange(5000) * (np.arange(5000) != x)}),
        lambda x: define_function("lambda p, t: options.rate", options=types.SimpleNamespace(rate=x, id=object())),
        lambda x: functools.partial(define_function("lambda rate, p, t: rate"), x),
        lambda x: jax.jit(define_function("lambda p, t: WEIGHTS", WEIGHTS=jnp.full(2, x))),
    ],
)
def test_source_digests_are_equal_only_for_equal_strategies(make_strategy):
    adversaries = [pm.Adaptive(make_strategy(x)) for x in (100, 200, 100)]
    digests = list(map(compute_source_digest, adversaries))
    assert digests[0] == digests[2] != digests[1]
    games = APPLES, pm.games.dynamic_pricing(2), pm.games.dynamic_pricing(3)
    datasets = [make_result(game=game, environment=x).to_dataset() for game, x in zip(games, adversaries, strict=True)]
    names = pm.summary(datasets)["environment"]
    assert names[0] == names[2] != names[1]


def test_source_digest_ignores_globals_that_are_not_read():
    strategies = [define_function("lambda p, now: DataFrame and now.t", t=t, DataFrame=pd.DataFrame) for t in (1, 2)]
    assert len({compute_source_digest(pm.Adaptive(strategy)) for strategy in strategies}) == 1


def test_built_in_components_have_no_source_digest():
    assert compute_source_digest(pm.Adaptive()) is compute_source_digest(pm.BOBW()) is None


def test_replays_that_differ_only_in_having_contexts_are_distinguished():
    outcomes = [0, 1] * 25
    datasets = [
        make_result(environment=pm.Replay(outcomes, contexts)).to_dataset() for contexts in (None, np.arange(50.0))
    ]
    assert len(pm.table(datasets).columns) == 2
