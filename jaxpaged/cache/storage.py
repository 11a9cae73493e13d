"""All that a paged cache holds. ``PagedKV`` adds what users do with it."""

from typing import Annotated, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxpaged.cache.retention.pages import Pool
from jaxpaged.cache.spec import GLOBAL, KVSpec
from jaxpaged.cache.table.group import Group, Packing
from jaxpaged.cache.table.page_table import PageTable
from jaxpaged.device.sharding import along, replicated, split
from jaxpaged.methods.quest import Quest
from jaxpaged.methods.top_tokens import Serving
from pallas_kernels import RopeTable
from pallas_kernels.composed import sparse
from pallas_kernels.formats.fp8 import to_pool
from pallas_kernels.guards import check_extent
from pallas_kernels.operands import Backend
from pallas_kernels.ragged import NOWHERE


class Places(NamedTuple):
    """Where the tokens that compression has packed came from. Other slots hold anything."""

    positions: Annotated[Array, "pages layers kv_heads page_size"]  # In the sequence.
    rotations: Annotated[Array, "pages layers kv_heads page_size"]  # The position in its RoPE.


class Storage(struct.PyTreeNode):
    table: PageTable
    pools: dict[int, Pool]  # By layer. Separate arrays, so that each is updated in place.
    ropes: tuple[RopeTable, ...]  # One for each of `spec.ropes`.
    spec: KVSpec = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    # Of the global pools. An engine goes without until it first compresses.
    places: Places | None = None
    # The retention that `step` serves. An engine has none here, as it serves its own.
    top_tokens: Serving | None = None
    bounds: dict[int, sparse.Bounds] = struct.field(default_factory=dict)  # By layer, for `quest`.
    quest: Quest | None = struct.field(pytree_node=False, default=None)

    @property
    def global_group(self) -> Group:
        return self.table.groups[GLOBAL]

    def with_global_group(self, group: Group) -> Self:
        return self.replace(table=self.table.replace(groups=self.table.groups | {GLOBAL: group}))

    def with_places(self) -> Self:
        """Able to hold compressed sequences, if it has global layers."""
        if self.places is not None or GLOBAL not in self.table.groups:
            return self
        group, slots, compressed_shape = (
            self.global_group,
            len(self.table.lengths),
            self.spec.compressed_shape,
        )
        shape = len(group.allocator.refs), *compressed_shape, group.page_size
        check_extent("the positions of compressed tokens", shape)

        def zeros(*shape: int) -> Array:
            return replicated(jnp.zeros(shape, jnp.int32), self.spec.mesh)

        packing = Packing(zeros(slots), zeros(slots, *compressed_shape), zeros(slots))
        group = group.replace(held=group.held._replace(packing=packing))
        return self.with_global_group(group).replace(places=Places(zeros(*shape), zeros(*shape)))

    def with_quest(self, quest: Quest) -> Self:
        """An empty cache, able to read sparsely."""
        create = jax.jit(split(sparse.empty_bounds, self.spec.mesh, along(1), along(1)))
        bounds = {i: create(self.pools[i].keys) for i in quest.owners(self.spec)}
        return self.replace(quest=quest, bounds=bounds)

    def with_new_bounds(self, pages: Annotated[Array, "n"]) -> Self:
        """After the keys of these global pages were written."""
        layout = along(1), along(1), along(None)
        update = split(sparse.update_bounds, self.spec.mesh, layout, along(1))
        return self.replace(
            bounds={i: update(x, self.pools[i].keys, pages) for i, x in self.bounds.items()}
        )


def write_pages(pools: Any, pages: Annotated[Array, "n"], blocks: Any) -> Any:
    """Stores each block's pages in its pool, up to the first id that is ``NOWHERE``."""
    # Unless reads of the pools are kept apart from the writes, XLA copies each pool whole.
    pools, blocks = lax.optimization_barrier((pools, blocks))

    def write(nth: Array, pools: Any) -> Any:
        return jax.tree.map(
            lambda pool, block: lax.dynamic_update_index_in_dim(
                pool, to_pool(block[nth], pool.dtype), pages[nth], 0
            ),
            pools,
            blocks,
        )

    return lax.fori_loop(0, (pages != NOWHERE).sum(), write, pools)


def as_pages(x: Array, page_size: int) -> Array:
    """``[heads, slots, ...]`` as ``[pages, heads, page_size, ...]``."""
    return x.reshape(len(x), -1, page_size, *x.shape[2:]).swapaxes(0, 1)
