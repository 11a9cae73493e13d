"""What a sweep returns, and the reports that it saves."""

import base64
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxpaged.records import writing
from jaxpaged.sweeps import tables
from jaxpaged.sweeps.answering import Line
from jaxpaged.sweeps.summary import MEAN, summarise

REPORTS = ("table.csv", "table.md", "picture.png")


class SweepResult:
    """A sweep's results. It prints as a table, and a notebook also shows its picture.

    Attributes:
        failed: How many of its lines have an ``error`` in place of a score.
    """

    def __init__(self, lines: Iterable[Line], title: str) -> None:
        self._lines, self._title, self._cells = lines, title, summarise(lines)
        self.failed = sum(cell.failed for cell in self._cells if cell.task != MEAN)

    @property
    def lines(self) -> list[dict[str, Any]]:
        """A dict for each row, method and keep, as in ``results.jsonl``."""
        return list(self._lines)

    @property
    def table(self) -> list[dict[str, Any]]:
        """A dict for each task, method and keep, as in ``table.csv``."""
        return [cell._asdict() for cell in self._cells]

    def plot(self) -> Any:
        """Returns a matplotlib figure of score against bytes, with a panel for each task."""
        from jaxpaged.sweeps import picture  # matplotlib is slow to import.

        return picture.draw(self._cells, self._title)

    def __repr__(self) -> str:
        return tables.as_text(self._cells)

    def _repr_html_(self) -> str:
        source = f"data:image/png;base64,{base64.b64encode(self._png()).decode()}"
        return f'{tables.as_html(self._cells)}<img alt="Score against bytes" src="{source}">'

    def _png(self) -> bytes:
        self.plot().savefig(png := io.BytesIO(), format="png", metadata={"Software": None})
        return png.getvalue()


def save_reports(result: SweepResult, folder: Path) -> None:
    contents = (
        lambda: tables.as_csv(result._cells).encode(),
        lambda: tables.as_markdown(result._cells).encode(),
        result._png,
    )
    for name, content in zip(REPORTS, contents, strict=True):
        with writing.replacing(folder / name, "Run the same sweep again") as file:
            file.write(content())
