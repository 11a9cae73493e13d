"""The hub, with its downloads mocked and its cache real."""

import json
import shutil
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from jaxpaged.errors import CheckpointError
from jaxpaged.io.checkpoint import load_config, load_model
from jaxpaged.io.files import Files
from tests.models.helpers import DATA, assert_same_model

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

    def serve(repo_id, name, revision):
        assert (repo_id, revision) == ("some/model", None if name == "config.json" else COMMIT)
        if not (DATA / "llama" / name).exists():
            raise http_error(errors.RemoteEntryNotFoundError)
        (repo / "snapshots" / COMMIT).mkdir(parents=True, exist_ok=True)
        (repo / "refs").mkdir(exist_ok=True)
        (repo / "refs" / "main").write_text(COMMIT)
        return shutil.copyfile(DATA / "llama" / name, repo / "snapshots" / COMMIT / name)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=serve))
    return huggingface_hub.hf_hub_download


def test_the_config_alone_downloads_nothing_else(download):
    load_config("some/model")
    assert [call.args[1] for call in download.call_args_list] == ["config.json"]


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
