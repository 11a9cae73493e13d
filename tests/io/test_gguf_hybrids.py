"""GGUF files of Qwen3.5 and gpt-oss, against their safetensors twins and against llama.cpp."""

import json

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxpaged as jp
from experiments.tools.write_gguf import convert, write_gguf
from jaxpaged.io.checkpoint import load_config
from jaxpaged.models.decoder import parameter_shapes
from jaxpaged.models.weights import encoding
from jaxpaged.models.weights.sources import named_weights
from pallas_kernels.formats.blocks import BlockType
from tests.io.gguf_helpers import written
from tests.io.test_checkpoint import assert_refused
from tests.models.drawn import write_drawn_adapter
from tests.models.helpers import DATA, assert_same_model, config_of, copy_of, golden, run

NAMES = ["qwen3.5", "qwen3.5-moe", "gpt-oss"]
OUT = "layers.0.linear_attn.out_proj.weight"
ONES = np.ones(4, np.float32)


def assert_twins(found, twin):
    """Equal, but for the float32 rounding of ``1 + w`` and of ``exp(A_log)``."""
    assert found.config == twin.config
    wanted = named_weights(twin)
    for name, x in named_weights(found).items():
        atol = 3e-7 if name.endswith(("norm.weight", "A_log")) else 0
        np.testing.assert_allclose(x, wanted[name], rtol=0, atol=atol, err_msg=name)


def one_recurrent_layer(folder, key_heads, heads, dim):
    """A random checkpoint with those heads."""
    sizes = {"linear_num_key_heads": key_heads, "linear_num_value_heads": heads}
    sizes |= {"linear_key_head_dim": dim, "linear_value_head_dim": dim}
    config = config_of("qwen3.5", num_hidden_layers=1, layer_types=["linear_attention"], **sizes)
    (folder / "config.json").write_text(json.dumps(config))
    rng, shapes = np.random.default_rng(0), parameter_shapes(load_config(folder))
    tensors = {f"model.{name}": rng.random(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_f32_equals_its_twin(name, tmp_path, monkeypatch):
    twin = jp.load_model(DATA / name)
    monkeypatch.setattr(encoding, "_SLAB", 64 * 25)  # Slabs end inside heads.
    assert_twins(jp.load_model(written(tmp_path, name)), twin)


@pytest.mark.parametrize(
    "name", [NAMES[0], *(pytest.param(x, marks=pytest.mark.slow) for x in NAMES[1:])]
)
def test_logits_are_those_of_llama_cpp(name, tmp_path):
    # It truncates YaRN's ramp whatever a file says, and so do we if the file does not say.
    path = written(tmp_path, name, {"gpt-oss.rope.scaling.yarn_truncate": None})
    logits, theirs = (
        run(jp.load_model(path), golden(name)["tokens"][:100]),
        np.load(DATA / "llama-cpp.npz"),
    )
    np.testing.assert_allclose(logits[theirs["positions"]], theirs[name], rtol=0, atol=1e-3)


@pytest.mark.parametrize(("key_heads", "heads"), [(2, 2), (2, 6), (1, 3)])
def test_any_number_of_value_heads_for_a_key_head(key_heads, heads, tmp_path):
    write_gguf(one_recurrent_layer(tmp_path, key_heads, heads, 8), path := tmp_path / "x.gguf")
    assert_twins(jp.load_model(path), jp.load_model(tmp_path))


@pytest.mark.parametrize(
    ("quant", "key_heads", "heads", "dim"),
    [("Q8_0", 2, 6, 64), ("MXFP4", 3, 9, 32), ("Q4_0", 2, 2, 16)],
)
def test_ssm_out_keeps_its_blocks(quant, key_heads, heads, dim, tmp_path):
    folder, kind = (
        one_recurrent_layer(tmp_path, key_heads, heads, dim),
        gguf.GGMLQuantizationType[quant],
    )
    write_gguf(folder, path := tmp_path / "x.gguf", quant)
    found = named_weights(jp.load_model(path, weights="stored"))
    for name in (OUT, OUT.replace("out_proj", "in_proj_z")):
        matrix = load_file(folder / "model.safetensors")[f"model.{name}"]
        if name == OUT:  # Its heads stay in the file's order.
            matrix = matrix.reshape(64, key_heads, -1, dim).swapaxes(1, 2).reshape(64, -1)
        want = gguf.quantize(matrix, kind)
        rows = np.asarray(found[name].words).view(np.uint8).reshape(len(want), -1)
        assert found[name].kind is BlockType[quant]
        np.testing.assert_array_equal(rows[:, : want.shape[1]], want)


def test_blocks_that_span_two_heads_stay_as_stored_and_take_a_lora(tmp_path):
    path, tokens = written(tmp_path, "qwen3.5", quant="Q8_0"), golden("qwen3.5")["tokens"][:100]
    assert named_weights(jp.load_model(path, weights="stored"))[OUT].kind is BlockType.Q8_0
    module, adapter = f"base_model.model.model.{OUT.removesuffix('.weight')}", tmp_path / "lora"
    shapes = {f"{module}.lora_A.weight": (2, 64), f"{module}.lora_B.weight": (64, 2)}
    write_drawn_adapter(adapter, {"peft_type": "LORA", "r": 2}, shapes)
    got, want = (run(jp.load_model(x, adapter=adapter), tokens) for x in (path, DATA / "qwen3.5"))
    of_the_adapter = np.abs(want - golden("qwen3.5")["logits"][:100]).mean()
    assert np.abs(got - want).mean() < 0.1 * of_the_adapter  # What is left is Q8_0's rounding.


def test_a_dense_file_may_have_its_input_projections_apart(tmp_path):
    stored, changes = dict(convert(DATA / "qwen3.5")[1]), {}
    for merged, parts, at in (
        ("attn_qkv_gate", ("attn_qkv", "attn_gate"), 128),
        ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), 4),
    ):
        changes[name := f"blk.1.{merged}.weight"] = None
        names = [f"blk.1.{x}.weight" for x in parts]
        changes |= zip(names, np.split(stored[name], [at]), strict=True)
    found = jp.load_model(written(tmp_path, "qwen3.5", tensors=changes))
    assert_twins(found, jp.load_model(DATA / "qwen3.5"))


