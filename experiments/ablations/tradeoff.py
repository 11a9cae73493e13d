"""Draws the compression ablation: a column for each task, with the question unseen and seen."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.ablations.records import Row
from experiments.ablations.tasks import LOSS

TITLES = {
    LOSS: "loss added, nats a token ↓",
    "needle": "one needle, share solved ↑",
    "keys": "several keys, share solved ↑",
    "variables": "variable tracking, share solved ↑",
}


class Estimate(NamedTuple):
    mean: float
    below: float
    above: float


def estimate(task: str, values: Sequence[float]) -> Estimate:
    """One standard error. A share gets Wilson's interval, which has a width even at 0 and 1."""
    count, mean = len(values), float(np.mean(values))
    if task == LOSS:
        error = float(np.std(values, ddof=1)) / count**0.5 if count > 1 else 0
        return Estimate(mean, error, error)
    centre = (count * mean + 0.5) / (count + 1)
    half = (count * mean * (1 - mean) + 0.25) ** 0.5 / (count + 1)
    return Estimate(mean, max(mean - centre + half, 0), max(centre + half - mean, 0))


def draw(rows: list[Row], title: str) -> Figure:
    tasks, scores, lengths = (list(_by(rows, name)) for name in ("task", "score", "length"))
    lines = [(length, question) for length in lengths for question in ("unseen", "seen")]
    size = max(3 * len(tasks), 9), 2.3 * len(lines) + 1.2
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(lines), len(tasks), sharex=True, sharey="col", squeeze=False)
    for row_of_axes, (length, question) in zip(grid, lines, strict=True):
        for axes, task in zip(row_of_axes, tasks, strict=True):
            if own := _by(_by(rows, "length")[length], "task").get(task):
                _panel(axes, own, task, question, scores)
        row_of_axes[0].set_ylabel(f"{length:,} tokens,\nquestion {question}")
    for top, bottom, task in zip(grid[0], grid[-1], tasks, strict=True):
        top.set_title(TITLES.get(task, task), size="medium")
        bottom.set_xlabel("resident MiB")
    documents = len(_by(rows, "document"))
    figure.suptitle(f"{title}\n{documents} documents a task; bars are one standard error", size=10)
    named = {x.get_label(): x for axes in figure.axes for x in axes.containers}
    figure.legend(named.values(), named, loc="outside lower center", ncols=6, frameon=False)
    return figure


def _panel(axes: Axes, rows: list[Row], task: str, question: str, scores: list[str]) -> None:
    def line(points: list[list[Row]], x: str, y: str, **style: object) -> Estimate:
        results = [[row["results"] for row in point] for point in points]
        # Documents differ in loss far more than methods do, so each is set against itself.
        values = [[r[y] - r["full"] * (task == LOSS) for r in each] for each in results]
        means, *errors = zip(*(found := [estimate(task, each) for each in values]), strict=True)
        mib = [np.mean([r[x] for r in each]) for each in results]
        axes.errorbar(mib, means, errors, elinewidth=0.7, capsize=2, **style)
        return found[0]

    for score, own in _by(rows, "score").items():
        points, index = [x for _, x in sorted(_by(own, "budget").items())], scores.index(score)
        style = {"color": f"C{index}", "marker": "os^vD"[index % 5], "fillstyle": "none"}
        line(points, f"{question}_mib", question, label=score, **style)
    each_once = [runs[0] for runs in _by(rows, "document").values()]
    style = {"color": "black", "marker": "*", "markersize": 9, "linestyle": "none"}
    full = line([each_once], f"{question}_full_mib", "full", label="full cache", **style)
    axes.axhline(full.mean, color="black", linestyle=":", linewidth=1)
    axes.update_datalim([(0, 0), (0, task != LOSS)])
    axes.autoscale_view()


def _by(rows: list[Row], setting: str) -> dict:
    groups = defaultdict(list)
    for row in rows:
        groups[row["settings"][setting]].append(row)
    return dict(groups)
