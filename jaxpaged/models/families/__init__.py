"""Each family is a function from its config.json to a ``ModelConfig``.

Where a key is missing, the default is that of transformers.
"""

import dataclasses
import json
import pkgutil
from collections.abc import Mapping
from typing import Any

from jaxpaged.models.config import ModelConfig
from jaxpaged.models.settings import Settings

# For each model_type, the file in this folder and the function in it.
FAMILIES = {
    "deepseek_v3": "deepseek_v3:deepseek_v3",
    "gemma3": "gemma3:gemma3_multimodal",
    "gemma3_text": "gemma3:gemma3",
    "gemma4": "gemma4:gemma4",
    "gemma4_text": "gemma4:gemma4",
    "gemma4_unified": "gemma4:gemma4_unified",
    "gemma4_unified_text": "gemma4:gemma4_unified",
    "glm4_moe_lite": "deepseek_v3:glm4_moe_lite",
    "gpt_oss": "gpt_oss:gpt_oss",
    "lfm2": "lfm2:lfm2",
    "llama": "llama:llama",
    "ministral": "mistral:mistral",
    "ministral3": "ministral3:ministral3",
    "mistral": "mistral:mistral",
    "qwen2": "qwen2:qwen2",
    "qwen3": "qwen3:qwen3",
    "qwen3_5_moe_text": "qwen3_5:qwen3_5_moe",
    "qwen3_5_text": "qwen3_5:qwen3_5",
    "qwen3_moe": "qwen3_moe:qwen3_moe",
    "smollm3": "smollm3:smollm3",
}
# Multimodal models whose text tower is of one of several families. The first is the default.
_TOWERS = {
    "lfm2_vl": ("lfm2",),
    "mistral3": ("mistral", "ministral", "ministral3"),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
}
# A multimodal model's head lies outside its tower, so the outer config says whether it is tied.
# Where that is silent, these are tied, and the others do as their towers say.
_TIED_BY_DEFAULT = ("gemma3", "gemma4", "gemma4_unified", "lfm2_vl", "mistral3")
_TIED = "tie_word_embeddings"


def parse_config(raw: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    """Reads the contents of a config.json, or raises ``ValueError`` naming the key at fault.

    Of a multimodal model it reads the text tower, which is also what ``overrides`` changes.
    """
    outer = Settings(raw)
    model_type = outer.choice("model_type", sorted([*FAMILIES, *_TOWERS]))
    text = outer.section("text_config")
    tying = {_TIED: True} if model_type in _TIED_BY_DEFAULT else {}
    if model_type == "lfm2_vl":  # Its other spelling counts outside too, and not in the tower.
        outer.prefer("tie_embedding", _TIED)
        text.values.pop("tie_embedding", None)
    if _TIED in outer.values and (tying or model_type in _TOWERS):
        tying = {_TIED: outer.values[_TIED]}
    if towers := _TOWERS.get(model_type):
        repeats_outer = text.values.get("model_type") == model_type
        model_type = towers[0] if repeats_outer else text.choice("model_type", towers, towers[0])
    values = {**outer.values, **text.values, **tying, "model_type": model_type}
    s = Settings(values, overrides)
    family = FAMILIES[s.choice("model_type", FAMILIES)]
    config: ModelConfig = pkgutil.resolve_name(f"{__name__}.{family}")(s)
    known = s.asked | values.keys() | {"eos_token_id"}
    if unknown := [key for key in s.overrides if key not in known]:
        raise ValueError(
            f"overrides has {unknown}, unknown to a {config.model_type} model: "
            f"its settings are {', '.join(sorted(s.asked))}"
        )
    read = {key: value for key, value in s.values.items() if key != "text_config"}
    source = json.dumps(read, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    return dataclasses.replace(config, source=source)
