"""Carries out the edits of sequences: those that a user asks for, and those that fall due."""

from collections.abc import Callable

from jaxpaged.cache.compression.replay import RecordedTransform
from jaxpaged.cache.compression.tokens import Reads
from jaxpaged.cache.compression.transform import Transform, check_transform
from jaxpaged.device.memory import memory_advice
from jaxpaged.engine.cache_manager import CacheManager
from jaxpaged.engine.compression_schedule import LAST_QUERIES, CompressionSchedule
from jaxpaged.engine.history import Edit, History
from jaxpaged.engine.job import Job, Row
from jaxpaged.engine.runner.editor import Editor
from jaxpaged.engine.runner.programs import Outputs
from jaxpaged.engine.scheduler import Scheduler
from jaxpaged.engine.sequence import Hidden, Sequence
from jaxpaged.errors import OutOfPages
from jaxpaged.methods.top_tokens import TopTokens

# Frees pages until its argument says that there are enough, and says whether it got there.
MakeRoom = Callable[[Callable[[], bool]], bool]


class Edits:
    def __init__(
        self,
        editor: Editor,
        schedule: CompressionSchedule,
        cache: CacheManager,
        scheduler: Scheduler,
    ) -> None:
        self._editor, self._schedule = editor, schedule
        self._cache, self._scheduler = cache, scheduler

    def compression(self, context: Sequence, policy: TopTokens) -> Edit:
        self._editor.check(policy)
        return self.compression_at(len(context.token_ids), context.history, policy)

    def compression_at(self, length: int, before: History, policy: TopTokens) -> Edit:
        """For a history that is being restored. It touches no state, so it needs no lock."""
        return self._editor.compression(length, before, policy)

    def transformation(self, context: Sequence, function: Transform) -> Edit:
        check_transform(function)
        return Edit(len(context.token_ids), RecordedTransform(function))

    def to_observe_first(self, context: Sequence, edit: Edit) -> Reads:
        """What a request must note by running tokens again, before this edit can be applied."""
        first = edit.reads.first_query(edit.length)
        if not edit.reads or context.has_observed(edit.reads, first, edit.length):
            return Reads()
        return edit.reads | LAST_QUERIES  # Which cost little, and may serve its forks.

    def apply_to_context(self, context: Sequence, edit: Edit, make_room: MakeRoom) -> None:
        """If it raises, the context is as it was."""
        self._apply(context, edit, context.hidden, make_room)
        context.history = context.history.then(edit)
        context.num_applied += 1
        if not self._schedule.period:
            context.observation = None
        self._cache.offer(context)

    def follow_step(self, rows: list[Row], outputs: Outputs) -> None:
        """For a step that has just been launched."""
        first = 0
        for job, start, end in rows:
            sequence, reads = job.sequence, self._schedule.to_observe(job, start, end)
            operands = sequence, reads, outputs.layers, first, end - start
            sequence.observation = self._editor.observe(*operands) if reads else None
            sequence.compression_is_due = self._schedule.compresses_at(end)
            first += end - start

    def apply_due(self, job: Job, hidden: Hidden) -> None:
        """After the step that gave ``hidden``. A job that finds no room may be preempted."""
        sequence = job.sequence

        def make_room(enough: Callable[[], bool]) -> bool:
            return self._scheduler.make_room_for(job, enough)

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
        if not self._schedule.watch(job, sequence.num_computed, sequence.num_applied):
            sequence.observation = None

    def _apply(
        self, sequence: Sequence, edit: Edit, hidden: Hidden | None, make_room: MakeRoom
    ) -> None:
        prepared = self._editor.prepare(sequence, edit)
        table, slot = self._cache.table, sequence.slot
        assert slot is not None

        def short() -> dict[str, int]:
            own = table.unshared_pages(slot)
            lacking = {g: n - own[g] - table.free_pages(g) for g, n in prepared.pages.items()}
            return {group: pages for group, pages in lacking.items() if pages > 0}

        if not make_room(lambda: not short()):
            pages = " and ".join(f"{n:,} more {group} pages" for group, n in short().items())
            raise OutOfPages(
                f"an edit of {sequence.num_computed:,} tokens needs {pages} to copy into, since "
                "others share those that it has: close some contexts, or raise kv_memory or "
                f"num_pages{memory_advice()}"
            )
        sequence.observation = prepared.apply()
        sequence.edited_at, sequence.hidden_at_edit = sequence.num_computed, hidden
