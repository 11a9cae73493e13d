"""Checkpoints as trainers leave them: with a head of their own, or under wrappers' names."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxpaged as jp
from jaxpaged.io.checkpoint import load_config
from jaxpaged.models.weights import encoding
from tests.models.helpers import DATA, assert_same_model, copy_of, golden, run
from tests.support import assert_logits

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def rewritten(folder, change, name="model.safetensors"):
    save_file(change(load_file(folder / name)), folder / name)
    return folder


def with_head(folder, head, **changes):
    return rewritten(copy_of("llama", folder, **changes), lambda x: x | {HEAD: head(x[TABLE])})


def reversed_rows(table):
    return table[::-1].copy()


def test_a_trained_head_is_used_and_saved(tmp_path):
    folder = with_head(tmp_path / "trained", reversed_rows)
    with pytest.warns(UserWarning, match="lm_head.weight unlike its embeddings"):
        model, config = jp.load_model(folder), load_config(folder)
    assert config == model.config and not config.tied_embeddings
    assert_logits(run(model, golden("llama")["tokens"]), golden("llama")["logits"][:, ::-1])
    jp.save_model(model, tmp_path / "saved")
    assert_same_model(jp.load_model(tmp_path / "saved"), model)
    assert jp.load_model(folder, overrides={"tie_word_embeddings": True}).lm_head is None


def test_a_head_that_differs_only_in_its_last_row_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_SLAB", 1000)
    with pytest.warns(UserWarning, match="unlike"):
        config = load_config(with_head(tmp_path, lambda x: np.concatenate([x[:-1], x[:1]])))
    assert not config.tied_embeddings


@pytest.mark.filterwarnings("error")
def test_a_copy_of_the_table_stays_tied_under_either_name(tmp_path):
    plain = jp.load_model(copy_of("llama", tmp_path))
    assert_same_model(jp.load_model(with_head(tmp_path, np.copy)), plain)
    rewritten(tmp_path, lambda old: {name: x for name, x in old.items() if name != TABLE})
    assert_same_model(jp.load_model(tmp_path), plain)


def test_a_lora_starts_from_the_trained_head(tmp_path):
    adapter = DATA / "adapters/head"
    stated = with_head(tmp_path / "stated", reversed_rows, tie_word_embeddings=False)
    with pytest.warns(UserWarning, match="unlike"):
        model = jp.load_model(with_head(tmp_path / "tied", reversed_rows), adapter=adapter)
    assert_same_model(model, jp.load_model(stated, adapter=adapter))


def inside(name):
    wrapped = "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."
    return f"_fsdp_wrapped_module.{name}".replace(".mlp.", wrapped)


@pytest.mark.parametrize(
    "rename", ["module.{}".format, "module._orig_mod.{}".format, "model.{}".format, inside]
)
@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_wrappers_names_are_dropped(tmp_path, name, rename):
    plain = jp.load_model(copy_of(name, tmp_path))
    rewritten(tmp_path, lambda old: {rename(key): x for key, x in old.items()})
    assert_same_model(jp.load_model(tmp_path), plain)


def test_wrappers_names_are_dropped_from_a_lora(tmp_path):
    folder = shutil.copytree(DATA / "adapters/head", tmp_path / "lora")
    plain = jp.load_model(DATA / "llama", adapter=folder)
    rewritten(folder, lambda x: {inside(key): x[key] for key in x}, "adapter_model.safetensors")
    assert_same_model(jp.load_model(DATA / "llama", adapter=folder), plain)


def test_two_names_for_one_parameter_are_refused(tmp_path):
    rewritten(copy_of("llama", tmp_path), lambda x: x | {f"module.{TABLE}": x[TABLE] + 1})
    with pytest.raises(jp.CheckpointError, match=f"both {TABLE} and module.{TABLE}"):
        jp.load_model(tmp_path)
