"""Quest: a query reads only the pages whose least and greatest keys allow the highest scores.

It is any backend's attention, with a row for each token and KV head that lists the pages chosen.
"""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import guards, native, xla
from pallas_kernels.api import Pool, Queries, Refused, attention
from pallas_kernels.formats.fp8 import from_pool, to_pool
from pallas_kernels.operands import MOSAIC, Backend, Bounds, Mode, Rows
from pallas_kernels.ragged import NOWHERE, find_owners, spans

__all__ = ["Bounds", "empty_bounds", "sparse_attention", "update_bounds"]

_BLOCK = 16  # Tokens that choose and read their pages together, outside decode.


class _Tokens(NamedTuple):
    """One value a token."""

    entry: Array  # Where its row's list of pages begins.
    length: Array  # How many listed slots it could see, its own included; 0 to read nothing.


def empty_bounds(k_pool: Pool) -> Bounds:
    """Bounds for a pool that has no full page yet."""
    pages, kv_heads, _, dim = k_pool.shape
    return Bounds(*(jnp.zeros((pages, kv_heads, dim), k_pool.dtype) for _ in Bounds._fields))


@jax.jit
def update_bounds(bounds: Bounds, k_pool: Pool, pages: Annotated[Array, "n"]) -> Bounds:
    """Recomputes these pages' bounds, and skips ``NOWHERE``. Donate the bounds.

    A page needs it once it is full. Until then it is a query's newest, which is always read.
    """
    guards.check_bounds(bounds, k_pool)
    keys = from_pool(k_pool.at[pages].get(mode="clip")).astype(jnp.float32)

    def store(old: Array, new: Array) -> Array:
        return old.at[pages].set(to_pool(new, old.dtype), mode="drop", wrap_negative_indices=False)

    return Bounds(store(bounds.least, keys.min(axis=2)), store(bounds.greatest, keys.max(axis=2)))


def sparse_attention(
    q: Queries,
    k_pool: Pool,
    v_pool: Pool,
    bounds: Bounds,
    rows: Rows,
    chosen: Annotated[Array, "rows"] | None,
    *,
    pages: int,
    scale: float,
    mode: Mode = "mixed",
    choosers: Annotated[Array, "tokens any_heads dim"] | None = None,
    backend: Backend,
) -> tuple[Queries, Refused]:
    """As ``attention``, but in a ``chosen`` row each token reads ``pages`` pages for each KV head.

    They are its own, and the earlier ones that bound the score of any of the head's queries
    highest. A tie goes to the older page, and a NaN ranks last. In decode every row is chosen.
    Where ``q`` has only some of each KV head's queries, ``choosers`` has them all.

    Every row lists the same number of entries. Returns the output, and which rows were refused:
    those that ``attention`` refuses, and a chosen one whose list is out of place.
    """
    guards.check_sparse(q, k_pool, v_pool, bounds, rows, chosen, pages, mode, backend)
    operands = q, q if choosers is None else choosers, k_pool, v_pool, bounds, rows, chosen
    return _sparse_attention(*operands, pages, scale, mode, backend)


