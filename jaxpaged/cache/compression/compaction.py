"""Packs the tokens that a sequence keeps into pages of its own, and frees the rest.

Keys are stored rotated, so attention does not care where they stand. Each head's kept tokens go
to the slots just before the sequence's length, which leaves its last page as full as it was, and
appending unchanged. A head that keeps fewer than another has vacant slots at the front.

These functions donate the cache's arrays, which has no effect inside a ``jit``. Outside one, each
layer runs the same small program, and only one layer's tokens are ever in flight.
"""

import functools
from typing import Annotated, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxpaged.cache.compression.observation import Observation
from jaxpaged.cache.compression.selection import ByToken
from jaxpaged.cache.reading import Listing, gather
from jaxpaged.cache.retention.pages import Pool
from jaxpaged.cache.spec import GLOBAL, KVSpec, LayerSpec, Rope
from jaxpaged.cache.storage import Places, Storage, as_pages, write_pages
from jaxpaged.cache.table.group import Group, Packing
from pallas_kernels.formats.fp8 import from_pool
from pallas_kernels.ragged import NOWHERE

KV = TypeVar("KV", bound=Storage)


class Layout(NamedTuple):
    """What each slot of a sequence's new pages takes."""

    source: Listing  # Its old pages, and for each new slot the old one.
    vacant: Annotated[Array, "layers kv_heads"]
    most_kept: Annotated[Array, ""]
    pages: Annotated[Array, ""]  # How many it needs, or 0 if it keeps all and stays as it is.


@functools.partial(jax.jit, static_argnums=(4, 5))
def lay_out(
    listing: Listing, kept: ByToken, lengths: Array, sequence: Array, page_size: int, spec: KVSpec
) -> Layout:
    counts, unfilled = kept.sum(axis=2, dtype=jnp.int32), -lengths[sequence] % page_size
    pages = -(-(counts.max() + unfilled) // page_size)
    vacant = pages * page_size - unfilled - counts
    slots = jnp.where(kept, vacant[..., None] + jnp.cumsum(kept, axis=2) - 1, NOWHERE)

    def move(x: Array, empty: int) -> Array:
        return jnp.put_along_axis(jnp.full_like(x, empty), slots, x, 2, inplace=False, mode="drop")

    heads = jnp.array([spec.layers[i].kv_heads for i in spec.owners(GLOBAL)])
    exists = (jnp.arange(kept.shape[1]) < heads[:, None])[..., None]
    drops_any = (exists & (listing.positions >= 0) & ~kept).any()
    source = Listing(listing.pages, *map(move, listing[1:], (NOWHERE, -1, -1)))
    return Layout(source, vacant, counts.max(), jnp.where(drops_any, pages, 0))


def compact(
    kv: KV,
    sequence: Array | int,
    layout: Layout,
    seen: Observation | None,
    rerotate: bool,
    most_pages: int,
) -> tuple[KV, Observation | None]:
    """The pool must have room, counting the pages that the sequence alone holds."""
    spec = kv.spec
    group, places, moves, shift = _repage(
        kv.global_group, kv.places, kv.table.lengths, sequence, layout, rerotate, most_pages
    )
    pools = {
        layer: _move(kv.pools[layer], moves, pool_index, spec.layers[layer], spec.mesh)
        for pool_index, layer in enumerate(spec.owners(GLOBAL))
    }
    kv = kv.with_global_group(group).replace(places=places, pools=kv.pools | pools)
    return kv, seen and _follow(seen, layout, shift, spec)


class _Moves(NamedTuple):
    old_pages: Array
    new_pages: Array
    slots: ByToken  # For each new slot, the old one,
    turns: ByToken | None  # and by how many positions to rotate its key.


@functools.partial(jax.jit, static_argnums=(5, 6), donate_argnums=(0, 1))
def _repage(
    group: Group,
    places: Places,
    lengths: Array,
    sequence: Array,
    layout: Layout,
    rerotate: bool,
    most_pages: int,
) -> tuple[Group, Places, _Moves, Array | None]:
    """Also returns how far the position of the next token's RoPE moves, if it can."""
    page_size, length, old = group.page_size, lengths[sequence], group.get(sequence)
    slots, positions, rotations = (x[..., : most_pages * page_size] for x in layout.source[1:])
    origin = -(-length // page_size) - layout.pages
    assert old.packing is not None, "only a cache with places is compressed"
    offset, turns = old.packing.rope_offset, None
    if rerotate:
        offset = length - layout.most_kept
        turns = origin * page_size + jnp.arange(slots.shape[2]) - offset - rotations
        rotations = rotations + turns

    nth = jnp.arange(group.width)
    row = old._replace(
        logical=jnp.where(nth < layout.pages, origin + nth, NOWHERE),
        size=layout.pages,
        floor=length,
        packing=Packing(length, layout.vacant, offset),
    )
    group, pages = group.repage(jnp.where(layout.pages > 0, sequence, NOWHERE), row)
    pages = pages[:most_pages]
    blocks = (
        jnp.moveaxis(x.reshape(*x.shape[:2], -1, page_size), 2, 0) for x in (positions, rotations)
    )
    places = write_pages(places, pages, Places(*blocks))
    shift = jnp.where(layout.pages > 0, old.packing.rope_offset - offset, 0) if rerotate else None
    return group, places, _Moves(layout.source.pages, pages, slots, turns), shift


@functools.partial(jax.jit, static_argnums=(3, 4), donate_argnums=0)
def _move(
    pool: Pool, moves: _Moves, pool_index: Array, layer: LayerSpec, mesh: Mesh | None
) -> Pool:
    heads, page_size = layer.kv_heads, pool.keys.shape[2]
    keys, values = gather(pool, moves.old_pages, moves.slots[pool_index, :heads], mesh)
    if moves.turns is not None:
        keys = _turn(keys, moves.turns[pool_index, :heads], layer.rope)
    copies = pool.keys.shape[1] // heads
    blocks = (as_pages(x.repeat(copies, axis=0), page_size) for x in (keys, values))
    return write_pages(pool, moves.new_pages, Pool(*blocks))


@functools.partial(jax.jit, static_argnums=3)
def _follow(seen: Observation, layout: Layout, shift: Array | None, spec: KVSpec) -> Observation:
    """Totals move with their tokens, and queries turn as the newest keys do."""
    totals = {}
    for layer, old in seen.totals.items():
        slots = layout.source.slots[spec.pool_index(layer), : len(old)]
        new = jnp.take_along_axis(old, slots, 1, "fill", 0)
        new = jnp.pad(new, ((0, 0), (0, old.shape[1] - new.shape[1])))
        totals[layer] = jnp.where(layout.pages > 0, new, old)
    if shift is not None:
        turned = {i: _turn(x, shift, spec.layers[i].rope) for i, x in seen.queries.items()}
        seen = seen._replace(queries=turned)
    return seen._replace(totals=totals)


def _turn(x: Array, positions: Array, rope: Rope | None) -> Array:
    """Rotates vectors further. They have their ``magnitude`` already."""
    frequencies = rope.frequencies if rope else ()
    still = (0.0,) * (x.shape[-1] // 2 - len(frequencies))
    angles = positions[..., None] * jnp.array(frequencies + still, jnp.float32)
    a, b = jnp.split(from_pool(x).astype(jnp.float32), 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
