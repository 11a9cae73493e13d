"""Constrains only the answer of a chat reply, which may reason first, or call tools instead.

Either opens only where its marker is the model's likeliest token. Merely allowing the marker would
send a model there whenever the grammar forbids what it wants to say.
"""

import enum
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Annotated, NamedTuple

import numpy as np

from jaxpaged.sampling.grammar import Grammar, Matcher, Vocabulary

_LONGEST_GAP = 8  # Bytes of white space between reasoning and the answer.

Ids = Annotated[np.ndarray, "ids"]


class ChatMarkers(NamedTuple):
    """What a constrained reply may have besides its answer: reasoning, and tool calls."""

    ignored_ends: frozenset[int]  # End tokens that are plain text in reasoning and calls.
    opener: bytes = b""  # It starts reasoning. It is empty if the reply may not reason.
    closer: bytes = b""
    written: bytes | None = None  # What the prompt holds of the reasoning, if it has opened that.
    call_openers: tuple[bytes, ...] = ()
    closing_call: bytes = b""  # A call's opener that also ends the reasoning.
    answer_first: frozenset[bytes] = frozenset()  # Openers that start the answer, if it can.
    # Makes a reader, which takes each token's bytes and says whether the reply has a whole call.
    new_reader: Callable[[], Callable[[bytes], bool]] | None = None
    # In a format with headers, one of these, or an opener, must start each part of the reply.
    answer_headers: tuple[bytes, ...] = ()
    after_closer: bytes = b""  # It comes between the reasoning and the next header.
    not_in_reasoning: tuple[bytes, ...] = ()  # Tokens that would end the reasoning unclosed.


class _Stage(enum.Enum):
    START = enum.auto()  # The text so far may grow into an opener.
    REASONING = enum.auto()
    GAP = enum.auto()  # The white space after reasoning.
    HEADER = enum.auto()  # In a format with headers, it takes the place of START and of GAP.
    AFTER_HEADER = enum.auto()  # The next token starts the answer.
    ANSWER = enum.auto()
    CALLS = enum.auto()


_UNCONSTRAINED = (_Stage.REASONING, _Stage.HEADER, _Stage.CALLS)  # By the grammar.


