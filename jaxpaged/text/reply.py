"""Parses a reply into a message as it grows. Each character is scanned once."""

import functools
import hashlib
import json
import re
import string
from typing import Any

from jaxpaged.text.formats import Call, CallFormat, Functions, ReplyFormat
from jaxpaged.text.messages import Json, json_copy

_ID_LENGTH = 9  # Mistral's templates take nine letters or digits, and the others take anything.
_BRACKETS = {"{": 1, "[": 1, "}": -1, "]": -1}


class _OpenCall:
    """The text of a call so far, and what it takes to see where it ends."""

    def __init__(self, form: CallFormat, opener: str) -> None:
        self.form, self.opener = form, opener
        self.pieces: list[str] = []
        self._depth, self._quoted = 0, False

    @property
    def text(self) -> str:
        return self.opener + "".join(self.pieces)

    @property
    def markers(self) -> tuple[str, ...]:
        form = self.form
        quote = (form.quote,) if form.quote else ()
        if self._quoted:
            return ('"', '\\"', "\\\\") if form.quote == '"' else quote
        return (form.opener, *quote, *form.labels, *([form.closer] if form.closer else _BRACKETS))

    def ends_with(self, marker: str) -> bool:
        self.pieces.append(marker)
        self._quoted ^= marker == self.form.quote
        self._depth += _BRACKETS.get(marker, 0)
        return marker == self.form.closer or (marker in _BRACKETS and self._depth <= 0)

    def read(self, functions: Functions) -> list[Call]:
        """With their arguments as JSON text. Empty if it is malformed."""
        body = "".join(self.pieces).removesuffix(self.form.closer or "")
        try:
            return [_checked(call) for call in self.form.read(body, functions)]
        except (ValueError, RecursionError):
            return []


