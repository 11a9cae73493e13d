"""The pipeline that carries one row's K and V from its pages through shared memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.formats.scaled import Scaled, codes_of
from pallas_kernels.mosaic import layers, ops
from pallas_kernels.mosaic.ops import Ref
from pallas_kernels.mosaic.segments import Block, Keys
from pallas_kernels.mosaic.softmax import State
from pallas_kernels.mosaic.tuning import Blocks
from pallas_kernels.mosaic.widen import is_tiled, widen
from pallas_kernels.operands import Layer
from pallas_kernels.ragged import layer_pages
from pallas_kernels.target import Target

PAIR = "pair"  # The axis of a cluster of two thread blocks that read the same keys.

_K, _V = _BOTH = 0, 1


class Paged(NamedTuple):
    """The pools, and the rows' lists of page ids."""

    k: Ref | Scaled
    v: Ref | Scaled
    page_indices: Ref
    layer: Layer | None = None  # From `layers.as_operand`.
    bias: Ref | None = None

    @property
    def by_key(self) -> list[Ref]:
        """The pools of one number a key: any scales of K and of V, and then any bias."""
        scales = [x.scales for x in (self.k, self.v) if isinstance(x, Scaled)]
        return scales if self.bias is None else [*scales, self.bias]

    @property
    def is_narrow(self) -> bool:
        """Whether the pools have 8 bits a number or fewer, and so must be widened."""
        return codes_of(self.k).dtype.itemsize == 1


class Fold(NamedTuple):
    """What a kernel does with a block, in order. It must mask the scores, but not V."""

    score: Callable[[Block, Ref, Ref | None], Array]  # Of K and any bias.
    weigh: Callable[[Block, Array, State], tuple[Any, State]]  # Of the scores.
    add: Callable[[Any, Ref, State], State]  # Of the weights and V.


class Buffers(NamedTuple):
    k: Ref
    v: Ref
    by_key: tuple[Ref, ...]  # As in `Paged`.
    widened: Ref | None  # One block of a narrow pool in the queries' dtype: of K, and then of V.
    # TMA's barriers: one set for K and V, or with `freed` one each. cp.async has none.
    landed: tuple[Ref, ...]
    met: Ref | None  # Only when two warpgroups share the blocks,
    freed: tuple[Ref, ...]  # and these, for K and for V, only when a third fetches for them.


def key_swizzle(blocks: Blocks, kv: Paged, wgmma: bool) -> int:
    """Returns the widest swizzle of the K that is multiplied. For wgmma, Q must have the same."""
    if not kv.is_narrow:
        return 128
    # K and V are widened into one buffer, and each half of an int4 vector into whole tiles.
    return min(_value_swizzle(blocks, wgmma), *(2 * codes_of(x).shape[3] for x in (kv.k, kv.v)))


def _value_swizzle(blocks: Blocks, wgmma: bool) -> int:
    """wgmma contracts whole swizzle spans, so V's span cannot exceed the block."""
    return min(128, 2 * blocks.keys) if wgmma else 128


def buffers(
    target: Target,
    blocks: Blocks,
    kv: Paged,
    dtype: DTypeLike,
    wgmma: bool = False,
    warpgroups: int = 1,
    paired: bool = False,
) -> Buffers:
    """Returns the scratch that a ``Stream`` takes."""
    (keys, stages), (page_size, dim) = blocks, kv.k.shape[2:]
    piece, tma = min(keys, page_size), target.sm >= 90

    widened = ops.tiled_smem((1, keys, dim), dtype, key_swizzle(blocks, kv, wgmma))

    def staged(pool: Array, max_swizzle: int) -> Any:
        shape = stages, keys, pool.shape[3]
        if not is_tiled(target, pool):
            return plgpu.SMEM(shape, pool.dtype)
        if not tma:  # cp.async needs a piece to cover four tiles, one for each warp.
            max_swizzle = min(max_swizzle, pool.shape[3] * pool.dtype.itemsize * piece // 32)
        return ops.tiled_smem(shape, pool.dtype, max_swizzle)

    def barriers(arrivals: int, count: int) -> Any:
        return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)

    has_fetcher, copies = warpgroups > 2, keys // piece
    landed = (barriers(copies, stages),) * 2 if has_fetcher else (barriers(2 * copies, stages),)
    freed = barriers(2, stages)
    if paired:  # A copy lands in both thread blocks, so both must have finished with its stage.
        freed = plgpu.ClusterBarrier(collective_axes=(PAIR,), num_arrivals=2, num_barriers=stages)
    return Buffers(
        k=staged(codes_of(kv.k), 128),
        v=staged(codes_of(kv.v), _value_swizzle(blocks, wgmma)),
        by_key=tuple(plgpu.SMEM((stages, keys), x.dtype) for x in kv.by_key),
        widened=widened if kv.is_narrow else None,
        landed=landed if tma else (),
        met=barriers(2, 1) if warpgroups > 1 else None,
        freed=(freed, freed) if has_fetcher else (),
    )


