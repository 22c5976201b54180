"""Ranges, drawn distributions, horizons, presets and skipped cases in studies."""

import tomllib

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from result_fixtures import APPLES, ENVIRONMENT, make_result

import pmjax as pm
from pmjax.cli.arguments import parse_component
from pmjax.results.skipped import describe_skipped, read_skipped
from pmjax.sweeps.experiments import expand_experiments
from pmjax.sweeps.factories import make_learner
from pmjax.sweeps.study import Study

RANDOM_GAMES = """
horizon = [1_000, 10_000]
seeds = 32

[[experiment]]
game = { name = "sample_game", n_actions = 4, n_outcomes = 4, n_symbols = 3, grid = { seed = { range = 3 } } }
learners = ["bobw", "bobw_local", { name = "bobw_global", preset = "theory" }]
environment = { name = "stochastic", distribution = "uniform" }
skip_unsupported = true
"""
PER_GAME = {"draw": "per_game"}
PER_RUN = {"draw": "per_run"}
COST_GRID = {"name": "dynamic_pricing", "k": 2, "grid": {"cost": [1, 2, 3]}}


def make_study(game=APPLES, learner="uniform", environment=ENVIRONMENT, **options):
    experiment = {"game": game, "learner": learner, "environment": environment}
    return {"horizon": 200, "seeds": 12, "block": 8, "experiment": [experiment]} | options


def list_components(study, index):
    return [combination.points[index].component for combination in expand_experiments(study, None)]


def list_coordinates(study, name):
    return [spec.coordinates.get(name) for spec, _ in Study(study).cases]


def make_environments(environment, game=APPLES, **options):
    return list_components(make_study(game, environment=environment, **options), 2)


def test_expand_experiments_reads_random_games_at_each_horizon():
    combinations = expand_experiments(tomllib.loads(RANDOM_GAMES), None)
    actual = [(x.points[0].component, x.points[1].component, x.size.horizon) for x in combinations]
    learners = pm.BOBW(), pm.BOBWLocal(), pm.BOBWGlobal.theory()
    games = [pm.games.sample_game(4, 4, 3, seed=seed) for seed in range(3)]
    assert actual == [(game, learner, t) for game in games for learner in learners for t in (1000, 10_000)]


@pytest.mark.parametrize(("bounds", "expected"), [(2, [0, 1]), ([3, 5], [3, 4]), ([9, 2, -3], [9, 6, 3])])
def test_grid_range_follows_python_range(bounds, expected):
    environment = {"name": "corrupted", "distribution": [0.4, 0.6], "grid": {"budget": {"range": bounds}}}
    assert [x.budget for x in make_environments(environment)] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bobw_local:preset=theory", pm.BOBWLocal.theory()),
        ("bobw:preset=shannon,c=1/2", pm.BOBW.shannon().replace(c=0.5)),
        ("rand_cbp_side:preset=heuillet", pm.RandCBPside.heuillet()),
        ("ids:preset=theory,norm=3", pm.IDS.theory(norm=3)),
    ],
)
def test_preset_equals_class_method(text, expected):
    assert make_learner(*parse_component(text)) == expected


def test_draw_per_game_depends_only_on_game_and_draw_seed():
    environment = {"name": "stochastic", "distribution": PER_GAME}
    drawn = make_environments(environment, COST_GRID)
    assert len({tuple(x.distribution) for x in drawn}) == 3
    renamed = pm.Game(pm.games.dynamic_pricing(2, 2).loss, pm.games.dynamic_pricing(2, 2).feedback, name="other")
    assert make_environments(environment, renamed, seed=5, seeds=3, horizon=7) == drawn[1:2]
    assert make_environments({"name": "stochastic", "distribution": PER_GAME | {"seed": 1}}, renamed) != drawn[1:2]

    (corrupted,) = make_environments({"name": "corrupted", "distribution": PER_GAME, "budget": 3}, renamed)
    (switching,) = make_environments({"name": "switching", "distributions": [PER_GAME] * 2, "lengths": 3}, renamed)
    np.testing.assert_allclose([corrupted.distribution, switching.distributions[0]], [drawn[1].distribution] * 2)
    assert not np.allclose(*switching.distributions)


