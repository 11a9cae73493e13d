"""SmolLM3: Llama, with some layers that have no RoPE and that may slide."""

import dataclasses

from jaxpaged import validate
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.families.common import SLIDING, layer_spec, layer_types, model_config
from jaxpaged.models.settings import Settings


def smollm3(s: Settings) -> ModelConfig:
    s.default(max_position_embeddings=32768, num_key_value_heads=4, rope_theta=2e6)
    s.default(tie_word_embeddings=True)
    # A file lists what these rules gave, which must not hide an override of the rule.
    if "no_rope_layer_interval" in s.overrides:
        s.values["no_rope_layers"] = s.overrides.get("no_rope_layers")
    if "use_sliding_window" in s.overrides:
        s.values["layer_types"] = s.overrides.get("layer_types")
    unrotated, bias = _layers_without_rope(s), s.flag("attention_bias")
    slides = s.has("sliding_window") and s.flag("use_sliding_window")
    kinds = layer_types(s, lambda i: slides and i in unrotated)
    if SLIDING not in kinds and s.overrides.get("sliding_window"):
        raise ValueError("sliding_window needs use_sliding_window set too, and layers without RoPE")
    layers = [layer_spec(s, kind) for kind in kinds]
    return model_config(
        s,
        [dataclasses.replace(x, rope=None) if i in unrotated else x for i, x in enumerate(layers)],
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=s.flag("mlp_bias"),
        layers_without_rope=unrotated,
    )


def _layers_without_rope(s: Settings) -> tuple[int, ...]:
    depth, interval = s.count("num_hidden_layers"), s.count("no_rope_layer_interval", 4)
    if not s.has("no_rope_layers"):
        return tuple(range(interval - 1, depth, interval))
    # Despite its name, the list has a 1 for each layer that does have RoPE.
    rotates = s.each("no_rope_layers", validate.integer, 0, 1)[:depth]
    validate.sequence("no_rope_layers", rotates, depth)
    return tuple(index for index in range(depth) if not rotates[index])
