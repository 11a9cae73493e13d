"""Tiny GGUF files against their safetensors twins."""

import dataclasses

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from experiments.tools.write_gguf import convert, save, write_gguf
from jaxpaged.io.checkpoint import load_config, load_model
from jaxpaged.io.gguf.file import GGUFFile
from jaxpaged.models.weights import encoding
from jaxpaged.models.weights.sources import with_weights
from tests.io.gguf_helpers import written
from tests.models.helpers import DATA, GEMMA4, assert_same_model, copy_of, golden, run

Type = gguf.GGMLQuantizationType
TYPES = [Type.F16, *gguf.quants._type_traits]  # all that the package can dequantise
# Qwen3.5 and gpt-oss have a test file of their own.
TWINS = [*GEMMA4, "gemma3", "llama", "mistral", "qwen2", "qwen3"]
TWINS += ["mistral3", "qwen3-moe", "smollm3"]


def load(path, name):
    # The format has no place for this, and the tiny Gemma 3 is unlike any published one.
    return load_model(path, overrides={"query_pre_attn_scalar": 48} if name == "gemma3" else None)


def assert_twins(found, twin):
    """Equal, but for the float32 rounding of Llama 3's divisors and of Gemma 3's ``1 + w``."""
    spec = found.kv_spec
    for layer, other in zip(spec.layers, twin.config.layers, strict=True):
        assert dataclasses.replace(layer, rope=other.rope) == other
        ropes = [dataclasses.astuple(x.rope) if x.rope else () for x in (layer, other)]
        for values in zip(*ropes, strict=True):
            np.testing.assert_allclose(*values, rtol=3e-7)
    assert dataclasses.replace(spec, layers=twin.config.layers) == twin.kv_spec
    model_type = found.config.model_type
    assert found.config == dataclasses.replace(twin.config, model_type=model_type, kv_spec=spec)
    for left, right in zip(jax.tree.leaves(found), jax.tree.leaves(twin), strict=True):
        atol = 3e-7 if left.ndim == 1 and twin.config.norm_offset else 0
        np.testing.assert_allclose(left, right, rtol=0, atol=atol)


@pytest.mark.parametrize("name", TWINS)
def test_f32_equals_its_twin(name, tmp_path, monkeypatch):
    twin = load_model(DATA / name)
    monkeypatch.setattr(encoding, "_SLAB", 64 * 50)  # Slabs end inside heads.
    assert_twins(load(written(tmp_path, name), name), twin)


@pytest.mark.parametrize("name", TWINS)
def test_q8_0_equals_the_same_weights_dequantised(name, tmp_path):
    def rounded(key, x):
        is_router = key.endswith(("mlp.gate.weight", "router.proj.weight"))
        fits = x.ndim > 1 and x.shape[-1] % 32 == 0 and not is_router
        return gguf.dequantize(gguf.quantize(x, Type.Q8_0), Type.Q8_0) if fits else x

    path = written(tmp_path, name, quant="Q8_0")
    if name != "gemma4-dense":  # whose width of 48 is not whole blocks
        assert GGUFFile(path).tensors["token_embd.weight"].type == Type.Q8_0
    twin = with_weights(load_model(DATA / name), lambda key, x: rounded(key, np.asarray(x)))
    assert_twins(load(path, name), twin)


@pytest.mark.parametrize(
    "name",
    [x if x == "llama" else pytest.param(x, marks=pytest.mark.slow) for x in TWINS],
)
def test_logits_match_at_every_position(name, tmp_path):
    logits = run(load(written(tmp_path, name), name), golden(name)["tokens"])
    np.testing.assert_allclose(logits, golden(name)["logits"], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("llama", range(0, 32, 2)),
        ("mistral3", range(0, 32, 2)),
        ("smollm3", [*range(0, 16, 2), *range(1, 16, 2)]),
        ("qwen2", range(16)),
        ("qwen3-moe", range(16)),
    ],
)
def test_only_files_like_llamas_interleave_the_halves_of_a_head(name, rows, tmp_path):
    count = 64 if name in ("llama", "mistral3") else 32
    numbered = {"blk.0.attn_k.weight": np.indices((count, 64), np.float32)[0]}
    attention = load_model(written(tmp_path, name, tensors=numbered)).layers[0].self_attn
    found = np.asarray(attention.k_proj.weight[...])[:16, 0].tolist()
    assert found == list(rows)


