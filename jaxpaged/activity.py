"""What a call is doing while its caller waits. Any layer reports here; ``progress`` draws it."""

import contextvars
import dataclasses
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax


@dataclasses.dataclass(eq=False)
class Task:
    """A piece of work and how far it is. Any thread may update it, but only one at a time."""

    label: str
    total: int | None = None
    unit: str = ""
    done: int = 0
    began: float = dataclasses.field(default_factory=time.monotonic)

    def advance(self, count: int) -> None:
        self.done += count


COMPILING = Task("compiling")

# The unfinished tasks of the call that this context serves, innermost last. None outside a call.
current: contextvars.ContextVar[list[Task] | None] = contextvars.ContextVar("tasks", default=None)


def doing(label: str, total: int | None = None, unit: str = "") -> AbstractContextManager[Task]:
    return working_on(Task(label, total, unit))


@contextmanager
def working_on(task: Task) -> Iterator[Task]:
    """Makes ``task`` the innermost task of the current call, for the length of the block."""
    tasks = current.get() or []
    tasks.append(task)
    try:
        yield task
    finally:
        tasks.remove(task)


# JAX records a scalar when it begins to trace, lower or compile, and a duration when it ends.
_COMPILE_EVENTS = "/jax/core/compile/"


def _on_begin(event: str, value: float, **_: Any) -> None:
    if (tasks := current.get()) and event.startswith(_COMPILE_EVENTS):
        tasks.append(COMPILING)


def _on_end(event: str, duration_secs: float, **_: Any) -> None:
    if (tasks := current.get()) and event.startswith(_COMPILE_EVENTS) and COMPILING in tasks:
        tasks.remove(COMPILING)


jax.monitoring.register_scalar_listener(_on_begin)
jax.monitoring.register_event_duration_secs_listener(_on_end)
