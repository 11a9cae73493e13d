"""A sequence's past and edits. With its tokens, they are enough to compute its cache again."""

import dataclasses
import functools
import operator
import sys
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import numpy as np

from jaxpaged.cache.compression.frozen import FrozenCompression
from jaxpaged.cache.compression.frozen_score import FrozenScore
from jaxpaged.cache.compression.reads import MAX_QUERIES, Reads
from jaxpaged.cache.compression.tokens import Probe
from jaxpaged.cache.past.paged import PagedPast
from jaxpaged.cache.protocols import Compression
from jaxpaged.engine.recorded_transform import RecordedTransform

IN_PAST = -1  # Stands for a token's id at each position that a past covers.


class Scoring(NamedTuple):
    """A score as it was when the user passed it, with the probes that it runs on one sequence."""

    score: FrozenScore
    probes: tuple[Probe, ...]

    @property
    def reads(self) -> Reads:
        """What must be recorded of the sequence's tokens."""
        return rounded_up(self.score.context_reads)


class Unsaved(NamedTuple):
    """Stands, in a restored context, for a function of the user's own, which no save holds."""

    is_compression: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Edit:
    """A compression or a transform, as it was when the user passed it."""

    length: int  # It is applied once this many tokens are computed.
    change: FrozenCompression | RecordedTransform | Unsaved
    method: Compression | None = None  # What the user passed, for a save to name.
    probes: tuple[Probe, ...] = ()
    dropped: int = 0  # At least this many tokens give their room back,
    shortened: int = 0  # and every head loses at least this many.
    # What a mask or an array of scores kept, by `np.packbits`. A save holds this in their place.
    kept_bits: Annotated[np.ndarray, "layers kv_heads bytes"] | None = None

    @property
    def reads(self) -> Reads:
        """What must be recorded of the tokens before it."""
        if not isinstance(self.change, FrozenCompression):
            return Reads()
        return rounded_up(self.change.score.context_reads)

    @property
    def is_compression(self) -> bool:
        return self.method is not None or self.change == Unsaved(is_compression=True)


@dataclasses.dataclass(frozen=True)
class History:
    """The past and edits of a sequence. Those at a retention's interval follow from its length."""

    edits: tuple[Edit, ...] = ()
    sparse_from: int | None = None  # Under sparse attention, the end of the prompt.
    past: PagedPast | None = None  # What the cache starts as.

    @property
    def start(self) -> int:
        """The position of the sequence's first token. Its list has ``IN_PAST`` for those before."""
        return self.past.length if self.past else 0

    def then(self, *edits: Edit) -> "History":
        return dataclasses.replace(self, edits=(*self.edits, *edits))

    def until(self, length: int) -> "History":
        """Returns the history after a rewind, which keeps the edits made at that very length."""
        sparse_from = None if self.sparse_from is None else min(self.sparse_from, length)
        return History(tuple(x for x in self.edits if x.length <= length), sparse_from, self.past)

    @property
    def dense_length(self) -> int:
        return sys.maxsize if self.sparse_from is None else self.sparse_from

    def is_sparse(self, position: int) -> bool:
        return position >= self.dense_length

    def shared_with(self, other: "History", num_applied: int) -> int:
        """Returns how many tokens it can take from a sequence with that many of ``other``'s edits.

        It stops short of its own next edit, so that an edit always follows a step.
        """
        if self.past is not other.past or self.edits[:num_applied] != other.edits[:num_applied]:
            return 0
        limits = [edit.length - 1 for edit in self.edits[num_applied : num_applied + 1]]
        if self.sparse_from != other.sparse_from:
            limits.append(min(self.dense_length, other.dense_length))
        return min(limits, default=sys.maxsize)

    @property
    def surplus(self) -> int:
        """That of its past, until an edit leaves every head with fewer keys than positions."""
        is_cut = any(edit.shortened for edit in self.edits)
        return self.past.surplus if self.past and not is_cut else 0

    @property
    def dropped(self) -> int:
        """How many tokens need no room. A surplus makes it negative, as it does ``shortened``."""
        return -self.surplus or max((x.dropped for x in self._past_and_edits), default=0)

    @property
    def shortened(self) -> int:
        return -self.surplus or max((x.shortened for x in self._past_and_edits), default=0)

    @property
    def _past_and_edits(self) -> tuple[PagedPast | Edit, ...]:
        return (self.past, *self.edits) if self.past else self.edits

    @property
    def can_replay(self) -> bool:
        return not any(isinstance(edit.change, Unsaved) for edit in self.edits)


def rounded_up(reads: Reads) -> Reads:
    """Returns more than a score reads, so that one observation and one program serve many."""
    return dataclasses.replace(reads, queries=reads.queries and max(reads.queries, MAX_QUERIES))


def all_reads(each: Iterable[Reads]) -> Reads:
    return functools.reduce(operator.or_, each, Reads())
