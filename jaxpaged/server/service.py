"""Serves each request: queues it, reads its body, runs it and sends the response."""

import asyncio
import collections
import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from jaxpaged import LLM, validate
from jaxpaged.server.access import CLIENT
from jaxpaged.server.errors import CLIENT_GONE, ApiError, to_api_error
from jaxpaged.server.logprobs import LogprobsFormatter
from jaxpaged.server.metrics import Metrics
from jaxpaged.server.output_queue import LoopWaker, OutputQueue
from jaxpaged.server.preprocessing import PreparedRequest
from jaxpaged.server.responses import ResponseBuilder, event
from jaxpaged.server.tokenization import Tokenization
from jaxpaged.text.messages import Json

BODY_SECONDS = 60  # How long a client may take to send a body.
STALL_SECONDS = 600  # How long a stream's reader may take nothing.

Prepare = Callable[[LLM, Json, int], PreparedRequest]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Limits(NamedTuple):
    """The limits that flags set."""

    max_body: int  # Bytes of a request.
    max_queue: int  # Requests under way.
    max_choices: int  # A request's n times its prompts.
    max_unsent: int  # Tokens that wait for a stream's reader.


class Service:
    """One ``LLM`` under its served name, with the requests that are under way."""

    def __init__(self, llm: LLM, name: str, limits: Limits) -> None:
        if llm.tokenizer is None:
            raise ValueError("the server needs a tokenizer: add the model's tokenizer.json")
        self.name, self.max_len = name, llm.settings["max_len"]
        self._llm, self._limits, self._formatter = llm, limits, LogprobsFormatter(llm.tokenizer)
        self.tokenization = Tokenization(llm, self._formatter)
        self._under_way: set[OutputQueue | Request] = set()
        # Each client has its own, since the counts of another's tokens would tell of its prompts.
        self.metrics = collections.defaultdict[str, Metrics](
            lambda: Metrics(llm, self._under_way.__len__)
        )

    def check_model(self, name: str) -> None:
        """Raises a 404 if this is not the served model's name."""
        if name != self.name:
            message = f"the model {name!r:.200} is not served here: ask for {self.name!r}"
            raise ApiError(404, message, "model_not_found")

    def fail_all(self, error: ApiError) -> None:
        """Ends every generation that is under way with this error."""
        for outputs in list(self._under_way):
            if isinstance(outputs, OutputQueue):
                outputs.fail(error)

    async def generate(self, prepare: Prepare, scope: Scope, receive: Receive, send: Send) -> None:
        """Serves a chat or a completion, and counts the status that it ends with."""
        metrics, status = self.metrics[scope[CLIENT]], 500
        outputs = OutputQueue(
            self._waker, metrics, self._limits.max_unsent, self._under_way.discard
        )
        try:
            with self._place_in_queue(outputs), contextlib.closing(outputs):
                status = await self._respond(prepare, outputs, Request(scope, receive), send)
        except Exception as error:
            status = (failure := to_api_error(error)).status
            await failure.to_response()(scope, receive, send)
        finally:
            metrics.requests.labels(status).inc()

    async def call(self, handler: Callable[[Json], Json], request: Request) -> Response:
        """Serves a request by calling ``handler`` on its fields, off the event loop."""
        with self._place_in_queue(request):
            body = await read_body(request, self._limits.max_body)
            text = await asyncio.to_thread(lambda: json.dumps(handler(self._decode(body))))
        return Response(text, media_type="application/json")

    @contextlib.contextmanager
    def _place_in_queue(self, holder: OutputQueue | Request) -> Iterator[None]:
        if len(self._under_way) >= (most := self._limits.max_queue):
            remedy = "try again soon, or raise --max-queue"
            raise ApiError(429, f"the queue is full, with {most:,} requests: {remedy}")
        self._under_way.add(holder)
        try:
            yield
        finally:
            self._under_way.discard(holder)

    @functools.cached_property
    def _waker(self) -> LoopWaker:
        return LoopWaker()  # It is made at first use, which is on the event loop.

    def _decode(self, body: bytearray) -> Json:
        """Returns a body's fields. A wrong model is a 404, so it is checked before the others."""
        try:
            fields = validate.instance("the body", json.loads(body), dict, "a JSON object")
        except ValueError as error:
            raise ValueError(f"the body is not JSON ({error})") from None
        if fields.get("model") is not None:
            self.check_model(validate.text("model", fields["model"]))
        return fields

    async def _respond(
        self, prepare: Prepare, outputs: OutputQueue, request: Request, send: Send
    ) -> int:
        def submit(body: bytearray) -> PreparedRequest:
            prepared = prepare(self._llm, self._decode(body), self._limits.max_choices)
            outputs.submit(self._llm, prepared, request.scope[CLIENT])
            return prepared

        body = await read_body(request, self._limits.max_body)
        watcher = asyncio.create_task(_fail_on_disconnect(outputs, request.receive))
        try:
            prepared = await asyncio.to_thread(submit, body)
            builder = ResponseBuilder(prepared, self.name, self._formatter)
            if prepared.body.stream:
                return await _stream(outputs, builder, send)
            while (results := (await outputs.get())[1]) is None:
                pass
            text = await asyncio.to_thread(builder.whole, results)
            response = Response(text, media_type="application/json")
            await response(request.scope, request.receive, send)
            return 200
        finally:
            watcher.cancel()


async def read_body(request: Request, limit: int) -> bytearray:
    """Returns a request's body, and raises as soon as it is over ``limit`` bytes or too slow."""

    def check(size: int) -> None:
        if size > limit:
            remedy = "send less, or raise --max-body"
            raise ApiError(413, f"the body is over the limit of {limit:,} bytes: {remedy}")

    check(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                check(len(body) + len(piece))
                body += piece
    except TimeoutError:
        raise ApiError(408, f"the body took over {BODY_SECONDS} seconds: send it again") from None
    except ClientDisconnect:
        raise ApiError(CLIENT_GONE, "the client has gone") from None
    return body


async def _fail_on_disconnect(outputs: OutputQueue, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    outputs.fail(ApiError(CLIENT_GONE, "the client has gone"))


async def _stream(outputs: OutputQueue, builder: ResponseBuilder, send: Send) -> int:
    """Sends the events, and returns the status to count. An error is a stream's last event."""
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    status = None
    while status is None:
        try:
            deltas, results = await outputs.get()
            if builder.has_logprobs:  # Those of an echo can take seconds to format.
                text = await asyncio.to_thread(builder.events, deltas)
            else:
                text = builder.events(deltas)
            if results is not None:
                text, status = text + builder.last_events(results), 200
        except Exception as error:
            outputs.cancel()
            failure = to_api_error(error)
            text, status = event(failure.to_json()), failure.status
        if not text:
            continue
        message = {"type": "http.response.body", "body": text.encode(), "more_body": not status}
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)
        except TimeoutError:
            return CLIENT_GONE  # uvicorn closes the connection, so the reader sees the cut.
    return status
