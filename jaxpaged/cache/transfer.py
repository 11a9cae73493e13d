"""Moves one sequence's pages out of a cache and into another, in logical order."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpaged.cache.group import Held
from jaxpaged.cache.paged import PagedKV
from jaxpaged.cache.pages import Pool
from jaxpaged.cache.table import PageTable
from jaxpaged.sharding import replicated
from pallas_kernels.fp8 import from_pool, to_pool
from pallas_kernels.ragged import NOWHERE

BLOCK = 16  # Pages moved at once, so that one small program serves every length.


def held_by(table: PageTable, slot: Array) -> dict[str, Held]:
    return {name: group.get(slot) for name, group in table.groups.items()}


def fresh_rows(table: PageTable, length: Array) -> dict[str, Held]:
    """What exact policies hold after a fresh run to ``length``. The page ids mean nothing."""
    every = jnp.arange(-(-table.max_len // table.page_size))
    logical = jnp.where(every * table.page_size < length, every, NOWHERE)
    rows = {}
    for name, group in table.groups.items():
        if group.policy.interval is not None:
            continue
        whole = group.empty(1)._replace(pages=logical[None], logical=logical[None])
        kept, _ = group.release(whole, length[None])
        row = jax.tree.map(lambda x: x[0], kept)
        rows[name] = row._replace(
            pages=row.pages[: group.width], logical=row.logical[: group.width]
        )
    return rows


def adopt(table: PageTable, slot: Array, length: Array, rows: dict[str, Held]) -> PageTable:
    """Fills an empty slot with rows from another table, on new pages. There must be enough."""
    groups = {}
    for name, group in table.groups.items():
        allocator, pages = group.allocator.take(rows[name].size, group.width)
        row = rows[name]._replace(pages=pages)
        held = jax.tree.map(lambda x, new: x.at[slot].set(new), group.held, row)
        groups[name] = group.replace(held=held, allocator=allocator)
    return table.replace(groups=groups, lengths=table.lengths.at[slot].set(length))


def read_block(kv: PagedKV, group: str, slot: Array, first: Array) -> dict[int, Pool]:
    """Each layer's ``BLOCK`` pages from the slot's ``first`` resident one on."""
    pages = _page_ids(kv, group, slot, first)
    block = {
        i: Pool(*(pool.at[pages].get(mode="clip")[:, :: kv.spec.copies(i)] for pool in kv.pools[i]))
        for i in kv.spec.owners(group)
    }
    return replicated(jax.tree.map(from_pool, block), kv.spec.mesh)


def write_block(
    kv: PagedKV, group: str, slot: Array, first: Array, block: dict[int, Pool]
) -> PagedKV:
    pages = _page_ids(kv, group, slot, first)
    block = {i: Pool(*(x.repeat(kv.spec.copies(i), axis=1) for x in block[i])) for i in block}

    def write(nth: Array, pools: dict[int, Pool]) -> dict[int, Pool]:
        return jax.tree.map(
            lambda pool, new: lax.dynamic_update_index_in_dim(
                pool, to_pool(new[nth], pool.dtype), pages[nth], 0
            ),
            pools,
            block,
        )

    pools = lax.fori_loop(0, (pages != NOWHERE).sum(), write, {i: kv.pools[i] for i in block})
    return kv.replace(pools=kv.pools | pools)


def _page_ids(kv: PagedKV, group: str, slot: Array, first: Array) -> Array:
    pages = kv.table.groups[group].held.pages
    return pages.at[slot, first + jnp.arange(BLOCK)].get(mode="fill", fill_value=NOWHERE)
