"""The pipeline that carries one row's K and V from its pages through shared memory."""

import dataclasses
import functools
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

_K, _V = _BOTH = 0, 1


class Paged(NamedTuple):
    """A layer's pools, and the rows' lists of page ids."""

    k: Ref
    v: Ref
    page_indices: Ref


class Fold(NamedTuple):
    """What a kernel does with a block, in order. It must mask the scores, but not V."""

    score: Callable[[Array, Ref], Array]  # Of the first position and K.
    weigh: Callable[[Array, Array, State], tuple[Any, State]]  # Of the first position and scores.
    add: Callable[[Any, Ref, State], State]  # Of the weights and V.


class Buffers(NamedTuple):
    k: Ref
    v: Ref
    upcast_k: Ref | None  # One block of an fp8 pool, in the queries' dtype.
    upcast_v: Ref | None
    # TMA's barriers: one set for K and V, or with `freed` one each. cp.async has none.
    landed: tuple[Ref, ...]
    met: Ref | None  # Only when two warpgroups share the blocks,
    freed: tuple[Ref, ...]  # and these, for K and for V, only when a third fetches for them.


def buffers(
    target: Target,
    blocks: Blocks,
    pool: Array,
    dtype: DTypeLike,
    wgmma: bool = False,
    warpgroups: int = 1,
    paired: bool = False,
) -> Buffers:
    """Returns the scratch that a ``Stream`` takes."""
    (keys, stages), (page_size, dim) = blocks, pool.shape[2:]
    piece, upcast, tma = min(keys, page_size), pool.dtype != dtype, target.sm >= 90
    # cp.async needs a piece to cover four tiles, one for each warp.
    swizzle = 128 if tma else min(128, dim * pool.dtype.itemsize * piece // 32)
    # wgmma contracts whole swizzle spans, so V's span cannot exceed the block.
    v_swizzle = min(128, 2 * keys) if wgmma else 128

    def barriers(arrivals: int, count: int) -> Any:
        return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)

    has_fetcher, copies = warpgroups > 2, keys // piece
    landed = (barriers(copies, stages),) * 2 if has_fetcher else (barriers(2 * copies, stages),)
    freed = barriers(2, stages)
    if paired:  # A copy lands in both thread blocks, so both must have finished with its stage.
        freed = plgpu.ClusterBarrier(collective_axes=(PAIR,), num_arrivals=2, num_barriers=stages)
    return Buffers(
        k=ops.tiled_smem((stages, keys, dim), pool.dtype, swizzle),
        v=ops.tiled_smem((stages, keys, dim), pool.dtype, min(swizzle, v_swizzle)),
        upcast_k=ops.tiled_smem((keys, dim), dtype) if upcast and wgmma else None,
        upcast_v=ops.tiled_smem((keys, dim), dtype, v_swizzle) if upcast else None,
        landed=landed if tma else (),
        met=barriers(2, 1) if warpgroups > 1 else None,
        freed=(freed, freed) if has_fetcher else (),
    )


