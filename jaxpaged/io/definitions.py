"""Parts of a tokenizer.json, for the formats that are converted into one."""

from collections.abc import Callable, Container, Iterable
from typing import Any

MAX_TOKEN_LENGTH = 1024  # characters; finding a token's merges takes the square of its length
MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")

Json = dict[str, Any]


def byte_level(use_regex: bool) -> Json:
    """Returns the byte-level step. With ``use_regex`` it first splits a text as GPT-2 does."""
    flags = {"add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}
    return {"type": "ByteLevel", **flags}


def split_by(*patterns: str) -> list[Json]:
    """Returns pre-tokenizers that cut a text into these patterns' matches, and then bytes."""
    pattern = {"Regex": "|".join(patterns)}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return [split, byte_level(use_regex=False)]


def replacing(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def sentencepiece_decoders() -> list[Json]:
    return [replacing("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]


def added_token(index: int, content: str, special: bool) -> Json:
    flags = dict.fromkeys(MATCHING_FLAGS, False)
    return {"id": index, "content": content, "special": special, **flags}


def merges_into(pieces: Iterable[str], vocabulary: Container[str]) -> list[tuple[str, str]]:
    """Returns every pair of tokens that joins into one of ``pieces``, in their order."""
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def wrapping(bos: str | None, eos: str | None, id_of: Callable[[str], int]) -> Json | None:
    """Returns the post-processor that puts ``bos`` before a text and ``eos`` after it."""
    ends = {x: {"id": x, "ids": [id_of(x)], "tokens": [x]} for x in (bos, eos) if x}
    if not ends:
        return None
    pieces = [("SpecialToken", bos), ("Sequence", "A"), ("SpecialToken", eos), ("Sequence", "B")]
    pair = [{kind: {"id": name, "type_id": 0}} for kind, name in pieces if name]
    return {"type": "TemplateProcessing", "single": pair[:-1], "pair": pair, "special_tokens": ends}
