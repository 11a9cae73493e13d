"""A sequence's tokens as they pass through the global layers in a step."""

import functools
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxpaged.cache.compression.rotation import unrotate
from jaxpaged.cache.compression.tokens import Chunk
from jaxpaged.cache.reading import LayerReader


class AttentionRecord(struct.PyTreeNode):
    """What one layer's attention took and gave in a step."""

    queries: Annotated[Array, "tokens heads dim"]
    log_sums: Annotated[Array, "tokens heads"] | None
    scale: float = struct.field(pytree_node=False, default=1.0)
    sinks: Annotated[Array, "heads"] | None = None  # Which `log_sums` count.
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


@functools.partial(jax.jit, static_argnums=5)
def chunk_of(
    reader: LayerReader,
    record: AttentionRecord,
    first: Array | int,
    count: Array | int,
    nth: Annotated[Array, "n"],
    width: int,
) -> Chunk:
    """Returns the ``nth`` of the last ``count`` tokens, which ``record`` has from its ``first``."""
    heads, rope = reader.heads, reader.spec.rope
    filled, positions = nth < count, heads.length - count + nth
    ranks = reader.own(heads.counts)[:, None] - count + nth
    keys, values = (x.astype(jnp.float32) for x in reader.take(ranks))

    def own(x: Array) -> Array:
        taken = x.at[first + nth].get(mode="clip").astype(jnp.float32)
        return jnp.where(jnp.expand_dims(filled, range(1, x.ndim)), taken, 0)

    hidden = jnp.zeros((len(nth), width)) if record.hidden is None else own(record.hidden)
    return Chunk(
        _layer=0,  # A traced program takes only the arrays.
        positions=jnp.where(filled, positions, -1),
        queries=unrotate(own(record.queries).swapaxes(0, 1), positions - heads.rope_offset, rope),
        keys=unrotate(keys, positions - heads.rope_offset, rope),
        values=values,
        _hidden=hidden if width else None,
    )
