"""What a request must pass before it is parsed."""

import asyncio

from fastapi import Request
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxpaged.server.access import Access
from jaxpaged.server.errors import GONE, ApiError, explain
from jaxpaged.server.limits import BODY_SECONDS

CLIENT = "jaxpaged.client"  # Where a request's scope has the name that `Access` gave it.


class Guard:
    """Checks who asks, and catches every error, since uvicorn would log its message."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            client = self._access.admit(Headers(scope=scope), needs_key=scope["path"] != "/health")
            await self._app({**scope, CLIENT: client}, receive, send)
        except Exception as error:
            await explain(error).to_response()(scope, receive, send)


async def read_body(request: Request, limit: int) -> bytearray:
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
        raise ApiError(GONE, "the client has gone") from None
    return body
