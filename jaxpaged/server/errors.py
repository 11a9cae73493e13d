"""Reports failures to clients in OpenAI's error shape."""

import json
import logging
import traceback
from collections.abc import Mapping

from fastapi import Response

from jaxpaged.errors import OutOfPages, TooLong

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
CLIENT_GONE = 499  # The status that the metrics count for a client that left early.


class ApiError(Exception):
    """A failure with its HTTP status, and OpenAI's ``code`` for it if there is one."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def to_json(self) -> str:
        kind = _KINDS.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        fields = {"message": str(self), "type": kind, "param": None, "code": self.code}
        return json.dumps({"error": fields})

    def to_response(self, headers: Mapping[str, str] | None = None) -> Response:
        headers = headers or _HEADERS.get(self.status)
        return Response(self.to_json(), self.status, headers, "application/json")


def to_api_error(error: BaseException) -> ApiError:
    """Returns what to tell the client of an exception, and logs one that is the server's fault."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TooLong | OutOfPages):  # Clients shorten a conversation on this code.
        return ApiError(400, str(error), "context_length_exceeded")
    if isinstance(error, ValueError | TypeError):
        return ApiError(400, str(error))
    if isinstance(error, RecursionError):
        return ApiError(400, "the request is nested too deeply: flatten it")
    # The log leaves out the message, which could quote a prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger(__name__).error("a request failed with %s:\n%s", type(error).__name__, frames)
    return ApiError(500, f"{type(error).__name__}: {error}")
