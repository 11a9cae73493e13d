"""Qwen3 with experts in place of the MLP, in all layers or in some."""

from jaxpaged import validate
from jaxpaged.models.config import ExpertsConfig, ModelConfig
from jaxpaged.models.families.common import model_config, uniform_layers
from jaxpaged.models.settings import Settings


def qwen3_moe(s: Settings) -> ModelConfig:
    s.default(max_position_embeddings=32768, num_key_value_heads=4, sliding_window=4096)
    slides = s.has("sliding_window") and s.flag("use_sliding_window")
    if not slides and s.overrides.get("sliding_window"):
        raise ValueError("sliding_window needs use_sliding_window set too")
    count, bias = _expert_count(s), s.flag("attention_bias")
    expert_layers = _expert_layers(s) if count else ()
    experts = None
    if expert_layers:
        used = s.size("num_experts_per_tok", 8, most=count)
        experts = ExpertsConfig(count, used, s.size("moe_intermediate_size", 768))
    return model_config(
        s,
        uniform_layers(s, slides),
        qk_norm=True,
        qkv_bias=bias,
        output_bias=bias,
        experts=experts,
        sparse_layers=expert_layers,
        shares_sum_to_one=s.flag("norm_topk_prob"),
    )


def _expert_count(s: Settings) -> int:
    """Reads ``num_experts``, or ``num_local_experts`` as transformers 5 writes it."""
    if s.has("num_experts") and "num_experts" in s.overrides:
        s.values["num_local_experts"] = None
    key = "num_local_experts" if s.has("num_local_experts") else "num_experts"
    return s.count(key, 128, least=0)


def _expert_layers(s: Settings) -> tuple[int, ...]:
    step = s.count("decoder_sparse_step", 1)
    dense = s.each("mlp_only_layers", validate.integer, 0) if s.has("mlp_only_layers") else []
    return tuple(i for i in range(step - 1, s.count("num_hidden_layers"), step) if i not in dense)
