"""Runs the driver for the pure functions: on many slots, traced or not, with failures as values."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpaged import validate
from jaxpaged.cache.compression import driver, observation
from jaxpaged.cache.compression.frozen import FrozenCompression, freeze_compression
from jaxpaged.cache.compression.observation import AttentionRecord, Observation
from jaxpaged.cache.compression.tokens import Reads
from jaxpaged.cache.compression.transform import check_transform
from jaxpaged.cache.config import check_compression
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import Compression, Transform
from jaxpaged.cache.ragged import indptr
from jaxpaged.cache.status import Status, check_slots, refuse
from jaxpaged.cache.storage import Storage
from jaxpaged.device.sharding import replicated
from pallas_kernels.ragged import NOWHERE

KV = TypeVar("KV", bound=Storage)


def with_compression(kv: KV, method: Compression) -> KV:
    """Returns an empty cache whose steps record what the method reads, and keep its interval."""
    frozen, mesh = _freeze(kv, method), kv.spec.mesh
    kv = kv.replace(compression=replicated(jax.tree.map(jnp.array, frozen), mesh))
    if not frozen.reads:
        return kv
    empty = jax.eval_shape(lambda kv: observation.empty_observation(kv, frozen.reads), kv)
    by_slot = jax.tree.map(lambda x: jnp.zeros((len(kv.table.lengths), *x.shape), x.dtype), empty)
    return kv.with_global_rows(observation=replicated(by_slot, mesh))


def compress(kv: KV, method: Compression, slots: Array) -> tuple[KV, Array]:
    frozen, seen = _freeze(kv, method), kv.global_group.rows.observation
    if not (seen.reads if seen else Reads()).covers(frozen.reads):
        raise ValueError(
            f"{method.score} reads queries or attention, which this cache has not kept: "
            "create it with this policy as its retention"
        )
    return _compress(kv, frozen, slots)


def transform(kv: KV, function: Transform, slots: Array) -> tuple[KV, Array]:
    check_transform(function)
    return _edit_slots(kv, function, slots)


def before_step(kv: Storage, slots: Array, counts: Array, status: Array) -> Array:
    """Refuses the rows that would pass the interval, or reach it with no pages to pack into."""
    if (method := kv.compression) is None or (period := method.period) is None:
        return status
    group, page_size = kv.global_group, kv.table.page_size
    before = kv.table.lengths.at[slots].get(mode="clip")
    status = refuse(status, counts > period - before % period, Status.BAD_BATCH)
    counts = counts * (status == Status.OK)
    rows, after = group.get(slots), before + counts
    fresh = -(-after // page_size) + -before // page_size
    copies = (counts > 0) & (group.tails(rows, before).others > 0)
    own = jax.vmap(group.unshared)(slots) + fresh + copies
    packed = -(-(method.most_kept + -after % page_size) // page_size)
    is_due = (counts > 0) & (after % period == 0) & (after > method.leaves_whole)
    short = is_due * jnp.maximum(jnp.minimum(packed, rows.size + fresh) - own, 0)
    spare = group.allocator.free - (fresh + copies).sum()
    return refuse(status, (short > 0) & (jnp.cumsum(short) > spare), Status.NO_PAGES)


def after_step(
    kv: KV, slots: Array, counts: Array, status: Array, step: dict[int, AttentionRecord], most: int
) -> tuple[KV, Array]:
    """Records the step's queries, of at ``most`` a row, and compresses the rows that are due."""
    if (method := kv.compression) is None:
        return kv, status
    done, firsts = (status == Status.OK) & (counts > 0), indptr(counts)

    def observe_one(kv: KV, row: Array) -> tuple[KV, Array]:
        slot, group = slots[row], kv.global_group
        seen = observation.observe(
            kv, slot, group.get(slot).observation, step, firsts[row], counts[row], most
        )
        if method.period is not None:  # The next compression needs every query that it has seen.
            kv = kv.with_global_rows(floor=group.rows.floor.at[slot].set(seen.end))
        return _with_observation(kv, slot, seen), status[row]

    if kv.global_group.rows.observation is not None:
        kv, _ = _for_each(observe_one, kv, jnp.arange(len(slots)), done, status)
    if method.period is not None:
        is_due = done & (kv.table.lengths.at[slots].get(mode="clip") % method.period == 0)
        kv, edited = _for_each(functools.partial(_edit_one, method), kv, slots, is_due, status)
        status = refuse(status, edited == Status.BAD_BATCH, Status.BAD_BATCH)  # It kept too many.
    return kv, status


