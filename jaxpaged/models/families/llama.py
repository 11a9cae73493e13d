"""Llama, and the many models that share its layout."""

from jaxpaged.models.config import ModelConfig
from jaxpaged.models.families.common import model_config, uniform_layers
from jaxpaged.models.settings import Settings


def llama(s: Settings) -> ModelConfig:
    s.default(max_position_embeddings=2048)
    bias = s.flag("attention_bias")
    layers = uniform_layers(s)
    return model_config(s, layers, qkv_bias=bias, output_bias=bias, mlp_bias=s.flag("mlp_bias"))
