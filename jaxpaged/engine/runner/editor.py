"""Applies edits on the device. Each first works out its result, and only then changes a page."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpaged.cache import reading
from jaxpaged.cache.edits import compaction, observation, pure, transform
from jaxpaged.cache.edits.observation import Attended, Observation
from jaxpaged.cache.edits.selection import select
from jaxpaged.cache.policies.pages import Pool
from jaxpaged.cache.policies.tokens import Reads
from jaxpaged.cache.policies.top_tokens import Rule, TopTokens
from jaxpaged.cache.spec import GLOBAL
from jaxpaged.engine.history import Unsaved
from jaxpaged.engine.needs import Needs
from jaxpaged.engine.runner import programs
from jaxpaged.engine.runner.device_cache import DeviceCache
from jaxpaged.engine.runner.shapes import bucket, ladder
from jaxpaged.engine.sequence import Sequence
from jaxpaged.errors import CheckpointError

_FEWEST_PAGES = 16  # That an edit is padded to.
_observe = jax.jit(observation.observe, static_argnums=6)


class Prepared(NamedTuple):
    """An edit that has changed nothing yet."""

    pages: dict[str, int]  # That the sequence will hold alone, by group.
    apply: Callable[[], Observation | None]  # Returns the sequence's observation after it.


class Editor:
    def __init__(self, cache: DeviceCache, needs: Needs, deterministic: bool) -> None:
        self._cache, self._needs, self._deterministic = cache, needs, deterministic
        self.spec = needs.spec

    def rule_for(self, policy: TopTokens) -> Rule:
        return pure.rule_for(self._cache.kv, policy)

    def observe(
        self, sequence: Sequence, reads: Reads, step: dict[int, Attended], first: int, count: int
    ) -> Observation:
        """Its observation with the ``count`` queries that the last step had from its ``first``."""
        kv, seen = self._cache.kv, sequence.observation
        if seen is None or not seen.reads.covers(reads):
            seen = observation.empty_observation(kv, reads)
        # One query at a time, the totals' bits do not depend on where the chunks end.
        singly = count == 1 or self._deterministic
        block = 1 if singly else len(next(iter(step.values())).queries)
        return _observe(kv, sequence.slot, seen, step, first, count, block)

    def prepare(self, sequence: Sequence, change: object) -> Prepared:
        if isinstance(change, Unsaved):
            raise CheckpointError(
                f"this context was restored from a save, which holds no function, and now has to "
                f"replay your own {'score' if change.is_compression else 'transform'} at "
                f"{sequence.num_computed:,} tokens: rewind it below that, or restore it again"
            )
        if isinstance(change, TopTokens):
            held = self._cache.held_pages(sequence.slot)[GLOBAL]
            return self._prepare_compression(sequence, change, bucket(self._sizes(GLOBAL), held))
        assert callable(change)
        return self._prepare_transform(sequence, change)

    def warmup(
        self, policy: TopTokens, reads: Reads, empty: Callable[[], Sequence]
    ) -> Iterator[None]:
        """Compresses an ``empty()`` sequence at every size."""
        for pages in self._sizes(GLOBAL):
            yield None
            sequence = empty()
            if reads:
                sequence.observation = observation.empty_observation(self._cache.kv, reads)
            self._cache.unshared_pages(sequence.slot)
            self._prepare_compression(sequence, policy, pages).apply()

    def _prepare_compression(self, sequence: Sequence, policy: TopTokens, pages: int) -> Prepared:
        cache, seen, slot = self._cache, sequence.observation, sequence.slot
        assert slot is not None
        rule, kv = self.rule_for(policy), cache.with_places()
        listing = reading.list_group(kv, GLOBAL, slot, pages)
        kept = select(kv, slot, listing, seen, rule)
        layout = compaction.lay_out(listing, kept, kv.table.lengths, slot, cache.page_size, kv.spec)
        most = min(-(-policy.most_kept(kv.spec) // cache.page_size) + 1, pages)
        options = rule.rerotate, bucket(self._sizes(GLOBAL), most)

        def apply() -> Observation | None:
            kv, moved = compaction.compact(cache.kv, slot, layout, seen, *options)
            cache.replace(kv, programs.count(kv.table))
            return moved

        return Prepared({GLOBAL: int(layout.pages)}, apply)

    def _prepare_transform(self, sequence: Sequence, function: transform.Transform) -> Prepared:
        """It runs op by op: its shapes follow the length, and one layer's ops serve the next."""
        cache, slot = self._cache, sequence.slot
        assert slot is not None
        kv, held, listings, new = cache.kv, cache.held_pages(slot), {}, {}
        for group, pages in held.items():
            listings[group] = reading.list_group(kv, group, slot, bucket(self._sizes(group), pages))
            for layer in kv.spec.owners(group):
                old = reading.read(kv, listings[group], layer, by_head=True)
                new[layer] = _transform_unpadded(function, layer, old)

        def apply() -> Observation | None:
            kv = transform.rewrite(cache.kv, slot, listings, new.pop)
            cache.replace(kv, programs.count(kv.table))
            return sequence.observation

        return Prepared(held, apply)

    def _sizes(self, group: str) -> list[int]:
        """The numbers of pages that edits are compiled for."""
        width = self._cache.kv.table.groups[group].width
        return [width] if self._needs.bound(group) else ladder(_FEWEST_PAGES, 2, width)


def _transform_unpadded(function: transform.Transform, layer: int, old: reading.Resident) -> Pool:
    size = int((np.asarray(old.positions) >= 0).any(axis=1).sum())
    new = transform.call_transform(function, layer, reading.Resident(*(x[:size] for x in old)))
    return Pool(*(jnp.pad(x, ((0, len(old.keys) - size), (0, 0), (0, 0))) for x in new))
