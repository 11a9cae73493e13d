"""The operations, and the table of the backends that run them."""

from collections.abc import Callable, Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import guards, xla
from pallas_kernels.formats.blocks import Matrix
from pallas_kernels.formats.scaled import Pool
from pallas_kernels.native import calls as native
from pallas_kernels.operands import (
    Backend,
    Bounds,
    Candidates,
    Kernels,
    Mode,
    Norms,
    Packed,
    RopeTable,
    Rows,
    Shared,
    StateRows,
)
from pallas_kernels.target import find_target
from pallas_kernels.xla import delta

Queries = Annotated[Array, "tokens heads dim"]
Refused = Annotated[Array, "rows"]


def _mosaic(backend: Backend, on_cpu: bool) -> Kernels:
    from pallas_kernels.mosaic.backend import kernels  # An older JAX cannot import them.

    return kernels(find_target(backend), xla.kernels(on_cpu))


_BACKENDS: dict[Backend, Callable[[], Kernels]] = {
    "xla": lambda: xla.kernels(on_cpu=jax.default_backend() == "cpu"),
    "native": lambda: native.KERNELS,
    "pallas": lambda: _mosaic("pallas", on_cpu=False),  # Even where a CPU compiles it.
    "interpret": lambda: _mosaic("interpret", on_cpu=jax.default_backend() == "cpu"),
}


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
    """Norms and rotates Q and K in float32, and writes K and V to their pages.

    Args:
        q, k, v: The new tokens. With ``v=None``, ``k`` is the projection of both K and V. With
            ``k=None`` too, only Q is prepared.
        k_pool, v_pool: The pages: floats of one dtype, or both ``Scaled``. Donate them, or XLA
            copies them.
        rows: Each row's tokens and pages.
        rope, norms: The rotation, and the norms that come before it.
        rope_offset: What each row subtracts from its positions, for the rotation only.
        backend: "xla", "native", "pallas" or "interpret".

    Returns:
        Q, the two pools, and which rows were refused: for bad CSR bounds, a position outside the
        row's pages or the RoPE table, or a page id outside the pool. A refused row writes nothing,
        and its Q is zero, as that of padding is.

    Raises:
        ValueError: A shape or dtype is wrong, or the backend cannot run it here.
    """
    guards.check_batch(q, k_pool, v_pool, rows, backend)
    guards.check_new_tokens(q, k, v, k_pool, norms)
    guards.check_rope(rope, rope_offset, rows, q.shape[2])
    operands = q, k, v, (k_pool, v_pool), rows, rope, rope_offset, norms.q, norms.k
    q, pools, refused = _BACKENDS[backend]().prep(*operands, v_norm=norms.v, eps=norms.eps)
    return q, *pools, refused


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
    packed: Packed | None = None,
    bias: Annotated[Array, "pages kv_heads page_size"] | None = None,
    backend: Backend,
) -> tuple[Queries, Annotated[Array, "tokens heads"], Refused]:
    """Computes causal attention over each row's pages, which already hold the queries' own keys.

    Args:
        q, k_pool, v_pool, rows, backend: As for ``prep``.
        scale: The factor of the scores.
        window: Position ``t`` sees ``t - window + 1`` to ``t``, both included.
        mode: "mixed" takes any rows, and "decode" rows of one query. "invariant" makes a query's
            bits independent of chunks and of other rows. In "prefix", the queries come after
            their row's ``kv_lens`` keys, and each sees up to the last.
        shared: Pages that are read once for a group of rows, in decode with no window.
        vacant: How many tokens each KV head skips at the front of its row's pages. Those must
            hold finite values. Rows that share pages have equal counts. A negative count is 0.
        packed: More keys that each KV head sees, whatever the window. The pages that hold them
            should be vacant. Rows that share pages have equal runs.
        bias: A float32 pool with a number for each key, which is added to its scaled scores.
            ``-inf`` hides a key, whose vectors must still be finite.

    Returns:
        The output, the float32 log-sum-exp of the scores, and which rows were refused: for bad CSR
        bounds, too few pages, a bad page id, or a packed run outside the row's list. A refused
        row's output is meaningless, and other rows are unharmed. Padding gives 0 and -inf.

    Raises:
        ValueError: An argument is wrong, or the backend cannot run it here.
    """
    guards.check_batch(q, k_pool, v_pool, rows, backend)
    guards.check_attention(k_pool, rows, window, mode, shared, vacant, packed)
    guards.check_bias(k_pool, bias, scale)
    operands = q, (k_pool, v_pool), bias, rows, vacant, packed, shared
    return _BACKENDS[backend]().attention(*operands, scale=float(scale), window=window, mode=mode)


