"""Reads a GGUF file's tokenizer, chat template, end tokens and sampling defaults."""

from collections.abc import Mapping
from typing import Any

from jaxpaged.io.gguf_vocabulary import Vocabulary
from jaxpaged.io.text_assets import sampling_defaults
from jaxpaged.io.tokenizer import Tokenizer
from jaxpaged.models.settings import Settings
from jaxpaged.models.text import TextAssets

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
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def read_gguf_text(metadata: Mapping[str, Any]) -> TextAssets:
    """Raises ``ValueError`` naming the key at fault."""
    stored = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    defaults = sampling_defaults(stored)
    s = Settings(metadata).under("tokenizer.ggml.")
    if s.values.get("model") in (None, "none", "no_vocab"):
        return TextAssets(sampling_defaults=defaults)
    vocabulary = Vocabulary(s)
    roles = {name: token for name, role in _ROLES.items() if (token := vocabulary.named(role))}
    candidates = (*map(vocabulary.named, ("eos", "eot", "eom")), *_END_TOKENS)
    ends = {x: vocabulary.ids[x] for x in candidates if x and x in vocabulary.ids}
    template = metadata.get("tokenizer.chat_template")
    if not isinstance(template, str | None):
        raise ValueError("tokenizer.chat_template must be text")
    definition = vocabulary.definition(special={*ends, "<start_of_turn>"})
    return TextAssets(Tokenizer(definition, roles, template), frozenset(ends.values()), defaults)
