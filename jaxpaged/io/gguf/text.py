"""Reads a GGUF file's tokenizer, chat template, end tokens and sampling defaults."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from gguf import TokenType

from jaxpaged import validate
from jaxpaged.io import definitions
from jaxpaged.io.definitions import MAX_TOKEN_LENGTH, Json, byte_level, split_by
from jaxpaged.io.hf.generation import sampling_defaults, warn_unapplied
from jaxpaged.models.settings import Settings
from jaxpaged.models.text import TextAssets
from jaxpaged.text import harmony
from jaxpaged.text.tokenizer import Tokenizer

_SPACE = "▁"
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)

_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_REST = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_LLAMA3 = dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), split_by(_WORD, r"\p{N}{1,3}", _REST))
_QWEN2 = dict.fromkeys(("qwen2", "deepseek-r1-qwen"), split_by(_WORD, r"\p{N}", _REST))
PRE_TOKENIZERS = {
    **_LLAMA3,
    **_QWEN2,
    "gpt-2": [byte_level(use_regex=True)],
    "gpt-4o": split_by(
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _SPACES,
    ),
    "qwen35": split_by(
        _CONTRACTION,
        _LEAD + r"[\p{L}\p{M}]+",
        r"\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
        _SPACES,
    ),
    "smaug-bpe": _LLAMA3["llama3"],
    "smollm": [{"type": "Digits", "individual_digits": True}, byte_level(use_regex=True)],
    "tekken": split_by(
        f"{_LEAD}{_UPPER}*{_LOWER}+",
        f"{_LEAD}{_UPPER}+{_LOWER}*",
        r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _SPACES,
    ),
}
# These take a word that is a token whole, whatever the merges say, and start with a BOS.
_LIKE_LLAMA3 = {*_LLAMA3, "tekken"}
_WHOLE_WORDS = {*_LIKE_LLAMA3, "gpt-4o"}
_COMPOSED = {*_QWEN2, "qwen35"}  # These bring a text to Unicode's NFC.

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
_GLM_ENDS = ("<|user|>", "<|observation|>")  # GLM ends its turn by starting the next.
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
    if all(x in vocabulary.ids for x in (harmony.CHANNEL, *harmony.REPLY_ENDS)):
        candidates = [x for x in candidates if x != harmony.END] + [*harmony.REPLY_ENDS]
    if all(map(vocabulary.is_control, _GLM_ENDS)):
        candidates += _GLM_ENDS
    ends = {x: vocabulary.ids[x] for x in candidates if x and x in vocabulary.ids}
    template = Settings(metadata).text("tokenizer.chat_template")
    definition = vocabulary.definition(special={*ends, "<start_of_turn>"})
    for_tools = Settings(metadata).text("tokenizer.chat_template.tool_use")
    needs_bos = s.values["model"] == "gemma4"  # Early conversions say that it needs none.
    tokenizer = Tokenizer(definition, roles, template, for_tools, needs_bos)
    end_tokens = frozenset(ends.values())
    return TextAssets(tokenizer=tokenizer, end_tokens=end_tokens, sampling_defaults=defaults)


class Vocabulary:
    """The tokens under the keys ``tokenizer.ggml.*``. A bad key raises ``ValueError``."""

    def __init__(self, s: Settings) -> None:
        self._s = s
        self._kind = s.choice("model", ("gpt2", "llama", "gemma4"))
        self.tokens: list[str] = self._list("tokens", str)
        if max(map(len, self.tokens), default=0) > MAX_TOKEN_LENGTH:
            raise ValueError(f"a token is longer than the limit, {MAX_TOKEN_LENGTH} characters")
        s.default(token_type=[int(TokenType.NORMAL)] * len(self.tokens))
        self._types = self._list("token_type", int, len(self.tokens))
        self.ids: dict[str, int] = {}
        for index, token in enumerate(self.tokens):
            if self._types[index] != TokenType.UNUSED:  # padding, which has no text
                self.ids.setdefault(token, index)

    def named(self, role: str) -> str | None:
        """Returns the token that has a role, such as ``bos``."""
        key = f"{role}_token_id"
        if not self._s.has(key):
            return None
        return self.tokens[self._s.size(key, least=0, most=len(self.tokens) - 1)]

    def is_control(self, token: str) -> bool:
        return token in self.ids and self._types[self.ids[token]] == TokenType.CONTROL

    def definition(self, special: Collection[str]) -> str:
        """Returns a tokenizer.json. It marks ``special`` so, as some converters do not."""
        parts = self._byte_level() if self._kind == "gpt2" else self._sentencepiece()
        parts["model"] |= {"type": "BPE", "vocab": self.ids}
        added = [
            definitions.added_token(
                index, token, token in special or self._types[index] != TokenType.USER_DEFINED
            )
            for token, index in self.ids.items()
            if token in special or self._types[index] in _ADDED
        ]
        parts |= {"version": "1.0", "added_tokens": added, "post_processor": self._ends()}
        return json.dumps(parts, ensure_ascii=False)

    def _byte_level(self) -> Json:
        name = self._s.choice("pre", PRE_TOKENIZERS)
        return {
            "normalizer": {"type": "NFC"} if name in _COMPOSED else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": PRE_TOKENIZERS[name]},
            "model": {"merges": self._listed_merges(), "ignore_merges": name in _WHOLE_WORDS},
            "decoder": byte_level(use_regex=True),
        }

    def _sentencepiece(self) -> Json:
        if self._s.flag("remove_extra_whitespaces") or self._s.has("precompiled_charsmap"):
            raise ValueError("remove_extra_whitespaces and precompiled_charsmap are unsupported")
        normalizers = [definitions.replacing(" ", _SPACE)]
        decoders = definitions.sentencepiece_decoders()
        if self._s.flag("add_space_prefix", self._kind == "llama"):
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "model": {
                "merges": self._scored_merges() if self._kind == "llama" else self._listed_merges(),
                "byte_fallback": True,
                "unk_token": self.named("unknown"),
                "fuse_unk": True,
            },
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _listed_merges(self) -> list[list[str]]:
        return [merge.split(" ") for merge in self._list("merges", str)]

    def _scored_merges(self) -> list[tuple[str, str]]:
        """Returns merges in SentencePiece's order, with the best piece's first."""
        scores = self._list("scores", float, len(self.tokens))
        pieces = {x: scores[i] for x, i in self.ids.items() if self._types[i] == TokenType.NORMAL}
        best_first = sorted(pieces, key=pieces.__getitem__, reverse=True)
        return definitions.merges_into(best_first, self.ids)

    def _ends(self) -> Json | None:
        """Returns the post-processor that puts a BOS before a text, or an EOS after it."""
        usually = self._kind != "gpt2" or self._s.values["pre"] in _LIKE_LLAMA3
        bos = self.named("bos") if self._s.flag("add_bos_token", usually) else None
        eos = self.named("eos") if self._s.flag("add_eos_token") else None
        return definitions.wrapping(bos, eos, self.tokens.index)

    def _list(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        values = self._s.get(key, None, validate.sequence, length)
        if values:  # The values of a GGUF array have one type, so the first speaks for all.
            first = self._s.changed({key: values[:1]})
            first.each(key, validate.instance, kind, f"of type {kind.__name__}")
        return values
