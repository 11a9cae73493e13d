"""Reads a checkpoint's tokenizer, chat template, end tokens and sampling defaults."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from jaxpaged import validate
from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf.files import Files, blaming
from jaxpaged.io.hf.generation import sampling_defaults
from jaxpaged.io.hf.tokenizer import adapt_tokenizer, read_tokenizer
from jaxpaged.models.settings import Settings
from jaxpaged.models.text import TextAssets
from jaxpaged.text.tokenizer import Tokenizer, harmony_ends

_ANY_ID = (-(2**63), 2**63 - 1)  # Some configs say -1 for no token.


def read_text_assets(files: Files, base: TextAssets | None = None) -> TextAssets:
    """Reads the text assets. An adapter's files change those of its ``base``."""
    config, generation = files.json("config.json"), files.json("generation_config.json")
    tokenizer = read_tokenizer(files) if base is None else adapt_tokenizer(files, base.tokenizer)
    base = base or TextAssets()
    with blaming(f"cannot use the config or generation config of {files.name}", "correct the file"):
        end_tokens = _end_tokens(config, config.get("text_config") or {}, generation)
        end_tokens |= base.end_tokens | _end_tokens_of(tokenizer)
        defaults = sampling_defaults(generation, end_tokens)
    banned = base.sampling_defaults.get("suppress_tokens")
    # A saved generation config leaves out what is off, so it replaces the base's as a whole.
    if not generation:
        defaults = base.sampling_defaults
    elif banned and "suppress_tokens" not in generation:
        defaults["suppress_tokens"] = sorted({*banned, *defaults.get("suppress_tokens", ())})
    return TextAssets(tokenizer=tokenizer, end_tokens=end_tokens, sampling_defaults=defaults)


def with_overrides(text: TextAssets, overrides: Mapping[str, Any]) -> TextAssets:
    if "eos_token_id" not in overrides:
        return text
    return dataclasses.replace(text, end_tokens=_end_tokens(overrides))


def with_tokenizer(text: TextAssets, source: Any) -> TextAssets:
    """Returns ``text`` with the tokenizer that was given as ``LLM(tokenizer=...)``."""
    if isinstance(source, str | os.PathLike):
        files = Files(source)
        if (source := read_tokenizer(files)) is None:
            raise CheckpointError(f"{files.name} has no 'tokenizer.json': check the path")
    elif hasattr(source, "to_str"):
        source = Tokenizer(source.to_str())
    wanted = "a hub id, a folder, another LLM's tokenizer or a tokenizers.Tokenizer"
    validate.instance("tokenizer", source, Tokenizer, wanted)
    ends = text.end_tokens | _end_tokens_of(source)
    return dataclasses.replace(text, tokenizer=source, end_tokens=ends)


def _end_tokens_of(tokenizer: Tokenizer | None) -> set[int]:
    if tokenizer is None:
        return set()
    named = set() if tokenizer.eos_token_id is None else {tokenizer.eos_token_id}
    return named | harmony_ends(tokenizer)  # Some of gpt-oss's configs leave out a call's end.


def _end_tokens(*configs: Mapping[str, Any]) -> frozenset[int]:
    found: list[int] = []
    for s in map(Settings, configs):
        if isinstance(s.values.get("eos_token_id"), list | tuple):
            found += s.each("eos_token_id", validate.integer, *_ANY_ID)
        elif s.has("eos_token_id"):
            found.append(s.get("eos_token_id", None, validate.integer, *_ANY_ID))
    return frozenset(found)
