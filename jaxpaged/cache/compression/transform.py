"""Replaces a sequence's keys and values by a function of them, on pages of its own."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpaged import validate
from jaxpaged.cache.bank import Bank
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.pools import arrays
from jaxpaged.cache.protocols import ByHead, KeysValues, Pool, PoolFormat, TransformFunction
from jaxpaged.cache.reading import Heads, TokenIndex
from jaxpaged.cache.storage import Bias, Storage
from jaxpaged.cache.table.group import Group
from pallas_kernels.ragged import NOWHERE

KV = TypeVar("KV", bound=Storage)


def check_transform(function: Any) -> None:
    if not callable(function):
        raise TypeError(
            f"transform takes a function(layer, keys, values), not {type(function).__name__}"
        )


def call_transform(
    function: TransformFunction, layer: int, keys: ByHead, values: ByHead
) -> KeysValues:
    """Calls a transform in float32. Raises ``ValueError`` if its result has the wrong shape."""
    new: Any = function(layer, keys.astype(jnp.float32), values.astype(jnp.float32))
    shapes = jax.tree.map(jnp.shape, new)
    if not isinstance(new, tuple | list) or tuple(shapes) != (keys.shape,) * 2:
        raise ValueError(
            f"a transform must return keys and values, as a pair, of the shape that it was given, "
            f"{keys.shape}: got {shapes} for layer {layer}"
        )
    return KeysValues(*(jnp.asarray(x, jnp.float32) for x in new))


def rewrite(
    kv: KV, slot: Array | int, indices: dict[str, TokenIndex], new: dict[int, KeysValues]
) -> KV:
    """Moves each layer's ``new`` tokens, in the order of its group's index, to new pages.

    Each pool must have room, counting the pages that the sequence alone holds.
    """
    if validate.is_traced(new):  # Unless every read comes before any write, XLA copies each pool.
        old_pools, new = lax.optimization_barrier((kv.pools, new))
        kv = kv.replace(pools=old_pools)
    groups, pools, biases, origins, new_heads = {}, {}, {}, kv.origins, {}
    for name, index in indices.items():
        num_pages, old = kv.table.groups[name].num_pages, index.heads
        groups[name], pages = _repage(kv.table.groups[name], kv.table.lengths, slot)
        heads = new_heads[name] = old._replace(pages=pages)
        copy = functools.partial(_copy_pages, old=old.pages, new=pages, num_pages=num_pages)
        span = index.positions.shape[2] // kv.table.page_size
        for bank in kv.spec.banks(name):
            if kv.biases:
                biases[bank.key] = copy(kv.biases[bank.key], span=span)
            # Attention weighs vacant offsets by 0, which would not cancel a stale NaN.
            pool = _clear(kv.pools[bank.key], num_pages, pages)
            for nth, layer in enumerate(bank.layers):
                bias = biases.get(bank.key)
                pool = _write(pool, bias, heads, nth, new.pop(layer), bank, kv.pool_format)
            pools[bank.key] = pool
        if name == GLOBAL and origins is not None:
            origins = copy(origins, span=span)
    table = kv.table.replace(groups=kv.table.groups | groups)
    kv = kv.replace(table=table, pools=pools, biases=biases, origins=origins)
    if not kv.summaries:
        return kv
    span = indices[GLOBAL].positions.shape[2] // kv.table.page_size
    return _with_new_summaries(kv, new_heads[GLOBAL].pages[:span])


_with_new_summaries = jax.jit(Storage.with_new_summaries, donate_argnums=0)
_clear = jax.jit(arrays.clear_pages, static_argnums=1, donate_argnums=0)


@functools.partial(jax.jit, donate_argnums=0)
def _repage(group: Group, lengths: Array, slot: Array) -> tuple[Group, Array]:
    return group.repage(slot, group.get(slot)._replace(floor=lengths.at[slot].get(mode="clip")))


@functools.partial(jax.jit, static_argnums=(5, 6), donate_argnums=0)
def _write(
    pool: Pool,
    bias: Bias | None,
    heads: Heads,
    nth: Array,
    new: KeysValues,
    bank: Bank,
    pool_format: PoolFormat,
) -> Pool:
    ids = heads.vectors(bank, pool, jnp.arange(len(new.keys)), nth)
    if bias is not None:  # A gap in a past stays zero, whatever the function has made of it.
        ids = jnp.where(arrays.take_vectors(bank, bias, ids) == -jnp.inf, NOWHERE, ids)
    by_head = (x.swapaxes(0, 1).repeat(bank.copies, axis=0) for x in new)
    return arrays.put_vectors(bank, pool, ids, pool_format.encode(*by_head))


@functools.partial(jax.jit, static_argnames=("num_pages", "span"), donate_argnums=0)
def _copy_pages(pools: Any, old: Array, new: Array, num_pages: int, span: int) -> Any:
    block = arrays.take_block(pools, num_pages, old[:span])
    return arrays.write_block(pools, num_pages, new[:span], block)
