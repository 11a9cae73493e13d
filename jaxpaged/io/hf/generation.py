"""A generation config as keywords of ``SamplingParams``."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxpaged import validate
from jaxpaged.models.settings import Settings
from jaxpaged.sampling.params import SamplingParams
from jaxpaged.warning import warn

# For each key of generation_config.json: its name in SamplingParams, its check and its range.
_APPLIED: dict[str, tuple[str, Callable[..., Any], float, float]] = {
    "temperature": ("temperature", validate.number, 0, math.inf),
    "top_k": ("top_k", validate.integer, -1, validate.INT32_MAX),
    "top_p": ("top_p", validate.number, 0, 1),
    "min_p": ("min_p", validate.number, 0, 1),
    "max_new_tokens": ("max_tokens", validate.integer, 1, validate.INT32_MAX),
    "min_new_tokens": ("min_tokens", validate.integer, 0, validate.INT32_MAX),
    "repetition_penalty": ("repetition_penalty", validate.number, 1e-30, math.inf),
    "presence_penalty": ("presence_penalty", validate.number, -2, 2),
    "frequency_penalty": ("frequency_penalty", validate.number, -2, 2),
}
# The keys that would change a reply in transformers, with the value at which each is off.
_NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("begin_suppress_tokens", "force_words_ids", "top_h")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids")),
    **dict.fromkeys(("exponential_decay_length_penalty", "max_time")),
    **dict.fromkeys(("dola_layers", "watermarking_config")),
    "token_healing": False,
}
_ONLY_THE_BEST = 1e-7  # What a top_p of 0 means: the likeliest token has more than this.


def sampling_defaults(
    generation: Mapping[str, Any], end_tokens: Collection[int] = ()
) -> dict[str, Any]:
    """Returns keywords of ``SamplingParams``, or raises ``ValueError`` naming the bad key."""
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
    if defaults.get("min_tokens") == 0:
        del defaults["min_tokens"]
    if {"min_tokens", "max_tokens"} <= defaults.keys():  # As in transformers, the limit wins.
        defaults["min_tokens"] = min(defaults["min_tokens"], defaults["max_tokens"])
    if generation.get("stop_strings"):
        defaults["stop"] = s.get("stop_strings", None, _stops)
    unapplied = [x for x, off in _NOT_APPLIED.items() if generation.get(x) not in (None, [], off)]
    by_token, on_phrases = _token_rules(s, end_tokens)
    warn_unapplied(unapplied + on_phrases)
    return defaults | by_token


def _token_rules(s: Settings, end_tokens: Collection[int]) -> tuple[dict[str, Any], list[str]]:
    """Returns the bans and biases of single tokens, and the keys that have longer phrases."""

    def listed(key: str, check: Callable[..., Any], *limits: Any) -> list[Any]:
        return s.each(key, check, *limits) if s.values.get(key) else []

    words, biased = listed("bad_words_ids", _phrase), listed("sequence_bias", _biased_phrase)
    biases = {ids[0]: bias for ids, bias in biased if len(ids) == 1}
    banned = [
        *listed("suppress_tokens", validate.integer, 0),
        # As in transformers, a bad word cannot keep a reply from ending.
        *(ids[0] for ids in words if len(ids) == 1 and ids[0] not in end_tokens),
        *(token for token, bias in biases.items() if bias == -math.inf),
    ]
    rules = {
        "suppress_tokens": list(dict.fromkeys(banned)),
        "logit_bias": {token: bias for token, bias in biases.items() if bias != -math.inf},
    }
    phrases = {"bad_words_ids": words, "sequence_bias": [ids for ids, _ in biased]}
    return (
        {name: rule for name, rule in rules.items() if rule},
        [key for key, found in phrases.items() if any(len(ids) > 1 for ids in found)],
    )


def _phrase(name: str, ids: Any) -> list[int]:
    return [validate.integer(f"an id in {name}", x, 0) for x in validate.sequence(name, ids)]


def _biased_phrase(name: str, pair: Any) -> tuple[list[int], float]:
    ids, bias = validate.sequence(name, pair, 2)
    if bias != -math.inf:
        bias = validate.number(f"the bias in {name}", bias, -math.inf)
    return _phrase(name, ids), bias


def _stops(name: str, stops: Any) -> list[str]:
    try:
        return list(SamplingParams(stop=stops).stop)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} cannot be used ({error})") from None


def warn_unapplied(keys: Collection[str]) -> None:
    if keys:
        warn(f"these sampling settings of the checkpoint are not applied: {', '.join(keys)}")
