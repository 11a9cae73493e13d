"""PageCounts an ``LLM``'s compiles, and keeps the long ones off the thread that hears Ctrl-C."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jax.stages import Lowered

from jaxpaged.interrupts import hears_interrupts

_counting: contextvars.ContextVar["Compiler | None"] = contextvars.ContextVar("compiler")


class Compiler:
    """Compiles one program at a time in the background, and counts all that are compiled."""

    def __init__(self) -> None:
        self.count = 0
        self._ended: threading.Event | None = None  # Ctrl-C in `join` would disown the thread.

    def counting(self) -> contextlib.AbstractContextManager[None]:
        """PageCounts each program, however small, that the block compiles."""
        return counted_by(self)

    def start(self, program: Lowered) -> None:
        """Starts compiling. JAX keeps the result, where the program's first call finds it."""
        if not (hears_interrupts() and threading.main_thread().is_alive()):
            return _compile(program)
        run, ended = contextvars.copy_context().run, threading.Event()

        def compile_and_tell() -> None:
            try:
                run(_compile, program)
            finally:
                ended.set()

        threading.Thread(target=compile_and_tell, name="jaxpaged-compile").start()
        self._ended = ended

    def is_busy_after(self, seconds: float) -> bool:
        return self._ended is not None and not self._ended.wait(seconds)


@contextlib.contextmanager
def counted_by(compiler: Compiler | None) -> Iterator[None]:
    token = _counting.set(compiler)
    try:
        yield
    finally:
        _counting.reset(token)


def _compile(program: Lowered) -> None:
    # The step compiles it again and raises the same error, where it fails the right requests.
    with contextlib.suppress(Exception):
        program.compile()


def _listen(event: str, duration_secs: float, **_: Any) -> None:
    if event.endswith("/backend_compile_duration") and (compiler := _counting.get(None)):
        compiler.count += 1


jax.monitoring.register_event_duration_secs_listener(_listen)
