"""Brings messages and tools, as clients send them, to the one plain form that templates get.

Everything is copied as JSON, so that a template reaches no live object.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxpaged import validate
from jaxpaged.errors import TooLong
from jaxpaged.validate import MAX_TEXT_LENGTH

MAX_MESSAGES = 16_384
MAX_TOOLS = 1_024
MAX_NESTING = 64
MAX_VALUES = 2**20

Json = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # Each template reads one.
_TOO_DEEP = f"is nested over the limit of {MAX_NESTING} levels: flatten it"
_EXAMPLE = "such as {'role': 'user', 'content': 'Hello'}"
_TOOL_EXAMPLE = "such as {'type': 'function', 'function': {'name': 'add', 'parameters': {...}}}"


@dataclasses.dataclass(frozen=True)
class ChatOptions:
    """The keywords that go with messages."""

    tools: list[Json] | None = None
    variables: Json = dataclasses.field(default_factory=dict)
    continues: bool = False

    @classmethod
    def of(
        cls,
        tools: Tools | None,
        chat_template_kwargs: Mapping[str, Any] | None,
        continue_final_message: bool,
    ) -> "ChatOptions":
        continues = validate.flag("continue_final_message", continue_final_message)
        plain, variables = _plain_tools(tools), _plain_variables(chat_template_kwargs)
        return cls(tools=plain, variables=variables, continues=continues)

    def check_unused(self, what: str) -> None:
        if self != ChatOptions():
            raise ValueError(
                "tools, chat_template_kwargs and continue_final_message go with messages, "
                f"which {what} is not: give messages, or leave them out"
            )


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def plain_messages(messages: Messages, options: ChatOptions) -> list[Json]:
    """Returns checked copies. ``content`` is a str or text parts, and no other field is empty."""
    validate.instance("messages", messages, list | tuple, f"a list of dicts {_EXAMPLE}")
    if not messages:
        raise ValueError(f"messages is empty: give at least one, {_EXAMPLE}")
    if len(messages) > MAX_MESSAGES:
        raise TooLong(
            f"{len(messages):,} messages are over the limit of {MAX_MESSAGES:,}: drop the oldest"
        )
    given = [*(options.tools or ()), options.variables]
    named = [(f"message {index}", x) for index, x in enumerate(messages)]
    _check_size(*(("the tools and chat_template_kwargs", x) for x in given), *named)
    plain = [_plain_message(what, x) for what, x in named]
    _update_function_results(plain)
    return plain


def function_of(tool: Json) -> Json:
    """Returns a tool's function, which may have been given with no wrapper."""
    return tool.get("function", tool)


def text_of(message: Json) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def json_copy(what: str, value: Any) -> Any:
    _check_size((what, value))
    return _copy(what, value)


def _check_size(*named: tuple[str, Any]) -> None:
    """Raises if the values together pass a limit. It copies nothing, since a copy could be huge."""
    characters = values = 0
    pending: list[tuple[str, Any, int]] = [(what, [value], 0) for what, value in reversed(named)]
    while pending:
        what, items, depth = pending.pop()
        for item in items:
            if isinstance(item, str):
                characters += len(item)
            elif isinstance(item, int):
                characters += item.bit_length() // 4
            elif isinstance(item, dict | list | tuple | Mapping):
                if depth == MAX_NESTING:
                    raise ValueError(f"{what} {_TOO_DEEP}")
                if (values := values + len(item)) > MAX_VALUES:
                    raise _over(what, f"{MAX_VALUES:,} JSON values")
                parts = item if isinstance(item, list | tuple) else [*item, *item.values()]
                pending.append((what, parts, depth + 1))
        if characters > MAX_TEXT_LENGTH:
            raise _over(what, f"{MAX_TEXT_LENGTH:,} characters")


def _over(what: str, limit: str) -> ValueError:
    return TooLong(f"with {what}, the conversation is over the limit of {limit}: shorten it")


def _copy(what: str, value: Any) -> Any:
    """Copies, as JSON, a value whose size has been checked."""
    try:
        return json.loads(_ENCODER.encode(value))
    except TypeError as error:
        raise TypeError(f"{what} must hold only JSON values: {error}") from None


def _as_dict(value: Any) -> Json:
    if not isinstance(value, Mapping):
        raise TypeError(f"it has a value of type {type(value).__name__}")
    return dict(value)


# A value that contains itself is refused for its nesting.
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=_as_dict)


