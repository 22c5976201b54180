"""Properties of every built-in learner. Each is compiled for one shape only."""

import dataclasses
import functools
import json
import pickle

import jax
import numpy as np
import pytest
from learner_fixtures import FINITE_GAME_LEARNERS

import pmjax as pm
from pmjax.learners import LEARNERS
from pmjax.run.programs import _trace as trace

# Local, with bandit feedback, and with a duplicate (2), a degenerate (3) and a dominated (4) action.
LOSS = np.array([[1, 0], [0, 1], [0, 1], [0.5, 0.5], [1, 1]])
FEEDBACK = [[0, 1]] * 3 + [[0, 0]] * 2
GAME = pm.Game(LOSS, FEEDBACK)
SEEDS = 16
SHORT = 150
LONG = 4000
OUTCOMES = (np.random.default_rng(0).random((SEEDS, LONG)) < 0.85).astype(int)


@pytest.fixture(params=FINITE_GAME_LEARNERS.values(), ids=list(FINITE_GAME_LEARNERS))
def learner(request):
    return request.param()


def run_simulation(learner, game=GAME, outcomes=OUTCOMES, horizon=SHORT, seed=0, every=1):
    rounds = range(every, horizon + 1, every)
    return pm.simulate(
        game, learner, pm.Replay(outcomes), horizon, SEEDS, seed, checkpoints=rounds, record="p", progress=False
    )


run_baseline = functools.cache(run_simulation)


@pytest.mark.parametrize("cls", LEARNERS.values())
def test_learner_is_exported_and_documented(cls):
    learner = cls()
    assert getattr(pm, cls.__name__) is cls
    assert LEARNERS[learner.label] is cls
    assert cls is pm.Uniform or (">>>" in cls.__doc__ and "Source:" in cls.__doc__)


@pytest.mark.parametrize("cls", LEARNERS.values())
def test_learner_round_trips_through_json_pickle_and_pytree(cls):
    learner = jax.tree.map(lambda x: 1.25 * x, cls())  # away from the defaults, which a lost field would get
    if hasattr(learner, "solver"):
        learner = learner.replace(solver="interior_point")
    fields = json.loads(json.dumps(learner.to_dict()))
    assert fields.keys() == {"name", *(field.name for field in dataclasses.fields(learner))}
    assert LEARNERS[fields.pop("name")](**fields) == learner
    assert pickle.loads(pickle.dumps(learner)) == learner
    assert jax.tree.map(lambda x: x, learner) == learner
    with pytest.raises(dataclasses.FrozenInstanceError):
        learner.anything = 1


@pytest.mark.parametrize("invalid_value", [float("nan"), -1, "nonsense", [1.0, 2.0]], ids=repr)
@pytest.mark.parametrize(
    ("cls", "field"), [(cls, field.name) for cls in LEARNERS.values() for field in dataclasses.fields(cls)]
)
def test_learner_rejects_invalid_field(cls, field, invalid_value):
    with pytest.raises(ValueError, match=rf"\b{field}\b"):
        cls(**{field: invalid_value})


@pytest.mark.slow
def test_learner_plays_valid_distributions(learner):
    result = run_baseline(learner)
    assert result.p.min() >= 0
    np.testing.assert_allclose(result.p.sum(axis=2), 1, atol=1e-5)
    assert (result.action_counts.sum(axis=1) == SHORT).all()
    assert all(np.isfinite(x).all() for x in (result.regret, *result.totals.values()))


def test_learner_beats_uniform_play(learner):
    result = run_simulation(learner, horizon=LONG, every=LONG // 4)
    last_quarter = (result.mean[-1] - result.mean[-2]) / (LONG // 4)
    uniform = (LOSS @ [0.15, 0.85]).mean() - 0.15
    if isinstance(learner, pm.Uniform):
        assert last_quarter == pytest.approx(uniform, rel=0.05)
    else:
        assert last_quarter < 0.4 * uniform


def test_learner_stays_valid_when_constant_outcome_switches(learner):
    outcomes = np.tile(np.arange(LONG) >= LONG // 4, (SEEDS, 1)).astype(int)
    assert not run_simulation(learner, outcomes=outcomes, horizon=LONG, every=LONG).failed.any()


def test_learner_result_depends_on_seed_but_not_checkpoints(learner):
    repeated = run_simulation(learner, every=SHORT // 3)
    np.testing.assert_array_equal(repeated.p[:, -1], run_baseline(learner).p[:, -1])
    np.testing.assert_array_equal(repeated.regret[:, -1], run_baseline(learner).regret[:, -1])
    one, other = (run_simulation(learner, seed=seed, horizon=20) for seed in (0, 1))
    assert type(learner) in (pm.CBP, pm.IDS) or not np.array_equal(one.regret, other.regret)  # they draw nothing here


def test_learner_is_independent_of_future_rounds_and_other_runs(learner):
    outcomes = OUTCOMES.copy()
    outcomes[:, 50:] ^= 1
    outcomes[0] ^= 1
    np.testing.assert_array_equal(
        run_simulation(learner, outcomes=outcomes).p[1:, :51], run_baseline(learner).p[1:, :51]
    )


def test_learner_is_invariant_to_loss_units_and_symbol_names(learner):
    result = run_simulation(learner, pm.Game(1024 * LOSS - 4096, [["no", "yes"]] * 3 + [["-", "-"]] * 2))
    np.testing.assert_array_equal(result.action_counts, run_baseline(learner).action_counts)
    np.testing.assert_allclose(result.regret, 1024 * run_baseline(learner).regret, atol=1e-2)


def test_learner_is_not_retraced_for_new_numeric_fields(learner):
    run_baseline(learner)
    traces = trace.cache_info().misses
    run_simulation(jax.tree.map(lambda x: x * 1.25, learner), outcomes=1 - OUTCOMES, horizon=20, seed=1)
    assert trace.cache_info().misses == traces


def test_learner_has_no_regret_in_trivial_game(learner):
    result = run_simulation(learner, pm.Game([[1, 1], [0, 0.5]], [[0, 0], [0, 0]]))
    assert (result.regret == 0).all() != isinstance(learner, pm.Uniform)


@pytest.mark.parametrize("cls", [cls for cls in FINITE_GAME_LEARNERS.values() if cls is not pm.Uniform])
def test_learner_rejects_hopeless_game(cls):
    with pytest.raises(ValueError, match=f"{cls.__name__} needs"):
        run_simulation(cls(), pm.Game([[1, 0], [0, 1]], [[0, 0], [0, 0]]))
