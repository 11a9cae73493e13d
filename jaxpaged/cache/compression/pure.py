"""Runs the driver for the pure functions: on many slots, traced or not, with failures as values."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpaged import validate
from jaxpaged.cache.compression import driver, observation
from jaxpaged.cache.compression.frozen import FrozenCompression, freeze_compression
from jaxpaged.cache.compression.frozen_score import freeze_score
from jaxpaged.cache.compression.given import check_serves_any_sequence, given_in
from jaxpaged.cache.compression.model_inputs import Projections, projections_of
from jaxpaged.cache.compression.observation import Observation
from jaxpaged.cache.compression.passing import AttentionRecord, NewTokens
from jaxpaged.cache.compression.scoring import score_tokens
from jaxpaged.cache.compression.transform import check_transform
from jaxpaged.cache.config import check_method
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import Compression, Method, Rewrite, Step, TransformFunction
from jaxpaged.cache.ragged import indptr
from jaxpaged.cache.reading import spans
from jaxpaged.cache.status import Status, check_slots, refuse
from jaxpaged.cache.storage import Storage
from jaxpaged.device.sharding import replicated
from pallas_kernels.ragged import NOWHERE

KV = TypeVar("KV", bound=Storage)


def with_compression(kv: KV, method: Method) -> KV:
    """Returns an empty cache whose steps record what the method reads, and keep its interval."""
    if not isinstance(method, Compression):
        raise TypeError(
            f"a PagedKV's retention takes one method that chooses tokens, not a "
            f"{type(method).__name__}: pass that to kv.compress, or to an LLM"
        )
    check_serves_any_sequence(method.score)
    frozen, mesh = _freeze(kv, method), kv.spec.mesh
    kv = kv.replace(compression=replicated(jax.tree.map(jnp.array, frozen), mesh))
    if not (reads := frozen.score.reads):
        return kv
    empty = jax.eval_shape(lambda kv: observation.empty_observation(kv, reads), kv)
    by_slot = jax.tree.map(lambda x: jnp.zeros((len(kv.table.lengths), *x.shape), x.dtype), empty)
    return kv.with_global_rows(observation=replicated(by_slot, mesh))


def compress(kv: KV, method: Method, model: Any, slots: Array) -> tuple[KV, Array]:
    """Makes the method's edits in turn. A slot whose edit fails is left out of the later ones."""
    policies = {name: group.policy for name, group in kv.table.groups.items()}
    check_method(method, kv.spec, policies, kv.sparse)
    changes = [_checked_change(kv, step, model, slots) for step in method.steps]
    status = check_slots(slots, len(kv.table.lengths))
    for change in changes:
        if not isinstance(change, FrozenCompression):
            kv, status = _transform_slots(kv, change, slots, status)
        elif "output_projection" in change.score.names:
            kv, status = _compress_slots(kv, change, projections_of(model), slots, status)
        else:
            kv, status = _compress_slots(kv, change, None, slots, status)
    return kv, status


