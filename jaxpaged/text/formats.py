"""How each family of models writes its reasoning and its tool calls."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxpaged.text.argument_types import typed_arguments
from jaxpaged.text.messages import Json

Functions = Mapping[str, Json]  # The schemas that were offered, by name.


class Call(NamedTuple):
    """A tool call as the model wrote it, not yet checked."""

    name: Any
    arguments: Any
    id: Any = None


class ReasoningFormat(NamedTuple):
    """The markers around a family's reasoning."""

    signature: str  # Text in a template or a vocabulary that shows a model to use this format.
    opener: str
    closer: str
    ending: str  # The closer, with the white space that models write around it.
    # It is one channel among others: it may follow content, and a call ends it.
    is_channel: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return self.signature, self.opener, self.closer

    def is_named_in(self, text: str) -> bool:
        return any(marker in text for marker in self.markers)


class CallFormat(NamedTuple):
    """How a family writes tool calls. ``read`` raises ``ValueError`` for a malformed one."""

    signature: str
    opener: str
    read: Callable[[str, Functions], list[Call]]  # Parses what follows the opener.
    write: Callable[[str, Json], str]  # Writes a whole call, from its name and its arguments.
    closer: str | None = None  # Without one, a call ends where its brackets close.
    quote: str | None = '"'  # Between two of these, a marker is plain text.
    labels: tuple[str, ...] = ()  # Markers within a call.
    bare: bool = False  # JSON that starts a reply may be a call, with no opener.
    only_offered: bool = False  # A call of any other function is plain text.
    ends_reasoning: bool = False  # Its models may call without closing their reasoning.


class ReplyFormat(NamedTuple):
    """A model's formats for reasoning and for calls, where it has them."""

    reasoning: ReasoningFormat | None = None
    calls: CallFormat | None = None

    @property
    def call_ends_reasoning(self) -> bool:
        reasoning, calls = self
        return bool(reasoning and calls and (reasoning.is_channel or calls.ends_reasoning))

    @property
    def markers(self) -> list[str]:
        found: list[str | None] = []
        if self.reasoning:
            found += [self.reasoning.opener, self.reasoning.closer]
        if self.calls:
            found += [self.calls.opener, self.calls.closer, self.calls.quote, *self.calls.labels]
        return [marker for marker in found if marker]


def choose_format(template: str, is_token: Callable[[str], bool]) -> ReplyFormat:
    """Finds a model's formats. The template wins, since a fine-tune keeps its base's tokens."""

    def first(formats: tuple[Any, ...]) -> Any:
        by_template = (x for x in formats if x.signature in template)
        return next(by_template, None) or next((x for x in formats if is_token(x.signature)), None)

    return ReplyFormat(first(_REASONING), first(_CALLS))


def _json_call(value: Any) -> Call:
    if not isinstance(value, dict):
        raise ValueError("a call is an object")
    arguments = value.get("arguments", value.get("parameters", {}))
    if value.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError("its other fields would be lost")
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return Call(name=value.get("name"), arguments=arguments, id=value.get("id"))


def _match(pattern: str, text: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text.strip(), re.DOTALL):
        return match
    raise ValueError("it has the wrong shape")


def _read_hermes(text: str, _: Functions) -> list[Call]:
    """Parses ``{"name": "add", "arguments": {"a": 1}}``. Llama says ``parameters``."""
    return [_json_call(json.loads(text))]


def _read_mistral(text: str, _: Functions) -> list[Call]:
    """Parses ``[{"name": "add", "arguments": {"a": 1}}]``, or ``add[ARGS]{"a": 1}``."""
    if text.lstrip().startswith("["):
        return [_json_call(value) for value in json.loads(text)]
    match = _match(r"([^\s\[]+)(?:\[CALL_ID\](\w*))?\[ARGS\](.*)", text)
    return [Call(name=match[1], arguments=json.loads(match[3]), id=match[2])]


_GEMMA_QUOTE = '<|"|>'
_BARE_KEY = re.compile(r'(?<=[{,])([^{}\[\],:"]+):')


