"""A generation config as keywords of ``SamplingParams``."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxpaged import validate
from jaxpaged.models.settings import Settings
from jaxpaged.sampling.params import SamplingParams
from jaxpaged.warning import warn

# For each key of generation_config.json that applies, its name in SamplingParams.
_APPLIED = {
    **{key: key for key in ("temperature", "top_k", "top_p", "min_p")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    **{key: key for key in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    "stop_strings": "stop",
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
_OFF_IF_EMPTY = ("min_new_tokens", "stop_strings")
# Values that SamplingParams spells otherwise. The likeliest token alone has over 1e-7.
_RESPELLED = {"top_k": (-1, 0), "top_p": (0, 1e-7)}


def sampling_defaults(
    generation: Mapping[str, Any], end_tokens: Collection[int] = ()
) -> dict[str, Any]:
    """Returns keywords of ``SamplingParams``, or raises ``ValueError`` naming the bad key."""
    s = Settings(generation)
    given = [key for key in _APPLIED if (s.values.get(key) if key in _OFF_IF_EMPTY else s.has(key))]
    defaults = {_APPLIED[key]: _checked(key, generation[key]) for key in given}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if {"min_tokens", "max_tokens"} <= defaults.keys():  # As in transformers, the limit wins.
        defaults["min_tokens"] = min(defaults["min_tokens"], defaults["max_tokens"])
    unapplied = [x for x, off in _NOT_APPLIED.items() if generation.get(x) not in (None, [], off)]

    def listed(key: str, check: Callable[..., Any], *limits: Any) -> list[Any]:
        return s.each(key, check, *limits) if s.values.get(key) else []

    words, biased = listed("bad_words_ids", _phrase), listed("sequence_bias", _biased_phrase)
    phrases = {"bad_words_ids": words, "sequence_bias": [ids for ids, _ in biased]}
    warn_unapplied(unapplied + [k for k, x in phrases.items() if any(len(ids) > 1 for ids in x)])
    biases = {ids[0]: bias for ids, bias in biased if len(ids) == 1}
    banned = [
        *listed("suppress_tokens", validate.integer, 0),
        # As in transformers, a bad word cannot keep a reply from ending.
        *(ids[0] for ids in words if len(ids) == 1 and ids[0] not in end_tokens),
        *(token for token, bias in biases.items() if bias == -math.inf),
    ]
    if banned:
        defaults["suppress_tokens"] = list(dict.fromkeys(banned))
    if finite := {token: bias for token, bias in biases.items() if bias != -math.inf}:
        defaults["logit_bias"] = finite
    return defaults


def _checked(key: str, value: Any) -> Any:
    """Returns the value of a key as ``SamplingParams`` checks it, in a form that JSON keeps."""
    if key in _RESPELLED and value == _RESPELLED[key][0] and value is not False:
        return _RESPELLED[key][1]
    try:
        params = SamplingParams(**{"max_tokens": validate.INT32_MAX, _APPLIED[key]: value})
    except (TypeError, ValueError) as error:  # It starts with the field's name, and perhaps a hint.
        raise ValueError(re.sub(r"^\w+( \(.*?\))?", key, str(error))) from None
    return list(params.stop) if key == "stop_strings" else getattr(params, _APPLIED[key])


def _phrase(name: str, ids: Any) -> list[int]:
    return [validate.integer(f"an id in {name}", x, 0) for x in validate.sequence(name, ids)]


def _biased_phrase(name: str, pair: Any) -> tuple[list[int], float]:
    ids, bias = validate.sequence(name, pair, 2)
    if bias != -math.inf:
        bias = validate.number(f"the bias in {name}", bias, -math.inf)
    return _phrase(name, ids), bias


def warn_unapplied(keys: Collection[str]) -> None:
    if keys:
        warn(f"these sampling settings of the checkpoint are not applied: {', '.join(keys)}")
