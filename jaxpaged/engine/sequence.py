"""Tokens and their edits, and how much of them the cache holds."""

import dataclasses
from typing import Annotated, NamedTuple

from jax import Array

from jaxpaged.cache.compression.observation import Observation
from jaxpaged.cache.compression.reads import Reads
from jaxpaged.engine.history import Edit, History

Hidden = Annotated[Array, "1 hidden"]


class NextTurn(NamedTuple):
    """How a chat's next prompt will begin."""

    start: int  # After a user's message, it has only this many tokens of the present one.
    may_go_on: bool  # After a tool's result, it may have them all, and the reply too.


@dataclasses.dataclass(eq=False)
class Sequence:
    """Tokens and their history, from which all its other fields can be computed again."""

    token_ids: list[int]
    history: History = History()
    salt: str | None = None  # The part of the prefix cache that it reads and joins.
    next_turn: NextTurn | None = None
    starts_turn: bool = False  # It is a snapshot that was taken for a chat's next turn.
    slot: int | None = None  # Its row in the page table.
    num_computed: int = 0  # The cache holds this many of its first tokens,
    num_applied: int = 0  # with this many of its edits.
    edited_at: int = 0  # The length at which its KV was last edited, or its past ends.
    compression_is_due: bool = False  # It has just reached a multiple of the retention's interval.
    observation: Observation | None = None  # Up to its last computed token.
    hidden: Hidden | None = None  # The model's output after the last token,
    hidden_at_edit: Hidden | None = None  # and at `edited_at`, where a step cannot get it again.
    snapshots: tuple["Sequence", ...] = ()  # Its earlier states, some of which may have given way.

    @property
    def own_ids(self) -> list[int]:
        """A copy of the tokens that follow its past."""
        return self.token_ids[self.history.start :]

    @property
    def is_empty(self) -> bool:
        """Whether it has no token, though it may have a past."""
        return len(self.token_ids) == self.history.start

    @property
    def lacks_its_past(self) -> bool:
        return self.num_computed < self.history.start

    @property
    def num_pending(self) -> int:
        """The tokens that the cache lacks. It is negative while the cache holds guesses."""
        return len(self.token_ids) - self.num_computed

    def pending_ids(self, most: int) -> list[int]:
        return self.token_ids[self.num_computed : self.num_computed + most]

    @property
    def next_edit(self) -> Edit | None:
        return next(iter(self.history.edits[self.num_applied :]), None)

    @property
    def edit_is_due(self) -> bool:
        edit = self.next_edit
        return self.compression_is_due or (edit is not None and edit.length == self.num_computed)

    @property
    def is_computed(self) -> bool:
        return not (self.num_pending or self.edit_is_due)

    @property
    def can_draw(self) -> bool:
        """Whether its next token can be drawn with no step."""
        return self.hidden is not None and self.is_computed

    @property
    def is_cacheable(self) -> bool:
        """Whether its tokens alone decide what the cache holds of it."""
        is_sparse = self.history.is_sparse(self.num_computed - 1)
        return not (self.edited_at or self.history.past or is_sparse)

    @property
    def is_irreplaceable(self) -> bool:
        """Whether it stands at an edit that cannot be made again, as a restored one may."""
        return self.num_computed == self.edited_at and not self.history.can_replay

    def is_same_as(self, other: "Sequence") -> bool:
        return self.history == other.history and self.token_ids == other.token_ids

    def can_share(self, source: "Sequence", limit: int) -> int:
        """Returns how many of a source's computed tokens, up to ``limit``, are its own too."""
        shared = self.history.shared_with(source.history, source.num_applied)
        length = min(limit, source.num_computed, shared)
        return length if source.token_ids[:length] == self.token_ids[:length] else 0

    def has_observed(self, reads: Reads, first: int, length: int) -> bool:
        """Returns whether ``reads`` was recorded of its queries from ``first`` to ``length``."""
        seen = self.observation
        if seen is None or length != self.num_computed or not seen.covers(reads):
            return False
        return int(seen.start) <= max(first, self.history.start)

    def start_from(self, source: "Sequence", length: int) -> None:
        """Records that it now shares the first ``length`` tokens of ``source`` in the cache."""
        self.observation = source.observation if length == source.num_computed else None
        self.num_computed, self.num_applied = length, source.num_applied
        self.edited_at, self.hidden_at_edit = source.edited_at, source.hidden_at_edit
        self.compression_is_due = False
        self.snapshots = tuple(x for x in source.snapshots if 0 < x.num_computed <= length)

    def forget(self) -> None:
        """Records that the cache no longer holds any of it."""
        self.slot = None
        self.start_from(Sequence([]), 0)
