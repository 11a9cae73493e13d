"""Runs a policy on made-up pages, to find its faults early and to tell it from another."""

import functools
import hashlib
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpaged.cache.compression.tokens import MAX_QUERIES, Tokens
from jaxpaged.cache.retention.exact import KeepAll, KeepWindow, Retention, releases
from jaxpaged.cache.retention.pages import Pool, Probe
from jaxpaged.cache.spec import GLOBAL, KVSpec
from jaxpaged.cache.table.group import Group
from jaxpaged.methods.top_tokens import Compressed, Score, call_score
from jaxpaged.traced import Traced
from pallas_kernels.ragged import NOWHERE

# Gives a text about a policy as it was when this was made. Only a call compiles anything.
Description = Callable[[], str]

_NOISE = 10_007  # A prime, so that no two pages, heads or layers get the same run of it.
_KNOWN_EXACT = KeepAll, KeepWindow, Compressed  # Rehearsing these would only slow every start.
_MOST_PAGES = 2**14  # Of a made-up sequence that grows,
_LENGTHS = 64  # and the lengths at which it stops on the way.


def check_policy(policy: Retention, spec: KVSpec, group: str, page_size: int) -> None:
    """Traces a policy, so that a wrong shape is refused now and not in the middle of a run."""
    if type(policy) not in _KNOWN_EXACT:
        jax.eval_shape(functools.partial(_rehearse, policy, spec, group, page_size))


def is_overruled(policy: Retention, spec: KVSpec, group: str, page_size: int) -> bool:
    """Whether a policy with no interval asks to drop a page that a query can see."""
    if policy.interval is not None or type(policy) in _KNOWN_EXACT:
        return False
    try:
        with jax.ensure_compile_time_eval():  # A cache may be created under `jit`.
            return bool(
                jax.jit(functools.partial(_drops_visible, policy, spec, group, page_size))()
            )
    except Exception:
        if releases(policy, spec.windows[group]):
            raise
        return True  # It reads keys, say. But this group never runs it, so the cache works.


def describe_policy(policy: Retention, spec: KVSpec, group: str, page_size: int) -> Description:
    """Its class, its plain settings, and a digest of what it keeps, which stands for its code."""
    settings = [
        f"{name}={value}"
        for name, value in sorted((vars(policy) | {"interval": policy.interval}).items())
        if isinstance(value, numbers.Real | str)
    ]
    kept = Traced.of(functools.partial(_rehearse, policy, spec, group, page_size))
    return lambda: f"{type(policy).__name__}({', '.join(settings)}) #{_digest(kept.run())}"


def digest_score(score: Score, spec: KVSpec) -> Description:
    """Of the order in which it ranks made-up tokens, which stands for its code."""
    noise = np.random.RandomState(0).standard_normal(_NOISE).astype(np.float32)

    def rank(index: int) -> Array:
        layer, size = spec.layers[index], 2 * MAX_QUERIES
        shapes = (layer.kv_heads, size), (MAX_QUERIES, layer.q_heads)
        keys, values, queries = (
            jnp.resize(jnp.roll(noise, 3 * index + j), (*shapes[j // 2], layer.head_dim))
            for j in range(3)
        )
        positions = jnp.broadcast_to(jnp.arange(size), shapes[0])
        seen = queries, jnp.float32(layer.head_dim**-0.5), abs(values[..., 0])
        tokens = Tokens(index, jnp.int32(size), keys, values, positions, *seen)
        return jnp.argsort(-call_score(score, tokens))[:, :8]

    owners = spec.owners(GLOBAL)
    best = Traced.of(lambda: jnp.concatenate([rank(owners[0]), rank(owners[-1])]))
    return lambda: _digest(np.sort(best.run()))


def _digest(integers: Any) -> str:
    return hashlib.sha256(np.asarray(integers, "<i4").tobytes()).hexdigest()[:12]


def _drops_visible(policy: Retention, spec: KVSpec, name: str, page_size: int) -> Array:
    """Asks an exact policy about a sequence that grows, and that holds all of its pages."""
    window = spec.windows[name]
    bound = policy.max_pages(window, page_size) or _MOST_PAGES
    width = min(2 * bound, _MOST_PAGES, -(-spec.max_positions // page_size))
    group = Group.create(1, width, 1, page_size, window, policy)

    def update(state: object, length: Array) -> tuple[object, Array]:
        size = -(-length[None] // page_size)
        held = jnp.where(jnp.arange(width) < size[:, None], jnp.arange(width), NOWHERE)
        row = group.held._replace(pages=held, logical=held, size=size, state=state)
        pages, wanted, state = group.ask(row, length[None], jnp.int32(0), {})
        return jax.tree.map(lambda x: jnp.asarray(x)[None], state), pages.visible() & ~wanted

    longest = min(width * page_size, spec.max_positions)
    lengths = np.geomspace(1, longest, _LENGTHS).round().astype(np.int32)
    return jax.lax.scan(update, group.held.state, jnp.asarray(lengths))[1].any()


def _rehearse(policy: Retention, spec: KVSpec, name: str, page_size: int) -> Array:
    """The pages that it keeps of a full row, in three updates that carry its state along."""
    window = spec.windows[name]
    width = min(policy.max_pages(window, page_size) or 64, -(-spec.max_positions // page_size))
    noise = jnp.asarray(np.random.RandomState(0).standard_normal(_NOISE), jnp.float32)

    def made_up(start: int, *shape: int) -> Array:
        return jnp.resize(jnp.roll(noise, start), shape)

    probes = {}
    for i, x in enumerate(spec.layers):
        if x.group == name:
            pool = Pool(
                *(made_up(3 * i + j, width, x.kv_heads, page_size, x.head_dim) for j in (0, 1))
            )
            probes[i] = Probe(pool, made_up(3 * i + 2, 1, x.q_heads, x.head_dim) / x.head_dim**0.5)

    group = Group.create(1, width, 1, page_size, window, policy)
    every, lengths = jnp.arange(width)[None], jnp.array([width * page_size])
    full = group.held._replace(pages=every, logical=every, size=jnp.array([width]))
    if policy.interval is None:
        return group.release(full, lengths)[0].logical

    def update(state: object, _: None) -> tuple[object, Array]:
        rows, _ids = group.evict(full._replace(state=state), lengths, lengths > 0, probes)
        return rows.state, rows.logical

    return jax.lax.scan(update, full.state, length=3)[1]
