"""Adds guesses to a step's rows, and afterwards takes back those that were wrong."""

import weakref

from jaxpaged.device import machine
from jaxpaged.engine.compression_schedule import CompressionSchedule
from jaxpaged.engine.editor import Editor
from jaxpaged.engine.job import Job, Row
from jaxpaged.engine.recorder import Draws, Recorder, Step
from jaxpaged.engine.request import Request
from jaxpaged.engine.runner.runner import Runner
from jaxpaged.engine.scheduler import Scheduler
from jaxpaged.engine.sequence import Sequence
from jaxpaged.engine.sizing import Sizes
from jaxpaged.engine.snapshots import SnapshotManager
from jaxpaged.engine.speculation.drafter import Drafter, DraftRequest
from jaxpaged.engine.speculation.guess_counts import Costs, Prospect, guess_counts
from jaxpaged.engine.speculation.track_record import TrackRecord
from jaxpaged.engine.speculation.verification import Verification

# A step with guesses is never launched ahead, and is followed by a truncation. That takes about as
# long as this many more tokens would,
_OVERHEAD_TOKENS = 2
_OVERHEAD_WITH_STATES = 4  # or this many, where a wrong guess makes the next step repeat tokens.
_MOST_TRIALS = 8  # After one step, since each takes the host a pass over a reply's tokens.


