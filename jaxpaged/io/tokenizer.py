"""Text to ids and back."""

import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers

MAX_TEXT_LENGTH = 2**24  # characters, which is several times the longest context of any model here
_REPLACEMENT = "\ufffd"  # what the bytes of an unfinished character decode to
_CHARACTER_BYTES = 4  # at most, in UTF-8
_LONGEST_WAIT = 32  # tokens that a stream holds while none of them ends a character
_NO_PREFIX = {"prepend": "", "prepend_scheme": "never", "add_prefix_space": False}


class Tokenizer:
    """Immutable, and equal to any other that was built from the same contents.

    ``definition`` is the text of a tokenizer.json. ``special_tokens`` has names such as
    ``bos_token``, which are also the chat template's variables.
    """

    def __init__(
        self,
        definition: str,
        special_tokens: Mapping[str, str] | None = None,
        chat_template: str | None = None,
    ) -> None:
        self.definition = definition
        self.special_tokens = dict(special_tokens or {})
        self.chat_template = chat_template
        extras = repr((sorted(self.special_tokens.items()), chat_template))
        self._digest = hashlib.sha256((definition + extras).encode()).digest()
        self._backend, added = _compile(definition)
        self._special_ids = frozenset(index for index, token in added.items() if token.special)
        self.bos_token_id = self._special_id("bos_token")
        self.eos_token_id = self._special_id("eos_token")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Tokenizer({self._digest.hex()[:12]})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.definition, self.special_tokens, self.chat_template)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """With ``add_special_tokens``, a text that starts with a BOS does not get a second."""
        ids = _encode(self._backend, text, add_special_tokens)
        doubled = add_special_tokens and ids[:2] == [self.bos_token_id] * 2
        return ids[1:] if doubled else ids

    def encode_continuation(self, text: str) -> list[int]:
        """Text that follows other text, so it gets no BOS and no space in front."""
        return _encode(self._continuing, text, add_special_tokens=False)

    @functools.cached_property
    def _continuing(self) -> Any:
        definition = json.loads(self.definition)
        parts = {x: _unprefixed(definition.get(x)) for x in ("normalizer", "pre_tokenizer")}
        if all(part == definition.get(name) for name, part in parts.items()):
            return self._backend
        return _compile(json.dumps(definition | parts))[0]

    def decode(self, ids: Iterable[int]) -> str:
        """Leaves out the tokens that have no text."""
        return self._backend.decode([int(index) for index in ids if self.has_text(index)])

    def has_text(self, token_id: int) -> bool:
        """Special tokens have none, nor have the ids that only pad a model's vocabulary."""
        index = int(token_id)
        if not 0 <= index < 2**32:
            raise ValueError(f"{index} is not a token id: ids count from 0")
        return index not in self._special_ids and self._backend.id_to_token(index) is not None

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """A conversation, up to where the assistant's next reply starts."""
        from jaxpaged.io.chat import render_chat  # jinja2 is slow to import

        if self.chat_template is None:
            raise ValueError(
                "this model has no chat template: give it plain text (generate, or --raw), "
                "or use an instruction-tuned model"
            )
        text = render_chat(self.chat_template, messages, self.special_tokens)
        return self.encode(text, add_special_tokens=False)

    def stream(self, prompt_ids: Sequence[int] = ()) -> "TextStream":
        """Decodes what follows ``prompt_ids``, a token at a time."""
        return TextStream(self, prompt_ids)

    def _special_id(self, name: str) -> int | None:
        token = self.special_tokens.get(name)
        return None if token is None else self._backend.token_to_id(token)


class TextStream:
    """Incremental text. The pieces join to what decoding everything adds to the prompt's text.

    A token's text depends on those before it: it may finish their character, and the first of
    all may lose its space. So each is decoded behind a few earlier ones, and the difference shown.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> None:
        self._decode, self._has_text = tokenizer.decode, tokenizer.has_text
        self._ids: list[int] = []
        self._shown = ""  # the part of their text that is not new
        recent = itertools.islice(filter(self._has_text, reversed(prompt_ids)), _CHARACTER_BYTES)
        self._restart(list(recent)[::-1])

    def push(self, token_id: int) -> str:
        """The text that this token completes, which may be none."""
        if not self._has_text(token_id):
            return ""
        self._ids.append(token_id)
        text = self._decode(self._ids)
        if not text.endswith(_REPLACEMENT):
            return self._show(text)
        if len(self._ids) < _LONGEST_WAIT:
            return ""
        # Only the last character can still change, and a push must not get slower and slower.
        piece = self._show(text[:-1])
        self._shown = self._shown[:-1]
        return piece

    def flush(self) -> str:
        """What was held back: replacement characters, if the last character is unfinished."""
        return self._show(self._decode(self._ids))

    def _show(self, text: str) -> str:
        same = os.path.commonprefix([self._shown, text])  # noqa: RUF071  (not paths)
        self._restart(self._ids)
        return text.removeprefix(same)

    def _restart(self, ids: list[int]) -> None:
        """Keeps the fewest last ids that are whole characters, or else enough to finish one."""
        for count in range(1, _CHARACTER_BYTES + 1):
            self._ids = ids[-count:]
            self._shown = self._decode(self._ids)
            if _REPLACEMENT not in self._shown:
                return


def _encode(backend: Any, text: str, add_special_tokens: bool) -> list[int]:
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, not {type(text).__name__}")
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"the text is over the limit of {MAX_TEXT_LENGTH:,} characters: split it")
    text.encode()  # A lone surrogate raises a ValueError here, which names its position.
    return list(map(int, backend.encode(text, add_special_tokens=add_special_tokens).ids))


def _unprefixed(part: Any) -> Any:
    """A normalizer or pre-tokenizer that puts no space before a text."""
    if isinstance(part, list):
        return [_unprefixed(x) for x in part]
    if isinstance(part, dict):
        return {name: _NO_PREFIX.get(name, _unprefixed(x)) for name, x in part.items()}
    return part


def _compile(definition: str) -> tuple[Any, Mapping[int, Any]]:
    """The library's tokenizer, neither truncating nor padding, and its added tokens by id."""
    try:
        backend: Any = tokenizers.Tokenizer.from_str(definition)
        if hasattr(backend, "compile"):  # since tokenizers 1.0
            backend.truncation = backend.padding = None
            backend = backend.compile()
            return backend, backend.added_tokens
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"not a tokenizer definition: {error}") from error
    backend.no_truncation()
    backend.no_padding()
    return backend, backend.get_added_tokens_decoder()
