"""The server under streaming clients: its speed beside peers, its pacing, and its memory."""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import jaxpaged as jp
from experiments.benchmarks.peers import smollm2_gguf
from experiments.timing import MODEL, Timer, compare, report, timed

HOST = "127.0.0.1"
MAX_LEN = 256
# Each sampler is named, since the two servers' defaults differ.
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 1.0, "min_p": 0.0, "ignore_eos": True}
clock = time.perf_counter
UNPACED = """
from experiments.benchmarks.steps import unpaced
from jaxpaged.cli import main
with unpaced():
    main()
"""


@contextlib.contextmanager
def running(*command: object) -> Iterator[tuple[int, psutil.Process]]:
    """A server that is ready, with its port."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryFile("w+") as log:
        words = [*map(str, command), "--host", HOST, "--port", str(port)]
        process = subprocess.Popen(words, stdout=log, stderr=log)
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), direct.open(f"http://{HOST}:{port}/health"):
                    break
                time.sleep(0.5)
            else:
                log.seek(0)
                raise SystemExit(f"{words[0]} ended:\n{log.read()[-2000:]}")
            yield port, psutil.Process(process.pid)
        finally:
            process.kill()
            process.wait()


def ours(
    model: Path | str, paced: bool = True, **options: int
) -> contextlib.AbstractContextManager:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = ("-m", "jaxpaged") if paced else ("-c", UNPACED)
    return running(sys.executable, *command, "serve", "--model", model, *flags)


async def post(
    port: int, body: dict[str, Any], path: str = "completions", hang_up: bool = False
) -> tuple[bytes, list[float]]:
    """The raw response, and the time to each piece that has text. It parses nothing."""
    start, data = clock(), json.dumps(body)
    reader, writer = await asyncio.open_connection(HOST, port)
    head = f"POST /v1/{path} HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    writer.write((head + data).encode())
    pieces, times = [], []
    while piece := await reader.read(2**16):
        pieces.append(piece)
        if piece.count(b'"text":"') > piece.count(b'"text":""'):
            times.append(clock() - start)
        if hang_up or b"data: [DONE]" in piece:
            break
    writer.close()
    return b"".join(pieces), times


class Clients:
    """They all ask at once. Their prompts are new in each round, and the same for each server."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._shape, self._tokens = (arguments.clients, arguments.prompt), arguments.tokens
        self._random = np.random.default_rng(0)
        self._arrivals: list[list[float]] = []

    def prompts(self) -> list[list[int]]:
        return self._random.integers(100, 49_000, self._shape).tolist()

    def timer(self, port: int) -> Timer:
        return timed(lambda: asyncio.run(self._ask(port)))

    def report_waits(self, name: str) -> None:
        timed_rounds = self._arrivals[self._shape[0] :]
        first = [times[0] for times in timed_rounds]
        between = np.concatenate([np.diff(times) for times in timed_rounds])
        for what, values in (("to the first token", first), ("between tokens", between)):
            median, worst = 1000 * np.percentile(values, [50, 99])
            print(f"{name}, {what}: median {median:,.0f} ms, 99th percentile {worst:,.0f} ms")

    async def _ask(self, port: int) -> None:
        body = SAMPLING | {"max_tokens": self._tokens, "stream": True}
        body["stream_options"] = {"include_usage": True}
        posts = (post(port, body | {"prompt": prompt}) for prompt in self.prompts())
        for response, times in await asyncio.gather(*posts):
            assert b'"completion_tokens":%d,' % self._tokens in response, response[-1000:]
            self._arrivals.append(times)


def engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    clients = arguments.clients
    options = {"max_seqs": clients, "max_len": MAX_LEN, "num_pages": clients * MAX_LEN // 8}
    return options | {"chunk_size": arguments.chunk_size}


def report_rates(seconds: dict[str, list[float]], arguments: argparse.Namespace) -> None:
    clients, tokens = arguments.clients, arguments.tokens
    threads = len(os.sched_getaffinity(0))
    print(f"{clients} clients, {arguments.prompt} tokens in and {tokens} out, {threads} threads")
    print(
        "tokens a second:", {k: round(clients * tokens / np.median(x)) for k, x in seconds.items()}
    )


def speed(folder: Path, arguments: argparse.Namespace) -> None:
    clients, path = arguments.clients, smollm2_gguf(folder, "Q8_0")
    options, threads = engine_options(arguments), len(os.sched_getaffinity(0))
    direct, our_clients, their_clients = (Clients(arguments) for _ in range(3))
    flags = ["--parallel", clients, "--ctx-size", clients * MAX_LEN, "--cache-ram", 0]
    flags += ["--threads", threads, "--threads-http", clients + 2, "--model", path]
    params = jp.SamplingParams(max_tokens=arguments.tokens, **SAMPLING)
    with ours(path, **options) as (port, _), running(arguments.llama_server, *flags) as (peer, _):
        llm = jp.LLM(path, **options)
        seconds = compare(
            arguments.rounds,
            generate=timed(lambda: llm.generate(direct.prompts(), params)),
            server=our_clients.timer(port),
            peer=their_clients.timer(peer),
        )
    report_rates(seconds, arguments)
    report(
        "the server's tokens a second over llm.generate's", seconds["generate"], seconds["server"]
    )
    report("and over llama.cpp's server's", seconds["peer"], seconds["server"])
    our_clients.report_waits("jaxpaged")
    their_clients.report_waits("llama.cpp")


def pacing(folder: Path, arguments: argparse.Namespace) -> None:
    """What it costs to bound the prompt tokens in a step that replies wait for."""
    options, paced, unpaced = engine_options(arguments), Clients(arguments), Clients(arguments)
    with ours(MODEL, **options) as (port, _), ours(MODEL, paced=False, **options) as (other, _):
        seconds = compare(arguments.rounds, paced=paced.timer(port), unpaced=unpaced.timer(other))
    report_rates(seconds, arguments)
    report("the server's tokens a second, paced over not", seconds["unpaced"], seconds["paced"])
    paced.report_waits("paced")
    unpaced.report_waits("unpaced")


def memory(folder: Path, arguments: argparse.Namespace) -> None:
    from tests.server import checkpoint

    numbers = itertools.count()

    async def client(port: int, until: int) -> None:
        while (number := next(numbers)) < until:
            text, kind = f"{number * 7919} is a number, and so is {number}", number % 8
            body: dict[str, Any] = {"max_tokens": 4, "stream": number % 3 == 0}
            body |= [
                {"prompt": text},
                {"prompt": [text, text[::-1]], "n": 2, "stop": str(number)},
                {"prompt": text, "echo": True, "logprobs": 2},
                {"prompt": text, "guided_choice": [str(number), "no"]},
                {"prompt": text, "stream": True, "max_tokens": 100},  # It hangs up.
                {"prompt": text, "temperature": -1},
                {"messages": [{"role": "user", "content": text}], "presence_penalty": 1},
                {"messages": [{"role": "user", "content": text}], "logprobs": True},
            ][kind]
            path = "completions" if "prompt" in body else "chat/completions"
            response, _ = await post(port, body, path, hang_up=kind == 4)
            assert response.startswith(b"HTTP/1.1 400" if kind == 5 else b"HTTP/1.1 200"), response

    async def load(port: int, until: int) -> None:
        await asyncio.gather(*(client(port, until) for _ in range(8)))

    options = {"max_seqs": 8, "chunk_size": 64, "max_len": MAX_LEN, "num_pages": 256}
    with ours(checkpoint.write(folder), **options) as (port, process):
        for tenth in range(1, 11):
            numbers = itertools.count(arguments.requests * (tenth - 1) // 10)
            asyncio.run(load(port, count := arguments.requests * tenth // 10))
            rss = process.memory_info().rss / 2**20
            print(f"RSS after {count:,} requests: {rss:.1f} MiB", flush=True)


def main() -> None:
    parts = {"speed": speed, "pacing": pacing, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--llama-server", default="llama-server")
    sizes = {"clients": 32, "prompt": 64, "tokens": 64, "rounds": 3, "chunk-size": 512}
    for name, default in (sizes | {"requests": 10_000}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    if arguments.only in (None, "speed") and not shutil.which(arguments.llama_server):
        parser.error(f"{arguments.llama_server} is not there: install llama.cpp, or give its path")
    for name in [arguments.only] if arguments.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), arguments)


if __name__ == "__main__":
    main()
