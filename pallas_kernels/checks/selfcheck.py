"""Runs each kernel on one small case, so that a card they have never met cannot fail silently."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from pallas_kernels import api
from pallas_kernels.checks import reference
from pallas_kernels.formats.blocks import WORD, BlockType, Quantised
from pallas_kernels.formats.scaled import Code, KvType, Scaled, encode, is_mixed
from pallas_kernels.operands import Backend, Layer, Mode, Norms, Packed, RopeTable, Rows, Shared

_PREFILL_TILE = 128  # The most pairs of a query and a head in one tile of any prefill kernel.
_MOST_ERROR = {Code.INT8: 0.015, Code.FP8: 0.0625, Code.INT4: 0.16}  # For normal numbers.
PACKED_LAYERS = 3  # In the pools of `make_packed_case`.


class KernelMismatchError(RuntimeError):
    """A kernel ran, and disagreed with the reference."""


class Case(NamedTuple):
    """The operands of ``attention``, as NumPy arrays."""

    q: np.ndarray
    k_pool: np.ndarray | Scaled
    v_pool: np.ndarray | Scaled
    rows: Rows


class PackedRow(NamedTuple):
    """One row of ``make_packed_case``."""

    front: int  # Its first pages, which are vacant and hold the runs.
    tokens: int  # That follow those pages.
    queries: int
    runs: Sequence[tuple[int, int]]  # Each KV head's first packed token, and how many it has.


def check_kernels(
    backend: Backend,
    *,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    window: int | None,
    page_size: int,
    dtype: DTypeLike,
    kv_dtype: KvType,
) -> None:
    """Raises, with the reason, unless every kernel matches the reference.

    Safe to call while a ``jit`` is tracing. On an error from the driver, Mosaic aborts the process.
    """

    def case(*requests: tuple[int, int]) -> Case:
        shape = q_heads, kv_heads, head_dim
        return make_case(requests, *shape, window, page_size, dtype, kv_dtype, padding=1)

    def run() -> None:
        # Long enough to refill every pipeline and to split, and past the window if that is cheap.
        long = 400 + (window if window is not None and window <= 4096 else 0)
        _check_prep(backend, _as_second_layer(case((page_size - 2, 3), (0, 0), (long, 1))))
        check_attention(backend, "decode", case((long, 1), (0, 0), (4, 1)), window)
        # A whole tile and part of the next, so that every warp of every warpgroup is compared.
        queries = _PREFILL_TILE * kv_heads // q_heads + 5
        check_attention(backend, "invariant", case((long, queries), (0, 0), (0, 3)), window)
        if window is None:
            _check_cascade(backend, case((long, 1), (long + 20, 1), (0, 0), (4, 1)))
        rows = [_uneven_row(count, kv_heads, page_size) for count in (1, queries)]
        packed, edits = make_packed_case(rows, q_heads, head_dim, page_size, dtype, kv_dtype)
        check_attention(backend, "mixed", packed, window, **edits)
        check_attention(backend, "mixed", packed, window, **edits, bias=make_bias(packed))
        _check_matmul(backend, dtype)

    # A new thread is outside the caller's trace, and outside any mesh that it has set.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()


def make_case(
    requests: Sequence[tuple[int, int]],
    q_heads: int,
    kv_heads: int,
    dim: int,
    window: int | None = None,
    page_size: int = 16,
    dtype: DTypeLike = jnp.bfloat16,
    kv_dtype: KvType | None = None,
    *,
    padding: int = 0,
) -> Case:
    """Builds rows of (cached, new) tokens on scattered pages, with NaN wherever no query looks.

    With a window, each row has released the pages that it no longer needs.
    """
    rng = np.random.default_rng(0)
    cached, new = np.array(requests).T
    lengths = cached + new
    oldest = np.maximum(cached - window + 1, 0) if window else 0 * cached
    origin = oldest // page_size
    pages = -(-lengths // page_size) - origin
    ids = rng.permutation(pages.sum() + 2)[:-1]
    fields = np.cumsum([0, *new]), lengths, np.cumsum([0, *pages]), ids, origin if window else None
    rows = Rows(*jax.tree.map(np.int32, fields))
    pools = np.full((2, len(ids) + 1, kv_heads, page_size, dim), np.nan, np.float32)
    for row in np.flatnonzero(new).tolist():
        page, slot = reference.locate(rows, row, np.arange(oldest[row], lengths[row]), page_size)
        pools[:, page, :, slot] = rng.standard_normal((len(page), 2, kv_heads, dim))
    q = np.full((new.sum() + padding, q_heads, dim), np.nan, np.float32)
    q[: new.sum()] = rng.standard_normal((new.sum(), q_heads, dim))
    k_pool, v_pool = _stored(pools, kv_dtype or dtype)
    return Case(q.astype(dtype), k_pool, v_pool, rows)


def make_packed_case(
    rows: Sequence[PackedRow],
    q_heads: int,
    dim: int,
    page_size: int = 16,
    dtype: DTypeLike = jnp.bfloat16,
    kv_dtype: KvType | None = None,
    *,
    layer: int = 1,
    width: int | None = None,
) -> tuple[Case, dict[str, Any]]:
    """Builds rows in one of several layers, with NaN in every token that no head owns.

    Each row lists ``width`` pages, by default as many as the longest needs. Also returns
    ``attention``'s ``vacant`` and ``packed``.
    """
    rng = np.random.default_rng(0)
    fronts, tokens, queries, runs = (np.array(x, np.int32) for x in zip(*rows, strict=True))
    width, kv_heads = width or int((fronts - (-tokens // page_size)).max()), runs.shape[1]
    lists = rng.permutation(len(rows) * width).reshape(-1, width)
    pools = np.full((2, PACKED_LAYERS, lists.size, kv_heads, page_size, dim), np.nan, np.float32)
    for row, head in np.ndindex(len(rows), kv_heads):
        first, count = runs[row, head].tolist()
        nth, its_layer, its_head, offset = np.unravel_index(
            first + np.arange(count), (width, PACKED_LAYERS, kv_heads, page_size)
        )
        pools[:, its_layer, lists[row, nth], its_head, offset] = rng.normal(size=(2, len(nth), dim))
        nth, offset = np.divmod(fronts[row] * page_size + np.arange(int(tokens[row])), page_size)
        pools[:, layer, lists[row, nth], head, offset] = rng.normal(size=(2, len(nth), dim))
    origin, starts = 7 * np.arange(len(rows)), width * np.arange(len(rows) + 1)
    lengths = (origin + fronts) * page_size + tokens
    fields = np.cumsum([0, *queries]), lengths, starts, lists.ravel(), origin, None
    batch = Rows(*jax.tree.map(np.int32, (*fields, Layer(layer, PACKED_LAYERS))))  # type: ignore[arg-type]
    q = rng.normal(size=(queries.sum() + 1, q_heads, dim)).astype(dtype)
    k_pool, v_pool = _stored(pools.reshape(2, -1, kv_heads, page_size, dim), kv_dtype or dtype)
    vacant = np.repeat(fronts[:, None] * page_size, kv_heads, axis=1)
    packed = Packed(*np.moveaxis(runs, 2, 0))
    return Case(q, k_pool, v_pool, batch), {"vacant": vacant, "packed": packed}


def make_bias(case: Case) -> np.ndarray:
    """Returns a bias that hides a tenth of a case's keys, and is NaN wherever they are."""
    rng, unused = np.random.default_rng(3), np.isnan(reference.as_floats(case.k_pool)[..., 0])
    bias = np.where(rng.random(unused.shape) < 0.1, -np.inf, rng.normal(size=unused.shape))
    return np.where(unused, np.nan, bias).astype(np.float32)


