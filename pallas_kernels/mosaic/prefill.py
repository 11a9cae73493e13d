"""Attention for ragged rows of any number of queries: wgmma on sm_90, mma elsewhere.

A *line* is one query head of one token. A KV head's lines are laid out token by token and cut
into tiles, so all the heads of a GQA group share each block of K and V.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.guards import check_extent
from pallas_kernels.mosaic import ops, softmax, stream, tuning
from pallas_kernels.mosaic.ops import Ref
from pallas_kernels.mosaic.work import Work, find_owners, pack, take
from pallas_kernels.target import Target

_M = 64  # Lines per warpgroup: one wgmma tile.
_MAX_COLUMNS = 256  # A float32 [64, 256] output takes 128 of a thread's 255 registers.
_LAYOUT = plgpu.Layout.WGMMA  # Also mma's accumulator layout at 64 rows.


class _Tiles(NamedTuple):
    """One value a tile. Some line sees each of ``lo:hi``, and all see ``inner_lo:inner_hi``."""

    line: Array
    entry: Array
    lo: Array
    hi: Array
    inner_lo: Array
    inner_hi: Array


def prefill(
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
    kv_heads, fp8 = k_pool.shape[1], k_pool.dtype != q.dtype
    group = q_heads // kv_heads
    blocks = tuning.blocks("prefill", target, dim, fp8)
    wgmma, warpgroups = target.sm == 90, _count_warpgroups(target, dim, fp8)
    # Two warpgroups divide the lines or, at 512, V's columns. With one, the grid divides those.
    workers = min(warpgroups, 2)
    size = workers * _M if dim <= _MAX_COLUMNS else _M
    v_width = min(dim, workers * _MAX_COLUMNS)
    tiles, first_tile = _cut(work, chosen, group, size)

    def by_line(x: Array) -> Array:
        """[..., tokens * group, ...], with room for the last tile to read past the end."""
        return jnp.pad(jnp.repeat(x, group), (0, size))

    lines = q.reshape(tokens, kv_heads, group, dim).swapaxes(0, 1).reshape(kv_heads, -1, dim)
    shape = (len(tiles.line), kv_heads, size)
    check_extent("prefill's tiled output", (*shape, dim))
    out, lse = ops.launch(
        target,
        functools.partial(_kernel, target, scale),
        jnp.pad(lines, ((0, 0), (0, size), (0, 0))),
        (by_line(work.lo), by_line(work.hi)),
        k_pool,
        v_pool,
        page_indices,
        tiles,
        grid={"part": dim // v_width, "head": kv_heads, "tile": len(tiles.line)},
        kernel_name="paged_prefill",
        out_type=(
            jax.ShapeDtypeStruct((*shape, dim), q.dtype),
            jax.ShapeDtypeStruct(shape, jnp.float32),
        ),
        scratch_types=(
            ops.tiled_smem((size // _M, _M, dim), q.dtype),
            None if wgmma else ops.tiled_smem((workers, _M, blocks.keys), q.dtype),
            stream.buffers(
                target, blocks, k_pool, v_width, q.dtype, wgmma=wgmma, warpgroups=warpgroups
            ),
        ),
        **({"num_threads": warpgroups, "thread_name": "warpgroup"} if warpgroups > 1 else {}),
    )

    # Stores cannot be masked, so each tile has its own output and the live lines are gathered.
    head = jnp.arange(q_heads)
    line = (jnp.arange(tokens) - work.first_token[work.row])[:, None] * group + head % group
    index = first_tile[work.row, None] + line // size, head // group, line % size
    seen = (work.lo < work.hi)[:, None]
    return (
        jnp.where(seen[..., None], take(out, index), 0),
        jnp.where(seen, take(lse, index), -jnp.inf),
    )


def _count_warpgroups(target: Target, dim: int, fp8: bool) -> int:
    if target.one_warpgroup:
        return 1
    if target.sm == 90 and not fp8:
        return 3  # The third fetches. Only here can it hand its registers to the others.
    # Q, K and all of V at head dim 512 are too much for a small card's shared memory.
    return 2 if dim > _MAX_COLUMNS and target.large else 1


def _cut(work: Work, chosen: Array, group: int, size: int) -> tuple[_Tiles, Array]:
    """Returns the tiles, of which the unused have ``lo >= hi``, and each row's first tile."""
    tokens = len(work.row)
    count = jnp.where(chosen, -(-work.size * group // size), 0)
    first_tile = pack(count)
    most = (tokens * group + min(tokens, len(chosen)) * (size - 1)) // size
    row, nth, live = find_owners(first_tile, count, most)
    line = work.first_token[row] * group + nth * size
    first = line // group
    last = jnp.minimum((line + size - 1) // group, (work.first_token + work.size)[row] - 1)
    tiles = _Tiles(
        line=line,
        entry=work.entry[row],
        lo=jnp.where(live, take(work.lo, first), 0),
        hi=jnp.where(live, take(work.hi, last), 0),
        inner_lo=take(work.lo, last),
        inner_hi=take(work.hi, first),
    )
    return tiles, first_tile


def _kernel(
    target: Target,
    scale: float,
    q: Ref,
    bounds: tuple[Ref, Ref],
    k_pool: Ref,
    v_pool: Ref,
    page_indices: Ref,
    tiles: _Tiles,
    out_ref: Ref,
    lse_ref: Ref,
    q_smem: Ref,
    p_smem: Ref | None,
    kv_smem: stream.Buffers,
) -> None:
    count, _, size, dim = out_ref.shape
    width, v_width = min(dim, _MAX_COLUMNS), kv_smem.v.shape[2]
    # Late tiles see the most keys, so they start first.
    tile, head = count - 1 - lax.axis_index("tile"), lax.axis_index("head")
    column = lax.axis_index("part") * v_width if v_width < dim else 0
    lo, hi = tiles.lo[tile], tiles.hi[tile]

    def open_stream() -> stream.Stream:
        entry = tiles.entry[tile]
        return stream.Stream(
            target, k_pool, v_pool, page_indices, kv_smem, entry, head, lo, hi, column
        )

    def attend(worker: Array | int) -> None:
        blocks, halves = open_stream(), v_width > width
        slab = worker if size > _M else 0
        own_column = worker * width if halves else 0
        lines = pl.ds(tiles.line[tile] + slab * _M, _M)
        queries = q_smem.at[slab]
        strip = min(dim, 128)
        for at in range(0, width if halves else dim, strip):
            columns = pl.ds(own_column + at, strip)
            queries[:, columns] = ops.load(q.at[head, lines, columns], _LAYOUT)
        ops.fence(target)  # wgmma reads Q asynchronously.
        if halves:  # Each of the two workers has loaded half of Q.
            blocks.meet()
        inner_lo, inner_hi = tiles.inner_lo[tile], tiles.inner_hi[tile]

        def mask(start: Array, scores: Array) -> Array:
            line_lo, line_hi = (
                ops.spread(ops.load(ref.at[lines], _LAYOUT.reduce(1)) - start, 0, scores, _LAYOUT)
                for ref in bounds
            )
            key = ops.iota(scores.shape, 1, _LAYOUT)
            return jnp.where((key >= line_lo) & (key < line_hi), scores, -jnp.inf)

        def fold(start: Array, k: Ref, v: Ref, state: softmax.State) -> softmax.State:
            keys = k.shape[0]
            scores = _matmul(target, ops.full((_M, keys), 0, _LAYOUT), queries, k.transpose((1, 0)))
            scores *= scale * softmax.LOG2E
            edge = (start < inner_lo) | (start + keys > inner_hi)
            scores = lax.cond(edge, lambda: mask(start, scores), lambda: scores)
            weights, state = softmax.weigh(target, scores, state, _LAYOUT)
            weights = weights.astype(q.dtype)
            if p_smem is not None:  # Only wgmma takes this layout as its left operand.
                p_smem[worker] = weights
                weights = p_smem.at[worker]
            values = v.at[:, pl.ds(own_column, width)] if halves else v
            return state._replace(acc=_matmul(target, state.acc, weights, values))

        run = blocks.run if kv_smem.freed is None else blocks.consume
        state = run(fold, softmax.start(_M, width, _LAYOUT), worker == 0)
        out, lse = softmax.finish(state, _LAYOUT)
        own_lines, first_column = pl.ds(slab * _M, _M), column + own_column
        dst = out_ref.at[tile, head, own_lines, pl.ds(first_column, width)]
        ops.store(dst, out.astype(q.dtype))
        pl.when(first_column == 0)(lambda: ops.store(lse_ref.at[tile, head, own_lines], lse))

    warpgroup = 0 if kv_smem.met is None else lax.axis_index("warpgroup")
    if kv_smem.freed is None:
        pl.when(lo < hi)(lambda: attend(warpgroup))
        return
    # A narrow head leaves registers over, and its longer blocks have more page ids to hold.
    to_compute, to_fetch = (240, 24) if width == _MAX_COLUMNS else (232, 40)

    def compute() -> None:
        plgpu.set_max_registers(to_compute, action="increase")
        attend(warpgroup)

    def fetch() -> None:
        plgpu.set_max_registers(to_fetch, action="decrease")
        open_stream().produce()

    pl.when(lo < hi)(lambda: lax.cond(warpgroup < 2, compute, fetch))


def _matmul(target: Target, acc: Array, a: Array | Ref, b: Ref) -> Array:
    if target.sm == 90:
        return ops.wgmma(target, acc, a, b)
    return ops.mma(target, acc, a, b, m_warps=4)
