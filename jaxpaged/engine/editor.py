"""Runs the cache's driver of edits for the engine, between steps and at a few compiled sizes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxpaged.cache.compression import driver, observation
from jaxpaged.cache.compression.frozen import FrozenCompression
from jaxpaged.cache.compression.observation import Observation
from jaxpaged.cache.compression.passing import AttentionRecord
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import ByHead, KeysValues
from jaxpaged.device.memory import memory_advice
from jaxpaged.engine.compression_schedule import CompressionSchedule
from jaxpaged.engine.history import Edit, Scoring, Unsaved
from jaxpaged.engine.job import Job, Row
from jaxpaged.engine.recorded_transform import RecordedTransform
from jaxpaged.engine.runner import programs
from jaxpaged.engine.runner.shapes import bucket
from jaxpaged.engine.scheduler import Scheduler
from jaxpaged.engine.scorer import MakeRoom, Scorer, SharedScore
from jaxpaged.engine.sequence import Hidden, Sequence
from jaxpaged.engine.sizing import Sizes
from jaxpaged.engine.snapshots import SnapshotManager
from jaxpaged.errors import CheckpointError, OutOfPages


class Editor:
    """Records what edits will read, and applies each edit when it is asked for or due."""

    def __init__(
        self,
        cache: SnapshotManager,
        scorer: Scorer,
        scheduler: Scheduler,
        sizes: Sizes,
        schedule: CompressionSchedule,
    ) -> None:
        self._cache, self._device, self._scorer = cache, cache.table, scorer
        self._scheduler, self._schedule = scheduler, schedule
        self._sizes, self._memory = sizes, sizes.memory
        self.weights_version = 0

    def follow_step(self, rows: list[Row], records: dict[int, AttentionRecord]) -> None:
        """Follows a step that has just been launched. Rows with guesses wait for their verdicts."""
        first = 0
        for row in rows:
            if not row.guesses:
                self.follow_row(row, records, first)
            first += row.size

    def follow_row(self, row: Row, records: dict[int, AttentionRecord], first: int) -> None:
        """Records a row's queries, which start at its step's ``first``, and notes what is due."""
        sequence, reads = row.job.sequence, self._schedule.to_observe(row)
        operands = sequence, reads, records, first, row.size
        sequence.observation = self._scorer.observe(*operands) if reads else None
        sequence.compression_is_due = self._schedule.compresses_at(row.end)

    def apply_to_context(
        self, context: Sequence, edits: list[Edit], shared: SharedScore | None
    ) -> None:
        """Applies edits, and adds them to the context's history. If it raises, none is made."""
        before, backup = context.history, Sequence(context.token_ids)
        # An unedited context can do without its backup, since its own pages would hold a replay.
        may_replay = len(edits) > 1 and not context.edited_at

        def make_room(enough: Callable[[], bool]) -> bool:
            if not self._scheduler.make_room(enough) and may_replay:
                self._cache.release(backup)
            return self._scheduler.make_room(enough)

        try:
            if len(edits) > 1:  # To go back to, if a later one fails.
                self._cache.allocate(backup, context, context.num_computed)
            for edit in edits:
                self._apply(context, edit, context.hidden, make_room, shared)
                shared = None  # It was the first edit's.
                context.history = context.history.then(self._with_outcome(edit, context))
                context.num_applied += 1
        except BaseException:
            if context.history is not before:
                context.history = before
                self._cache.move(backup, context)
            raise
        finally:
            self._cache.release(backup)
        if not self._schedule.period:
            context.observation = None

    def apply_due(self, job: Job, hidden: Hidden) -> None:
        """Applies what is due after the step that gave ``hidden``. It may preempt the job."""
        sequence, make_room = job.sequence, functools.partial(self._scheduler.make_room_for, job)
        if self._memory.method is not None:  # So that another question need not compute it again.
            self._cache.cache_copy(sequence, sequence.num_computed)
        try:
            if sequence.compression_is_due:
                for edit in self._schedule.periodic_edits(sequence):
                    self._apply(sequence, edit, hidden, make_room)
                sequence.compression_is_due = False
            while job.running and sequence.edit_is_due:
                self._apply(
                    sequence, sequence.history.edits[sequence.num_applied], hidden, make_room
                )
                sequence.num_applied += 1
        except OutOfPages:
            if not self._scheduler.give_way(job):
                raise
            return
        if not self._schedule.queries_needed(job, sequence.num_computed, sequence.num_applied):
            sequence.observation = None

    def warmup(self, free_slot: Callable[[], int]) -> Iterator[None]:
        """Runs the retention's compressions on an empty slot at every size, but for any probes."""
        reads = self._schedule.reads
        for frozen in self._schedule.frozen:
            for pages in frozen.select if frozen else ():
                yield None
                assert frozen is not None
                kv, slot = self._device.kv, free_slot()
                seen = observation.empty_observation(kv, reads) if reads else None
                self._device.unshared_pages(slot)
                self._device.spans(slot)
                scored = self._scorer.score_slot(slot, frozen.score, pages, seen)
                self._commit(driver.prepare_compression(kv, slot, frozen, scored), slot, seen)

    def _apply(
        self,
        sequence: Sequence,
        edit: Edit,
        hidden: Hidden | None,
        make_room: MakeRoom,
        shared: SharedScore | None = None,
    ) -> None:
        device, slot = self._device, sequence.slot
        assert slot is not None
        prepared = self._prepare(sequence, slot, edit, make_room, shared)
        pages, keeps_too_many = jax.device_get((prepared.pages, prepared.keeps_too_many))
        if keeps_too_many:
            raise ValueError(
                f"{edit.method} kept more tokens in a head than its kept_limits allows"
            )

        def short() -> dict[str, int]:
            own = device.unshared_pages(slot)
            lacking = {g: int(n) - own[g] - device.free_pages(g) for g, n in pages.items()}
            return {group: count for group, count in lacking.items() if count > 0}

        if not make_room(lambda: not short()):
            needed = " and ".join(f"{n:,} more {group} pages" for group, n in short().items())
            raise OutOfPages(
                f"an edit of {sequence.num_computed:,} tokens needs {needed} to copy into, since "
                "others share those that it has, or a chain of edits keeps them to go back to: "
                f"close some contexts, or raise kv_memory or num_pages{memory_advice()}"
            )
        sequence.observation = self._commit(prepared, slot, sequence.observation)
        sequence.edited_at, sequence.hidden_at_edit = sequence.num_computed, hidden
        self._cache.drop_snapshots(sequence)  # They hold the pages that it has just left.

    def _prepare(
        self,
        sequence: Sequence,
        slot: int,
        edit: Edit,
        make_room: MakeRoom,
        shared: SharedScore | None,
    ) -> driver.Prepared:
        if isinstance(change := edit.change, Unsaved):
            raise CheckpointError(
                f"this context was restored from a save, which holds no function, and now has to "
                f"replay your own {'score' if change.is_compression else 'transform'} at "
                f"{sequence.num_computed:,} tokens: rewind it below that, or restore it again"
            )
        if isinstance(change, FrozenCompression):
            self._device.with_origins()
            shared = shared or SharedScore()
            if shared.scored is None:
                how = Scoring(change.score, edit.probes)
                shared.scored = self._scorer.score(sequence, how, make_room)
            return driver.prepare_compression(self._device.kv, slot, change, shared.scored)
        spans = self._device.spans(slot)
        sizes = {group: bucket(self._sizes.edit_sizes(group), n) for group, n in spans.items()}
        replay = functools.partial(self._replay, change)
        return driver.prepare_transform(self._device.kv, slot, replay, sizes)

    def _with_outcome(self, edit: Edit, context: Sequence) -> Edit:
        """Adds what is known only once a compression has been made."""
        if not isinstance(change := edit.change, FrozenCompression):
            return edit
        page_size, held = self._memory.page_size, self._device.held_pages(context.slot)[GLOBAL]
        dropped = max((-(-edit.length // page_size) - held) * page_size, edit.dropped)
        past = context.history.past
        if not change.score.is_given or change.rerotate or (past and past.repeats_positions):
            return dataclasses.replace(edit, dropped=dropped)
        kept = self._device.held_tokens(context.slot, GLOBAL, edit.length)
        return dataclasses.replace(edit, dropped=dropped, kept_bits=np.packbits(kept, axis=2))

    def _replay(
        self, transform: RecordedTransform, layer: int, keys: ByHead, values: ByHead
    ) -> KeysValues:
        group = self._memory.spec.layers[layer].group
        is_window = group != GLOBAL and self._memory.policies[group].interval is None
        return transform.apply(layer, keys, values, self.weights_version, is_window)

    def _commit(
        self, prepared: driver.Prepared, slot: int, seen: Observation | None
    ) -> Observation | None:
        kv, seen = prepared.apply(self._device.kv, slot, seen)
        self._device.replace(kv, programs.count(kv.table))
        return seen
