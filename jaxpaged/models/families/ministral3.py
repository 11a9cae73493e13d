"""Ministral 3: Mistral with YaRN, and with queries that grow past the length it was trained on."""

from jaxpaged import validate
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.families.common import model_config, uniform_layers, with_scaling
from jaxpaged.models.settings import MAX_POSITIONS, Settings

_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def ministral3(s: Settings) -> ModelConfig:
    s.default(max_position_embeddings=262144, num_key_value_heads=8)
    s.default(head_dim=128, rms_norm_eps=1e-5)
    if not s.has("rope_parameters") and not s.has("rope_scaling"):
        s.values["rope_parameters"] = _ROPE
    layers = uniform_layers(s, slides=s.has("sliding_window"))
    rope = with_scaling(s, s.section("rope_parameters"))
    if not (growth := rope.get("llama_4_scaling_beta", 0, validate.number)):
        return model_config(s, layers)
    positions = s.values["max_position_embeddings"]
    period = rope.size("original_max_position_embeddings", positions, most=MAX_POSITIONS)
    return model_config(s, layers, query_growth=growth, query_growth_period=period)
