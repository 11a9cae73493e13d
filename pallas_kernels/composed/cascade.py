"""Decode for rows that begin with the same pages: those are read once, for all their queries.

It is two passes of any backend's attention, over the shared pages and over the rest, which are
merged by their log-sum-exps.
"""

from collections.abc import Callable
from typing import Annotated

import jax.numpy as jnp
from jax import Array

from pallas_kernels.operands import Attended, Packed, Rows, Shared

MIN_SHARED_PAGES = 8  # Fewer do not pay for the second pass.


def find_shared(pages: Annotated[Array, "rows width"], full: Annotated[Array, "rows"]) -> Shared:
    """Groups rows by their common first pages, of the ``full`` that lie before each one's query.

    A row joins the first with which it shares the longer one's middle page. Less would save little,
    and would shorten what the rest of the group shares.
    """
    row, middle = jnp.arange(len(pages)), jnp.maximum(full, full[:, None]) // 2
    theirs = pages.at[row, middle].get(mode="clip")
    joins = (theirs == theirs.T) & (middle < jnp.minimum(full, full[:, None]))
    leader = jnp.where(full > 0, joins.argmax(axis=1), row)
    nth = jnp.arange(pages.shape[1])
    common = jnp.where(pages == pages[leader], pages.shape[1], nth).min(axis=1)
    common = jnp.minimum(common, jnp.minimum(full, full[leader]))
    together = leader[:, None] == leader
    common = jnp.where(together, common, pages.shape[1]).min(axis=1)
    worthwhile = (together.sum(axis=1) > 1) & (common >= MIN_SHARED_PAGES)
    return Shared(leader.astype(jnp.int32), jnp.where(worthwhile, common, 0).astype(jnp.int32))


def cascade(
    attend: Callable,
    q: Array,
    rows: Rows,
    packed: Packed | None,
    shared: Shared,
    page_size: int,
    splits: int,
) -> Attended:
    """Decodes with ``attend(q, rows=, packed=, mode=)``, in up to ``splits`` of the shared pages.

    Every member's row lists those pages, so the n-th member's row stands for the n-th split, and
    takes the queries of the whole group. The splits divide the packed runs too.
    """
    count, size = len(rows.kv_lens), len(q)
    token = jnp.arange(size)
    row_of = jnp.minimum((token[:, None] >= rows.q_indptr[1:]).sum(axis=1), count - 1)
    member = (jnp.diff(rows.q_indptr) == 1) & (shared.pages > 0)
    pages = jnp.where(member, shared.pages, 0)
    origin = 0 if rows.page_origin is None else rows.page_origin
    own_rows = rows._replace(first_visible=((origin + pages) * page_size)[row_of])
    own_packed = packed and packed._replace(length=packed.length * ~member[:, None])
    own = attend(q, rows=own_rows, packed=own_packed, mode="decode")

    together = (shared.leader[:, None] == shared.leader) & member & member[:, None]
    rank, members = jnp.tril(together, -1).sum(axis=1), together.sum(axis=1)
    span = jnp.maximum(-(-pages // jnp.clip(members, 1, splits)), 1)
    serves = rank * span < pages
    q_indptr = jnp.cumulative_sum(members * serves, dtype=jnp.int32, include_initial=True)

    # place[r, s] is where row r's query stands among those of split s.
    split = jnp.arange(splits)
    servers = (together & serves)[:, None] & (rank == split[:, None])
    server, used = servers.argmax(axis=2), servers.any(axis=2)
    place = jnp.where(used, q_indptr[server] + rank[:, None], count * splits)

    def spread(values: Array) -> Array:
        return jnp.zeros(count * splits, jnp.int32).at[place].set(values, mode="drop")

    prefix_rows = Rows(
        q_indptr,
        (jnp.minimum((rank + 1) * span, pages) * page_size).astype(jnp.int32),
        rows.page_indptr,
        rows.page_indices,
        first_visible=spread(split * span[:, None] * page_size),
        layer=rows.layer,
    )
    out, lse, refused = attend(
        q[spread(rows.q_indptr[:-1, None])],
        rows=prefix_rows,
        packed=packed and _part(packed, rank, jnp.maximum(-(-pages // span), 1)),
        mode="prefix",
    )

    used_by_token = used[row_of] & (token < rows.q_indptr[-1])[:, None]
    parts = out.at[place[row_of]].get(mode="clip"), lse.at[place[row_of]].get(mode="clip")
    out, lse = _merge(
        jnp.concatenate([own[0][:, None], parts[0]], axis=1),
        jnp.concatenate([own[1][:, None], parts[1]], axis=1),
        jnp.pad(used_by_token, ((0, 0), (1, 0)), constant_values=True),
    )
    return out.astype(q.dtype), lse, own[2] | (used & refused[server]).any(axis=1)


def _part(packed: Packed, nth: Annotated[Array, "rows"], parts: Annotated[Array, "rows"]) -> Packed:
    """Returns the ``nth`` of about equal ``parts`` of each run."""
    count = jnp.maximum(packed.length, 0)
    size = -(-count // parts[:, None])
    skipped = nth[:, None] * size
    return Packed(packed.first + skipped, jnp.minimum(size, count - skipped))


def _merge(
    out: Annotated[Array, "rows parts heads dim"],
    lse: Annotated[Array, "rows parts heads"],
    used: Annotated[Array, "rows parts"],
) -> tuple[Array, Array]:
    """Combines attention over disjoint keys, in float32. Unused parts may hold anything."""
    lse = jnp.where(used[..., None], lse, -jnp.inf)
    top = jnp.maximum(lse.max(axis=1), -1e30)
    weights = jnp.exp(lse - top[:, None])
    total = weights.sum(axis=1)
    out = jnp.where(used[..., None, None], out * weights[..., None], 0).sum(axis=1)
    return out / jnp.maximum(total, 1e-30)[..., None], top + jnp.log(total)
