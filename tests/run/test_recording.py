"""The recorded events of a round, dynamic regret, and the choice of checkpoints and of a block's width."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pmjax as pm
from pmjax.run.problem import SimulationSize, compute_checkpoint_rounds
from pmjax.run.simulation import RunBatch, Simulation

EVENTS = ["action", "outcome", "symbol", "loss"]
ENGINES = ["lanes", pytest.param("kernel", marks=pytest.mark.slow)]
HORIZON = 120
SEEDS = 4
RNG = np.random.default_rng(0)
# Float32 cannot hold these losses.
GAME = pm.Game(pm.games.dynamic_pricing(3).loss / 7 + 1e9, pm.games.dynamic_pricing(3).feedback)
PHASES = np.array([[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]])
SWITCHING = pm.Switching(PHASES, 25)


def record_all(game, learner, environment, record, **options):
    options = {"checkpoints": "all", "record": record, "progress": False, **options}
    return pm.simulate(game, learner, environment, HORIZON, SEEDS, **options)


def compute_realized_regret(losses, actions):
    """Return the regret [seeds, rounds] against the best fixed action, given all `losses` [seeds, rounds, k]."""
    gaps = losses - losses.min(axis=-1, keepdims=True)
    played = np.take_along_axis(gaps, actions[..., None], -1)[..., 0]
    return played.cumsum(axis=1) - gaps.cumsum(axis=1).min(axis=-1)


@pytest.mark.parametrize("engine", ENGINES)
def test_simulate_records_events_and_dynamic_regret_in_finite_game(engine):
    result = record_all(GAME, pm.Uniform(), SWITCHING, [*EVENTS, "dynamic_regret", "realized_regret"], engine=engine)
    assert result.rounds.tolist() == list(range(1, HORIZON + 1))
    assert {result.action.dtype, result.outcome.dtype, result.symbol.dtype} == {np.dtype(np.int32)}
    np.testing.assert_array_equal(np.eye(3)[result.action].sum(axis=1), result.action_counts)
    np.testing.assert_array_equal(result.symbol, GAME.signal[result.action, result.outcome])
    np.testing.assert_array_equal(result.loss, GAME.loss[result.action, result.outcome])
    realized_regret = compute_realized_regret(GAME.loss.T[result.outcome], result.action)
    np.testing.assert_allclose(result.realized_regret, realized_regret, atol=1e-5)

    losses = PHASES[np.arange(HORIZON) // 25 % 2] @ (GAME.loss - 1e9).T
    gaps = losses - losses.min(axis=1, keepdims=True)
    np.testing.assert_allclose(result.dynamic_regret, gaps[np.arange(HORIZON), result.action].cumsum(axis=1), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["lanes", "kernel"])
def test_recording_changes_no_number_under_delay_and_per_run(engine):
    learner = pm.BOBWGlobal(c2=pm.per_run([0.1, 0.2, 0.5, 1.0]))
    environment = pm.Delayed(SWITCHING, delay=7)
    plain = pm.simulate(GAME, learner, environment, HORIZON, SEEDS, record="p", engine=engine)
    recorded = record_all(GAME, learner, environment, [*EVENTS, "p", "dynamic_regret"], engine=engine)
    np.testing.assert_array_equal(recorded.regret[:, plain.rounds - 1], plain.regret)
    np.testing.assert_array_equal(recorded.p[:, plain.rounds - 1], plain.p)
    np.testing.assert_array_equal(recorded.symbol, GAME.signal[recorded.action, recorded.outcome])


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["lanes", "kernel"])
@pytest.mark.parametrize(
    ("game", "environment"),
    [
        (pm.games.bandit(20), pm.Bernoulli(np.linspace(0.2, 0.8, 20))),
        (pm.games.dueling_bandit(9).vector_form, pm.Bernoulli(np.linspace(0.2, 0.8, 9))),
        (pm.LinearGame(1.7e9 + np.eye(3), 1.7e9 + np.eye(3)[::-1], sigma=0), pm.Linear([0.1, -0.3, 0.2])),
    ],
    ids=["arms", "duels", "offset features"],
)
def test_simulate_records_vector_events(game, environment, engine):
    result = record_all(game, pm.Uniform(), environment, [*EVENTS, "realized_regret"], engine=engine)
    assert result.outcome.shape == (SEEDS, HORIZON, game.dimension)
    losses = result.outcome @ game.losses.T
    symbols = np.einsum("stmn,stn->stm", game.observations[result.action], result.outcome)
    np.testing.assert_allclose(result.loss, np.take_along_axis(losses, result.action[..., None], -1)[..., 0], atol=1e-5)
    np.testing.assert_allclose(result.symbol, symbols, atol=1e-5)
    np.testing.assert_allclose(result.realized_regret, compute_realized_regret(losses, result.action), atol=1e-3)


@pytest.mark.parametrize("engine", ENGINES)
def test_simulate_records_each_seeds_log_and_contexts(engine):
    outcomes = RNG.integers(3, size=(SEEDS, HORIZON))
    contexts = 1.7e9 + RNG.integers(3, size=(SEEDS, HORIZON, 2))  # they repeat, so the comparator is a policy
    record = ["action", "outcome", "context", "dynamic_regret"]
    result = record_all(GAME, pm.Uniform(), pm.Replay(outcomes, contexts), record, engine=engine)
    np.testing.assert_array_equal(result.outcome, outcomes)
    np.testing.assert_array_equal(result.context, contexts)
    gaps = (GAME.loss - GAME.loss.min(axis=0))[result.action, outcomes]
    np.testing.assert_allclose(result.dynamic_regret, gaps.cumsum(axis=1), rtol=1e-6)
    assert (result.regret[:, -1] < result.dynamic_regret[:, -1]).all()


class ReportsLoss(pm.Learner):
    """Plays uniformly and fails in round 50 of run 1."""

    def decide(self, data, state, now):
        p = jnp.where((now.run == 1) & (now.t >= 49), jnp.nan, jnp.ones(3) / 3)
        return pm.Decision(p, state, {"loss": -1.0 * now.t})


def test_simulate_prefers_learners_report_and_records_failed_run():
    with pytest.warns(pm.FailedRunsWarning):
        result = record_all(GAME, ReportsLoss(), SWITCHING, ["symbol", "loss", "dynamic_regret"])
    np.testing.assert_array_equal(result.loss[0], -np.arange(HORIZON))
    np.testing.assert_array_equal(np.isnan(result.dynamic_regret), np.isnan(result.regret))
    table = result.select_run("worst")
    assert table.attrs["run"] == 1 and table["regret"].last_valid_index() == 49
    assert set(table["symbol"]) == {"buy", "no-buy"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"record": "context"}, "has no contexts"),
        ({"record": "los"}, "Did you mean 'loss'"),
        ({"checkpoints": "every"}, "Give 'all'"),
        ({"checkpoints": 0}, "checkpoints is 0"),
        ({"checkpoints": "all", "horizon": 2**31 - 1, "seeds": 1}, "MiB of results"),
        ({"checkpoints": "all", "horizon": 10**6, "seeds": 1000, "record": "p"}, "MiB of results"),
    ],
)
def test_simulate_rejects_invalid_recording(options, message):
    with pytest.raises(pm.InputError, match=message):
        pm.simulate(GAME, pm.Uniform(), SWITCHING, **{"horizon": 10, **options})


@pytest.mark.parametrize("horizon", [1, 2, 3, 10, 57, 1000, 123_457, 2**31 - 1])
def test_checkpoint_count_gives_that_many_distinct_rounds(horizon):
    for count in [*range(1, 60), 424, 999, 1000, 1001, 5000]:
        rounds = compute_checkpoint_rounds(count, horizon)
        assert len(rounds) == min(count, horizon) and rounds[-1] == horizon
        assert (np.diff(rounds, prepend=0) > 0).all()
        assert np.isin(np.round(np.geomspace(horizon, 1, count)), rounds).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_engine_call_covers_many_checkpoints(engine):
    size = SimulationSize(100_000, SEEDS, 0)
    record = [*EVENTS, "dynamic_regret", "realized_regret"]
    simulation = Simulation(GAME, pm.Uniform(), SWITCHING, size, "all", record, engine)
    batch = RunBatch(simulation, np.arange(SEEDS, dtype=np.int32), simulation.allocate_outputs(SEEDS))
    simulation.rounds_per_call = size.horizon
    assert batch.advance(jax.devices("cpu")[0]) >= 1000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("horizon", "run_count", "expected_width"),
    [(49_999, 1, 128), (50_000, 1, 1), (50_000, 2, 128), (1_600_000, 32, 32), (10**7, 33, 128)],
)
def test_solver_block_is_padded_unless_its_runs_are_few_and_long(horizon, run_count, expected_width):
    simulation = Simulation(
        pm.games.dynamic_pricing(), pm.BOBW(), pm.Stochastic(np.ones(5) / 5), SimulationSize(horizon, run_count, 0)
    )
    widths = []
    simulation.engine.create_block = lambda *arguments: widths.append(arguments[-1])
    RunBatch(simulation, np.arange(run_count), {}).create_block(jax.devices("cpu")[0])
    assert widths == [expected_width]


@pytest.mark.slow
def test_agent_report_matches_recorded_run_and_survives_saving(tmp_path):
    names = ["q", "beta", "gamma", "entropy"]
    result = pm.simulate(GAME, pm.BOBWGlobal(), SWITCHING, 6, 1, record=[*names, "outcome"])
    agent = pm.Agent(GAME, pm.BOBWGlobal())
    assert agent.report == {} and not hasattr(agent, "q")
    for t, outcome in enumerate(result.outcome[0]):
        action = agent.act()
        agent.observe(GAME.feedback[action][outcome])
        assert agent.probabilities.shape == (3,)  # decides the next round, which must not replace the report
        agent.save(tmp_path / "a.agent")
        agent = pm.Agent.load(tmp_path / "a.agent")
        assert sorted(agent.report) == sorted(names)
        for name in names:
            np.testing.assert_allclose(getattr(agent, name), result.recorded[name][0, t], rtol=1e-6)


class ReportsManyTypes(pm.Learner):
    def decide(self, data, state, now):
        report = {"t": now.t, "is_odd": now.t % 2 == 1, "matrix": jnp.eye(2) * now.t, "key": jax.random.key(0)}
        return pm.Decision(jnp.ones(3) / 3, state, report)


def test_agent_report_keeps_dtypes_with_pending_rounds():
    agent = pm.Agent(GAME, ReportsManyTypes(), max_pending=5)
    actions = [agent.act() for _ in range(4)]
    agent.observe(GAME.feedback[actions[0]][0], round=0)
    assert (agent.t.dtype, agent.t, agent.is_odd, agent.matrix.tolist()) == (np.int32, 3, np.True_, [[3, 0], [0, 3]])
