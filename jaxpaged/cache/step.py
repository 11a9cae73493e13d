"""One step on a paged cache: reserve pages, plan, run the layers, and commit."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxpaged.cache import sparse
from jaxpaged.cache.attending import Attending, Options, ScoreInputs
from jaxpaged.cache.compression import pure
from jaxpaged.cache.compression.passing import AttentionRecord
from jaxpaged.cache.derivatives import without_derivative, without_gradient
from jaxpaged.cache.groups import GLOBAL, RECURRENT
from jaxpaged.cache.packing import Runs, runs_in
from jaxpaged.cache.paged import PagedKV
from jaxpaged.cache.pools.arrays import copy_pages, zero_pages
from jaxpaged.cache.protocols import Pool
from jaxpaged.cache.ragged import indptr, locate, repeat_last
from jaxpaged.cache.recurrences import Inputs, Recurrence
from jaxpaged.cache.retention.pages import LayerView
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.status import Status, refuse
from jaxpaged.cache.table.group import Reservation
from jaxpaged.cache.table.page_table import Append
from jaxpaged.cache.table.states import plan_states
from jaxpaged.device.sharding import AXIS, along, replicated, split
from pallas_kernels import Norms, Packed, RopeTable, Rows, Shared, StateRows
from pallas_kernels.composed.cascade import find_shared
from pallas_kernels.operands import MOSAIC, Mode
from pallas_kernels.ragged import NOWHERE


class StepKind(NamedTuple):
    """What the caller knows of a step before it runs. Each kind is a program of its own."""

    mode: Mode
    preallocated: bool = False  # The pages suffice, and `copy_on_write` has made the copies.
    no_shared_prefix: bool = False  # No rows share enough pages to read them together.
    observed: bool = False  # The step also returns the global layers' queries,
    observes_hidden: bool = False  # and their inputs.


class _ByHead(NamedTuple):
    """The operands of a layer that a mesh splits by head."""

    projections: tuple[Array, Array | None, Array | None]
    pool: Pool
    bias: Array | None
    vacant: Array | None
    packed: Packed | None
    summaries: Any


class _Replicated(NamedTuple):
    """The operands of a layer that every device has whole."""

    rows: Rows
    shared: Shared | None
    rope: RopeTable | None
    rope_offset: Array | None
    q_norm: Array | None
    k_norm: Array | None
    sparse_rows: Array | None
    filled_pages: Array | None


class PagedStep(Attending):
    """A paged cache between ``begin`` and ``finish``, which is what a model gets as ``kv``."""

    kv: PagedKV
    append: Append
    plans: dict[str, Rows]  # Built once for each group, and shared by its layers.
    state_rows: StateRows | None  # The same, for the recurrent layers.
    shared: Shared | None  # Where forks decode together, their common global pages are read once.
    runs: dict[int, Runs]  # By global bank, if the cache may be compressed.
    rope_offset: Array | None  # Of each row's global layers, in the same case.
    newest_queries: dict[int, Array]  # Of each row, in the layers that have a lossy policy.
    sinks: dict[int, Array]  # Of the layers that have them.
    records: dict[int, AttentionRecord]  # Of the global layers that have pools.
    sparse_rows: Array | None  # The rows that are past their prompts, if the cache reads sparsely.
    refused: Array  # The rows that a kernel has refused.
    mode: Mode = struct.field(pytree_node=False)
    observes_hidden: bool = struct.field(pytree_node=False)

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
        """Reserves pages for the rows that ``status`` allows, and plans what the kernels read."""
        status = pure.before_step(kv, slots, counts, status)
        table, append = kv.table.reserve(slots, counts, status, tokens, kind.preallocated)
        row, nth, live = locate(append.counts, tokens)
        positions = jnp.where(live, (append.lengths - append.counts)[row] + nth, 0)
        may_share = kind.mode == "decode" and len(slots) > 1 and not kind.no_shared_prefix
        plans, shared = {}, None
        for name, group in table.attention_groups.items():
            rows = append.reserved[name].rows
            plans[name] = group.plan(rows, append.lengths, indptr(append.counts), row, positions)
            if may_share and name == GLOBAL:
                shared = find_shared(rows.pages, jnp.where(append.counts > 0, rows.size - 1, 0))
        of_tokens = {name: append.reserved[name] for name in plans}
        kv = _without_stale_biases(kv, of_tokens)
        kv = kv if kind.preallocated else _copy_tails(kv, of_tokens)
        before, of_states = append.lengths - append.counts, append.reserved.get(RECURRENT)
        packing = append.reserved[GLOBAL].rows.packing if GLOBAL in append.reserved else None
        return cls(
            positions=positions,
            spec=kv.spec,
            attended=frozenset(),
            kv=kv.replace(table=table),
            append=append,
            plans=plans,
            state_rows=of_states and plan_states(of_states, before, indptr(append.counts)),
            shared=shared,
            runs={x.key: runs_in(x, packing.packed, packing.vacant) for x in kv.spec.banks(GLOBAL)}
            if packing
            else {},
            rope_offset=packing and packing.rope_offset + plans[GLOBAL].kv_lens - append.lengths,
            newest_queries={},
            sinks={},
            records={},
            sparse_rows=sparse_rows,
            refused=jnp.zeros(len(slots), bool),
            mode=kind.mode,
            observes_hidden=kind.observes_hidden,
        )

    @property
    def counts(self) -> Array:
        """The tokens that each row appends, which is 0 for a refused one."""
        return self.append.counts

    def finish(
        self, overflowed: Array | bool = False, tentative: Array | None = None
    ) -> tuple[PagedKV, Array]:
        """Commits the step. Rows that ``overflowed`` or were refused give back what they took."""
        status = refuse(self.append.status, self.refused, Status.BAD_BATCH)
        status = refuse(status, overflowed, Status.NOT_FINITE)
        failed = self.refused | overflowed
        table = self.kv.table.commit(self.append, failed, self._views(), tentative)
        kv, most = self.kv.replace(table=table), 1 if self.mode == "decode" else len(self.positions)
        return pure.after_step(kv, self.append.slots, self.counts, status, self.records, most)

    def _attend(
        self, layer: int, q: Array, k: Array | None, v: Array | None, options: Options
    ) -> tuple[Array, Self]:
        kv, spec, (scale, norms, sinks) = self.kv, self.spec.layers[layer], options
        owner, bank = kv.spec.owner(layer), kv.spec.bank(layer)
        rows, packing = self.plans[spec.group], self.append.reserved[spec.group].rows.packing
        rope = kv.ropes[kv.spec.ropes.index(spec.rope)] if spec.rope in kv.spec.ropes else None
        # Replicated, or XLA would split the table's copy by head.
        runs = packing and replicated(self.runs[bank.key].of_layer(bank.nth(owner)), kv.spec.mesh)
        if bank.copies > 1:
            k, v = jax.tree.map(lambda x: x.repeat(bank.copies, axis=1), (k, v))
        by_head = _ByHead(
            projections=(q, k, v),
            pool=kv.pools[bank.key],
            bias=kv.biases.get(bank.key),
            vacant=runs.vacant if runs else None,
            packed=Packed(runs.first, runs.length) if runs else None,
            summaries=kv.summaries.get(owner),
        )
        common = _Replicated(
            rows=rows._replace(layer=bank.kernel_layer(owner)),
            shared=self.shared if spec.group == GLOBAL else None,
            rope=rope,
            rope_offset=self.rope_offset if packing and rope else None,
            q_norm=norms.q,
            k_norm=norms.k,
            sparse_rows=self.sparse_rows,
            filled_pages=self._filled_pages() if owner in kv.summaries else None,
        )

        def kernels(by_head: _ByHead, common: _Replicated) -> tuple[Any, Array]:
            return self._run_kernels(layer, scale, norms, by_head, common)

        if kv.backend in MOSAIC:
            by_head, common = without_derivative((by_head, common))
        layout = along(1), along(None)
        results, refused = split(kernels, kv.spec.mesh, layout, layout)(by_head, common)
        out, q, log_sums, pool, summaries = results
        if len(bank.layers) > 1:  # Or XLA copies it for a layer that does not depend on this one.
            out, pool = lax.optimization_barrier((out, pool))

        if sinks is not None:  # They take their share of the softmax, and have no value to add.
            out = (out * jax.nn.sigmoid(log_sums - sinks)[..., None]).astype(out.dtype)
            log_sums = jnp.logaddexp(log_sums, sinks)
        if kv.backend == "native":
            out = repeat_last(out, rows.q_indptr[-1])
        kv = kv.replace(pools=kv.pools | {bank.key: pool})
        if summaries is not None:
            kv = kv.replace(summaries=kv.summaries | {owner: summaries})
        newest, records = dict(self.newest_queries), dict(self.records)
        if kv.table.groups[spec.group].policy.interval is not None:
            newest[layer] = q[rows.q_indptr[1:] - 1].astype(jnp.float32) * scale
        if spec.group == GLOBAL and layer == owner:
            records[layer] = AttentionRecord(queries=q, log_sums=log_sums, scale=scale, sinks=sinks)
        return without_gradient(out), self.replace(
            kv=kv,
            newest_queries=newest,
            sinks=self.sinks if sinks is None else self.sinks | {layer: sinks},
            records=records,
            refused=self.refused | refused,
        )

    def _advance(self, layer: int, name: str, rule: Recurrence, inputs: Inputs) -> tuple[Any, Self]:
        kv, whole = self.kv, along(None)

        def kernel(rule: Recurrence, inputs: Inputs, pool: Array, rows: StateRows) -> Any:
            out, pool = rule.on_pool(inputs, pool, rows, self.mode, kv.backend)
            if kv.backend == "native":
                out = jax.tree.map(lambda x: repeat_last(x, rows.q_indptr[-1]), out)
            return out, pool

        on_every_device = split(kernel, kv.spec.mesh, whole, whole)
        out, pool = on_every_device(rule, inputs, kv.states[layer][name], self.state_rows)
        states = kv.states | {layer: kv.states[layer] | {name: pool}}
        return jax.tree.map(without_gradient, out), self.replace(kv=kv.replace(states=states))

    def _take_score_inputs(self, layer: int, inputs: ScoreInputs) -> Self:
        if layer not in self.records:
            return self
        needed = self.kv.compression.score.model_inputs if self.kv.compression else ()
        wanted: dict[str, Any] = {
            name: inputs.get(name, layer, self.spec) for name in sorted(needed)
        }
        if self.observes_hidden:  # An engine has checked that it is there, if a score reads it.
            wanted["hidden"] = inputs.hidden
        return self.replace(records=self.records | {layer: self.records[layer].replace(**wanted)})

    def _views(self) -> dict[str, dict[int, LayerView]]:
        """Returns what lossy policies may read, by group, once every layer has written."""
        views: dict[str, dict[int, LayerView]] = {}
        for layer, queries in self.newest_queries.items():
            bank = self.spec.bank(layer)
            views.setdefault(self.spec.layers[layer].group, {})[layer] = LayerView(
                pool=self.kv.pools[bank.key],
                queries=queries,
                bias=self.kv.biases.get(bank.key),
                sinks=self.sinks.get(layer),
                pool_format=self.kv.pool_format,
                copies=bank.copies,
                layer=bank.kernel_layer(self.spec.owner(layer)),
            )
        return views

    def _run_kernels(
        self, layer: int, scale: float, norms: Norms, by_head: _ByHead, common: _Replicated
    ) -> tuple[Any, Array]:
        """Runs prep and attention on one device's heads. It reads no array of ``self``."""
        kv, rows, summaries = self.kv, common.rows, by_head.summaries
        q, k, v = by_head.projections
        if kv.backend in MOSAIC:
            q, k, v = jax.tree.map(lambda x: x.astype(kv.pool_format.pallas_dtype), (q, k, v))
        else:
            k, v = jax.tree.map(lambda x: x.astype(q.dtype), (k, v))
        q, pool, unwritten = kv.pool_format.prep(
            q, k, v, by_head.pool, rows,
            rope=common.rope, rope_offset=common.rope_offset,
            norms=norms._replace(q=common.q_norm, k=common.k_norm), backend=kv.backend,
        )  # fmt: skip
        method = kv.sparse
        options = {"scale": scale, "mode": self.mode, "backend": kv.backend, "bias": by_head.bias}
        if summaries is not None and k is not None:
            summaries = sparse.update_summaries(
                method, kv.pool_format, summaries, pool, rows.layer, common.filled_pages
            )
        if method is not None and layer in method.layers(kv.spec):
            choosers = _all_queries_of_own_heads(q, kv.spec, layer)
            out, log_sums, unattended = sparse.attend(
                method, kv.pool_format, q, choosers, pool, summaries, rows, common.sparse_rows,
                **options,
            )  # fmt: skip
        else:
            out, log_sums, unattended = kv.pool_format.attention(
                q, pool, rows,
                window=kv.spec.layers[layer].group_spec.window, shared=common.shared,
                vacant=by_head.vacant, packed=by_head.packed, **options,  # type: ignore[arg-type]
            )  # fmt: skip
        return (out, q, log_sums, pool, summaries), unwritten | unattended

    def _filled_pages(self) -> Array:
        """Returns the global pages that this step fills to their end, padded with ``NOWHERE``."""
        append, page_size = self.append, self.kv.table.page_size
        first = (append.lengths - append.counts) // page_size
        most = min(len(self.positions), len(self.positions) // page_size + len(first))
        row, nth, live = locate(append.lengths // page_size - first, most)
        pages = append.reserved[GLOBAL].rows.pages.at[row, first[row] + nth].get(mode="clip")
        return jnp.where(live, pages, NOWHERE)


def _all_queries_of_own_heads(q: Array, spec: KVSpec, layer: int) -> Array:
    """Gathers every query of this device's KV heads, since other devices may hold some of them."""
    if (bank := spec.bank(layer)).copies == 1:
        return q
    held, heads = bank.device_heads, bank.kv_heads
    groups = lax.all_gather(q, AXIS, axis=1, tiled=True).reshape(len(q), heads, -1, q.shape[2])
    own = (lax.axis_index(AXIS) * held + jnp.arange(held)) // bank.copies
    return groups[:, own].reshape(len(q), -1, q.shape[2])


def copy_on_write(kv: PagedKV, slots: Array, active: Array) -> PagedKV:
    """Copies now the shared, partly filled last pages that these rows' next append would copy."""
    table, reserved = kv.table.unshare_tails(slots, active)
    return _copy_tails(kv, reserved).replace(table=table)


def _without_stale_biases(kv: PagedKV, reserved: dict[str, Reservation]) -> PagedKV:
    """Gives new pages a bias of 0, since prep writes only keys and values."""
    biases = dict(kv.biases)
    for name, own in reserved.items() if biases else ():
        num_pages = kv.table.groups[name].num_pages
        for bank in kv.spec.banks(name):
            biases[bank.key] = zero_pages(biases[bank.key], num_pages, own.taken)
    return kv.replace(biases=biases)


def _copy_tails(kv: PagedKV, reserved: dict[str, Reservation]) -> PagedKV:
    for name, own in reserved.items():
        num_pages = kv.table.groups[name].num_pages
        kv = kv.with_contents(copy_pages(kv.contents(name), num_pages, own.copy_from, own.copy_to))
    return kv
