"""Replaces a sequence's keys and values by a function of them, on pages of its own."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.pools.arrays import take_pages, write_pages, write_tokens
from jaxpaged.cache.protocols import ByHead, KeysValues, Pool, PoolFormat, Transform
from jaxpaged.cache.reading import TokenIndex
from jaxpaged.cache.storage import Origins, Storage
from jaxpaged.cache.table.group import Group
from pallas_kernels.ragged import NOWHERE

KV = TypeVar("KV", bound=Storage)


def check_transform(function: Any) -> None:
    if not callable(function):
        raise TypeError(
            f"transform takes a function(layer, keys, values), not {type(function).__name__}"
        )


def call_transform(function: Transform, layer: int, keys: ByHead, values: ByHead) -> KeysValues:
    """Calls a transform in float32. Raises ``ValueError`` if its result has the wrong shape."""
    new: Any = function(layer, keys.astype(jnp.float32), values.astype(jnp.float32))
    shapes = jax.tree.map(jnp.shape, new)
    if not isinstance(new, tuple | list) or tuple(shapes) != (keys.shape,) * 2:
        raise ValueError(
            f"a transform must return keys and values of the shape that it was given, "
            f"{keys.shape}: got {shapes} for layer {layer}"
        )
    return KeysValues(*(jnp.asarray(x, jnp.float32) for x in new))


def rewrite(
    kv: KV, slot: Array | int, indices: dict[str, TokenIndex], new: Callable[[int], KeysValues]
) -> KV:
    """Stores ``new(layer)``, which is in the order of its group's index, on new pages.

    Each pool must have room, counting the pages that the sequence alone holds.
    """
    groups, pools, pages = {}, {}, {}
    for name, index in indices.items():
        groups[name], pages[name] = _repage(kv.table.groups[name], kv.table.lengths, slot, index)
        for nth, i in enumerate(kv.spec.owners(name)):
            pools[i] = _write(kv.pools[i], pages[name], index, nth, new(i), kv.pool_format)
    origins = kv.origins and _copy_origins(kv.origins, indices[GLOBAL].pages, pages[GLOBAL])
    kv = kv.replace(table=kv.table.replace(groups=groups), pools=pools, origins=origins)
    return _with_new_summaries(kv, pages[GLOBAL]) if kv.summaries else kv


_with_new_summaries = jax.jit(Storage.with_new_summaries, donate_argnums=0)


@functools.partial(jax.jit, donate_argnums=0)
def _repage(group: Group, lengths: Array, slot: Array, index: TokenIndex) -> tuple[Group, Array]:
    row = group.get(slot)._replace(floor=lengths.at[slot].get(mode="clip"))
    group, pages = group.repage(slot, row)
    return group, pages[: len(index.pages)]


@functools.partial(jax.jit, static_argnums=5, donate_argnums=0)
def _write(
    pool: Pool,
    pages: Array,
    index: TokenIndex,
    pool_index: Array,
    new: KeysValues,
    pool_format: PoolFormat,
) -> Pool:
    offsets = index.of_pool(pool_index, new.keys.shape[1]).offsets
    nth = jnp.arange(offsets.shape[1]) - offsets[:, :1]  # Each offset's token, after vacant ones.
    filled = (nth >= 0) & (nth < (offsets != NOWHERE).sum(axis=1, keepdims=True))

    def by_offset(x: Array) -> Array:
        x = jnp.take_along_axis(x.swapaxes(0, 1), nth[..., None], axis=1, mode="clip")
        return jnp.where(filled[..., None], x, 0)

    return write_tokens(pool, pages, pool_format.encode(*map(by_offset, new)))


@functools.partial(jax.jit, donate_argnums=0)
def _copy_origins(origins: Origins, old_pages: Array, new_pages: Array) -> Origins:
    return write_pages(origins, new_pages, take_pages(origins, old_pages))
