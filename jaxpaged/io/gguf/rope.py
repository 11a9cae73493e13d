"""A GGUF file's RoPE settings, spelled as the ``rope_parameters`` of a config.json."""

from typing import Any

from jaxpaged import validate
from jaxpaged.io.gguf.file import GGUFFile
from jaxpaged.models.settings import MAX_HEAD_DIM, Settings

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

Parameters = dict[str, Any]


def rope_parameters(s: Settings, file: GGUFFile, theta: float = 1e4) -> Parameters:
    rope: Parameters = {"rope_theta": s.number("rope.freq_base", theta)}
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
    if kind != "none" or shape != (s.size("attention.key_length") // 2,):
        raise ValueError(f"{ROPE_DIVISORS} must have a value for each pair, and no other scaling")
    return rope | {"rope_type": "divided", "divisors": file.read(ROPE_DIVISORS).tolist()}


def as_proportional(rope: Parameters) -> Parameters:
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


def turning_fraction(s: Settings) -> float:
    """Returns the part of a head that interleaved multimodal RoPE turns, which must be plain."""
    width, key = s.size("attention.key_length"), "rope.dimension_sections"
    turning = s.size("rope.dimension_count", width, most=width)
    sections = s.each(key, validate.integer, 0, MAX_HEAD_DIM)
    total = sum(validate.sequence(s.path + key, sections, 4))
    # Pairs take turns among three axes, on which a text token has one position. A pair past the
    # end of its axis's section goes to a fourth, where that position is 0.
    if not total or any(x >= 3 * sections[x % 3] for x in range(min(total, turning // 2))):
        raise ValueError(f"{s.path}{key} is {sections}, which leaves some pairs unturned")
    return turning / width