class Speculator:
    """Leaves each sequence as if its steps had held only the right guesses."""

    def __init__(
        self,
        drafter: Drafter,
        sizes: Sizes,
        *,
        runner: Runner,
        cache: SnapshotManager,
        scheduler: Scheduler,
        schedule: CompressionSchedule,
        editor: Editor,
        recorder: Recorder,
    ) -> None:
        self._drafter, self._runner, self._cache = drafter, runner, cache
        self._scheduler, self._schedule = scheduler, schedule
        self._editor, self._recorder = editor, recorder
        self._costs = Costs(
            weights=machine.current().weight_bound_rows,
            overhead=_OVERHEAD_WITH_STATES if runner.spec.states else _OVERHEAD_TOKENS,
            draft=drafter.cost,
            most_tokens=sizes.guessing_step,
        )
        self._records = weakref.WeakKeyDictionary[Job, TrackRecord]()
        self._verification: Verification | None = None
        self.drafted_tokens = self.accepted_tokens = 0

    def wants_guesses(self, rows: list[Row]) -> bool:
        """Returns whether a step of these replies is likely to get guesses."""
        return any(self._counts(rows))

    def add_guesses(self, rows: list[Row]) -> list[Row]:
        """Returns scheduled rows with their guesses, whose pages it reserves."""
        wanted = [(row, n) for row, n in zip(rows, self._counts(rows), strict=True) if n]
        granted = {row.job: self._scheduler.reserve_guesses(row, n) for row, n in wanted}
        guesses = self._ask({job: count for job, count in granted.items() if count})
        return [row.with_guesses(guesses[row.job]) if row.job in guesses else row for row in rows]

    def back_up_states(self, rows: list[Row]) -> None:
        """Forks the recurrent sequences that are about to guess, as a state cannot be truncated."""
        for row in rows if self._runner.spec.states else ():
            if row.guesses:
                row.job.backup = backup = Sequence(row.job.sequence.token_ids)
                self._cache.allocate(backup, row.job.sequence, row.start)

    def verify(self, step: Step) -> list[Draws]:
        """Starts the first draws after a step that has guesses."""
        self.drafted_tokens += sum(len(row.guesses) for row in step.rows)
        self._verification = Verification(step, self._runner, self._recorder)
        return self._verification.draw()

    def draw_next(self) -> list[Draws]:
        """Starts the draws that follow right guesses. Once there is none, it settles their step."""
        if self._verification is None:
            return []
        if draws := self._verification.draw():
            return draws
        step = self._verification.step
        self._settle(step)
        self.forget_step()
        self.run_trials(step.rows)
        return []

    def forget_step(self) -> None:
        """Counts the last step's right guesses, and drops its logits."""
        if self._verification is not None:
            self.accepted_tokens += sum(sum(row.verdicts) for row in self._verification.step.rows)
        self._verification = None

    def run_trials(self, rows: list[Row]) -> None:
        """Keeps up the records of the replies that get no guesses, but would with better ones."""
        jobs = [job for job in self._candidates(rows) if job.running and job.is_sampling]
        records = {job: self._record_of(job) for job in jobs}
        for job, record in records.items():
            record.end_trial(job.sequence.token_ids)

        def counts(chances: list[float]) -> list[int]:
            prospects = [Prospect(chance, self._drafter.most_guesses) for chance in chances]
            return guess_counts(prospects, len(rows), self._costs)

        if not (jobs and any(counts([1] * len(jobs)))):
            return
        due = [
            job
            for job, count in zip(jobs, counts([x.chance for x in records.values()]), strict=True)
            if not count and records[job].is_due_for_trial(job.length, self._costs.draft)
        ]
        due.sort(key=lambda job: records[job].last_trial - job.length)  # Who has waited longest.
        for job, guesses in self._ask(dict.fromkeys(due[:_MOST_TRIALS], 1)).items():
            records[job].begin_trial(job.length, guesses)

    def _candidates(self, rows: list[Row]) -> list[Job]:
        """Returns the first of a step's jobs, as many as the drafter has room for.

        A step that is large, or has a prompt, has none.
        """
        is_small = sum(row.size for row in rows) < self._costs.most_tokens
        if not (is_small and all(row.job.sample for row in rows)):
            return []
        room, jobs, prompts = self._drafter.room(len(rows)), list[Job](), set[Request]()
        for job in (row.job for row in rows):
            # A drafter does not see a past, and samples share their prompt.
            request = job.request
            first = len(request.token_ids) if request in prompts else request.history.start
            if job.length - first <= room:
                room -= job.length - first
                jobs.append(job)
                prompts.add(request)
        return jobs

    def _counts(self, rows: list[Row]) -> list[int]:
        if not (chances := {job: self._record_of(job).chance for job in self._candidates(rows)}):
            return [0] * len(rows)
        prospects = [Prospect(chances.get(x.job, 0), self._most_guesses(x)) for x in rows]
        return guess_counts(prospects, sum(row.size for row in rows), self._costs)

    def _most_guesses(self, row: Row) -> int:
        job = row.job
        is_decoding = job.is_sampling and row.size == 1 and row.end == job.length
        if not is_decoding or self._record_of(job).overflowed_at == job.length:
            return 0
        undrawn = job.max_tokens_left - job.sequence.num_pending
        # What is evicted or edited at a chunk's limit cannot be taken back, so guesses stop short.
        to_limits = (limit - 1 - row.end for limit in self._schedule.chunk_limits(job))
        return max(min(self._drafter.most_guesses, undrawn - 1, *to_limits), 0)

    def _ask(self, wanted: dict[Job, int]) -> dict[Job, list[int]]:
        """Returns the drafter's guesses. Where it fails, so does that job's request."""
        requests = [self._draft_request(job, most) for job, most in wanted.items()]
        guesses = {}
        for job, answer in zip(wanted, self._drafter.guess(requests), strict=True):
            if isinstance(answer, Exception):
                update = self._recorder.update_for(job.request)
                update.error = update.error or answer
            elif answer is not None:
                guesses[job], self._record_of(job).had_guess = answer, bool(answer)
        return guesses

    def _draft_request(self, job: Job, most: int) -> DraftRequest:
        assert job.sample is not None
        salt = job.request.salt if self._cache.prefix_cache else f"request {job.arrival}"
        return DraftRequest(job.sequence.own_ids, most, job.sample, salt)

    def _record_of(self, job: Job) -> TrackRecord:
        return self._records.setdefault(job, TrackRecord())

    def _settle(self, step: Step) -> None:
        """Cuts each row back to its right guesses, and does what their step had put off."""
        rows = [(row, places) for _, row, places in step.live_rows() if row.guesses]
        for row, _ in rows:
            job, record = row.job, self._record_of(row.job)
            for is_right in row.verdicts:
                record.count(is_right)
            if job.is_sampling and all(row.verdicts) and job.length <= row.end:
                record.overflowed_at = job.length  # A plain step will show whose fault that was.
                record.count(False)
            self._take_back_wrong_guesses(row)
        advanced = [(row, at) for row, at in rows if row.job.sequence.num_computed > row.start]
        self._runner.confirm([row.job.sequence for row, _ in advanced])
        for row, places in advanced:
            kept = Row(row.job, row.start, row.job.sequence.num_computed)
            self._editor.follow_row(kept, step.outputs.records, places.start)

    def _take_back_wrong_guesses(self, row: Row) -> None:
        job, sequence = row.job, row.job.sequence
        # The last token that was drawn stays pending, as after any step.
        length, backup, job.backup = job.length - 1, job.backup, None
        if backup is None:
            seen = sequence.observation  # It ends where the row began, and so still holds.
            self._cache.truncate(sequence, length)
            sequence.observation = seen
        elif length < row.end:  # Its next step computes the right guesses again.
            self._cache.move(backup, sequence)
        else:
            self._cache.release(backup)
