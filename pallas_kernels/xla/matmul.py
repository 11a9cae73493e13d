"""The matmuls of activations with weights, and with the experts that they chose."""

import functools
import math
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.blocks import Matrix, Quantised
from pallas_kernels.xla.dequantize import dequantize

_FEW_TOKENS = 64
# Elements that are dequantized at once. For few tokens they stay in a CPU's cache.
_SLAB_FOR_FEW, _SLAB = 2**21, 2**27
_GATHERED_AT_ONCE = 2**26  # Elements of experts' matrices.
Each = Annotated[Array, "rows"]


@functools.partial(jax.jit, static_argnames="on_cpu")
def project(x: Array, matrices: tuple[Matrix, ...], on_cpu: bool) -> tuple[Array, ...]:
    return tuple(_project_one(x, matrix, on_cpu) for matrix in matrices)


def _project_one(x: Array, matrix: Matrix, on_cpu: bool) -> Array:
    if not isinstance(matrix, Quantised):
        if matrix.itemsize >= x.itemsize:
            return _matmul(x, matrix, on_cpu)
        if len(x) == 1:  # XLA fuses the upcast into a sum, but not into a matmul.
            return (matrix.astype(x.dtype) * x).sum(axis=1)[None]
    # Unless a matrix has to wait for its input, XLA dequantizes the whole model before the step.
    x, matrix = lax.optimization_barrier((x, matrix))
    at_once = _SLAB_FOR_FEW if len(x) <= _FEW_TOKENS and on_cpu else _SLAB
    parts = math.gcd(len(matrix), 2 ** (matrix.size // at_once).bit_length())
    if parts == 1:
        return _matmul(x, dequantize(matrix, x.dtype), on_cpu)
    slabs = jax.tree.map(lambda whole: whole.reshape(parts, -1, *whole.shape[1:]), matrix)
    results = lax.map(lambda slab: _matmul(x, dequantize(slab, x.dtype), on_cpu), slabs)
    return results.swapaxes(0, 1).reshape(len(x), -1)


def _matmul(x: Array, matrix: Array, on_cpu: bool) -> Array:
    # A GPU would otherwise multiply float32 with ten bits of mantissa.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None

    def dot(a: Array, b: Array) -> Array:
        return jnp.einsum("ai,bi->ab", a, b, precision=precision, preferred_element_type="float32")

    if len(x) <= _FEW_TOKENS and on_cpu:
        # XLA repacks the right operand on every call, so that should be the small one.
        return lax.optimization_barrier(dot(matrix, x)).T
    return dot(x, matrix)


@functools.partial(jax.jit, static_argnames="on_cpu")
def project_grouped(x: Array, matrices: Matrix, chosen: Array, on_cpu: bool) -> Array:
    """Deals the rows into tiles of one matrix each, with no loop on data for a GPU to wait for.

    On a CPU, ``lax.ragged_dot`` multiplies every row by every matrix, and it cannot read blocks.
    """
    tile, row, owners, height = deal(chosen, len(matrices))
    tiles = jnp.zeros((len(owners), height, x.shape[1]), x.dtype).at[tile, row].set(x, mode="drop")

    @jax.checkpoint  # or a gradient would keep a copy of a matrix for every tile
    def multiply(job: tuple[Array, Array]) -> Array:
        rows, owner = job
        return _matmul(rows, dequantize(matrices[owner], x.dtype), on_cpu)

    at_once = max(_GATHERED_AT_ONCE * len(matrices) // matrices.size, 1)
    results = lax.map(multiply, (tiles, owners), batch_size=at_once)
    return results.at[tile, row].get(mode="fill", fill_value=0)


def deal(chosen: Each, count: int) -> tuple[Each, Each, Annotated[Array, "tiles"], int]:
    """Returns each row's tile and its place there, each tile's matrix, and the tiles' height.

    The height is an even share of the rows, so padding at most doubles the work. It depends on the
    shapes alone, so a row's result does not depend on what its neighbours choose.
    """
    height = -(-len(chosen) // count)
    most_tiles = (len(chosen) + min(count, len(chosen)) * (height - 1)) // height
    is_known = (chosen >= 0) & (chosen < count)
    running = jnp.cumsum(chosen[:, None] == jnp.arange(count), axis=0, dtype=jnp.int32)
    chosen = jnp.where(is_known, chosen, 0)
    rank = jnp.take_along_axis(running, chosen[:, None], axis=1)[:, 0] - 1
    needed = -(-running[-1] // height)
    tile = jnp.where(is_known, (jnp.cumsum(needed) - needed)[chosen] + rank // height, most_tiles)
    # An empty tile takes a matrix that is read anyway.
    owners = jnp.full(most_tiles, chosen.max()).at[tile].set(chosen, mode="drop")
    return tile, rank % height, owners, height
