"""Converts a dataset's turns and tools to OpenAI's form."""

from pathlib import Path
from typing import Any

from jaxpaged.records.json_files import parse_cell, parse_json, read_document

_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
}


def to_messages(where: str, turns: list[Any]) -> list[dict[str, Any]]:
    return [_message(f"{where}, turn {number}", turn) for number, turn in enumerate(turns, start=1)]


def from_history(where: str, pairs: Any) -> list[dict[str, Any]]:
    """Returns the messages of Alpaca's pairs of earlier turns."""
    pairs = parse_cell(f'{where}: "history"', pairs)
    if not isinstance(pairs, list) or not all(isinstance(x, list) and len(x) == 2 for x in pairs):
        raise ValueError(
            f'{where} has a "history" that is not a list of [question, answer] pairs: '
            "rename it, if the model is not to see it"
        )
    roles = ("user", "assistant")
    return [{"role": role, "content": pair[i]} for pair in pairs for i, role in enumerate(roles)]


def to_tools(where: str, tools: Any) -> list[Any]:
    """Returns a list of tools, which may be JSON text and lack each function's wrapper."""
    if isinstance(tools, str):
        tools = parse_json(f'{where}: "tools"', tools)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f'{where} has "tools" that are not a list of function schemas')
    return [x if "type" in x else {"type": "function", "function": x} for x in tools]


def read_tools(text: str) -> list[Any]:
    """Returns the tools of ``--tools``, which is JSON text or the path of a file."""
    if text.lstrip().startswith(("[", "{")):
        return to_tools("--tools", text)
    return to_tools(text, read_document(Path(text)))


def _message(where: str, turn: Any) -> dict[str, Any]:
    if isinstance(turn, dict) and "role" in turn:
        return turn
    if not isinstance(turn, dict) or not turn.keys() >= {"from", "value"}:
        raise ValueError(f'{where} needs "role" and "content", or "from" and "value"')
    speaker, value = str(turn["from"]).strip().lower(), turn["value"]
    if speaker == "function_call":
        called = parse_json(where, value) if isinstance(value, str) else value
        functions = called if isinstance(called, list) else [called]
        calls = [{"type": "function", "function": function} for function in functions]
        return {"role": "assistant", "content": "", "tool_calls": calls}
    if speaker not in _ROLES:
        raise ValueError(f"{where} is from {speaker!r:.40}: use human, gpt, system or tool")
    return {"role": _ROLES[speaker], "content": value}
