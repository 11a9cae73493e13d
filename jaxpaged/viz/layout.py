"""Places a picture's boxes and words, so that SVG and matplotlib draw the same thing."""

import dataclasses
import unicodedata
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxpaged.viz.picture import Kind, Picture, Row

# Blue and orange differ in grey and to colour-blind eyes. The greys suit any background.
FILLS = {Kind.OWN: "#0072b2", Kind.SHARED: "#f0a830", Kind.RELEASED: "none", Kind.FREE: "#88888855"}
OUTLINE = "#888888"  # For labels, and for a box whose fill is "none".
SHADE = "#2b8cd0"  # For kept tokens. Both black and white can be read on it.
_INKS = {Kind.OWN: "#ffffff", Kind.SHARED: "#000000"}

_FONT, SMALL_FONT = 12, 10
_LINE, _BOX, _GAP = 22, 18, 10
_WIDEST_CELL, _NARROWEST_GRID, _WIDEST_GRID = 28, 168, 576


Box = tuple[float, float, float, float]  # x, y, width and height, in pixels from the top left.


class Text(NamedTuple):
    """Words on the baseline ``y``. Without a ``color`` they take the theme's."""

    text: str
    x: float
    y: float
    size: int = _FONT
    align: Literal["left", "center"] = "left"
    bold: bool = False
    color: str | None = None

    @property
    def right(self) -> float:
        width = text_width(self.text, self.size)
        return self.x + (width if self.align == "left" else width / 2)


@dataclasses.dataclass
class Layout:
    """The shapes and words of a picture. New ones are placed on the line at ``height``."""

    title: str  # For screen readers.
    min_width: float = 0
    boxes: dict[str, list[Box]] = dataclasses.field(default_factory=dict)  # By their fill.
    texts: list[Text] = dataclasses.field(default_factory=list)
    map: tuple[np.ndarray, Box] | None = None  # The opacities of a grid of cells, and its place.
    height: float = 0

    @property
    def width(self) -> float:
        return max(self.min_width, *(text.right for text in self.texts)) + 2

    def box(self, fill: str, x: float, width: float, height: float = _BOX) -> None:
        box = x, self.height + (_LINE - height) / 2, width, height
        self.boxes.setdefault(fill, []).append(box)

    def write(self, text: str, x: float, size: int = _FONT, **style: Any) -> None:
        baseline = self.height + _LINE / 2 + 0.35 * size
        self.texts.append(Text(printable(text), x, baseline, size, **style))

    def label(self, text: str, x: float = 0) -> None:
        self.write(text, x, SMALL_FONT, color=OUTLINE)

    def line(self, text: str, height: float, size: int = _FONT, **style: Any) -> None:
        """Writes from the left edge, and moves down by ``height``."""
        self.write(text, 0, size, **style)
        self.height += height


def lay_out(picture: Picture) -> Layout:
    rows = [row for panel in picture.panels for row in panel.rows]
    columns = max([1, *(len(row.cells) for row in rows)])
    left = max(text_width(printable(x)) for x in ["position", *(row.label for row in rows)]) + _GAP
    step = min(_WIDEST_CELL, _WIDEST_GRID // columns)
    width = max(step * columns, _NARROWEST_GRID)
    layout = Layout("Pages by sequence and group")
    for panel in picture.panels:
        layout.line(panel.title, _BOX if panel.rows else _LINE, bold=True)
        if panel.rows:
            for column in range(0, columns, 4 if columns <= 32 else 8):
                layout.label(f"{column * picture.cell_tokens:,}", left + column * step)
            layout.line("position", _BOX, SMALL_FONT, color=OUTLINE)
        _rows(layout, panel.rows, left, step, width)
        _pool(layout, panel.pool, left, width)
    x = 1.0
    for kind in Kind:  # The legend.
        layout.box(FILLS[kind], x, 16, height=12)
        layout.write(kind.value, x + 22)
        x = layout.texts[-1].right + 2 * _GAP
    layout.height += _LINE
    for note in picture.notes:
        layout.line(note, _BOX, SMALL_FONT)
    return layout


def _rows(layout: Layout, rows: list[Row], left: float, step: int, width: int) -> None:
    largest = max((cell.page or 0 for row in rows for cell in row.cells), default=0)
    numbered = text_width(str(largest), SMALL_FONT) <= step - 3
    for row in rows:
        layout.write(row.label, 0)
        for column, (kind, page) in enumerate(row.cells):
            layout.box(FILLS[kind], x := left + column * step, step - 2)
            if numbered and page is not None:
                middle = x + step / 2 - 1
                layout.write(str(page), middle, SMALL_FONT, align="center", color=_INKS[kind])
        tokens = "token" if row.length == 1 else "tokens"
        held = "" if row.held is None else f", of which a head holds {span(*row.held)}"
        layout.write(f"{row.length:,} {tokens}{held}", left + width + _GAP)
        layout.height += _LINE


def _pool(layout: Layout, pool: dict[Kind, int], x: float, width: int) -> None:
    """Adds one bar for the whole pool, since its pages have no positions."""
    total = sum(pool.values())
    layout.write(f"{pool[Kind.FREE]:,} of {total:,} free", x + width + _GAP)
    for kind, count in pool.items():
        if count:
            layout.box(FILLS[kind], x, part := (width - 2) * count / total, height=8)
            x += part
    layout.line("pool", _LINE + _GAP)


def span(least: int, most: int) -> str:
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"


def printable(text: str) -> str:
    """Spells out newlines and control characters, which neither renderer can draw."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def text_width(text: str, size: int = _FONT) -> float:
    """Returns a width in pixels. The font is monospace, so nothing has to be measured."""
    return size * sum(1 if unicodedata.east_asian_width(x) in "WF" else 0.61 for x in text)
