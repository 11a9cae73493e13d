"""The families with recurrent layers, sinks or latent attention, beyond their goldens."""

import functools
import json

import numpy as np
import pytest
from flax import nnx

import jaxpaged as jp
from jaxpaged.io.checkpoint import load_config
from jaxpaged.models.decoder import parameter_shapes
from jaxpaged.models.families import parse_config
from jaxpaged.models.weights.sources import named_weights, with_weights
from tests.models.helpers import BEYOND_KV, DATA, assert_same_model, config_of, paged, run
from tests.support import assert_follows_oracle, assert_logits, engine, golden, greedy, ids, tiny

PUBLISHED = json.loads((DATA / "published-configs.json").read_text())
PROMPT = ids(0, 40)


def served(model, **options):
    return engine(model, num_pages=None, max_len=256, **options)


def assert_serves(llm, model):
    [output] = llm.generate(PROMPT, greedy(4))[0].outputs
    assert_follows_oracle(PROMPT, output, model, greedy=True)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_the_published_size_and_a_plan(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]["config"]))
    shapes = parameter_shapes(load_config(tmp_path))
    assert sum(map(np.prod, shapes.values())) == PUBLISHED[name]["parameters"]
    assert "weights" in jp.plan(tmp_path, gpu_memory="80GiB", max_len=4096).lower()


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3.5", "attn_output_gate", False),
        ("qwen3.5", "output_gate_type", "sigmoid"),
        ("qwen3.5", "linear_num_key_heads", 3),
        ("qwen3.5", "linear_conv_kernel_dim", 1),
        ("qwen3.5", "layer_types", ["sliding_attention"] * 5),
        ("qwen3.5-moe", "norm_topk_prob", False),
        ("qwen3.5-moe", "mlp_only_layers", [0]),
        ("qwen3.5-moe", "decoder_sparse_step", 2),
        ("lfm2", "block_use_swiglu", False),
        ("lfm2", "use_pos_enc", False),
        ("lfm2", "conv_dim", 32),
        ("lfm2", "partial_rotary_factor", 0.5),
        ("gpt-oss", "hidden_act", "gelu"),
        ("gpt-oss", "num_experts_per_tok", 7),
        ("deepseek-v3", "scoring_func", "softmax"),
        ("deepseek-v3", "topk_method", "greedy"),
        ("deepseek-v3", "moe_layer_freq", 2),
        ("deepseek-v3", "n_group", 3),
        ("deepseek-v3", "num_key_value_heads", 2),
        ("glm4-moe-lite", "moe_layer_freq", 2),
        ("glm4-moe-lite", "mlp_layer_types", ["dense"]),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, key, value):
    with pytest.raises(ValueError, match=key):
        parse_config(config_of(name, **{key: value}))


@pytest.mark.parametrize(
    ("name", "in_file", "overrides"),
    [
        *((name, {}, {"num_hidden_layers": 1}) for name in [*BEYOND_KV, "gemma3"]),
        ("gemma3", {}, {"sliding_window_pattern": 2}),
        ("gemma3", {}, {"rope_theta": 5e4, "rope_local_base_freq": 100.0}),
        ("gemma4-dense", {}, {"rope_theta": 5e4, "global_head_dim": 256}),
        ("qwen3.5", {}, {"full_attention_interval": 2}),
        ("qwen3.5", {}, {"partial_rotary_factor": 0.5}),
        ("qwen3.5", {}, {"rope_theta": 100.0}),
        ("lfm2", {}, {"full_attn_idxs": [0]}),
        ("lfm2", {"tie_embedding": True}, {"tie_word_embeddings": False}),
        ("lfm2", {"block_ff_dim": 128}, {"intermediate_size": 256}),
        ("gpt-oss", {"experts_per_token": 2}, {"experts_per_token": 3}),
        ("gpt-oss", {"experts_per_token": 2}, {"num_experts_per_tok": 3}),
        ("glm4-moe-lite", {}, {"first_k_dense_replace": 0}),
    ],
)
def test_an_override_acts_and_a_save_would_keep_it(name, in_file, overrides):
    config = parse_config(raw := config_of(name, **in_file), overrides)
    assert config != parse_config(raw)
    assert parse_config(json.loads(config.source)) == config


