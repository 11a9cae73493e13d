"""Parses a reply whose reasoning and calls stand between markers."""

import string

from jaxpaged.text.call_formats import BARE_CALLS, Functions
from jaxpaged.text.formats import ReplyFormat
from jaxpaged.text.reply import OpenCall, ReplyParser


class MarkerParser(ReplyParser):
    """A parser that drops only markers, and white space that sets off reasoning or a call.

    ``opening`` is the start of the reply that the prompt holds, which is not reported again.
    """

    def __init__(self, form: ReplyFormat, functions: Functions, opening: str, salt: str) -> None:
        super().__init__(form.markers, functions, salt)
        self._reasoning, self._call_format = form.reasoning, form.calls if functions else None
        self._call_ends_reasoning = form.call_ends_reasoning
        self._field = "content"
        self._spaces: list[str] = []  # They count only if more text follows.
        self._spaces_before_reasoning: list[str] = []
        self._after_marker = self._has_content = False
        self._needs_space = False  # Reasoning has split the answer, with no space before it.
        self._given = 0  # Characters of the opening that are still undecided.
        self.push(opening)
        for held in (*self._parts.values(), self._spaces, self._spaces_before_reasoning):
            held.clear()
        self._given = len(self.pending) + (len(self._call.text) if self._call else 0)

    @property
    def is_reasoning(self) -> bool:
        return self._field == "reasoning"

    @property
    def has_begun(self) -> bool:
        is_pending = self.pending and not self.is_reasoning
        return bool(self._has_content or self._call or self._ids or is_pending)

    def begin_answer(self) -> None:
        self._scan(self.pending, final=True)
        if self._after_marker:
            self._spaces.clear()
        self._abandon_call()
        self._reasoning, self._call_format, self._all_markers = None, None, []
        self._field, self._after_marker = "content", False

    def close(self, at_end_token: bool = False) -> None:
        self._scan(self.pending, final=True)
        self._abandon_call()
        if self._spaces and not self._after_marker:
            self._parts[self._field].append("".join(self._spaces))
        self._spaces.clear()

    def _markers(self) -> tuple[str, ...]:
        if self._call:
            return self._call.markers
        reasoning, calls = self._reasoning, self._call_format
        openers = (calls.opener,) if calls else ()
        if reasoning and self.is_reasoning:
            return (reasoning.closer, *(openers if self._call_ends_reasoning else ()))
        markers = reasoning.markers + openers if reasoning else openers
        return (*markers, "{") if calls and calls.bare else markers

    def _on_marker(self, marker: str) -> bool:
        form = self._reasoning
        # After content, only a channel's markers still open or close reasoning.
        if form and marker in form.markers and (form.is_channel or not self._has_content):
            self._on_reasoning_marker(opens=marker == form.opener)
            return True
        self._on_other_marker(marker)
        return False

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

    def _on_other_marker(self, marker: str) -> None:
        calls = self._call_format
        if calls and marker == calls.opener:
            if self.is_reasoning:
                self._leave_reasoning()
            self._abandon_call()
            self._call = OpenCall(calls, marker)
        elif self._call:
            if self._call.ends_with(marker) and self._end_call(self._call):
                self._after_marker, self._given = True, 0
        elif self._has_content:  # Reasoning and bare calls come before any answer.
            self._on_text(marker)
        elif calls:
            self._call = OpenCall(BARE_CALLS, "")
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
