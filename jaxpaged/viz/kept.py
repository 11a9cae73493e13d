"""Which tokens each layer and head of a context holds, and the picture of that."""

import dataclasses
from typing import Annotated, Any

import numpy as np

from jaxpaged.viz import figure, svg
from jaxpaged.viz.layout import OUTLINE, SHADE, SMALL_FONT, Layout, printable, span, text_width

MOST_WORDS = 768  # The most tokens whose text is written.
_MOST_ROWS, _MOST_COLUMNS = 192, 512
_LEFT, _WIDTH, _MAP_HEIGHT, _LINE = 64, 768, 270, 17
_BAR_GAP, _BAR = 8, 64
_LONGEST_WORD = 32  # Characters.
_DARKEST = 178  # Of 255: the opacity behind words, which must stay readable on any background.
_LEFT_OUT = "tokens are left out: kept(start, end) shows any part"


@dataclasses.dataclass(frozen=True, eq=False)
class Kept:
    """A snapshot of the tokens that a context holds, from ``ctx.kept()``. A notebook draws it.

    Attributes:
        layers: By layer, bools ``[kv_heads, tokens]`` that are True where a head holds a token.
    """

    layers: dict[int, Annotated[np.ndarray, "kv_heads tokens"]]
    _start: int
    _passages: dict[int, list[str]]  # Each token's text, by the position of a passage's first.
    _notes: list[str]

    @property
    def share(self) -> Annotated[np.ndarray, "tokens"]:
        """The share of all heads that hold each token, as ``[tokens]``."""
        heads = sum(len(held) for held in self.layers.values())
        return np.sum([held.sum(axis=0) for held in self.layers.values()], axis=0) / heads

    def plot(self, ax: Any = None) -> Any:
        """Draws the picture into matplotlib's ``ax``, or a new figure, and returns the axes."""
        return figure.plot(self._layout(), ax)

    def _repr_html_(self) -> str:
        return svg.to_svg(self._layout())

    def __repr__(self) -> str:
        share = self.share
        return f"Kept({share.mean():.0%} of {len(share):,} tokens, in {len(self.layers)} layers)"

    def _layout(self) -> Layout:
        layout = Layout("Kept tokens by layer and head", min_width=_LEFT + _WIDTH + _BAR_GAP + _BAR)
        share, start = self.share, self._start
        counts = np.concatenate([held.sum(axis=1) for held in self.layers.values()])
        each = span(counts.min(), counts.max()) + f", and {counts.mean():,.0f} on average" * int(
            np.ptp(counts) > 0
        )
        layout.line(f"tokens that each KV head holds: {each}", _LINE, bold=True)
        step = 2 ** (len(share) // 10).bit_length()
        for position in range(start + -start % step, start + len(share), step):
            layout.label(f"{position:,}", _LEFT + _WIDTH * (position - start) / len(share))
        layout.label("share held", _LEFT + _WIDTH + _BAR_GAP)
        layout.line("position", _LINE + 2, SMALL_FONT, color=OUTLINE)
        merged = _map(layout, self.layers)
        for index in range(5):  # The legend.
            _mark(layout, index / 4, x := _LEFT + _WIDTH - 40 * (5 - index), 40)
            layout.write(f"{index / 4:.0%}", x + 20, SMALL_FONT, align="center")
        layout.line("the text, by the share of heads that hold each token", _LINE + 4, bold=True)
        end = start
        for first, words in self._passages.items():
            if first > end:
                layout.line(f"… {first - end:,} {_LEFT_OUT}", _LINE, SMALL_FONT, color=OUTLINE)
            end = first + len(words)
            _passage(layout, first, words, share[first - start : end - start])
        layout.height += 4
        for note in merged + self._notes:
            layout.line(note, _LINE, SMALL_FONT)
        layout.height += 4
        return layout


def _map(layout: Layout, layers: dict[int, np.ndarray]) -> list[str]:
    """Adds a row and a bar for each head, and returns notes on what it merged."""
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
    layout.map = cells, (_LEFT, top, _WIDTH, row * len(cells))
    for nth, share in enumerate(np.average(cells, axis=1, weights=sizes)):
        bar = _LEFT + _WIDTH + _BAR_GAP, top + nth * row, _BAR * share, row - (row > 3)
        layout.boxes.setdefault(OUTLINE, []).append(bar)
    y, free_from = top, top
    for layer, block in zip(layers, blocks, strict=True):
        if y >= free_from:
            layout.height, free_from = y - 7, y + _LINE
            layout.label(f"layer {layer}")
        y += row * len(block)
    layout.height = y + 8
    return notes


def _passage(layout: Layout, first: int, words: list[str], shares: np.ndarray) -> None:
    x = float(_LEFT)
    layout.label(f"{first:,}")
    for position, (word, share) in enumerate(zip(words, shares, strict=True), first):
        word = printable(word)
        word = word if len(word) <= _LONGEST_WORD else word[: _LONGEST_WORD - 1] + "…"
        if x + text_width(word) > _LEFT + _WIDTH:
            x, layout.height = _LEFT, layout.height + _LINE
            layout.label(f"{position:,}")
        _mark(layout, share, x, text_width(word))
        if word.strip():  # SVG drops leading spaces.
            layout.write(word.strip(), x + text_width(word) - text_width(word.lstrip()))
        x += text_width(word)
    layout.height += _LINE


def _mark(layout: Layout, share: float, x: float, width: float) -> None:
    if share:
        layout.box(f"{SHADE}{round(_DARKEST * share):02x}", x, width, _LINE - 1)
