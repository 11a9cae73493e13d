"""Checkpoints as they are published, and as they get broken."""

import json
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxpaged.errors import CheckpointError
from jaxpaged.io.checkpoint import load_config, load_model
from jaxpaged.models.weights import encoding
from tests.models.helpers import DATA, assert_same_model, config_of, copy_of

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    return copy_of("llama", tmp_path / "model")


def rewrite(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def shard(folder):
    tensors = load_file(folder / WEIGHTS)
    places = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: x for name, x in tensors.items() if places[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    (folder / WEIGHTS).unlink()


def assert_refused(path, cause):
    with pytest.raises(CheckpointError, match=cause) as caught:
        load_model(path)
    assert "\n" not in str(caught.value)


def test_shards_read_in_slabs_equal_one_file(folder, monkeypatch):
    whole = load_model(folder)
    shard(folder)
    monkeypatch.setattr(encoding, "_SLAB", 1000)
    assert_same_model(load_model(str(folder)), whole)


@pytest.mark.parametrize("stored", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_files_dtype_is_converted_to_the_one_asked_for(folder, stored, dtype):
    original = load_model(folder, dtype="float32")
    expected = jax.tree.map(lambda x: np.asarray(x).astype(stored).astype(dtype), original)
    rewrite(folder, lambda tensors: {name: x.astype(stored) for name, x in tensors.items()})
    assert_same_model(load_model(folder, dtype=dtype), expected)


def test_multimodal_gemma3_gives_its_text_tower(tmp_path):
    folder = copy_of("gemma3", tmp_path)
    wrapper = {"model_type": "gemma3", "text_config": config_of("gemma3")}
    (folder / "config.json").write_text(json.dumps(wrapper))
    vision = {"vision_tower.norm.weight": np.zeros(3, np.int8)}
    rewrite(folder, lambda old: {f"language_model.{name}": x for name, x in old.items()} | vision)
    found, expected = load_model(folder), load_model(DATA / "gemma3")
    assert found.kv_spec == expected.kv_spec
    assert_same_model(jax.tree.leaves(found), jax.tree.leaves(expected))


def test_the_config_loads_without_weights(folder):
    (folder / WEIGHTS).unlink()
    assert load_config(folder) == load_model(DATA / "llama").config
    assert_refused(folder, "neither model.safetensors nor")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"sliding_widow": 8}, "sliding_widow.*sliding_window"),
        ({"sliding_window": 0}, "sliding_window must be at least 1, not 0"),
    ],
)
def test_a_bad_override_is_the_callers_error(overrides, cause):
    with pytest.raises(ValueError, match=cause):
        load_model(DATA / "gemma4-dense", overrides=overrides)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "model_type must be one of .*llama.*not 'mamba'"),
        ({"model_type": None}, "model_type is missing"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type must .*yarn, not 'longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type .*not 'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu2"}, "hidden_act must .*not 'relu2'"),
        ({"use_bidirectional_attention": "all"}, "bidirectional"),
        ({"use_bidirectional_attention": True}, "bidirectional"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised as 'awq'"),
        ({"hidden_size": "64"}, "hidden_size must be an integer, not '64'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be at most 1,024, not 1000000000"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"vocab_size": 2**24}, r"embed_tokens.weight .* \(256, 64\).*\(16777216, 64\)"),
        ({"num_hidden_layers": 4}, "no tensor layers.3."),
        ({"num_hidden_layers": 2}, "more layers"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_that_cannot_run_is_refused_by_name(tmp_path, changes, cause):
    assert_refused(copy_of("llama", tmp_path, **changes), cause)


def test_an_override_may_drop_layers(folder):
    assert len(load_model(folder, overrides={"num_hidden_layers": 2}).layers) == 2


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (WEIGHTS, lambda old: old[:-1], "model.safetensors is damaged or truncated"),
        (WEIGHTS, lambda old: old[:20], "model.safetensors is damaged or truncated"),
        (WEIGHTS, lambda old: b"", "model.safetensors is damaged or truncated"),
        (WEIGHTS, lambda old: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("config.json", lambda old: old[:-9], "config.json is damaged"),
        ("config.json", lambda old: b"[]", "JSON object"),
        ("config.json", lambda old: b"[" * 100_000, "config.json is damaged"),
        ("config.json", lambda old: old.decode().encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_damaged_file_is_named(folder, name, damage, cause):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    assert_refused(folder, cause)


def test_a_wrong_path_is_named(folder):
    assert_refused(folder / "absent", "no folder")
    assert_refused(folder / WEIGHTS, "is a file")
    assert_refused(folder.parent, "no 'config.json'")
    assert_refused("", "no folder")


def test_a_missing_shard_is_named(folder):
    shard(folder)
    (folder / "part-1.safetensors").unlink()
    assert_refused(folder, "no 'part-1.safetensors'")


def test_integer_weights_are_refused(folder):
    rewrite(folder, lambda tensors: {name: x.astype(np.int8) for name, x in tensors.items()})
    assert_refused(folder, "quantised as I8")


def test_an_index_cannot_name_a_file_outside_its_folder(folder):
    outside = (folder / WEIGHTS).rename(folder.parent / WEIGHTS)
    for name in (f"../{WEIGHTS}", str(outside), f"..\\{WEIGHTS}"):
        (folder / INDEX).write_text(json.dumps({"weight_map": {"x": name}}))
        assert_refused(folder, "outside its folder")
    (folder / INDEX).write_text(json.dumps({"weight_map": [WEIGHTS]}))
    assert_refused(folder, "weight_map")


MEASURE = """
import re, sys, jax
from jaxpaged.io.checkpoint import load_model
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
compiles = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *a, **k: compiles.append(event))
jax.devices()
before = peak()
model = load_model(sys.argv[1], dtype="float32")
assert peak() - before < 1.25 * sum(x.nbytes for x in jax.tree.leaves(model))
assert not compiles and not {"jinja2", "huggingface_hub"} & set(sys.modules)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_loading_compiles_nothing_and_peaks_near_the_weights(tmp_path):
    """The worst case: one tensor is nearly all of the model, and must be converted."""
    folder = copy_of("llama", tmp_path, vocab_size=2**21)
    table = {"model.embed_tokens.weight": np.ones((2**21, 64), np.float16)}
    rewrite(folder, lambda tensors: tensors | table)
    subprocess.run([sys.executable, "-c", MEASURE, folder], check=True, cwd=DATA.parents[1])
