"""Records what scores read that no page holds: the last queries, and the totals of attention."""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxpaged.cache.compression.tokens import Reads
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.pools.arrays import take_pages
from jaxpaged.cache.storage import Storage
from jaxpaged.device.sharding import replicated

_QUERY_BLOCK, _KEY_BLOCK = 128, 256  # Weights are only ever held for this many pairs.


class AttentionRecord(struct.PyTreeNode):
    """What one layer's attention took and gave in a step."""

    queries: Annotated[Array, "tokens heads dim"]
    log_sums: Annotated[Array, "tokens heads"]
    scale: float = struct.field(pytree_node=False)


class Observation(NamedTuple):
    """The record of one sequence's queries from position ``start`` to ``end``, by global layer."""

    start: Array
    end: Array
    queries: dict[int, Annotated[Array, "n heads dim"]]
    scales: dict[int, Annotated[Array, ""]]
    totals: dict[int, Annotated[Array, "kv_heads offsets"]]

    @property
    def reads(self) -> Reads:
        """What this observation records."""
        return Reads(
            max((x.shape[-3] for x in self.queries.values()), default=0), bool(self.totals)
        )

    def only(self, reads: Reads) -> "Observation":
        """Returns it without the kinds of record that ``reads`` leaves out."""
        seen = self if reads.totals else self._replace(totals={})
        return seen if reads.queries else seen._replace(queries={}, scales={})


@functools.partial(jax.jit, static_argnums=1)
def empty_observation(kv: Storage, reads: Reads) -> Observation:
    layers = {i: kv.spec.layers[i] for i in kv.spec.owners(GLOBAL)}
    block = _block_pages(kv)
    offsets = -(-kv.global_group.width // block) * block * kv.table.page_size
    queried, totalled = layers if reads.queries else {}, layers if reads.totals else {}
    empty = Observation(
        start=jnp.int32(0),
        end=jnp.int32(0),
        queries={i: jnp.zeros((reads.queries, x.q_heads, x.head_dim)) for i, x in queried.items()},
        scales={i: jnp.zeros(()) for i in queried},
        totals={i: jnp.zeros((x.kv_heads, offsets)) for i, x in totalled.items()},
    )
    return replicated(empty, kv.spec.mesh)


def observe(
    kv: Storage,
    slot: Array,
    seen: Observation,
    step: dict[int, AttentionRecord],
    first: Array,
    count: Array,
    most: int,
) -> Observation:
    """Adds the last step's ``count`` queries from its ``first`` on, ``most`` at a time."""
    end = kv.table.lengths[slot]
    goes_on = seen.end == end - count

    def remember(old: Array, new: Array) -> Array:
        nth = jnp.arange(len(old)) + count  # Among the old queries and then the new.
        latest = new.at[first + nth - len(old)].get(mode="clip")
        return jnp.where((nth < len(old))[:, None, None], old.at[nth].get(mode="clip"), latest)

    totals = {i: jnp.where(goes_on, x, 0) for i, x in seen.totals.items()}
    seen = Observation(
        start=jnp.where(goes_on, seen.start, end - count),
        end=end,
        queries={i: remember(x, step[i].queries) for i, x in seen.queries.items()},
        scales={i: jnp.float32(step[i].scale) for i in seen.queries},
        totals=totals and _add_attention(kv, slot, totals, step, first, count, most),
    )
    return replicated(seen, kv.spec.mesh)


def _add_attention(
    kv: Storage,
    slot: Array,
    totals: dict[int, Array],
    step: dict[int, AttentionRecord],
    first: Array,
    count: Array,
    most: int,
) -> dict[int, Array]:
    """Adds the queries' weights to the totals, a block of keys at a time."""
    row, page_size = kv.global_group.get(slot), kv.table.page_size
    queries, keys = min(most, _QUERY_BLOCK), _block_pages(kv) * page_size
    first_offset = row.size * page_size - -kv.table.lengths[slot] % page_size - count

    def add_block(nth: Array, block: Array, totals: dict[int, Array]) -> dict[int, Array]:
        offsets = block * keys + jnp.arange(keys)
        pages = row.pages.at[offsets[::page_size] // page_size].get(mode="clip")
        seen = (offsets <= first_offset + nth[:, None]) & (nth < count)[:, None]
        added = {}
        for layer, total in totals.items():
            stored = take_pages(kv.pools[layer], pages, kv.spec.copies(layer))
            weights = _weights(step[layer], first + nth, kv.pool_format.decode(stored).keys)
            sums = jnp.where(seen, weights, 0).sum(axis=(1, 2)) / weights.shape[1]
            sums += lax.dynamic_slice_in_dim(total, offsets[0], keys, axis=1)
            added[layer] = lax.dynamic_update_slice_in_dim(total, sums, offsets[0], axis=1)
        return added

    def add_queries(index: Array, totals: dict[int, Array]) -> dict[int, Array]:
        nth = index * queries + jnp.arange(queries)
        blocks = (first_offset + jnp.minimum(nth[-1], count - 1)) // keys + 1
        return lax.fori_loop(0, blocks, functools.partial(add_block, nth), totals)

    # Vacant offsets gather nonsense, which nothing reads.
    return lax.fori_loop(0, -(-count // queries), add_queries, totals)


def _weights(
    layer: AttentionRecord, tokens: Array, pages: Annotated[Array, "pages kv_heads page_size dim"]
) -> Annotated[Array, "kv_heads group queries keys"]:
    _, kv_heads, _, dim = pages.shape
    keys = pages.swapaxes(0, 1).reshape(kv_heads, -1, dim).astype(jnp.float32)
    queries = layer.queries.at[tokens].get(mode="clip").astype(jnp.float32) * layer.scale
    queries = queries.swapaxes(0, 1).reshape(kv_heads, -1, dim)
    log_sums = layer.log_sums.at[tokens].get(mode="clip").T.reshape(kv_heads, -1, 1)
    logits = jnp.einsum("hqd,hkd->hqk", queries, keys, precision="highest")
    return jnp.exp(logits - log_sums).reshape(kv_heads, -1, len(tokens), keys.shape[1])


def _block_pages(kv: Storage) -> int:
    return min(max(_KEY_BLOCK // kv.table.page_size, 1), kv.global_group.width)
