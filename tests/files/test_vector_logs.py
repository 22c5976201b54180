"""Logs with a column for each arm or context, and linear games, from files, the command line and studies."""

import json

import numpy as np
import pandas as pd
import pytest

import pmjax as pm
from pmjax.cli import main
from pmjax.sweeps.factories import make_environment, resolve_arguments

RNG = np.random.default_rng(0)
GAME = pm.games.bandit(13)
LOSSES = RNG.random((20, 13)).round(4)
CONTEXTS = RNG.normal(size=(20, 2)).round(4)
NAMED_LOSSES = pd.DataFrame(LOSSES).add_prefix("arm")
CONTEXTS_AND_LOSSES = pd.concat([pd.DataFrame(CONTEXTS, columns=["age", "size"]), NAMED_LOSSES], axis=1)

WRITERS = {
    "savetxt": lambda path: np.savetxt(path, LOSSES),
    "pandas": lambda path: pd.DataFrame(LOSSES).to_csv(path),
    "no index": lambda path: pd.DataFrame(LOSSES).to_csv(path, index=False),
    "shuffled": lambda path: pd.DataFrame(LOSSES).iloc[:, ::-1].to_csv(path),
    "named": lambda path: NAMED_LOSSES.to_csv(path, index=False, encoding="utf-8-sig"),
    "named, shuffled": lambda path: NAMED_LOSSES.iloc[:, ::-1].assign(remark="ok").to_csv(path, index=False),
    "dated": lambda path: NAMED_LOSSES.set_axis(pd.date_range("2020", periods=20)).to_csv(path),
    "German": lambda path: NAMED_LOSSES.to_csv(path, sep=";", decimal=",", lineterminator="\r\n"),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=list(WRITERS))
def test_load_outcomes_reads_column_per_arm(write, tmp_path):
    path = tmp_path / "log.csv"
    write(path)
    assert np.array_equal(pm.load_outcomes(path, GAME), LOSSES)


def test_columns_are_selected_by_name_pattern_or_index(tmp_path):
    path = tmp_path / "log.xlsx"
    CONTEXTS_AND_LOSSES.to_excel(path, index=False)
    for options in {"columns": "ARM*"}, {"columns": range(2, 15)}, {"besides": "age, size"}:
        assert np.array_equal(pm.load_outcomes(path, GAME, **options), LOSSES)
    assert np.array_equal(pm.load_contexts(path, ["size", "age"]), CONTEXTS[:, ::-1])
    named_game = pm.games.feedback_graph(pd.DataFrame(np.eye(2, dtype=int), *[["arm3", "arm1"]] * 2))
    assert np.array_equal(pm.load_outcomes(path, named_game), LOSSES[:, [3, 1]])


def test_load_outcomes_converts_binary_losses_to_indices_in_finite_game(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("a,b,c\n0,0,1\n1,1,0\n")
    assert pm.load_outcomes(path, pm.games.bandit(3)).tolist() == [1, 6]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (CONTEXTS_AND_LOSSES, "has 15 columns .* 13 arms"),
        (NAMED_LOSSES.where(LOSSES[4, 2] != NAMED_LOSSES), "line 6, column 'arm2': an empty cell"),
        (NAMED_LOSSES * 100, r"must lie in \[0, 1\]"),
        (pd.DataFrame(LOSSES).add_prefix("reward_"), "more is better"),
        (pd.DataFrame(RNG.random((5, 14))), "has a column 13"),
    ],
)
def test_load_outcomes_rejects_log_that_does_not_match_game(frame, message, tmp_path):
    path = tmp_path / "log.csv"
    frame.to_csv(path, index=False)
    with pytest.raises(ValueError, match=f"log.csv: .*{message}"):
        pm.load_outcomes(path, GAME)


