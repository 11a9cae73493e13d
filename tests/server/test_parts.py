"""What needs no server process."""

import asyncio
import math
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from fastapi import Request

import jaxpaged as jp
from jaxpaged.cli import main
from jaxpaged.server import errors, service
from jaxpaged.server.logprobs import LogprobsFormatter
from jaxpaged.text.tokenizer import Tokenizer
from tests.text.test_text import SPECIAL, definition


def test_a_port_in_use_is_one_line_before_any_model_is_read(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model", "./none", "--port", str(taken.getsockname()[1])]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "already in use" in line and "--port" in line


@pytest.mark.slow
def test_batch_files_need_no_extra_and_serving_without_it_is_one_line():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'starlette', 'uvicorn']));"
        "import jaxpaged.cli.prompts; exit(jaxpaged.cli.main(['serve']))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "jaxpaged[serve]" in line


def test_a_body_that_trickles_in_gets_a_408(monkeypatch):
    monkeypatch.setattr(service, "BODY_SECONDS", 0.05)

    async def one_byte():
        await asyncio.sleep(0.01)
        return {"type": "http.request", "body": b" ", "more_body": True}

    request = Request({"type": "http", "headers": []}, one_byte)
    with pytest.raises(errors.ApiError, match="send it again") as refusal:
        asyncio.run(service.read_body(request, limit=100))
    assert refusal.value.status == 408


def test_a_stream_gives_up_on_a_reader_who_takes_nothing(monkeypatch):
    monkeypatch.setattr(service, "STALL_SECONDS", 0.01)

    async def get():
        return [], []

    async def send(message):
        await asyncio.sleep(5 if "body" in message else 0)

    builder = SimpleNamespace(events=lambda _: "a", last_events=lambda _: "b", has_logprobs=False)
    stream = service._stream(SimpleNamespace(get=get), builder, send)
    assert asyncio.run(stream) == errors.CLIENT_GONE


def test_a_prompt_that_no_pool_holds_is_too_long():
    assert errors.to_api_error(jp.OutOfPages()).code == "context_length_exceeded"


def test_a_fault_is_logged_without_its_message(caplog):
    assert errors.to_api_error(KeyError("private")).status == 500
    assert "KeyError" in caplog.text and "private" not in caplog.text


def test_tokens_keep_their_spaces_and_bytes_and_json_gets_no_infinity():
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        *({"type": kind} for kind in ("ByteFallback", "Fuse")),
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    pieces = ["▁a", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    source = definition(pieces, byte_fallback=True, decoder={"type": "Sequence", "decoders": steps})
    logprobs = LogprobsFormatter(Tokenizer(source, SPECIAL))
    assert [logprobs.name(x) for x in (1, 2, 4 + 0xE2, 999)] == ["<eos>", " a", "bytes:\\xe2", ""]
    assert logprobs.by_name({3: -2.0, 4 + ord("a"): -1.0, 2: -math.inf}) == {"a": -1, " a": -9999}
    result = jp.RequestOutput([2, 3], 0, [], [None, {2: -1.0, 3: -5.0}])
    own = {"logprob": -5.0, "rank": None, "decoded_token": "a"}
    assert logprobs.format_prompt(result, 0) == [None, {"3": own}]
