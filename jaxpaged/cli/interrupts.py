"""Ctrl-C ends the command with one line and status 130, wherever it lands."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator


def report() -> int:
    print("jaxpaged: interrupted", file=sys.stderr, flush=True)
    return 128 + signal.SIGINT


def exiting_at_once() -> contextlib.AbstractContextManager[None]:
    """For imports, which leave nothing to clean up.

    A C extension that meets an exception as it loads may swallow it, replace it or abort.
    """
    return _on_interrupt(lambda: os._exit(report()))


@contextlib.contextmanager
def undisguised() -> Iterator[None]:
    """Raises ``KeyboardInterrupt`` where a library has turned one into an error of its own."""
    interrupted = False

    def interrupt() -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    try:
        with _on_interrupt(interrupt):
            yield
    except Exception as error:
        if interrupted:
            raise KeyboardInterrupt from error
        raise


@contextlib.contextmanager
def _on_interrupt(action: Callable[[], None]) -> Iterator[None]:
    """Changes nothing where the signal is ignored, or is somebody else's to handle."""
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_default or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
