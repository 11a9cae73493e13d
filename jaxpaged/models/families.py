"""Each family is a function from its config.json to a ``ModelConfig``.

Where a key is missing, the default is that of transformers.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxpaged.cache.spec import KVSpec, LayerSpec
from jaxpaged.models.config import ACTIVATIONS, ExpertsConfig, ModelConfig
from jaxpaged.models.rope import make_rope
from jaxpaged.models.settings import (
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_POSITIONS,
    MAX_VOCAB,
    MAX_WIDTH,
    Settings,
)

SLIDING, FULL = "sliding_attention", "full_attention"


def llama(s: Settings) -> ModelConfig:
    s.default(max_position_embeddings=2048)
    bias = s.flag("attention_bias")
    layers = [_layer(s, FULL)] * _depth(s)
    return _config(s, layers, qkv_bias=bias, output_bias=bias, mlp_bias=s.flag("mlp_bias"))


def mistral(s: Settings) -> ModelConfig:
    s.default(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    slides = s.has("sliding_window")
    return _config(s, [_layer(s, kind) for kind in _kinds(s, lambda i: slides)])


def qwen2(s: Settings) -> ModelConfig:
    return _config(s, _qwen_layers(s), qkv_bias=True)


def qwen3(s: Settings) -> ModelConfig:
    s.default(head_dim=128)
    bias = s.flag("attention_bias")
    return _config(s, _qwen_layers(s), qk_norm=True, qkv_bias=bias, output_bias=bias)


def _qwen_layers(s: Settings) -> list[LayerSpec]:
    s.default(max_position_embeddings=32768, num_key_value_heads=32, sliding_window=4096)
    slides = s.has("sliding_window") and s.flag("use_sliding_window")
    if not slides and s.overrides.get("sliding_window"):
        raise ValueError("sliding_window needs use_sliding_window and max_window_layers set too")
    first = s.size("max_window_layers", 28, least=0, most=MAX_LAYERS)
    return [_layer(s, kind if slides else FULL) for kind in _kinds(s, lambda i: i >= first)]


def gemma3(s: Settings) -> ModelConfig:
    s.default(**_GEMMA, vocab_size=262208, num_hidden_layers=26, sliding_window=4096)
    pattern = s.size("sliding_window_pattern", 6, most=MAX_LAYERS)
    kinds = _kinds(s, lambda i: (i + 1) % pattern != 0)
    return _gemma_config(
        s,
        [_layer(s, kind, _gemma_rope) for kind in kinds],
        norm_offset=1.0,
        score_scale=s.number("query_pre_attn_scalar", 256) ** -0.5,
    )


def gemma3_multimodal(s: Settings) -> ModelConfig:
    # transformers caps the logits of the text-only class alone.
    return dataclasses.replace(gemma3(s), logit_softcap=None)


def gemma4(s: Settings) -> ModelConfig:
    s.default(**_GEMMA, vocab_size=262144, num_hidden_layers=30, sliding_window=512)
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    s.default(rope_parameters={FULL: full, SLIDING: {}})
    layers = _gemma4_layers(s)
    width = s.size("intermediate_size", most=MAX_WIDTH)
    borrower_width = 2 * width if s.flag("use_double_wide_mlp") else width
    experts = None
    if s.flag("enable_moe_block"):
        count = s.size("num_experts", most=MAX_HEADS)
        used = s.size("top_k_experts", most=count)
        experts = ExpertsConfig(count, used, s.size("moe_intermediate_size", most=MAX_WIDTH))
    return _gemma_config(
        s,
        layers,
        mlp_widths=tuple(width if x.donor is None else borrower_width for x in layers),
        score_scale=1.0,
        v_norm=True,
        global_k_is_v=s.flag("attention_k_eq_v"),
        layer_scalar=True,
        per_layer_width=s.size("hidden_size_per_layer_input", 256, least=0, most=MAX_WIDTH),
        experts=experts,
    )


def gemma4_unified(s: Settings) -> ModelConfig:
    s.default(max_position_embeddings=262144, sliding_window=1024)
    return gemma4(s.changed({"hidden_size_per_layer_input": 0, "enable_moe_block": False}))


def _gemma4_layers(s: Settings) -> list[LayerSpec]:
    kinds = [*_kinds(s, lambda i: (i + 1) % 6 != 0)[:-1], FULL]
    owners = len(kinds) - s.size("num_kv_shared_layers", 0, least=0, most=len(kinds) - 1)
    donors = {kind: index for index, kind in enumerate(kinds[:owners])}
    layers = []
    for index, kind in enumerate(kinds):
        layer = _layer(s.changed(_gemma4_heads(s, index, kind)), kind, _gemma_rope)
        if index >= owners and kind not in donors:
            raise ValueError(f"num_kv_shared_layers leaves no {kind} layer to borrow from")
        layers.append(dataclasses.replace(layer, donor=donors[kind] if index >= owners else None))
    return layers


def _gemma4_heads(s: Settings, index: int, kind: str) -> dict[str, Any]:
    """The settings in which layer ``index`` differs from the rest, in either spelling."""
    changes: dict[str, Any] = {}
    if listed := s.has("per_layer_config"):
        table = s.section("per_layer_config")
        key = next((k for k in table.values if str(k).zfill(8) == f"{index:08}"), "")
        changes = table.section(key).values
        if unknown := changes.keys() - {"head_dim", "num_key_value_heads"}:
            raise ValueError(f"per_layer_config may change only head shapes, not {sorted(unknown)}")

    def applies(key: str) -> bool:
        return kind == FULL and (not listed or key in s.overrides)

    if applies("global_head_dim"):
        changes["head_dim"] = s.size("global_head_dim", 512, most=MAX_HEAD_DIM)
    heads = "num_global_key_value_heads"
    if applies(heads) and s.has(heads) and s.flag("attention_k_eq_v"):
        changes["num_key_value_heads"] = s.size(heads, most=MAX_HEADS)
    return changes


_GEMMA = {
    "head_dim": 256,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}


def _gemma_config(s: Settings, layers: Sequence[LayerSpec], **fields: Any) -> ModelConfig:
    bias, cap = s.flag("attention_bias"), "final_logit_softcapping"
    return _config(
        s,
        layers,
        activation=s.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        norm_in_float32=True,
        sandwich_norms=True,
        scaled_embeddings=True,
        logit_softcap=s.number(cap) if s.has(cap) else None,
        **fields,
    )


def _gemma_rope(s: Settings, kind: str) -> tuple[Settings, float]:
    by_kind = s.section("rope_parameters")
    if by_kind.values.keys() - {SLIDING, FULL}:
        raise ValueError(f"rope_parameters must have the keys {SLIDING} and {FULL}, and no others")
    rope = by_kind.section(kind)
    if kind == SLIDING:
        return rope, _theta(s, rope, "rope_local_base_freq", 1e4)
    return _with_scaling(s, rope), _theta(s, rope, "rope_theta", 1e6)


def _plain_rope(s: Settings, kind: str) -> tuple[Settings, float]:
    rope = s.section("rope_parameters")
    if rope.values.keys() & {SLIDING, FULL}:
        raise ValueError("rope_parameters differs by layer type, which only Gemma's may")
    rope = _with_scaling(s, rope)
    if s.has("partial_rotary_factor"):
        rope.default(partial_rotary_factor=s.values["partial_rotary_factor"])
    return rope, _theta(s, rope, "rope_theta", 1e4)


def _with_scaling(s: Settings, rope: Settings) -> Settings:
    """The older ``rope_scaling`` replaces the scaling of ``rope_parameters``, but not its theta."""
    if not s.has("rope_scaling") and "rope_scaling" not in s.overrides:
        return rope
    scaling = s.section("rope_scaling")
    scaling.default(rope_theta=rope.values.get("rope_theta"))
    return scaling


def _theta(s: Settings, rope: Settings, key: str, default: float) -> float:
    outer = s.number(key, default)
    return outer if key in s.overrides else rope.number("rope_theta", outer)


def _depth(s: Settings) -> int:
    return s.size("num_hidden_layers", most=MAX_LAYERS)


def _kinds(s: Settings, slides: Callable[[int], bool]) -> list[str]:
    """``layer_types``, or else what ``slides`` says of each layer's index."""
    depth = _depth(s)

    def valid(kinds: Any) -> bool:
        return (
            isinstance(kinds, list | tuple)
            and (len(kinds) >= depth if "num_hidden_layers" in s.overrides else len(kinds) == depth)
            and all(kind in (SLIDING, FULL) for kind in kinds)
        )

    default = [SLIDING if slides(index) else FULL for index in range(depth)]
    if s.overrides.keys() & {"sliding_window_pattern", "max_window_layers"}:
        s = s.changed({"layer_types": s.overrides.get("layer_types")})
    return list(s.get("layer_types", default, valid, f"{depth} of {SLIDING} or {FULL}")[:depth])


