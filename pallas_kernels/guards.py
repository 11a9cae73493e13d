"""Checks that raise ValueError before any launch. They read shapes and dtypes, and no data."""

import math
from typing import get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.formats.fp8 import BYTES, FP8
from pallas_kernels.formats.scaled import Code, KvType, Pool, Scaled, codes_of, name_of, type_of
from pallas_kernels.native import library
from pallas_kernels.operands import (
    MOSAIC,
    Backend,
    Layer,
    Mode,
    Norms,
    Packed,
    RopeTable,
    Rows,
    Shared,
    StateRows,
)
from pallas_kernels.target import MIN_SM, assume, find_target, why_unfit

MAX_ELEMENTS = 2**31 - 1  # In one array, since offsets into it are int32. A pool counts vectors.
HEAD_DIMS = (32, 64, 128, 256, 512)
PAGE_SIZES = (16, 32, 64, 128, 256)
MIN_INT4_DIM = 64  # A copy to shared memory needs rows of 32 bytes.
MIN_JAX = (0, 11, 2)
NATIVE_DTYPES = (*library.FLOATS, FP8.name)


def check_extent(name: str, shape: tuple[int, ...]) -> None:
    """Refuses an array that int32 cannot index."""
    if (size := math.prod(shape)) > MAX_ELEMENTS:
        most = MAX_ELEMENTS // math.prod(shape[1:])
        raise ValueError(
            f"{name} of shape {tuple(shape)} has {size:,} elements, which overflows int32 "
            f"offsets; keep its first axis to at most {most:,}"
        )


def check_supported(
    backend: str, *, head_dim: int, page_size: int, dtype: DTypeLike, kv_dtype: KvType
) -> None:
    """Raises ValueError, with the cause and the remedy, if ``backend`` cannot run this here."""
    if backend not in get_args(Backend):
        raise ValueError(f"unknown backend {backend!r}; choose one of {get_args(Backend)}")
    if backend == "xla":
        return

    def refuse(cause: str, remedy: str) -> ValueError:
        return ValueError(f"backend={backend!r} {cause}; {remedy}, or use backend='xla'")

    dtype, codes = jnp.dtype(dtype), kv_dtype if isinstance(kv_dtype, tuple) else ()
    plain = dtype if isinstance(kv_dtype, tuple) else jnp.dtype(kv_dtype)
    if backend == "native":
        if reason := library.why_missing():
            raise ValueError(f"backend='native' {reason}, or use backend='xla'")
        for unknown in {dtype.name, plain.name} - {*NATIVE_DTYPES, BYTES.name}:
            raise refuse(f"does not read {unknown}", f"choose one of {NATIVE_DTYPES}")
        return
    if backend == "pallas" and assume.value is None and (reason := why_unfit()):
        raise ValueError(f"backend='pallas' {reason}; use backend='xla'")
    if jax.__version_info__ < MIN_JAX:
        raise refuse(
            f"cannot run on JAX {jax.__version__}",
            "upgrade to JAX 0.11.2 or later, which needs Python 3.12",
        )
    if (target := find_target(backend)) is None:
        raise refuse(
            "needs an NVIDIA GPU, and JAX sees none",
            "install the 'cuda' extra on a machine that has one, try backend='interpret'",
        )
    if target.sm < MIN_SM:
        raise refuse(f"cannot run on this sm_{target.sm} GPU", "move to sm_80 (Ampere) or later")
    if dtype not in (jnp.bfloat16, jnp.float16):
        raise refuse(f"does not compute in {dtype}", "choose bfloat16 or float16")
    if plain not in (dtype, FP8):
        raise refuse(
            f"cannot pair {dtype} queries with {plain} pools",
            f"make the pools {dtype} or float8_e4m3fn",
        )
    if codes and dtype != jnp.bfloat16:  # A scale may take a number past float16's range.
        raise refuse(f"cannot pair {dtype} queries with {codes[0].value} pools", "choose bfloat16")
    if (plain == FP8 or Code.FP8 in codes) and target.sm < 89:
        raise refuse(
            f"needs sm_89 or later for {FP8} pools, and this GPU is sm_{target.sm}",
            f"make the pools {dtype} or int8",
        )
    if Code.INT4 in codes and head_dim < MIN_INT4_DIM:
        raise refuse(f"cannot read int4 pools at head dim {head_dim}", "choose int8")
    if head_dim not in HEAD_DIMS:
        raise refuse(f"does not support head dim {head_dim}", f"pad heads to one of {HEAD_DIMS}")
    if page_size not in PAGE_SIZES:
        raise refuse(f"does not support page size {page_size}", f"choose one of {PAGE_SIZES}")


