"""What Gemma 3 and Gemma 4 share."""

from collections.abc import Sequence
from typing import Any

from jaxpaged.cache.spec import LayerSpec
from jaxpaged.models.config import ACTIVATIONS, ModelConfig
from jaxpaged.models.families.common import FULL, SLIDING, model_config, rope_theta, with_scaling
from jaxpaged.models.settings import Settings

DEFAULTS = {
    "head_dim": 256,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}


def gemma_config(s: Settings, layers: Sequence[LayerSpec], **fields: Any) -> ModelConfig:
    bias, cap = s.flag("attention_bias"), "final_logit_softcapping"
    return model_config(
        s,
        layers,
        activation=s.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        norm_in_float32=True,
        sandwich_norms=True,
        scaled_embeddings=True,
        logit_softcap=s.number(cap) if s.has(cap) else None,
        **fields,
    )


def gemma_rope(s: Settings, kind: str) -> tuple[Settings, float]:
    by_kind = s.section("rope_parameters")
    if by_kind.values.keys() - {SLIDING, FULL}:
        raise ValueError(f"rope_parameters must have the keys {SLIDING} and {FULL}, and no others")
    rope = by_kind.section(kind)
    if kind == SLIDING:
        return rope, rope_theta(s, rope, "rope_local_base_freq", 1e4)
    return with_scaling(s, rope), rope_theta(s, rope, "rope_theta", 1e6)
