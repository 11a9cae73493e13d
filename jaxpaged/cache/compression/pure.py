"""Edits as pure functions: at the table's full width, for traced slots, with failures as values."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpaged.cache.compression import compaction, observation, transform
from jaxpaged.cache.compression.observation import Attended, Observation
from jaxpaged.cache.compression.selection import select
from jaxpaged.cache.compression.tokens import Reads
from jaxpaged.cache.ragged import indptr
from jaxpaged.cache.reading import list_group, read
from jaxpaged.cache.retention.frozen import name_of
from jaxpaged.cache.spec import GLOBAL
from jaxpaged.cache.status import Status, check_slots, refuse
from jaxpaged.cache.storage import Storage
from jaxpaged.device.sharding import replicated
from jaxpaged.methods.top_tokens import Rule, Serving, TopTokens
from pallas_kernels.ragged import NOWHERE

KV = TypeVar("KV", bound=Storage)


def check_compressible(kv: Storage, policy: TopTokens) -> None:
    """Refuses a policy that cannot work on this cache."""
    if not isinstance(policy, TopTokens):
        raise TypeError(f"compress takes a TopTokens, not {type(policy).__name__}")
    policy.most_kept(kv.spec)  # Which refuses a model that has no global layer.
    if (retention := kv.global_group.policy).interval is not None:
        raise ValueError(
            f"the global layers drop whole pages under {name_of(retention)}, so their tokens "
            "cannot be compressed too: leave out that retention"
        )
    if kv.quest is not None:
        raise ValueError("Quest reads whole pages and evicts nothing: compress without sparse=")


def rule_for(kv: Storage, policy: TopTokens) -> Rule:
    check_compressible(kv, policy)
    return policy.rule(kv.spec, [kv.global_group.width * kv.table.page_size])


def serving(kv: KV, policy: TopTokens) -> KV:
    """An empty cache whose steps note what the policy's score reads, and keep its interval."""
    rule, group = rule_for(kv, policy), kv.global_group
    on_device = replicated(jax.tree.map(jnp.array, rule), kv.spec.mesh)
    bounds = int(rule.budgets.min()), policy.most_kept(kv.spec)
    kv = kv.replace(top_tokens=Serving(on_device, policy.period, *bounds))
    if not (reads := rule.reads):
        return kv
    empty = jax.eval_shape(lambda kv: observation.empty_observation(kv, reads), kv)
    by_slot = jax.tree.map(lambda x: jnp.zeros((len(kv.table.lengths), *x.shape), x.dtype), empty)
    held = group.held._replace(observation=replicated(by_slot, kv.spec.mesh))
    return kv.with_global_group(group.replace(held=held))


def compress(kv: KV, policy: TopTokens, slots: Array) -> tuple[KV, Array]:
    rule, seen = rule_for(kv, policy), kv.global_group.held.observation
    if not (seen.reads if seen else Reads()).covers(rule.reads):
        raise ValueError(
            f"{policy.score} reads queries or attention, which this cache has not kept: "
            "create it with this policy as its retention"
        )
    return _compress(kv, rule, slots)


@jax.jit
def _compress(kv: KV, rule: Rule, slots: Array) -> tuple[KV, Array]:
    status = check_slots(slots, len(kv.table.lengths))
    return _for_each(functools.partial(_compress_one, rule), kv, slots, status == Status.OK, status)


def transform_slots(kv: KV, function: transform.Transform, slots: Array) -> tuple[KV, Array]:
    transform.check_transform(function)

    def transform_one(kv: KV, slot: Array) -> tuple[KV, Array]:
        groups = kv.table.groups
        listings = {name: list_group(kv, name, slot, x.width) for name, x in groups.items()}

        def new(layer: int) -> Any:
            old = read(kv, listings[kv.spec.layers[layer].group], layer, by_head=True)
            return transform.call_transform(function, layer, old.keys, old.values)

        fits = jnp.array([x.room(slot) >= x.held.size[slot] for x in groups.values()]).all()
        kv = transform.rewrite(kv, jnp.where(fits, slot, NOWHERE), listings, new)
        return kv, jnp.where(fits, Status.OK, Status.NO_PAGES)

    status = check_slots(slots, len(kv.table.lengths))
    return _for_each(transform_one, kv, slots, status == Status.OK, status)


