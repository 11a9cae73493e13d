"""Builds a ``Tokenizer`` from a checkpoint's files, or from an adapter's and its base's."""

import json
from collections.abc import Mapping
from typing import Any

from jaxpaged.errors import CheckpointError
from jaxpaged.io import definitions
from jaxpaged.io.definitions import MATCHING_FLAGS, Json
from jaxpaged.io.hf import tekken
from jaxpaged.io.hf.files import Files, as_damage, blaming
from jaxpaged.io.hf.tokenizer_config import TokenizerConfig, read_templates, slow_vocabulary
from jaxpaged.text.tokenizer import Tokenizer, contents_of

_SAVE_IT = "save its tokenizer.json there, as a fast tokenizer's save_pretrained does"


class TokenTable:
    """The tokens of a tokenizer.json, to which the files beside it may add."""

    def __init__(self, definition: str) -> None:
        self.parts = parts = json.loads(definition)
        try:
            vocab = parts["model"]["vocab"]
            if not isinstance(vocab, dict):  # A Unigram model lists pieces with their scores.
                vocab = {piece: index for index, (piece, _) in enumerate(vocab)}
            self.added: dict[str, Json] = {x["content"]: x for x in parts.get("added_tokens") or ()}
            self.ids: dict[str, int] = vocab | {k: x["id"] for k, x in self.added.items()}
            self.tokens = {index: token for token, index in self.ids.items()}
        except (KeyError, TypeError) as error:
            raise ValueError(f"not a tokenizer definition: {error!r}") from error
        self._ordinary = vocab
        self.is_changed = False

    def add(self, index: int, token: Mapping[str, Any]) -> bool:
        """Gives a token this id and its flags. Returns False if the id or the token is taken."""
        content = token["content"]
        is_next = index not in self.tokens and index - 1 in self.tokens
        if not (self.ids[content] == index if content in self.ids else is_next):
            return False
        old = self.added.get(content)
        flags = {x: token[x] for x in (*MATCHING_FLAGS, "special") if x in token}
        new = (old or definitions.added_token(index, content, special=False)) | flags
        if new != old:
            self.added[content], self.ids[content], self.tokens[index] = new, index, content
            self.is_changed = True
        return True

    def rename(self, index: int, content: str) -> None:
        """Renames an added token, such as a reserved one, unless the new name is in use."""
        old = self.tokens.get(index, "")
        if old not in self.added or content in self.ids:
            return
        if old in self._ordinary:
            self._ordinary[content] = self._ordinary.pop(old)
        self.added[content] = self.added.pop(old) | {"content": content}
        self.ids[content], self.tokens[index] = self.ids.pop(old), content
        self.is_changed = True

    def mark_special(self, tokens: list[str]) -> None:
        """Marks those of these tokens that are ordinary as special, as transformers does."""
        for token in tokens:
            if token in self.ids and token not in self.added:
                self.add(self.ids[token], {"content": token, "special": True})

    def dump(self, changes: Json) -> str:
        """Returns the text of the tokenizer.json, with these changes to its parts too."""
        added = sorted(self.added.values(), key=lambda x: x["id"])
        return json.dumps(self.parts | {"added_tokens": added} | changes, ensure_ascii=False)


def read_tokenizer(files: Files, base: Tokenizer | None = None) -> Tokenizer | None:
    """Returns None without tokenizer.json or tekken.json. ``base`` fills in what is left out."""
    source, roles = "tokenizer.json", {}
    if (definition := files.text(source)) is None:
        source, roles = "tekken.json", tekken.ROLES
        if (base is None and files.cannot_tell(source)) or not files.find(source):
            return None
        with as_damage(f"{files.name}/{source}"):
            definition = tekken.tekken_definition(files.json(source))
    config = TokenizerConfig(files)
    with as_damage(f"{files.name}/{source}"):
        table = TokenTable(definition)
        # Where the config gives an id to another token than the definition, it is out of date.
        for index, token in config.listed_tokens().items():
            table.add(index, token)
        table.mark_special(config.special)
        spaces = _configured_spaces(table, config)
        if table.is_changed or spaces:
            definition = table.dump(spaces)
        return _build(files, definition, roles | config.roles, base)


