"""Norms, RoPE and the write to the pools, in one launch for a whole ragged batch."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.formats.scaled import Scaled
from pallas_kernels.mosaic import layers, ops, quantize, tuning
from pallas_kernels.mosaic.ops import Layout, Ref
from pallas_kernels.mosaic.work import take
from pallas_kernels.operands import Pools, Prepared, RopeTable, Rows
from pallas_kernels.ragged import find_owners, layer_pages, owns_tokens
from pallas_kernels.target import Target

_IDS = 32  # Page ids that are checked at once, one in each lane.
_MAX_PIECE = 4096  # Elements in registers at once: 32 a thread.


class _Inputs(NamedTuple):
    q: Ref
    k: Ref | None
    v: Ref | None
    q_norm: Ref | None
    k_norm: Ref | None
    angles: Ref | None  # [tokens, dim]: a token's cosines, then its sines.
    token_rows: Ref  # -1 for a token that no row owns.
    rows: Rows
    rope_offset: Ref | None


class _Row(NamedTuple):
    """What the kernel has found out about a row."""

    number: Array
    sound: Array  # 0 or 1.
    shift: Array  # A token's position less its index.
    entry: Array  # Where position 0's page would be in `page_indices`.


@functools.partial(jax.jit, static_argnames=("target", "v_norm", "eps"))
def prep(
    target: Target,
    q: Array,
    k: Array | None,
    v: Array | None,
    pools: Pools,
    rows: Rows,
    rope: RopeTable | None,
    rope_offset: Array | None,
    q_norm: Array | None,
    k_norm: Array | None,
    v_norm: bool,
    eps: float,
) -> Prepared:
    tokens, _, dim = q.shape
    first, end = rows.q_indptr[:-1], rows.q_indptr[1:]
    count = jnp.where(owns_tokens(rows.q_indptr, tokens), end - first, 0)
    row, nth, owned = find_owners(first, count, tokens)
    start = rows.kv_lens - count if rope_offset is None else rows.kv_lens - count - rope_offset
    angles = None if rope is None else _look_up(rope, start[row] + nth, dim)
    entries = len(rows.page_indices)
    listed = jnp.pad(rows.page_indices, (0, max(_IDS - entries, 0)))
    rows = rows._replace(
        page_indices=listed, first_visible=None, layer=layers.as_operand(rows.layer)
    )
    inputs = _Inputs(q, k, v, q_norm, k_norm, angles, jnp.where(owned, row, -1), rows, rope_offset)
    # A ref, frozen afterwards, is what lets XLA update a donated pool in place.
    refs = None if k is None else jax.tree.map(jax.new_ref, pools)
    pool_pages, _, page_size, _ = pools[0].shape
    per_block = tuning.prep_tokens(target, tokens)

    def kernel(inputs: _Inputs, q_out: Ref, sound_out: Ref) -> None:
        weights = [_load_vector(ref, dim) for ref in (inputs.q_norm, inputs.k_norm)]
        first_page, pages = layer_pages(layers.load(inputs.rows.layer), pool_pages)
        check_row = functools.partial(_check_row, pages, page_size, entries, rope and len(rope.cos))

        prepare = functools.partial(_prepare, target, inputs, weights, v_norm, eps)

        def step(token: Array, row: _Row) -> _Row:
            index = inputs.token_rows[token]
            row = lax.cond(
                index == row.number,
                lambda: row,
                lambda: check_row(inputs.rows, inputs.rope_offset, index, token, sound_out),
            )
            lax.cond(
                row.sound == 1,
                lambda: prepare(row, token, q_out, refs, first_page),
                lambda: _clear(q_out.at[token]),
            )
            return row

        start = lax.axis_index("block") * per_block
        nobody = _Row(*map(jnp.int32, (-1, 0, 0, 0)))
        lax.fori_loop(start, jnp.minimum(start + per_block, tokens), step, nobody)

    q, sound = ops.launch(
        target,
        kernel,
        inputs,
        grid={"block": pl.cdiv(tokens, per_block)},
        kernel_name="paged_prep",
        out_type=(
            jax.ShapeDtypeStruct(q.shape, q.dtype),
            jax.ShapeDtypeStruct(count.shape, jnp.int32),
        ),
    )
    if refs is not None:
        pools = jax.tree.map(jax.freeze, refs)
    # A row whose token bounds are bad owns no token, so the kernel never acts for it.
    return q, pools, jnp.where(count > 0, sound == 0, first != end)


def _look_up(rope: RopeTable, positions: Array, dim: int) -> Array:
    """Gathers once for all the layers that share a table. Pairs past its width stand still."""
    still = ((0, 0), (0, dim // 2 - rope.cos.shape[1]))
    cos = jnp.pad(take(rope.cos, positions), still, constant_values=1)
    return jnp.concatenate([cos, jnp.pad(take(rope.sin, positions), still)], axis=1)


def _check_row(
    pages: int,
    page_size: int,
    entries: int,
    positions: int | None,
    rows: Rows,
    rope_offset: Ref | None,
    index: Array,
    token: Array,
    sound_out: Ref,
) -> _Row:
    """Checks a whole row. Every block that has one of its tokens reaches the same verdict."""
    row = jnp.maximum(index, 0)
    first_token, end_token = rows.q_indptr[row], rows.q_indptr[row + 1]
    first_entry, end_entry = rows.page_indptr[row], rows.page_indptr[row + 1]
    length = rows.kv_lens[row]
    origin = 0 if rows.page_origin is None else rows.page_origin[row]
    count = end_token - first_token
    first_page = lax.div(length - count, page_size) - origin
    last_page = lax.div(length - 1, page_size) - origin
    sound = (index >= 0) & (length >= count) & (origin >= 0) & (first_page >= 0)
    sound &= (first_entry >= 0) & (first_entry <= end_entry) & (end_entry <= entries)
    sound &= last_page < end_entry - first_entry
    if positions is not None and rope_offset is not None:
        offset = rope_offset[row]  # Compared in a form that no offset overflows.
        sound &= (offset <= length - count) & (offset >= length - positions)
    elif positions is not None:
        sound &= length <= positions

    lo, hi = first_entry + first_page, first_entry + last_page + 1
    layout = ops.vector_layout(_IDS)

    def count_bad(i: Array, total: Array) -> Array:
        at = jnp.minimum(lo + i * _IDS, rows.page_indices.shape[0] - _IDS)
        ids = ops.load(rows.page_indices.at[pl.ds(at, _IDS)], layout)
        entry = at + ops.iota((_IDS,), 0, layout)
        bad = (entry >= lo) & (entry < hi) & ((ids < 0) | (ids >= pages))
        return total + bad.astype(jnp.int32).sum(dtype=jnp.int32)

    steps = jnp.where(sound, lax.div(hi - lo + _IDS - 1, _IDS), 0)
    sound &= lax.fori_loop(0, steps, count_bad, jnp.int32(0)) == 0
    verdict = sound.astype(jnp.int32)

    @pl.when((index >= 0) & (token == first_token))
    def report() -> None:
        sound_out[row] = verdict

    return _Row(index, verdict, length - end_token, first_entry - origin)


def _prepare(
    target: Target,
    inputs: _Inputs,
    weights: list[Array | None],
    v_norm: bool,
    eps: float,
    row: _Row,
    token: Array,
    q_out: Ref,
    pools: tuple[Ref, Ref] | None,
    first_page: Array | int,
) -> None:
    dim = q_out.shape[2]
    half = dim // 2
    angles = None if inputs.angles is None else _load_vector(inputs.angles.at[token], dim)

    def read(ref: Ref, heads: pl.Slice, layout: Layout) -> Array:
        return ops.load(ref.at[token, heads], layout).astype(jnp.float32)

    def rms_norm(x: Array, layout: Layout) -> Array:
        return x * ops.spread(lax.rsqrt((x * x).sum(axis=1) / dim + eps), 0, x, layout)

    def norm_rope(x: Array, weight: Array | None, layout: Layout) -> Array:
        if weight is not None:
            x = rms_norm(x, layout) * ops.spread(weight, 1, x, layout)
        if angles is None:
            return x
        both = ops.spread(angles, 1, x, layout)
        a, b, cos, sin = x[:, :half], x[:, half:], both[:, :half], both[:, half:]
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=1)

    def store(pool: Ref | Scaled, place: tuple[Any, ...], x: Array, layout: Layout) -> None:
        if isinstance(pool, Scaled):
            codes, scales = quantize.encode(target, x, pool.code, layout)
            ops.store(pool.codes.at[place], codes)
            ops.store(pool.scales.at[place], scales)
        else:
            _write(pool.at[place], x)

    for heads, layout in _pieces(*q_out.shape[1:]):
        _write(q_out.at[token, heads], norm_rope(read(inputs.q, heads, layout), weights[0], layout))
    if pools is None:
        return
    _, kv_heads, page_size, _ = pools[0].shape
    position = token + row.shift
    page = first_page + inputs.rows.page_indices[row.entry + lax.div(position, page_size)]
    for heads, layout in _pieces(kv_heads, dim):
        place = (page, heads, lax.rem(position, page_size))
        k = read(inputs.k, heads, layout)
        v = k if inputs.v is None else read(inputs.v, heads, layout)
        store(pools[0], place, norm_rope(k, weights[1], layout), layout)
        store(pools[1], place, rms_norm(v, layout) if v_norm else v, layout)


def _clear(q_out: Ref) -> None:
    for heads, layout in _pieces(*q_out.shape):
        piece = q_out.at[heads]
        _write(piece, ops.full(piece.shape, 0, layout))


def _pieces(heads: int, dim: int) -> Iterator[tuple[pl.Slice, Layout]]:
    """Cuts heads into runs that divide among the four warps, and a remainder that cannot."""
    at = 0
    while left := heads - at:
        size = min(left // 4 * 4, _MAX_PIECE // dim) or left
        yield pl.ds(at, size), ops.head_layout(size, dim // 2)
        at += size


def _load_vector(ref: Ref | None, dim: int) -> Array | None:
    if ref is None:
        return None
    return ops.load(ref, ops.head_layout(4, dim // 2).reduce(0)).astype(jnp.float32)


def _write(ref: Ref, value: Array) -> None:
    if ref.dtype.itemsize == 1:  # fp8 has no infinity, so an overflow would give NaN.
        largest = float(jnp.finfo(ref.dtype).max)
        value = jnp.clip(value, -largest, largest)
    ops.store(ref, value.astype(ref.dtype))
