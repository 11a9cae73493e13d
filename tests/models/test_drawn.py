"""Other shapes, spellings, wrappers and adapters, against transformers and peft.

See tests/data/make_drawn.py for the cases.
"""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxpaged as jp
from jaxpaged.io.checkpoint import load_config, open_checkpoint
from jaxpaged.models.weights import encoding
from jaxpaged.models.weights.forms import encoding_of
from jaxpaged.models.weights.sources import named_weights
from pallas_kernels.formats.blocks import BlockType
from tests.kernels.backends import GENERAL, long, slow
from tests.models.drawn import TOKENS, summary, write_drawn, write_drawn_adapter
from tests.models.helpers import DATA, assert_same_model, paged, run
from tests.support import assert_rounded_logits

CASES = json.loads((DATA / "drawn.json").read_text())
QUICK = ["gpt-oss-mxfp4", "lfm2-lora-for-llama"]
LONG = ["qwen3.5-lora", "qwen3.5-moe-lora", "deepseek-v3-lora", "gpt-oss-lora"]
LONG += ["qwen3.5-wrapped", "lfm2-wrapped", "glm4-moe-lite-listed"]
EXPERTS = "model.layers.0.mlp.experts"


def written(name, folder, **changes):
    return write_drawn(folder, CASES[name]["config"] | changes, CASES[name]["shapes"])


def load(name, folder, **options):
    adapter = CASES[name].get("adapter")
    adapter = adapter and write_drawn_adapter(folder / "adapter", **adapter)
    return jp.load_model(written(name, folder), dtype="float32", adapter=adapter, **options)


def assert_matches(logits, name):
    np.testing.assert_allclose(summary(logits), CASES[name]["logits"], atol=1e-3, rtol=0)
    np.testing.assert_array_equal(logits.argmax(axis=1), CASES[name]["best"])


@pytest.mark.parametrize(
    "name", [x if x in QUICK else long(x) if x in LONG else slow(x) for x in CASES]
)
def test_logits_match_and_a_save_keeps_the_model(name, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_SLAB", 3 * 96 * 96)  # So that experts are read in parts.
    model = load(name, tmp_path)
    assert_matches(run(model, TOKENS, [69, 1, 10], paged), name)
    jp.save_model(model, tmp_path / "saved")
    assert_same_model(jp.load_model(tmp_path / "saved", dtype="float32"), model)


@pytest.mark.parametrize("backend", [*map(long, GENERAL[:-1]), slow(GENERAL[-1])])
def test_mxfp4_experts_are_run_and_saved_as_they_are_stored(backend, tmp_path):
    model = load("gpt-oss-mxfp4", tmp_path, weights="stored")
    logits = run(model, TOKENS, cache=lambda model: paged(model, backend))
    if backend == "xla":
        assert_matches(logits, "gpt-oss-mxfp4")
    assert_rounded_logits(logits, run(load("gpt-oss-mxfp4", tmp_path), TOKENS, cache=paged))
    jp.save_model(model, tmp_path / "saved")
    saved = jp.load_model(tmp_path / "saved", dtype="float32", weights="stored")
    assert_same_model(saved, model)


def test_only_the_experts_matrices_are_mxfp4_even_under_a_lora_and_a_plan_knows_it(tmp_path):
    weights = named_weights(load("gpt-oss-lora", tmp_path, weights="stored"))
    encodings = {name: encoding_of(x) for name, x in weights.items()}
    packed = {name for name, x in encodings.items() if x is BlockType.MXFP4}
    assert packed == {f"layers.{i}.mlp.experts.{x}_proj" for i in "01" for x in ("gate_up", "down")}
    assert open_checkpoint(tmp_path).encodings() == encodings


@pytest.mark.long
@pytest.mark.parametrize(("form", "error"), [("int8", 0.01), ("int4", 0.12)])
def test_mxfp4_experts_can_be_quantised_again(form, error, tmp_path):
    found, exact = (
        named_weights(load("gpt-oss-mxfp4", tmp_path, weights=x)) for x in (form, "float")
    )
    name = "layers.1.mlp.experts.gate_up_proj"
    difference = encoding.to_floats(found[name]) - exact[name]
    assert np.linalg.norm(difference) < error * np.linalg.norm(exact[name])


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("down_proj_scales", None, "down_proj_blocks .* is not MXFP4"),
        ("down_proj_blocks", None, "has no tensor layers.0.mlp.experts.down_proj"),
        ("down_proj_scales", lambda x: x[:, :, :2].copy(), "is not MXFP4"),
        ("down_proj_scales", lambda x: x.astype(np.float32), "is not MXFP4"),
    ],
)
def test_damaged_mxfp4_is_refused_by_name(name, changes, cause, tmp_path):
    folder = written("gpt-oss-mxfp4", tmp_path)
    tensors = load_file(folder / "0.safetensors") | load_file(folder / "1.safetensors")
    tensor = tensors.pop(key := f"{EXPERTS}.{name}")
    save_file(tensors | ({key: changes(tensor)} if changes else {}), folder / "model.safetensors")
    with pytest.raises(jp.CheckpointError, match=cause):
        jp.load_model(folder)


@pytest.mark.parametrize(
    ("name", "method"),
    [("deepseek-v3-plain", "fp8"), ("deepseek-v3-plain", "mxfp4"), ("gpt-oss-mxfp4", "gptq")],
)
def test_any_other_quantised_format_is_refused_by_name(name, method, tmp_path):
    folder = written(name, tmp_path, quantization_config={"quant_method": method})
    with pytest.raises(jp.CheckpointError, match=f"quantised as '{method}'"):
        load_config(folder)


def test_fp8_is_refused_even_if_the_config_is_silent(tmp_path):
    folder = written("deepseek-v3-old-spelling", tmp_path)
    tensors = load_file(folder / "0.safetensors") | load_file(folder / "1.safetensors")
    key = "model.layers.1.mlp.experts.2.up_proj.weight"
    tensors[key] = tensors[key].astype("float8_e4m3fn")
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(jp.CheckpointError, match=f"{key} .* is quantised as F8_E4M3"):
        jp.load_model(folder)


def test_a_prediction_layer_is_told_from_a_layer_that_the_config_forgot(tmp_path):
    name = "deepseek-v3-old-spelling"
    assert len(jp.load_model(written(name, tmp_path, num_nextn_predict_layers=0)).layers) == 2
    with pytest.raises(jp.CheckpointError, match="more layers than the 1 of its config"):
        jp.load_model(written(name, tmp_path, num_hidden_layers=1))


def test_a_lora_that_stops_short_of_the_last_layer_is_refused_under_lfm2s_names(tmp_path):
    adapter = CASES["lfm2-lora-for-llama"]["adapter"]
    config = adapter["config"] | {"target_modules": ["q_proj", "w1"]}
    folder = write_drawn_adapter(tmp_path / "adapter", config, adapter["shapes"])
    with pytest.raises(jp.CheckpointError, match=r"targets layers\.2\.feed_forward\.w1"):
        jp.load_model(written("lfm2-lora-for-llama", tmp_path), adapter=folder)