class ChatMatcher(Matcher):
    """A matcher that finds markers however tokens split them. An answer starts a new token."""

    def __init__(self, grammar: Grammar, end_tokens: Collection[int], markers: ChatMarkers) -> None:
        super().__init__(grammar, end_tokens)
        self._vocabulary, self._markers = grammar.vocabulary, markers
        ends = {*self._vocabulary.never_text, *end_tokens} - markers.ignored_ends
        self._banned = [token for token in ends if token < self._vocabulary.size]
        self._read = markers.new_reader() if markers.new_reader else None
        self._has_call = self._has_reasoned = False
        self._wants_opener = False  # At each token so far, the likeliest led to an opener.
        self._enter(_Stage.HEADER if markers.answer_headers else _Stage.START)
        if markers.written is not None:
            self._enter(_Stage.REASONING)
            self._text = _begun(markers.written, markers.closer)

    def consume(self, token: int) -> None:
        piece = self._vocabulary.pieces[token]
        if self._stage is _Stage.ANSWER:
            return super().consume(token)
        if self._read and not self._has_call:
            self._has_call = self._read(piece)
        if self._stage is _Stage.REASONING:
            self._reason(piece)
        elif self._stage is _Stage.HEADER:
            self._read_header(piece)
        elif self._stage is _Stage.AFTER_HEADER:
            self._enter(_Stage.ANSWER)
            super().consume(token)
        elif self._stage is _Stage.GAP and self._is_gap(token):
            self._gap += len(piece)
        elif self._stage is not _Stage.CALLS:
            self._start(token)

    def ignores_end(self, token: int) -> bool:
        if token not in self._markers.ignored_ends or self.in_answer or self._has_call:
            return False
        if self._stage in _UNCONSTRAINED:
            return True
        return self._opens(token) or (self._stage is _Stage.GAP and self._is_gap(token))

    def adjust(self, words: np.ndarray, likeliest: int | None) -> None:
        if self._stage in (_Stage.REASONING, _Stage.CALLS):
            words[:] = 2**32 - 1
            if not self._has_call:  # Or the reply could end with neither a call nor an answer.
                _forbid(words, self._banned)
            if self._stage is _Stage.REASONING:
                closer = self._markers.closer
                _forbid(words, _past_closer(self._vocabulary, _begun(self._text, closer), closer))
                _forbid(words, _tokens_of(self._vocabulary, self._markers.not_in_reasoning))
            return
        if self._stage is _Stage.HEADER:
            return _allow(words, np.setdiff1d(self._header_tokens(likeliest), self._banned))
        if self._stage is _Stage.GAP:
            spaces = _white_space(self._vocabulary, _LONGEST_GAP - self._gap)
            _allow(words, np.setdiff1d(spaces, self._banned))
        text = self._text.lstrip()
        wanted = [] if likeliest is None or not self._opens(likeliest) else [likeliest]
        self._wants_opener = bool(wanted) and (self._wants_opener or not text)
        if self._wants_opener or (wanted and not self.follows_grammar):
            _allow(words, wanted)
        elif not self.follows_grammar:  # An opener has begun, and can only be finished.
            rests = tuple(opener.removeprefix(text) for opener in self._candidates)
            _allow(words, np.setdiff1d(_spelling(self._vocabulary, rests), self._banned))

    def _enter(self, stage: _Stage) -> None:
        self._stage, self._text, self._gap = stage, b"", 0
        self._has_reasoned |= stage is _Stage.REASONING
        self._candidates: list[bytes] = []  # The openers that the text may grow into.
        if stage in (_Stage.START, _Stage.GAP):
            self._candidates += self._markers.call_openers
        if self._markers.opener and stage is _Stage.START:
            self._candidates.append(self._markers.opener)
        self.in_answer = stage is _Stage.ANSWER
        self.wants_likeliest = bool(self._candidates) or stage is _Stage.HEADER
        self.follows_grammar = stage not in _UNCONSTRAINED
        if not self.follows_grammar:
            self.state = self.grammar.start.deep_copy()

    def _opens(self, token: int) -> bool:
        piece = self._vocabulary.pieces[token]
        text = (self._text + piece).lstrip()
        is_usable = bool(piece and text) and token not in self._banned
        return is_usable and any(_agree(text, opener) for opener in self._candidates)

    def _start(self, token: int) -> None:
        """Takes a token that may start the answer or a marker, as ``[`` may, and follows both."""
        self._stage = _Stage.START
        self._text += self._vocabulary.pieces[token]
        fits = self.follows_grammar and self.state.try_consume_tokens([token]) == 1
        text = self._text.lstrip()
        # After reasoning, white space that was no gap is the answer's.
        is_answer = fits and self._has_reasoned and text != self._text
        self._candidates = [x for x in self._candidates if _agree(text, x) and not is_answer]
        opener = next(filter(text.startswith, self._candidates), None)
        if opener == self._markers.opener:
            self._enter(_Stage.REASONING)
            self._reason(text.removeprefix(self._markers.opener))
        elif opener and not (fits and opener in self._markers.answer_first):
            self._enter(_Stage.CALLS)
        elif opener or not self._candidates or (fits and self.complete):
            self._enter(_Stage.ANSWER)
        else:
            self.follows_grammar = fits

    def _headers(self) -> dict[bytes, _Stage]:
        """Returns what is left of each header that the text may grow into, and where it leads."""
        markers = self._markers
        headers = dict.fromkeys(markers.answer_headers, _Stage.AFTER_HEADER)
        headers |= dict.fromkeys(markers.call_openers, _Stage.CALLS)
        if self._has_reasoned:
            headers = {markers.after_closer + x: stage for x, stage in headers.items()}
        else:
            headers[markers.opener] = _Stage.REASONING
        return {x[len(self._text) :]: to for x, to in headers.items() if x.startswith(self._text)}

    def _header_tokens(self, likeliest: int | None) -> list[int]:
        """Returns the tokens towards the answer, or else towards any header, and the likeliest."""
        rests = self._headers()
        usual = [x for x, stage in rests.items() if stage is _Stage.AFTER_HEADER] or rests
        starts = (x[: length + 1] for x in usual for length in range(len(x)))
        tokens = _tokens_of(self._vocabulary, starts)
        if likeliest is not None and (piece := self._vocabulary.pieces[likeliest]):
            tokens += [likeliest] * any(x.startswith(piece) for x in rests)
        return tokens

    def _read_header(self, piece: bytes) -> None:
        self._text += piece
        if stage := self._headers().get(b""):
            self._enter(stage)

    def _reason(self, piece: bytes) -> None:
        closer, call_opener = self._markers.closer, self._markers.closing_call
        text, is_closed, _ = (self._text + piece).partition(closer)
        if call_opener and call_opener in text:
            self._enter(_Stage.CALLS)
        elif is_closed:
            self._enter(_Stage.HEADER if self._markers.answer_headers else _Stage.GAP)
        else:
            self._text = text[-max(len(closer), len(call_opener)) :]

    def _is_gap(self, token: int) -> bool:
        """Returns True for line breaks, and for white space that cannot start the answer."""
        piece = self._vocabulary.pieces[token]
        if not piece.isspace() or self._gap + len(piece) > _LONGEST_GAP:
            return False
        return not piece.strip(b"\n") or not self.state.validate_tokens([token])


