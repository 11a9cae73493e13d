"""When edits fall due along a sequence, and whose queries must be noted on the way."""

from typing import NamedTuple

from jaxpaged.cache.compression.tokens import MAX_QUERIES, Reads
from jaxpaged.cache.creation import row_width
from jaxpaged.cache.spec import GLOBAL, SLIDING
from jaxpaged.engine.history import Edit, History, reads_of
from jaxpaged.engine.job import Job
from jaxpaged.engine.request import Outcome
from jaxpaged.engine.sequence import Sequence
from jaxpaged.engine.sizing import Sizes
from jaxpaged.methods.top_tokens import Rule, top_tokens_in

LAST_QUERIES = Reads(MAX_QUERIES)


class Watch(NamedTuple):
    """What must be noted of the queries from position ``first`` on."""

    reads: Reads
    first: int


class CompressionSchedule:
    def __init__(self, sizes: Sizes) -> None:
        needs = sizes.needs
        self.policy, self.quest = top_tokens_in(needs.policies), needs.quest
        self.period = self.policy and self.policy.period
        self.reads, self._least_budget = Reads(), 0
        self.rule: Rule | None = None
        if self.policy is not None:
            lengths = needs.page_size, sizes.max_len, sizes.chunk_size
            pages = needs.edit_sizes(GLOBAL, row_width(needs.policies[GLOBAL], None, *lengths))
            self.rule = rule = self.policy.rule(needs.spec, [x * needs.page_size for x in pages])
            self.reads, self._least_budget = reads_of(rule), int(rule.budgets.min())
        self._intervals, self._spec = needs.intervals, needs.spec
        # A context that has released its old window cannot run its last tokens again. So a long
        # prompt keeps its last queries, in case the user compresses it.
        may_compress = needs.is_compressible and needs.quest is None
        window = needs.spec.windows.get(SLIDING)
        self.keeps_queries_past = window if may_compress and needs.releases else None

    @property
    def acts_after_prompt(self) -> bool:
        """Whether a prompt's own logits are the baseline's, whatever the policy."""
        return self.quest is not None or (self.policy is not None and not self.period)

    def after_prompt(self, length: int) -> History:
        """What the engine's own policies do to a new prompt."""
        history = History(sparse_from=length if self.quest else None)
        if self.policy is None or self.period or length <= self._least_budget:
            return history
        return history.then(self.compression(length))

    def compression(self, length: int) -> Edit:
        """The retention's own, at that length."""
        assert self.policy and self.rule
        return Edit.compression(length, self.policy, self.rule, self._spec)

    def compresses_at(self, length: int) -> bool:
        return bool(self.period and length % self.period == 0 and length > self._least_budget)

    def is_compressed(self, context: Sequence) -> bool:
        by_retention = self.period and self._next_compression(0) <= len(context.token_ids)
        return bool(by_retention) or any(edit.is_compression for edit in context.history.edits)

    def stops(self, sequence: Sequence) -> list[int]:
        """Lengths that its next chunk must not pass."""
        start, edit = sequence.num_computed, sequence.next_edit
        stops = [start + each - start % each for each in self._intervals]
        stops += [edit.length if edit else 0, sequence.history.sparse_from or 0]
        return [stop for stop in stops if stop > start]

    def watch(self, job: Job, length: int, num_applied: int) -> Watch | None:
        """For a job that has come this far."""
        sequence = job.sequence
        wanted = [(edit.reads, edit.length) for edit in sequence.history.edits[num_applied:]]
        wanted.append((job.request.observes, len(sequence.token_ids)))
        if self.period:
            wanted.append((self.reads, self._next_compression(length)))
        watches = [Watch(reads, reads.first_query(at)) for reads, at in wanted if reads]
        if not watches:
            return None
        every = Reads(max(x.reads.queries for x in watches), any(x.reads.totals for x in watches))
        return Watch(every, min(x.first for x in watches))

    def to_observe(self, job: Job, start: int, end: int) -> Reads:
        """Of the step that takes a job from ``start`` to ``end``."""
        if (watch := self.watch(job, start, job.sequence.num_applied)) and end > watch.first:
            return watch.reads
        length, least = len(job.sequence.token_ids), self.keeps_queries_past
        opens_context = job.request.outcome is Outcome.OPEN and not job.request.samples
        if opens_context and least and length > least and end > LAST_QUERIES.first_query(length):
            return LAST_QUERIES
        return Reads()

    def _next_compression(self, length: int) -> int:
        assert self.period
        return (max(length, self._least_budget) // self.period + 1) * self.period