def _freeze(kv: Storage, method: Compression) -> FrozenCompression:
    policies = {name: group.policy for name, group in kv.table.groups.items()}
    check_compression(method, kv.spec, policies, kv.sparse)
    return freeze_compression(method, kv.spec, kv.table.page_size, [kv.global_group.width])


def _edit_slots(kv: KV, change: FrozenCompression | Transform, slots: Array) -> tuple[KV, Array]:
    status, edit = check_slots(slots, len(kv.table.lengths)), functools.partial(_edit_one, change)
    if validate.is_traced((kv, status)):
        return _for_each(edit, kv, slots, status == Status.OK, status)
    # Outside a trace each sequence's length is known, so a transform can get exactly its tokens.
    kv = jax.tree.map(jnp.copy, kv)  # The driver donates it.
    for row, slot in enumerate(slots.tolist()):
        if status[row] == Status.OK and kv.table.lengths[slot]:
            held = {name: int(x.rows.size[slot]) for name, x in kv.table.groups.items()}
            kv, result = edit(kv, jnp.int32(slot), held)
            status = status.at[row].set(result)
    return kv, status


_compress = jax.jit(_edit_slots)


def _edit_one(
    change: FrozenCompression | Transform, kv: KV, slot: Array, held: dict[str, int] | None = None
) -> tuple[KV, Array]:
    """Edits one sequence, at the table's full width unless the pages that it holds are known."""
    groups, is_compression = kv.table.groups, isinstance(change, FrozenCompression)
    seen = kv.global_group.get(slot).observation if is_compression else None
    sizes = {name: x.width for name, x in groups.items()}
    sizes |= {name: min(2 ** n.bit_length(), sizes[name]) for name, n in (held or {}).items()}
    prepared = driver.prepare(kv, slot, change, seen, sizes)
    status = refuse(jnp.int32(Status.OK), prepared.keeps_too_many, Status.BAD_BATCH)
    if isinstance(change, FrozenCompression) and seen and change.reads:
        length, reads = kv.table.lengths[slot], change.reads
        first = 0 if reads.totals else jnp.maximum(length - reads.queries, 0)
        lost_queries = (seen.start > first) | (seen.end != length)  # As after a truncation.
        status = refuse(status, (prepared.pages[GLOBAL] > 0) & lost_queries, Status.NOT_RESIDENT)
    for name, pages in prepared.pages.items():
        status = refuse(status, pages > groups[name].room(slot), Status.NO_PAGES)
    slot = jnp.where(status == Status.OK, slot, NOWHERE)
    kv, seen = prepared.apply(kv, slot)
    return _with_observation(kv, slot, seen) if seen else kv, status


def _with_observation(kv: KV, slot: Array, seen: Observation) -> KV:
    old = kv.global_group.rows.observation
    by_slot = jax.tree.map(lambda x, new: x.at[slot].set(new, mode="drop"), old, seen)
    return kv.with_global_rows(observation=by_slot)


def _for_each(
    edit: Callable[[KV, Array], tuple[KV, Array]],
    kv: KV,
    items: Array,
    wanted: Array,
    status: Array,
) -> tuple[KV, Array]:
    """Edits the wanted rows in order. The others cost nothing, and keep their status."""

    def one(nth: Array, state: tuple[KV, Array]) -> tuple[KV, Array]:
        row = (jnp.cumsum(wanted) <= nth).sum()
        kv, code = edit(state[0], jnp.asarray(items)[row])
        return kv, state[1].at[row].set(code)

    return lax.fori_loop(0, wanted.sum(), one, (kv, status))
