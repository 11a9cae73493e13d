"""Where a sweep's rows come from: a task, a file, a dataset on the hub, or any dicts."""

import collections
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxpaged.errors import needs_extra
from jaxpaged.records.json_files import json_rows
from jaxpaged.records.tables import table_rows
from jaxpaged.sweeps.rows import FIELDS, Row, checked_row
from jaxpaged.sweeps.tasks import TaskRows, generated, task_names

Rows = TaskRows | str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_FORMATS = (*_JSON, *_TABLES, ".parquet")
_ON_HUB = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[\w.-]+))?")


def read_rows(rows: Rows) -> Iterator[Row]:
    """Yields each row, checked, and holds none."""
    if isinstance(rows, TaskRows):
        yield from generated(rows)
        return
    if isinstance(rows, str | os.PathLike):
        records = _stored(os.fspath(rows))
    elif isinstance(rows, Iterable) and not isinstance(rows, Mapping):
        records = _counted("", rows)
    else:
        raise TypeError("rows must be a jp.TaskRows, a list of dicts, a file or a dataset's name")
    spellings: dict[str, str] = {}  # The first of each task's, whatever the case of later ones.
    for number, (where, record) in enumerate(records):
        row = checked_row(where, number, record)
        yield row._replace(task=spellings.setdefault(row.task.lower(), row.task))


def selected(rows: Iterable[Row], tasks: str | None, count: int | None) -> Iterator[Row]:
    """Yields the first ``count`` rows of each of these tasks. None leaves out nothing."""
    wanted, seen = tasks and task_names(tasks), collections.Counter[str]()
    for row in rows:
        seen[name := row.task.lower()] += 1
        if (not wanted or name in wanted) and (count is None or seen[name] <= count):
            yield row
    # `ruler` asks for those of its tasks that are there.
    named = [x.strip().lower() for x in tasks.split(",")] if tasks else []
    if missing := [x for x in named if seen.keys().isdisjoint(task_names(x))]:
        raise ValueError(f"no row has the task {missing[0]!r:.80}: they have {list(seen)!r:.400}")


def hub_name(name: str) -> re.Match[str] | None:
    """Returns the ``name`` and ``config`` of a dataset on the hub, or None for a path."""
    is_path = os.path.exists(name) or name.lower().endswith(_FORMATS)
    return None if is_path else _ON_HUB.fullmatch(name)


def _stored(name: str) -> Iterator[tuple[str, Any]]:
    path = Path(name).expanduser()
    suffix = path.suffix.lower()
    if on_hub := hub_name(name):
        return _dataset(name, path=on_hub["name"], name=on_hub["config"])
    if not path.is_file() or suffix not in _FORMATS:
        raise ValueError(
            f"{name} is not a file of rows: give one that ends in {', '.join(_FORMATS)}, or a "
            "dataset on the hub, as owner/name or owner/name:config"
        )
    if suffix in _JSON:
        return json_rows(path)
    if suffix in _TABLES:
        return table_rows(path, FIELDS, f"start with the header {','.join(FIELDS)}")
    return _dataset(name, path="parquet", data_files=glob.escape(str(path)), streaming=True)


def _dataset(shown: str, /, **options: Any) -> Iterator[tuple[str, Any]]:
    """Yields the records of a dataset's test split, or of its only one."""
    with needs_extra("data"):
        import datasets

    try:
        splits = datasets.load_dataset(**options)
        if "test" not in splits and len(splits) > 1:
            raise ValueError(f"it has the splits {list(splits)}, and none named test")
        yield from _counted(f"{shown}, ", splits.get("test", next(iter(splits.values()))))
    except Exception as error:  # The library has errors of its own, of the hub's and of Arrow's.
        raise ValueError(f"cannot read the dataset {shown}: {error}") from None


def _counted(prefix: str, records: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{prefix}row {number}", record) for number, record in enumerate(records))
