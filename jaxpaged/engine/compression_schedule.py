"""When edits fall due along a sequence, and whose queries must be recorded on the way."""

from typing import NamedTuple

from jaxpaged.cache.compression.frozen import FrozenCompression, freeze_compression
from jaxpaged.cache.compression.tokens import MAX_QUERIES, Reads
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.engine.history import Edit, History, rounded_up
from jaxpaged.engine.job import Job
from jaxpaged.engine.request import Outcome
from jaxpaged.engine.sequence import Sequence
from jaxpaged.engine.sizing import Sizes

LAST_QUERIES = Reads(MAX_QUERIES)


class QueriesNeeded(NamedTuple):
    """What the edits to come will read of the queries from position ``first`` on."""

    reads: Reads
    first: int


class CompressionSchedule:
    """Follows from the engine's ``retention`` and ``sparse``. It never changes."""

    def __init__(self, sizes: Sizes) -> None:
        self._memory = memory = sizes.memory
        self.period = memory.period
        self.frozen: FrozenCompression | None = None  # The `retention`, if that compresses.
        self.reads = Reads()
        if memory.compression is not None:
            self.frozen = freeze_compression(
                memory.compression, memory.spec, memory.page_size, sizes.edit_sizes(GLOBAL)
            )
            self.reads = rounded_up(self.frozen.reads)
        # A context that has released its old window cannot run its last tokens again. So a prompt
        # longer than this keeps its last queries, in case the user compresses it.
        window = min(filter(None, memory.spec.windows.values()), default=None)
        self.keeps_queries_past = window if memory.is_compressible and memory.releases else None

    @property
    def acts_after_prompt(self) -> bool:
        """Whether a method acts only once a prompt has been computed in full."""
        return self._memory.sparse is not None or (self.frozen is not None and not self.period)

    def after_prompt(self, length: int) -> History:
        """Returns what the engine's own methods do to a new prompt."""
        history = History(sparse_from=length if self._memory.sparse else None)
        if self.frozen is None or self.period or length <= self.frozen.leaves_whole:
            return history
        return history.then(self.compression(length))

    def compression(self, length: int) -> Edit:
        """Returns the retention's own compression at that length."""
        assert self._memory.compression and self.frozen
        return Edit.compression(length, self._memory.compression, self.frozen)

    def compresses_at(self, length: int) -> bool:
        """Returns whether the retention's interval falls due at that length."""
        return bool(self.period) and self._next_compression(length - 1) == length

    def is_compressed(self, context: Sequence) -> bool:
        by_retention = self.period and self._next_compression(0) <= len(context.token_ids)
        return bool(by_retention) or any(edit.is_compression for edit in context.history.edits)

    def chunk_limits(self, sequence: Sequence) -> list[int]:
        """Returns the lengths that a sequence's next chunk must not pass."""
        start, edit = sequence.num_computed, sequence.next_edit
        limits = [start + each - start % each for each in self._memory.intervals]
        limits += [edit.length if edit else 0, sequence.history.sparse_from or 0]
        return [limit for limit in limits if limit > start]

    def queries_needed(self, job: Job, length: int, num_applied: int) -> QueriesNeeded | None:
        """Returns what is still needed of a job that has that length and that many edits."""
        sequence = job.sequence
        wanted = [(edit.reads, edit.length) for edit in sequence.history.edits[num_applied:]]
        wanted.append((job.request.observes, len(sequence.token_ids)))
        if self.period:
            wanted.append((self.reads, self._next_compression(length)))
        each = [QueriesNeeded(reads, reads.first_query(at)) for reads, at in wanted if reads]
        if not each:
            return None
        every = Reads(max(x.reads.queries for x in each), any(x.reads.totals for x in each))
        return QueriesNeeded(every, min(x.first for x in each))

    def to_observe(self, job: Job, start: int, end: int) -> Reads:
        """Returns what to record of the step that takes a job from ``start`` to ``end``."""
        needed = self.queries_needed(job, start, job.sequence.num_applied)
        if needed and end > needed.first:
            return needed.reads
        length, least = len(job.sequence.token_ids), self.keeps_queries_past
        opens_context = job.request.outcome is Outcome.OPEN and not job.request.samples
        if opens_context and least and length > least and end > LAST_QUERIES.first_query(length):
            return LAST_QUERIES
        return Reads()

    def _next_compression(self, length: int) -> int:
        assert self.period and self.frozen
        return (max(length, self.frozen.leaves_whole) // self.period + 1) * self.period
