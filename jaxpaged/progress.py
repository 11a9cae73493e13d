"""One line on stderr that says what a long call is doing, and goes when the call returns."""

import contextlib
import contextvars
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from tqdm import tqdm

from jaxpaged import activity
from jaxpaged.activity import Task

DELAY = 2.0  # seconds that a call may take in silence
_TICK = 0.1  # seconds between redraws
_WIDTH = 100  # columns, at most

# A terminal's escape sequences. Unlike a newline, _DOWN keeps the column.
_DOWN, _UP, _SAVE_CURSOR, _RESTORE_CURSOR = "\x1bD", "\x1b[A", "\x1b7", "\x1b8"
_ERASE_AFTER_CURSOR = "\x1b[J"


class Progress:
    """``True`` and ``False`` force the bar. ``None`` shows it on a terminal or in a notebook."""

    def __init__(self, show: bool | None = None) -> None:
        if not isinstance(show, bool | None):
            raise TypeError(f"progress must be True, False or None, not {show!r:.80}")
        self._show = show

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        """Shows the block's activity once it has lasted ``DELAY``. The outermost block decides."""
        if activity.current.get() is not None:
            yield
            return
        wait = _Wait()
        try:
            activity.current.set(wait.tasks)
            if self._show or (self._show is None and (_in_notebook() or _is_terminal(sys.stderr))):
                _display.add(wait)
            yield
        finally:
            activity.current.set(None)
            _display.remove(wait)


@dataclasses.dataclass(eq=False)
class _Wait:
    """A call that has not returned."""

    tasks: list[Task] = dataclasses.field(default_factory=list)
    began: float = dataclasses.field(default_factory=time.monotonic)
    # A notebook tells by the context which cell some output belongs to.
    context: contextvars.Context = dataclasses.field(default_factory=contextvars.copy_context)


class _Display:
    """Follows the oldest wait of all threads. It draws from its own, since theirs are blocked."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waits: list[_Wait] = []
        self._ticking = False
        self._line: _Line | None = None

    def add(self, wait: _Wait) -> None:
        with self._lock:
            self._waits.append(wait)
            if not self._ticking:
                threading.Thread(target=self._tick, name="jaxpaged-progress", daemon=True).start()
                self._ticking = True

    def remove(self, wait: _Wait) -> None:
        """Erases the wait's line at once, so that the caller is free to print."""
        if wait not in self._waits:
            return
        self._waits.remove(wait)  # Ctrl-C may come while the lock is awaited.
        with self._lock:
            self._erase_if_over()

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK)
            with self._lock:
                self._erase_if_over()
                if not (waits := self._waits.copy()):
                    self._ticking = False
                    return
                if time.monotonic() - waits[0].began >= DELAY and sys.stderr:
                    self._line = self._line or _Line(waits[0], sys.stderr)
                    self._line.wait.context.run(self._line.draw, _foremost(waits))

    def _erase_if_over(self) -> None:
        if self._line and self._line.wait not in self._waits:
            self._line.erase()
            self._line = None


def _foremost(waits: list[_Wait]) -> Task:
    # Threads share steps, so whichever one compiles holds up the rest.
    if any(activity.COMPILING in wait.tasks for wait in waits):
        return activity.COMPILING
    return next(reversed(waits[0].tasks.copy()), Task("working"))


class _Line:
    """tqdm formats it, but would draw over the line of a reply that is being streamed."""

    def __init__(self, wait: _Wait, stream: TextIO) -> None:
        self.wait = wait
        self._stream = stream
        self._text = ""
        self._moves_cursor = _is_terminal(stream) and os.environ.get("TERM") != "dumb"
        self._ascii = "utf" not in str(getattr(stream, "encoding", "")).lower()

    def draw(self, task: Task) -> None:
        text = self._format(task)
        if self._moves_cursor:  # The bar goes under the cursor's line, after a scroll if need be.
            room = _DOWN + _UP + _ERASE_AFTER_CURSOR
            self._write(f"{room}{_SAVE_CURSOR}{_DOWN}\r{text}{_RESTORE_CURSOR}")
        elif text != self._text:
            self._write("\r" + text.ljust(len(self._text)))
        self._text = text

    def erase(self) -> None:
        self._write(_ERASE_AFTER_CURSOR if self._moves_cursor else f"\r{' ' * len(self._text)}\r")

    def _format(self, task: Task) -> str:
        now, done, total = time.monotonic(), task.done, task.total
        if total:
            layout = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]"
        else:
            layout = "{desc}: {n_fmt} [{elapsed}, {rate_fmt}]" if done else "{desc} [{elapsed}]"
        return tqdm.format_meter(
            min(done, total or done),
            total or None,
            elapsed=now - self.wait.began,
            rate=done / max(now - task.began, _TICK),
            prefix=task.label,
            unit=task.unit,
            unit_scale=(total or done) >= 10_000,
            ncols=self._width(),
            ascii=self._ascii,
            bar_format=layout,
        )

    def _width(self) -> int:
        try:
            columns = os.get_terminal_size(self._stream.fileno()).columns
        except (AttributeError, OSError, ValueError):
            columns = 0
        return min(columns or 80, _WIDTH) - 1  # A full line would wrap.

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # A closed stderr must not fail the call.
            self._stream.write(text)
            self._stream.flush()


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty() and not _in_notebook()
    except (AttributeError, ValueError):  # There is no stream, or it is closed.
        return False


def _in_notebook() -> bool:
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_shell is not None and hasattr(get_shell(), "kernel")


_display = _Display()
