"""Parses a reply in the harmony format."""

import enum
import re

from jaxpaged.text import harmony
from jaxpaged.text.call_formats import Functions
from jaxpaged.text.harmony import ASSISTANT, CHANNEL, MESSAGE
from jaxpaged.text.reply import OpenCall, ReplyParser

_ENDS = (harmony.END, *harmony.REPLY_ENDS)
_BREAKS = (*_ENDS, ASSISTANT, CHANNEL)  # A model may start a message and not end the last one.
_PLAIN_HEADERS = (harmony.ANALYSIS, harmony.COMMENTARY, *harmony.ANSWER_HEADERS, ASSISTANT)
_ANALYSIS = re.compile(re.escape(CHANNEL) + r"\s*analysis")


class _Place(enum.Enum):
    BETWEEN = enum.auto()  # A header should come next. Any other text is content.
    HEADER = enum.auto()
    REASONING = enum.auto()
    CONTENT = enum.auto()  # Or a call.


class HarmonyParser(ReplyParser):
    """Reads a message with a recipient as a call, other analysis as reasoning, the rest as content.

    Headers count as reasoning, and are dropped. An empty line joins two messages of one kind.
    ``opening`` is the start of the reply that the prompt holds, which is not reported again.
    """

    def __init__(self, functions: Functions, opening: str, salt: str) -> None:
        super().__init__(harmony.TOKENS, functions, salt)
        self._place = _Place.CONTENT
        self._header: list[str] = []
        self._filled: set[str] = set()  # The fields that have text.
        self._is_new_message = self._is_verbatim = False
        self._given = 0  # Characters of the opening that are still undecided.
        self.push(opening)
        for parts in self._parts.values():
            parts.clear()
        self._given = len((self._call.text if self._call else "".join(self._header)) + self.pending)

    @property
    def may_end_in_call(self) -> bool:
        return self.has_call or bool(self._call and self._call.form is harmony.CODE_CALLS)

    @property
    def is_reasoning(self) -> bool:
        return self._place is not _Place.CONTENT

    @property
    def has_begun(self) -> bool:
        return "content" in self._filled or bool(self._call or self._ids)

    def begin_answer(self) -> None:
        self.close()
        self._place, self._is_verbatim, self._all_markers = _Place.CONTENT, True, ()

    def close(self, at_end_token: bool = False) -> None:
        # Part of a marker is no text between messages, where the reply was only cut off.
        if self._place is _Place.BETWEEN and self.pending.startswith("<"):
            self._place = _Place.HEADER
        self._scan(self.pending, final=True)
        self._end_message(is_whole=at_end_token)

    def _markers(self) -> tuple[str, ...]:
        if self._call:
            return self._call.markers + (() if self._call.is_quoted else _BREAKS)
        if self._place is _Place.BETWEEN:
            return (*_BREAKS, MESSAGE, "to=")
        if self._place is _Place.HEADER:
            return (*_ENDS, ASSISTANT, MESSAGE)
        return () if self._is_verbatim else _BREAKS

    def _on_marker(self, marker: str) -> bool:
        if self._call and marker not in _BREAKS:
            if self._call.ends_with(marker) and self._end_call(self._call):
                self._place, self._given = _Place.BETWEEN, 0
            return False
        if marker in _ENDS or marker == ASSISTANT:
            self._end_message(is_whole=marker in _ENDS)
            self._place, self._given = _Place.BETWEEN, 0
        elif marker == MESSAGE:
            self._begin_body()
        else:
            if self._place is not _Place.BETWEEN:
                self._end_message(is_whole=False)
            self._header.append(marker)
            self._place = _Place.HEADER
        return True

    def _on_text(self, text: str) -> None:
        if self._call:
            self._call.pieces.append(text)
        elif self._place is _Place.HEADER or (self._place is _Place.BETWEEN and not text.strip()):
            self._header.append(text)
        elif self._place is _Place.BETWEEN:
            self._place = _Place.CONTENT
            self._add("content", self._take_header() + text)
        else:
            self._add("reasoning" if self._place is _Place.REASONING else "content", text)

    def _add(self, field: str, text: str) -> None:
        if text:
            new, self._given = text[self._given :], max(self._given - len(text), 0)
            is_joined = self._is_new_message and field in self._filled
            self._parts[field].append("\n\n" * is_joined + new)
            self._filled.add(field)
            self._is_new_message = False

    def _take_header(self) -> str:
        header, self._header, self._is_new_message = "".join(self._header), [], True
        return header

    def _begin_body(self) -> None:
        header, self._place = self._take_header() + MESSAGE, _Place.CONTENT
        if (recipient := harmony.recipient_in(header)) is None:
            self._place = _Place.REASONING if _ANALYSIS.search(header) else _Place.CONTENT
            self._given = 0
        elif self._functions:
            form = harmony.CODE_CALLS if recipient == harmony.PYTHON else harmony.CALLS
            self._call = OpenCall(form, "")
            self._call.pieces.append(header)
        else:
            self._add("content", header)

    def _end_message(self, is_whole: bool) -> None:
        if self._call and is_whole:
            self._end_call(self._call)
        self._abandon_call()
        if self._place in (_Place.BETWEEN, _Place.HEADER):
            header = self._take_header()
            if not any(x.startswith(header.strip()) for x in _PLAIN_HEADERS):
                self._add("content", header)