def _read_gemma(text: str, _: Functions) -> list[Call]:
    """Parses ``call:add{a:1,b:<|"|>two<|"|>}``, which is JSON but for its keys and strings."""
    match = _match(r"call:([^\s{]+)(\{.*)", text)
    parts = match[2].split(_GEMMA_QUOTE)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = [_BARE_KEY.sub(_quoted_key, part) for part in parts[::2]]
    return [Call(match[1], json.loads("".join(parts)))]


def _quoted_key(match: re.Match[str]) -> str:
    return json.dumps(match[1].strip()) + ":"


def _read_xml(text: str, functions: Functions) -> list[Call]:
    """Parses ``<function=add><parameter=a>1</parameter></function>``, typed by the schema."""
    function = _match(r"<function=([^>\n]+)>(.*)</function>", text)
    *parameters, rest = function[2].split("</parameter>")
    if rest.strip():
        raise ValueError("a parameter is not closed")
    arguments = {}
    for parameter in parameters:
        name, value = _match(r"<parameter=([^>\n]+)>\n?(.*)\$", parameter + "$").groups()
        arguments[name] = value.removesuffix("\n")
    schema = functions.get(function[1], {}).get("parameters")
    return [Call(function[1], typed_arguments(arguments, schema))]


_dumps = functools.partial(json.dumps, ensure_ascii=False)


def _write_hermes(name: str, arguments: Json) -> str:
    return f"<tool_call>\n{_dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def _write_llama(name: str, arguments: Json) -> str:
    return _dumps({"name": name, "parameters": arguments})


def _write_mistral(name: str, arguments: Json) -> str:
    return "[TOOL_CALLS]" + _dumps([{"name": name, "arguments": arguments}])


def _write_gemma(name: str, arguments: Json) -> str:
    def notation(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{notation(x)}" for key, x in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(notation, value)) + "]"
        return _GEMMA_QUOTE + value + _GEMMA_QUOTE if isinstance(value, str) else _dumps(value)

    return f"<|tool_call>call:{name}{notation(arguments)}<tool_call|>"


def _write_xml(name: str, arguments: Json) -> str:
    parameters = "".join(
        f"<parameter={key}>\n{x if isinstance(x, str) else _dumps(x)}\n</parameter>\n"
        for key, x in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


_THINK = ReasoningFormat(
    signature="<think>", opener="<think>", closer="</think>", ending="\n</think>\n\n"
)
_REASONING = (
    ReasoningFormat(
        signature="<|channel>",
        opener="<|channel>thought",
        closer="<channel|>",
        ending="<channel|>",
        is_channel=True,
    ),
    _THINK,
    _THINK._replace(signature="</think>"),
    ReasoningFormat(signature="[THINK]", opener="[THINK]", closer="[/THINK]", ending="[/THINK]"),
)
# Qwen's, which also serves a model that has no format of its own.
JSON_CALLS = CallFormat(
    signature="<tool_call>",
    opener="<tool_call>",
    closer="</tool_call>",
    read=_read_hermes,
    write=_write_hermes,
)
# Llama 3's. Only the function's name tells this call from an answer.
BARE_CALLS = CallFormat(
    signature="<|python_tag|>",
    opener="<|python_tag|>",
    read=_read_hermes,
    write=_write_llama,
    bare=True,
    only_offered=True,
)
_CALLS = (
    CallFormat(
        signature="<|tool_call>",
        opener="<|tool_call>",
        closer="<tool_call|>",
        read=_read_gemma,
        write=_write_gemma,
        quote=_GEMMA_QUOTE,
    ),
    JSON_CALLS._replace(
        signature="<parameter=", read=_read_xml, write=_write_xml, quote=None, ends_reasoning=True
    ),
    JSON_CALLS,
    CallFormat(
        signature="[TOOL_CALLS]",
        opener="[TOOL_CALLS]",
        read=_read_mistral,
        write=_write_mistral,
        labels=("[ARGS]", "[CALL_ID]"),
    ),
    BARE_CALLS,
    BARE_CALLS._replace(signature="ipython"),
)
