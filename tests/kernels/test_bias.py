"""A bias for each key."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Code, Rows, Shared, attention
from pallas_kernels.checks import reference
from pallas_kernels.checks.selfcheck import (
    check_attention,
    compare_attention,
    make_bias,
    make_case,
    make_packed_case,
)
from pallas_kernels.target import INTERPRETED, assume
from tests.kernels.backends import GENERAL, LONG_ON_KERNELS, SLOW_ON_KERNELS, long


def dtype_for(backend):
    return np.float32 if backend in GENERAL else jnp.bfloat16


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_a_key_with_a_bias_of_log_2_equals_that_key_twice(backend):
    """Row 0 decodes and row 1 prefills, on the same two pages."""
    rng, dtype = np.random.default_rng(0), dtype_for(backend)
    q = rng.normal(size=(6, 4, 32)).astype(dtype)
    once = rng.normal(size=(2, 2, 2, 16, 32)).astype(dtype)
    once[0, 0, :, 3] = q[:, ::2].mean(axis=0) * 3  # So that this key gets much of the attention.
    twice, (plain, doubled, hidden) = once.copy(), np.zeros((3, 2, 2, 16), np.float32)
    twice[:, 0, :, 7] = once[:, 0, :, 3]
    doubled[0, :, 3], doubled[0, :, 7], hidden[0, :, 7] = np.log(2), -np.inf, -np.inf
    rows = Rows(*map(np.int32, ([0, 1, 6], [20, 30], [0, 2, 4], [0, 1, 0, 1])))

    def run(pools, bias):
        return attention(q, *pools, rows, scale=0.2, bias=bias, backend=backend)[:2]

    want = reference.attention(q, *twice, rows, scale=0.2)
    compare_attention("twice", run(twice, plain), want)
    compare_attention("log 2", run(once, doubled), want)
    assert abs(np.float32(run(once, hidden)[0]) - want[0]).max() > 0.1


@pytest.mark.parametrize("backend", LONG_ON_KERNELS)
@pytest.mark.parametrize(
    ("kv_dtype", "page_size", "window"),
    [(None, 16, None), long((Code.INT8, Code.INT4), 32, 70), long(None, 64, 20)],
)
def test_it_follows_its_key_into_any_page_or_packed_run(backend, kv_dtype, page_size, window):
    rows = [(4, 100, 35, [(3, 300), (303, 1)]), (3, 90, 1, [(21, 0), (21, 250)])]
    case, edits = make_packed_case(rows, 4, 64, page_size, dtype_for(backend), kv_dtype)
    check_attention(backend, "mixed", case, window, **edits, bias=make_bias(case))


@pytest.mark.parametrize("backend", LONG_ON_KERNELS)
def test_forks_that_read_their_prefix_together_see_it(backend):
    case = make_case([(150, 1), (170, 1)], 4, 2, 32, dtype=dtype_for(backend))
    ids = np.array(case.rows.page_indices)
    ids[case.rows.page_indptr[1] :][:9] = ids[:9]
    forked, shared = (
        case._replace(rows=case.rows._replace(page_indices=ids)),
        np.int32([[0, 0], [9, 9]]),
    )
    check_attention(backend, "decode", forked, None, Shared(*shared), bias=make_bias(case))


@pytest.mark.parametrize("backend", GENERAL)
@pytest.mark.parametrize("page_size", [long(1), 5])
def test_any_page_size_takes_it(backend, page_size):
    case = make_case([(70, 1), (3, 9)], 3, 1, 10, None, page_size, np.float32)
    check_attention(backend, "mixed", case, None, bias=make_bias(case))


@pytest.mark.long
@pytest.mark.parametrize("sm", [80, 89])
def test_older_cards_read_it(sm):
    case = make_case([(150, 1), (90, 20)], 4, 2, 64)
    with assume(INTERPRETED._replace(sm=sm)):
        check_attention("interpret", "mixed", case, None, bias=make_bias(case))


def test_a_bias_that_cannot_be_used_is_refused():
    case = make_case([(20, 1)], 2, 1, 32, dtype=np.float32)
    bias = make_bias(case)
    for wrong, scale, cause in [
        (bias[:, :, :4], 1, "bias has shape"),
        (bias.astype(np.float16), 1, "must be float32"),
        (bias, 0, "scale is 0"),
    ]:
        with pytest.raises(ValueError, match=cause):
            attention(*case, scale=scale, bias=wrong, backend="xla")
