"""Runs a ``SparseAttention`` method on one layer's pool, and keeps its summaries up to date.

Each function is jitted, so that a model's layers share one trace.
"""

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpaged.cache.pools.arrays import take_pages
from jaxpaged.cache.protocols import Pool, PoolFormat, SparseAttention
from jaxpaged.cache.spec import KVSpec
from pallas_kernels import Layer, Rows
from pallas_kernels.composed.sparse import sparse_attention
from pallas_kernels.operands import Attended, Backend, Mode


def summarised_layers(method: SparseAttention | None, spec: KVSpec) -> list[int]:
    """Returns the layers whose pools the method reads, and whose pages so need summaries."""
    return sorted({spec.owner(layer) for layer in method.layers(spec)}) if method else []


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def empty_summaries(
    method: SparseAttention, pool_format: PoolFormat, pages: int, pool: Pool
) -> Any:
    """Returns the summaries of a layer's ``pages``, none of which is full yet."""
    own = jax.tree.map(lambda x: x[:pages], pool)
    return jax.tree.map(jnp.zeros_like, method.summarise(pool_format.decode(own).keys))


@functools.partial(jax.jit, static_argnums=(0, 1))
def update_summaries(
    method: SparseAttention,
    pool_format: PoolFormat,
    summaries: Any,
    pool: Pool,
    layer: Layer | None,
    pages: Annotated[Array, "n"],
) -> Any:
    """Summarises these pages again, and skips ``NOWHERE``.

    A page needs it once it is full. Until then it is a query's newest, which is always read.
    """
    return jax.tree.map(
        lambda old, new: old.at[pages].set(new, mode="drop", wrap_negative_indices=False),
        summaries,
        method.summarise(pool_format.decode(take_pages(pool, pages, layer)).keys),
    )


@functools.partial(jax.jit, static_argnames=("method", "pool_format", "scale", "mode", "backend"))
def attend(
    method: SparseAttention,
    pool_format: PoolFormat,
    q: Annotated[Array, "tokens heads dim"],
    choosers: Annotated[Array, "tokens any_heads dim"],
    pool: Pool,
    summaries: Any,
    rows: Rows,
    sparse_rows: Annotated[Array, "rows"] | None,
    *,
    scale: float,
    mode: Mode,
    backend: Backend,
    bias: Annotated[Array, "pages kv_heads page_size"] | None = None,
) -> Attended:
    """Returns what plain attention does. See ``sparse_attention`` for the arguments."""

    def plain(q: Array, paged: tuple[Pool, Array | None], rows: Rows, mode: Mode) -> Attended:
        options = {"scale": scale, "mode": mode, "backend": backend, "bias": paged[1]}
        return pool_format.attention(q, paged[0], rows, **options)  # type: ignore[arg-type]

    def choose(q: Array, candidates: Any) -> Array:
        return method.choose(q, summaries, candidates, mode, backend)

    return sparse_attention(plain, choose, q, choosers, (pool, bias), rows, sparse_rows, mode)
