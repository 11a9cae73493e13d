"""Starts and stops the server.

uvicorn runs in a thread of its own. So the main thread can load the model and handle signals while
``/health`` already answers.
"""

import gc
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import uvicorn

from jaxpaged.api.llm import LLM
from jaxpaged.server.access import Access
from jaxpaged.server.app import make_app
from jaxpaged.server.errors import ApiError
from jaxpaged.server.service import Limits, Service

_GRACE_SECONDS = 1.0  # The time to tell the clients whose replies were cut off.
_POLL_SECONDS = 0.1
_SEND_BUFFER = 2**17  # The bytes that the system holds for a connection. Linux doubles it.


def listen(host: str, port: int, access: Access) -> socket.socket:
    """Returns a listening socket, if ``access`` allows the address."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        access.check_address(str(address[0]))
        listener = socket.create_server(address, family=family)
    except OSError as error:
        remedy = "choose another --host or --port"
        raise OSError(f"cannot listen on port {port} of {host} ({error}): {remedy}") from None
    # Each connection inherits these options.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    return listener


def serve(
    listener: socket.socket,
    load: Callable[[], LLM],
    name: str,
    access: Access,
    limits: Limits,
    shutdown_timeout: float,
) -> None:
    """Serves the model that ``load`` returns, until SIGTERM or Ctrl-C."""
    address, port = listener.getsockname()[:2]
    url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    app = make_app(access)
    only_http: dict[str, Any] = {"loop": "asyncio", "http": "h11", "ws": "none", "lifespan": "off"}
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, **only_http))
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    _log(f"listening on {url}, and loading the model")
    try:
        llm = load()
        service = Service(llm, name, limits)
        llm.warmup()
        gc.freeze()  # Or each full collection would walk all of JAX, and stall every stream.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        app.state.service = service
        _log(f"serving {name} at {url}/v1")
        while not server.should_exit:
            if not thread.is_alive():
                raise RuntimeError("the HTTP server has stopped: see the error above")
            time.sleep(_POLL_SECONDS)
        _log(f"stopping, once the requests under way end or {shutdown_timeout:g} seconds pass")
        thread.join(shutdown_timeout)
    finally:
        server.should_exit = True
        if app.state.service is not None:
            app.state.service.fail_all(ApiError(503, "the server is stopping: try again later"))
        thread.join(_GRACE_SECONDS)


def _log(line: str) -> None:
    print(f"jaxpaged: {line}", file=sys.stderr, flush=True)
