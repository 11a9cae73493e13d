"""RoPE frequencies from a config.

They are computed in float32 and in transformers' order of operations, since at position 4,096
the last bit of a frequency already shows in the logits.
"""

import functools
import math

import numpy as np

from jaxpaged import validate
from jaxpaged.cache.layer_specs import Rope
from jaxpaged.models.settings import Settings

_KINDS = ("default", "divided", "linear", "llama3", "proportional", "yarn")


def make_rope(settings: Settings, theta: float, head_dim: int, max_positions: int) -> Rope:
    """Builds RoPE from a ``rope_parameters`` or ``rope_scaling`` object, which may be empty."""
    key = "type" if settings.has("type") and not settings.has("rope_type") else "rope_type"
    kind = settings.choice(key, _KINDS, "default")
    fraction = settings.number("partial_rotary_factor", 1.0)
    if fraction > 1 or (fraction < 1 and kind != "proportional"):
        raise ValueError(
            f"partial_rotary_factor is {fraction}, but must be 1, or below 1 with proportional RoPE"
        )
    if head_dim % 2 or theta <= 1:
        raise ValueError(f"RoPE needs an even head_dim and rope_theta > 1: got {head_dim}, {theta}")
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    # Rounding a float64 power gives the same bits on every machine. A float32 power does not.
    powers = (np.float64(np.float32(theta)) ** exponents.astype(np.float64)).astype(np.float32)
    frequencies, magnitude = 1 / powers, 1.0  # The magnitude multiplies cos and sin.
    if kind == "linear":
        frequencies /= settings.number("factor")
    elif kind == "proportional":
        frequencies /= settings.number("factor", 1.0)
    elif kind == "divided":  # GGUF stores Llama 3's scaling as a divisor for each pair.
        divisors = settings.each("divisors", validate.positive)
        validate.sequence(f"{settings.path}divisors", divisors, len(powers))
        frequencies /= np.array(divisors, np.float32)
    elif kind == "llama3":
        frequencies = _llama3(powers, settings, max_positions)
    elif kind == "yarn":
        frequencies, magnitude = _yarn(powers, settings, theta, max_positions)
    magnitude *= settings.number("extra_magnitude", 1.0)  # A GGUF may ask for it with any scaling.
    return Rope(tuple(frequencies[: int(fraction * head_dim // 2)].tolist()), magnitude)


def partial_rope(settings: Settings, theta: float, head_dim: int, max_positions: int) -> Rope:
    """Builds RoPE as for a smaller head, which is the ``partial_rotary_factor`` of this one."""
    fraction = settings.number("partial_rotary_factor", 1.0)
    if fraction > 1 or not (dim := int(fraction * head_dim)) or dim % 2 or head_dim % 2:
        raise ValueError(
            f"partial_rotary_factor is {fraction}, but must give an even part of an even head_dim, "
            f"which is {head_dim}"
        )
    return make_rope(settings.changed({"partial_rotary_factor": 1.0}), theta, dim, max_positions)


def yarn_gain(factor: float, weight: float) -> float:
    """Returns how much YaRN lengthens queries and keys, when it stretches by ``factor``."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _llama3(powers: np.ndarray, settings: Settings, max_positions: int) -> np.ndarray:
    factor = settings.number("factor")
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    trained = settings.number("original_max_position_embeddings", max_positions)
    if high < low:
        raise ValueError(f"high_freq_factor is {high}, but must be at least low_freq_factor, {low}")
    frequencies = 1 / powers
    turns = 1 / (powers * (2 * math.pi)) * trained
    kept = np.clip((turns - low) / (high - low or 1e-9), 0, 1)
    return (1 - kept) * frequencies / factor + kept * frequencies


def _yarn(
    powers: np.ndarray, settings: Settings, theta: float, max_positions: int
) -> tuple[np.ndarray, float]:
    trained = settings.number("original_max_position_embeddings", max_positions)
    factor = settings.number("factor", max_positions / trained)
    pairs = len(powers)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(trained / (turns * 2 * math.pi)) / math.log(theta)

    low = pair_that_makes(settings.number("beta_fast", 32))
    high = pair_that_makes(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
    frequencies = 1 / (factor * powers) * (1 - kept) + 1 / powers * kept

    gain = functools.partial(yarn_gain, factor)
    magnitude = gain(1)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        magnitude = gain(settings.number("mscale")) / gain(settings.number("mscale_all_dim"))
    return frequencies, settings.number("attention_factor", magnitude)
