"""Which sequence is in which slot, and the cached ones that give way."""

import dataclasses

import numpy as np

from jaxpaged.engine.prefix_index import Match, PrefixIndex
from jaxpaged.engine.runner import Runner


@dataclasses.dataclass(eq=False)
class Seq:
    """Its tokens are the truth. The cache holds the first ``length``; the rest can be computed."""

    tokens: list[int]
    slot: int | None = None
    length: int = 0
    hidden: np.ndarray | None = None  # The model's output after all the tokens, if known.

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.length


class Store:
    """A cached prefix is a parked sequence: reuse is a fork and a cut, and eviction is a free."""

    def __init__(self, runner: Runner, prefix_cache: bool) -> None:
        self.runner, self.prefix_cache = runner, prefix_cache
        self.contexts: dict[Seq, None] = {}
        self.seated: dict[int, Seq] = {}
        self.reset()

    def reset(self) -> None:
        """Forgets what the pools held. Contexts keep their tokens."""
        for seq in (*self.seated.values(), *self.contexts):
            seq.slot, seq.length, seq.hidden = None, 0, None
        self.seated = {}
        self.free_slots = list(range(self.runner.slots))[::-1]
        self.parked: dict[Seq, None] = {}  # Least recently used first.
        self._index = PrefixIndex[Seq](self.runner.sizes.needs.page_size)

    def floor(self, seq: Seq) -> int:
        """The shortest length, other than 0, that ``seq`` can be cut to."""
        return 0 if seq.slot is None else int(self.runner.ledger.floors[seq.slot])

    def seat(self, seq: Seq, source: Seq | None = None, length: int = 0) -> int:
        """Gives ``seq`` a slot that shares the first ``length`` tokens of ``source``."""
        if not self.free_slots:
            self.evict(spare=source)
        slot = seq.slot = self.free_slots.pop()
        self.seated[slot] = seq
        if source is not None and source.slot is not None and length:
            self.runner.share(source.slot, slot, length)
            seq.length = length
        return slot

    def release(self, seq: Seq) -> None:
        self.withdraw(seq)
        self.parked.pop(seq, None)
        if seq.slot is not None:
            self.runner.share(seq.slot, seq.slot, 0)
            del self.seated[seq.slot]
            self.free_slots.append(seq.slot)
        seq.slot, seq.length = None, 0

    def cut(self, seq: Seq, length: int) -> None:
        """Leaves at most ``length`` tokens in the cache: none, if that cut is not resident."""
        if seq.slot is None or length >= seq.length:
            return
        if length < max(self.floor(seq), 1):
            self.release(seq)
        else:
            self.runner.share(seq.slot, seq.slot, length)
            seq.length = length

    def offer(self, seq: Seq) -> None:
        """Lets later prompts reuse what ``seq`` holds, until it is withdrawn or released."""
        if self.prefix_cache and seq.length:
            self._index.add(seq, seq.tokens[: seq.length], self.floor(seq))

    def withdraw(self, seq: Seq) -> None:
        """Ends the offer, which would go stale as ``seq`` grows."""
        self._index.remove(seq)

    def find(self, tokens: list[int], limit: int, source: Seq | None) -> Match[Seq]:
        """The best start for ``tokens``, up to ``limit``: from ``source``, or else the cache."""
        if source is not None:
            length = min(limit, source.length)
            if length >= max(self.floor(source), 1) and source.tokens[:length] == tokens[:length]:
                return Match(source, length, 0)
        match = self._index.find(tokens, limit)
        if match.entry in self.parked:
            self.parked[match.entry] = self.parked.pop(match.entry)
        return match

    def park(self, seq: Seq) -> None:
        """Takes over a sequence that nothing else needs."""
        twin, length, _ = self.find(seq.tokens, seq.length, None)
        repeated = twin is not None and twin in self.parked and twin.length == length == seq.length
        if self.prefix_cache and seq.length and not repeated:
            self.parked[seq] = None
            self.offer(seq)
            self._trim()
        else:
            self.release(seq)

    def evict(self, spare: Seq | None = None) -> bool:
        """Frees the least recently used cached prefix, if there is one."""
        victim = next((seq for seq in self.parked if seq is not spare), None)
        if victim is not None:
            self.release(victim)
        return victim is not None

    def open(self, seq: Seq) -> None:
        """Makes ``seq`` a context, which is never evicted."""
        self.contexts[seq] = None
        self._trim()

    def _trim(self) -> None:
        for _ in range(len(self.contexts) + len(self.parked) - self.runner.sizes.max_contexts):
            self.evict()

    def close(self, seq: Seq) -> None:
        self.contexts.pop(seq, None)
        self.release(seq)
