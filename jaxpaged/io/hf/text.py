"""Reads a checkpoint's tokenizer, chat template, end tokens and sampling defaults."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from jaxpaged import validate
from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf.files import Files, damaged
from jaxpaged.io.hf.generation import sampling_defaults
from jaxpaged.models.settings import Settings
from jaxpaged.models.text import TextAssets
from jaxpaged.text.tokenizer import Tokenizer

_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_ANY_ID = (-(2**63), 2**63 - 1)  # Some configs say -1 for no token.


def read_text_assets(files: Files, overrides: Mapping[str, Any]) -> TextAssets:
    config, generation = files.json("config.json"), files.json("generation_config.json")
    tokenizer = read_tokenizer(files)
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
        source = read_tokenizer(files)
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


def read_tokenizer(files: Files) -> Tokenizer | None:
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
    template, for_tools = (_template(files, config, name) for name in ("default", "tool_use"))
    # The file wins. But a cached model that has a template does not ask the hub for it again.
    asks = first_load or template is None or not files.needs_network("chat_template.jinja")
    if asks and (in_file := files.text("chat_template.jinja")):
        is_known = first_load or files.is_here(_TOOL_TEMPLATE)
        template, for_tools = in_file, files.text(_TOOL_TEMPLATE) if is_known else None
    model = files.json("config.json") if files.is_here("config.json") else {}
    # Gemma 4's tokenizer.json adds no BOS, and without one its output degenerates.
    needs_bos = str(model.get("model_type")).startswith("gemma4")
    try:
        definition = _with_configured_spaces(definition, config)
        return Tokenizer(definition, special_tokens, template, for_tools, needs_bos)
    except ValueError as error:
        raise damaged(f"{files.name}/tokenizer.json", error) from error


def _with_configured_spaces(definition: str, config: Mapping[str, Any]) -> str:
    """For Llama's SentencePiece, the config says which texts get a space in front."""
    kind = config.get("tokenizer_class")
    is_llama = kind in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not (is_llama or (kind is None and config.get("legacy") is False)):
        return definition
    parts = json.loads(definition)
    if not isinstance(parts, dict):
        raise ValueError("it must hold a JSON object")
    if "▁" not in repr([parts.get("normalizer"), parts.get("pre_tokenizer")]):
        return definition  # Some byte-level tokenizers name that class too.
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
        spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
        steps = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]
        parts["decoder"] = {"type": "Sequence", "decoders": steps}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return json.dumps(parts | {"normalizer": None, "pre_tokenizer": metaspace}, ensure_ascii=False)


def _template(files: Files, config: Mapping[str, Any], name: str) -> str | None:
    template = config.get("chat_template")
    if isinstance(template, list):
        named = (x for x in template if isinstance(x, dict) and x.get("name") == name)
        template = next(named, {}).get("template")
    elif isinstance(template, dict):
        template = template.get(name)
    elif name != "default":
        return None
    try:
        return Settings({"chat_template": template}).text("chat_template")
    except ValueError as error:
        raise damaged(f"{files.name}/tokenizer_config.json", error) from error
