"""A sequence's tokens as they pass through the global layers in a step."""

from typing import Annotated

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxpaged.cache.compression.rotation import unrotate
from jaxpaged.cache.compression.tokens import Chunk
from jaxpaged.cache.reading import global_heads, take_tokens
from jaxpaged.cache.storage import Storage


class AttentionRecord(struct.PyTreeNode):
    """What one layer's attention took and gave in a step."""

    queries: Annotated[Array, "tokens heads dim"]
    log_sums: Annotated[Array, "tokens heads"] | None
    scale: float = struct.field(pytree_node=False, default=1.0)
    # These are here only if a score reads them.
    hidden: Annotated[Array, "tokens width"] | None = None
    output_projection: Annotated[Array, "heads dim width"] | None = None


class NewTokens(struct.PyTreeNode):
    """A sequence's last ``count`` tokens, which were a step's from its ``first`` on."""

    slot: Array | int
    step: dict[int, AttentionRecord]
    first: Array | int
    count: Array | int
    at_once: int = struct.field(pytree_node=False)  # The most of them to work on together.


def rope_offset(kv: Storage, slot: Array | int) -> Array:
    """Returns how far the RoPE of a sequence's next token lags behind its position."""
    packing = kv.global_group.rows.packing
    return jnp.int32(0) if packing is None else packing.rope_offset[slot]


def chunk_of(
    kv: Storage, new: NewTokens, layer: int, nth: Annotated[Array, "n"], width: int
) -> Chunk:
    """Returns the ``nth`` of the new tokens. Their keys and values come from the pages."""
    spec, record, heads = kv.spec.layers[layer], new.step[layer], global_heads(kv, new.slot)
    filled, positions = nth < new.count, kv.table.lengths[new.slot] - new.count + nth
    rotations = positions - rope_offset(kv, new.slot)
    ranks = heads.counts[kv.spec.pool_index(layer), : spec.kv_heads, None] - new.count + nth
    keys, values = take_tokens(kv, heads, layer, ranks)

    def own(x: Array) -> Array:
        taken = x.at[new.first + nth].get(mode="clip").astype(jnp.float32)
        return jnp.where(jnp.expand_dims(filled, range(1, x.ndim)), taken, 0)

    hidden = jnp.zeros((len(nth), width)) if record.hidden is None else own(record.hidden)
    return Chunk(
        layer=layer,
        positions=jnp.where(filled, positions, -1),
        queries=unrotate(own(record.queries).swapaxes(0, 1), rotations, spec.rope),
        keys=unrotate(keys, rotations, spec.rope),
        values=values,
        _hidden=hidden if width else None,
    )
