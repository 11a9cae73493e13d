"""Sums the attention that each token gets, without ever holding a square matrix of weights."""

import functools
from typing import Annotated

import jax.numpy as jnp
from jax import Array, lax

from jaxpaged.cache.compression.passing import AttentionRecord, NewTokens
from jaxpaged.cache.reading import global_heads, take_tokens
from jaxpaged.cache.storage import Storage

_QUERY_BLOCK, _KEY_BLOCK = 128, 256  # Weights are only ever held for this many pairs.

Totals = dict[int, Annotated[Array, "kv_heads ranks"]]


def rank_room(kv: Storage) -> int:
    """Returns the length of an array with a number for each token of any head."""
    return -(-kv.global_group.width * kv.table.page_size // _key_block(kv)) * _key_block(kv)


def add_attention(kv: Storage, totals: Totals, new: NewTokens) -> Totals:
    """Adds the new queries' weights to the totals, a block of keys at a time."""
    heads, queries, keys = (
        global_heads(kv, new.slot),
        min(new.at_once, _QUERY_BLOCK),
        _key_block(kv),
    )
    first_ranks = heads.counts - new.count

    def add_block(nth: Array, block: Array, totals: Totals) -> Totals:
        ranks, added = block * keys + jnp.arange(keys), {}
        for layer, total in totals.items():
            own_ranks = first_ranks[kv.spec.pool_index(layer), : len(total), None] + nth
            seen = (ranks <= own_ranks[..., None]) & (nth < new.count)[:, None]
            stored = take_tokens(kv, heads, layer, ranks).keys
            weights = _weights(new.step[layer], new.first + nth, stored)
            sums = jnp.where(seen[:, None], weights, 0).sum(axis=(1, 2)) / weights.shape[1]
            sums += lax.dynamic_slice_in_dim(total, ranks[0], keys, axis=1)
            added[layer] = lax.dynamic_update_slice_in_dim(total, sums, ranks[0], axis=1)
        return added

    def add_queries(index: Array, totals: Totals) -> Totals:
        nth = index * queries + jnp.arange(queries)
        blocks = (first_ranks.max() + jnp.minimum(nth[-1], new.count - 1)) // keys + 1
        return lax.fori_loop(0, blocks, functools.partial(add_block, nth), totals)

    return lax.fori_loop(0, -(-new.count // queries), add_queries, totals)


def _weights(
    layer: AttentionRecord, tokens: Array, keys: Annotated[Array, "kv_heads keys dim"]
) -> Annotated[Array, "kv_heads group queries keys"]:
    kv_heads, _, dim = keys.shape
    assert layer.log_sums is not None, "only sparse attention gives none"
    queries = layer.queries.at[tokens].get(mode="clip").astype(jnp.float32) * layer.scale
    queries = queries.swapaxes(0, 1).reshape(kv_heads, -1, dim)
    log_sums = layer.log_sums.at[tokens].get(mode="clip").T.reshape(kv_heads, -1, 1)
    logits = jnp.einsum("hqd,hkd->hqk", queries, keys, precision="highest")
    return jnp.exp(logits - log_sums).reshape(kv_heads, -1, len(tokens), keys.shape[1])


def _key_block(kv: Storage) -> int:
    return min(_KEY_BLOCK, kv.global_group.width * kv.table.page_size)
