"""A sweep's table, for a terminal, Markdown, a notebook and a spreadsheet. Names stay text."""

import csv
import io
import re
from collections.abc import Callable

from tabulate import tabulate

from jaxpaged.sweeps.rows import LOSS
from jaxpaged.sweeps.summary import MEAN, Cell

_MARKUP = re.compile(r"[\\`*~\[\]<>|&$]|(?<![^\W_])_|_(?![^\W_])")  # An inner _ means nothing.
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def as_text(cells: list[Cell]) -> str:
    return _wide(cells, "simple", _printable)


def as_markdown(cells: list[Cell]) -> str:
    return _wide(cells, "github", lambda name: _MARKUP.sub(r"\\\g<0>", _printable(name))) + "\n"


def as_html(cells: list[Cell]) -> str:
    return _wide(cells, "html", _printable)  # The library escapes it.


def as_csv(cells: list[Cell]) -> str:
    """Has a row for each cell. A name that a spreadsheet would run gets a ``'`` in front."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(Cell._fields)
    for cell in cells:
        writer.writerow(f"'{x}" if isinstance(x, str) and _FORMULA.match(x) else x for x in cell)
    return text.getvalue()


def _wide(cells: list[Cell], form: str, escaped: Callable[[str], str]) -> str:
    """Has a row for each variant, and a column for each task."""
    tasks = list(dict.fromkeys(cell.task for cell in cells))
    has_kl = any(cell.kl is not None for cell in cells)
    by_variant: dict[tuple[str, object], dict[str, Cell]] = {}
    for cell in cells:
        by_variant.setdefault((cell.method, cell.keep), {})[cell.task] = cell
    rows = [
        [escaped(method), "" if keep is None else keep, _mebibytes(own)]
        + [_score(own[task]) if task in own else "" for task in tasks]
        + [_divergence(own.get(LOSS))] * has_kl
        for (method, keep), own in by_variant.items()
    ]
    header = ["method", "keep", "MiB", *map(escaped, tasks)] + ["KL"] * has_kl
    return str(tabulate(rows, header, form, disable_numparse=True))


def _mebibytes(by_task: dict[str, Cell]) -> str:
    sizes = [x.nbytes for task, x in by_task.items() if task != MEAN and x.nbytes is not None]
    return f"{sum(sizes) / len(sizes) / 2**20:,.2f}" if sizes else ""


def _score(cell: Cell) -> str:
    parts = [] if cell.score is None else [f"{cell.score:.3f}"]
    parts += [] if cell.standard_error is None else [f"± {cell.standard_error:.3f}"]
    parts += [f"({cell.failed:,} failed)"] if cell.failed else []
    return " ".join(parts)


def _divergence(cell: Cell | None) -> str:
    if cell is None or cell.kl is None:
        return ""
    error = cell.kl_standard_error
    return f"{cell.kl:.3g}" + ("" if error is None else f" ± {error:.2g}")


def _printable(name: str) -> str:
    """Spells out new lines and a terminal's control codes."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in name)