class ReplyParser:
    """White space that only sets off the reasoning or a call is dropped, and no other text is.

    ``opening`` is the start of the reply that the prompt holds, which is not reported again.
    ``salt`` makes the ids of its calls differ from those of other replies.
    """

    def __init__(
        self, form: ReplyFormat, functions: Functions, opening: str = "", salt: str = ""
    ) -> None:
        self._reasoning, self._functions, self._salt = form.reasoning, functions, salt
        self._call_format = form.calls if functions else None
        self._all_markers = form.markers
        self._parts: dict[str, list[Any]] = {"content": [], "reasoning": [], "tool_calls": []}
        self._taken = dict.fromkeys(self._parts, 0)
        self._ids: set[str] = set()
        self._field = "content"
        self._call: _OpenCall | None = None
        self._pending = ""  # It may be the start of a marker.
        self._spaces: list[str] = []  # They count only if more text follows.
        self._after_marker = self._has_content = False
        self._given = 0  # Characters of the opening that are still undecided.
        self.push(opening)
        for held in (*self._parts.values(), self._spaces):
            held.clear()
        self._given = len(self._pending) + (len(self._call.text) if self._call else 0)

    def push(self, text: str, hidden: bool = False) -> None:
        """A ``hidden`` text is a skipped special token, which counts only as part of a marker."""
        if not hidden or any(marker.startswith(text) for marker in self._all_markers):
            self._scan(self._pending + text, final=False)

    def close(self) -> None:
        self._scan(self._pending, final=True)
        self._abandon_call()
        if self._spaces and not self._after_marker:
            self._parts[self._field].append("".join(self._spaces))
        self._spaces.clear()

    def whole(self) -> Json:
        return _message(**self._parts)

    def take(self) -> Json:
        """What the message has gained since the last call. Each tool call has its ``index``."""
        new = {name: parts[self._taken[name] :] for name, parts in self._parts.items()}
        numbered = enumerate(new["tool_calls"], self._taken["tool_calls"])
        new["tool_calls"] = [{"index": index, **call} for index, call in numbered]
        self._taken = {name: len(parts) for name, parts in self._parts.items()}
        return _message(**new)

    def _scan(self, text: str, final: bool) -> None:
        at = 0
        while True:
            pattern, starts = _finder(self._markers())
            end = len(text) if final else _partial_start(text, at, starts)
            match = pattern.search(text, at)
            if match is None or match.start() >= end:
                break
            self._on_text(text[at : match.start()])
            self._on_marker(match[0])
            at = match.end()
        self._on_text(text[at:end])
        self._pending = text[end:]

    def _markers(self) -> tuple[str, ...]:
        if self._call:
            return self._call.markers
        markers: tuple[str, ...] = ()
        if self._reasoning:
            if self._field == "reasoning":
                return (self._reasoning.closer,)
            markers = (self._reasoning.opener, self._reasoning.closer)
        if calls := self._call_format:
            markers += (calls.opener, "{") if calls.bare else (calls.opener,)
        return markers

    def _on_marker(self, marker: str) -> None:
        calls = self._call_format
        if calls and marker == calls.opener:
            self._abandon_call()
            self._call = _OpenCall(calls, marker)
        elif self._call:
            if self._call.ends_with(marker):
                self._end_call(self._call)
        elif self._has_content:  # Reasoning and bare calls come before any answer.
            self._on_text(marker)
        elif calls and marker == "{":
            self._call = _OpenCall(calls, "")
            self._call.ends_with(marker)
        elif self._reasoning:
            self._field = "reasoning" if marker == self._reasoning.opener else "content"
            self._after_marker, self._given = True, 0
            self._spaces.clear()

    def _on_text(self, text: str) -> None:
        if self._call:
            self._call.pieces.append(text)
            return
        self._has_content |= self._field == "content" and bool(text[: self._given].strip())
        text, self._given = text[self._given :], max(self._given - len(text), 0)
        if self._after_marker:
            between_bare_calls = self._ids and self._call_format and self._call_format.bare
            text = text.lstrip(string.whitespace + (";" if between_bare_calls else ""))
        if words := text.rstrip(string.whitespace):
            self._parts[self._field].append("".join(self._spaces) + words)
            self._spaces.clear()
            self._after_marker = False
            self._has_content |= self._field == "content"
        if spaces := text[len(words) :]:
            self._spaces.append(spaces)

    def _end_call(self, written: _OpenCall) -> None:
        if not (calls := written.read(self._functions)):
            return self._abandon_call()
        for call in calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": self._new_id(call), "type": "function", "function": function}
            self._parts["tool_calls"].append(entry)
        self._call, self._after_marker, self._given = None, True, 0

    def _abandon_call(self) -> None:
        if call := self._call:
            self._call = None
            self._on_text(call.text)

    def _new_id(self, call: Call) -> str:
        """The model's own if it wrote one, so that the next turn repeats what is cached."""
        name = call.id
        is_valid = isinstance(name, str) and re.fullmatch(f"[A-Za-z0-9]{{{_ID_LENGTH}}}", name)
        if not is_valid or name in self._ids:
            identity = repr((self._salt, len(self._ids), call.name, call.arguments))
            name = hashlib.sha256(identity.encode()).hexdigest()[:_ID_LENGTH]
        self._ids.add(name)
        return name


def _checked(call: Call) -> Call:
    """Raises ``ValueError`` for a call that could not be sent back in the next turn."""
    if not (isinstance(call.name, str) and call.name and isinstance(call.arguments, dict)):
        raise ValueError("a call has a name and an object of arguments")
    arguments = json.dumps(json_copy("it", call.arguments), ensure_ascii=False, allow_nan=False)
    (call.name + arguments).encode()  # JSON can spell a lone surrogate.
    return call._replace(arguments=arguments)


def _message(content: list[str], reasoning: list[str], tool_calls: list[Json]) -> Json:
    calls = [call | {"function": dict(call["function"])} for call in tool_calls]
    optional = {"reasoning": "".join(reasoning), "tool_calls": calls}
    present = {name: value for name, value in optional.items() if value}
    return {"role": "assistant", "content": "".join(content), **present}


@functools.cache
def _finder(markers: tuple[str, ...]) -> tuple[re.Pattern[str], tuple[str, ...]]:
    """A pattern for the markers, and the texts that could grow into one. The longest come first."""
    pattern = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    return re.compile(pattern), tuple(sorted(starts, key=len, reverse=True))


def _partial_start(text: str, at: int, starts: tuple[str, ...]) -> int:
    """Where the ending that could grow into a marker starts, or else ``len(text)``."""
    if not text.endswith(starts, at):
        return len(text)
    return len(text) - next(len(start) for start in starts if text.endswith(start, at))
