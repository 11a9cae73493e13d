"""LFM2: gated short convolutions among attention."""

from jaxpaged import validate
from jaxpaged.cache.layer_specs import RecurrentSpec
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.families.common import FULL, layer_spec, listed_layer_types, model_config
from jaxpaged.models.settings import Settings

CONV = "conv"
_RENAMED = (
    ("embedding_norm", "norm"),
    ("operator_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("self_attn.out_proj", "self_attn.o_proj"),
    ("q_layernorm", "q_norm"),
    ("k_layernorm", "k_norm"),
    ("feed_forward.w1", "mlp.gate_proj"),
    ("feed_forward.w3", "mlp.up_proj"),
    ("feed_forward.w2", "mlp.down_proj"),
)


def lfm2(s: Settings) -> ModelConfig:
    s.default(vocab_size=65536, hidden_size=2560, intermediate_size=12288, num_hidden_layers=32)
    s.default(num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=128000)
    s.default(rope_theta=1e6, tie_word_embeddings=True)
    s.prefer("tie_embedding", "tie_word_embeddings")
    s.prefer("block_ff_dim", "intermediate_size")
    s.only("block_use_swiglu", True)
    s.only("use_pos_enc", True)
    s.only("hidden_act", "silu", "swish")
    hidden, depth = s.size("hidden_size"), s.count("num_hidden_layers")
    s.only("conv_dim", hidden)
    key = "full_attn_idxs"
    attending = s.each(key, validate.integer, 0) if s.has(key) else range(depth)
    kinds = listed_layer_types(s, (CONV, FULL), lambda i: FULL if i in attending else CONV, key)
    conv = RecurrentSpec({"conv": (s.count("conv_L_cache", 3, least=2) - 1, hidden)})
    return model_config(
        s,
        [conv if kind == CONV else layer_spec(s, FULL) for kind in kinds],
        mlp_widths=(_mlp_width(s),) * depth,
        eps=s.number("norm_eps", 1e-5),
        qk_norm=True,
        recurrent_mixer="conv",
        conv_bias=s.flag("conv_bias"),
        renamed=_RENAMED,
    )


def _mlp_width(s: Settings) -> int:
    width = s.size("intermediate_size")
    if not s.flag("block_auto_adjust_ff_dim", True):
        return width
    s.default(block_ffn_dim_multiplier=1.0)
    if not s.has("block_ffn_dim_multiplier"):
        return 2 * width // 3
    width = int(s.number("block_ffn_dim_multiplier") * (2 * width // 3))
    return width + -width % s.size("block_multiple_of", 256)
