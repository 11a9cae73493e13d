"""The requests of one caller, which finish or fail together, and the ways to hear of them."""

import collections
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

from jaxpaged.activity import Task
from jaxpaged.api.collector import Collector
from jaxpaged.api.outputs import RequestOutput
from jaxpaged.engine.request import Request, Update


class Call:
    """Its caller waits until it is ``done``."""

    def __init__(self, collectors: list[Collector], is_streamed: bool = False) -> None:
        self.collectors = {collector.request: collector for collector in collectors}
        tenant = object()
        for request in self.collectors:
            request.tenant = tenant if request.tenant is None else request.tenant
            # By thread, so that `generate_each` or a loop over `submit` is one batch.
            request.caller, request.is_streamed = threading.current_thread(), is_streamed
        self.error: BaseException | None = None
        self.task = _task([collector.request for collector in collectors])
        self._unfinished = len(collectors)

    @property
    def requests(self) -> list[Request]:
        return list(self.collectors)

    @property
    def done(self) -> bool:
        return self.error is not None or not self._unfinished

    @property
    def has_news(self) -> bool:
        """Whether a thread that waits for it should wake."""
        return self.done

    def record(self, update: Update) -> list[int]:
        """Returns the samples that have reached a stop string."""
        stopped = self.collectors[update.request].record(update)
        self.task.advance(len(update.tokens) if update.request.samples else update.num_computed)
        return stopped

    def count_finished(self, request: Request) -> None:
        self._unfinished -= 1
        undrawn = sum(sample.max_tokens - len(sample.token_ids) for sample in request.samples)
        self.task.total = (self.task.total or 0) - undrawn

    def notify(self) -> None:
        """Runs the user's own code, if there is any, while the engine is not locked."""


class StreamCall(Call):
    """It gains only while someone drives the engine, and nothing waits for it but its reader."""

    def __init__(self, collector: Collector) -> None:
        super().__init__([collector], is_streamed=True)
        self.pieces: collections.deque[str] = collections.deque()

    @property
    def has_news(self) -> bool:
        return self.done or bool(self.pieces)

    def record(self, update: Update) -> list[int]:
        stopped = super().record(update)
        if (gain := self.collectors[update.request].take()) and (text := gain.outputs[0].text):
            self.pieces.append(text)
        return stopped


class FutureCall(Call):
    """Its future stays pending to the end, since a running one could not be cancelled."""

    def __init__(
        self, collector: Collector, on_update: Callable[[RequestOutput], object] | None
    ) -> None:
        super().__init__([collector], is_streamed=on_update is not None)
        self.future: Future[RequestOutput] = Future()
        self._collector, self._on_update = collector, on_update

    def notify(self) -> None:
        if self.future.done():
            return
        try:
            if self._on_update and self.error is None and (gain := self._collector.take()):
                self._on_update(gain)
        except BaseException as error:  # It is this request's alone, whichever thread runs it.
            self.error = error
        with contextlib.suppress(InvalidStateError):  # It has just been cancelled.
            if self.error is not None:
                self.future.set_exception(self.error)
            elif self.done:
                self.future.set_result(self._collector.whole())


def _task(requests: list[Request]) -> Task:
    if to_draw := sum(sample.max_tokens for request in requests for sample in request.samples):
        return Task("generating", to_draw, "token")
    known = sum(request.context.num_computed for request in requests if request.context)
    return Task("reading", max(sum(len(x.token_ids) for x in requests) - known, 1), "token")