def best_pages(
    q: Queries, bounds: Bounds, candidates: Candidates, *, count: int, mode: Mode, backend: Backend
) -> Annotated[Array, "tokens kv_heads count"]:
    """Chooses, for each token and KV head, the pages whose bounds allow the highest scores.

    Returns places in the token's list, in order: the best ``count - 1`` earlier pages, and then
    its own, which fills the rest. A tie goes to the older page, and a NaN ranks last.
    """
    count = min(count, candidates.width)
    return _BACKENDS[backend]().best_pages(q, bounds, candidates, count=count, mode=mode)


def project(
    x: Annotated[Array, "tokens in"],
    matrices: Sequence[Annotated[Matrix, "out in"]],
    *,
    backend: Backend,
) -> tuple[Annotated[Array, "tokens out"], ...]:
    """Returns ``x @ matrix.T`` in float32 for each matrix, which may be narrower or quantised.

    XLA does the matmuls for which the backend has no kernel.
    """
    return _BACKENDS[backend]().project(x, tuple(matrices))


def project_grouped(
    x: Annotated[Array, "rows in"],
    matrices: Annotated[Matrix, "count out in"],
    chosen: Annotated[Array, "rows"],
    *,
    backend: Backend,
) -> Annotated[Array, "rows out"]:
    """Returns ``matrices[chosen[r]] @ x[r]`` in float32 for each row, or zeros for a bad choice."""
    return _BACKENDS[backend]().project_grouped(x, matrices, chosen)


def convolve(
    x: Annotated[Array, "tokens channels"],
    weight: Annotated[Array, "channels width"],
    pool: Annotated[Array, "pages width-1 channels"],
    rows: StateRows,
    *,
    backend: Backend,
) -> tuple[Annotated[Array, "tokens channels"], Array]:
    """Convolves each channel of each row with its last ``width`` inputs, in float32.

    ``weight[:, -1]`` multiplies a token's own input. A state is the inputs before a row's tokens,
    oldest first. Returns the output in the dtype of ``x``, with zeros on padding, and the pool.
    """
    guards.check_convolution(x, weight, pool, rows)
    return _BACKENDS[backend]().convolve(x, weight.astype(jnp.float32), pool, rows)


def delta_rule(
    q: Annotated[Array, "tokens key_heads key_dim"],
    k: Annotated[Array, "tokens key_heads key_dim"],
    v: Annotated[Array, "tokens heads value_dim"],
    log_decay: Annotated[Array, "tokens heads"],
    beta: Annotated[Array, "tokens heads"],
    pool: Annotated[Array, "pages heads key_dim value_dim"],
    rows: StateRows,
    *,
    mode: Mode = "mixed",
    backend: Backend,
) -> tuple[Annotated[Array, "tokens heads value_dim"], Array]:
    """Runs the gated delta rule along each row, in float32. ``xla/delta.py`` defines it.

    ``mode`` is as for ``attention``. Returns the float32 output, with zeros on padding, and the
    pool. Donate that, or XLA copies it.
    """
    tokens = delta.Tokens(*(x.astype(jnp.float32) for x in (q, k, v, log_decay, beta)))
    guards.check_delta_rule(*tokens, pool, rows)
    return _BACKENDS[backend]().delta_rule(tokens, pool, rows, mode=mode)
