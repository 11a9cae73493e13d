"""GGUF files that hold their experts' gate and up projections as two tensors."""

import gguf
import jax
import numpy as np
import pytest

import jaxpaged as jp
from experiments.tools.write_gguf import convert
from jaxpaged.models.weights import encoding
from jaxpaged.models.weights.sources import named_weights
from pallas_kernels.formats.blocks import BlockType
from tests.io.gguf_helpers import written
from tests.models.helpers import DATA, assert_same_model

Type = gguf.GGMLQuantizationType
GATE, UP = "blk.1.ffn_gate_exps.weight", "blk.1.ffn_up_exps.weight"


def with_types(folder, kinds):
    """The tiny Qwen3-MoE with those tensors quantised, and the values that they then join to."""
    metadata, tensors = convert(DATA / "qwen3-moe")
    writer = gguf.GGUFWriter(folder / "x.gguf", metadata.pop("general.architecture"))
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    values = {}
    for name, x in tensors:
        kind = kinds.get(name, Type.F32)
        writer.add_tensor(name, stored := gguf.quantize(x, kind), raw_dtype=kind)
        values[name] = gguf.dequantize(stored, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "x.gguf", np.concatenate([values[GATE], values[UP]], axis=1)


def joined(path):
    model = jp.load_model(path, dtype="float32", weights="stored")
    return named_weights(model)["layers.1.mlp.experts.gate_up_proj"]


def test_blocks_of_one_type_are_joined_as_they_are(tmp_path, monkeypatch):
    path, expected = with_types(tmp_path, {GATE: Type.Q4_0, UP: Type.Q4_0})
    monkeypatch.setattr(encoding, "_SLAB", 3 * 64 * 64)  # Three experts, and then one.
    found = joined(path)
    assert found.kind is BlockType.Q4_0
    np.testing.assert_array_equal(encoding.to_floats(jax.device_get(found)), expected)


@pytest.mark.parametrize("other", [Type.Q8_0, Type.F16], ids=lambda kind: kind.name)
def test_two_types_are_widened_exactly_with_a_warning(tmp_path, other):
    path, expected = with_types(tmp_path, {GATE: Type.Q4_0, UP: other})
    with pytest.warns(match="unmatched ffn_gate_exps and ffn_up_exps .* load as floats"):
        np.testing.assert_array_equal(joined(path), expected, strict=True)


def test_gemma4_may_have_them_apart_too(tmp_path):
    both = "blk.1.ffn_gate_up_exps.weight"
    gate, up = map(
        np.ascontiguousarray, np.split(dict(convert(DATA / "gemma4-moe")[1])[both], 2, 1)
    )
    apart = jp.load_model(written(tmp_path, "gemma4-moe", tensors={both: None, GATE: gate, UP: up}))
    assert_same_model(jax.tree.leaves(apart), jax.tree.leaves(jp.load_model(DATA / "gemma4-moe")))


@pytest.mark.parametrize(
    ("up", "cause"),
    [(None, f"has no tensor {UP}"), (np.ones((4, 16, 64), np.float32), r"and \(4, 16, 64\)")],
)
def test_a_bad_half_is_refused_by_name(tmp_path, up, cause):
    with pytest.raises(jp.CheckpointError, match=cause):
        jp.load_model(written(tmp_path, "qwen3-moe", tensors={UP: up}))
