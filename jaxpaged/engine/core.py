"""The engine's loop: plan a step, launch it, record its result."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxpaged.cache.status import Status
from jaxpaged.engine import guard, processing
from jaxpaged.engine.jobs import Call, Job, Prompt, Read, Reply
from jaxpaged.engine.programs import Result
from jaxpaged.engine.runner import NO_DRAW, Runner
from jaxpaged.engine.scheduler import Row, Scheduler
from jaxpaged.engine.store import Seq, Store
from jaxpaged.errors import OutOfPages
from jaxpaged.sharding import from_each_host


class _Flight(NamedTuple):
    """A step that has been launched."""

    rows: list[Row]
    ends: list[int]  # Each row's length after it.
    drawn: list[bool]  # Whether the step itself draws the row's next token.
    result: Result
    states: jax.Array


class Engine:
    """All of an ``LLM``'s mutable state. It changes in a ``turn``, an ``atomic`` at a time."""

    def __init__(self, runner: Runner, prefix_cache: bool) -> None:
        self.runner = runner
        self.store = Store(runner, prefix_cache)
        self.scheduler = Scheduler(self.store)
        self.prefill_tokens = self.compiles = 0
        self.closed = False
        # Finalizers can run anywhere, even in the middle of a step, so they only add to this.
        self.abandoned: collections.deque[Seq | Call] = collections.deque()
        self._lock = threading.RLock()
        self._mesh = runner.sizes.needs.spec.mesh
        self._has_peers = self._mesh is not None and self._mesh.is_multi_process
        self._ages = itertools.count()
        self._ahead: _Flight | None = None

    @contextlib.contextmanager
    def turn(self, settle: bool = True) -> Iterator[None]:
        """Takes the engine for one call from the user."""
        with self._lock, guard.on_compile(self._count_compile):
            if self.closed:
                raise ValueError("this LLM is closed: create another")
            if self.abandoned or self._has_peers or (settle and self._ahead):
                with self.atomic():
                    self._tidy()
            yield

    @contextlib.contextmanager
    def atomic(self) -> Iterator[None]:
        """A change that is never left half made: if it fails, the pools are rebuilt."""
        with guard.deferred_interrupt():
            try:
                yield
            except BaseException as error:
                self.rebuild(RuntimeError(f"the engine was reset by {error!r}: start again"))
                raise

    def rebuild(self, error: Exception) -> None:
        """Empties the pools and fails the calls under way. Contexts recompute when next used."""
        for job in (*self.scheduler.running, *self.scheduler.waiting):
            job.call.error = error
            job.call.open.clear()
        self._ahead = None
        self.scheduler.reset()
        self.store.reset()
        self.runner.reset()

    def close(self) -> None:
        with self._lock:
            self.closed, self._ahead = True, None
            self.runner.reset()

    @contextlib.contextmanager
    def call(self) -> Iterator[Call]:
        """A call that gives back what it took, if the block fails."""
        call = Call()
        try:
            yield call
        except BaseException:
            with self.atomic():
                self._settle()
                self.scheduler.cancel(call)
            raise

    def check_room(self, new_contexts: int) -> None:
        """Cached prefixes give way to contexts, but other contexts do not."""
        held, most = len(self.store.contexts), self.runner.sizes.max_contexts
        if held + new_contexts > most:
            raise OutOfPages(
                f"{held:,} contexts are open and {new_contexts:,} more are needed, but "
                f"max_contexts is {most:,}: close some, or raise max_contexts"
            )

    def submit(self, jobs: Sequence[Job]) -> None:
        with self.atomic():
            self._settle()
            ready = []
            for job in jobs:
                job.age = next(self._ages), 0
                if job.seq.pending:
                    self.scheduler.add(job)
                elif isinstance(job, Prompt):
                    ready.append(job)
            self._branch(ready)

    def run(self, call: Call, until: Callable[[], bool] = lambda: False) -> None:
        """Steps until the call's jobs are done. Those of a paused stream go along."""
        while call.open and not call.error and not until():
            with self.atomic():
                if self.abandoned and not self._has_peers:
                    self._tidy()
                self._tick()
        if call.error:
            raise call.error

    def _tick(self) -> None:
        flight, self._ahead = self._ahead, None
        if flight is None and (rows := self.scheduler.plan()):
            flight = self._launch(rows)
        if flight is not None:
            # The next step takes its tokens on the device, so it need not wait for the host.
            if all(flight.drawn) and self.scheduler.can_repeat(flight.rows):
                self._ahead = self._launch(flight.rows, flight.result.tokens)
            self._record(flight)
        replies = (job for job in self.scheduler.running if isinstance(job, Reply))
        if not self._ahead or any(job.finish_reason or job.call.error for job in replies):
            self._settle()

    def _launch(self, rows: list[Row], tokens: jax.Array | None = None) -> _Flight:
        slots, chunks, ends, draws = [], [], [], []
        decoding = bool(self.runner.decode_buckets) and all(count == 1 for _, count in rows)
        for job, count in rows:
            seq = job.seq
            assert seq.slot is not None
            slots.append(seq.slot)
            chunks.append(seq.tokens[seq.length : seq.length + count])
            seq.length += count
            ends.append(seq.length)
            newest = isinstance(job, Reply) and seq.pending <= 0
            self.prefill_tokens += count - newest
            if decoding and newest and isinstance(job, Reply) and job.draws_in_step:
                draws.append(job.draw(seq.length))
            else:
                draws.append(NO_DRAW)
        if decoding:
            fed = [chunk[0] for chunk in chunks] if tokens is None else tokens
            result, states = self.runner.decode(slots, fed, draws)
        else:
            result, states = self.runner.forward(slots, chunks)
        return _Flight(rows, ends, [draw is not NO_DRAW for draw in draws], result, states)

    def _record(self, flight: _Flight) -> None:
        result, offset, undrawn = jax.device_get(flight.result), 0, []
        for row, ((job, count), end) in enumerate(zip(flight.rows, flight.ends, strict=True)):
            offset += count
            if result.status[row] != Status.OK:
                job.seq.length -= count
                job.call.error = _refusal(Status(result.status[row]), end - count, end)
            if job.call.error:
                continue
            if isinstance(job, Read):
                job.take(np.asarray(flight.states)[offset - count : offset], end - count)
            if end == job.park_at:
                branch_point = Seq(job.seq.tokens[:end])
                self.store.seat(branch_point, job.seq, end)
                self.store.park(branch_point)
            if end == len(job.seq.tokens):
                job.seq.hidden = result.last[row].copy()
                if isinstance(job, Reply) and not job.finish_reason:
                    if flight.drawn[row]:
                        job.accept(int(result.tokens[row]), float(result.logprobs[row]))
                    else:
                        undrawn.append(job)
        self._draw(undrawn)

    def _draw(self, replies: list[Reply]) -> None:
        for reply in replies:
            if reply.prompt.params.logits_processor:
                self._draw_processed(reply)
        if replies := [x for x in replies if not x.prompt.params.logits_processor]:
            hidden = np.array([reply.seq.hidden for reply in replies])
            drawn = self.runner.draw(hidden, [x.draw(len(x.seq.tokens)) for x in replies])
            for reply, (token, logprob) in zip(replies, drawn, strict=True):
                reply.accept(token, logprob)

    def _draw_processed(self, reply: Reply) -> None:
        [logits] = self.runner.logits(np.array([reply.seq.hidden]))
        try:
            processed = processing.process(
                reply.prompt.params, reply.token_ids, logits, self.runner.sizes.max_len
            )
        except Exception as error:  # The user's function fails the user's call, not the engine.
            reply.call.error = error
            return
        draw = reply.draw(len(reply.seq.tokens))
        reply.accept(*self.runner.draw_processed(logits, processed, draw))

    def _branch(self, prompts: list[Prompt]) -> None:
        self._draw([reply for prompt in prompts for reply in prompt.branch()])
        for prompt in prompts:
            self.scheduler.branch(prompt)
        for call in dict.fromkeys(prompt.call for prompt in prompts if prompt.call.error):
            self.scheduler.cancel(call)

    def _settle(self) -> None:
        """Waits for the step ahead, and retires the jobs that have failed or are complete."""
        flight, self._ahead = self._ahead, None
        if flight:
            self._record(flight)
        for call in dict.fromkeys(job.call for job in self.scheduler.running if job.call.error):
            self.scheduler.cancel(call)
        prompts = []
        for job in list(self.scheduler.running):
            if not (job.complete if isinstance(job, Reply) else job.seq.pending == 0):
                continue
            self.scheduler.finish(job)
            if isinstance(job, Prompt):
                prompts.append(job)
            elif job.in_place:
                continue
            elif isinstance(job, Reply) and job.prompt.keep:
                job.call.opened.append(job.seq)
                self.store.open(job.seq)
                self.store.offer(job.seq)
            else:
                self.store.park(job.seq)
        self._branch(prompts)

    def _tidy(self) -> None:
        self._settle()
        items = [self.abandoned.popleft() for _ in range(len(self.abandoned))]
        for item in self._agree_on(items) if self._has_peers else items:
            if isinstance(item, Call):
                self.scheduler.cancel(item)
            else:
                self.store.close(item)

    def _agree_on(self, abandoned: list[Seq | Call]) -> list[Seq | Call]:
        """Hosts collect garbage at different times. What not all have dropped yet must wait."""
        jobs = (*self.scheduler.running, *self.scheduler.waiting)
        alive: list[Seq | Call] = [*self.store.contexts, *dict.fromkeys(job.call for job in jobs)]
        ours, votes = (
            set(abandoned),
            np.zeros(self.runner.slots * (len(alive) // self.runner.slots + 1), bool),
        )
        votes[: len(alive)] = [item in ours for item in alive]
        agreed = dict(zip(alive, from_each_host(votes, self._mesh).all(axis=0), strict=False))
        self.abandoned.extend(item for item in alive if item in ours and not agreed[item])
        return [item for item in alive if agreed[item]]

    def _count_compile(self) -> None:
        self.compiles += 1


def _refusal(status: Status, start: int, end: int) -> RuntimeError:
    cause = "a position is outside the RoPE table, or the page table is damaged: create a new LLM"
    if status == Status.ROW_FULL:
        cause = "its retention policy holds more pages than its max_pages says: correct that"
    return RuntimeError(
        f"the step refused positions {start}..{end - 1} of a row with {status.name}, as {cause}"
    )
