"""The settings of an ablation's runs."""

import itertools
from collections.abc import Sequence

Value = int | str
Grid = dict[str, list[Value]]
Settings = dict[str, Value]


def with_changes(grid: Grid, changes: Sequence[str]) -> Grid:
    """Each change, such as `budget=128,256`, replaces the values of one setting."""
    changed = dict(grid)
    for change in changes:
        name, _, values = change.partition("=")
        if name not in grid or not values:
            raise ValueError(f"--grid takes NAME=A,B with a name from {list(grid)}: got {change!r}")
        kind = type(grid[name][0])
        try:
            changed[name] = list(dict.fromkeys(map(kind, values.split(","))))
        except ValueError:
            raise ValueError(f"{name} takes whole numbers: got {values!r}") from None
    return changed


def runs(grid: Grid) -> list[Settings]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
