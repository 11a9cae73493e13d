"""One step on a paged cache: append, plan, the layers, release."""

from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

import pallas_kernels
from jaxpaged.cache.attending import Attending
from jaxpaged.cache.backend import kernel_dtype
from jaxpaged.cache.compression import pure
from jaxpaged.cache.compression.observation import Attended
from jaxpaged.cache.paged import PagedKV
from jaxpaged.cache.ragged import indptr, locate, repeat_last
from jaxpaged.cache.retention.pages import Pool, Probe
from jaxpaged.cache.spec import GLOBAL, KVSpec
from jaxpaged.cache.status import Status, refuse
from jaxpaged.cache.table.group import Growth
from jaxpaged.cache.table.page_table import Append
from jaxpaged.device.sharding import AXIS, along, replicated, split
from jaxpaged.methods.quest import Quest
from pallas_kernels import Norms, RopeTable, Rows, Shared
from pallas_kernels.composed import sparse
from pallas_kernels.composed.cascade import find_shared
from pallas_kernels.operands import MOSAIC, Mode
from pallas_kernels.ragged import NOWHERE


class StepKind(NamedTuple):
    """What the caller knows of a step before it runs. Each promise leaves work out of it."""

    mode: Mode
    preallocated: bool = False  # The pages suffice, and `detach` has made the copies.
    apart: bool = False  # No rows share enough pages to read them together.
    observed: bool = False  # Not a promise but a wish: for the global layers' queries.


class _ByHead(NamedTuple):
    """A layer's operands that a mesh splits."""

    projections: tuple[Array, Array | None, Array | None]
    pool: Pool
    vacant: Array | None
    bounds: sparse.Bounds | None


class _Common(NamedTuple):
    """Those that every device has whole."""

    rows: Rows
    shared: Shared | None
    rope: RopeTable | None
    rope_offset: Array | None
    q_norm: Array | None
    k_norm: Array | None
    sparse_rows: Any
    filled_pages: Any


