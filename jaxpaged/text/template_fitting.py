"""Makes sure that a chat template shows the model all of a conversation.

A template silently drops what it was not written for. So a trial rendering puts a mark in each
text, call and tool. Where one is missing, the messages are rewritten, or else refused.
"""

import functools
import re
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxpaged.text import message_rewrites as rewrites
from jaxpaged.text.formats import CallFormat
from jaxpaged.text.messages import Json, function_of, text_of
from jaxpaged.text.template import Template

# A mark is digits, which pass through any filter, and random, so no conversation holds one.
_TAG = str(10**17 + secrets.randbelow(9 * 10**17))
_DIGITS = 7  # After the tag, for the mark's number.
_MARK = re.compile(rf"{_TAG}\d{{{_DIGITS}}}")
_UNREAD = _TAG + "9" * _DIGITS  # It shows only if a template prints a part as Python's text for it.


class FittedMessages(NamedTuple):
    """Messages that a template shows in full."""

    messages: list[Json]
    ending: str  # What the template itself writes after the last thing that it was given.
    tools_are_described: bool = False


def fit_to_template(template: Template, messages: list[Json], calls: CallFormat) -> FittedMessages:
    """Rewrites the messages until the template leaves out nothing but reasoning, or raises."""
    messages = _with_readable_parts(template, _with_known_roles(template, messages))
    fitted = _with_tools(template, messages, calls)
    _check_documents(template, fitted.messages)
    return fitted


def _with_tools(template: Template, messages: list[Json], calls: CallFormat) -> FittedMessages:
    tools = template.variables["tools"]
    if not tools or "tools" in template.source:
        fitted, reads_tools = _Fitter(template, messages, calls).run()
        if reads_tools:
            return fitted
    system = [{"role": "system", "content": _mark(0)}, {"role": "user", "content": "?"}]
    as_system = template.trial(system) is not None
    describe = functools.partial(
        rewrites.with_tools_described, tools=tools, form=calls, as_system=as_system
    )
    fitted, _ = _Fitter(template, messages, calls, describe).run()
    return fitted._replace(tools_are_described=True)


def _with_known_roles(template: Template, messages: list[Json]) -> list[Json]:
    """Turns ``developer`` into ``system`` where the template treats it as any unknown role."""
    if all(x["role"] != "developer" for x in messages):
        return messages
    question, answer = ({"role": role, "content": "?"} for role in ("user", "assistant"))

    def known(some: list[Json], after: list[Json]) -> list[Json]:
        own, strange = (
            template.trial([*after, {"role": role, "content": "!"}, question]) or ""
            for role in ("developer", _TAG)
        )
        is_strange = own.lower() == strange.replace(_TAG, "developer").lower()
        return rewrites.developer_as_system(some, lambda _: is_strange)

    return known(messages[:1], []) + known(messages[1:], [question, answer])


def _check_documents(template: Template, messages: list[Json]) -> None:
    """Raises unless the template shows the longest text of each of its ``documents``."""
    if not (documents := template.variables.get("documents")):
        return
    listed = documents if isinstance(documents, list) else [documents]
    marked = [_marked_document(x, _mark(index)) for index, x in enumerate(listed)]
    text = template.render(messages, documents=marked if listed is documents else marked[0])
    shown, is_unread = set(_MARK.findall(text)), text == template.trial(messages, documents=None)
    for index, (plain, changed) in enumerate(zip(listed, marked, strict=True)):
        if is_unread or (changed != plain and _mark(index) not in shown):
            raise ValueError(
                f"this model's chat template leaves out item {index} of documents, so the model "
                "would not see it: put its text in a message"
            )


def _marked_document(document: Any, mark: str) -> Any:
    if isinstance(document, str):
        return document + mark
    fields = document if isinstance(document, dict) else {}
    if not (lengths := {name: len(x) for name, x in fields.items() if isinstance(x, str)}):
        return document
    longest = max(lengths, key=lengths.__getitem__)
    return fields | {longest: fields[longest] + mark}


class _Trial(NamedTuple):
    messages: list[Json]  # With their marks.
    text: str | None  # None if the template failed.
    lost: set[str]  # The marks that the text lacks.

    def has_lost(self, message: Json) -> bool:
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        return not self.lost.isdisjoint(_MARK.findall(" ".join([text_of(message), *names])))


