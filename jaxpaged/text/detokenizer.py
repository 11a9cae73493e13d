"""Turns a reply's tokens into text as they come, and cuts it at the first stop string."""

import bisect
import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxpaged.text.reasoning_splitter import Piece, ReasoningSplitter
from jaxpaged.text.stream import TextStream


class StopStrings:
    """A request's stop strings, which each new character is looked up among by binary search.

    An automaton would take a state for every character of every stop, which may be a million.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._sorted = sorted(stops)
        # The stops spelled backwards, without those that end in another stop. So only one can
        # begin a reversed text, and it sorts just before that text.
        self._endings: list[str] = []
        for ending in sorted(stop[::-1] for stop in stops):
            if not (self._endings and ending.startswith(self._endings[-1])):
                self._endings.append(ending)

    def find(self, text: str, searched: int) -> int | None:
        """Returns the earliest start of a stop that ends past the first ``searched`` characters."""
        backwards = text[::-1]
        if not any(self._ends_in_stop(backwards[skip:]) for skip in range(len(text) - searched)):
            return None
        # A match ends the reply, so this search of every stop happens only once.
        starts = (text.find(stop, max(searched - len(stop) + 1, 0)) for stop in self._sorted)
        return min(start for start in starts if start >= 0)

    def find_partial(self, text: str) -> int:
        """Returns where the longest ending that could grow into a stop starts, or ``len(text)``."""
        return next((at for at in range(len(text)) if self._begins_stop(text[at:])), len(text))

    def _ends_in_stop(self, backwards: str) -> bool:
        after = bisect.bisect(self._endings, backwards)
        return after > 0 and backwards.startswith(self._endings[after - 1])

    def _begins_stop(self, text: str) -> bool:
        after = bisect.bisect(self._sorted, text)  # Longer strings that start with it sort here.
        return after < len(self._sorted) and self._sorted[after].startswith(text)


# The samples of a request have the same stops, which are sorted once for them all.
_stop_strings = functools.lru_cache(maxsize=8)(StopStrings)


class _Special(NamedTuple):
    """A skipped special token, and its place in the searched text, which may be empty."""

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
        self._answer_stops = _stop_strings(tuple(stops))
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
        return self._open and self._feed(self._stream.push(token), may_stop)

    def push_special(self, text: str, may_stop: bool = True) -> bool:
        """Adds a special token that stop strings match, but that the text leaves out."""
        return self._open and self._feed(text, may_stop, is_special=True)

    def close(self) -> bool:
        """Ends the reply and makes all text final. Returns whether that completed a stop string."""
        stopped = self._open and self._feed(self._stream.flush(), may_stop=True)
        if self._open and self._splitter:
            stopped = any(
                self._add(*piece, is_answer) for piece, is_answer in self._splitter.close()
            )
        self._end(self._held)
        return stopped

    def take(self) -> str:
        """Returns the text that has become final since the last call."""
        pieces, self._taken = self._final[self._taken :], len(self._final)
        return "".join(pieces)

    def _feed(self, text: str, may_stop: bool, is_special: bool = False) -> bool:
        if not self._splitter:
            return self._add(text, may_stop, is_special, True)
        labelled = self._splitter.push(Piece(text, may_stop, is_special))
        return any(self._add(*piece, is_answer) for piece, is_answer in labelled)

    def _add(self, piece: str, may_stop: bool, is_special: bool, is_answer: bool) -> bool:
        stops = self._answer_stops if is_answer else self._reasoning_stops
        text = self._held + piece
        stop = stops.find(text, len(self._held)) if may_stop else None
        if is_special:
            if stop is None and stops.find_partial(text) == len(text):
                text = self._held  # No stop can use it, so it must not break up one in the text.
            start, end = self._held_at + len(self._held), self._held_at + len(text)
            self._special.append(_Special(start, end, piece))
        if stop is not None:
            self._end(text[:stop])
            return True
        partial = stops.find_partial(text)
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
