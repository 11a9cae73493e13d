"""Sparse attention, in which each query reads only some of its row's pages.

It is any backend's attention, with a row for each token and KV head that lists the pages chosen.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.operands import Attended, Candidates, Mode, Rows
from pallas_kernels.ragged import NOWHERE, find_owners, layer_pages, spans

_BLOCK = 16  # Tokens that choose and read their pages together, outside decode.


class _Tokens(NamedTuple):
    """Where each token of the step stands in its row."""

    entry: Array  # Where its row's list of pages begins.
    length: Array  # How many listed tokens it could see, its own included; 0 to read nothing.


def sparse_attention(
    attend: Callable[..., Attended],
    choose: Callable[[Array, Candidates], Annotated[Array, "tokens kv_heads count"]],
    q: Annotated[Array, "tokens heads dim"],
    choosers: Annotated[Array, "tokens any_heads dim"],
    pool: Any,
    rows: Rows,
    chosen: Annotated[Array, "rows"] | None,
    mode: Mode,
) -> Attended:
    """Attends, and in each ``chosen`` row only to the pages that ``choose`` picks.

    Args:
        attend: Plain attention, as a function of ``q``, ``pool``, ``rows`` and ``mode=``.
        choose: Picks places in each token's list of pages, in order and ending with its own.
        q: The queries.
        choosers: The queries that ``choose`` gets. On a mesh, ``q`` may lack some of a KV head's.
        pool: A pytree of arrays ``[pages, kv_heads, page_size, ...]``.
        rows: The batch, in which every row lists the same number of entries.
        chosen: Which rows are sparse. In decode all of them are.
        mode: As for ``attention``.

    Returns:
        The output, its log-sum-exp, and which rows were refused: those that ``attention`` refuses,
        and a chosen one whose list is out of place.
    """
    if mode == "prefix" or rows.first_visible is not None:
        raise ValueError("sparse attention takes neither mode='prefix' nor first_visible")
    width, spare = divmod(len(rows.page_indices), len(rows.kv_lens))
    if spare:
        raise ValueError(
            f"rows.page_indices has {len(rows.page_indices)} entries for {len(rows.kv_lens)} rows; "
            "pad every row to the same number"
        )
    shape = jax.tree.leaves(pool)[0].shape

    def read(q: Array, choosers: Array, tokens: _Tokens) -> tuple[Array, Array]:
        earlier = jnp.maximum(tokens.length - 1, 0) // shape[2]
        best = choose(choosers, Candidates(rows.page_indices, tokens.entry, earlier, width))
        by_head = _by_head(q, pool, rows, tokens, best)
        out, lse, _ = attend(*by_head, mode=mode if mode == "invariant" else "decode")
        return out.reshape(q.shape), lse.reshape(q.shape[:2])

    tokens, row, refused = _locate(rows, len(q), shape, mode)
    if mode == "decode":
        return *read(q, choosers, tokens), refused

    if chosen is None:
        raise ValueError(f"chosen is None; in mode={mode!r} it must say which rows are sparse")
    if chosen.shape != rows.kv_lens.shape or chosen.dtype != bool:
        raise ValueError(f"chosen has shape {chosen.shape} in {chosen.dtype}; give a bool a row")
    # A row with no keys is refused at no cost, and its tokens stay where they are.
    others = rows._replace(kv_lens=jnp.where(chosen, 0, rows.kv_lens))
    out, lse, dense_refused = attend(q, pool, others, mode=mode)
    wanted = chosen[row] & (tokens.length > 0)
    # Invariant bits need one shape. Otherwise a block has room for a token of every row.
    size = _BLOCK if mode == "invariant" else min(max(_BLOCK, len(chosen)), len(q))
    [order] = jnp.nonzero(wanted, size=-(-len(q) // size) * size, fill_value=NOWHERE)

    def read_block(nth: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        block = order.reshape(-1, size)[nth]
        whole = q, choosers, tokens
        own = jax.tree.map(lambda x: x.at[block].get(mode="fill", fill_value=0), whole)
        return jax.tree.map(lambda x, new: x.at[block].set(new, mode="drop"), results, read(*own))

    out, lse = lax.fori_loop(0, -(-wanted.sum() // size), read_block, (out, lse))
    return out, lse, jnp.where(chosen, refused, dense_refused)


def _locate(
    rows: Rows, tokens: int, pool_shape: tuple[int, ...], mode: Mode
) -> tuple[_Tokens, Array, Array]:
    """Returns where the tokens stand, each one's row, and which rows are refused."""
    (_, pages), page_size = layer_pages(rows.layer, pool_shape[0]), pool_shape[2]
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
    q: Array, pool: Any, listed: Rows, tokens: _Tokens, best: Array
) -> tuple[Array, Any, Rows]:
    """Returns operands of ``attention`` in which each KV head of a page is a page of its own."""
    size, kv_heads, count = best.shape
    pool_pages, _, page_size, *_ = jax.tree.leaves(pool)[0].shape
    first_page, num_pages = layer_pages(listed.layer, pool_pages)
    page = listed.page_indices.at[tokens.entry[:, None, None] + best].get(mode="clip")
    page = first_page + jnp.clip(page, 0, num_pages - 1)  # One that reads nothing may list NOWHERE.
    skipped = jnp.maximum(-(-tokens.length // page_size) - count, 0)
    each = jnp.asarray(np.arange(size * kv_heads + 1, dtype=np.int32))  # A constant, not a launch.
    rows = Rows(
        q_indptr=each,
        kv_lens=jnp.repeat(tokens.length - skipped * page_size, kv_heads),
        page_indptr=each * count,
        page_indices=(page * kv_heads + jnp.arange(kv_heads, dtype=jnp.int32)[:, None]).ravel(),
    )
    pool = jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), pool)
    return q.reshape(size * kv_heads, -1, q.shape[2]), pool, rows
