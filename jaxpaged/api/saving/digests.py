"""Describes lossy methods for a save, which opens only under methods with the same description.

A digest of what a method does to made-up keys stands for its code. Saves store these digests, so
the made-up inputs must never change.
"""

import functools
import hashlib
import numbers
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpaged.cache.compression.frozen_score import call_recorders, call_score
from jaxpaged.cache.compression.reads import MAX_QUERIES
from jaxpaged.cache.compression.tokens import Chunk, Tokens
from jaxpaged.cache.compression.transform import call_transform
from jaxpaged.cache.config import CacheConfig
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import Compression, KeysValues, Rewrite, Score, Step
from jaxpaged.cache.registry import is_registered
from jaxpaged.cache.retention.pages import LayerView
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.table.group import Group
from jaxpaged.traced import Traced

# Gives the text for a method as it was when this was made. Only a call compiles anything.
Description = Callable[[], str]

# Its length is a prime, so that no two pages, heads or layers get the same run of it.
_NOISE = np.random.RandomState(0).standard_normal(10_007).astype(np.float32)
_TRANSFORMED_TOKENS = 256


def describe_lossy_methods(config: CacheConfig) -> dict[str, Description]:
    """Returns a description for each group that loses pages or tokens at an interval."""
    lossy = {g: _describe_policy(config, g) for g, x in config.policies.items() if x.interval}
    if steps := [_describe_step(step, config.spec) for step in config.periodic_steps]:
        each = [lossy[GLOBAL], *steps] if GLOBAL in lossy else steps
        lossy[GLOBAL] = lambda: ", ".join(describe() for describe in each)
    return lossy


def _describe_policy(config: CacheConfig, group: str) -> Description:
    policy = config.policies[group]
    fields = sorted((vars(policy) | {"interval": policy.interval}).items())
    plain = {name: value for name, value in fields if isinstance(value, numbers.Real | str)}
    kept = Traced.of(functools.partial(_kept_pages, config, group))
    return lambda: f"{_spelled(policy, plain)} #{_digest(kept.run())}"


def _describe_step(step: Step, spec: KVSpec) -> Description:
    if is_registered(step):
        return lambda: repr(step)
    if not isinstance(step, Compression):
        return functools.partial(describe_rewrite, cast(Rewrite, step), spec)
    first, *_, last = spec.owners(GLOBAL) * 2
    best = Traced.of(lambda: jnp.vstack([_best_tokens(step.score, spec, i) for i in (first, last)]))
    hidden = [x for x in getattr(step, "__dataclass_fields__", {}).values() if not x.repr]
    fields = {
        k: v for k, v in vars(step).items() if all((k, v) != (x.name, x.default) for x in hidden)
    }
    return lambda: _spelled(step, fields | {"score": f"#{_digest(np.sort(best.run()))}"})


def describe_rewrite(step: Rewrite, spec: KVSpec, tokens: int = _TRANSFORMED_TOKENS) -> str:
    """Describes a transform by a few of its results, rounded. JAX may not be able to trace it."""
    owners, results = [i for i, x in enumerate(spec.layers) if x.has_pages], []
    for index in (owners[0], owners[-1]):
        shape = tokens, spec.layers[index].kv_heads, spec.layers[index].head_dim
        new = call_transform(
            step.function, index, _noise(3 * index, *shape), _noise(3 * index + 1, *shape)
        )
        results += [np.nan_to_num(np.asarray(x)[::16, 0, :4]).clip(-1e4, 1e4).ravel() for x in new]
    digest = _digest(np.round(256 * np.concatenate(results)))
    return _spelled(step, {"function": f"#{digest}", "interval": step.interval})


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
    keys, width = _noise(3 * index, *values.shape), spec.hidden_size
    queries = _noise(3 * index + 2, layer.q_heads, size, layer.head_dim)
    hidden = _noise(3 * index + 3, size, width) if width else None
    notes, tallies = call_recorders(
        score, [Chunk(index, jnp.arange(size), queries, keys, values, hidden)]
    )
    tokens = Tokens(
        _layer=index,
        length=jnp.int32(size),
        keys=keys,
        values=values,
        bias=jnp.zeros(values.shape[:2]),
        positions=jnp.broadcast_to(jnp.arange(size), values.shape[:2]),
        _queries=_noise(3 * index + 2, MAX_QUERIES, layer.q_heads, layer.head_dim),
        _scale=jnp.float32(layer.head_dim**-0.5),
        _totals=abs(values[..., 0]),
        scored=jnp.ones(values.shape[:2], bool),
        _first_query=jnp.int32(0),
        _rope_offset=jnp.int32(0),
        _rope=layer.rope,
        _notes=notes.get(index),
        _tallies=tallies.get(index),
        _sinks=_noise(3 * index, layer.q_heads) if layer.has_sinks else None,
        _projection=_noise(3 * index + 4, layer.q_heads, layer.head_dim, width) if width else None,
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
