"""Which sequence is in which slot, and the cached prefixes, which give way."""

import itertools
from collections.abc import Mapping

from jaxpaged.cache.pools.arrays import count_bytes
from jaxpaged.engine.history import History
from jaxpaged.engine.prefix_index import Match, PrefixIndex
from jaxpaged.engine.runner.device_cache import DeviceCache
from jaxpaged.engine.sequence import Hidden, Sequence
from jaxpaged.engine.sizing import Sizes

# Checkpoints lie outside the pools, and may take this small a part of their bytes again,
_POOLS_PER_CHECKPOINTS = 8
_FEWEST_CHECKPOINTS = 5  # or as much as those of one prompt take.


class CacheManager:
    """Assigns slots. A cached prefix is an idle sequence, which is reused by a truncated fork."""

    def __init__(self, table: DeviceCache, sizes: Sizes) -> None:
        self.table, config = table, sizes.config
        self.max_contexts, self.prefix_cache = config.max_contexts, config.prefix_cache
        self._checkpoint_room = sizes.memory.pool_bytes(sizes.num_pages) // _POOLS_PER_CHECKPOINTS
        self._memory = sizes.memory
        self.contexts: dict[Sequence, None] = {}  # Ordered, as several hosts must agree.
        self.by_slot: dict[int, Sequence] = {}
        self.reset()

    def reset(self) -> None:
        """Forgets what the pools held. Every sequence keeps its tokens."""
        for sequence in (*self.by_slot.values(), *self.contexts):
            sequence.forget()
            sequence.hidden = None
        self.by_slot = {}
        self.free_slots = list(range(self.table.num_slots))[::-1]
        self.cached: dict[Sequence, None] = {}  # Least recently used first.
        self._index = PrefixIndex[Sequence](self.table.page_size)
        # The cached prefixes that have a score's sums up to their ends, with the bytes of those.
        self._checkpoints: dict[Sequence, int] = {}
        self._checkpoint_index = PrefixIndex[Sequence](self.table.page_size)

    def allocate(self, sequence: Sequence, source: Sequence | None = None, length: int = 0) -> int:
        """Gives ``sequence`` a slot that shares the first ``length`` tokens of ``source``."""
        if not self.free_slots:
            self.evict(spare=source)
        slot = sequence.slot = self.free_slots.pop()
        self.by_slot[slot] = sequence
        if source is not None and source.slot is not None and length:
            self.table.share(source.slot, slot, length)
            sequence.start_from(source, length)
        return slot

    def load_past(self, sequence: Sequence) -> None:
        """Writes its past into a sequence's empty slot. The pages must be free."""
        past = sequence.history.past
        assert sequence.slot is not None and past is not None
        self.table.load_past(sequence.slot, past)
        sequence.num_computed = sequence.edited_at = past.length

    def release(self, sequence: Sequence) -> None:
        self._index.remove(sequence)
        self.cached.pop(sequence, None)
        if self._checkpoints.pop(sequence, None):
            self._checkpoint_index.remove(sequence)
        if sequence.slot is not None:
            self.table.share(sequence.slot, sequence.slot, 0)
            del self.by_slot[sequence.slot]
            self.free_slots.append(sequence.slot)
        sequence.forget()

    def move(self, source: Sequence, destination: Sequence) -> None:
        """Gives one sequence's slot to another, with no work for the device."""
        self.release(destination)
        self._index.remove(source)
        if source.slot is not None:
            self.by_slot[source.slot] = destination
        destination.slot = source.slot
        destination.start_from(source, source.num_computed)
        source.forget()

    def room(self, sequence: Sequence, reserved: Mapping[str, int]) -> int:
        """Returns how many tokens a sequence can append, in the free pages less those reserved."""
        slot, length = sequence.slot, sequence.num_computed
        assert slot is not None

        def in_group(group: str) -> int:
            size, copies = (
                self._memory.tokens_per_page(group),
                self.table.may_copy_tail(group, slot, length),
            )
            pages = self.table.free_pages(group) - reserved[group] - copies
            return 0 if pages < 0 else pages * size + -length % size

        return min(map(in_group, reserved))

    def is_resident(self, sequence: Sequence, length: int) -> bool:
        """Returns whether a sequence still has every page that its first ``length`` tokens need."""
        if (
            sequence.slot is None
            or not max(sequence.edited_at, 1) <= length <= sequence.num_computed
        ):
            return False
        return length == sequence.num_computed or length >= self.table.floor(sequence.slot)

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Leaves at most ``length`` tokens in the cache: none, if those are not resident."""
        if sequence.slot is None or length >= sequence.num_computed:
            return
        if self.is_resident(sequence, length):
            self.table.share(sequence.slot, sequence.slot, length)
            sequence.start_from(sequence, length)
        else:
            self.release(sequence)

    def discard(self, sequence: Sequence, edited: Sequence | None = None) -> None:
        """Frees unfinished work. An ``edited`` context whose slot it took gets that back."""
        if edited is not None and edited.slot is None:
            # Short of a compression that is still due, since only a step brings that on again.
            settled = sequence.num_computed - sequence.compression_is_due
            self.truncate(sequence, min(settled, len(edited.token_ids)))
            self.move(sequence, edited)
            self.offer(edited)
        self.release(sequence)

    def offer(self, sequence: Sequence) -> None:
        """Lets later prompts reuse what an idle sequence holds, if its tokens alone decide that."""
        self._index.remove(sequence)
        if self.prefix_cache and sequence.slot is not None and not sequence.edited_at:
            dense = min(sequence.num_computed, sequence.history.dense_length)
            floor = self.table.floor(sequence.slot)
            self._index.add(sequence, sequence.token_ids[:dense], floor, sequence.salt)

    def find(self, sequence: Sequence, limit: int, source: Sequence | None) -> Match[Sequence]:
        """Returns the longest prefix to reuse, up to ``limit``, of ``source`` or the cache."""
        if source is not None and self.is_resident(
            source, length := sequence.can_share(source, limit)
        ):
            return Match(source, length, 0)
        limit = min(limit, sequence.history.shared_with(History(), 0))
        return self._used(self._index.find(sequence.token_ids, limit, sequence.salt))

    def find_checkpoint(self, sequence: Sequence, limit: int) -> Match[Sequence]:
        """Returns the longest cached prefix, up to ``limit``, that has an observation."""
        limit = min(limit, sequence.history.shared_with(History(), 0))
        return self._used(self._checkpoint_index.find(sequence.token_ids, limit, sequence.salt))

    def _used(self, match: Match[Sequence]) -> Match[Sequence]:
        if match.entry in self.cached:
            self.cached[match.entry] = self.cached.pop(match.entry)
        return match

    def cache_prefix(self, sequence: Sequence, is_checkpoint: bool = False) -> Sequence:
        """Keeps a sequence that nothing else needs as a cached prefix, or else frees it.

        Returns the prefix that stands for it, which is an earlier one if that is the same.
        """
        length = sequence.num_computed if sequence.is_cacheable else 0
        sequence.history = History()
        if is_checkpoint:
            twin, matched, _ = self.find_checkpoint(sequence, length)
        else:
            (twin, matched, _), sequence.observation = self.find(sequence, length, None), None
        repeated = twin in self.cached and twin.num_computed == matched == length
        if self.prefix_cache and length and not repeated:
            self.cached[sequence] = None
            self.offer(sequence)
            if is_checkpoint:
                self._checkpoints[sequence] = count_bytes(sequence.observation)
                self._checkpoint_index.add(sequence, sequence.token_ids, length, sequence.salt)
            self._trim()
            return sequence
        self.release(sequence)
        return twin if twin is not None and repeated else sequence

    def cache_copy(
        self, sequence: Sequence, length: int, hidden: Hidden | None = None
    ) -> Sequence | None:
        """Caches the first ``length`` tokens of a sequence that is still in use, if it may."""
        if not (self.prefix_cache and sequence.is_cacheable):
            return None
        copy = self._copy(sequence, length, hidden)
        seen = copy.observation
        return self.cache_prefix(copy, is_checkpoint=bool(seen and (seen.totals or seen.records)))

    def _copy(self, sequence: Sequence, length: int, hidden: Hidden | None) -> Sequence:
        copy = Sequence(sequence.token_ids[:length], salt=sequence.salt, hidden=hidden)
        self.allocate(copy, sequence, length)
        return copy

    def evict(self, spare: Sequence | None = None) -> bool:
        """Frees the least recently used cached prefix, if there is one."""
        first = (x for x in self.cached if not x.is_irreplaceable)
        victim = next((x for x in itertools.chain(first, self.cached) if x is not spare), None)
        if victim is not None:
            self.release(victim)
        return victim is not None

    def evict_replaceable(self) -> bool:
        """Does what ``evict`` does, but only for a prefix that can be computed again."""
        return any(not x.is_irreplaceable for x in self.cached) and self.evict()

    def clear(self) -> None:
        """Frees every cached prefix that can be computed again."""
        for prefix in [x for x in self.cached if not x.is_irreplaceable]:
            self.release(prefix)

    def open(self, sequence: Sequence) -> None:
        """Makes ``sequence`` a context, which is never evicted."""
        self.contexts[sequence] = None
        self.offer(sequence)
        self._trim()

    def close(self, context: Sequence) -> None:
        self.contexts.pop(context, None)
        self.release(context)

    def _trim(self) -> None:
        for _ in range(len(self.contexts) + len(self.cached) - self.max_contexts):
            self.evict()
        checkpoints = self._checkpoints
        while (
            len(checkpoints) > _FEWEST_CHECKPOINTS
            and sum(checkpoints.values()) > self._checkpoint_room
        ):
            self.release(next(x for x in self.cached if x in checkpoints))
