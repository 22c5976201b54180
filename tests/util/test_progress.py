import io
import sys
import threading

import pytest

import pmjax as pm
from pmjax.util import progress
from pmjax.util.progress import progress_bar, show_spinner


class FakeStderr(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal
        self.condition = threading.Condition()

    def write(self, text):
        with self.condition:
            super().write(text)
            self.condition.notify_all()

    def wait_for_text(self, text):
        with self.condition:
            return self.condition.wait_for(lambda: text in self.getvalue(), timeout=60)


@pytest.fixture
def patch_stderr(monkeypatch):
    def install(is_terminal=True):
        monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
        monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.001)
        monkeypatch.setattr(sys, "stderr", FakeStderr(is_terminal))
        return sys.stderr

    return install


def test_nested_bars_share_one_line_that_refreshes_and_is_cleared(patch_stderr):
    stderr = patch_stderr()
    with pytest.raises(KeyError), show_spinner("outer"):
        assert stderr.wait_for_text("outer: 00:0")
        with progress_bar("counting", 4, True) as bar:
            bar.update(3)
            with show_spinner("compiling"):
                assert stderr.wait_for_text("counting (compiling):  75%")
        raise KeyError
    *_, last_text, cleared_text, remainder = stderr.getvalue().split("\r")
    assert "\n" not in stderr.getvalue()
    assert cleared_text.isspace() and len(cleared_text) >= len(last_text.rstrip())
    assert not remainder


def test_log_file_receives_only_explicitly_visible_bars(patch_stderr):
    stderr = patch_stderr(is_terminal=False)
    with show_spinner("outer"), progress_bar("requested", 4, True), show_spinner("inner"):
        assert stderr.wait_for_text("requested:   0%")
    assert "outer" not in stderr.getvalue() and "inner" not in stderr.getvalue()


def test_hidden_bar_hides_nested_bars(patch_stderr):
    stderr = patch_stderr()
    with show_spinner("first"):
        with show_spinner("hidden", visible=False), progress_bar("inner", 4, True):
            threading.Event().wait(0.05)
        with show_spinner("last"):
            assert stderr.wait_for_text("last")
    assert "inner" not in stderr.getvalue()


def test_slow_operations_open_bars_and_complete_them(patch_stderr, monkeypatch, tmp_path):
    patch_stderr()
    bars = []
    add_bar = progress._line.add_bar
    monkeypatch.setattr(progress._line, "add_bar", lambda bar: (bars.append(bar), add_bar(bar)))
    game = pm.games.dynamic_pricing(4, 1.2345)
    assert pm.analyze(game).game_class == "global" and pm.lower_bound(game, [0.1, 0.4, 0.3, 0.2]).constant > 0
    pm.simulate(pm.games.apple_tasting(), pm.Uniform(), pm.Stochastic([0.4, 0.6]), 1000, 8).save(tmp_path / "a.nc")
    pm.table(pm.load_results(tmp_path / "a.nc"))
    expected = {"cells", "neighbours", "observability", "lower bound", "uniform", "saving results", "loading results"}
    assert expected <= {bar.title for bar in bars}
    assert all(bar.n == bar.total for bar in bars if bar.total)
