"""A hub that fails for a while never changes what loads, then or later."""

import json
import shutil
import time
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import constants

from jaxpaged.errors import CheckpointError
from jaxpaged.io.checkpoint import open_checkpoint
from jaxpaged.io.hf import gguf_names
from jaxpaged.io.hf.text import with_tokenizer
from jaxpaged.models.text import TextAssets
from tests.io.hub_server import COMMITS, go_offline, serving
from tests.io.test_adapter import adapter
from tests.support import LETTERS, with_letters

TOOLS = "additional_chat_templates/tool_use.jinja"
DRAFTS = ["mtp-M-Q4_K_M", "dflash-M-Q4_K_M", "eagle3-M-Q4_K_M", "MTP/M-Q4_K_M", "M-Q4_K_M-MTP"]
NEAR_MISSES = [*DRAFTS, "M-UD-Q4_K_M", "M-Q4_K_M-Q2_K", "M-Q4_K_M-imat", "M.i1-Q4_K_M"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    model, lora, both, ggufs = (root / f"some/{x}/main" for x in ("model", "lora", "both", "gguf"))
    for folder in (model / "additional_chat_templates", lora, ggufs / "MTP"):
        folder.mkdir(parents=True)
    with_letters(model, model="llama")
    (model / "chat_template.jinja").write_text("newer")
    (model / TOOLS).write_text("tools")
    (model / "generation_config.json").write_text('{"top_k": 3}')
    adapter(lora, base_model_name_or_path=str(model))
    (lora / "chat_template.json").write_text('{"chat_template": "tuned"}')
    (lora / "special_tokens_map.json").write_text(json.dumps({"eos_token": LETTERS[5]}))
    adapter(shutil.copytree(model, both))
    for name in ["M-Q4_K_M", "M-UD-Q4_K_XL", "a-Q8_0", "b-Q8_0", *NEAR_MISSES]:
        (ggufs / f"{name}.gguf").write_text(name)
    return root


@pytest.fixture
def hub(root, tmp_path, monkeypatch):
    with serving(root, tmp_path, monkeypatch) as server:
        yield server


def opened(name):
    checkpoint = open_checkpoint(name)
    return type(checkpoint), checkpoint.text()


@pytest.mark.parametrize(
    ("repo", "file", "refusal"),
    [
        ("model", "chat_template.jinja", 429),
        ("model", TOOLS, 503),
        ("model", "tokenizer.json", 403),
        ("model", "chat_template.jinja", 404),  # The list has it, so it is not absent.
        ("model", "generation_config.json", 401),
        ("lora", "chat_template.json", "hang up"),
        ("lora", "special_tokens_map.json", 500),
        ("both", "/model.safetensors", 429),
    ],
)
def test_a_failure_is_named_and_the_next_load_is_clean(repo, file, refusal, hub, monkeypatch):
    name, clean = f"some/{repo}", opened(hub.root / f"some/{repo}/main")
    hub.failing, hub.refusal = file, refusal
    answer = "cannot be reached" if refusal == "hang up" else f"answers with status {refusal}"
    with pytest.raises(CheckpointError, match=answer):
        opened(name)
    go_offline(monkeypatch)
    with pytest.raises(CheckpointError, match=f"has no {file.strip('/')}.*HF_HUB_OFFLINE"):
        opened(name)
    go_offline(monkeypatch, False)
    hub.refusal = None
    assert opened(name) == clean
    hub.failing, hub.refusal = "", refusal
    assert opened(name) == clean


def test_offline_a_template_that_was_never_asked_for_is_not_taken_to_be_absent(hub, monkeypatch):
    (folder := hub.root / "some/base/main").mkdir(parents=True)
    with_letters(folder, model="llama")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download("some/base", name)
    go_offline(monkeypatch)
    with pytest.raises(CheckpointError, match="give the path"):
        with_tokenizer(TextAssets(), "some/base")
    go_offline(monkeypatch, False)
    with_tokenizer(TextAssets(), "some/base")
    go_offline(monkeypatch)
    assert with_tokenizer(TextAssets(), "some/base") == with_tokenizer(TextAssets(), folder)


@pytest.mark.parametrize("from_mirror", [False, True])
def test_a_cache_of_an_earlier_release_opens_offline(hub, monkeypatch, from_mirror):
    """It has no list of files, and knows nothing of those that the release never asked for."""
    (folder := hub.root / "some/old/main").mkdir(parents=True, exist_ok=True)
    with_letters(folder, model="llama")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<eos>"}')
    for name in ("tokenizer.json", "tokenizer_config.json"):
        snapshot = Path(huggingface_hub.hf_hub_download("some/old", name)).parent
    marks = snapshot.parents[1] / (".jaxpaged_absent" if from_mirror else ".no_exist")
    (marks / snapshot.name).mkdir(parents=True)
    (marks / snapshot.name / "chat_template.jinja").touch()
    go_offline(monkeypatch)
    assert with_tokenizer(TextAssets(), "some/old") == with_tokenizer(TextAssets(), folder)


def test_a_half_filled_cache_is_completed(hub):
    for file in ("tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download("some/model", file)
    tokenizer = with_tokenizer(TextAssets(), "some/model").tokenizer
    assert tokenizer == opened(hub.root / "some/model/main")[1].tokenizer
    assert tokenizer.chat_template == "newer"


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_whole_download_loads_offline(hub, monkeypatch):
    huggingface_hub.snapshot_download("some/lora")
    go_offline(monkeypatch)
    assert opened("some/lora") == opened(hub.root / "some/lora/main")


def tagged(tag):
    return gguf_names.parse(f"some/gguf:{tag}").fetch(None, True).read_text()


def test_a_tag_takes_no_near_miss_whatever_is_cached(hub, monkeypatch):
    for name in NEAR_MISSES:
        huggingface_hub.hf_hub_download("some/gguf", f"{name}.gguf")
    go_offline(monkeypatch)
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        tagged("Q4_K_M")
    go_offline(monkeypatch, False)
    files = {"q4_k_m": "M-Q4_K_M", "UD-Q4_K_M": "M-UD-Q4_K_M", "Q4_K_XL": "M-UD-Q4_K_XL"}
    files |= {"Q4_K_M-imat": "M-Q4_K_M-imat", "i1-Q4_K_M": "M.i1-Q4_K_M"}
    assert {tag: tagged(tag) for tag in files} == files
    go_offline(monkeypatch)
    assert {tag: tagged(tag) for tag in files} == files


def test_offline_an_exact_fit_needs_no_list_but_a_list_is_heeded(hub, monkeypatch):
    huggingface_hub.hf_hub_download("some/gguf", "M-Q4_K_M.gguf")
    go_offline(monkeypatch)
    assert tagged("Q4_K_M") == "M-Q4_K_M"
    go_offline(monkeypatch, False)
    gguf_names.parse("some/gguf/a-Q8_0.gguf").fetch(None, True)
    go_offline(monkeypatch)
    with pytest.raises(CheckpointError, match="fits several files"):
        tagged("Q8_0")


@pytest.fixture
def impatient(monkeypatch):
    """The library waits a moment for an answer, and not at all before it tries again."""
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2)
    monkeypatch.setattr("huggingface_hub.utils._http.time", mock.Mock(wraps=time, sleep=abs))


@pytest.mark.parametrize("path", ["/revision/main", f"/tree/{COMMITS['main']}"])
def test_a_list_that_never_comes_is_an_error(path, hub, impatient):
    hub.failing, hub.refusal = path, "stall"
    hooks = list(huggingface_hub.get_session().event_hooks["request"])
    with pytest.raises(CheckpointError, match=r"cannot list the files.*timed out"):
        tagged("Q4_K_M")
    assert huggingface_hub.get_session().event_hooks["request"] == hooks


def test_a_model_waits_only_once_for_a_list_that_it_can_do_without(hub, impatient):
    hub.failing, hub.refusal = f"/tree/{COMMITS['main']}", "stall"
    assert opened("some/model") == opened(hub.root / "some/model/main")
    assert 1 <= sum("/tree/" in path for path in hub.asked) <= 6  # The library tries six times.