def adapt_tokenizer(files: Files, base: Tokenizer | None) -> Tokenizer | None:
    """Returns an adapter's own tokenizer, or else the base's with the adapter's changes."""
    if own := read_tokenizer(files, base):
        return own
    config = TokenizerConfig(files)
    if base is None:
        if config.roles.get("eos_token") or any(read_templates(files, has_base=False)):
            raise CheckpointError(
                f"{files.name} has an end token or a chat template, but neither it nor its base "
                f"has a tokenizer.json: {_SAVE_IT}"
            )
        return None
    definition = base.definition
    added, vocabulary = config.slow_tokens() | config.listed_tokens(), slow_vocabulary(files)
    if config.values or config.special or added or vocabulary:
        table = TokenTable(definition)
        with blaming(f"{files.name} has no tokenizer.json", _SAVE_IT):
            _apply_adapter_tokens(table, config, added, vocabulary)
        changes = _configured_spaces(table, config) | _configured_ends(base, table, config)
        if table.is_changed or any(table.parts.get(key) != x for key, x in changes.items()):
            definition = table.dump(changes)
    with as_damage(f"{files.name}/tokenizer_config.json"):
        return _build(files, definition, config.roles, base)


def _build(
    files: Files, definition: str, roles: Mapping[str, str | None], base: Tokenizer | None
) -> Tokenizer:
    contents = contents_of(base) if base else {}
    roles = {**contents.get("special_tokens", {}), **roles}
    contents["special_tokens"] = {name: x for name, x in roles.items() if x is not None}
    if any(templates := read_templates(files, has_base=base is not None)):
        contents["chat_template"], contents["tool_template"] = templates
    # Gemma 4's tokenizer.json adds no BOS, and without one its output degenerates.
    is_spared = "<|turn>" not in definition and files.cannot_tell("config.json")
    if not is_spared and str(files.json("config.json").get("model_type")).startswith("gemma4"):
        contents["needs_bos"] = True
    contents["definition"] = definition
    return Tokenizer(**contents)


def _apply_adapter_tokens(
    table: TokenTable,
    config: TokenizerConfig,
    added: Mapping[int, Json],
    vocabulary: tuple[str, Mapping[str, int]] | None,
) -> None:
    """Puts an adapter's tokens into the base's table, or raises if their ids are unknown."""
    for index, entry in sorted(added.items()):
        table.rename(index, entry["content"])
        if not table.add(index, entry):
            raise ValueError(f"{entry['content']!r} cannot have the id {index} in the base's")
    if vocabulary:
        name, ids = vocabulary
        # Added tokens are left out, since a reserved piece is often renamed as one.
        ordinary = {x: index for x, index in table.ids.items() if x not in table.added}
        taken = {x["id"] for x in table.added.values()}
        if {x: index for x, index in ids.items() if index not in taken} != ordinary:
            raise ValueError(f"its {name} has other tokens than the base's")
    for token in config.special:
        # Nothing here pads, so that token's id does not matter.
        is_padding = [name for name, x in config.roles.items() if x == token] == ["pad_token"]
        if token not in table.ids and not is_padding:
            raise ValueError(f"no file gives the id of its token {token!r}, which the base lacks")
    table.mark_special(config.special)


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


def _configured_spaces(table: TokenTable, config: TokenizerConfig) -> Json:
    """Returns the changes that the config makes to the leading space of Llama's SentencePiece."""
    kind = config.values.get("tokenizer_class")
    is_llama = kind in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not (is_llama or (kind is None and config.values.get("legacy") is False)):
        return {}
    if "▁" not in repr([table.parts.get("normalizer"), table.parts.get("pre_tokenizer")]):
        return {}  # Some byte-level tokenizers name that class too.
    changes: Json = {}
    scheme = "always" if config.values.get("legacy") else "first"
    if config.values.get("add_prefix_space") is False:
        scheme = "never"
        changes["decoder"] = {"type": "Sequence", "decoders": definitions.sentencepiece_decoders()}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return changes | {"normalizer": None, "pre_tokenizer": metaspace}
