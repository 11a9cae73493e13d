"""The JSON Lines file of an ablation, which is only ever appended to."""

import contextlib
import json
from importlib import metadata
from pathlib import Path
from platform import python_version
from typing import Any

Row = dict[str, Any]


def versions() -> dict[str, str]:
    found = {"python": python_version()}
    for name in ("jaxpaged", "jax", "jaxlib", "flax"):
        with contextlib.suppress(
            metadata.PackageNotFoundError
        ):  # A checkout need not be installed.
            found[name] = metadata.version(name)
    return found


def read(path: Path) -> list[Row]:
    """Skips a line that an interruption cut short."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]


def append(path: Path, row: Row) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    cut_short = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a") as file:
        file.write("\n" * cut_short + json.dumps(row) + "\n")


def latest(rows: list[Row], key: Row) -> Row | None:
    """The last row that agrees with every field of `key`."""
    return next((row for row in reversed(rows) if all(row.get(x) == key[x] for x in key)), None)
