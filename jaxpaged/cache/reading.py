"""Reads one sequence out of its pages, head by head. ``packing.py`` says where its tokens lie."""

import functools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxpaged.cache.bank import Bank
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.layer_specs import LayerSpec
from jaxpaged.cache.packing import Runs, locate, runs_in
from jaxpaged.cache.pools.arrays import take_vectors, vector_ids
from jaxpaged.cache.protocols import KeysValues, Pool, PoolFormat
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.storage import Bias, Origins, Storage
from jaxpaged.cache.table.group import Group, Packing
from jaxpaged.device.sharding import replicated


class Resident(NamedTuple):
    """One layer's cached tokens, oldest first.

    Attributes:
        keys: ``[tokens, kv_heads, dim]``, normed and rotated.
        values: ``[tokens, kv_heads, dim]``.
        positions: Where each token stood in the sequence, and -1 where there is none. It is
            ``[tokens]``, or ``[tokens, kv_heads]`` once the sequence has been compressed.
    """

    keys: Annotated[Array, "tokens kv_heads dim"]
    values: Annotated[Array, "tokens kv_heads dim"]
    positions: Annotated[Array, "tokens | tokens kv_heads"]


class Heads(NamedTuple):
    """What each head of a sequence holds in one group. The arrays are as in ``Packing``."""

    pages: Annotated[Array, "width"]
    packed: Annotated[Array, "layers kv_heads"]
    vacant: Annotated[Array, "layers kv_heads"]
    counts: Annotated[Array, "layers kv_heads"]  # All of its tokens.
    length: Annotated[Array, ""]
    rope_offset: Annotated[Array, ""]

    def runs(self, bank: Bank) -> Runs:
        return runs_in(bank, self.packed, self.vacant)

    def vectors(
        self, bank: Bank, pool: Pool, ranks: Array, nth: Array | int | None = None
    ) -> Array:
        """Returns the ``vector_ids`` of each head's ``ranks``, in all layers or in the ``nth``."""
        runs, counts = self.runs(bank), bank.select(self.counts)
        if nth is not None:
            runs, counts = runs.of_layer(nth), counts[nth]
        is_held = (ranks >= 0) & (ranks < counts[..., None])
        places = locate(bank, runs, jnp.where(is_held, ranks, 0), pool[0].shape[2])
        return vector_ids(bank, pool, self.pages, places, is_held)


class TokenIndex(NamedTuple):
    """Each head's tokens by rank, and then -1 up to a fixed size."""

    heads: Heads
    positions: Annotated[Array, "layers kv_heads tokens"]
    rotations: Annotated[Array, "layers kv_heads tokens"]  # The position in each key's RoPE.


def heads_of(group: Group, shape: tuple[int, int], lengths: Array, slot: Array | int) -> Heads:
    """Returns what a sequence holds in a group whose layers and heads have that ``shape``."""
    row, none = group.get(jnp.asarray(slot)), jnp.zeros(shape, jnp.int32)
    length, zero = lengths.at[slot].get(mode="clip"), jnp.int32(0)
    _, packed, vacant, rope_offset = row.packing or Packing(zero, none, none, zero)
    counts = packed + row.size * group.page_size - -length % group.page_size - vacant
    return Heads(row.pages, packed, vacant, counts, length, rope_offset)


def global_heads(kv: Storage, slot: Array | int) -> Heads:
    return heads_of(kv.global_group, kv.spec.compressed_shape, kv.table.lengths, slot)


