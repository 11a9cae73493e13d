"""Describes lossy methods for a save, which opens only under methods with the same description.

A digest of what a method does to made-up keys stands for its code. Saves store these digests, so
the made-up inputs must never change.
"""

import functools
import hashlib
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpaged.cache.compression.frozen import call_score
from jaxpaged.cache.compression.tokens import MAX_QUERIES, Tokens
from jaxpaged.cache.config import CacheConfig
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import Compression, KeysValues, Score
from jaxpaged.cache.registry import is_registered
from jaxpaged.cache.retention.pages import LayerView
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.table.group import Group
from jaxpaged.traced import Traced

# Gives the text for a method as it was when this was made. Only a call compiles anything.
Description = Callable[[], str]

# Its length is a prime, so that no two pages, heads or layers get the same run of it.
_NOISE = np.random.RandomState(0).standard_normal(10_007).astype(np.float32)


def describe_lossy_methods(config: CacheConfig) -> dict[str, Description]:
    """Returns a description for each group that loses pages or tokens at an interval."""
    lossy = {g: _describe_policy(config, g) for g, x in config.policies.items() if x.interval}
    if config.compression and config.period:
        lossy[GLOBAL] = _describe_compression(config.compression, config.spec)
    return lossy


def _describe_policy(config: CacheConfig, group: str) -> Description:
    policy = config.policies[group]
    fields = sorted((vars(policy) | {"interval": policy.interval}).items())
    plain = {name: value for name, value in fields if isinstance(value, numbers.Real | str)}
    kept = Traced.of(functools.partial(_kept_pages, config, group))
    return lambda: f"{_spelled(policy, plain)} #{_digest(kept.run())}"


def _describe_compression(method: Compression, spec: KVSpec) -> Description:
    if is_registered(method):
        return lambda: _spelled(method, vars(method))
    first, *_, last = spec.owners(GLOBAL) * 2
    best = Traced.of(
        lambda: jnp.vstack([_best_tokens(method.score, spec, i) for i in (first, last)])
    )
    return lambda: _spelled(method, vars(method) | {"score": f"#{_digest(np.sort(best.run()))}"})


def _spelled(method: object, fields: dict[str, Any]) -> str:
    return f"{type(method).__name__}({', '.join(f'{k}={v}' for k, v in fields.items())})"


def _digest(integers: Any) -> str:
    return hashlib.sha256(np.asarray(integers, "<i4").tobytes()).hexdigest()[:12]


def _noise(start: int, *shape: int) -> Array:
    return jnp.resize(jnp.roll(_NOISE, start), shape)


def _best_tokens(score: Score, spec: KVSpec, index: int) -> Array:
    """Returns the eight made-up tokens that a score ranks highest in each head of a layer."""
    layer, size = spec.layers[index], 2 * MAX_QUERIES
    values = _noise(3 * index + 1, layer.kv_heads, size, layer.head_dim)
    tokens = Tokens(
        layer=index,
        length=jnp.int32(size),
        keys=_noise(3 * index, *values.shape),
        values=values,
        positions=jnp.broadcast_to(jnp.arange(size), values.shape[:2]),
        _queries=_noise(3 * index + 2, MAX_QUERIES, layer.q_heads, layer.head_dim),
        _scale=jnp.float32(layer.head_dim**-0.5),
        _totals=abs(values[..., 0]),
    )
    return jnp.argsort(-call_score(score, tokens))[:, :8]


def _kept_pages(config: CacheConfig, name: str) -> Array:
    """Returns the pages that a policy keeps of a full row, in three successive updates."""
    spec, page_size = config.spec, config.page_size
    width = min(config.max_pages(name) or 64, -(-spec.max_positions // page_size))
    views = {}
    for i, x in enumerate(spec.layers):
        if x.group == name:
            shape = width, x.kv_heads, page_size, x.head_dim
            pool = KeysValues(_noise(3 * i, *shape), _noise(3 * i + 1, *shape))
            views[i] = LayerView(
                pool, _noise(3 * i + 2, 1, x.q_heads, x.head_dim) / x.head_dim**0.5
            )

    group = Group.create(spec.groups[name], config.policies[name], 1, width, 1, page_size)
    every, lengths = jnp.arange(width)[None], jnp.array([width * page_size])
    full = group.rows._replace(pages=every, logical=every, size=jnp.array([width]))

    def update(state: object, _: None) -> tuple[object, Array]:
        rows, _ids = group.evict(full._replace(state=state), lengths, lengths > 0, views)
        return rows.state, rows.logical

    return jax.lax.scan(update, full.state, length=3)[1]
