"""Workers that each hold a state, such as an ``LLM``, and are dealt items of work."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

State = TypeVar("State")
Item = TypeVar("Item")
Result = TypeVar("Result")


class WorkerLost(RuntimeError):
    """Stands for the result of an item that has ended every worker that tried it."""


class Workers(abc.ABC, Generic[State]):
    """Each makes its state when it is first asked for something."""

    count: int

    @abc.abstractmethod
    def agreed(self, function: Callable[[State], Result]) -> Result:
        """Returns what a function gives on every worker. Raises if they differ."""

    @abc.abstractmethod
    def map(
        self, function: Callable[[State, Item], Result], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Result | WorkerLost]]:
        """Yields each item once with its result, as they finish. It reads no item ahead."""


class InProcess(Workers[State]):
    """One worker, which is this process."""

    count = 1

    def __init__(self, make_state: Callable[[], State]) -> None:
        self.state = functools.cache(make_state)

    def agreed(self, function: Callable[[State], Result]) -> Result:
        return function(self.state())

    def map(
        self, function: Callable[[State, Item], Result], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Result]]:
        return ((item, function(self.state(), item)) for item in items)
