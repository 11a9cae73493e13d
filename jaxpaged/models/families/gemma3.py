"""Gemma 3, alone or as the text tower of a multimodal model, and what Gemma 4 keeps of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxpaged.cache.layer_specs import LayerSpec
from jaxpaged.models.config import ACTIVATIONS, ModelConfig
from jaxpaged.models.families import common
from jaxpaged.models.families.common import FULL, SLIDING, layer_spec, layer_types, rope_theta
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


def gemma3(s: Settings) -> ModelConfig:
    s.default(**DEFAULTS, vocab_size=262208, num_hidden_layers=26, sliding_window=4096)
    pattern = s.count("sliding_window_pattern", 6)
    kinds = layer_types(s, lambda i: (i + 1) % pattern != 0)
    return gemma_config(
        s,
        [layer_spec(s, kind, gemma_rope) for kind in kinds],
        norm_offset=1.0,
        score_scale=s.number("query_pre_attn_scalar", 256) ** -0.5,
    )


def gemma3_multimodal(s: Settings) -> ModelConfig:
    # transformers caps the logits of the text-only class alone.
    return dataclasses.replace(gemma3(s), logit_softcap=None)


def gemma_config(s: Settings, layers: Sequence[LayerSpec], **fields: Any) -> ModelConfig:
    bias, cap = s.flag("attention_bias"), "final_logit_softcapping"
    _keep_overridden_thetas(s)
    return common.model_config(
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


def _keep_overridden_thetas(s: Settings) -> None:
    """Puts overrides into the inner copies too, since a saved model is read with no overrides."""
    by_kind = s.section("rope_parameters")
    for kind, key in ((SLIDING, "rope_local_base_freq"), (FULL, "rope_theta")):
        if key in s.overrides and (rope := by_kind.section(kind)).has("rope_theta"):
            by_kind.values[kind] = rope.values | {"rope_theta": s.overrides[key]}
            s.values["rope_parameters"] = by_kind.values


def gemma_rope(s: Settings, kind: str) -> tuple[Settings, float]:
    by_kind = s.section("rope_parameters")
    if by_kind.values.keys() - {SLIDING, FULL}:
        raise ValueError(f"rope_parameters must have the keys {SLIDING} and {FULL}, and no others")
    rope = by_kind.section(kind)
    if kind == SLIDING:
        return rope, rope_theta(s, rope, "rope_local_base_freq", 1e4)
    return common.with_scaling(s, rope), rope_theta(s, rope, "rope_theta", 1e6)
