"""Prep against closed forms, the reference and bad rows."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Norms, RopeTable, Rows, prep
from pallas_kernels.checks import reference
from pallas_kernels.checks.selfcheck import compare_rounded, make_case
from tests.kernels.backends import BACKENDS, SLOW_ON_KERNELS

BF16, FP8 = jnp.bfloat16, jnp.float8_e4m3fn
INT_MAX, INT_MIN = 2**31 - 1, -(2**31)


def rows_of(*fields):
    return Rows(*(None if field is None else np.int32(field) for field in fields))


def quarter_turns(positions, pairs):
    """Pair i turns by (position + i) right angles, so every product is exact."""
    turns = (np.arange(positions)[:, None] + np.arange(pairs)) % 4
    return RopeTable(np.float32([1, 0, -1, 0])[turns], np.float32([0, 1, 0, -1])[turns])


def bits(x):
    return np.asarray(x).view(np.uint16)


def noise(*shape, seed=0, dtype=BF16):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dim", "pairs", "sliding"), [(256, 128, True), (512, 64, False)])
def test_closed_form(backend, dim, pairs, sliding):
    """A head of ±c has RMS c, so its norm is its signs. The global form has K = V."""
    positions = [47, 48, 21]
    if sliding:
        rows = rows_of([0, 2, 3], [49, 22], [0, 2, 3], [5, 0, 3], [2, 1])
    else:
        rows = rows_of([0, 2, 3], [49, 22], [0, 4, 6], [1, 6, 5, 0, 2, 3], None)
    slots = [(5, 15), (0, 0), (3, 5)]
    q_signs, k_signs, v_signs = (np.sign(noise(4, 2, dim, seed=i, dtype=float)) for i in range(3))
    size = np.array([2, 8, 0.5, np.nan])[:, None, None] * [[1], [4]]  # The last token is padding.
    q, k, v = ((signs * size).astype(BF16) for signs in (q_signs, k_signs, v_signs))
    q_weight, k_weight = np.float32(1 + np.arange(dim) % 7), np.float32(-1 - np.arange(dim) % 5)
    pools = noise(2, 7, 2, 16, dim)
    options = {"rope": quarter_turns(64, pairs), "norms": Norms(q_weight, k_weight, v=True)}

    def turned(x, position):
        x = x.copy()
        for i in range(pairs):
            a, b = x[:, i].copy(), x[:, i + dim // 2].copy()
            pair = [(a, b), (-b, a), (-a, -b), (b, -a)][(position + i) % 4]
            x[:, i], x[:, i + dim // 2] = pair
        return x

    want_q, want_k, want_v = np.zeros_like(q), *pools.copy()
    for token, (position, (page, slot)) in enumerate(zip(positions, slots, strict=True)):
        want_q[token] = turned(q_signs[token] * q_weight, position)
        want_k[page, :, slot] = turned(k_signs[token] * k_weight, position)
        want_v[page, :, slot] = (v_signs if sliding else k_signs)[token]

    def run(tokens, pools, rows):
        own_v = v[tokens] if sliding else None
        return prep(q[tokens], k[tokens], own_v, *pools, rows, **options, backend=backend)

    *got, refused = run([0, 1, 2, 3], pools, rows)
    assert not refused.any()
    for x, want in zip(got, (want_q, want_k, want_v), strict=True):
        np.testing.assert_array_equal(bits(x), bits(want))

    for q_indptr, tokens in (([0, 2, 2], [0, 1, 3, 3]), ([0, 0, 1], [2, 3, 3, 3])):  # One by one.
        alone, *pools, _ = run(
            tokens, map(np.asarray, pools), rows._replace(q_indptr=np.int32(q_indptr))
        )
        np.testing.assert_array_equal(bits(alone), bits(want_q[tokens]))
    np.testing.assert_array_equal(bits(pools), bits([want_k, want_v]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_partial_rotation_pairs_across_the_halves(backend):
    """With no K, as in a layer that borrows its KV."""
    q = np.zeros((1, 2, 512), BF16)
    q[0, 0, 0] = q[0, 1, 64] = 1
    angle = np.float32(np.arange(6)[:, None] * 1e6 ** (-np.arange(64) / 256))
    pool, rows = noise(1, 1, 16, 512), rows_of([0, 1], [6], [0, 1], [0])
    rope = RopeTable(np.cos(angle), np.sin(angle))
    got, *pools, refused = prep(q, None, None, pool, pool, rows, rope=rope, backend=backend)
    want = np.zeros(q.shape)
    want[0, 0, 0], want[0, 0, 256], want[0, 1, 64] = np.cos(5), np.sin(5), 1
    compare_rounded("Q", got, want)
    np.testing.assert_array_equal(bits(pools), bits([pool, pool]))
    assert not refused.any()


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
@pytest.mark.parametrize(
    ("dim", "q_heads", "kv_heads", "page_size", "pairs", "normed", "dtype"),
    [
        (32, 9, 3, 32, 5, True, jnp.float16),
        (64, 4, 4, 128, 32, False, BF16),
        (128, 40, 5, 64, 0, True, BF16),
    ],
)
def test_matches_the_reference(backend, dim, q_heads, kv_heads, page_size, pairs, normed, dtype):
    requests = [(250, 14), (0, 0), (0, 1), (63, 2)]
    q, *pools, rows = make_case(requests, q_heads, kv_heads, dim, 24, page_size, dtype, padding=2)
    k, v = noise(2, len(q), kv_heads, dim, dtype=dtype)
    angle = noise(264, pairs, dtype=np.float32)
    options = {
        "rope": RopeTable(np.cos(angle), np.sin(angle)) if pairs else None,
        "norms": Norms(*noise(2, dim, dtype=dtype), eps=0.1) if normed else Norms(),
    }
    *got, refused = prep(q, k, v, *pools, rows, **options, backend=backend)
    assert not refused.any()
    for x, want in zip(got, reference.prep(q, k, v, *pools, rows, **options), strict=True):
        compare_rounded("prep", x, want)


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_fp8_saturates(backend):
    k = np.resize([1e4, -1e4, 448, 1.5], (1, 1, 32)).astype(BF16)
    pool = np.zeros((1, 1, 16, 32), FP8)
    _, *pools, _ = prep(k, k, k, pool, pool, rows_of([0, 1], [1], [0, 1], [0]), backend=backend)
    want = np.resize([448, -448, 448, 1.5], (2, 32))
    np.testing.assert_array_equal(np.float32(pools)[:, 0, 0, 0], want)


# Row 0 writes position 3 of page 4. Row 1 writes positions 31 and 32, to pages 2 and 0.
SOUND = rows_of([0, 1, 3], [4, 33], [0, 1, 4], [4, 2, 0, 1], [0, 1])
BAD_SECOND_ROWS = {
    "negative position": {"kv_lens": [4, 1], "page_origin": [0, 0]},
    "length wraps": {"kv_lens": [4, INT_MIN]},
    "last position outside the RoPE table": {"kv_lens": [4, 41]},
    "first position before the origin": {"page_origin": [0, 2]},
    "negative origin": {"page_origin": [0, -1], "kv_lens": [4, 5]},
    "huge origin": {"page_origin": [0, INT_MAX]},
    "last position past its pages": {"page_indptr": [0, 1, 2]},
    "first page negative": {"page_indices": [4, -1, 0, 1]},
    "last page past the pool": {"page_indices": [4, 2, 5, 1]},
    "page bounds out of order": {"page_indptr": [0, 1, 0]},
    "page bounds past the end": {"page_indptr": [0, 1, 5]},
    "token bounds out of order": {"q_indptr": [0, 1, 0]},
    "token bounds past the end": {"q_indptr": [0, 1, 4]},
    "token bounds wrap": {"q_indptr": [0, 1, INT_MIN]},
}


def run_small(backend, changes, rows=SOUND, **options):
    """Returns Q's bits, which slots of the pools changed, and the refusals."""
    rows = rows._replace(**{name: np.int32(value) for name, value in changes.items()})
    q, k, v = noise(3, 3, 1, 32)
    pools = noise(2, 5, 1, 16, 32, seed=1)
    rope = quarter_turns(40, 16)
    q, *new, refused = prep(q, k, v, *pools, rows, rope=rope, **options, backend=backend)
    changed = (bits(new) != bits(pools)).any(axis=(0, 2, 4))
    return bits(q), np.argwhere(changed).tolist(), refused.tolist()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fault", BAD_SECOND_ROWS)
