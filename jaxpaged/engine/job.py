"""The scheduler's unit of work."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

from jaxpaged.engine.request import Outcome, Request
from jaxpaged.engine.sequence import Sequence
from jaxpaged.sampling.state import Sample


@dataclasses.dataclass(eq=False, kw_only=True)
class Job:
    """One sequence on its way through the model: a request's prompt, and then each sample."""

    request: Request
    sequence: Sequence
    source: Sequence | None  # A sequence to fork from, if it still has its pages.
    group: tuple[Request, ...]  # The requests that were added with its own.
    arrival: int
    index: int | None = None  # Of its sample, or None for the prompt.
    began: int = 0  # When its sample began, in the order of arrivals.
    running: bool = False
    rank: int = 0  # Set by the scheduler: how many of its tenant's jobs run ahead of it.
    cache_at: int = 0  # A branch point that other prompts have shared, to cache on the way.
    # While its guesses are verified, a fork that keeps its recurrent state from before them.
    backup: Sequence | None = None

    def __lt__(self, other: "Job") -> bool:
        return (self.arrival, self.index or 0) < (other.arrival, other.index or 0)

    def goes_before(self, other: "Job") -> bool:
        """Returns whether it comes first in a step, where tenants take turns by rank."""
        if self.tenant == other.tenant or self.rank == other.rank:
            return self < other
        return self.rank < other.rank

    @property
    def tenant(self) -> Hashable:
        return self.request.tenant

    @property
    def length(self) -> int:
        return len(self.sequence.token_ids)

    @property
    def sample(self) -> Sample | None:
        return None if self.index is None else self.request.samples[self.index]

    @property
    def is_sampling(self) -> bool:
        return self.sample is not None and self.sample.finish_reason is None

    @property
    def will_fork_samples(self) -> bool:
        return self.index is None and bool(self.request.samples)

    @property
    def leaves_context(self) -> bool:
        """Whether its request opens or replaces a context."""
        return self.request.outcome is not Outcome.CACHE

    @property
    def becomes_context(self) -> bool:
        """Whether its sequence will be a context, and so needs its last token computed too."""
        return self.leaves_context and not self.will_fork_samples

    @property
    def replaces(self) -> Sequence | None:
        """The context that its sequence will take the place of, if any."""
        return self.request.edited_context if self.becomes_context else None

    @property
    def is_complete(self) -> bool:
        """Whether nothing is left to compute. A due edit counts only if a token follows it."""
        if self.becomes_context or self.will_fork_samples:
            return not self.is_sampling and self.sequence.is_computed
        return not (self.is_sampling if self.sample else self.sequence.num_pending)

    @property
    def reusable(self) -> int:
        """The longest prefix that it can take from another sequence, since that gives no logits."""
        logit_positions = self.request.logit_positions
        return logit_positions.start if logit_positions else self.length - 1

    @property
    def max_tokens_left(self) -> int:
        """The most tokens that it may still append."""
        undrawn = self.sample.max_tokens - len(self.sample.token_ids) if self.sample else 0
        return self.sequence.num_pending + undrawn


class Row(NamedTuple):
    """A job's part in one step: the tokens from ``start`` to ``end``."""

    job: Job
    start: int
    end: int
    guesses: tuple[int, ...] = ()  # The last of those tokens, which its sequence does not have.

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def known_end(self) -> int:
        """The position of its first guess."""
        return self.end - len(self.guesses)

    @property
    def token_ids(self) -> list[int]:
        return [*self.job.sequence.token_ids[self.start : self.known_end], *self.guesses]

    @property
    def verdicts(self) -> list[bool]:
        """Whether each guess was right, as far as tokens have been drawn in their places."""
        drawn = self.job.sequence.token_ids[self.known_end : self.end]
        return [guess == token for guess, token in zip(self.guesses, drawn, strict=False)]

    def with_guesses(self, guesses: list[int]) -> "Row":
        return Row(self.job, self.start, self.end + len(guesses), tuple(guesses))