def transform(kv: KV, function: TransformFunction, slots: Array) -> tuple[KV, Array]:
    check_transform(function)
    return _transform_slots(kv, function, slots, check_slots(slots, len(kv.table.lengths)))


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
    packed = -(-(method.limits.room + -after % page_size) // page_size)
    is_due = (counts > 0) & (after % period == 0) & (after > method.limits.leaves_whole)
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
        new = NewTokens(slot=slot, step=step, first=firsts[row], count=counts[row], at_once=most)
        seen = observation.observe(
            kv, group.get(slot).observation, method.score.reads.recorders, new
        )
        if method.period is not None:  # The next compression needs every query that it has seen.
            kv = kv.with_global_rows(floor=group.rows.floor.at[slot].set(seen.end))
        return _with_observation(kv, slot, seen), status[row]

    if kv.global_group.rows.observation is not None:
        kv, _ = _for_each(observe_one, kv, jnp.arange(len(slots)), done, status)
    if method.period is not None:
        is_due = done & (kv.table.lengths.at[slots].get(mode="clip") % method.period == 0)
        projections = jax.tree_util.Partial(dict, {i: x.output_projection for i, x in step.items()})
        edit = functools.partial(_compress_one, method, projections)
        kv, edited = _for_each(edit, kv, slots, is_due, status)
        status = refuse(status, edited == Status.BAD_BATCH, Status.BAD_BATCH)  # It kept too many.
    return kv, status


def _freeze(kv: Storage, method: Compression) -> FrozenCompression:
    if getattr(method.score, "probes", None):
        raise ValueError(
            f"{method.score} runs probes through the model, which takes an LLM: use ctx.compress, "
            "or pass here the array that ctx.scores gives"
        )
    score = freeze_score(method.score, kv.spec, kv.table.page_size, [kv.global_group.width])
    if score.recorder:  # By its program alone, so that steps do not compile for new arrays.
        key = score.recorder.programs[1].program.digest
        score = score.replace(recorder=dataclasses.replace(score.recorder, key=key))
    return freeze_compression(method, score, kv.spec, kv.table.page_size)


def _checked_change(
    kv: Storage, step: Step, model: Any, slots: Array
) -> FrozenCompression | TransformFunction:
    """Returns what a step does. Raises ``ValueError`` if its score lacks something here."""
    if not isinstance(step, Compression):
        return cast(Rewrite, step).function
    if given := given_in(step.score):
        is_known = not validate.is_traced((kv.table.lengths, slots))
        held = dict(enumerate(kv.table.lengths.tolist())) if is_known else {}
        for length in [held.get(slot) for slot in slots.tolist()] if is_known else [None]:
            given.check(kv.spec, length)
    frozen, seen = _freeze(kv, step), kv.global_group.rows.observation
    if frozen.score.reads and not (
        seen and seen.covers(frozen.score.reads) and _records_alike(kv, frozen)
    ):
        raise ValueError(
            f"{step.score} reads queries, attention, notes or tallies, which this cache has not "
            "kept: create it with this policy as its retention"
        )
    if "output_projection" in frozen.score.names and model is None:
        raise ValueError(f"{step.score} reads the output projection: pass kv.compress the model=")
    return frozen


def _records_alike(kv: Storage, method: FrozenCompression) -> bool:
    """Returns whether the retention's ``note`` and ``tally`` have the arrays of this method's."""
    pair = method.score.recorder, kv.compression and kv.compression.score.recorder
    if pair[0] is None or validate.is_traced(pair):
        return True
    return len({x.programs[1].digest() for x in pair if x}) == 1


@jax.jit
def _compress_slots(
    kv: KV, method: FrozenCompression, projections: Projections | None, slots: Array, status: Array
) -> tuple[KV, Array]:
    edit = functools.partial(_compress_one, method, projections)
    return _for_each(edit, kv, slots, status == Status.OK, status)


def _compress_one(
    method: FrozenCompression, projections: Projections | None, kv: KV, slot: Array
) -> tuple[KV, Array]:
    seen, reads = kv.global_group.get(slot).observation, method.score.reads
    scored = score_tokens(kv, slot, method.score, kv.global_group.width, seen, projections)
    prepared = driver.prepare_compression(kv, slot, method, scored)
    status = refuse(jnp.int32(Status.OK), prepared.keeps_too_many, Status.BAD_BATCH)
    if reads:
        length = kv.table.lengths[slot]
        first = 0 if reads.from_start else jnp.maximum(length - reads.queries, 0)
        lost_queries = (seen.start > first) | (seen.end != length)  # As after a truncation.
        status = refuse(status, (prepared.pages[GLOBAL] > 0) & lost_queries, Status.NOT_RESIDENT)
    return _apply(kv, slot, prepared, seen, status)


def _transform_slots(
    kv: KV, function: TransformFunction, slots: Array, status: Array
) -> tuple[KV, Array]:
    widths = {name: group.width for name, group in kv.table.attention_groups.items()}

    def edit(kv: KV, slot: Array, sizes: dict[str, int] = widths) -> tuple[KV, Array]:
        prepared = driver.prepare_transform(kv, slot, function, sizes)
        return _apply(kv, slot, prepared, None, jnp.int32(Status.OK))

    if validate.is_traced((kv, status)):
        return _for_each(edit, kv, slots, status == Status.OK, status)
    # Outside a trace each sequence's length is known, so a transform can get exactly its tokens.
    kv = jax.tree.map(jnp.copy, kv)  # The driver donates it.
    for row, slot in enumerate(slots.tolist()):
        if status[row] == Status.OK and kv.table.lengths[slot]:
            held = spans(kv, slot)
            sizes = {name: min(2 ** int(held[name]).bit_length(), x) for name, x in widths.items()}
            kv, result = edit(kv, jnp.int32(slot), sizes)
            status = status.at[row].set(result)
    return kv, status


def _apply(
    kv: KV, slot: Array, prepared: driver.Prepared, seen: Observation | None, status: Array
) -> tuple[KV, Array]:
    """Applies an edit if ``status`` allows it, and there is room."""
    for name, pages in prepared.pages.items():
        status = refuse(status, pages > kv.table.groups[name].room(slot), Status.NO_PAGES)
    slot = jnp.where(status == Status.OK, slot, NOWHERE)
    kv, seen = prepared.apply(kv, slot, seen)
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
