"""Means and standard errors of a sweep's lines, by task and variant."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jaxpaged.sweeps.answering import Line
from jaxpaged.sweeps.rows import LOSS
from jaxpaged.sweeps.variants import Keep

MEAN = "mean of tasks"


class Cell(NamedTuple):
    """One method at one keep, on one task. The numbers are of the rows that did not fail."""

    task: str
    method: str
    keep: Keep | None
    rows: int
    failed: int
    score: float | None
    standard_error: float | None  # Of the mean over rows. It takes two.
    nbytes: float | None
    kl: float | None = None  # From the full cache, under `loss`.
    kl_standard_error: float | None = None


@dataclasses.dataclass
class _Tally:
    scores: list[float] = dataclasses.field(default_factory=list)
    divergences: list[float] = dataclasses.field(default_factory=list)
    nbytes: int = 0
    failed: int = 0


def summarise(lines: Iterable[Line]) -> list[Cell]:
    """Returns a cell for each task and variant, and last their means if several tasks ask."""
    tallies: dict[tuple[str, str, Keep | None], _Tally] = {}
    for line in lines:
        tally = tallies.setdefault((line["task"], line["method"], line["keep"]), _Tally())
        if "error" in line:
            tally.failed += 1
        else:
            tally.scores.append(line["score"])
            tally.divergences += [line["kl"]] if "kl" in line else []
            tally.nbytes += line["nbytes"]
    cells = [_cell(*key, tally) for key, tally in tallies.items()]
    by_variant: dict[tuple[str, Keep | None], list[Cell]] = {}
    for cell in cells:
        if cell.task != LOSS:  # A loss is on another scale.
            by_variant.setdefault((cell.method, cell.keep), []).append(cell)
    return cells + [_mean(each) for each in by_variant.values() if len(each) > 1]


def _cell(task: str, method: str, keep: Keep | None, tally: _Tally) -> Cell:
    count = len(tally.scores)
    divergences = tally.divergences if len(tally.divergences) == count else []  # Of all, or none.
    return Cell(
        task=task,
        method=method,
        keep=keep,
        rows=count,
        failed=tally.failed,
        score=statistics.fmean(tally.scores) if count else None,
        standard_error=_standard_error(tally.scores),
        nbytes=tally.nbytes / count if count else None,
        kl=statistics.fmean(divergences) if divergences else None,
        kl_standard_error=_standard_error(divergences),
    )


def _standard_error(values: list[float]) -> float | None:
    return float(np.std(values, ddof=1)) / len(values) ** 0.5 if len(values) > 1 else None


def _mean(cells: list[Cell]) -> Cell:
    """Weighs the tasks equally, as RULER does. A number that one task lacks has no mean."""

    def over_tasks(name: str, combine: Callable[[list[float]], float]) -> float | None:
        values = [getattr(cell, name) for cell in cells]
        return None if None in values else combine(values) / len(cells)

    return cells[0]._replace(
        task=MEAN,
        rows=sum(cell.rows for cell in cells),
        failed=sum(cell.failed for cell in cells),
        score=over_tasks("score", math.fsum),
        standard_error=over_tasks("standard_error", lambda errors: math.hypot(*errors)),
        nbytes=over_tasks("nbytes", math.fsum),
    )
