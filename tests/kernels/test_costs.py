"""What the compiled kernels cost: launches, matmuls, copies and shared memory."""

import os
import re

import jax
import jax.numpy as jnp
import pytest

from experiments.tools import offline
from pallas_kernels import Layer, attention, prep
from tests.kernels.backends import long
from tests.kernels.builds import run_alone
from tests.kernels.test_builds import GEMMA_GLOBAL, GEMMA_SLIDING, LLAMA_SMALL, layers

pytestmark = pytest.mark.slow
PAGES = 2**17  # For each of eight layers, which takes the smallest pool here past 2**31 elements.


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


def decode_step(sm, heads, count, compressed):
    """Compiles ``count`` layers over one pair of pools, which they divide if ``compressed``."""

    def run(pools, q, k, rows, edits):
        refused = False
        for index, (vacant, packed) in enumerate(edits):
            own = rows._replace(layer=Layer(jnp.int32(index), count)) if compressed else rows
            options = {"scale": 0.1, "mode": "decode", "vacant": vacant, "packed": packed}
            q, *pools, by_prep = prep(q, k, k, *pools, own, backend="pallas")
            q, _, by_attention = attention(q, *pools, own, **options, backend="pallas")
            refused |= by_prep | by_attention
        return pools, q, refused

    os.environ["MOSAIC_GPU_DUMP_PTX"] = "1"
    pool, _, q, k, rows, *_, vacant, packed, _ = layers(**heads, compressed=compressed).args
    pool = jax.ShapeDtypeStruct((count * PAGES, *pool.shape[1:]), pool.dtype)
    q, k = (jax.ShapeDtypeStruct((2, *x.shape[1:]), x.dtype) for x in (q, k))  # One token a row.
    edits = [(vacant, packed)] * count
    return offline.compile_for(sm, run, [pool] * 2, q, k, rows, edits, donate=(0,))


def costs_of_eight_layers(sm, compressed):
    step = decode_step(sm, LLAMA_SMALL, 8, compressed)
    # A page has 3,072 elements in 6,144 bytes, and nothing else is multiplied by those.
    by_page = r"\b(?:mul|mad)\.(\w+\.\w+)\s[^;]*, (?:3072|6144)\b"
    kernels = re.findall(r"\.entry \w*?(paged_[a-z]+)(.*?)\n}\n", step.log, re.S)
    products = [(name, re.findall(by_page, ptx)) for name, ptx in kernels]
    return step.schedule.launches, step.schedule.host_waits, products


@pytest.fixture(scope="module", params=[(80, True), long((90, True)), long((90, False))], ids=str)
def eight_layers(request):
    return request.param[0], *run_alone(costs_of_eight_layers, *request.param)


def test_a_decode_layer_is_three_launches_and_the_layers_share_a_plan_and_kernels(eight_layers):
    _, launches, host_waits, kernels = eight_layers
    ours = [name for name in launches if name.startswith("paged_")]
    assert ours == ["paged_prep", "paged_decode", "paged_merge"] * 8
    assert len(launches) - len(ours) <= 18 and not host_waits  # The plan takes about 12.
    assert sorted(name for name, _ in kernels) == sorted(ours[:3])


def test_offsets_into_pools_of_over_2_31_elements_have_64_bits(eight_layers):
    sm, *_, kernels = eight_layers
    products = dict(kernels)
    # TMA takes no offset, but the number of a cell, and strides of 64 bits from the host.
    assert products["paged_prep"] and bool(products["paged_decode"]) == (sm < 90)
    for product in products["paged_prep"] + products["paged_decode"]:
        assert re.fullmatch(r"wide\.[su]32|lo\.[su]64", product)


def prefill_at_512(sm):
    ptx = build(sm, "invariant", GEMMA_GLOBAL).log
    return tensor_flops(ptx), re.findall(r"cp\.async\.bulk\.tensor\S*", ptx)


@pytest.mark.parametrize(
    ("sm", "workers", "lines", "keys"), [(90, 2, 64, 64), long(80, 2, 64, 16), long(89, 1, 32, 16)]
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
