"""The one driver of edits, which the engine and the pure functions both call.

An edit has two phases. ``prepare`` works out its result and the pages that it needs, and changes
nothing. The caller sees to it that there is room, and then calls ``apply``.

``apply`` donates the cache's arrays, which has no effect inside a ``jit``. Outside one, each layer
runs the same small program, so a compression moves one layer's tokens at a time.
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
from jaxpaged.cache.compression.tokens import MAX_QUERIES, Tokens
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.pools.arrays import take_tokens
from jaxpaged.cache.protocols import ByToken, KeysValues, Transform
from jaxpaged.cache.reading import TokenIndex, index_tokens, read_layer
from jaxpaged.cache.storage import Storage
from jaxpaged.device.sharding import replicated
from jaxpaged.traced import Traced

Slot = Array | int


class Prepared(NamedTuple):
    """An edit that has changed nothing yet."""

    pages: dict[str, Array]  # By group, the pages that the sequence will hold alone.
    keeps_too_many: Array | bool  # Whether the method has broken its `kept_limits`.
    # Takes the cache and the slot, or `NOWHERE` to give the edit up. Returns the edited cache, and
    # the sequence's observation after the edit.
    apply: Callable[[Any, Slot], tuple[Any, Observation | None]]


def prepare(
    kv: Storage,
    slot: Slot,
    change: FrozenCompression | Transform,
    seen: Observation | None,
    sizes: Mapping[str, int],
) -> Prepared:
    """Works out an edit of a sequence that holds at most ``sizes`` pages in each group."""
    if isinstance(change, FrozenCompression):
        pages = min(size for size in change.programs if size >= sizes[GLOBAL])
        return _prepare_compression(kv, slot, change, seen, pages)
    indices = {group: index_tokens(kv, group, slot, pages) for group, pages in sizes.items()}
    new = {
        layer: _transform_layer(kv, index, layer, change)
        for group, index in indices.items()
        for layer in kv.spec.owners(group)
    }
    return Prepared(
        pages={name: group.rows.size[slot] for name, group in kv.table.groups.items()},
        keeps_too_many=False,
        apply=lambda kv, slot: (transform.rewrite(kv, slot, indices, new.pop), seen),
    )


def _prepare_compression(
    kv: Storage, slot: Slot, method: FrozenCompression, seen: Observation | None, pages: int
) -> Prepared:
    index, (score, select) = index_tokens(kv, GLOBAL, slot, pages), method.programs[pages]
    scores, filled = _score(kv, slot, index, seen if method.reads else None, score)
    kept = select.run(scores, filled)
    layout = compaction.lay_out(kv.table, slot, index, filled, kept, method.most_kept)
    most_pages = min(method.packed_pages, pages)

    def apply(kv: Storage, slot: Slot) -> tuple[Storage, Observation | None]:
        return compaction.compact(kv, slot, layout, seen, method.rerotate, most_pages)

    return Prepared({GLOBAL: layout.pages}, layout.keeps_too_many, apply)


@jax.jit
def _score(
    kv: Storage, slot: Array, index: TokenIndex, seen: Observation | None, score: Traced
) -> tuple[ByToken, ByToken]:
    """Returns the scores, and where there is a token. Unrecorded queries are given as zeros."""
    spec, every_layer = kv.spec, []
    for pool_index, number in enumerate(spec.owners(GLOBAL)):
        layer = spec.layers[number]
        own = index.of_pool(pool_index, layer.kv_heads)
        stored = take_tokens(kv.pools[number], own.pages, own.offsets, spec.mesh)
        keys, values = (x.astype(jnp.float32) for x in kv.pool_format.decode(stored))
        queries, scale = jnp.zeros((MAX_QUERIES, layer.q_heads, layer.head_dim)), jnp.zeros(())
        totals = jnp.zeros(own.positions.shape)
        if seen is not None and seen.queries:
            recorded, scale = seen.queries[number], seen.scales[number]
            queries = queries.at[-len(recorded) :].set(recorded)
        if seen is not None and seen.totals:
            totals = jnp.take_along_axis(seen.totals[number], own.offsets, 1, "fill", 0)
        tokens = Tokens(
            layer=number,
            length=kv.table.lengths[slot],
            keys=keys,
            values=values,
            positions=own.positions,
            _queries=queries,
            _scale=scale,
            _totals=totals,
        )
        every_layer.append(tokens)

    most_heads = spec.compressed_shape[1]
    scores = jnp.stack([jnp.pad(x, ((0, most_heads - len(x)), (0, 0))) for x in score(every_layer)])
    has_head = np.arange(most_heads) < np.array([len(x.keys) for x in every_layer])[:, None]
    return replicated((scores, (index.positions >= 0) & has_head[..., None]), spec.mesh)


def _transform_layer(kv: Storage, index: TokenIndex, layer: int, function: Transform) -> KeysValues:
    """Calls ``function`` on exactly a layer's tokens, and pads its result to the index's size.

    Under a trace a shape cannot follow the data, so there the function gets the padding too.
    """
    keys, values, positions = read_layer(kv, index, layer, by_head=True)
    size = count = len(keys)
    if not validate.is_traced(positions):
        count = int((np.asarray(positions) >= 0).any(axis=1).sum())
    new = transform.call_transform(function, layer, keys[:count], values[:count])
    return KeysValues(*(jnp.pad(x, ((0, size - count), (0, 0), (0, 0))) for x in new))
