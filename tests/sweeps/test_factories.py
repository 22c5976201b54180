"""Environments that are nested in a study's entries."""

import pytest

import pmjax as pm
from pmjax.sweeps.factories import make_environment, resolve_arguments

GAME = pm.games.apple_tasting()


def test_make_environment_builds_nested_tables(tmp_path):
    (tmp_path / "log.csv").write_text("outcome\ngood\nrotten\n")
    phases = [{"name": "replay", "file": "log.csv"}, ["1/4", "3/4"]]
    arguments = {"budget": 5, "distribution": {"name": "switching", "distributions": phases, "lengths": 1}}
    actual = make_environment("corrupted", resolve_arguments(arguments, GAME, tmp_path), GAME, tmp_path)
    expected = pm.Corrupted(pm.Switching([pm.Replay([1, 0]), pm.Stochastic([0.25, 0.75])], 1), 5)
    assert actual.to_dict() == expected.to_dict()


def test_resolve_arguments_requires_name_of_nested_environment():
    with pytest.raises(ValueError, match="needs a 'name'"):
        resolve_arguments({"distribution": {"weights": [1, 2]}}, GAME)
