import numpy as np
import pytest
from side_cases import normalize_contexts

import pmjax as pm

HORIZON = 3000
RUN_COUNT = 16
COLUMN_TYPES = "uniform", "flag", "rare flag", "late flag", "time"


def make_column(column_type, generator):
    """Return [RUN_COUNT, HORIZON] values in [0, 1]."""
    uniform = generator.random((RUN_COUNT, HORIZON))
    rounds = np.arange(HORIZON)
    columns = {
        "uniform": uniform,
        "flag": uniform < 0.3,
        "rare flag": uniform < 0.02,
        "late flag": (uniform < 0.3) & (rounds > HORIZON // 2),
        "time": np.broadcast_to(rounds / HORIZON, uniform.shape),
    }
    return columns[column_type].astype(float)


def change_offsets_and_units(contexts, generator):
    shape = contexts.shape[2]
    offsets = generator.permutation([-50, 1e5, 1.8e9])
    return (contexts + offsets) * generator.choice([-1, 1], shape) * 10 ** generator.uniform(-12, 12, shape)


def add_outliers(contexts, generator):
    """Return `contexts` with outliers in the first rows, at a column's first nonzero value, and anywhere."""
    contexts = contexts.copy()
    for run in contexts:
        first_nonzero = np.flatnonzero(run[:, 0])[0]
        for row, column in zip(
            [*generator.integers(4, size=2), first_nonzero, generator.integers(HORIZON)], [1, 0] * 2, strict=True
        ):
            run[row, [0, column, generator.integers(3)]] = generator.choice([1e-16, -999, 9999, 1e30])
    return contexts


@pytest.mark.slow
@pytest.mark.parametrize("learner", [pm.CBPside(), pm.RandCBPside(), pm.E2DPMSide(), pm.IDS()], ids=repr)
@pytest.mark.parametrize("column_type", COLUMN_TYPES)
def test_regret_does_not_depend_on_offsets_units_or_outliers(learner, column_type):
    generator = np.random.default_rng(COLUMN_TYPES.index(column_type))
    signal = make_column(column_type, generator)
    contexts = np.stack([signal, generator.normal(size=signal.shape), np.ones(signal.shape)], axis=2)
    probabilities = 0.9 - 0.8 * signal
    outcomes = (generator.random(signal.shape) < probabilities).astype(int)

    def compute_excess_loss(contexts):
        """Return the mean loss beyond that of the optimal policy, whichever rounds the contexts group together."""
        environment = pm.Replay(outcomes, contexts)
        result = pm.simulate(
            pm.games.apple_tasting(), learner, environment, HORIZON, RUN_COUNT, checkpoints=1, progress=False
        )
        comparator_loss = 0
        for run_contexts, run_outcomes in zip(contexts, outcomes, strict=True):
            groups = np.unique(run_contexts, axis=0, return_inverse=True)[1]
            comparator_loss += np.minimum(
                np.bincount(groups, run_outcomes), np.bincount(groups, 1 - run_outcomes)
            ).sum()
        return result.mean[-1] + (comparator_loss - (outcomes != (probabilities > 0.5)).sum()) / RUN_COUNT

    expected = compute_excess_loss(contexts)
    assert expected < 300
    assert compute_excess_loss(change_offsets_and_units(contexts, generator)) == pytest.approx(expected, rel=0.1, abs=3)
    assert compute_excess_loss(add_outliers(contexts, generator)) < 1.3 * expected + 20


def test_normalizer_applies_one_affine_map_to_clean_columns_after_warm_up():
    generator = np.random.default_rng(0)
    contexts = np.stack([make_column(name, generator)[0] for name in COLUMN_TYPES], axis=1)
    features, has_outlier, needs_reset = normalize_contexts(contexts)
    assert not has_outlier[16:].any()
    assert not needs_reset[16:].any()
    for column, feature in zip(contexts[16:].T, features[16:, 1:].T, strict=True):
        slope, intercept = np.polyfit(column, feature, 1)
        assert slope > 0
        np.testing.assert_allclose(feature, slope * column + intercept, atol=1e-6)


@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_normalizer_replaces_scale_and_requests_reset_after_change_of_unit(factor):
    contexts = np.random.default_rng(0).normal(size=(HORIZON, 5))
    contexts[100:, 0] *= factor
    features, _, needs_reset = normalize_contexts(contexts)
    assert needs_reset[100:].any()
    assert 0.2 < features[-1000:, 1].std() < 10


@pytest.mark.slow
@pytest.mark.parametrize("learner", [pm.CBPside(), pm.IDS()], ids=repr)
def test_kernel_engine_matches_lanes_with_outliers_and_large_loss(learner):
    generator = np.random.default_rng(0)
    contexts = add_outliers(generator.random((4, HORIZON, 3)), generator)
    environment = pm.Replay(generator.integers(2, size=(4, HORIZON)), contexts)
    game = pm.Game([[20, 0], [0, 1]], [[0, 1], [0, 1]])
    lanes, kernel = (pm.simulate(game, learner, environment, 300, 4, engine=name) for name in ("lanes", "kernel"))
    np.testing.assert_allclose(kernel.regret, lanes.regret, rtol=1e-4, atol=1e-3)
