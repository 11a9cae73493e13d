"""Reads a file of prompts, a line at a time."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxpaged.io.tokenizer import MAX_TEXT_LENGTH

MAX_NESTING = 32
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def read_prompts(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields where each prompt is, and either ``{"prompt": ...}`` or ``{"messages": ...}``."""
    if not path.is_file():
        raise ValueError(f"{path} is not a file: give the path of a saved text or JSON Lines file")
    not_utf8 = f"{path} is not UTF-8 text: save it as UTF-8"
    with path.open(encoding="utf-8-sig") as file:
        lines = iter(functools.partial(file.readline, MAX_TEXT_LENGTH + 1), "")
        try:
            for number, line in enumerate(lines, start=1):
                where, line = f"{path}, line {number}", line.removesuffix("\n")
                if "\0" in line:  # As in UTF-16, which can decode without an error.
                    raise ValueError(not_utf8)
                if len(line) > MAX_TEXT_LENGTH:
                    raise ValueError(f"{where} is over the limit of {MAX_TEXT_LENGTH:,} characters")
                if line.strip():
                    is_json = path.suffix.lower() in _JSON_SUFFIXES
                    yield where, _parse(where, line) if is_json else {"prompt": line.rstrip()}
        except UnicodeDecodeError:
            raise ValueError(not_utf8) from None


def _parse(where: str, line: str) -> dict[str, Any]:
    remedy = 'write one object a line, such as {"prompt": "Hello"}'
    too_deep = f"{where} is nested more than {MAX_NESTING} deep: {remedy}"
    try:
        record = json.loads(line)
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError as error:
        raise ValueError(
            f"{where} is not JSON ({getattr(error, 'msg', error)}): {remedy}"
        ) from None
    if _is_deeper(record, MAX_NESTING):
        raise ValueError(too_deep)
    keys = ("prompt", "messages") if isinstance(record, dict) else ()
    found = {key: record[key] for key in keys if record.get(key) is not None}
    if len(found) != 1:
        raise ValueError(f'{where} needs just one of "prompt" and "messages": {remedy}')
    [(key, value)] = found.items()
    if not value or not isinstance(value, str | list if key == "prompt" else list):
        kind = "text or a list of ids" if key == "prompt" else "a list of messages"
        raise ValueError(
            f'{where} has a "{key}" of {value!r:.40}: it must be {kind}, and not empty'
        )
    return found


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in inner)
