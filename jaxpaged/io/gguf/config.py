"""A GGUF file's metadata, spelled as the config.json of the same model.

What the format leaves out takes the value that llama.cpp gives it.
"""

from collections.abc import Callable
from typing import Any

from jaxpaged import validate
from jaxpaged.io.gguf.file import GGUFFile
from jaxpaged.io.gguf.rope import as_proportional, rope_parameters, turning_fraction
from jaxpaged.models.families.common import FULL, SLIDING
from jaxpaged.models.families.qwen3_5 import LINEAR
from jaxpaged.models.settings import MAX_HEAD_DIM, MAX_POSITIONS, Settings
from pallas_kernels.formats.blocks import BlockType

QWEN3_5 = ("qwen35", "qwen35moe")

_GEMMA3_27B_LAYERS = 62
_ROTATED_WEIGHTS = "prism.hadamard."
_SHAPE_KEYS = ("vocab_size", "feed_forward_length", "attention.head_count_kv")

Config = dict[str, Any]


def config_values(file: GGUFFile) -> Config:
    """Returns the equivalent config.json, or raises ``ValueError`` naming the key at fault."""
    name = Settings(file.metadata).choice("general.architecture", _ARCHITECTURES)
    s = Settings(file.metadata).under(f"{name}.")
    if "token_embd.weight" not in file.tensors:
        raise ValueError("there is no tensor token_embd.weight")
    if key := min((x for x in file.metadata if x.startswith(_ROTATED_WEIGHTS)), default=None):
        raise ValueError(f"{key} asks for weights in a rotated basis, which are not implemented")
    hidden = s.size("embedding_length")
    heads = s.count("attention.head_count")
    s.default(**{"attention.key_length": hidden // heads, "attention.head_count_kv": heads})
    common = {
        "model_type": name,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": s.values.get("feed_forward_length"),
        "num_hidden_layers": s.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": s.values["attention.head_count_kv"],
        "head_dim": _head_dim(s, all_turn=name not in QWEN3_5),
        "max_position_embeddings": s.size("context_length", most=MAX_POSITIONS),
        "rms_norm_eps": s.number("attention.layer_norm_rms_epsilon"),
        "is_causal": s.flag("attention.causal", True),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
    }
    return common | _ARCHITECTURES[name](s, file)


def prediction_blocks(file: GGUFFile) -> int:
    """Returns how many of the file's last blocks only guess ahead, and are no part of the model."""
    name = file.metadata["general.architecture"]
    return file.metadata.get(f"{name}.nextn_predict_layers", 0) if name in QWEN3_5 else 0


def _llama(s: Settings, file: GGUFFile) -> Config:
    config = {
        "rope_parameters": rope_parameters(s, file),
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
    }
    if window := s.values.get("attention.sliding_window"):
        return config | {"model_type": "mistral", "sliding_window": window}
    return config


def _smollm3(s: Settings, file: GGUFFile) -> Config:
    # The format does not say which layers have no RoPE, nor that they slide.
    return _llama(s, file) | {"model_type": "smollm3", "no_rope_layer_interval": 4}


def _mistral3(s: Settings, file: GGUFFile) -> Config:
    rope = rope_parameters(s, file) | {
        "mscale": 1.0,
        "mscale_all_dim": s.get("rope.scaling.yarn_log_multiplier", 0, validate.number),
        "llama_4_scaling_beta": s.get("attention.temperature_scale", 0, validate.number),
    }
    window = s.values.get("attention.sliding_window") or None
    return {"model_type": "ministral3", "rope_parameters": rope, "sliding_window": window}


def _qwen(s: Settings, file: GGUFFile) -> Config:
    return {"rope_parameters": rope_parameters(s, file)}


def _qwen3_moe(s: Settings, file: GGUFFile) -> Config:
    # The format holds neither `norm_topk_prob`, nor any dense layer.
    return _qwen(s, file) | _qwen_experts(s) | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _qwen_experts(s: Settings) -> Config:
    return {
        "num_experts": s.count("expert_count"),
        "num_experts_per_tok": s.count("expert_used_count"),
        "moe_intermediate_size": s.size("expert_feed_forward_length"),
    }


def _qwen3_5(s: Settings, file: GGUFFile) -> Config:
    blocks, heads = s.count("block_count"), s.count("ssm.time_step_rank")
    depth = blocks - s.size("nextn_predict_layers", 0, least=0, most=blocks - 1)
    if (width := s.size("ssm.inner_size")) % heads:
        raise ValueError(f"{s.path}ssm.inner_size is {width}, but must be {heads} equal heads")
    config = {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": depth,
        "full_attention_interval": s.count("full_attention_interval", 4),
        "partial_rotary_factor": turning_fraction(s),
        "rope_parameters": rope_parameters(s, file),
        "linear_conv_kernel_dim": s.count("ssm.conv_kernel"),
        "linear_num_key_heads": s.count("ssm.group_count"),
        "linear_key_head_dim": s.size("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": width // heads,
    }
    # A block may span two heads, so quantised columns cannot be put in another order.
    outputs = [x for name, x in file.tensors.items() if name.endswith(".ssm_out.weight")]
    is_quantised = any(isinstance(x.encoding, BlockType) for x in outputs)
    if is_quantised and heads > s.count("ssm.group_count"):
        config["tiled_out_proj"] = True
    if s.has(key := "attention.recurrent_layers"):
        config["layer_types"] = [LINEAR if x else FULL for x in _by_layer(s, key)[:depth]]
    _refuse_unread(s)
    return config


def _qwen3_5_moe(s: Settings, file: GGUFFile) -> Config:
    shared = {"shared_expert_intermediate_size": s.size("expert_shared_feed_forward_length")}
    return _qwen_experts(s) | shared | _qwen3_5(s, file) | {"model_type": "qwen3_5_moe_text"}


def _gpt_oss(s: Settings, file: GGUFFile) -> Config:
    rope = rope_parameters(s, file)
    s.only("rope.freq_base_swa", rope["rope_theta"])
    config = {
        "model_type": "gpt_oss",
        "rope_parameters": rope,
        "sliding_window": s.size("attention.sliding_window", most=MAX_POSITIONS),
        "layer_types": [SLIDING if x else FULL for x in _slides(s, period=2)],
        "num_local_experts": s.count("expert_count"),
        "num_experts_per_tok": s.count("expert_used_count"),
        "intermediate_size": s.size("expert_feed_forward_length"),
    }
    _refuse_unread(s)
    return config


def _gemma3(s: Settings, file: GGUFFile) -> Config:
    # The format does not hold the query scale, which only the 27B model takes from its width.
    scalar = _head_dim(s)
    if s.count("block_count") == _GEMMA3_27B_LAYERS:
        scalar = s.values["embedding_length"] // s.values["attention.head_count"]
    config = _gemma(s, rope_parameters(s, file, 1e6))
    return config | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _gemma4(s: Settings, file: GGUFFile) -> Config:
    config = _gemma(s, as_proportional(rope_parameters(s, file, 1e6)))
    kinds = config["layer_types"]
    if kinds[-1] != FULL:
        raise ValueError("the last layer slides, but must be global")
    widths = _by_layer(s, "feed_forward_length")
    kv_heads = _by_layer(s, "attention.head_count_kv")
    head_dims = {FULL: _head_dim(s), SLIDING: _head_dim(s, "_swa")}
    return config | {
        "model_type": "gemma4_text",
        "head_dim": head_dims[SLIDING],
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            index: {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(kinds)
        },
        "attention_k_eq_v": f"blk.{kinds.index(FULL)}.attn_v.weight" not in file.tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": s.values.get("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": s.values.get("embedding_length_per_layer_input", 0),
        "enable_moe_block": bool(s.values.get("expert_count")),
        "num_experts": s.values.get("expert_count"),
        "top_k_experts": s.values.get("expert_used_count"),
        "moe_intermediate_size": s.values.get("expert_feed_forward_length"),
    }


def _gemma(s: Settings, global_rope: Config) -> Config:
    window = s.size("attention.sliding_window", 0, least=0, most=MAX_POSITIONS)
    slides = _slides(s, period=6)
    sliding_rope = {"rope_theta": s.number("rope.freq_base_swa", 1e4)}
    if "extra_magnitude" in global_rope:  # It alone reaches the layers that slide.
        sliding_rope["extra_magnitude"] = global_rope["extra_magnitude"]
    return {
        "sliding_window": window,
        "layer_types": [SLIDING if window and x else FULL for x in slides],
        "rope_parameters": {FULL: global_rope, SLIDING: sliding_rope},
        "final_logit_softcapping": s.values.get("final_logit_softcapping") or None,
    }


def _slides(s: Settings, period: int) -> list[bool]:
    """Returns whether each layer slides. By default, all do but the last of each ``period``."""
    key = "attention.sliding_window_pattern"
    if isinstance(s.values.get(key), list):
        return _by_layer(s, key)
    period = s.count(key, period)
    return [(index + 1) % period != 0 for index in range(s.count("block_count"))]


def _refuse_unread(s: Settings) -> None:
    """Raises for any key of the architecture that has not been read by now."""
    for key in ("expert_group_count", "expert_group_used_count"):
        s.only(key, 0, 1)
    unread = s.values.keys() - s.asked - {*_SHAPE_KEYS}
    if key := min((x for x in unread if not x.startswith("rope.scaling.")), default=""):
        raise ValueError(f"{s.path}{key} is a setting that is not implemented")


def _head_dim(s: Settings, suffix: str = "", all_turn: bool = True) -> int:
    width = s.size(f"attention.key_length{suffix}", most=MAX_HEAD_DIM)
    for key in ["attention.value_length"] + ["rope.dimension_count"] * all_turn:
        if (other := s.size(key + suffix, width, most=MAX_HEAD_DIM)) != width:
            raise ValueError(
                f"{s.path}{key}{suffix} is {other}, but must equal the keys' length, {width}"
            )
    return width


def _by_layer(s: Settings, key: str) -> list[Any]:
    """Returns a value for each layer, from a list of them or from one value for all."""
    if isinstance(s.values.get(key), list):
        return s.get(key, None, validate.sequence, s.count("block_count"))
    return [s.size(key)] * s.count("block_count")


_ARCHITECTURES: dict[str, Callable[[Settings, GGUFFile], Config]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
}
