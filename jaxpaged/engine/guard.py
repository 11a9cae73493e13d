"""Process-wide hooks: holding back Ctrl-C, and counting compiles."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

_local = threading.local()


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[None]:
    """Delivers Ctrl-C at the end of the block. In the middle it would lose the donated pools."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if caught:
        handler(*caught[0])


@contextlib.contextmanager
def on_compile(callback: Callable[[], None]) -> Iterator[None]:
    """Calls back for each program, however small, that this thread compiles in the block."""
    outer, _local.callback = getattr(_local, "callback", None), callback
    try:
        yield
    finally:
        _local.callback = outer


def _listen(event: str, duration_secs: float, **_: Any) -> None:
    if event.endswith("/backend_compile_duration") and getattr(_local, "callback", None):
        _local.callback()


jax.monitoring.register_event_duration_secs_listener(_listen)
