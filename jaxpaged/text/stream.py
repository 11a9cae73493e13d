"""Decodes a reply a token at a time.

The library's ``DecodeStream`` cannot do this job. It has no flush, repeats a prompt that ends
inside a character, raises on invalid bytes under byte fallback, and takes quadratic time over
tokens that end no character.
"""

import itertools
import os
from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"  # what the bytes of an unfinished character decode to
_CHARACTER_BYTES = 4  # at most, in UTF-8
_LONGEST_WAIT = 32  # tokens that a stream holds while none of them ends a character


class TextStream:
    """Decodes a reply a token at a time, in whole characters. ``Tokenizer.stream`` makes one.

    The pieces from ``push`` and ``flush`` join to the text that the reply adds to its prompt. A
    token may finish an earlier one's character, or lose its space if it is decoded first. So each
    is decoded behind a few earlier ones, and the difference is returned.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        has_text: Callable[[int], bool],
        prompt_ids: Sequence[int],
    ) -> None:
        self._decode, self._has_text = decode, has_text
        self._ids: list[int] = []
        self._shown = ""  # the part of their text that is not new
        recent = itertools.islice(filter(self._has_text, reversed(prompt_ids)), _CHARACTER_BYTES)
        self._restart(list(recent)[::-1])

    def push(self, token_id: int) -> str:
        """Adds a token, and returns the text that it completes, which may be empty."""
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
        """Returns the text that was held back, with U+FFFD for an unfinished character."""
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
