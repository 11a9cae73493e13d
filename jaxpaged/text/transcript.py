"""The text of a reply as it grows, cut at the first stop string."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxpaged.text.answer import AnswerFinder, Piece
from jaxpaged.text.stops import StopStrings
from jaxpaged.text.stream import TextStream

# The samples of a request have the same stops, which are sorted once for them all.
_stop_strings = functools.lru_cache(maxsize=8)(StopStrings)


class _Hidden(NamedTuple):
    """A skipped special token, and its place in the searched text, where it may take no room."""

    start: int
    end: int
    text: str


class Transcript:
    """Text is held back while it could be the start of a stop string, and then it settles.

    Settled text is never searched again, so the work grows in proportion to the reply.
    ``on_settled`` gets each settled piece in order, and whether it is hidden. With a ``finder``,
    only the answer is searched for ``stops``, and the reasoning for ``stops_in_reasoning``.
    """

    def __init__(
        self,
        stream: TextStream,
        stops: Sequence[str],
        on_settled: Callable[[str, bool], None] | None = None,
        finder: AnswerFinder | None = None,
        stops_in_reasoning: Sequence[str] = (),
    ) -> None:
        self._stream, self._finder = stream, finder
        self._stops = self._answer_stops = _stop_strings(tuple(stops))
        self._reasoning_stops = _stop_strings(tuple(stops_in_reasoning))
        self._settled: list[str] = []
        self._taken = 0  # of the settled pieces
        self._held = ""
        self._open = True
        self._on_settled = on_settled
        self._hidden: collections.deque[_Hidden] = collections.deque()
        self._held_at = 0  # in the searched text
        self._hidden_until = 0  # Part of a hidden token may settle while the rest is held.

    @property
    def text(self) -> str:
        """All of it so far, whether taken, settled or held back."""
        return "".join(self._settled) + self._held

    def push(self, token: int, may_stop: bool = True) -> bool:
        """Adds a token's text, and says whether that completed a stop string.

        Without ``may_stop``, one that it completes is plain text. After a stop or ``close``,
        tokens add nothing.
        """
        if self._open and self._finder:
            return self._add_sorted(self._finder.push(Piece(self._stream.push(token), may_stop)))
        return self._open and self._add(self._stream.push(token), may_stop)

    def push_hidden(self, text: str, may_stop: bool = True) -> bool:
        """As ``push``, for a special token that stop strings match and the text leaves out."""
        if self._open and self._finder:
            return self._add_sorted(self._finder.push(Piece(text, may_stop, is_hidden=True)))
        return self._open and self._add_hidden(text, may_stop)

    def close(self) -> bool:
        """Ends the reply, which settles what was held back. Says whether that held a stop."""
        if not self._open:
            return False
        rest = self._stream.flush()
        if self._finder:
            stopped = self._add_sorted([*self._finder.push(Piece(rest)), *self._finder.close()])
        else:
            stopped = self._add(rest, may_stop=True)
        if not stopped:
            self._end(self._held)
        return stopped

    def take(self) -> str:
        """The text that has settled since the last call."""
        pieces, self._taken = self._settled[self._taken :], len(self._settled)
        return "".join(pieces)

    def _add_sorted(self, pieces: list[tuple[Piece, bool]]) -> bool:
        for piece, is_answer in pieces:
            self._stops = self._answer_stops if is_answer else self._reasoning_stops
            if (self._add_hidden if piece.is_hidden else self._add)(piece.text, piece.may_stop):
                return True
        return False

    def _add_hidden(self, text: str, may_stop: bool) -> bool:
        joined, start = self._held + text, self._held_at + len(self._held)
        stops = may_stop and self._stops.find(joined, len(self._held)) is not None
        # Where no stop can use it, it does not break up one that the text shows.
        searched = text if stops or self._stops.find_partial(joined) < len(joined) else ""
        self._hidden.append(_Hidden(start, start + len(searched), text))
        return self._add(searched, may_stop)

    def _add(self, piece: str, may_stop: bool) -> bool:
        text = self._held + piece
        if may_stop and (stop := self._stops.find(text, len(self._held))) is not None:
            self._end(text[:stop])
            return True
        partial = self._stops.find_partial(text)
        self._settle(text[:partial])
        self._held = text[partial:]
        return False

    def _end(self, rest: str) -> None:
        self._settle(rest)
        self._held, self._open = "", False

    def _settle(self, text: str) -> None:
        start, end = self._held_at, self._held_at + len(text)
        while self._hidden and (self._hidden[0].start < end or self._hidden[0].end <= end):
            hidden = self._hidden.popleft()
            self._emit(text[max(self._hidden_until - start, 0) : hidden.start - start], False)
            self._emit(hidden.text, True)
            self._hidden_until = hidden.end
        self._emit(text[max(self._hidden_until - start, 0) :], False)
        self._held_at = end

    def _emit(self, text: str, hidden: bool) -> None:
        if not hidden:
            self._settled.append(text)
        if text and self._on_settled:
            self._on_settled(text, hidden)
