"""The requests of one caller, which finish or fail together, and the ways to hear of them."""

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, Protocol

from jaxpaged.activity import Task
from jaxpaged.engine import Request, Update


class Processor(Protocol):
    """Turns one request's updates into the output that its caller gets."""

    request: Request

    def record(self, update: Update) -> list[int]:
        """Takes in a step's results, and returns the samples that must stop."""

    def take(self) -> Any:
        """Returns what the request has gained since the last call, or None."""

    def whole(self) -> Any:
        """Returns the output of the finished request."""


class Call:
    """The requests of one caller, who waits until the call is ``done``."""

    def __init__(self, processors: Sequence[Processor], is_streamed: bool = False) -> None:
        self.processors = {processor.request: processor for processor in processors}
        tenant = object()
        for request in self.processors:
            request.tenant = tenant if request.tenant is None else request.tenant
            # By thread, so that `generate_each` or a loop over `submit` is one batch.
            request.caller, request.is_streamed = threading.current_thread(), is_streamed
        self.error: BaseException | None = None
        self.task = _task([processor.request for processor in processors])
        self._unfinished = len(processors)

    @property
    def requests(self) -> list[Request]:
        return list(self.processors)

    @property
    def done(self) -> bool:
        return self.error is not None or not self._unfinished

    @property
    def should_wake(self) -> bool:
        """Whether a thread that waits for it should wake."""
        return self.done

    def record(self, update: Update) -> list[int]:
        """Takes in a step's results, and returns the samples that must stop."""
        stopped = self.processors[update.request].record(update)
        self.task.advance(len(update.tokens) if update.request.samples else update.num_computed)
        return stopped

    def count_finished(self, request: Request) -> None:
        self._unfinished -= 1
        undrawn = sum(sample.max_tokens - len(sample.token_ids) for sample in request.samples)
        self.task.total = (self.task.total or 0) - undrawn

    def notify(self) -> None:
        """Runs the user's own code, if there is any, while the engine is not locked."""


class StreamCall(Call):
    """A call that is read as it goes. It advances only while someone drives the engine."""

    def __init__(self, processor: Processor) -> None:
        super().__init__([processor], is_streamed=True)
        self.pieces: collections.deque[str] = collections.deque()

    @property
    def should_wake(self) -> bool:
        return self.done or bool(self.pieces)

    def record(self, update: Update) -> list[int]:
        stopped = super().record(update)
        if (gain := self.processors[update.request].take()) and (text := gain.outputs[0].text):
            self.pieces.append(text)
        return stopped


class FutureCall(Call):
    """A call with a future, which stays pending to the end so that it can be cancelled."""

    def __init__(self, processor: Processor, on_update: Callable[[Any], object] | None) -> None:
        super().__init__([processor], is_streamed=on_update is not None)
        self.future: Future[Any] = Future()
        self._processor, self._on_update = processor, on_update

    def notify(self) -> None:
        if self.future.done():
            return
        try:
            if self._on_update and self.error is None and (gain := self._processor.take()):
                self._on_update(gain)
        except BaseException as error:  # It is this request's alone, whichever thread runs it.
            self.error = error
        with contextlib.suppress(InvalidStateError):  # It has just been cancelled.
            if self.error is not None:
                self.future.set_exception(self.error)
            elif self.done:
                self.future.set_result(self._processor.whole())


def _task(requests: list[Request]) -> Task:
    if to_draw := sum(sample.max_tokens for request in requests for sample in request.samples):
        return Task("generating", to_draw, "token")
    known = sum(max(x.context.num_computed if x.context else 0, x.history.start) for x in requests)
    return Task("reading", max(sum(len(x.token_ids) for x in requests) - known, 1), "token")
