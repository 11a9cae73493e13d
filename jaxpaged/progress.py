"""One line on stderr that says what a long call is doing, and goes when the call returns."""

import contextlib
import contextvars
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from jaxpaged import activity

DELAY = 2.0  # seconds that a call may take in silence
_TICK = 0.1  # seconds between redraws

_ERASE_AFTER_CURSOR = "\x1b[J"
# Go down and up, which may scroll. Erase, save the cursor, write one line down, and go back.
_UNDER_CURSOR = "\x1bD\x1b[A" + _ERASE_AFTER_CURSOR + "\x1b7\x1bD\r{}\x1b8"
_IGNORE_STREAM_ERRORS = contextlib.suppress(OSError, ValueError)  # They must not fail the call.


class Progress:
    """Whether calls show a bar: always, never, or with ``None`` on a terminal or in a notebook."""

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
            if self._show or (self._show is None and (_in_notebook() or _on_terminal())):
                _display.add(wait)
            yield
        finally:
            activity.current.set(None)
            _display.remove(wait)


@dataclasses.dataclass(eq=False)
class _Wait:
    """A call that has not returned."""

    tasks: list[activity.Task] = dataclasses.field(default_factory=list)
    began: float = dataclasses.field(default_factory=time.monotonic)
    # A notebook tells by the context which cell some output belongs to.
    context: contextvars.Context = dataclasses.field(default_factory=contextvars.copy_context)


class _Display:
    """Shows the oldest call of all threads. It has a thread of its own, as theirs are blocked."""

    def __init__(self) -> None:
        self.waits: list[_Wait] = []
        self._ticking = False
        self._bar: _Bar | None = None

    def add(self, wait: _Wait) -> None:
        with _Bar.get_lock():
            self.waits.append(wait)
            if not self._ticking:
                threading.Thread(target=self._tick, name="jaxpaged-progress", daemon=True).start()
                self._ticking = True

    def remove(self, wait: _Wait) -> None:
        """Erases the call's bar at once, so that the caller is free to print."""
        if wait in self.waits:
            self.waits.remove(wait)  # First, since Ctrl-C may come while the lock is awaited.
            with _Bar.get_lock():
                self._close_finished_bar()

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK)
            with _Bar.get_lock(), _IGNORE_STREAM_ERRORS:
                self._close_finished_bar()
                if not (waits := self.waits.copy()):
                    self._ticking = False
                    return
                if self._bar is not None:
                    self._bar.wait.context.run(self._bar.display)
                elif time.monotonic() - waits[0].began >= DELAY and sys.stderr:
                    self._bar = waits[0].context.run(_Bar, waits[0])

    def _close_finished_bar(self) -> None:
        if (bar := self._bar) is not None and bar.wait not in self.waits:
            self._bar = None
            with _IGNORE_STREAM_ERRORS:
                bar.close()


class _Bar(tqdm):
    """A bar for a call's innermost task. On a terminal it spares the line that has the cursor."""

    monitor_interval = 0  # It is redrawn by `_Display`.
    _lock = threading.RLock()  # With tqdm's own, `multiprocessing.set_start_method` would raise.

    def __init__(self, wait: _Wait) -> None:
        self.wait = wait
        super().__init__(leave=False, position=0, dynamic_ncols=True)

    @property
    def format_dict(self) -> dict[str, Any]:
        task, now = [activity.Task("working"), *self.wait.tasks][-1], time.monotonic()
        if any(activity.COMPILING in wait.tasks for wait in _display.waits):
            task = activity.COMPILING  # Threads share steps, so one that compiles holds up all.
        done, total = task.done, task.total
        return super().format_dict | {
            "prefix": task.label,
            "n": min(done, total or done),
            "total": total,
            "unit": task.unit,
            "unit_scale": (total or done) >= 10_000,
            "elapsed": now - self.wait.began,
            "rate": done / max(now - task.began, _TICK),
            "bar_format": None if total or done else "{desc} [{elapsed}]",
        }

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        with _IGNORE_STREAM_ERRORS:
            if not _on_terminal() or os.environ.get("TERM") == "dumb":
                return super().display(msg, pos)
            self.fp.write(_ERASE_AFTER_CURSOR if msg == "" else _UNDER_CURSOR.format(self))
            self.fp.flush()
        return False  # So `close` leaves the cursor where it is.


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty() and not _in_notebook()
    except (AttributeError, ValueError):  # There is no stream, or it is closed.
        return False


def _in_notebook() -> bool:
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_shell is not None and hasattr(get_shell(), "kernel")


_display = _Display()
