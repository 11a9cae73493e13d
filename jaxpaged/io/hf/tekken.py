"""Mistral's tekken.json, written out as a tokenizer.json."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from jaxpaged import validate
from jaxpaged.io import definitions
from jaxpaged.models.settings import MAX_VOCAB, Settings

ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}

_MAX_SPECIAL_TOKENS = 2**16
# A file of these versions may list no special tokens, and then has the ones below.
_EARLY_VERSIONS = ("v1", "v2", "v3", "v7")
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_SPELLING = {byte: 0x100 + index for index, byte in enumerate(_UNPRINTABLE)}


def tekken_definition(contents: Mapping[str, Any]) -> str:
    """Returns the text of a tokenizer.json, or raises ``ValueError`` naming the key at fault."""
    s = Settings(contents)
    config = s.section("config")
    size = config.size("default_vocab_size", most=MAX_VOCAB)
    reserved = config.size("default_num_special_tokens", most=min(size, _MAX_SPECIAL_TOKENS))
    special = _special_tokens(s, reserved)
    # The file has more tokens than the model uses.
    encoded = _ranked(s, "vocab", "token_bytes")[: size - reserved]
    pieces = [base64.b64decode(x).decode("latin-1").translate(_SPELLING) for x in encoded]
    ids = {token: index for index, token in enumerate([*special, *pieces])}
    if len(ids) != size:
        raise ValueError(f"it has {len(ids)} different tokens, but default_vocab_size is {size}")
    if max(map(len, pieces), default=0) > definitions.MAX_TOKEN_LENGTH:
        raise ValueError(f"a token is longer than the limit, {definitions.MAX_TOKEN_LENGTH} bytes")
    if ROLES["bos_token"] not in special:
        raise ValueError(f"special_tokens lacks {ROLES['bos_token']}")
    split = definitions.split_by(config.get("pattern", None, validate.text))
    merges = definitions.merges_into(pieces, set(pieces))
    parts = {
        "version": "1.0",
        "added_tokens": [definitions.added_token(ids[x], x, special=True) for x in special],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": split},
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": True},
        "post_processor": definitions.wrapping(ROLES["bos_token"], None, ids.__getitem__),
        "decoder": definitions.byte_level(use_regex=True),
    }
    return json.dumps(parts, ensure_ascii=False)


def _special_tokens(s: Settings, count: int) -> list[str]:
    if s.has("special_tokens") or s.section("config").text("version") not in _EARLY_VERSIONS:
        named = _ranked(s, "special_tokens", "token_str")
    else:
        named = list(_EARLY_SPECIAL_TOKENS)
    if len(named) > count:
        raise ValueError(f"it has {len(named)} special tokens, but room for only {count}")
    return named + [f"<SPECIAL_{index}>" for index in range(len(named), count)]


def _ranked(s: Settings, key: str, field: str) -> list[str]:
    """Returns ``field`` of each entry in a list, whose ranks must count up from 0."""
    entries = s.get(key, None, validate.sequence)
    for rank, x in enumerate(entries):
        if not isinstance(x, dict) or x.get("rank") != rank or not isinstance(x.get(field), str):
            raise ValueError(f"entry {rank} of {key} must have the rank {rank} and a {field}")
    return [x[field] for x in entries]
