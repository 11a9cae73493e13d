"""What needs no server process."""

import asyncio
import json
import math
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from fastapi import Request

import jaxpaged as jp
from jaxpaged.cli import main
from jaxpaged.server import errors, guards, service
from jaxpaged.server.logprobs import Logprobs
from jaxpaged.server.orders import OrderReader
from jaxpaged.text.tokenizer import Tokenizer
from tests.text.test_text import SPECIAL, definition


def test_a_port_in_use_is_one_line_before_any_model_is_read(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model", "./none", "--port", str(taken.getsockname()[1])]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "is in use" in line and "--port" in line


@pytest.mark.slow
def test_a_missing_extra_is_one_line():
    code = "import sys, jaxpaged.cli as c; sys.modules['uvicorn'] = None; exit(c.main(['serve']))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "jaxpaged[serve]" in line


def test_a_body_that_trickles_in_gets_a_408(monkeypatch):
    monkeypatch.setattr(guards, "BODY_SECONDS", 0.05)

    async def one_byte():
        await asyncio.sleep(0.01)
        return {"type": "http.request", "body": b" ", "more_body": True}

    request = Request({"type": "http", "headers": []}, one_byte)
    with pytest.raises(errors.ApiError, match="send it again") as refusal:
        asyncio.run(guards.read_body(request, limit=100))
    assert refusal.value.status == 408


def test_a_stream_gives_up_on_a_reader_who_takes_nothing(monkeypatch):
    monkeypatch.setattr(service, "STALL_SECONDS", 0.01)

    async def news():
        return [], []

    async def send(message):
        await asyncio.sleep(5 if "body" in message else 0)

    answer = SimpleNamespace(events=lambda _: "a", last_events=lambda _: "b")
    stream = service._stream(SimpleNamespace(news=news), answer, False, send)
    assert asyncio.run(stream) == errors.GONE


def test_a_prompt_that_no_pool_holds_is_too_long():
    assert errors.explain(jp.OutOfPages()).code == "context_length_exceeded"


def test_a_fault_is_logged_without_its_message(caplog):
    assert errors.explain(KeyError("private")).status == 500
    assert "KeyError" in caplog.text and "private" not in caplog.text


@pytest.mark.parametrize("fields", [{"echo": True, "logprobs": 0}, {"prompt_logprobs": 0}])
def test_a_prompt_is_not_scored_under_a_method_that_acts_after_it(fields):
    reader = OrderReader(SimpleNamespace(settings={"acts_after_prompt": True}), "m", 1)
    with pytest.raises(ValueError, match="jaxpaged eval"):
        reader.completion(json.dumps({"prompt": "a"} | fields), "")


def test_tokens_keep_their_spaces_and_bytes_and_json_gets_no_infinity():
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        *({"type": kind} for kind in ("ByteFallback", "Fuse")),
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    pieces = ["▁a", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    source = definition(pieces, byte_fallback=True, decoder={"type": "Sequence", "decoders": steps})
    logprobs = Logprobs(Tokenizer(source, SPECIAL))
    assert [logprobs.name(x) for x in (1, 2, 4 + 0xE2, 999)] == ["<eos>", " a", "bytes:\\xe2", ""]
    assert logprobs.by_name({3: -2.0, 4 + ord("a"): -1.0, 2: -math.inf}) == {"a": -1, " a": -9999}
    result = jp.RequestOutput([2, 3], 0, [], [None, {2: -1.0, 3: -5.0}])
    own = {"logprob": -5.0, "rank": None, "decoded_token": "a"}
    assert logprobs.of_prompt(result, 0) == [None, {"3": own}]
