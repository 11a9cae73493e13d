"""Adapts a conversation to gpt-oss's template, which can write only part of the harmony format.

It shows one call a message, names each result after the last call, has no place for the text
beside a call, and takes every tool for a function with a description.
"""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Collection

from jaxpaged.text import harmony
from jaxpaged.text.harmony import ANALYSIS, ASSISTANT, CHANNEL, COMMENTARY, END, FINAL, MESSAGE
from jaxpaged.text.messages import REASONING_FIELDS, ChatOptions, Json, function_of, text_of

_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_BODY = r"((?:(?!<\|(?:end|call|start)\|>).)*+)"
_FINAL_BEFORE_CALL = re.compile(
    re.escape(FINAL) + _BODY + f"(?={re.escape(END + ASSISTANT)} to=)", re.DOTALL
)


def adapted_options(options: ChatOptions) -> ChatOptions:
    """Gives each tool a wrapper and a description, and the effort a level that the model knows."""
    tools = options.tools and [
        {"type": "function", "function": function_of(x) | {"description": _description(x)}}
        for x in options.tools
    ]
    variables = options.variables
    if nearest := _NEAREST_EFFORT.get(str(variables.get("reasoning_effort"))):
        variables = variables | {"reasoning_effort": nearest}
    return dataclasses.replace(options, tools=tools, variables=variables)


def _description(tool: Json) -> str:
    return function_of(tool).get("description", "")


def built_in_functions(variables: Json) -> list[str]:
    """Returns what the model may call because the template's ``builtin_tools`` offers it."""
    offered = variables.get("builtin_tools")
    listed = offered if isinstance(offered, list) else []
    return [name for tool, names in harmony.BUILT_IN.items() if tool in listed for name in names]


def adapted_messages(messages: list[Json]) -> list[Json]:
    """Gives each call a message of its own, with its result next."""
    answers = (i for i, x in enumerate(messages) if x["role"] == "assistant" and not _calls(x))
    last_answer = max(answers, default=-1)
    adapted: list[Json] = []
    waiting: list[Json] = []  # The messages of the calls that are still to be shown.
    for index, message in enumerate(messages):
        if message["role"] == "tool" and waiting:
            named = message.get("tool_call_id")
            at = next((i for i, x in enumerate(waiting) if _calls(x)[0].get("id") == named), 0)
            if at:  # The reasoning stays with whichever call is shown first.
                first, other = waiting[0], waiting[at]
                waiting[0] = first | {"tool_calls": _calls(other)}
                waiting[at] = other | {"tool_calls": _calls(first)}
            adapted += [waiting.pop(0), message]
            continue
        adapted += waiting
        waiting = []
        if calls := _calls(message):
            *preamble, first = _with_preamble(message, is_answered=index < last_answer)
            adapted += preamble
            waiting = [first | {"tool_calls": calls[:1]}]
            waiting += [{"role": "assistant", "content": "", "tool_calls": [x]} for x in calls[1:]]
        else:
            adapted.append(message)
    return adapted + waiting


def _calls(message: Json) -> list[Json]:
    return message.get("tool_calls", []) if message["role"] == "assistant" else []


def _with_preamble(message: Json, is_answered: bool) -> list[Json]:
    """Moves the text beside calls to where the template shows it."""
    if not (text := text_of(message)):
        return [message]
    if is_answered:  # The template drops such a turn's reasoning.
        return [{"role": "assistant", "content": text}, message | {"content": ""}]
    # As a message of its own it would pass for an answer, and this turn's reasoning would be lost.
    thought = message.get("thinking", "") + END + ASSISTANT + COMMENTARY + text
    return [message | {"content": ""} | dict.fromkeys(REASONING_FIELDS, thought)]


def repaired(text: str, built_in: Collection[str]) -> str:
    """Gives preambles, and the messages of built-in tools, the headers that the model writes."""
    text = text.replace(ASSISTANT + ANALYSIS + END + ASSISTANT + COMMENTARY, ASSISTANT + COMMENTARY)
    text = _FINAL_BEFORE_CALL.sub(lambda match: COMMENTARY + match[1], text)
    for name in built_in:
        as_function = harmony.NAMESPACE + name
        call = re.escape(f"{ASSISTANT} to={as_function}{CHANNEL}commentary json{MESSAGE}")
        text = re.sub(call + _BODY, functools.partial(_built_in_call, name), text)
        text = text.replace(
            f"{harmony.START}{as_function} to=assistant{COMMENTARY}",
            f"{harmony.START}{name} to=assistant{ANALYSIS}",
        )
    return text


def _built_in_call(name: str, match: re.Match[str]) -> str:
    body = match[1]
    if name == harmony.PYTHON:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # Then it has no code to show.
            body = str(json.loads(body)["code"])
    return f"{ASSISTANT}{CHANNEL}analysis to={name} code{MESSAGE}{body}"


def opening_in(text: str) -> str:
    """Returns the assistant's message that a text leaves unfinished."""
    _, start, rest = text.rpartition(harmony.START)
    is_ended = any(x in rest for x in (END, *harmony.REPLY_ENDS))
    return start + rest if (start + rest).startswith(ASSISTANT) and not is_ended else ""
