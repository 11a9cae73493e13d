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
from pallas_kernels.mosaic.segments import Block, Edits, Keys, PieceEdits, Segment
from pallas_kernels.mosaic.stream import Paged
from pallas_kernels.mosaic.work import Work, pack, take
from pallas_kernels.ragged import find_owners
from pallas_kernels.target import Target

_M = 64  # Lines in one wgmma tile.
_MAX_COLUMNS = 256  # A float32 [64, 256] output takes 128 of a thread's 255 registers.
_REGISTERS_TO_COMPUTE, _REGISTERS_TO_FETCH = 232, 40  # With fewer, the fetcher spills page ids.


class _Team(NamedTuple):
    """Who computes a tile. A *worker* is a warpgroup that multiplies."""

    workers: int = 1  # In a thread block. Two divide the lines, unless they take `halves`.
    lines: int = _M  # For each worker.
    halves: bool = False  # Each worker has half of the head dim: of QK's sum, and of V's columns.
    wgmma: bool = False
    fetcher: bool = False  # One more warpgroup only fetches, and gives its registers away.
    paired: bool = False  # Two thread blocks divide the lines, and each fetches half for both.

    @property
    def size(self) -> int:
        """Lines in a tile."""
        return self.lines * (1 if self.halves else self.workers) * (2 if self.paired else 1)


