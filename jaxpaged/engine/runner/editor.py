"""Applies edits on the device. Each first works out its result, and only then changes a page."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpaged.cache import reading
from jaxpaged.cache.compression import compaction, observation, pure, transform
from jaxpaged.cache.compression.observation import Attended, Observation
from jaxpaged.cache.compression.replay import RecordedTransform
from jaxpaged.cache.compression.selection import select
from jaxpaged.cache.compression.tokens import Reads
from jaxpaged.cache.retention.pages import Pool
from jaxpaged.cache.spec import GLOBAL
from jaxpaged.engine.history import Edit, History, Unsaved
from jaxpaged.engine.memory_model import MemoryModel
from jaxpaged.engine.runner import programs
from jaxpaged.engine.runner.device_cache import DeviceCache
from jaxpaged.engine.runner.shapes import bucket
from jaxpaged.engine.sequence import Sequence
from jaxpaged.errors import CheckpointError
from jaxpaged.methods.top_tokens import Rule, TopTokens

_observe = jax.jit(observation.observe, static_argnums=6)


class Prepared(NamedTuple):
    """An edit that has changed nothing yet."""

    pages: dict[str, int]  # That the sequence will hold alone, by group.
    apply: Callable[[], Observation | None]  # Returns the sequence's observation after it.


class Editor:
    def __init__(self, cache: DeviceCache, needs: MemoryModel, deterministic: bool) -> None:
        self._cache, self._needs, self._deterministic = cache, needs, deterministic
        self.spec = needs.spec
        self.weights_version = 0

    def check(self, policy: TopTokens) -> None:
        pure.check_compressible(self._cache.kv, policy)

    def compression(self, length: int, before: History, policy: TopTokens) -> Edit:
        """With the score as it is now, for the most pages that any replay can hold by then."""
        policy.most_kept(self.spec)  # Which refuses a model that has no global layer.
        sizes, page_size = self._sizes(GLOBAL), self._cache.page_size
        # Packed tokens may start anywhere in their first page.
        most = -(-(length - before.dropped) // page_size) + bool(before.dropped)
        rule = policy.rule(self.spec, [bucket(sizes, min(most, sizes[-1])) * page_size])
        return Edit.compression(length, policy, rule, self.spec)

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

    def prepare(self, sequence: Sequence, edit: Edit) -> Prepared:
        if isinstance(change := edit.change, Unsaved):
            raise CheckpointError(
                f"this context was restored from a save, which holds no function, and now has to "
                f"replay your own {'score' if change.is_compression else 'transform'} at "
                f"{sequence.num_computed:,} tokens: rewind it below that, or restore it again"
            )
        if isinstance(change, TopTokens):
            assert edit.rule is not None
            held = self._cache.held_pages(sequence.slot)[GLOBAL]
            sizes = sorted(tokens // self._cache.page_size for tokens in edit.rule.scorers)
            return self._prepare_compression(sequence, change, edit.rule, bucket(sizes, held))
        return self._prepare_transform(sequence, change)

    def warmup(
        self, policy: TopTokens, rule: Rule, reads: Reads, empty: Callable[[], Sequence]
    ) -> Iterator[None]:
        """Compresses an ``empty()`` sequence at every size."""
        for pages in self._sizes(GLOBAL):
            yield None
            sequence = empty()
            if reads:
                sequence.observation = observation.empty_observation(self._cache.kv, reads)
            self._cache.unshared_pages(sequence.slot)
            self._prepare_compression(sequence, policy, rule, pages).apply()

    def _prepare_compression(
        self, sequence: Sequence, policy: TopTokens, rule: Rule, pages: int
    ) -> Prepared:
        cache, seen, slot = self._cache, sequence.observation, sequence.slot
        assert slot is not None
        kv = cache.with_places()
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

    def _prepare_transform(self, sequence: Sequence, function: RecordedTransform) -> Prepared:
        """It runs op by op: its shapes follow the length, and one layer's ops serve the next."""
        cache, slot = self._cache, sequence.slot
        assert slot is not None
        kv, held, listings, new = cache.kv, cache.held_pages(slot), {}, {}
        for group, pages in held.items():
            listings[group] = reading.list_group(kv, group, slot, bucket(self._sizes(group), pages))
            for layer in kv.spec.owners(group):
                old = reading.read(kv, listings[group], layer, by_head=True)
                new[layer] = self._transform_unpadded(function, layer, old)

        def apply() -> Observation | None:
            kv = transform.rewrite(cache.kv, slot, listings, new.pop)
            cache.replace(kv, programs.count(kv.table))
            return sequence.observation

        return Prepared(held, apply)

    def _sizes(self, group: str) -> list[int]:
        return self._needs.edit_sizes(group, self._cache.width(group))

    def _transform_unpadded(
        self, function: RecordedTransform, layer: int, old: reading.Resident
    ) -> Pool:
        size = int((np.asarray(old.positions) >= 0).any(axis=1).sum())
        keys, values = (x[:size].astype(jnp.float32) for x in (old.keys, old.values))
        group = self.spec.layers[layer].group
        is_window = group != GLOBAL and self._needs.policies[group].interval is None
        new = function.apply(layer, keys, values, self.weights_version, is_window)
        return Pool(*(jnp.pad(x, ((0, len(old.keys) - size), (0, 0), (0, 0))) for x in new))
