"""What it takes to parse a reply of any format as it grows. Each character is scanned once."""

import abc
import functools
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from jaxpaged.text.call_formats import Call, CallFormat, Functions
from jaxpaged.text.messages import Json, json_copy

_ID_LENGTH = 9  # Mistral's templates take nine letters or digits, and the others take anything.
_BRACKETS = {"{": 1, "[": 1, "}": -1, "]": -1}


class OpenCall:
    """The text of a call so far, and what it takes to see where it ends."""

    def __init__(self, form: CallFormat, opener: str) -> None:
        self.form, self.opener = form, opener
        self.pieces: list[str] = []
        self._depth, self.is_quoted = 0, False

    @property
    def text(self) -> str:
        return self.opener + "".join(self.pieces)

    @property
    def markers(self) -> tuple[str, ...]:
        form = self.form
        quote = (form.quote,) if form.quote else ()
        if self.is_quoted:
            return ('"', '\\"', "\\\\") if form.quote == '"' else quote
        return (form.opener, *quote, *form.labels, *([form.closer] if form.closer else _BRACKETS))

    def ends_with(self, marker: str) -> bool:
        self.pieces.append(marker)
        self.is_quoted ^= marker == self.form.quote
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


class ReplyParser(abc.ABC):
    """Splits a reply into content, reasoning and tool calls, as its text arrives.

    ``salt`` makes the ids of its calls unique. ``on_scanned`` gets all text in order, with whether
    it is reasoning or a marker of that.
    """

    def __init__(self, markers: Sequence[str], functions: Functions, salt: str) -> None:
        self._all_markers, self._functions, self._salt = markers, functions, salt
        self._parts: dict[str, list[Any]] = {"content": [], "reasoning": [], "tool_calls": []}
        self._taken = dict.fromkeys(self._parts, 0)
        self._ids: set[str] = set()
        self._call: OpenCall | None = None
        self.pending = ""  # The end of the text, unscanned since it may be the start of a marker.
        self.on_scanned: Callable[[str, bool], None] | None = None

    @property
    def has_call(self) -> bool:
        return bool(self._ids)

    @property
    def may_end_in_call(self) -> bool:
        """Whether the reply would have a call if the model ended it here."""
        return self.has_call

    @property
    @abc.abstractmethod
    def is_reasoning(self) -> bool: ...

    @property
    @abc.abstractmethod
    def has_begun(self) -> bool:
        """Whether there is more than reasoning and white space."""

    def push(self, text: str, special: bool = False) -> None:
        """Adds text. A ``special`` token that was skipped counts only as part of a marker."""
        if not special or self.reads_special(text):
            self._scan(self.pending + text, final=False)

    def reads_special(self, text: str) -> bool:
        return any(marker.startswith(text) for marker in self._all_markers)

    @abc.abstractmethod
    def begin_answer(self) -> None:
        """Reads all further text as content, with its white space and any marker in it."""

    @abc.abstractmethod
    def close(self, at_end_token: bool = False) -> None:
        """Ends the reply. Unless it is ``at_end_token``, it may have been cut off."""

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
        while match := _marker_pattern(markers := self._markers(), final).search(text, at):
            self._on_plain(text[at : match.start()])
            if self._markers() != markers:  # After that text, the match may mean nothing.
                at = match.start()
                continue
            if match.lastgroup == "unfinished":
                self.pending = match[0]
                return
            is_reasoning = self._on_marker(match[0])
            if self.on_scanned:
                self.on_scanned(match[0], is_reasoning)
            at = match.end()
        self._on_plain(text[at:])

    def _on_plain(self, text: str) -> None:
        self._on_text(text)
        if self.on_scanned and text:
            self.on_scanned(text, self.is_reasoning)

    @abc.abstractmethod
    def _markers(self) -> tuple[str, ...]:
        """Returns the markers that have a meaning where the reply stands."""

    @abc.abstractmethod
    def _on_marker(self, marker: str) -> bool:
        """Takes a marker, and returns whether it belongs to the reasoning."""

    @abc.abstractmethod
    def _on_text(self, text: str) -> None: ...

    def _end_call(self, written: OpenCall) -> bool:
        """Adds the calls to the message, and returns True. Malformed ones become text."""
        if not (calls := written.read(self._functions)):
            self._abandon_call()
            return False
        for call in calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": self._new_id(call), "type": "function", "function": function}
            self._parts["tool_calls"].append(entry)
        self._call = None
        return True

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
