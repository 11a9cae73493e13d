"""Tiny checkpoints, copies of them to edit, and a way to run them."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

import jaxpaged as jp
from tests.kernels.backends import BACKEND

DATA = Path(__file__).parents[1] / "data"
GEMMA4 = ["gemma4-dense", "gemma4-edge", "gemma4-moe"]
CHECKPOINTS = [*GEMMA4, "gemma3", "llama", "mistral", "qwen2", "qwen3"]
CHECKPOINTS += ["mistral3", "qwen3-moe", "qwen3-moe-mixed", "smollm3"]
# Those with recurrent layers, sinks or latent attention.
BEYOND_KV = ["qwen3.5", "qwen3.5-moe", "lfm2", "gpt-oss", "deepseek-v3", "glm4-moe-lite"]
CHECKPOINTS += BEYOND_KV

_step = jax.jit(lambda model, kv, batch: jp.step(model, kv, batch, all_logits=True))


def golden(name):
    return np.load(DATA / name / "golden.npz")


def config_of(name, without=(), **changes):
    config = json.loads((DATA / name / "config.json").read_text())
    return {key: value for key, value in config.items() if key not in without} | changes


def copy_of(name, folder, without=(), **changes):
    folder.mkdir(exist_ok=True)
    shutil.copyfile(DATA / name / "model.safetensors", folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config_of(name, without, **changes)))
    return folder


def in_16_bits(name, folder, dtype="bfloat16"):
    """A copy of a tiny checkpoint with every tensor rounded, as published ones are."""
    file = copy_of(name, folder) / "model.safetensors"
    save_file({key: x.astype(dtype) for key, x in load_file(file).items()}, file)
    return folder


def dense(model):
    return jp.DenseKV.create(model.kv_spec, max_seqs=1, max_len=128, dtype=model.dtype)


def paged(model, backend=BACKEND):
    return jp.PagedKV.create(
        model.kv_spec, num_pages=8, max_seqs=1, max_len=128, dtype=model.dtype, backend=backend
    )


def run(model, tokens, chunks=None, cache=dense, padded_to=100):
    """Every token's logits. Chunks are padded to one length, so they share one compilation."""
    kv, rows = cache(model), []
    for chunk in np.split(tokens, np.cumsum(chunks or [len(tokens)])[:-1]):
        padded = np.pad(chunk, (0, padded_to - len(chunk)))
        batch = jp.Batch(np.zeros(1, np.int32), padded, np.array([len(chunk)], np.int32))
        logits, kv, status = _step(model, kv, batch)
        assert not np.any(status)
        rows.append(np.asarray(logits)[: len(chunk)])
    return np.concatenate(rows)


def assert_same_model(one, other):
    assert jax.tree.structure(one) == jax.tree.structure(other)
    for left, right in zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True):
        np.testing.assert_array_equal(left, right, strict=True)
