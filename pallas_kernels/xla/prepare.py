"""Norms, RoPE and the write to the pools."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.formats import scaled
from pallas_kernels.formats.fp8 import to_pool
from pallas_kernels.formats.scaled import Code, Pool, PoolType, Scaled, codes_of, type_of
from pallas_kernels.operands import Pools, Prepared, RopeTable, Rows
from pallas_kernels.ragged import NOWHERE, layer_pages, spans


def prep(q: Array, k: Any, v: Any, pools: Any, *operands: Any, **options: Any) -> Prepared:
    kinds: list[Any] = [(type_of(x), codes_of(x).dtype) for x in pools]
    encode = _encoder(*kinds)
    return prep_in_any_format(encode, q, k, v, pools, *operands, **options)


@functools.cache  # So that `jit` sees one function for each kind of pools.
def _encoder(*kinds: tuple[PoolType, np.dtype]) -> Callable[[Array, Array], Pools]:
    def encode(x: Array, pool_type: PoolType, dtype: np.dtype) -> Pool:
        if isinstance(pool_type, Code):
            stored = scaled.encode(x, pool_type)
            return Scaled(stored.codes.view(dtype), stored.scales, pool_type)
        return to_pool(x, dtype)

    return lambda keys, values: (encode(keys, *kinds[0]), encode(values, *kinds[1]))


@functools.partial(jax.jit, static_argnames=("encode", "v_norm", "eps"))
def prep_in_any_format(
    encode: Callable[[Array, Array], Any],
    q: Array,
    k: Array | None,
    v: Array | None,
    pool: Any,
    rows: Rows,
    rope: RopeTable | None,
    rope_offset: Array | None,
    q_norm: Array | None,
    k_norm: Array | None,
    v_norm: bool,
    eps: float,
) -> tuple[Array, Any, Array]:
    """Runs ``prep`` into a pytree of arrays ``[pages, kv_heads, page_size, ...]``.

    ``encode`` turns float32 keys and values into that pytree, with tokens and heads in front.
    """
    pool_pages, kv_heads, page_size, *_ = jax.tree.leaves(pool)[0].shape
    first_page, num_pages = layer_pages(rows.layer, pool_pages)
    span = spans(rows, len(q), page_size)
    token = jnp.arange(len(q))
    nth = token[:, None] - span.first_token
    member = (nth >= 0) & (nth < span.size)  # [tokens, rows]
    row = member.argmax(axis=1)
    position = span.start[row] + token - span.first_token[row]
    entry = span.first_entry[row] + position // page_size - span.origin[row]
    page = rows.page_indices.at[entry].get(mode="clip")

    refused = span.malformed | (member & ((page < 0) | (page >= num_pages))[:, None]).any(axis=0)
    offset = jnp.zeros_like(span.start) if rope_offset is None else rope_offset
    if rope is not None:  # Compared in a form that no offset overflows.
        turns = (offset <= span.start) & (offset >= rows.kv_lens - len(rope.cos))
        refused |= (span.size > 0) & ~turns
    live = (member & ~refused).any(axis=1)

    def norm_rope(x: Array, weight: Array | None) -> Array:
        x = x.astype(jnp.float32)
        if weight is not None:
            x = _rms_norm(x, eps) * weight.astype(jnp.float32)
        return x if rope is None else _rotate(x, rope, position - offset[row])

    q = jnp.where(live[:, None, None], norm_rope(q, q_norm), 0).astype(q.dtype)
    if k is None:
        return q, pool, refused

    v = (k if v is None else v).astype(jnp.float32)
    head = (first_page + jnp.where(live, page, 0))[:, None] * kv_heads + jnp.arange(kv_heads)
    index = jnp.where(live[:, None], head * page_size + position[:, None] % page_size, NOWHERE)
    new = encode(norm_rope(k, k_norm), _rms_norm(v, eps) if v_norm else v)
    return q, jax.tree.map(lambda old, x: _write(old, index, x), pool, new), refused


def _rms_norm(x: Array, eps: float) -> Array:
    return x * lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + eps)


def _rotate(x: Array, rope: RopeTable, position: Array) -> Array:
    a, b = jnp.split(x, 2, axis=-1)
    still = ((0, 0), (0, a.shape[-1] - rope.cos.shape[1]))
    cos = jnp.pad(rope.cos.at[position].get(mode="clip"), still, constant_values=1)[:, None]
    sin = jnp.pad(rope.sin.at[position].get(mode="clip"), still)[:, None]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def _write(pool: Array, index: Array, values: Array) -> Array:
    # One index into the leading axis: for any other form XLA transposes the whole pool.
    flat = pool.reshape(-1, *pool.shape[3:])
    return flat.at[index].set(values, mode="drop").reshape(pool.shape)
