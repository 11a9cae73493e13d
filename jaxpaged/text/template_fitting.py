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
from jaxpaged.text.call_formats import CallFormat
from jaxpaged.text.messages import Json, function_of, text_of
from jaxpaged.text.template import Template

# A mark is digits, which pass through any filter, and random, so no conversation holds one.
_TAG = str(10**17 + secrets.randbelow(9 * 10**17))
_DIGITS = 7  # After the tag, for the mark's number.
_MARK = re.compile(rf"{_TAG}\d{{{_DIGITS}}}")
_UNREAD = _TAG + "9" * _DIGITS  # It shows only if a template prints a part as Python's text for it.
_unmarked = functools.partial(_MARK.sub, "")

_Change = Callable[[str], str]


class FittedMessages(NamedTuple):
    """Messages that a template shows in full."""

    messages: list[Json]
    ending: str  # What the template itself writes after the last thing that it was given.
    ignores_tools: bool = False  # If so, the messages must describe them.


def fit_to_template(template: Template, messages: list[Json], calls: CallFormat) -> FittedMessages:
    """Rewrites the messages until the template leaves out nothing but reasoning, or raises."""
    messages = _with_readable_parts(template, _with_known_roles(template, messages))
    tools = template.variables["tools"]
    fitted = _fit(template, messages, calls) if not tools or "tools" in template.source else None
    if fitted is None or fitted.ignores_tools:
        system = [{"role": "system", "content": _mark(0)}, {"role": "user", "content": "?"}]
        as_system = template.trial(system) is not None
        describe = functools.partial(rewrites.with_tools_described, tools, calls, as_system)
        fitted = _fit(template, messages, calls, describe)._replace(ignores_tools=True)
    _check_documents(template, fitted.messages)
    return fitted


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


def _fit(
    template: Template,
    messages: list[Json],
    calls: CallFormat,
    describe: Callable[[list[Json]], list[Json]] | None = None,
) -> FittedMessages:
    """Renders marked messages, and keeps each rewrite with which the template loses fewer marks."""
    marks = _Marks()
    marked = [marks.add(f"message {i} (role {x['role']!r:.40})", x) for i, x in enumerate(messages)]
    if describe:
        messages, marked = describe(messages), [marks.add("the tools", x) for x in describe(marked)]
    tools, tool_mark = template.variables["tools"], _mark(len(marks))
    tools = tools and [*tools[:-1], _renamed(tools[-1], tool_mark)]

    def attempt(some: list[Json]) -> _Trial:
        text = template.trial([*map(_with_unread_field, some)], tools=tools)
        shown = _MARK.findall(text) if text and _UNREAD not in text else []
        return _Trial(messages=some, text=text, lost=marks.keys() - shown)

    def better(best: _Trial, rewrite: rewrites.Rewrite) -> _Trial:
        if not best.lost or (changed := rewrite(best.messages, best.has_lost)) == best.messages:
            return best
        return min(best, attempt(changed), key=lambda trial: len(trial.lost))

    # A template's own error stands, unless it is about a role's name or the system message.
    best = better(attempt(marked), rewrites.developer_as_system)
    best = better(best, rewrites.one_system_message)
    if best.text is None:
        text = template.render(messages)  # It raises that error, unless only the marks caused it.
        marks.refuse({mark for mark, (_, x) in marks.items() if x.strip() not in text})
        return FittedMessages(messages, text)
    for rewrite in (  # The least intrusive come first.
        rewrites.text_as_a_part,
        rewrites.one_system_message,
        rewrites.system_in_first_question,
        rewrites.calls_apart,
        rewrites.text_after_calls,
        functools.partial(rewrites.calls_as_text, calls),
        rewrites.results_as_questions,
    ):
        best = better(best, rewrite)
    marks.refuse(best.lost)
    if best.messages is not marked:
        messages = [_with_texts(x, _unmarked, lambda _: _unmarked) for x in best.messages]
    text = best.text or ""
    _, tag, after = text.rpartition(_TAG)
    # A template may also show the tools in a way of its own, with no names.
    is_unnamed = bool(tools) and tool_mark not in text
    ignores_tools = is_unnamed and text == template.trial(best.messages, tools=None)
    return FittedMessages(messages, after[_DIGITS:] if tag else text, ignores_tools=ignores_tools)


class _Marks(dict[str, tuple[str, str]]):
    """For each mark, what an error calls the thing that has it, and that thing's text."""

    def add(self, what: str, message: Json) -> Json:
        """Returns the message with a new mark in each text and call."""

        def marked(text: str) -> str:
            if not text.strip():
                return text
            self[mark := _mark(len(self))] = what, text
            # Either end of an assistant's text may be reasoning, which a template may drop.
            return mark + text + mark if message["role"] == "assistant" else text + mark

        def marker_of_call(name: str) -> _Change:
            self[mark := _mark(len(self))] = f"a tool call of {what}", name
            return lambda text: text + mark

        return _with_texts(message, marked, marker_of_call)

    def refuse(self, lost: set[str]) -> None:
        if lost:
            raise ValueError(
                f"this model's chat template leaves out {self[min(lost)][0]}, so the model would "
                "not see it: change or remove it, or give the model plain text"
            )


def _mark(number: int) -> str:
    return f"{_TAG}{number:0{_DIGITS}}"


def _renamed(tool: Json, mark: str) -> Json:
    function = function_of(tool) | {"name": function_of(tool)["name"] + mark}
    return tool | {"function": function} if "function" in tool else function


def _with_texts(message: Json, change: _Change, change_for: Callable[[str], _Change]) -> Json:
    """Changes the content with ``change``, and each call with ``change_for`` its name."""
    if isinstance(content := message["content"], str):
        changed = message | {"content": change(content)}
    else:
        changed = message | {"content": [part | {"text": change(part["text"])} for part in content]}
    if calls := message.get("tool_calls"):
        changed["tool_calls"] = [_changed_call(x, change_for(x["function"]["name"])) for x in calls]
    return changed


def _changed_call(call: Json, change: _Change) -> Json:
    """Changes a call's name and text arguments. For some tools, a template shows only those."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    changed = {key: change(x) if isinstance(x, str) else x for key, x in arguments.items()}
    return call | {"function": {"name": change(name), "arguments": type(arguments)(changed)}}


def _with_unread_field(message: Json) -> Json:
    if isinstance(content := message["content"], str):
        return message
    return message | {"content": [part | {"unread": _UNREAD} for part in content]}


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
