"""The arrays that a paged cache holds. ``PagedKV`` adds what users do with them."""

import functools
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import Pool, PoolFormat, SparseAttention
from jaxpaged.cache.sparse import update_summaries
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.table.group import Group, Packing
from jaxpaged.cache.table.page_table import PageTable
from jaxpaged.device.sharding import along, replicated, sharding, split
from pallas_kernels import RopeTable
from pallas_kernels.guards import check_extent
from pallas_kernels.operands import Backend

if TYPE_CHECKING:
    from jaxpaged.cache.compression.frozen import FrozenCompression


class Origins(NamedTuple):
    """Where each token that compression has moved came from. Other entries hold anything."""

    positions: Annotated[Array, "layers*pages kv_heads page_size"]  # In the sequence.
    rotations: Annotated[Array, "layers*pages kv_heads page_size"]  # The position in its RoPE.


Bias = Annotated[Array, "layers*pages kv_heads page_size"]  # Added to each key's logits.


# Recurrent states by layer and name: one sequence's arrays, or pools with an axis of pages first.
States = dict[int, dict[str, Any]]


class PageContents(NamedTuple):
    """What pages hold: whole pools, or blocks of them."""

    pools: dict[int, Pool]  # By the key of each bank.
    origins: Origins | None = None  # If any of the pages may be compressed.
    biases: dict[int, Bias] | None = None  # By the same keys as the pools, if any may be biased.


class Storage(struct.PyTreeNode):
    """A page table, its pools, and what methods keep beside them."""

    table: PageTable
    pools: dict[int, Pool]  # By the key of each bank of layers.
    states: States
    ropes: tuple[RopeTable, ...]  # One for each of `spec.ropes`.
    spec: KVSpec = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    pool_format: PoolFormat = struct.field(pytree_node=False)
    sparse: SparseAttention | None = struct.field(pytree_node=False)
    summaries: dict[int, Any]  # By layer, for `sparse`.
    origins: Origins | None = None  # An engine goes without them until it first compresses.
    # By the same keys as the pools. An engine goes without them until a past has a bias.
    biases: dict[int, Bias] = struct.field(default_factory=dict)
    # What `step` applies at its interval. An engine has none here, since it schedules its own.
    compression: "FrozenCompression | None" = None

    @property
    def global_group(self) -> Group:
        return self.table.groups[GLOBAL]

    def with_global_group(self, group: Group) -> Self:
        return self.replace(table=self.table.replace(groups=self.table.groups | {GLOBAL: group}))

    def with_global_rows(self, **fields: Any) -> Self:
        """Returns the cache with these fields of the global group's rows replaced."""
        group = self.global_group
        return self.with_global_group(group.replace(rows=group.rows._replace(**fields)))

    def contents(self, group: str) -> PageContents:
        """Returns all that lies in a group's pages."""
        pools = {bank.key: self.pools[bank.key] for bank in self.spec.banks(group)}
        biases = {key: self.biases[key] for key in pools} if self.biases else None
        return PageContents(pools, self.origins if group == GLOBAL else None, biases)

    def with_contents(self, new: PageContents) -> Self:
        return self.replace(
            pools=self.pools | new.pools,
            origins=new.origins or self.origins,
            biases=self.biases | (new.biases or {}),
        )

    def with_biases(self) -> Self:
        """Returns the cache with a bias for each key, which is 0 until a past brings another."""
        if self.biases:
            return self
        layout = sharding(self.spec.mesh, 1)
        shapes = {key: pool[0].shape[:3] for key, pool in self.pools.items()}
        return self.replace(
            biases={k: jnp.zeros(x, jnp.float32, device=layout) for k, x in shapes.items()}
        )

    def with_origins(self) -> Self:
        """Returns the cache with the records that a compressed sequence needs."""
        if self.origins is not None or GLOBAL not in self.table.groups:
            return self
        group, slots, heads = self.global_group, len(self.table.lengths), self.spec.compressed_shape
        shape = heads[0] * group.num_pages, heads[1], group.page_size
        check_extent("the positions of compressed tokens", shape)

        def zeros(*shape: int) -> Array:
            return replicated(jnp.zeros(shape, jnp.int32), self.spec.mesh)

        packing = Packing(
            length=zeros(slots),
            packed=zeros(slots, *heads),
            vacant=zeros(slots, *heads),
            rope_offset=zeros(slots),
        )
        origins = Origins(zeros(*shape), zeros(*shape))
        return self.with_global_rows(packing=packing).replace(origins=origins)

    def with_new_summaries(self, pages: Annotated[Array, "n"]) -> Self:
        """Returns the cache with these global pages summarised again, after a write to them."""
        update = functools.partial(update_summaries, self.sparse, self.pool_format)
        on_mesh = split(
            update, self.spec.mesh, (along(1), along(1), along(None), along(None)), along(1)
        )
        summaries = {}
        for layer, old in self.summaries.items():
            bank = self.spec.bank(layer)
            summaries[layer] = on_mesh(old, self.pools[bank.key], bank.kernel_layer(layer), pages)
        return self.replace(summaries=summaries)
