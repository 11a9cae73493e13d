"""Places the map of kept tokens and their text, so that both renderers draw the same thing."""

import dataclasses
from typing import Annotated, NamedTuple

import numpy as np

from jaxpaged.viz.layout import OUTLINE, SMALL_FONT, Layout, printable, text_width

Passages = dict[int, list[str]]  # Each token's text, by the position of a passage's first.

MOST_WORDS = 768  # Tokens whose text is written.
_MOST_ROWS, _MOST_COLUMNS = 192, 512
_LEFT, _WIDTH, _MAP_HEIGHT, _LINE = 64, 768, 270, 17
_LONGEST_WORD = 32  # Characters.
_DARKEST = 0.7  # Behind words, which must stay readable on any background.


class Shade(NamedTuple):
    """A rectangle of cells, in pixels from the top left."""

    opacity: Annotated[np.ndarray, "rows columns"] | float
    x: float
    y: float
    width: float
    height: float


@dataclasses.dataclass
class ShadedLayout(Layout):
    maps: list[Shade] = dataclasses.field(default_factory=list)
    marks: list[Shade] = dataclasses.field(default_factory=list)  # Of one cell each.

    @property
    def width(self) -> float:
        return max(super().width, _LEFT + _WIDTH + 2)

    def mark(self, share: float, x: float, width: float) -> None:
        if share:
            self.marks.append(Shade(_DARKEST * share, x, self.height + 3, width, _LINE - 1))

    def label(self, text: str, x: float = 0) -> None:
        self.write(text, x, SMALL_FONT, color=OUTLINE)


def lay_out_kept(
    layers: dict[int, Annotated[np.ndarray, "kv_heads tokens"]],
    share: Annotated[np.ndarray, "tokens"],
    start: int,
    passages: Passages,
    notes: list[str],
) -> ShadedLayout:
    layout = ShadedLayout()
    layout.write("tokens that each KV head holds", 0, bold=True)
    layout.height += _LINE
    _ruler(layout, start, len(share))
    merged = _map(layout, layers)
    layout.write("the text, by the share of heads that hold each token", 0, bold=True)
    _legend(layout)
    end = start
    for first, words in passages.items():
        if first > end:
            layout.label(f"… {first - end:,} tokens are left out: kept(start, end) shows any part")
            layout.height += _LINE
        end = first + len(words)
        _passage(layout, first, words, share[first - start : end - start])
    layout.height += 4
    for note in merged + notes:
        layout.write(note, 0, SMALL_FONT)
        layout.height += _LINE
    layout.height += 4
    return layout


def _ruler(layout: ShadedLayout, start: int, tokens: int) -> None:
    layout.label("position")
    step = 2 ** (tokens // 10).bit_length()
    for position in range(start + -start % step, start + tokens, step):
        layout.label(f"{position:,}", _LEFT + _WIDTH * (position - start) / tokens)
    layout.height += _LINE + 2


def _map(layout: ShadedLayout, layers: dict[int, np.ndarray]) -> list[str]:
    """Returns notes on what it merged."""
    rows, tokens = sum(map(len, layers.values())), next(iter(layers.values())).shape[1]
    starts = np.arange(columns := min(tokens, _MOST_COLUMNS)) * tokens // columns
    sizes, notes = np.diff(starts, append=tokens), []
    blocks = [np.add.reduceat(x, starts, axis=1, dtype=float) / sizes for x in layers.values()]
    if tokens > columns:
        notes.append(f"A column is the mean of up to {sizes.max():,} tokens.")
    if rows > _MOST_ROWS:
        blocks = [block.mean(axis=0, keepdims=True) for block in blocks]
        notes.append("A row is the mean of a layer's heads.")
    cells = np.concatenate(blocks)
    row, top = min(max(_MAP_HEIGHT // len(cells), 2), _LINE), layout.height
    layout.maps.append(Shade(cells, _LEFT, top, _WIDTH, row * len(cells)))
    y, free_from = top, top
    for layer, block in zip(layers, blocks, strict=True):
        if y >= free_from:
            layout.height, free_from = y - 7, y + _LINE
            layout.label(f"layer {layer}")
        y += row * len(block)
    layout.height = y + 8
    return notes


def _legend(layout: ShadedLayout) -> None:
    for index, share in enumerate([0, 0.25, 0.5, 0.75, 1]):
        layout.mark(share, x := _LEFT + _WIDTH - 40 * (5 - index), 40)
        layout.write(f"{share:.0%}", x + 20, SMALL_FONT, align="center")
    layout.height += _LINE + 4


def _passage(layout: ShadedLayout, first: int, words: list[str], shares: np.ndarray) -> None:
    x = float(_LEFT)
    layout.label(f"{first:,}")
    for position, (word, share) in enumerate(zip(words, shares, strict=True), first):
        word = printable(word)
        word = word if len(word) <= _LONGEST_WORD else word[: _LONGEST_WORD - 1] + "…"
        if x + text_width(word) > _LEFT + _WIDTH:
            x, layout.height = _LEFT, layout.height + _LINE
            layout.label(f"{position:,}")
        layout.mark(share, x, text_width(word))
        if word.strip():  # SVG drops leading spaces.
            layout.write(word.strip(), x + text_width(word) - text_width(word.lstrip()))
        x += text_width(word)
    layout.height += _LINE
