"""How many tokens a step may hold. Long steps serve prompts best, and short ones serve replies.

It goes by counts and never by the clock, since every host of a mesh must schedule alike.
"""

from collections.abc import Iterable

from jaxpaged.device import machine
from jaxpaged.engine.job import Job
from jaxpaged.engine.runner.shapes import Shapes, bucket

# A step that replies wait for holds this many tokens for each sequence under way. So it takes
# about this many times as long as decoding them all, at most.
TOKENS_PER_SEQUENCE = 4
# So many do not count. A few new prompts then leave the pace to the replies, and a crowd of them
# lengthens the steps, to be worked off sooner.
UNCOUNTED_SEQUENCES = 4
# A prompt with more chunks than this to go lets other tenants' short prompts in beside it.
LONG_PROMPT_CHUNKS = 4


class Pacing:
    """Sets each step's budget of tokens."""

    def __init__(self, shapes: Shapes, chunk_size: int) -> None:
        self._shapes, self._most = shapes, min(chunk_size, shapes.tokens[-1])
        self._weight_bound_rows = machine.current().weight_bound_rows

    def budget(self, running: list[Job], newcomers: list[Job]) -> int:
        """Returns the most tokens for the next step, which is at least one for each job."""
        jobs, most = running + newcomers, self._most
        if _prompts_would_stall_replies(jobs):
            counted = max(len(jobs) - UNCOUNTED_SEQUENCES, self._weight_bound_rows)
            most = min(most, TOKENS_PER_SEQUENCE * counted)
        if self._shapes.skips_padding:
            return most
        sizes, pending = self._shapes.tokens, min(sum(map(_num_pending, jobs)), most)
        size = bucket(sizes, pending)
        smaller = [x for x in sizes if 2 * len(jobs) <= x < size]
        if smaller and pending < 0.7 * size:
            return smaller[-1]  # Two small steps are quicker than one that is mostly padding.
        return min(bucket(sizes, most), self._most)  # Padding would take as long as tokens.

    def for_short_prompts(self, job: Job, later: Iterable[Job], budget: int) -> int:
        """Returns how much of ``budget``, up to half, a long prompt leaves to ``later`` jobs."""
        if (length := _num_pending(job)) <= LONG_PROMPT_CHUNKS * self._most:
            return 0
        others = (_num_pending(x) - x.running for x in later if x.tenant != job.tenant)
        return min(sum(x for x in others if 2 * x <= length), budget // 2)


def _prompts_would_stall_replies(jobs: list[Job]) -> bool:
    """Whether a reply would wait for tokens that are not of its own batch.

    A streamed reply has no batch. Any other is wanted only whole, so it gains by full steps for
    its caller's prompts, and for those that were there before it began.
    """
    replies = sorted((job for job in jobs if job.is_sampling), key=lambda job: job.began)
    if any(reply.request.is_streamed for reply in replies):
        return len(jobs) > 1
    first_began = {reply.request.caller: reply.began for reply in reversed(replies)}
    return any(
        job.request.caller != caller and job.arrival > began
        for job in jobs
        if _num_pending(job) > 1
        for caller, began in first_began.items()
    )


def _num_pending(job: Job) -> int:
    """Returns the tokens that a job has to compute. For one that waits, it is an upper bound."""
    if job.running:
        return job.sequence.num_pending
    shared = job.source.num_computed if job.source else 0
    return job.length - min(shared, job.reusable)
