"""Reads and writes tool calls in each family's notation."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxpaged.sampling.schema.references import Schema, part
from jaxpaged.sampling.schema.values import Values, values_of_property
from jaxpaged.text.messages import Json
from jaxpaged.text.python_calls import read_python_calls

Functions = Mapping[str, Json]  # The schemas that were offered, by name.


class Call(NamedTuple):
    """A tool call as the model wrote it, not yet checked."""

    name: Any
    arguments: Any
    id: Any = None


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
    join: Callable[[list[str]], str] = "\n".join  # Puts the written calls of a message together.
    # Its templates show calls and results, but expect the system message to describe the tools.
    expects_description: bool = False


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


def _closed_parts(text: str, closer: str) -> list[str]:
    """Splits a text into parts that each end in ``closer``, which is left out."""
    *parts, rest = text.split(closer)
    if rest.strip():
        raise ValueError(f"its last part has no {closer}")
    return parts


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
    texts = {}
    for parameter in _closed_parts(function[2], "</parameter>"):
        name, value = _match(r"<parameter=([^>\n]+)>\n?(.*)\$", parameter + "$").groups()
        texts[name] = value.removesuffix("\n")
    return [_typed_call(function[1], texts, functions)]


def _read_glm(text: str, functions: Functions) -> list[Call]:
    """Parses ``add<arg_key>a</arg_key><arg_value>1</arg_value>``, typed by the schema."""
    function = _match(r"([^\s<>{]+)(.*)", text)
    texts = {}
    for pair in _closed_parts(function[2], "</arg_value>"):
        key, value = _match(r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*)\$", pair + "$").groups()
        texts[key.strip()] = value
    return [_typed_call(function[1], texts, functions)]


def _read_lfm2(text: str, _: Functions) -> list[Call]:
    """Parses ``[add(a=1)]``, or the JSON that these models write when they are asked for it."""
    if text.lstrip("[ \n").startswith("{"):
        value = json.loads(text)
        return [*map(_json_call, value if isinstance(value, list) else [value])]
    return [Call(name, arguments) for name, arguments in read_python_calls(text)]


_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR = (
    f"<\uff5ctool▁{name}\uff5c>"
    for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)


def _read_deepseek(text: str, _: Functions) -> list[Call]:
    """Parses V3.1's calls, and those of V3 and R1, which name a type and fence their JSON."""
    calls = []
    for call in _closed_parts(text, _CALL_END):
        name, body = _match(rf"{_CALL_BEGIN}([^<]+){_SEPARATOR}(.*)", call).groups()
        if body.endswith("```") and name == "function":
            name, body = _match(r"([^\s`]+)\s*```(?:json)?(.*)```", body).groups()
        calls.append(Call(name.strip(), json.loads(body)))
    return calls


def _typed_call(name: str, texts: Mapping[str, str], functions: Functions) -> Call:
    """Returns a call whose arguments were written as bare text, typed by the function's schema."""
    schema = Schema(part(functions.get(name, {}), "parameters", dict))
    return Call(name, {key: _typed(x, values_of_property(schema, key)) for key, x in texts.items()})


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


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else _dumps(value)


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
        f"<parameter={key}>\n{_bare(x)}\n</parameter>\n" for key, x in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def _write_glm(name: str, arguments: Json) -> str:
    pairs = (
        f"<arg_key>{k}</arg_key><arg_value>{_bare(x)}</arg_value>" for k, x in arguments.items()
    )
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


_LIST_START, _LIST_END = "<|tool_call_start|>", "<|tool_call_end|>"


def _write_lfm2(name: str, arguments: Json) -> str:
    def literal(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{_dumps(key)}: {literal(x)}" for key, x in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ", ".join(map(literal, value)) + "]"
        return _dumps(value) if isinstance(value, str) else repr(value)

    keywords = ", ".join(f"{key}={literal(x)}" for key, x in arguments.items())
    return f"{_LIST_START}[{name}({keywords})]{_LIST_END}"


def _write_deepseek(name: str, arguments: Json) -> str:
    call = f"{name}{_SEPARATOR}{_dumps(arguments)}"
    return _CALLS_BEGIN + _CALL_BEGIN + call + _CALL_END + _CALLS_END


def _write_fenced(name: str, arguments: Json) -> str:
    call = f"function{_SEPARATOR}{name}\n```json\n{_dumps(arguments)}\n```"
    return _CALLS_BEGIN + _CALL_BEGIN + call + _CALL_END + _CALLS_END


def _in_one_block(start: str, between: str, end: str, calls: list[str]) -> str:
    return start + between.join(x.removeprefix(start).removesuffix(end) for x in calls) + end


# Qwen's, which also serves a model that has no format of its own.
JSON_CALLS = CallFormat("<tool_call>", _read_hermes, _write_hermes, closer="</tool_call>")
# Llama 3's. Only the function's name tells this call from an answer.
BARE_CALLS = CallFormat("<|python_tag|>", _read_hermes, _write_llama, bare=True, only_offered=True)
GEMMA_CALLS = CallFormat(
    "<|tool_call>", _read_gemma, _write_gemma, closer="<tool_call|>", quote=_GEMMA_QUOTE
)
XML_CALLS = JSON_CALLS._replace(read=_read_xml, write=_write_xml, quote=None, ends_reasoning=True)
GLM_CALLS = XML_CALLS._replace(
    read=_read_glm,
    write=_write_glm,
    labels=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
MISTRAL_CALLS = CallFormat(
    "[TOOL_CALLS]", _read_mistral, _write_mistral, labels=("[ARGS]", "[CALL_ID]")
)
LFM2_CALLS = CallFormat(
    _LIST_START,
    _read_lfm2,
    _write_lfm2,
    closer=_LIST_END,
    quote=None,
    join=functools.partial(_in_one_block, _LIST_START + "[", ", ", "]" + _LIST_END),
)
DEEPSEEK_CALLS = CallFormat(
    _CALLS_BEGIN,
    _read_deepseek,
    _write_deepseek,
    closer=_CALLS_END,
    labels=(_CALL_BEGIN, _CALL_END, _SEPARATOR),
    join=functools.partial(_in_one_block, _CALLS_BEGIN, "", _CALLS_END),
    expects_description=True,
)
FENCED_DEEPSEEK_CALLS = DEEPSEEK_CALLS._replace(
    write=_write_fenced, join=functools.partial(_in_one_block, _CALLS_BEGIN, "\n", _CALLS_END)
)
