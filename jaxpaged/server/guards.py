"""What a request must pass before it is parsed."""

import asyncio
import hashlib
import hmac

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxpaged.server.errors import GONE, ApiError, explain
from jaxpaged.server.limits import BODY_SECONDS


class Guard:
    """Checks the key, and catches every error, since uvicorn would log its message."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._digest = hashlib.sha256(api_key.encode()).digest() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] != "/health":
                self._check_key(dict(scope["headers"]).get(b"authorization", b""))
            await self._app(scope, receive, send)
        except Exception as error:
            await explain(error).to_response()(scope, receive, send)

    def _check_key(self, header: bytes) -> None:
        if self._digest is None:
            return
        scheme, _, key = header.partition(b" ")
        # Digests have one length, so the time shows nothing of the key's.
        matches = hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest)
        if not (matches and scheme.lower() == b"bearer"):
            message = "the API key is missing or wrong: send 'Authorization: Bearer KEY'"
            raise ApiError(401, message, "invalid_api_key")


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
