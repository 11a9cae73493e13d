"""The settings of an ablation's runs."""

import itertools
from collections.abc import Sequence

Value = int | str
Grid = dict[str, list[Value]]
Settings = dict[str, Value]


def with_changes(grid: Grid, changes: Sequence[str]) -> Grid:
    """Each change, such as `budget=128,256` or `document=0..9`, replaces a setting's values."""
    changed = dict(grid)
    for change in changes:
        name, _, values = change.partition("=")
        if name not in grid or not values:
            raise ValueError(f"--grid takes NAME=A,B with a name from {list(grid)}: got {change!r}")
        parse = _numbers if isinstance(grid[name][0], int) else lambda word: [word]
        try:
            changed[name] = list(
                dict.fromkeys(x for word in values.split(",") for x in parse(word))
            )
        except ValueError:
            raise ValueError(
                f"{name} takes whole numbers, or a rising range such as 0..9: got {values!r}"
            ) from None
    return changed


def _numbers(word: str) -> list[Value]:
    first, dots, last = word.partition("..")
    if not (numbers := range(int(first), int(last if dots else first) + 1)):
        raise ValueError("an empty range")
    return list(numbers)


def runs(grid: Grid) -> list[Settings]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