def test_llamas_biases_are_interleaved_too(tmp_path):
    folder = copy_of("llama", tmp_path, attention_bias=True, mlp_bias=True)
    tensors = load_file(folder / "model.safetensors")
    biases = {k[:-6] + "bias": x[:, 0].copy() for k, x in tensors.items() if "_proj" in k}
    save_file(tensors | biases, folder / "model.safetensors")
    write_gguf(folder, folder / "model.gguf")
    assert_twins(load_model(folder / "model.gguf"), load_model(folder))


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_every_type_loads_as_the_embedding_and_tied_head(kind, tmp_path, monkeypatch):
    shape = gguf.quant_shape_to_byte_shape((5, 256), kind)
    blocks = np.random.default_rng(0).integers(0, 60, shape, np.uint8)  # Their scales are finite.
    sizes = {"block_count": 1, "embedding_length": 256, "feed_forward_length": 256}
    sizes |= {"context_length": 8, "attention.head_count": 2}
    sizes |= {"attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {"general.architecture": "llama"} | {f"llama.{k}": x for k, x in sizes.items()}
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_gate", "ffn_down"]
    norms = ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]
    tensors = {f"blk.0.{x}.weight": np.resize(blocks, (256, shape[1])) for x in matrices}
    tensors |= {f"{x}.weight": np.ones(256, np.float32) for x in norms}
    save(
        tmp_path / "x.gguf", metadata, [*tensors.items(), ("token_embd.weight", blocks)], kind.name
    )
    monkeypatch.setattr(encoding, "_SLAB", 256 * 100)
    model, want = load_model(tmp_path / "x.gguf"), gguf.dequantize(blocks, kind)
    assert model.lm_head is None and np.isfinite(want).all()
    np.testing.assert_array_equal(model.embed_tokens.weight[...], want)
    up_proj = model.layers[0].mlp.up_proj.weight[...]
    np.testing.assert_array_equal(up_proj, np.resize(want, (256, 256)))


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_rope_scaling(name, kind, tmp_path):
    keys = {"type": kind, "factor": 4.0, "original_context_length": 1024}
    path = written(tmp_path, name, {f"{name}.rope.scaling.{k}": x for k, x in keys.items()})
    scaling = {"rope_type": kind, "factor": 4.0, "original_max_position_embeddings": 1024}
    twin = load_config(DATA / name, overrides={"rope_scaling": scaling})
    assert load_config(path).layers == twin.layers != load_config(DATA / name).layers


@pytest.mark.parametrize(
    ("name", "keys", "magnitude"),
    [
        ("qwen3", {"yarn_attn_factor": 0.878}, 1.1386),
        ("qwen3", {"yarn_ext_factor": 1.0, "yarn_log_multiplier": 1.0}, 1.1386),
        ("qwen3", {"attn_factor": 0.5}, 1.1386 / 2),
        ("mistral3", {"attn_factor": 0.5, "yarn_log_multiplier": 1.0}, 0.5),
        ("mistral3", {"yarn_attn_factor": 0.878, "yarn_log_multiplier": 1.0}, 1),
        ("mistral3", {"yarn_log_multiplier": 0.0}, 1.1386),
        ("mistral3", {"yarn_log_multiplier": None}, 1.1386),
    ],
)
def test_yarns_magnitude_is_that_of_llama_cpp(name, keys, magnitude, tmp_path):
    keys = keys | {"type": "yarn", "factor": 4.0}
    path = written(tmp_path, name, {f"{name}.rope.scaling.{k}": x for k, x in keys.items()})
    assert load_config(path).layers[0].rope.magnitude == pytest.approx(magnitude, abs=1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma3", "gemma4-moe"])
def test_attn_factor_scales_every_pair_of_every_layer_without_yarn_too(name, tmp_path):
    key = f"{name.removesuffix('-moe')}.rope.scaling.attn_factor"
    layers = load_config(written(tmp_path, name, {key: 2.0})).layers
    assert {(x.rope.magnitude, 2 * len(x.rope.frequencies) / x.head_dim) for x in layers} == {
        (2, 1)
    }


@pytest.mark.parametrize("truncate", [True, False])
def test_yarn_truncate_says_whether_the_ramp_ends_at_whole_pairs(truncate, tmp_path):
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 1024}
    keys = {f"scaling.{k}": x for k, x in (keys | {"yarn_truncate": truncate}).items()}
    metadata = {f"qwen3.rope.{k}": x for k, x in (keys | {"freq_base": 1e4}).items()}
    found = load_config(written(tmp_path, "qwen3", metadata)).layers[0].rope.frequencies
    pairs = np.arange(len(found))
    low, high = len(pairs) * np.log(1024 / (2 * np.pi * np.array([32, 1]))) / np.log(1e4)
    ends = [np.floor(low), np.ceil(high)] if truncate else [low, high]
    want = 1e4 ** (-pairs / len(pairs)) * np.interp(pairs, ends, [1, 1 / 4])
    np.testing.assert_allclose(found, want, rtol=1e-6)


