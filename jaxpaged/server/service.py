"""Takes a request from its first byte to its last."""

import asyncio
import collections
import contextlib
import functools
from collections.abc import Callable, Iterator

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from jaxpaged.api.llm import LLM
from jaxpaged.server.answers import Answer, event
from jaxpaged.server.conversions import Conversions
from jaxpaged.server.errors import GONE, ApiError, explain
from jaxpaged.server.guards import CLIENT, read_body
from jaxpaged.server.limits import STALL_SECONDS, Limits
from jaxpaged.server.logprobs import Logprobs
from jaxpaged.server.metrics import Metrics
from jaxpaged.server.orders import Order, OrderReader
from jaxpaged.server.relay import Doorbell, Relay

Read = Callable[[bytearray, str], Order]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Service:
    def __init__(self, llm: LLM, name: str, limits: Limits) -> None:
        if llm.tokenizer is None:
            raise ValueError("the server needs a tokenizer: add the model's tokenizer.json")
        self.name, self.max_len = name, llm.settings["max_len"]
        self.orders = OrderReader(llm, name, limits.max_choices)
        self._llm, self._limits, self._logprobs = llm, limits, Logprobs(llm.tokenizer)
        self.conversions = Conversions(llm, name, self._logprobs)
        self._under_way: set[Relay | Request] = set()
        # By client, since the counts of another's tokens would tell of its prompts.
        self.metrics = collections.defaultdict[str, Metrics](
            lambda: Metrics(llm, self._under_way.__len__)
        )

    def fail_all(self, error: ApiError) -> None:
        for relay in list(self._under_way):
            if isinstance(relay, Relay):
                relay.fail(error)

    async def complete(self, read: Read, scope: Scope, receive: Receive, send: Send) -> None:
        metrics, status = self.metrics[scope[CLIENT]], 500
        relay = Relay(self._doorbell, metrics, self._limits.max_unsent, self._under_way.discard)
        try:
            with self._place_in_queue(relay), contextlib.closing(relay):
                status = await self._answer(read, relay, Request(scope, receive), send)
        except Exception as error:
            status = (failure := explain(error)).status
            await failure.to_response()(scope, receive, send)
        finally:
            metrics.requests.labels(status).inc()

    async def convert(self, conversion: Callable[[bytearray], str], request: Request) -> Response:
        with self._place_in_queue(request):
            body = await read_body(request, self._limits.max_body)
            text = await asyncio.to_thread(conversion, body)
        return Response(text, media_type="application/json")

    @contextlib.contextmanager
    def _place_in_queue(self, holder: Relay | Request) -> Iterator[None]:
        if len(self._under_way) >= (most := self._limits.max_queue):
            remedy = "try again soon, or raise --max-queue"
            raise ApiError(429, f"the queue is full, with {most:,} requests: {remedy}")
        self._under_way.add(holder)
        try:
            yield
        finally:
            self._under_way.discard(holder)

    @functools.cached_property
    def _doorbell(self) -> Doorbell:
        return Doorbell()  # At first use, which is on the event loop.

    async def _answer(self, read: Read, relay: Relay, request: Request, send: Send) -> int:
        def submit(body: bytearray) -> Order:
            relay.submit(self._llm, order := read(body, request.scope[CLIENT]))
            return order

        body = await read_body(request, self._limits.max_body)
        watcher = asyncio.create_task(_fail_on_disconnect(relay, request.receive))
        try:
            order = await asyncio.to_thread(submit, body)
            answer = Answer(order, self.name, self._logprobs)
            if order.stream:
                return await _stream(relay, answer, order.params.logprobs is not None, send)
            while (results := (await relay.news())[1]) is None:
                pass
            whole = await asyncio.to_thread(answer.whole, results)
            await Response(whole, media_type="application/json")(
                request.scope, request.receive, send
            )
            return 200
        finally:
            watcher.cancel()


async def _fail_on_disconnect(relay: Relay, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    relay.fail(ApiError(GONE, "the client has gone"))


async def _stream(relay: Relay, answer: Answer, has_logprobs: bool, send: Send) -> int:
    """Returns the status to count. Once a stream has begun, an error is its last event."""
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    status = None
    while status is None:
        try:
            gains, results = await relay.news()
            if has_logprobs:  # Those of an echo can take seconds.
                text = await asyncio.to_thread(answer.events, gains)
            else:
                text = answer.events(gains)
            if results is not None:
                text, status = text + answer.last_events(results), 200
        except Exception as error:
            relay.cancel()
            failure = explain(error)
            text, status = event(failure.to_json()), failure.status
        if not text:
            continue
        message = {"type": "http.response.body", "body": text.encode(), "more_body": not status}
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)
        except TimeoutError:
            return GONE  # uvicorn closes the connection, so the reader sees that it was cut short.
    return status
