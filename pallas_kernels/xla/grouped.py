"""The product of each row with one matrix of many, as a mixture of experts needs it.

On a CPU, ``lax.ragged_dot`` multiplies every row by every matrix, and it cannot read blocks. So
the rows are dealt into tiles of one matrix each, and those matrices are gathered for one batched
product. Nothing here loops on data, so a GPU's host never waits.
"""

import functools
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.blocks import Matrix
from pallas_kernels.xla.dequantize import dequantize
from pallas_kernels.xla.matmul import times

_GATHERED_AT_ONCE = 2**26  # Elements of matrices.
Each = Annotated[Array, "rows"]


@functools.partial(jax.jit, static_argnames="on_cpu")
def project_grouped(x: Array, matrices: Matrix, chosen: Array, on_cpu: bool) -> Array:
    """See ``pallas_kernels.api.project_grouped``."""
    tile, row, owners, height = deal(chosen, len(matrices))
    tiles = jnp.zeros((len(owners), height, x.shape[1]), x.dtype).at[tile, row].set(x, mode="drop")

    @jax.checkpoint  # or a gradient would keep a copy of a matrix for every tile
    def multiply(job: tuple[Array, Array]) -> Array:
        rows, owner = job
        return times(rows, dequantize(matrices[owner], x.dtype), on_cpu)

    at_once = max(_GATHERED_AT_ONCE * len(matrices) // matrices.size, 1)
    products = lax.map(multiply, (tiles, owners), batch_size=at_once)
    return products.at[tile, row].get(mode="fill", fill_value=0)


def deal(chosen: Each, count: int) -> tuple[Each, Each, Annotated[Array, "tiles"], int]:
    """Each row's tile and its place there, each tile's matrix, and the tiles' height.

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
