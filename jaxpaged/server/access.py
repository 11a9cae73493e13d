"""Admits clients with a key or, if the server has no key, this machine's own programs."""

import hashlib
import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxpaged.server.errors import ApiError, to_api_error

CLIENT = "jaxpaged.client"  # The key, in a request's scope, of the name that `Access.admit` gave.
# No site can own these names. The last two are what a container calls the machine that it is on.
_LOCAL_NAMES = (
    *("localhost", "localhost.localdomain", "localhost4", "localhost6"),
    *("ip6-localhost", "ip6-loopback", "host.docker.internal", "host.containers.internal"),
)
_AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?", re.ASCII)


class Access:
    """The rules for who is served. ``host`` is the name that the server listens on."""

    def __init__(
        self, keys: Iterable[str] = (), host: str = "localhost", allow_keyless: bool = False
    ) -> None:
        self._digests = [hashlib.sha256(os.fsencode(key)).digest() for key in keys]
        self._allow_keyless = allow_keyless
        self._names = {*_LOCAL_NAMES, host.lower().removesuffix(".")}

    def check_address(self, address: str) -> None:
        """Refuses to listen where others could use the server with no key."""
        if not (self._digests or self._allow_keyless or _ip_address(address).is_loopback):
            raise ValueError(
                f"anyone who can reach {address} could use this server: set JAXPAGED_API_KEY or "
                "--api-key, or pass --allow-keyless"
            )

    def admit(self, headers: Headers, needs_key: bool) -> str:
        """Returns a name that all who send one key share, or raises a 401 or a 403."""
        if not self._digests:
            self._check_is_local(headers)
        elif needs_key:
            return self._key_digest(headers.get("authorization", "")).hex()
        return ""

    def _key_digest(self, authorization: str) -> bytes:
        scheme, _, key = authorization.encode("latin-1").partition(b" ")
        # Digests have one length, and all are compared, so the time shows nothing of the keys.
        digest = hashlib.sha256(key.strip()).digest()
        matches = [hmac.compare_digest(digest, known) for known in self._digests]
        if not (any(matches) and scheme.lower() == b"bearer"):
            message = "the API key is missing or wrong: send 'Authorization: Bearer KEY'"
            raise ApiError(401, message, "invalid_api_key")
        return digest

    def _check_is_local(self, headers: Headers) -> None:
        """Refuses another site's web page, which can reach loopback through a browser."""
        origins = [origin.partition("://") for origin in headers.getlist("origin")]
        if origins:
            is_foreign = not all(self._is_local(authority) for _, _, authority in origins)
        else:  # A page's GET for an image or a script has no Origin.
            is_foreign = headers.get("sec-fetch-site") == "cross-site"
        if is_foreign:
            remedy = "start it with --api-key, and send the key"
            raise ApiError(403, f"a server with no key refuses other sites' web pages: {remedy}")
        # A site can point its own name at loopback, and the browser then takes us for that site.
        if not (self._allow_keyless or all(map(self._is_local, headers.getlist("host")))):
            remedy = "ask for localhost, or start it with --api-key or --allow-keyless"
            raise ApiError(403, f"a server with no key refuses another machine's Host: {remedy}")

    def _is_local(self, authority: str) -> bool:
        """Returns whether a host, with or without a port, is this machine. It uses no DNS."""
        if not (match := _AUTHORITY.fullmatch(authority.lower())):
            return False
        name = match["name"]
        if name and (name in self._names or name.endswith(".localhost")):
            return True
        try:  # inet_aton also knows the short forms, such as 127.1.
            address = _ip_address(socket.inet_aton(name) if name else match["ipv6"])
        except (OSError, ValueError):
            return False
        return address.is_loopback or address.is_unspecified


class AccessMiddleware:
    """Applies ``Access`` to each request. It catches every error, or uvicorn would log its text."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            client = self._access.admit(Headers(scope=scope), needs_key=scope["path"] != "/health")
            await self._app({**scope, CLIENT: client}, receive, send)
        except Exception as error:
            await to_api_error(error).to_response()(scope, receive, send)


def _ip_address(address: str | bytes) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    parsed = ipaddress.ip_address(address)
    return getattr(parsed, "ipv4_mapped", None) or parsed
