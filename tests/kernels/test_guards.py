"""What the host refuses before a launch. Only shapes exist here, so nothing large is allocated."""

import functools

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import Norms, RopeTable, Rows, attention, guards, prep
from pallas_kernels.target import Target, assume
from tests.kernels.backends import BACKENDS


def spec(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


ints, floats = (functools.partial(spec, dtype=dtype) for dtype in (jnp.int32, jnp.float32))
POOL, KV = spec(4, 8, 16, 256), spec(2, 8, 256)
ROWS = Rows(ints(2), ints(1), ints(2), ints(4))
OPERANDS = {"q": spec(2, 16, 256), "k_pool": POOL, "v_pool": POOL, "rows": ROWS}
SUPPORTED = {"head_dim": 64, "page_size": 16, "dtype": jnp.bfloat16, "kv_dtype": jnp.bfloat16}


def trace_prep(backend, **changes):
    operands = {**OPERANDS, "k": KV, "v": KV, **changes}
    return jax.eval_shape(functools.partial(prep, backend=backend), **operands)


def trace_attention(backend, window=None, mode="mixed", **changes):
    fn = functools.partial(attention, scale=1.0, window=window, mode=mode, backend=backend)
    return jax.eval_shape(fn, **{**OPERANDS, **changes})


def pools(pages):
    return dict.fromkeys(("k_pool", "v_pool"), spec(pages, 8, 16, 256))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("trace", [trace_prep, trace_attention])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (pools(2**24), "k_pool.* overflows int32.* at most 16,777,215"),
        ({"q": spec(2**19, 16, 256)}, "q .* overflows int32"),
        ({"rows": ROWS._replace(page_indices=ints(2**31))}, "page_indices .* overflows int32"),
        ({"q": spec(2, 12, 256)}, "multiple of the KV heads"),
        ({"q": spec(0, 16, 256)}, "no empty axis"),
        ({"q": spec(2, 16, 128)}, "k_pool has shape"),
        ({"v_pool": spec(4, 8, 16, 256, dtype=jnp.float16)}, "v_pool is float16"),
        ({"rows": ROWS._replace(q_indptr=ints(3))}, "q_indptr has shape"),
        ({"rows": ROWS._replace(page_origin=floats(1))}, "page_origin is float32"),
        ({"rows": ROWS._replace(first_visible=ints(3))}, "first_visible has shape"),
    ],
)
def test_bad_operands(backend, trace, changes, message):
    with pytest.raises(ValueError, match=message):
        trace(backend, **changes)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope": RopeTable(floats(2**24, 128), floats(2**24, 128))}, "cos .* overflows int32"),
        ({"rope": RopeTable(floats(8, 129), floats(8, 129))}, "1 to 128 pairs"),
        ({"rope": RopeTable(floats(8, 128), spec(8, 128))}, "rope.sin is bfloat16"),
        ({"norms": Norms(q=floats(128))}, "norms.q has shape"),
        ({"rope_offset": ints(2)}, "rope_offset has shape"),
        ({"k": None}, "v was given without k"),
        ({"v": spec(3, 8, 256)}, "v has shape"),
    ],
)
def test_bad_operands_of_prep(backend, changes, message):
    with pytest.raises(ValueError, match=message):
        trace_prep(backend, **changes)


@pytest.mark.parametrize("option", [{"window": 0}, {"mode": "fast"}])
def test_bad_options_of_attention(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        trace_attention("xla", **option)


@pytest.mark.parametrize("vacant", [ints(1), ints(1, 16), floats(1, 8)])
def test_vacant_is_a_count_for_each_row_and_kv_head(vacant):
    with pytest.raises(ValueError, match=r"vacant .* it must be"):
        trace_attention("xla", vacant=vacant)


def test_the_largest_pool_is_accepted():
    trace_prep("xla", **pools(65_535))
    guards.check_extent("x", (guards.MAX_ELEMENTS,))


@pytest.mark.parametrize(
    ("backend", "sm", "changes", "message"),
    [
        ("triton", 90, {}, "unknown backend 'triton'"),
        ("pallas", 75, {}, "sm_75.*sm_80"),
        ("pallas", 80, {"kv_dtype": jnp.float8_e4m3fn}, "needs sm_89"),
        ("interpret", 90, {"dtype": jnp.float32}, "float32; choose bfloat16"),
        ("interpret", 90, {"kv_dtype": jnp.float16}, "float16 pools"),
        ("interpret", 90, {"head_dim": 96}, "head dim 96"),
        ("interpret", 90, {"page_size": 8}, "page size 8"),
    ],
)
def test_unsupported(backend, sm, changes, message):
    guards.check_supported("xla", **{**SUPPORTED, **changes})
    with assume(Target(sm, cores=1)), pytest.raises(ValueError, match=message):
        guards.check_supported(backend, **{**SUPPORTED, **changes})


def test_pallas_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices("cpu"))
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        guards.check_supported("pallas", **SUPPORTED)


@pytest.mark.parametrize("backend", ["pallas", "interpret"])
def test_an_old_jax_is_told_to_upgrade(monkeypatch, backend):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(ValueError, match=r"upgrade to JAX 0\.11\.2.*Python 3\.12"):
        guards.check_supported(backend, **SUPPORTED)
