"""Reads a text file, a line at a time."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from jaxpaged.validate import MAX_TEXT_LENGTH

_NOT_DECODED = re.compile("[\udc80-\udcff]")
FENCE = "```"  # Markdown's, which comes along when a file is pasted from a page or a chat.


def at(path: Path, line: int) -> str:
    return f"{path}, line {line}"


def open_text(path: Path) -> TextIO:
    """Opens UTF-8 text, and escapes bad bytes, since a decoder's error would name no line."""
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def read_lines(path: Path, longest: int = MAX_TEXT_LENGTH) -> Iterator[str]:
    """Yields each line, with its end as ``\\n``. Raises if one is too long or is not UTF-8."""
    with open_text(path) as file:
        for number, line in enumerate(iter(functools.partial(file.readline, longest + 1), ""), 1):
            if _NOT_DECODED.search(line):
                raise ValueError(f"{at(path, number)} is not UTF-8 text: save it as UTF-8")
            if "\0" in line:  # UTF-16 is full of them, and can decode without an error.
                raise ValueError(
                    f"{at(path, number)} has a NUL character: delete it or, if the file is "
                    "UTF-16, save it as UTF-8"
                )
            if len(line) - line.endswith("\n") > longest:
                raise ValueError(f"{at(path, number)} is over the limit of {longest:,} characters")
            yield line
