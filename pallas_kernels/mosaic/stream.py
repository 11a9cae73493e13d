"""The pipeline that carries one row's K and V from its pages through shared memory."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.mosaic import ops
from pallas_kernels.mosaic.ops import Ref
from pallas_kernels.mosaic.softmax import State
from pallas_kernels.mosaic.tuning import Blocks
from pallas_kernels.target import Target

PAIR = "pair"  # The axis of a cluster of two thread blocks that read the same keys.

Fold = Callable[[Array, Ref, Ref, State], State]
"""Takes a block's first position, its K and V, and the state. It must mask K, but not V."""


class Buffers(NamedTuple):
    k: Ref
    v: Ref
    wide_k: Ref | None  # One block of an fp8 pool, in the queries' dtype.
    wide_v: Ref | None
    landed: Ref | None  # TMA's barriers. Older cards use cp.async, which has none.
    met: Ref | None  # Only when two warpgroups share the blocks,
    freed: Ref | None  # and this only when a third fetches for them.


def buffers(
    target: Target,
    blocks: Blocks,
    pool: Array,
    dtype: DTypeLike,
    *,
    wgmma: bool = False,
    warpgroups: int = 1,
    paired: bool = False,
) -> Buffers:
    """The scratch that a ``Stream`` takes."""
    (keys, stages), (page_size, dim) = blocks, pool.shape[2:]
    piece, widen, tma = min(keys, page_size), pool.dtype != dtype, target.sm >= 90
    # cp.async needs a piece to cover four tiles, one for each warp.
    swizzle = 128 if tma else min(128, dim * pool.dtype.itemsize * piece // 32)
    # wgmma contracts whole swizzle spans, so V's span cannot exceed the block.
    v_swizzle = min(128, 2 * keys) if wgmma else 128

    def barriers(arrivals: int, count: int) -> Any:
        return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)

    freed = barriers(2, stages)
    if paired:  # A copy lands in both thread blocks, so both must have finished with its slot.
        freed = plgpu.ClusterBarrier(collective_axes=(PAIR,), num_arrivals=2, num_barriers=stages)
    return Buffers(
        k=ops.tiled_smem((stages, keys, dim), pool.dtype, swizzle),
        v=ops.tiled_smem((stages, keys, dim), pool.dtype, min(swizzle, v_swizzle)),
        wide_k=ops.tiled_smem((keys, dim), dtype) if widen and wgmma else None,
        wide_v=ops.tiled_smem((keys, dim), dtype, v_swizzle) if widen else None,
        landed=barriers(2 * keys // piece, stages) if tma else None,
        met=barriers(2, 1) if warpgroups > 1 else None,
        freed=freed if warpgroups > 2 else None,
    )


@dataclasses.dataclass(frozen=True)
class Stream:
    """Positions ``[lo, hi)`` of one row and KV head, in blocks aligned to their size."""

    target: Target
    k_pool: Ref
    v_pool: Ref
    page_indices: Ref
    smem: Buffers
    entry: Array  # Where position 0's page is, or would be, in `page_indices`.
    head: Array
    lo: Array
    hi: Array
    paired: bool = False  # Each thread block of the `PAIR` fetches half of every copy, for both.

    def run(self, fold: Fold, state: State, leader: Array | bool = True) -> State:
        """Fetches and folds every block. Of two warpgroups in step, only the leader fetches."""
        stages, steps = self.smem.k.shape[0], self._steps()
        wide_k, wide_v = self.smem.wide_k, self.smem.wide_v
        pl.when(leader)(lambda: pl.loop(0, jnp.minimum(stages, steps))(self._fetch))

        def step(i: Array, state: State) -> State:
            start, k, v = self._wait(i, steps)

            @pl.when(leader)
            def _() -> None:
                if wide_k is not None:  # mma widens K in registers instead.
                    self._rewrite(k, wide_k)
                if wide_v is not None:
                    self._rewrite(v, wide_v, start)
                else:
                    pl.when(self._is_edge(start))(lambda: self._rewrite(v, v, start))

            self.meet()
            k_ready, v_ready = k if wide_k is None else wide_k, v if wide_v is None else wide_v
            state = fold(start, k_ready, v_ready, state)
            ops.fence(self.target)  # Finish reading the slot before it is refilled.
            self.meet()
            pl.when(leader & (i + stages < steps))(lambda: self._fetch(i + stages))
            return state

        return lax.fori_loop(0, steps, step, state)

    def produce(self) -> None:
        """Fetches every block for two other warpgroups, which ``consume`` them."""
        stages, steps = self.smem.k.shape[0], self._steps()

        def wait_until_freed(i: Array) -> None:
            plgpu.barrier_wait(self._at(self.smem.freed, i))

        @pl.loop(0, steps)
        def _(i: Array) -> None:
            pl.when(i >= stages)(lambda: wait_until_freed(i))
            self._fetch(i)

        if self.paired:  # Neither may exit while the other can still reach its shared memory.
            pl.loop(jnp.maximum(steps - stages, 0), steps)(wait_until_freed)

    def consume(self, fold: Fold, state: State, leader: Array | bool) -> State:
        """Folds the blocks that ``produce`` fetches. One of the two callers is the leader."""
        stages, steps = self.smem.k.shape[0], self._steps()

        def step(i: Array, state: State) -> State:
            start, k, v = self._wait(i, steps)

            @pl.when(self._is_edge(start))
            def _() -> None:
                pl.when(leader)(lambda: self._rewrite(v, v, start))
                self.meet()

            state = fold(start, k, v, state)

            @pl.when(self.paired or i + stages < steps)
            def _() -> None:
                ops.fence(self.target)  # Finish reading the slot before it is refilled.
                plgpu.barrier_arrive(self._at(self.smem.freed, i))

            return state

        return lax.fori_loop(0, steps, step, state)

    def meet(self) -> None:
        """Waits for the other warpgroup that folds, if there is one."""
        if self.smem.met is not None:
            plgpu.barrier_arrive(self.smem.met)
            plgpu.barrier_wait(self.smem.met)

    def _steps(self) -> Array:
        keys = self.smem.k.shape[1]
        return lax.div(self.hi - 1, keys) - lax.div(self.lo, keys) + 1

    def _start(self, i: Array) -> Array:
        keys = self.smem.k.shape[1]
        return (lax.div(self.lo, keys) + i) * keys

    def _at(self, ref: Ref, i: Array) -> Ref:
        return None if ref is None else ref.at[lax.rem(i, self.smem.k.shape[0])]

    def _is_edge(self, start: Array) -> Array:
        return (start < self.lo) | (start + self.smem.k.shape[1] > self.hi)

    def _fetch(self, i: Array) -> None:
        keys, (pages, _, page_size, _) = self.smem.k.shape[1], self.k_pool.shape
        piece, start = min(keys, page_size), self._start(i)
        slots = pl.ds(lax.rem(start, page_size) if piece < page_size else 0, piece)
        offsets, cluster = range(0, keys, piece), PAIR if self.paired else None
        # Outside [lo, hi), repeat the nearest page: a barrier needs a fixed count of copies.
        nth = [lax.div(jnp.clip(start + at, self.lo, self.hi - 1), page_size) for at in offsets]
        ids = [jnp.clip(self.page_indices[self.entry + n], 0, pages - 1) for n in nth]
        for offset, page in zip(offsets, ids, strict=True):
            for src, smem in (
                (self.k_pool.at[page, self.head, slots], self.smem.k),
                (self.v_pool.at[page, self.head, slots], self.smem.v),
            ):
                dst = self._at(smem, i).at[pl.ds(offset, piece)]
                ops.copy(self.target, src, dst, self._at(self.smem.landed, i), cluster)

    def _wait(self, i: Array, steps: Array) -> tuple[Array, Ref, Ref]:
        if self.smem.landed is not None:
            plgpu.barrier_wait(self._at(self.smem.landed, i))
        else:  # cp.async counts the copies still in flight, and the tail has fewer of them.
            stages, keys, _ = self.smem.k.shape
            newer = (stages - 1) * 2 * max(keys // self.k_pool.shape[2], 1)
            lax.cond(
                i + stages <= steps,
                lambda: ops.wait_for_copies(self.target, newer),
                lambda: ops.wait_for_copies(self.target, 0),
            )
        return self._start(i), self._at(self.smem.k, i), self._at(self.smem.v, i)

    def _rewrite(self, src: Ref, dst: Ref, start: Array | None = None) -> None:
        """Copies a block, widened. Given ``start``, zeroes it outside ``[lo, hi)``.

        A weight of 0 does not cancel a stale NaN in V.
        """
        keys, dim = src.shape
        width = min(dim, 128 if keys < 64 else 64 * 2 // src.dtype.itemsize)  # Few live registers.
        layout = plgpu.Layout.MMA_ACC(dst.dtype, m_warps=min(4, keys // 16))
        for column in range(0, dim, width):
            columns = pl.ds(column, width)
            strip = ops.load_as(src.at[:, columns], layout, dst.dtype)
            if start is not None:
                position = start + ops.iota(strip.shape, 0, layout)
                used = (position >= self.lo) & (position < self.hi)
                strip = jnp.where(used, strip, jnp.zeros_like(strip))
            dst[:, columns] = strip
        ops.fence(self.target)  # wgmma reads it next, and TMA overwrites it later.