@dataclasses.dataclass(frozen=True)
class Stream:
    """Positions ``[lo, hi)`` of one row and KV head, in blocks aligned to their size."""

    target: Target
    kv: Paged
    smem: Buffers
    entry: Array  # Where position 0's page is, or would be, in `page_indices`.
    head: Array
    lo: Array
    hi: Array
    paired: bool = False  # Each thread block of the `PAIR` fetches half of every copy, for both.

    def fill(self, leader: Array | bool = True) -> None:
        """Starts the first copies, for ``run``. Of two warpgroups in step, the leader fetches."""

        @pl.when(leader)
        def _() -> None:
            count = jnp.minimum(self.smem.k.shape[0], self._steps())
            pl.loop(0, count)(lambda i: self._fetch(i, self._pages(i)))

    def run(self, fold: Fold, state: State, leader: Array | bool = True) -> State:
        """Folds every block, and fetches those that ``fill`` did not."""
        stages, steps = self.smem.k.shape[0], self._steps()
        upcast_k, upcast_v = self.smem.upcast_k, self.smem.upcast_v

        def step(i: Array, state: State) -> State:
            pages = self._pages(i + stages)  # They arrive during the fold.
            start, k, v = self._wait(i, steps)

            @pl.when(leader)
            def _() -> None:
                if upcast_k is not None:  # mma upcasts K in registers instead.
                    self._rewrite(k, upcast_k)
                if upcast_v is not None:
                    self._rewrite(v, upcast_v, start)
                else:
                    pl.when(self._is_edge(start))(lambda: self._rewrite(v, v, start))

            self.meet()
            scores = fold.score(start, k if upcast_k is None else upcast_k)
            weights, state = fold.weigh(start, scores, state)
            state = fold.add(weights, v if upcast_v is None else upcast_v, state)
            ops.fence(self.target)  # Finish reading the stage before it is refilled.
            self.meet()
            pl.when(leader & (i + stages < steps))(lambda: self._fetch(i + stages, pages))
            return state

        return lax.fori_loop(0, steps, step, state)

    def produce(self) -> None:
        """Fetches every block for two other warpgroups, which ``consume`` them.

        K and V each come as soon as their own stage is free, so even one stage overlaps the fold.
        """
        stages, steps = self.smem.k.shape[0], self._steps()

        def wait_until_freed(i: Array, which: int) -> None:
            plgpu.barrier_wait(self._at(self.smem.freed[which], i))

        @pl.loop(0, steps)
        def _(i: Array) -> None:
            pages = self._pages(i)
            for which in _BOTH:
                pl.when(i >= stages)(functools.partial(wait_until_freed, i, which))
                for piece, page in enumerate(pages):
                    self._copy(i, which, piece, page)

        if self.paired:  # Neither may exit while the other can still reach its shared memory.

            @pl.loop(jnp.maximum(steps - stages, 0), steps)
            def _(i: Array) -> None:
                for which in _BOTH:
                    wait_until_freed(i, which)

    def consume(self, fold: Fold, state: State, leader: Array | bool) -> State:
        """Folds the blocks that ``produce`` fetches. One of the two callers is the leader."""
        stages, steps = self.smem.k.shape[0], self._steps()

        def free(i: Array, which: int) -> None:
            @pl.when(self.paired or i + stages < steps)
            def _() -> None:
                ops.sync_warps(self.target)  # In a cluster, one warp arrives for all four.
                plgpu.barrier_arrive(self._at(self.smem.freed[which], i))

        def step(i: Array, state: State) -> State:
            start, k, v = self._wait(i, steps)
            scores = fold.score(start, k)
            free(i, _K)
            weights, state = fold.weigh(start, scores, state)
            plgpu.barrier_wait(self._at(self.smem.landed[_V], i))

            @pl.when(self._is_edge(start))
            def _() -> None:
                pl.when(leader)(lambda: self._rewrite(v, v, start))
                self.meet()

            state = fold.add(weights, v, state)
            free(i, _V)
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
        stages = self.smem.k.shape[0]
        return ref.at[lax.rem(i, stages) if stages > 1 else ops.opaque_zero(self._start(i))]

    def _is_edge(self, start: Array) -> Array:
        return (start < self.lo) | (start + self.smem.k.shape[1] > self.hi)

    def _pages(self, i: Array) -> list[Array]:
        """Returns the page of each piece of a block.

        Outside ``[lo, hi)`` that is the nearest page, as a barrier needs a fixed count of copies.
        """
        keys, page_size, start = self.smem.k.shape[1], self.kv.k.shape[2], self._start(i)
        inside = (jnp.clip(start + at, self.lo, self.hi - 1) for at in range(0, keys, page_size))
        return [self.kv.page_indices[self.entry + lax.div(at, page_size)] for at in inside]

    def _fetch(self, i: Array, pages: list[Array]) -> None:
        for piece, page in enumerate(pages):
            for which in _BOTH:
                self._copy(i, which, piece, page)

    def _copy(self, i: Array, which: int, piece: int, page: Array) -> None:
        pool, smem = (self.kv.k, self.smem.k) if which == _K else (self.kv.v, self.smem.v)
        (pages, _, page_size, _), landed = pool.shape, self.smem.landed
        size = min(smem.shape[1], page_size)
        offsets = pl.ds(lax.rem(self._start(i), page_size) if size < page_size else 0, size)
        src = pool.at[jnp.clip(page, 0, pages - 1), self.head, offsets]
        dst = self._at(smem, i).at[pl.ds(piece * size, size)]
        barrier = self._at(landed[which % len(landed)], i) if landed else None
        ops.copy(self.target, src, dst, barrier, PAIR if self.paired else None)

    def _wait(self, i: Array, steps: Array) -> tuple[Array, Ref, Ref]:
        """Waits for K, and for V unless that has barriers of its own."""
        if self.smem.landed:
            plgpu.barrier_wait(self._at(self.smem.landed[_K], i))
        else:  # cp.async counts the copies still in flight, and the tail has fewer of them.
            stages, keys, _ = self.smem.k.shape
            newer = (stages - 1) * 2 * max(keys // self.kv.k.shape[2], 1)
            lax.cond(
                i + stages <= steps,
                lambda: ops.wait_for_copies(self.target, newer),
                lambda: ops.wait_for_copies(self.target, 0),
            )
        return self._start(i), self._at(self.smem.k, i), self._at(self.smem.v, i)

    def _rewrite(self, src: Ref, dst: Ref, start: Array | None = None) -> None:
        """Copies a block, upcast. Given ``start``, zeroes it outside ``[lo, hi)``.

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
