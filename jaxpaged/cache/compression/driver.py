"""The one driver of edits, which the engine and the pure functions both call.

An edit has two phases. A ``prepare`` function works out its result and the pages that it needs, and
changes nothing. The caller sees to it that there is room, and then calls ``apply``.

``apply`` donates the cache's arrays, which has no effect inside a ``jit``.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpaged import validate
from jaxpaged.cache.compression import compaction, transform
from jaxpaged.cache.compression.frozen import FrozenCompression
from jaxpaged.cache.compression.observation import Observation
from jaxpaged.cache.compression.scoring import Scored
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import KeysValues, TransformFunction
from jaxpaged.cache.reading import TokenIndex, index_tokens, read_layer
from jaxpaged.cache.storage import Storage
from jaxpaged.traced import Traced

Slot = Array | int


class Prepared(NamedTuple):
    """An edit that has changed nothing yet."""

    pages: dict[str, Array]  # By group, the pages that the sequence will hold alone.
    keeps_too_many: Array | bool  # Whether the method has broken its `kept_limits`.
    # Takes the cache, the slot or `NOWHERE` to give the edit up, and the sequence's observation.
    # Returns the cache and the observation after the edit.
    apply: Callable[[Any, Slot, Observation | None], tuple[Any, Observation | None]]


def prepare_compression(
    kv: Storage, slot: Slot, method: FrozenCompression, scored: Scored
) -> Prepared:
    """Works out which of a sequence's tokens stay, from what ``score_tokens`` gave."""
    select = method.select[scored.scores.shape[2] // kv.table.page_size]
    kept = _select(select, scored, kv.table.lengths, slot)
    layout = compaction.lay_out(kv.table, slot, scored, kept, kv.spec)

    def apply(kv: Storage, slot: Slot, seen: Observation | None) -> tuple[Any, Observation | None]:
        return compaction.compact(kv, slot, layout, seen, method.rerotate)

    keeps_too_many = _exceeds(layout.counts, method.limits.most_kept)
    return Prepared({GLOBAL: layout.arrangement.pages}, keeps_too_many, apply)


@jax.jit
def _select(select: Traced, scored: Scored, lengths: Array, slot: Slot) -> Array:
    return select(scored.scores, scored.positions, lengths[slot])


@jax.jit
def _exceeds(counts: Array, limit: Array) -> Array:
    return counts.max() > limit


def prepare_transform(
    kv: Storage, slot: Slot, function: TransformFunction, spans: Mapping[str, int]
) -> Prepared:
    """Works out a transform of a sequence that spans at most these pages in each group."""
    indices = {group: index_tokens(kv, group, slot, pages) for group, pages in spans.items()}
    new = {
        layer: _transform_layer(kv, index, layer, function)
        for group, index in indices.items()
        for layer in kv.spec.owners(group)
    }
    return Prepared(
        pages={name: kv.table.groups[name].rows.size[slot] for name in spans},
        keeps_too_many=False,
        apply=lambda kv, slot, seen: (transform.rewrite(kv, slot, indices, new), seen),
    )


def _transform_layer(
    kv: Storage, index: TokenIndex, layer: int, function: TransformFunction
) -> KeysValues:
    """Calls ``function`` on exactly a layer's tokens, and pads its result to the index's size.

    Under a trace a shape cannot follow the data, so there the function gets the padding too.
    """
    keys, values, positions = read_layer(kv, index, layer, by_head=True)
    size = count = len(keys)
    if not validate.is_traced(positions):
        count = int((np.asarray(positions) >= 0).any(axis=1).sum())
    new = transform.call_transform(function, layer, keys[:count], values[:count])
    return KeysValues(*(jnp.pad(x, ((0, size - count), (0, 0), (0, 0))) for x in new))
