"""Launches and instructions, each with whatever the interpreter needs in its place."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.target import Target

Ref = Any
Layout = Any

_REDUCTION_BYTES = 1024  # Shared memory for sums across warps. Mosaic's default is twice this.


def launch(
    target: Target, body: Callable[..., None], *operands: Any, grid: dict[str, int], **options: Any
) -> Any:
    """Runs a kernel. Only the last axis of ``grid`` may exceed 65,535."""
    result = plgpu.kernel(
        body,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=True,
            reduction_scratch_bytes=_REDUCTION_BYTES,
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if target.interpreted else None,
        **options,
    )(*operands)
    if target.interpreted:
        io_callback(_fail_on_race, None, ordered=True)
    return result


def _fail_on_race() -> None:
    """Raises if the last launch had a race, which JAX 0.11 only prints."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    if gpu_callbacks.get_races().races_found:
        raise RuntimeError("the interpreter found a race in a kernel; see its report above")


def tiled_smem(shape: tuple[int, ...], dtype: DTypeLike, max_swizzle: int = 128) -> Any:
    """Describes shared memory in the tiled, swizzled form that matmul operands need."""
    size = jnp.dtype(dtype).itemsize
    swizzle = min(max_swizzle, shape[-1] * size)
    transforms = (
        plgpu.TilingTransform((8, swizzle // size)),  # type: ignore[abstract]
        plgpu.SwizzleTransform(swizzle),  # type: ignore[abstract]
    )
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def shared_bytes(scratch: Any) -> int:
    """Returns the shared memory that a launch with this scratch asks for."""

    def size(x: Any) -> int:
        if isinstance(x, plgpu.Barrier):
            return 8 * int(np.prod(x.num_barriers))
        return math.prod(x.shape) * jnp.dtype(x.dtype).itemsize

    return _REDUCTION_BYTES + sum(map(size, jax.tree.leaves(scratch)))


def fence(target: Target) -> None:
    """Orders ordinary accesses to shared memory before later TMA or wgmma ones."""
    if target.sm >= 90:  # On older cards this aborts the process inside LLVM.
        plgpu.commit_smem()


def sync_warps(target: Target) -> None:
    """Waits until every warp of the warpgroup has finished its ``wgmma``."""
    if target.interpreted:  # Its stand-in for wgmma makes ordinary reads.
        fence(target)
    else:
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def load(ref: Ref, layout: Layout) -> Array:
    """Reads memory that is not tiled."""
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, value: Array) -> None:
    """Writes memory that is not tiled."""
    if value.size == 1:  # Mosaic stores a lone element only as a scalar.
        ref[(0,) * value.ndim] = value.sum() if value.ndim else value
    elif hasattr(plgpu, "store"):  # JAX 0.12 rejects the plain assignment.
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def store_transposed(target: Target, ref: Ref, value: Array) -> None:
    """Writes the transpose of a ``wgmma`` result to memory that is not tiled."""
    if target.interpreted:
        store(ref, value.T)
    else:
        store(ref.transpose((1, 0)), plgpu.layout_cast(value, plgpu.Layout.WGMMA_TRANSPOSED))


def mma(target: Target, acc: Array, a: Ref, b: Ref, m_warps: int) -> Array:
    """Returns ``acc + a @ b`` from shared memory, on any card."""
    dtype, depth = a.dtype, a.shape[1]
    # Loaded whole beside a large accumulator, the operands spill.
    step = depth if target.interpreted or m_warps == 1 else min(depth, 128 // b.dtype.itemsize)
    for part in (pl.ds(at, step) for at in range(0, depth, step)):
        left, right = (a, b) if step == depth else (a.at[:, part], b.at[part])
        left = plgpu.load(left, layout=plgpu.Layout.MMA_LHS(dtype, m_warps=m_warps))
        right = plgpu.load(right, layout=plgpu.Layout.MMA_RHS(dtype, m_warps=m_warps))
        acc = _dot(acc, left, right) if target.interpreted else plgpu.mma(acc, left, right)
    return acc


def wgmma(target: Target, acc: Array, a: Array | Ref, b: Ref) -> Array:
    """Returns ``acc + a @ b`` on sm_90. ``a`` may be in registers."""
    # The interpreter's own wgmma rounds differently from row to row, and needs JAX 0.12.
    if target.interpreted and (target.one_warpgroup or jax.__version_info__ < (0, 12)):
        return _dot(acc, a[...], b[...])
    return pl.run_state(lambda ref: plgpu.wgmma(ref, a, b))(plgpu.ACC.init(acc))


def _dot(acc: Array, a: Array, b: Array) -> Array:
    return acc + jnp.dot(a, b, preferred_element_type=acc.dtype)


def row_sum(target: Target, x: Array) -> Array:
    """Adds up every row in the same order, as a GPU does and XLA on a CPU does not."""
    if not target.interpreted:
        return x.sum(axis=1)
    while x.shape[1] > 1:
        x = jnp.add(*jnp.split(x, 2, axis=1))
    return x[:, 0]


def copy(target: Target, src: Ref, dst: Ref, barrier: Ref | None, cluster: str | None) -> None:
    """Starts a copy to shared memory: TMA if there is a barrier, else cp.async.

    Along a ``cluster`` axis, every thread block must start the same copy, and it is read once.
    """
    if barrier is not None:
        plgpu.copy_gmem_to_smem(src, dst, barrier, collective_axes=cluster)
    elif target.interpreted:  # It lacks cp.async.
        dst[...] = src[...]
    else:
        plgpu.copy_gmem_to_smem(src, dst, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


def wait_for_copies(target: Target, newer: int) -> None:
    """Waits for every cp.async but the last ``newer``."""
    if not target.interpreted:
        plgpu.wait_gmem_to_smem(newer)


def opaque_zero(position: Array) -> Array:
    """Returns a 0 that the compiler takes to vary with a ``position``, which is never negative.

    In an index, it keeps the addresses that follow from it inside their loop. Hoisted, each would
    hold a register throughout, and spill.
    """
    return position >> 31


def iota(shape: tuple[int, ...], axis: int, layout: Layout) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def full(shape: tuple[int, ...], value: float, layout: Layout) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def spread(x: Array, axis: int, like: Array, layout: Layout) -> Array:
    """Broadcasts a vector that lies along ``axis``; ``x[:, None]`` has no register layout."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, like.shape, (axis,)), layout)


def head_layout(heads: int, width: int) -> Layout:
    """Gives each warp whole heads, so that sums over a head need no shared memory.

    Arrays in this layout can be cut and joined at multiples of ``width`` columns.
    """
    warps = 4 if heads % 4 == 0 else 1
    lanes = min(width // 2, 32)
    vector = min(width // lanes, 8)
    return plgpu.Layout.TILED(
        plgpu.Tiling(((warps, lanes * vector), (vector,))),
        warp_dims=_over(-3, warps, 4),
        lane_dims=_over(-2, lanes, 32),
        vector_dim=-1,
    )


def vector_layout(lanes: int) -> Layout:
    """Gives each of so many lanes one element of a vector in turn, and every warp the same."""
    return plgpu.Layout.TILED(
        plgpu.Tiling(((lanes,), (1,))),
        warp_dims=(plgpu.Replicated(4),),
        lane_dims=_over(-2, lanes, 32),
        vector_dim=-1,
    )


def _over(dim: int, used: int, available: int) -> tuple[Any, ...]:
    spare = (plgpu.Replicated(available // used),) if used < available else ()
    return (*spare, dim) if used > 1 else spare
