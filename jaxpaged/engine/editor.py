"""Runs the cache's driver of edits for the engine, between steps and at a few compiled sizes."""

import functools
from collections.abc import Callable, Iterator

import jax

from jaxpaged.cache.compression import driver, observation
from jaxpaged.cache.compression.frozen import FrozenCompression, freeze_compression
from jaxpaged.cache.compression.observation import AttentionRecord, Observation
from jaxpaged.cache.compression.tokens import Reads
from jaxpaged.cache.config import check_compression
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import ByHead, Compression, KeysValues
from jaxpaged.device.memory import memory_advice
from jaxpaged.engine.compression_schedule import CompressionSchedule
from jaxpaged.engine.history import Edit, History, Unsaved
from jaxpaged.engine.job import Job, Row
from jaxpaged.engine.recorded_transform import RecordedTransform
from jaxpaged.engine.runner import programs
from jaxpaged.engine.runner.device_cache import DeviceCache
from jaxpaged.engine.runner.shapes import bucket
from jaxpaged.engine.scheduler import Scheduler
from jaxpaged.engine.sequence import Hidden, Sequence
from jaxpaged.engine.sizing import Sizes
from jaxpaged.errors import CheckpointError, OutOfPages

# Frees pages until its argument says that there are enough, and returns whether it got there.
MakeRoom = Callable[[Callable[[], bool]], bool]

_observe = jax.jit(observation.observe, static_argnums=6)


