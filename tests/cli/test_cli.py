"""The commands, run in the test's process except where imports or signals are under test."""

import io
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from result_fixtures import APPLES, make_result

import pmjax as pm
from pmjax.cli import main
from pmjax.cli.reports import print_summary
from pmjax.learners import LEARNERS
from pmjax.plots.layout import PaperFigure
from pmjax.results.joining import collect_cases
from pmjax.util.output_files import lock_directory

RUN_COMMAND = "run apple_tasting --distribution 0.4,0.6 --horizon 50 --seeds 8"
STUDY = """
horizon = 50
seeds = 8
block = 8

[[experiment]]
game = { name = "apple_tasting" }
learners = [{ name = "uniform" }, { name = "bobw_global", grid = { c2 = [0.1, 0.3] } }]
environments = [{ name = "stochastic", distribution = [0.4, 0.6] }]
"""
USER_MODULE = """
import jax.numpy as jnp
import pmjax as pm

class Coin(pm.Learner):
    heads: float = 0.5

    def probabilities(self, data, state, now):
        return jnp.array([self.heads, 1 - self.heads])

class Always(pm.Environment):
    x: int = 1

    def probabilities(self, data, state, turn):
        return jnp.arange(2) == self.x
"""


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command in an empty directory, checks its status and returns (stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        with pytest.raises(SystemExit) as system_exit:
            main(line.split())
        out, err = capsys.readouterr()
        code = system_exit.value.code
        assert (1 if isinstance(code, str) else code) == status, err
        return out, err + (code if isinstance(code, str) else "")

    return run


def test_analyze_reports_lower_bound(run_command):
    line = "analyze apple_tasting --distribution 2/5,3/5"
    assert "lower bound on regret is 9.9327 log T" in run_command(line)[0]
    assert json.loads(run_command(f"{line} --json")[0])["lower_bound"]["allocation"] == pytest.approx([0, 49.6635])
    assert "tie for the best" in run_command("analyze apple_tasting --distribution uniform", 2)[1]


def test_analyze_reads_catalogue_names_and_tables(run_command):
    assert json.loads(run_command("analyze dynamic_pricing:k=3,cost=1.5 --json")[0])["pareto"] == [0, 1, 2]
    Path("loss.csv").write_text("1,0\n0,1\n")
    Path("feedback.csv").write_text("a,a\na,a\n")
    assert "hopeless" in run_command("analyze loss.csv --feedback feedback.csv --plot game.pdf")[0]
    assert Path("game.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
@pytest.mark.parametrize(
    "line, blocked_module",
    [("--help", "numpy"), ("analyze apple_tasting --plot a.png", "jax"), ("analyze game.toml", "pandas")],
)
def test_command_runs_without_importing_module(tmp_path, line, blocked_module):
    (tmp_path / "game.toml").write_text("loss = [[1, 0], [0, 1]]\nfeedback = [[0, 0], [0, 1]]")
    code = f"import runpy, sys; sys.modules[{blocked_module!r}] = None; runpy.run_module('pmjax', run_name='__main__')"
    process = subprocess.run([sys.executable, "-c", code, *line.split()], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_run_output_matches_simulate(run_command):
    out, _ = run_command(f"{RUN_COMMAND} --learner uniform --learner bobw_global:c2=0.5 --seed 3 --out out --json")
    result = pm.simulate(pm.games.apple_tasting(), pm.BOBWGlobal(c2=0.5), pm.Stochastic([0.4, 0.6]), 50, 8, 3)
    expected = {"learner": "bobw_global(c2=0.5)", "regret": result.mean[-1], "stderr": result.stderr[-1]}
    assert json.loads(out)[1] == pytest.approx(expected)
    np.testing.assert_array_equal(pm.load_results("out").regret[1], result.regret)
    assert Path("out/regret.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_run_replaces_results_only_with_overwrite(run_command):
    line = f"{RUN_COMMAND} --learner uniform --out out"
    assert "8 runs of 50 rounds" in run_command(line)[0]
    before = Path("out/result.nc").read_bytes()
    assert "--overwrite" in run_command(f"{line} --seed 1", 2)[1]
    with lock_directory("out"):
        _, message = run_command(f"{line} --seed 1 --overwrite", 2)
    assert "Another command" in message
    assert str(Path("out/.pmjax.lock")) in message
    assert Path("out/result.nc").read_bytes() == before
    run_command(f"{line} --seed 1 --overwrite")
    assert Path("out/result.nc").read_bytes() != before
    run_command("plot out --log")  # replaces the figure that the run wrote


def test_run_prints_valid_json_for_default_learner_and_one_seed(run_command):
    Path("easy.toml").write_text("loss = [[0, 0], [1, 1]]\nfeedback = [[0, 0], [0, 0]]")
    out, _ = run_command("run easy.toml --distribution 0.5,0.5 --horizon 1e2 --seeds 1 --json")
    assert json.loads(out) == [{"learner": "bobw", "regret": 0, "stderr": None}]


def test_run_defaults_horizon_to_log_length(run_command):
    Path("log.csv").write_text("day;apple\n" + "1;2\n" * 30)
    line = "run apple_tasting --learner uniform --seeds 8 --outcomes log.csv --column apple --out out"
    assert "--first-index" in run_command(line, 2)[1]
    run_command(f"{line} --first-index 1")
    stored = pm.load_results("out")
    np.testing.assert_array_equal(stored.regret.sel(round=30), stored.action_counts.sel(action=1))


@pytest.mark.slow
def test_run_accepts_environment_record_and_checkpoints(run_command):
    run_command(
        f"{RUN_COMMAND} --learner uniform --environment corrupted:budget=3 --record p --checkpoints 5,20 --out out"
    )
    stored = pm.load_results("out")
    assert (stored.corruption == 3).all() and stored.p["round"].values.tolist() == [5, 20, 50]


def test_run_accepts_ratios_and_thousands_separators(run_command):
    line = "run apple_tasting --learner uniform --seeds 8 --json --quiet"
    plain = run_command(f"{line} --distribution 0.25,0.75 --horizon 1000 --environment corrupted:budget=1000")
    assert run_command(f"{line} --distribution 1/4,75% --horizon 1,000 --environment corrupted:budget=1,000") == plain


def test_run_requires_header_option_for_ambiguous_log(run_command):
    Path("log.csv").write_text("0\n1\n1\n0\n")
    line = "run apple_tasting --outcomes log.csv --learner uniform --seeds 8"
    assert "--no-header" in run_command(line, 2)[1]
    assert "Read 4 rounds from log.csv, starting at line 1" in run_command(f"{line} --no-header")[1]
    assert "Read 3 rounds from log.csv, starting at line 2" in run_command(f"{line} --header")[1]


def test_run_reads_rewards_only_with_option(run_command):
    Path("log.csv").write_text("click0,click1\n" + "1,0\n" * 4)
    line = "run bandit:k=2 --outcomes log.csv --learner uniform --seeds 8 --out out"
    assert "--rewards" in run_command(line, 2)[1]
    run_command(f"{line} --rewards")
    stored = pm.load_results("out")
    np.testing.assert_array_equal(stored.regret.sel(round=4), stored.action_counts.sel(action=1))


@pytest.mark.parametrize(
    ("line", "filename"),
    [("analyze apple_tasting --plot", "a.svg"), ("plot r.nc --out", "a.png"), ("table r.nc --out", "a.tex")],
)
def test_output_replaces_only_unmodified_pmjax_file(run_command, monkeypatch, line, filename):
    monkeypatch.setattr(PaperFigure, "savefig", lambda self, stream, **_: stream.write(b"figure"))
    pm.save_results([make_result()], "r.nc")
    line = f"{line} {filename}"
    file = Path(filename)
    file.write_text("the user's file")
    assert "--overwrite" in run_command(line, 2)[1]
    assert file.read_text() == "the user's file"
    run_command(f"{line} --overwrite")
    run_command(line)
    edited = file.read_bytes() + b"% an edit"
    file.write_bytes(edited)
    assert "--overwrite" in run_command(line, 2)[1]
    assert file.read_bytes() == edited


@pytest.mark.parametrize("target", ["pmjax.cli.components.make_game", "pmjax.files.tables._parse_csv"])
def test_internal_value_error_keeps_its_traceback(run_command, monkeypatch, target):
    Path("loss.csv").write_text("1,0\n0,1\n")
    monkeypatch.setattr(target, lambda *_: np.zeros(2) + np.zeros(3))
    with pytest.raises(ValueError, match="broadcast"):
        main(["analyze", "loss.csv", "--feedback", "loss.csv"])


def test_internal_value_error_in_study_keeps_its_traceback(run_command, monkeypatch):
    Path("study.toml").write_text(STUDY)
    monkeypatch.setattr("pmjax.sweeps.factories._find_source", lambda *_: np.zeros(2) + np.zeros(3))
    with pytest.raises(ValueError, match="broadcast"):
        main(["sweep", "study.toml", "--dry-run"])


@pytest.mark.parametrize("method", ["validate", "for_game", "setup"])
def test_value_error_from_user_code_is_reported_as_input_error(run_command, method):
    source = f"class Invalid(Coin):\n    def {method}(self, *arguments):\n        raise ValueError('heads is too low')"
    Path("mine.py").write_text(USER_MODULE + source)
    Path("study.toml").write_text(STUDY.replace('"uniform"', '"mine:Invalid"'))
    for line in f"{RUN_COMMAND} --learner mine:Invalid", "sweep study.toml --dry-run":
        assert "heads is too low" in run_command(line, 2)[1]


def test_run_loads_user_defined_learner_and_environment(run_command):
    Path("mine.py").write_text(USER_MODULE)
    line = "run apple_tasting --learner mine:Coin:heads=1/1 --environment mine:Always:x=0 --horizon 50 --seeds 8 --json"
    assert json.loads(run_command(line)[0]) == [{"learner": "coin(heads=1)", "regret": 50, "stderr": 0}]


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_output_escapes_unencodable_characters(run_command, monkeypatch, encoding):
    game = pm.Game([[1, 0], [0, 1]], [["-", "-"], ["✗", "✓"]], ["α", "β"], ["γ", "δ"], "ν-game")
    Path("g.json").write_text(json.dumps(game.to_dict()))
    Path("study.toml").write_text(STUDY.replace('name = "apple_tasting"', 'file = "g.json"'))
    run = RUN_COMMAND.replace("apple_tasting", "g.json") + " --learner uniform"
    for line in "analyze g.json", run, "sweep study.toml --dry-run", "sweep study.toml --out out":
        stream = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
        monkeypatch.setattr(sys, "stdout", stream)
        run_command(line)
        assert rb"\u03bd-game" in stream.buffer.getvalue()


@pytest.mark.slow
def test_run_and_sweep_save_and_report_failed_runs(run_command, monkeypatch):
    class Broken(pm.Learner):
        def probabilities(self, data, state, now):
            return jnp.ones(2)

    monkeypatch.setitem(LEARNERS, "broken", Broken)
    out, err = run_command(f"{RUN_COMMAND} --learner broken --out out --json", 1)
    assert json.loads(out)[0]["regret"] is None and "8 of 8 runs of broken failed" in err
    with pytest.warns(RuntimeWarning):
        assert pm.load_results("out").failed.all()
    Path("study.toml").write_text(STUDY.replace("uniform", "broken"))
    assert "8 runs failed" in run_command("sweep study.toml --out sweep_output", 1)[1]
    assert Path("sweep_output/summary.csv").exists()


@pytest.mark.slow
def test_run_and_sweep_print_convergence_warning(run_command):
    source = (
        "class Inexact(Coin):\n    def totals(self, data, state):\n        return {'unconverged_rounds': jnp.ones(())}"
    )
    Path("mine.py").write_text(USER_MODULE + source)
    Path("study.toml").write_text(STUDY.replace('"uniform"', '"mine:Inexact"'))
    for line in f"{RUN_COMMAND} --learner mine:Inexact", "sweep study.toml --out out":
        assert "Warning: The solver of" in run_command(line)[1]


@pytest.mark.slow
def test_plot_supports_every_kind_and_option(run_command, monkeypatch):
    learners = pm.BOBW(), pm.BOBWGlobal(c2=0.1), pm.BOBWGlobal(c2=0.5)
    environments = [pm.Stochastic([0.4, 0.6]), *(pm.Corrupted([0.4, 0.6], budget) for budget in (1, 5))]
    pm.save_results(
        [make_result(learner, environment=environment) for learner in learners for environment in environments], "r.nc"
    )
    figures = []
    monkeypatch.setattr(PaperFigure, "savefig", lambda self, *_, **__: figures.append(self))

    def plot_axes(options):
        run_command(f"plot r.nc {options}")
        return figures[-1].axes

    (ax,) = plot_axes("--where environment=stochastic --where c2=1/2 --lower-bound --scale log-x --quantiles 10%,0.9")
    assert ax.get_legend_handles_labels()[1][:2] == ["BOBW", "BOBW-global (c2=0.5)"] and len(ax.lines) == 3
    assert (ax.get_xscale(), ax.get_yscale(), ax.get_ylabel()) == ("log", "linear", "regret (median, 10–90%)")
    axes = plot_axes("--x budget --columns learner --width 5 --height 2 --share-y --title Mine")
    assert [ax.lines[0].get_xdata().tolist() for ax in axes] == [[1, 5]] * 3
    assert figures[-1].get_size_inches().tolist() == [5, 2] and figures[-1].get_suptitle() == "Mine"
    assert len(plot_axes("--log")[0].lines) == 5 and len(plot_axes("--scale log --slopes 1/3")[0].lines) == 4
    assert len(plot_axes("--kind boxes --where learner=BOBW --log")[0].patches) == 3
    assert plot_axes("--kind heat-map --rows c2 --columns budget")[0].images[0].get_array().shape == (2, 2)
    assert (
        plot_axes("--kind actions --where learner=bobw --where environment=Stochastic --title p")[0].get_title() == "p"
    )
    for options, message in [
        ("--where learner=bow", "Did you mean 'bobw'"),
        ("--where bobw", "NAME=VALUE"),
        ("--x budgt", "Did you mean 'budget'"),
        ("--kind boxes --rows game", "--rows does not apply"),
        ("--kind heat-map --x budget", "--x does not apply"),
        ("--width wide", "'column' or 'page'"),
        ("--quantiles 10,90", "such as (0.1, 0.9)"),
        ("--quantity clean_regret", "Record it"),
    ]:
        assert message in run_command(f"plot r.nc {options}", 2)[1]


def test_plot_and_table_aggregate_over_games(run_command, monkeypatch):
    games = APPLES, pm.games.matching_pennies()
    results = [make_result(learner, game) for game in games for learner in (pm.BOBW(), pm.CBP())]
    pm.save_results(results, "r.nc")
    expected = pm.table(results, baseline="cbp", aggregate_over="game").to_text()
    assert run_command("table r.nc --aggregate-over game --baseline cbp")[0] == expected
    figures = []
    monkeypatch.setattr(PaperFigure, "savefig", lambda self, *_, **__: figures.append(self))
    run_command("plot r.nc --aggregate-over game")
    run_command("plot r.nc --kind profile --title Mine")
    assert [figure.get_suptitle() for figure in figures] == ["2 games, Stochastic", "Mine"]
    assert "must be 'game'" in run_command("plot r.nc --aggregate-over seed", 2)[1]


@pytest.mark.slow
def test_commands_select_experiment_and_report_skipped_cases(run_command):
    second_experiment = """
[[experiment]]
game = "label_efficient"
learners = ["uniform", "bobw_local"]
environment = { name = "stochastic", distribution = "uniform" }
skip_unsupported = true
"""
    Path("study.toml").write_text(STUDY + second_experiment)
    assert "Skipped 1 case" in run_command("sweep study.toml --out out")[0]
    printed = run_command("table out --where experiment=2")[0]
    assert "Label efficient" in printed and "Apple" not in printed
    assert "skipped 1 unsupported case of BOBW-local" in printed
    assert [case["learner"] for case in pm.summary(pm.load_results("out")).attrs["skipped"]] == ["bobw_local"]
    assert "Choose from: 1, 2" in run_command("plot out --where experiment=3", 2)[1]
    make_result().save("r.nc")
    assert "do not record" in run_command("plot r.nc --where experiment=1", 2)[1]


def test_printed_summary_shortens_long_arrays(capsys):
    games = map(pm.games.dynamic_pricing, (3, 7))
    results = [make_result(game=x, environment=pm.Stochastic(np.full(x.n_actions, 1 / x.n_actions))) for x in games]
    print_summary(collect_cases(results))
    printed = capsys.readouterr().out
    assert printed.startswith("Stochastic, 6 runs of 50 rounds") and max(map(len, printed.splitlines())) < 100


def test_table_output_matches_python_api(run_command):
    Path("study.toml").write_text(STUDY)
    run_command("sweep study.toml --out out")
    results = pm.load_results("out")
    assert run_command("table out")[0] == pm.table(results).to_text()
    run_command("table out --baseline bobw_global:c2=0.3 --round 1e1 --out t.tex")
    assert Path("t.tex").read_text() == pm.table(results, baseline="BOBW-global (c2=0.3)", round=10).to_latex()
    comparison = pm.compare(results, "bobw_global(c2=0.3)")
    final = results.regret.sel(round=50).values
    np.testing.assert_allclose(comparison.difference, (final[:2] - final[2]).mean(axis=1), rtol=1e-6)
    rows = run_command("table out --format csv --where c2=0.1")[0].splitlines()
    assert [row.split(",")[0] for row in rows] == ["Learner", "Uniform", "BOBW-global (c2=0.1)"]
    assert "Cannot write a table" in run_command("table out --out t.pdf", 2)[1]


def test_sweep_output_can_be_resumed_and_plotted(run_command):
    Path("study.toml").write_text(STUDY)
    assert "3 of 3 units to do" in run_command("sweep study.toml --out out --dry-run")[0] and not Path("out").exists()
    assert run_command("sweep study.toml --out out")[0].count("bobw_global") == 2
    assert "0 of 3 units to do" in run_command("sweep study.toml --out out --dry-run")[0]
    run_command("plot out --log")
    assert Path("out/regret.png").exists()
    assert "results of a sweep" in run_command(f"{RUN_COMMAND} --learner uniform --out out --overwrite", 2)[1]
    Path("study.toml").write_text(STUDY.replace("c2 =", "c22 ="))
    assert "study.toml: experiment 1: learner 2" in run_command("sweep study.toml --out out", 2)[1]


@pytest.mark.parametrize(
    "line, message",
    [
        ("analyze dynamic_prizing:cost=0.5", "Did you mean 'dynamic_pricing'"),
        ("analyze missing.toml", "cannot be read"),
        ("analyze loss.csv", "--feedback"),
        ("analyze bandit:k=two", "'two'"),
        ("analyze bandit:3", "key=value"),
        ("analyze bandit --plot picture", ".png"),
        ("run apple_tasting", "--distribution with 2"),
        ("run apple_tasting --distribution 0.4,most", "finite numbers"),
        ("run apple_tasting --distribution 0.45,0.54", "sums to 0.99"),
        (f"{RUN_COMMAND} --horizon 100.000", "could be 100 or 100000"),
        (f"{RUN_COMMAND} --seeds 1.000", "could be 1 or 1000"),
        (f"{RUN_COMMAND} --checkpoints 1,000,10,000", "commas separate"),
        (f"{RUN_COMMAND} --checkpoints 1,500", "Write 1500 or [1,500]"),
        (f"{RUN_COMMAND} --rewards", "'rewards'"),
        (f"{RUN_COMMAND} --learner absent:Mine", "no module 'absent'"),
        (f"{RUN_COMMAND} --engine lane", "Did you mean 'lanes'"),
        ("run apple_tasting --distribution 1", "has 1 probabilities"),
        (f"{RUN_COMMAND} --learner uniform --learner bobw_globl --out out", "Did you mean 'bobw_global'"),
        (f"{RUN_COMMAND} --learner uniform --learner bobw_global:c2=-1 --out out", "c2 is -1"),
        (f"{RUN_COMMAND} --learner uniform --learner uniform", "twice"),
        (f"{RUN_COMMAND} --learner uniform --horizon many", "horizon is 'many'"),
        (f"{RUN_COMMAND} --learner uniform --seeds 1e12", "limit"),
        (f"{RUN_COMMAND} --learner uniform --out file/out", "Cannot create output directory"),
        (f"{RUN_COMMAND} --environment corrupted", "'budget'"),
        (f"{RUN_COMMAND} --environment stochastic:distribution=1,0", "both"),
        (f"{RUN_COMMAND} --outcomes file", "Give one of them"),
        (f"{RUN_COMMAND} --column a", "--outcomes"),
        (f"{RUN_COMMAND} --horizn 3", "--horizon"),
        ("sweep study.toml", "--out"),
        ("plot .", "holds neither"),
        ("plot file", "damaged"),
    ],
)
def test_invalid_input_is_reported_before_simulation(run_command, monkeypatch, line, message):
    Path("file").write_text("text")
    monkeypatch.delattr("pmjax.run.simulation.RunBatch.advance")
    out, err = run_command(line, 2)
    assert message in err and not out and not Path("out").exists()


@pytest.mark.slow
def test_sweep_saves_progress_on_sigint(tmp_path):
    study = tmp_path / "study.toml"
    out = tmp_path / "out"
    study.write_text(
        STUDY.replace("50", "2_000_000_000").replace(', { name = "bobw_global", grid = { c2 = [0.1, 0.3] } }', "")
    )
    # A test run in the background inherits an ignored SIGINT.
    code = "import signal, pmjax.cli; signal.signal(signal.SIGINT, signal.default_int_handler); pmjax.cli.main()"
    command = [sys.executable, "-c", code, "sweep", study, "--out", out, "--save-every", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not list(out.glob("units/*.npz")) and process.poll() is None:
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            _, err = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 130 and "Traceback" not in err
    assert 0 < pm.plan_sweep(study, out).rounds_left < 8 * 2_000_000_000
