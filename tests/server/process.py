"""``jaxpaged serve`` in a process of its own, on loopback."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def url(self):
        return self.wait(lambda: re.search(r"http://\S+:\d+", self.log))[0]

    def health(self):
        try:
            with _DIRECT.open(f"{self.url}/health", timeout=60) as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code

    def wait_until_ready(self):
        self.wait(lambda: self.health() == 200)

    def wait(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert self.process.poll() is None, f"the server ended:\n{self.log}"
            assert time.monotonic() < deadline, f"the server took too long:\n{self.log}"
            time.sleep(0.1)
        return result


@contextlib.contextmanager
def started(*flags, env=None):
    """A server on a free port, which may not be ready yet. ``env`` adds to its environment."""
    command = [sys.executable, "-m", "jaxpaged", "serve", "--port", "0", *map(str, flags)]
    usual = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAXPAGED_API_KEY": ""}
    with tempfile.TemporaryDirectory() as folder, (path := Path(folder, "log")).open("w") as log:
        environment = os.environ | usual | (env or {})
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            yield Server(process, path)
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def serving(*flags, env=None):
    """The base URL of a server that is ready, such as ``http://127.0.0.1:40123``."""
    with started(*flags, env=env) as server:
        server.wait_until_ready()
        yield server.url
