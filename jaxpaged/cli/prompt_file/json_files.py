"""The records of JSON Lines, of a JSON array, and of objects that each span several lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxpaged.cli.prompt_file.lines import FENCE, at, open_text, read_lines

MAX_NESTING = 32
MAX_DOCUMENT_BYTES = 2**28  # Of a file that is read whole.

_SPANS_LINES = re.compile(r"\s*(\[|\{\s*\n)")
_SPACE = re.compile(r"\s*")
_LAST_COMMA = re.compile(r",\s*([\]}]|$)")
_REMEDY = 'write one object a line, such as {"prompt": "Hello"}, or one array of them'


def json_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    with open_text(path) as file:
        spans_lines = _SPANS_LINES.match(file.read(4096))
    for where, value in _Document(path).values() if spans_lines else _line_values(path):
        if not isinstance(value, dict):
            raise ValueError(f"{where} is not a JSON object: {_REMEDY}")
        yield where, value


def parse_json(where: str, text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep(where) from None
    except ValueError as error:
        raise ValueError(f"{where} is not JSON ({_cause(error)})") from None
    return _shallow(where, value)


def read_document(path: Path) -> str:
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise ValueError(
            f"{path} is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB for JSON that is "
            "read whole: write prompts as one object a line"
        )
    return "".join(read_lines(path, MAX_DOCUMENT_BYTES))


def _line_values(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(read_lines(path), start=1):
        if line.strip():
            yield at(path, number), parse_json(at(path, number), line)


class _Document:
    """Decodes a value at a time, so that each has its line and only the text is held whole."""

    def __init__(self, path: Path) -> None:
        self._path, self._text = path, read_document(path)
        self._decoder, self._position, self._line = json.JSONDecoder(), 0, 1
        self._move_to(0)

    def values(self) -> Iterator[tuple[str, Any]]:
        if self._take("["):
            yield from self._items()
            if self._position < len(self._text):
                raise ValueError(f"{self._where} has more after the array's end: {_REMEDY}")
        while self._position < len(self._text):
            yield self._where, self._value(self._where)

    def _items(self) -> Iterator[tuple[str, Any]]:
        count = 0
        while not self._take("]"):
            if count and not self._take(","):
                raise ValueError(f"{self._where} is not JSON (no ',' or ']' after item {count})")
            count += 1
            where = f"{self._where}, item {count}"
            item = self._value(where)
            yield where, {"prompt": item} if isinstance(item, str | list) else item

    @property
    def _where(self) -> str:
        return at(self._path, self._line)

    def _value(self, where: str) -> Any:
        try:
            value, end = self._decoder.raw_decode(self._text, self._position)
        except RecursionError:
            raise _too_deep(where) from None
        except json.JSONDecodeError as error:
            where = at(self._path, error.lineno)
            raise ValueError(f"{where} is not JSON ({_cause(error, in_text=False)})") from None
        except ValueError as error:
            raise ValueError(f"{where} cannot be read: {error}") from None
        self._move_to(end)
        return _shallow(where, value)

    def _take(self, mark: str) -> bool:
        if found := self._text.startswith(mark, self._position):
            self._move_to(self._position + 1)
        return found

    def _move_to(self, position: int) -> None:
        """And on past any white space."""
        space = _SPACE.match(self._text, position)
        assert space
        self._line += self._text.count("\n", self._position, space.end())
        self._position = space.end()


def _cause(error: ValueError, in_text: bool = True) -> str:
    """Names the slips that people make, for which Python says only what it expected."""
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    is_multiline = in_text and "\n" in error.doc.rstrip()
    place = f"at {f'line {error.lineno}, ' * is_multiline}character {error.colno}"
    if after.startswith(FENCE):
        return f"a Markdown fence {place}: delete the {FENCE} lines"
    if after.startswith(("//", "/*", "#")):
        return f"a comment {place}: delete it"
    if (before.endswith(",") and after.startswith(("]", "}"))) or _LAST_COMMA.match(after):
        return f"a comma with nothing after it, {place}: delete it"
    if after.startswith(("'", "\u201c", "\u201d")):
        return f'the quote {after[0]} {place}: write a plain "'
    return f"{error.msg.removesuffix(' at')}, {place}"


def _shallow(where: str, value: Any) -> Any:
    if _is_deeper(value, MAX_NESTING):
        raise _too_deep(where)
    return value


def _too_deep(where: str) -> ValueError:
    return ValueError(f"{where} is nested more than {MAX_NESTING} deep")


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in inner)