@functools.partial(jax.jit, static_argnames=("pages", "scale", "mode", "backend"))
def _sparse_attention(
    q: Array,
    choosers: Array,
    k_pool: Array,
    v_pool: Array,
    bounds: Bounds,
    rows: Rows,
    chosen: Array,
    pages: int,
    scale: float,
    mode: Mode,
    backend: Backend,
) -> tuple[Array, Array]:
    width = len(rows.page_indices) // len(rows.kv_lens)
    run = functools.partial(attention, scale=scale, backend=backend)

    def read(q: Array, choosers: Array, tokens: _Tokens) -> Array:
        earlier = jnp.maximum(tokens.length - 1, 0) // k_pool.shape[2]
        operands = choosers, bounds, rows.page_indices, tokens.entry, earlier
        if backend == "native":
            best = native.best_pages(*operands, count=min(pages, width), width=width)
        else:  # A loop would make a GPU's host wait in every layer of every decode step.
            at_once = backend in MOSAIC and mode == "decode"
            best = xla.best_pages(*operands, count=min(pages, width), width=width, at_once=at_once)
        by_head = _by_head(q, k_pool, v_pool, rows.page_indices, tokens, best)
        return run(*by_head, mode=mode if mode == "invariant" else "decode")[0].reshape(q.shape)

    tokens, row, refused = _locate(rows, len(q), k_pool.shape, mode)
    if mode == "decode":
        return read(q, choosers, tokens), refused

    # A row with no keys is refused at no cost, and its tokens stay where they are.
    others = rows._replace(kv_lens=jnp.where(chosen, 0, rows.kv_lens))
    out, _, unread = run(q, k_pool, v_pool, others, mode=mode)
    wanted = chosen[row] & (tokens.length > 0)
    # Invariant bits need one shape. Otherwise a block has room for a token of every row.
    size = _BLOCK if mode == "invariant" else min(max(_BLOCK, len(chosen)), len(q))
    [order] = jnp.nonzero(wanted, size=-(-len(q) // size) * size, fill_value=NOWHERE)

    def read_block(nth: Array, out: Array) -> Array:
        block = order.reshape(-1, size)[nth]
        whole = q, choosers, tokens
        own = jax.tree.map(lambda x: x.at[block].get(mode="fill", fill_value=0), whole)
        return out.at[block].set(read(*own), mode="drop")

    out = lax.fori_loop(0, -(-wanted.sum() // size), read_block, out)
    return out, jnp.where(chosen, refused, unread)


def _locate(
    rows: Rows, tokens: int, pool_shape: tuple[int, ...], mode: Mode
) -> tuple[_Tokens, Array, Array]:
    """Also returns each token's row, and the refusals. The layers of a step share all this."""
    pages, _, page_size, _ = pool_shape
    span = spans(rows, tokens, page_size)
    listed = rows.page_indices.reshape(len(rows.kv_lens), -1)
    count, width = listed.shape
    used = jnp.arange(width) <= ((rows.kv_lens - 1) // page_size - span.origin)[:, None]
    bad = (used & ((listed < 0) | (listed >= pages))).any(axis=1)
    bad |= (span.first_entry != jnp.arange(count) * width) | (jnp.diff(rows.page_indptr) > width)
    refused = span.malformed | (bad & (span.size > 0)) | ((span.size > 1) & (mode == "decode"))
    row, nth, live = find_owners(span.first_token, jnp.where(refused, 0, span.size), tokens)
    length = (span.start - span.origin * page_size)[row] + nth + 1
    return _Tokens(row * width, jnp.where(live, length, 0)), row, refused


def _by_head(
    q: Array, k_pool: Array, v_pool: Array, page_indices: Array, tokens: _Tokens, best: Array
) -> tuple[Array, Array, Array, Rows]:
    """The operands of ``attention``, in which every KV head of a page is a page of its own."""
    size, kv_heads, count = best.shape
    page_size, dim = k_pool.shape[2:]
    page = page_indices.at[tokens.entry[:, None, None] + best].get(mode="clip")
    page = jnp.clip(page, 0, len(k_pool) - 1)  # A token that reads nothing may list NOWHERE.
    skipped = jnp.maximum(-(-tokens.length // page_size) - count, 0)
    each = jnp.asarray(np.arange(size * kv_heads + 1, dtype=np.int32))  # A constant, not a launch.
    rows = Rows(
        q_indptr=each,
        kv_lens=jnp.repeat(tokens.length - skipped * page_size, kv_heads),
        page_indptr=each * count,
        page_indices=(page * kv_heads + jnp.arange(kv_heads, dtype=jnp.int32)[:, None]).ravel(),
    )
    k_pool, v_pool = (pool.reshape(-1, 1, page_size, dim) for pool in (k_pool, v_pool))
    return q.reshape(size * kv_heads, -1, dim), k_pool, v_pool, rows
