"""Reads a page table into a picture. All of it is NumPy, so looking compiles nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxpaged.cache.groups import RECURRENT
from jaxpaged.cache.retention.frozen import name_of
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.table.group import Group
from jaxpaged.cache.table.page_table import PageTable
from jaxpaged.viz.picture import Cell, Kind, Panel, Picture, Row

MOST_ROWS, MOST_COLUMNS = 16, 64


def why_unreadable(array: Any) -> str | None:
    """Returns one word for why a cache with these lengths has no values to show, or None."""
    if isinstance(array, jax.core.Tracer):
        return "traced"
    if not isinstance(array, jax.Array | np.ndarray) or array.ndim != 1:
        return "abstract"  # As `eval_shape`, `vmap` and `tree.map` can leave it.
    return "donated" if isinstance(array, jax.Array) and array.is_deleted() else None


def describe_lengths(lengths: Any) -> str:
    """Says how many tokens and slots are in use."""
    if reason := why_unreadable(lengths):
        return reason
    lengths = np.asarray(lengths)
    return f"{lengths.sum():,} tokens in {np.count_nonzero(lengths):,}/{len(lengths):,} slots"


def describe_table(table: PageTable) -> str:
    """Says how many tokens, slots and pages are in use."""
    parts = [describe_lengths(table.lengths)]
    for name, group in _groups(table):
        if not why_unreadable(refs := group.allocator.refs):
            parts.append(f"{np.count_nonzero(np.asarray(refs)):,}/{len(refs):,} {name} pages")
    return ", ".join([*parts, f"page_size={table.page_size}"])


def picture_of(
    table: PageTable,
    spec: KVSpec,
    slots: Sequence[int] | None = None,
    label: Callable[[int], str] = "slot {}".format,
) -> Picture:
    """Draws the first of ``slots``, which by default are all that hold a token."""
    if reason := why_unreadable(table.lengths):
        raise ValueError(f"this cache is {reason}: draw one that a jitted function has returned")
    table = jax.device_get(table)
    if slots is None:
        slots = np.flatnonzero(table.lengths).tolist()
    drawn = [(slot, label(slot), int(table.lengths[slot])) for slot in slots[:MOST_ROWS]]
    longest = max([1, *(length for _, _, length in drawn)])
    stride = -(-longest // (table.page_size * MOST_COLUMNS))

    panels = []
    for name, group in _groups(table):
        pool = _pool(np.asarray(group.allocator.refs))
        if name == RECURRENT:
            rows = [
                Row(text, n, _state_cells(group, slot, n, stride * table.page_size))
                for slot, text, n in drawn
            ]
            panels.append(Panel("recurrent layers, one state a sequence", rows, pool))
            continue
        rows = [
            Row(text, n, _cells(group, slot, n, stride), _held(group, spec, slot, n))
            for slot, text, n in drawn
        ]
        window = "" if group.spec.window is None else f", window {group.spec.window:,}"
        matters = group.spec.window is not None or group.policy.interval is not None
        title = f"{name} layers{window}" + (f", {name_of(group.policy)}" if matters else "")
        panels.append(Panel(title, rows, pool))

    notes = []
    if stride > 1:
        notes.append(f"A cell is {stride:,} pages, and is released only if all of them are.")
    if any(row.held for panel in panels for row in panel.rows):
        notes.append(
            "A compressed row's first pages hold the tokens that it kept from any position."
        )
    if left_out := len(slots) - len(drawn):
        notes.append(f"Left out: {left_out:,} of {len(slots):,} sequences. The pools count all.")
    return Picture(panels, stride * table.page_size, notes)


def _groups(table: PageTable) -> list[tuple[str, Group]]:
    """Returns the groups in the order of ``group_names``, since ``jit`` sorts a dict by key."""
    return sorted(table.groups.items(), key=lambda x: (x[0] == RECURRENT, x[1].spec.window is None))


def _cells(group: Group, slot: int, length: int, stride: int) -> list[Cell]:
    """Returns a row's cells. One of several pages takes the kind of most of its resident ones."""
    size = int(group.rows.size[slot])
    pages, columns = group.rows.pages[slot, :size], group.rows.logical[slot, :size] // stride
    cells = []
    for column in range(-(-length // (group.page_size * stride))):
        inside = pages[columns == column]
        if len(inside):
            shared = (group.allocator.refs[inside] > 1).mean() >= 0.5
            page = int(inside[0]) if stride == 1 else None
            cells.append(Cell(Kind.SHARED if shared else Kind.OWN, page))
        else:
            cells.append(Cell(Kind.RELEASED))
    return cells


def _state_cells(group: Group, slot: int, length: int, cell_tokens: int) -> list[Cell]:
    """Returns a row that has its state where the sequence ends, and nothing to go back to."""
    if not length:
        return []
    page = int(group.rows.pages[slot, 0])
    kind = Kind.SHARED if group.allocator.refs[page] > 1 else Kind.OWN
    return [*[Cell(Kind.RELEASED)] * ((length - 1) // cell_tokens), Cell(kind, page)]


def _held(group: Group, spec: KVSpec, slot: int, length: int) -> tuple[int, int] | None:
    if (packing := group.rows.packing) is None or not packing.length[slot]:
        return None
    offsets = group.rows.size[slot] * group.page_size - -length % group.page_size
    counts = (packing.packed[slot] + offsets - packing.vacant[slot])[spec.has_head]
    return int(counts.min()), int(counts.max())


def _pool(refs: np.ndarray) -> dict[Kind, int]:
    kinds = {Kind.SHARED: refs > 1, Kind.OWN: refs == 1, Kind.FREE: refs == 0}
    return {kind: int(mask.sum()) for kind, mask in kinds.items()}
