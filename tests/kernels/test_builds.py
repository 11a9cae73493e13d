"""Every kernel compiles for real cards, with no spill and no copy of a pool."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

import jaxpaged as jp
from experiments.tools import offline
from jaxpaged.cache import sparse
from jaxpaged.cache.pools.floats import FloatFormat
from jaxpaged.cache.protocols import KeysValues
from pallas_kernels import Layer, Norms, Packed, RopeTable, Rows, Shared, attention, prep
from pallas_kernels.formats.scaled import Code, encode
from tests.kernels.backends import long
from tests.kernels.builds import POOL_PAGES, Program, assert_builds

FP8 = "float8_e4m3fn"
LLAMA_SMALL = {"dim": 64, "q_heads": 9, "kv_heads": 3}
GEMMA_SLIDING = {"dim": 256, "q_heads": 16, "kv_heads": 8}
GEMMA_GLOBAL = {"dim": 512, "q_heads": 16, "kv_heads": 1, "k_is_v": True}
OTHERS = [
    {"dim": 32, "q_heads": 20, "kv_heads": 1, "dtype": "float16"},
    {"dim": 128, "q_heads": 32, "kv_heads": 8, "page_size": 128},
]
LAYERS = 3
GEMMA = [GEMMA_SLIDING, GEMMA_GLOBAL]


def layers(
    dim,
    q_heads,
    kv_heads,
    page_size=16,
    dtype="bfloat16",
    kv_dtype=None,
    codes=(),
    k_is_v=False,
    compressed=False,
    biased=False,
):
    """A loop of prep, decode and prefill over the same pools.

    If ``compressed``, those hold several layers, and every optional operand is given.
    """

    def run(k_pool, v_pool, q, k, rows, table, weight, offset, vacant, packed, bias):
        def layer(index, carry):
            q, *pools = carry
            own = rows._replace(layer=Layer(index, LAYERS)) if compressed else rows
            options = {"rope": RopeTable(table, -table), "norms": Norms(weight, weight, v=True)}
            v = None if k_is_v else -k
            q, *pools, _ = prep(
                q, k, v, *pools, own, **options, rope_offset=offset, backend="pallas"
            )
            q, *_ = attention(
                q,
                *pools,
                own,
                scale=0.1,
                window=1024,
                vacant=vacant,
                packed=packed,
                bias=bias,
                backend="pallas",
            )
            return q, *pools

        return jax.lax.fori_loop(0, LAYERS, layer, (q, k_pool, v_pool))

    spec = jax.ShapeDtypeStruct
    pages = POOL_PAGES * (LAYERS if compressed else 1)
    numbers = spec((pages, kv_heads, page_size, dim), kv_dtype or dtype)
    pools = [jax.eval_shape(partial(encode, code=Code(x)), numbers) for x in codes] or [numbers] * 2
    q, k = (spec((32, heads, dim), dtype) for heads in (q_heads, kv_heads))
    rows = Rows(*(spec((size,), jnp.int32) for size in (3, 2, 3, 512, 2)))
    args = *pools, q, k, rows, spec((4096, dim // 8), jnp.float32), spec((dim,), dtype)
    offset, by_head = (spec(shape, jnp.int32) for shape in [(2,), (2, kv_heads)])
    edits = (offset, by_head, Packed(by_head, by_head)) if compressed else (None,) * 3
    bias = spec(numbers.shape[:3], jnp.float32) if biased else None
    return Program(run, (*args, *edits, bias), donate=(0, 1))


def test_lowering_needs_no_cuda_plugin():
    fn, args, _ = layers(**LLAMA_SMALL)
    text = offline.lower(fn, *args)
    assert all(f"paged_{name}" in text for name in ("prep", "decode", "prefill"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sm", "shapes"),
    [(90, GEMMA), long(90, [LLAMA_SMALL, *OTHERS]), long(80, [LLAMA_SMALL, *GEMMA, *OTHERS])],
)
def test_every_head_dim_builds(sm, shapes):
    assert_builds(sm, layers, *shapes)


@pytest.mark.slow
@pytest.mark.parametrize("sm", [long(89), long(90)])
def test_unscaled_fp8_pools_build(sm):
    assert_builds(sm, layers, {**GEMMA_GLOBAL, "kv_dtype": FP8})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sm", "shapes", "codes"),
    [
        (90, [GEMMA_GLOBAL], (FP8, "int4")),
        *(
            long(sm, [LLAMA_SMALL, *GEMMA, OTHERS[1]], codes)
            for sm in (80, 89, 90)
            for codes in [("int8", "int8"), ("int8", "int4"), ("int4", "int4"), (FP8, FP8)]
            if sm > 80 or FP8 not in codes
        ),
    ],
)
def test_scaled_pools_build(sm, shapes, codes):
    assert_builds(sm, layers, *({**x, "codes": codes, "compressed": True} for x in shapes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sm", "shapes"),
    [
        long(90, [LLAMA_SMALL, *GEMMA, *OTHERS, {**GEMMA_GLOBAL, "kv_dtype": FP8}]),
        long(80, [LLAMA_SMALL, *GEMMA, *OTHERS]),
        long(89, [{**GEMMA_GLOBAL, "kv_dtype": FP8}]),
    ],
)
def test_layers_rope_offsets_vacant_tokens_and_packed_runs_build(sm, shapes):
    assert_builds(sm, layers, *({**shape, "compressed": True} for shape in shapes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sm", "shapes"),
    [
        (90, [LLAMA_SMALL]),
        long(90, [*GEMMA, *OTHERS]),
        *(long(sm, [LLAMA_SMALL, *GEMMA, *OTHERS]) for sm in (80, 89)),
        *(long(sm, [x | {"codes": ("int8", "int4")} for x in GEMMA]) for sm in (80, 89, 90)),
    ],
)
def test_a_bias_builds_beside_every_other_operand(sm, shapes):
    assert_builds(sm, layers, *({**x, "compressed": True, "biased": True} for x in shapes))


def forks():
    def run(k_pool, v_pool, q, rows, shared, vacant, packed):
        options = {"scale": 0.1, "mode": "decode", "vacant": vacant, "packed": packed}
        return attention(q, k_pool, v_pool, rows, shared=shared, **options, backend="pallas")

    k_pool, v_pool, q, *_ = layers(**GEMMA_GLOBAL, compressed=True).args
    shapes = (33,), (32,), (33,), (8192,), (32,), (32, 1), ()
    *lists, each, by_head, index = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes)
    rows, edits = Rows(*lists, layer=Layer(index, LAYERS)), (by_head, Packed(by_head, by_head))
    return Program(run, (k_pool, v_pool, q, rows, Shared(each, each), *edits))


@pytest.mark.slow
@pytest.mark.parametrize("sm", [long(80), 90])
def test_cascade_builds_and_never_makes_the_host_wait(sm):
    assert assert_builds(sm, forks) == [[]]


def quest(mode="decode", **shape):
    def run(k_pool, v_pool, bounds, q, k, rows, chosen):
        q, *pools, _ = prep(q, k, k, k_pool, v_pool, rows, backend="pallas")
        pool, options = KeysValues(*pools), {"scale": 0.1, "mode": mode, "backend": "pallas"}
        bounds = sparse.update_summaries(*static, bounds, pool, None, rows.page_indices[:2])
        return *pools, bounds, sparse.attend(*static, q, q, pool, bounds, rows, chosen, **options)

    k_pool, v_pool, q, k, rows, *_ = layers(**shape).args
    static, chosen = (jp.Quest(64), FloatFormat(k_pool.dtype)), jax.ShapeDtypeStruct((2,), bool)
    bounds = sparse.empty_summaries.eval_shape(*static, len(k_pool), KeysValues(k_pool, v_pool))
    return Program(run, (k_pool, v_pool, bounds, q, k, rows, chosen), donate=(0, 1, 2))


@pytest.mark.slow
@pytest.mark.parametrize("case", [LLAMA_SMALL, long({**GEMMA_GLOBAL, "mode": "mixed"})])
def test_sparse_attention_builds_and_its_decode_never_makes_the_host_wait(case):
    [host_waits] = assert_builds(90, quest, case)
    assert host_waits == [] or case.get("mode") == "mixed"


def undonated():
    def run(k_pool, v_pool, q, k, rows, *_):
        return prep(q, k, k, k_pool, v_pool, rows, backend="pallas")

    return Program(run, layers(**LLAMA_SMALL).args)


@pytest.mark.slow
def test_a_copied_pool_is_noticed():
    with pytest.raises(AssertionError, match="copies a pool"):
        assert_builds(80, undonated)
