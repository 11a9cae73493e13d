"""Turns what a step computed into tokens, scores and logits for its requests."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxpaged.cache.status import Status
from jaxpaged.engine.compression_schedule import CompressionSchedule
from jaxpaged.engine.job import Job, Row
from jaxpaged.engine.request import Request, Update
from jaxpaged.engine.runner.runner import Inputs, Outputs, Runner, are_finite
from jaxpaged.engine.sequence import Hidden
from jaxpaged.engine.snapshots import SnapshotManager
from jaxpaged.sampling.sampler import Drawn, Sampler
from jaxpaged.sampling.state import Sample


class Step(NamedTuple):
    """A step that the device has been given, and may still be running."""

    rows: list[Row]
    inputs: Inputs
    outputs: Outputs

    @property
    def has_guesses(self) -> bool:
        return any(row.guesses for row in self.rows)

    def live_rows(self) -> Iterator[tuple[int, Row, range]]:
        """Yields each row whose job still runs, with its number and its places in the step."""
        offset = 0
        for number, row in enumerate(self.rows):
            if row.job.running:
                yield number, row, range(offset, offset + row.size)
            offset += row.size


class Draw(NamedTuple):
    """One token to draw: a sample's next, or its first after the prompt."""

    job: Job
    number: int  # Of the sample.
    # Its row has guesses. If one overflows, its NaN can reach the tokens before it.
    is_tentative: bool = False

    @property
    def sample(self) -> Sample:
        return self.job.request.samples[self.number]


class WantedLogits(NamedTuple):
    """A position of a prompt whose logits are wanted."""

    request: Request
    position: int
    place: int  # Among the step's tokens.


Draws = tuple[list[Draw | None], Drawn]  # For a block of logits, with None for a row that has none.


