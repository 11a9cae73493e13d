"""A constraint on the answer alone, before which a reply may reason freely.

Reasoning opens only where that is the model's likeliest token. Merely allowing the marker would
send a model there whenever the grammar forbids what it wants to say.
"""

import enum
import functools
from collections.abc import Collection, Sequence
from typing import Annotated, NamedTuple

import numpy as np

from jaxpaged.sampling.grammar import Grammar, Matcher, Vocabulary

_LONGEST_GAP = 8  # Bytes of white space between reasoning and the answer.

Ids = Annotated[np.ndarray, "ids"]


class Reasoning(NamedTuple):
    opener: str
    closer: str
    written: str | None = None  # What the prompt holds of it, if the prompt has opened it.
    passing: frozenset[int] = frozenset()  # End tokens that are plain text in it.


class _Stage(enum.Enum):
    START = enum.auto()  # The text so far may grow into the opener.
    REASONING = enum.auto()
    GAP = enum.auto()
    ANSWER = enum.auto()


class ReasoningMatcher(Matcher):
    """Markers are matched as bytes, however they are split. An answer starts with a new token."""

    def __init__(self, grammar: Grammar, end_tokens: Collection[int], reasoning: Reasoning) -> None:
        super().__init__(grammar, end_tokens)
        self._vocabulary, self._passing = grammar.vocabulary, reasoning.passing
        self._opener, self._closer = reasoning.opener.encode(), reasoning.closer.encode()
        ends = {*self._vocabulary.never_text, *end_tokens} - reasoning.passing
        self._banned = [token for token in ends if token < self._vocabulary.size]
        self._enter(_Stage.START)
        if reasoning.written is not None:
            self._enter(_Stage.REASONING)
            self._text = _begun(reasoning.written.encode(), self._closer)

    def consume(self, token: int) -> None:
        if self._stage is _Stage.START:
            self._start(token)
        elif self._stage is _Stage.REASONING:
            self._reason(self._vocabulary.pieces[token])
        elif self._stage is _Stage.GAP and self._is_gap(token):
            self._text += self._vocabulary.pieces[token]
        else:
            self._enter(_Stage.ANSWER)
            super().consume(token)

    def passes(self, token: int) -> bool:
        if token not in self._passing or self.in_answer:
            return False
        if self._stage is _Stage.START:
            return self._opens(token)
        return self._stage is _Stage.REASONING or self._is_gap(token)

    def adjust(self, words: Annotated[np.ndarray, "words"], likeliest: int | None) -> None:
        if self._stage is _Stage.REASONING:
            words[:] = 2**32 - 1
            _forbid(words, self._banned)
            _forbid(words, _past_closer(self._vocabulary, self._text, self._closer))
        elif self._stage is _Stage.GAP:
            spaces = _white_space(self._vocabulary, _LONGEST_GAP - len(self._text))
            _allow(words, np.setdiff1d(spaces, self._banned))
        elif not self.follows_grammar:  # The opener has begun, and can only be finished.
            rest = self._opener.removeprefix(self._text.lstrip())
            _allow(words, np.setdiff1d(_spelling(self._vocabulary, rest), self._banned))
        elif likeliest is not None and likeliest not in self._banned and self._opens(likeliest):
            _allow(words, [likeliest])

    def _enter(self, stage: _Stage) -> None:
        self._stage, self._text = stage, b""
        self.in_answer, self.wants_likeliest = stage is _Stage.ANSWER, stage is _Stage.START
        self.follows_grammar = stage is not _Stage.REASONING

    def _opens(self, token: int) -> bool:
        text = (self._text + self._vocabulary.pieces[token]).lstrip()
        return bool(text) and _agree(text, self._opener)

    def _start(self, token: int) -> None:
        """``[`` may start an array or a marker, so the grammar follows for as long as it can."""
        self._text += self._vocabulary.pieces[token]
        fits = self.follows_grammar and self.state.try_consume_tokens([token]) == 1
        text = self._text.lstrip()
        if (fits and self.complete) or not _agree(text, self._opener):
            self._enter(_Stage.ANSWER)
        elif text.startswith(self._opener):
            self.state = self.grammar.start.deep_copy()
            self._enter(_Stage.REASONING)
            self._reason(text.removeprefix(self._opener))
        else:
            self.follows_grammar = self.wants_likeliest = fits

    def _reason(self, piece: bytes) -> None:
        text = self._text + piece
        if self._closer in text:
            self._enter(_Stage.GAP)
        else:
            self._text = _begun(text, self._closer)

    def _is_gap(self, token: int) -> bool:
        """Line breaks are. Other white space is the answer's if the grammar can start with it."""
        piece = self._vocabulary.pieces[token]
        if not piece.isspace() or len(self._text + piece) > _LONGEST_GAP:
            return False
        return not piece.strip(b"\n") or not self.state.validate_tokens([token])


def _agree(one: bytes, other: bytes) -> bool:
    return one.startswith(other) or other.startswith(one)


def _begun(text: bytes, marker: bytes) -> bytes:
    """The longest start of the marker with which the text ends."""
    starts = (marker[:length] for length in reversed(range(len(marker))))
    return next(start for start in starts if text.endswith(start))


@functools.lru_cache(maxsize=64)
def _past_closer(vocabulary: Vocabulary, begun: bytes, closer: bytes) -> Ids:
    """The tokens that would close the reasoning and go on into the answer, unchecked."""
    rests = ((begun + piece).partition(closer)[2] for piece in vocabulary.pieces)
    return np.flatnonzero([bool(rest.strip()) for rest in rests])


@functools.lru_cache(maxsize=64)
def _spelling(vocabulary: Vocabulary, text: bytes) -> Ids:
    return np.flatnonzero([bool(piece) and _agree(piece, text) for piece in vocabulary.pieces])


@functools.lru_cache(maxsize=64)
def _white_space(vocabulary: Vocabulary, longest: int) -> Ids:
    return np.flatnonzero([x.isspace() and len(x) <= longest for x in vocabulary.pieces])


def _bits(tokens: Sequence[int] | Ids) -> tuple[Ids, Ids]:
    ids = np.asarray(tokens, np.uint32)
    return ids // 32, np.uint32(1) << ids % 32


def _allow(words: np.ndarray, tokens: Sequence[int] | Ids) -> None:
    np.bitwise_or.at(words, *_bits(tokens))


def _forbid(words: np.ndarray, tokens: Sequence[int] | Ids) -> None:
    index, bits = _bits(tokens)
    np.bitwise_and.at(words, index, ~bits)
