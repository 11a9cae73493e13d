"""One step on a paged cache: append, plan, the layers, release."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

import pallas_kernels
from jaxpaged.cache.attending import Attending
from jaxpaged.cache.backend import kernel_dtype
from jaxpaged.cache.group import Growth
from jaxpaged.cache.paged import PagedKV
from jaxpaged.cache.pages import Pool, Probe
from jaxpaged.cache.ragged import indptr, locate
from jaxpaged.cache.table import Append
from jaxpaged.sharding import along, split
from pallas_kernels import Norms, Rows, Shared
from pallas_kernels.cascade import find_shared
from pallas_kernels.operands import Mode
from pallas_kernels.ragged import NOWHERE


class PagedStep(Attending):
    kv: PagedKV
    append: Append
    plans: dict[str, Rows]  # Built once a group, and shared by its layers.
    shared: dict[str, Shared]  # Where forks decode together, their common pages are read once.
    probes: dict[str, dict[int, Probe]]  # For the groups with a lossy policy.
    refused: Array  # By a kernel.
    mode: Mode = struct.field(pytree_node=False)

    @classmethod
    def begin(
        cls, kv: PagedKV, slots: Array, counts: Array, status: Array, tokens: int, mode: Mode
    ) -> Self:
        table, append = kv.table.reserve(slots, counts, status, tokens)
        row, nth, live = locate(append.counts, tokens)
        positions = jnp.where(live, (append.lengths - append.counts)[row] + nth, 0)
        pools: dict[int, Pool] = {}
        plans, shared = {}, {}
        for name, group in table.groups.items():
            growth = append.growth[name]
            pools |= _copy_on_write({i: kv.pools[i] for i in kv.spec.owners(name)}, growth)
            plans[name] = group.plan(
                growth.after, append.lengths, indptr(append.counts), row, positions
            )
            if mode == "decode" and group.window is None and len(slots) > 1:
                full = jnp.where(append.counts > 0, growth.after.size - 1, 0)
                shared[name] = find_shared(growth.after.pages, full)
        kv = kv.replace(table=table, pools=pools)
        probes: dict = {n: {} for n, g in table.groups.items() if g.policy.interval is not None}
        refused = jnp.zeros(len(slots), bool)
        return cls(
            positions, kv.spec, frozenset(), kv, append, plans, shared, probes, refused, mode
        )

    @property
    def counts(self) -> Array:
        return self.append.counts

    def _attend(
        self, layer: int, q: Array, k: Array | None, v: Array | None, scale: float, norms: Norms
    ) -> tuple[Array, Self]:
        kv, spec = self.kv, self.spec.layers[layer]
        owner = layer if spec.donor is None else spec.donor
        rows, copies = self.plans[spec.group], kv.spec.copies(layer)
        rope = kv.ropes[kv.spec.ropes.index(spec.rope)] if spec.rope in kv.spec.ropes else None
        dtype = q.dtype if kv.backend == "xla" else kernel_dtype(kv.dtype)
        if copies > 1:
            k, v = jax.tree.map(lambda x: x.repeat(copies, axis=1), (k, v))

        def kernels(by_head: Any, common: Any) -> tuple[tuple[Array, Array, Pool], Array]:
            (qkv, pool), (rows, rope, shared, q_norm, k_norm) = by_head, common
            q, k, v = jax.tree.map(lambda x: x.astype(dtype), qkv)
            q, keys, values, unwritten = pallas_kernels.prep(
                q, k, v, pool.keys, pool.values, rows,
                rope=rope, norms=norms._replace(q=q_norm, k=k_norm), backend=kv.backend,
            )  # fmt: skip
            out, _, unread = pallas_kernels.attention(
                q, keys, values, rows,
                scale=scale, window=spec.window, mode=self.mode, shared=shared, backend=kv.backend,
            )  # fmt: skip
            return (out, q, Pool(keys, values)), unwritten | unread

        layout = along(1), along(None)
        (out, q, pool), refused = split(kernels, kv.spec.mesh, layout, layout)(
            ((q, k, v), kv.pools[owner]),
            (rows, rope, self.shared.get(spec.group), norms.q, norms.k),
        )
        kv = kv.replace(pools=kv.pools | {owner: pool})
        probes = dict(self.probes)
        if spec.group in probes:
            newest = q[rows.q_indptr[1:] - 1].astype(jnp.float32) * scale
            probes[spec.group] = probes[spec.group] | {layer: Probe(pool, newest, copies)}
        return out, self.replace(kv=kv, probes=probes, refused=self.refused | refused)

    def finish(self) -> tuple[PagedKV, Array]:
        table, status = self.kv.table.commit(self.append, self.refused, self.probes)
        return self.kv.replace(table=table), status


def _copy_on_write(pools: dict[int, Pool], growth: Growth) -> dict[int, Pool]:
    """Copies the shared last pages. A loop, since most steps have none to copy."""
    copying = growth.copy_from != NOWHERE

    def copy(nth: Array, pools: dict[int, Pool]) -> dict[int, Pool]:
        row = (jnp.cumsum(copying) <= nth).sum()
        # Unless the reads are kept apart from the writes, XLA copies each pool whole.
        pages = lax.optimization_barrier(jax.tree.map(lambda x: x[growth.copy_from[row]], pools))
        return jax.tree.map(
            lambda pool, page: lax.dynamic_update_index_in_dim(pool, page, growth.copy_to[row], 0),
            pools,
            pages,
        )

    return lax.fori_loop(0, copying.sum(), copy, pools)