class Stream:
    """The keys of one row and KV head. One pipeline carries both of their segments.

    With ``paired``, each thread block of the ``PAIR`` fetches half of every copy, for both.
    """

    def __init__(
        self,
        target: Target,
        kv: Paged,
        smem: Buffers,
        head: Array,
        keys: Keys,
        paired: bool = False,
    ) -> None:
        self.target, self.kv, self.smem = target, kv, smem
        self.head, self.keys, self.paired = head, keys, paired
        self.first_page, self.layer_pages = layer_pages(layers.load(kv.layer), kv.k.shape[0])

    def fill(self, leader: Array | bool = True) -> None:
        """Starts the first copies, for ``run``. Of two warpgroups in step, the leader fetches."""

        @pl.when(leader)
        def _() -> None:
            count = jnp.minimum(self.smem.k.shape[0], self._steps())
            pl.loop(0, count)(lambda i: self._fetch(i, self._pages(i)))

    def run(self, fold: Fold, state: State, leader: Array | bool = True) -> State:
        """Folds every block, and fetches those that ``fill`` did not."""
        stages, steps = self.smem.k.shape[0], self._steps()
        widened, has_spare_registers = self.smem.widened, self.kv.k.shape[3] < 256

        def as_floats(i: Array, which: int, stage: Ref, block: Block | None = None) -> Ref:
            if isinstance(pool := self.kv[which], Scaled):
                stage = Scaled(stage, self._at(self.smem.by_key[which], i), pool.code)
            assert widened is not None
            floats = widened.at[ops.opaque_zero(self._block(i).start)]
            pl.when(leader)(lambda: widen(self.target, stage, floats, block))
            self.meet()
            return floats

        def step(i: Array, state: State) -> State:
            pages = self._pages(i + stages)  # They arrive during the fold.
            numbers = self._load_by_key(i + stages, pages) if has_spare_registers else None
            block, k, v = self._wait(i, steps)
            if widened is None:
                pl.when(leader & self._is_edge(block))(lambda: widen(self.target, v, v, block))
                self.meet()
                weights, state = fold.weigh(block, fold.score(block, k, self._bias(i)), state)
            else:
                scores = fold.score(block, as_floats(i, _K, k), self._bias(i))
                weights, state = fold.weigh(block, scores, state)
                ops.fence(self.target)  # Finish reading K before V takes its place.
                self.meet()
                v = as_floats(i, _V, v, block)
            state = fold.add(weights, v, state)
            ops.fence(self.target)  # Finish reading the stage before it is refilled.
            self.meet()
            pl.when(leader & (i + stages < steps))(lambda: self._fetch(i + stages, pages, numbers))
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
            numbers = self._load_by_key(i, pages)
            for which in _BOTH:
                pl.when(i >= stages)(functools.partial(wait_until_freed, i, which))
                if which == _K:  # Before the copies, so that K's barrier covers these too.
                    self._store_by_key(i, numbers)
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
            block, k, v = self._wait(i, steps)
            scores = fold.score(block, k, self._bias(i))
            free(i, _K)
            weights, state = fold.weigh(block, scores, state)
            plgpu.barrier_wait(self._at(self.smem.landed[_V], i))

            @pl.when(self._is_edge(block))
            def _() -> None:
                pl.when(leader)(lambda: widen(self.target, v, v, block))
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
        return self.keys.count_blocks(self.smem.k.shape[1])

    def _block(self, i: Array) -> Block:
        return self.keys.block(self.smem.k.shape[1], i)

    def _at(self, ref: Ref, i: Array) -> Ref:
        stages = self.smem.k.shape[0]
        return ref.at[lax.rem(i, stages) if stages > 1 else ops.opaque_zero(self._block(i).start)]

    def _is_edge(self, block: Block) -> Array:
        start, (_, lo, hi) = block.start, block.segment
        return (start < lo) | (start + self.smem.k.shape[1] > hi)

    def _cell(self, block: Block, piece: int) -> Array:
        """Returns which of its segment's cells holds a piece of a block.

        Outside the segment that is the nearest cell, as a barrier needs a fixed count of copies.
        """
        page_size, (_, lo, hi) = self.kv.k.shape[2], block.segment
        return lax.div(jnp.clip(block.start + piece * page_size, lo, hi - 1), page_size)

    def _cells_per_page(self) -> int:
        return self.kv.k.shape[0] // self.layer_pages * self.kv.k.shape[1]

    def _pages(self, i: Array) -> list[Array]:
        """Returns the listed page id of each piece of a block, which may be past the last."""
        if self.keys.packed is not None:  # The later segment may be empty, and have no cell.
            i = jnp.minimum(i, self._steps() - 1)
        block, pages = self._block(i), []
        for piece in range(pl.cdiv(self.smem.k.shape[1], self.kv.k.shape[2])):
            nth = self._cell(block, piece)  # By position, a head has one cell in each page.
            if block.is_packed is not None:
                nth = jnp.where(block.is_packed, lax.div(nth, self._cells_per_page()), nth)
            pages.append(self.kv.page_indices[block.segment.entry + nth])
        return pages

    def _locate(self, block: Block, piece: int, page: Array) -> tuple[Array, Array]:
        """Returns a piece's page and head in the pools, given its listed page id."""
        first_page, head, kv_heads = self.first_page, self.head, self.kv.k.shape[1]
        if block.is_packed is not None:
            in_page = lax.rem(self._cell(block, piece), self._cells_per_page())
            its_layer = lax.div(in_page, kv_heads)
            first_page = jnp.where(block.is_packed, its_layer * self.layer_pages, first_page)
            head = jnp.where(block.is_packed, lax.rem(in_page, kv_heads), head)
        return first_page + jnp.clip(page, 0, self.layer_pages - 1), head

    def _place(self, i: Array, piece: int, page: Array) -> tuple[Array, Array, pl.Slice]:
        """Returns the index of a piece of a block in any array of the pools."""
        page_size, block = self.kv.k.shape[2], self._block(i)
        size = min(self.smem.k.shape[1], page_size)
        offsets = pl.ds(lax.rem(block.start, page_size) if size < page_size else 0, size)
        return *self._locate(block, piece, page), offsets

    def _bias(self, i: Array) -> Ref | None:
        return None if self.kv.bias is None else self._at(self.smem.by_key[-1], i)

    def _load_by_key(self, i: Array, pages: list[Array]) -> list[Array]:
        """Loads a block's scales and bias. A piece of them is too small for a TMA copy."""
        if not self.smem.by_key:
            return []
        places = [self._place(i, piece, page) for piece, page in enumerate(pages)]
        layout = ops.vector_layout(min(self.smem.k.shape[1], self.kv.k.shape[2], 32))
        return [
            jnp.concatenate([ops.load(pool.at[place], layout) for place in places])
            for pool in self.kv.by_key
        ]

    def _store_by_key(self, i: Array, numbers: list[Array]) -> None:
        for smem, own in zip(self.smem.by_key, numbers, strict=True):
            ops.store(self._at(smem, i), own)

    def _fetch(self, i: Array, pages: list[Array], numbers: list[Array] | None = None) -> None:
        for piece, page in enumerate(pages):
            for which in _BOTH:
                self._copy(i, which, piece, page)
        self._store_by_key(i, numbers or self._load_by_key(i, pages))

    def _copy(self, i: Array, which: int, piece: int, page: Array) -> None:
        pool, smem = (self.kv.k, self.smem.k) if which == _K else (self.kv.v, self.smem.v)
        src: Ref = codes_of(pool).at[self._place(i, piece, page)]
        landed = self.smem.landed
        dst = self._at(smem, i).at[pl.ds(piece * src.shape[0], src.shape[0])]
        barrier = self._at(landed[which % len(landed)], i) if landed else None
        ops.copy(self.target, src, dst, barrier, PAIR if self.paired else None)

    def _wait(self, i: Array, steps: Array) -> tuple[Block, Ref, Ref]:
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
        return self._block(i), self._at(self.smem.k, i), self._at(self.smem.v, i)
