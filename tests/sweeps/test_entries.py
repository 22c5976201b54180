"""User-defined code and per-run values in studies."""

import pickle
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest

import pmjax as pm
from pmjax.sweeps.entries import expand_entry

GAME = pm.games.apple_tasting()
ROWS = [[0.1, 0.9], [0.25, 0.75], [1.0, 0.0]]
COIN = """
import jax.numpy as jnp
import pmjax as pm

class Coin(pm.Learner):
    heads: float = 0.5

    def probabilities(self, data, state, now):
        return jnp.array([self.heads, 1 - self.heads])

class Unfinished(pm.Learner):
    pass

def fair():
    return Coin()

loaded = Coin(heads=0.9)
"""
STUDY = """
horizon = 20
seeds = 3
block = 2

[[experiment]]
game = "apple_tasting"
learner = { name = "mine:Coin", grid = { heads = [0, 1] } }
environment = { name = "stochastic", distribution = { per_run = "rows.csv" } }
"""


@pytest.fixture
def study_directory(tmp_path, monkeypatch):
    """The study's directory, which is not the working directory."""
    monkeypatch.chdir(tmp_path)
    study_directory = tmp_path / "study"
    study_directory.mkdir()
    (study_directory / "mine.py").write_text(COIN)
    return study_directory


def make_component(role, entry, base):
    return expand_entry(role, entry, f"{role} 1", base, GAME if role == "environment" else None)[0].component


def test_sweep_runs_user_module_with_per_run_values(study_directory):
    (study_directory / "study.toml").write_text(STUDY)
    (study_directory / "rows.csv").write_text("good,rotten\n0.9,0.1\n3/4,1/4\n0,1\n")
    results = pm.sweep(study_directory / "study.toml", "out", progress=False)
    losses = GAME.loss @ np.transpose(ROWS)
    for heads in 0, 1:
        case = results.sel(heads=heads).squeeze()
        np.testing.assert_allclose(case.regret.sel(round=20), 20 * (losses[1 - heads] - losses.min(axis=0)), atol=1e-4)
        np.testing.assert_allclose(case.per_run_distribution, ROWS)
    (study_directory / "study.toml").write_text(STUDY.replace("seeds = 3", "seeds = 4"))
    with pytest.raises(
        ValueError, match="study.toml: experiment 1, .*environment 1: .*3 per_run values, but seeds is 4"
    ):
        pm.plan_sweep(study_directory / "study.toml")


def test_entry_resolves_modules_classes_and_functions(study_directory):
    Path("lab").mkdir()
    Path("lab/coins.py").write_text("from mine import Coin as Penny")
    coin = make_component("learner", "mine:Coin", study_directory)
    assert (
        make_component("learner", "mine:fair", study_directory)
        == make_component("learner", "lab.coins:Penny", study_directory)
        == coin
    )
    assert make_component("learner", "mine:loaded", study_directory) == make_component(
        "learner", {"name": "mine.py:Coin", "heads": "9/10"}, study_directory
    )
    assert make_component("learner", {"name": "pmjax:BOBWGlobal", "c2": 0.5}, study_directory) == pm.BOBWGlobal(c2=0.5)


def test_entry_reloads_edited_module(study_directory):
    assert make_component("learner", "mine:Coin", study_directory).heads == 0.5
    (study_directory / "mine.py").write_text(COIN.replace("0.5", "0.6"))
    Path("mine.py").write_text(COIN.replace("0.5", "0.7"))
    assert [make_component("learner", "mine:Coin", base).heads for base in (study_directory, Path())] == [0.6, 0.7]


def test_entry_calls_user_game_factory(study_directory):
    (study_directory / "tables.py").write_text(
        "import pmjax as pm\ndef toll(fee): return pm.Game([[fee, 0], [0, 1]], [[0, 1]] * 2)"
    )
    points = expand_entry("game", {"name": "tables:toll", "grid": {"fee": [2, 3]}}, "game 1", study_directory)
    assert [(x.spec.parameters, x.component.loss[0, 0]) for x in points] == [({"fee": 2}, 2), ({"fee": 3}, 3)]
    with pytest.raises(ValueError, match="game 1: .*in place of the game"):
        make_component("game", "mine:fair", study_directory)


def test_user_code_is_pickled_by_value(study_directory):
    serialized = cloudpickle.dumps(make_component("learner", "mine:loaded", study_directory))
    (study_directory / "mine.py").unlink()
    assert "mine" not in sys.modules and pickle.loads(serialized).heads == 0.9


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.deep:Coin", "no module 'absent.deep' in .*study"),
        ("mine:Con", "mine.py has no 'Con'. Did you mean 'Coin'"),
        ("mine:Unfinished", "lacks the method"),
        ("pmjax:Stochastic", "in place of the learner"),
        ("needy:Coin", "needy.py, line 2: ModuleNotFoundError: No module named 'absent'"),
        ("broken:Coin", r"SyntaxError: .*broken.py, line 1"),
        ("random:Coin", "random.py has the name of another module"),
        ("lab/mine:Coin", "package.module:Class"),
    ],
)
def test_entry_reports_errors_in_user_code(study_directory, name, message):
    for file, code in ("needy", "\nimport absent"), ("broken", "class Coin("), ("random", COIN):
        (study_directory / f"{file}.py").write_text(code)
    with pytest.raises(ValueError, match=f"learner 1: .*{message}"):
        make_component("learner", name, study_directory)


def test_entry_reads_per_run_values_in_every_form(study_directory):
    np.save(study_directory / "rows.npy", ROWS)
    np.savetxt(study_directory / "rows.txt", ROWS)
    pd.DataFrame(ROWS).to_csv(study_directory / "rows.csv")
    pd.DataFrame(ROWS).to_excel(study_directory / "rows.xlsx")
    forms = [{"per_run": x} for x in (ROWS, np.array(ROWS), "rows.npy", "rows.txt", "rows.csv", "rows.xlsx")]
    for form in *forms, pm.per_run(ROWS):
        assert (
            make_component(
                "environment", {"name": "stochastic", "distribution": form}, study_directory
            ).distribution.values.tolist()
            == ROWS
        )
    for content in "c2\n0.1\n1/2\n", "0.1,0.5", ",0\n0,0.1\n1,0.5\n":
        (study_directory / "c2.csv").write_text(content)
        for name in "bobw_global", pm.BOBWGlobal, pm.BOBWGlobal():
            assert make_component(
                "learner", {"name": name, "c2": {"per_run": "c2.csv"}}, study_directory
            ).c2.values.tolist() == [0.1, 0.5]


@pytest.mark.parametrize(
    ("role", "entry", "message"),
    [
        ("environment", {"name": "switching", "distributions": ROWS, "lengths": {"per_run": [1, 2]}}, "is static"),
        ("environment", {"name": "stochastic", "distribution": {"per_run": [[1, 0], [1, 1]]}}, "run 1 .*sums to 2"),
        ("game", {"name": "bandit", "k": {"per_run": [2, 3]}}, "k cannot be per_run"),
        ("learner", {"name": "bobw_global", "c2": {"per_run": 1}}, "c2: .*one value for each run"),
        ("learner", {"name": "bobw_global", "c2": {"per_run": "absent.csv"}}, "absent.csv: cannot be read"),
        ("learner", {"name": "bobw_global", "c2": {"perrun": [1]}}, "per_run = "),
    ],
)
def test_entry_reports_invalid_per_run_values(study_directory, role, entry, message):
    with pytest.raises(ValueError, match=f"{role} 1: .*{message}"):
        make_component(role, entry, study_directory)
