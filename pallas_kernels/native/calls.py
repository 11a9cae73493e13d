"""The calls into the C++ kernels."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from pallas_kernels import xla
from pallas_kernels.formats.blocks import Matrix, Quantised, array_of
from pallas_kernels.native.library import FLOATS, multiplies_bfloat16, target
from pallas_kernels.operands import (
    Attended,
    Bounds,
    Candidates,
    Kernels,
    Mode,
    Pools,
    Prepared,
    Rows,
    StateRows,
)
from pallas_kernels.xla.delta import Tokens

_XLA = xla.kernels(on_cpu=True)
_Shape = jax.ShapeDtypeStruct
_Call = Callable[..., Any]


def _jit_with_twin(twin: _Call, *static: str) -> Callable[[_Call], _Call]:
    """Jits a custom call, so that a model's layers share one trace. ``static`` are its keywords."""

    def decorate(call: _Call) -> _Call:
        @wraps(call)
        def run(*operands: Any, **options: Any) -> Any:
            return _with_rules_of(partial(twin, **options), partial(call, **options))(*operands)

        return jax.jit(run, static_argnames=static)

    return decorate


def _with_rules_of(twin: _Call, call: _Call) -> _Call:
    """Runs ``twin`` under ``grad``, ``jvp`` and ``vmap``, for which ``call`` has no rules."""
    batchable = custom_vmap(call)

    @batchable.def_vmap
    def batch(size: int, batched: list[Any], *operands: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda x: 0 if x else None, tuple(batched))
        results = jax.vmap(twin, axes, axis_size=size)(*operands)
        return results, jax.tree.map(lambda _: True, results)

    differentiable = jax.custom_jvp(lambda *operands: batchable(*operands))

    def differentiate(operands: Any, tangents: Any) -> tuple[Any, Any]:
        # Only what varies is followed, or each fixed matrix would get a tangent of its own size.
        (leaves, tree), tangents = jax.tree.flatten(operands), jax.tree.leaves(tangents)
        varying = [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]

        def of_varying(*values: Any) -> Any:
            changed = dict(zip(varying, values, strict=True))
            merged = [changed.get(i, x) for i, x in enumerate(leaves)]
            return twin(*jax.tree.unflatten(tree, merged))

        return jax.jvp(of_varying, [leaves[i] for i in varying], [tangents[i] for i in varying])

    differentiable.defjvp(differentiate, symbolic_zeros=True)
    return differentiable


@_jit_with_twin(_XLA.prep, "v_norm", "eps")
def _prep(*operands: Any, v_norm: bool, eps: float) -> Prepared:
    q, k, v, pools, rows, rope, offset, *weights = operands
    weights = jax.tree.map(lambda x: x.astype(jnp.float32), weights)
    written, tree = jax.tree.flatten(() if k is None else pools)
    run = jax.ffi.ffi_call(
        target("prep"),
        [_like(q), _Shape(rows.kv_lens.shape, bool), *map(_like, written)],
        input_output_aliases={3 + nth: 2 + nth for nth in range(len(written))},
    )
    layer, layers = _layer(rows)
    tables = layer, *rows[:5], *(rope or (None, None))
    arrays = _or_empty(q, k, v, *_pool_arrays(pools), *tables, *weights, offset)
    q, refused, *new = run(*arrays, layers=layers, v_norm=bool(v_norm), eps=np.float32(eps))
    return q, jax.tree.unflatten(tree, new) if new else pools, refused


def _unshared_attention(*operands: Any, **options: Any) -> Attended:
    return _XLA.attention(*operands[:-1], None, **options)  # Sharing changes only the speed.


@_jit_with_twin(_unshared_attention, "scale", "window", "mode")
def _attention(*operands: Any, scale: float, window: int | None, mode: Mode) -> Attended:
    q, pools, bias, rows, vacant, packed, shared = operands
    (layer, layers), neither = _layer(rows), (None, None)
    results = _like(q), _Shape(q.shape[:2], jnp.float32), _Shape(rows.kv_lens.shape, bool)
    out, lse, refused = jax.ffi.ffi_call(target("attention"), results)(
        *_or_empty(q, *_pool_arrays(pools), layer, *rows[:6]),
        *_or_empty(*(shared or neither), vacant, *(packed or neither), bias),
        layers=layers,
        scale=np.float32(scale),
        window=np.int32(window or 0),
        mode=np.int32(get_args(Mode).index(mode)),
    )
    return out, lse, refused


