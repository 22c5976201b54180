"""The names that figures and tables show."""

import itertools

import numpy as np
import pytest
from paths import DATA
from result_fixtures import make_result

import pmjax as pm
from pmjax.environments import ENVIRONMENTS
from pmjax.learners import LEARNERS
from pmjax.results.cases import ROLES
from pmjax.results.display_names import format_display_names, get_paper_name
from pmjax.results.joining import collect_cases
from pmjax.sweeps.study import Study

PRICING = pm.games.dynamic_pricing(5)
PRICING_DISTRIBUTION = [0.21, 0.29, 0.3, 0.1, 0.1]


def format_names(results, role):
    return [x.format_component(role) for x in format_display_names(collect_cases(results))]


def test_learner_has_paper_name_and_rounded_constants():
    learners = pm.TsallisINF(), pm.PMDMED(), pm.BPMTS(), pm.NeighborhoodWatch2(), pm.BOBWGlobal(c1=31.33347017)
    results = list(map(make_result, learners))
    names = ["Tsallis-INF", "PM-DMED", "BPM-TS", "NeighbourhoodWatch2", "BOBW-global (c1=31.3)"]
    assert format_names(results, "learner") == format_names(pm.to_dataset(results), "learner") == names
    assert [name for name in LEARNERS if get_paper_name("learner", name) == name] == []
    assert [name for name in ENVIRONMENTS if get_paper_name("environment", name) == name] == []
    close = [make_result(pm.BOBWGlobal(c1=x)) for x in (31.331, 31.334)]
    assert format_names(close, "learner") == ["BOBW-global (c1=31.331)", "BOBW-global (c1=31.334)"]


def test_environment_shows_only_distinguishing_fields():
    results = [make_result(), make_result(game=PRICING, environment=pm.Stochastic(PRICING_DISTRIBUTION))]
    assert format_names(results, "environment") == ["Stochastic"] * 2
    assert format_names(results, "game") == ["Apple tasting", "Dynamic pricing"]
    results += [
        make_result(environment=pm.Stochastic([1 / 3, 2 / 3])),
        make_result(game=PRICING, environment=pm.Stochastic(PRICING_DISTRIBUTION[::-1])),
    ]
    details = [name.removeprefix("Stochastic ") for name in format_names(results, "environment")]
    assert details == ["([0.4, 0.6])", "(#1)", "([0.333, 0.667])", "(#2)"]
    corrupted = [make_result(environment=pm.Corrupted([x, 1 - x], 1000 * x)) for x in (0.1, 0.4)]
    assert format_names(corrupted, "environment") == ["Corrupted (budget=100)", "Corrupted (budget=400)"]


def test_released_sweep_shows_grid_parameters():
    grid = [f"BOBW-global (c1={c1}, c2={c2})" for c1 in (1, 4) for c2 in (0.1, "theory")]
    assert format_names(pm.load_results(DATA / "sweep-v1"), "learner") == ["Uniform", *grid]


def test_different_cases_have_different_display_names():
    games = [pm.Game([[0, x], [1, 0]], [[0, 0], [0, 1]], name=name) for x in (1, 2) for name in ("", "a (b=1)")]
    environments = [pm.Replay([x] * 50) for x in (0, 1)] + [
        pm.Corrupted([0.4, 0.6], 5, attack=x) for x in ("early", "spread")
    ]
    environments += [pm.Adaptive(lambda *_: 0), pm.Adaptive(lambda *_: 1), pm.Stochastic(pm.per_run([[0.5, 0.5]] * 6))]
    learners = [pm.BOBWGlobal(c2=x) for x in (0.3, 0.5, 0.5 + 1e-13, pm.per_run([1] * 6), pm.per_run([2] * 6))]
    combinations = list(itertools.product(learners, games, environments, (0, 1)))
    rng = np.random.default_rng(0)
    for size in 3, 10, 30, 100:
        results = [make_result(*combinations[i]) for i in rng.choice(len(combinations), size, replace=False)]
        for view in results, [pm.to_dataset(results[::2]), *results[1::2]]:
            assert (
                len({tuple(map(x.format_component, ROLES)) for x in format_display_names(collect_cases(view))}) == size
            )


@pytest.mark.parametrize("second, number", [("label_efficient", ["", ""]), ("apple_tasting", [" #1", " #2"])])
def test_label_is_scoped_by_game(second, number):
    experiments = [
        {
            "game": game,
            "learner": {"name": "bobw_global", "c2": x, "label": "Tuned"},
            "environment": {"name": "stochastic", "distribution": [x, 1 - x], "label": "Stochastic"},
        }
        for game, x in (("apple_tasting", 0.2), (second, 0.4))
    ]
    cases = [spec for spec, _ in Study({"horizon": 9, "seeds": 2, "experiment": experiments}).cases]
    assert [case.coordinates["environment"] for case in cases] == ["Stochastic" + x for x in number]
    assert [case.coordinates["learner"] for case in cases] == ["Tuned"] * 2


def test_network_weights_are_not_shown_in_names():
    class Network(pm.Stochastic):
        layers: dict = None

    environments = [Network([0.4, 0.6], layers={"w": np.full((9, 9), x / 3)}) for x in (1, 2)]
    results = [make_result(environment=environment) for environment in environments]
    assert format_names(results, "environment") == ["network (#1)", "network (#2)"]
    assert max(map(len, repr(results[0]).splitlines())) < 150