@pytest.mark.parametrize("concentration", [0.5, 1, 4])
def test_draw_per_run_is_dirichlet_and_extends_with_seeds(concentration):
    environment = {"name": "stochastic", "distribution": PER_RUN | {"concentration": concentration}}
    game = pm.games.dynamic_pricing(3)
    many, few = (make_environments(environment, game, seeds=n)[0].distribution.values for n in (2000, 5))
    assert scipy.stats.kstest(many[:, 0], scipy.stats.beta(concentration, 2 * concentration).cdf).pvalue > 0.01
    np.testing.assert_array_equal(many[:5], few)


@pytest.mark.slow
@pytest.mark.parametrize("second_phase", [PER_RUN, [0.3, 0.7]])
def test_sweep_plays_and_resumes_phases_drawn_per_run(tmp_path, second_phase):
    environment = {"name": "switching", "distributions": [PER_RUN, second_phase], "lengths": [200, 1]}
    study = make_study(environment=environment)
    results = pm.sweep(study, tmp_path, progress=False).isel(case=0)
    distributions = make_environments({"name": "stochastic", "distribution": PER_RUN})[0].distribution.values
    losses = distributions @ APPLES.loss.T
    gaps = losses - losses.min(axis=1, keepdims=True)
    np.testing.assert_allclose(results.regret[:, -1], (gaps * results.action_counts.values).sum(axis=1), atol=1e-3)
    assert pm.plan_sweep(study, tmp_path).units_left == 0


def test_game_dependent_environment_has_one_name():
    game = {"name": "dynamic_pricing", "grid": {"k": [2, 3]}}
    environments = [{"name": "stochastic", "distribution": x} for x in ("uniform", PER_GAME, PER_GAME | {"seed": 1})]
    names = [f"stochastic(distribution={x!r})" for x in ("uniform", "random(per_game)", "random(per_game, seed=1)")]
    assert list_coordinates(make_study(game, environment=environments), "environment") == names * 2
    assert list_coordinates(make_study(game, environment=environments[0]), "environment") == ["stochastic"] * 2
    grid = make_study(game, environment={"name": "stochastic", "grid": {"distribution": ["uniform", PER_GAME]}})
    assert list_coordinates(grid, "environment") == ["stochastic"] * 4
    assert list_coordinates(grid, "distribution") == ["uniform", "random(per_game)"] * 2


@pytest.mark.parametrize("is_nested", [True, False])
def test_delayed_environment_draws_same_distribution(is_nested):
    stochastic = {"name": "stochastic", "distribution": PER_GAME}
    outcomes = {"environment": stochastic} if is_nested else {"distribution": PER_GAME}
    delayed = {"name": "delayed", "grid": {"delay": [3]}} | outcomes
    expected = [pm.Delayed(environment, delay=3) for environment in make_environments(stochastic, COST_GRID)]
    assert make_environments(delayed, COST_GRID) == expected
    assert list_coordinates(make_study(COST_GRID, environment=delayed), "environment") == ["delayed"] * 3


def test_uniform_environment_joins_with_equal_numbers(tmp_path):
    study = make_study(COST_GRID, environment={"name": "stochastic", "distribution": "uniform"})
    results = pm.sweep(study, tmp_path, progress=False)
    others = [make_result(environment=pm.Stochastic([x, 1 - x])) for x in (0.5, 0.1)]
    names = ["stochastic(distribution='uniform')"] * 4 + ["stochastic(distribution=[0.1, 0.9])"]
    assert pm.summary([results, *others])["environment"].tolist() == names


def test_weights_are_abbreviated_in_environment_names():
    class Network(pm.Stochastic):
        weights: object = None

    generator = np.random.default_rng(0)
    layers = [generator.normal(size=(8, 8)) for _ in range(2)]
    weights = [*layers, {f"layer{i}": generator.normal(size=2) for i in range(20)}]
    results = [make_result(environment=Network([0.4, 0.6], x)) for x in weights]
    for view in results, [result.to_dataset() for result in results]:
        names = pm.summary(view)["environment"]
        assert names.nunique() == 3 and names.str.len().max() < 70


