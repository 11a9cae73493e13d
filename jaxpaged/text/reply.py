"""Parses a reply into a message as it grows. Each character is scanned once."""

import functools
import hashlib
import json
import re
import string
from collections.abc import Callable
from typing import Any

from jaxpaged.text.formats import BARE_CALLS, Call, CallFormat, Functions, ReplyFormat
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
        """Returns the calls with their arguments as JSON text, or none if they are malformed."""
        body = "".join(self.pieces).removesuffix(self.form.closer or "")
        try:
            calls = [*map(_checked, self.form.read(body, functions))]
        except (ValueError, RecursionError):
            return []
        is_unknown = self.form.only_offered and any(call.name not in functions for call in calls)
        return [] if is_unknown else calls


class ReplyParser:
    """Splits a reply into content, reasoning and tool calls, as its text arrives.

    It drops only white space that sets off reasoning or a call. ``opening`` is the start of the
    reply that the prompt holds, which is not reported again. ``salt`` makes the ids of its calls
    unique. ``on_scanned`` gets all text in order, with whether it is reasoning or a marker of that.
    """

    def __init__(
        self, form: ReplyFormat, functions: Functions, opening: str = "", salt: str = ""
    ) -> None:
        self._reasoning, self._functions, self._salt = form.reasoning, functions, salt
        self._call_format = form.calls if functions else None
        self._all_markers, self._call_ends_reasoning = form.markers, form.call_ends_reasoning
        self._parts: dict[str, list[Any]] = {"content": [], "reasoning": [], "tool_calls": []}
        self._taken = dict.fromkeys(self._parts, 0)
        self._ids: set[str] = set()
        self._field = "content"
        self._call: _OpenCall | None = None
        self.pending = ""  # The end of the text, unscanned since it may be the start of a marker.
        self._spaces: list[str] = []  # They count only if more text follows.
        self._spaces_before_reasoning: list[str] = []
        self._after_marker = self._has_content = False
        self._needs_space = False  # Reasoning has split the answer, with no space before it.
        self.on_scanned: Callable[[str, bool], None] | None = None
        self._given = 0  # Characters of the opening that are still undecided.
        self.push(opening)
        for held in (*self._parts.values(), self._spaces, self._spaces_before_reasoning):
            held.clear()
        self._given = len(self.pending) + (len(self._call.text) if self._call else 0)

    @property
    def has_call(self) -> bool:
        return bool(self._ids)

    @property
    def is_reasoning(self) -> bool:
        return self._field == "reasoning"

    @property
    def has_begun(self) -> bool:
        """Whether there is more than reasoning and white space."""
        is_pending = self.pending and not self.is_reasoning
        return bool(self._has_content or self._call or self._ids or is_pending)

    def push(self, text: str, special: bool = False) -> None:
        """Adds text. A ``special`` token that was skipped counts only as part of a marker."""
        if not special or self.reads_special(text):
            self._scan(self.pending + text, final=False)

    def reads_special(self, text: str) -> bool:
        return any(marker.startswith(text) for marker in self._all_markers)

    def begin_answer(self) -> None:
        """Reads all further text as content, with its white space and any marker in it."""
        self._scan(self.pending, final=True)
        if self._after_marker:
            self._spaces.clear()
        self._abandon_call()
        self._reasoning, self._call_format, self._all_markers = None, None, []
        self._field, self._after_marker = "content", False

    def close(self) -> None:
        self._scan(self.pending, final=True)
        self._abandon_call()
        if self._spaces and not self._after_marker:
            self._parts[self._field].append("".join(self._spaces))
        self._spaces.clear()

    def whole(self) -> Json:
        return _message(**self._parts)

    def take(self) -> Json:
        """Returns what the message has gained since the last call. Tool calls have an ``index``."""
        new = {name: parts[self._taken[name] :] for name, parts in self._parts.items()}
        numbered = enumerate(new["tool_calls"], self._taken["tool_calls"])
        new["tool_calls"] = [{"index": index, **call} for index, call in numbered]
        self._taken = {name: len(parts) for name, parts in self._parts.items()}
        return _message(**new)

    def _scan(self, text: str, final: bool) -> None:
        at, self.pending = 0, ""
        while match := _marker_pattern(self._markers(), final).search(text, at):
            self._on_plain(text[at : match.start()])
            if match.lastgroup == "unfinished":
                self.pending = match[0]
                return
            marker, form, is_reasoning = match[0], self._reasoning, False
            # After content, only a channel's markers still open or close reasoning.
            if form and marker in form.markers and (form.is_channel or not self._has_content):
                self._on_reasoning_marker(opens=marker == form.opener)
                is_reasoning = True
            else:
                self._on_marker(marker)
            if self.on_scanned:
                self.on_scanned(marker, is_reasoning)
            at = match.end()
        self._on_plain(text[at:])

    def _on_plain(self, text: str) -> None:
        self._on_text(text)
        if self.on_scanned and text:
            self.on_scanned(text, self.is_reasoning)

    def _markers(self) -> tuple[str, ...]:
        if self._call:
            return self._call.markers
        reasoning, calls = self._reasoning, self._call_format
        openers = (calls.opener,) if calls else ()
        if reasoning and self.is_reasoning:
            return (reasoning.closer, *(openers if self._call_ends_reasoning else ()))
        markers = reasoning.markers + openers if reasoning else openers
        return (*markers, "{") if calls and calls.bare else markers

    def _on_reasoning_marker(self, opens: bool) -> None:
        if not self.is_reasoning:
            self._spaces_before_reasoning = self._spaces if self._has_content else []
        if opens:
            self._field, self._spaces, self._needs_space = "reasoning", [], False
        else:
            self._leave_reasoning()
        self._after_marker, self._given = True, 0

    def _leave_reasoning(self) -> None:
        self._field, self._spaces = "content", self._spaces_before_reasoning
        self._needs_space = self._has_content and not self._spaces

    def _on_marker(self, marker: str) -> None:
        calls = self._call_format
        if calls and marker == calls.opener:
            if self.is_reasoning:
                self._leave_reasoning()
            self._abandon_call()
            self._call = _OpenCall(calls, marker)
        elif self._call:
            if self._call.ends_with(marker):
                self._end_call(self._call)
        elif self._has_content:  # Reasoning and bare calls come before any answer.
            self._on_text(marker)
        elif calls:
            self._call = _OpenCall(BARE_CALLS, "")
            self._call.ends_with(marker)

    def _on_text(self, text: str) -> None:
        if self._call:
            self._call.pieces.append(text)
            return
        self._has_content |= self._field == "content" and bool(text[: self._given].strip())
        text, self._given = text[self._given :], max(self._given - len(text), 0)
        if self._after_marker and not self._needs_space:
            between_bare_calls = self._ids and self._call_format and self._call_format.bare
            text = text.lstrip(string.whitespace + (";" if between_bare_calls else ""))
        if words := text.rstrip(string.whitespace):
            self._parts[self._field].append("".join(self._spaces) + words)
            self._spaces.clear()
            self._after_marker = self._needs_space = False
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
        """Returns the model's own id if it is valid, so that the next turn hits the cache."""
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
def _marker_pattern(markers: tuple[str, ...], final: bool) -> re.Pattern[str]:
    """Returns a pattern for the markers and, unless ``final``, for an end that could become one."""
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"
    starts = "|".join(re.escape(x[:length]) for x in markers for length in range(1, len(x)))
    return re.compile(rf"(?P<unfinished>{starts})\Z|{whole}" if starts and not final else whole)
