"""The commands on a real Ray with two workers, which the tests start and end."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import jaxpaged as jp
from jaxpaged.cli import main
from tests.sweeps.helpers import FLAGS, lines_in, row, write_rows

pytestmark = pytest.mark.slow

ROWS = [row(seed) for seed in range(24)]
MINE = """import functools
@functools.cache
def dim():
    from beside import FIRST
    return FIRST
def score(tokens): return tokens.keys[..., dim()]
"""
# Every Python process of a test notes the hosts that it looks for, and reaches none but loopback.
LOOPBACK_ONLY = """import sys
def check(event, arguments):
    if event == "socket.getaddrinfo":
        with open({log!r}, "a") as log:
            print(arguments[0], file=log)
        if arguments[0] not in {loopback}:
            raise OSError("only loopback")
sys.addaudithook(check)
"""
LOOPBACK = {"127.0.0.1", "::1", "localhost"}
METHOD = "TopTokens(keep, on_ray:score)"


@pytest.fixture
def start(byte_model, tmp_path, monkeypatch):
    """Starts the command in a folder that has the user's modules."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())  # Or Ray keeps one in the home.
    Path("on_ray.py").write_text(MINE)
    Path("beside.py").write_text("FIRST = 0\n")
    (hook := tmp_path / "hook").mkdir()
    (log := hook / "hosts").touch()
    (hook / "sitecustomize.py").write_text(LOOPBACK_ONLY.format(log=str(log), loopback=LOOPBACK))
    monkeypatch.setenv("PYTHONPATH", str(hook))
    with contextlib.ExitStack() as stack:

        def started(name, *more, **options):
            command = [sys.executable, "-m", "jaxpaged", name, "--model", byte_model, *FLAGS, *more]
            process = stack.enter_context(psutil.Popen(command, **options))
            stack.callback(end, process)
            return process

        yield started
    assert set(log.read_text().split()) <= LOOPBACK


def end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


def sweep_flags(rows):
    data = write_rows(Path("rows.jsonl"), rows)
    return ["--data", data, "--method", METHOD, "--keep=0.5", "--output=out", "--workers=2"]


def test_a_worker_that_is_killed_half_way_changes_no_result(start, llm):
    want = (table := jp.sweep(llm, METHOD, 0.5, ROWS)).lines
    process, results = (
        start("sweep", "--ray=local", *sweep_flags(ROWS), stdout=subprocess.PIPE),
        Path("out/results.jsonl"),
    )
    while not results.exists() or results.read_bytes().count(b"\n") < len(want) / 3:
        assert process.poll() is None
        time.sleep(0.005)
    process.suspend()  # So that work is left when the worker dies.
    assert results.read_bytes().count(b"\n") < len(want) - 8
    children = process.children(recursive=True)
    workers = [x for x in children if "ray::_Actor" in "".join(x.cmdline())]
    sockets = [x for child in children for x in child.net_connections() if x.status == "LISTEN"]
    assert not any("dashboard.py" in "".join(x.cmdline()) for x in children)
    workers[0].kill()
    process.resume()
    assert (process.wait(300), len(workers)) == (0, 2)
    assert lines_in(Path("out")) == want
    assert process.stdout.read().decode() == f"{table}\n"  # With no notice of Ray's.
    assert {x.laddr.ip.removeprefix("::ffff:") for x in sockets} <= LOOPBACK
    alive = psutil.wait_procs(children, timeout=10)[1]
    assert [x for x in alive if x.status() != psutil.STATUS_ZOMBIE] == []


@pytest.fixture
def cluster(start, tmp_path_factory, monkeypatch):
    """The address of a Ray that was started in another folder."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # It then listens on loopback.
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    code = """from jaxpaged.workers.cluster import connected
with connected("local"):
    import ray, sys
    print(ray.get_runtime_context().gcs_address, file=sys.__stdout__, flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    folder = tmp_path_factory.mktemp("elsewhere")
    with subprocess.Popen([sys.executable, "-c", code], cwd=folder, **pipes) as head:
        yield head.stdout.readline().strip()


def test_generate_on_a_cluster_writes_what_one_process_does(start, cluster, byte_model, capsys):
    Path("in.txt").write_text("\n".join(x["context"] for x in ROWS[:9]))
    given = ["--input=in.txt", "--n=2", "--seed=3", "--max-tokens=4", "--no-prefix-cache"]
    given += ["--retention=TopTokens(0.5, on_ray:score)"]
    assert main(["generate", "--model", byte_model, *FLAGS, *given]) == 0
    one = capsys.readouterr().out
    on_ray = start("generate", *given, "--ray", cluster, "--workers=2", stdout=subprocess.PIPE)
    assert (on_ray.communicate(timeout=300)[0].decode(), on_ray.returncode) == (one, 0)
    assert len({json.loads(line)["text"] for line in one.encode().splitlines()}) > 9


@pytest.mark.long
def test_a_row_that_ends_every_worker_fails_alone(start, cluster):
    crash = "lambda n: os._exit(1) if n == 71 else None"
    Path("on_ray.py").write_text(
        "import os, jax\ndef score(tokens):\n"
        f"    jax.debug.callback({crash}, tokens.length)\n    return tokens.keys[..., 0]\n"
    )
    rows = [row(0), row() | {"context": "x" * 70}, row(2)]
    assert start("sweep", "--ray", cluster, *sweep_flags(rows)).wait(600) == 1
    errors = [x.get("error") for x in lines_in(Path("out"))]
    assert errors == [None, None, *["a Ray worker died on this 4 times"] * 2, None, None]


@pytest.mark.long
def test_a_port_that_is_not_rays_is_refused(start, capfd):
    with socket.create_server(("127.0.0.1", 0)) as other:
        address = f"127.0.0.1:{other.getsockname()[1]}"
        assert start("sweep", "--ray", address, *sweep_flags(ROWS)).wait(300) == 1
    assert f"cannot reach the Ray cluster at {address}" in capfd.readouterr().err
