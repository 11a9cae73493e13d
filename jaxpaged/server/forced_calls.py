"""A ``tool_choice`` that demands a call. The reply is constrained to JSON, and read back here."""

import json
import secrets
from typing import Any

from jaxpaged import validate
from jaxpaged.text.messages import Json

_NO_PARAMETERS = {"additionalProperties": False}
_NAMED = '{"type": "function", "function": {"name": ...}}'


def schema(tool_choice: Any, tools: Any, parallel: bool) -> Json:
    """Of one ``{"name", "arguments"}``, or of a list of them where several are allowed."""
    functions = _functions(tools)
    if tool_choice != "required":
        named = tool_choice.get("function") if isinstance(tool_choice, dict) else None
        if not (isinstance(named, dict) and tool_choice.get("type") == "function"):
            raise ValueError(f"tool_choice must be none, auto, required or {_NAMED}")
        name = validate.choice("the function in tool_choice", named.get("name"), functions)
        functions, parallel = {name: functions[name]}, False
    definitions, calls = {}, []
    for index, (name, parameters) in enumerate(functions.items()):
        root = f"#/$defs/{index}"
        own = {key: x for key, x in parameters.items() if key not in ("$id", "$schema")}
        definitions[str(index)] = _moved(own, root) | {"type": "object"}
        properties = {"name": {"const": name}, "arguments": {"$ref": root}}
        closed = {"required": list(properties), "additionalProperties": False}
        calls.append({"type": "object", "properties": properties, **closed})
    one = {"anyOf": calls}
    whole: Json = {"type": "array", "items": one, "minItems": 1} if parallel else one
    return whole | {"$defs": definitions}


def read(text: str) -> Json:
    """The message. Calls that were cut off stay in ``content``, as unforced ones do."""
    try:
        value = json.loads(text)
        return {"tool_calls": [_call(x) for x in (value if isinstance(value, list) else [value])]}
    except (ValueError, RecursionError):
        return {"content": text}


def _call(call: Json) -> Json:
    arguments = json.dumps(call["arguments"], ensure_ascii=False, allow_nan=False)
    function = {"name": call["name"], "arguments": arguments}
    # Mistral's templates take only ids of nine letters or digits.
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


def _functions(tools: Any) -> dict[str, Json]:
    """Each one's schema, by name."""
    if not tools:
        raise ValueError("this tool_choice needs tools: give some, or leave it out")
    functions = {}
    for index, tool in enumerate(validate.sequence("tools", tools)):
        what = f"tool {index}"
        function = validate.instance(what, tool, dict, "an object").get("function", tool)
        validate.instance(f"the function of {what}", function, dict, "an object")
        name = validate.text(f"the name of {what}", function.get("name"))
        parameters = function.get("parameters") or _NO_PARAMETERS
        functions[name] = validate.instance(
            f"the parameters of {what}", parameters, dict, "a schema"
        )
    return functions


def _moved(node: Any, root: str) -> Any:
    """A schema whose references to its own parts hold when it stands at ``root``."""
    if isinstance(node, list):
        return [_moved(x, root) for x in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _moved(x, root) for key, x in node.items()}
    if isinstance(path := node.get("$ref"), str) and path.partition("/")[0] == "#":
        moved["$ref"] = root + path[1:]
    return moved