def test_a_tower_may_repeat_the_model_type_of_its_wrapper():
    raw = {"model_type": "qwen3_5", "text_config": config_of("qwen3.5", model_type="qwen3_5")}
    assert parse_config(raw) == parse_config(config_of("qwen3.5"))


def test_decays_and_the_routers_biases_stay_in_float32():
    for name, key in [
        ("qwen3.5", "layers.0.linear_attn.A_log"),
        ("deepseek-v3", "layers.1.mlp.gate.e_score_correction_bias"),
    ]:
        assert_same_model(*(named_weights(tiny(name, x))[key] for x in ("bfloat16", "float32")))


@pytest.mark.long
@pytest.mark.parametrize("name", BEYOND_KV)
def test_the_engine_gives_the_tokens_of_transformers_and_takes_new_weights(name):
    expected, llm = golden(name), served(tiny(name))
    prompt = expected["tokens"][: expected["greedy_prompt_len"]].tolist()
    assert llm.generate(prompt, greedy(24))[0].outputs[0].token_ids == expected["greedy"].tolist()
    llm.generate(PROMPT, greedy(1))  # What this caches is stale after the update.
    llm.update_weights(trained := with_weights(tiny(name), lambda _, x: 1.1 * x))
    assert_serves(llm, trained)


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3.5", "lfm2", "gpt-oss", "deepseek-v3"])
def test_the_first_layer_alone_is_served(name):
    """Such a hybrid has no attention at all."""
    model = tiny(name, num_hidden_layers=1)
    assert_serves(served(model), model)


@pytest.mark.long
@pytest.mark.parametrize("name", BEYOND_KV)
def test_random_weights_are_served(name):
    model = jp.init_model(config_of(name), dtype="float32")
    assert_serves(served(model), model)


@pytest.mark.long
@pytest.mark.parametrize("form", ["int8", "int4"])
@pytest.mark.parametrize("name", BEYOND_KV)
def test_a_quantised_model_is_served_and_saved_as_its_values(name, form, tmp_path):
    model = jp.load_model(DATA / name, dtype="float32", weights=form)
    jp.save_model(model, tmp_path)
    assert_same_model(jp.load_model(tmp_path, dtype="float32", weights=form), model)
    llm = served(tiny(name), weights=form, backend="xla")
    llm.update_weights(tiny(name))
    assert_serves(llm, jp.load_model(tmp_path, dtype="float32"))


def wrap_latent_attention(model):
    """Puts a LoRA on two projections, and returns what each adds to its matrix."""
    attention, added = model.layers[1].self_attn, {}
    for name in ("kv_b_proj", "o_proj"):
        outputs, inputs = (base := getattr(attention, name)).weight.shape
        options = {"b_initializer": nnx.initializers.normal(0.3), "rngs": nnx.Rngs(0)}
        setattr(attention, name, lora := nnx.LoRA(inputs, 4, outputs, base_module=base, **options))
        added[f"layers.1.self_attn.{name}.weight"] = (lora.lora_a[...] @ lora.lora_b[...]).T
    return added


@pytest.mark.slow
def test_latent_attention_folds_in_projections_that_a_user_has_wrapped():
    wrapped, tokens = jp.load_model(DATA / "glm4-moe-lite"), golden("glm4-moe-lite")["tokens"]
    added = wrap_latent_attention(wrapped)
    merged = with_weights(tiny("glm4-moe-lite"), lambda name, x: x + added.get(name, 0))
    logits = run(wrapped, tokens, cache=paged)
    assert abs(logits - golden("glm4-moe-lite")["logits"]).max() > 0.1
    assert_logits(logits, run(merged, tokens, cache=paged))


@pytest.mark.long
def test_wrapping_a_projection_does_not_change_how_it_is_quantised():
    load = functools.partial(jp.load_model, DATA / "glm4-moe-lite", dtype="float32")
    before, after = load(), load(weights="int8")
    for model in (before, after):
        wrap_latent_attention(model)
    llm = served(before, weights="int8", backend="xla")
    assert_serves(llm, after)
