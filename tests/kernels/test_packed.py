"""Pools that hold several layers, and heads whose keys are packed end to end in a row's pages."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Layer, Rows, Shared, attention, prep
from pallas_kernels.checks import reference
from pallas_kernels.checks.selfcheck import (
    PACKED_LAYERS,
    compare_attention,
    compare_rounded,
    make_packed_case,
)
from pallas_kernels.target import INTERPRETED, assume
from tests.kernels.backends import GENERAL, KERNELS, LONG_ON_KERNELS, SLOW_ON_KERNELS, long, slow

WIDTH = 16
PER_PAGE = PACKED_LAYERS * 2 * 16


def case_for(backend, rows, layer=1):
    """A row is a ``PackedRow``. The tokens that no head owns are NaN, so reading one shows."""
    dtype = np.float32 if backend in GENERAL else jnp.bfloat16
    case, edits = make_packed_case(rows, 4, 32, dtype=dtype, layer=layer, width=WIDTH)
    return case, {"scale": 0.2, **edits}


def check(backend, operands, options, **more):
    *got, refused = attention(*operands, **options, **more, backend=backend)
    assert not refused.any()
    compare_attention("packed", got, reference.attention(*operands, **options))
    return np.asarray(got[0])


def test_the_reference_reads_a_run_across_heads_layers_and_pages():
    pool = np.arange(2 * 2 * 2 * 2.0).reshape(4, 2, 2, 1)  # Two layers of two pages.
    rows = Rows(*map(np.int32, ([0, 1], [4], [0, 2], [1, 0])), layer=Layer(np.int32(0), 2))
    tokens = reference.packed_tokens(rows, 0, pool).ravel().tolist()
    assert tokens == [4, 5, 6, 7, 12, 13, 14, 15, 0, 1, 2, 3, 8, 9, 10, 11]


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_each_head_of_each_row_has_a_run_of_any_length(backend):
    rows = [
        (8, 40, 35, [(3, 700), (703, 1)]),
        (0, 0, 0, [(0, 0), (0, 0)]),
        (14, 1, 1, [(90, 0), (90, 1250)]),
        (0, 20, 1, [(0, 0), (0, 0)]),
    ]
    check(backend, *case_for(backend, rows))


@pytest.mark.parametrize("backend", LONG_ON_KERNELS)
def test_a_window_hides_none_of_a_run(backend):
    operands, options = case_for(backend, [(2, 60, 1, [(0, 100), (100, 17)])] * 2, layer=2)
    check(backend, operands, options | {"window": 10}, mode="decode")


@pytest.mark.parametrize("backend", LONG_ON_KERNELS)
@pytest.mark.parametrize("mode", ["decode", "invariant"])
def test_a_query_that_sees_no_position_still_sees_its_run(backend, mode):
    (*arrays, rows), options = case_for(backend, [(2, 16, 1, [(9, 150), (0, 0)])] * 2)
    rows = rows._replace(first_visible=np.int32([*rows.kv_lens, 0]))
    out = check(backend, [*arrays, rows], options, mode=mode)
    assert out[:2, :2].all() and not out[:2, 2:].any()


@pytest.mark.parametrize(
    ("sm", "page_size", "blocks", "kv_dtype"),
    [
        slow(90, 64, (32, 2), "float8_e4m3fn"),
        long(90, 32, (64, 1), "bfloat16"),
        long(80, 32, (64, 3), "bfloat16"),
        long(80, 64, (32, 2), "bfloat16"),
        long(89, 32, (32, 2), "float8_e4m3fn"),
    ],
)
def test_blocks_may_be_smaller_or_larger_than_a_page(sm, page_size, blocks, kv_dtype):
    """Three cores split the first row, and one of its splits takes in both segments."""
    rows = [(256 // page_size, 70, 1, [(37, 300), (337, 0), (400, 2)]), (1, 9, 5, [(1, 70)] * 3)]
    case, edits = make_packed_case(rows, 3, 32, page_size, kv_dtype=kv_dtype, layer=2)
    with assume(INTERPRETED._replace(sm=sm, cores=3, blocks=blocks)):
        check("interpret", case, {"scale": 0.2, **edits})


@pytest.mark.long
def test_empty_runs_change_no_bit():
    case, options = case_for(KERNELS, [(0, 250, 1, [(0, 0)] * 2), (0, 90, 20, [(7, -1)] * 2)])
    plain = check(KERNELS, case, {"scale": options["scale"]})
    np.testing.assert_array_equal(check(KERNELS, case, options), plain)


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_rows_that_share_pages_count_their_runs_once(backend):
    alike, other = (13, 30, 1, [(5, 1100), (1105, 2)]), (1, 3, 1, [(1, 9), (10, 60)])
    operands, options = case_for(backend, [alike, alike, other, alike])
    lists = operands[3].page_indices.reshape(-1, WIDTH)
    lists[[1, 3], :14] = lists[0, :14]
    shared = Shared(np.int32([0, 0, 2, 0]), np.int32([14, 14, 0, 14]))
    check(backend, operands, options, mode="decode", shared=shared)


@pytest.mark.parametrize("backend", LONG_ON_KERNELS)
def test_invariant_bits_ignore_chunking(backend):
    (q, *pools, rows), options = case_for(backend, [(4, 50, 20, [(7, 300), (307, 20)])])
    whole = check(backend, [q, *pools, rows], options, mode="invariant")
    one = rows._replace(q_indptr=np.int32([0, 1]), kv_lens=rows.kv_lens - 12)
    alone = check(backend, [np.roll(q, -7, axis=0), *pools, one], options, mode="invariant")
    np.testing.assert_array_equal(alone[0], whole[7])


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
@pytest.mark.parametrize("fault", ["negative", "past the list", "huge", "bad id"])
def test_a_run_outside_its_row_is_refused_alone(backend, fault):
    operands, options = case_for(backend, [(2, 5, 1, [(0, 100), (100, 50)])] * 2)
    want = check(backend, operands, options, mode="decode")
    (first, count), rows = options["packed"], operands[3]
    match fault:
        case "negative":
            first[0, 1] = -1
        case "past the list":
            count[0, 1] = WIDTH * PER_PAGE - 99
        case "huge":
            first[0, 1] = count[0, 1] = 2**31 - 1
        case "bad id":
            rows.page_indices[1] = 2 * WIDTH  # Which the pool has, for the next layer.
    out, _, refused = attention(*operands, **options, mode="decode", backend=backend)
    assert refused.tolist() == [True, False]
    np.testing.assert_allclose(np.float32(out[1]), np.float32(want[1]), rtol=0, atol=2e-2)


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_prep_writes_only_its_own_layer(backend):
    (q, *pools, rows), _ = case_for(backend, [(1, 40, 20, [(0, 0)] * 2)] * 2, layer=2)
    operands = q, q[:, :2], q[:, 2:], *map(np.nan_to_num, map(np.float32, pools))
    operands = [x.astype(q.dtype) for x in operands]
    *got, refused = prep(*operands, rows, backend=backend)
    assert not refused.any()
    for ours, theirs in zip(got, reference.prep(*operands, rows), strict=True):
        compare_rounded("prep", ours, theirs)
    rows.page_indices[3] = 2 * WIDTH
    assert prep(*operands, rows, backend=backend)[-1].tolist() == [True, False]


@pytest.mark.parametrize(
    ("layer", "message"), [(Layer(np.int32(3), 3), "0 to 2"), (Layer(np.int32(0), 5), "divide")]
)
def test_a_layer_that_the_pools_lack_is_refused(layer, message):
    (*arrays, rows), options = case_for("xla", [(0, 5, 1, [(0, 0)] * 2)])
    with pytest.raises(ValueError, match=message):
        attention(*arrays, rows._replace(layer=layer), **options, backend="xla")