class Editor:
    """Records the queries that edits read, and applies each edit when it is asked for or due."""

    def __init__(
        self, cache: DeviceCache, scheduler: Scheduler, sizes: Sizes, schedule: CompressionSchedule
    ) -> None:
        self._cache, self._scheduler = cache, scheduler
        self._sizes, self._memory, self._schedule = sizes, sizes.memory, schedule
        self.weights_version = 0

    def compression(self, length: int, before: History, method: Compression) -> Edit:
        """Freezes a method, for the most pages that a replay can hold at that length."""
        memory = self._memory
        check_compression(method, memory.spec, memory.policies, memory.sparse)
        # Packed tokens may start anywhere in their first page.
        most = -(-(length - before.dropped) // memory.page_size) + bool(before.dropped)
        sizes = self._sizes.edit_sizes(GLOBAL)
        frozen = freeze_compression(method, memory.spec, memory.page_size, sizes, most)
        return Edit.compression(length, method, frozen)

    def follow_step(self, rows: list[Row], records: dict[int, AttentionRecord]) -> None:
        """Records the queries of a step that has just been launched, and notes what is now due."""
        first = 0
        for job, start, end in rows:
            sequence, reads = job.sequence, self._schedule.to_observe(job, start, end)
            operands = sequence, reads, records, first, end - start
            sequence.observation = self.observe(*operands) if reads else None
            sequence.compression_is_due = self._schedule.compresses_at(end)
            first += end - start

    def observe(
        self,
        sequence: Sequence,
        reads: Reads,
        records: dict[int, AttentionRecord],
        first: int,
        count: int,
    ) -> Observation:
        """Returns its observation with ``count`` more queries, from a step's ``first`` on."""
        kv, seen = self._cache.kv, sequence.observation
        if seen is None or not seen.reads.covers(reads):
            seen = observation.empty_observation(kv, reads)
        # One query at a time, the totals' bits do not depend on where the chunks end.
        singly = count == 1 or self._sizes.config.deterministic
        block = 1 if singly else len(next(iter(records.values())).queries)
        return _observe(kv, sequence.slot, seen, records, first, count, block)

    def apply_to_context(self, context: Sequence, edit: Edit) -> None:
        """Applies an edit, and adds it to the context's history. If it raises, nothing changes."""
        self._apply(context, edit, context.hidden, self._scheduler.make_room)
        context.history = context.history.then(edit)
        context.num_applied += 1
        if not self._schedule.period:
            context.observation = None

    def apply_due(self, job: Job, hidden: Hidden) -> None:
        """Applies what is due after the step that gave ``hidden``. It may preempt the job."""
        sequence, make_room = job.sequence, functools.partial(self._scheduler.make_room_for, job)
        while job.running and sequence.edit_is_due:
            edit = None if sequence.compression_is_due else sequence.next_edit
            due = edit or self._schedule.compression(sequence.num_computed)
            try:
                self._apply(sequence, due, hidden, make_room)
            except OutOfPages:
                if not self._scheduler.give_way(job):
                    raise
                return
            sequence.compression_is_due = False
            sequence.num_applied += edit is not None
        if not self._schedule.queries_needed(job, sequence.num_computed, sequence.num_applied):
            sequence.observation = None

    def warmup(self, free_slot: Callable[[], int]) -> Iterator[None]:
        """Runs the retention's compression, if it has one, on an empty slot at every size."""
        frozen, reads = self._schedule.frozen, self._schedule.reads
        for pages in frozen.programs if frozen else ():
            yield None
            kv, slot = self._cache.kv, free_slot()
            seen = observation.empty_observation(kv, reads) if reads else None
            self._cache.unshared_pages(slot)
            assert frozen is not None
            self._commit(driver.prepare(kv, slot, frozen, seen, {GLOBAL: pages}), slot)

    def _apply(
        self, sequence: Sequence, edit: Edit, hidden: Hidden | None, make_room: MakeRoom
    ) -> None:
        cache, slot = self._cache, sequence.slot
        assert slot is not None
        prepared = self._prepare(sequence, slot, edit)
        pages, keeps_too_many = jax.device_get((prepared.pages, prepared.keeps_too_many))
        if keeps_too_many:
            raise ValueError(
                f"{edit.method} kept more tokens in a head than its kept_limits allows"
            )

        def short() -> dict[str, int]:
            own = cache.unshared_pages(slot)
            lacking = {g: int(n) - own[g] - cache.free_pages(g) for g, n in pages.items()}
            return {group: count for group, count in lacking.items() if count > 0}

        if not make_room(lambda: not short()):
            needed = " and ".join(f"{n:,} more {group} pages" for group, n in short().items())
            raise OutOfPages(
                f"an edit of {sequence.num_computed:,} tokens needs {needed} to copy into, since "
                "others share those that it has: close some contexts, or raise kv_memory or "
                f"num_pages{memory_advice()}"
            )
        sequence.observation = self._commit(prepared, slot)
        sequence.edited_at, sequence.hidden_at_edit = sequence.num_computed, hidden

    def _prepare(self, sequence: Sequence, slot: int, edit: Edit) -> driver.Prepared:
        if isinstance(change := edit.change, Unsaved):
            raise CheckpointError(
                f"this context was restored from a save, which holds no function, and now has to "
                f"replay your own {'score' if change.is_compression else 'transform'} at "
                f"{sequence.num_computed:,} tokens: rewind it below that, or restore it again"
            )
        held, seen = self._cache.held_pages(slot), sequence.observation
        sizes = {group: bucket(self._sizes.edit_sizes(group), n) for group, n in held.items()}
        if isinstance(change, FrozenCompression):
            return driver.prepare(self._cache.with_origins(), slot, change, seen, sizes)
        replay = functools.partial(self._replay, change)
        return driver.prepare(self._cache.kv, slot, replay, seen, sizes)

    def _replay(
        self, transform: RecordedTransform, layer: int, keys: ByHead, values: ByHead
    ) -> KeysValues:
        group = self._memory.spec.layers[layer].group
        is_window = group != GLOBAL and self._memory.policies[group].interval is None
        return transform.apply(layer, keys, values, self.weights_version, is_window)

    def _commit(self, prepared: driver.Prepared, slot: int) -> Observation | None:
        kv, seen = prepared.apply(self._cache.kv, slot)
        self._cache.replace(kv, programs.count(kv.table))
        return seen
