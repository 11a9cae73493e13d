"""The routes."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from jaxpaged.server.access import Access
from jaxpaged.server.errors import ApiError
from jaxpaged.server.guards import CLIENT, Guard
from jaxpaged.server.orders import check_model
from jaxpaged.server.service import Service

_ROUTES = (
    "POST /v1/chat/completions, /v1/completions, /tokenize or /detokenize, "
    "or GET /v1/models, /health or /metrics"
)


class _Raw(Response):
    """Leaves the connection to a function, which can then hear of a disconnect."""

    def __init__(self, respond: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(scope, receive, send)


def make_app(access: Access) -> FastAPI:
    """It answers 503 until it is given a ``state.service``."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.service, created = None, int(time.time())
    app.add_middleware(Guard, access=access)

    def service() -> Service:
        if app.state.service is None:
            raise ApiError(503, "the model is loading or warming up: wait until /health says 200")
        return app.state.service

    def card() -> dict[str, Any]:
        fixed = {"object": "model", "created": created, "owned_by": "jaxpaged"}
        return {"id": service().name, **fixed, "max_model_len": service().max_len}

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"there is no {request.method} {request.scope['path']:.200}: {_ROUTES}"
        return ApiError(error.status_code, message).to_response(error.headers)

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        return _Raw(functools.partial(service().complete, service().orders.chat))

    @app.post("/v1/completions")
    async def completion() -> Response:
        return _Raw(functools.partial(service().complete, service().orders.completion))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await service().convert(service().conversions.tokenize, request)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await service().convert(service().conversions.detokenize, request)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name, service().name)
        return JSONResponse(card())

    @app.get("/health")
    async def health() -> Response:
        service()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        text = await asyncio.to_thread(service().metrics[request.scope[CLIENT]].render)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return app
