"""A generation config as keywords of ``SamplingParams``."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxpaged import validate
from jaxpaged.models.settings import Settings
from jaxpaged.warning import warn

# For each key of generation_config.json: its name in SamplingParams, its check and its range.
_APPLIED: dict[str, tuple[str, Callable[..., Any], float, float]] = {
    "temperature": ("temperature", validate.number, 0, math.inf),
    "top_k": ("top_k", validate.integer, -1, validate.INT32_MAX),
    "top_p": ("top_p", validate.number, 0, 1),
    "min_p": ("min_p", validate.number, 0, 1),
    "max_new_tokens": ("max_tokens", validate.integer, 1, validate.INT32_MAX),
    "repetition_penalty": ("repetition_penalty", validate.number, 1e-30, math.inf),
    "presence_penalty": ("presence_penalty", validate.number, -2, 2),
    "frequency_penalty": ("frequency_penalty", validate.number, -2, 2),
}
# The keys that would change a reply in transformers, with the value at which each is off.
_NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "force_words_ids", "top_h")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids")),
    **dict.fromkeys(("sequence_bias", "stop_strings", "exponential_decay_length_penalty")),
    **dict.fromkeys(("dola_layers", "watermarking_config", "max_time")),
    "token_healing": False,
}
_ONLY_THE_BEST = 1e-7  # What a top_p of 0 means: the likeliest token has more than this.


def sampling_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    """Raises ``ValueError`` naming the key at fault."""
    s = Settings(generation)
    defaults = {
        name: s.get(key, None, check, least, most)
        for key, (name, check, least, most) in _APPLIED.items()
        if s.has(key)
    }
    if defaults.get("top_k") == -1:
        defaults["top_k"] = 0
    if defaults.get("top_p") == 0:
        defaults["top_p"] = _ONLY_THE_BEST
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if generation.get("suppress_tokens"):
        defaults["suppress_tokens"] = list(s.each("suppress_tokens", validate.integer, 0))
    warn_unapplied(
        [x for x, off in _NOT_APPLIED.items() if generation.get(x) not in (None, [], off)]
    )
    return defaults


def warn_unapplied(keys: Collection[str]) -> None:
    if keys:
        warn(f"these sampling settings of the checkpoint are not applied: {', '.join(keys)}")
