"""Qwen3.5: Gated DeltaNet layers among gated attention, with an MLP or with experts."""

from typing import Any

from jaxpaged.cache.layer_specs import LayerSpec, RecurrentSpec
from jaxpaged.models.config import ExpertsConfig, ModelConfig
from jaxpaged.models.families.common import FULL, layer_spec, listed_layer_types, model_config
from jaxpaged.models.families.rope import partial_rope
from jaxpaged.models.settings import MAX_HEAD_DIM, Settings

LINEAR = "linear_attention"


def qwen3_5(s: Settings) -> ModelConfig:
    s.default(
        hidden_size=4096, intermediate_size=12288, num_hidden_layers=32, num_key_value_heads=4
    )
    return _config(s)


def qwen3_5_moe(s: Settings) -> ModelConfig:
    s.default(hidden_size=2048, num_hidden_layers=40, num_key_value_heads=2)
    s.only("norm_topk_prob", True)
    s.only("decoder_sparse_step", 1)
    s.only("mlp_only_layers", [])
    count, depth = s.count("num_experts", 256), s.count("num_hidden_layers")
    used, width = s.size("num_experts_per_tok", 8, most=count), s.size("moe_intermediate_size", 512)
    return _config(
        s,
        mlp_widths=(width,) * depth,
        experts=ExpertsConfig(count, used, width),
        sparse_layers=tuple(range(depth)),
        shared_expert_width=s.size("shared_expert_intermediate_size", 512),
    )


def _config(s: Settings, **fields: Any) -> ModelConfig:
    s.default(vocab_size=248320, num_attention_heads=16, head_dim=256)
    s.default(max_position_embeddings=32768, partial_rotary_factor=0.25)
    s.only("attn_output_gate", True)
    s.only("output_gate_type", "swish", "silu")
    s.only("mamba_ssm_dtype", "float32")
    interval, bias = s.count("full_attention_interval", 4), s.flag("attention_bias")
    kinds = listed_layer_types(
        s,
        (LINEAR, FULL),
        lambda i: LINEAR if (i + 1) % interval else FULL,
        "full_attention_interval",
    )
    # With text alone, its multimodal RoPE has one position on all three axes, and so is plain.
    layers = {LINEAR: _delta_net(s), FULL: layer_spec(s, FULL, make=partial_rope)}
    return model_config(
        s,
        [layers[kind] for kind in kinds],
        qk_norm=True,
        qkv_bias=bias,
        output_bias=bias,
        norm_offset=1.0,
        norm_in_float32=True,
        gated_attention=True,
        rotates_first_dims=True,
        recurrent_mixer="linear_attn",
        tiled_out_proj=s.flag("tiled_out_proj"),
        **fields,
    )


def _delta_net(s: Settings) -> LayerSpec:
    key_heads, heads = s.count("linear_num_key_heads", 16), s.count("linear_num_value_heads", 32)
    if heads % key_heads:
        raise ValueError(
            f"linear_num_key_heads is {key_heads}, but must divide linear_num_value_heads, {heads}"
        )
    key_dim = s.size("linear_key_head_dim", 128, most=MAX_HEAD_DIM)
    value_dim = s.size("linear_value_head_dim", 128, most=MAX_HEAD_DIM)
    kept = s.count("linear_conv_kernel_dim", 4, least=2) - 1
    channels = 2 * key_heads * key_dim + heads * value_dim
    return RecurrentSpec({"conv": (kept, channels), "matrix": (heads, key_dim, value_dim)})
