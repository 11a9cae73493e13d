"""The calls that a ``tool_choice`` demands, which are JSON whatever the model's own format."""

import json
import secrets
from typing import Any

from jaxpaged import validate
from jaxpaged.server.protocol import function_of
from jaxpaged.server.subschemas import Subschemas
from jaxpaged.text.messages import Json


def calls_schema(tools: list[Any], parallel: bool) -> Json:
    """Of a call, which is ``{"name": ..., "arguments": ...}``, or of a list of them."""
    calls, parts = [], Subschemas()
    for name, parameters in _functions(tools).items():
        arguments = parts.add({"properties": {}} | parameters) | {"type": "object"}
        properties = {"name": {"const": name}, "arguments": arguments}
        closed = {"required": list(properties), "additionalProperties": False}
        calls.append({"type": "object", "properties": properties, **closed})
    parts.definitions["call"], call = {"anyOf": calls}, {"$ref": "#/$defs/call"}
    several = {"type": "array", "items": call, "minItems": 1}
    return (several if parallel else call) | {"$defs": parts.definitions}


class CallReader:
    """Holds one reply's content back until it is whole."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def read(self, content: str, is_last: bool) -> Json:
        """What the message gains instead. Calls that were cut off stay in ``content``."""
        self._held.append(content)
        if not is_last:
            return {"content": ""}
        text, self._held = "".join(self._held), []
        calls = _calls(text)
        return {"content": "", "tool_calls": calls} if calls else {"content": text}


def _calls(text: str) -> list[Json]:
    try:
        value = json.loads(text)
        listed = value if isinstance(value, list) else [value]
        return [_call(x["name"], x["arguments"]) for x in listed]
    except (ValueError, RecursionError):
        return []


def _call(name: str, arguments: Json) -> Json:
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    function = {"name": name, "arguments": text}
    # Mistral's templates take only ids of nine letters or digits.
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


def _functions(tools: list[Any]) -> dict[str, Json]:
    """Each one's schema, by name."""
    functions = {}
    for index, tool in enumerate(tools):
        function = function_of(f"tool {index}", tool)
        what, parameters = f"the parameters of tool {index}", function.get("parameters") or {}
        functions[function["name"]] = validate.instance(what, parameters, dict, "a schema")
    return functions
