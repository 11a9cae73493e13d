"""GGUF tags, revisions and adapters, from a hub that is served on this machine."""

import shutil

import pytest

import jaxpaged as jp
from jaxpaged.cli import main
from jaxpaged.io.checkpoint import load_config
from jaxpaged.io.hf import gguf_names
from tests.io.gguf_helpers import written
from tests.io.hub_server import COMMITS, go_offline, serving
from tests.io.test_adapter import adapter
from tests.io.test_checkpoint import INDEX, shard
from tests.models.helpers import DATA, assert_same_model, copy_of

PARTS = [f"Q8_0/tiny-Q8_0-0000{index}-of-00003.gguf" for index in (1, 2, 3)]
JUNK = ["tiny-Q4_K.gguf", "mmproj-Q4_K_M.gguf", "tiny-BF16.gguf", "a-Q2_K.gguf", "b-Q2_K.gguf"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    new, old = root / "some/gguf/main", root / "some/gguf/old"
    for folder, name in ((new, "llama"), (old, "qwen3")):
        (folder / "Q8_0").mkdir(parents=True)
        written(folder, name).rename(folder / "tiny.Q4_K_M.gguf")
    written(new / "Q8_0", "mistral", split_max_tensors=11)
    for file, name in zip(sorted(new.glob("Q8_0/*")), PARTS, strict=True):
        file.rename(new / name)
    for name in JUNK:
        (new / name).write_text(name)
    shutil.copytree(new, root / "some/stub/main")
    (root / "some/stub/main/config.json").write_text('{"model_type": "llama"}')
    shutil.copytree(new, root / "some/config/main")
    shutil.copy(DATA / "llama/config.json", root / "some/config/main")
    shutil.copytree(DATA / "llama", root / "some/model/old")
    shutil.copytree(DATA / "qwen3", root / "some/model/main")
    (root / "some/lora").mkdir()
    adapter(root / "some/lora/main", base_model_name_or_path="some/model", revision="old")
    return root


@pytest.fixture
def hub(root, tmp_path, monkeypatch):
    with serving(root, tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("some/gguf:q4_k_m", ["tiny.Q4_K_M.gguf"]),
        ("some/gguf/tiny.Q4_K_M.gguf", ["tiny.Q4_K_M.gguf"]),
        ("some/gguf:Q8_0", PARTS),
        (f"some/gguf/{PARTS[1]}", PARTS),
    ],
)
def test_only_the_named_gguf_is_fetched_and_then_it_loads_offline(name, files, hub, monkeypatch):
    want = jp.load_model(hub.root / "some/gguf/main" / files[0])
    assert_same_model(jp.load_model(name), want)
    assert hub.sent == files
    hub.asked.clear()
    assert_same_model(jp.load_model(name), want)
    assert not hub.asked
    go_offline(monkeypatch)
    assert_same_model(jp.load_model(name), want)
    with pytest.raises(jp.CheckpointError, match="HF_HUB_OFFLINE"):
        jp.load_model("some/gguf:BF16")


def test_a_file_by_its_path_needs_no_list(hub):
    hub.is_mirror, hub.has_api = True, False
    assert jp.load_model("some/gguf/tiny.Q4_K_M.gguf").config.model_type == "llama"
    with pytest.raises(jp.CheckpointError, match=r"cannot list.*some/gguf/FILE\.gguf"):
        jp.load_model("some/gguf:Q8_0")


def test_a_tag_is_not_the_start_of_a_longer_one(hub):
    assert gguf_names.parse("some/gguf:Q4_K").fetch(None, True).name == "tiny-Q4_K.gguf"


def test_a_missing_part_is_fetched_again(hub):
    gguf_names.parse("some/gguf:Q8_0").fetch(None, True).unlink()
    assert jp.load_model("some/gguf:Q8_0").lm_head is not None


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("some/gguf:F16", f"no tag 'F16': its GGUF files are {PARTS[0]}, a-Q2_K.gguf, b-Q2_K"),
        ("some/gguf:", "no tag '': its GGUF files"),
        ("some/gguf:Q2_K", "one of some/gguf/a-Q2_K.gguf, some/gguf/b-Q2_K.gguf$"),
        ("some/gguf/absent.gguf", "no file absent.gguf: its GGUF files are"),
        ("some/gguf", "only GGUF files: .*gguf:BF16, .*:Q2_K, .*:Q4_K, .*:Q4_K_M, .*:Q8_0$"),
        ("some/stub", "only GGUF files: .*some/stub:Q4_K_M"),
        ("some/config", "only GGUF files: .*some/config:Q4_K_M"),
        ("some/model:Q4_K_M", "lists no GGUF file"),
        ("some/absent:Q4_K_M", "check the spelling"),
        ("some/absent/x.gguf", "no file some/absent/x.gguf here.*check the spelling"),
        ("some/gguf/../x.gguf", "there is no file"),
    ],
)
def test_a_name_that_picks_no_one_file_is_told_what_there_is(name, cause, hub):
    with pytest.raises(jp.CheckpointError, match=cause):
        jp.load_model(name)
    assert not [file for file in hub.sent if file.endswith(".gguf")]


def test_a_local_path_wins(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(hub.root / "some/gguf/old", "some/gguf")
    shutil.copytree(DATA / "qwen3", "some/gguf:Q4_K_M")
    for name in ("some/gguf/tiny.Q4_K_M.gguf", "some/gguf:Q4_K_M"):
        assert jp.load_model(name).config.model_type == "qwen3"
        with pytest.raises(ValueError, match=r"revision .* is a local path"):
            jp.load_model(name, revision="old")
    assert not hub.asked


@pytest.mark.parametrize("revision", ["old", COMMITS["old"]])
def test_a_revision_is_kept_apart_from_the_newest(revision, hub, monkeypatch):
    def families():
        return [
            jp.load_model(name, revision=x).config.model_type
            for name in ("some/gguf:Q4_K_M", "some/model")
            for x in (None, revision)
        ]

    assert families() == ["llama", "qwen3", "qwen3", "llama"]
    with pytest.raises(jp.CheckpointError, match="no revision 'absent'"):
        jp.LLM("some/model", revision="absent")
    go_offline(monkeypatch)
    assert families() == ["llama", "qwen3", "qwen3", "llama"]


def test_an_adapter_on_the_hub_brings_its_base_at_its_revision(hub, monkeypatch):
    want = jp.load_model(DATA / "llama", adapter=DATA / "adapters/patterns")
    assert_same_model(jp.load_model("some/lora"), want)
    go_offline(monkeypatch)
    assert_same_model(jp.load_model("some/lora"), want)
    assert_same_model(jp.load_model("some/model", revision="old", adapter="some/lora"), want)


def test_a_head_that_only_a_default_would_tie_is_seen_without_the_weights(hub):
    (hub.root / "some/small").mkdir()
    shard(copy_of("mistral3", hub.root / "some/small/main", ["tie_word_embeddings"]))
    assert not load_config("some/small").tied_embeddings
    assert hub.sent == ["config.json", INDEX]


def test_plan_downloads_no_weights(hub, capsys):
    assert main(["plan", "some/model", "--revision", "old"]) == 0
    assert main(["plan", "some/gguf:Q8_0"]) == 1
    assert f"hf download some/gguf {' '.join(PARTS)}" in capsys.readouterr().err
    assert hub.sent == ["config.json"]
    jp.load_model("some/gguf:Q8_0")
    assert main(["plan", "some/gguf:Q8_0"]) == 0
