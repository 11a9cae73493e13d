"""The kernels behind the calls that every backend has."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.mosaic import prepare, work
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
    ) -> tuple[Array, Array, Array, Array]:
        return prepare.prep(self.target, q, k, v, k_pool, v_pool, rows, rope, *norms)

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
        *,
        scale: float,
        window: int | None,
        mode: Mode,
    ) -> tuple[Array, Array, Array]:
        plan = work.plan(rows, len(q), k_pool, window, mode)
        if mode == "decode" or (mode == "mixed" and len(q) == 1):
            passes = [(decode, plan.size == 1)]
        elif mode in ("invariant", "prefix") or len(plan.size) == 1:
            passes = [(prefill, plan.size > 0)]
        else:
            passes = [(decode, plan.size == 1), (prefill, plan.size > 1)]

        out, lse = jnp.zeros_like(q), jnp.full(q.shape[:2], -jnp.inf, jnp.float32)
        for kernel, chosen in passes:
            result = kernel(self.target, q, k_pool, v_pool, rows.page_indices, plan, chosen, scale)
            taken = (plan.live & chosen[plan.row])[:, None]
            out, lse = jnp.where(taken[..., None], result[0], out), jnp.where(taken, result[1], lse)
        return out, lse, plan.refused