def _choose_team(target: Target, dim: int, narrow: bool) -> _Team:
    wide, wgmma = dim > _MAX_COLUMNS, target.sm == 90
    if wide and (target.one_warpgroup or not target.large):
        return _Team(lines=_M // 2)  # 64 lines of Q would leave a small card no room for K and V.
    if target.one_warpgroup:
        return _Team(wgmma=wgmma)
    if wgmma and not narrow:
        return _Team(workers=2, halves=wide, wgmma=True, fetcher=True, paired=wide)
    # From head dim 256, one thread block fills an SM's shared memory, and should have eight warps.
    two = wide or (dim == _MAX_COLUMNS and target.large and not wgmma)
    return _Team(workers=2 if two else 1, halves=wide, wgmma=wgmma)


class _Tiles(NamedTuple):
    """Each tile's keys. Some line sees each of ``lo:hi``, and all see ``inner_lo:inner_hi``."""

    line: Array
    entry: Array
    lo: Array
    hi: Array
    inner_lo: Array
    inner_hi: Array


def prefill(
    target: Target, q: Array, kv: Paged, edits: Edits, work: Work, mask: Array, scale: float
) -> tuple[Array, Array]:
    """Returns the output and LSE by token: 0 and -inf for the rows outside ``mask``."""
    tokens, q_heads, dim = q.shape
    kv_heads, narrow = kv.k.shape[1], kv.is_narrow
    group = q_heads // kv_heads
    blocks = tuning.blocks("prefill", target, dim, narrow)
    if kv.bias is not None and dim > _MAX_COLUMNS and not (narrow or target.large):
        blocks = blocks._replace(stages=1)  # Two fill a small card's shared memory by themselves.
    team = _choose_team(target, dim, narrow)
    size, warpgroups, each = team.size, team.workers + team.fetcher, (team.workers, team.lines)
    tiles, row, first_tile = _cut(work, mask, group, size)
    q_swizzle = stream.key_swizzle(blocks, kv, wgmma=True) if team.wgmma else 128

    def by_line(x: Array) -> Array:
        """Repeats a token's value for its lines, with room for the last tile to overrun."""
        return jnp.pad(jnp.repeat(x, group), (0, size))

    lines = q.reshape(tokens, kv_heads, group, dim).swapaxes(0, 1).reshape(kv_heads, -1, dim)
    shape = (len(tiles.line), kv_heads, size)
    check_extent("prefill's tiled output", (*shape, dim))
    out, lse = ops.launch(
        target,
        functools.partial(_kernel, target, team, scale),
        jnp.pad(lines, ((0, 0), (0, size), (0, 0))),
        (by_line(work.lo), by_line(work.hi)),
        kv,
        tiles,
        edits.for_pieces(work, row),
        grid={"head": kv_heads, "tile": len(tiles.line)},
        kernel_name="paged_prefill",
        out_type=(
            jax.ShapeDtypeStruct((*shape, dim), q.dtype),
            jax.ShapeDtypeStruct(shape, jnp.float32),
        ),
        scratch_types=(
            ops.tiled_smem((*each, dim // 2 if team.halves else dim), q.dtype, q_swizzle),
            None if team.wgmma else ops.tiled_smem((*each, blocks.keys), q.dtype),
            ops.tiled_smem((*each, blocks.keys), jnp.float32) if team.halves else None,
            stream.buffers(target, blocks, kv, q.dtype, team.wgmma, warpgroups, team.paired),
        ),
        **({"num_threads": warpgroups, "thread_name": "warpgroup"} if warpgroups > 1 else {}),
        **({"cluster": (2,), "cluster_names": (stream.PAIR,)} if team.paired else {}),
    )

    # Stores cannot be masked, so each tile has its own output and the live lines are gathered.
    head = jnp.arange(q_heads)
    line = (jnp.arange(tokens) - work.first_token[work.row])[:, None] * group + head % group
    index = first_tile[work.row, None] + line // size, head // group, line % size
    has_keys = (work.lo < work.hi) | (edits.packed is not None)
    seen = (work.live & mask[work.row] & has_keys)[:, None]
    return (
        jnp.where(seen[..., None], take(out, index), 0),
        jnp.where(seen, take(lse, index), -jnp.inf),
    )


def _cut(work: Work, mask: Array, group: int, size: int) -> tuple[_Tiles, Array, Array]:
    """Returns the tiles (the unused have ``hi == 0``), their rows, and each row's first tile."""
    tokens = len(work.row)
    count = jnp.where(mask, -(-work.size * group // size), 0)
    first_tile = pack(count)
    most = (tokens * group + min(tokens, len(mask)) * (size - 1)) // size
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
    return tiles, row, first_tile


def _kernel(
    target: Target,
    team: _Team,
    scale: float,
    q: Ref,
    bounds: tuple[Ref, Ref],
    kv: Paged,
    tiles: _Tiles,
    edits: PieceEdits | None,
    out_ref: Ref,
    lse_ref: Ref,
    q_smem: Ref,
    p_smem: Ref | None,  # Only wgmma takes the weights from registers.
    partial_smem: Ref,  # Where workers with halves swap their scores.
    kv_smem: stream.Buffers,
) -> None:
    width, warps = q_smem.shape[2], team.lines // 16
    layout = plgpu.Layout.WGMMA if warps == 4 else plgpu.Layout.MMA_ACC(q.dtype, m_warps=warps)
    # Late tiles see the most keys, so they start first.
    tile, head = out_ref.shape[0] - 1 - lax.axis_index("tile"), lax.axis_index("head")
    lo, hi = tiles.lo[tile], tiles.hi[tile]
    # A tile in which this head has no key is still gathered, so it writes its 0 and -inf.
    is_used = lo < hi if edits is None else hi > 0

    def open_stream() -> stream.Stream:
        seen = Segment(tiles.entry[tile], lo, hi)
        keys = Keys(seen) if edits is None else edits.apply(tile, head, seen)
        return stream.Stream(target, kv, kv_smem, head, keys, team.paired)

    def matmul(acc: Array, a: Array | Ref, b: Ref) -> Array:
        return ops.wgmma(target, acc, a, b) if team.wgmma else ops.mma(target, acc, a, b, warps)

    def attend(worker: Array | int) -> None:
        blocks, queries = open_stream(), q_smem.at[worker]
        if not team.fetcher:
            blocks.fill(worker == 0)
        slab = lax.axis_index(stream.PAIR) if team.paired else 0 if team.halves else worker
        column = worker * width if team.halves else 0
        lines = pl.ds(tiles.line[tile] + slab * team.lines, team.lines)
        strip = min(width, 128)
        for at in range(0, width, strip):
            values = ops.load(q.at[head, lines, pl.ds(column + at, strip)], layout)
            queries[:, pl.ds(at, strip)] = values
        ops.fence(target)  # wgmma reads Q asynchronously.
        inner_lo, inner_hi = tiles.inner_lo[tile], tiles.inner_hi[tile]
        if edits is not None:
            inner_lo = jnp.maximum(inner_lo, blocks.keys.by_position.lo)

        def needs_mask(block: Block, keys: int) -> Array:
            all_see = _unless_packed(block, inner_lo, inner_hi)
            return (block.start < all_see[0]) | (block.start + keys > all_see[1])

        def mask_scores(block: Block, scores: Array) -> Array:
            line_lo, line_hi = (ops.load(ref.at[lines], layout.reduce(1)) for ref in bounds)
            if edits is not None:
                line_lo = jnp.maximum(line_lo, block.segment.lo)
            line_lo, line_hi = (
                ops.spread(bound - block.start, 0, scores, layout)
                for bound in _unless_packed(block, line_lo, line_hi)
            )
            key = ops.iota(scores.shape, 1, layout)
            return jnp.where((key >= line_lo) & (key < line_hi), scores, -jnp.inf)

        def add_other_half(nth: Array, scores: Array) -> Array:
            # Each writes where it last read, so one meeting a block keeps them apart.
            own = (worker + nth) & 1
            partial_smem[own] = scores
            blocks.meet()
            return scores + plgpu.load(partial_smem.at[1 - own], layout=layout)

        def own_columns(block: Ref) -> Ref:
            return block.at[:, pl.ds(column, width)] if team.halves else block

        def score(block: Block, k: Ref, bias: Ref | None) -> Array:
            summed_scale = 2 * scale if team.halves else scale  # Each half has half of the bias.
            first = softmax.first_scores((team.lines, k.shape[0]), bias, summed_scale, layout)
            own = q_smem.at[worker + ops.opaque_zero(block.start)] if team.halves else queries
            return matmul(first, own, own_columns(k).transpose((1, 0)))

        def weigh(block: Block, scores: Array, state: softmax.State) -> tuple[Ref, softmax.State]:
            if team.halves:
                scores = add_other_half(block.step, scores)
            scores *= scale * softmax.LOG2E
            edge = needs_mask(block, scores.shape[1])
            scores = lax.cond(edge, lambda: mask_scores(block, scores), lambda: scores)
            weights, state = softmax.weigh(target, scores, state, layout)
            if p_smem is None:
                return weights.astype(q.dtype), state
            p_smem[worker] = weights.astype(q.dtype)
            return p_smem.at[worker], state

        def add(weights: Array | Ref, v: Ref, state: softmax.State) -> softmax.State:
            return state._replace(acc=matmul(state.acc, weights, own_columns(v)))

        run = blocks.consume if team.fetcher else blocks.run
        fold = stream.Fold(score, weigh, add)
        state = run(fold, softmax.start(team.lines, width, layout), worker == 0)
        out, lse = softmax.finish(state, layout)
        own_lines = pl.ds(slab * team.lines, team.lines)
        ops.store(out_ref.at[tile, head, own_lines, pl.ds(column, width)], out.astype(q.dtype))
        pl.when(column == 0)(lambda: ops.store(lse_ref.at[tile, head, own_lines], lse))

    warpgroup = lax.axis_index("warpgroup") if team.workers > 1 else 0
    if not team.fetcher:
        pl.when(is_used)(lambda: attend(warpgroup))
        return

    def compute() -> None:
        plgpu.set_max_registers(_REGISTERS_TO_COMPUTE, action="increase")
        attend(warpgroup)

    def fetch() -> None:
        plgpu.set_max_registers(_REGISTERS_TO_FETCH, action="decrease")
        open_stream().produce()

    pl.when(is_used)(lambda: lax.cond(warpgroup < 2, compute, fetch))


def _unless_packed(block: Block, lo: Array, hi: Array) -> tuple[Array, Array]:
    """Returns these bounds on positions, or in a packed block the run's, which every line sees."""
    if block.is_packed is None:
        return lo, hi
    _, run_lo, run_hi = block.segment
    return jnp.where(block.is_packed, run_lo, lo), jnp.where(block.is_packed, run_hi, hi)
