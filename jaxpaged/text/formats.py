"""How each family of models writes its reasoning and its tool calls."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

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


class CallFormat(NamedTuple):
    """``read`` takes what follows the opener, and raises ``ValueError`` if that is malformed."""

    sign: str
    opener: str
    closer: str | None  # Without one, a call ends where its brackets close.
    read: Callable[[str, Functions], list[Call]]
    quote: str | None = '"'  # Between two of these, a marker is plain text.
    labels: tuple[str, ...] = ()  # Markers within a call.
    bare: bool = False  # JSON that starts a reply may be a call, with no opener.


class ReplyFormat(NamedTuple):
    reasoning: ReasoningFormat | None = None
    calls: CallFormat | None = None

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
    """``{"name": "add", "arguments": {"a": 1}}``"""
    return [_json_call(json.loads(text))]


def _llama(text: str, functions: Functions) -> list[Call]:
    """``{"name": "add", "parameters": {"a": 1}}``, which only its name tells from an answer."""
    call = _json_call(json.loads(text))
    if not (isinstance(call.name, str) and call.name in functions):
        raise ValueError("no such function was offered")
    return [call]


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
        schema: Any = functions
        for key in (function[1], "parameters", "properties", name, "type"):
            schema = schema.get(key) if isinstance(schema, Mapping) else None
        arguments[name] = _typed(value.removesuffix("\n"), schema)
    return [Call(function[1], arguments)]


def _typed(text: str, kind: Any) -> Any:
    if "string" in (kind if isinstance(kind, list) else [kind]):
        return text
    try:  # The template writes these three as Python does.
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


_REASONING = (
    ReasoningFormat("<|channel>", "<|channel>thought", "<channel|>"),
    ReasoningFormat("<think>", "<think>", "</think>"),
    ReasoningFormat("</think>", "<think>", "</think>"),
    ReasoningFormat("[THINK]", "[THINK]", "[/THINK]"),
)
_LLAMA = CallFormat("<|python_tag|>", "<|python_tag|>", None, _llama, bare=True)
_CALLS = (
    CallFormat("<|tool_call>", "<|tool_call>", "<tool_call|>", _gemma, _GEMMA_QUOTE),
    CallFormat("<parameter=", "<tool_call>", "</tool_call>", _xml, quote=None),
    CallFormat("<tool_call>", "<tool_call>", "</tool_call>", _hermes),
    CallFormat("[TOOL_CALLS]", "[TOOL_CALLS]", None, _mistral, labels=("[ARGS]", "[CALL_ID]")),
    _LLAMA,
    _LLAMA._replace(sign="ipython"),
)
