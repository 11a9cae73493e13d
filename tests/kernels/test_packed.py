"""Pools that hold several layers, and heads whose keys are packed end to end in a row's pages."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Layer, Packed, Rows, Shared, attention, prep
from pallas_kernels.checks import reference
from pallas_kernels.checks.selfcheck import compare_attention, compare_rounded
from tests.kernels.backends import GENERAL, LONG_ON_KERNELS, SLOW_ON_KERNELS

LAYERS, PAGES, HEADS, WIDTH = 3, 64, 2, 16
PER_PAGE = LAYERS * HEADS * 16


def case_for(backend, rows, layer=1):
    """A row is its packed pages, the tokens that follow those, its queries, and each head's run.

    The tokens that no head owns are NaN, so reading one shows.
    """
    random, dtype = np.random.default_rng(0), np.float32 if backend in GENERAL else jnp.bfloat16
    fronts, tokens, queries, runs = map(np.int32, zip(*rows, strict=True))
    lists = random.permutation(PAGES)[: len(rows) * WIDTH].reshape(-1, WIDTH).astype(np.int32)
    pools = np.full((2, LAYERS, PAGES, HEADS, 16, 32), np.nan)
    for ids, front, count, own in zip(lists, fronts, tokens, runs, strict=True):
        for head, (first, size) in enumerate(own):
            nth, of_layer, of_head, offset = np.unravel_index(
                np.arange(first, first + size), (WIDTH, LAYERS, HEADS, 16)
            )
            pools[:, of_layer, ids[nth], of_head, offset] = random.normal(size=(2, len(nth), 32))
            nth, offset = np.divmod(front * 16 + np.arange(count), 16)
            pools[:, layer, ids[nth], head, offset] = random.normal(size=(2, count, 32))
    origin = np.arange(len(rows), dtype=np.int32) * 7
    batch = Rows(
        q_indptr=np.int32([0, *queries.cumsum()]),
        kv_lens=(origin + fronts) * 16 + tokens,
        page_indptr=np.arange(len(rows) + 1, dtype=np.int32) * WIDTH,
        page_indices=lists.ravel(),
        page_origin=origin,
        layer=Layer(np.int32(layer), LAYERS),
    )
    q = random.normal(size=(queries.sum() + 1, 4, 32)).astype(dtype)
    options = {
        "scale": 0.2,
        "vacant": np.repeat(fronts[:, None] * 16, HEADS, axis=1),
        "packed": Packed(runs[..., 0], runs[..., 1]),
    }
    return [q, *pools.reshape(2, -1, HEADS, 16, 32).astype(dtype), batch], options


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
            rows.page_indices[1] = PAGES  # Which the pool has, for the next layer.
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
    rows.page_indices[3] = PAGES
    assert prep(*operands, rows, backend=backend)[-1].tolist() == [True, False]


@pytest.mark.parametrize(
    ("layer", "message"), [(Layer(np.int32(3), 3), "0 to 2"), (Layer(np.int32(0), 5), "divide")]
)
def test_a_layer_that_the_pools_lack_is_refused(layer, message):
    (*arrays, rows), options = case_for("xla", [(0, 5, 1, [(0, 0)] * 2)])
    with pytest.raises(ValueError, match=message):
        attention(*arrays, rows._replace(layer=layer), **options, backend="xla")