def before_step(kv: Storage, slots: Array, counts: Array, status: Array) -> Array:
    """Refuses the rows that would pass the interval, or reach it with no pages to pack into."""
    if kv.top_tokens is None or (period := kv.top_tokens.period) is None:
        return status
    group, page_size = kv.global_group, kv.table.page_size
    before = kv.table.lengths.at[slots].get(mode="clip")
    status = refuse(status, counts > period - before % period, Status.BAD_BATCH)
    counts = counts * (status == Status.OK)
    rows, fresh = group.get(slots), -(-(before + counts) // page_size) + -before // page_size
    copies = (counts > 0) & (group.tails(rows, before).others > 0)
    own = jax.vmap(group.unshared)(slots) + fresh + copies
    unfilled = -(before + counts) % page_size
    packed = -(-(kv.top_tokens.most_kept + unfilled) // page_size)
    least = kv.top_tokens.least_budget
    is_due = (counts > 0) & ((before + counts) % period == 0) & (before + counts > least)
    short = is_due * jnp.maximum(jnp.minimum(packed, rows.size + fresh) - own, 0)
    spare = group.allocator.free - (fresh + copies).sum()
    return refuse(status, (short > 0) & (jnp.cumsum(short) > spare), Status.NO_PAGES)


def after_step(
    kv: KV, slots: Array, counts: Array, status: Array, step: dict[int, Attended], most: int
) -> KV:
    """Notes the step's queries, of at ``most`` a row, and compresses the rows that are due."""
    if (policy := kv.top_tokens) is None:
        return kv
    done, firsts = (status == Status.OK) & (counts > 0), indptr(counts)

    def observe_one(kv: KV, row: Array) -> tuple[KV, Array]:
        slot, group = slots[row], kv.global_group
        seen = observation.observe(
            kv, slot, group.get(slot).observation, step, firsts[row], counts[row], most
        )
        if policy.period is not None:  # The next compression needs every query that it has seen.
            floor = group.held.floor.at[slot].set(seen.end)
            kv = kv.with_global_group(group.replace(held=group.held._replace(floor=floor)))
        return _with_observation(kv, slot, seen), status[row]

    if kv.global_group.held.observation is not None:
        kv, _ = _for_each(observe_one, kv, jnp.arange(len(slots)), done, status)
    if policy.period is not None:
        is_due = done & (kv.table.lengths.at[slots].get(mode="clip") % policy.period == 0)
        kv, _ = _for_each(functools.partial(_compress_one, policy.rule), kv, slots, is_due, status)
    return kv


def _compress_one(rule: Rule, kv: KV, slot: Array) -> tuple[KV, Array]:
    group, lengths = kv.global_group, kv.table.lengths
    listing, seen = list_group(kv, GLOBAL, slot, group.width), group.get(slot).observation
    kept = select(kv, slot, listing, seen, rule)
    layout = compaction.lay_out(listing, kept, lengths, slot, group.page_size, kv.spec)
    status = jnp.int32(Status.OK)
    if rule.reads:  # A truncation takes away the queries that were noted.
        first = 0 if rule.reads.totals else jnp.maximum(lengths[slot] - rule.reads.queries, 0)
        is_unknown = (layout.pages > 0) & ~seen.reaches(first, lengths[slot])
        status = refuse(status, is_unknown, Status.NOT_RESIDENT)
    status = refuse(status, layout.pages > group.room(slot), Status.NO_PAGES)
    layout = layout._replace(pages=layout.pages * (status == Status.OK))
    kv, seen = compaction.compact(kv, slot, layout, seen, rule.rerotate, group.width)
    return _with_observation(kv, slot, seen), status


def _with_observation(kv: KV, slot: Array, seen: Observation | None) -> KV:
    group = kv.global_group
    by_slot = jax.tree.map(lambda x, new: x.at[slot].set(new), group.held.observation, seen)
    return kv.with_global_group(group.replace(held=group.held._replace(observation=by_slot)))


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
