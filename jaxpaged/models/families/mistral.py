"""Mistral and Ministral, whose layers slide unless the window is null."""

from jaxpaged.models.config import ModelConfig
from jaxpaged.models.families.common import layer_spec, layer_types, model_config
from jaxpaged.models.settings import Settings


def mistral(s: Settings) -> ModelConfig:
    s.default(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    slides = s.has("sliding_window")
    return model_config(s, [layer_spec(s, kind) for kind in layer_types(s, lambda i: slides)])
