"""A GGUF file's metadata, spelled as the config.json of the same model.

What the format leaves out takes the value that llama.cpp gives it.
"""

from collections.abc import Callable
from typing import Any

from jaxpaged import validate
from jaxpaged.io.gguf.file import GGUFFile
from jaxpaged.models.families.common import FULL, SLIDING
from jaxpaged.models.settings import MAX_HEAD_DIM, MAX_POSITIONS, Settings

ROPE_DIVISORS = "rope_freqs.weight"

_SCALING_KEYS = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "attn_factor": "extra_magnitude",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
# llama.cpp writes these, but applies them only to architectures that we do not have.
_UNREAD_SCALING_KEYS = (
    *("finetuned", "alpha"),
    *("yarn_attn_factor", "yarn_ext_factor", "yarn_log_multiplier"),
)
_UNTURNED = 1e20  # Gemma 4 divides the frequency of a pair that must not turn by more than this.
_GEMMA3_27B_LAYERS = 62

Config = dict[str, Any]


def config_values(file: GGUFFile) -> Config:
    """Returns the equivalent config.json, or raises ``ValueError`` naming the key at fault."""
    name = Settings(file.metadata).choice("general.architecture", _ARCHITECTURES)
    s = Settings(file.metadata).under(f"{name}.")
    if "token_embd.weight" not in file.tensors:
        raise ValueError("there is no tensor token_embd.weight")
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
        "head_dim": _head_dim(s),
        "max_position_embeddings": s.size("context_length", most=MAX_POSITIONS),
        "rms_norm_eps": s.number("attention.layer_norm_rms_epsilon"),
        "is_causal": s.flag("attention.causal", True),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
    }
    return common | _ARCHITECTURES[name](s, file)


def _llama(s: Settings, file: GGUFFile) -> Config:
    config = {"rope_parameters": _rope(s, file), "mlp_bias": "blk.0.ffn_up.bias" in file.tensors}
    if window := s.values.get("attention.sliding_window"):
        return config | {"model_type": "mistral", "sliding_window": window}
    return config


def _smollm3(s: Settings, file: GGUFFile) -> Config:
    # The format does not say which layers have no RoPE, nor that they slide.
    return _llama(s, file) | {"model_type": "smollm3", "no_rope_layer_interval": 4}


def _mistral3(s: Settings, file: GGUFFile) -> Config:
    rope = _rope(s, file) | {
        "mscale": 1.0,
        "mscale_all_dim": s.get("rope.scaling.yarn_log_multiplier", 0, validate.number),
        "llama_4_scaling_beta": s.get("attention.temperature_scale", 0, validate.number),
    }
    window = s.values.get("attention.sliding_window") or None
    return {"model_type": "ministral3", "rope_parameters": rope, "sliding_window": window}


def _qwen(s: Settings, file: GGUFFile) -> Config:
    return {"rope_parameters": _rope(s, file)}


def _qwen3_moe(s: Settings, file: GGUFFile) -> Config:
    return _qwen(s, file) | {
        "model_type": "qwen3_moe",
        "num_experts": s.count("expert_count"),
        "num_experts_per_tok": s.count("expert_used_count"),
        "moe_intermediate_size": s.size("expert_feed_forward_length"),
        "norm_topk_prob": True,  # The format holds neither this, nor any dense layer.
    }


def _gemma3(s: Settings, file: GGUFFile) -> Config:
    # The format does not hold the query scale, which only the 27B model takes from its width.
    scalar = _head_dim(s)
    if s.count("block_count") == _GEMMA3_27B_LAYERS:
        scalar = s.values["embedding_length"] // s.values["attention.head_count"]
    config = _gemma(s, _rope(s, file, 1e6))
    return config | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _gemma4(s: Settings, file: GGUFFile) -> Config:
    config = _gemma(s, _proportional(_rope(s, file, 1e6)))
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
    key = "attention.sliding_window_pattern"
    if isinstance(s.values.get(key), list):
        slides = _by_layer(s, key)
    else:
        period = s.count(key, 6)
        slides = [(index + 1) % period != 0 for index in range(s.count("block_count"))]
    sliding_rope = {"rope_theta": s.number("rope.freq_base_swa", 1e4)}
    if "extra_magnitude" in global_rope:  # It alone reaches the layers that slide.
        sliding_rope["extra_magnitude"] = global_rope["extra_magnitude"]
    return {
        "sliding_window": window,
        "layer_types": [SLIDING if window and x else FULL for x in slides],
        "rope_parameters": {FULL: global_rope, SLIDING: sliding_rope},
        "final_logit_softcapping": s.values.get("final_logit_softcapping") or None,
    }


def _rope(s: Settings, file: GGUFFile, theta: float = 1e4) -> Config:
    rope: Config = {"rope_theta": s.number("rope.freq_base", theta)}
    if s.has("rope.scale_linear"):  # the oldest spelling
        rope["factor"] = s.number("rope.scale_linear")
    scaling = s.under("rope.scaling.")
    rope |= {name: scaling.values[key] for key, name in _SCALING_KEYS.items() if scaling.has(key)}
    for key in ("factor", "original_max_position_embeddings"):
        if rope.get(key) == 0:  # It means that there is none.
            del rope[key]
    kind = scaling.choice("type", ("none", "linear", "yarn"), "linear")
    if rope.get("factor", 1) == 1:
        kind = "none"
    if unknown := scaling.values.keys() - {"type", *_SCALING_KEYS, *_UNREAD_SCALING_KEYS}:
        raise ValueError(f"{scaling.path}{min(unknown)} is an unknown RoPE setting")
    if ROPE_DIVISORS not in file.tensors:
        return rope | {"rope_type": "default" if kind == "none" else kind}
    # Llama 3's scaling and Gemma 4's are stored as what they do to each frequency.
    shape = file.tensors[ROPE_DIVISORS].shape
    if kind != "none" or shape != (_head_dim(s) // 2,):
        raise ValueError(f"{ROPE_DIVISORS} must have a value for each pair, and no other scaling")
    return rope | {"rope_type": "divided", "divisors": file.read(ROPE_DIVISORS).tolist()}


def _proportional(rope: Config) -> Config:
    divisors = rope.get("divisors", [])
    turning = divisors.count(1)
    if not turning or not all(x > _UNTURNED for x in divisors[turning:]):
        raise ValueError(f"{ROPE_DIVISORS} must describe proportional RoPE")
    if rope.get("extra_magnitude", 1) != 1:
        # It scales the pairs that do not turn too, so they must stay in the list.
        return rope | {"divisors": [min(x, _UNTURNED) for x in divisors]}
    return {
        "rope_type": "proportional",
        "rope_theta": rope["rope_theta"],
        "partial_rotary_factor": turning / len(divisors),
    }


def _head_dim(s: Settings, suffix: str = "") -> int:
    width = s.size(f"attention.key_length{suffix}", most=MAX_HEAD_DIM)
    for key in ("attention.value_length", "rope.dimension_count"):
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
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
}
