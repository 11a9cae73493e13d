"""Which keys a thread block reads: its KV head's packed run, and then the others by position.

The kernels work this out themselves. It differs from layer to layer, so XLA would need launches in
every layer, where now the layers share one plan.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.mosaic.work import Work
from pallas_kernels.operands import Packed
from pallas_kernels.ragged import sound_runs


class Segment(NamedTuple):
    """The keys numbered ``[lo, hi)``, which are read in blocks aligned to their size."""

    entry: Array  # Where key 0's page is, or would be, in `page_indices`.
    lo: Array
    hi: Array

    def count_blocks(self, size: int) -> Array:
        touched = lax.div(self.hi - 1, size) - lax.div(self.lo, size) + 1
        return jnp.where(self.lo < self.hi, touched, 0)

    def cut(self, size: int, first: Array, end: Array) -> "Segment":
        """Returns the keys in blocks ``[first, end)`` of the segment, which need not have those."""
        count, skipped = self.count_blocks(size), lax.div(self.lo, size)
        lo, hi = ((skipped + jnp.clip(nth, 0, count)) * size for nth in (first, end))
        return Segment(self.entry, jnp.maximum(lo, self.lo), jnp.minimum(hi, self.hi))


class Block(NamedTuple):
    """The keys of one step of a kernel's loop."""

    step: Array
    start: Array  # The number of its first key.
    segment: Segment  # A key outside this is stale, or is another head's.
    is_packed: Array | None  # None in a kernel that takes no runs.


class Keys(NamedTuple):
    """All that one thread block reads. Either segment may be empty, or both."""

    by_position: Segment
    packed: Segment | None = None  # Numbered as in `Packed`. It is read first.

    def count_blocks(self, size: int) -> Array:
        count = self.by_position.count_blocks(size)
        return count if self.packed is None else count + self.packed.count_blocks(size)

    def block(self, size: int, step: Array) -> Block:
        segment, nth, is_packed = self.by_position, step, None
        if self.packed is not None:
            ahead = self.packed.count_blocks(size)
            is_packed = step < ahead
            pairs = zip(self.packed, self.by_position, strict=True)
            segment = Segment(*(jnp.where(is_packed, *pair) for pair in pairs))
            nth = jnp.where(is_packed, step, step - ahead)
        return Block(step, (lax.div(segment.lo, size) + nth) * size, segment, is_packed)

    def part(self, size: int, nth: Array, parts: Array) -> "Keys":
        """Returns the ``nth`` of ``parts`` equal shares of the blocks. The last may be short."""
        share = lax.div(self.count_blocks(size) + parts - 1, parts)
        first, end = nth * share, (nth + 1) * share
        if self.packed is None:
            return Keys(self.by_position.cut(size, first, end))
        ahead = self.packed.count_blocks(size)
        by_position = self.by_position.cut(size, first - ahead, end - ahead)
        return Keys(by_position, self.packed.cut(size, first, end))


class Edits(NamedTuple):
    """How a layer's KV heads differ from their rows: the tokens that they lack, and their runs."""

    vacant: Array | None = None  # [rows, kv_heads]
    packed: Packed | None = None

    @property
    def is_none(self) -> bool:
        return self.vacant is None and self.packed is None

    def for_pieces(self, work: Work, row: Array) -> "PieceEdits | None":
        """Returns a kernel's operand, given the row of each split or tile, or None for no edit."""
        if self.is_none:
            return None
        return PieceEdits(self, row, work.oldest[row], work.first_entry[row], work.room[row])


class PieceEdits(NamedTuple):
    """``Edits``, and what a kernel needs to apply them. A *piece* is a split or a tile."""

    edits: Edits
    row: Array  # [pieces], as are the rest. See `Work`.
    oldest: Array
    first_entry: Array
    room: Array

    def apply(self, piece: Array, head: Array, seen: Segment) -> Keys:
        """Returns a head's keys, given the positions that the piece's queries see."""
        (vacant, packed), row = self.edits, self.row[piece]
        if vacant is not None:
            oldest = self.oldest[piece]
            first_held = oldest + jnp.clip(vacant[row, head], 0, seen.hi - oldest)
            seen = seen._replace(lo=jnp.maximum(seen.lo, first_held))
        if packed is None:
            return Keys(seen)
        run = Packed(packed.first[row, head], packed.length[row, head])
        first, count = sound_runs(run, self.room[piece])  # `work.unsound_runs` refuses the rest.
        return Keys(seen, Segment(self.first_entry[piece], first, first + count))
