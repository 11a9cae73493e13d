"""Draws score against the bytes that the cache holds, with a panel for each task."""

import math
import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxpaged.sweeps.rows import LOSS
from jaxpaged.sweeps.summary import MEAN, Cell
from jaxpaged.sweeps.variants import FULL_CACHE

_KL = "KL from the full cache"
_COLUMNS, _MOST_PANELS = 4, 24
_PANEL_INCHES, _LEAST_WIDTH, _LEGEND_LINE_INCHES = (3.2, 2.6), 8.0, 0.22
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def draw(cells: list[Cell], title: str) -> Figure:
    """Returns a figure that no backend has seen, so it needs no display."""
    cells = cells + [
        x._replace(task=_KL, score=x.kl, standard_error=x.kl_standard_error)
        for x in cells
        if x.kl and x.method != FULL_CACHE  # Its scale is logarithmic.
    ]
    tasks = sorted(dict.fromkeys(cell.task for cell in cells), key=lambda task: task != MEAN)
    if len(tasks) > _MOST_PANELS:
        title += f"\n{len(tasks) - _MOST_PANELS:,} more tasks are only in the table"
        tasks = tasks[:_MOST_PANELS]
    methods = list(dict.fromkeys([FULL_CACHE, *(cell.method for cell in cells)]))
    columns, rows = min(len(tasks), _COLUMNS), math.ceil(len(tasks) / _COLUMNS)
    width = max(columns * _PANEL_INCHES[0], _LEAST_WIDTH)
    height = rows * _PANEL_INCHES[1] + 1 + _LEGEND_LINE_INCHES * math.ceil(len(methods) / 2)
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(title, size="medium", **_AS_TEXT)
    curves: dict[str, Any] = {}
    for place, task in enumerate(tasks, start=1):
        axes = figure.add_subplot(rows, columns, place)
        curves |= _panel(axes, task, [x for x in cells if x.task == task], methods)
    if curves:
        labels = [textwrap.fill(name, 56) for name in curves]
        options: dict[str, Any] = {"ncols": 2, "frameon": False, "fontsize": "small"}
        legend = figure.legend(curves.values(), labels, loc="outside lower center", **options)
        for text in legend.get_texts():
            text.set(**_AS_TEXT)
    return figure


def _panel(axes: Axes, task: str, cells: list[Cell], methods: list[str]) -> dict[str, Any]:
    """Draws one task, and returns each method's curve."""
    curves = {}
    for index, method in enumerate(methods):
        points = sorted(
            (x.nbytes / 2**20, x.score, x.standard_error or 0)
            for x in cells
            if x.method == method and x.nbytes is not None and x.score is not None
        )
        if not points:
            continue
        style: dict[str, Any] = {"color": f"C{index - 1}", "marker": "osD^v<>"[(index - 1) % 7]}
        if method == FULL_CACHE:
            style = {"color": "black", "marker": "*", "markersize": 10, "linestyle": "none"}
            axes.axhline(points[0][1], color="black", linestyle=":", linewidth=1)
        # Hollow markers keep curves that coincide apart.
        sizes, scores, errors = zip(*points, strict=True)
        curves[method] = axes.errorbar(
            sizes, scores, errors, fillstyle="none", elinewidth=0.7, capsize=2, **style
        )
    axes.set_title(task[:40], size="medium", **_AS_TEXT)
    axes.set(xlabel="resident MiB", ylabel="nats a token ↓" if task in (LOSS, _KL) else "score ↑")
    axes.set_xlim(left=0)
    if task == _KL:
        axes.set_yscale("log")
    elif task != LOSS:
        axes.set_ylim(-0.05, 1.05)
    return curves
