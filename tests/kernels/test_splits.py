"""How decode cuts rows into splits, and how it puts them together again."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Packed, Rows, attention
from pallas_kernels.checks import reference
from pallas_kernels.checks.selfcheck import compare, compare_attention, make_case
from pallas_kernels.mosaic import decode, ops, work
from pallas_kernels.mosaic.merge import merge
from pallas_kernels.mosaic.segments import Edits, Keys, Segment
from pallas_kernels.mosaic.stream import Paged
from pallas_kernels.target import INTERPRETED, Target


def splits_on_an_h100(lengths, kv_heads, dim, window=None, packed=None):
    """The first position of each split that has keys, and its end."""
    count = len(lengths)
    each = np.arange(count + 1)
    rows = Rows(*map(jnp.int32, (each, lengths, each * 4096, np.zeros(count * 4096))))

    def zeros(*_, out_type, **__):
        return [jnp.zeros(x.shape, x.dtype) for x in out_type]

    @jax.jit
    def planned(rows):
        q, pool = (jnp.zeros(x, jnp.bfloat16) for x in [(count, 16, dim), (1, kv_heads, 16, dim)])
        plan = work.plan(rows, count, pool, window, "decode")
        with mock.patch.object(ops, "launch", side_effect=zeros) as launch:
            operands = q, Paged(pool, pool, rows.page_indices), Edits(packed=packed)
            decode.decode(Target(90, 132), *operands, plan, plan.size > 0, 1)
        return launch.call_args_list[0].args[-2]

    splits = jax.device_get(planned(rows))
    return splits.lo[splits.lo < splits.hi], splits.hi[splits.lo < splits.hi]


@pytest.mark.parametrize(
    ("lengths", "kv_heads", "dim", "blocks_per_core"),
    [([8192] * 32, 1, 512, 1), ([65536], 1, 512, 1), ([30000, 9000, 5000, 70], 8, 256, 3)],
)
def test_splits_fill_the_card_once(lengths, kv_heads, dim, blocks_per_core):
    lo, hi = splits_on_an_h100(lengths, kv_heads, dim)
    assert (hi - lo).sum() == sum(lengths)
    assert 0.85 <= len(lo) * kv_heads / (132 * blocks_per_core) <= 1


def test_more_rows_than_thread_blocks_are_all_served():
    lengths = [20000, *range(1, 200)]
    lo, hi = splits_on_an_h100(lengths, 1, 512)
    assert (hi - lo).sum() == sum(lengths) and (hi - lo).max() < 400


def test_a_window_does_not_keep_a_long_run_in_few_splits():
    run = Packed(jnp.int32([[0]]), jnp.int32([[60000]]))
    assert len(splits_on_an_h100([65536], 1, 512, window=128)[0]) == 1
    assert len(splits_on_an_h100([65536], 1, 512, window=128, packed=run)[0]) >= 0.85 * 132


@pytest.mark.parametrize("run", [(37, 4037), (0, 0), (5, 6)])
@pytest.mark.parametrize("positions", [(2000, 2300), (2300, 2300)])
def test_a_head_shares_its_run_and_its_positions_evenly_among_splits(run, positions):
    keys = Keys(Segment(*jnp.int32([0, *positions])), Segment(*jnp.int32([0, *run])))
    parts = [keys.part(32, jnp.int32(nth), jnp.int32(7)) for nth in range(7)]
    assert max(part.count_blocks(32) for part in parts) == -(-keys.count_blocks(32) // 7)
    for whole, *pieces in zip(keys, *parts, strict=True):
        read = np.concatenate([np.arange(piece.lo, piece.hi) for piece in pieces])
        np.testing.assert_array_equal(read, np.arange(whole.lo, whole.hi))


def test_merge_takes_more_splits_than_one_batch_of_loads():
    rng = np.random.default_rng(0)
    out, lse = rng.standard_normal((9, 2, 32), np.float32), rng.normal(90, 3, (9, 2)).astype("f")
    out[[0, 8]], lse[[0, 8]] = np.nan, np.nan
    got = merge(INTERPRETED, out, lse, jnp.int32([1, 8]), jnp.int32([7, 0]), 3, jnp.float32)
    total = np.logaddexp.reduce(lse[1:8].astype(float))
    want = (out[1:8] * np.exp(lse[1:8] - total)[..., None]).sum(axis=0)
    compare("output", got[0], np.stack([want, 0 * want]), rtol=1e-5, atol=1e-6)
    compare("LSE", got[1], np.stack([total, [-np.inf] * 2]), rtol=1e-6, atol=0)


@pytest.mark.slow
def test_a_group_that_its_tiles_do_not_divide():
    case = make_case([(20, 1)], 17, 1, 32)
    *got, _ = attention(*case, scale=0.2, mode="decode", backend="interpret")
    compare_attention("decode", got, reference.attention(*case, scale=0.2))
