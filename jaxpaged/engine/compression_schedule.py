"""When edits fall due along a sequence, and whose queries must be recorded on the way."""

from typing import NamedTuple

from jaxpaged.cache.compression.reads import MAX_QUERIES, Reads
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.limits import limits_of, period_of
from jaxpaged.cache.past.paged import PagedPast
from jaxpaged.cache.protocols import Compression
from jaxpaged.engine.edit_maker import EditMaker
from jaxpaged.engine.history import Edit, History, all_reads, rounded_up
from jaxpaged.engine.job import Job, Row
from jaxpaged.engine.request import Outcome
from jaxpaged.engine.sequence import Sequence
from jaxpaged.engine.sizing import Sizes

LAST_QUERIES = Reads(MAX_QUERIES)

_QUESTION_LENGTHS = 32, 128, 512  # How far before the end of a prompt its checkpoints stand.
SNAPSHOT_INTERVAL = 512  # The fewest tokens between those along a prompt. Each one ends a chunk.


class QueriesNeeded(NamedTuple):
    """What the edits to come will read of the queries from position ``first`` on."""

    reads: Reads
    first: int


class CompressionSchedule:
    """Follows from the engine's ``retention`` and ``sparse``. It never changes."""

    def __init__(self, sizes: Sizes, maker: EditMaker) -> None:
        self._memory = memory = sizes.memory
        self._maker, self.period = maker, memory.period
        self._steps = memory.method.steps if memory.method else ()
        tried = [
            maker.for_any_length(x) if isinstance(x, Compression) else None for x in self._steps
        ]
        self.reads = all_reads(rounded_up(x.score.context_reads) for x in tried if x)
        self.periodic_reads = all_reads(rounded_up(x.score.reads) for x in tried if x and x.period)
        # For each step. A transform, or a score with probes, is frozen for each sequence.
        self.frozen = [x if x and not x.score.probe_size else None for x in tried]
        # A context that has released its old window cannot run its last tokens again. So a prompt
        # longer than this keeps its last queries, in case the user compresses it.
        # A recurrent state is as a window of one token.
        windows = [*memory.spec.windows.values(), 1 if memory.spec.states else None]
        window = min(filter(None, windows), default=None)
        self.keeps_queries_past = window if memory.is_compressible and memory.releases else None
        loses_window = bool(self._steps and window and memory.releases)
        self._keeps_checkpoints = sizes.config.prefix_cache and (
            self.reads.from_start or loses_window
        )
        self._prefix_cache = sizes.config.prefix_cache
        self._snapshot_interval = max(sizes.chunk_size, SNAPSHOT_INTERVAL)

    @property
    def acts_after_prompt(self) -> bool:
        """Whether a method acts only once a prompt has been computed in full."""
        return self._memory.sparse is not None or not all(map(period_of, self._steps))

    def after_prompt(self, token_ids: list[int], past: PagedPast | None) -> History:
        """Returns what the engine's own methods do to a new prompt."""
        memory, length = self._memory, len(token_ids)
        history = History(sparse_from=length if memory.sparse else None, past=past)
        for step, frozen in zip(self._steps, self.frozen, strict=True):
            whole = limits_of(step, memory.spec, memory.page_size, length).leaves_whole
            if not period_of(step) and length + history.surplus > whole:
                history = history.then(edit := self._maker.edit(token_ids, history, step, frozen))
                self._maker.check_probes_fit(length, edit.probes)
        return history

    def periodic_edits(self, sequence: Sequence) -> list[Edit]:
        """Returns the retention's own edits of a sequence that has reached its interval."""
        token_ids = sequence.token_ids[: sequence.num_computed]
        return [
            self._maker.edit(token_ids, History(), step, frozen)
            for step, frozen in zip(self._steps, self.frozen, strict=True)
            if period_of(step)
        ]

    def checkpoints(self, job: Job) -> list[int]:
        """Returns the lengths at which the prefix cache is to get a copy of a job's prompt.

        A score that sums over every token can go on only from where its sums were kept, and a
        sliding layer from where its window was. Another question on the same document will branch
        off somewhere near the end.
        """
        sequence, page_size = job.sequence, self._memory.page_size
        is_prompt = job.index is None and job.replaces is None and not sequence.edited_at
        lengths, length = [job.cache_at], len(sequence.token_ids)
        # The whole prompt is cached anyway, and pages can go back a token from there.
        reach = 0 if self._memory.spec.states else 1
        turn = job.request.next_turn
        if is_prompt and turn and turn.start < length - reach and self._wants_snapshots(job):
            lengths.append(turn.start)
        if self._keeps_checkpoints and is_prompt:
            lengths += [(length - x) // page_size * page_size for x in _QUESTION_LENGTHS]
        return lengths

    def next_snapshot(self, job: Job, start: int) -> int:
        """Returns the next length inside a job's prompt at which its state is to be kept, or 0."""
        length = start + self._snapshot_interval - start % self._snapshot_interval
        is_wanted = self._memory.spec.states and self._wants_snapshots(job)
        # Not in a reply, whose next step may have been launched before this one is recorded.
        return length if is_wanted and length < len(job.request.token_ids) else 0

    def _wants_snapshots(self, job: Job) -> bool:
        """Returns whether anything could go on from a part of a job: a prompt, or a rewind."""
        is_cached = self._prefix_cache and job.sequence.is_cacheable
        return is_cached or (bool(self._memory.spec.states) and job.leaves_context)

    def compresses_at(self, length: int) -> bool:
        """Returns whether the retention's interval falls due at that length."""
        return bool(self.period) and self._next_compression(length - 1) == length

    def is_compressed(self, context: Sequence) -> bool:
        drops = any(isinstance(step, Compression) for step in self._memory.periodic_steps)
        by_retention = drops and self._next_compression(0) <= len(context.token_ids)
        past, edits = context.history.past, context.history.edits
        return (
            by_retention or bool(past and past.is_by_head) or any(x.is_compression for x in edits)
        )

    def next_eviction(self, group: str, length: int) -> int | None:
        """Returns the next length at which a lossy method acts on a group, if there is one."""
        if interval := self._memory.policies[group].interval:
            return (length // interval + 1) * interval
        return self._next_compression(length) if self.period and group == GLOBAL else None

    def chunk_limits(self, job: Job) -> list[int]:
        """Returns the lengths that a job's next chunk must not pass."""
        sequence = job.sequence
        start, edit = sequence.num_computed, sequence.next_edit
        limits = [start + each - start % each for each in self._memory.intervals]
        limits += [
            edit.length if edit else 0,
            sequence.history.sparse_from or 0,
            *self.checkpoints(job),
            self.next_snapshot(job, start),
        ]
        return [limit for limit in limits if limit > start]

    def queries_needed(self, job: Job, length: int, num_applied: int) -> QueriesNeeded | None:
        """Returns what is still needed of a job that has that length and that many edits."""
        sequence = job.sequence
        wanted = [(edit.reads, edit.length) for edit in sequence.history.edits[num_applied:]]
        wanted.append((job.request.observes, len(sequence.token_ids)))
        if self.period:
            wanted.append((self.periodic_reads, self._next_compression(length)))
        each = [QueriesNeeded(reads, reads.first_query(at)) for reads, at in wanted if reads]
        if not each:
            return None
        return QueriesNeeded(all_reads(x.reads for x in each), min(x.first for x in each))

    def to_observe(self, row: Row) -> Reads:
        """Returns what to record of a row's queries."""
        job, end = row.job, row.end
        needed = self.queries_needed(job, row.start, job.sequence.num_applied)
        if needed and end > needed.first:
            return needed.reads
        length, least = job.length, self.keeps_queries_past
        opens_context = job.request.outcome is Outcome.OPEN and not job.request.samples
        if opens_context and least and length > least and end > LAST_QUERIES.first_query(length):
            return LAST_QUERIES
        return Reads()

    def _next_compression(self, length: int) -> int:
        assert self.period
        return (max(length, self._memory.limits.leaves_whole) // self.period + 1) * self.period