def test_the_shared_experts_gate_may_be_a_vector(tmp_path):
    vectors = {k: x[0] for k, x in convert(DATA / "qwen3.5-moe")[1] if "inp_shexp" in k}
    found = jp.load_model(written(tmp_path, "qwen3.5-moe", tensors=vectors))
    assert_twins(found, jp.load_model(DATA / "qwen3.5-moe"))


def test_prediction_blocks_are_skipped(tmp_path):
    keys = {"qwen35.block_count": 6, "qwen35.nextn_predict_layers": 1}
    keys["qwen35.attention.recurrent_layers"] = [True, True, False, True, False, False]
    extra = {"blk.5.nextn.enorm.weight": ONES, "blk.5.attn_q.weight": ONES}
    found = jp.load_model(written(tmp_path, "qwen3.5", keys, extra))
    assert_twins(found, jp.load_model(DATA / "qwen3.5"))
    assert_refused(written(tmp_path, "qwen3.5", keys, {"blk.6.attn_q.weight": ONES}), "blk.6")


@pytest.mark.parametrize(("interval", "attending"), [(None, [3]), (2, [1, 3])])
def test_with_no_list_of_layers_the_interval_decides(interval, attending, tmp_path):
    keys = {"qwen35.attention.recurrent_layers": None, "qwen35.full_attention_interval": interval}
    shapes = parameter_shapes(load_config(written(tmp_path, "qwen3.5", keys)))
    assert [i for i in range(5) if f"layers.{i}.self_attn.q_proj.weight" in shapes] == attending


def test_mxfp4_experts_stay_as_they_are_stored(tmp_path):
    file, rng = copy_of("gpt-oss", tmp_path) / "model.safetensors", np.random.default_rng(0)
    tensors = load_file(file)
    for key in [x for x in tensors if x.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(key).shape
        shape = count, outputs, inputs // 32
        tensors[f"{key}_blocks"] = rng.integers(0, 256, (*shape, 16), np.uint8)
        tensors[f"{key}_scales"] = rng.integers(120, 125, shape, np.uint8)
    save_file(tensors, file)
    write_gguf(tmp_path, path := tmp_path / "x.gguf")
    found, twin = (jp.load_model(x, weights="stored") for x in (path, tmp_path))
    assert named_weights(found)["layers.0.mlp.experts.gate_up_proj"].kind is BlockType.MXFP4
    assert_same_model(
        *([np.asarray(x).view(np.uint8) for x in jax.tree.leaves(model)] for model in (found, twin))
    )


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "cause"),
    [
        ("qwen3.5", {"qwen35.attention.scale": 0.5}, {}, "qwen35.attention.scale is a setting"),
        ("qwen3.5", {"prism.hadamard.version": 1}, {}, "prism.hadamard.version"),
        ("qwen3.5", {"qwen35.rope.dimension_sections": [2, 2, 0, 0]}, {}, "pairs unturned"),
        ("qwen3.5", {"qwen35.rope.dimension_sections": None}, {}, "sections is missing"),
        ("qwen3.5", {"qwen35.nextn_predict_layers": 5}, {}, "nextn_predict_layers must"),
        ("qwen3.5", {"qwen35.ssm.inner_size": 66}, {}, "ssm.inner_size is 66"),
        ("qwen3.5", {"qwen35.ssm.conv_kernel": 3}, {}, "ssm_conv1d.weight .* has shape"),
        ("qwen3.5", {}, {"blk.0.ssm_a": ONES}, "blk.0.ssm_a .* not all negative"),
        ("qwen3.5", {}, {"blk.0.ssm_alpha.weight": ONES}, "has a tensor blk.0.ssm_alpha"),
        ("qwen3.5-moe", {"qwen35moe.expert_group_count": 2}, {}, "expert_group_count is 2"),
        ("gpt-oss", {"gpt-oss.rope.freq_base_swa": 1e4}, {}, "freq_base_swa is 10000"),
        ("gpt-oss", {"gpt-oss.expert_weights_scale": 2.0}, {}, "expert_weights_scale is a"),
        ("gpt-oss", {}, {"blk.1.attn_sinks.weight": None}, "no tensor blk.1.attn_sinks"),
        ("gpt-oss", {}, {"blk.1.ffn_up_exps.bias": ONES}, "one shape of 2 axes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_run_is_refused_by_name(tmp_path, name, metadata, tensors, cause):
    assert_refused(written(tmp_path, name, metadata, tensors), cause)
