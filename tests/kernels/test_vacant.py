"""Places that a KV head has vacated. They hold large values here, which any weight shows."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Rows, Shared, attention
from pallas_kernels.checks import reference
from pallas_kernels.checks.selfcheck import compare_attention, make_case
from tests.kernels.backends import GENERAL, LONG_ON_KERNELS, SLOW_ON_KERNELS


def case_for(backend, requests, window=None):
    dtype = np.float32 if backend in GENERAL else jnp.bfloat16
    return make_case(requests, 4, 2, 32, window, dtype=dtype, padding=1)


def vacate(case, vacant):
    for (row, head), count in np.ndenumerate(vacant):
        page, offset = np.divmod(np.arange(count), 16)
        page = case.rows.page_indices[case.rows.page_indptr[row] + page]
        case.k_pool[page, head, offset], case.v_pool[page, head, offset] = 30, 1e4
    return np.int32(vacant)


def check(backend, case, vacant, window=None, **options):
    common = {"scale": 0.2, "window": window, "vacant": vacant}
    *got, refused = attention(*case, **common, **options, backend=backend)
    assert not refused.any()
    compare_attention("vacant", got, reference.attention(*case, **common))
    return [np.asarray(x) for x in got]


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_each_head_of_each_row_has_its_own_edge(backend):
    case = case_for(backend, [(150, 3), (0, 0), (40, 1)])
    check(backend, case, vacate(case, [[5, 150], [0, 0], [33, 0]]))


@pytest.mark.parametrize("backend", LONG_ON_KERNELS)
@pytest.mark.parametrize("mode", ["decode", "invariant"])
def test_they_count_from_the_origin_and_the_later_edge_wins(backend, mode):
    """The windows begin at offsets 13 and 5 of their rows' first pages."""
    case = case_for(backend, [(1500, 1), (1300, 1 if mode == "decode" else 40)], 1200)
    vacant = vacate(case, [[3, 1100], [20, 700]])
    check(backend, case, vacant, 1200, mode=mode)
    edges = np.int32([301, *range(101, 100 + len(case.q))])
    check(backend, case._replace(rows=case.rows._replace(first_visible=edges)), vacant, mode=mode)


@pytest.mark.parametrize("backend", LONG_ON_KERNELS)
def test_they_may_end_before_or_after_the_shared_pages(backend):
    case = case_for(backend, [(700, 1), (720, 1), (30, 1), (690, 1)])
    ids, starts = case.rows.page_indices, case.rows.page_indptr
    for start in starts[[1, 3]]:
        ids[start : start + 40] = ids[:40]
    vacant = vacate(case, [[530, 650], [530, 650], [0, 17], [530, 650]])
    shared = Shared(np.int32([0, 0, 2, 0]), np.int32([40, 40, 0, 40]))
    check(backend, case, vacant, mode="decode", shared=shared)


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
@pytest.mark.parametrize("mode", ["decode", "invariant"])
def test_a_negative_count_hides_nothing_and_a_huge_one_everything(backend, mode):
    case = case_for(backend, [(100, 1), (100, 1)], 40)
    vacant = np.int32([[-(2**31), 2**31 - 1], [2**31 - 1, -1]])
    out, lse = check(backend, case, vacant, 40, mode=mode)
    assert np.isinf(lse[:2]).tolist() == [[False, False, True, True], [True, True, False, False]]
    assert not out[np.isinf(lse)].any()


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_invariant_bits_ignore_chunking_and_the_other_heads(backend):
    case = case_for(backend, [(300, 20)])
    out, _ = check(backend, case, vacate(case, [[270, 0]]), mode="invariant")
    rows = Rows(np.int32([0, 1]), np.int32([308]), *case.rows[2:4])
    one = case._replace(q=np.roll(case.q, -7, axis=0), rows=rows)
    alone, _ = check(backend, one, np.int32([[270, 290]]), mode="invariant")
    np.testing.assert_array_equal(alone[0, :2], out[7, :2])