def _plain_message(what: str, message: Any) -> Json:
    validate.instance(what, message, Mapping, f"a dict {_EXAMPLE}")
    if not (isinstance(message.get("role"), str) and message["role"]):
        raise ValueError(f"{what} needs a 'role' that is a str, {_EXAMPLE}")
    fields = _without_empty(_copy(what, message))
    # OpenAI's two other places for what an assistant said, which templates do not read.
    if "function_call" in fields and "tool_calls" not in fields:
        fields["tool_calls"] = [fields.pop("function_call")]
    if "refusal" in fields and "content" not in fields:
        fields["content"] = fields.pop("refusal")
    if thoughts := [fields.pop(name) for name in REASONING_FIELDS if name in fields]:
        if not all(isinstance(x, str) and x == thoughts[0] for x in thoughts):
            raise ValueError(f"{what} must have one str as its {', '.join(REASONING_FIELDS)}")
        fields |= dict.fromkeys(REASONING_FIELDS, thoughts[0])
    if "tool_calls" in fields:
        calls = validate.sequence(f"tool_calls in {what}", fields["tool_calls"])
        fields["tool_calls"] = [
            _plain_call(f"tool call {index} of {what}", x) for index, x in enumerate(calls)
        ]
    may_be_silent = "content" in message or thoughts or "tool_calls" in fields
    content = fields.setdefault("content", "" if may_be_silent else None)
    if isinstance(content, list):
        fields["content"] = [_plain_part(what, part) for part in content]
    elif not isinstance(content, str):
        raise ValueError(f"{what} needs a 'content' that is a str, {_EXAMPLE}")
    return fields


def _update_function_results(messages: list[Json]) -> None:
    """Turns the role ``function`` into ``tool``, with ids by which templates find the calls."""
    for index, message in enumerate(messages):
        if message["role"] != "function":
            continue
        message["role"] = "tool"
        if index and len(calls := messages[index - 1].get("tool_calls", ())) == 1:
            # Mistral's templates take only ids of nine letters or digits.
            name = calls[0].setdefault("id", message.get("tool_call_id", f"call{index:05}"))
            message.setdefault("tool_call_id", name)


def _plain_part(what: str, part: Any) -> Json:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    raise ValueError(f"{what} has 'content' other than text, which is all that models read")


def _plain_call(what: str, call: Any) -> Json:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f"{what} needs a 'function' with a 'name' and 'arguments'")
    arguments = function.get("arguments")
    if arguments in (None, ""):
        arguments = {}
    elif isinstance(arguments, str):
        try:
            arguments = json_copy("it", json.loads(arguments))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the arguments of {what} must be a JSON object ({error})") from None
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of {what} must be a JSON object, not {arguments!r:.80}")
    named = {"name": function["name"], "arguments": _Arguments(arguments)}
    return _without_empty({"id": call.get("id"), "type": "function", "function": named})


class _Arguments(dict):
    """A call's arguments, which become JSON text if a template adds them to a string."""

    def __add__(self, text: str) -> str:
        return json.dumps(self, ensure_ascii=False) + text

    def __radd__(self, text: str) -> str:
        return text + json.dumps(self, ensure_ascii=False)


def _plain_tools(tools: Any) -> list[Json] | None:
    if tools is None:
        return None
    if len(listed := validate.sequence("tools", tools)) > MAX_TOOLS:
        raise ValueError(f"{len(listed):,} tools are over the limit of {MAX_TOOLS:,}: give fewer")
    named = [(f"tool {index}", tool) for index, tool in enumerate(listed)]
    _check_size(*named)
    return [_plain_tool(what, tool) for what, tool in named] or None


def _plain_tool(what: str, tool: Any) -> Json:
    validate.instance(what, tool, Mapping, f"a dict {_TOOL_EXAMPLE}")
    plain = _copy(what, tool)
    function = function_of(plain)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f"{what} needs a function with a 'name', {_TOOL_EXAMPLE}")
    for fields in (plain, function):
        for name in [name for name, value in fields.items() if value is None]:
            del fields[name]
    return plain


def _plain_variables(variables: Any) -> Json:
    if variables is None:
        return {}
    validate.instance("chat_template_kwargs", variables, Mapping, "a dict")
    for name in ("messages", "tools", "continue_final_message"):
        if name in variables:
            raise ValueError(f"{name} cannot be in chat_template_kwargs: pass it as an argument")
    return json_copy("chat_template_kwargs", variables)


def _without_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}
