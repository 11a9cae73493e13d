"""Runs a grid: resumes it, records each run or its failure, and plots what succeeded."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import psutil

from experiments.ablations import plots, records, sources
from experiments.ablations.grid import Grid, Settings, runs
from experiments.ablations.records import Row
from experiments.ablations.subject import Subject

Results = dict[str, Any]  # Numbers, and lists of them for curves.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ablation:
    name: str
    measure: Callable[..., Results]  # Takes the subject, and a run's settings as keywords.
    grid: Grid
    small: Grid
    panels: Sequence[plots.Panel]
    model: str  # The default.
    needs_window: bool = False


def run(
    ablation: Ablation,
    subject: Subject,
    grid: Grid,
    out: Path,
    again: bool = False,
    fingerprint: str | None = None,
) -> list[Row]:
    """Returns a row for each run. One that succeeded before is reused, unless `again`.

    `fingerprint` is the subject's, which takes loading its model.
    """
    path, rows = out / f"{ablation.name}.jsonl", []
    earlier = [] if again else records.read(path)
    study = {
        "model": subject.name,
        "fingerprint": fingerprint,
        "code": sources.digest(ablation.measure),
        "text": hashlib.sha256(subject.text.encode()).hexdigest()[:16],
        "seed": subject.seed,
        "device": jax.devices()[0].device_kind,
    }
    for settings in runs(grid):
        key = study | {"settings": settings}
        row = records.latest(earlier, key | {"error": None})
        if not (reused := row is not None):
            row = key | _attempt(ablation, subject, settings)
            records.append(path, row)
        print(f"{ablation.name} {_summary(row)}{' (done before)' * reused}", flush=True)
        rows.append(row)
    if done := [row for row in rows if row["error"] is None]:
        title = f"{ablation.name}: {subject.label}, seed {subject.seed}, {study['device']}"
        plots.draw(ablation.panels, done, title).savefig(path.with_suffix(".png"))
        print(f"wrote {path} and {path.with_suffix('.png')}")
    return rows


def _attempt(ablation: Ablation, subject: Subject, settings: Settings) -> Row:
    try:
        results, error = json.loads(json.dumps(ablation.measure(subject, **settings))), None
    except Exception as caught:  # Ctrl-C is not one, so it stops the grid.
        results, error = None, f"{type(caught).__name__}: {caught}"
    machine = {"cores": psutil.cpu_count(), "load": round(psutil.getloadavg()[0], 2)}
    return {"results": results, "error": error, "versions": records.versions()} | machine


def _summary(row: Row) -> str:
    settings = " ".join(f"{name}={value}" for name, value in row["settings"].items())
    if row["error"] is not None:
        return f"{settings}: failed with {row['error']}"
    numbers = [f"{name} {x:.4g}" for name, x in row["results"].items() if not isinstance(x, list)]
    return f"{settings}: {', '.join(numbers)}"
