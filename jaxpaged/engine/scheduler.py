"""Chooses the rows of each step. It counts pages, and leaves the choice of them to the table."""

import collections
import heapq

from jaxpaged.engine.jobs import Call, Job, Prompt, Reply
from jaxpaged.engine.runner import bucket
from jaxpaged.engine.store import Seq, Store
from jaxpaged.errors import OutOfPages

Row = tuple[Job, int]  # A job, and how many of its tokens the step takes.


class Scheduler:
    """First come, first served. Under pressure the cache gives way, then the youngest job."""

    def __init__(self, store: Store) -> None:
        self.store, self.runner, self.sizes = store, store.runner, store.runner.sizes
        self.page_size = self.sizes.needs.page_size
        self.seats = min(self.sizes.max_seqs, self.runner.seats)
        self.preemptions = 0
        self.reset()

    def reset(self) -> None:
        self.waiting: list[Job] = []  # A heap.
        self.running: list[Job] = []  # Oldest first.
        self._roots: collections.Counter[Seq] = collections.Counter()  # Replies yet to fork.
        self._reserved: dict[str, int] = {}
        self._spare = 0

    def add(self, job: Job) -> None:
        job.call.open[job] = None
        heapq.heappush(self.waiting, job)

    def branch(self, prompt: Prompt) -> None:
        """Replaces a computed prompt by those of its replies that go on."""
        replies = [reply for reply in prompt.replies if not reply.complete]
        for reply in replies:
            self.add(reply)
        if replies and not prompt.in_place:
            self._roots[prompt.seq] = len(replies)
        elif not prompt.in_place:
            self.store.park(prompt.seq)

    def finish(self, job: Job) -> None:
        self.running.remove(job)
        del job.call.open[job]

    def cancel(self, call: Call) -> None:
        """Frees all that the call took, but for the growth of contexts that were already open."""
        for job in call.open:
            self._leave_root(job)
            if not job.in_place:
                self.store.release(job.seq)
        for seq in call.opened:
            self.store.close(seq)
        call.open.clear()
        self.running = [job for job in self.running if job.call is not call]
        self.waiting = sorted(job for job in self.waiting if job.call is not call)

    def make_room(self, group: str, pages: int) -> None:
        """Frees that many pages between steps, if anything but contexts holds them."""
        while self.runner.ledger.free[group] < pages and (
            self.store.evict() or self._preempt(self.running) or self._drop_root()
        ):
            pass

    def plan(self) -> list[Row]:
        self._reserved = dict.fromkeys(self.sizes.num_pages, 0)
        rows: list[Row] = []
        budget, preemptions, turn = self._budget(), self.preemptions, 0
        while budget and (
            turn < len(self.running) or (self.preemptions == preemptions and self._admit())
        ):
            job = self.running[turn]
            if not (count := self._serve(job, budget)) and not rows:
                job.call.error = self._stuck(job)
                return []
            if not count:
                break
            rows.append((job, count))
            budget -= count
            turn += 1
        self.running.sort()
        self._spare = min(map(self._available, self._reserved))
        return rows

    def can_repeat(self, rows: list[Row]) -> bool:
        """Reserves the pages for these replies' next step, if that is sure to be the next step."""
        if len(rows) < len(self.running) or (self.waiting and len(rows) < self.seats):
            return False
        self._spare -= sum(job.seq.length % self.page_size == 0 for job, _ in rows)
        return self._spare >= 0 and all(
            isinstance(job, Reply) and len(job.token_ids) + 1 < job.prompt.max_tokens
            for job, _ in rows
        )

    def _budget(self) -> int:
        """A step's most tokens. Two small steps are quicker than one that is mostly padding."""
        buckets = self.runner.token_buckets
        most = min(self.sizes.chunk_size, buckets[-1])
        newcomers = self.waiting[: self.seats - len(self.running)]
        pending = sum(job.seq.pending for job in self.running)
        pending += sum(1 if job.source else job.seq.pending for job in newcomers)
        size = bucket(buckets, min(pending, most))
        smaller = [x for x in buckets if 2 * (len(self.running) + len(newcomers)) <= x < size]
        return smaller[-1] if smaller and pending < 0.7 * size else most

    def _admit(self) -> bool:
        """Seats the oldest waiting job, if what it has to compute fits beside the others."""
        if not self.waiting or len(self.running) == self.seats:
            return False
        job, seq = self.waiting[0], self.waiting[0].seq
        source, length, seen = None, seq.length, 0
        if seq.slot is None:
            # A fork of a running sequence would cost it a copy that it has not reserved.
            idle = all(other.seq is not job.source for other in self.running)
            source = job.source if idle else None
            source, length, seen = self.store.find(seq.tokens, job.reusable, source)
            if self._is_coming(job, length):
                return False
        needs, pages = self.sizes.needs, -(-len(seq.tokens) // self.page_size)
        for group in self._reserved if self.running else ():
            need = min(pages - length // self.page_size, needs.bound(group) or pages)
            while self._available(group) < need:
                if not self.store.evict(spare=source):
                    return False
        if seq.slot is None:
            self.store.seat(seq, source, length)
        job.park_at = seen if seen > length else 0
        job.cached = length if job.cached is None else job.cached
        self._leave_root(job)
        self.running.append(heapq.heappop(self.waiting))
        return True

    def _is_coming(self, job: Job, length: int) -> bool:
        """Whether a running prompt is about to cache a longer prefix of this one."""
        end = (length // self.page_size + 1) * self.page_size
        if not (self.store.prefix_cache and isinstance(job, Prompt) and end <= job.reusable):
            return False
        prefix = job.seq.tokens[:end]
        return any(isinstance(x, Prompt) and x.seq.tokens[:end] == prefix for x in self.running)

    def _serve(self, job: Job, budget: int) -> int:
        """Reserves pages for as many of the job's tokens as it can have."""
        seq = job.seq
        boundaries = (each - seq.length % each for each in self.sizes.needs.intervals)
        wanted = min(seq.pending, budget, *boundaries)
        if job.park_at > seq.length:
            wanted = min(wanted, job.park_at - seq.length)
        # A smaller step is better than an empty cache, up to a point.
        worth_evicting = min(
            wanted, max(min(self.sizes.num_pages.values()) // 4, 1) * self.page_size
        )
        while self._room(seq) < worth_evicting and self.store.evict():
            pass
        while not self._room(seq) and self._relieve(job):
            pass
        if count := min(wanted, self._room(seq)):
            for group in self._reserved:
                self._reserved[group] += self._new_pages(seq, count) + self._copies(group, seq)
        return count

    def _room(self, seq: Seq) -> int:
        """How many tokens the free pages let a sequence append."""
        pages = min(self._available(group) - self._copies(group, seq) for group in self._reserved)
        return 0 if pages < 0 else pages * self.page_size + -seq.length % self.page_size

    def _available(self, group: str) -> int:
        return int(self.runner.ledger.free[group]) - self._reserved[group]

    def _copies(self, group: str, seq: Seq) -> int:
        return int(self.runner.ledger.shares_tail[group][seq.slot])

    def _relieve(self, job: Job) -> bool:
        """Frees something for a job that has no page. Only the oldest may use the last resorts."""
        turn = self.running.index(job)
        return self._preempt(self.running[turn + 1 :]) or (
            turn == 0 and (self._drop_root() or self._spend_backups(job))
        )

    def _preempt(self, jobs: list[Job]) -> bool:
        victim = next((job for job in reversed(jobs) if not job.in_place), None)
        if victim is not None:
            self.store.release(victim.seq)
            self.running.remove(victim)
            heapq.heappush(self.waiting, victim)
            self.preemptions += 1
        return victim is not None

    def _drop_root(self) -> bool:
        """Replies that have not forked yet will compute their prompt themselves."""
        if not self._roots:
            return False
        self.store.release(self._roots.popitem()[0])
        return True

    def _spend_backups(self, job: Job) -> bool:
        """Gives up the means to undo a call, but only if the call can then be expected to fit."""
        backups = [x for x in job.call.backups.values() if x.slot is not None]
        freed = [self.runner.unshared(x.slot) for x in backups if x.slot is not None]
        growth = sum(self._new_pages(x.seq, x.to_come) for x in job.call.open)
        for group in self._reserved:
            unbounded = self.sizes.needs.keeps_everything(group)
            need = growth if unbounded else self._new_pages(job.seq, 1)
            if self._available(group) + sum(pages[group] for pages in freed) < need:
                return False
        for backup in backups:
            self.store.release(backup)
        return bool(backups)

    def _new_pages(self, seq: Seq, count: int) -> int:
        return -(-(seq.length + count) // self.page_size) + -seq.length // self.page_size

    def _leave_root(self, job: Job) -> None:
        if (root := job.source) is not None and root in self._roots:
            job.source = None
            self._roots[root] -= 1
            if not self._roots[root]:
                del self._roots[root]
                self.store.park(root)

    def _stuck(self, job: Job) -> OutOfPages:
        free = ", ".join(
            f"{self._available(group)} of {total} {group}"
            for group, total in self.sizes.num_pages.items()
        )
        return OutOfPages(
            f"a sequence of {len(job.seq.tokens):,} tokens needs another page, but with "
            f"{len(self.store.contexts):,} contexts open only {free} pages are free: "
            "close some contexts, or raise kv_memory or num_pages"
        )
