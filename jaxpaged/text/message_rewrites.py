"""Other ways to say the same conversation, for a template that leaves some of it out.

Each takes the messages, and ``is_lost``, which says whether the template left out part of one.
"""

import itertools
import json
from collections.abc import Callable

from jaxpaged.text.call_formats import CallFormat
from jaxpaged.text.messages import Json, function_of, text_of

IsLost = Callable[[Json], bool]
Rewrite = Callable[[list[Json], IsLost], list[Json]]

_INSTRUCTIONS = ("system", "developer")


def developer_as_system(messages: list[Json], is_lost: IsLost) -> list[Json]:
    return [
        x | {"role": "system"} if x["role"] == "developer" and is_lost(x) else x for x in messages
    ]


def one_system_message(messages: list[Json], is_lost: IsLost) -> list[Json]:
    instructions, others = _instructions_and_others(messages)
    if not any(map(is_lost, instructions)):
        return messages
    return [_joined(instructions[0], instructions) | {"role": "system"}, *others]


def system_in_first_question(messages: list[Json], is_lost: IsLost) -> list[Json]:
    instructions, others = _instructions_and_others(messages)
    return _before_question(instructions, others) if any(map(is_lost, instructions)) else messages


def text_as_a_part(messages: list[Json], is_lost: IsLost) -> list[Json]:
    return [x | {"content": [part_of(x)]} if text_of(x) and is_lost(x) else x for x in messages]


def calls_apart(messages: list[Json], is_lost: IsLost) -> list[Json]:
    """Gives a message's text, and each of its calls, a turn of its own."""
    changed = []
    for message in messages:
        if "tool_calls" not in message or not is_lost(message):
            changed.append(message)
            continue
        if text_of(message).strip():
            changed.append(_without_calls(message))
        changed += [message | {"content": "", "tool_calls": [x]} for x in message["tool_calls"]]
    return changed


def text_after_calls(messages: list[Json], is_lost: IsLost) -> list[Json]:
    """Joins the assistant's texts between two questions, for a template that takes only one."""
    changed: list[Json] = []
    for _, group in itertools.groupby(messages, lambda x: x["role"] in ("assistant", "tool")):
        turn = list(group)
        said = [x for x in turn if x["role"] == "assistant" and text_of(x).strip()]
        if any("tool_calls" in x and is_lost(x) for x in said):
            text = _without_calls(_joined(said[-1], said))
            work = [x for x in turn if "tool_calls" in x or x["role"] == "tool"]
            work = [x | {"content": ""} if "tool_calls" in x else x for x in work]
            is_answered = turn[-1]["role"] == "assistant" and "tool_calls" not in turn[-1]
            turn = [*work, text] if is_answered else [text, *work]
        changed += turn
    return changed


def calls_as_text(form: CallFormat, messages: list[Json], is_lost: IsLost) -> list[Json]:
    def written(message: Json) -> Json:
        functions = [call["function"] for call in message["tool_calls"]]
        calls = form.join([form.write(x["name"], x["arguments"]) for x in functions])
        return _without_calls(_joined(message, [message, {"content": calls}], "\n"))

    return [written(x) if "tool_calls" in x and is_lost(x) else x for x in messages]


def results_as_questions(messages: list[Json], is_lost: IsLost) -> list[Json]:
    """Joins tool results and the user's messages beside them into one turn, so roles alternate."""

    def shown(message: Json) -> Json:
        if message["role"] != "tool":
            return message
        return {"content": f"<tool_response>\n{text_of(message)}\n</tool_response>"}

    changed: list[Json] = []
    for _, group in itertools.groupby(messages, lambda x: x["role"] in ("user", "tool")):
        turn = list(group)
        if any(x["role"] == "tool" and is_lost(x) for x in turn):
            turn = [_joined({"role": "user", "content": ""}, [*map(shown, turn)], "\n")]
        changed += turn
    return changed


def with_tools_described(
    tools: list[Json], form: CallFormat, as_system: bool, messages: list[Json]
) -> list[Json]:
    """Describes the tools in the first message, and shows earlier calls in the same form."""
    lines = [
        "You can call these functions:",
        *(json.dumps(function_of(tool), ensure_ascii=False) for tool in tools),
        "To call one, write its name and its arguments in this form, and wait for the result:",
        form.write("function_name", {"argument_name": "value"}),
    ]
    description = {"role": "system", "content": "\n".join(lines)}
    if not form.expects_description:
        messages = results_as_questions(calls_as_text(form, messages, bool), bool)
    if not as_system:
        return _before_question([description], messages)
    first, *rest = messages
    if first["role"] in _INSTRUCTIONS:
        return [_joined(first, [first, description]), *rest]
    return [description, *messages]


def part_of(message: Json) -> Json:
    """Returns all of a message's text as one content part."""
    return {"type": "text", "text": text_of(message)}


def _instructions_and_others(messages: list[Json]) -> tuple[list[Json], list[Json]]:
    instructions = [x for x in messages if x["role"] in _INSTRUCTIONS]
    return instructions, [x for x in messages if x["role"] not in _INSTRUCTIONS]


def _before_question(added: list[Json], messages: list[Json]) -> list[Json]:
    for index, message in enumerate(messages):
        if message["role"] == "user":
            return [*messages[:index], _joined(message, [*added, message]), *messages[index + 1 :]]
    return [_joined({"role": "user", "content": ""}, added), *messages]


def _joined(into: Json, messages: list[Json], between: str = "\n\n") -> Json:
    joined = into | {"content": between.join(filter(None, map(text_of, messages)))}
    return joined if isinstance(into["content"], str) else joined | {"content": [part_of(joined)]}


def _without_calls(message: Json) -> Json:
    return {name: value for name, value in message.items() if name != "tool_calls"}