@_jit_with_twin(_XLA.best_pages, "count", "mode")
def _best_pages(q: Array, bounds: Bounds, lists: Candidates, *, count: int, mode: Mode) -> Array:
    result = _Shape((len(q), bounds.least.shape[1], count), jnp.int32)
    run = jax.ffi.ffi_call(target("best_pages"), result)
    return run(q, *bounds, lists.page_indices, lists.entry, lists.earlier)


@_jit_with_twin(_XLA.project)
def _project(x: Array, matrices: tuple[Matrix, ...]) -> tuple[Array, ...]:
    if not _can_multiply(x, *matrices):
        return _XLA.project(x, matrices)
    results = [_Shape((len(x), len(matrix)), jnp.float32) for matrix in matrices]
    run = jax.ffi.ffi_call(target("matmul"), results)
    kinds = np.array([_kind(matrix) for matrix in matrices])
    return tuple(run(_activations(x, *matrices), *map(array_of, matrices), kinds=kinds))


@_jit_with_twin(_XLA.project_grouped)
def _project_grouped(x: Array, matrices: Matrix, chosen: Array) -> Array:
    if not _can_multiply(x, matrices):
        return _XLA.project_grouped(x, matrices, chosen)
    result = _Shape((len(x), matrices.shape[1]), jnp.float32)
    run = jax.ffi.ffi_call(target("grouped_matmul"), result)
    return run(_activations(x, matrices), array_of(matrices), chosen, kind=_kind(matrices))


@_jit_with_twin(_XLA.convolve)
def _convolve(x: Array, weight: Array, pool: Array, rows: StateRows) -> tuple[Array, Array]:
    numbers = x if x.dtype.name in FLOATS else x.astype(jnp.float32)
    results = _like(numbers), _like(pool)
    run = jax.ffi.ffi_call(target("convolve"), results, input_output_aliases={2: 1})
    out, pool = run(numbers, weight, pool, *rows)
    return out.astype(x.dtype), pool


@_jit_with_twin(_XLA.delta_rule, "mode")
def _delta_rule(tokens: Tokens, pool: Array, rows: StateRows, *, mode: Mode) -> tuple[Array, Array]:
    results = _like(tokens.v), _like(pool)
    run = jax.ffi.ffi_call(target("delta_rule"), results, input_output_aliases={len(tokens): 1})
    out, pool = run(*tokens, pool, *rows, decode=mode == "decode")
    return out, pool


KERNELS = Kernels(
    prep=_prep,
    attention=_attention,
    best_pages=_best_pages,
    project=_project,
    project_grouped=_project_grouped,
    convolve=_convolve,
    delta_rule=_delta_rule,
)


def _pool_arrays(pools: Pools) -> list[Array | None]:
    """Returns K and V, or the codes and scales of one and then the other, padded to four."""
    arrays = jax.tree.leaves(pools)
    return [*arrays, *[None] * (4 - len(arrays))]


def _layer(rows: Rows) -> tuple[Array | None, np.int32]:
    return (rows.layer.index, np.int32(rows.layer.count)) if rows.layer else (None, np.int32(1))


def _can_multiply(x: Array, *matrices: Matrix) -> bool:
    return x.ndim == 2 and all(array_of(y).dtype.name in FLOATS for y in (x, *matrices))


def _activations(x: Array, *matrices: Matrix) -> Array:
    """Returns ``x`` in float32, unless the CPU can multiply it as it is, in pairs of bfloat16."""
    all_bfloat16 = all(array_of(y).dtype == jnp.bfloat16 for y in (x, *matrices))
    in_pairs = all_bfloat16 and x.shape[1] % 2 == 0 and multiplies_bfloat16()
    return x if in_pairs else x.astype(jnp.float32)


def _kind(matrix: Matrix) -> np.int32:
    """Returns GGUF's number for a block type, or 0 for plain numbers."""
    return np.int32(matrix.kind.number if isinstance(matrix, Quantised) else 0)


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return _Shape(x.shape, x.dtype)


def _or_empty(*operands: Array | None) -> list[Any]:
    """Turns None into an empty array, since a custom call has a fixed list of operands."""
    return [np.zeros(0, np.int32) if x is None else x for x in operands]
