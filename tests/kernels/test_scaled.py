"""Pools in int8, int4 and scaled fp8, on every backend."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Code, Rows, Scaled, attention, prep
from pallas_kernels.checks import reference
from pallas_kernels.checks.selfcheck import (
    KernelMismatchError,
    PackedRow,
    check_attention,
    check_kernels,
    compare_attention,
    compare_rounded,
    make_case,
    make_packed_case,
)
from pallas_kernels.formats import scaled
from pallas_kernels.guards import check_supported
from pallas_kernels.native import library
from pallas_kernels.target import INTERPRETED, Target, assume
from tests.kernels.backends import GENERAL, KERNELS, ON_GPU, SLOW_ON_KERNELS, long, slow
from tests.kernels.rounding import rounded

INT8, INT4, FP8 = Code
F32, BF16 = jnp.float32, jnp.bfloat16
SETS = [] if ON_GPU else library.instruction_sets()


def written(backend, k, v, codes):
    """Preps up to 16 tokens into an empty page. Returns the pools, and the batch."""
    tokens, heads, dim = k.shape
    pools = [scaled.encode(jnp.zeros((1, heads, 16, dim)), code) for code in codes]
    rows = Rows(*map(jnp.int32, ([0, tokens], [tokens], [0, 1], [0])))
    _, *pools, refused = prep(k, k, v, *pools, rows, backend=backend)
    assert not refused.any()
    return pools, rows


def by_token(pool):
    return reference.decode(pool)[0].swapaxes(0, 1)


def errors(got, want):
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(np.float64(want), axis=-1)


def check_rounding(backend, dim, codes):
    dtype, rng = BF16 if backend == KERNELS else F32, np.random.default_rng(dim)
    sizes = 10 ** rng.uniform(-12, 12, (2, 16, 5, 1))
    k, v = (rng.normal(size=(2, 16, 5, dim)) * sizes).astype(dtype)
    for pool, given in zip(written(backend, k, v, codes)[0], (k, v), strict=True):
        want = rounded(given, pool.code)
        # A number half way between two codes, or a scale between two bfloat16, may go either way.
        assert (errors(by_token(pool), want) < 1e-6).mean() > 0.9
        np.testing.assert_allclose(errors(by_token(pool), given), errors(want, given), atol=3e-3)
        assert errors(np.float64(scaled.decode(pool)), reference.decode(pool)).max() < 1e-6


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
@pytest.mark.parametrize("codes", [(INT8, INT4), (INT4, FP8)])
def test_prep_stores_what_the_format_defines(backend, codes):
    check_rounding(backend, 64, codes)


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("dim", [long(8), 22, 80, long(96), long(512)])
def test_native_prep_at_any_head_dim(name, dim):
    with library.assume(name):
        check_rounding("native", dim, (INT4, INT8))


@pytest.mark.parametrize("code", Code)
def test_rounding_again_changes_nothing(code):
    once = scaled.decode(scaled.encode(np.random.default_rng(0).normal(size=(500, 64)), code))
    assert errors(np.float64(scaled.decode(scaled.encode(once, code))), once).max() < 1e-6


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
@pytest.mark.parametrize(
    ("code", "share"), [(INT8, 0.012), (INT4, 0.13), (FP8, 0.04)], ids=["int8", "int4", "fp8"]
)
def test_zeros_a_huge_channel_and_numbers_past_float16_are_right_and_nan_stays(
    backend, code, share
):
    dtype = BF16 if backend == KERNELS else F32
    v = np.random.default_rng(0).normal(size=(1, 8, 64))
    v[0, 0], v[0, 1, 5], v[0, 5, 40], v[0, 6, 3] = 0, 3833, np.nan, np.inf
    v[0, 2:5] *= np.array([[1e6], [1e30], [1e-20]])
    v, k = v.astype(dtype), np.zeros_like(v, dtype)
    k[0, 7, 9] = np.nan
    pools, rows = written(backend, k, v, (code, code))
    out, lse, _ = attention(np.ones_like(v), *pools, rows, scale=1, backend=backend)
    for got in np.float64(out[0]), by_token(pools[1])[0]:  # One key, so each output is its value.
        assert not got[0].any()
        assert errors(got[1:5], v[0, 1:5]).max() < share
        assert got[1, 5] == pytest.approx(3833, rel=0.04 if code is FP8 else 0.01)
        assert np.isnan(got[5:7]).all()
    assert np.isnan(out[0, 7]).all()
    np.testing.assert_allclose(lse[0], [0] * 7 + [np.nan], atol=1e-6)


@pytest.mark.parametrize("backend", GENERAL)
def test_float16_numbers_may_pass_its_range_once_they_are_mixed(backend):
    v = np.full((1, 1, 64), 60_000, np.float16)
    pools, rows = written(backend, v, v, (INT8, INT8))
    np.testing.assert_allclose(attention(v, *pools, rows, scale=1e-9, backend=backend)[0], v, 1e-3)


REQUESTS = [(150, 1), (0, 0), (37, 9), (0, 3), (4, 1)]
SHAPES = [  # The heads, KV heads, dim and page size.
    ((9, 3, 64, 16), (INT8, INT4)),
    ((5, 1, 96, 5), (INT4, FP8)),
    ((2, 2, 22, 16), (INT4, INT4)),
    long((4, 2, 80, 32), (INT8, INT8)),
    long((4, 2, 80, 16), (INT4, INT4)),
    long((16, 1, 512, 16), (INT4, INT8)),
    long((2, 1, 256, 16), (FP8, FP8)),
    long((6, 2, 8, 3), (INT8, INT4)),
]


@pytest.mark.parametrize("where", ["xla", *(f"native {x}" for x in SETS)])
@pytest.mark.parametrize(("shape", "codes"), SHAPES)
def test_attention_equals_the_reference_on_the_same_codes(where, shape, codes):
    (backend, _, name), (*heads, page_size) = where.partition(" "), shape
    with library.assume(name or None):
        case = make_case(REQUESTS, *heads, 100, page_size, F32, codes, padding=1)
        check_attention(backend, "mixed", case, 100)


@pytest.mark.parametrize("backend", [long("xla"), *GENERAL[1:]])
def test_shared_pages_and_packed_runs(backend):
    layer = {"q_heads": 6, "kv_heads": 2, "head_dim": 64, "window": None, "page_size": 16}
    check_kernels(backend, **layer, dtype=F32, kv_dtype=(INT4, INT8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sm", "dim", "codes", "mode"),
    [
        (90, 64, (INT8, INT4), "decode"),
        (90, 64, (INT4, FP8), "invariant"),
        long(90, 512, (INT4, INT8), "invariant"),
        long(90, 256, (FP8, INT4), "invariant"),
        long(80, 256, (INT8, INT4), "invariant"),
        long(80, 128, (INT4, INT8), "decode"),
        long(89, 512, (INT4, FP8), "decode"),
        long(89, 32, (FP8, INT8), "invariant"),
    ],
)
def test_the_pallas_kernels_equal_the_reference_and_round_as_xla_does(sm, dim, codes, mode):
    case = make_case([(210, 1 if mode == "decode" else 3)], 2, 1, dim, 200, 16, BF16, codes)
    options = {"scale": dim**-0.5, "window": 200}
    with assume(None if ON_GPU else INTERPRETED._replace(sm=sm)):
        got = attention(*jax.device_put(case), **options, mode=mode, backend=KERNELS)[:2]
    compare_attention("attention", got, reference.attention(*case, **options), mixed=True)
    twin = attention(*jax.device_put(case), **options, mode=mode, backend="xla")[:2]
    compare_attention("attention", got, [np.float64(x) for x in twin])


@pytest.mark.parametrize("queries", [slow(1), long(3)])
def test_the_pallas_kernels_read_packed_runs(queries):
    rows = [PackedRow(2, 20, queries, [(5, 70), (90, 3)])]
    case, edits = make_packed_case(rows, 2, 64, kv_dtype=(INT4, INT8))
    check_attention(KERNELS, "mixed", case, None, **edits)


def test_the_check_of_prep_notices_a_wrong_scale():
    x = np.random.default_rng(0).normal(size=(4, 64))
    stored = scaled.encode(x, INT8)
    compare_rounded("pool", stored, x)
    with pytest.raises(KernelMismatchError, match="pool's error"):
        compare_rounded("pool", Scaled(stored.codes, stored.scales * 1.02, INT8), x)


def test_pools_that_do_not_fit_are_refused_by_name():
    q, k, v, rows = make_case([(3, 1)], 1, 1, 64, kv_dtype=(INT8, INT4))
    for pools, cause in [
        ((k, np.zeros(k.shape, BF16)), "int8 and bfloat16; either both must be Scaled"),
        ((k, Scaled(v.codes, v.scales, INT8)), r"v_pool.codes has shape \(3, 1, 16, 32\)"),
        ((Scaled(k.codes, k.scales[:1], INT8), v), "k_pool.scales has shape"),
        ((k, Scaled(v.codes, k.scales, INT4)), "v_pool.scales is float32; it must be uint32"),
    ]:
        with pytest.raises(ValueError, match=cause):
            attention(q, *pools, rows, scale=1, backend="xla")


@pytest.mark.parametrize(
    ("sm", "changes", "cause"),
    [
        (90, {"head_dim": 32}, "cannot read int4 pools at head dim 32; choose int8"),
        (90, {"dtype": jnp.float16}, "cannot pair float16 queries with int8 pools"),
        (80, {"kv_dtype": (INT8, FP8)}, "needs sm_89 or later for float8_e4m3fn"),
    ],
)
def test_what_the_pallas_kernels_cannot_take_is_refused_by_name(sm, changes, cause):
    layer = {"head_dim": 64, "page_size": 16, "dtype": BF16, "kv_dtype": (INT8, INT4)}
    with assume(Target(sm, cores=1)):
        check_supported("pallas", **layer)
        with pytest.raises(ValueError, match=cause):
            check_supported("pallas", **layer | changes)
