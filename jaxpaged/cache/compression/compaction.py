"""Moves the tokens that a sequence keeps into pages of its own, and frees the rest.

Keys are stored rotated, so attention does not care where they stand. ``packing.py`` says where they
go. A new page may be one of the old ones, and takes tokens from any layer of a bank, so all that a
bank keeps is read before any of it is written.
"""

import functools
from typing import Annotated, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpaged import validate
from jaxpaged.cache.bank import Bank
from jaxpaged.cache.compression.observation import Observation
from jaxpaged.cache.compression.rotation import frequencies_of, turn
from jaxpaged.cache.compression.scoring import Scored
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.packing import Arrangement, arrange, locate, runs_in
from jaxpaged.cache.pools import arrays
from jaxpaged.cache.protocols import ByToken, Pool, PoolFormat
from jaxpaged.cache.reading import TokenIndex
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.storage import Origins, Storage
from jaxpaged.cache.table.group import Group, Packing
from jaxpaged.cache.table.page_table import PageTable
from jaxpaged.device.sharding import replicated
from pallas_kernels.ragged import NOWHERE

KV = TypeVar("KV", bound=Storage)
ByPlace = Annotated[Array, "pages layers pool_heads page_size"]  # Over a sequence's new pages.

_BLOCK = 16  # Pages moved at once, so that one program serves any number of kept tokens.


class Layout(NamedTuple):
    """Where a sequence's kept tokens go."""

    source: TokenIndex
    new_ranks: ByToken  # For each old rank, or NOWHERE if the token is dropped.
    counts: Annotated[Array, "layers kv_heads"]
    arrangement: Arrangement  # Its `pages` are 0 if the sequence keeps all, and stays as it is.


@functools.partial(jax.jit, static_argnums=4)
def lay_out(table: PageTable, slot: Array, scored: Scored, kept: ByToken, spec: KVSpec) -> Layout:
    counts = kept.sum(axis=2, dtype=jnp.int32)
    new = arrange(spec, counts, table.lengths[slot], table.page_size)
    drops_any = ((scored.positions >= 0) & ~kept).any()
    return Layout(
        source=scored.tokens,
        new_ranks=jnp.where(kept, jnp.cumsum(kept, axis=2, dtype=jnp.int32) - 1, NOWHERE),
        counts=counts,
        arrangement=new._replace(pages=new.pages * drops_any),
    )


def compact(
    kv: KV, slot: Array | int, layout: Layout, seen: Observation | None, rerotate: bool
) -> tuple[KV, Observation | None]:
    """Moves the kept tokens, and returns the cache and the observation that follows them.

    The pool must have room, counting the pages that the sequence alone holds.
    """
    spec, num_pages = kv.spec, kv.global_group.num_pages
    group, origins, pages, turns, shift = _repage(
        kv.global_group, kv.origins, kv.table.lengths, slot, layout, spec, rerotate
    )
    if validate.is_traced(pages):  # Then a shape cannot follow the data.
        size, firsts = len(pages), range(1)
    else:  # At least one block, so that a first call compiles all that any other needs.
        size, firsts = _BLOCK, range(0, max(int(layout.arrangement.pages), 1), _BLOCK)

    def move(pool: Pool, moves: _Moves, bank: Bank) -> Pool:
        blocks = [_read(pool, moves, first, size, bank, kv.pool_format) for first in firsts]
        for first in reversed(firsts):
            pool = _write(pool, pages, first, blocks.pop(), num_pages)
        return pool

    pools, biases = dict(kv.pools), dict(kv.biases)
    for bank in spec.banks(GLOBAL):
        moves = _plan_moves(pools[bank.key], layout, turns, bank, spec)
        pools[bank.key] = move(pools[bank.key], moves, bank)
        if biases:
            [biases[bank.key]] = move((biases[bank.key],), _Moves(moves.sources), bank)
    kv = kv.with_global_group(group).replace(origins=origins, pools=pools, biases=biases)
    return kv, seen and _move_observation(seen, layout, shift, spec)


def _by_place(bank: Bank, layout: Layout, page_size: int, values: Array, empty: int) -> ByPlace:
    """Puts each kept token's value in its new place. ``values`` are the bank's, by old rank."""
    new, ranks = layout.arrangement, bank.select(layout.new_ranks, axis=0)
    is_kept = ranks != NOWHERE
    places = locate(bank, runs_in(bank, new.packed, new.vacant), ranks * is_kept, page_size)
    places = places._replace(page=jnp.where(is_kept, places.page, NOWHERE))
    shape = _most_pages(layout, page_size), len(bank.layers), bank.pool_heads, page_size
    return jnp.full(shape, empty, jnp.int32).at[places].set(values, mode="drop")