def _layer(
    s: Settings,
    kind: str,
    find_rope: Callable[[Settings, str], tuple[Settings, float]] = _plain_rope,
) -> LayerSpec:
    q_heads = s.size("num_attention_heads", most=MAX_HEADS)
    kv_heads = s.size("num_key_value_heads", q_heads, most=MAX_HEADS)
    if q_heads % kv_heads:
        raise ValueError(
            f"num_key_value_heads is {kv_heads}, but must divide num_attention_heads, {q_heads}"
        )
    even_share = s.size("hidden_size", most=MAX_WIDTH) // q_heads
    head_dim = s.size("head_dim", even_share, most=MAX_HEAD_DIM)
    window = s.size("sliding_window", most=MAX_POSITIONS) if kind == SLIDING else None
    rope = make_rope(*find_rope(s, kind), head_dim, _positions(s))
    return LayerSpec(q_heads, kv_heads, head_dim, window, rope)


def _positions(s: Settings) -> int:
    return s.size("max_position_embeddings", most=MAX_POSITIONS)


def _config(s: Settings, layers: Sequence[LayerSpec], **fields: Any) -> ModelConfig:
    """What all families spell alike, and then ``fields``."""
    for key in ("use_bidirectional_attention", "is_causal"):
        causal = (True,) if key == "is_causal" else (False, "vision")
        if s.has(key) and s.values[key] not in causal:
            raise ValueError(f"{key} asks for bidirectional attention, but it must be causal")
    if "activation" not in fields:
        fields["activation"] = s.choice("hidden_act", ACTIVATIONS, "silu")
    fields.setdefault("mlp_widths", (s.size("intermediate_size", most=MAX_WIDTH),) * len(layers))
    return ModelConfig(
        model_type=s.values["model_type"],
        kv_spec=KVSpec(tuple(layers), s.size("vocab_size", most=MAX_VOCAB), _positions(s)),
        hidden_size=s.size("hidden_size", most=MAX_WIDTH),
        eps=s.number("rms_norm_eps", 1e-6),
        tied_embeddings=s.flag("tie_word_embeddings"),
        **fields,
    )


