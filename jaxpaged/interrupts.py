"""Holds back Ctrl-C, which in the middle of a step would lose the donated pools."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


def hears_interrupts() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[Callable[[], bool]]:
    """Delivers Ctrl-C at the end of the block, which can ask whether one is waiting."""
    handler = signal.getsignal(signal.SIGINT)
    caught: list[Any] = []
    if not hears_interrupts() or not callable(handler):
        yield lambda: False
        return
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield lambda: bool(caught)
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
