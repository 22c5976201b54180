"""`select_run`, `replay_run`, the figure of one run and `pmjax replay`."""

import dataclasses
import shutil

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from paths import DATA

import pmjax as pm
from pmjax.cli import main
from pmjax.learners import LEARNERS
from pmjax.results.run_tables import find_run
from pmjax.run.restoration import restore_component

pytestmark = pytest.mark.filterwarnings("error::pmjax.DivergedReplayWarning")

APPLES = pm.games.apple_tasting()
SWITCHING = pm.Switching([[0.8, 0.2], [0.2, 0.8]], 50, growth=2)
RECORD = ["action", "outcome", "symbol", "loss", "p", "dynamic_regret"]
RNG = np.random.default_rng(0)


def save_and_load(results, directory):
    pm.save_results(results, directory / "results.nc")
    return pm.load_results(directory / "results.nc")


def run_command(line):
    with pytest.raises(SystemExit) as system_exit:
        main(line.split())
    return system_exit.value.code


@pytest.fixture(scope="module")
def result():
    return pm.simulate(APPLES, pm.Uniform(), SWITCHING, 200, 8, checkpoints="all", record=RECORD)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_select_run_uses_games_names(result):
    table = result.select_run(3)
    assert table.index.tolist() == list(range(1, 201))
    assert list(table) == [*RECORD[:4], "regret", "dynamic_regret", "environment_phase", "p[sell]", "p[taste]"]
    assert table["action"].tolist() == [APPLES.actions[action] for action in result.action[3]]
    assert table["outcome"].tolist() == [APPLES.outcomes[outcome] for outcome in result.outcome[3]]
    pairs = zip(result.action[3], result.outcome[3], strict=True)
    assert table["symbol"].tolist() == [APPLES.feedback[action][outcome] for action, outcome in pairs]
    assert table["environment_phase"].tolist() == [0] * 50 + [1] * 100 + [2] * 50
    final_regrets = [result.select_run(rank)["regret"].iloc[-1] for rank in ("best", "median", "worst")]
    assert final_regrets == np.sort(result.regret[:, -1])[[0, 4, 7]].tolist()


@pytest.mark.parametrize("run", [8, -1, 1.5, True, "worse", [1]])
def test_select_run_rejects_unknown_run(result, run):
    with pytest.raises(pm.InputError, match="between 0 and 7"):
        result.select_run(run)


def test_saved_events_keep_integer_dtypes(result, tmp_path):
    loaded = save_and_load(result, tmp_path)
    assert {loaded[name].dtype for name in ("recorded_action", "outcome", "symbol")} == {np.dtype(np.int32)}
    pd.testing.assert_frame_equal(pm.select_run(loaded.sel(seed=[5, 3]), 3), result.select_run(3))


def test_select_run_numbers_nested_phases(result):
    inner = pm.Switching([[0.8, 0.2], [0.2, 0.8]], 30)
    environment = pm.Delayed(pm.Switching([pm.Stochastic([0.5, 0.5]), inner], 100), delay=1)
    table = dataclasses.replace(result, environment=environment).select_run(0)
    assert table["environment_phase_2"].tolist() == [-1] * 100 + [3] * 20 + [4] * 30 + [5] * 30 + [6] * 20


@pytest.mark.slow
def test_select_run_removes_padding_for_other_games_and_horizons(result, tmp_path):
    graph = pm.games.feedback_graph(np.eye(14) + np.eye(14, k=1))
    arms = pm.simulate(graph, pm.Uniform(), pm.Bernoulli(np.linspace(0.1, 0.9, 14)), 70, 8, record=RECORD)
    loaded = save_and_load([result, arms], tmp_path)
    for index, expected in enumerate([result, arms]):
        actual_table = pm.select_run(loaded.isel(case=index), 2)
        pd.testing.assert_frame_equal(actual_table, expected.select_run(2), check_dtype=False)
    symbols = arms.select_run(2).filter(like="symbol")
    np.testing.assert_array_equal(symbols.notna(), graph.adjacency[arms.action[2]])
    with pytest.raises(pm.InputError, match="2 cases"):
        pm.select_run(loaded, 0)


