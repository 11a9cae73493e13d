"""Safetensors models from a hub and from mirrors, all served on this machine."""

import json
import shutil
from unittest import mock

import huggingface_hub
import pytest

from jaxpaged import activity
from jaxpaged.errors import CheckpointError
from jaxpaged.io.checkpoint import load_config, load_model
from jaxpaged.io.hf.files import Files
from jaxpaged.io.hf.hub import _reporting_to
from jaxpaged.io.hf.source import SafetensorsSource
from jaxpaged.progress import Progress
from tests.io.hub_server import COMMITS, go_offline, serving
from tests.io.test_checkpoint import shard
from tests.models.helpers import DATA, assert_same_model
from tests.terminal import attach_terminal


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the tiny Llama as ``some/model``, into an empty cache."""
    shutil.copytree(DATA / "llama", tmp_path / "hub/some/model/main")
    with serving(tmp_path / "hub", tmp_path, monkeypatch) as server:
        server.cache = tmp_path / "models--some--model"
        server.snapshot = server.cache / "snapshots" / COMMITS["main"]
        yield server


def test_the_config_alone_downloads_nothing_else(hub):
    load_config("some/model")
    assert hub.sent == ["config.json"]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("is_mirror", "has_api"), [(False, True), (False, False), (True, True)])
def test_a_model_loads_again_with_no_request(is_mirror, has_api, hub, monkeypatch, caplog):
    hub.is_mirror, hub.has_api, expected = is_mirror, has_api, load_model(DATA / "llama")
    assert_same_model(load_model("some/model"), expected)
    assert not [x for x in caplog.records if x.levelname == "WARNING"]
    assert {x.name for x in hub.cache.iterdir()} <= {
        *("blobs", "refs", "snapshots", "trees", ".no_exist")
    }
    # Only the first request names the branch, which may move.
    assert {x for x in hub.asked if "/main" in x} == {"/some/model/resolve/main/config.json"}
    hub.asked.clear()
    assert_same_model(load_model("some/model"), expected)
    with pytest.raises(CheckpointError, match=r"no 'tokenizer\.json': check the path"):
        Files("some/model").require("tokenizer.json")
    assert not hub.asked
    go_offline(monkeypatch)
    assert_same_model(load_model("some/model"), expected)


def test_a_mirror_with_no_list_is_asked_again_only_for_absent_files(hub, monkeypatch):
    hub.is_mirror, hub.has_api, expected = True, False, load_model(DATA / "llama")
    assert_same_model(load_model("some/model"), expected)
    hub.asked.clear()
    assert_same_model(load_model("some/model"), expected)
    assert not any((DATA / "llama" / x.rpartition("/")[2]).exists() for x in hub.asked)
    go_offline(monkeypatch)
    with pytest.raises(CheckpointError, match=r"has no tokenizer_config\.json"):
        Files("some/model").json("tokenizer_config.json")
    with pytest.raises(CheckpointError, match=r"has no tokenizer\.json, and the hub cannot be"):
        load_model("some/model")
    (hub.snapshot / "generation_config.json").unlink()
    with pytest.raises(CheckpointError, match=r"has no generation_config\.json") as caught:
        load_model("some/model")
    assert load_model(str(caught.value).partition("give the path ")[2]).config == expected.config


def test_offline_what_was_never_downloaded_is_named(hub, monkeypatch):
    go_offline(monkeypatch)
    with pytest.raises(CheckpointError, match="nor in the cache, and the hub cannot be reached"):
        load_model("some/model")
    go_offline(monkeypatch, False)
    load_config("some/model")
    go_offline(monkeypatch)
    with pytest.raises(CheckpointError, match=r"model\.safetensors.*hub cannot be reached"):
        Files("some/model").require("model.safetensors")
    with pytest.raises(CheckpointError, match="hub cannot be reached"):
        load_model("some/model")


@pytest.mark.parametrize(
    ("refusal", "error_code", "remedy"),
    [
        (403, "GatedRepo", "gated: accept its terms.*hf auth login"),
        (404, "RepoNotFound", "check the spelling"),
        ("hang up", "", "disconnected.*check the connection"),
        (403, "", "answers with status 403.*your access"),
    ],
)
def test_a_failed_download_says_what_to_do(refusal, error_code, remedy, hub):
    hub.refusal, hub.error_code = refusal, error_code
    with pytest.raises(CheckpointError, match=remedy) as caught:
        load_model("some/model")
    assert "\n" not in str(caught.value)


def test_a_full_disk_is_named_in_one_line(hub, monkeypatch):
    failing = mock.Mock(side_effect=OSError("No space\nleft on device"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", failing)
    with pytest.raises(CheckpointError, match=r"No space left.*try again"):
        load_model("some/model")


def test_cached_shards_need_no_word_from_the_hub(hub):
    load_config("some/model")
    shutil.copy(DATA / "llama/model.safetensors", hub.snapshot)
    shard(hub.snapshot)
    hub.refusal = 429
    assert "norm.weight" in SafetensorsSource(Files("some/model"), str).tensors(tied=True).shapes


def test_a_download_shows_one_bar_with_the_size_of_the_file(hub, monkeypatch):
    terminal, shown = attach_terminal(monkeypatch), []

    def hold(path):
        if path.endswith("model.safetensors"):
            shown.extend(terminal.wait_for("0%"))

    hub.before_body = hold
    load_model("some/model")
    [line] = filter(None, shown)
    kilobytes = (DATA / "llama/model.safetensors").stat().st_size / 1000
    assert line.startswith("downloading model.safetensors") and f"/{kilobytes:.3g}k" in line
    assert not any(terminal.lines())


def test_without_progress_a_download_shows_nothing(hub, monkeypatch):
    terminal = attach_terminal(monkeypatch)
    with Progress(False).showing():
        load_model("some/model")
    assert "model.safetensors" in hub.sent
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
