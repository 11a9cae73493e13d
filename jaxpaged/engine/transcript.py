"""The text of a reply as it grows, cut at the first stop string."""

from collections.abc import Sequence

from jaxpaged.io.tokenizer import TextStream


class Transcript:
    def __init__(self, stream: TextStream, stops: Sequence[str]) -> None:
        self._stream, self._stops = stream, stops
        self._longest = max(map(len, stops), default=0)
        self._open = True
        self.text = ""

    def push(self, token: int) -> bool:
        """Adds a token's text, and says whether that completed a stop string."""
        return self._add(self._stream.push(token))

    def close(self) -> None:
        if self._open:
            self._add(self._stream.flush())
        self._open = False

    @property
    def settled(self) -> int:
        """How much of the text can no longer turn out to be part of a stop string."""
        end = len(self.text)
        for start in range(max(end - self._longest + 1, 0), end) if self._open else ():
            if any(stop.startswith(self.text[start:]) for stop in self._stops):
                return start
        return end

    def _add(self, piece: str) -> bool:
        since = max(len(self.text) - self._longest + 1, 0)
        self.text += piece
        matches = [at for stop in self._stops if (at := self.text.find(stop, since)) >= 0]
        if matches:
            self.text, self._open = self.text[: min(matches)], False
        return bool(matches)
