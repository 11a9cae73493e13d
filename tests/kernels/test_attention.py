"""Attention against the reference and closed forms. Every token that it must ignore holds NaN."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Rows, attention
from pallas_kernels.checks import reference
from pallas_kernels.checks.selfcheck import compare_attention, make_case
from pallas_kernels.target import Target, assume
from tests.kernels.backends import BACKENDS, SLOW_ON_KERNELS, long

BF16, FP8 = jnp.bfloat16, jnp.float8_e4m3fn
# Decode and prefill, each alone.
KERNEL_MODES = ["decode", "invariant"]


def run(backend, case, window=None, mode="mixed", scale=None):
    scale = scale or case.q.shape[2] ** -0.5
    result = attention(*case, scale=scale, window=window, mode=mode, backend=backend)
    return [np.asarray(x) for x in result]


def check(backend, case, window=None, mode="mixed"):
    *got, refused = run(backend, case, window, mode)
    assert not refused.any()
    want = reference.attention(*case, scale=case.q.shape[2] ** -0.5, window=window)
    compare_attention(mode, got, want)
    return got


def with_rows(case, **fields):
    return case._replace(rows=case.rows._replace(**{k: np.int32(v) for k, v in fields.items()}))


def alone(case, row):
    """The same shapes, with every other row idle and this row's queries moved to the front."""
    first, end = case.rows.q_indptr[row : row + 2]
    q = np.full_like(case.q, np.nan)
    q[: end - first] = case.q[first:end]
    q_indptr = (np.arange(len(case.rows.q_indptr)) > row) * (end - first)
    return with_rows(case._replace(q=q), q_indptr=q_indptr)


FIVE = [(70, 1), (3, 45), (9, 0), (0, 1), (130, 6)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("requests", "group", "window"),
    [
        ([(150, 9), (33, 1)], 16, 24),
        long(FIVE, 3, None),
        long([(32, 64)], 1, 24),
    ],
)
def test_each_row_of_a_batch_equals_that_row_alone(backend, requests, group, window):
    case = make_case(requests, group, 1, 32, window, padding=2)
    out, lse = check(backend, case, window)
    for row in np.flatnonzero(np.diff(case.rows.q_indptr)):
        first, end = case.rows.q_indptr[row : row + 2]
        own_out, own_lse, _ = run(backend, alone(case, row), window)
        np.testing.assert_array_equal(own_out[: end - first], out[first:end])
        np.testing.assert_array_equal(own_lse[: end - first], lse[first:end])


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dim", "q_heads", "kv_heads", "page_size", "window", "dtype", "kv_dtype"),
    [
        (64, 40, 2, 32, None, jnp.float16, None),
        long(128, 10, 2, 128, 200, BF16, None),
        long(256, 4, 2, 64, 150, BF16, None),
        (512, 16, 1, 16, None, BF16, None),
        long(256, 2, 1, 16, 90, BF16, FP8),
    ],
)
def test_matches_the_reference(backend, dim, q_heads, kv_heads, page_size, window, dtype, kv_dtype):
    requests = [(260, 7), (0, 0), (270, 1)]
    shape = q_heads, kv_heads, dim
    check(backend, make_case(requests, *shape, window, page_size, dtype, kv_dtype), window)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sm", "dim", "kv_dtype"), [(80, 64, BF16), (89, 512, FP8), long(100, 128, BF16)]
)
def test_the_code_for_other_cards(sm, dim, kv_dtype):
    with assume(Target(sm, cores=2)):
        case = make_case([(260, 25), (300, 1)], 3, 1, dim, 200, kv_dtype=kv_dtype)
        check("interpret", case, 200)


@pytest.mark.parametrize("backend", BACKENDS)
def test_decode_merges_uneven_splits_and_skips_idle_rows(backend):
    case = make_case([(5, 0), (700, 1), (16, 1), (0, 0)], 3, 1, 32, page_size=128, padding=1)
    check(backend, case, mode="decode")


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_first_visible_replaces_the_window(backend):
    case = make_case([(140, 4), (40, 1)], 2, 1, 32, 24)
    # The fourth query may see nothing at all.
    check(backend, with_rows(case, first_visible=[117, 117, 141, 200, 33]), window=3)


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
@pytest.mark.parametrize("mode", KERNEL_MODES)
def test_nothing_before_the_origin_is_seen_even_near_the_end_of_int32(backend, mode):
    case = make_case([(30, 1)], 1, 1, 32)
    want = reference.attention(*case, scale=1.0)
    far = with_rows(case, kv_lens=[2**31 - 1], page_origin=[2**27 - 2])
    *got, refused = run(backend, far, mode=mode, scale=1.0)
    assert not refused.any()
    compare_attention(mode, got, want)


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_invariant_bits_ignore_chunking_origin_and_neighbours(backend):
    whole = make_case([(300, 50), (7, 3)], 3, 1, 32)
    out, lse = check(backend, whole, 200, "invariant")
    for first, end, origin in ((0, 1, 0), (1, 23, 6), (49, 50, 9)):
        bounds = np.int32([0, end - first]), np.int32([300 + end]), np.int32([origin, 22])
        rows = Rows(*bounds, whole.rows.page_indices, np.int32([origin]))
        q = np.resize(whole.q[first:end], (22, 3, 32))
        got_out, got_lse, _ = run(backend, whole._replace(q=q, rows=rows), 200, "invariant")
        np.testing.assert_array_equal(got_out[: end - first], out[first:end])
        np.testing.assert_array_equal(got_lse[: end - first], lse[first:end])


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
@pytest.mark.parametrize("mode", KERNEL_MODES)
def test_float16_scores_beyond_its_range_stay_finite(backend, mode):
    q, k, v, rows = case = make_case([(20, 1)], 1, 1, 32, dtype=jnp.float16)
    q[:], k[:] = 100, 50
    page, offset = reference.locate(rows, 0, 11, 16)
    k[page, :, offset] = 60  # Scores 192,000 against 160,000, so it takes all the weight.
    out, lse, _ = run(backend, case, mode=mode, scale=1.0)
    np.testing.assert_array_equal(out[0], v[page, :, offset])
    np.testing.assert_allclose(lse, 192_000, rtol=1e-6)


