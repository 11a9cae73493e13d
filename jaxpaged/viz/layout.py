"""Places a picture's boxes and words, so that SVG and matplotlib draw the same thing."""

import dataclasses
import unicodedata
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from jaxpaged.viz.picture import Kind, Panel, Picture

# Blue and orange differ in grey and to colour-blind eyes. The greys suit any background.
FILLS = {Kind.OWN: "#0072b2", Kind.SHARED: "#f0a830", Kind.FREE: "#88888855"}
OUTLINE = "#888888"  # For labels, and for a released page, which has no fill.
SHADE = "#2b8cd0"  # For kept tokens. Both black and white can be read on it.
_INKS = {Kind.OWN: "#ffffff", Kind.SHARED: "#000000"}

_FONT, SMALL_FONT = 12, 10
_LINE, _BOX, _GAP = 22, 18, 10
_WIDEST_CELL, _NARROWEST_GRID, _WIDEST_GRID = 28, 168, 576


class Box(NamedTuple):
    """A rectangle of pages, in pixels from the top left."""

    kind: Kind
    x: float
    y: float
    width: float
    height: float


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


class Shade(NamedTuple):
    """A rectangle of shaded cells, in pixels from the top left."""

    opacity: Annotated[np.ndarray, "rows columns"] | float
    x: float
    y: float
    width: float
    height: float


@dataclasses.dataclass
class Layout:
    """The shapes and words of a picture. New ones are placed on the line at ``height``."""

    title: str  # For screen readers.
    min_width: float = 0
    boxes: list[Box] = dataclasses.field(default_factory=list)
    texts: list[Text] = dataclasses.field(default_factory=list)
    maps: list[Shade] = dataclasses.field(default_factory=list)
    marks: list[Shade] = dataclasses.field(default_factory=list)  # Each is a single cell.
    height: float = 0

    @property
    def width(self) -> float:
        return max(self.min_width, *(text.right for text in self.texts)) + 2

    def boxes_by_kind(self) -> dict[Kind, list[Box]]:
        by_kind = {kind: [box for box in self.boxes if box.kind is kind] for kind in Kind}
        return {kind: boxes for kind, boxes in by_kind.items() if boxes}

    def box(self, kind: Kind, x: float, width: float, height: float = _BOX) -> None:
        self.boxes.append(Box(kind, x, self.height + (_LINE - height) / 2, width, height))

    def write(self, text: str, x: float, size: int = _FONT, **style: Any) -> None:
        baseline = self.height + _LINE / 2 + 0.35 * size
        self.texts.append(Text(printable(text), x, baseline, size, **style))

    def label(self, text: str, x: float = 0) -> None:
        self.write(text, x, SMALL_FONT, color=OUTLINE)


class _Grid(NamedTuple):
    left: float
    cell: int
    columns: int

    @property
    def width(self) -> int:
        return max(self.cell * self.columns, _NARROWEST_GRID)


def lay_out(picture: Picture) -> Layout:
    rows = [row for panel in picture.panels for row in panel.rows]
    columns = max([1, *(len(row.cells) for row in rows)])
    left = max(text_width(printable(x)) for x in ["position", *(row.label for row in rows)]) + _GAP
    grid = _Grid(left=left, cell=min(_WIDEST_CELL, _WIDEST_GRID // columns), columns=columns)
    layout = Layout("Pages by sequence and group")
    for panel in picture.panels:
        layout.write(panel.title, 0, bold=True)
        layout.height += _LINE
        if panel.rows:
            _ruler(layout, grid, picture.cell_tokens)
        _rows(layout, grid, panel)
        _pool(layout, grid, panel)
    _legend(layout)
    for note in picture.notes:
        layout.write(note, 0, SMALL_FONT)
        layout.height += _BOX
    return layout


def _ruler(layout: Layout, grid: _Grid, cell_tokens: int) -> None:
    layout.height -= 4
    layout.label("position")
    for column in range(0, grid.columns, 4 if grid.columns <= 32 else 8):
        layout.label(f"{column * cell_tokens:,}", grid.left + column * grid.cell)
    layout.height += _BOX


def _rows(layout: Layout, grid: _Grid, panel: Panel) -> None:
    largest = max((cell.page or 0 for row in panel.rows for cell in row.cells), default=0)
    numbered = text_width(str(largest), SMALL_FONT) <= grid.cell - 3
    for row in panel.rows:
        layout.write(row.label, 0)
        for column, cell in enumerate(row.cells):
            x, width = grid.left + column * grid.cell, grid.cell - 2
            layout.box(cell.kind, x, width)
            if numbered and cell.page is not None:
                ink = _INKS[cell.kind]
                layout.write(str(cell.page), x + width / 2, SMALL_FONT, align="center", color=ink)
        tokens = "token" if row.length == 1 else "tokens"
        layout.write(f"{row.length:,} {tokens}", grid.left + grid.width + _GAP)
        layout.height += _LINE


def _pool(layout: Layout, grid: _Grid, panel: Panel) -> None:
    """Adds one bar for the whole pool, since its pages have no positions."""
    x, total = grid.left, sum(panel.pool.values())
    layout.write("pool", 0)
    for kind, count in panel.pool.items():
        if count:
            layout.box(kind, x, width := (grid.width - 2) * count / total, height=8)
            x += width
    layout.write(f"{panel.pool[Kind.FREE]:,} of {total:,} free", grid.left + grid.width + _GAP)
    layout.height += _LINE + _GAP


def _legend(layout: Layout) -> None:
    x = 1.0
    for kind in Kind:
        layout.box(kind, x, 16, height=12)
        layout.write(kind.value, x + 22)
        x = layout.texts[-1].right + 2 * _GAP
    layout.height += _LINE


def printable(text: str) -> str:
    """Spells out newlines and control characters, which neither renderer can draw."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def text_width(text: str, size: int = _FONT) -> float:
    """Returns a width in pixels. The font is monospace, so nothing has to be measured."""
    return size * sum(1 if unicodedata.east_asian_width(x) in "WF" else 0.61 for x in text)
