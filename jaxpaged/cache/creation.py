"""Makes the arrays of an empty cache, once they are known to fit."""

import functools
from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxpaged.cache.backend import choose_backend
from jaxpaged.cache.bank import Bank
from jaxpaged.cache.config import CacheConfig
from jaxpaged.cache.groups import GLOBAL, RECURRENT
from jaxpaged.cache.layer_specs import Rope
from jaxpaged.cache.pools.arrays import pool_shapes
from jaxpaged.cache.protocols import Pool, PoolFormat, Retention
from jaxpaged.cache.retention.frozen import freeze_policy
from jaxpaged.cache.sparse import empty_summaries, summarised_layers
from jaxpaged.cache.storage import Storage
from jaxpaged.cache.table.group import Group
from jaxpaged.cache.table.page_table import PageTable
from jaxpaged.cache.table.states import StateGroup
from jaxpaged.device.memory import format_bytes, free_memory, memory_advice
from jaxpaged.device.sharding import along, replicated, sharding, split
from pallas_kernels import RopeTable
from pallas_kernels.guards import check_extent

KV = TypeVar("KV", bound=Storage)


def freeze_policies(config: CacheConfig, max_len: int, chunk_size: int) -> dict[str, Retention]:
    """Returns each group's policy as it is now, for every cache that is later made from it."""
    widths = {group: config.row_width(group, max_len, chunk_size) for group in config.policies}
    return {
        group: freeze_policy(policy, config.spec, group, config.page_size, widths[group])
        for group, policy in config.policies.items()
    }


def empty_cache(
    cls: type[KV],
    config: CacheConfig,
    frozen_policies: Mapping[str, Retention],
    *,
    num_pages: Mapping[str, int],
    max_seqs: int,
    max_len: int,
    chunk_size: int,
    backend: str,
) -> KV:
    """Returns a cache with no sequence in it. Raises ``ValueError`` if it would not fit."""
    spec, page_size = config.spec, config.page_size
    _check_fits(config, num_pages, max_seqs, max_len, chunk_size)
    chosen = choose_backend(backend, spec, page_size, config.pool_format)
    pool_format = config.pool_format.for_backend(chosen)

    groups, pools = {}, {}
    for name, group in spec.groups.items():
        sizes = max_seqs, config.row_width(name, max_len, chunk_size), num_pages[name], page_size
        groups[name] = _create_group(group, frozen_policies[name], *sizes)
        for bank in spec.banks(name):
            pools[bank.key] = _empty_pool(config, pool_format, bank, num_pages[name])
    if spec.states:
        groups[RECURRENT] = _create_states(max_seqs, num_pages[RECURRENT])

    def empty_states(one: jax.ShapeDtypeStruct) -> jax.Array:
        shape = num_pages[RECURRENT], *one.shape
        return jnp.zeros(shape, one.dtype, device=sharding(spec.mesh, None))

    table = PageTable(
        lengths=jnp.zeros(max_seqs, jnp.int32),
        groups=groups,
        page_size=page_size,
        max_len=max_len,
        chunk_size=chunk_size,
    )
    ropes = tuple(_rope_table(*item) for item in config.rope_positions(max_len).items())
    summarise = functools.partial(
        empty_summaries, config.sparse, pool_format, num_pages.get(GLOBAL)
    )
    summarise_on_mesh = jax.jit(split(summarise, spec.mesh, along(1), along(1)))
    return cls(
        table=replicated(table, spec.mesh),
        pools=pools,
        states=jax.tree.map(empty_states, spec.states),
        ropes=replicated(ropes, spec.mesh),
        spec=spec,
        backend=chosen,
        pool_format=pool_format,
        sparse=config.sparse,
        summaries={
            i: summarise_on_mesh(pools[spec.bank(i).key])
            for i in summarised_layers(config.sparse, spec)
        },
    )


def _check_fits(
    config: CacheConfig, num_pages: Mapping[str, int], slots: int, max_len: int, chunk_size: int
) -> None:
    for name, pages in num_pages.items():
        check_extent(f"the {name} page table", (slots, config.row_width(name, max_len, chunk_size)))
        for bank in config.spec.banks(name):
            check_extent(
                f"a {name} pool, counted in vectors,", (pages, bank.cells, config.page_size)
            )
    for rope, count in config.rope_positions(max_len).items():
        check_extent("the RoPE table", (count, len(rope.frequencies)))
    pools = config.pool_bytes(num_pages)
    tables = config.table_bytes(num_pages, slots, max_len, chunk_size)
    if pools + tables > (free := free_memory(config.spec.mesh)):
        raise ValueError(
            f"pools of {num_pages} pages take {format_bytes(pools)}, and the page and RoPE "
            f"tables {format_bytes(tables)}, but the device has {format_bytes(free)} "
            f"free: lower num_pages, kv_memory or max_len{memory_advice()}"
        )


def _empty_pool(config: CacheConfig, pool_format: PoolFormat, bank: Bank, pages: int) -> Pool:
    mesh, (_, *rest) = config.spec.mesh, config.page_shape(bank.key)
    shapes = pool_shapes(pool_format, (len(bank.layers) * pages, bank.pool_heads, *rest))
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=sharding(mesh, 1)), shapes)


_create_group = jax.jit(Group.create, static_argnums=range(6))
_create_states = jax.jit(StateGroup.of_size, static_argnums=(0, 1))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rope_table(rope: Rope, positions: int) -> RopeTable:
    angles = jnp.arange(positions, dtype=jnp.float32)[:, None] * jnp.array(rope.frequencies)
    return RopeTable(jnp.cos(angles) * rope.magnitude, jnp.sin(angles) * rope.magnitude)
