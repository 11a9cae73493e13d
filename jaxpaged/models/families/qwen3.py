"""Qwen3, whose layers slide as Qwen2's do."""

from jaxpaged.models.config import ModelConfig
from jaxpaged.models.families.common import model_config
from jaxpaged.models.families.qwen2 import qwen_layers
from jaxpaged.models.settings import Settings


def qwen3(s: Settings) -> ModelConfig:
    s.default(head_dim=128)
    bias = s.flag("attention_bias")
    return model_config(s, qwen_layers(s), qk_norm=True, qkv_bias=bias, output_bias=bias)
