"""Turns text and conversations into token ids, and ids back into text."""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tokenizers

from jaxpaged.errors import TooLong
from jaxpaged.text import harmony
from jaxpaged.text.formats import choose_format
from jaxpaged.text.messages import ChatOptions, Messages, Tools
from jaxpaged.text.stream import TextStream
from jaxpaged.validate import MAX_TEXT_LENGTH

if TYPE_CHECKING:
    from jaxpaged.text.chat import Chat, ChatRenderer

_PIECE = 2**15  # characters that are counted at a time
_SEAM = 2**10  # characters on each side of a cut, which is more than any token has
_GEMMA4_TOKEN = "<|turn>"
_NO_PREFIX = {"prepend": "", "prepend_scheme": "never", "add_prefix_space": False}
# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 0x100)
}


class Tokenizer:
    """A model's tokenizer with its chat template, as ``llm.tokenizer`` gives it.

    It is immutable, and equal to any other that was built from the same contents.

    Args:
        definition: The text of a tokenizer.json.
        special_tokens: Tokens by role, such as ``bos_token``. The chat template gets them too.
        chat_template: Jinja source, as in transformers.
        tool_template: Replaces ``chat_template`` when there are tools.
        needs_bos: Starts every prompt with a BOS, whatever the definition and the template do.
    """

    def __init__(
        self,
        definition: str,
        special_tokens: Mapping[str, str] | None = None,
        chat_template: str | None = None,
        tool_template: str | None = None,
        needs_bos: bool = False,
    ) -> None:
        self.definition = definition
        self.special_tokens = dict(special_tokens or {})
        self.chat_template, self._tool_template = chat_template, tool_template
        self._backend, added = _compile(definition)
        self._needs_bos = needs_bos or self._is_token(_GEMMA4_TOKEN)
        templates = chat_template, tool_template
        extras = repr((sorted(self.special_tokens.items()), templates, self._needs_bos))
        self._digest = hashlib.sha256((definition + extras).encode()).digest()
        self._added_ids = frozenset(added)
        self._special_ids = frozenset(index for index, token in added.items() if token.special)
        ends = map(self.special_tokens.get, ("bos_token", "eos_token"))
        self.bos_token_id, self.eos_token_id = (
            None if x is None else self._backend.token_to_id(x) for x in ends
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Tokenizer({self._digest.hex()[:12]})"

    def __reduce__(self) -> tuple[Any, ...]:
        templates = self.chat_template, self._tool_template
        return Tokenizer, (self.definition, self.special_tokens, *templates, self._needs_bos)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns a text's ids, and neither truncates nor pads them.

        ``add_special_tokens`` adds what the model expects around a prompt, but never a second BOS.
        """
        ids = _encode(self._backend, text, add_special_tokens)
        if not add_special_tokens:
            return ids
        ids = self._with_bos(ids)
        return ids[1:] if ids[:2] == [self.bos_token_id] * 2 else ids

    def encode_continuation(self, text: str) -> list[int]:
        """Returns the ids of text that follows other text, with no BOS and no space in front."""
        return _encode(self._continuing, text, add_special_tokens=False)

    @functools.cached_property
    def _continuing(self) -> Any:
        definition = json.loads(self.definition)
        parts = {x: _unprefixed(definition.get(x)) for x in ("normalizer", "pre_tokenizer")}
        if all(part == definition.get(name) for name, part in parts.items()):
            return self._backend
        return _compile(json.dumps(definition | parts))[0]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """Returns the text of ids. Those that only pad a model's vocabulary have none."""
        is_shown = self.has_text if skip_special_tokens else self._is_known
        shown = [int(index) for index in ids if is_shown(index)]
        return self._backend.decode(shown, skip_special_tokens=skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """Returns the bytes that a token adds within a text, which may be part of a character."""
        once, twice = (self.decode([token_id] * n, skip_special_tokens=False) for n in (1, 2))
        if "\ufffd" in once:
            piece = self._backend.id_to_token(int(token_id))
            if fallback := re.fullmatch("<0x([0-9A-Fa-f]{2})>", piece):
                return bytes.fromhex(fallback[1])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return twice.removeprefix(once).encode()  # The first of a text may lose its space.

    def has_text(self, token_id: int) -> bool:
        """Returns False for special tokens, and for ids that only pad a model's vocabulary."""
        return self._is_known(token_id) and int(token_id) not in self._special_ids

    def encode_chat(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Renders a conversation up to the start of the assistant's reply, and returns its ids.

        Args:
            messages: Dicts in OpenAI's form, such as ``{"role": "user", "content": "Hello"}``.
            tools: Function schemas in OpenAI's form.
            chat_template_kwargs: Variables for the template, such as ``enable_thinking``.
            continue_final_message: Goes on from the last message's text, and opens no new turn.

        Raises:
            ValueError: There is no template, or it fails on a message or would leave one out.
        """
        options = ChatOptions.of(tools, chat_template_kwargs, continue_final_message)
        return encode_rendered(self, render(self, messages, options).text)

    def stream(
        self, prompt_ids: Sequence[int] = (), skip_special_tokens: bool = True
    ) -> TextStream:
        """Returns a ``TextStream``, which decodes what follows ``prompt_ids`` token by token."""
        decode = functools.partial(self.decode, skip_special_tokens=skip_special_tokens)
        is_shown = self.has_text if skip_special_tokens else self._is_known
        return TextStream(decode, is_shown, prompt_ids)

    def _is_known(self, token_id: int) -> bool:
        index = int(token_id)
        if not 0 <= index < 2**32:
            raise ValueError(f"{index} is not a token id: ids count from 0")
        return self._backend.id_to_token(index) is not None

    def _is_token(self, text: str) -> bool:
        return self._backend.token_to_id(text) is not None

    def _with_bos(self, ids: list[int]) -> list[int]:
        if not self._needs_bos or self.bos_token_id is None:
            return ids
        return [self.bos_token_id, *itertools.dropwhile(self.bos_token_id.__eq__, ids)]


# These are functions because they are internal, and a tokenizer's methods are public.


def contents_of(tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the keywords that rebuild it, less ``tool_template`` and ``needs_bos`` if unset."""
    names = ("definition", "special_tokens", "chat_template")
    optional = {"tool_template": tokenizer._tool_template, "needs_bos": tokenizer._needs_bos}
    return {x: getattr(tokenizer, x) for x in names} | {k: x for k, x in optional.items() if x}


def ordinary_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """Returns its tokens by id, less the added ones, which related models name differently."""
    vocabulary = tokenizer._backend.get_vocab()
    return {index: x for x, index in vocabulary.items() if index not in tokenizer._added_ids}


def render(
    tokenizer: Tokenizer,
    messages: Messages,
    options: ChatOptions,
    check_length: Callable[[str], None] | None = None,
) -> "Chat":
    return _renderer(tokenizer, options).render(messages, check_length)


def read_rendered(tokenizer: Tokenizer, text: str, options: ChatOptions) -> "Chat":
    return _renderer(tokenizer, options).read(text)


def _renderer(tokenizer: Tokenizer, options: ChatOptions) -> "ChatRenderer":
    from jaxpaged.text.chat import ChatRenderer  # jinja2 is slow to import

    template = (tokenizer._tool_template if options.tools else None) or tokenizer.chat_template
    if template is None:
        raise ValueError(
            "this model has no chat template: give it plain text (generate, or --raw), "
            "or use an instruction-tuned model"
        )
    form = choose_format(template, tokenizer._is_token)
    return ChatRenderer(template, tokenizer.special_tokens, options, form)


def is_special(tokenizer: Tokenizer, text: str) -> bool:
    return tokenizer._backend.token_to_id(text) in tokenizer._special_ids


def harmony_ends(tokenizer: Tokenizer) -> set[int]:
    """Returns the ids that end a harmony reply, or none if the vocabulary is not harmony's."""
    if not all(map(tokenizer._is_token, (harmony.CHANNEL, *harmony.REPLY_ENDS))):
        return set()
    return {tokenizer._backend.token_to_id(x) for x in harmony.REPLY_ENDS}


def encode_rendered(tokenizer: Tokenizer, text: str) -> list[int]:
    """Returns the ids of a template's text, which spells out its own special tokens."""
    return tokenizer._with_bos(tokenizer.encode(text, add_special_tokens=False))


def count_past(tokenizer: Tokenizer, text: str, limit: int) -> int | None:
    """Returns a lower bound on a long text's tokens, if its start shows one above ``limit``.

    It counts piece by piece, and takes off what each cut adds. A cut can also shift the tokens
    after it, so a sixteenth of the count is not trusted.
    """

    def count(start: int, end: int) -> int:
        return len(tokenizer.encode(text[start:end], add_special_tokens=False))

    if not max(limit, 2 * _PIECE) < len(text) <= MAX_TEXT_LENGTH:
        return None  # Encoding it, or refusing to, is quick.
    text.encode()  # So that an error names a position in the whole text.
    total = 0
    for cut in range(_PIECE, len(text), _PIECE):
        before, after = cut - _SEAM, cut + _SEAM
        added = count(before, cut) + count(cut, after) - count(before, after)
        total += count(cut - _PIECE, cut) - max(added, 0) - 1
        if (least := total * 15 // 16) > max(limit, 0):
            return least
    return None


def _encode(backend: Any, text: str, add_special_tokens: bool) -> list[int]:
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, not {type(text).__name__}")
    if len(text) > MAX_TEXT_LENGTH:
        raise TooLong(f"the text is over the limit of {MAX_TEXT_LENGTH:,} characters: split it")
    text.encode()  # A lone surrogate raises a ValueError here, which names its position.
    return list(map(int, backend.encode(text, add_special_tokens=add_special_tokens).ids))


def _unprefixed(part: Any) -> Any:
    """Returns a copy of a normalizer or pre-tokenizer that puts no space before a text."""
    if isinstance(part, list):
        return [_unprefixed(x) for x in part]
    if isinstance(part, dict):
        return {name: _NO_PREFIX.get(name, _unprefixed(x)) for name, x in part.items()}
    return part


def _compile(definition: str) -> tuple[Any, Mapping[int, Any]]:
    """Returns the library's tokenizer, neither truncating nor padding, and its added tokens."""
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
