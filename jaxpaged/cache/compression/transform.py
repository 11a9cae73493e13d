"""Replaces a sequence's keys and values by a function of them, on pages of its own.

As in compaction.py, the cache's arrays are donated, and each layer runs the same small program.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxpaged.cache.reading import Listing
from jaxpaged.cache.retention.pages import Pool
from jaxpaged.cache.spec import GLOBAL
from jaxpaged.cache.storage import Places, Storage, as_pages, write_pages
from jaxpaged.cache.table.group import Group
from pallas_kernels.ragged import NOWHERE

KV = TypeVar("KV", bound=Storage)
ByHead = Annotated[Array, "tokens kv_heads dim"]
Transform = Callable[[int, ByHead, ByHead], tuple[ByHead, ByHead]]


def check_transform(function: Any) -> None:
    if not callable(function):
        raise TypeError(
            f"transform takes a function(layer, keys, values), not {type(function).__name__}"
        )


def call_transform(function: Transform, layer: int, keys: ByHead, values: ByHead) -> Pool:
    new: Any = function(layer, keys.astype(jnp.float32), values.astype(jnp.float32))
    shapes = jax.tree.map(jnp.shape, new)
    if not isinstance(new, tuple | list) or tuple(shapes) != (keys.shape,) * 2:
        raise ValueError(
            f"a transform must return keys and values of the shape that it was given, "
            f"{keys.shape}: got {shapes} for layer {layer}"
        )
    return Pool(*(jnp.asarray(x, jnp.float32) for x in new))


def rewrite(
    kv: KV, sequence: Array | int, listings: dict[str, Listing], new: Callable[[int], Pool]
) -> KV:
    """Stores ``new(layer)``, which is in the listing's order. A ``NOWHERE`` sequence is skipped.

    Each pool must have room, counting the pages that the sequence alone holds.
    """
    groups, pools, places = {}, {}, kv.places
    for name, listing in listings.items():
        groups[name], pages = _repage(kv.table.groups[name], kv.table.lengths, sequence, listing)
        for pool_index, layer in enumerate(kv.spec.owners(name)):
            pools[layer] = _write(kv.pools[layer], pages, listing, pool_index, new(layer))
        if name == GLOBAL:
            places, global_pages = places and _carry(places, listing.pages, pages), pages
    kv = kv.replace(table=kv.table.replace(groups=groups), pools=pools, places=places)
    return _with_new_bounds(kv, global_pages) if kv.bounds else kv


_with_new_bounds = jax.jit(Storage.with_new_bounds, donate_argnums=0)


@functools.partial(jax.jit, donate_argnums=0)
def _repage(group: Group, lengths: Array, sequence: Array, listing: Listing) -> tuple[Group, Array]:
    row = group.get(sequence)._replace(floor=lengths.at[sequence].get(mode="clip"))
    group, pages = group.repage(sequence, row)
    return group, pages[: len(listing.pages)]


@functools.partial(jax.jit, donate_argnums=0)
def _write(pool: Pool, pages: Array, listing: Listing, pool_index: Array, new: Pool) -> Pool:
    heads, page_size = new.keys.shape[1], pool.keys.shape[2]
    slots = listing.of_layer(pool_index, heads).slots
    nth = jnp.arange(slots.shape[1]) - slots[:, :1]  # Each slot's token, after the vacant ones.
    filled = (nth >= 0) & (nth < (slots != NOWHERE).sum(axis=1, keepdims=True))

    def block(x: Array) -> Array:
        x = jnp.take_along_axis(x.swapaxes(0, 1), nth[..., None], axis=1, mode="clip")
        x = jnp.where(filled[..., None], x, 0).repeat(pool.keys.shape[1] // heads, axis=0)
        return as_pages(x, page_size)

    return write_pages(pool, pages, Pool(*map(block, new)))


@functools.partial(jax.jit, donate_argnums=0)
def _carry(places: Places, old_pages: Array, new_pages: Array) -> Places:
    blocks = Places(*(x.at[old_pages].get(mode="clip") for x in places))
    return write_pages(places, new_pages, blocks)
