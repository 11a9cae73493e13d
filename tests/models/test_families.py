"""What is particular to Qwen3-MoE, SmolLM3 and Mistral 3, beyond their goldens."""

import functools
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxpaged as jp
from experiments.tools.write_gguf import write_gguf
from jaxpaged.io.checkpoint import load_config
from jaxpaged.io.saved.fingerprint import _settings
from jaxpaged.models.families import parse_config
from jaxpaged.models.weights import encoding
from jaxpaged.models.weights.sources import named_weights
from pallas_kernels.formats.blocks import BlockType
from tests.models.helpers import DATA, assert_same_model, config_of, copy_of, golden, paged, run
from tests.support import assert_logits, assert_rounded_logits, engine, greedy

EXPERTS = "model.layers.1.mlp.experts"


def weights_of(path, **options):
    return jax.tree.leaves(jp.load_model(path, **options))


def qwen_with(folder, changes):
    """None removes a tensor."""
    file = copy_of("qwen3-moe", folder) / "model.safetensors"
    save_file({k: x for k, x in (load_file(file) | changes).items() if x is not None}, file)
    return folder


def test_experts_load_alike_fused_and_one_by_one_across_shards(tmp_path, monkeypatch):
    tensors = load_file(DATA / "qwen3-moe/model.safetensors")
    shards = copy_of("qwen3-moe", tmp_path / "shards")
    (shards / "model.safetensors").unlink()
    places = {key: f"{index % 2}.safetensors" for index, key in enumerate(sorted(tensors))}
    for file in set(places.values()):
        save_file({key: x for key, x in tensors.items() if places[key] == file}, shards / file)
    (shards / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    for experts in (EXPERTS, "model.layers.0.mlp.experts"):
        gate, up, down = (
            np.stack([tensors.pop(f"{experts}.{i}.{part}_proj.weight") for i in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{experts}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        tensors[f"{experts}.down_proj"] = down
    fused = copy_of("qwen3-moe", tmp_path / "fused")
    save_file(tensors, fused / "model.safetensors")
    write_gguf(fused, tmp_path / "fused.gguf")

    monkeypatch.setattr(encoding, "_SLAB", 3 * 64 * 64)  # Three experts, and then one.
    assert_same_model(jp.load_model(shards), jp.load_model(fused))
    assert_same_model(weights_of(tmp_path / "fused.gguf"), weights_of(fused))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"2.up_proj": None}, r"no tensor layers.1.mlp.experts.2.up_proj.weight"),
        ({"999999999.up_proj": np.ones((32, 64))}, r"no tensor layers.1.mlp.experts.4.gate_proj"),
        ({"2.up_proj": np.ones((31, 64))}, r"2.up_proj.weight has shape \(31, 64\)"),
        ({"0.down_proj": np.ones(64)}, r"0.down_proj.weight has shape \(64,\)"),
        ({"2.up_proj": np.ones((32, 64), np.int8)}, "2.up_proj.weight .* is quantised as I8"),
        (dict.fromkeys(["3.gate_proj", "3.up_proj", "3.down_proj"]), r"has shape \(3, 64, 64\)"),
    ],
)
def test_a_bad_expert_is_refused_by_name(tmp_path, changes, cause):
    folder = qwen_with(tmp_path, {f"{EXPERTS}.{key}.weight": x for key, x in changes.items()})
    with pytest.raises(jp.CheckpointError, match=cause):
        jp.load_model(folder)


def test_experts_stay_in_16_bits_unless_their_types_differ(tmp_path):
    tensors = load_file(DATA / "qwen3-moe/model.safetensors")
    narrow = {key: x.astype("bfloat16") for key, x in tensors.items()}
    odd = f"{EXPERTS}.2.down_proj.weight"
    narrow[odd] = tensors[odd].astype("float16")
    model = jp.load_model(qwen_with(tmp_path, narrow), dtype="float32", weights="stored")
    experts = model.layers[1].mlp.experts
    assert (experts.gate_up_proj.dtype, experts.down_proj.dtype) == ("bfloat16", "float32")
    np.testing.assert_array_equal(experts.down_proj[2], narrow[odd])


