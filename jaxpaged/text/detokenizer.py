"""Turns a reply's tokens into text as they come, and cuts it at the first stop string."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxpaged.text.reasoning_splitter import Piece, ReasoningSplitter
from jaxpaged.text.stops import StopStrings
from jaxpaged.text.stream import TextStream

# The samples of a request have the same stops, which are sorted once for them all.
_stop_strings = functools.lru_cache(maxsize=8)(StopStrings)


class _Special(NamedTuple):
    """A skipped special token, and its place in the searched text, where it may take no budget."""

    start: int
    end: int
    text: str


class Detokenizer:
    """A reply's text. It is held back while it could start a stop string, and is then final.

    Final text is never searched again, so the work grows in proportion to the reply. ``on_final``
    gets each final piece, and whether it is a skipped special token. With a ``splitter``, only the
    answer is searched for ``stops``, and the reasoning for ``stops_in_reasoning``.
    """

    def __init__(
        self,
        stream: TextStream,
        stops: Sequence[str],
        on_final: Callable[[str, bool], None] | None = None,
        splitter: ReasoningSplitter | None = None,
        stops_in_reasoning: Sequence[str] = (),
    ) -> None:
        self._stream, self._splitter = stream, splitter
        self._stops = self._answer_stops = _stop_strings(tuple(stops))
        self._reasoning_stops = _stop_strings(tuple(stops_in_reasoning))
        self._final: list[str] = []
        self._taken = 0  # How many of the final pieces `take` has returned.
        self._held = ""
        self._open = True
        self._on_final = on_final
        self._special: collections.deque[_Special] = collections.deque()
        self._held_at = 0  # Where the held text starts, in all that has been searched.
        self._special_until = 0  # Part of a special token may become final while the rest is held.

    @property
    def text(self) -> str:
        """All the text so far, with any that is held back."""
        return "".join(self._final) + self._held

    def push(self, token: int, may_stop: bool = True) -> bool:
        """Adds a token's text, and returns whether that completed a stop string.

        Without ``may_stop``, one that it completes is plain text. After a stop or ``close``,
        tokens add nothing.
        """
        if self._open and self._splitter:
            return self._add_split(self._splitter.push(Piece(self._stream.push(token), may_stop)))
        return self._open and self._add(self._stream.push(token), may_stop)

    def push_special(self, text: str, may_stop: bool = True) -> bool:
        """Adds a special token that stop strings match, but that the text leaves out."""
        if self._open and self._splitter:
            return self._add_split(self._splitter.push(Piece(text, may_stop, is_special=True)))
        return self._open and self._add_special(text, may_stop)

    def close(self) -> bool:
        """Ends the reply and makes all text final. Returns whether that completed a stop string."""
        if not self._open:
            return False
        rest = self._stream.flush()
        if self._splitter:
            stopped = self._add_split([*self._splitter.push(Piece(rest)), *self._splitter.close()])
        else:
            stopped = self._add(rest, may_stop=True)
        if not stopped:
            self._end(self._held)
        return stopped

    def take(self) -> str:
        """Returns the text that has become final since the last call."""
        pieces, self._taken = self._final[self._taken :], len(self._final)
        return "".join(pieces)

    def _add_split(self, pieces: list[tuple[Piece, bool]]) -> bool:
        for piece, is_answer in pieces:
            self._stops = self._answer_stops if is_answer else self._reasoning_stops
            if (self._add_special if piece.is_special else self._add)(piece.text, piece.may_stop):
                return True
        return False

    def _add_special(self, text: str, may_stop: bool) -> bool:
        joined, start = self._held + text, self._held_at + len(self._held)
        stops = may_stop and self._stops.find(joined, len(self._held)) is not None
        # Where no stop can use it, it does not break up one that the text shows.
        searched = text if stops or self._stops.find_partial(joined) < len(joined) else ""
        self._special.append(_Special(start, start + len(searched), text))
        return self._add(searched, may_stop)

    def _add(self, piece: str, may_stop: bool) -> bool:
        text = self._held + piece
        if may_stop and (stop := self._stops.find(text, len(self._held))) is not None:
            self._end(text[:stop])
            return True
        partial = self._stops.find_partial(text)
        self._finalize(text[:partial])
        self._held = text[partial:]
        return False

    def _end(self, rest: str) -> None:
        self._finalize(rest)
        self._held, self._open = "", False

    def _finalize(self, text: str) -> None:
        start, end = self._held_at, self._held_at + len(text)
        while self._special and (self._special[0].start < end or self._special[0].end <= end):
            special = self._special.popleft()
            self._emit(text[max(self._special_until - start, 0) : special.start - start], False)
            self._emit(special.text, True)
            self._special_until = special.end
        self._emit(text[max(self._special_until - start, 0) :], False)
        self._held_at = end

    def _emit(self, text: str, special: bool) -> None:
        if not special:
            self._final.append(text)
        if text and self._on_final:
            self._on_final(text, special)
