"""Writes a past into the pages of a sequence."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpaged.cache.bank import Bank
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.past.paged import BLOCK, PagedPast, block_of
from jaxpaged.cache.pools import arrays
from jaxpaged.cache.reading import Heads, heads_of
from jaxpaged.cache.storage import Origins, Storage

KV = TypeVar("KV", bound=Storage)

_SUMMARISED = 64  # Pages at once.


def write_past(kv: KV, slot: int, past: PagedPast) -> KV:
    """Fills the pages of a slot that has adopted the past's rows. It donates the cache's arrays."""
    spec, pools, biases, origins = kv.spec, dict(kv.pools), dict(kv.biases), kv.origins
    for name, group in kv.table.attention_groups.items():
        heads = _heads_of(group, spec.heads_shape(name), kv.table.lengths, slot)
        for bank in spec.banks(name):
            # Attention weighs vacant offsets by 0, which would not cancel a stale NaN.
            own = _clear((pools[bank.key], biases.get(bank.key)), group.num_pages, heads.pages)
            for nth, layer in enumerate(bank.layers):
                stored, bias, *_ = past.layers[layer]
                # A backend may hold the same bytes under another dtype.
                stored = jax.tree.map(lambda x, like: x.view(like.dtype), stored, own[0])
                own = _write_layer(own, heads, bank, nth, (stored, bias if biases else None))
            pools[bank.key] = own[0]
            biases |= {bank.key: own[1]} if biases else {}
        for nth, layer in enumerate(spec.owners(name) if name == GLOBAL and past.is_packed else ()):
            lacking = (0, 0), (0, spec.compressed_shape[1] - spec.layers[layer].kv_heads)
            new: Any = (np.pad(x, lacking) for x in past.layers[layer][2:])
            [origins] = _write_layer((origins,), heads, spec.origins_bank, nth, (Origins(*new),))
    kv = kv.replace(pools=pools, biases=biases, origins=origins)
    for first in range(0, int(past.rows[GLOBAL].size) if kv.summaries else 0, _SUMMARISED):
        kv = _summarise(kv, slot, first)
    return kv


_heads_of = jax.jit(heads_of, static_argnums=1)
_clear = jax.jit(arrays.clear_pages, static_argnums=1, donate_argnums=0)


def _write_layer(pools: Any, heads: Heads, bank: Bank, nth: int, by_rank: Any) -> Any:
    for first in range(0, len(by_rank[0][0]), BLOCK):
        block = jax.tree.map(functools.partial(block_of, first=first), by_rank)
        pools = _write_block(pools, heads, bank, nth, first, block)
    return pools


@functools.partial(jax.jit, static_argnums=2, donate_argnums=0)
def _write_block(pools: Any, heads: Heads, bank: Bank, nth: Array, first: Array, block: Any) -> Any:
    ids = heads.vectors(bank, pools[0], first + jnp.arange(BLOCK), nth)
    by_head = jax.tree.map(lambda x: x.swapaxes(0, 1).repeat(bank.copies, axis=0), block)
    return arrays.put_vectors(bank, pools, ids, by_head)


@functools.partial(jax.jit, donate_argnums=0)
def _summarise(kv: KV, slot: Array, first: Array) -> KV:
    return kv.with_new_summaries(kv.global_group.page_ids(slot, first + jnp.arange(_SUMMARISED)))