@pytest.mark.slow
@pytest.mark.parametrize(("form", "kind"), [("int8", BlockType.Q8_0), ("int4", BlockType.IQ4_NL)])
def test_quantised_experts_run_as_their_values_and_the_gate_stays_float(form, kind, tmp_path):
    model = jp.load_model(DATA / "qwen3-moe", dtype="float32", weights=form)
    weights, tokens = named_weights(model), golden("qwen3-moe")["tokens"]
    assert weights["layers.1.mlp.experts.gate_up_proj"].kind is kind
    assert weights["layers.1.mlp.gate.weight"].dtype == np.float32
    jp.save_model(model, tmp_path)
    expected = run(jp.load_model(tmp_path, dtype="float32"), tokens)
    # XLA multiplies blocks in float32, and the native kernels multiply them in integers.
    assert_logits(run(model, tokens, cache=functools.partial(paged, backend="xla")), expected)
    assert_rounded_logits(run(model, tokens, cache=paged), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-moe", "smollm3", "mistral3"])
def test_the_engine_and_training_agree_with_transformers(name):
    expected = golden(name)
    tokens, length = expected["tokens"].tolist(), int(expected["greedy_prompt_len"])
    model = jp.load_model(DATA / name, dtype="float32")
    outputs = engine(model).generate([tokens[50:60], tokens[:length]], greedy(24))
    assert outputs[1].outputs[0].token_ids == expected["greedy"].tolist()
    wanted = jax.nn.log_softmax(expected["logits"])[np.arange(99), np.array(tokens[1:])]
    found = jax.jit(jp.logprobs)(model, expected["tokens"][None], np.array([100]))
    np.testing.assert_allclose(found[0], wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("overrides", "sparse"),
    [
        ({"num_hidden_layers": 7, "mlp_only_layers": [0, 3]}, (1, 5)),
        ({"decoder_sparse_step": 1, "mlp_only_layers": None}, (0, 1, 2, 3)),
        ({"mlp_only_layers": [1, 3]}, ()),
        ({"num_experts": 0}, ()),
    ],
)
def test_which_layers_of_qwen_are_sparse(overrides, sparse):
    config = parse_config(config_of("qwen3-moe-mixed"), overrides)
    assert (config.sparse_layers, bool(config.experts)) == (sparse, bool(sparse))
    assert parse_config(json.loads(config.source)) == config


def test_smollm3s_rules_can_override_the_lists_that_they_gave():
    overrides = {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8}
    config = parse_config(config_of("smollm3"), overrides)
    assert [x.window for x in config.layers] == [None, 8, None, 8, None]
    assert [x.rope is None for x in config.layers] == [False, True, False, True, False]
    assert parse_config(json.loads(config.source)) == config
    assert len(parse_config(config_of("smollm3"), {"num_hidden_layers": 2}).layers) == 2


def test_a_fingerprint_tells_which_layers_have_no_rope():
    other = jp.load_model(DATA / "smollm3", overrides={"no_rope_layer_interval": 2})
    assert _settings(other) != _settings(jp.load_model(DATA / "smollm3"))


@pytest.mark.parametrize(
    ("name", "overrides", "cause"),
    [
        ("qwen3-moe", {"num_experts_per_tok": 5}, "num_experts_per_tok must be at most 4"),
        ("qwen3-moe", {"sliding_window": 8}, "use_sliding_window"),
        ("smollm3", {"sliding_window": 8}, "use_sliding_window"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers must be a list of 5"),
        ("smollm3", {"no_rope_layers": [0, 1, 2, 3, 4]}, "no_rope_layers must be at most 1"),
        ("mistral3", {"rope_parameters": {"llama_4_scaling_beta": "x"}}, "llama_4_scaling_beta"),
    ],
)
def test_a_bad_setting_is_named(name, overrides, cause):
    with pytest.raises(ValueError, match=cause):
        parse_config(config_of(name), overrides)


@pytest.mark.filterwarnings("error::UserWarning")
def test_mistral3_runs_the_family_that_its_text_config_names(tmp_path):
    tensors = load_file(DATA / "mistral/model.safetensors")
    save_file(
        {f"language_model.{k}": x for k, x in tensors.items()}, tmp_path / "model.safetensors"
    )
    config = config_of("mistral3", ["tie_word_embeddings"], text_config=config_of("mistral"))
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_model(weights_of(tmp_path), weights_of(DATA / "mistral"))
    assert load_config(tmp_path) == load_config(DATA / "mistral")
    assert parse_config(config_of("mistral3")["text_config"]) == parse_config(config_of("mistral3"))
    with pytest.raises(ValueError, match=r"text_config\.model_type .* not 'mistral4'"):
        parse_config(config_of("mistral3", text_config={"model_type": "mistral4"}))


def test_ministral3_defaults_to_the_published_rope():
    config = parse_config(config_of("mistral3")["text_config"] | {"rope_parameters": None})
    assert (config.query_growth, config.query_growth_period) == (0.1, 16384)
    rope = config.layers[0].rope
    assert (rope.magnitude, rope.frequencies[-1]) == pytest.approx((1, 1e6 ** (-15 / 16) / 16))
