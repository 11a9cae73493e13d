"""What the compiled kernels cost: launches, matmuls, copies and shared memory."""

import os
import re

import jax
import pytest

from experiments.tools import offline
from pallas_kernels import attention, prep
from tests.kernels.backends import long
from tests.kernels.builds import run_alone
from tests.kernels.test_builds import GEMMA_GLOBAL, GEMMA_SLIDING, layers

pytestmark = pytest.mark.slow


def build(sm, mode, heads):
    os.environ["MOSAIC_GPU_DUMP_PTX"] = "1"  # Into the build's log.
    k_pool, v_pool, q, _, rows, *_ = layers(**heads).args
    options = {"scale": 0.1, "mode": mode, "backend": "pallas"}
    return offline.compile_for(sm, lambda *x: attention(*x, **options), q, k_pool, v_pool, rows)


def tensor_flops(ptx):
    """What one warpgroup's tensor-core instructions multiply, which is one block of keys."""
    return sum(
        2 * int(m) * int(n) * int(k) * (1 if whole_group else 4)
        for whole_group, m, n, k in re.findall(r"\b(wg)?mma[\w.]*?\.m(\d+)n(\d+)k(\d+)", ptx)
    )


def launches_of_two_layers():
    def run(pools, q, k, rows):
        written = []
        for pair in pools:
            q, *pair, _ = prep(q, k, k, *pair, rows, backend="pallas")
            q = attention(q, *pair, rows, scale=0.1, mode="decode", backend="pallas")[0]
            written.append(pair)
        return written, q

    pool, _, q, k, rows, *_ = layers(**GEMMA_SLIDING).args
    q, k = (jax.ShapeDtypeStruct((2, *x.shape[1:]), x.dtype) for x in (q, k))  # One token a row.
    return offline.compile_for(90, run, [[pool] * 2] * 2, q, k, rows, donate=(0,)).schedule.launches


def test_a_decode_layer_is_three_launches_once_the_step_is_planned():
    launches = run_alone(launches_of_two_layers)
    assert launches[-4:] == ["paged_merge", "paged_prep", "paged_decode", "paged_merge"]


def prefill_at_512(sm):
    ptx = build(sm, "invariant", GEMMA_GLOBAL).log
    return tensor_flops(ptx), re.findall(r"cp\.async\.bulk\.tensor\S*", ptx)


@pytest.mark.parametrize(
    ("sm", "workers", "lines", "keys"), [(90, 2, 64, 32), long(80, 2, 64, 16), long(89, 1, 32, 16)]
)
def test_prefill_at_head_dim_512_computes_each_matmul_once(sm, workers, lines, keys):
    flops, copies = run_alone(prefill_at_512, sm)
    assert workers * flops == 2 * 2 * lines * keys * 512  # QK and PV.
    if sm == 90:  # And two thread blocks share each copy.
        assert copies and all("multicast" in copy for copy in copies)


def sliding_layer_on_an_a100():
    decode, prefill = (build(80, mode, GEMMA_SLIDING) for mode in ("decode", "invariant"))
    return decode.smem_bytes, decode.registers, tensor_flops(prefill.log)


def test_an_a100_holds_two_decode_blocks_and_prefills_32_keys_at_a_time():
    smem_bytes, registers, flops = run_alone(sliding_layer_on_an_a100)
    # An SM has 164 KiB and 65,536 registers, and CUDA keeps 1 KiB for each block.
    assert 2 * (smem_bytes + 1024) <= 164 * 1024 and 2 * 128 * registers <= 65536
    assert flops == 2 * 2 * 64 * 32 * 256