def _agree(one: bytes, other: bytes) -> bool:
    return one.startswith(other) or other.startswith(one)


def _begun(text: bytes, marker: bytes) -> bytes:
    """Returns the longest start of the marker with which the text ends."""
    starts = (marker[:length] for length in reversed(range(len(marker))))
    return next(start for start in starts if text.endswith(start))


@functools.lru_cache(maxsize=64)
def _past_closer(vocabulary: Vocabulary, begun: bytes, closer: bytes) -> Ids:
    """Returns the tokens that would close the reasoning and go on into the answer, unchecked."""
    rests = ((begun + piece).partition(closer)[2] for piece in vocabulary.pieces)
    return np.flatnonzero([bool(rest.strip()) for rest in rests])


@functools.lru_cache(maxsize=64)
def _spelling(vocabulary: Vocabulary, texts: tuple[bytes, ...]) -> Ids:
    """Returns the tokens with which one of the texts can start."""
    starts = {text[: length + 1] for text in texts for length in range(len(text))}
    shortest = min(texts, key=len)  # Some vocabularies can spell it only within a longer token.
    return np.flatnonzero([x in starts or x.startswith(shortest) for x in vocabulary.pieces])


@functools.lru_cache(maxsize=64)
def _white_space(vocabulary: Vocabulary, longest: int) -> Ids:
    return np.flatnonzero([x.isspace() and len(x) <= longest for x in vocabulary.pieces])


def _tokens_of(vocabulary: Vocabulary, pieces: Iterable[bytes]) -> list[int]:
    return [token for piece in pieces for token in _by_piece(vocabulary).get(piece, ())]


@functools.lru_cache(maxsize=4)
def _by_piece(vocabulary: Vocabulary) -> dict[bytes, list[int]]:
    tokens: dict[bytes, list[int]] = {}
    for token, piece in enumerate(vocabulary.pieces):
        tokens.setdefault(piece, []).append(token)
    return tokens


def _bits(tokens: Sequence[int] | Ids) -> tuple[Ids, Ids]:
    ids = np.asarray(tokens, np.uint32)
    return ids // 32, np.uint32(1) << ids % 32


def _allow(words: np.ndarray, tokens: Sequence[int] | Ids) -> None:
    np.bitwise_or.at(words, *_bits(tokens))


def _forbid(words: np.ndarray, tokens: Sequence[int] | Ids) -> None:
    index, bits = _bits(tokens)
    np.bitwise_and.at(words, index, ~bits)
