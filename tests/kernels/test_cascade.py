"""Decode over shared prefixes, against the reference that reads each row's pages by itself."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Rows, attention
from pallas_kernels.checks import reference
from pallas_kernels.checks.selfcheck import compare_attention
from pallas_kernels.composed.cascade import find_shared
from tests.kernels.backends import GENERAL, SLOW_ON_KERNELS

FIRST, SECOND = list(range(11)), [0, *range(11, 19)]  # Two families, with a first page in common.
# Each row's pages, its length, and whether it has a query.
ROWS = [
    ([*SECOND, 20], 150, True),
    ([*FIRST, 21, 22], 200, True),
    ([*FIRST, 23], 190, False),
    ([0, 1, 24], 40, True),
    ([*FIRST[:9], 25], 145, True),
    ([*SECOND, 26], 160, True),
    ([*FIRST, 27], 177, True),
]


def make(dtype):
    rng, pages = np.random.default_rng(0), np.full((len(ROWS), 14), 2**31 - 1, np.int32)
    pools = np.full((2, 28, 2, 16, 64), np.nan, dtype)
    for row, (ids, length, _) in enumerate(ROWS):
        pages[row, : len(ids)] = ids
        page, slot = np.divmod(np.arange(length), 16)
        pools[:, pages[row, page], :, slot] = rng.standard_normal((length, 2, 2, 64))
    lengths, active = (np.array([row[i] for row in ROWS], np.int32) for i in (1, 2))
    indptr = np.cumulative_sum(active, include_initial=True, dtype=np.int32)
    rows = Rows(indptr, lengths, np.arange(8, dtype=np.int32) * 14, pages.ravel())
    shared = find_shared(jnp.asarray(pages), jnp.asarray((lengths - 1) // 16 * active))
    return rng.standard_normal((7, 6, 64)).astype(dtype), *pools, rows, shared


def test_rows_are_grouped_by_what_they_share():
    *_, shared = make(np.float32)
    assert shared.pages.tolist() == [9, 9, 0, 0, 9, 9, 9]
    assert shared.leader[shared.pages > 0].tolist() == [0, 1, 1, 0, 1]


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_cascade_equals_the_reference_and_reads_shared_pages_once(backend):
    q, k, v, rows, shared = make(np.float32 if backend in GENERAL else jnp.bfloat16)
    want = reference.attention(q, k, v, rows, scale=0.125, window=None)

    def run(rows):
        return attention(q, k, v, rows, scale=0.125, mode="decode", shared=shared, backend=backend)

    *got, refused = run(rows)
    compare_attention("cascade", got, want)
    assert not refused.any()

    # The last member's own list of the first pages is never looked at,
    indices = rows.page_indices.copy()
    indices[6 * 14 : 6 * 14 + 4] = -1
    *got, refused = run(rows._replace(page_indices=indices))
    compare_attention("cascade", got, want)
    assert not refused.any()
    # and a bad page in the list that is read refuses that whole group.
    indices[14 + 2] = 28
    assert np.flatnonzero(run(rows._replace(page_indices=indices))[2]).tolist() == [1, 4, 6]
