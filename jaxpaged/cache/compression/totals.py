"""Sums the attention that each token gets, without ever holding a square matrix of weights."""

from typing import Annotated, NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from jaxpaged.cache.compression.passing import NewTokens
from jaxpaged.cache.layer_specs import LayerSpec
from jaxpaged.cache.reading import LayerReader, global_heads
from jaxpaged.cache.storage import Storage

_QUERY_BLOCK, _KEY_BLOCK = 128, 256  # Weights are only ever held for this many pairs.

Totals = dict[int, Annotated[Array, "kv_heads ranks"]]


def rank_room(kv: Storage) -> int:
    """Returns the length of an array with a number for each token of any head."""
    return -(-kv.global_group.width * kv.table.page_size // _key_block(kv)) * _key_block(kv)


def add_attention(kv: Storage, totals: Totals, new: NewTokens) -> Totals:
    """Adds the new queries' weights to the totals. Alike layers go through one loop."""
    heads, added = global_heads(kv, new.slot), dict[int, Array]()
    alike: dict[LayerSpec, list[int]] = {}
    for layer in totals:
        alike.setdefault(kv.spec.layers[layer], []).append(layer)
    for layers in alike.values():
        readers = [LayerReader.of(kv, heads, i) for i in layers]
        records = [new.step[i] for i in layers]

        def add(layer: _Layer, first: LayerReader = readers[0]) -> Array:
            reader = first.replace(nth=layer.nth, pool_index=layer.pool_index)
            return _add_to_layer(reader, layer, new, _key_block(kv))

        stacked = _Layer(
            nth=jnp.array([x.nth for x in readers]),
            pool_index=jnp.array([x.pool_index for x in readers]),
            queries=jnp.stack([x.queries.astype(jnp.float32) * x.scale for x in records]),
            log_sums=jnp.stack([cast(Array, x.log_sums) for x in records]),
            totals=jnp.stack([totals[i] for i in layers]),
        )
        added |= dict(zip(layers, lax.map(add, stacked), strict=True))
    return added


class _Layer(NamedTuple):
    nth: Array
    pool_index: Array
    queries: Annotated[Array, "tokens heads dim"]  # Scaled.
    log_sums: Annotated[Array, "tokens heads"]
    totals: Annotated[Array, "kv_heads ranks"]


def _add_to_layer(reader: LayerReader, layer: _Layer, new: NewTokens, keys: int) -> Array:
    """Returns a layer's new totals. It takes a block of queries and of ``keys`` at a time."""
    size, first_ranks = min(new.at_once, _QUERY_BLOCK), reader.own(reader.heads.counts) - new.count
    kv_heads, dim = reader.spec.kv_heads, reader.spec.head_dim

    def add_queries(index: Array, totals: Array) -> Array:
        nth = index * size + jnp.arange(size)
        queries = layer.queries.at[new.first + nth].get(mode="clip").swapaxes(0, 1)
        log_sums = layer.log_sums.at[new.first + nth].get(mode="clip").T
        last_seen = jnp.where(nth < new.count, first_ranks[:, None] + nth, -1)

        def add_keys(block: Array, totals: Array) -> Array:
            ranks = block * keys + jnp.arange(keys)
            stored = reader.take(ranks).keys.astype(jnp.float32)
            logits = jnp.einsum(
                "hqd,hkd->hqk", queries.reshape(kv_heads, -1, dim), stored, precision="highest"
            )
            if reader.bias is not None:
                logits += reader.take_bias(ranks)[:, None]
            weights = jnp.exp(logits - log_sums.reshape(kv_heads, -1, 1)).reshape(
                kv_heads, -1, size, keys
            )
            seen = (ranks <= last_seen[..., None])[:, None]
            sums = jnp.where(seen, weights, 0).sum(axis=(1, 2)) / weights.shape[1]
            sums += lax.dynamic_slice_in_dim(totals, ranks[0], keys, axis=1)
            return lax.dynamic_update_slice_in_dim(totals, sums, ranks[0], axis=1)

        return lax.fori_loop(0, last_seen.max() // keys + 1, add_keys, totals)

    return lax.fori_loop(0, -(-new.count // size), add_queries, layer.totals)


def _key_block(kv: Storage) -> int:
    return min(_KEY_BLOCK, kv.global_group.width * kv.table.page_size)
