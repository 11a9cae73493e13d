"""Copies a sequence out of its pages, as a past."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.past.value import Past
from jaxpaged.cache.reading import LayerReader, TokenIndex, index_tokens, read_layer
from jaxpaged.cache.storage import Storage
from jaxpaged.device.sharding import to_host


class HeldTokens(NamedTuple):
    """A layer's part of each field of a ``Past``, with positions by head and the pools' dtype."""

    keys: Annotated[np.ndarray, "tokens kv_heads dim"]
    values: Annotated[np.ndarray, "tokens kv_heads dim"]
    bias: Annotated[np.ndarray, "tokens kv_heads"]
    positions: Annotated[np.ndarray, "tokens kv_heads"]
    rotations: Annotated[np.ndarray, "tokens kv_heads"]


def read_past(kv: Storage, slot: int, pages: Mapping[str, int], by_head: bool) -> Past:
    """Returns, on the host, a sequence that spans at most these ``pages`` in each group."""
    spec, layers, rope_offset = kv.spec, dict[int, Any](), 0
    for group, count in pages.items():
        index = index_tokens(kv, group, slot, count)
        layers |= {i: read_tokens(kv, index, i) for i in spec.owners(group)}
        rope_offset += int(index.heads.rope_offset)  # Only the global group has one.

    def field(name: str, dtype: type = np.float32) -> dict[int, Any]:
        return {i: np.asarray(getattr(layers[i], name), dtype) for i in sorted(layers)}

    has_moved = rope_offset or any((x.rotations != x.positions).any() for x in layers.values())
    return Past(
        keys=field("keys"),
        values={} if spec.is_latent else field("values"),
        bias=field("bias"),
        positions={i: x if by_head else x[:, 0] for i, x in field("positions", np.int32).items()},
        length=int(to_host(kv.table.lengths)[slot]),
        rope_offset=rope_offset,
        rotations={i: layers[i].rotations for i in spec.owners(GLOBAL) if has_moved},
        layers=spec.layers,
    )


def read_tokens(kv: Storage, index: TokenIndex, layer: int) -> HeldTokens:
    """Returns what a layer holds, with no slot that is empty in every head."""
    keys, values, _ = map(to_host, read_layer(kv, index, layer, by_head=True))
    slots = read_slots(kv, index, layer)
    used = (slots[1] >= 0).any(axis=1)
    return HeldTokens(*(x[used] for x in (keys, values, *slots)))


def read_slots(kv: Storage, index: TokenIndex, layer: int) -> list[np.ndarray]:
    """Returns a layer's bias, positions and rotations. A gap that a past left is an empty slot."""
    reader = LayerReader.of(kv, index.heads, layer)
    return [to_host(x) for x in _read_slots(reader, index.positions, index.rotations)]


@jax.jit
def _read_slots(reader: LayerReader, positions: Array, rotations: Array) -> list[Array]:
    positions, rotations = reader.own(positions), reader.own(rotations)
    bias = jnp.where(positions >= 0, reader.take_bias(jnp.arange(positions.shape[1])), -jnp.inf)
    return [bias.T, *(jnp.where(bias > -jnp.inf, x, -1).T for x in (positions, rotations))]