def test_replay_run_equals_fully_recorded_run(result):
    pd.testing.assert_frame_equal(result.replay_run("worst"), result.select_run("worst"))
    table = result.replay_run(2, checkpoints=range(60, 70))
    pd.testing.assert_frame_equal(table, result.select_run(2).loc[[*range(60, 70), 200]])


def test_replay_run_warns_at_first_diverged_checkpoint(result):
    regret = result.regret + (result.rounds >= 120)
    with pytest.warns(pm.DivergedReplayWarning, match="run 4 has diverged from the stored run by round 120"):
        table = dataclasses.replace(result, regret=regret).replay_run(4)
    assert table.attrs["diverged_by_round"] == 120


class TotalsLoss(pm.Uniform):
    def totals(self, data, state):
        return {"loss": 1.0}


@pytest.mark.slow
def test_replay_run_needs_users_learner_that_file_lacks(tmp_path):
    loaded = save_and_load(pm.simulate(APPLES, TotalsLoss(), SWITCHING, 200, 8), tmp_path)
    with pytest.raises(pm.InputError, match="user-defined code.*learner="):
        pm.replay_run(loaded, 5)
    table = pm.replay_run(loaded, 5, learner=TotalsLoss())
    assert "action" in table and "loss" not in table  # the total has that name


@pytest.mark.parametrize(
    "component",
    [
        *(cls() for cls in LEARNERS.values()),
        pm.BOBWLocal.theory(),
        pm.Adaptive(distributions=[[0.2, 0.8], [0.6, 0.4]], temperature=0.1),
        pm.Contextual([[1.0, -1.0], [0.0, 0.5]], context_names=("size", "age")),
        pm.Corrupted(pm.Bernoulli([0.2, 0.6]), 5, target=[1, 0]),
        pm.Switching([pm.Linear([0.2, 0.6]), pm.Linear([0.1, 0.0])], [5, 7], growth=1.5),
    ],
    ids=lambda component: component.label,
)
def test_restore_component_inverts_to_dict(result, component):
    role = "learner" if isinstance(component, pm.Learner) else "environment"
    case, row = find_run(dataclasses.replace(result, **{role: component}), 0)
    assert restore_component(case, role, row) == component


@pytest.mark.slow
def test_replay_run_restores_nested_per_run_fields_from_file(tmp_path):
    instances = pm.Stochastic(pm.per_run(RNG.dirichlet([1, 1], 8)))
    environment = pm.Delayed(pm.Switching([instances, pm.Corrupted([0.3, 0.7], 5)], 40), delay=3)
    learner = pm.BOBWGlobal(c2=pm.per_run(np.linspace(0.1, 1, 8)))
    result = pm.simulate(APPLES, learner, environment, 200, 8, record="q")
    table = pm.replay_run(save_and_load(result, tmp_path).sel(seed=[6]), 6)
    np.testing.assert_array_equal(table.loc[result.rounds, "regret"], result.regret[6])
    np.testing.assert_array_equal(table.loc[result.rounds, ["q[sell]", "q[taste]"]], result.q[6])
    assert "beta" in table


@pytest.mark.slow
def test_replay_run_needs_log_that_file_lacks(tmp_path):
    outcomes = RNG.integers(2, size=(8, 200))
    contexts = pd.DataFrame(RNG.integers(9, size=(200, 2)), columns=["size", "age"])
    log = pm.Replay(outcomes, contexts)
    loaded = save_and_load(pm.simulate(APPLES, pm.Uniform(), log, 200, 8), tmp_path)
    with pytest.raises(pm.InputError, match="a log of outcomes.*environment="):
        pm.replay_run(loaded, 5)
    table = pm.replay_run(loaded, 5, environment=log)
    np.testing.assert_array_equal(table["outcome"].cat.codes, outcomes[5])
    np.testing.assert_array_equal(table[["context[size]", "context[age]"]], contexts)


@pytest.mark.slow
def test_replay_run_reproduces_padded_solver_in_packed_sweep(tmp_path):
    game = {"name": "sample_game", "n_actions": 3, "n_outcomes": 3, "n_symbols": 2, "grid": {"seed": [0, 1]}}
    experiment = {"game": game, "learner": "bobw", "environment": {"name": "stochastic", "distribution": "uniform"}}
    document = {"horizon": 300, "seeds": 5, "checkpoints": "all", "record": ["p", "symbol"], "experiment": [experiment]}
    case = pm.sweep(document, tmp_path).isel(case=1)
    stored_table = pm.select_run(case, "worst")
    pd.testing.assert_frame_equal(pm.replay_run(case, "worst")[list(stored_table)], stored_table, check_exact=True)