def check_new_tokens(q: Array, k: Array | None, v: Array | None, pool: Pool, norms: Norms) -> None:
    tokens, _, dim = q.shape
    if k is None and v is not None:
        raise ValueError("v was given without k; pass both, k alone for K = V, or neither")
    for name, x in (("k", k), ("v", v)):
        if x is not None:
            _check_array(name, x, (tokens, pool.shape[1], dim), q.dtype)
    for name, weight in (("norms.q", norms.q), ("norms.k", norms.k)):
        if weight is not None:
            _check_array(name, weight, (dim,))


def check_rope(rope: RopeTable | None, rope_offset: Array | None, rows: Rows, dim: int) -> None:
    if rope_offset is not None:
        _check_array("rope_offset", rope_offset, rows.kv_lens.shape, jnp.int32)
    if rope is not None:
        shape = rope.cos.shape
        if len(shape) != 2 or 0 in shape or shape[1] > dim // 2:
            raise ValueError(
                f"rope.cos has shape {shape}; it must be [positions, pairs], "
                f"with 1 to {dim // 2} pairs"
            )
        _check_array("rope.cos", rope.cos, shape, jnp.float32)
        _check_array("rope.sin", rope.sin, shape, jnp.float32)


def check_attention(
    pool: Pool,
    rows: Rows,
    window: int | None,
    mode: str,
    shared: Shared | None,
    vacant: Array | None,
    packed: Packed | None,
) -> None:
    if mode not in get_args(Mode):
        raise ValueError(f"unknown mode {mode!r}; choose one of {get_args(Mode)}")
    if window is not None and not 1 <= window <= MAX_ELEMENTS:
        raise ValueError(f"window is {window}; it must be a positive int32, or None for no window")
    first, count = packed or (None, None)
    for name, x in (("vacant", vacant), ("packed.first", first), ("packed.length", count)):
        if x is not None:
            _check_array(name, x, (len(rows.kv_lens), pool.shape[1]), jnp.int32)
    if shared is not None:
        if mode != "decode" or window is not None or rows.first_visible is not None:
            raise ValueError("shared pages need mode='decode', no window and no first_visible")
        for name, field in shared._asdict().items():
            _check_array(f"shared.{name}", field, rows.kv_lens.shape, jnp.int32)


def check_bias(pool: Pool, bias: Array | None, scale: float) -> None:
    if bias is not None:
        _check_array("bias", bias, pool.shape[:3], jnp.float32)
        if not scale:  # The Pallas kernels divide by it.
            raise ValueError("scale is 0; with a bias it must not be, so pass queries of zeros")


def check_batch(q: Array, k_pool: Pool, v_pool: Pool, rows: Rows, backend: str) -> None:
    for name, x, rank, axes in (
        ("q", q, 3, "[tokens, heads, dim]"),
        ("k_pool", codes_of(k_pool), 4, "[pages, kv_heads, page_size, dim]"),
        ("rows.kv_lens", rows.kv_lens, 1, "[rows]"),
        ("rows.page_indices", rows.page_indices, 1, "[entries]"),
    ):
        if x.ndim != rank or 0 in x.shape:
            raise ValueError(f"{name} has shape {x.shape}; it must be {axes}, with no empty axis")
    tokens, q_heads, dim = q.shape
    pages, kv_heads, page_size, _ = k_pool.shape
    _check_array("q", q, q.shape)
    kv_dtype = _check_pools(k_pool, v_pool, (pages, kv_heads, page_size, dim), backend)
    check_extent("k_pool, counted in vectors,", (pages, kv_heads, page_size))
    if rows.layer is not None:
        _check_layer(rows.layer, pages)
    if q_heads % kv_heads or dim % 2:
        raise ValueError(
            f"q has {q_heads} heads of dim {dim} over {kv_heads} KV heads; "
            "the heads must be a multiple of the KV heads, and the dim even"
        )
    (count,) = rows.kv_lens.shape
    sizes = (count + 1, count, count + 1, len(rows.page_indices), count, tokens)
    for name, field, size in zip(rows._fields[:-1], rows[:-1], sizes, strict=True):
        if field is not None:
            _check_array(f"rows.{name}", field, (size,), jnp.int32)
    check_supported(backend, head_dim=dim, page_size=page_size, dtype=q.dtype, kv_dtype=kv_dtype)


