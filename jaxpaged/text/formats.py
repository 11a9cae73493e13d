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
    """As the model wrote it, and not yet checked."""

    name: Any
    arguments: Any
    id: Any = None


class ReasoningFormat(NamedTuple):
    sign: str  # In a template or a vocabulary, it shows that the model uses this format.
    opener: str
    closer: str
    ending: str  # The closer, with the white space that models write around it.
    # It is one channel among others: it may follow content, and a call ends it.
    is_channel: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return self.sign, self.opener, self.closer

    def is_named_in(self, text: str) -> bool:
        return any(marker in text for marker in self.markers)


class CallFormat(NamedTuple):
    """``read`` takes what follows the opener, and raises ``ValueError`` if that is malformed."""

    sign: str
    opener: str
    closer: str | None  # Without one, a call ends where its brackets close.
    read: Callable[[str, Functions], list[Call]]
    write: Callable[[str, Json], str]  # A whole call, from its name and its arguments.
    quote: str | None = '"'  # Between two of these, a marker is plain text.
    labels: tuple[str, ...] = ()  # Markers within a call.
    bare: bool = False  # JSON that starts a reply may be a call, with no opener.
    only_offered: bool = False  # A call of any other function is plain text.
    ends_reasoning: bool = False  # Its models may call without closing their reasoning.


class ReplyFormat(NamedTuple):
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
    """The template comes first, since a fine-tune keeps the tokens of its base."""

    def first(formats: tuple[Any, ...]) -> Any:
        by_template = (x for x in formats if x.sign in template)
        return next(by_template, None) or next((x for x in formats if is_token(x.sign)), None)

    return ReplyFormat(first(_REASONING), first(_CALLS))


def _json_call(value: Any) -> Call:
    if not isinstance(value, dict):
        raise ValueError("a call is an object")
    arguments = value.get("arguments", value.get("parameters", {}))
    if value.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError("its other fields would be lost")
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return Call(value.get("name"), arguments, value.get("id"))


def _whole(pattern: str, text: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text.strip(), re.DOTALL):
        return match
    raise ValueError("it has the wrong shape")


def _hermes(text: str, _: Functions) -> list[Call]:
    """``{"name": "add", "arguments": {"a": 1}}``. Llama says ``parameters``."""
    return [_json_call(json.loads(text))]


def _mistral(text: str, _: Functions) -> list[Call]:
    """``[{"name": "add", "arguments": {"a": 1}}]``, or ``add[ARGS]{"a": 1}``."""
    if text.lstrip().startswith("["):
        return [_json_call(value) for value in json.loads(text)]
    match = _whole(r"([^\s\[]+)(?:\[CALL_ID\](\w*))?\[ARGS\](.*)", text)
    return [Call(match[1], json.loads(match[3]), match[2])]


_GEMMA_QUOTE = '<|"|>'
_BARE_KEY = re.compile(r'(?<=[{,])([^{}\[\],:"]+):')


def _gemma(text: str, _: Functions) -> list[Call]:
    """``call:add{a:1,b:<|"|>two<|"|>}``, which is JSON but for its keys and strings."""
    match = _whole(r"call:([^\s{]+)(\{.*)", text)
    parts = match[2].split(_GEMMA_QUOTE)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = [_BARE_KEY.sub(_quoted_key, part) for part in parts[::2]]
    return [Call(match[1], json.loads("".join(parts)))]


def _quoted_key(match: re.Match[str]) -> str:
    return json.dumps(match[1].strip()) + ":"


def _xml(text: str, functions: Functions) -> list[Call]:
    """``<function=add><parameter=a>1</parameter></function>``. The schema gives the types."""
    function = _whole(r"<function=([^>\n]+)>(.*)</function>", text)
    *parameters, rest = function[2].split("</parameter>")
    if rest.strip():
        raise ValueError("a parameter is not closed")
    arguments = {}
    for parameter in parameters:
        name, value = _whole(r"<parameter=([^>\n]+)>\n?(.*)\$", parameter + "$").groups()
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


_THINK = ReasoningFormat("<think>", "<think>", "</think>", "\n</think>\n\n")
_REASONING = (
    ReasoningFormat("<|channel>", "<|channel>thought", "<channel|>", "<channel|>", is_channel=True),
    _THINK,
    _THINK._replace(sign="</think>"),
    ReasoningFormat("[THINK]", "[THINK]", "[/THINK]", "[/THINK]"),
)
# Also for a model that has no format of its own.
JSON_CALLS = CallFormat("<tool_call>", "<tool_call>", "</tool_call>", _hermes, _write_hermes)
# Llama 3's. Only its name tells this call from an answer.
BARE_CALLS = CallFormat(
    "<|python_tag|>", "<|python_tag|>", None, _hermes, _write_llama, bare=True, only_offered=True
)
_LABELS = ("[ARGS]", "[CALL_ID]")
_CALLS = (
    CallFormat("<|tool_call>", "<|tool_call>", "<tool_call|>", _gemma, _write_gemma, _GEMMA_QUOTE),
    CallFormat(
        "<parameter=", "<tool_call>", "</tool_call>", _xml, _write_xml, None, ends_reasoning=True
    ),
    JSON_CALLS,
    CallFormat("[TOOL_CALLS]", "[TOOL_CALLS]", None, _mistral, _write_mistral, labels=_LABELS),
    BARE_CALLS,
    BARE_CALLS._replace(sign="ipython"),
)
