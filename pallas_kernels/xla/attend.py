"""Attention as two loops with dynamic trip counts: over tiles of queries, then blocks of keys.

So one compiled program serves every length, and its work follows the tokens that are visible.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.composed.cascade import cascade
from pallas_kernels.composed.mixed import attend_mixed
from pallas_kernels.formats.fp8 import from_pool
from pallas_kernels.formats.scaled import Scaled, dequantize
from pallas_kernels.operands import Attended, Mode, Packed, Pools, Rows, Shared
from pallas_kernels.ragged import NOWHERE, Spans, layer_pages, packed_runs, spans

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
    packed: Packed | None  # The same shape.


class _Block(NamedTuple):
    """The keys that each tile and KV head reads in one step, numbered from ``start``."""

    cells: Array  # [tiles, kv_heads, pages], in the pool as `[cells, page_size, ...]`.
    bad: Array  # The same shape: a page that is wanted, and is not in the pool.
    start: Array  # [tiles, kv_heads, 1], as are `lo` and `hi`, outside which nothing is used.
    lo: Array
    hi: Array
    query_lo: Array  # [tiles, kv_heads, queries, 1]: what each query sees.
    query_hi: Array


_DECODE = _Tiling(queries=1, tiles=8, keys=64)
_PREFILL = _Tiling(queries=128, tiles=1, keys=128)
_INVARIANT = _Tiling(queries=8, tiles=1, keys=128)


@functools.partial(jax.jit, static_argnames=("scale", "window", "mode"))
def attention(
    q: Array,
    pools: Pools,
    bias: Array | None,
    rows: Rows,
    vacant: Array | None,
    packed: Packed | None,
    shared: Shared | None,
    **options: Any,
) -> Attended:
    options |= {"pool": pools, "vacant": vacant, "bias": bias}
    plain = functools.partial(attention_in_any_format, _as_they_lie, **options)

    def attend(q: Array) -> Attended:
        if shared is None:
            return plain(q, rows=rows, packed=packed)
        # Tiles run one after another here, so cutting a shared prefix gains nothing.
        return cascade(plain, q, rows, packed, shared, pools[0].shape[2], splits=1)

    may_overflow = isinstance(pools[0], Scaled) and q.dtype == jnp.float16
    out, lse, refused = attend_mixed(attend, q.astype(jnp.float32) if may_overflow else q, pools)
    return out.astype(q.dtype), lse, refused


def _as_they_lie(pages: Pools) -> list[Array]:
    return [dequantize(x) if isinstance(x, Scaled) else from_pool(x) for x in pages]


@functools.partial(jax.jit, static_argnames=("decode_pages", "scale", "window", "mode"))
def attention_in_any_format(
    decode_pages: Callable[[Any], Sequence[Array]],
    q: Array,
    pool: Any,
    rows: Rows,
    vacant: Array | None,
    packed: Packed | None,
    bias: Array | None,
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
    if packed is not None:
        packed, is_unsound = packed_runs(rows, packed, page_size)
        refused |= is_unsound & (span.size > 0)
    result = jnp.zeros_like(q), jnp.full(q.shape[:2], -jnp.inf, jnp.float32), refused
    for tiling, chosen in passes:
        tiles, count = _cut(rows, vacant, packed, span, chosen, tiling, len(q), page_size, window)
        attend = functools.partial(
            _attend, decode_pages, q, pool, bias, rows, scale=scale, keys=tiling.keys
        )
        result = _sweep(attend, tiles, count, result)
    return result


def _cut(
    rows: Rows,
    vacant: Array | None,
    packed: Packed | None,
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
        packed and Packed(*(x[row] * live[:, :1] for x in packed)),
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
    decode_pages: Callable[[Any], Sequence[Array]],
    q: Array,
    pool: Any,
    bias: Array | None,
    rows: Rows,
    tiles: _Tiles,
    *,
    scale: float,
    keys: int,
) -> Attended:
    """Runs an online softmax over blocks of keys: the packed ones, and then those by position."""
    pool_shape, dim = jax.tree.leaves(pool)[0].shape[:3], q.shape[2]
    (batch, queries), (_, kv_heads, page_size) = tiles.token.shape, pool_shape
    group = q.shape[1] // kv_heads
    keys = max(keys // page_size, 1) * page_size

    # A KV head's query heads share the M axis of both matmuls: [batch, kv_heads, M, dim].
    q = q.at[tiles.token].get(mode="clip").reshape(batch, queries, kv_heads, group, dim)
    q = q.swapaxes(1, 2).reshape(batch, kv_heads, queries * group, dim)
    matmul = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)
    steps, block_at = _blocks_by_position(rows, tiles, pool_shape, keys, group)
    if tiles.packed is not None:  # In one loop, since each loop takes long to compile.
        packed = _packed_blocks(rows, tiles.row, tiles.packed, pool_shape, keys)
        steps, block_at = _one_after_another(packed, (steps, block_at))

    def take(x: Array, cells: Array) -> Array:
        return x.reshape(-1, *x.shape[2:]).at[cells].get(mode="promise_in_bounds")

    def read(cells: Array) -> list[Array]:
        block = jax.tree.map(lambda x: take(x, cells), pool)
        return [x.reshape(batch, kv_heads, keys, dim).astype(q.dtype) for x in decode_pages(block)]

    def fold(step: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        (acc, top, total, bad), block = state, block_at(step)
        block_keys, block_values = read(block.cells)
        number = block.start + jnp.arange(keys)
        key = number[:, :, None]

        scores = matmul("bhmd,bhkd->bhmk", q, block_keys) * scale
        if bias is not None:
            scores += take(bias, block.cells).reshape(batch, kv_heads, 1, keys)
        scores = jnp.where((key >= block.query_lo) & (key < block.query_hi), scores, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        # A weight of 0 does not cancel a stale NaN.
        used = (number >= block.lo) & (number < block.hi)
        values = jnp.where(used[..., None], block_values, 0)
        return (
            acc * decay + matmul("bhmk,bhkd->bhmd", weights.astype(q.dtype), values),
            new_top,
            total * decay + weights.sum(axis=-1, keepdims=True),
            bad | block.bad,
        )

    column = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    state = jnp.zeros(q.shape, jnp.float32), column + _FLOOR, column
    none_bad = jnp.zeros((batch, kv_heads, keys // page_size), bool)
    acc, top, total, bad = lax.fori_loop(0, steps, fold, (*state, none_bad))

    def by_query(x: Array) -> Array:
        x = x.reshape(batch, kv_heads, queries, group, -1).swapaxes(1, 2)
        return x.reshape(batch, queries, kv_heads * group, -1)

    out = by_query(acc / jnp.maximum(total, 1e-30)).astype(q.dtype)
    return out, by_query(top + jnp.log(total))[..., 0], bad.any(axis=(1, 2))


_Blocks = tuple[Array, Callable[[Array], _Block]]  # How many there are, and the n-th.


def _blocks_by_position(
    rows: Rows, tiles: _Tiles, pool_shape: tuple[int, ...], keys: int, group: int
) -> _Blocks:
    """Returns the blocks of the layer's own pages, which are aligned to absolute positions."""
    pool_pages, kv_heads, page_size = pool_shape
    first_page, num_pages = layer_pages(rows.layer, pool_pages)
    query_lo, query_hi = (
        jnp.repeat(x, group, axis=1)[:, None, :, None] for x in (tiles.lo, tiles.hi)
    )
    if tiles.first_held is not None:
        query_lo = jnp.maximum(query_lo, tiles.first_held[..., None, None])
    lo, hi = tiles.lo.min(axis=1)[:, None, None], tiles.hi.max(axis=1)[:, None, None]
    first_block = jnp.minimum(lo, hi) // keys

    def block_at(step: Array) -> _Block:
        start = (first_block + step) * keys
        logical = start // page_size + jnp.arange(keys // page_size)
        listed = rows.page_indices.at[tiles.entry[:, None, None] + logical].get(mode="clip")
        page = jnp.clip(listed, 0, num_pages - 1)
        wanted = (logical >= lo // page_size) & (logical * page_size < hi)
        cells = (first_page + page) * kv_heads + jnp.arange(kv_heads)[:, None]
        return _Block(cells, wanted & (page != listed), start, lo, hi, query_lo, query_hi)

    return (-(-hi // keys) - first_block).max(), block_at


def _packed_blocks(
    rows: Rows, row: Array, packed: Packed, pool_shape: tuple[int, ...], keys: int
) -> _Blocks:
    """Returns the blocks of each head's packed run, from the cell in which that begins."""
    pool_pages, kv_heads, page_size = pool_shape
    _, num_pages = layer_pages(rows.layer, pool_pages)
    cells_per_page = pool_pages // num_pages * kv_heads
    lo, hi = packed.first[..., None], (packed.first + packed.length)[..., None]
    first = lo // page_size * page_size

    def block_at(step: Array) -> _Block:
        start = jnp.minimum(first + step * keys, hi)
        cell = start // page_size + jnp.arange(keys // page_size)
        nth, in_page = jnp.divmod(cell, cells_per_page)
        listed = rows.page_indices.at[rows.page_indptr[row, None, None] + nth].get(mode="clip")
        page = jnp.clip(listed, 0, num_pages - 1)
        wanted = (start < hi) & (cell * page_size < hi)
        cells = (in_page // kv_heads * num_pages + page) * kv_heads + in_page % kv_heads
        return _Block(cells, wanted & (page != listed), start, lo, hi, lo[..., None], hi[..., None])

    return (-(-(hi - first) // keys)).max(), block_at


def _one_after_another(earlier: _Blocks, later: _Blocks) -> _Blocks:
    (count, earlier_at), (more, later_at) = earlier, later

    def block_at(step: Array) -> _Block:
        choose = functools.partial(jnp.where, step < count)
        return jax.tree.map(choose, earlier_at(step), later_at(step - count))

    return count + more, block_at