class Recorder:
    """Collects an ``Update`` for each request that gains anything."""

    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        cache: SnapshotManager,
        schedule: CompressionSchedule,
    ) -> None:
        self._runner, self._sampler, self._cache = runner, sampler, cache
        self._schedule = schedule
        self.updates: dict[Request, Update] = {}

    def update_for(self, request: Request) -> Update:
        if request not in self.updates:
            self.updates[request] = Update(request)
        return self.updates[request]

    def draw(self, step: Step) -> Iterator[Draws]:
        """Starts the draws that follow a step, a block at a time, without waiting for it."""
        wanted = [
            (draw, places[-1])
            for _, row, places in step.live_rows()
            if row.end == row.job.length
            for draw in _draws_after(row.job)
        ]
        by_place = {place: draw for draw, place in wanted}
        if wanted and step.outputs.logits is not None and len(by_place) == len(wanted):
            # Each token lands in its own row, so the next decode step can take them as they are.
            yield self.start([by_place.get(x) for x in range(len(step.rows))], step.outputs.logits)
            return
        draws, places = [draw for draw, _ in wanted], [place for _, place in wanted]
        for part, logits in self._runner.logits_at(step.outputs, places):
            yield self.start(list(draws[part]), logits)

    def draw_after_contexts(self, prompts: list[Job]) -> Iterator[Draws]:
        """Starts the first draws of prompts that are contexts, and so need no step."""
        draws = [draw for prompt in prompts for draw in _draws_after(prompt)]
        hidden = [draw.job.sequence.hidden for draw in draws]
        for part, logits in self._runner.logits_after(hidden):
            yield self.start(list(draws[part]), logits)

    def start(self, draws: list[Draw | None], logits: Array) -> Draws:
        """Starts a draw from each of the first rows of a block of logits."""
        return draws, self._sampler.draw(logits, [draw and draw.sample for draw in draws])

    def record_tokens(self, blocks: Iterable[Draws]) -> None:
        for draws, drawn in blocks:
            for draw, token in zip(draws, drawn.results(), strict=True):
                if draw is None or token is None:
                    continue
                update = self.update_for(draw.job.request)
                if isinstance(token, FloatingPointError):
                    if not draw.is_tentative:
                        self._fail_for_overflow(update.request, draw.job.length)
                    continue
                if isinstance(token, Exception):
                    update.error = update.error or token
                    continue
                draw.sample.append(token.id)
                update.tokens[draw.number] = token
                if draw.job.sample is not None:
                    draw.job.sequence.token_ids.append(token.id)

    def record_rows(self, step: Step) -> None:
        """Records a step's statuses, scores and logits: all that it gives but the drawn tokens."""
        statuses = np.asarray(step.outputs.status).tolist()
        reads: list[WantedLogits] = []
        for number, row, places in step.live_rows():
            job, request, sequence = row.job, row.job.request, row.job.sequence
            if statuses[number] != Status.OK:
                sequence.num_computed = row.start
                self.update_for(request).error = _refusal(Status(statuses[number]), row)
                continue
            if job.sample is None:
                self.update_for(request).num_computed += row.size
                # After a preemption, positions come a second time.
                logit_positions = range(
                    request.logit_positions.start, min(request.logit_positions.stop, row.end)
                )
                reads += [WantedLogits(request, x, places[x - row.start]) for x in logit_positions]
                request.logit_positions = request.logit_positions[len(logit_positions) :]
            if not row.guesses:
                self._keep_for_later(step, row, places[-1])
        self._read_logits(step, [read for read in reads if not read.request.scored])
        self._read_scores(step, [read for read in reads if read.request.scored])

    def _keep_for_later(self, step: Step, row: Row, last_place: int) -> None:
        """Keeps a row's last output and its state, where a later request may go on from them."""
        job, sequence, has_states = row.job, row.job.sequence, bool(self._runner.spec.states)

        def hidden() -> Hidden:
            return self._runner.hidden_at(step.outputs, last_place)

        # A state cannot go back a token to compute that output again, as pages can.
        if is_checkpoint := row.end in self._schedule.checkpoints(job):
            self._cache.cache_copy(sequence, row.end, hidden() if has_states else None)
        is_wanted = row.end == self._schedule.next_snapshot(job, row.start) or (
            is_checkpoint and has_states and job.leaves_context
        )
        if is_wanted and not sequence.edit_is_due:
            self._cache.take_snapshot(sequence, hidden())
        is_kept = (job.becomes_context and not job.is_sampling) or (
            has_states and job.index is None
        )
        if is_kept and row.end == len(sequence.token_ids):
            sequence.hidden = hidden()

    def _read_logits(self, step: Step, reads: list[WantedLogits]) -> None:
        for part, logits in self._runner.logits_at(step.outputs, [x.place for x in reads]):
            for read, row in zip(reads[part], np.asarray(logits), strict=False):
                if are_finite(row):
                    self.update_for(read.request).logits.append(row)
                else:
                    self._fail_for_overflow(read.request, read.position + 1)

    def _read_scores(self, step: Step, reads: list[WantedLogits]) -> None:
        for top in dict.fromkeys(read.request.top_scores for read in reads):
            alike = [read for read in reads if read.request.top_scores == top]
            for part, logits in self._runner.logits_at(step.outputs, [x.place for x in alike]):
                targets = [x.request.token_after(x.position) for x in alike[part]]
                scores = self._sampler.score(logits, targets, top)
                for read, score in zip(alike[part], scores, strict=True):
                    if score is None:
                        self._fail_for_overflow(read.request, read.position + 1)
                    else:
                        self.update_for(read.request).scores.append(score)

    def _fail_for_overflow(self, request: Request, length: int) -> None:
        update = self.update_for(request)
        update.error = update.error or self._runner.overflow(f"the logits after {length:,} tokens")


def _draws_after(job: Job) -> list[Draw]:
    """Returns a draw for each sample whose next token follows this job's last.

    A prompt that is preempted after its first draws comes to its end again, and has none.
    """
    numbers = range(len(job.request.samples)) if job.index is None else [job.index]
    draws, length = (Draw(job, number) for number in numbers), job.length
    return [x for x in draws if x.sample.finish_reason is None and x.sample.position == length]


def _refusal(status: Status, row: Row) -> RuntimeError:
    cause = "a position is outside the RoPE table, or the page table is damaged: create a new LLM"
    if status == Status.ROW_FULL:
        cause = "its retention policy holds more pages than its max_pages says: correct that"
    return RuntimeError(
        f"the step refused positions {row.start}..{row.end - 1} of a row with {status.name}, "
        f"as {cause}"
    )