# The tests below share one shape, so that the interpreter compiles once for each mode.
WINDOW = 24


def two_rows(*requests):
    """Two rows that list 7 pages each, over pools of NaN, with V = 1 and K = 0 where visible."""
    cached, new = np.array(requests).T
    bounds = np.cumsum([0, *new]), cached + new, [0, 7, 14], np.arange(14)[::-1]
    rows = Rows(*map(np.int32, bounds))
    k, v = np.full((2, 14, 1, 16, 32), np.nan, BF16)
    for row in np.flatnonzero(new):
        seen = np.arange(max(cached[row] - WINDOW + 1, 0), rows.kv_lens[row])
        page, offset = reference.locate(rows, row, seen, 16)
        k[page, :, offset], v[page, :, offset] = 0, 1
    return make_case([(0, 40)], 1, 1, 32)._replace(k_pool=k, v_pool=v, rows=rows)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", KERNEL_MODES)
def test_the_window_has_exactly_its_keys(backend, mode):
    """Position 23 sees position 0, and position 24 does not."""
    case = two_rows((23, 1), (24, 1)) if mode == "decode" else two_rows((23, 2), (0, 0))
    case.v_pool[[13, 6], :, 0] = 25
    out, lse, _ = run(backend, case, WINDOW, mode)
    np.testing.assert_array_equal(np.float32(out[:2, 0]), [[2] * 32, [1] * 32])
    np.testing.assert_allclose(lse[:2], np.log(WINDOW), rtol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", KERNEL_MODES)
def test_stale_nan_changes_nothing(backend, mode):
    """Position 30 sees 7..30: neither 0..6 nor the unwritten offset 31."""
    case = two_rows((30, 1), (0, 0))
    clean = case._replace(k_pool=np.zeros_like(case.k_pool), v_pool=np.ones_like(case.v_pool))
    out = check(backend, case, WINDOW, mode)[0]
    np.testing.assert_array_equal(out, run(backend, clean, WINDOW, mode)[0])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", ["invariant", long("mixed")])
def test_nothing_to_attend_to_gives_no_nan(backend, mode):
    """Page 2 is read for position 64 and wholly masked for 99; padding has no keys at all."""
    out, lse, refused = run(backend, two_rows((0, 0), (64, 36)), WINDOW, mode)
    assert (out[:36] == 1).all() and (out[36:] == 0).all()
    assert (lse[36:] == -np.inf).all() and not refused.any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", KERNEL_MODES)
@pytest.mark.parametrize(
    ("field", "index", "value", "bad"),
    [
        ("page_indices", 8, -1, True),  # Row 1 reads its pages 1 and 2: entries 8 and 9.
        ("page_indices", 9, 14, True),
        ("page_indices", 7, -1, False),
        ("page_indices", 10, 14, False),
        ("page_indptr", 2, 9, True),
        ("page_indptr", 2, 6, True),
        ("page_indptr", 2, 15, True),
        ("kv_lens", 1, 0, True),
        ("kv_lens", 1, 113, True),
        ("q_indptr", 2, 0, True),
        ("q_indptr", 2, 41, True),
    ],
)
def test_a_bad_row_is_refused_and_harms_no_other(backend, mode, field, index, value, bad):
    case = two_rows((5, 1), (40, 1))
    getattr(case.rows, field)[index] = value
    out, _, refused = run(backend, case, WINDOW, mode)
    assert refused.tolist() == [False, bad]
    assert (out[: 2 - bad] == 1).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_decode_refuses_a_row_of_two_queries(backend):
    assert run(backend, two_rows((5, 1), (40, 2)), WINDOW, "decode")[2].tolist() == [False, True]
