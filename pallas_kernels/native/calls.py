"""The calls into the C++ kernels. Each is jitted, so that a model's layers share one trace."""

import functools
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import xla
from pallas_kernels.formats.blocks import Matrix, Quantised, array_of
from pallas_kernels.native.library import multiplies_bfloat16, target
from pallas_kernels.native.transforms import with_rules_of
from pallas_kernels.operands import Bounds, Mode, Norms, RopeTable, Rows, Shared

_Shape = jax.ShapeDtypeStruct


def prep(
    q: Array,
    k: Array | None,
    v: Array | None,
    k_pool: Array,
    v_pool: Array,
    rows: Rows,
    *,
    rope: RopeTable | None,
    norms: Norms,
    rope_offset: Array | None,
) -> tuple[Array, Array, Array, Array]:
    """See ``pallas_kernels.prep``."""
    operands = q, k, v, k_pool, v_pool, rows, rope, (norms.q, norms.k), rope_offset
    q, refused, *pools = _prep(operands, norms.v, norms.eps)
    k_pool, v_pool = pools or (k_pool, v_pool)
    return q, k_pool, v_pool, refused


@functools.partial(jax.jit, static_argnums=(1, 2))
def _prep(operands: tuple[Any, ...], v_norm: bool, eps: float) -> list[Array]:
    def call(q: Array, k: Array | None, v: Array | None, *rest: Any) -> list[Array]:
        *pools, rows, rope, weights, offset = rest
        weights = jax.tree.map(lambda x: x.astype(jnp.float32), weights)
        written = [] if k is None else pools
        run = jax.ffi.ffi_call(
            target("prep"),
            [_like(q), _Shape(rows.kv_lens.shape, bool), *map(_like, written)],
            input_output_aliases={3: 2, 4: 3} if written else {},
        )
        arrays = _or_empty(q, k, v, *pools, *rows[:5], *(rope or (None, None)), *weights, offset)
        return list(run(*arrays, v_norm=bool(v_norm), eps=np.float32(eps)))

    def twin(q: Array, k: Array | None, *rest: Any) -> list[Array]:
        *arrays, rope, (q_norm, k_norm), offset = rest
        norms = Norms(q_norm, k_norm, v_norm, eps)
        q, *pools, refused = xla.prep(q, k, *arrays, rope=rope, norms=norms, rope_offset=offset)
        return [q, refused, *([] if k is None else pools)]

    return with_rules_of(twin, call)(*operands)


@functools.partial(jax.jit, static_argnames=("scale", "window", "mode"))
def attention(
    q: Array,
    k_pool: Array,
    v_pool: Array,
    rows: Rows,
    vacant: Array | None,
    *,
    scale: float,
    window: int | None,
    mode: Mode,
    shared: Shared | None,
) -> tuple[Array, Array, Array]:
    """See ``pallas_kernels.attention``."""

    def call(shared: Shared | None, *operands: Any) -> Any:
        q, k_pool, v_pool, rows, vacant = operands
        results = _like(q), _Shape(q.shape[:2], jnp.float32), _Shape(rows.kv_lens.shape, bool)
        out, lse, refused = jax.ffi.ffi_call(target("attention"), results)(
            *_or_empty(q, k_pool, v_pool, *rows, *(shared or (None, None)), vacant),
            scale=np.float32(scale),
            window=np.int32(window or 0),
            mode=np.int32(get_args(Mode).index(mode)),
        )
        return out, lse, refused

    def twin(shared: Shared | None, *operands: Any) -> Any:
        # Reading shared pages once changes the speed alone.
        return xla.attention(*operands, scale=scale, window=window, mode=mode)

    return with_rules_of(twin, call)(shared, q, k_pool, v_pool, rows, vacant)


@functools.partial(jax.jit, static_argnames=("count", "width"))
def best_pages(
    q: Array,
    bounds: Bounds,
    page_indices: Array,
    entry: Array,
    earlier: Array,
    *,
    count: int,
    width: int,
) -> Array:
    """See ``pallas_kernels.xla.best_pages``."""

    def call(q: Array, bounds: Bounds, *lists: Array) -> Array:
        result = _Shape((len(q), bounds.least.shape[1], count), jnp.int32)
        return jax.ffi.ffi_call(target("best_pages"), result)(q, *bounds, *lists)

    twin = functools.partial(xla.best_pages, count=count, width=width)
    return with_rules_of(twin, call)(q, bounds, page_indices, entry, earlier)


@jax.jit
def project(x: Array, matrices: tuple[Matrix, ...]) -> tuple[Array, ...]:
    """See ``pallas_kernels.api.project``."""

    def call(x: Array, matrices: tuple[Matrix, ...]) -> tuple[Array, ...]:
        results = [_Shape((len(x), len(matrix)), jnp.float32) for matrix in matrices]
        run = jax.ffi.ffi_call(target("product"), results)
        kinds = np.array([_kind(matrix) for matrix in matrices])
        return tuple(run(_activations(x, *matrices), *map(array_of, matrices), kinds=kinds))

    return with_rules_of(functools.partial(xla.project, on_cpu=True), call)(x, matrices)


@jax.jit
def project_grouped(x: Array, matrices: Matrix, chosen: Array) -> Array:
    """See ``pallas_kernels.api.project_grouped``."""

    def call(x: Array, matrices: Matrix, chosen: Array) -> Array:
        result = _Shape((len(x), matrices.shape[1]), jnp.float32)
        run = jax.ffi.ffi_call(target("grouped_product"), result)
        return run(_activations(x, matrices), array_of(matrices), chosen, kind=_kind(matrices))

    twin = functools.partial(xla.project_grouped, on_cpu=True)
    return with_rules_of(twin, call)(x, matrices, chosen)


def _activations(x: Array, *matrices: Matrix) -> Array:
    """``x`` in float32, unless the CPU can multiply it as it is, two bfloat16 at a time."""
    all_bfloat16 = all(array_of(y).dtype == jnp.bfloat16 for y in (x, *matrices))
    in_pairs = all_bfloat16 and x.shape[1] % 2 == 0 and multiplies_bfloat16()
    return x if in_pairs else x.astype(jnp.float32)


def _kind(matrix: Matrix) -> np.int32:
    """0 for plain numbers, whose dtype says the rest."""
    return np.int32(matrix.kind.number if isinstance(matrix, Quantised) else 0)


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return _Shape(x.shape, x.dtype)


def _or_empty(*operands: Array | None) -> list[Any]:
    """A custom call has a fixed list of operands, so one that is left out is an empty array."""
    return [np.zeros(0, np.int32) if x is None else x for x in operands]
