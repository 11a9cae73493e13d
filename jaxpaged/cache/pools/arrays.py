"""Sizes, reads, writes and copies the arrays of a pool, whatever its format.

A pool is ``[layers * pages, heads, page_size, ...]``, with the pages of a bank's layers one layer
after another. A *block* is some of its pages in all layers, ``[n, layers, heads, page_size, ...]``.
"""

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpaged.cache.bank import Bank
from jaxpaged.cache.packing import Places
from jaxpaged.cache.protocols import Pool, PoolFormat
from jaxpaged.device.sharding import along, split
from pallas_kernels import Layer
from pallas_kernels.ragged import NOWHERE, layer_pages

PageIds = Annotated[Array, "n"]


@functools.cache
def pool_shapes(pool_format: PoolFormat, shape: tuple[int, ...]) -> Pool:
    """Returns the shapes and dtypes in which keys and values of ``shape`` are stored."""
    numbers = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.eval_shape(pool_format.encode, numbers, numbers)


def count_bytes(arrays: Any) -> int:
    """Returns the bytes of a pytree of arrays, or of their shapes and dtypes."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def take_pages(pool: Pool, pages: PageIds, layer: Layer | None, copies: int = 1) -> Pool:
    """Returns a layer's part of these pages, with one of a mesh's ``copies`` of each head."""
    first, count = layer_pages(layer, len(pool[0]))
    return jax.tree.map(lambda x: x[first + jnp.clip(pages, 0, count - 1)][:, ::copies], pool)


def vector_ids(bank: Bank, pool: Pool, pages: PageIds, places: Places, wanted: Array) -> Array:
    """Numbers the ``wanted`` places of a row as its device's pool does. Others get ``NOWHERE``."""
    num_pages, page_size = len(pool[0]) // len(bank.layers), pool[0].shape[2]
    page = jnp.where(wanted, pages.at[places.page].get(mode="clip"), NOWHERE)
    cell = (places.layer * num_pages + jnp.minimum(page, num_pages)) * bank.device_heads
    ids = (cell + places.head % bank.device_heads) * page_size + places.offset
    return jnp.where(page == NOWHERE, NOWHERE, ids)


def take_vectors(bank: Bank, pool: Pool, ids: Annotated[Array, "... pool_heads n"]) -> Pool:
    """Returns what each head's device stores under these ``vector_ids``, or zeros for none."""

    def on_device(x: Array, ids: Array) -> Array:
        # One index into the leading axis: for any other form XLA transposes the whole pool.
        found = x.reshape(-1, *x.shape[3:]).at[ids].get(mode="clip")
        exists = jnp.expand_dims(ids != NOWHERE, range(ids.ndim, found.ndim))
        return jnp.where(exists, found, found.dtype.type(0))

    take = split(on_device, bank.mesh, (along(1), along(ids.ndim - 2)), along(ids.ndim - 2))
    return jax.tree.map(lambda x: take(x, ids), pool)


def put_vectors(bank: Bank, pool: Pool, ids: Annotated[Array, "pool_heads n"], new: Pool) -> Pool:
    """Stores what ``take_vectors`` would give."""

    def on_device(x: Array, ids: Array, new: Array) -> Array:
        return x.reshape(-1, *x.shape[3:]).at[ids].set(new, mode="drop").reshape(x.shape)

    put = split(on_device, bank.mesh, (along(1), along(0), along(0)), along(1))
    return jax.tree.map(lambda x, own: put(x, ids, own), pool, new)


def take_block(pools: Any, num_pages: int, pages: Annotated[Array, "..."]) -> Any:
    """Returns the block of these pages, for any tree of pools of ``num_pages``."""
    return jax.tree.map(lambda x: x[_in_each_layer(x, num_pages, pages)], pools)


def write_block(pools: Any, num_pages: int, pages: PageIds, block: Any) -> Any:
    """Stores a block in these pages, up to the first id that is ``NOWHERE``."""
    # Unless reads of the pools are kept apart from the writes, XLA copies each pool whole.
    pools, block = lax.optimization_barrier((pools, block))

    def write(nth: Array, pools: Any) -> Any:
        return _put_page(pools, num_pages, pages[nth], jax.tree.map(lambda x: x[nth], block))

    return lax.fori_loop(0, (pages != NOWHERE).sum(), write, pools)


def clear_pages(pools: Any, num_pages: int, pages: PageIds) -> Any:
    """Fills these pages with zeros, up to the first id that is ``NOWHERE``."""
    zeros = jax.tree.map(lambda x: jnp.zeros((), x.dtype), pools)

    def clear(nth: Array, pools: Any) -> Any:
        return _put_page(pools, num_pages, pages[nth], zeros)

    return lax.fori_loop(0, (pages != NOWHERE).sum(), clear, pools)


def zero_pages(pool: Array, num_pages: int, pages: PageIds) -> Array:
    """Does what ``clear_pages`` does for a small array, with no loop. It skips ``NOWHERE``."""
    index = jnp.where(pages[:, None] == NOWHERE, NOWHERE, _in_each_layer(pool, num_pages, pages))
    return pool.at[index].set(0, mode="drop")


def copy_pages(pools: Any, num_pages: int, sources: PageIds, destinations: PageIds) -> Any:
    """Copies each source that is not ``NOWHERE``. It loops, since most steps have none to copy."""
    copying = sources != NOWHERE

    def copy(nth: Array, pools: Any) -> Any:
        row = (jnp.cumsum(copying) <= nth).sum()
        page = lax.optimization_barrier(take_block(pools, num_pages, sources[row]))
        return _put_page(pools, num_pages, destinations[row], page)

    return lax.fori_loop(0, copying.sum(), copy, pools)


def _put_page(pools: Any, num_pages: int, index: Array, page: Any) -> Any:
    # A view of the pool by layer would be plainer, but XLA copies a pool to reshape it for a loop.
    return jax.tree.map(
        lambda x, new: x.at[_in_each_layer(x, num_pages, index)].set(new, unique_indices=True),
        pools,
        page,
    )


def _in_each_layer(pool: Array, num_pages: int, pages: Array) -> Annotated[Array, "... layers"]:
    return jnp.clip(pages, 0, num_pages - 1)[..., None] + jnp.arange(0, len(pool), num_pages)