FAMILIES: dict[str, Callable[[Settings], ModelConfig]] = {
    "gemma3": gemma3_multimodal,
    "gemma3_text": gemma3,
    "gemma4": gemma4,
    "gemma4_text": gemma4,
    "gemma4_unified": gemma4_unified,
    "gemma4_unified_text": gemma4_unified,
    "llama": llama,
    "ministral": mistral,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
}


def parse_config(raw: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    """Reads the contents of a config.json, or raises ``ValueError`` naming the key at fault.

    Of a multimodal model it reads the text tower, which is also what ``overrides`` changes.
    """
    outer = Settings(raw)
    outer.choice("model_type", FAMILIES)
    values = {**raw, **outer.section("text_config").values, "model_type": raw["model_type"]}
    s = Settings(values, overrides)
    config = FAMILIES[s.choice("model_type", FAMILIES)](s)
    known = s.asked | values.keys() | {"eos_token_id"}
    if unknown := [key for key in s.overrides if key not in known]:
        raise ValueError(
            f"overrides has {unknown}, unknown to a {config.model_type} model: "
            f"its settings are {', '.join(sorted(s.asked))}"
        )
    read = {key: value for key, value in s.values.items() if key != "text_config"}
    source = json.dumps(read, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    return dataclasses.replace(config, source=source)
