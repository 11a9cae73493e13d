"""Ctrl-C ends the command with one line and status 130, wherever it lands."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator

from jaxpaged.interrupts import hears_interrupts


def report() -> int:
    print("jaxpaged: interrupted", file=sys.stderr, flush=True)
    return 128 + signal.SIGINT


def exit_at_once() -> contextlib.AbstractContextManager[None]:
    """Exits on Ctrl-C with no exception, which a C extension might swallow as it is imported."""
    return _on_interrupt(lambda: os._exit(report()))


@contextlib.contextmanager
def raise_as_interrupt() -> Iterator[None]:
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
    """Calls ``action`` on Ctrl-C, unless the signal is ignored or has another handler."""
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_default or not hears_interrupts():
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
