"""Reads a checkpoint's tokenizer, chat template, end tokens and sampling defaults."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any

from jaxpaged.errors import CheckpointError
from jaxpaged.io.files import Files, damaged
from jaxpaged.io.tokenizer import Tokenizer
from jaxpaged.models.text import TextAssets

# For each key of generation_config.json: its name in SamplingParams, its type and its range.
_SAMPLING = {
    "temperature": ("temperature", float, 0, math.inf),
    "top_k": ("top_k", int, 0, math.inf),
    "top_p": ("top_p", float, 0, 1),
    "min_p": ("min_p", float, 0, 1),
    "max_new_tokens": ("max_tokens", int, 1, math.inf),
}


def read_text_assets(files: Files, overrides: Mapping[str, Any]) -> TextAssets:
    config, generation = files.json("config.json"), files.json("generation_config.json")
    tokenizer = _read_tokenizer(files)
    try:
        end_tokens = _end_tokens(config, config.get("text_config") or {}, generation)
        defaults = sampling_defaults(generation)
    except ValueError as error:
        raise CheckpointError(
            f"in the config or generation config of {files.name}, {error}: correct the file"
        ) from None
    if tokenizer and tokenizer.eos_token_id is not None:
        end_tokens |= {tokenizer.eos_token_id}
    return with_overrides(TextAssets(tokenizer, end_tokens, defaults), overrides)


def with_overrides(text: TextAssets, overrides: Mapping[str, Any]) -> TextAssets:
    if "eos_token_id" not in overrides:
        return text
    return dataclasses.replace(text, end_tokens=_end_tokens(overrides))


def with_tokenizer(text: TextAssets, source: Any) -> TextAssets:
    """``source`` is our tokenizer, one of the ``tokenizers`` package, a hub id or a folder."""
    if isinstance(source, str | os.PathLike):
        files = Files(source)
        files.require("tokenizer.json")
        source = _read_tokenizer(files)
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
    for config in configs:
        value = config.get("eos_token_id")
        ids = [] if value is None else value if isinstance(value, list | tuple) else [value]
        if not all(type(x) is int for x in ids):
            raise ValueError(f"eos_token_id is {value!r}, but must be an id or a list of ids")
        found += ids
    return frozenset(found)


def sampling_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {}
    for key, (name, kind, least, most) in _SAMPLING.items():
        if (value := generation.get(key)) is None:
            continue
        if type(value) not in (int, kind) or not least <= value <= min(most, 2**31 - 1):
            raise ValueError(f"{key} is {value!r}, but must be {kind.__name__}, {least} to {most}")
        defaults[name] = kind(value)
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def _read_tokenizer(files: Files) -> Tokenizer | None:
    first_load = files.needs_network("tokenizer.json")
    definition = files.text("tokenizer.json")
    if definition is None:
        return None
    config = files.json("tokenizer_config.json")
    # Newer checkpoints list their special tokens in the config, and have no such map.
    named = config if "eos_token" in config else files.json("special_tokens_map.json") | config
    special_tokens = {}
    for name, token in named.items():
        content = token.get("content") if isinstance(token, dict) else token
        if name.endswith("_token") and isinstance(content, str):
            special_tokens[name] = content
    template = _default_template(files, config)
    # The file wins. But a cached model that has a template does not ask the hub for it again.
    if first_load or template is None or not files.needs_network("chat_template.jinja"):
        template = files.text("chat_template.jinja") or template
    try:
        return Tokenizer(definition, special_tokens, template)
    except ValueError as error:
        raise damaged(f"{files.name}/tokenizer.json", error) from error


def _default_template(files: Files, config: Mapping[str, Any]) -> str | None:
    template = config.get("chat_template")
    if isinstance(template, list):
        named = (x for x in template if isinstance(x, dict) and x.get("name") == "default")
        template = next(named, {}).get("template")
    if not isinstance(template, str | None):
        raise damaged(f"{files.name}/tokenizer_config.json", "chat_template must be text")
    return template
