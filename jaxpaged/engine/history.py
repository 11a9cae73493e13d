"""A sequence's edits. With its tokens, they are enough to compute its cache again."""

import dataclasses
import sys
from typing import NamedTuple

from jaxpaged.cache.compression.frozen import FrozenCompression
from jaxpaged.cache.compression.tokens import MAX_QUERIES, Reads
from jaxpaged.cache.protocols import Compression
from jaxpaged.engine.recorded_transform import RecordedTransform


class Unsaved(NamedTuple):
    """Stands, in a restored context, for a function of the user's own, which no save holds."""

    is_compression: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Edit:
    """A compression or a transform, as it was when the user passed it."""

    length: int  # It is applied once this many tokens are computed.
    change: FrozenCompression | RecordedTransform | Unsaved
    method: Compression | None = None  # What the user passed, for a save to name.
    dropped: int = 0  # At least this many tokens give their room back.

    @classmethod
    def compression(cls, length: int, method: Compression, frozen: FrozenCompression) -> "Edit":
        return cls(length, frozen, method=method, dropped=max(length - frozen.most_kept, 0))

    @property
    def reads(self) -> Reads:
        """What must be recorded of the queries before it."""
        change = self.change
        return rounded_up(change.reads) if isinstance(change, FrozenCompression) else Reads()

    @property
    def is_compression(self) -> bool:
        return self.method is not None or self.change == Unsaved(is_compression=True)


@dataclasses.dataclass(frozen=True)
class History:
    """The edits of a sequence. Those at a retention's interval follow from its length."""

    edits: tuple[Edit, ...] = ()
    sparse_from: int | None = None  # Under sparse attention, the end of the prompt.

    def then(self, edit: Edit) -> "History":
        return History((*self.edits, edit), self.sparse_from)

    def until(self, length: int) -> "History":
        """Returns the history after a rewind, which keeps the edits made at that very length."""
        sparse_from = None if self.sparse_from is None else min(self.sparse_from, length)
        return History(tuple(x for x in self.edits if x.length <= length), sparse_from)

    @property
    def dense_length(self) -> int:
        return sys.maxsize if self.sparse_from is None else self.sparse_from

    def is_sparse(self, position: int) -> bool:
        return position >= self.dense_length

    def shared_with(self, other: "History", num_applied: int) -> int:
        """Returns how many tokens it can take from a sequence with that many of ``other``'s edits.

        It stops short of its own next edit, so that an edit always follows a step.
        """
        if self.edits[:num_applied] != other.edits[:num_applied]:
            return 0
        limits = [edit.length - 1 for edit in self.edits[num_applied : num_applied + 1]]
        if self.sparse_from != other.sparse_from:
            limits.append(min(self.dense_length, other.dense_length))
        return min(limits, default=sys.maxsize)

    @property
    def dropped(self) -> int:
        return max((edit.dropped for edit in self.edits), default=0)

    @property
    def can_replay(self) -> bool:
        return not any(isinstance(edit.change, Unsaved) for edit in self.edits)


def rounded_up(reads: Reads) -> Reads:
    """Returns more than a score reads, so that one observation and one program serve many."""
    return Reads(MAX_QUERIES if reads.queries else 0, reads.totals)
