"""Turns a ragged batch into work for the attention kernels, on the device.

This is plain JAX on ``Rows`` alone, so XLA can share it between the layers of a step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.operands import Mode, Rows
from pallas_kernels.ragged import find_owners, spans

_ALIGN = 256  # A multiple of every page and block size.


class Work(NamedTuple):
    """A step's plan. Positions count from near their row's origin, so that none overflows."""

    first_token: Array  # [rows]
    size: Array  # [rows], its queries; 0 if refused.
    entry: Array  # [rows], where position 0's page would be in `page_indices`.
    oldest: Array  # [rows], the position of its first listed token.
    refused: Array  # [rows]
    row: Array  # [tokens]
    live: Array  # [tokens], false for padding and for refused rows.
    lo: Array  # [tokens], which see positions lo:hi.
    hi: Array


class Vacancy(NamedTuple):
    """A layer's vacant tokens. A kernel looks them up itself, so the layers still share a plan."""

    counts: Array  # [rows, kv_heads]
    row: Array  # [pieces]: of each split or tile.
    oldest: Array  # [pieces]

    def first_held(self, piece: Array, head: Array, hi: Array) -> Array:
        """Returns the first position that is not vacant, or ``hi`` if that is less."""
        oldest = self.oldest[piece]
        return oldest + jnp.clip(self.counts[self.row[piece], head], 0, hi - oldest)


def plan(rows: Rows, tokens: int, pool: Array, window: int | None, mode: Mode) -> Work:
    pages, _, page_size, _ = pool.shape
    span = spans(rows, tokens, page_size, causal=mode != "prefix")
    row, nth, live = find_owners(span.first_token, span.size, tokens)
    hi = span.start[row] + nth * span.stride + 1
    oldest = span.origin * page_size
    lo = oldest[row]
    if rows.first_visible is not None:
        lo = jnp.clip(rows.first_visible, lo, hi)
    elif window is not None:
        lo = jnp.maximum(lo, hi - window)

    entry = span.first_entry - span.origin
    bad = (rows.page_indices < 0) | (rows.page_indices >= pages)
    bad_before = jnp.pad(jnp.cumsum(bad, dtype=jnp.int32), (1, 0))
    first = entry + take(lo, span.first_token) // page_size
    last = entry + (rows.kv_lens - 1) // page_size
    refused = (span.size > 0) & (take(bad_before, last + 1) > take(bad_before, first))
    refused |= span.malformed | ((span.size > 1) & (mode == "decode"))

    zero = oldest // _ALIGN * _ALIGN
    return Work(
        first_token=span.first_token,
        size=jnp.where(refused, 0, span.size),
        entry=entry + zero // page_size,
        oldest=oldest - zero,
        refused=refused,
        row=row,
        live=live & ~refused[row],
        lo=lo - zero[row],
        hi=hi - zero[row],
    )


def pack(count: Array) -> Array:
    """Returns where ranges of these sizes start, laid end to end."""
    return jnp.cumsum(count, dtype=jnp.int32) - count


def take(x: Array, index: Array | tuple[Array, ...]) -> Array:
    """Gathers at indices that are garbage wherever the result goes unused."""
    return x.at[index].get(mode="clip")
