"""Tells a reply's answer from its reasoning as it grows, so that stops act on the answer alone."""

import collections
import string
from typing import NamedTuple

from jaxpaged.text.reply import ReplyParser


class Piece(NamedTuple):
    """Text that a token has added."""

    text: str
    may_stop: bool = True
    is_special: bool = False  # It is a special token that the text leaves out.


class ReasoningSplitter:
    """Returns pieces in order, each with whether it is part of the answer, once that is known.

    White space before and after reasoning belongs to the reasoning. It needs a ``parser`` of its
    own, since the one that makes the message sees only text that stop strings have let through.
    """

    def __init__(self, parser: ReplyParser, opener: str, may_open: bool) -> None:
        self._parser, self._opener = parser, opener
        parser.on_scanned = self._on_scanned
        self._waiting: collections.deque[Piece] = collections.deque()
        self._labelled: list[tuple[Piece, bool]] = []
        self._given = len(parser.pending)  # Characters of the prompt that are still to be scanned.
        self._follows_reasoning = parser.is_reasoning
        self._may_open = may_open and not parser.is_reasoning  # Only white space has come.
        self._spaces = 0  # Characters of white space before the reply's first word.

    def push(self, piece: Piece) -> list[tuple[Piece, bool]]:
        if piece.text:
            self._waiting.append(piece)
            self._parser.push(piece.text, piece.is_special)
            if self._is_ignored(piece):
                self._label(0, not self._parser.is_reasoning)
        return self._take()

    def close(self) -> list[tuple[Piece, bool]]:
        self._parser.close()
        self._label(0, not self._parser.is_reasoning)
        return self._take()

    def precedes_answer(self, text: str) -> bool:
        """Returns whether this text, if it came next, would be reasoning or set that off."""
        if self._parser.is_reasoning or (self._follows_reasoning and not text.strip()):
            return True
        begun = self._parser.pending + text
        return bool(self._parser.pending) and self._opener.startswith(begun[: len(self._opener)])

    def _on_scanned(self, text: str, is_reasoning: bool) -> None:
        text, self._given = text[self._given :], max(self._given - len(text), 0)
        if is_reasoning:
            self._follows_reasoning = True
            return self._label(len(text), is_answer=False)
        spaces = len(text) - len(text.lstrip(string.whitespace))
        if self._follows_reasoning:
            self._label(spaces, is_answer=False)
            text = text[spaces:]
        elif self._may_open and spaces == len(text):
            self._spaces += spaces
            return
        if text:
            self._follows_reasoning = False
            self._label(len(text), is_answer=True)

    def _label(self, length: int, is_answer: bool) -> None:
        """Labels the parser's next ``length`` characters, and the white space before them."""
        length, self._spaces, self._may_open = length + self._spaces, 0, False
        while self._waiting and (length > 0 or self._is_ignored(self._waiting[0])):
            piece = self._waiting.popleft()
            if not self._is_ignored(piece):
                if len(piece.text) > length and not piece.is_special:
                    self._waiting.appendleft(piece._replace(text=piece.text[length:]))
                    piece = piece._replace(text=piece.text[:length])
                length -= len(piece.text)
            self._labelled.append((piece, is_answer))
        self._given += max(-length, 0)  # The rest of a special token, which is never split.

    def _is_ignored(self, piece: Piece) -> bool:
        return piece.is_special and not self._parser.reads_special(piece.text)

    def _take(self) -> list[tuple[Piece, bool]]:
        pieces, self._labelled = self._labelled, []
        return pieces
