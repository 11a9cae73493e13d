"""Attention as two loops with dynamic trip counts: over tiles of queries, then blocks of keys.

So one compiled program serves every length, and its work follows the tokens that are visible.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.composed.cascade import cascade
from pallas_kernels.formats.fp8 import from_pool
from pallas_kernels.operands import Attended, Mode, Pools, Rows, Shared
from pallas_kernels.ragged import NOWHERE, Spans, spans

_FLOOR = -1e30  # A finite running maximum, so that a masked block never computes inf - inf.


class _Tiling(NamedTuple):
    queries: int  # A tile is this many consecutive queries of one row.
    tiles: int  # Tiles that go through the key loop together.
    keys: int


class _Tiles(NamedTuple):
    """Query ``i`` of a tile is packed token ``token[i]``, and sees positions ``lo[i]:hi[i]``."""

    row: Array
    entry: Array  # Where the row's page 0 would be in `page_indices`.
    token: Array
    lo: Array
    hi: Array
    first_held: Array | None  # [kv_heads] for each tile: the positions before it are vacant.


_DECODE = _Tiling(queries=1, tiles=8, keys=64)
_PREFILL = _Tiling(queries=128, tiles=1, keys=128)
_INVARIANT = _Tiling(queries=8, tiles=1, keys=128)


@functools.partial(jax.jit, static_argnames=("scale", "window", "mode"))
def attention(
    q: Array, pools: Pools, rows: Rows, vacant: Array | None, shared: Shared | None, **options: Any
) -> Attended:
    options |= {"pool": pools, "vacant": vacant}
    attend = functools.partial(attention_in_any_format, _decode_floats, **options)
    if shared is None:
        return attend(q, rows=rows)
    # Tiles run one after another here, so cutting a shared prefix gains nothing.
    return cascade(attend, q, rows, shared, pools[0].shape[2], splits=1)


def _decode_floats(pages: Pools) -> Pools:
    return from_pool(pages[0]), from_pool(pages[1])


@functools.partial(jax.jit, static_argnames=("decode_pages", "scale", "window", "mode"))
def attention_in_any_format(
    decode_pages: Callable[[Any], Pools],
    q: Array,
    pool: Any,
    rows: Rows,
    vacant: Array | None,
    *,
    scale: float,
    window: int | None,
    mode: Mode,
) -> Attended:
    """Runs ``attention`` over a pytree of arrays ``[pages, kv_heads, page_size, ...]``.

    ``decode_pages`` turns a few of its pages at a time into keys and values.
    """
    page_size = jax.tree.leaves(pool)[0].shape[2]
    span = spans(rows, len(q), page_size, causal=mode != "prefix")
    decode = _DECODE._replace(tiles=min(_DECODE.tiles, len(span.size)))
    prefill = _PREFILL._replace(queries=min(_PREFILL.queries, len(q)))
    if mode == "invariant":
        passes = [(_INVARIANT, span.size > 0)]
    elif mode == "decode":
        passes = [(decode, span.size == 1)]
    elif mode == "prefix" or len(span.size) == 1:
        passes = [(prefill, span.size > 0)]
    else:
        passes = [(decode, span.size == 1), (prefill, span.size > 1)]

    refused = span.malformed | ((span.size > 1) & (mode == "decode"))
    result = jnp.zeros_like(q), jnp.full(q.shape[:2], -jnp.inf, jnp.float32), refused
    for tiling, chosen in passes:
        tiles, count = _cut(rows, vacant, span, chosen, tiling, len(q), page_size, window)
        attend = functools.partial(
            _attend, decode_pages, q, pool, rows.page_indices, scale=scale, keys=tiling.keys
        )
        result = _sweep(attend, tiles, count, result)
    return result


def _cut(
    rows: Rows,
    vacant: Array | None,
    span: Spans,
    chosen: Array,
    tiling: _Tiling,
    tokens: int,
    page_size: int,
    window: int | None,
) -> tuple[_Tiles, Array]:
    """Cuts the chosen rows into ``[rounds, tiles]`` tiles, and counts the rounds in use."""
    most = len(chosen) + (tokens // tiling.queries if tiling.queries > 1 else 0)
    tile = jnp.arange(-(-most // tiling.tiles) * tiling.tiles)
    tiles_of_row = jnp.where(chosen, -(-span.size // tiling.queries), 0)
    ends = jnp.cumsum(tiles_of_row)
    row = jnp.minimum((tile[:, None] >= ends).sum(axis=1), len(chosen) - 1)
    nth = (tile - (ends - tiles_of_row)[row])[:, None] * tiling.queries + jnp.arange(tiling.queries)
    live = (tile < ends[-1])[:, None] & (nth < span.size[row, None])
    token = span.first_token[row, None] + nth
    hi = span.start[row, None] + nth * span.stride + 1
    lo = span.origin[row, None] * page_size
    first_held = None
    if vacant is not None:
        first_held = lo + jnp.clip(vacant[row], 0, rows.kv_lens[row, None] - lo)
        lo = first_held.min(axis=1, keepdims=True)  # What no head holds is never read.
    if rows.first_visible is not None:
        lo = jnp.maximum(lo, rows.first_visible.at[token].get(mode="clip"))
    elif window is not None:
        lo = jnp.maximum(lo, hi - window)
    tiles = _Tiles(
        row,
        (span.first_entry - span.origin)[row],
        jnp.where(live, token, NOWHERE),
        jnp.where(live, lo, NOWHERE),
        jnp.where(live, hi, 0),
        first_held,
    )
    tiles = jax.tree.map(lambda x: x.reshape(-1, tiling.tiles, *x.shape[1:]), tiles)
    return tiles, -(-ends[-1] // tiling.tiles)


def _sweep(attend: functools.partial, rounds: _Tiles, count: Array, result: Attended) -> Attended:
    def run(index: Array | int, result: Attended) -> Attended:
        tiles = jax.tree.map(lambda x: x[index], rounds)
        out, lse, bad = attend(tiles)
        return (
            result[0].at[tiles.token].set(out, mode="drop"),
            result[1].at[tiles.token].set(lse, mode="drop"),
            result[2].at[tiles.row].max(bad),
        )

    return run(0, result) if len(rounds.row) == 1 else lax.fori_loop(0, count, run, result)


def _attend(
    decode_pages: Callable[[Any], Pools],
    q: Array,
    pool: Any,
    page_indices: Array,
    tiles: _Tiles,
    *,
    scale: float,
    keys: int,
) -> Attended:
    """Runs an online softmax over blocks of keys that are aligned to absolute positions."""
    (num_pages, kv_heads, page_size, *_), dim = jax.tree.leaves(pool)[0].shape, q.shape[2]
    batch, queries = tiles.token.shape
    group = q.shape[1] // kv_heads
    block_pages = max(keys // page_size, 1)
    keys = block_pages * page_size

    # A KV head's query heads share the M axis of both matmuls: [batch, kv_heads, M, dim].
    q = q.at[tiles.token].get(mode="clip").reshape(batch, queries, kv_heads, group, dim)
    q = q.swapaxes(1, 2).reshape(batch, kv_heads, queries * group, dim)
    query_lo, query_hi = (
        jnp.repeat(x, group, axis=1)[:, None, :, None] for x in (tiles.lo, tiles.hi)
    )
    if tiles.first_held is not None:
        query_lo = jnp.maximum(query_lo, tiles.first_held[..., None, None])
    lo, hi = tiles.lo.min(axis=1, keepdims=True), tiles.hi.max(axis=1, keepdims=True)
    first_block = jnp.minimum(lo, hi) // keys
    matmul = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)

    def read(page: Array) -> list[Array]:
        index = page[:, None] * kv_heads + jnp.arange(kv_heads)[:, None]
        block = jax.tree.map(
            lambda x: x.reshape(-1, *x.shape[2:]).at[index].get(mode="promise_in_bounds"), pool
        )
        return [x.reshape(batch, kv_heads, keys, dim).astype(q.dtype) for x in decode_pages(block)]

    def fold(step: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        acc, top, total, bad = state
        logical = (first_block + step) * block_pages + jnp.arange(block_pages)
        listed = page_indices.at[tiles.entry[:, None] + logical].get(mode="clip")
        page = jnp.clip(listed, 0, num_pages - 1)
        wanted = (logical >= lo // page_size) & (logical * page_size < hi)
        block_keys, block_values = read(page)
        position = (first_block + step) * keys + jnp.arange(keys)
        key = position[:, None, None]

        scores = matmul("bhmd,bhkd->bhmk", q, block_keys) * scale
        scores = jnp.where((key >= query_lo) & (key < query_hi), scores, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        # A weight of 0 does not cancel a stale NaN.
        used = ((position >= lo) & (position < hi))[:, None, :, None]
        values = jnp.where(used, block_values, 0)
        return (
            acc * decay + matmul("bhmk,bhkd->bhmd", weights.astype(q.dtype), values),
            new_top,
            total * decay + weights.sum(axis=-1, keepdims=True),
            bad | (wanted & (page != listed)),
        )

    column = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    state = jnp.zeros(q.shape, jnp.float32), column + _FLOOR, column
    steps = (-(-hi // keys) - first_block).max()
    acc, top, total, bad = lax.fori_loop(
        0, steps, fold, (*state, jnp.zeros((batch, block_pages), bool))
    )

    def by_query(x: Array) -> Array:
        x = x.reshape(batch, kv_heads, queries, group, -1).swapaxes(1, 2)
        return x.reshape(batch, queries, kv_heads * group, -1)

    out = by_query(acc / jnp.maximum(total, 1e-30)).astype(q.dtype)
    return out, by_query(top + jnp.log(total))[..., 0], bad.any(axis=1)
