"""Reading a ragged batch whose bounds cannot be trusted."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.operands import Layer, Packed, Rows

NOWHERE = 2**31 - 1
"""An index of nothing. A write to it is dropped, where -1 would wrap. Never multiply it."""

_MARGIN = 2**16  # Packed tokens are numbered this far below int32's end, for a block to overrun.


class Spans(NamedTuple):
    """Where each row's tokens and pages lie."""

    first_token: Array
    size: Array  # 0 for a malformed row.
    start: Array  # The position of the first token.
    origin: Array
    first_entry: Array  # The row's offset in `page_indices`.
    malformed: Array
    stride: int  # From one query's position to the next.


def spans(rows: Rows, tokens: int, page_size: int, causal: bool = True) -> Spans:
    first_token, end_token = rows.q_indptr[:-1], rows.q_indptr[1:]
    first_entry, end_entry = rows.page_indptr[:-1], rows.page_indptr[1:]
    origin = jnp.zeros_like(rows.kv_lens) if rows.page_origin is None else rows.page_origin
    count = end_token - first_token
    own = count if causal else 1  # Outside the cache, every query stands at the last key.
    start = rows.kv_lens - own
    sound = (
        owns_tokens(rows.q_indptr, tokens)
        & _ordered(first_entry, end_entry, len(rows.page_indices))
        & (rows.kv_lens >= own)
        & (origin >= 0)
        & (start // page_size >= origin)
        & ((rows.kv_lens - 1) // page_size - origin < end_entry - first_entry)
    )
    malformed = ~sound & (count != 0)
    return Spans(
        first_token, jnp.where(sound, count, 0), start, origin, first_entry, malformed, int(causal)
    )


def layer_pages(layer: Layer | None, pool_pages: int) -> tuple[Array | int, int]:
    """Returns where a layer's pages begin in pools of that length, and how many it has."""
    if layer is None:
        return 0, pool_pages
    pages = pool_pages // layer.count
    return jnp.clip(layer.index, 0, layer.count - 1) * pages, pages


def packed_runs(rows: Rows, packed: Packed, page_size: int) -> tuple[Packed, Array]:
    """Returns the runs, with zeros for the empty and the unsound, and the rows with an unsound one.

    A sound run lies within the pages that its row lists. Their ids are not checked.
    """
    sound = sound_runs(packed, packed_room(rows, packed.first.shape[1], page_size)[:, None])
    return sound, (packed.length > sound.length).any(axis=1)


def packed_per_page(rows: Rows, kv_heads: int, page_size: int) -> int:
    """Returns how many packed tokens fit in a page, over all of its layers and heads."""
    return (rows.layer.count if rows.layer else 1) * kv_heads * page_size


def packed_room(rows: Rows, kv_heads: int, page_size: int) -> Array:
    """Returns how many packed tokens fit in the pages that each row lists."""
    per_page = packed_per_page(rows, kv_heads, page_size)
    return jnp.clip(jnp.diff(rows.page_indptr), 0, (NOWHERE - _MARGIN) // per_page) * per_page


def sound_runs(packed: Packed, room: Array) -> Packed:
    """Returns the runs, with zeros for each that is empty or lies outside ``[0, room)``."""
    first, count = packed
    sound = (count > 0) & (first >= 0) & (count <= room - first)
    return Packed(jnp.where(sound, first, 0), jnp.where(sound, count, 0))


def owns_tokens(q_indptr: Array, tokens: int) -> Array:
    """Returns whether each row's tokens are in order, in range, and no earlier row's."""
    first, end = q_indptr[:-1], q_indptr[1:]
    ordered = _ordered(first, end, tokens)
    taken = lax.cummax(jnp.where(ordered & (first < end), end, 0))
    return ordered & (first >= jnp.pad(taken[:-1], (1, 0)))


def find_owners(first: Array, count: Array, size: int) -> tuple[Array, Array, Array]:
    """Returns, for each index below ``size``, its range, its place there, and if it has one."""
    index = jnp.arange(size, dtype=jnp.int32)
    nth = index[:, None] - first
    owners = jnp.arange(len(first), dtype=jnp.int32)
    found = jnp.where((nth >= 0) & (nth < count), owners, -1).max(axis=1)
    owner = jnp.maximum(found, 0)
    return owner, index - first[owner], found >= 0


def _ordered(first: Array, end: Array, size: int) -> Array:
    return (first >= 0) & (first <= end) & (end <= size)