def _stored(pools: np.ndarray, kv_dtype: KvType) -> list[Any]:
    if not isinstance(kv_dtype, tuple):
        return list(pools.astype(kv_dtype))
    return jax.device_get([_encode(x, code) for x, code in zip(pools, kv_dtype, strict=True)])


_encode = jax.jit(encode, static_argnums=1)


def _uneven_row(queries: int, kv_heads: int, page_size: int) -> PackedRow:
    """Returns a row whose first head's run fills most of its front. The others' are short."""
    front = max(256 // page_size, 2)  # Enough for decode to split the row.
    long = (PACKED_LAYERS * front - 1) * page_size
    short = [(long + 7 + 3 * head, head % 3) for head in range(1, kv_heads)]
    return PackedRow(front, queries + 20, queries, [(5, long), *short])


def _as_second_layer(case: Case) -> Case:
    k_pool, v_pool = jax.tree.map(lambda x: np.concatenate([np.zeros_like(x), x]), case[1:3])
    return Case(case.q, k_pool, v_pool, case.rows._replace(layer=Layer(jnp.int32(1), 2)))


def compare(name: str, got: ArrayLike, want: np.ndarray, *, rtol: float, atol: float) -> None:
    """Raises unless they agree, NaN and infinities included."""
    got = np.asarray(got).astype(np.float64)
    wrong = ~np.isclose(got, want, rtol=rtol, atol=atol, equal_nan=True)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise KernelMismatchError(
            f"{name} differs from the reference in {wrong.sum()} of {wrong.size} values; "
            f"at {at} it is {got[at]:.6g}, not {want[at]:.6g}"
        )


def compare_rounded(name: str, got: ArrayLike | Scaled, want: np.ndarray) -> None:
    """Compares a float32 result that was rounded once, to half a unit in the last place.

    Scaled vectors are compared whole, to the share of their length that their code may lose.
    """
    if isinstance(got, Scaled):
        vectors, lengths = reference.decode(got), np.linalg.norm(want, axis=-1) + 1e-30
        compare(f"{name}'s NaN", np.isnan(vectors), np.isnan(want), rtol=0, atol=0)
        errors = np.linalg.norm(vectors - want, axis=-1) / lengths
        compare(f"{name}'s error", errors, 0 * lengths, rtol=0, atol=_MOST_ERROR[got.code])
        return
    info = jnp.finfo(np.asarray(got).dtype)
    atol = float(info.smallest_subnormal) / 2 + 1e-5
    compare(name, got, want, rtol=float(info.eps) / 2, atol=atol)


def compare_attention(
    name: str, got: Sequence[ArrayLike], want: Sequence[np.ndarray], mixed: bool = False
) -> None:
    """Compares attention over values near 1, whose weights and output are each rounded once.

    Over ``mixed`` pools, so are the transformed queries and output, and each code times its scale.
    """
    eps = max(float(jnp.finfo(np.asarray(got[0]).dtype).eps), 1e-5)
    again = 2 * eps if mixed and eps > 1e-5 else 0
    compare(f"{name}'s output", got[0], want[0], rtol=eps / 2, atol=eps + again)
    compare(f"{name}'s LSE", got[1], want[1], rtol=1e-5, atol=1e-4 + again)


def _check_prep(backend: Backend, case: Case) -> None:
    q, k_pool, v_pool, rows = case
    rng = np.random.default_rng(1)
    _, kv_heads, _, dim = k_pool.shape
    k, v = rng.standard_normal((2, len(q), kv_heads, dim)).astype(q.dtype)
    angle = rng.uniform(0, 7, (int(rows.kv_lens.max()), dim // 2)).astype(np.float32)
    weights = rng.uniform(0.5, 1.5, (2, dim)).astype(np.float32)
    rope = RopeTable(jnp.asarray(np.cos(angle)), jnp.asarray(np.sin(angle)))
    norms = Norms(jnp.asarray(weights[0]), jnp.asarray(weights[1]), v=True)
    operands = q, k, v, k_pool, v_pool, rows
    *got, refused = api.prep(*jax.device_put(operands), rope=rope, norms=norms, backend=backend)
    _expect_no_refusal("prep", refused)
    want = reference.prep(*operands, rope=rope, norms=norms)
    for name, x, y in zip(("Q", "K pool", "V pool"), got, want, strict=True):
        compare_rounded(f"prep's {name}", x, y)


def _check_cascade(backend: Backend, case: Case) -> None:
    """Makes the second row a fork of the first."""
    rows, page_size = case.rows, case.k_pool.shape[2]
    pages, ids = (int(rows.kv_lens[0]) - 1) // page_size, np.array(rows.page_indices)
    ids[rows.page_indptr[1] :][:pages] = ids[:pages]
    forked = case._replace(rows=rows._replace(page_indices=jnp.asarray(ids)))
    shared = Shared(jnp.int32([0, 0, 2, 3]), jnp.int32([pages, pages, 0, 0]))
    check_attention(backend, "decode", forked, None, shared)


def _check_matmul(backend: Backend, dtype: DTypeLike) -> None:
    """Checks a quantised matrix. Small integers make every sum exact, unless they are rounded."""
    rng = np.random.default_rng(2)
    x, matrix = rng.integers(-8, 8, (3, 1024)), rng.integers(-128, 128, (72, 1024), np.int8)
    ones = np.ones((72, 32, 1), WORD).view(np.int8)
    blocks = np.concatenate([ones, matrix.reshape(72, 32, 32)], axis=2)
    operands = x.astype(dtype), [Quantised(blocks.view(WORD), BlockType.Q8_0)]
    [got] = api.project(*jax.device_put(operands), backend=backend)
    want = x @ matrix.T
    atol = 5e-4 * want.std() if backend == "native" else 0  # It rounds the activations.
    compare("the matmul", got, want, rtol=0, atol=atol)


def check_attention(
    backend: Backend,
    mode: Mode,
    case: Case,
    window: int | None,
    shared: Shared | None = None,
    **edits: Any,
) -> None:
    """Raises unless attention matches the reference. ``edits`` are its other operands."""
    name = "cascade" if shared else "decode" if mode == "decode" else "prefill"
    name = "biased attention" if "bias" in edits else "packed attention" if edits else name
    options: dict[str, Any] = {"scale": case.q.shape[2] ** -0.5, "window": window, **edits}
    *got, refused = api.attention(
        *jax.device_put(case), **options, mode=mode, shared=shared, backend=backend
    )
    _expect_no_refusal(name, refused)
    mixed = is_mixed(case.k_pool) or is_mixed(case.v_pool)
    compare_attention(name, got, reference.attention(*case, **options), mixed)


def _expect_no_refusal(name: str, refused: ArrayLike) -> None:
    if np.any(refused):
        raise KernelMismatchError(f"{name} refused sound rows {np.flatnonzero(refused).tolist()}")
