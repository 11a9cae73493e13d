"""The Mosaic kernels behind the calls that every backend has."""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.composed.cascade import cascade
from pallas_kernels.composed.mixed import attend_mixed
from pallas_kernels.formats.blocks import Matrix
from pallas_kernels.mosaic import layers, matmul, prepare, work
from pallas_kernels.mosaic.decode import decode
from pallas_kernels.mosaic.prefill import prefill
from pallas_kernels.mosaic.segments import Edits
from pallas_kernels.mosaic.stream import Paged
from pallas_kernels.operands import Attended, Kernels, Mode, Packed, Pools, Rows, Shared
from pallas_kernels.target import Target


def kernels(target: Target | None, xla: Kernels) -> Kernels:
    """Returns XLA's calls, with a kernel for ``target`` in place of each that has one."""
    assert target is not None, "the guards refuse a machine with no GPU"

    def project(x: Array, matrices: tuple[Matrix, ...]) -> tuple[Array, ...]:
        taken = [matmul.takes(target, x, matrix) for matrix in matrices]
        if not any(taken):
            return xla.project(x, matrices)
        ours = iter(matmul.project(target, x, tuple(itertools.compress(matrices, taken))))
        return tuple(
            next(ours) if is_taken else xla.project(x, (matrix,))[0]
            for matrix, is_taken in zip(matrices, taken, strict=True)
        )

    def attention(q: Array, pools: Pools, *operands: Any, **options: Any) -> Attended:
        return attend_mixed(lambda q: _attention(target, q, pools, *operands, **options), q, pools)

    return xla._replace(
        prep=partial(prepare.prep, target),
        attention=attention,
        best_pages=partial(xla.best_pages, on_gpu=True),
        project=project,
    )


@partial(jax.jit, static_argnames=("target", "scale", "window", "mode"))
def _attention(
    target: Target,
    q: Array,
    pools: Pools,
    bias: Array | None,
    rows: Rows,
    vacant: Array | None,
    packed: Packed | None,
    shared: Shared | None,
    scale: float,
    window: int | None,
    mode: Mode,
) -> Attended:
    if shared is not None:
        common = {"pools": pools, "bias": bias, "vacant": vacant, "shared": None, "window": None}
        attend = partial(_attention, target, scale=scale, **common)
        # Enough parts of a shared prefix for prefill's tiles to fill the card twice.
        splits = min(max(2 * target.cores * 64 // (q.shape[0] * q.shape[1]), 2), len(q), 16)
        return cascade(attend, q, rows, packed, shared, pools[0].shape[2], splits)
    plan = work.plan(rows, len(q), pools[0], window, mode)
    refused = plan.refused
    if packed is not None:
        refused |= work.unsound_runs(rows, packed, pools[0], plan)
    kv = Paged(*pools, rows.page_indices, layers.as_operand(rows.layer), bias)
    operands = target, q, kv, Edits(vacant, packed), plan
    if mode == "decode" or (mode == "mixed" and len(q) == 1):
        return *decode(*operands, plan.size == 1, scale), refused
    if mode in ("invariant", "prefix") or len(plan.size) == 1:
        return *prefill(*operands, plan.size > 0, scale), refused
    short = decode(*operands, plan.size == 1, scale)
    long = prefill(*operands, plan.size > 1, scale)
    decoded = (plan.size == 1)[plan.row, None]
    out = jnp.where(decoded[..., None], short[0], long[0])
    return out, jnp.where(decoded, short[1], long[1]), refused
