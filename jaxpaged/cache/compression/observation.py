"""What scores read of queries, which no page holds: the last few, and their sum of attention."""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxpaged.cache.compression.tokens import Reads
from jaxpaged.cache.spec import GLOBAL
from jaxpaged.cache.storage import Storage
from jaxpaged.device.sharding import replicated
from pallas_kernels.formats.fp8 import from_pool

_QUERY_BLOCK, _KEY_BLOCK = 128, 256  # Weights are only ever held for this many pairs.


class Attended(struct.PyTreeNode):
    """What one layer's attention took and gave in a step."""

    queries: Annotated[Array, "tokens heads dim"]
    log_sums: Annotated[Array, "tokens heads"]
    scale: float = struct.field(pytree_node=False)


class Observation(NamedTuple):
    """Of one sequence's queries from ``start`` to ``end``, by global layer."""

    start: Array
    end: Array
    queries: dict[int, Annotated[Array, "n heads dim"]]
    scales: dict[int, Annotated[Array, ""]]
    totals: dict[int, Annotated[Array, "kv_heads slots"]]

    @property
    def reads(self) -> Reads:
        """What it has room for."""
        return Reads(
            max((x.shape[-3] for x in self.queries.values()), default=0), bool(self.totals)
        )

    def reaches(self, first: Array | int, length: Array | int) -> Array:
        """Whether it has seen each query from ``first`` to the end of a sequence of ``length``."""
        return (self.start <= first) & (self.end == length)


@functools.partial(jax.jit, static_argnums=1)
def empty_observation(kv: Storage, reads: Reads) -> Observation:
    layers = {i: kv.spec.layers[i] for i in kv.spec.owners(GLOBAL)}
    block = _block_pages(kv)
    slots = -(-kv.global_group.width // block) * block * kv.table.page_size
    queried, totalled = layers if reads.queries else {}, layers if reads.totals else {}
    empty = Observation(
        jnp.int32(0),
        jnp.int32(0),
        {i: jnp.zeros((reads.queries, x.q_heads, x.head_dim)) for i, x in queried.items()},
        {i: jnp.zeros(()) for i in queried},
        {i: jnp.zeros((x.kv_heads, slots)) for i, x in totalled.items()},
    )
    return replicated(empty, kv.spec.mesh)


def observe(
    kv: Storage,
    sequence: Array,
    seen: Observation,
    step: dict[int, Attended],
    first: Array,
    count: Array,
    most: int,
) -> Observation:
    """Adds the last step's ``count`` queries from its ``first`` on, at ``most`` at a time."""
    end = kv.table.lengths[sequence]
    goes_on = seen.end == end - count

    def remember(old: Array, new: Array) -> Array:
        nth = jnp.arange(len(old)) + count  # Among the old queries and then the new.
        latest = new.at[first + nth - len(old)].get(mode="clip")
        return jnp.where((nth < len(old))[:, None, None], old.at[nth].get(mode="clip"), latest)

    totals = {i: jnp.where(goes_on, x, 0) for i, x in seen.totals.items()}
    seen = Observation(
        jnp.where(goes_on, seen.start, end - count),
        end,
        {i: remember(x, step[i].queries) for i, x in seen.queries.items()},
        {i: jnp.float32(step[i].scale) for i in seen.queries},
        totals and _add_attention(kv, sequence, totals, step, first, count, most),
    )
    return replicated(seen, kv.spec.mesh)


def _add_attention(
    kv: Storage,
    sequence: Array,
    totals: dict[int, Array],
    step: dict[int, Attended],
    first: Array,
    count: Array,
    most: int,
) -> dict[int, Array]:
    """With each query's log-sum-exp known, its weights follow a block of keys at a time."""
    row, page_size = kv.global_group.get(sequence), kv.table.page_size
    queries, keys = min(most, _QUERY_BLOCK), _block_pages(kv) * page_size
    first_slot = row.size * page_size - -kv.table.lengths[sequence] % page_size - count

    def add_block(nth: Array, block: Array, totals: dict[int, Array]) -> dict[int, Array]:
        slots = block * keys + jnp.arange(keys)
        pages = row.pages.at[slots[::page_size] // page_size].get(mode="clip")
        seen = (slots <= first_slot + nth[:, None]) & (nth < count)[:, None]
        added = {}
        for layer, total in totals.items():
            pool = kv.pools[layer].keys.at[pages].get(mode="clip")[:, :: kv.spec.copies(layer)]
            weights = _weights(step[layer], first + nth, from_pool(pool))
            sums = jnp.where(seen, weights, 0).sum(axis=(1, 2)) / weights.shape[1]
            sums += lax.dynamic_slice_in_dim(total, slots[0], keys, axis=1)
            added[layer] = lax.dynamic_update_slice_in_dim(total, sums, slots[0], axis=1)
        return added

    def add_queries(index: Array, totals: dict[int, Array]) -> dict[int, Array]:
        nth = index * queries + jnp.arange(queries)
        blocks = (first_slot + jnp.minimum(nth[-1], count - 1)) // keys + 1
        return lax.fori_loop(0, blocks, functools.partial(add_block, nth), totals)

    # Vacant slots gather nonsense, which nothing reads.
    return lax.fori_loop(0, -(-count // queries), add_queries, totals)


def _weights(
    layer: Attended, tokens: Array, pages: Annotated[Array, "pages kv_heads page_size dim"]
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
