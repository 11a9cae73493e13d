"""A hub on this machine, which the real ``huggingface_hub`` fills a real cache from."""

import contextlib
import hashlib
import http.server
import json
import select
import threading
import urllib.parse

from huggingface_hub import constants, file_download

COMMITS = {"main": "a" * 40, "old": "b" * 40}


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the folders ``root/owner/repo/branch``, and lists them."""

    def do_HEAD(self):
        server = self.server
        server.asked.append(path := urllib.parse.urlsplit(self.path).path)
        if server.refusal and path.endswith(server.failing):
            if server.refusal == "stall":  # It waits for the client to leave, but not for ever.
                select.select([self.connection], [], [], 5)
                return b""
            headers = {"X-Error-Code": server.error_code} if server.error_code else {}
            return b"" if server.refusal == "hang up" else self.answer(server.refusal, headers)
        if path.startswith("/api") and not server.has_api:
            return self.answer(404, {})
        owner, repo, *rest = path.removeprefix("/api/models").strip("/").split("/")
        revision = rest[1] if rest else "main"
        branch = next((x for x, commit in COMMITS.items() if revision == commit), revision)
        folder = server.root / owner / repo / branch
        if not folder.is_dir():
            code = "RevisionNotFound" if folder.parent.is_dir() else "RepoNotFound"
            return self.answer(404, {"X-Error-Code": code})
        if path.startswith("/api"):
            names = [x.relative_to(folder).as_posix() for x in folder.rglob("*.*")]
            tree = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            info = {"id": repo, "sha": COMMITS[branch]}
            return self.answer(200, {}, json.dumps(tree if rest[:1] == ["tree"] else info).encode())
        headers = {"X-Repo-Commit": COMMITS[branch]}
        if not (file := folder.joinpath(*rest[2:])).is_file():
            absent = {} if server.is_mirror else headers | {"X-Error-Code": "EntryNotFound"}
            return self.answer(404, absent)
        body = file.read_bytes()
        if self.command == "GET":
            server.sent.append("/".join(rest[2:]))
        return self.answer(200, headers | {"ETag": hashlib.sha256(body).hexdigest()}, body)

    def do_GET(self):
        body = self.do_HEAD()
        self.server.before_body(self.path)
        self.wfile.write(body)

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


class Server(http.server.HTTPServer):
    is_mirror = False  # A mirror's 404 has no error code, so the library does not record it.
    has_api = True
    refusal = None  # The answer to paths that end in `failing`: a status, "hang up" or "stall".
    failing = error_code = ""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Hub)
        self.root, self.asked, self.sent = root, [], []
        self.before_body = lambda path: None


@contextlib.contextmanager
def serving(root, cache, monkeypatch):
    with Server(root) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        # The library would try again for half a minute.
        monkeypatch.setattr(file_download, "_DEFAULT_RETRY_ON_STATUS_CODES", ())
        monkeypatch.setattr(file_download, "_DEFAULT_RETRY_ON_EXCEPTIONS", ())
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def go_offline(monkeypatch, offline=True):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
