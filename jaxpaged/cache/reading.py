"""Reads one sequence out of its pages, head by head.

An *offset* counts tokens along the sequence's resident pages. Compression leaves the first offsets
of some heads vacant, so each head's tokens start at an offset of their own.
"""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.pools.arrays import take_tokens
from jaxpaged.cache.protocols import Pool, PoolFormat
from jaxpaged.cache.storage import Origins, Storage
from jaxpaged.cache.table.group import Group
from jaxpaged.device.sharding import replicated
from pallas_kernels.ragged import NOWHERE


class Resident(NamedTuple):
    """One layer's cached tokens, oldest first.

    Attributes:
        keys: ``[tokens, kv_heads, dim]``, normed and rotated.
        values: ``[tokens, kv_heads, dim]``.
        positions: Where each token stood in the sequence, and -1 where there is none. It is
            ``[tokens]``, or ``[tokens, kv_heads]`` once the sequence has been compressed.
    """

    keys: Annotated[Array, "tokens kv_heads dim"]
    values: Annotated[Array, "tokens kv_heads dim"]
    positions: Annotated[Array, "tokens | tokens kv_heads"]


class TokenIndex(NamedTuple):
    """Where each head's tokens lie, oldest first and then padding.

    In a group that cannot be compressed all heads are alike, so the first two axes have size 1.
    """

    pages: Annotated[Array, "pages"]
    offsets: Annotated[Array, "layers kv_heads tokens"]  # NOWHERE on padding.
    positions: Annotated[Array, "layers kv_heads tokens"]  # -1 on padding.
    rotations: Annotated[Array, "layers kv_heads tokens"]  # The position in each key's RoPE.

    def of_pool(self, pool_index: Array | int, heads: int) -> "TokenIndex":
        """Returns the index of one pool, whose arrays are ``[kv_heads, tokens]``."""

        def take(x: Array) -> Array:
            return jnp.broadcast_to(x[pool_index % len(x), :heads], (heads, x.shape[2]))

        return TokenIndex(self.pages, *map(take, self[1:]))


def index_tokens(kv: Storage, group: str, slot: Array | int, pages: int) -> TokenIndex:
    """Finds the tokens of a sequence that holds at most this many ``pages`` in the group."""
    origins = kv.origins if group == GLOBAL else None
    return _index_tokens(kv.table.groups[group], origins, kv.table.lengths, slot, pages)


@functools.partial(jax.jit, static_argnums=4)
def _index_tokens(
    group: Group, origins: Origins | None, lengths: Array, slot: Array, pages: int
) -> TokenIndex:
    row, size = group.get(slot), pages * group.page_size
    ids, resident = row.pages[:pages], jnp.arange(pages) < row.size
    starts = jnp.where(resident, row.logical[:pages], 0) * group.page_size
    own = (starts[:, None] + jnp.arange(group.page_size)).ravel()
    end = row.size * group.page_size - -lengths[slot] % group.page_size
    offsets, by_offset = jnp.arange(size)[None, None], Origins(own[None, None], own[None, None])
    if (packing := row.packing) is not None and origins is not None:
        offsets = offsets + packing.vacant[:, :, None]

        def packed_or(stored: Array, appended: Array) -> Array:
            stored = jnp.moveaxis(stored.at[ids].get(mode="clip"), 0, 2).reshape(offsets.shape)
            return jnp.where(own < packing.length, stored, appended)

        by_offset = Origins(*map(packed_or, origins, (own, own - packing.rope_offset)))
    filled = offsets < end
    listed = (jnp.take_along_axis(x, offsets, axis=2, mode="clip") for x in by_offset)
    return TokenIndex(
        ids, jnp.where(filled, offsets, NOWHERE), *(jnp.where(filled, x, -1) for x in listed)
    )


def read_layer(kv: Storage, index: TokenIndex, layer: int, by_head: bool) -> Resident:
    """Returns a layer's tokens from its group's ``index``, with zeros on padding."""
    spec, pool = kv.spec, kv.pools[kv.spec.owner(layer)]
    static = kv.pool_format, spec.layers[layer].kv_heads, spec.mesh, by_head
    return _read_layer(pool, index, spec.pool_index(layer), *static)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _read_layer(
    pool: Pool,
    index: TokenIndex,
    pool_index: Array,
    pool_format: PoolFormat,
    heads: int,
    mesh: Mesh | None,
    by_head: bool,
) -> Resident:
    own = index.of_pool(pool_index, heads)
    keys, values = pool_format.decode(take_tokens(pool, own.pages, own.offsets, mesh))
    positions = own.positions.T if by_head else own.positions[0]
    return replicated(Resident(keys.swapaxes(0, 1), values.swapaxes(0, 1), positions), mesh)
