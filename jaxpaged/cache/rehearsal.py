"""Runs a policy on made-up pages, to find its faults early and to tell it from another."""

import functools
import hashlib
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpaged.cache.group import Group
from jaxpaged.cache.pages import Pool, Probe
from jaxpaged.cache.retention import Retention
from jaxpaged.cache.spec import KVSpec

_NOISE = 10_007  # A prime, so that no two pages, heads or layers get the same run of it.


def check_policy(policy: Retention, spec: KVSpec, group: str, page_size: int) -> None:
    """Traces a policy, so that a wrong shape is refused now and not in the middle of a run."""
    jax.eval_shape(functools.partial(_rehearse, policy, spec, group, page_size))


def describe_policy(policy: Retention, spec: KVSpec, group: str, page_size: int) -> str:
    """Its class, its plain settings, and a digest of what it keeps, which stands for its code."""
    settings = [
        f"{name}={value}"
        for name, value in sorted((vars(policy) | {"interval": policy.interval}).items())
        if isinstance(value, numbers.Real | str)
    ]
    kept = jax.jit(functools.partial(_rehearse, policy, spec, group, page_size))()
    digest = hashlib.sha256(np.asarray(kept, "<i4").tobytes()).hexdigest()[:12]
    return f"{type(policy).__name__}({', '.join(settings)}) #{digest}"


def _rehearse(policy: Retention, spec: KVSpec, name: str, page_size: int) -> Array:
    """The pages that it keeps of a full row, in three turns that carry its state along."""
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

    def turn(state: object, _: None) -> tuple[object, Array]:
        rows, _ids = group.evict(full._replace(state=state), lengths, lengths > 0, probes)
        return rows.state, rows.logical

    return jax.lax.scan(turn, full.state, length=3)[1]
