"""One line on stderr that says what a long call is doing, and goes when the call returns."""

import contextlib
import contextvars
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Iterator

from tqdm import tqdm

from jaxpaged import validate
from jaxpaged.activity import COMPILING, Task, current

DELAY = 2.0  # Seconds that a call may take in silence.
_TICK = 0.1  # Seconds between redraws.

# On a terminal, the bar is under the cursor's line, which may hold part of a streamed reply.
_ERASE = "\x1b[J"
# Go down and up, which may scroll. Erase, save the cursor, write one line down unwrapped, go back.
_UNDER_CURSOR = "\x1bD\x1b[A" + _ERASE + "\x1b7\x1bD\r\x1b[?7l{}\x1b[?7h\x1b8"

# The calls of all threads, oldest first. A notebook finds a call's cell by its context.
_calls: dict[int, tuple[list[Task], contextvars.Context]] = {}
_lock = threading.RLock()
_has_ticker = threading.Lock()  # It is taken once, to start the thread that draws for all calls.
_has_calls = threading.Event()  # That thread sleeps while there are none.
_shown = ""


@dataclasses.dataclass(frozen=True)
class Progress:
    """Whether calls show a bar: always, never, or with ``None`` on a terminal or in a notebook."""

    show: bool | None = None

    def __post_init__(self) -> None:
        validate.instance("progress", self.show, bool | None, "True, False or None")

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        """Shows the block's activity once it has lasted ``DELAY``. The outermost block decides."""
        if current.get():
            yield
            return
        tasks = [Task("working")]
        try:
            current.set(tasks)
            if self.show or (self.show is None and (_in_notebook() or _on_terminal())):
                with _lock:
                    _calls[id(tasks)] = tasks, contextvars.copy_context()
                    _has_calls.set()
                if _has_ticker.acquire(blocking=False):
                    threading.Thread(target=_tick, name="jaxpaged-progress", daemon=True).start()
            yield
        finally:
            current.set(None)
            if _calls.pop(id(tasks), None):
                _redraw()  # At once, so that the caller is free to print.


def _tick() -> None:
    while _has_calls.wait():
        time.sleep(_TICK)
        _redraw()


def _redraw() -> None:
    with _lock:
        if not (calls := list(_calls.values())):
            _has_calls.clear()
        tasks, context = calls[0] if calls else ([], None)
        if context and time.monotonic() - tasks[0].began >= DELAY:
            # Threads share steps, so one that compiles holds up all.
            task = COMPILING if any(COMPILING in x for x, _ in calls) else tasks[-1]
            context.run(_write, _bar(task, tasks[0].began))
        elif _shown:
            _write("")


def _bar(task: Task, began: float) -> str:
    done, total, now = task.done, task.total, time.monotonic()
    return tqdm.format_meter(
        min(done, total or done),
        total,
        elapsed=now - began,
        prefix=task.label,
        ascii=" =",
        unit=task.unit,
        unit_scale=(total or done) >= 10_000,
        rate=done / max(now - task.began, _TICK),
        bar_format=None if total or done else "{desc} [{elapsed}]",
    )


def _write(bar: str) -> None:
    """Replaces the line's text. A stderr that is missing or closed must not fail the call."""
    global _shown
    if _on_terminal() and os.environ.get("TERM") != "dumb":
        codes = _UNDER_CURSOR.format(bar) if bar else _ERASE
    elif bar == _shown:  # A notebook or a log would keep each repeat.
        return
    else:
        codes = "\r" + bar.ljust(len(_shown)) + ("" if bar else "\r")
    _shown = bar
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(codes)
        sys.stderr.flush()


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty() and not _in_notebook()
    except (AttributeError, ValueError):  # There is no stream, or it is closed.
        return False


def _in_notebook() -> bool:
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_shell is not None and hasattr(get_shell(), "kernel")
