"""Moves one sequence's pages out of a cache and into another, in logical order."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxpaged.cache.groups import GLOBAL, RECURRENT
from jaxpaged.cache.paged import PagedKV
from jaxpaged.cache.pools import arrays
from jaxpaged.cache.storage import PageContents, States
from jaxpaged.cache.table.group import TableRows
from jaxpaged.cache.table.page_table import PageTable
from jaxpaged.device.sharding import replicated
from pallas_kernels.ragged import NOWHERE

BLOCK = 16  # Pages moved at once, so that one small program serves every length.


def rows_of(table: PageTable, slot: Array) -> dict[str, TableRows]:
    """Returns a sequence's row in each group."""
    return {name: group.get(slot) for name, group in table.groups.items()}


def fresh_rows(table: PageTable, length: Array) -> dict[str, TableRows]:
    """Returns what each exact policy holds after a fresh run to ``length``, with made-up page ids.

    What a lossy policy holds does not follow from the length, so its row is empty.
    """
    every = jnp.arange(-(-table.max_len // table.page_size))
    logical = jnp.where(every * table.page_size < length, every, NOWHERE)[None]
    rows = {}
    if states := table.groups.get(RECURRENT):
        row, only = jax.tree.map(lambda x: x[0], states.empty(1)), logical[0, :1]
        size = (length > 0).astype(jnp.int32)
        rows[RECURRENT] = row._replace(pages=only, logical=only, size=size, floor=length)
    for name, group in table.attention_groups.items():
        row = group.empty(1)
        if group.policy.interval is None:
            row, _ = group.release(row._replace(pages=logical, logical=logical), length[None])
        row = row._replace(pages=row.pages[:, : group.width], logical=row.logical[:, : group.width])
        rows[name] = jax.tree.map(lambda x: x[0], row)
    return rows


def adopt(table: PageTable, slot: Array, length: Array, rows: dict[str, TableRows]) -> PageTable:
    """Fills an empty slot with rows from another table, on new pages. There must be enough."""
    groups = {name: group.repage(slot, rows[name])[0] for name, group in table.groups.items()}
    return table.replace(groups=groups, lengths=table.lengths.at[slot].set(length))


def adopt_earlier(table: PageTable, source: Array, slot: Array, length: Array) -> PageTable:
    """Fills an empty slot with a source's first tokens, and a new page for its state at that point.

    The source must still have those tokens' pages, and a page of state must be free.
    """
    states, row = table.groups[RECURRENT], fresh_rows(table, length)[RECURRENT]
    shared, _ = table.replace(groups=table.attention_groups).share(
        *jnp.stack([source, slot, length])[:, None]
    )
    return shared.replace(groups=shared.groups | {RECURRENT: states.repage(slot, row)[0]})


def read_states(kv: PagedKV, slot: Array) -> States:
    """Returns a sequence's recurrent state, which is zeros if it has no token."""
    page = kv.table.groups[RECURRENT].page_ids(slot, jnp.int32(0))
    return jax.tree.map(lambda pool: pool.at[page].get(mode="fill", fill_value=0), kv.states)


def write_states(kv: PagedKV, slot: Array, states: States) -> PagedKV:
    """Stores what ``read_states`` gave, in the page that a slot has adopted."""
    page = kv.table.groups[RECURRENT].page_ids(slot, jnp.int32(0))
    written = jax.tree.map(lambda pool, x: pool.at[page].set(x, mode="drop"), kv.states, states)
    return kv.replace(states=written)


def read_block(kv: PagedKV, group: str, slot: Array, first: Array) -> PageContents:
    """Returns ``BLOCK`` pages of a sequence, from its ``first`` resident one on."""
    pages, num_pages = _page_ids(kv, group, slot, first), kv.table.groups[group].num_pages
    return replicated(arrays.take_block(kv.contents(group), num_pages, pages), kv.spec.mesh)


def write_block(kv: PagedKV, group: str, slot: Array, first: Array, block: PageContents) -> PagedKV:
    """Stores what ``read_block`` gave. That of an uncompressed sequence may lack origins."""
    pages, num_pages = _page_ids(kv, group, slot, first), kv.table.groups[group].num_pages
    old = kv.contents(group)._replace(origins=block.origins and kv.origins)
    if old.biases and not block.biases:
        zeros = {
            key: jnp.zeros(pool[0].shape[:4], jnp.float32) for key, pool in block.pools.items()
        }
        block = block._replace(biases=zeros)
    kv = kv.with_contents(arrays.write_block(old, num_pages, pages, block))
    return kv.with_new_summaries(pages) if group == GLOBAL else kv


def _page_ids(kv: PagedKV, group: str, slot: Array, first: Array) -> Array:
    return kv.table.groups[group].page_ids(slot, first + jnp.arange(BLOCK))
