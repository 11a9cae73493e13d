"""Reads a checkpoint's tokenizer, chat template, end tokens and sampling defaults."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from jaxpaged import validate
from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf.files import Files
from jaxpaged.io.hf.generation import sampling_defaults
from jaxpaged.io.hf.tokenizer import adapt_tokenizer, read_tokenizer
from jaxpaged.models.settings import Settings
from jaxpaged.models.text import TextAssets
from jaxpaged.text.tokenizer import Tokenizer

_ANY_ID = (-(2**63), 2**63 - 1)  # Some configs say -1 for no token.


def read_text_assets(
    files: Files, overrides: Mapping[str, Any], base: TextAssets | None = None
) -> TextAssets:
    """Reads the text assets. An adapter's files change those of its ``base``."""
    config, generation = files.json("config.json"), files.json("generation_config.json")
    tokenizer = read_tokenizer(files) if base is None else adapt_tokenizer(files, base.tokenizer)
    base = base or TextAssets()
    try:
        end_tokens = _end_tokens(config, config.get("text_config") or {}, generation)
        end_tokens |= base.end_tokens
        if tokenizer and tokenizer.eos_token_id is not None:
            end_tokens |= {tokenizer.eos_token_id}
        defaults = sampling_defaults(generation, end_tokens)
    except ValueError as error:
        raise CheckpointError(
            f"in the config or generation config of {files.name}, {error}: correct the file"
        ) from None
    # A saved generation config leaves out what is off, so it replaces the base's as a whole.
    if not generation:
        defaults = base.sampling_defaults
    elif "suppress_tokens" not in generation and (banned := _suppressed(base.sampling_defaults)):
        defaults["suppress_tokens"] = sorted({*banned, *_suppressed(defaults)})
    text = TextAssets(tokenizer=tokenizer, end_tokens=end_tokens, sampling_defaults=defaults)
    return with_overrides(text, overrides)


def _suppressed(defaults: Mapping[str, Any]) -> list[int]:
    return defaults.get("suppress_tokens", [])


def with_overrides(text: TextAssets, overrides: Mapping[str, Any]) -> TextAssets:
    if "eos_token_id" not in overrides:
        return text
    return dataclasses.replace(text, end_tokens=_end_tokens(overrides))


def with_tokenizer(text: TextAssets, source: Any) -> TextAssets:
    """Replaces the tokenizer by ours or the ``tokenizers`` package's, or a checkpoint's."""
    if isinstance(source, str | os.PathLike):
        files = Files(source)
        if (source := read_tokenizer(files)) is None:
            raise files.missing("no 'tokenizer.json'", "check the path")
    elif hasattr(source, "to_str"):
        source = Tokenizer(source.to_str())
    if not isinstance(source, Tokenizer):
        raise TypeError(
            "tokenizer must be a hub id, a folder, another LLM's tokenizer or a "
            f"tokenizers.Tokenizer, not {type(source).__name__}"
        )
    ends = text.end_tokens | ({source.eos_token_id} if source.eos_token_id is not None else set())
    return dataclasses.replace(text, tokenizer=source, end_tokens=ends)


def _end_tokens(*configs: Mapping[str, Any]) -> frozenset[int]:
    found: list[int] = []
    for s in map(Settings, configs):
        if isinstance(s.values.get("eos_token_id"), list | tuple):
            found += s.each("eos_token_id", validate.integer, *_ANY_ID)
        elif s.has("eos_token_id"):
            found.append(s.get("eos_token_id", None, validate.integer, *_ANY_ID))
    return frozenset(found)
