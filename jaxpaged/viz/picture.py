"""What a picture of a cache says, whatever draws it."""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    """What has become of a page. The values are the legend's words."""

    OWN = "held by one"
    SHARED = "shared"
    RELEASED = "released"
    FREE = "free"


class Cell(NamedTuple):
    """One page of a row, or several if the row is long."""

    kind: Kind
    page: int | None = None  # Its id in the pool, if the cell is one resident page.


class Row(NamedTuple):
    """One sequence in one group, oldest page first."""

    label: str
    length: int
    cells: list[Cell]
    held: tuple[int, int] | None = (
        None  # If it is compressed: the fewest and most tokens in a head.
    )


class Panel(NamedTuple):
    """One group of layers."""

    title: str
    rows: list[Row]
    pool: dict[Kind, int]  # The whole pool's pages, whichever rows are drawn.


class Picture(NamedTuple):
    """The pages of a cache, with a panel for each group of layers."""

    panels: list[Panel]
    cell_tokens: int
    notes: list[str]  # What was merged or left out.
