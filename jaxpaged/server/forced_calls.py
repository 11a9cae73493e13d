"""Constrains and reads the calls that ``tool_choice`` forces, which are JSON for every model."""

import json
import secrets
from typing import Any

from jaxpaged import validate
from jaxpaged.server.protocol import function_of
from jaxpaged.server.subschemas import Subschemas
from jaxpaged.text.messages import Json


def calls_schema(tools: list[Any], parallel: bool) -> Json:
    """Returns the schema of a call, ``{"name": ..., "arguments": ...}``, or of a list of them."""
    calls, parts = {}, Subschemas()
    for index, tool in enumerate(tools):
        function, what = function_of(f"tool {index}", tool), f"the parameters of tool {index}"
        parameters = validate.instance(what, function.get("parameters") or {}, dict, "a schema")
        arguments = parts.add({"properties": {}} | parameters) | {"type": "object"}
        properties = {"name": {"const": function["name"]}, "arguments": arguments}
        closed = {"required": list(properties), "additionalProperties": False}
        calls[function["name"]] = {"type": "object", "properties": properties, **closed}
    parts.definitions["call"], call = {"anyOf": [*calls.values()]}, {"$ref": "#/$defs/call"}
    several = {"type": "array", "items": call, "minItems": 1}
    return (several if parallel else call) | {"$defs": parts.definitions}


def read_calls(text: str) -> Json:
    """Returns a message's fields for a whole reply. Calls that were cut off stay in ``content``."""
    try:
        value = json.loads(text)
        listed = value if isinstance(value, list) else [value]
        return {"content": "", "tool_calls": [_call(x["name"], x["arguments"]) for x in listed]}
    except (ValueError, RecursionError):
        return {"content": text}


def _call(name: str, arguments: Json) -> Json:
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    function = {"name": name, "arguments": text}
    # Mistral's templates take only ids of nine letters or digits.
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}
