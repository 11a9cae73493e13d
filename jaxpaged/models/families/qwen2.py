"""Qwen2 and Qwen2.5."""

from jaxpaged.cache.layer_specs import LayerSpec
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.families.common import FULL, layer_spec, layer_types, model_config
from jaxpaged.models.settings import Settings


def qwen2(s: Settings) -> ModelConfig:
    return model_config(s, qwen_layers(s), qkv_bias=True)


def qwen_layers(s: Settings) -> list[LayerSpec]:
    s.default(max_position_embeddings=32768, num_key_value_heads=32, sliding_window=4096)
    slides = s.has("sliding_window") and s.flag("use_sliding_window")
    if not slides and s.overrides.get("sliding_window"):
        raise ValueError("sliding_window needs use_sliding_window and max_window_layers set too")
    first = s.count("max_window_layers", 28, least=0)
    kinds = layer_types(s, lambda i: i >= first)
    return [layer_spec(s, kind if slides else FULL) for kind in kinds]
