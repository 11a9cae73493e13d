"""The two operations. Each checks its operands, then runs on the backend that is named."""

import functools
from typing import Annotated, Any

import jax
from jax import Array

from pallas_kernels import guards
from pallas_kernels.cascade import cascade
from pallas_kernels.operands import Backend, Mode, Norms, RopeTable, Rows, Shared

Queries = Annotated[Array, "tokens heads dim"]
Pool = Annotated[Array, "pages kv_heads page_size dim"]
Refused = Annotated[Array, "rows"]


def prep(
    q: Queries,
    k: Annotated[Array, "tokens kv_heads dim"] | None,
    v: Annotated[Array, "tokens kv_heads dim"] | None,
    k_pool: Pool,
    v_pool: Pool,
    rows: Rows,
    *,
    rope: RopeTable | None = None,
    norms: Norms = Norms(),  # noqa: B008 (immutable)
    backend: Backend,
) -> tuple[Queries, Pool, Pool, Refused]:
    """Norms and rotates Q and K, and writes K and V to the pools. Donate the pools.

    With ``v=None``, ``k`` is the projection of both K and V. With ``k=None`` too, the layer borrows
    its KV and only Q is prepared. The maths is float32, rounded once.

    Returns Q, the two pools, and which rows were refused. A row is refused whole, before it writes
    anything, for a position that is negative, outside the RoPE table, before its origin or past its
    pages, for a written page id outside the pool, or for CSR bounds out of order or range. Q is
    zero for padding and for refused rows.
    """
    guards.check_prep(q, k, v, k_pool, v_pool, rows, rope, norms, backend)
    return _load(backend).prep(q, k, v, k_pool, v_pool, rows, rope=rope, norms=norms)


def attention(
    q: Queries,
    k_pool: Pool,
    v_pool: Pool,
    rows: Rows,
    *,
    scale: float,
    window: int | None = None,
    mode: Mode = "mixed",
    shared: Shared | None = None,
    backend: Backend,
) -> tuple[Queries, Annotated[Array, "tokens heads"], Refused]:
    """Causal attention over each row's pages, which already hold the queries' own keys.

    Position ``t`` sees ``t - window + 1`` (or ``rows.first_visible``) to ``t``, both included, and
    nothing before the row's origin. In decode with no window, the pages that are ``shared`` are
    read once for their group.

    Returns the output, the float32 log-sum-exp of the scores, and which rows were refused. Padding
    gives 0 and -inf. A row is refused for bad CSR bounds, too few pages, or a bad id among the
    pages that it must read. Its output is then meaningless, and the other rows are unharmed.
    """
    guards.check_attention(q, k_pool, v_pool, rows, window, mode, shared, backend)
    kernels = _load(backend)
    if shared is not None:
        return _cascade(kernels, scale, q, k_pool, v_pool, rows, shared)
    return kernels.attention(q, k_pool, v_pool, rows, scale=scale, window=window, mode=mode)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _cascade(
    kernels: Any, scale: float, q: Array, k_pool: Array, v_pool: Array, rows: Rows, shared: Shared
) -> tuple[Array, Array, Array]:
    def attend(q: Array, rows: Rows, mode: Mode) -> tuple[Array, Array, Array]:
        return kernels.attention(q, k_pool, v_pool, rows, scale=scale, window=None, mode=mode)

    return cascade(attend, q, rows, shared, k_pool.shape[2], kernels.prefix_splits(q))


def _load(backend: Backend) -> Any:
    """Imports late, since an older JAX runs XLA but cannot import the kernels."""
    if backend == "xla":
        from pallas_kernels import xla

        return xla
    from pallas_kernels.mosaic.backend import MosaicBackend

    return MosaicBackend.named(backend)
