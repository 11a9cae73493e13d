"""Who is let in. The application is called in this process, and has no model."""

import asyncio
import contextlib
import json

import pytest
from starlette.datastructures import Headers

from jaxpaged.cli import main
from jaxpaged.server import launcher
from jaxpaged.server.access import Access
from jaxpaged.server.app import make_app
from jaxpaged.server.errors import ApiError

LET_IN = 503  # What every route says while there is no model.
LOCAL = (
    *("localhost", "localhost:8000", "LocalHost.:80", "app.localhost", "ip6-localhost"),
    *("127.0.0.1:8000", "127.0.0.1.", "127.9.9.9", "127.1", "0.0.0.0:8000", "my-laptop:8000"),
    *("[::1]", "[::1]:8000", "[::]", "[0:0:0:0:0:0:0:1]:1", "[::FFFF:127.0.0.1]"),
    "host.docker.internal:1",
)
FOREIGN = (
    *("site.example", "Site.Example.:8000", "localhost.site.example", "127.0.0.1.site.example"),
    *("localhost@site.example", "localhost:1@site.example", "site.example/.localhost", "null"),
    *("192.0.2.1", "[2001:db8::1]:80", "[::ffff:192.0.2.1]", "[::1", "[::1].site.example"),
    "notlocalhost",
)


def status(app, method="POST", path="/v1/completions", **headers):
    pairs = [(name.replace("_", "-").encode(), x.encode()) for name, x in headers.items()]
    scope = {"type": "http", "method": method, "path": path, "headers": pairs, "query_string": b""}
    sent = []

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope, None, send))
    assert json.loads(sent[1]["body"])["error"]["message"]
    return sent[0]["status"]


def test_a_server_with_no_key_answers_only_this_machine():
    app = make_app(Access(host="My-Laptop"))
    for name, want in (dict.fromkeys(LOCAL, LET_IN) | dict.fromkeys(FOREIGN, 403)).items():
        assert status(app, host=name) == want, name
        assert status(app, host="localhost", origin=f"https://{name}") == want, name
    assert status(app) == status(app, sec_fetch_site="none") == LET_IN
    routes = [(method, route.path) for route in app.routes for method in route.methods]
    for route in (*routes, ("OPTIONS", "/tokenize"), ("GET", "/nowhere")):
        for headers in (
            {"origin": "null"},
            {"host": "a.example"},
            {"sec_fetch_site": "cross-site"},
        ):
            assert status(app, *route, **headers) == 403


def test_a_key_or_the_flag_lets_a_proxy_through():
    keyed, keyless = make_app(Access(["a"])), make_app(Access(allow_keyless=True))
    proxied = {"host": "site.example", "origin": "https://site.example"}
    assert status(keyed, authorization="Bearer a", **proxied) == LET_IN
    assert status(keyed, **proxied) == 401
    assert status(keyed, "GET", "/health", host="site.example") == LET_IN
    assert status(keyless, host="site.example") == LET_IN
    assert status(keyless, **proxied) == 403


@pytest.mark.parametrize("variable", ["", " , "])
@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::"])
def test_it_does_not_start_beyond_loopback_with_no_key(host, variable, monkeypatch, capsys):
    monkeypatch.setenv("JAXPAGED_API_KEY", variable)
    monkeypatch.delattr(launcher.socket, "create_server")
    assert main(["serve", "--model", "./none", "--host", host]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "JAXPAGED_API_KEY" in line and "--allow-keyless" in line


@pytest.mark.parametrize(
    ("flags", "variable", "keys"),
    [
        ([], "a, b c\nd,", ["a", "b c", "d"]),
        (["--api-key", "a", "d", "--api-key", "b,c"], "b", ["a", "b,c", "d"]),
        (["--allow-keyless"], "a", ["a"]),
    ],
)
def test_keys_come_from_flags_or_the_variable(flags, variable, keys, monkeypatch):
    given = []
    monkeypatch.setenv("JAXPAGED_API_KEY", variable)
    monkeypatch.setattr(launcher, "listen", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(launcher, "serve", lambda *arguments: given.extend(arguments))
    assert main(["serve", "--model", "./none", *flags]) == 0
    [access] = [x for x in given if isinstance(x, Access)]
    access.check_address("0.0.0.0")
    clients = {}
    for key in ("", "a", "b", "b c", "b,c", "c", "d"):
        with contextlib.suppress(ApiError):
            clients[key] = access.admit(Headers({"authorization": f"Bearer {key}"}), True)
    assert list(clients) == keys and len(set(clients.values())) == len(keys)


def test_loopback_or_the_flag_needs_no_key():
    for address in ("127.0.1.1", "::1", "::ffff:127.0.0.1"):
        Access().check_address(address)
    Access(allow_keyless=True).check_address("0.0.0.0")
