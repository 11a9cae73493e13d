"""Sizes, reads, writes and copies the arrays of a pool, whatever its format."""

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxpaged.cache.protocols import Pool, PoolFormat
from jaxpaged.device.sharding import along, split
from pallas_kernels.ragged import NOWHERE


@functools.cache
def pool_shapes(pool_format: PoolFormat, shape: tuple[int, ...]) -> Pool:
    """Returns the shapes and dtypes in which keys and values of ``shape`` are stored."""
    numbers = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.eval_shape(pool_format.encode, numbers, numbers)


def count_bytes(arrays: Any) -> int:
    """Returns the bytes of a pytree of arrays, or of their shapes and dtypes."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def take_pages(pool: Pool, pages: Annotated[Array, "n"], copies: int = 1) -> Pool:
    """Returns these pages, with one of the ``copies`` that a mesh keeps of each head."""
    return jax.tree.map(lambda x: x.at[pages].get(mode="clip")[:, ::copies], pool)


def take_tokens(
    pool: Pool,
    pages: Annotated[Array, "pages"],
    offsets: Annotated[Array, "kv_heads tokens"],
    mesh: Mesh | None,
) -> Pool:
    """Returns each head's tokens at ``offsets`` along ``pages``, and zeros at ``NOWHERE``."""
    _, heads, page_size, *_ = pool[0].shape
    copies = heads // len(offsets)

    def on_device(x: Array, pages: Array, offsets: Array) -> Array:
        filled = offsets != NOWHERE
        page = jnp.where(filled, pages.at[offsets // page_size].get(mode="clip"), 0)
        # One index into the leading axis: for any other form XLA transposes the whole pool.
        run = page * len(offsets) + jnp.arange(len(offsets))[:, None]
        index = run * page_size + offsets % page_size
        found = x.reshape(-1, *x.shape[3:]).at[index].get(mode="clip")
        return jnp.where(jnp.expand_dims(filled, range(2, found.ndim)), found, found.dtype.type(0))

    take = split(on_device, mesh, (along(1), along(None), along(0)), along(0))
    return jax.tree.map(lambda x: take(x, pages, offsets.repeat(copies, axis=0))[::copies], pool)


def write_tokens(pool: Pool, pages: Annotated[Array, "n"], tokens: Pool) -> Pool:
    """Fills ``pages`` with stored tokens ``[kv_heads, n * page_size, ...]``."""

    def as_pages(old: Array, x: Array) -> Array:
        _, heads, page_size, *rest = old.shape
        return x.repeat(heads // len(x), axis=0).reshape(heads, -1, page_size, *rest).swapaxes(0, 1)

    return write_pages(pool, pages, jax.tree.map(as_pages, pool, tokens))


def write_pages(pools: Any, pages: Annotated[Array, "n"], blocks: Any) -> Any:
    """Stores each block's pages in its pool, up to the first id that is ``NOWHERE``."""
    # Unless reads of the pools are kept apart from the writes, XLA copies each pool whole.
    pools, blocks = lax.optimization_barrier((pools, blocks))

    def write(nth: Array, pools: Any) -> Any:
        return _put_page(pools, pages[nth], jax.tree.map(lambda x: x[nth], blocks))

    return lax.fori_loop(0, (pages != NOWHERE).sum(), write, pools)


def copy_pages(
    pools: Any, sources: Annotated[Array, "n"], destinations: Annotated[Array, "n"]
) -> Any:
    """Copies each source that is not ``NOWHERE``. It loops, since most steps have none to copy."""
    copying = sources != NOWHERE

    def copy(nth: Array, pools: Any) -> Any:
        row = (jnp.cumsum(copying) <= nth).sum()
        page = lax.optimization_barrier(jax.tree.map(lambda x: x[sources[row]], pools))
        return _put_page(pools, destinations[row], page)

    return lax.fori_loop(0, copying.sum(), copy, pools)


def _put_page(pools: Any, index: Array, page: Any) -> Any:
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_index_in_dim(x, new, index, 0), pools, page
    )
