"""Moves one sequence's pages out of a cache and into another, in logical order."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpaged.cache.paged import PagedKV
from jaxpaged.cache.retention.pages import Pool
from jaxpaged.cache.spec import GLOBAL
from jaxpaged.cache.storage import Places, write_pages
from jaxpaged.cache.table.group import TableRows
from jaxpaged.cache.table.page_table import PageTable
from jaxpaged.device.sharding import replicated
from pallas_kernels.formats.fp8 import from_pool
from pallas_kernels.ragged import NOWHERE

BLOCK = 16  # Pages moved at once, so that one small program serves every length.


class Pages(NamedTuple):
    """Some pages of one group."""

    pools: dict[int, Pool]  # By layer.
    places: Places | None = None  # If any may be packed.


def held_by(table: PageTable, slot: Array) -> dict[str, TableRows]:
    return {name: group.get(slot) for name, group in table.groups.items()}


def fresh_rows(table: PageTable, length: Array) -> dict[str, TableRows]:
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


def adopt(table: PageTable, slot: Array, length: Array, rows: dict[str, TableRows]) -> PageTable:
    """Fills an empty slot with rows from another table, on new pages. There must be enough."""
    groups = {name: group.repage(slot, rows[name])[0] for name, group in table.groups.items()}
    return table.replace(groups=groups, lengths=table.lengths.at[slot].set(length))


def read_block(kv: PagedKV, group: str, slot: Array, first: Array) -> Pages:
    """``BLOCK`` pages from the slot's ``first`` resident one on."""
    pages = _page_ids(kv, group, slot, first)
    pools, places = jax.tree.map(lambda x: x.at[pages].get(mode="clip"), _of_group(kv, group))
    pools = {i: Pool(*(from_pool(x[:, :: kv.spec.copies(i)]) for x in pools[i])) for i in pools}
    return replicated(Pages(pools, places), kv.spec.mesh)


def write_block(kv: PagedKV, group: str, slot: Array, first: Array, block: Pages) -> PagedKV:
    pages, copies = _page_ids(kv, group, slot, first), kv.spec.copies
    copied = {i: Pool(*(x.repeat(copies(i), axis=1) for x in y)) for i, y in block.pools.items()}
    old = _of_group(kv, group)._replace(places=block.places and kv.places)
    pools, places = write_pages(old, pages, block._replace(pools=copied))
    kv = kv.replace(pools=kv.pools | pools, places=places or kv.places)
    return kv.with_new_bounds(pages) if group == GLOBAL else kv


def _of_group(kv: PagedKV, group: str) -> Pages:
    pools = {layer: kv.pools[layer] for layer in kv.spec.owners(group)}
    return Pages(pools, kv.places if group == GLOBAL else None)


def _page_ids(kv: PagedKV, group: str, slot: Array, first: Array) -> Array:
    pages = kv.table.groups[group].held.pages
    return pages.at[slot, first + jnp.arange(BLOCK)].get(mode="fill", fill_value=NOWHERE)
