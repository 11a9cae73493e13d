"""Carries a request's outputs from the engine's thread to the event loop."""

import asyncio
import collections
import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future

from jaxpaged import LLM, RequestOutput
from jaxpaged.server.errors import ApiError
from jaxpaged.server.metrics import Metrics
from jaxpaged.server.preprocessing import PreparedRequest
from jaxpaged.text.messages import Json

_WAKE_DELAY = 0.001  # Seconds in which the engine hands over the rest of a step's outputs.

Delta = tuple[int, RequestOutput]  # A prompt's index, and what is new in its replies.


class LoopWaker:
    """Wakes the event loop once a step. Waking it for each token would contend for the GIL."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: collections.deque[asyncio.Event] = collections.deque()
        self._is_scheduled = False

    def set_soon(self, event: asyncio.Event) -> None:
        """Sets an event soon. Any thread may call it."""
        self._due.append(event)
        if not self._is_scheduled:
            self._is_scheduled = True
            with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody waits.
                self._loop.call_soon_threadsafe(self._loop.call_later, _WAKE_DELAY, self._set_all)

    def _set_all(self) -> None:
        self._is_scheduled = False
        while self._due:
            self._due.popleft().set()


class OutputQueue:
    """One request's outputs, which the engine adds without waiting and the event loop takes.

    Only one thread writes each count, so there are no locks. ``on_cut_off`` is called when a
    stream is dropped because its reader fell too far behind.
    """

    def __init__(
        self,
        waker: LoopWaker,
        metrics: Metrics,
        max_unsent: int,
        on_cut_off: Callable[["OutputQueue"], None],
    ) -> None:
        self._on_cut_off = on_cut_off
        self._waker, self._metrics, self._max_unsent = waker, metrics, max_unsent
        self._arrival = time.perf_counter()
        self._latest: dict[int, float] = {}  # When each prompt last had an update.
        self._ready = asyncio.Event()
        self._futures: list[Future[RequestOutput]] = []
        self._error: BaseException | None = None
        self._deltas: collections.deque[Delta] = collections.deque()
        self._tokens_added = self._tokens_taken = 0

    def submit(self, llm: LLM, request: PreparedRequest, client: str) -> None:
        """Submits each prompt. It renders and compiles, so keep it off the event loop."""
        # The prompts form one group, so that many get no more of the batch than one does.
        shared: Json = {"cache_salt": request.cache_salt(client), "group": object()}
        shared |= request.chat_keywords
        for index, prompt in enumerate(request.prompts):
            on_update = functools.partial(self._on_update, index, request.body.stream)
            future = llm.submit(prompt, request.params, on_update=on_update, **shared)
            self._futures.append(future)
            future.add_done_callback(self._on_done)
            if self._error is not None:
                future.cancel()
                raise self._error

    def fail(self, error: BaseException) -> None:
        """Ends the request with an error, and frees its pages. Any thread may call it."""
        self._error = self._error or error
        self.cancel()
        self._waker.set_soon(self._ready)

    def cancel(self) -> None:
        for future in list(self._futures):
            future.cancel()

    def close(self) -> None:
        """Cancels the request, and breaks its reference cycles so that it is freed at once."""
        self.cancel()
        self._futures, self._error = [], None

    async def get(self) -> tuple[list[Delta], list[RequestOutput] | None]:
        """Waits for new deltas and returns them, with the results once every prompt has ended."""
        await self._ready.wait()
        self._ready.clear()
        # This is read first, so that no delta or error can come after it.
        is_done = all(future.done() for future in self._futures)
        if self._error is not None:
            raise self._error
        deltas = [self._deltas.popleft() for _ in range(len(self._deltas))]
        self._tokens_taken += sum(_count_tokens(delta) for _, delta in deltas)
        return deltas, [future.result() for future in self._futures] if is_done else None

    def _on_update(self, index: int, streams: bool, delta: RequestOutput) -> None:
        metrics, now, tokens = self._metrics, time.perf_counter(), _count_tokens(delta)
        if index not in self._latest:
            metrics.prompt_tokens.inc(len(delta.prompt_token_ids))
            metrics.prefix_hits.inc(delta.num_cached_tokens)
        if tokens:
            metrics.generated.inc(tokens)
            times = metrics.between_tokens if index in self._latest else metrics.first_token
            times.observe(now - self._latest.get(index, self._arrival))
        self._latest[index] = now
        if not streams:
            return
        if self._tokens_added - self._tokens_taken > self._max_unsent:
            self._on_cut_off(self)
            behind = f"the reader fell over {self._max_unsent:,} tokens behind"
            raise ApiError(408, f"{behind}: read faster, or raise --max-unsent")
        self._tokens_added += tokens
        self._deltas.append((index, delta))
        self._waker.set_soon(self._ready)

    def _on_done(self, future: Future[RequestOutput]) -> None:
        if not future.cancelled() and (error := future.exception()) is not None:
            self.fail(error)
        self._waker.set_soon(self._ready)


def _count_tokens(delta: RequestOutput) -> int:
    return sum([len(output.token_ids) for output in delta.outputs])
