"""Reads JSON Lines, a JSON array, or objects that each span several lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxpaged.records.lines import FENCE, at, open_text, read_lines

MAX_NESTING = 32
MAX_DOCUMENT_BYTES = 2**28  # Of a file that is read whole.

_SPANS_LINES = re.compile(r"\s*(\[|\{\s*\n)")
_NOT_SPACE = re.compile(r"\S")
_LAST_COMMA = re.compile(r",\s*([\]}]|$)")
_REMEDY = "write one object a line, with its fields in {braces}, or one array of them"


def json_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    with open_text(path) as file:
        spans_lines = _SPANS_LINES.match(file.read(4096))
    lines = ((at(path, i), x) for i, x in enumerate(read_lines(path), start=1) if x.strip())
    by_line = ((where, parse_json(where, line)) for where, line in lines)
    for where, value in _document_values(path) if spans_lines else by_line:
        if not isinstance(value, dict):
            raise ValueError(f"{where} is not a JSON object: {_REMEDY}")
        yield where, value


def parse_json(where: str, text: str) -> Any:
    try:
        _check_depth(value := json.loads(text))
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{where} {_problem(error)}") from None
    return value


def parse_cell(where: str, value: Any) -> Any:
    """Parses a list that is held as JSON text, as in a table's cell. Other values are unchanged."""
    is_json = isinstance(value, str) and value.lstrip().startswith("[")
    return parse_json(where, value) if is_json else value


def read_document(path: Path) -> str:
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise ValueError(
            f"{path} is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB for JSON that is "
            "read whole: write one object a line"
        )
    return "".join(read_lines(path, MAX_DOCUMENT_BYTES))


def _document_values(path: Path) -> Iterator[tuple[str, Any]]:
    """Decodes one value at a time, so that each has its line and only the text is held whole."""
    text, decoder, position, line = read_document(path), json.JSONDecoder(), 0, 1

    def move_past(end: int) -> None:
        nonlocal position, line
        following = found.start() if (found := _NOT_SPACE.search(text, end)) else len(text)
        position, line = following, line + text.count("\n", position, following)

    def take(mark: str) -> bool:
        if found := text.startswith(mark, position):
            move_past(position + 1)
        return found

    move_past(0)
    is_array, count = take("["), 0
    while not take("]") if is_array else position < len(text):
        if is_array and count and not take(","):
            raise ValueError(f"{at(path, line)} is not JSON (no ',' or ']' after item {count})")
        count += 1
        where = at(path, line) + (f", item {count}" if is_array else "")
        try:
            value, end = decoder.raw_decode(text, position)
            _check_depth(value)
        except (RecursionError, ValueError) as error:
            where = at(path, error.lineno) if isinstance(error, json.JSONDecodeError) else where
            raise ValueError(f"{where} {_problem(error)}") from None
        yield where, {"prompt": value} if is_array and isinstance(value, str | list) else value
        move_past(end)
    if position < len(text):
        raise ValueError(f"{at(path, line)} has more after the array's end: {_REMEDY}")


def _check_depth(value: Any, levels: int = MAX_NESTING) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, levels - 1)


def _problem(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"is nested more than {MAX_NESTING} deep"
    return f"is not JSON ({_cause(error) if isinstance(error, json.JSONDecodeError) else error})"


def _cause(error: json.JSONDecodeError) -> str:
    """Names the common slips, for which Python says only what it expected."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    line = f"line {error.lineno}, " if "\n" in error.doc.rstrip() else ""
    place = f"at {line}character {error.colno}"
    if after.startswith(FENCE):
        return f"a Markdown fence {place}: delete the {FENCE} lines"
    if after.startswith(("//", "/*", "#")):
        return f"a comment {place}: delete it"
    if (before.endswith(",") and after.startswith(("]", "}"))) or _LAST_COMMA.match(after):
        return f"a comma with nothing after it, {place}: delete it"
    if after.startswith(("'", "\u201c", "\u201d")):
        return f'the quote {after[0]} {place}: write a plain "'
    return f"{error.msg.removesuffix(' at')}, {place}"