def test_a_bad_row_is_refused_whole(backend, fault):
    q, changed, refused = run_small(backend, BAD_SECOND_ROWS[fault])
    assert refused == [False, True]
    assert changed == [[4, 3]]
    assert q[0].all() and not q[1:].any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("changes", "changed", "refused"),
    [
        ({"page_indices": [4, 2, 0, -1]}, [[0, 0], [2, 15], [4, 3]], [False, False]),
        ({"kv_lens": [4, 40], "page_indices": [4, 9, 0, 1]}, [[0, 6], [0, 7], [4, 3]], [False] * 2),
        ({"q_indptr": [0, 1, 1], "kv_lens": [4, -5]}, [[4, 3]], [False, False]),
        ({"q_indptr": [-1, 1, 3]}, [[0, 0], [2, 15]], [True, False]),
        ({"page_indptr": [-1, 1, 4]}, [[0, 0], [2, 15]], [True, False]),
    ],
    ids=["spare id", "unwritten id", "idle row", "negative token bound", "negative page bound"],
)
def test_only_what_a_row_uses_is_held_against_it(backend, changes, changed, refused):
    assert run_small(backend, changes)[1:] == (changed, refused)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_offset_moves_the_rotation_and_not_the_write(backend):
    """The second row stands at the end of int32, far beyond the table."""
    rows = SOUND._replace(kv_lens=np.int32([4, INT_MAX]), page_origin=np.int32([0, 2**27 - 2]))
    operands = *noise(3, 3, 1, 32), *noise(2, 5, 1, 16, 32, seed=1)
    rope, offset = quarter_turns(40, 16), np.int32([-6, INT_MAX - 29])
    *got, refused = prep(*operands, rows, rope=rope, rope_offset=offset, backend=backend)
    assert not refused.any()
    want = reference.prep(*operands, rows, rope=rope, rope_offset=offset)
    for x, y in zip(got, want, strict=True):
        np.testing.assert_array_equal(np.float64(x), y)
    moved = rows_of([0, 1, 3], [10, 29], [0, 1, 4], [4, 2, 0, 1], [0, 0])
    np.testing.assert_array_equal(
        np.float64(got[0]), reference.prep(*operands, moved, rope=rope)[0]
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("offset", "bad"),
    [(31, False), (32, True), (-7, False), (-8, True), (INT_MAX, True), (INT_MIN, True)],
)
def test_a_rotation_outside_the_table_is_refused(backend, offset, bad):
    _, changed, refused = run_small(backend, {}, rope_offset=np.int32([0, offset]))
    assert refused == [False, bad]
    assert changed == ([[4, 3]] if bad else [[0, 0], [2, 15], [4, 3]])


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_two_pages_over_one_entry(backend):
    q, changed, refused = run_small(backend, {}, rows_of([0, 1], [1], [0, 2], [0]))
    assert (q.any(), changed, refused) == (False, [], [True])


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_a_row_cannot_take_an_earlier_row_s_tokens(backend):
    rows = rows_of([0, 2, 1, 3], [2, 2, 2], [0, 1, 2, 3], [0, 1, 2])
    assert run_small(backend, {}, rows)[1:] == ([[0, 0], [0, 1]], [False, True, True])


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_a_bad_id_far_into_a_chunk_stops_its_first_token(backend):
    q, pool = noise(33 * 16, 1, 32), noise(33, 1, 16, 32, seed=1)
    rows = rows_of([0, len(q)], [len(q)], [0, 33], [*range(32), 33])
    _, *pools, refused = prep(q, q, q, pool, pool, rows, backend=backend)
    assert refused.all()
    np.testing.assert_array_equal(bits(pools), bits([pool, pool]))