@pytest.mark.slow
def test_replay_run_reproduces_sweep_of_release(tmp_path):
    directory = shutil.copytree(DATA / "release-0.2.0" / "sweep", tmp_path / "sweep")
    case = pm.load_results(directory).isel(case=0)
    assert pm.replay_run(case, "worst")["regret"].iloc[-1] == pytest.approx(case.regret[:, -1].max().item())


def test_summary_table_and_compare_take_dynamic_regret(result):
    final = result.dynamic_regret[:, -1]
    assert pm.summary(result, quantity="dynamic_regret").loc[0, ["mean", "worst"]].tolist() == [
        final.mean(),
        final.max(),
    ]
    assert f"{final.mean():.0f}" in pm.table(result, quantity="dynamic_regret").to_text()
    better = dataclasses.replace(result, learner=pm.CBP(), recorded={"dynamic_regret": result.dynamic_regret / 2})
    comparison = pm.compare([result, better], "uniform", quantity="dynamic_regret")
    assert comparison["difference"].tolist() == pytest.approx([-final.mean() / 2])
    with pytest.raises(pm.InputError, match="Choose from: regret, dynamic_regret"):
        pm.summary(result, quantity="p")


@pytest.mark.slow
def test_single_run_plot_marks_switches(result):
    figure = result.plot_run(3)
    action_axes, p_axes, regret_axes = figure.axes[:3]
    np.testing.assert_array_equal(action_axes.collections[0].get_array().filled(0), np.eye(2)[result.action[3]].T)
    np.testing.assert_array_equal(regret_axes.lines[0].get_ydata(), result.regret[3])
    assert [line.get_xdata()[0] for line in p_axes.lines[2:]] == [50.5, 150.5]
    with pytest.raises(pm.InputError, match="DataFrame from replay_run"):
        pm.plots.single_run(result)


@pytest.mark.slow
def test_single_run_plot_bins_long_run_with_many_actions():
    round_count = 60_000
    names = [f"$arm {index}" for index in range(100)]
    codes = np.where(np.arange(round_count) == 30_000, 99, 0)
    columns = {"action": pd.Categorical.from_codes(codes, names), "regret": np.zeros(round_count)}
    columns["environment_phase"] = np.arange(round_count) // 10
    figure = pm.plots.single_run(pd.DataFrame(columns, pd.RangeIndex(1, round_count + 1, name="round")))
    figure.draw_without_rendering()
    fractions = figure.axes[0].collections[0].get_array()
    assert fractions.shape == (100, 600) and fractions[99].compressed().tolist() == [0.01]
    assert figure.legends[0].get_texts()[-1].get_text() == "5,999 switches"


@pytest.mark.slow
def test_replay_command_writes_figure_and_table(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    outcomes = [APPLES.outcomes[index] for index in RNG.integers(2, size=60)]
    (tmp_path / "log.csv").write_text("\n".join(outcomes))
    (tmp_path / "study.toml").write_text("""
        horizon = 60
        seeds = 8
        [[experiment]]
        game = "apple_tasting"
        learner = "uniform"
        environment = { name = "replay", file = "log.csv" }
    """)
    options = "--learner uniform --seeds 8 --checkpoints all --record action --record dynamic_regret"
    assert run_command(f"run apple_tasting --outcomes log.csv {options} --out run") == 0
    assert run_command("replay run") == 2 and "--environment" in capsys.readouterr().err
    assert run_command("replay run --run 3 --environment replay:file=log.csv --table run.csv") == 0
    assert (tmp_path / "run" / "run-3.png").exists()
    table = pd.read_csv("run.csv")
    assert table["outcome"].tolist() == outcomes
    np.testing.assert_allclose(table["dynamic_regret"], pm.load_results("run").dynamic_regret[0, 3])

    assert run_command("sweep study.toml --out sweep") == 0
    assert run_command("replay sweep --run 3 --study study.toml --table sweep.csv --out sweep.svg") == 0
    pd.testing.assert_frame_equal(pd.read_csv("sweep.csv"), table)
