"""Reads one sequence out of its pages, head by head.

A *slot* here counts along the sequence's resident pages. Compression leaves the first slots of some
heads vacant, so each head's tokens start at a slot of their own.
"""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxpaged.cache.retention.pages import Pool
from jaxpaged.cache.spec import GLOBAL
from jaxpaged.cache.storage import Places, Storage
from jaxpaged.cache.table.group import Group
from jaxpaged.device.sharding import along, replicated, split
from pallas_kernels.formats.fp8 import from_pool
from pallas_kernels.ragged import NOWHERE


class Resident(NamedTuple):
    """One layer's cached tokens, oldest first. Keys are normed and rotated."""

    keys: Annotated[Array, "tokens kv_heads dim"]
    values: Annotated[Array, "tokens kv_heads dim"]
    positions: Annotated[Array, "tokens | tokens kv_heads"]


class Listing(NamedTuple):
    """Each head's tokens, oldest first, then padding. A group with no packing has one pool_index."""

    pages: Annotated[Array, "pages"]
    slots: Annotated[Array, "layers kv_heads tokens"]  # NOWHERE on padding,
    positions: Annotated[Array, "layers kv_heads tokens"]  # and -1.
    rotations: Annotated[Array, "layers kv_heads tokens"]

    def of_layer(self, pool_index: Array | int, heads: int) -> "Listing":
        """Without the axis of layers."""

        def take(x: Array) -> Array:
            return jnp.broadcast_to(x[pool_index % len(x), :heads], (heads, x.shape[2]))

        return Listing(self.pages, *map(take, self[1:]))


@functools.partial(jax.jit, static_argnums=4)
def list_tokens(
    group: Group, places: Places | None, lengths: Array, sequence: Array, pages: int
) -> Listing:
    """Of a sequence that holds at most this many ``pages``."""
    row, size = group.get(sequence), pages * group.page_size
    ids, resident = row.pages[:pages], jnp.arange(pages) < row.size
    starts = jnp.where(resident, row.logical[:pages], 0) * group.page_size
    own = (starts[:, None] + jnp.arange(group.page_size)).ravel()
    end = row.size * group.page_size - -lengths[sequence] % group.page_size
    slots, by_slot = jnp.arange(size)[None, None], Places(own[None, None], own[None, None])
    if (packing := row.packing) is not None and places is not None:
        slots = slots + packing.vacant[:, :, None]

        def packed_or(stored: Array, appended: Array) -> Array:
            stored = jnp.moveaxis(stored.at[ids].get(mode="clip"), 0, 2).reshape(slots.shape)
            return jnp.where(own < packing.length, stored, appended)

        by_slot = Places(*map(packed_or, places, (own, own - packing.rope_offset)))
    filled = slots < end
    listed = (jnp.take_along_axis(x, slots, axis=2, mode="clip") for x in by_slot)
    return Listing(
        ids, jnp.where(filled, slots, NOWHERE), *(jnp.where(filled, x, -1) for x in listed)
    )


def list_group(kv: Storage, group: str, sequence: Array | int, pages: int) -> Listing:
    places = kv.places if group == GLOBAL else None
    return list_tokens(kv.table.groups[group], places, kv.table.lengths, sequence, pages)


def gather(
    pool: Pool,
    pages: Annotated[Array, "pages"],
    slots: Annotated[Array, "kv_heads tokens"],
    mesh: Mesh | None,
) -> Pool:
    """Each head's keys and values ``[kv_heads, tokens, dim]``, and zeros at ``NOWHERE``."""
    copies, page_size = pool.keys.shape[1] // len(slots), pool.keys.shape[2]

    def on_device(x: Array, pages: Array, slots: Array) -> Array:
        filled = slots != NOWHERE
        page = jnp.where(filled, pages.at[slots // page_size].get(mode="clip"), 0)
        # One index into the leading axis: for any other form XLA transposes the whole pool.
        run = page * len(slots) + jnp.arange(len(slots))[:, None]
        index = run * page_size + slots % page_size
        found = from_pool(x.reshape(-1, x.shape[3]).at[index].get(mode="clip"))
        return jnp.where(filled[..., None], found, jnp.zeros_like(found))

    take = split(on_device, mesh, (along(1), along(None), along(0)), along(0))
    return Pool(*(take(x, pages, slots.repeat(copies, axis=0))[::copies] for x in pool))


def read(kv: Storage, listing: Listing, layer: int, by_head: bool) -> Resident:
    """A layer's part of its group's ``listing``, with zeros on padding."""
    spec, owner = kv.spec, kv.spec.owner(layer)
    options = spec.layers[layer].kv_heads, spec.mesh, by_head
    return _read(kv.pools[owner], listing, spec.pool_index(layer), *options)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _read(
    pool: Pool, listing: Listing, pool_index: Array, heads: int, mesh: Mesh | None, by_head: bool
) -> Resident:
    own = listing.of_layer(pool_index, heads)
    keys, values = (x.swapaxes(0, 1) for x in gather(pool, own.pages, own.slots, mesh))
    return replicated(
        Resident(keys, values, own.positions.T if by_head else own.positions[0]), mesh
    )
