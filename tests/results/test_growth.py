import dataclasses

import numpy as np
import pytest
import xarray as xr
from paths import DATA
from result_fixtures import make_result

import pmjax as pm
from pmjax.run.problem import compute_checkpoint_rounds

X = np.array([1e2, 1e3, 1e4, 1e5])


@pytest.mark.parametrize(
    ("shape", "logarithmic", "true_exponent"), [(X ** (2 / 3), False, 2 / 3), (np.log(X) ** 2, True, 2)]
)
def test_fit_growth_interval_has_nominal_coverage(shape, logarithmic, true_exponent):
    rng = np.random.default_rng(0)
    fits = [
        pm.fit_growth(
            shape * (rng.exponential(size=(60, 1)) + rng.exponential(size=(60, 4))),
            X,
            logarithmic=logarithmic,
            confidence=0.8,
        )
        for _ in range(60)
    ]
    assert 0.62 < np.mean([fit.low < true_exponent < fit.high for fit in fits]) < 0.95


def test_fit_growth_finds_linear_regret_of_uniform_play():
    runs = [pm.simulate(pm.games.apple_tasting(), pm.Uniform(), pm.Stochastic([0.4, 0.6]), t) for t in (100, 1000)]
    for fit in (pm.fit_growth(runs), pm.fit_growth(runs[1], start=50)):
        assert (fit.exponent, fit.constant) == pytest.approx((1, 0.1), rel=0.05)


def test_fit_growth_is_unbiased_by_dense_late_checkpoints():
    def fit_exponent(rounds):
        regret = xr.DataArray(np.outer([1, 2], np.log(rounds) ** 2), {"seed": [0, 1], "round": rounds})
        return pm.fit_growth(regret, start=100).exponent

    assert fit_exponent(compute_checkpoint_rounds(None, 10**5)) == pytest.approx(
        fit_exponent(np.geomspace(100, 1e5, 31)), abs=0.01
    )


def test_fit_growth_rejects_nonpositive_regret():
    with pytest.raises(ValueError, match="x = 100 is not clearly positive"):
        pm.fit_growth([[-1, 1, 2, 3], [1, 1, 2, 3]], X)


def test_fit_growth_fits_each_case_of_dataset():
    stored = pm.load_results(DATA / "sweep-v1")
    powers = np.array([1, 0.5, 2 / 3, 0.1, 0.9])
    scales = np.arange(1.0, 7)[:, None]
    stored["regret"].values = scales * stored["round"].values ** powers[:, None, None]
    for results in (
        stored,
        stored.transpose().isel(round=[2, 0, 1]),
        [stored.isel(case=[0]), stored.isel(case=slice(1, 5))],
    ):
        table = pm.fit_growth(results)
        assert table["learner"].tolist() == stored.learner.values.tolist() and table["c1"][3] == 4
        np.testing.assert_allclose(table[["exponent", "low", "high"]], np.tile(powers, (3, 1)).T)
        np.testing.assert_allclose(table["constant"], 3.5)
    assert pm.fit_growth(stored.isel(case=1), stored["round"] ** 2)["exponent"].tolist() == pytest.approx([0.25])
    assert pm.fit_growth(stored.regret.isel(case=[2], seed=[0, 1, 2]).T).exponent == pytest.approx(2 / 3)

    stored["regret"][1, :, 1] = -1
    stored["regret"][2, 0, -1] = np.nan
    stored["failed"][2, 0] = True
    with pytest.warns(RuntimeWarning, match="2 of 5 cases.*c2=0.1: .* not clearly positive.*c2=theory: Some runs"):
        assert pm.fit_growth(stored)["exponent"].isna().tolist() == [False, True, True, False, False]
    with pytest.raises(ValueError, match="two or more values"):
        pm.fit_growth(stored, start=50)


HORIZONS = (100, 400, 1600)


def make_square_root_result(horizon, **components):
    result = make_result(**components, rounds=(1, horizon))
    return dataclasses.replace(result, regret=np.outer(np.arange(1, 7), np.sqrt(result.rounds)))


def make_adversary(probability):
    return pm.Adaptive(lambda p, t: [probability, 1 - probability])


@pytest.mark.parametrize(
    ("role", "components"),
    [
        ("learner", [pm.BOBWGlobal.theory(), pm.RandCBP()]),
        ("learner", [pm.BOBWGlobal(c2=0.1), pm.BOBWGlobal(c2=0.5)]),
        ("environment", [pm.Stochastic([0.4, 0.6]), pm.Stochastic([0.1, 0.9])]),
        ("environment", [make_adversary(0.1), make_adversary(0.4)]),
        ("game", [pm.games.dynamic_pricing(2, 1), pm.games.dynamic_pricing(2, 2)]),
    ],
)
def test_fit_growth_rejects_mixed_components(role, components):
    product = [make_square_root_result(t, **{role: component}) for t in HORIZONS for component in components]
    alternating = [product[0], product[3], product[4]]
    for arguments in [product], [product, np.repeat(HORIZONS, 2)], [alternating]:
        with pytest.raises(ValueError, match=f"differ in their {role}"):
            pm.fit_growth(*arguments)


def test_fit_growth_accepts_one_series_over_horizons():
    theory = [
        make_square_root_result(t, learner=pm.BOBWGlobal.theory(), environment=make_adversary(0.1)) for t in HORIZONS
    ]
    assert pm.fit_growth(theory).exponent == pytest.approx(0.5)
    scaled = [make_square_root_result(t, environment=pm.Corrupted([0.4, 0.6], t**0.5)) for t in HORIZONS]
    assert pm.fit_growth(scaled, np.sqrt(HORIZONS)).exponent == pytest.approx(1)
    with pytest.raises(ValueError, match="differ in their learner"):
        pm.fit_growth([theory[0], dataclasses.replace(theory[1], learner=pm.BOBWGlobal())], HORIZONS[:2])


def test_fit_growth_fits_dataset_across_horizons():
    # Within a run the regret is linear in the round, and only its final value is √T.
    def make_tuned_result(horizon, learner):
        result = make_result(learner, rounds=(1, 10, horizon))
        return dataclasses.replace(result, regret=np.outer(np.arange(1, 7), result.rounds / np.sqrt(horizon)))

    results = [make_tuned_result(t, pm.BOBWGlobal.theory()) for t in (1600, 100, 400)]
    dataset = pm.to_dataset([*results, make_tuned_result(100, pm.Uniform())])
    table = pm.fit_growth(dataset)
    assert table["over"].tolist() == ["horizon", "round"]
    np.testing.assert_allclose(table[["exponent", "constant"]], [[0.5, 3.5], [1, 0.35]])
    np.testing.assert_allclose(pm.fit_growth(dataset, over="round")["exponent"], [1] * 4)
    np.testing.assert_allclose(pm.fit_growth(dataset.isel(case=[0, 1, 2]), np.sqrt(HORIZONS))["exponent"], [1])
    separate = [result.to_dataset() for result in results]
    np.testing.assert_allclose(pm.fit_growth(separate)["exponent"], [1] * 3)
    np.testing.assert_allclose(pm.fit_growth(separate, over="horizon")["exponent"], [0.5])
    with pytest.raises(ValueError, match="lack their last round"):
        pm.fit_growth(dataset.sel(round=[1, 10]))
    results[1].regret[0, -1] = np.nan
    with pytest.warns(RuntimeWarning, match="Some runs have failed"):
        assert pm.fit_growth(pm.to_dataset(results))["exponent"].isna().all()
