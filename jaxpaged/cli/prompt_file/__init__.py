"""Reads a file of prompts. Its name gives the format, and each record's fields give the layout."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxpaged.cli.prompt_file.layouts import Record, check_neighbours, prompt_fields, to_record
from jaxpaged.records.json_files import json_rows
from jaxpaged.records.lines import at, read_lines
from jaxpaged.records.tables import table_rows

__all__ = ["Record", "read_prompts"]

_NOT_TEXT = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet", ".arrow")
_NEEDS_HEADER = (
    "start with one, such as id,prompt, choose a column with --prompt-field, or name the file .txt "
    "for a prompt a line"
)


def read_prompts(path: Path, field: str | None = None, hold_out: bool = True) -> Iterator[Record]:
    """Yields each record. ``field`` names the prompt's field, in place of the usual names.

    With ``hold_out``, a dataset's conversation stops before the answer that ends it.
    """
    before = None
    for row in _rows(path, field):
        record = to_record(*row, field, hold_out)
        if before and field is None:
            check_neighbours(before, row)
        before = row
        yield record


def _rows(path: Path, field: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    if not path.is_file():
        raise ValueError(f"{path} is not a file: give the path of a saved text, CSV or JSON file")
    suffix = path.suffix.lower()
    if suffix in _NOT_TEXT:
        raise ValueError(f"{path} is not a text file: save it as CSV UTF-8, or as JSON Lines")
    if suffix in (".jsonl", ".ndjson", ".json"):
        return json_rows(path)
    if suffix in (".csv", ".tsv"):
        return table_rows(path, prompt_fields(field), _NEEDS_HEADER)
    if field is not None:
        raise ValueError(f"{path} is read as plain text, with no fields: name it .csv or .jsonl")
    lines = enumerate(read_lines(path), start=1)
    return ((at(path, number), {"prompt": x.rstrip()}) for number, x in lines if x.strip())
