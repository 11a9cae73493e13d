"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and experts that are chosen by group."""

from collections.abc import Iterable

from jaxpaged.cache.layer_specs import LatentSpec
from jaxpaged.models.config import ExpertsConfig, GroupedRouting, LatentConfig, ModelConfig
from jaxpaged.models.families.common import (
    FULL,
    listed_layer_types,
    model_config,
    plain_rope,
    positions,
)
from jaxpaged.models.families.rope import make_rope, yarn_gain
from jaxpaged.models.settings import MAX_HEAD_DIM, Settings


def deepseek_v3(s: Settings) -> ModelConfig:
    s.default(vocab_size=129280, hidden_size=7168, intermediate_size=18432, num_hidden_layers=61)
    s.default(num_attention_heads=128, q_lora_rank=1536, qk_nope_head_dim=128, v_head_dim=128)
    s.default(n_routed_experts=256, num_experts_per_tok=8, moe_intermediate_size=2048)
    s.default(n_group=8, topk_group=4, routed_scaling_factor=2.5, max_position_embeddings=4096)
    first = s.count("first_k_dense_replace", 3, least=0)
    return _config(s, range(first, s.count("num_hidden_layers")))


def glm4_moe_lite(s: Settings) -> ModelConfig:
    s.default(vocab_size=154880, hidden_size=2048, intermediate_size=10240, num_hidden_layers=47)
    s.default(num_attention_heads=20, q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256)
    s.default(n_routed_experts=64, num_experts_per_tok=4, moe_intermediate_size=1536)
    s.default(routed_scaling_factor=1.8, max_position_embeddings=202752, rms_norm_eps=1e-5)
    first = s.count(rule := "first_k_dense_replace", 1, least=0)
    names = "dense", "sparse"
    kinds = listed_layer_types(s, names, lambda i: names[i >= first], rule, key="mlp_layer_types")
    return _config(s, (index for index, kind in enumerate(kinds) if kind == "sparse"))


def _config(s: Settings, sparse: Iterable[int]) -> ModelConfig:
    s.default(n_shared_experts=1, norm_topk_prob=True, rope_interleave=True)
    s.prefer("num_local_experts", "n_routed_experts")
    s.prefer("num_mtp_layers", "num_nextn_predict_layers")
    s.only("moe_layer_freq", 1)
    s.only("scoring_func", "sigmoid")
    s.only("topk_method", "noaux_tc")
    heads, sparse_layers = s.count("num_attention_heads"), tuple(sparse)
    s.only("num_key_value_heads", heads)
    sizes = LatentConfig(
        query_rank=s.size("q_lora_rank") if s.has("q_lora_rank") else None,
        key_dim=s.size("qk_nope_head_dim", most=MAX_HEAD_DIM),
        value_dim=s.size("v_head_dim", most=MAX_HEAD_DIM),
        interleaved=s.flag("rope_interleave"),
    )
    rotated_dim = s.size("qk_rope_head_dim", 64, most=MAX_HEAD_DIM)
    rope, theta = plain_rope(s, FULL)
    layer = LatentSpec(
        heads,
        rope=make_rope(rope, theta, rotated_dim, positions(s)),
        latent_dim=s.size("kv_lora_rank", 512, most=MAX_HEAD_DIM),
    )
    count, width = s.count("n_routed_experts"), s.size("moe_intermediate_size")
    experts = ExpertsConfig(count, s.size("num_experts_per_tok", most=count), width)
    return model_config(
        s,
        [layer] * s.count("num_hidden_layers"),
        qkv_bias=s.flag("attention_bias"),
        latent=sizes,
        score_scale=(sizes.key_dim + rotated_dim) ** -0.5 * _sharpening(rope) ** 2,
        experts=experts if sparse_layers else None,
        sparse_layers=sparse_layers,
        shares_sum_to_one=s.flag("norm_topk_prob"),
        routing=_routing(s, experts),
        shared_expert_width=width * s.count("n_shared_experts", 0, least=0),
        prediction_layers=s.count("num_nextn_predict_layers", 1, least=0),
    )


def _sharpening(rope: Settings) -> float:
    """Returns the factor by which a scaled RoPE lengthens whole queries and keys."""
    kind = rope.values.get("rope_type") or rope.values.get("type") or "default"
    if kind == "default" or not rope.values.get("mscale_all_dim"):
        return 1.0
    return yarn_gain(rope.number("factor"), rope.number("mscale_all_dim"))


def _routing(s: Settings, experts: ExpertsConfig) -> GroupedRouting:
    groups = s.count("n_group", 1)
    used = s.size("topk_group", 1, most=groups)
    size, left_over = divmod(experts.count, groups)
    if left_over or (used < groups and (size < 2 or used * size < experts.used)):
        raise ValueError(
            f"n_group is {groups}, but must cut the {experts.count} experts into equal groups of "
            f"two or more, of which topk_group, {used}, hold the {experts.used} that a token uses"
        )
    return GroupedRouting(groups, used, s.number("routed_scaling_factor"))
