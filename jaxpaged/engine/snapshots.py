"""Keeps the earlier states of each sequence that are worth most, for a model with recurrent layers.

A state cannot be truncated, so a rewind or a prefix hit starts from a *snapshot*: an idle fork of
the sequence as it was at some length. Snapshots are cached prefixes, and give way as those do.
"""

from collections.abc import Iterable

from jaxpaged.engine.cache_manager import CacheManager
from jaxpaged.engine.prefix_index import Match
from jaxpaged.engine.sequence import Hidden, Sequence

MOST_SNAPSHOTS = 4  # That one sequence keeps for itself.


class SnapshotManager(CacheManager):
    """A cache manager in which each sequence lists its snapshots. With no states, none has any."""

    def reset(self) -> None:
        super().reset()
        self._passing: dict[Sequence, None] = {}  # Snapshots that go once no sequence lists them.

    def release(self, sequence: Sequence) -> None:
        had_snapshots = bool(sequence.snapshots)
        self._passing.pop(sequence, None)
        super().release(sequence)
        if had_snapshots:
            self._release_unlisted()

    def find(self, sequence: Sequence, limit: int, source: Sequence | None) -> Match[Sequence]:
        """Also tries the source's snapshots, which the index lacks if they follow an edit."""
        match = super().find(sequence, limit, source)
        for snapshot in reversed(source.snapshots) if source else ():
            length = sequence.can_share(snapshot, limit)
            if length >= match.length and self.is_resident(snapshot, length):
                return self._used(Match(snapshot, length, 0))
        return match

    def cache_prefix(self, sequence: Sequence, is_checkpoint: bool = False) -> Sequence:
        prefix = super().cache_prefix(sequence, is_checkpoint)
        if self._memory.spec.states and prefix in self.cached:
            self._passing.pop(prefix, None)
            if prefix.hidden is None and prefix.token_ids == sequence.token_ids:
                prefix.hidden = sequence.hidden
            if turn := sequence.next_turn:  # That will want an earlier state, and maybe not this.
                self.find(prefix, turn.start, None)  # Which counts as a use.
                if not turn.may_go_on and prefix is sequence:
                    self._give_way_first(prefix)
        return prefix

    def cache_copy(
        self, sequence: Sequence, length: int, hidden: Hidden | None = None
    ) -> Sequence | None:
        prefix = super().cache_copy(sequence, length, hidden)
        if prefix and sequence.next_turn and sequence.next_turn.start == length:
            self._replace_earlier_turn(sequence, prefix)
        self.add_snapshots(sequence, [prefix])
        return prefix

    def take_snapshot(self, sequence: Sequence, hidden: Hidden | None) -> None:
        """Keeps a sequence's present state, for as long as it or a fork may return there."""
        if sequence.num_computed not in [x.num_computed for x in sequence.snapshots]:
            self.keep_snapshot(sequence, self._copy(sequence, sequence.num_computed, hidden))

    def keep_snapshot(self, sequence: Sequence, snapshot: Sequence) -> None:
        """Makes an idle sequence, which is an earlier state of this one, one of its snapshots."""
        snapshot.history, snapshot.snapshots = sequence.history, ()
        self.cached[snapshot] = self._passing[snapshot] = None
        if snapshot.is_cacheable:
            self.offer(snapshot)
        self.add_snapshots(sequence, [snapshot])
        self._trim()

    def add_snapshots(self, sequence: Sequence, candidates: Iterable[Sequence | None]) -> None:
        """Lists, as a sequence's snapshots, those cached prefixes that are its earlier states."""
        if not self._memory.spec.states:
            return
        length = sequence.num_computed
        earlier = [
            x
            for x in candidates
            if x in self.cached and x.num_computed == sequence.can_share(x, length)
        ]
        sequence.snapshots = thinned([*sequence.snapshots, *earlier], length)
        for snapshot in sequence.snapshots:
            self._used(Match(snapshot, 0, 0))
        self._release_unlisted()

    def drop_snapshots(self, sequence: Sequence) -> None:
        """Gives up a sequence's snapshots, and frees those that were kept for it alone."""
        had_any, sequence.snapshots = bool(sequence.snapshots), ()
        if had_any:
            self._release_unlisted()

    def _release_unlisted(self) -> None:
        if self._passing:
            listed = {x for sequence in self.by_slot.values() for x in sequence.snapshots}
            for snapshot in [x for x in self._passing if x not in listed]:
                self.release(snapshot)

    def _replace_earlier_turn(self, sequence: Sequence, snapshot: Sequence) -> None:
        """Lets a snapshot for a chat's next turn take the place of that for the present one."""
        for earlier in [x for x in sequence.snapshots if x.starts_turn and x in self.cached]:
            self._give_way_first(earlier)
        sequence.snapshots = tuple(x for x in sequence.snapshots if not x.starts_turn)
        snapshot.starts_turn, snapshot.snapshots = True, sequence.snapshots

    def _give_way_first(self, prefix: Sequence) -> None:
        self.cached = {prefix: None} | self.cached


def thinned(snapshots: list[Sequence], length: int) -> tuple[Sequence, ...]:
    """Returns those to keep for a sequence of that ``length``, oldest first.

    One is worth the tokens that it saves over the one before it, and less the further back it lies.
    """
    by_length = {x.num_computed: x for x in snapshots if x.slot is not None}
    kept = sorted(by_length)
    while len(kept) > MOST_SNAPSHOTS:
        pairs = zip([0, *kept], kept[:-1], strict=False)
        spare = [x for x in pairs if not by_length[x[1]].is_irreplaceable]
        kept.remove(min(spare, key=lambda x: (x[1] - x[0]) / (length - x[1] + 1))[1])
    return tuple(by_length[each] for each in kept)
