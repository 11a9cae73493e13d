"""Chooses the tokens that a sequence keeps. Nothing here changes a cache."""

import functools
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array

from jaxpaged.cache.compression.observation import Observation
from jaxpaged.cache.compression.tokens import MAX_QUERIES, Tokens
from jaxpaged.cache.reading import Listing, gather
from jaxpaged.cache.spec import GLOBAL, KVSpec
from jaxpaged.cache.storage import Storage
from jaxpaged.device.sharding import replicated
from jaxpaged.methods.top_tokens import Rule
from jaxpaged.traced import Traced

ByToken = Annotated[Array, "layers kv_heads tokens"]
_LOWEST = float(jnp.finfo(jnp.float32).min)


def select(
    kv: Storage, sequence: Array | int, listing: Listing, seen: Observation | None, rule: Rule
) -> ByToken:
    """True for each token of ``listing`` that stays. Only the first program is the score's own."""
    scorer = rule.scorers[listing.positions.shape[-1]]
    scores = _score(kv, sequence, listing, seen if rule.reads else None, scorer)
    return _best(scores, listing.positions >= 0, rule.budgets, rule.sure, kv.spec)


@jax.jit
def _score(
    kv: Storage, sequence: Array, listing: Listing, seen: Observation | None, scorer: Traced
) -> ByToken:
    """What the score does not read is given as zeros."""
    spec, length, every_layer = kv.spec, kv.table.lengths[sequence], []
    for pool_index, index in enumerate(spec.owners(GLOBAL)):
        layer = spec.layers[index]
        own = listing.of_layer(pool_index, layer.kv_heads)
        pool = gather(kv.pools[index], own.pages, own.slots, spec.mesh)
        keys, values = (x.astype(jnp.float32) for x in pool)
        queries, scale = jnp.zeros((MAX_QUERIES, layer.q_heads, layer.head_dim)), jnp.zeros(())
        totals = jnp.zeros(own.positions.shape)
        if seen is not None and seen.queries:
            noted, scale = seen.queries[index], seen.scales[index]
            queries = queries.at[-len(noted) :].set(noted)
        if seen is not None and seen.totals:
            totals = jnp.take_along_axis(seen.totals[index], own.slots, 1, "fill", 0)
        every_layer.append(
            Tokens(index, length, keys, values, own.positions, queries, scale, totals)
        )
    scores = [
        jnp.pad(x, ((0, spec.compressed_shape[1] - len(x)), (0, 0))) for x in scorer(every_layer)
    ]
    return replicated(jnp.stack(scores), spec.mesh)


@functools.partial(jax.jit, static_argnums=4)
def _best(
    scores: ByToken, filled: ByToken, budgets: Array, sure: Array | None, spec: KVSpec
) -> ByToken:
    heads = jnp.array([spec.layers[i].kv_heads for i in spec.owners(GLOBAL)])
    filled &= (jnp.arange(scores.shape[1]) < heads[:, None])[..., None]
    # From the bottom up: padding, NaN, and then every number.
    scores = jnp.where(jnp.isnan(scores), _LOWEST, jnp.maximum(scores, _LOWEST / 2))
    scores = jnp.where(filled, scores, -jnp.inf)
    if sure is None:
        return filled & _top(scores, budgets[:, None, None])
    # Only the rest is at stake, so that no head ever keeps more than `TopTokens.most_kept`.
    is_sure = _top(scores, sure[:, None, None])
    rest = jnp.where(is_sure, -jnp.inf, scores).reshape(len(scores), -1)
    at_stake = jnp.minimum(budgets - sure, scores.shape[2]) * heads
    return filled & (is_sure | _top(rest, at_stake[:, None]).reshape(scores.shape))


def _top(scores: Array, count: Array) -> Array:
    """The ``count`` highest along the last axis. Of equal ones, the first."""
    size = scores.shape[-1]
    place = jnp.broadcast_to(jnp.clip(size - count, 0, size - 1), (*scores.shape[:-1], 1))
    threshold = jnp.take_along_axis(jnp.sort(scores), place, axis=-1)
    above, tied = scores > threshold, scores == threshold
    return above | (tied & (jnp.cumsum(tied, -1) <= count - above.sum(-1, keepdims=True)))