@pytest.mark.slow
def test_sweep_computes_only_added_horizon(tmp_path):
    options = {"checkpoints": [10, 150], "record": "realized_regret"}
    first = pm.sweep(make_study(**options), tmp_path, progress=False)
    study = make_study(horizon=[50, 200], **options)
    assert pm.plan_sweep(study, tmp_path).rounds_left == 12 * 50
    results = pm.sweep(study, tmp_path, progress=False)
    assert results["round"].values.tolist() == [10, 50, 150, 200]
    np.testing.assert_array_equal(pm.to_dataset(results.sel(horizon=200)).regret, first.regret)
    expected = pm.simulate(APPLES, pm.Uniform(), ENVIRONMENT, 50, 12, checkpoints=[10], progress=False)
    np.testing.assert_allclose(results.regret.sel(horizon=50, round=[10, 50]).squeeze(), expected.regret, rtol=1e-6)
    assert pm.summary(results)[["horizon", "round"]].values.tolist() == [[50, 50], [200, 200]]


def test_experiment_overrides_horizon():
    (experiment,) = make_study()["experiment"]
    study = make_study(experiment=[experiment, experiment | {"horizon": [200, 7]}])
    actual = [(spec.coordinates["horizon"], spec.experiments) for spec, _ in Study(study).cases]
    assert actual == [(200, [1, 2]), (7, [2])]
    del study["horizon"]
    with pytest.raises(ValueError, match="experiment 1: The key 'horizon' is missing"):
        Study(study)


def test_sweep_records_skipped_cases(tmp_path):
    class ThreeActions(pm.Uniform):
        def for_game(self, game):
            if game.n_actions != 3:
                raise ValueError("ThreeActions needs 3 actions.")
            return self

    study = make_study(learner=["uniform", "tsallis_inf", "cbp_side", ThreeActions], skip_unsupported=True)
    assert "Skipped 3 cases" in repr(pm.plan_sweep(study))
    results = pm.sweep(study, tmp_path, progress=False)
    assert results.learner.values.tolist() == ["uniform"]
    skipped = read_skipped(results)
    assert [case["learner"] for case in skipped] == ["tsallis_inf", "cbp_side", "three_actions"]
    assert "three_actions: 1 case, first at game=apple_tasting. ThreeActions needs" in describe_skipped(skipped)
    pm.save_results([results, results], tmp_path / "all.nc")
    assert read_skipped(pm.load_results(tmp_path / "all.nc")) == skipped
    assert pd.read_csv(tmp_path / "skipped.csv").to_dict("records") == skipped
    assert not read_skipped(pm.sweep(make_study(), tmp_path, progress=False))
    assert not (tmp_path / "skipped.csv").exists()


def make_draw_study(**table):
    return make_study(environment={"name": "stochastic", "distribution": table})


def make_range_study(**table):
    return make_study({"name": "sample_game", "grid": {"seed": table}})


@pytest.mark.parametrize(
    ("study", "message"),
    [
        (make_study(horizon=[]), "^horizon is .* distinct"),
        (make_study(horizon=[5, 5.0]), "^horizon is .* distinct"),
        (make_study(horizon=[5, 0]), "^horizon is 0"),
        (make_study(horizon=[5, 9], checkpoints=[10]), "horizon=9"),
        (make_range_study(rang=3), "Did you mean 'range'"),
        (make_range_study(range=0), "at least one value"),
        (make_range_study(range=1.5), "whole number"),
        (make_range_study(range=[0, 5, 0]), "step"),
        (make_range_study(range=10**12), "limit"),
        (make_draw_study(draw="game"), "Did you mean 'per_game'"),
        (make_draw_study(draw="per_run", sed=1), "Did you mean 'seed'"),
        (make_draw_study(draw="per_run", concentration=0), "concentration is 0"),
        (make_study(learner={"name": "bobw", "preset": "theory"}), "Unknown bobw preset 'theory'.*shannon"),
        (make_study(skip_unsupported="yes"), "skip_unsupported"),
        (make_study(learner="tsallis_inf"), "learner 1, environment 1: TsallisINF"),
        (make_study(learner="tsallis_inf", skip_unsupported=True), "No case remains"),
        (make_study(environment=pm.Bernoulli([0.4, 0.6]), skip_unsupported=True), "1: Bernoulli is for games of arms"),
    ],
)
def test_study_reports_invalid_option(study, message):
    with pytest.raises(ValueError, match=message):
        Study(study)
