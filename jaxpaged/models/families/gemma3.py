"""Gemma 3, alone or as the text tower of a multimodal model."""

import dataclasses

from jaxpaged.models.config import ModelConfig
from jaxpaged.models.families.common import layer_spec, layer_types
from jaxpaged.models.families.gemma import DEFAULTS, gemma_config, gemma_rope
from jaxpaged.models.settings import MAX_LAYERS, Settings


def gemma3(s: Settings) -> ModelConfig:
    s.default(**DEFAULTS, vocab_size=262208, num_hidden_layers=26, sliding_window=4096)
    pattern = s.size("sliding_window_pattern", 6, most=MAX_LAYERS)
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
