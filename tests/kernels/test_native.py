"""What only the native kernels have, on each instruction set that this CPU runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Layer, Norms, Packed, RopeTable, Rows, Shared, api, attention, prep
from pallas_kernels.checks import reference
from pallas_kernels.checks.selfcheck import compare_attention, compare_rounded, make_case
from pallas_kernels.native import library
from pallas_kernels.operands import Bounds, Candidates
from tests.kernels.backends import ON_GPU, slow

pytestmark = pytest.mark.skipif(ON_GPU, reason="the native kernels are for a CPU")
F32, BF16, F16, FP8 = jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn
INT_MAX, INT_MIN = 2**31 - 1, -(2**31)


@pytest.fixture(params=[] if ON_GPU else library.instruction_sets())
def each_set(request):
    with library.assume(request.param):
        yield request.param


def noise(*shape, seed=0, dtype=F32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def project(x, *matrices):
    return [np.asarray(y) for y in api.project(x, matrices, backend="native")]


def test_each_instruction_set_runs_its_own_library(each_set):
    lowered = jax.jit(lambda x: api.project(x, [x], backend="native")).lower(noise(2, 2))
    assert f"paged_matmul_{each_set}" in lowered.as_text()


@pytest.mark.parametrize(
    ("rows", "depth"), [(1, 576), (3, 1), (7, 37), (16, 64), (17, 2051), (33, 16), (259, 70)]
)
def test_the_matmul_equals_float64(each_set, rows, depth):
    x = noise(rows, depth)
    sizes = [(1, F32), (50, BF16), (147, F16), (96, F32)]
    matrices = [noise(size, depth, seed=size, dtype=dtype) for size, dtype in sizes]
    for got, matrix in zip(project(x, *matrices), matrices, strict=True):
        want = x.astype(float) @ matrix.astype(float).T
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-7 * (depth + 8))


@pytest.mark.parametrize(("rows", "depth"), [(1, 576), (5, 70), (7, 37), (17, 4102), (259, 2)])
def test_a_bfloat16_matmul_equals_float64(each_set, rows, depth):
    x, matrices = noise(rows, depth, dtype=BF16), noise(3, 53, depth, seed=1, dtype=BF16)
    x[:, 1::4] = matrices[:, :, 3::4] = 0  # Such a pair has the bits of a subnormal float32.
    chosen = np.arange(rows, dtype=np.int32) % 2 * 2
    want = np.einsum("rk,cnk->crn", x.astype(float), matrices.astype(float))
    close = functools.partial(np.testing.assert_allclose, rtol=0, atol=2e-7 * (depth + 8))
    close(project(x, *matrices), want)
    close(project(x, matrices[0], matrices[1].astype(F32)), want[:2])
    close(api.project_grouped(x, matrices, chosen, backend="native"), want[chosen, range(rows)])


def test_bfloat16_activations_stay_so_where_the_cpu_multiplies_them(each_set):
    x = noise(3, 6, dtype=BF16)
    lowered = jax.jit(lambda x: api.project(x, [x], backend="native")).lower(x)
    assert ("3x6xf32" not in lowered.as_text()) == each_set.endswith("bf16")


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("rows", [8, 70])
def test_a_row_s_matmul_ignores_its_place_its_neighbours_and_padding(each_set, rows, dtype):
    x, matrix = noise(rows, 100, dtype=dtype), noise(61, 100, dtype=BF16)
    [want] = project(x, matrix)
    for order in ([5] * rows, [3, 5, *[1] * (rows - 2)], [*[2] * (rows - 1), 4], range(rows)[::-1]):
        np.testing.assert_array_equal(project(x[order], matrix)[0], want[order])


@pytest.mark.parametrize(("depth", "dtypes"), [(19, (F32, F16)), (20, (BF16, BF16))])
@pytest.mark.parametrize("rows", [3, 40])
def test_a_nan_reaches_its_own_row_and_column_of_a_matmul(each_set, rows, depth, dtypes):
    x, matrix = noise(rows, depth, dtype=dtypes[0]), noise(6, depth, dtype=dtypes[1])
    x[1, 18] = matrix[5, 0] = np.nan
    want = (np.arange(rows) == 1)[:, None] | (np.arange(6) == 5)
    np.testing.assert_array_equal(np.isnan(project(x, matrix)[0]), want)


@pytest.mark.parametrize("dtype", [BF16, F16, FP8])
def test_every_value_is_widened_exactly_and_rounded_to_nearest_even(each_set, dtype):
    size = jnp.dtype(dtype).itemsize
    every = np.arange(256**size, dtype=f"u{size}").view(dtype)
    with np.errstate(invalid="ignore"):
        wide = every.astype(F32)
    # XLA takes a float32 subnormal for 0.
    wide = np.where(np.abs(wide) < np.finfo(F32).tiny, 0, wide)
    one = Rows(*map(np.int32, ([0, 1], [1], [0, 1], [0])))
    values = every.reshape(1, -1, 1, 256)
    q = np.zeros(values.shape[:2] + values.shape[3:], F32)
    out = attention(q, np.zeros_like(values), values, one, scale=1, backend="native")[0]
    np.testing.assert_array_equal(np.ravel(out), wide)

    finite = np.unique(wide[np.isfinite(wide)])
    ties = np.float32((np.float64(finite[1:]) + finite[:-1]) / 2)
    x = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    x = np.float32([*x, 65519, 65520, 464, 1e30, -1e30])
    x = np.resize(x[~(np.abs(x) < np.finfo(F32).tiny)], (1, len(x) // 250 + 1, 250))
    pool = np.zeros((1, x.shape[1], 1, 250), dtype)
    stored = prep(x, x, x, pool, pool, one, backend="native")[2]
    with np.errstate(over="ignore", invalid="ignore"):
        want = (np.clip(x, -448, 448) if dtype == FP8 else x).astype(dtype)
    np.testing.assert_array_equal(np.float32(stored).ravel(), np.float32(want).ravel())


@pytest.mark.parametrize(
    ("dim", "q_heads", "kv_heads", "page_size", "window", "dtype", "kv_dtype"),
    [
        (2, 1, 1, 1, 7, F32, None),
        (22, 10, 2, 3, None, F32, F16),
        (80, 37, 1, 7, 600, F32, FP8),
        (200, 3, 3, 300, None, F16, None),
        (512, 4, 1, 16, 40, BF16, F32),
    ],
)
def test_odd_sizes_match_the_reference(
    each_set, dim, q_heads, kv_heads, page_size, window, dtype, kv_dtype
):
    requests = [(1100, 1), (0, 0), (60, 19), (0, 1), (3, 2)]
    shape = q_heads, kv_heads, dim
    case = make_case(requests, *shape, window, page_size, dtype, kv_dtype, padding=1)
    *got, refused = attention(*case, scale=dim**-0.5, window=window, backend="native")
    assert not refused.any()
    compare_attention("mixed", got, reference.attention(*case, scale=dim**-0.5, window=window))

    k, v = noise(2, len(case.q), kv_heads, dim, dtype=dtype)
    angle = noise(1101, (dim + 2) // 4)
    options = {
        "rope": RopeTable(np.cos(angle), np.sin(angle)),
        "norms": Norms(*noise(2, dim), v=True),
    }
    operands = case.q, k, v, *case[1:]
    *got, refused = prep(*operands, **options, backend="native")
    assert not refused.any()
    for x, want in zip(got, reference.prep(*operands, **options), strict=True):
        compare_rounded("prep", x, want)


def test_a_long_prefix_of_many_forks_is_split_and_merged(each_set):
    case = make_case([(1200 + 70 * row, 1) for row in range(13)], 6, 2, 24, dtype=F32)
    ids, starts = np.array(case.rows.page_indices), case.rows.page_indptr
    for start in starts[1:12]:
        ids[start : start + 70] = ids[:70]
    case = case._replace(rows=case.rows._replace(page_indices=ids))
    shared = Shared(np.int32([0] * 12 + [12]), np.int32([70] * 12 + [9]))
    *got, refused = attention(*case, scale=0.2, mode="decode", shared=shared, backend="native")
    assert not refused.any()
    compare_attention("cascade", got, reference.attention(*case, scale=0.2))


@pytest.mark.parametrize("mode", ["decode", "invariant"])
@pytest.mark.parametrize("pool", ["k_pool", "v_pool"])
@pytest.mark.parametrize("position", [0, 700, 1100])
def test_a_nan_in_a_used_slot_is_not_hidden(each_set, mode, pool, position):
    case = make_case([(1100, 1), (20, 1)], 2, 2, 32, dtype=F32)
    page, slot = reference.locate(case.rows, 0, position, 16)
    getattr(case, pool)[page, 1, slot, 5] = np.nan
    out, lse, _ = attention(*case, scale=1, mode=mode, backend="native")
    assert np.isnan(out).any(axis=2).tolist() == [[False, True], [False, False]]
    assert np.isnan(lse[0, 1]) == (pool == "k_pool")


def random_table(rng, most_new):
    """Four sound rows on pages of 4, and then up to two entries are spoilt."""
    new, cached = rng.integers(0, most_new + 1, 4), rng.integers(0, 24, 4)
    origin = rng.integers(0, cached // 4 + 1)
    fields = np.cumsum([0, *new]), cached + new, np.arange(5) * 8, rng.permutation(32), origin
    rows = Rows(*map(np.int32, fields))
    for _ in range(rng.integers(3)):
        field = rows[rng.integers(5)]
        at = rng.integers(len(field))
        near = [int(field[at]) + change for change in (-4, -1, 1, 4)]
        field[at] = np.clip(rng.choice([*near, -1, 0, 32, 33, INT_MAX, INT_MIN]), INT_MIN, INT_MAX)
    return rows


def owned(rows, refused, tokens):
    bounds, token = rows.q_indptr[:, None], np.arange(tokens)
    return ((token >= bounds[:-1]) & (token < bounds[1:]))[~np.asarray(refused)].any(axis=0)


@pytest.mark.parametrize(
    ("mode", "window"), [("mixed", 5), ("decode", None), ("invariant", None), ("prefix", 9)]
)
def test_random_tables_are_served_and_refused_as_by_xla(each_set, mode, window):
    q, pools, rng = noise(20, 6, 6), noise(2, 32, 2, 4, 6, seed=1), np.random.default_rng(0)
    run, refusals = functools.partial(attention, scale=0.5, window=window, mode=mode), 0
    for _ in range(300):
        rows = random_table(rng, 1 if mode == "decode" else 5)
        *got, refused = run(q, *pools, rows, backend="native")
        *want, xla_refused = run(q, *pools, rows, backend="xla")
        np.testing.assert_array_equal(refused, xla_refused, err_msg=str(rows))
        served, refusals = owned(rows, refused, len(q)), refusals + np.sum(refused)
        for x, y in zip(got, want, strict=True):
            np.testing.assert_allclose(np.asarray(x)[served], np.asarray(y)[served], atol=1e-5)
    assert 50 < refusals < 600


def test_random_tables_are_written_and_refused_as_by_xla(each_set):
    q, (k, v), pools = noise(20, 6, 6), noise(2, 20, 2, 6), noise(2, 32, 2, 4, 6, seed=1)
    rope, rng, refusals = RopeTable(*noise(2, 26, 2)), np.random.default_rng(1), 0
    for _ in range(300):
        rows = random_table(rng, 5)
        offset = rng.choice(np.int32([*[0] * 20, *range(-4, 5), INT_MAX, INT_MIN]), 4)
        run = functools.partial(prep, q, k, v, *pools, rows, rope=rope, rope_offset=offset)
        got, want = run(backend="native"), run(backend="xla")
        np.testing.assert_array_equal(got[3], want[3], err_msg=str(rows))
        refusals += np.sum(got[3])
        listed = np.asarray(rows.page_indices)
        # Where two rows write one slot, either may win.
        distinct = len(set(listed)) == len(listed) and (np.diff(rows.page_indptr) == 8).all()
        for x, y in zip(got[: 3 if distinct else 1], want, strict=False):
            np.testing.assert_allclose(x, y, atol=1e-5)
    assert 50 < refusals < 600


def test_wild_sharing_vacancy_runs_and_first_visible_read_only_what_rows_list(each_set):
    """The sanitizers judge this too. Every value is 1, so any mix of them is 1, or 0 of none."""
    q, pool, rng = noise(20, 6, 6), np.ones((32, 2, 4, 6), F32), np.random.default_rng(2)
    wild = np.int32([0, 0, 1, 1, 2, 3, 8, 9, 30, -1, INT_MAX, INT_MIN])
    for _ in range(300):
        rows, shared = random_table(rng, 1), Shared(*rng.choice(wild, (2, 4)))
        limited = random_table(rng, 5)._replace(first_visible=rng.choice(wild, 20))
        for table, options in ((rows, {"mode": "decode", "shared": shared}), (limited, {})):
            options["vacant"] = rng.choice(wild, (4, 2)) * rng.integers(2, dtype=np.int32)
            runs = rng.choice(wild, (2, 4, 2)) * rng.integers(2, size=(4, 2), dtype=np.int32)
            options["packed"] = Packed(*runs)
            table = table._replace(layer=[None, Layer(np.int32(1), 2)][rng.integers(2)])
            out, lse, _ = attention(q, pool, pool, table, scale=1, **options, backend="native")
            np.testing.assert_allclose(out, np.isfinite(lse)[..., None] * np.ones(6), atol=1e-6)


@pytest.mark.parametrize("dtype", [F32, slow(F16), slow(FP8)])
def test_the_best_pages_of_random_lists_are_xla_s(each_set, dtype):
    """Small integers make every sum exact, and many ties."""
    rng, options = np.random.default_rng(3), {"count": 6, "mode": "mixed"}
    for _ in range(20):
        q = np.float32(rng.integers(-2, 3, (5, 10, 18)))
        bounds = Bounds(*np.sort(rng.integers(-2, 3, (2, 40, 2, 18)), axis=0).astype(dtype))
        bounds.least[rng.integers(40, size=20), 0, 17] = np.nan
        ids = rng.choice(np.int32([*range(40), -1, 40, INT_MAX, INT_MIN]), 600)
        earlier = rng.choice(np.int32([0, 4, 5, 6, 7, 128, 129, 299]), 5)
        lists = Candidates(ids, 600 - earlier - rng.choice(np.int32([0, 301]), 5), earlier, 300)
        want = api.best_pages(q, bounds, lists, **options, backend="xla")
        got = api.best_pages(q, bounds, lists, **options, backend="native")
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(("entry", "earlier"), [(-1, 2), (0, -1), (3, 2), (INT_MAX, INT_MAX)])
def test_the_library_checks_each_token_s_list_itself(entry, earlier):
    lists = Candidates(*map(np.int32, ([0] * 4, [entry], [earlier])), width=4)
    q, bounds = noise(1, 1, 2), Bounds(*noise(2, 1, 1, 2))
    with pytest.raises(jax.errors.JaxRuntimeError, match="outside page_indices"):
        best = api.best_pages(q, bounds, lists, count=2, mode="mixed", backend="native")
        best.block_until_ready()


@pytest.mark.parametrize(
    ("operands", "result", "message"),
    [
        ([noise(2, 8), noise(4, 9)], (2, 4), "a matrix has the wrong shape"),
        ([noise(2, 8), noise(4, 8)], (1, 4), "a result has the wrong shape"),
        ([noise(2, 8, dtype=F16), noise(4, 8)], (2, 4), "x has the wrong dtype"),
        ([noise(2, 8), np.zeros((4, 8), np.int8)], (2, 4), "a matrix has the wrong dtype"),
        ([noise(2, 7, dtype=BF16), noise(4, 7, dtype=BF16)], (2, 4), "x has the wrong dtype"),
        ([noise(2, 8, dtype=BF16), noise(4, 8, dtype=F16)], (2, 4), "has the wrong dtype"),
        ([noise(8), noise(4, 8)], (2, 4), "x has too few axes"),
        ([noise(2, 8), noise(4, 8), noise(4, 8)], (2, 4), "each matrix needs one result"),
    ],
)
def test_the_library_checks_operands_itself(operands, result, message):
    call = jax.ffi.ffi_call(library.target("matmul"), jax.ShapeDtypeStruct(result, F32))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call(*operands, kinds=np.zeros(len(operands) - 1, np.int32)).block_until_ready()


def test_a_dtype_that_it_cannot_read_is_refused_by_name():
    case = make_case([(3, 1)], 1, 1, 32, kv_dtype=jnp.float8_e5m2)
    with pytest.raises(ValueError, match=r"does not read float8_e5m2.*backend='xla'"):
        attention(*case, scale=1, backend="native")
