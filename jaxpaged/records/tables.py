"""Reads the rows of a CSV or TSV file, under its header's names."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxpaged.records.lines import FENCE, at, read_lines
from jaxpaged.validate import MAX_TEXT_LENGTH
from jaxpaged.warning import warn

MAX_HEADER_LINE = 20

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # For one column, whose commas many programs leave unquoted.
_SEP_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t]*\s*', re.IGNORECASE)
_QUOTING = 'put "quotes" around a cell that has a separator, a quote or a new line'


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    spaced: bool  # As in "id, prompt", where the space is no part of a cell.


def plain_name(name: str) -> str:
    return name.strip().lower()


def table_rows(
    path: Path, wanted: Collection[str], remedy: str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each row. The header is the first row that has one of the ``wanted`` names.

    ``remedy`` says what to do if there is no such row.
    """
    csv.field_size_limit(MAX_TEXT_LENGTH)
    header = _find_header(path, wanted, remedy)
    names = header.names
    counts = collections.Counter(plain_name(name) for name in names if name)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"{at(path, header.line)} has two columns {twice[0]!r:.40}: rename one")
    width = max(index for index, name in enumerate(names, start=1) if name)
    for where, cells in _filled_rows(path, header):
        if len(cells) != len(names) or "".join(cells[width:]).strip():
            raise ValueError(
                f"{where} has {len(cells)} cells, and the header names {width}: "
                f"give each column a name and each row every cell, and {_QUOTING}"
            )
        if width > 1 and [cell.strip("\ufeff ") for cell in cells] == names:
            raise ValueError(f"{where} repeats the header: delete it")
        named = enumerate(zip(names, cells[:width], strict=False), start=1)
        yield where, {name or f"column {i}": cell for i, (name, cell) in named if name or cell}


def _filled_rows(path: Path, header: _Header) -> Iterator[tuple[str, list[str]]]:
    lines = itertools.islice(read_lines(path), header.line, None)
    rows = csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    where = at(path, header.line + 1)
    try:
        for cells in rows:
            if "".join(cells).strip():
                yield where, cells
            where = at(path, header.line + rows.line_num + 1)
    except csv.Error as error:
        raise ValueError(
            f"{where} starts a row that cannot be read ({error}): {_QUOTING}, and double its quotes"
        ) from None


def _find_header(path: Path, wanted: Collection[str], remedy: str) -> _Header:
    delimiters, title, above = _DELIMITERS, 0, ""
    for number, line in enumerate(itertools.islice(read_lines(path), MAX_HEADER_LINE), start=1):
        if line.startswith(FENCE):
            raise ValueError(f"{at(path, number)} is a Markdown fence: delete the {FENCE} lines")
        if number == 1 and (stated := _SEP_LINE.fullmatch(line)):
            delimiters = stated[1]
        elif header := _as_header(number, line, delimiters, wanted):
            if _is_a_row(above, header):
                break  # So this is a row too, in which some cell happens to be such a name.
            if title:
                warn(f"{path} has its header on line {number}, so the text above it is skipped")
            return header
        elif above := line if line.strip(f'{_DELIMITERS}" \n') else "":
            title = title or number
    if not title:
        raise ValueError(f"{path} has no header: {remedy}")
    raise ValueError(
        f"{at(path, title)} is not a header with a column named {' or '.join(wanted)}: {remedy}"
    )


def _is_a_row(line: str, header: _Header) -> bool:
    """Returns whether a line fills as many cells as the header, which a title does not."""
    [cells] = csv.reader([line], delimiter=header.delimiter)
    return sum(bool(x.strip()) for x in cells) >= sum(map(bool, header.names))


def _as_header(number: int, line: str, delimiters: str, wanted: Collection[str]) -> _Header | None:
    readings = []
    for delimiter in delimiters:
        with contextlib.suppress(csv.Error):
            [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            if any(plain_name(cell) in wanted for cell in cells):
                spaced = line.count(f"{delimiter} ") >= len(cells) - 1 > 0
                between = delimiter if len(cells) > 1 else _NO_DELIMITER
                names = [cell.strip() for cell in cells]
                readings.append(_Header(line=number, delimiter=between, names=names, spaced=spaced))
    return max(readings, key=lambda header: len(header.names), default=None)
