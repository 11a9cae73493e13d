"""Text to ids and back."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers

_REPLACEMENT = "\ufffd"  # what the bytes of an unfinished character decode to
_CHARACTER_BYTES = 4  # at most, in UTF-8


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
        self._backend = _compile(definition)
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
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}")
        text.encode()  # A lone surrogate raises a ValueError here, which names its position.
        encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        ids = list(map(int, encoding.ids))
        doubled = add_special_tokens and ids[:2] == [self.bos_token_id] * 2
        return ids[1:] if doubled else ids

    def decode(self, ids: Iterable[int]) -> str:
        """Leaves out special tokens."""
        return self._backend.decode(list(map(int, ids)), skip_special_tokens=True)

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
    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._ids = list(prompt_ids[-4:])
        self._shown = len(self._decode(self._ids))

    def push(self, token_id: int) -> str:
        self._ids.append(token_id)
        return "" if self._decode(self._ids).endswith(_REPLACEMENT) else self.flush()

    def flush(self) -> str:
        piece = self._decode(self._ids)[self._shown :]
        self._shown += len(piece)
        return piece


def _compile(definition: str) -> Any:
    try:
        backend: Any = tokenizers.Tokenizer.from_str(definition)
        if hasattr(backend, "compile"):  # since tokenizers 1.0
            backend.truncation = backend.padding = None
            return backend.compile()
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"not a tokenizer definition: {error}") from error
    backend.no_truncation()
    backend.no_padding()
    return backend
