"""Rewrites a block of K or V in shared memory as the numbers that the matmuls take."""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formats.scaled import Code, Scaled, codes_of, half_scale, nibbles
from pallas_kernels.mosaic import ops
from pallas_kernels.mosaic.ops import Layout, Ref
from pallas_kernels.mosaic.segments import Block
from pallas_kernels.target import Target

_FEW_KEYS = 16  # The fewest rows that an mma layout takes.


def is_tiled(target: Target, pool: Array | Ref) -> bool:
    """Whether a pool is staged in tiles. cp.async cannot tile a page whose rows have 32 bytes."""
    return target.sm >= 90 or pool.shape[-1] * pool.dtype.itemsize > 32


def widen(target: Target, src: Ref | Scaled, dst: Ref, block: Block | None = None) -> None:
    """Copies a block, upcast and scaled. Given ``block``, zeroes it outside its segment.

    A weight of 0 does not cancel a stale NaN in V.
    """
    keys, dim = dst.shape
    if dim < 256 or not isinstance(src, Scaled):
        _widen_keys(target, src, dst, block)
    else:  # Beside the accumulator of a wide head, few registers are free.

        @pl.loop(0, keys // _FEW_KEYS)
        def _(nth: Array) -> None:
            rows = pl.ds(nth * _FEW_KEYS, _FEW_KEYS)
            refs: Ref = src
            few = Scaled(refs.codes.at[rows], refs.scales.at[rows], refs.code)
            later = block and block._replace(start=block.start + rows.start)
            _widen_keys(target, few, dst.at[rows], later)

    ops.fence(target)  # wgmma reads it next, and TMA overwrites it later.


def _widen_keys(target: Target, src: Ref | Scaled, dst: Ref, block: Block | None) -> None:
    stored: Ref = codes_of(src)
    keys, columns = stored.shape
    width = min(columns, 128 if keys < 64 else 128 // stored.dtype.itemsize)  # Few live registers.
    layout = plgpu.Layout.MMA_ACC(dst.dtype, m_warps=min(4, keys // 16))
    for column in range(0, columns, width):
        strip = stored.at[:, pl.ds(column, width)]
        codes = plgpu.load(strip, layout=layout, optimized=is_tiled(target, stored))
        for nth, numbers in enumerate(_numbers(src, codes, layout)):
            part = numbers.astype(dst.dtype)
            if block is not None:
                number = block.start + ops.iota(part.shape, 0, layout)
                used = (number >= block.segment.lo) & (number < block.segment.hi)
                part = jnp.where(used, part, jnp.zeros_like(part))
            dst[:, pl.ds(nth * columns + column, width)] = part


def _numbers(src: Ref | Scaled, codes: Array, layout: Layout) -> list[Array]:
    """Returns what a strip of a block stands for, which in int4 is a strip of each half."""
    if not isinstance(src, Scaled):  # fp8 has no direct cast to bfloat16.
        return [codes.astype(jnp.float32) if codes.dtype.itemsize == 1 else codes]
    scales = ops.load(src.scales, layout.reduce(1))
    if src.code is not Code.INT4:
        return [codes.astype(jnp.float32) * ops.spread(scales, 0, codes, layout)]
    return [nibbles(codes, i) * ops.spread(half_scale(scales, i), 0, codes, layout) for i in (0, 1)]
