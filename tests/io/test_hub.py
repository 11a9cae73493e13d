"""The hub, with its cache real, and its downloads mocked or served from this machine."""

import contextlib
import hashlib
import http.server
import json
import shutil
import threading
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from jaxpaged import activity
from jaxpaged.errors import CheckpointError
from jaxpaged.io.checkpoint import load_config, load_model
from jaxpaged.io.hf.files import Files
from jaxpaged.io.hf.hub import _reporting_to
from jaxpaged.io.hf.source import SafetensorsSource
from jaxpaged.progress import Progress
from tests.io.test_checkpoint import shard
from tests.models.helpers import DATA, assert_same_model
from tests.terminal import attach_terminal

COMMIT = "0123456789" * 4


def http_error(kind):
    return kind("first line\nsecond line", response=mock.MagicMock())


def from_a_mirror(status):
    error = errors.LocalEntryNotFoundError("check your connection")
    error.__cause__ = errors.HfHubHTTPError("refused", response=mock.MagicMock(status_code=status))
    return error


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Serves the tiny Llama as ``some/model``, into an empty cache."""
    repo = tmp_path / "models--some--model"

    def serve(repo_id, name, revision, **_):
        assert (repo_id, revision) == ("some/model", None if name == "config.json" else COMMIT)
        if not (DATA / "llama" / name).exists():
            raise http_error(errors.RemoteEntryNotFoundError)
        (repo / "snapshots" / COMMIT).mkdir(parents=True, exist_ok=True)
        (repo / "refs").mkdir(exist_ok=True)
        (repo / "refs" / "main").write_text(COMMIT)
        return shutil.copyfile(DATA / "llama" / name, repo / "snapshots" / COMMIT / name)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=serve))
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", mock.Mock(side_effect=OSError))
    return huggingface_hub.hf_hub_download


def test_the_config_alone_downloads_nothing_else(download):
    load_config("some/model")
    assert [call.args[1] for call in download.call_args_list] == [
        "config.json",
        "adapter_config.json",
    ]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_cached_model_loads_offline(download):
    online = load_model("some/model")
    assert_same_model(online, load_model(DATA / "llama"))
    download.side_effect = errors.LocalEntryNotFoundError("offline")
    assert_same_model(load_model("some/model"), online)


def test_a_mirror_that_lacks_an_optional_file_is_not_taken_to_be_offline(download):
    serve = download.side_effect

    def mirror(*arguments, **options):
        try:
            return serve(*arguments, **options)
        except errors.RemoteEntryNotFoundError:
            error = from_a_mirror(404)
        raise error

    download.side_effect = mirror
    assert_same_model(load_model("some/model"), load_model(DATA / "llama"))
    with pytest.raises(CheckpointError, match=r"no 'tokenizer\.json': check the path"):
        Files("some/model").require("tokenizer.json")


def test_offline_a_file_that_may_be_missing_is_named(download, tmp_path):
    expected, cache = load_model("some/model"), tmp_path / "models--some--model"
    download.side_effect = errors.LocalEntryNotFoundError("offline")
    shutil.rmtree(cache / ".jaxpaged_absent")  # As if another program had filled the cache.
    with pytest.raises(CheckpointError, match=r"has no tokenizer\.json, and the hub cannot be"):
        load_model("some/model")
    with pytest.raises(CheckpointError, match=r"has no tokenizer_config\.json"):
        Files("some/model").json("tokenizer_config.json")
    (cache / "snapshots" / COMMIT / "generation_config.json").unlink()
    with pytest.raises(CheckpointError, match=r"has no generation_config\.json") as caught:
        load_model("some/model")
    assert load_model(str(caught.value).partition("give the path ")[2]).config == expected.config


def test_offline_weights_that_were_never_downloaded_are_named(download):
    load_config("some/model")
    download.side_effect = errors.LocalEntryNotFoundError("offline")
    with pytest.raises(CheckpointError, match=r"model\.safetensors.*hub cannot be reached"):
        load_model("some/model")


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (http_error(errors.GatedRepoError), "gated: accept its terms.*hf auth login"),
        (http_error(errors.RepositoryNotFoundError), "check the spelling"),
        (errors.LocalEntryNotFoundError("offline"), "cannot be reached"),
        (from_a_mirror(403), "answers with status 403.*your access"),
        (http_error(errors.HfHubHTTPError), "first line second line.*try again"),
        (OSError("No space left on device"), "No space left"),
    ],
)
def test_a_failed_download_says_what_to_do(download, error, remedy):
    download.side_effect = error
    with pytest.raises(CheckpointError, match=remedy) as caught:
        load_model("some/model")
    assert "\n" not in str(caught.value)


class Mirror(http.server.BaseHTTPRequestHandler):
    """The tiny Llama's files, and no API."""

    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        self.server.asked.append(name)
        if self.server.refusal or not (DATA / "llama" / name).is_file():
            self.send_error(self.server.refusal or 404)
            return b""
        body = (DATA / "llama" / name).read_bytes()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        self.server.before_body(self.path)
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(handler, cache, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        server.asked, server.refusal, server.before_body = [], None, lambda path: None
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
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    with serving(Mirror, tmp_path, monkeypatch) as server:
        yield server


def test_a_mirror_is_asked_only_for_what_the_cache_lacks(mirror, monkeypatch):
    expected = load_model(DATA / "llama")
    assert_same_model(load_model("some/model"), expected)

    mirror.asked.clear()
    load_model("some/model")
    assert not any((DATA / "llama" / name).exists() for name in mirror.asked)

    mirror.asked, mirror.refusal = [], 403
    files = Files("some/model")
    assert files.find("tokenizer.json") is files.find("tekken.json") is None
    assert files.find("model.safetensors")
    assert mirror.asked == ["tokenizer.json"]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_model(load_model("some/model"), expected)
    assert mirror.asked == ["tokenizer.json"]


def test_cached_shards_need_no_word_from_the_hub(download, tmp_path):
    load_config("some/model")
    snapshot = tmp_path / "models--some--model/snapshots" / COMMIT
    shutil.copy(DATA / "llama/model.safetensors", snapshot)
    shard(snapshot)
    download.side_effect = from_a_mirror(429)
    assert "norm.weight" in SafetensorsSource(Files("some/model")).shapes


def test_a_download_shows_one_bar_with_the_size_of_the_file(mirror, monkeypatch):
    terminal, shown = attach_terminal(monkeypatch), []

    def hold(path):
        if path.endswith("model.safetensors"):
            shown.extend(terminal.wait_for("0%"))

    mirror.before_body = hold
    load_model("some/model")
    [line] = filter(None, shown)
    kilobytes = (DATA / "llama/model.safetensors").stat().st_size / 1000
    assert line.startswith("downloading model.safetensors") and f"/{kilobytes:.3g}k" in line
    assert not any(terminal.lines())


def test_without_progress_a_download_shows_nothing(mirror, monkeypatch):
    terminal = attach_terminal(monkeypatch)
    with Progress(False).showing():
        load_model("some/model")
    assert "model.safetensors" in mirror.asked
    assert terminal.getvalue() == ""


def test_two_bars_for_one_file_count_its_bytes_once():
    task = activity.Task("downloading")
    bar = _reporting_to(task)
    with bar(total=100, initial=10, desc="received") as received, bar(total=100) as written:
        received.update(50)
        written.update(40)
    assert (task.done, task.total) == (60, 100)


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_encodes_and_decodes_as_transformers_does():
    reference = json.loads((DATA / "smollm2-135m-instruct.json").read_text())
    text = load_model(reference["model"], overrides={"num_hidden_layers": 1}).text
    assert text.end_tokens == {2}
    tokenizer = text.tokenizer
    for case in reference["cases"]:
        chat = case.get("messages")
        ids = tokenizer.encode_chat(chat) if chat else tokenizer.encode(case["prompt"])
        assert ids == case["prompt_ids"]
        stream, reply = tokenizer.stream(ids), case["greedy_ids"][: case["first_eos"]]
        pieces = "".join(map(stream.push, reply)) + stream.flush()
        assert pieces == tokenizer.decode(reply)
        assert case["greedy_text"].startswith(pieces)
