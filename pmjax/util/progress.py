"""A single progress line on standard error, for operations that take more than a second.

tqdm formats the line, but redraws only on updates. A background thread draws it here, so the clock keeps running
during a compilation or a long linear program, and short calls do not import tqdm. Nested operations share the line.
"""

import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

DELAY_SECONDS = 1.0
REFRESH_SECONDS = 0.2


@dataclass(eq=False)
class ProgressBar:
    """The progress of an operation that has completed `n` of `total` units. The caller may increase `total`."""

    title: str
    total: int
    n: int
    unit: str
    is_visible: bool
    start_time: float = field(default_factory=time.monotonic)
    first_update: tuple[float, int] | None = None  # its time and `n`; the rate excludes the set-up before it

    def update(self, increment: int = 1) -> None:
        self.n += increment
        self.first_update = self.first_update or (time.monotonic(), self.n)


class _ProgressLine:
    """The open bars, outermost first, and the text that is currently displayed."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.bars: list[ProgressBar] = []
        self.text = ""
        self.stop_event = threading.Event()

    def add_bar(self, bar: ProgressBar) -> None:
        with self.lock:
            # Start a new thread each time, because a notebook sends a thread's output to the cell that started it.
            if bar.is_visible and not self.bars:
                self.stop_event = threading.Event()
                threading.Thread(target=self._refresh_until, args=[self.stop_event], daemon=True).start()
            self.bars.append(bar)

    def remove_bar(self, bar: ProgressBar) -> None:
        with self.lock:
            self.bars.remove(bar)
            if not self.bars:
                self.stop_event.set()
                self._display_text("")

    def _refresh_until(self, stop_event: threading.Event) -> None:
        stop_event.wait(DELAY_SECONDS)
        while not stop_event.is_set():
            bars = list(self.bars)
            text = _format_bars(bars) if bars and all(bar.is_visible for bar in bars) else ""
            with self.lock:
                if not stop_event.is_set():
                    self._display_text(text)
            stop_event.wait(REFRESH_SECONDS)

    def _display_text(self, text: str) -> None:
        if text != self.text and sys.stderr:
            print("\r" + text.ljust(len(self.text)), end="" if text else "\r", file=sys.stderr, flush=True)
            self.text = text


def _format_bars(bars: list[ProgressBar]) -> str:
    """Return the meter of the outermost bar that has a count, with the title of the innermost bar."""
    from tqdm import tqdm

    bar = next((bar for bar in bars if bar.total or bar.n), bars[0])
    now = time.monotonic()
    title = bar.title if bars[-1].title == bar.title else f"{bar.title} ({bars[-1].title})"
    if not (bar.total or bar.n):
        return f"{title}: {tqdm.format_interval(now - bar.start_time)}"
    first_time, first_count = bar.first_update or (bar.start_time, bar.n)
    return tqdm.format_meter(
        bar.n,
        bar.total or None,
        now - bar.start_time,
        shutil.get_terminal_size((100, 24)).columns - 1,
        title,
        ascii="utf" not in str(getattr(sys.stderr, "encoding", "")).lower(),
        unit=f" {bar.unit}",
        unit_scale=bar.total > 9999,
        rate=(bar.n - first_count) / max(now - first_time, 1e-9),
    )


_line = _ProgressLine()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_line.__init__)  # type: ignore[misc]


@contextmanager
def progress_bar(
    title: str, total: int, visible: bool | None, initial: int = 0, unit: str = "rounds"
) -> Iterator[ProgressBar]:
    """Display a bar that counts from `initial` to `total`.

    Args:
        visible: False also hides nested bars. None shows the bar in a terminal or a notebook, but not in a log file.
    """
    bar = ProgressBar(title, total, initial, unit, visible is None or bool(visible))
    if visible is None and not _is_interactive():
        yield bar
        return
    _line.add_bar(bar)
    try:
        yield bar
    finally:
        _line.remove_bar(bar)


@contextmanager
def show_spinner(title: str, visible: bool = True) -> Iterator[None]:
    """Display `title` and the elapsed time, for an operation with nothing to count. It also works as a decorator."""
    with progress_bar(title, 0, None if visible else False):
        yield


def _is_interactive() -> bool:
    return "ipykernel" in type(sys.stderr).__module__ or bool(getattr(sys.stderr, "isatty", bool)())
