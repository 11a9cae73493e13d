"""Packs the tokens that a sequence keeps into pages of its own, and frees the rest.

Keys are stored rotated, so attention does not care where they stand. Each head's kept tokens go
just before the sequence's length, which leaves its last page as full as it was, and appending
unchanged. A head that keeps fewer than another has vacant offsets at the front.
"""

import functools
from typing import Annotated, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxpaged.cache.compression.observation import Observation
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.pools.arrays import take_tokens, write_pages, write_tokens
from jaxpaged.cache.protocols import ByToken, Pool, PoolFormat
from jaxpaged.cache.reading import TokenIndex
from jaxpaged.cache.spec import KVSpec, LayerSpec, Rope
from jaxpaged.cache.storage import Origins, Storage
from jaxpaged.cache.table.group import Group, Packing
from jaxpaged.cache.table.page_table import PageTable
from pallas_kernels.ragged import NOWHERE

KV = TypeVar("KV", bound=Storage)


class Layout(NamedTuple):
    """Where a sequence's kept tokens go in its new pages."""

    source: TokenIndex  # Its old pages, and for each new offset the old one.
    vacant: Annotated[Array, "layers kv_heads"]
    most_kept: Annotated[Array, ""]
    keeps_too_many: Annotated[Array, ""]
    pages: Annotated[Array, ""]  # How many it needs, or 0 if it keeps all and stays as it is.


@jax.jit
def lay_out(
    table: PageTable, slot: Array, index: TokenIndex, filled: ByToken, kept: ByToken, limit: int
) -> Layout:
    """Gives each ``kept`` token its new offset. No head should keep more than ``limit``."""
    counts, page_size = kept.sum(axis=2, dtype=jnp.int32), table.page_size
    unfilled = -table.lengths[slot] % page_size
    pages = jnp.maximum(-(-(counts.max() + unfilled) // page_size), 1)
    vacant = pages * page_size - unfilled - counts
    offsets = jnp.where(kept, vacant[..., None] + jnp.cumsum(kept, axis=2) - 1, NOWHERE)

    def move(x: Array, empty: int) -> Array:
        blank = jnp.full_like(x, empty)
        return jnp.put_along_axis(blank, offsets, x, axis=2, inplace=False, mode="drop")

    return Layout(
        source=TokenIndex(index.pages, *map(move, index[1:], (NOWHERE, -1, -1))),
        vacant=vacant,
        most_kept=counts.max(),
        keeps_too_many=counts.max() > limit,
        pages=jnp.where((filled & ~kept).any(), pages, 0),
    )


def compact(
    kv: KV,
    slot: Array | int,
    layout: Layout,
    seen: Observation | None,
    rerotate: bool,
    most_pages: int,
) -> tuple[KV, Observation | None]:
    """Moves the kept tokens, and returns the cache and the observation that follows them.

    The pool must have room, counting the pages that the sequence alone holds.
    """
    spec = kv.spec
    group, origins, moves, shift = _repage(
        kv.global_group, kv.origins, kv.table.lengths, slot, layout, rerotate, most_pages
    )
    pools = {
        i: _move(kv.pools[i], moves, pool_index, kv.pool_format, spec.layers[i], spec.mesh)
        for pool_index, i in enumerate(spec.owners(GLOBAL))
    }
    kv = kv.with_global_group(group).replace(origins=origins, pools=kv.pools | pools)
    return kv, seen and _move_observation(seen, layout, shift, spec)


class _Moves(NamedTuple):
    old_pages: Array
    new_pages: Array
    offsets: ByToken  # For each new offset, the old one.
    turns: ByToken | None  # By how many positions to rotate each key.


@functools.partial(jax.jit, static_argnums=(5, 6), donate_argnums=(0, 1))
def _repage(
    group: Group,
    origins: Origins,
    lengths: Array,
    slot: Array,
    layout: Layout,
    rerotate: bool,
    most_pages: int,
) -> tuple[Group, Origins, _Moves, Array | None]:
    """Gives the sequence its new pages. Also returns how far the next token's RoPE moves."""
    page_size, length, old = group.page_size, lengths.at[slot].get(mode="clip"), group.get(slot)
    offsets, positions, rotations = (x[..., : most_pages * page_size] for x in layout.source[1:])
    first_page = -(-length // page_size) - layout.pages
    assert old.packing is not None, "only a cache with origins is compressed"
    lag, turns = old.packing.rope_offset, None
    if rerotate:
        lag = length - layout.most_kept
        turns = first_page * page_size + jnp.arange(offsets.shape[2]) - lag - rotations
        rotations = rotations + turns

    nth = jnp.arange(group.width)
    row = old._replace(
        logical=jnp.where(nth < layout.pages, first_page + nth, NOWHERE),
        size=layout.pages,
        floor=length,
        packing=Packing(length=length, vacant=layout.vacant, rope_offset=lag),
    )
    group, pages = group.repage(jnp.where(layout.pages > 0, slot, NOWHERE), row)
    pages = pages[:most_pages]
    blocks = (
        jnp.moveaxis(x.reshape(*x.shape[:2], -1, page_size), 2, 0) for x in (positions, rotations)
    )
    origins = write_pages(origins, pages, Origins(*blocks))
    shift = jnp.where(layout.pages > 0, old.packing.rope_offset - lag, 0) if rerotate else None
    moves = _Moves(old_pages=layout.source.pages, new_pages=pages, offsets=offsets, turns=turns)
    return group, origins, moves, shift


@functools.partial(jax.jit, static_argnums=(3, 4, 5), donate_argnums=0)
def _move(
    pool: Pool,
    moves: _Moves,
    pool_index: Array,
    pool_format: PoolFormat,
    layer: LayerSpec,
    mesh: Mesh | None,
) -> Pool:
    """Moves one layer's tokens as they are stored, so only a rotation rounds them again."""
    tokens = take_tokens(pool, moves.old_pages, moves.offsets[pool_index, : layer.kv_heads], mesh)
    if moves.turns is not None:
        keys, values = (x.astype(jnp.float32) for x in pool_format.decode(tokens))
        keys = _rotate(keys, moves.turns[pool_index, : layer.kv_heads], layer.rope)
        tokens = pool_format.encode(keys, values)
    return write_tokens(pool, moves.new_pages, tokens)


@functools.partial(jax.jit, static_argnums=3)
def _move_observation(
    seen: Observation, layout: Layout, shift: Array | None, spec: KVSpec
) -> Observation:
    """Moves the totals with their tokens, and rotates the queries as the newest keys are."""
    totals = {}
    for layer, old in seen.totals.items():
        offsets = layout.source.offsets[spec.pool_index(layer), : len(old)]
        new = jnp.take_along_axis(old, offsets, 1, "fill", 0)
        new = jnp.pad(new, ((0, 0), (0, old.shape[1] - new.shape[1])))
        totals[layer] = jnp.where(layout.pages > 0, new, old)
    if shift is not None:
        rotated = {i: _rotate(x, shift, spec.layers[i].rope) for i, x in seen.queries.items()}
        seen = seen._replace(queries=rotated)
    return seen._replace(totals=totals)


def _rotate(x: Array, positions: Array, rope: Rope | None) -> Array:
    """Rotates float32 vectors by more positions. They have the RoPE's ``magnitude`` already."""
    frequencies = rope.frequencies if rope else ()
    still = (0.0,) * (x.shape[-1] // 2 - len(frequencies))
    angles = positions[..., None] * jnp.array(frequencies + still, jnp.float32)
    a, b = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
