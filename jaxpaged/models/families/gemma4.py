"""Gemma 4: the dense models, those with per-layer embeddings, and the one with experts."""

import dataclasses
from typing import Any

from jaxpaged.cache.layer_specs import LayerSpec
from jaxpaged.models.config import ExpertsConfig, ModelConfig
from jaxpaged.models.families.common import FULL, SLIDING, layer_spec, layer_types
from jaxpaged.models.families.gemma3 import DEFAULTS, gemma_config, gemma_rope
from jaxpaged.models.settings import MAX_HEAD_DIM, Settings


def gemma4(s: Settings) -> ModelConfig:
    s.default(**DEFAULTS, vocab_size=262144, num_hidden_layers=30, sliding_window=512)
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    s.default(rope_parameters={FULL: full, SLIDING: {}})
    layers = _layers(s)
    width = s.size("intermediate_size")
    borrower_width = 2 * width if s.flag("use_double_wide_mlp") else width
    experts = None
    if s.flag("enable_moe_block"):
        count = s.count("num_experts")
        used = s.size("top_k_experts", most=count)
        experts = ExpertsConfig(count, used, s.size("moe_intermediate_size"))
    return gemma_config(
        s,
        layers,
        mlp_widths=tuple(width if x.donor is None else borrower_width for x in layers),
        score_scale=1.0,
        v_norm=True,
        global_k_is_v=s.flag("attention_k_eq_v"),
        layer_scalar=True,
        per_layer_width=s.size("hidden_size_per_layer_input", 256, least=0),
        experts=experts,
    )


def gemma4_unified(s: Settings) -> ModelConfig:
    s.default(max_position_embeddings=262144, sliding_window=1024)
    s.values |= {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return gemma4(s)


def _layers(s: Settings) -> list[LayerSpec]:
    kinds = [*layer_types(s, lambda i: (i + 1) % 6 != 0)[:-1], FULL]
    owners = len(kinds) - s.size("num_kv_shared_layers", 0, least=0, most=len(kinds) - 1)
    donors = {kind: index for index, kind in enumerate(kinds[:owners])}
    layers, heads = [], [_heads(s, index, kind) for index, kind in enumerate(kinds)]
    if s.has("per_layer_config"):  # With any overrides, since a saved model is read with none.
        s.values["per_layer_config"] = {str(i): own for i, own in enumerate(heads) if own}
    for index, kind in enumerate(kinds):
        layer = layer_spec(s.changed(heads[index]), kind, gemma_rope)
        if index >= owners and kind not in donors:
            raise ValueError(f"num_kv_shared_layers leaves no {kind} layer to borrow from")
        layers.append(dataclasses.replace(layer, donor=donors[kind] if index >= owners else None))
    return layers


def _heads(s: Settings, index: int, kind: str) -> dict[str, Any]:
    """Returns the settings in which layer ``index`` differs from the rest."""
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
        changes["num_key_value_heads"] = s.count(heads)
    return changes
