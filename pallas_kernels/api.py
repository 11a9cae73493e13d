"""The operations. Each runs on the backend that is named."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any

import jax
from jax import Array

from pallas_kernels import guards, native, xla
from pallas_kernels.composed.cascade import cascade
from pallas_kernels.formats.blocks import Matrix, array_of
from pallas_kernels.operands import (
    MOSAIC,
    Backend,
    Bounds,
    Candidates,
    Mode,
    Norms,
    RopeTable,
    Rows,
    Shared,
)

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
    rope_offset: Annotated[Array, "rows"] | None = None,
    backend: Backend,
) -> tuple[Queries, Pool, Pool, Refused]:
    """Norms and rotates Q and K, and writes K and V to the pools. Donate the pools.

    With ``v=None``, ``k`` is the projection of both K and V. With ``k=None`` too, the layer borrows
    its KV and only Q is prepared. The maths is float32, rounded once. A token is rotated by its
    position less its row's ``rope_offset``, which does not change where it is written.

    Returns Q, the two pools, and which rows were refused. A row is refused whole, before it writes
    anything, for a position that is negative, before its origin or past its pages, for a rotation
    outside the RoPE table, for a written page id outside the pool, or for CSR bounds out of order
    or range. Q is zero for padding and for refused rows.
    """
    guards.check_prep(q, k, v, k_pool, v_pool, rows, rope, norms, rope_offset, backend)
    return _load(backend).prep(
        q, k, v, k_pool, v_pool, rows, rope=rope, norms=norms, rope_offset=rope_offset
    )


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
    vacant: Annotated[Array, "rows kv_heads"] | None = None,
    backend: Backend,
) -> tuple[Queries, Annotated[Array, "tokens heads"], Refused]:
    """Causal attention over each row's pages, which already hold the queries' own keys.

    Position ``t`` sees ``t - window + 1`` (or ``rows.first_visible``) to ``t``, both included, and
    nothing before the row's origin. In decode with no window, the pages that are ``shared`` are
    read once for their group.

    A KV head does not see the first ``vacant`` slots of its row's listed pages. Those slots must
    hold finite values, such as zeros, in pages of the pool, since a backend may read them and give
    them no weight. Rows that share pages have equal counts, and a negative count is 0.

    Returns the output, the float32 log-sum-exp of the scores, and which rows were refused. Padding
    gives 0 and -inf. A row is refused for bad CSR bounds, too few pages, or a bad id among the
    pages that it must read. Its output is then meaningless, and the other rows are unharmed.
    """
    guards.check_attention(q, k_pool, v_pool, rows, window, mode, shared, vacant, backend)
    if backend == "native":
        options = {"scale": float(scale), "window": window, "mode": mode, "shared": shared}
        return native.attention(q, k_pool, v_pool, rows, vacant, **options)
    kernels = _load(backend)
    if shared is not None:
        return _cascade(kernels, scale, q, k_pool, v_pool, rows, shared, vacant)
    return kernels.attention(q, k_pool, v_pool, rows, vacant, scale=scale, window=window, mode=mode)


def best_pages(
    q: Queries, bounds: Bounds, candidates: Candidates, *, count: int, mode: Mode, backend: Backend
) -> Annotated[Array, "tokens kv_heads count"]:
    """Chooses, for each token and KV head, the pages whose bounds allow the highest scores.

    Returns places in the token's list, in order: the best ``count - 1`` earlier pages, and then
    its own. A tie goes to the older page, and a NaN ranks last.
    """
    *lists, width = candidates
    if backend == "native":
        return native.best_pages(q, bounds, *lists, count=min(count, width), width=width)
    # A loop would make a GPU's host wait in every layer of every decode step.
    at_once = backend in MOSAIC and mode == "decode"
    return xla.best_pages(q, bounds, *lists, count=min(count, width), width=width, at_once=at_once)


def project(
    x: Annotated[Array, "tokens in"],
    matrices: Sequence[Annotated[Matrix, "out in"]],
    *,
    backend: Backend,
) -> tuple[Annotated[Array, "tokens out"], ...]:
    """``x @ matrix.T`` for each matrix, accumulated and returned in float32.

    A matrix may be narrower than ``x``, or quantised. XLA makes the products for which the backend
    has no kernel.
    """
    if _multiplies_natively(backend, x, *matrices):
        return native.project(x, tuple(matrices))
    if backend in MOSAIC:
        return _load(backend).project(x, tuple(matrices), _is_on_cpu(backend))
    return xla.project(x, tuple(matrices), _is_on_cpu(backend))


def project_grouped(
    x: Annotated[Array, "rows in"],
    matrices: Annotated[Matrix, "count out in"],
    chosen: Annotated[Array, "rows"],
    *,
    backend: Backend,
) -> Annotated[Array, "rows out"]:
    """``matrices[chosen[r]] @ x[r]`` for each row, in float32. Only those matrices are read.

    A row whose choice is outside the matrices gets zeros.
    """
    if _multiplies_natively(backend, x, matrices):
        return native.project_grouped(x, matrices, chosen)
    return xla.project_grouped(x, matrices, chosen, _is_on_cpu(backend))


def _multiplies_natively(backend: Backend, x: Array, *matrices: Matrix) -> bool:
    dtypes = {array_of(y).dtype.name for y in (x, *matrices)}
    return backend == "native" and x.ndim == 2 and dtypes <= set(guards.NATIVE_DTYPES[:3])


def _is_on_cpu(backend: Backend) -> bool:
    """A Pallas step is for a GPU, even where a machine with none compiles it."""
    return backend != "pallas" and jax.default_backend() == "cpu"


@functools.partial(jax.jit, static_argnums=(0, 1))
def _cascade(
    kernels: Any,
    scale: float,
    q: Array,
    k_pool: Array,
    v_pool: Array,
    rows: Rows,
    shared: Shared,
    vacant: Array | None,
) -> tuple[Array, Array, Array]:
    def attend(q: Array, rows: Rows, mode: Mode) -> tuple[Array, Array, Array]:
        # Both passes keep each row's list of pages, and vacancies count from its start.
        return kernels.attention(
            q, k_pool, v_pool, rows, vacant, scale=scale, window=None, mode=mode
        )

    return cascade(attend, q, rows, shared, k_pool.shape[2], kernels.prefix_splits(q))


def _load(backend: Backend) -> Any:
    """Imports late, since an older JAX runs XLA but cannot import the kernels."""
    if backend not in MOSAIC:
        return native if backend == "native" else xla
    from pallas_kernels.mosaic.backend import MosaicBackend

    return MosaicBackend.named(backend)
