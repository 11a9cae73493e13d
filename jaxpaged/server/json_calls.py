"""Tool calls in a constrained reply, which are JSON whatever the model's own format.

A ``tool_choice`` may demand calls, or leave the choice between calls and an answer under a schema.
"""

import dataclasses
import json
import secrets
from typing import Any

from jaxpaged import validate
from jaxpaged.api.openai_fields import function_of
from jaxpaged.sampling.constraints import checked_schema
from jaxpaged.server.subschemas import Subschemas
from jaxpaged.text.messages import Json


@dataclasses.dataclass(frozen=True)
class CallForm:
    """A call is ``{"name": ..., key: ...}``, and several are a list. No answer has ``key``."""

    schema: Json  # Of the whole reply.
    key: str
    openings: tuple[str, ...]  # With no white space. Every reply of calls starts with one.
    instruction: str = ""  # For the model.

    def instructed(self, messages: list[Any]) -> list[Any]:
        """Adds the instruction to the first message, so that later turns share its prefix."""
        first, *rest = messages
        content = first.get("content") or ""
        if not self.instruction or not isinstance(content, str | list):
            return messages
        if isinstance(content, list):
            content = [*content, {"type": "text", "text": self.instruction}]
        else:
            content = f"{content}\n\n{self.instruction}" if content else self.instruction
        return [first | {"content": content}, *rest]


def call_form(tools: list[Any], parallel: bool, answer: Any = None) -> CallForm:
    """``answer`` is the schema of what the reply may be instead of calls."""
    functions, parts = _functions(tools), Subschemas()
    answer_text = checked_schema(answer) or ""
    key = "arguments"
    while f'"{key}"' in answer_text:
        key += "_"
    calls = []
    for name, parameters in functions.items():
        arguments = parts.add({"properties": {}} | parameters, close=True) | {"type": "object"}
        properties = {"name": {"const": name}, key: arguments}
        closed = {"required": list(properties), "additionalProperties": False}
        calls.append({"type": "object", "properties": properties, **closed})
    parts.definitions["call"], call = {"anyOf": calls}, {"$ref": "#/$defs/call"}
    several = {"type": "array", "items": call, "minItems": 1}
    if answer is None:
        return CallForm((several if parallel else call) | {"$defs": parts.definitions}, key, ("",))
    # The answer's schema does not name the key, so this costs it only an undeclared property.
    keyless = {"properties": {key: False}}
    no_call = {"allOf": [parts.add(json.loads(answer_text)), keyless | {"items": keyless}]}
    # A call may stand alone, since that is how a model starts one.
    forms = [no_call, call, several] if parallel else [no_call, call]
    starts = [f'{{"name":{json.dumps(name, ensure_ascii=False)},"{key}"' for name in functions]
    openings = tuple(_unspaced(bracket + start) for start in starts for bracket in ("", "["))
    # A model that knows only of its tools, and must write JSON, calls one even after its result.
    instruction = (
        f'Reply with JSON alone. To call a function, write {{"name": NAME, "{key}": {{...}}}}. '
        "If you need no function, or have its result, write your answer as JSON that fits this "
        f"schema: {answer_text}"
    )
    return CallForm({"anyOf": forms, "$defs": parts.definitions}, key, openings, instruction)


class CallReader:
    """Holds one reply's content back for as long as it may be calls."""

    def __init__(self, form: CallForm) -> None:
        self._form = form
        self._held: list[str] = []
        self._is_calls: bool | None = None  # Not known yet.

    def read(self, content: str, is_last: bool) -> Json:
        """What the message gains instead. Calls that were cut off stay in ``content``."""
        self._held.append(content)
        if self._is_calls is None:
            start, openings = _unspaced("".join(self._held)), self._form.openings
            if start.startswith(openings):
                self._is_calls = True
            elif not any(opening.startswith(start) for opening in openings):
                self._is_calls = False
        if self._is_calls is not False and not is_last:
            return {"content": ""}
        text, self._held = "".join(self._held), []
        calls = self._calls(text) if self._is_calls else []
        return {"content": "", "tool_calls": calls} if calls else {"content": text}

    def _calls(self, text: str) -> list[Json]:
        try:
            value = json.loads(text)
            listed = value if isinstance(value, list) else [value]
            return [_call(x["name"], x[self._form.key]) for x in listed]
        except (KeyError, ValueError, RecursionError):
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


def _unspaced(text: str) -> str:
    return "".join(text.split())