class _Fitter:
    """Renders marked messages, and keeps each rewrite with which the template loses fewer marks."""

    def __init__(
        self,
        template: Template,
        messages: list[Json],
        calls: CallFormat,
        describe: Callable[[list[Json]], list[Json]] | None = None,
    ) -> None:
        self._template, self._calls = template, calls
        self._marked_texts: dict[str, tuple[str, str]] = {}  # By mark: what it is, and its text.
        self._messages = messages
        self._marked = [self._marked_message(index, x) for index, x in enumerate(messages)]
        if describe:
            self._messages = describe(messages)
            self._marked = [self._marked_message(None, x) for x in describe(self._marked)]
        self._tools = template.variables["tools"]
        self._tool_mark = _mark(len(self._marked_texts))
        if self._tools:
            self._tools = [*self._tools[:-1], _renamed(self._tools[-1], self._tool_mark)]

    def run(self) -> tuple[FittedMessages, bool]:
        """Returns the fitted messages, and whether the template reads the tools."""
        best = self._try(self._marked)
        # A template's own error stands, unless it is about a role's name or the system message.
        for rewrite in (rewrites.developer_as_system, rewrites.one_system_message):
            best = self._better(best, rewrite)
        if best.text is None:
            return self._without_marks(), True
        for rewrite in (  # The least intrusive come first.
            rewrites.text_as_a_part,
            rewrites.one_system_message,
            rewrites.system_in_first_question,
            rewrites.calls_apart,
            rewrites.text_after_calls,
            functools.partial(rewrites.calls_as_text, self._calls),
            rewrites.results_as_questions,
        ):
            best = self._better(best, rewrite)
        self._refuse(best.lost)
        is_rewritten = best.messages is not self._marked
        messages = [*map(_unmarked, best.messages)] if is_rewritten else self._messages
        text = best.text or ""
        _, tag, after = text.rpartition(_TAG)
        ending = after[_DIGITS:] if tag else text
        if not self._tools or self._tool_mark in text:
            return FittedMessages(messages, ending), True
        # It may show them in a way of its own, with no names.
        return FittedMessages(messages, ending), text != self._template.trial(
            best.messages, tools=None
        )

    def _better(self, best: _Trial, rewrite: rewrites.Rewrite) -> _Trial:
        if not best.lost or (messages := rewrite(best.messages, best.has_lost)) == best.messages:
            return best
        trial = self._try(messages)
        return trial if len(trial.lost) < len(best.lost) else best

    def _try(self, messages: list[Json]) -> _Trial:
        text = self._template.trial([*map(_with_unread_field, messages)], tools=self._tools)
        shown = _MARK.findall(text) if text and _UNREAD not in text else []
        return _Trial(messages=messages, text=text, lost=self._marked_texts.keys() - shown)

    def _without_marks(self) -> FittedMessages:
        """Raises the template's error. If only the marks caused it, looks for the plain texts."""
        text = self._template.render(self._messages)
        self._refuse({mark for mark, (_, x) in self._marked_texts.items() if x.strip() not in text})
        return FittedMessages(self._messages, text)

    def _refuse(self, lost: set[str]) -> None:
        if lost:
            what, _ = self._marked_texts[min(lost)]
            raise ValueError(
                f"this model's chat template leaves out {what}, so the model would not see it: "
                "change or remove it, or give the model plain text"
            )

    def _marked_message(self, index: int | None, message: Json) -> Json:
        role = message["role"]
        what = "the tools" if index is None else f"message {index} (role {role!r:.40})"

        def marked(text: str) -> str:
            if not text.strip():
                return text
            mark = self._new_mark(what, text)
            # Either end of an assistant's text may be reasoning, which a template may drop.
            return mark + text + mark if role == "assistant" else text + mark

        def marked_call(call: Json) -> Json:
            mark = self._new_mark(f"a tool call of {what}", call["function"]["name"])
            return _with_call_texts(call, lambda text: text + mark)

        changed = _with_texts(message, marked)
        if "tool_calls" in message:
            changed["tool_calls"] = [*map(marked_call, message["tool_calls"])]
        return changed

    def _new_mark(self, what: str, text: str) -> str:
        mark = _mark(len(self._marked_texts))
        self._marked_texts[mark] = what, text
        return mark


def _mark(number: int) -> str:
    return f"{_TAG}{number:0{_DIGITS}}"


def _renamed(tool: Json, mark: str) -> Json:
    function = function_of(tool) | {"name": function_of(tool)["name"] + mark}
    return tool | {"function": function} if "function" in tool else function


def _unmarked(message: Json) -> Json:
    unmark = functools.partial(_MARK.sub, "")
    changed = _with_texts(message, unmark)
    if "tool_calls" in message:
        changed["tool_calls"] = [_with_call_texts(x, unmark) for x in message["tool_calls"]]
    return changed


def _with_call_texts(call: Json, change: Callable[[str], str]) -> Json:
    """Changes a call's name and text arguments. For some tools, a template shows only those."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    changed = {key: change(x) if isinstance(x, str) else x for key, x in arguments.items()}
    return call | {"function": {"name": change(name), "arguments": type(arguments)(changed)}}


def _with_unread_field(message: Json) -> Json:
    if isinstance(content := message["content"], str):
        return message
    return message | {"content": [part | {"unread": _UNREAD} for part in content]}


def _with_texts(message: Json, change: Callable[[str], str]) -> Json:
    if isinstance(content := message["content"], str):
        return message | {"content": change(content)}
    return message | {"content": [part | {"text": change(part["text"])} for part in content]}


def _with_readable_parts(template: Template, messages: list[Json]) -> list[Json]:
    """Joins a message's parts, unless a trial shows that the template keeps them apart there."""
    listed = [index for index, x in enumerate(messages) if isinstance(x["content"], list)]
    if not listed:
        return messages
    marks = {index: [_mark(3 * index + x) for x in range(3)] for index in listed}
    changed = list(messages)
    for index, (first, second, unread) in marks.items():
        parts = [{"type": "text", "text": x, "unread": unread} for x in (first, second)]
        changed[index] = messages[index] | {"content": parts}
    spans = {x[0]: x.span() for x in _MARK.finditer(template.trial(changed) or "")}
    for index, (first, second, unread) in marks.items():
        changed[index] = message = messages[index]
        if first not in spans or unread in spans:
            changed[index] = message | {"content": text_of(message)}
        elif second not in spans or spans[first][1] == spans[second][0]:
            changed[index] = message | {"content": [rewrites.part_of(message)]}
    return changed