def _most_pages(layout: Layout, page_size: int) -> int:
    """Returns room for all the tokens wherever they begin in a page, in whole blocks."""
    return (layout.new_ranks.shape[2] // page_size // _BLOCK + 1) * _BLOCK


@functools.partial(jax.jit, static_argnums=(5, 6), donate_argnums=(0, 1))
def _repage(
    group: Group,
    origins: Origins,
    lengths: Array,
    slot: Array,
    layout: Layout,
    spec: KVSpec,
    rerotate: bool,
) -> tuple[Group, Origins, Array, ByToken | None, Array | None]:
    """Gives the sequence its new pages. Also returns how far each key and the next RoPE move."""
    page_size, length, old = group.page_size, lengths.at[slot].get(mode="clip"), group.get(slot)
    new, (_, positions, rotations) = layout.arrangement, layout.source
    assert old.packing is not None, "only a cache with origins is compressed"
    lag, turns, shift = old.packing.rope_offset, None, None
    if rerotate:  # Each head's last token comes just before the next one.
        most, ranks = (
            layout.counts.max(),
            jnp.where(layout.new_ranks == NOWHERE, 0, layout.new_ranks),
        )
        turns = (most - layout.counts)[..., None] + ranks - rotations
        lag, rotations = length - most, rotations + turns
        shift = jnp.where(new.pages > 0, old.packing.rope_offset - lag, 0)

    nth = jnp.arange(group.width)
    row = old._replace(
        logical=jnp.where(nth < new.pages, -(-length // page_size) - new.pages + nth, NOWHERE),
        size=new.pages,
        floor=length,
        packing=Packing(length=length, packed=new.packed, vacant=new.vacant, rope_offset=lag),
    )
    group, pages = group.repage(jnp.where(new.pages > 0, slot, NOWHERE), row)
    pages = pages.at[jnp.arange(_most_pages(layout, page_size))].get(
        mode="fill", fill_value=NOWHERE
    )
    block = (_by_place(spec.origins_bank, layout, page_size, x, -1) for x in (positions, rotations))
    origins, turns = lax.optimization_barrier((origins, turns))  # Or XLA copies them to read later.
    origins = arrays.write_block(origins, group.num_pages, pages, Origins(*block))
    return group, origins, pages, turns, shift


class _Moves(NamedTuple):
    """For each new place in one bank, the token that goes there."""

    sources: ByPlace  # Its `vector_ids`.
    turns: ByPlace | None = None  # By how many positions its key rotates,
    layers: ByPlace | None = None  # and under which of the layers' `frequencies`.
    frequencies: Annotated[Array, "layers dim//2"] | None = None


@functools.partial(jax.jit, static_argnums=(3, 4))
def _plan_moves(
    pool: Pool, layout: Layout, turns: ByToken | None, bank: Bank, spec: KVSpec
) -> _Moves:
    by_place = functools.partial(_by_place, bank, layout, pool[0].shape[2])
    ranks = jnp.arange(layout.new_ranks.shape[2])
    moves = _Moves(by_place(layout.source.heads.vectors(bank, pool, ranks), NOWHERE))
    if turns is not None:
        layers = [spec.layers[i] for i in bank.layers]
        moves = moves._replace(
            turns=by_place(bank.select(turns, axis=0), 0),
            layers=by_place(jnp.arange(len(layers))[:, None, None], 0),
            frequencies=jnp.asarray(np.stack([frequencies_of(x.rope, x.head_dim) for x in layers])),
        )
    return replicated(moves, bank.mesh)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _read(
    pool: Pool, moves: _Moves, first: Array, size: int, bank: Bank, pool_format: PoolFormat
) -> Pool:
    """Returns a block of new pages. Bits move as they are, but for those of a key that turns."""
    sources, turns, layers = jax.tree.map(
        lambda x: lax.dynamic_slice_in_dim(x, first, size), moves[:3]
    )
    block = arrays.take_vectors(bank, pool, sources)
    if moves.frequencies is None:
        return block
    keys = pool_format.decode(block).keys.astype(jnp.float32)
    turned = pool_format.with_keys(block, turn(keys, turns, moves.frequencies[layers]))

    def where_turned(new: Array, old: Array) -> Array:
        return jnp.where(jnp.expand_dims(turns != 0, range(turns.ndim, old.ndim)), new, old)

    return jax.tree.map(where_turned, turned, block)


@functools.partial(jax.jit, static_argnums=4, donate_argnums=0)
def _write(pool: Pool, pages: Array, first: Array, block: Pool, num_pages: int) -> Pool:
    own = lax.dynamic_slice_in_dim(pages, first, len(block[0]))
    return arrays.write_block(pool, num_pages, own, block)


def _move_observation(
    seen: Observation, layout: Layout, shift: Array | None, spec: KVSpec
) -> Observation:
    """Moves the totals and notes with their tokens, and rotates the queries as the keys are."""
    move = functools.partial(_move_by_rank, layout=layout, spec=spec)
    return seen._replace(
        queries=seen.queries if shift is None else _turn_queries(seen.queries, shift, spec),
        totals=seen.totals and move(seen.totals),
        records={
            key: x._replace(notes=x.notes and move(x.notes)) for key, x in seen.records.items()
        },
    )


@functools.partial(jax.jit, static_argnames="spec")
def _move_by_rank(by_layer: dict[int, Array], layout: Layout, spec: KVSpec) -> dict[int, Array]:
    moved = {}
    for layer, old in by_layer.items():
        ranks = layout.new_ranks[spec.pool_index(layer), : len(old)]
        place = jnp.arange(len(old))[:, None], ranks
        moved[layer] = jnp.zeros_like(old).at[place].set(old[:, : ranks.shape[1]], mode="drop")
    return moved


@functools.partial(jax.jit, static_argnums=2)
def _turn_queries(queries: dict[int, Array], shift: Array, spec: KVSpec) -> dict[int, Array]:
    return {
        i: turn(x, shift, frequencies_of(spec.layers[i].rope, x.shape[-1]))
        for i, x in queries.items()
    }