@pytest.mark.parametrize("keys", [{"type": "linear"}, {"type": "yarn", "factor": 0.0}])
def test_scaling_with_no_factor_is_none(keys, tmp_path):
    path = written(tmp_path, "qwen3", {f"qwen3.rope.scaling.{k}": x for k, x in keys.items()})
    assert load_config(path).layers == load_config(DATA / "qwen3").layers


def test_a_mistral3_file_may_have_neither_yarn_nor_a_temperature(tmp_path):
    keys, tensors = convert(DATA / "mistral")
    keys = {key.replace("llama.", "mistral3."): x for key, x in keys.items()}
    save(tmp_path / "x.gguf", keys | {"general.architecture": "mistral3"}, tensors, "F32")
    assert_twins(load_model(tmp_path / "x.gguf"), load_model(DATA / "mistral"))


@pytest.mark.parametrize(("depth", "scalar"), [(18, 32), (62, 16)])
def test_what_gemma3_files_leave_out(depth, scalar, tmp_path):
    absent = dict.fromkeys(["gemma3.attention.sliding_window_pattern", "gemma3.rope.freq_base_swa"])
    config = load_config(written(tmp_path, "gemma3", absent | {"gemma3.block_count": depth}))
    assert [x.window for x in config.layers[:7]] == [24] * 5 + [None, 24]
    assert config.layers[0] == load_config(DATA / "gemma3").layers[0]
    assert config.score_scale == scalar**-0.5


def test_overrides_and_dtype(tmp_path):
    path = written(tmp_path, "gemma4-moe")
    overrides = {"sliding_window": 8, "num_hidden_layers": 2, "eos_token_id": [7, 9]}
    model = load_model(path, dtype="bfloat16", overrides=overrides)
    twin = load_model(DATA / "gemma4-moe", dtype="bfloat16", overrides=overrides)
    assert model.config == twin.config == load_config(path, overrides=overrides)
    assert model.text.end_tokens == {7, 9}
    assert_same_model(jax.tree.leaves(model), jax.tree.leaves(twin))
    with pytest.raises(ValueError, match="sliding_widow"):
        load_model(path, overrides={"sliding_widow": 8})


def test_a_mistral_file_without_a_window_can_be_given_one(tmp_path):
    path = written(tmp_path, "mistral", {"llama.attention.sliding_window": None})
    overrides = {"model_type": "mistral", "sliding_window": 32}
    assert load_config(path, overrides=overrides) == load_config(DATA / "mistral")


def test_the_keys_of_a_layer_that_borrows_its_cache_are_ignored(tmp_path):
    spare = {"blk.7.attn_k.weight": np.ones((64, 64), np.float32)}
    found = load_model(written(tmp_path, "gemma4-edge", tensors=spare))
    assert_twins(found, load_model(DATA / "gemma4-edge"))
