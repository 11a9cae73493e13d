"""gpt-oss: attention with sinks that slides in every other layer, and clamped experts."""

import dataclasses

from jaxpaged.models.config import Clamping, ExpertsConfig, ModelConfig
from jaxpaged.models.families.common import layer_spec, layer_types, model_config
from jaxpaged.models.settings import Settings

_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(s: Settings) -> ModelConfig:
    s.default(vocab_size=201088, hidden_size=2880, intermediate_size=2880, num_hidden_layers=36)
    s.default(num_attention_heads=64, num_key_value_heads=8, head_dim=64, sliding_window=128)
    s.default(max_position_embeddings=131072, rope_theta=1.5e5, rms_norm_eps=1e-5)
    if not s.has("rope_parameters") and not s.has("rope_scaling"):
        s.values["rope_parameters"] = _ROPE
    s.prefer("num_experts", "num_local_experts")
    if "experts_per_token" in s.overrides or not s.has("num_experts_per_tok"):
        s.prefer("experts_per_token", "num_experts_per_tok")
    s.only("hidden_act", "silu", "swish")
    count, bias = s.count("num_local_experts", 128), s.flag("attention_bias", True)
    used = s.size("num_experts_per_tok", 4, most=count)
    layers = [layer_spec(s, kind) for kind in layer_types(s, lambda i: i % 2 == 0)]
    return model_config(
        s,
        [dataclasses.replace(layer, has_sinks=True) for layer in layers],
        qkv_bias=bias,
        output_bias=bias,
        norm_in_float32=True,
        experts=ExpertsConfig(count, used, s.size("intermediate_size")),
        sparse_layers=tuple(range(len(layers))),
        clamping=Clamping(s.number("swiglu_alpha", 1.702), s.number("swiglu_limit", 7.0)),
    )
