"""Reads a GGUF file's tokenizer, chat template, end tokens and sampling defaults."""

from collections.abc import Mapping
from typing import Any

from jaxpaged import validate
from jaxpaged.io.gguf.vocabulary import Vocabulary
from jaxpaged.io.hf.generation import sampling_defaults, warn_unapplied
from jaxpaged.models.settings import Settings
from jaxpaged.models.text import TextAssets
from jaxpaged.text.tokenizer import Tokenizer

# A file usually names one end token where the model has several, so the rest are known by text.
_END_TOKENS = (
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|endoftext|>",
    "<|im_end|>",
)
# Some vocabularies have these as ordinary text.
_END_IF_CONTROL = ("</s>", "<|end|>", "<\uff5cend▁of▁sentence\uff5c>")
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def read_gguf_text(metadata: Mapping[str, Any]) -> TextAssets:
    """Returns the file's text assets, or raises ``ValueError`` naming the key at fault."""
    stored = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    defaults = sampling_defaults(stored)
    off = {"xtc_probability": 0, "mirostat": 0, "sequence": ""}
    if defaults.get("repetition_penalty", 1) != 1:
        off["penalty_last_n"] = -1  # The whole sequence.
    keys = {f"general.sampling.{key}": value for key, value in off.items()}
    warn_unapplied([key for key, value in keys.items() if metadata.get(key, value) != value])
    s = Settings(metadata).under("tokenizer.ggml.")
    if s.has("suppress_tokens"):
        listed = s.each("suppress_tokens", validate.integer, -validate.INT32_MAX)
        if suppressed := [x for x in listed if x >= 0]:
            defaults["suppress_tokens"] = suppressed
    if s.values.get("model") in (None, "none", "no_vocab"):
        return TextAssets(sampling_defaults=defaults)
    vocabulary = Vocabulary(s)
    roles = {name: token for name, role in _ROLES.items() if (token := vocabulary.named(role))}
    candidates = [*map(vocabulary.named, ("eos", "eot", "eom")), *_END_TOKENS]
    candidates += [x for x in _END_IF_CONTROL if vocabulary.is_control(x)]
    ends = {x: vocabulary.ids[x] for x in candidates if x and x in vocabulary.ids}
    template = Settings(metadata).text("tokenizer.chat_template")
    definition = vocabulary.definition(special={*ends, "<start_of_turn>"})
    for_tools = Settings(metadata).text("tokenizer.chat_template.tool_use")
    needs_bos = s.values["model"] == "gemma4"  # Early conversions say that it needs none.
    tokenizer = Tokenizer(definition, roles, template, for_tools, needs_bos)
    end_tokens = frozenset(ends.values())
    return TextAssets(tokenizer=tokenizer, end_tokens=end_tokens, sampling_defaults=defaults)
