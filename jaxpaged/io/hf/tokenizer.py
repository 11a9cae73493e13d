"""Builds a ``Tokenizer`` from a checkpoint's files, or from an adapter's and its base's."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from jaxpaged.errors import CheckpointError
from jaxpaged.io import definitions
from jaxpaged.io.definitions import Json
from jaxpaged.io.hf import tekken
from jaxpaged.io.hf.files import Files, damaged
from jaxpaged.io.hf.slow_vocabulary import slow_vocabulary
from jaxpaged.io.hf.templates import read_templates
from jaxpaged.io.hf.token_table import TokenTable
from jaxpaged.io.hf.tokenizer_config import TokenizerConfig
from jaxpaged.text.tokenizer import Tokenizer, contents_of

_SAVE_IT = "save its tokenizer.json there, as a fast tokenizer's save_pretrained does"


def read_tokenizer(files: Files, base: Tokenizer | None = None) -> Tokenizer | None:
    """Returns None without tokenizer.json or tekken.json. ``base`` fills in what is left out."""
    source, roles = "tokenizer.json", {}
    if (definition := files.text(source)) is None:
        source, roles = "tekken.json", tekken.ROLES
        if not files.find(source):
            return None
        with _as_damage(files, source):
            definition = _dumped(tekken.tekken_definition(files.json(source)))
    config = TokenizerConfig(files)
    with _as_damage(files, source):
        parts = json.loads(definition)
        table = TokenTable(parts)
        # Where the config gives an id to another token than the definition, it is out of date.
        for index, token in config.listed_tokens().items():
            table.add(index, token)
        _mark_special(table, config)
        spaces = _configured_spaces(parts, config.values)
        if table.is_changed or spaces:
            definition = _dumped(table.to_json() | spaces)
        return _build(files, definition, roles | config.roles, base)


def adapt_tokenizer(files: Files, base: Tokenizer | None) -> Tokenizer | None:
    """Returns an adapter's own tokenizer, or else the base's with the adapter's changes."""
    if own := read_tokenizer(files, base):
        return own
    config = TokenizerConfig(files)
    added, vocabulary = config.slow_tokens() | config.listed_tokens(), slow_vocabulary(files)
    if base is None:
        if config.roles.get("eos_token") or any(read_templates(files)):
            raise CheckpointError(
                f"{files.name} has an end token or a chat template, but neither it nor its base "
                f"has a tokenizer.json: {_SAVE_IT}"
            )
        return None
    definition = base.definition
    if config.values or config.special or added or vocabulary:
        parts = json.loads(definition)
        table = TokenTable(parts)
        if problem := _apply_adapter_tokens(table, config, added, vocabulary):
            raise CheckpointError(f"{files.name} has no tokenizer.json, and {problem}: {_SAVE_IT}")
        changes = _configured_spaces(parts, config.values) | _configured_ends(base, table, config)
        if table.is_changed or any(parts.get(key) != x for key, x in changes.items()):
            definition = _dumped(table.to_json() | changes)
    with _as_damage(files, "tokenizer_config.json"):
        return _build(files, definition, config.roles, base)


def _build(
    files: Files, definition: str, roles: Mapping[str, str | None], base: Tokenizer | None
) -> Tokenizer:
    contents = contents_of(base) if base else {}
    roles = {**contents.get("special_tokens", {}), **roles}
    contents["special_tokens"] = {name: x for name, x in roles.items() if x is not None}
    if any(templates := read_templates(files)):
        contents["chat_template"], contents["tool_template"] = templates
    # Gemma 4's tokenizer.json adds no BOS, and without one its output degenerates.
    if str(files.json("config.json").get("model_type")).startswith("gemma4"):
        contents["needs_bos"] = True
    contents["definition"] = definition
    return Tokenizer(**contents)


def _apply_adapter_tokens(
    table: TokenTable,
    config: TokenizerConfig,
    added: Mapping[int, Json],
    vocabulary: tuple[str, Mapping[str, int]] | None,
) -> str | None:
    """Puts an adapter's tokens into the base's table, or returns why their ids are unknown."""
    for index, entry in sorted(added.items()):
        table.rename(index, entry["content"])
        if not table.add(index, entry):
            return f"its token {entry['content']!r} cannot have the id {index} in the base's"
    if vocabulary:
        name, ids = vocabulary
        # Added tokens are left out, since a reserved piece is often renamed as one.
        ordinary = {x: index for x, index in table.ids.items() if x not in table.added}
        taken = {x["id"] for x in table.added.values()}
        if {x: index for x, index in ids.items() if index not in taken} != ordinary:
            return f"its {name} has other tokens than the base's"
    for token in config.special:
        # Nothing here pads, so that token's id does not matter.
        is_padding = [name for name, x in config.roles.items() if x == token] == ["pad_token"]
        if token not in table.ids and not is_padding:
            return f"no file gives the id of its token {token!r}, which the base lacks"
    _mark_special(table, config)
    return None


def _mark_special(table: TokenTable, config: TokenizerConfig) -> None:
    """Marks each ordinary token that has a role as special, as transformers does."""
    for token in config.special:
        if token in table.ids and token not in table.added:
            table.add(table.ids[token], {"content": token, "special": True})


def _configured_ends(base: Tokenizer, table: TokenTable, config: TokenizerConfig) -> Json:
    """Returns a new post-processor if the config changes whether a text gets a BOS or an EOS."""
    roles, usual = base.special_tokens | config.roles, base.encode("")
    had_bos = usual[:1] == [base.bos_token_id]
    had = {"bos_token": had_bos, "eos_token": usual[had_bos:] == [base.eos_token_id]}
    bos, eos = (roles.get(x) if config.values.get(f"add_{x}", had[x]) else None for x in had)
    bos, eos = (x if x in table.ids else None for x in (bos, eos))
    before = [base.special_tokens[x] if had[x] else None for x in had]
    if [bos, eos] == before:
        return {}
    return {"post_processor": definitions.wrapping(bos, eos, table.ids.__getitem__)}


def _configured_spaces(parts: Json, config: Mapping[str, Any]) -> Json:
    """Returns the changes that the config makes to the leading space of Llama's SentencePiece."""
    kind = config.get("tokenizer_class")
    is_llama = kind in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not (is_llama or (kind is None and config.get("legacy") is False)):
        return {}
    if "▁" not in repr([parts.get("normalizer"), parts.get("pre_tokenizer")]):
        return {}  # Some byte-level tokenizers name that class too.
    changes: Json = {}
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
        changes["decoder"] = {"type": "Sequence", "decoders": definitions.sentencepiece_decoders()}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return changes | {"normalizer": None, "pre_tokenizer": metaspace}


def _dumped(parts: Json) -> str:
    return json.dumps(parts, ensure_ascii=False)


@contextlib.contextmanager
def _as_damage(files: Files, name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise damaged(f"{files.name}/{name}", error) from error
