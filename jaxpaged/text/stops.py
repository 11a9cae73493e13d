"""Finds stop strings in a growing text, by binary search among them.

Each character costs a few searches, however many stops there are. An automaton would save those,
but takes a state for every character of every stop, which may be a million for one request.
"""

import bisect
from collections.abc import Sequence


class StopStrings:
    """A request's stop strings. It is immutable, so replies and threads can share it."""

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
