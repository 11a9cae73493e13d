"""The FastAPI application and its routes."""

import asyncio
import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from jaxpaged.server.access import CLIENT, Access, AccessMiddleware
from jaxpaged.server.errors import ApiError
from jaxpaged.server.preprocessing import prepare_chat, prepare_completion
from jaxpaged.server.service import Prepare, Service
from jaxpaged.text.messages import Json

_ROUTES = (
    "POST /v1/chat/completions, /v1/completions, /tokenize or /detokenize, "
    "or GET /v1/models, /health or /metrics"
)


class _GenerationResponse(Response):
    """A response that leaves the connection to the service, which can then see a disconnect."""

    def __init__(self, service: Service, prepare: Prepare) -> None:
        super().__init__()
        self._service, self._prepare = service, prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.generate(self._prepare, scope, receive, send)


def make_app(access: Access) -> FastAPI:
    """Returns the application, whose routes answer 503 until its ``state.service`` is set."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.service, created = None, int(time.time())
    app.add_middleware(AccessMiddleware, access=access)

    def service() -> Service:
        if app.state.service is None:
            raise ApiError(503, "the model is loading or warming up: wait until /health says 200")
        return app.state.service

    def model_card() -> Json:
        fixed = {"object": "model", "created": created, "owned_by": "jaxpaged"}
        return {"id": service().name, **fixed, "max_model_len": service().max_len}

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"there is no {request.method} {request.scope['path']:.200}: {_ROUTES}"
        return ApiError(error.status_code, message).to_response(error.headers)

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        return _GenerationResponse(service(), prepare_chat)

    @app.post("/v1/completions")
    async def completion() -> Response:
        return _GenerationResponse(service(), prepare_completion)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await service().call(service().tokenization.tokenize, request)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await service().call(service().tokenization.detokenize, request)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model_card()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service().check_model(name)
        return JSONResponse(model_card())

    @app.get("/health")
    async def health() -> Response:
        service()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        text = await asyncio.to_thread(service().metrics[request.scope[CLIENT]].render)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return app
