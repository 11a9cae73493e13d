"""Reads the keys of config.json that all families have."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxpaged import validate
from jaxpaged.cache.layer_specs import LayerSpec, Rope
from jaxpaged.cache.spec import KVSpec
from jaxpaged.models.config import ACTIVATIONS, ModelConfig
from jaxpaged.models.families.rope import make_rope
from jaxpaged.models.settings import MAX_HEAD_DIM, MAX_POSITIONS, MAX_VOCAB, Settings

SLIDING, FULL = "sliding_attention", "full_attention"


def model_config(s: Settings, layers: Sequence[LayerSpec], **fields: Any) -> ModelConfig:
    """Returns the config of the common keys, with a family's own ``fields``."""
    for key, causal in (("use_bidirectional_attention", [False, "vision"]), ("is_causal", [True])):
        if s.has(key) and s.values[key] not in causal:
            raise ValueError(f"{key} asks for bidirectional attention, but it must be causal")
    if "activation" not in fields:
        fields["activation"] = s.choice("hidden_act", ACTIVATIONS, "silu")
    if "mlp_widths" not in fields:
        fields["mlp_widths"] = (s.size("intermediate_size"),) * len(layers)
    if "eps" not in fields:
        fields["eps"] = s.number("rms_norm_eps", 1e-6)
    return ModelConfig(
        model_type=s.values["model_type"],
        kv_spec=KVSpec(
            tuple(layers),
            s.size("vocab_size", most=MAX_VOCAB),
            positions(s),
            hidden_size=s.size("hidden_size"),
        ),
        hidden_size=s.size("hidden_size"),
        tied_embeddings=s.flag("tie_word_embeddings"),
        **fields,
    )


def plain_rope(s: Settings, kind: str) -> tuple[Settings, float]:
    _override_within_rope(s)
    rope = s.section("rope_parameters")
    if rope.values.keys() & {SLIDING, FULL}:
        raise ValueError("rope_parameters differs by layer type, which only Gemma's may")
    rope = with_scaling(s, rope)
    if s.has("partial_rotary_factor"):
        rope.default(partial_rotary_factor=s.values["partial_rotary_factor"])
    return rope, rope_theta(s, rope, "rope_theta", 1e4)


def _override_within_rope(s: Settings) -> None:
    """Applies overrides of RoPE's outer keys to their inner copies, which would hide them."""
    for section in ("rope_parameters", "rope_scaling"):
        values = s.section(section).values
        if hidden := values.keys() & s.overrides.keys() & {"rope_theta", "partial_rotary_factor"}:
            s.values[section] = values | {key: s.overrides[key] for key in hidden}


def layer_spec(
    s: Settings,
    kind: str,
    find_rope: Callable[[Settings, str], tuple[Settings, float]] = plain_rope,
    make: Callable[[Settings, float, int, int], Rope] = make_rope,
) -> LayerSpec:
    q_heads = s.count("num_attention_heads")
    kv_heads = s.count("num_key_value_heads", q_heads)
    if q_heads % kv_heads:
        raise ValueError(
            f"num_key_value_heads is {kv_heads}, but must divide num_attention_heads, {q_heads}"
        )
    even_share = s.size("hidden_size") // q_heads
    head_dim = s.size("head_dim", even_share, most=MAX_HEAD_DIM)
    window = s.size("sliding_window", most=MAX_POSITIONS) if kind == SLIDING else None
    rope = make(*find_rope(s, kind), head_dim, positions(s))
    return LayerSpec(q_heads, kv_heads, head_dim, window, rope)


def layer_types(s: Settings, slides: Callable[[int], bool]) -> list[str]:
    """Returns the config's ``layer_types``, or else what ``slides`` says of each index."""
    rules = "sliding_window_pattern", "max_window_layers"
    return listed_layer_types(s, (SLIDING, FULL), lambda i: SLIDING if slides(i) else FULL, *rules)


def listed_layer_types(
    s: Settings,
    kinds: Sequence[str],
    kind_at: Callable[[int], str],
    *rules: str,
    key: str = "layer_types",
) -> list[str]:
    """Does that for any ``kinds``. An override of ``rules``, the keys of ``kind_at``, wins."""
    depth = s.count("num_hidden_layers")
    # The list changes in `s` itself, since a saved model is read again with no overrides.
    if s.overrides.keys() & rules:
        s.values[key] = s.overrides.get(key)
    if not s.has(key):
        return list(map(kind_at, range(depth)))
    listed = s.each(key, validate.choice, kinds)
    if "num_hidden_layers" in s.overrides:  # It keeps the first layers.
        s.values[key] = listed = listed[:depth]
    return validate.sequence(key, listed, depth)


def uniform_layers(s: Settings, slides: bool = False) -> list[LayerSpec]:
    """Returns the layers of a family in which all are alike."""
    return [layer_spec(s, SLIDING if slides else FULL)] * s.count("num_hidden_layers")


def with_scaling(s: Settings, rope: Settings) -> Settings:
    """Returns RoPE's settings. Any ``rope_scaling`` replaces all of them but theta."""
    if not s.has("rope_scaling") and "rope_scaling" not in s.overrides:
        return rope
    scaling = s.section("rope_scaling")
    scaling.default(rope_theta=rope.values.get("rope_theta"))
    return scaling


def rope_theta(s: Settings, rope: Settings, key: str, default: float) -> float:
    outer = s.number(key, default)
    return outer if key in s.overrides else rope.number("rope_theta", outer)


def positions(s: Settings) -> int:
    return s.size("max_position_embeddings", most=MAX_POSITIONS)