class PagedStep(Attending):
    kv: PagedKV
    append: Append
    plans: dict[str, Rows]  # Built once a group, and shared by its layers.
    shared: dict[str, Shared]  # Where forks decode together, their common pages are read once.
    probes: dict[str, dict[int, Probe]]  # For the groups with a lossy policy.
    layers: dict[int, Attended]  # Of the global layers that have pools.
    sparse_rows: Array | None  # Under Quest, those that are past their prompts.
    refused: Array  # By a kernel.
    mode: Mode = struct.field(pytree_node=False)

    @classmethod
    def begin(
        cls,
        kv: PagedKV,
        slots: Array,
        counts: Array,
        status: Array,
        tokens: int,
        kind: StepKind,
        sparse_rows: Array | None = None,
    ) -> Self:
        status = pure.before_step(kv, slots, counts, status)
        table, append = kv.table.reserve(slots, counts, status, tokens, kind.preallocated)
        row, nth, live = locate(append.counts, tokens)
        positions = jnp.where(live, (append.lengths - append.counts)[row] + nth, 0)
        may_share = kind.mode == "decode" and len(slots) > 1 and not kind.apart
        plans, shared = {}, {}
        for name, group in table.groups.items():
            rows = append.growth[name].after
            plans[name] = group.plan(rows, append.lengths, indptr(append.counts), row, positions)
            if may_share and group.window is None:
                shared[name] = find_shared(
                    rows.pages, jnp.where(append.counts > 0, rows.size - 1, 0)
                )
        kv = (kv if kind.preallocated else _copy_tails(kv, append.growth)).replace(table=table)
        probes: dict = {n: {} for n, g in table.groups.items() if g.policy.interval is not None}
        layers: dict[int, Attended] = {}
        state = append, plans, shared, probes, layers, sparse_rows, jnp.zeros(len(slots), bool)
        return cls(positions, kv.spec, frozenset(), kv, *state, kind.mode)

    @property
    def counts(self) -> Array:
        return self.append.counts

    def _attend(
        self, layer: int, q: Array, k: Array | None, v: Array | None, scale: float, norms: Norms
    ) -> tuple[Array, Self]:
        kv, spec = self.kv, self.spec.layers[layer]
        owner, copies = kv.spec.owner(layer), kv.spec.copies(layer)
        rows, packing = self.plans[spec.group], self.append.growth[spec.group].after.packing
        rope = kv.ropes[kv.spec.ropes.index(spec.rope)] if spec.rope in kv.spec.ropes else None
        dtype = kernel_dtype(kv.dtype) if kv.backend in MOSAIC else q.dtype
        vacant = packing and packing.vacant[:, kv.spec.pool_index(layer), : spec.kv_heads]
        if copies > 1:
            k, v, vacant = jax.tree.map(lambda x: x.repeat(copies, axis=1), (k, v, vacant))
        vacant = replicated(vacant, kv.spec.mesh)  # Or XLA would split the table's copy by head.
        reads_all = kv.quest is None or layer not in kv.quest.layers(kv.spec)

        def kernels(by_head: _ByHead, common: _Common) -> tuple[Any, Array]:
            rows, bounds = common.rows, by_head.bounds
            q, k, v = jax.tree.map(lambda x: x.astype(dtype), by_head.projections)
            q, keys, values, unwritten = pallas_kernels.prep(
                q, k, v, *by_head.pool, rows,
                rope=common.rope, rope_offset=common.rope_offset,
                norms=norms._replace(q=common.q_norm, k=common.k_norm), backend=kv.backend,
            )  # fmt: skip
            if bounds is not None and k is not None:
                bounds = sparse.update_bounds(bounds, keys, common.filled_pages)
            options: Any = {"scale": scale, "mode": self.mode, "backend": kv.backend}
            if reads_all:
                out, log_sums, unread = pallas_kernels.attention(
                    q, keys, values, rows,
                    window=spec.window, shared=common.shared, vacant=by_head.vacant, **options,
                )  # fmt: skip
            else:
                log_sums, (out, unread) = None, sparse.sparse_attention(
                    q, keys, values, cast(sparse.Bounds, bounds), rows, common.sparse_rows,
                    pages=cast(Quest, kv.quest).pages,
                    choosers=_whole_groups(q, kv.spec, layer), **options,
                )  # fmt: skip
            if kv.backend == "native":
                out = repeat_last(out, rows.q_indptr[-1])
            return (out, q, log_sums, Pool(keys, values), bounds), unwritten | unread

        layout = along(1), along(None)
        by_head = _ByHead((q, k, v), kv.pools[owner], vacant, kv.bounds.get(owner))
        common = _Common(
            rows,
            self.shared.get(spec.group),
            rope,
            packing.rope_offset if packing and rope else None,
            norms.q,
            norms.k,
            self.sparse_rows,
            self._filled_pages() if owner in kv.bounds else None,
        )
        results, refused = split(kernels, kv.spec.mesh, layout, layout)(by_head, common)
        out, q, log_sums, pool, bounds = results

        kv = kv.replace(pools=kv.pools | {owner: pool})
        if bounds is not None:
            kv = kv.replace(bounds=kv.bounds | {owner: bounds})
        probes, layers = dict(self.probes), dict(self.layers)
        if spec.group in probes:
            newest = q[rows.q_indptr[1:] - 1].astype(jnp.float32) * scale
            probes[spec.group] = probes[spec.group] | {layer: Probe(pool, newest, copies)}
        if spec.group == GLOBAL and layer == owner:
            layers[layer] = Attended(q, log_sums, scale)
        return out, self.replace(
            kv=kv, probes=probes, layers=layers, refused=self.refused | refused
        )

    def _filled_pages(self) -> Array:
        """The global pages whose last slots this step writes, padded with ``NOWHERE``."""
        append, page_size = self.append, self.kv.table.page_size
        first = (append.lengths - append.counts) // page_size
        most = min(len(self.positions), len(self.positions) // page_size + len(first))
        row, nth, live = locate(append.lengths // page_size - first, most)
        pages = append.growth[GLOBAL].after.pages.at[row, first[row] + nth].get(mode="clip")
        return jnp.where(live, pages, NOWHERE)

    def finish(self, overflowed: Array | bool = False) -> tuple[PagedKV, Array]:
        """Rows that ``overflowed`` give back what they took, as do those that a kernel refused."""
        status = refuse(self.append.status, self.refused, Status.BAD_BATCH)
        status = refuse(status, overflowed, Status.NOT_FINITE)
        table = self.kv.table.commit(self.append, self.refused | overflowed, self.probes)
        kv, most = self.kv.replace(table=table), 1 if self.mode == "decode" else len(self.positions)
        kv = pure.after_step(kv, self.append.slots, self.counts, status, self.layers, most)
        return kv, status


def _whole_groups(q: Array, spec: KVSpec, layer: int) -> Array:
    """Every query of this device's KV heads. Where it holds copies, others have some of them."""
    if (copies := spec.copies(layer)) == 1:
        return q
    held, heads = spec.pool_heads(layer), spec.layers[layer].kv_heads
    groups = lax.all_gather(q, AXIS, axis=1, tiled=True).reshape(len(q), heads, -1, q.shape[2])
    own = (lax.axis_index(AXIS) * held + jnp.arange(held)) // copies
    return groups[:, own].reshape(len(q), -1, q.shape[2])


def detach(kv: PagedKV, slots: Array, active: Array) -> PagedKV:
    """Makes now the copies that these rows' next append would make."""
    table, growth = kv.table.detach(slots, active)
    return _copy_tails(kv, growth).replace(table=table)


def _copy_tails(kv: PagedKV, growth: dict[str, Growth]) -> PagedKV:
    for name, grown in growth.items():
        pools = {i: kv.pools[i] for i in kv.spec.owners(name)}
        pools, places = _copy_on_write((pools, kv.places if name == GLOBAL else None), grown)
        kv = kv.replace(pools=kv.pools | pools, places=places or kv.places)
    return kv


def _copy_on_write(pools: Any, growth: Growth) -> Any:
    """Copies the shared last pages. A loop, since most steps have none to copy."""
    copying = growth.copy_from != NOWHERE

    def copy(nth: Array, pools: Any) -> Any:
        row = (jnp.cumsum(copying) <= nth).sum()
        # Unless the reads are kept apart from the writes, XLA copies each pool whole.
        pages = lax.optimization_barrier(jax.tree.map(lambda x: x[growth.copy_from[row]], pools))
        return jax.tree.map(
            lambda pool, page: lax.dynamic_update_index_in_dim(pool, page, growth.copy_to[row], 0),
            pools,
            pages,
        )

    return lax.fori_loop(0, copying.sum(), copy, pools)
