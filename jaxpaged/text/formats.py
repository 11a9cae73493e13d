"""How each family of models writes its reasoning and its tool calls."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxpaged.sampling.schema.references import Schema, part
from jaxpaged.sampling.schema.values import Values, values_of_property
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
        reasoning, calls = self
        found: list[str | None] = [reasoning.opener, reasoning.closer] if reasoning else []
        found += [calls.opener, calls.closer, calls.quote, *calls.labels] if calls else []
        return [marker for marker in found if marker]


def choose_format(template: str, is_token: Callable[[str], bool]) -> ReplyFormat:
    """Finds a model's formats. The template wins, since a fine-tune keeps its base's tokens."""

    def first(formats: Mapping[str, Any]) -> Any:
        signatures = [x for x in formats if x in template] or [*filter(is_token, formats)]
        return formats[signatures[0]] if signatures else None

    return ReplyFormat(first({x.signature: x for x in _REASONING}), first(_CALLS))


def _json_call(value: Any) -> Call:
    fields = {"name", "arguments", "parameters", "id", "type"}
    if not isinstance(value, dict) or value.keys() - fields:
        raise ValueError("a call is an object with no other fields, which would be lost")
    arguments = value.get("arguments", value.get("parameters", {}))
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
    parts[::2] = [
        _BARE_KEY.sub(lambda key: json.dumps(key[1].strip()) + ":", x) for x in parts[::2]
    ]
    return [Call(match[1], json.loads("".join(parts)))]


_PYTHON = {"True": "true", "False": "false", "None": "null"}  # As the template writes these.


def _read_xml(text: str, functions: Functions) -> list[Call]:
    """Parses ``<function=add><parameter=a>1</parameter></function>``, typed by the schema."""
    function = _match(r"<function=([^>\n]+)>(.*)</function>", text)
    *parameters, rest = function[2].split("</parameter>")
    if rest.strip():
        raise ValueError("a parameter is not closed")
    schema = Schema(part(functions.get(function[1], {}), "parameters", dict))
    arguments = {}
    for parameter in parameters:
        name, value = _match(r"<parameter=([^>\n]+)>\n?(.*)\$", parameter + "$").groups()
        arguments[name] = _typed(value.removesuffix("\n"), values_of_property(schema, name))
    return [Call(function[1], arguments)]


def _typed(text: str, allowed: Values) -> Any:
    """Parses bare text as the schema allows. Where text is allowed too, a number must be exact."""
    try:
        value = json.loads(_PYTHON.get(text.strip(), text))
        written = json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    if ("string", text) in allowed.listed or allowed.types == {"string"}:
        return text
    if not allowed.has(text):
        return value if allowed.has(value) or "string" not in allowed.types else text
    is_lossy = isinstance(value, str) or (type(value) in (int, float) and written != text)
    return value if allowed.has(value) and not is_lossy else text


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
JSON_CALLS = CallFormat("<tool_call>", _read_hermes, _write_hermes, closer="</tool_call>")
# Llama 3's. Only the function's name tells this call from an answer.
BARE_CALLS = CallFormat("<|python_tag|>", _read_hermes, _write_llama, bare=True, only_offered=True)
# By the text in a template or a vocabulary that shows a model to use them. The first match wins.
_CALLS = {
    "<|tool_call>": CallFormat(
        "<|tool_call>", _read_gemma, _write_gemma, closer="<tool_call|>", quote=_GEMMA_QUOTE
    ),
    "<parameter=": JSON_CALLS._replace(
        read=_read_xml, write=_write_xml, quote=None, ends_reasoning=True
    ),
    "<tool_call>": JSON_CALLS,
    "[TOOL_CALLS]": CallFormat(
        "[TOOL_CALLS]", _read_mistral, _write_mistral, labels=("[ARGS]", "[CALL_ID]")
    ),
    "<|python_tag|>": BARE_CALLS,
    "ipython": BARE_CALLS,
}
