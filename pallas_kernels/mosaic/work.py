"""Turns a ragged batch into work for the attention kernels, on the device.

This is plain JAX on ``Rows`` alone, so XLA can share it between the layers of a step. For that,
the plan must never read ``rows.layer.index``.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.formats.scaled import Pool
from pallas_kernels.operands import Mode, Packed, Rows
from pallas_kernels.ragged import (
    find_owners,
    layer_pages,
    packed_per_page,
    packed_room,
    packed_runs,
    spans,
)

_ALIGN = 256  # A multiple of every page and block size.


class Work(NamedTuple):
    """A step's plan. Positions count from near their row's origin, so that none overflows."""

    first_token: Array  # [rows]
    size: Array  # [rows], its queries; 0 if refused.
    entry: Array  # [rows], where position 0's page would be in `page_indices`.
    oldest: Array  # [rows], the position of its first listed token.
    first_entry: Array  # [rows], where its list begins in `page_indices`.
    room: Array  # [rows], the packed tokens that its list could hold.
    behind_window: Array  # [rows], the listed tokens that a window hides from its first query.
    refused: Array  # [rows]
    row: Array  # [tokens]
    live: Array  # [tokens], false for padding and for refused rows.
    lo: Array  # [tokens], which see positions lo:hi.
    hi: Array


def plan(rows: Rows, tokens: int, pool: Pool, window: int | None, mode: Mode) -> Work:
    _, kv_heads, page_size, _ = pool.shape
    span = spans(rows, tokens, page_size, causal=mode != "prefix")
    row, nth, live = find_owners(span.first_token, span.size, tokens)
    hi = span.start[row] + nth * span.stride + 1
    oldest = span.origin * page_size
    lo, behind_window = oldest[row], jnp.zeros_like(oldest)
    if rows.first_visible is not None:
        lo = jnp.clip(rows.first_visible, lo, hi)
    elif window is not None:
        lo = jnp.maximum(lo, hi - window)
        behind_window = take(lo, span.first_token) - oldest

    entry = span.first_entry - span.origin
    first = entry + take(lo, span.first_token) // page_size
    last = entry + (rows.kv_lens - 1) // page_size
    refused = (span.size > 0) & _lists_bad_page(rows, pool, first, last)
    refused |= span.malformed | ((span.size > 1) & (mode == "decode"))

    zero = oldest // _ALIGN * _ALIGN
    return Work(
        first_token=span.first_token,
        size=jnp.where(refused, 0, span.size),
        entry=entry + zero // page_size,
        oldest=oldest - zero,
        first_entry=span.first_entry,
        room=packed_room(rows, kv_heads, page_size),
        behind_window=behind_window,
        refused=refused,
        row=row,
        live=live & ~refused[row],
        lo=lo - zero[row],
        hi=hi - zero[row],
    )


def unsound_runs(rows: Rows, packed: Packed, pool: Pool, work: Work) -> Array:
    """Returns the rows to refuse for a run that leaves their list, or lies on a bad page.

    No kernel waits for this: each skips a run that leaves its list, and clamps every page id.
    """
    _, kv_heads, page_size, _ = pool.shape
    (first, count), leaves_list = packed_runs(rows, packed, page_size)
    per_page, entry = packed_per_page(rows, kv_heads, page_size), work.first_entry[:, None]
    entries = entry + first // per_page, entry + (first + count - 1) // per_page
    on_bad_page = (count > 0) & _lists_bad_page(rows, pool, *entries)
    return (work.size > 0) & (leaves_list | on_bad_page.any(axis=1))


def _lists_bad_page(rows: Rows, pool: Pool, first: Array, last: Array) -> Array:
    """Returns whether any of the entries from ``first`` to ``last`` is no page of a layer."""
    _, pages = layer_pages(rows.layer, pool.shape[0])
    bad = (rows.page_indices < 0) | (rows.page_indices >= pages)
    bad_before = jnp.pad(jnp.cumsum(bad, dtype=jnp.int32), (1, 0))
    return take(bad_before, last + 1) > take(bad_before, first)


def pack(count: Array) -> Array:
    """Returns where ranges of these sizes start, laid end to end."""
    return jnp.cumsum(count, dtype=jnp.int32) - count


def take(x: Array, index: Array | tuple[Array, ...]) -> Array:
    """Gathers at indices that are garbage wherever the result goes unused."""
    return x.at[index].get(mode="clip")
