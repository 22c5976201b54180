"""Files written by release 0.2.0 (commit 2397d27) open in the current version."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from paths import DATA

import pmjax as pm

RELEASE_DIRECTORY = DATA / "release-0.2.0"
EXPECTED_ROUNDS = json.loads((RELEASE_DIRECTORY / "agents" / "expected.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED_ROUNDS)
def test_saved_agent_continues_with_released_probabilities(name):
    agent = pm.Agent.load(RELEASE_DIRECTORY / "agents" / f"{name}.agent")
    assert agent.rounds == 200
    for expected in EXPECTED_ROUNDS[name]:
        assert agent.act(expected["context"]) == expected["action"]
        np.testing.assert_allclose(agent.probabilities, expected["probabilities"], atol=1e-3)
        agent.observe(expected["feedback"])


@pytest.mark.parametrize(
    "results_name, summary_name", [("results.nc", "results-summary.csv"), ("sweep", "sweep/summary.csv")]
)
def test_load_results_gives_released_summary(tmp_path, results_name, summary_name):
    directory = shutil.copytree(RELEASE_DIRECTORY, tmp_path / "release")
    actual = pm.summary(pm.load_results(directory / results_name))
    expected = pd.read_csv(directory / summary_name)
    for column in "learner", "environment", "game":
        assert list(actual[column]) == list(expected[column])
    for column in "mean", "stderr", "worst":
        np.testing.assert_allclose(actual[column], expected[column], rtol=1e-9)