@jax.jit
def spans(kv: Storage, slot: Array | int) -> dict[str, Array]:
    """Returns, by group, a number of pages that covers a sequence's row and its longest head."""
    pages = {}
    for name, group in kv.table.attention_groups.items():
        longest = heads_of(group, kv.spec.heads_shape(name), kv.table.lengths, slot).counts.max()
        pages[name] = jnp.maximum(group.rows.size[slot], -(-longest // group.page_size))
    return pages


def index_tokens(kv: Storage, group: str, slot: Array | int, pages: int) -> TokenIndex:
    """Finds the tokens of a sequence whose span in the group is at most this many ``pages``."""
    origins, table = kv.origins if group == GLOBAL else None, kv.table
    return _index_tokens(table.groups[group], origins, table.lengths, slot, kv.spec, pages)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _index_tokens(
    group: Group, origins: Origins | None, lengths: Array, slot: Array, spec: KVSpec, pages: int
) -> TokenIndex:
    row, ranks = group.get(slot), jnp.arange(pages * group.page_size)
    heads = heads_of(group, spec.heads_shape(group.spec.name), lengths, slot)
    page, offset = divmod(ranks + (heads.vacant - heads.packed)[..., None], group.page_size)
    filled = ranks < heads.counts[..., None]
    own = jnp.where(filled, row.logical.at[page].get(mode="clip"), 0) * group.page_size + offset
    found = Origins(own, own)
    if (packing := row.packing) is not None and origins is not None:
        bank = spec.origins_bank
        stored = take_vectors(bank, origins, heads.vectors(bank, origins, ranks))
        was_moved = ranks < (heads.counts - (lengths[slot] - packing.length))[..., None]
        appended = Origins(own, own - packing.rope_offset)
        found = jax.tree.map(functools.partial(jnp.where, was_moved), stored, appended)
    return replicated(TokenIndex(heads, *(jnp.where(filled, x, -1) for x in found)), spec.mesh)


class LayerReader(struct.PyTreeNode):
    """One sequence's tokens in one layer. Which layer is data, so alike ones share programs."""

    pool: Pool
    bias: Bias | None
    heads: Heads
    nth: Array | int  # The layer's place in its bank,
    pool_index: Array | int  # and among the pools of its group.
    spec: LayerSpec = struct.field(pytree_node=False)
    bank: Bank = struct.field(pytree_node=False)
    pool_format: PoolFormat = struct.field(pytree_node=False)

    @classmethod
    def of(cls, kv: Storage, heads: Heads, layer: int) -> "LayerReader":
        spec, owner, bank = kv.spec, kv.spec.owner(layer), kv.spec.bank(layer)
        return cls(
            pool=kv.pools[bank.key],
            bias=kv.biases.get(bank.key),
            heads=heads,
            nth=bank.nth(owner),
            pool_index=spec.pool_index(owner),
            spec=spec.layers[owner],
            bank=bank,
            pool_format=kv.pool_format,
        )

    def own(self, by_head: Annotated[Array, "layers kv_heads ..."]) -> Array:
        """Returns this layer's part of an array over its group."""
        return by_head[self.pool_index, : self.spec.kv_heads]

    @jax.jit
    def take(self, ranks: Annotated[Array, "... n"]) -> Annotated[KeysValues, "kv_heads n dim"]:
        """Returns the tokens of these ranks, and zeros where a head has none."""
        return self.pool_format.decode(self._take(self.pool, ranks))

    @jax.jit
    def take_bias(self, ranks: Annotated[Array, "n"]) -> Annotated[Array, "kv_heads n"]:
        """Does what ``take`` does for the bias."""
        if self.bias is None:
            return jnp.zeros((self.bank.kv_heads, len(ranks)), jnp.float32)
        return replicated(self._take(self.bias, ranks), self.bank.mesh)

    def _take(self, arrays: Any, ranks: Array) -> Any:
        bank, shape = self.bank, (self.bank.kv_heads, ranks.shape[-1])
        ranks = jnp.broadcast_to(ranks, shape).repeat(bank.copies, axis=0)
        stored = take_vectors(bank, arrays, self.heads.vectors(bank, self.pool, ranks, self.nth))
        return jax.tree.map(lambda x: x[:: bank.copies], stored)


def read_layer(kv: Storage, index: TokenIndex, layer: int, by_head: bool) -> Resident:
    """Returns a layer's tokens from its group's ``index``, with zeros on padding."""
    return _read_layer(LayerReader.of(kv, index.heads, layer), index.positions, by_head)


@functools.partial(jax.jit, static_argnums=2)
def _read_layer(reader: LayerReader, positions: Array, by_head: bool) -> Resident:
    keys, values = (x.swapaxes(0, 1) for x in reader.take(jnp.arange(positions.shape[2])))
    positions = reader.own(positions).T if by_head else reader.own(positions)[0]
    return replicated(Resident(keys, values, positions), reader.bank.mesh)
