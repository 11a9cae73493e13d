"""Tells a reply's answer from its reasoning as it grows, so that stops act on the answer alone."""

import collections
import string
from typing import NamedTuple

from jaxpaged.text.reply import ReplyParser


class Piece(NamedTuple):
    """Text that a token has added."""

    text: str
    may_stop: bool = True
    is_special: bool = False


class ReasoningSplitter:
    """Gives pieces back in order, each with whether it is of the answer, once that is known.

    White space before and after reasoning belongs to the reasoning. The ``parser`` is its own,
    since the one that makes the message sees only text that stop strings have let through.
    """

    def __init__(self, parser: ReplyParser, opener: str, may_open: bool) -> None:
        self._parser, self._opener = parser, opener
        parser.on_scanned = self._on_scanned
        self._waiting: collections.deque[Piece] = collections.deque()
        self._sorted: list[tuple[Piece, bool]] = []
        self._given = len(parser.pending)  # Characters of the prompt that are still to be scanned.
        self._follows_reasoning = parser.is_reasoning
        self._may_open = may_open and not parser.is_reasoning  # Only white space has come.
        self._spaces = 0  # How much of it.

    def push(self, piece: Piece) -> list[tuple[Piece, bool]]:
        if piece.text:
            self._waiting.append(piece)
            self._parser.push(piece.text, piece.is_special)
            if self._is_unread(piece):
                self._decide(0, not self._parser.is_reasoning)
        return self._take()

    def close(self) -> list[tuple[Piece, bool]]:
        self._parser.close()
        self._decide(0, not self._parser.is_reasoning)
        return self._take()

    def precedes_answer(self, text: str) -> bool:
        """Whether this text, if it came next, would be of the reasoning or set it off."""
        if self._parser.is_reasoning or (self._follows_reasoning and not text.strip()):
            return True
        begun = self._parser.pending + text
        return bool(self._parser.pending) and self._opener.startswith(begun[: len(self._opener)])

    def _on_scanned(self, text: str, is_reasoning: bool) -> None:
        text, self._given = text[self._given :], max(self._given - len(text), 0)
        if is_reasoning:
            self._follows_reasoning = True
            return self._decide(len(text), is_answer=False)
        spaces = len(text) - len(text.lstrip(string.whitespace))
        if self._follows_reasoning:
            self._decide(spaces, is_answer=False)
            text = text[spaces:]
        elif self._may_open and spaces == len(text):
            self._spaces += spaces
            return
        if text:
            self._follows_reasoning = False
            self._decide(len(text), is_answer=True)

    def _decide(self, length: int, is_answer: bool) -> None:
        """For the next characters that the parser has read, and the white space before them."""
        length, self._spaces, self._may_open = length + self._spaces, 0, False
        while self._waiting and (length > 0 or self._is_unread(self._waiting[0])):
            piece = self._waiting.popleft()
            if not self._is_unread(piece):
                if len(piece.text) > length and not piece.is_special:
                    self._waiting.appendleft(piece._replace(text=piece.text[length:]))
                    piece = piece._replace(text=piece.text[:length])
                length -= len(piece.text)
            self._sorted.append((piece, is_answer))
        self._given += max(-length, 0)  # The rest of a special token, which is never split.

    def _is_unread(self, piece: Piece) -> bool:
        return piece.is_special and not self._parser.reads_special(piece.text)

    def _take(self) -> list[tuple[Piece, bool]]:
        pieces, self._sorted = self._sorted, []
        return pieces
