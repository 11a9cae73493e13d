"""Chooses the rows of each step. It counts pages, and leaves the choice of them to the table."""

import collections
import itertools
import sys
from collections.abc import Callable, Collection, Hashable, Iterator

from jaxpaged.device.memory import memory_advice
from jaxpaged.engine.compression_schedule import CompressionSchedule
from jaxpaged.engine.job import Job, Row
from jaxpaged.engine.pacing import Pacing
from jaxpaged.engine.prefix_index import Match
from jaxpaged.engine.request import Request
from jaxpaged.engine.runner.shapes import Shapes
from jaxpaged.engine.sequence import Sequence
from jaxpaged.engine.sizing import Sizes
from jaxpaged.engine.snapshots import SnapshotManager
from jaxpaged.engine.waiting import WaitingJobs
from jaxpaged.errors import OutOfPages


class Scheduler:
    """Chooses what each step computes. Tenants share the rows equally, each in its own order.

    Running jobs stand in order: each tenant's oldest, then each one's second, and so on. When pages
    are short, cached prefixes give way, and then the last job in that order.
    """

    def __init__(
        self, cache: SnapshotManager, sizes: Sizes, shapes: Shapes, schedule: CompressionSchedule
    ) -> None:
        self._schedule = schedule
        self._cache, self._table, self._sizes = cache, cache.table, sizes
        self._pacing = Pacing(shapes, sizes.chunk_size)
        self._page_size = sizes.memory.page_size
        self.max_rows = min(sizes.max_seqs, shapes.rows)
        self.preemptions = 0
        self.waiting = WaitingJobs()
        self.running: list[Job] = []
        # Computed prompts, with how many of their samples have yet to fork from them.
        self._parents: collections.Counter[Sequence] = collections.Counter()
        self._reserved = dict.fromkeys(sizes.num_pages, 0)
        self._spare = 0  # Pages that repeats of the last step may take.

    def add(self, jobs: list[Job], parent: Sequence | None = None) -> None:
        """Queues jobs. Their ``parent`` is held until they have forked, and is then cached."""
        for job in jobs:
            self.waiting.add(job)
        if parent is not None and jobs:
            # Each new tenant may bring more of them, and the table has slots for only so many.
            if len(self._parents) == self.max_rows:
                self._cache.cache_prefix(self._parents.popitem()[0])
            self._parents[parent] = len(jobs)
        elif parent is not None:
            self._cache.cache_prefix(parent)

    def finish(self, job: Job) -> None:
        """Takes a job out of the batch. Its sequence is now the caller's."""
        self.running.remove(job)
        job.running = False
        if job.is_complete and not job.will_fork_samples:
            self.waiting.end_turn(job.tenant)

    def remove(self, requests: Collection[Request]) -> None:
        for job in (*self.running, *self.waiting):
            if job.request in requests:
                self._leave_parent(job)
                self._take_pages_from(job)
        self.running = [job for job in self.running if job.request not in requests]
        self.waiting.keep_only(lambda job: job.request not in requests)

    def requeue_running(self) -> None:
        """Makes every running job wait again, after the cache has been reset."""
        for job in list(self.running):
            job.backup = None
            self.finish(job)
            self.waiting.add(job)

    def make_room(self, enough: Callable[[], bool]) -> bool:
        """Frees pages between steps until there are ``enough``. Returns whether there are."""
        self._spare = -1
        return self._until(
            enough,
            lambda: self._cache.evict() or self._preempt(self.running) or self._drop_parent(),
        )

    def make_room_for(self, job: Job, enough: Callable[[], bool]) -> bool:
        """Does what ``make_room`` does for a running job, to which only later ones give way."""
        self._spare, self._reserved = -1, dict.fromkeys(self._reserved, 0)
        return self._until(enough, lambda: self._cache.evict() or self._relieve(job))

    def give_way(self, job: Job) -> bool:
        """Preempts a job, unless it is the oldest. Returns whether it did."""
        return job is not self.running[0] and self._preempt([job])

    def schedule(self) -> list[Row]:
        """Returns the next step's rows. If jobs are running and none gets a row, see ``stuck``."""
        self._reserved = dict.fromkeys(self._reserved, 0)
        rows: list[Row] = []
        self._make_way_for_the_least_served()
        self._sort_running()
        newcomers = list(itertools.islice(self.waiting, self.max_rows - len(self.running)))
        budget, preemptions = self._pacing.budget(self.running, newcomers), self.preemptions
        candidates = self._candidates()
        while budget:
            place = len(rows)
            has_room = budget > len(self.running) - place and self.preemptions == preemptions
            if has_room and self._admit_at(place, candidates):
                candidates = self._candidates()
            elif place == len(self.running):
                break
            # It leaves a token for each later job, so that no reply misses a step.
            job, *later = self.running[place:]
            most, unadmitted = budget - len(later), (x for x in newcomers if not x.running)
            most -= self._pacing.for_short_prompts(job, itertools.chain(later, unadmitted), most)
            if not (count := self._reserve(job, most)):
                break
            start = job.sequence.num_computed
            rows.append(Row(job, start, start + count))
            budget -= count
        self._sort_running()
        # A step leaves each of its rows a state of its own, so a repeat needs none.
        self._spare = min(map(self._available, self._sizes.memory.spec.groups), default=sys.maxsize)
        return rows

    def still_holds(self, rows: list[Row]) -> bool:
        """Returns whether the last schedule can still run: no job left, and no page was taken."""
        return self._spare >= 0 and all(row.job.running for row in rows)

    def repeat(self, rows: list[Row]) -> list[Row]:
        """Returns the step after these rows if it is surely one more token for each, or no rows."""
        may_admit = self.waiting and (len(rows) < self.max_rows or self._claim())
        if len(rows) < len(self.running) or may_admit:
            return []
        self._spare -= sum(row.end % self._page_size == 0 for row in rows)
        going_on = all(
            job.running and job.is_sampling and job.sequence.is_computed and job.max_tokens_left > 1
            for job in (row.job for row in rows)
        )
        if self._spare < 0 or not going_on:
            return []
        return [Row(row.job, row.end, row.end + 1) for row in rows]

    def reserve_guesses(self, row: Row, wanted: int) -> int:
        """Reserves pages for guesses after a scheduled row, and returns for how many.

        Cached prefixes give way to them, but no job does.
        """
        sequence, memory = row.job.sequence, self._sizes.memory

        def extra_pages(group: str, count: int) -> int:
            pages = self._new_pages(group, sequence, row.size + count)
            pages -= self._new_pages(group, sequence, row.size)
            if memory.spec.states:  # Its backup will share its state, and any partly filled page.
                is_partial = row.start % memory.tokens_per_page(group) != 0
                pages += is_partial and not self._copies(group, sequence)
            return pages

        def fits(count: int) -> bool:
            return all(extra_pages(x, count) <= self._available(x) for x in self._reserved)

        self._until(lambda: fits(wanted), self._cache.evict_replaceable)
        if count := next(filter(fits, range(wanted, 0, -1)), 0):
            for group in self._reserved:
                self._reserved[group] += extra_pages(group, count)
        return count

    def stuck(self) -> tuple[Request, OutOfPages]:
        """Returns the request that found no page after all else gave way, and its error."""
        job, sizes = self.running[0], self._sizes
        free = ", ".join(
            f"{self._available(group)} of {total} {group}"
            for group, total in sizes.num_pages.items()
        )
        needs = f"a sequence of {job.length:,} tokens needs another page"
        if job.sequence.lacks_its_past:
            each = (f"{n:,} {group}" for group, n in _pages_of_past(job).items())
            needs = f"the past needs {' and '.join(each)} pages"
        return job.request, OutOfPages(
            f"{needs}, but with "
            f"{len(self._cache.contexts):,} contexts open only {free} pages are free: "
            f"close some contexts, or raise kv_memory or num_pages{memory_advice()}"
        )

    def _rows_by_tenant(self) -> collections.Counter[Hashable]:
        return collections.Counter(job.request.tenant for job in self.running)

    def _sort_running(self) -> None:
        ranks: dict[Hashable, Iterator[int]] = collections.defaultdict(itertools.count)
        self.running.sort()
        for job in self.running:
            job.rank = next(ranks[job.request.tenant])
        self.running.sort(key=lambda job: job.rank)

    def _candidates(self) -> list[Job]:
        """Returns the jobs that may take a free row: the least served, and then the oldest."""
        if not self.waiting or len(self.running) == self.max_rows:
            return []
        rows = self._rows_by_tenant()
        jobs = list(dict.fromkeys((self.waiting.least_served(rows), self.waiting.oldest)))
        for job in jobs:
            job.rank = rows[job.tenant]
        return jobs

    def _admit_at(self, place: int, candidates: list[Job]) -> bool:
        """Starts a candidate that goes before the running job at ``place``. Each has one try."""
        upcoming = self.running[place : place + 1]
        while candidates and all(candidates[0].goes_before(x) for x in upcoming):
            if self._admit(job := candidates.pop(0)):
                self.running.insert(place, job)
                return True
        return False

    def _claim(self) -> tuple[Job, list[Job]] | None:
        """Returns a waiting job whose tenant lacks its share, and the jobs that it may displace."""
        rows = self._rows_by_tenant()
        job = self.waiting.least_served(rows)
        if max(rows.values(), default=0) <= (share := rows[job.tenant] + 1):
            return None
        self._sort_running()
        surplus = [x for x in self.running if x.rank >= share and x.sequence.history.can_replay]
        return (job, surplus) if surplus else None

    def _make_way_for_the_least_served(self) -> None:
        """Frees a row and pages for one job, from tenants that have more than their share."""
        if not (self.waiting and (claim := self._claim())):
            return
        job, surplus = claim
        source, length, _ = self._find_start(job)
        if self._longer_prefix_is_coming(job, length):
            return
        self._evict_for(job, source, length)
        lacking, displaced = self._lacking(job, length), list[Job]()
        while len(self.running) - len(displaced) == self.max_rows or max(lacking.values()) > 0:
            if not surplus:
                return  # They would give way in vain.
            displaced.append(other := surplus.pop())
            if max(lacking.values()) > 0:
                assert other.sequence.slot is not None
                freed = self._table.unshared_pages(other.sequence.slot)
                lacking = {group: pages - freed[group] for group, pages in lacking.items()}
        for other in displaced:
            # Unless its pages are needed, it will go on from this copy.
            self._cache.cache_copy(other.sequence, other.sequence.num_computed)
            self._preempt([other])

    def _lacking(self, job: Job, length: int) -> dict[str, int]:
        """Returns the pages that a job needs past ``length`` tokens, less the free ones."""
        pages = -(-job.length // self._page_size) - length // self._page_size
        bounds = {group: self._sizes.memory.max_pages(group) or pages for group in self._reserved}
        needed = {group: min(pages, most) for group, most in bounds.items()}
        if length < (start := job.sequence.history.start):
            later = pages - -(-start // self._page_size)
            needed = {x: max(n, min(n + later, bounds[x])) for x, n in _pages_of_past(job).items()}
        return {group: count - self._available(group) for group, count in needed.items()}

    def _evict_for(self, job: Job, source: Sequence | None, length: int) -> bool:
        """Evicts cached prefixes until a job that starts from ``source`` fits."""
        return self._until(
            lambda: max(self._lacking(job, length).values()) <= 0,
            lambda: self._cache.evict(spare=source),
        )

    def _admit(self, job: Job) -> bool:
        """Starts a waiting job, if what it has to compute fits beside the others."""
        sequence = job.sequence
        source, length, seen = self._find_start(job)
        if self._longer_prefix_is_coming(job, length):
            return False
        if self.running and not self._evict_for(job, source, length):
            return False
        if source is not None and source is job.replaces and not self._sizes.memory.releases:
            # A truncation can undo the edit, so the context need not stay behind as a backup.
            self._cache.move(source, sequence)
            self._cache.truncate(sequence, length)
        else:
            self._cache.allocate(sequence, source, length)
        if source is not None and self._sizes.memory.spec.states:
            self._start_from_state(job, source)
        job.running, job.cache_at = True, seen if seen > length else 0
        if job.request.num_cached_tokens is None:
            job.request.num_cached_tokens = length
        self._leave_parent(job)
        self.waiting.take(job)
        return True

    def _start_from_state(self, job: Job, source: Sequence) -> None:
        """Gives a job that has forked ``source`` its snapshots, and its output if it has all."""
        sequence, cache = job.sequence, self._cache
        hidden = source.hidden if source.num_computed == len(source.token_ids) else None
        if not sequence.num_pending:
            sequence.hidden = hidden
        cache.add_snapshots(sequence, [*(job.source.snapshots if job.source else ()), source])
        if job.leaves_context:
            cache.take_snapshot(sequence, hidden)

    def _longest_match(self, job: Job) -> Match[Sequence]:
        """Returns what to reuse. A state cannot go back for its last output, but may have it."""
        sequence, length = job.sequence, job.length
        if self._sizes.memory.spec.states and not (job.sample or job.request.logit_positions):
            twin, matched, _ = match = self._cache.find(sequence, length, job.source)
            if twin and twin.hidden is not None and matched == len(twin.token_ids) == length:
                return match
        return self._cache.find(sequence, job.reusable, job.source)

    def _find_start(self, job: Job) -> Match[Sequence]:
        """Returns the longest prefix to reuse that skips no query which a later edit will read."""
        match = longest = self._longest_match(job)
        while (limit := self._most_to_reuse(job, match)) < match.length:
            checkpoint = self._cache.find_checkpoint(job.sequence, match.length)
            if self._most_to_reuse(job, checkpoint) == checkpoint.length > limit:
                match = checkpoint
            else:
                match = self._cache.find(job.sequence, limit, job.source)
        # Where it branches from another prompt, a third may want its sums.
        wants_checkpoint = self._schedule.reads.from_start and job.replaces is None
        return match._replace(seen=longest.seen) if wants_checkpoint else match

    def _most_to_reuse(self, job: Job, match: Match[Sequence]) -> int:
        """Returns a match's length if the job can start from it, and else a length to try."""
        source, length, _ = match
        if source is None:
            return length
        if self._schedule.compresses_at(length) and not source.edited_at:
            return length - 1  # It was cached before that edit, which only a step brings on.
        needed = self._schedule.queries_needed(job, length, source.num_applied)
        if not needed or source.has_observed(*needed, length):
            return length
        return min(length, max(needed.first, job.sequence.history.start))

    def _longer_prefix_is_coming(self, job: Job, length: int) -> bool:
        """Returns whether a running prompt will soon cache over ``length`` tokens of this one."""
        end = (length // self._page_size + 1) * self._page_size
        if not (self._cache.prefix_cache and job.will_fork_samples and end <= job.reusable):
            return False
        prefix = job.sequence.token_ids[:end]
        prompts = (other.sequence for other in self.running if other.will_fork_samples)
        is_cached_first = self._sizes.memory.method is not None  # Before its edits.
        cacheable = (
            x for x in prompts if x.is_cacheable and (is_cached_first or not x.history.edits)
        )
        return any(x.salt == job.sequence.salt and x.token_ids[:end] == prefix for x in cacheable)

    def _reserve(self, job: Job, budget: int) -> int:
        """Reserves pages for as many of the job's tokens as it can, and returns how many."""
        if job.sequence.lacks_its_past and not self._load_past(job):
            return 0
        sequence, start = job.sequence, job.sequence.num_computed
        to_limits = (limit - start for limit in self._schedule.chunk_limits(job))
        wanted = min(sequence.num_pending, budget, *to_limits)
        if self._room(sequence) < wanted:
            self._table.flush()
            # A smaller step is better than an empty cache, up to a point.
            least = min(wanted, self._sizes.quarter_of_pools)
            self._until(lambda: self._room(sequence) >= least, self._cache.evict)
            self._until(lambda: self._room(sequence) > 0, lambda: self._relieve(job))
        if count := min(wanted, self._room(sequence)):
            for group in self._reserved:
                self._reserved[group] += self._new_pages(group, sequence, count)
                self._reserved[group] += self._copies(group, sequence)
        return count

    def _load_past(self, job: Job) -> bool:
        """Makes room for a job's past and writes it. Returns False if there is no room."""
        if has_room := self._until(
            lambda: all(self._available(x) >= n for x, n in _pages_of_past(job).items()),
            lambda: self._cache.evict() or self._relieve(job),
        ):
            self._cache.load_past(job.sequence)
        return has_room

    def _until(self, enough: Callable[[], bool], free_something: Callable[[], bool]) -> bool:
        """Frees things until there is ``enough``, after counting the queued frees."""
        while not enough():
            if not (self._table.flush() or free_something()):
                return False
        return True

    def _room(self, sequence: Sequence) -> int:
        """Returns how many tokens the free pages let a sequence append."""
        return self._cache.room(sequence, self._reserved)

    def _available(self, group: str) -> int:
        return self._table.free_pages(group) - self._reserved[group]

    def _copies(self, group: str, sequence: Sequence) -> int:
        assert sequence.slot is not None
        return int(self._table.may_copy_tail(group, sequence.slot, sequence.num_computed))

    def _new_pages(self, group: str, sequence: Sequence, count: int) -> int:
        length, size = sequence.num_computed, self._sizes.memory.tokens_per_page(group)
        return -(-(length + count) // size) + -length // size

    def _relieve(self, job: Job) -> bool:
        """Frees something for a job that has no page. Only the oldest may use the last resorts."""
        place = self.running.index(job)
        if self._preempt(self.running[place + 1 :]):
            return True
        return place == 0 and (
            self._cache.evict() or self._drop_parent() or self._drop_backups(job)
        )

    def _preempt(self, jobs: list[Job]) -> bool:
        """Preempts the last of these jobs, to be recomputed. Returns False if there is none."""
        if not jobs:
            return False
        self._take_pages_from(last := jobs[-1])
        self.running.remove(last)
        self.waiting.add(last)
        self.preemptions += 1
        return True

    def _take_pages_from(self, job: Job) -> None:
        if job.backup is not None:
            self._cache.release(job.backup)
            job.backup = None
        self._cache.discard(job.sequence, job.replaces)
        job.running = False

    def _drop_parent(self) -> bool:
        """Frees a computed prompt. Its samples that have not forked will compute it again."""
        if not self._parents:
            return False
        self._cache.release(self._parents.popitem()[0])
        return True

    def _drop_backups(self, job: Job) -> bool:
        """Frees the old state of contexts that are being edited, but only if the edits then fit."""
        edited = [request.edited_context for request in job.group]
        # A context whose edit is still waiting is not a backup: it is where that edit starts.
        unstarted = [other.replaces for other in self.waiting]
        backups = [x for x in edited if x and x.slot is not None and x not in unstarted]
        backups = [x for x in backups if x.history.can_replay]
        freed = [self._table.unshared_pages(x.slot) for x in backups if x.slot is not None]
        growing = [(job.sequence, job.max_tokens_left)]
        for other in self.waiting:
            if other.group is job.group and (start := other.source):
                growing.append((start, max(other.max_tokens_left - start.num_computed, 0)))
        for group in self._reserved:
            unbounded = self._sizes.memory.keeps_everything(group)
            need = sum(
                self._new_pages(group, *x) for x in (growing if unbounded else [(job.sequence, 1)])
            )
            if self._available(group) + sum(pages[group] for pages in freed) < need:
                return False
        for backup in backups:
            self._cache.release(backup)
        return bool(backups)

    def _leave_parent(self, job: Job) -> None:
        if (parent := job.source) is not None and parent in self._parents:
            job.source = None
            self._parents[parent] -= 1
            if not self._parents[parent]:
                del self._parents[parent]
                self._cache.cache_prefix(parent)


def _pages_of_past(job: Job) -> dict[str, int]:
    past = job.sequence.history.past
    return {group: int(row.size) for group, row in past.rows.items()} if past else {}