@pytest.mark.parametrize(("cell", "header"), [("", None), ("#DIV/0!", None), ("NA", None), ("about 0.3", False)])
def test_load_outcomes_reports_invalid_first_cell(cell, header, tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(f"{cell},0.2,0.3\n0.4,0.5,0.6\n0.7,0.8,0.9\n")
    with pytest.raises(ValueError, match="line 1, column 0"):
        pm.load_outcomes(path, pm.games.bandit(3, table=False), header=header)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_readers_convert_booleans_to_numbers(suffix, tmp_path):
    path = tmp_path / f"log{suffix}"
    frame = pd.DataFrame({"age": [30, 40], "phone": [True, False], "tablet": [False, False]})
    write = frame.to_csv if suffix == ".csv" else frame.to_excel
    for header in True, False:
        write(path, index=False, header=header)
        assert pm.load_contexts(path).tolist() == [[30, 1, 0], [40, 0, 0]]
        assert pm.load_outcomes(path, pm.games.apple_tasting(), column=1).tolist() == [1, 0]
        assert pm.load_outcomes(path, pm.games.bandit(2, table=False), columns=[1, 2]).tolist() == [[1, 0], [0, 0]]


def test_load_outcomes_reads_only_true_without_first_index(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("sold\nTRUE\nTRUE\n")
    assert pm.load_outcomes(path, pm.games.apple_tasting()).tolist() == [1, 1]


@pytest.mark.parametrize("template", ["click{}", "ad{}_clicked", "Reward (arm {})", "ad{}Clicks", "CTR {}"])
def test_load_outcomes_requires_rewards_option_under_reward_header(template, tmp_path):
    path = tmp_path / "log.csv"
    pd.DataFrame(LOSSES).rename(columns=template.format).to_csv(path, index=False)
    with pytest.raises(ValueError, match=r"rewards=True \(--rewards\)"):
        pm.load_outcomes(path, GAME)
    assert np.array_equal(pm.load_outcomes(path, GAME, rewards=True), 1 - LOSSES)
    assert np.array_equal(pm.load_outcomes(path, GAME, rewards=False), LOSSES)


def test_load_outcomes_checks_titles_but_not_other_columns_for_rewards(tmp_path):
    path = tmp_path / "log.csv"
    NAMED_LOSSES.add_suffix("_click_loss").assign(past_clicks=3).to_csv(path, index=False)
    assert np.array_equal(pm.load_outcomes(path, GAME, besides="past_clicks"), LOSSES)
    np.savetxt(path, LOSSES, header="rewards")
    with pytest.raises(ValueError, match="more is better"):
        pm.load_outcomes(path, GAME)
    assert np.array_equal(pm.load_contexts(path), LOSSES)


def test_load_outcomes_rejects_single_reward_column_in_game_of_arms(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("click\n1\n0\n")
    with pytest.raises(ValueError, match="needs a column for each arm"):
        pm.load_outcomes(path, pm.games.bandit(2))
    assert pm.load_outcomes(path, pm.games.apple_tasting()).tolist() == [1, 0]


def test_load_outcomes_converts_rewards_for_each_kind_of_game(tmp_path):
    path = tmp_path / "log.npy"
    np.save(path, [[1, 0], [0, 0], [0, 1]])
    assert pm.load_outcomes(path, pm.games.bandit(2), rewards=True).tolist() == [0b01, 0b11, 0b10]
    linear_game = pm.games.linear_bandit([[1, 0], [1, 2]])
    assert pm.load_outcomes(path, linear_game, rewards=True).tolist() == [[-1, 0], [0, 0], [0, -1]]
    with pytest.raises(ValueError, match="games of arms and linear games"):
        pm.load_outcomes(path, pm.games.apple_tasting(), rewards=True)
    np.save(path, [[5, 0]])
    with pytest.raises(ValueError, match=r"holds 5, .* \[0, 1\]"):
        pm.load_outcomes(path, pm.games.bandit(2), rewards=True)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".npy"])
def test_load_contexts_keeps_precision_of_unix_times(suffix, tmp_path):
    path = tmp_path / f"contexts{suffix}"
    frame = pd.DataFrame({"time": 1.8e9 + np.arange(4) / 8})
    writers = {".csv": frame.to_csv, ".xlsx": frame.to_excel, ".npy": lambda file: np.save(file, frame)}
    writers[suffix](path)
    assert np.array_equal(pm.load_contexts(path), frame)


def test_replay_matches_rows_of_contexts_file_by_label(tmp_path):
    NAMED_LOSSES.to_csv(tmp_path / "log.csv")
    pd.DataFrame(CONTEXTS, columns=["age", "size"])[::-1].to_csv(tmp_path / "contexts.csv")
    replay = make_environment("replay", {"file": "log.csv", "contexts_file": "contexts.csv"}, GAME, tmp_path)
    np.testing.assert_allclose(replay.contexts, CONTEXTS, rtol=0)
    assert replay.context_names == ("age", "size")


def test_means_file_is_matched_by_label_and_checked_for_rewards(tmp_path):
    pd.Series(LOSSES[0], name="ctr")[::-1].to_csv(tmp_path / "means.csv")
    with pytest.raises(ValueError, match="rewards=True"):
        resolve_arguments({"means": "means.csv"}, GAME, tmp_path)
    arguments = resolve_arguments({"means": "means.csv", "rewards": True}, GAME, tmp_path)
    assert list(arguments) == ["means"]
    assert np.array_equal(arguments["means"], 1 - LOSSES[0])


def test_load_game_reads_linear_games_and_graphs(tmp_path):
    path = tmp_path / "game.toml"
    path.write_text('losses = [[1, "1/2"]]\nobservations = [[1, 0]]\nsigma = 0.1')
    assert pm.load_game(path) == pm.LinearGame([[1, 0.5]], [[[1, 0]]], sigma=0.1)
    path = tmp_path / "game.json"
    path.write_text(json.dumps({"adjacency": np.eye(13).tolist(), "name": "bandit"}))
    assert pm.load_game(path) == GAME


def test_run_command_replays_losses_and_contexts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    CONTEXTS_AND_LOSSES.to_csv("log.csv")
    command = "run bandit:k=13 --learner uniform --outcomes log.csv --contexts age,size --seeds 8 --out out"
    with pytest.raises(SystemExit, match="0"):
        main(command.split())
    expected = pm.simulate(GAME, pm.Uniform(), pm.Replay(LOSSES, CONTEXTS), 20, 8)
    stored = pm.load_results("out")
    assert np.array_equal(stored.regret.squeeze(), expected.regret)
    assert pm.games.from_dict(json.loads(stored.attrs["settings"])["games"][0]) == GAME


@pytest.mark.slow
def test_sweep_accepts_means_in_every_regime(tmp_path):
    np.savetxt(tmp_path / "means.csv", LOSSES[0])
    (tmp_path / "study.toml").write_text(f"""
        horizon = 20
        seeds = 8
        block = 8
        [[experiment]]
        game = {{ name = "bandit", k = 13 }}
        learners = ["uniform"]
        environments = [
            {{ name = "stochastic", means = "means.csv" }},
            {{ name = "corrupted", means = "means.csv", budget = 5 }},
            {{ name = "switching", means = {LOSSES[:2].tolist()}, lengths = 7 }},
        ]
    """)
    summary = pm.summary(pm.sweep(tmp_path / "study.toml", tmp_path / "out", progress=False))
    arms = pm.Bernoulli(LOSSES[0])
    environments = arms, pm.Corrupted(arms, 5), pm.Switching(pm.Bernoulli(LOSSES[:2]), 7)
    assert summary["environment"].tolist() == ["bernoulli", "corrupted", "switching"]
    assert summary["mean"].tolist() == pytest.approx(
        [pm.simulate(GAME, pm.Uniform(), environment, 20, 8).mean[-1] for environment in environments]
    )
