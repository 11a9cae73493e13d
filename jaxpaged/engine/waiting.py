"""The jobs that wait for a row, and whose turn it is."""

import bisect
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping

from jaxpaged.engine.job import Job


class WaitingJobs:
    """A queue for each tenant, oldest job first."""

    def __init__(self) -> None:
        self._by_tenant: dict[Hashable, list[Job]] = {}
        self._firsts: list[Job] = []  # The first job of each queue, oldest first.
        self._let_through: dict[Hashable, None] = {}  # Tenants that go before older ones.

    def __bool__(self) -> bool:
        return bool(self._firsts)

    def __len__(self) -> int:
        return sum(map(len, self._by_tenant.values()))

    def __iter__(self) -> Iterator[Job]:
        """Yields each tenant's first job, and then the others."""
        rests = (itertools.islice(self._by_tenant[x.tenant], 1, None) for x in self._firsts)
        return itertools.chain(self._firsts, itertools.chain.from_iterable(rests))

    def add(self, job: Job) -> None:
        bisect.insort(queue := self._by_tenant.setdefault(job.tenant, []), job)
        if queue[0] is job:
            if len(queue) > 1:
                self._firsts.remove(queue[1])
            bisect.insort(self._firsts, job)

    def take(self, job: Job) -> None:
        """Removes a job that is its tenant's first."""
        self._firsts.remove(job)
        del (queue := self._by_tenant[job.tenant])[0]
        if queue:
            bisect.insort(self._firsts, queue[0])
        else:
            del self._by_tenant[job.tenant]

    def keep_only(self, is_wanted: Callable[[Job], bool]) -> None:
        wanted = [job for job in self if is_wanted(job)]
        self._by_tenant, self._firsts = {}, []
        for job in wanted:
            self.add(job)

    @property
    def oldest(self) -> Job:
        return self._firsts[0]

    def least_served(self, rows: Mapping[Hashable, int]) -> Job:
        """Returns the first job of the tenant with the fewest ``rows``. The oldest wins ties."""
        self._let_through = {
            x: None for x in self._let_through if x in self._by_tenant or x in rows
        }
        ahead = [self._by_tenant[x][0] for x in self._let_through if x in self._by_tenant]
        # Among that many, one has no row, so the others need no look.
        jobs = ahead + self._firsts[: len(rows) + 1]
        return min(jobs, key=lambda job: rows.get(job.tenant, 0))

    def end_turn(self, tenant: Hashable) -> None:
        """Lets a much smaller tenant go ahead of one that has just finished a sequence.

        Otherwise a tenant that has one row would keep it to its end. Tenants of like size do not
        take turns, since each would then hold its prompt's pages, or compute it again.
        """
        self._let_through.pop(tenant, None)
        if tenant not in self._by_tenant:
            return
        most, others = self._size(tenant) // 2, (job.tenant for job in self._firsts)
        for other in others:
            if other not in self._let_through and self._size(other) <= most:
                self._let_through[other] = None
                return

    def _size(self, tenant: Hashable) -> int:
        """Estimates how many sequences a tenant has waiting."""
        first = (queue := self._by_tenant[tenant])[0]
        return len(queue) * (len(first.request.samples) if first.will_fork_samples else 1)
