"""Attention for rows of one query. Long rows are split over thread blocks, then merged."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.cascade import merge
from pallas_kernels.guards import check_extent
from pallas_kernels.mosaic import ops, softmax, stream, tuning
from pallas_kernels.mosaic.ops import Ref
from pallas_kernels.mosaic.work import Work, find_owners, pack, take
from pallas_kernels.target import Target

_M = 16  # The smallest mma tile. It holds query heads that share a KV head.
_STRIP = 128  # Output columns that pass through shared memory at a time.


class _Splits(NamedTuple):
    """One value a split. An unused split has ``lo >= hi``."""

    token: Array
    entry: Array
    lo: Array
    hi: Array


def decode(
    target: Target,
    q: Array,
    k_pool: Array,
    v_pool: Array,
    page_indices: Array,
    work: Work,
    chosen: Array,
    scale: float,
) -> tuple[Array, Array]:
    """Returns the output and LSE by token. Only those of the ``chosen`` rows mean anything."""
    tokens, q_heads, dim = q.shape
    kv_heads = k_pool.shape[1]
    group = q_heads // kv_heads
    parts = pl.cdiv(group, _M)
    heads = pl.cdiv(group, parts)  # Per thread block.
    blocks = tuning.blocks("decode", target, dim, k_pool.dtype != q.dtype)
    budget = pl.cdiv(target.cores * tuning.DECODE_BLOCKS_PER_CORE, kv_heads * parts)
    splits, index, used = _split(work, chosen, min(tokens, len(chosen)), budget, blocks.keys)

    shape = (len(splits.lo), kv_heads, parts)
    check_extent("decode's partial output", (*shape, heads, dim))
    out, lse = ops.launch(
        target,
        functools.partial(_kernel, target, scale, group),
        jnp.pad(q.reshape(-1, dim), ((0, _M), (0, 0))),  # The last tile reads past the end.
        k_pool,
        v_pool,
        page_indices,
        splits,
        grid={"part": parts, "head": kv_heads, "split": len(splits.lo)},
        kernel_name="paged_decode",
        out_type=(
            jax.ShapeDtypeStruct((*shape, heads, dim), jnp.float32),
            jax.ShapeDtypeStruct((*shape, _M), jnp.float32),
        ),
        scratch_types=(
            ops.tiled_smem((_M, dim), q.dtype),
            ops.tiled_smem((_M, blocks.keys), q.dtype),
            plgpu.SMEM((_M, min(dim, _STRIP)), jnp.float32),
            stream.buffers(target, blocks, k_pool, dim, q.dtype),
        ),
    )
    out = out.reshape(len(out), kv_heads, -1, dim)[:, :, :group].reshape(-1, q_heads, dim)
    lse = lse[..., :heads].reshape(len(lse), kv_heads, -1)[:, :, :group].reshape(-1, q_heads)
    out, lse = merge(out[index], lse[index], used)
    return out.astype(q.dtype)[work.row], lse[work.row]


def _split(
    work: Work, chosen: Array, most_rows: int, budget: int, keys: int
) -> tuple[_Splits, Array, Array]:
    """Cuts all rows into about ``budget`` equal splits, so a long row gets more of them.

    Also returns each row's splits, as [rows, most] indices and a mask.
    """
    most = min(budget, max(4 * budget // most_rows, 8), tuning.MAX_SPLITS)
    lo, hi = take(work.lo, work.first_token), take(work.hi, work.first_token)
    first = lo // keys
    steps = jnp.where(chosen & (lo < hi), (hi - 1) // keys - first + 1, 0)
    span = jnp.maximum(-(-steps.sum(dtype=jnp.int32) // budget), tuning.MIN_SPLIT_BLOCKS)
    span = jnp.maximum(span, -(-steps // most))
    count = -(-steps // span)
    offset = pack(count)
    # Rounding up gives each row at most one split over its share.
    row, nth, live = find_owners(offset, count, min(budget + most_rows - 1, most * most_rows))
    start = (first[row] + nth * span[row]) * keys
    splits = _Splits(
        token=work.first_token[row],
        entry=work.entry[row],
        lo=jnp.where(live, jnp.maximum(start, lo[row]), 0),
        hi=jnp.where(live, jnp.minimum(start + span[row] * keys, hi[row]), 0),
    )
    used = jnp.arange(most) < count[:, None]
    return splits, jnp.where(used, offset[:, None] + jnp.arange(most), 0), used


def _kernel(
    target: Target,
    scale: float,
    group: int,
    q: Ref,
    k_pool: Ref,
    v_pool: Ref,
    page_indices: Ref,
    splits: _Splits,
    out_ref: Ref,
    lse_ref: Ref,
    q_smem: Ref,
    p_smem: Ref,
    out_smem: Ref,
    kv_smem: stream.Buffers,
) -> None:
    here = split, head, part = tuple(map(lax.axis_index, ("split", "head", "part")))
    _, kv_heads, _, heads, dim = out_ref.shape
    lo, hi = splits.lo[split], splits.hi[split]
    # The four warps share the 16 rows and divide the columns.
    layout = plgpu.Layout.MMA_ACC(q.dtype, m_warps=1)

    def fold(start: Array, k: Ref, v: Ref, state: softmax.State) -> softmax.State:
        zeros = ops.full(p_smem.shape, 0, layout)
        scores = ops.mma(target, zeros, q_smem, k.transpose((1, 0)), m_warps=1)
        position = start + ops.iota(scores.shape, 1, layout)
        visible = (position >= lo) & (position < hi)
        scores = jnp.where(visible, scores * (scale * softmax.LOG2E), -jnp.inf)
        weights, state = softmax.weigh(target, scores, state, layout)
        p_smem[...] = weights.astype(q.dtype)  # Every warp needs all the columns.
        return state._replace(acc=ops.mma(target, state.acc, p_smem, v, m_warps=1))

    @pl.when(lo < hi)
    def attend() -> None:
        # The tile's spare rows hold the next heads. They are computed and never stored.
        first_head = (splits.token[split] * kv_heads + head) * group + part * heads
        q_smem[...] = ops.load(q.at[pl.ds(first_head, _M)], layout)
        entry = splits.entry[split]
        blocks = stream.Stream(target, k_pool, v_pool, page_indices, kv_smem, entry, head, lo, hi)
        out, lse = softmax.finish(blocks.run(fold, softmax.start(_M, dim, layout)), layout)
        ops.store(lse_ref.at[here], lse)
        if heads == _M:
            ops.store(out_ref.at[here], out)
            return
        width = out_smem.shape[1]
        for column in range(0, dim, width):  # Registers cannot be cut inside a tile.
            ops.store(out_smem, out[:, column : column + width])
            strip = ops.load(out_smem.at[pl.ds(0, heads)], ops.head_layout(heads, width))
            ops.store(out_ref.at[split, head, part, :, pl.ds(column, width)], strip)
