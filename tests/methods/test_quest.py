"""Quest against its definition in NumPy. Every slot and bound that it must ignore holds NaN."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.cache import sparse
from jaxpaged.cache.pools.floats import FloatFormat
from jaxpaged.cache.protocols import KeysValues
from pallas_kernels import Rows, attention
from pallas_kernels.checks import reference
from pallas_kernels.checks.selfcheck import compare, make_case
from pallas_kernels.operands import Bounds
from pallas_kernels.ragged import NOWHERE
from tests.kernels.backends import GENERAL, KERNELS, SLOW_ON_KERNELS, long, slow

F32, BF16, FP8 = jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn
SCALE, PAGES = 0.2, 3
DECODE = [(200, 1), (0, 0), (63, 1), (20, 1), (64, 1)]
MIXED = [(200, 1), (90, 5), (40, 26), (0, 0), (70, 1)]
CHOSEN = np.array([True, False, True, True, False])


def padded(backend, requests, shape=(4, 2, 32), width=14, **options):
    """A case whose rows each list ``width`` entries."""
    options = {"dtype": F32 if backend in GENERAL else BF16, "padding": 1} | options
    case = make_case(requests, *shape, **options)
    listed = np.full((len(requests), width), NOWHERE, np.int32)
    used = np.arange(width) < np.diff(case.rows.page_indptr)[:, None]
    listed[used] = case.rows.page_indices[: used.sum()]
    starts = np.arange(len(requests) + 1, dtype=np.int32) * width
    return case._replace(rows=Rows(*case.rows[:2], starts, listed.ravel()))


def bounds_of(k_pool):
    keys = np.float32(k_pool)
    return Bounds(keys.min(axis=2).astype(k_pool.dtype), keys.max(axis=2).astype(k_pool.dtype))


def quest(case, chosen, pages):
    q, k_pool, v_pool = (np.float64(x) for x in case[:3])
    _, kv_heads, page_size, dim = k_pool.shape
    q = q.reshape(len(q), kv_heads, -1, dim)
    out = np.zeros_like(q)
    for row, token, position in reference.tokens_of(case.rows):
        page, slot = reference.locate(case.rows, row, np.arange(position + 1), page_size)
        for head, queries in enumerate(q[token]):
            keys, values = k_pool[page, head, slot], v_pool[page, head, slot]
            split = np.split(keys, range(page_size, len(keys), page_size))
            corners = [queries[:, None] * [f(x, axis=0) for x in split] for f in (np.min, np.max)]
            bound = np.maximum(*corners).sum(axis=2).max(axis=0)
            bound[-1] = np.inf
            best = np.argsort(-bound, kind="stable")[: pages if chosen[row] else None]
            seen = np.isin(np.arange(len(keys)) // page_size, best)
            weights = np.exp(SCALE * queries @ keys[seen].T)
            out[token, head] = weights @ values[seen] / weights.sum(axis=1, keepdims=True)
    return out.reshape(case.q.shape)


def sparse_attention(q, k_pool, v_pool, bounds, rows, chosen, pages, **options):
    pool, pool_format = KeysValues(k_pool, v_pool), FloatFormat(k_pool.dtype)
    operands = q, q, pool, bounds, rows, chosen
    out, _, refused = sparse.attend(jp.Quest(pages), pool_format, *operands, **options)
    return out, refused


def empty_bounds(k_pool):
    return sparse.empty_summaries(
        jp.Quest(1), FloatFormat(k_pool.dtype), len(k_pool), KeysValues(k_pool, k_pool)
    )


def update_bounds(bounds, k_pool, pages):
    pool, pool_format = KeysValues(k_pool, k_pool), FloatFormat(k_pool.dtype)
    return sparse.update_summaries(jp.Quest(1), pool_format, bounds, pool, None, pages)


def run(backend, case, mode, chosen=CHOSEN, pages=PAGES):
    operands = *case[:3], bounds_of(case.k_pool), case.rows, chosen
    result = sparse_attention(*operands, pages=pages, scale=SCALE, mode=mode, backend=backend)
    return [np.asarray(x) for x in result]


def check(backend, case, mode, chosen=CHOSEN, pages=PAGES):
    out, refused = run(backend, case, mode, chosen, pages)
    assert not refused.any()
    eps = max(float(jnp.finfo(out.dtype).eps), 1e-5)
    compare(mode, out, quest(case, chosen | (mode == "decode"), pages), rtol=eps / 2, atol=eps)
    return out


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_decode_reads_each_head_s_best_pages_in_every_row(backend):
    check(backend, padded(backend, DECODE), "decode")


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
@pytest.mark.parametrize("mode", ["mixed", long("invariant")])
def test_each_chosen_token_has_its_own_pages_and_other_rows_are_dense(backend, mode):
    case = padded(backend, MIXED)
    check(backend, case, mode)
    dense = attention(*case, scale=SCALE, mode=mode, backend=backend)[0]
    np.testing.assert_array_equal(run(backend, case, mode, CHOSEN & False)[0], dense)


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_a_tie_goes_to_the_older_page_and_a_nan_ranks_last(backend):
    case = padded(backend, DECODE)
    first = case.rows.page_indices[:12]
    case.k_pool[first] = case.k_pool[first[0]]
    case.k_pool[first[1], 0, 3, 7] = np.nan
    case.q[3] = 0  # Its bounds are all zeros, of either sign.
    assert np.isfinite(check(backend, case, "decode")).all()


@pytest.mark.slow
@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
@pytest.mark.parametrize("pages", [1, 13, 2**31 - 1])
def test_the_least_budget_and_those_that_cover_everything(backend, pages):
    case = padded(backend, DECODE)
    out = check(backend, case, "decode", pages=pages)
    dense = reference.attention(*case, scale=SCALE)[0]
    assert np.allclose(np.float64(out), dense, atol=0.02) == (pages > 1)


@pytest.mark.slow
@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_invariant_bits_ignore_chunking_and_neighbours(backend):
    case = padded(backend, MIXED)
    out = run(backend, case, "invariant")[0]
    for first, end in ((0, 1), (17, 26)):
        rows = case.rows._replace(
            q_indptr=np.int32([0, 0, 0, 1, 1, 1]) * (end - first),
            kv_lens=np.int32([0, 0, 40 + end, 0, 0]),
        )
        part = case._replace(q=np.resize(case.q[6 + first : 6 + end], (9, 4, 32)), rows=rows)
        got = run(backend, part, "invariant")[0]
        np.testing.assert_array_equal(got[: end - first], out[6 + first : 6 + end])


@pytest.mark.slow
@pytest.mark.parametrize("backend", GENERAL)
@pytest.mark.parametrize(
    ("shape", "page_size", "pages", "kv_dtype"),
    [((14, 2, 22), 3, 40, jnp.float16), ((3, 3, 64), 2, 200, BF16), ((5, 1, 80), 4, 9, FP8)],
)
def test_long_lists_and_odd_sizes(backend, shape, page_size, pages, kv_dtype):
    requests = [(900, 1), (30, 2), (510, 19), (0, 0), (0, 1)]
    case = padded(backend, requests, shape, 470, page_size=page_size, kv_dtype=kv_dtype)
    check(backend, case, "mixed", pages=pages)


@pytest.mark.parametrize(
    ("backend", "mode"),
    [
        *itertools.product(GENERAL, ["decode", "mixed"]),
        slow(KERNELS, "decode"),
        long(KERNELS, "mixed"),
    ],
)
@pytest.mark.parametrize(
    ("field", "index", "value", "bad"),
    [
        ("page_indices", 5, -1, 0),
        ("page_indices", 12, NOWHERE, 0),
        ("page_indices", 4 * 14, 99, 4),
        ("page_indptr", 0, 1, 0),
        ("kv_lens", 0, 14 * 16 + 1, 0),
        ("kv_lens", 2, -(2**31), 2),
        ("kv_lens", 4, 0, 4),
    ],
)
def test_a_bad_row_is_refused_and_harms_no_other(backend, mode, field, index, value, bad):
    case = padded(backend, DECODE if mode == "decode" else MIXED)
    want = run(backend, case, mode)[0]
    getattr(case.rows, field)[index] = value
    out, refused = run(backend, case, mode)
    assert np.flatnonzero(refused).tolist() == [bad]
    own = np.arange(*case.rows.q_indptr[bad : bad + 2])
    np.testing.assert_array_equal(np.delete(out, own, axis=0), np.delete(want, own, axis=0))


@pytest.mark.parametrize("backend", GENERAL)
def test_decode_refuses_a_row_of_two_queries(backend):
    case = padded(backend, DECODE)
    case.rows.q_indptr[-1] += 1
    assert np.flatnonzero(run(backend, case, "decode")[1]).tolist() == [4]


@pytest.mark.parametrize("backend", GENERAL)
def test_positions_count_from_a_row_s_origin(backend):
    case = padded(backend, DECODE)
    origin = np.int32([2**27 - 14, 0, 1, 0, 5])
    rows = case.rows._replace(kv_lens=case.rows.kv_lens + 16 * origin, page_origin=origin)
    got, want = (run(backend, x, "decode") for x in (case._replace(rows=rows), case))
    np.testing.assert_equal(got, want)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_bounds_are_exact_and_only_the_listed_pages_change_in_place(dtype):
    keys = np.random.default_rng(0).standard_normal((300, 2, 16, 8)).astype(dtype)
    pool, pages = keys, np.int32([7, NOWHERE, 0, -1, 7])
    update = (
        jax.jit(update_bounds, donate_argnums=0).lower(empty_bounds(pool), pool, pages).compile()
    )
    listed = np.isin(np.arange(300), [0, 7])[:, None, None]
    for got, want in zip(update(empty_bounds(pool), pool, pages), bounds_of(keys), strict=True):
        np.testing.assert_array_equal(np.float32(got), np.float32(want) * listed)
    memory = update.memory_analysis()
    assert memory.alias_size_in_bytes == 2 * want.nbytes
    assert memory.temp_size_in_bytes < pool.nbytes // 4


def trace(backend, mode, tokens=4, width=64, pages=8, **changes):
    spec = jax.ShapeDtypeStruct
    pool = spec((99, 2, 16, 32), BF16)
    operands = {
        "q": spec((tokens, 4, 32), BF16),
        "k_pool": pool,
        "v_pool": pool,
        "bounds": jax.eval_shape(empty_bounds, pool),
        "rows": Rows(*(spec((size,), jnp.int32) for size in (3, 2, 3, 2 * width))),
        "chosen": spec((2,), bool),
    }
    options = {"pages": pages, "scale": SCALE, "mode": mode, "backend": backend}
    return jax.jit(functools.partial(sparse_attention, **options)).trace(**operands | changes)


@pytest.mark.slow
@pytest.mark.parametrize("backend", GENERAL)
def test_temporary_memory_does_not_grow_as_tokens_times_context(backend):
    build = trace(backend, "mixed", tokens=1024, width=8192).lower().compile()
    assert build.memory_analysis().temp_size_in_bytes < 1024 * 8192


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pages": 0}, "pages must be at least 1"),
        ({"mode": "prefix"}, "neither mode='prefix'"),
        ({"chosen": None}, "chosen is None"),
        ({"chosen": np.zeros(3, bool)}, "chosen has shape"),
        ({"rows": Rows(*(np.zeros(n, np.int32) for n in (3, 2, 3, 5)))}, "5 entries for 2 rows"),
        ({"rows": Rows(*(np.zeros(n, np.int32) for n in (3, 2, 3, 6, 2, 4)))}, "first_visible"),
    ],
)
def test_bad_operands(changes, message):
    with pytest.raises(ValueError, match=message):
        trace("xla", **{"mode": "mixed"} | changes)
