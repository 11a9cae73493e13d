"""Which sequence is in which slot, and the cached prefixes, which give way."""

from jaxpaged.engine.history import History
from jaxpaged.engine.prefix_index import Match, PrefixIndex
from jaxpaged.engine.runner.device_cache import DeviceCache
from jaxpaged.engine.sequence import Sequence


class CacheManager:
    """Assigns slots. A cached prefix is an idle sequence, which is reused by a truncated fork."""

    def __init__(self, table: DeviceCache, max_contexts: int, prefix_cache: bool) -> None:
        self.table, self.max_contexts, self.prefix_cache = table, max_contexts, prefix_cache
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

    def release(self, sequence: Sequence) -> None:
        self._index.remove(sequence)
        self.cached.pop(sequence, None)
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
        token_ids, history = sequence.token_ids, sequence.history
        if source is not None:
            length = min(
                limit, source.num_computed, history.shared_with(source.history, source.num_applied)
            )
            if self.is_resident(source, length) and source.token_ids[:length] == token_ids[:length]:
                return Match(source, length, 0)
        limit = min(limit, history.shared_with(History(), 0))
        match = self._index.find(token_ids, limit, sequence.salt)
        if match.entry in self.cached:
            self.cached[match.entry] = self.cached.pop(match.entry)
        return match

    def cache_prefix(self, sequence: Sequence) -> None:
        """Keeps a sequence that nothing else needs as a cached prefix, or else frees it."""
        length = sequence.num_computed if sequence.is_cacheable else 0
        sequence.history, sequence.observation = History(), None
        twin, matched, _ = self.find(sequence, length, None)
        repeated = twin in self.cached and twin.num_computed == matched == length
        if self.prefix_cache and length and not repeated:
            self.cached[sequence] = None
            self.offer(sequence)
            self._trim()
        else:
            self.release(sequence)

    def cache_copy(self, sequence: Sequence, length: int) -> None:
        """Caches the first ``length`` tokens of a sequence that is still in use."""
        if sequence.is_cacheable:
            copy = Sequence(sequence.token_ids[:length], salt=sequence.salt)
            self.allocate(copy, sequence, length)
            self.cache_prefix(copy)

    def evict(self, spare: Sequence | None = None) -> bool:
        """Frees the least recently used cached prefix, if there is one."""
        victim = next((sequence for sequence in self.cached if sequence is not spare), None)
        if victim is not None:
            self.release(victim)
        return victim is not None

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
