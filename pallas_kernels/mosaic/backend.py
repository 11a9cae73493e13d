"""The kernels behind the calls that every backend has."""

import functools
import itertools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import xla
from pallas_kernels.formats.blocks import Matrix
from pallas_kernels.mosaic import matmul, prepare, work
from pallas_kernels.mosaic.decode import decode
from pallas_kernels.mosaic.prefill import prefill
from pallas_kernels.operands import Mode, Norms, RopeTable, Rows
from pallas_kernels.target import Target, find_target


class MosaicBackend(NamedTuple):
    target: Target

    @classmethod
    def named(cls, backend: str) -> Self:
        target = find_target(backend)
        assert target is not None, "the guards refuse a machine with no GPU"
        return cls(target)

    def prep(
        self,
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
        return prepare.prep(self.target, q, k, v, k_pool, v_pool, rows, rope, *norms, rope_offset)

    def project(self, x: Array, matrices: tuple[Matrix, ...], on_cpu: bool) -> tuple[Array, ...]:
        taken = [matmul.takes(self.target, x, matrix) for matrix in matrices]
        if not any(taken):
            return xla.project(x, matrices, on_cpu)
        ours = iter(matmul.project(self.target, x, tuple(itertools.compress(matrices, taken))))
        return tuple(
            next(ours) if is_taken else xla.project(x, (matrix,), on_cpu)[0]
            for matrix, is_taken in zip(matrices, taken, strict=True)
        )

    def prefix_splits(self, q: Array) -> int:
        """Enough parts of a shared prefix for prefill's tiles to fill the card twice."""
        return min(max(2 * self.target.cores * 64 // (q.shape[0] * q.shape[1]), 2), len(q), 16)

    @functools.partial(jax.jit, static_argnames=("self", "scale", "window", "mode"))
    def attention(
        self,
        q: Array,
        k_pool: Array,
        v_pool: Array,
        rows: Rows,
        vacant: Array | None = None,
        *,
        scale: float,
        window: int | None,
        mode: Mode,
    ) -> tuple[Array, Array, Array]:
        plan = work.plan(rows, len(q), k_pool, window, mode)
        operands = self.target, q, k_pool, v_pool, rows.page_indices, vacant, plan
        if mode == "decode" or (mode == "mixed" and len(q) == 1):
            return *decode(*operands, plan.size == 1, scale), plan.refused
        if mode in ("invariant", "prefix") or len(plan.size) == 1:
            return *prefill(*operands, plan.size > 0, scale), plan.refused
        short, long = (
            decode(*operands, plan.size == 1, scale),
            prefill(*operands, plan.size > 1, scale),
        )
        decoded = (plan.size == 1)[plan.row, None]
        out = jnp.where(decoded[..., None], short[0], long[0])
        return out, jnp.where(decoded, short[1], long[1]), plan.refused