def check_convolution(x: Array, weight: Array, pool: Array, rows: StateRows) -> None:
    if x.ndim != 2 or weight.ndim != 2 or 0 in x.shape or weight.shape[1] < 2:
        raise ValueError(
            f"x has shape {x.shape} and weight {weight.shape}; they must be [tokens, channels] "
            "and [channels, width], with a width of at least 2"
        )
    _check_array("x", x, x.shape)
    _check_array("weight", weight, (x.shape[1], weight.shape[1]))
    _check_states(pool, (weight.shape[1] - 1, x.shape[1]), rows)


def check_delta_rule(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, pool: Array, rows: StateRows
) -> None:
    if q.ndim != 3 or v.ndim != 3 or 0 in q.shape + v.shape or v.shape[1] % q.shape[1]:
        raise ValueError(
            f"q has shape {q.shape} and v {v.shape}; each must be [tokens, heads, dim], "
            "and the heads of v a multiple of those of q"
        )
    _check_array("k", k, q.shape)
    _check_array("v", v, (len(q), *v.shape[1:]))
    _check_array("log_decay", log_decay, v.shape[:2])
    _check_array("beta", beta, v.shape[:2])
    _check_states(pool, (v.shape[1], q.shape[2], v.shape[2]), rows)


def _check_states(pool: Array, state: tuple[int, ...], rows: StateRows) -> None:
    _check_type("the pool of states", pool, (max(len(pool), 1), *state), jnp.float32)
    count = max(rows.source.size, 1)
    for name, field, size in zip(rows._fields, rows, (count + 1, count, count), strict=True):
        _check_array(f"rows.{name}", field, (size,), jnp.int32)


def _check_pools(k_pool: Pool, v_pool: Pool, shape: tuple[int, ...], backend: str) -> KvType:
    def is_fp8_as_bytes(x: Array) -> bool:
        return backend not in MOSAIC and x.dtype == BYTES

    if not (isinstance(k_pool, Scaled) or isinstance(v_pool, Scaled)):
        _check_type("k_pool", k_pool, shape, BYTES if is_fp8_as_bytes(k_pool) else None)
        _check_type("v_pool", v_pool, shape, k_pool.dtype)
        return k_pool.dtype
    if not (isinstance(k_pool, Scaled) and isinstance(v_pool, Scaled)):
        types = " and ".join(name_of(type_of(x)) for x in (k_pool, v_pool))
        raise ValueError(f"the pools are {types}; either both must be Scaled, or neither")
    for name, pool in (("k_pool", k_pool), ("v_pool", v_pool)):
        code, codes = pool.code, pool.codes
        dtype = BYTES if code is Code.FP8 and is_fp8_as_bytes(codes) else code.dtype
        _check_type(f"{name}.codes", codes, (*shape[:3], shape[3] // code.per_byte), dtype)
        _check_type(f"{name}.scales", pool.scales, shape[:3], code.scale_dtype)
    return k_pool.code, v_pool.code


def _check_layer(layer: Layer, pages: int) -> None:
    if layer.count < 1 or pages % layer.count:
        raise ValueError(f"rows.layer.count is {layer.count}; it must divide the {pages} pages")
    _check_array("rows.layer.index", layer.index, (), jnp.int32)
    if not isinstance(layer.index, jax.core.Tracer) and int(layer.index) not in range(layer.count):
        raise ValueError(f"rows.layer.index is {layer.index}; it must be 0 to {layer.count - 1}")


def _check_array(
    name: str, x: Array, shape: tuple[int, ...], dtype: DTypeLike | None = None
) -> None:
    _check_type(name, x, shape, dtype)
    check_extent(name, shape)


def _check_type(name: str, x: Array, shape: tuple[int, ...], dtype: DTypeLike | None) -> None:
    if x.shape != shape:
        raise ValueError(f"{name} has shape {x.shape}; it must be {shape}")
    if dtype is None and not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"{name} is {x.dtype}; it must be floating-point")
    if dtype is not None and x.dtype != dtype:
        raise ValueError(f"{name} is {x.dtype}; it must be {jnp.dtype(dtype)}")
