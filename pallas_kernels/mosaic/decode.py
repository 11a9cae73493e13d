"""Attention for rows of one query. Long rows are split over thread blocks, then merged."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.guards import check_extent
from pallas_kernels.mosaic import ops, softmax, stream, tuning
from pallas_kernels.mosaic.merge import merge
from pallas_kernels.mosaic.ops import Layout, Ref
from pallas_kernels.mosaic.segments import Block, Edits, Keys, PieceEdits, Segment
from pallas_kernels.mosaic.stream import Paged
from pallas_kernels.mosaic.work import Work, pack, take
from pallas_kernels.ragged import find_owners
from pallas_kernels.target import Target

_M = 16  # The smallest mma tile. It holds query heads that share a KV head.


class _Splits(NamedTuple):
    """The positions of each split. An unused split has ``hi == 0``.

    Where heads differ, those are its whole row's, and the kernel takes the ``nth`` of ``parts``.
    """

    token: Array
    entry: Array
    lo: Array
    hi: Array
    nth: Array | None = None
    parts: Array | None = None


def decode(
    target: Target, q: Array, kv: Paged, edits: Edits, work: Work, mask: Array, scale: float
) -> tuple[Array, Array]:
    """Returns the output and LSE by token: 0 and -inf for the rows outside ``mask``."""
    tokens, q_heads, dim = q.shape
    kv_heads = kv.k.shape[1]
    group = q_heads // kv_heads
    parts = pl.cdiv(group, _M)
    blocks = tuning.blocks("decode", target, dim, kv.is_narrow)
    scratch = (
        ops.tiled_smem((_M, dim), q.dtype),
        ops.tiled_smem((_M, blocks.keys), q.dtype),
        stream.buffers(target, blocks, kv, q.dtype),
    )
    per_core = tuning.decode_blocks_per_core(target, dim, ops.shared_bytes(scratch))
    budget = max(target.cores * per_core // (kv_heads * parts), 1)
    most = min(budget, tuning.MAX_SPLITS)
    splits, row, first, count = _split(work, edits, mask, budget, most, blocks.keys)

    shape = (len(splits.lo), q_heads)
    check_extent("decode's partial output", (*shape, dim))
    out, lse = ops.launch(
        target,
        functools.partial(_kernel, target, scale),
        q,
        kv,
        splits,
        edits.for_pieces(work, row),
        grid={"part": parts, "head": kv_heads, "split": len(splits.lo)},
        kernel_name="paged_decode",
        out_type=(
            jax.ShapeDtypeStruct((*shape, dim), jnp.float32),
            jax.ShapeDtypeStruct(shape, jnp.float32),
        ),
        scratch_types=scratch,
    )
    if tokens <= len(mask):
        count = jnp.where(work.live, count[work.row], 0)
        return merge(target, out, lse, first[work.row], count, most, q.dtype)
    # Most tokens are prefill's, and do not deserve thread blocks of their own.
    out, lse = merge(target, out, lse, first, count, most, q.dtype)
    live = work.live[:, None]
    return jnp.where(live[..., None], out[work.row], 0), jnp.where(live, lse[work.row], -jnp.inf)


def _split(
    work: Work, edits: Edits, mask: Array, budget: int, most: int, keys: int
) -> tuple[_Splits, Array, Array, Array]:
    """Cuts all rows into about ``budget`` equal splits, so a long row gets more, up to ``most``.

    A row counts for its positions, vacant or not, since its vacant pages hold its packed runs: so
    that is about what its mean head reads, and is the same in every layer.

    Also returns each split's row, each row's first split, and how many it has.
    """
    lo, hi = take(work.lo, work.first_token), take(work.hi, work.first_token)
    first = lo // keys
    steps = jnp.where(mask & (lo < hi), (hi - 1) // keys - first + 1, 0)
    if edits.packed is not None:  # A run is seen behind the window, and when no position is.
        steps = jnp.where(mask, jnp.maximum(steps + work.behind_window // keys, 1), 0)
    share = jnp.maximum(-(-steps.sum(dtype=jnp.int32) // budget), tuning.MIN_SPLIT_BLOCKS)
    # Rounding up gives each row up to one split over its share, and a split over the budget waits
    # for a whole other one. So take the shortest span, up to twice the share, that stays within it.
    spans = share + -(-share * jnp.arange(9, dtype=jnp.int32) // 8)
    counts = jnp.minimum(-(-steps // spans[:, None]), most)
    count = counts[(counts.sum(axis=1) <= budget).argmax()]
    span = -(-steps // jnp.maximum(count, 1))
    count = -(-steps // jnp.maximum(span, 1))
    offset, rows = pack(count), min(len(work.row), len(mask))
    row, nth, live = find_owners(offset, count, min(budget + rows - 1, most * rows))
    if edits.is_none:
        start = (first[row] + nth * span[row]) * keys
        lo, hi = jnp.maximum(start, lo[row]), jnp.minimum(start + span[row] * keys, hi[row])
        which_part: tuple[Array, ...] = ()
    else:
        lo, hi, which_part = lo[row], hi[row], (nth, jnp.maximum(count[row], 1))
    bounds = jnp.where(live, lo, 0), jnp.where(live, hi, 0)
    splits = _Splits(work.first_token[row], work.entry[row], *bounds, *which_part)
    return splits, row, offset, count


def _kernel(
    target: Target,
    scale: float,
    q: Ref,
    kv: Paged,
    splits: _Splits,
    edits: PieceEdits | None,
    out_ref: Ref,
    lse_ref: Ref,
    q_smem: Ref,
    p_smem: Ref,
    kv_smem: stream.Buffers,
) -> None:
    split, head, part = map(lax.axis_index, ("split", "head", "part"))
    (_, q_heads, dim), kv_heads = q.shape, kv.k.shape[1]
    group = q_heads // kv_heads
    heads = pl.cdiv(group, pl.cdiv(group, _M))
    # If the parts do not divide the group, the last starts early, and stores only its new heads.
    repeated = jnp.maximum((part + 1) * heads - group, 0) if group % heads else None
    own = pl.ds(head * group + jnp.minimum(part * heads, group - heads), heads)
    token, seen = (
        splits.token[split],
        Segment(*(x[split] for x in (splits.entry, splits.lo, splits.hi))),
    )
    keys = Keys(seen)
    if edits is not None:
        assert splits.nth is not None and splits.parts is not None
        keys = edits.apply(split, head, seen)
        keys = keys.part(p_smem.shape[1], splits.nth[split], splits.parts[split])
    # The four warps share the 16 rows and divide the columns.
    layout = plgpu.Layout.MMA_ACC(q.dtype, m_warps=1)

    def score(block: Block, k: Ref, bias: Ref | None) -> Array:
        first = softmax.first_scores(p_smem.shape, bias, scale, layout)
        return ops.mma(target, first, q_smem, k.transpose((1, 0)), m_warps=1)

    def weigh(block: Block, scores: Array, state: softmax.State) -> tuple[Ref, softmax.State]:
        number = block.start + ops.iota(scores.shape, 1, layout)
        visible = (number >= block.segment.lo) & (number < block.segment.hi)
        scores = jnp.where(visible, scores * (scale * softmax.LOG2E), -jnp.inf)
        weights, state = softmax.weigh(target, scores, state, layout)
        p_smem[...] = weights.astype(q.dtype)  # Every warp needs all the columns.
        return p_smem, state

    def add(weights: Ref, v: Ref, state: softmax.State) -> softmax.State:
        return state._replace(acc=ops.mma(target, state.acc, weights, v, m_warps=1))

    # The merge reads a split in which this head has no key too, so that writes its 0 and -inf.
    @pl.when(seen.lo < seen.hi if edits is None else seen.hi > 0)
    def attend() -> None:
        blocks = stream.Stream(target, kv, kv_smem, head, keys)
        blocks.fill()
        q_smem[...] = _load_rows(q.at[token, own], layout)
        state = blocks.run(stream.Fold(score, weigh, add), softmax.start(_M, dim, layout))
        out, lse = softmax.finish(state, layout)
        _store_rows(out_ref.at[split, own], out, layout, repeated)
        _store_rows(lse_ref.at[split, own], lse, layout.reduce(1), repeated)


def _load_rows(ref: Ref, layout: Layout) -> Array:
    """Fills a tile's first rows, and reads nothing past them. Registers cannot be cut in a tile."""
    rows, columns = ref.shape
    if rows == _M:
        return ops.load(ref, layout)
    tile, number = ops.full((_M, columns), 0, layout), ops.iota((_M, columns), 0, layout)
    tile = tile.astype(ref.dtype)
    for row in range(rows):
        values = ops.load(ref.at[row], layout.reduce(0))
        tile = jnp.where(number == row, ops.spread(values, 1, tile, layout), tile)
    return tile


def _store_rows(ref: Ref, tile: Array, layout: Layout, skip: Array | None) -> None:
    """Stores a tile's first rows, less ``skip`` of them, with no shared memory."""
    if ref.shape[0] == _M and skip is None:
        ops.store(ref, tile)
        return
    number = ops.iota(tile.shape, 0, layout)

    @pl.loop(0 if skip is None else skip, ref.shape[0])
    def _(row: Array) -> None:
        ops.store(ref.at[row], jnp.where(number == row, tile, 0.0).sum(axis=0))
