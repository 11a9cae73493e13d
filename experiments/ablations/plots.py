"""Draws an ablation's rows."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.ablations.records import Row


class Panel(NamedTuple):
    """Results `ys` against `x`: a setting, a list among the results, or None for a bar a run."""

    title: str
    x: str | None
    ys: Sequence[str]


def draw(panels: Sequence[Panel], rows: list[Row], title: str) -> Figure:
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    lines = -(-len(panels) // columns)
    height = max(3.4, 0.3 * len(rows)) if panels[0].x is None else 3.4
    figure = Figure(figsize=(max(5 * columns, 8), height * lines + 0.4), layout="constrained")
    figure.suptitle(title)
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(lines, columns, index + 1, title=panel.title)
        (_bars if panel.x is None else _lines)(axes, panel, rows)
    return figure


def _bars(axes: Axes, panel: Panel, rows: list[Row]) -> None:
    [y] = panel.ys
    bars = axes.barh([_label(row, rows) for row in rows], [row["results"][y] for row in rows])
    axes.bar_label(bars, fmt="%.4g", padding=2)
    axes.margins(x=0.2)
    axes.invert_yaxis()


def _lines(axes: Axes, panel: Panel, rows: list[Row]) -> None:
    lines: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        fields = row["settings"] | row["results"]
        for y in panel.ys:
            label = _label(row, rows, but=panel.x, first=y if len(panel.ys) > 1 else "")
            xs, ys = fields[panel.x], fields[y]
            points = zip(xs, ys, strict=True) if isinstance(xs, list) else [(xs, ys)]
            lines.setdefault(label, []).extend(points)
    # Hollow markers of several shapes keep lines that coincide apart.
    for index, (label, points) in enumerate(lines.items()):
        xs, ys = zip(*sorted(points), strict=True)
        axes.plot(xs, ys, marker="os^vD"[index % 5], fillstyle="none", label=label)
    axes.set_xlabel(panel.x)
    axes.update_datalim([(xs[0], 0)])  # From zero, so that noise does not look like a trend.
    axes.autoscale_view()
    if any(lines):
        axes.legend(fontsize="small")


def _label(row: Row, rows: list[Row], but: str | None = None, first: str = "") -> str:
    """The settings that tell this run from the others."""
    parts = [
        value if isinstance(value, str) else f"{name} {value}"
        for name, value in row["settings"].items()
        if name != but and any(other["settings"][name] != value for other in rows)
    ]
    return ", ".join(filter(None, [first, *parts]))
