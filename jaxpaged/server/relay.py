"""Carries a request's gains from the engine's thread to the event loop."""

import asyncio
import collections
import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future

from jaxpaged.api.llm import LLM
from jaxpaged.api.outputs import RequestOutput
from jaxpaged.server.errors import ApiError
from jaxpaged.server.metrics import Metrics
from jaxpaged.server.orders import Order
from jaxpaged.text.messages import Json

_LINGER = 0.001  # Seconds, in which the engine hands over the rest of a step's gains.


class Doorbell:
    """Wakes the event loop once a step. Once a token, the two threads would fight over the GIL."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: collections.deque[asyncio.Event] = collections.deque()
        self._has_rung = False

    def ring(self, event: asyncio.Event) -> None:
        """Sets it soon, from any thread."""
        self._due.append(event)
        if not self._has_rung:
            self._has_rung = True
            with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody waits.
                self._loop.call_soon_threadsafe(self._loop.call_later, _LINGER, self._answer)

    def _answer(self) -> None:
        self._has_rung = False
        while self._due:
            self._due.popleft().set()


class Relay:
    """The engine never waits for it. One thread writes each count, so none is locked.

    ``on_cut_off`` hears that it has given up on a reader who fell too far behind.
    """

    def __init__(
        self,
        doorbell: Doorbell,
        metrics: Metrics,
        max_unsent: int,
        on_cut_off: Callable[["Relay"], None],
    ) -> None:
        self._on_cut_off = on_cut_off
        self._doorbell, self._metrics, self._max_unsent = doorbell, metrics, max_unsent
        self._arrival = time.perf_counter()
        self._latest: dict[int, float] = {}  # When each prompt last gained.
        self._news = asyncio.Event()
        self._futures: list[Future[RequestOutput]] = []
        self._results: dict[int, RequestOutput] = {}
        self._error: BaseException | None = None
        self._gains: collections.deque[tuple[int, RequestOutput, int]] = collections.deque()
        self._tokens_gained = self._tokens_taken = 0

    def submit(self, llm: LLM, order: Order) -> None:
        """It renders templates and compiles grammars, so it is not for the event loop."""
        # As one group, so that many prompts get no more of the batch than one does.
        shared: Json = order.chat_keywords | {"cache_salt": order.cache_salt, "group": object()}
        for index, prompt in enumerate(order.prompts):
            on_update = functools.partial(self._on_update, index, order.stream)
            future = llm.submit(prompt, order.params, on_update=on_update, **shared)
            self._futures.append(future)
            future.add_done_callback(functools.partial(self._on_done, index))
            if self._error is not None:
                future.cancel()
                raise self._error

    def fail(self, error: BaseException) -> None:
        """Frees its pages, from any thread."""
        self._error = self._error or error
        self.cancel()
        self._doorbell.ring(self._news)

    def cancel(self) -> None:
        for future in list(self._futures):
            future.cancel()

    def close(self) -> None:
        """Also drops what refers back to it, so that its memory needs no garbage collection."""
        self.cancel()
        self._futures, self._error = [], None

    async def news(self) -> tuple[list[tuple[int, RequestOutput]], list[RequestOutput] | None]:
        """The gains that have piled up, each with its prompt's index, and at last the results."""
        await self._news.wait()
        self._news.clear()
        if self._error is not None:
            raise self._error
        count, gains = len(self._futures), []
        is_done = len(self._results) == count  # Read first, so that no gain comes after it.
        while self._gains:
            index, gain, tokens = self._gains.popleft()
            gains.append((index, gain))
            self._tokens_taken += tokens
        return gains, [self._results[index] for index in range(count)] if is_done else None

    def _on_update(self, index: int, streams: bool, gain: RequestOutput) -> None:
        metrics, now = self._metrics, time.perf_counter()
        tokens = sum([len(output.token_ids) for output in gain.outputs])
        if index not in self._latest:
            metrics.prompt_tokens.inc(len(gain.prompt_token_ids))
            metrics.prefix_hits.inc(gain.num_cached_tokens)
        if tokens:
            metrics.generated.inc(tokens)
            times = metrics.between_tokens if index in self._latest else metrics.first_token
            times.observe(now - self._latest.get(index, self._arrival))
        self._latest[index] = now
        if not streams:
            return
        if self._tokens_gained - self._tokens_taken > self._max_unsent:
            self._on_cut_off(self)
            behind = f"the reader fell over {self._max_unsent:,} tokens behind"
            raise ApiError(408, f"{behind}: read faster, or raise --max-unsent")
        self._tokens_gained += tokens
        self._gains.append((index, gain, tokens))
        self._doorbell.ring(self._news)

    def _on_done(self, index: int, future: Future[RequestOutput]) -> None:
        if future.cancelled():
            return
        if (error := future.exception()) is not None:
            return self.fail(error)
        self._results[index] = future.result()
        self._doorbell.ring(self._news)
